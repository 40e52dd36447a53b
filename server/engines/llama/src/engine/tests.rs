//! Tests the engine with random traffic, on a memory that is as strict as llama.cpp's, and forgets all that it may.

use std::{collections::HashSet, sync::Mutex};

use despina_tensor::Error;
use fastrand::Rng;

use super::*;

const CAPACITY: usize = 300;
const SLOTS: usize = 6;

/// A fake memory that panics where llama.cpp would fail or compute something wrong.
struct StrictMemory {
    rewind: Rewind,
    /// The tokens of each slot, each with the number of its cell.
    slots: [Vec<(Token, usize)>; SLOTS],
    first_positions: [usize; SLOTS],
    computed: usize,
    fails_next: bool,
}

/// Returns a number that stands for the logits after these tokens.
fn digest(tokens: impl Iterator<Item = Token>) -> f32 {
    tokens.fold(1, |sum, token| (sum * 31 + token) % 1_000_003) as f32
}

impl SlotMemory for StrictMemory {
    fn rewind(&self) -> Rewind {
        self.rewind
    }

    fn first_position(&self, slot: usize) -> usize {
        self.first_positions[slot]
    }

    fn edit(&mut self, edit: SlotEdit) {
        match edit {
            SlotEdit::Clear(slot) => {
                self.slots[slot].clear();
                self.first_positions[slot] = 0;
            }
            SlotEdit::Copy { from, to, length } => {
                assert!(self.slots[to].is_empty());
                assert!(length.is_none() || self.rewind != Rewind::Never);
                let source = &self.slots[from];
                self.slots[to] = source[..length.unwrap_or(source.len())].to_vec();
                self.first_positions[to] = self.first_positions[from];
            }
        }
    }

    fn decode(
        &mut self,
        rows: &[SlotRow],
        on_logits: &mut dyn FnMut(usize, &mut [f32]),
    ) -> Result<()> {
        if std::mem::take(&mut self.fails_next) {
            return Err(Error::internal("the device is lost"));
        }
        let window = if let Rewind::Window(window) = self.rewind { window } else { usize::MAX };
        for (index, row) in rows.iter().enumerate() {
            let slot = &mut self.slots[row.slot];
            assert_eq!(row.position, slot.len());
            assert!(self.first_positions[row.slot] <= (row.position + 1).saturating_sub(window));
            self.computed += 1;
            slot.push((row.token, self.computed));
            if row.wants_logits {
                on_logits(index, &mut [digest(slot.iter().map(|&(token, _)| token))]);
            }
        }
        assert!(self.slots.iter().flatten().collect::<HashSet<_>>().len() <= CAPACITY);
        for (first, slot) in self.first_positions.iter_mut().zip(&self.slots) {
            *first = (slot.len() + 1).saturating_sub(window);
        }
        Ok(())
    }
}

fn engine(rewind: Rewind) -> LlamaCpp<StrictMemory> {
    let memory = StrictMemory {
        rewind,
        slots: Default::default(),
        first_positions: [0; SLOTS],
        computed: 0,
        fails_next: false,
    };
    LlamaCpp::new(memory, CAPACITY, SLOTS)
}

/// Runs prompts in one step, and frees them. Returns how many tokens of each were reused.
fn serve(
    engine: &mut LlamaCpp<StrictMemory>,
    prompts: &[(std::ops::Range<Token>, &str)],
) -> Vec<usize> {
    let started = prompts.iter().map(|(tokens, salt)| {
        let tokens: Vec<_> = tokens.clone().collect();
        let last = tokens.len() - 1;
        let prompt = Prompt::new(&tokens, salt.as_bytes());
        let sequence = engine.admit(prompt, last).unwrap();
        let reused = engine.reuse_prefix(sequence, prompt.prefix(last));
        engine.add_chunk(sequence, prompt, last);
        (sequence, reused)
    });
    let (sequences, reused): (Vec<_>, _) = started.unzip();
    engine.step(&|_, _, _| {}).unwrap();
    for sequence in sequences {
        engine.free(sequence);
    }
    reused
}

