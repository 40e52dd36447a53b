//! Runs sequences on llama.cpp's sequence ids, here called *slots*, which share one pool of KV cells.
//!
//! A sequence that ends stays in its slot until the slot or its cells are needed. That is the
//! prefix cache: a new sequence starts as a copy of the slot that it has the most in common with.

mod step_plan;

use std::path::Path;

use despina_engine::{Engine, OnLogits, Prompt, SequenceHandle, Token};
use despina_tensor::Result;

use self::step_plan::StepPlan;
use crate::{
    cells::{CellId, CellPool},
    ffi::{ContextSizes, Gpu, LlamaContext, LlamaModel, LoadMode, MAX_SLOTS},
    slot_memory::{Rewind, SlotEdit, SlotMemory, SlotRow},
};

/// The most sequences that can run at once. One slot is always left over, so that a new sequence
/// need not evict the one that it copies.
pub const MAX_SEQUENCES: usize = MAX_SLOTS - 1;
/// The number of slots beyond those for running sequences, so that a busy model still has a cache.
const SPARE_SLOTS: usize = 16;
/// Fewer tokens than this are not worth a copy, which may cost a pass over the weights.
const MIN_REUSED_TOKENS: usize = 16;

/// The device and the sizes with which a model is loaded.
pub struct LlamaCppOptions {
    /// The GPUs over which the model is spread. If there are none, it runs on the CPU.
    pub gpus: Vec<Gpu>,
    pub threads: usize,
    /// The number of tokens that KV memory holds.
    pub cells: usize,
    /// The number of sequences that should be able to run at once.
    pub sequences: usize,
    /// The most sequences, running or cached, that there is memory for.
    pub max_slots: usize,
    /// The scheduler's token budget for one step.
    pub token_budget: usize,
}

/// The engine. A sequence's handle is the index of its slot.
pub struct LlamaCpp<M = LlamaContext> {
    memory: M,
    /// The number of cells that the memory has.
    capacity: usize,
    cells: CellPool,
    slots: Vec<KvSlot>,
    plan: StepPlan,
    /// The number of sequences that have been freed, which is the clock for eviction.
    freed_count: u64,
}

/// What one of llama.cpp's sequence ids holds once the planned step has run.
#[derive(Default)]
struct KvSlot {
    salt: Vec<u8>,
    /// The tokens that are computed, or that the next step will compute.
    tokens: Vec<Token>,
    /// The cell of each token.
    cells: Vec<CellId>,
    /// The length that the running sequence has memory for, or `None` if the slot is idle.
    reserved_length: Option<usize>,
    /// The engine's `freed_count` when the slot became idle. It is 0 for an empty slot, which is
    /// therefore taken first.
    freed_at: u64,
}

impl KvSlot {
    fn is_running(&self) -> bool {
        self.reserved_length.is_some()
    }
}

/// The first `length` tokens of a slot.
#[derive(Clone, Copy)]
struct SlotPrefix {
    slot: usize,
    length: usize,
}

impl LlamaCpp {
    /// Loads a file whose [`ModelHeader`](crate::ModelHeader) has been read. A file that has not
    /// passed that check may end the process.
    pub fn load(path: &Path, options: &LlamaCppOptions) -> Result<Self> {
        let LlamaCppOptions { threads, cells, token_budget, .. } = *options;
        let slots = (options.sequences + SPARE_SLOTS).min(options.max_slots).clamp(2, MAX_SLOTS);
        let model = LlamaModel::load(path, LoadMode::On(&options.gpus))?;
        let context =
            LlamaContext::new(model, ContextSizes { cells, slots, token_budget, threads })?;
        Ok(Self::new(context, cells, slots))
    }
}

impl<M: SlotMemory> LlamaCpp<M> {
    fn new(memory: M, capacity: usize, slot_count: usize) -> Self {
        Self {
            memory,
            capacity,
            cells: CellPool::default(),
            slots: (0..slot_count).map(|_| KvSlot::default()).collect(),
            plan: StepPlan::default(),
            freed_count: 0,
        }
    }

