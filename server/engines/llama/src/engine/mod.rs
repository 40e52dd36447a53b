//! Sequences on llama.cpp's sequence ids, here called slots, which share one pool of KV cells.
//!
//! A sequence that ends stays in its slot until the slot or its cells are needed. That is the
//! prefix cache: a new sequence starts as a copy of the slot that it has the most in common with.

mod agenda;
mod memory;

use std::path::Path;

use despina_engine::{Engine, OnLogits, Prompt, SequenceHandle, Token};
use despina_tensor::Result;

use self::agenda::Agenda;
pub(crate) use self::memory::{Edit, Memory, Rewind, Row};
use crate::{
    cells::{Cell, Cells},
    ffi::{Context, Gpu, Loading, MAX_SLOTS, Model, Sizes},
};

/// One slot is always left, so that a new sequence need not evict the one that it copies.
pub const MAX_SEQUENCES: usize = MAX_SLOTS - 1;
/// Beyond those for running sequences, so that a busy model still has a cache.
const SPARE_SLOTS: usize = 16;
/// Fewer tokens are not worth a copy, which may cost a pass over the weights.
const MIN_REUSE: usize = 16;

pub struct Options {
    /// With none, it runs on the CPU.
    pub gpus: Vec<Gpu>,
    pub threads: usize,
    /// The tokens that KV memory holds.
    pub cells: usize,
    pub sequences: usize,
    /// The most sequences, running or cached, that there is memory for.
    pub max_slots: usize,
    pub step_tokens: usize,
}

pub struct LlamaCpp<M = Context> {
    memory: M,
    capacity: usize,
    cells: Cells,
    slots: Vec<Slot>,
    agenda: Agenda,
    endings: u64,
}

#[derive(Default)]
struct Slot {
    salt: Vec<u8>,
    /// Those that are computed or enlisted, and the cell of each.
    tokens: Vec<Token>,
    cells: Vec<Cell>,
    /// While a sequence runs here, the length that it has memory for.
    reserved: Option<usize>,
    /// Counts up from 1, and is 0 for an empty slot.
    ended: u64,
}

/// The beginning of a slot.
#[derive(Clone, Copy)]
struct Prefix {
    slot: usize,
    length: usize,
}

impl LlamaCpp {
    /// For a file that has an [`Outline`](crate::Outline), since others may end the process.
    pub fn load(path: &Path, options: &Options) -> Result<Self> {
        let Options { threads, cells, step_tokens, .. } = *options;
        let slots = (options.sequences + SPARE_SLOTS).min(options.max_slots).clamp(2, MAX_SLOTS);
        let model = Model::load(path, Loading::On(&options.gpus))?;
        let context = Context::new(model, Sizes { cells, slots, step_tokens, threads })?;
        Ok(Self::new(context, cells, slots))
    }
}

impl<M: Memory> LlamaCpp<M> {
    fn new(memory: M, capacity: usize, slots: usize) -> Self {
        let slots = Vec::from_iter((0..slots).map(|_| Slot::default()));
        let (cells, agenda) = Default::default();
        Self { memory, capacity, cells, slots, agenda, endings: 0 }
    }

    /// The most that can run at once.
    pub fn sequences(&self) -> usize {
        self.slots.len() - 1
    }

    /// The cells that running sequences have, or have been promised.
    fn held(&self) -> usize {
        let promised = |slot: &Slot| Some(slot.reserved?.saturating_sub(slot.tokens.len()));
        self.cells.pinned() + self.slots.iter().filter_map(promised).sum::<usize>()
    }

    /// The slot's length when the next edit is made.
    fn settled(&self, slot: usize) -> usize {
        self.agenda.first_open_position(slot).unwrap_or(self.slots[slot].tokens.len())
    }

    /// How many more cells are pinned once a running sequence shares the prefix.
    fn cost(&self, Prefix { slot, length }: Prefix) -> usize {
        self.cells.count_unpinned(&self.slots[slot].cells[..length])
    }

    /// Of the slots that run nothing and that `fits`, the one that has been idle the longest.
    fn oldest(&self, fits: impl Fn(usize, &Slot) -> bool) -> Option<usize> {
        let slots = self.slots.iter().enumerate();
        let idle = slots.filter(|&(at, slot)| slot.reserved.is_none() && fits(at, slot));
        idle.min_by_key(|(_, slot)| slot.ended).map(|(at, _)| at)
    }

    /// The longest beginning of `tokens` that can be copied, if it is well beyond `computed`.
    fn find(&self, tokens: &[Token], salt: &[u8], computed: usize) -> Option<Prefix> {
        let least = computed + MIN_REUSE;
        if tokens.len() < least {
            return None;
        }
        let slots = self.slots.iter().enumerate().filter(|(_, slot)| slot.salt == salt);
        let common = slots.map(|(slot, Slot { tokens: theirs, .. })| Prefix {
            slot,
            length: theirs.iter().zip(tokens).take_while(|(a, b)| a == b).count(),
        });
        let usable = common.filter(|&prefix| prefix.length >= least && self.can_copy(prefix));
        usable.max_by_key(|prefix| (prefix.length, self.slots[prefix.slot].reserved.is_some()))
    }