#[test]
fn a_prompt_is_reused_only_as_far_as_the_model_can_rewind() {
    let cases = [
        (Rewind::Always, 29),
        (Rewind::Window(64), 29),
        (Rewind::Window(8), 0),
        (Rewind::Never, 0),
    ];
    for (rewind, partly) in cases {
        let engine = &mut engine(rewind);
        assert_eq!(serve(engine, &[(0..40, "a"), (0..40, "a"), (0..40, "a")]), [0, 39, 39]);
        assert_eq!(engine.memory.computed, 42);
        assert_eq!(serve(engine, &[(0..50, "a"), (0..50, "b")]), [40, 0]);
        assert_eq!(serve(engine, &[(0..30, "a")]), [partly], "{rewind:?}");
    }
}

#[test]
fn the_oldest_prompt_is_evicted_first() {
    let engine = &mut engine(Rewind::Always);
    for start in [0, 1000, 2000] {
        serve(engine, &[(start..start + 120, "")]);
    }
    assert_eq!(serve(engine, &[(1000..1121, ""), (0..121, "")]), [120, 0]);
}

struct RunningSequence {
    sequence: SequenceHandle,
    tokens: Vec<Token>,
}

/// Ends, admits and advances sequences at random, and checks their logits. Returns how many tokens
/// were skipped.
fn random_step(
    engine: &mut LlamaCpp<StrictMemory>,
    running: &mut Vec<RunningSequence>,
    rng: &mut Rng,
) -> usize {
    running.retain(|entry| {
        let stays = rng.u8(..8) > 0 && engine.grow(entry.sequence, entry.tokens.len());
        if !stays {
            engine.free(entry.sequence);
        }
        stays
    });
    let mut ends = Vec::new();
    let mut skipped = 0;
    let arrivals = rng.usize(..4);
    for index in 0..running.len() + arrivals {
        let before =
            running.get(index).map_or(0, |entry| engine.slots[entry.sequence.0].tokens.len());
        if index == running.len() {
            let fork = rng.u32(..8) * 20;
            let branch = rng.u32(..2);
            let token = |position| position + branch * u32::from(position >= fork);
            let tokens: Vec<_> = (0..rng.u32(1..150)).map(token).collect();
            let prompt = Prompt::new(&tokens, b"");
            let Some(sequence) = engine.admit(prompt, tokens.len() - 1) else { break };
            running.push(RunningSequence { sequence, tokens });
        }
        let RunningSequence { sequence, tokens } = &running[index];
        let prompt = Prompt::new(tokens, b"");
        let start = engine.reuse_prefix(*sequence, prompt.prefix(tokens.len() - 1));
        let end = tokens.len().min(start + rng.usize(1..60));
        engine.add_chunk(*sequence, prompt.prefix(end), end - 1);
        ends.push(end);
        skipped += start - before;
    }
    engine.memory.fails_next = rng.u8(..100) == 0;
    let seen = Mutex::new(vec![None; ends.len()]);
    let result = engine
        .step(&|chunk, position, logits| seen.lock().unwrap()[chunk] = Some((position, logits[0])));
    if result.is_err() {
        for entry in running.drain(..) {
            engine.free(entry.sequence);
        }
    }
    for ((entry, end), seen) in running.iter_mut().zip(ends).zip(seen.into_inner().unwrap()) {
        assert_eq!(seen, Some((end - 1, digest(entry.tokens[..end].iter().copied()))));
        if end == entry.tokens.len() {
            entry.tokens.push(end as Token);
        }
    }
    skipped
}

#[test]
fn whatever_is_skipped_is_there_and_memory_never_overflows() {
    for rewind in [Rewind::Always, Rewind::Window(24), Rewind::Window(70), Rewind::Never] {
        let mut engine = engine(rewind);
        let mut running = Vec::new();
        let mut rng = Rng::with_seed(1);
        let steps = (0..5000).map(|_| random_step(&mut engine, &mut running, &mut rng));
        assert!(steps.sum::<usize>() > 5000, "{rewind:?}");
        for entry in running {
            engine.free(entry.sequence);
        }
        assert_eq!(engine.kv_usage(), 0.0);
    }
}