    /// Returns the most sequences that can run at once.
    pub fn max_sequences(&self) -> usize {
        self.slots.len() - 1
    }

    /// Returns the number of cells that running sequences have, or have reserved.
    fn held_cells(&self) -> usize {
        let unused = |slot: &KvSlot| Some(slot.reserved_length?.saturating_sub(slot.tokens.len()));
        self.cells.pinned() + self.slots.iter().filter_map(unused).sum::<usize>()
    }

    /// Returns the length that a slot will have in llama.cpp when the next edit is made.
    fn length_at_next_edit(&self, slot: usize) -> usize {
        self.plan.first_open_position(slot).unwrap_or(self.slots[slot].tokens.len())
    }

    /// Returns how many more cells are pinned once a running sequence shares the prefix.
    fn cells_to_pin(&self, SlotPrefix { slot, length }: SlotPrefix) -> usize {
        self.cells.count_unpinned(&self.slots[slot].cells[..length])
    }

    /// Returns the eligible slot that has been idle the longest.
    fn oldest_idle_slot(&self, is_eligible: impl Fn(usize, &KvSlot) -> bool) -> Option<usize> {
        let slots = self.slots.iter().enumerate();
        let idle = slots.filter(|&(index, slot)| !slot.is_running() && is_eligible(index, slot));
        idle.min_by_key(|(_, slot)| slot.freed_at).map(|(index, _)| index)
    }

    /// Finds the longest prefix of `tokens` that can be copied, if it goes well beyond the tokens
    /// that are `computed` already.
    fn find_prefix(&self, tokens: &[Token], salt: &[u8], computed: usize) -> Option<SlotPrefix> {
        let min_length = computed + MIN_REUSED_TOKENS;
        if tokens.len() < min_length {
            return None;
        }
        let same_salt = self.slots.iter().enumerate().filter(|(_, slot)| slot.salt == salt);
        let prefixes = same_salt.map(|(index, slot)| SlotPrefix {
            slot: index,
            length: slot.tokens.iter().zip(tokens).take_while(|(a, b)| a == b).count(),
        });
        let usable =
            prefixes.filter(|&prefix| prefix.length >= min_length && self.can_copy(prefix));
        // Of equal prefixes, that of a running sequence is best, since its cells are pinned anyway.
        usable.max_by_key(|prefix| (prefix.length, self.slots[prefix.slot].is_running()))
    }

    /// Returns whether llama.cpp will have all that it needs to continue from the end of the prefix.
    fn can_copy(&self, SlotPrefix { slot, length }: SlotPrefix) -> bool {
        let source_length = self.length_at_next_edit(slot);
        if length >= source_length {
            // The copy is made when the slot has exactly this length, so nothing is rewound.
            return true;
        }
        match self.memory.rewind() {
            Rewind::Always => true,
            Rewind::Window(window) if source_length < window => true,
            // An earlier pass of this step could overwrite what is there now.
            Rewind::Window(window) => {
                self.plan.is_in_first_pass()
                    && self.memory.first_position(slot) <= length.saturating_sub(window)
            }
            Rewind::Never => false,
        }
    }

    /// Replaces the contents of the running slot `to` with another slot's prefix.
    fn copy_prefix(&mut self, SlotPrefix { slot: from, length }: SlotPrefix, to: usize) {
        let source_length = self.length_at_next_edit(from);
        if length > source_length {
            self.plan.start_pass_at(from, length);
        }
        self.clear_slot(to);
        let edit = SlotEdit::Copy { from, to, length: (length < source_length).then_some(length) };
        self.plan.edit(&mut self.memory, edit);
        let [from, to] = self.slots.get_disjoint_mut([from, to]).expect("a copy is longer");
        to.tokens.extend_from_slice(&from.tokens[..length]);
        to.cells.extend_from_slice(&from.cells[..length]);
        self.cells.share(&to.cells);
    }

    fn clear_slot(&mut self, index: usize) {
        let slot = &mut self.slots[index];
        if slot.tokens.is_empty() {
            return;
        }
        if slot.is_running() {
            self.cells.unpin(&slot.cells);
        }
        self.cells.release(&slot.cells);
        slot.tokens = Vec::new();
        slot.cells = Vec::new();
        slot.freed_at = 0;
        self.plan.edit(&mut self.memory, SlotEdit::Clear(index));
    }
}