    fn can_copy(&self, Prefix { slot, length }: Prefix) -> bool {
        let settled = self.settled(slot);
        match self.memory.rewind() {
            _ if length >= settled => true,
            Rewind::Always => true,
            Rewind::Window(window) if settled < window => true,
            // An earlier pass of this step could overwrite what is there now.
            Rewind::Window(window) => {
                self.agenda.is_current()
                    && self.memory.first_position(slot) <= length.saturating_sub(window)
            }
            Rewind::Never => false,
        }
    }

    /// Replaces what a running sequence has.
    fn copy(&mut self, Prefix { slot: from, length }: Prefix, to: usize) {
        let settled = self.settled(from);
        if length > settled {
            self.agenda.cut(from, length);
        }
        self.clear(to);
        let edit = Edit::Copy { from, to, length: (length < settled).then_some(length) };
        self.agenda.edit(&mut self.memory, edit);
        let [from, to] = self.slots.get_disjoint_mut([from, to]).expect("a copy is longer");
        to.tokens.extend_from_slice(&from.tokens[..length]);
        to.cells.extend_from_slice(&from.cells[..length]);
        self.cells.share(&to.cells);
    }

    fn clear(&mut self, at: usize) {
        let slot = &mut self.slots[at];
        if slot.tokens.is_empty() {
            return;
        }
        if slot.reserved.is_some() {
            self.cells.unpin(&slot.cells);
        }
        self.cells.release(&slot.cells);
        (slot.tokens, slot.cells, slot.ended) = Default::default();
        self.agenda.edit(&mut self.memory, Edit::Clear(at));
    }
}

impl<M: Memory> Engine for LlamaCpp<M> {
    fn admit(
        &mut self,
        Prompt { tokens, salt }: Prompt<'_>,
        reusable: usize,
    ) -> Option<SequenceHandle> {
        let running = self.slots.iter().filter(|slot| slot.reserved.is_some()).count();
        let found = self.find(&tokens[..reusable], salt, 0);
        let shared = found.map_or(0, |prefix| prefix.length - self.cost(prefix));
        if running == self.sequences() || self.held() + tokens.len() - shared > self.capacity {
            return None;
        }
        let at = self.oldest(|at, _| found.is_none_or(|prefix| prefix.slot != at))?;
        self.clear(at);
        (self.slots[at].salt, self.slots[at].reserved) = (salt.to_vec(), Some(tokens.len()));
        found.into_iter().for_each(|prefix| self.copy(prefix, at));
        Some(SequenceHandle(at))
    }

    fn reuse_prefix(
        &mut self,
        SequenceHandle(at): SequenceHandle,
        Prompt { tokens, .. }: Prompt<'_>,
    ) -> usize {
        let computed = self.slots[at].tokens.len();
        if let Some(prefix) = self.find(tokens, &self.slots[at].salt, computed)
            && self.held() + self.cost(prefix) <= self.capacity + (prefix.length - computed)
        {
            self.copy(prefix, at);
        }
        self.slots[at].tokens.len()
    }

    fn grow(&mut self, SequenceHandle(at): SequenceHandle, length: usize) -> bool {
        let reserved = self.slots[at].reserved.expect("a sequence is used only until it is freed");
        let has_room = self.held() + length.saturating_sub(reserved) <= self.capacity;
        if has_room {
            self.slots[at].reserved = Some(reserved.max(length));
        }
        has_room
    }

    fn add_chunk(
        &mut self,
        SequenceHandle(at): SequenceHandle,
        Prompt { tokens, .. }: Prompt<'_>,
        logits_from: usize,
    ) {
        let new = self.slots[at].tokens.len()..tokens.len();
        while self.cells.used() + new.len() > self.capacity {
            let oldest = self.oldest(|_, slot| !slot.tokens.is_empty());
            self.clear(oldest.expect("the cells were set aside"));
        }
        self.slots[at].tokens.extend_from_slice(&tokens[new.clone()]);
        self.slots[at].cells.extend(new.clone().map(|_| self.cells.take()));
        let rows = new.map(|position| Row {
            slot: at,
            position,
            token: tokens[position],
            wants_logits: position >= logits_from,
        });
        self.agenda.add_chunk(at, rows);
    }

    fn step(&mut self, on_logits: OnLogits<'_>) -> Result<()> {
        let outcome = std::mem::take(&mut self.agenda).run(&mut self.memory, on_logits);
        if outcome.is_err() {
            for at in 0..self.slots.len() {
                self.clear(at);
                // An edit that the failure forestalled may have left an empty slot filled.
                self.memory.edit(Edit::Clear(at));
            }
        }
        outcome
    }

    fn free(&mut self, SequenceHandle(at): SequenceHandle) {
        let slot = &mut self.slots[at];
        self.cells.unpin(&slot.cells);
        self.endings += 1;
        (slot.reserved, slot.ended) = (None, if slot.tokens.is_empty() { 0 } else { self.endings });
    }

    fn kv_usage(&self) -> f64 {
        self.held() as f64 / self.capacity as f64
    }
}

#[cfg(test)]
mod tests;