impl<M: SlotMemory> Engine for LlamaCpp<M> {
    fn admit(&mut self, prompt: Prompt<'_>, reusable: usize) -> Option<SequenceHandle> {
        let Prompt { tokens, salt, .. } = prompt;
        let running = self.slots.iter().filter(|slot| slot.is_running()).count();
        let prefix = self.find_prefix(&tokens[..reusable], salt, 0);
        let already_pinned = prefix.map_or(0, |prefix| prefix.length - self.cells_to_pin(prefix));
        if running == self.max_sequences()
            || self.held_cells() + tokens.len() - already_pinned > self.capacity
        {
            return None;
        }
        let index =
            self.oldest_idle_slot(|index, _| prefix.is_none_or(|prefix| prefix.slot != index))?;
        self.clear_slot(index);
        self.slots[index].salt = salt.to_vec();
        self.slots[index].reserved_length = Some(tokens.len());
        if let Some(prefix) = prefix {
            self.copy_prefix(prefix, index);
        }
        Some(SequenceHandle(index))
    }

    fn reuse_prefix(&mut self, SequenceHandle(index): SequenceHandle, prompt: Prompt<'_>) -> usize {
        let computed = self.slots[index].tokens.len();
        if let Some(prefix) = self.find_prefix(prompt.tokens, &self.slots[index].salt, computed) {
            // The copy pins more cells, but needs none of those that were reserved for its tokens.
            let skipped = prefix.length - computed;
            if self.held_cells() + self.cells_to_pin(prefix) <= self.capacity + skipped {
                self.copy_prefix(prefix, index);
            }
        }
        self.slots[index].tokens.len()
    }

    fn grow(&mut self, SequenceHandle(index): SequenceHandle, length: usize) -> bool {
        let reserved =
            self.slots[index].reserved_length.expect("a sequence is used only until it is freed");
        let has_room = self.held_cells() + length.saturating_sub(reserved) <= self.capacity;
        if has_room {
            self.slots[index].reserved_length = Some(reserved.max(length));
        }
        has_room
    }

    fn add_chunk(&mut self, sequence: SequenceHandle, prompt: Prompt<'_>, logits_from: usize) {
        let SequenceHandle(index) = sequence;
        let positions = self.slots[index].tokens.len()..prompt.tokens.len();
        while self.cells.used() + positions.len() > self.capacity {
            let evicted = self.oldest_idle_slot(|_, slot| !slot.tokens.is_empty());
            self.clear_slot(evicted.expect("the cells were set aside"));
        }
        let slot = &mut self.slots[index];
        slot.tokens.extend_from_slice(&prompt.tokens[positions.clone()]);
        slot.cells.extend(positions.clone().map(|_| self.cells.allocate()));
        let rows = positions.map(|position| SlotRow {
            slot: index,
            position,
            token: prompt.tokens[position],
            wants_logits: position >= logits_from,
        });
        self.plan.add_chunk(index, rows);
    }

    fn step(&mut self, on_logits: OnLogits<'_>) -> Result<()> {
        let result = std::mem::take(&mut self.plan).run(&mut self.memory, on_logits);
        if result.is_err() {
            for index in 0..self.slots.len() {
                self.clear_slot(index);
                // If the failure came before a planned edit, llama.cpp may still have tokens in a
                // slot that we count as empty.
                self.memory.edit(SlotEdit::Clear(index));
            }
        }
        result
    }

    fn free(&mut self, SequenceHandle(index): SequenceHandle) {
        let slot = &mut self.slots[index];
        self.cells.unpin(&slot.cells);
        self.freed_count += 1;
        slot.reserved_length = None;
        slot.freed_at = if slot.tokens.is_empty() { 0 } else { self.freed_count };
    }

    fn kv_usage(&self) -> f64 {
        self.held_cells() as f64 / self.capacity as f64
    }
}

#[cfg(test)]
mod tests;
