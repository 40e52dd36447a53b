//! The work of the next step, in the order that makes its copies right.
//!
//! llama.cpp can copy only what it has computed. So a step is one or more *passes*, each a list of
//! edits and then a batch. A copy of tokens that are still to be computed starts a new pass.

use despina_engine::OnLogits;
use despina_tensor::Result;

use crate::slot_memory::{SlotEdit, SlotMemory, SlotRow};

/// The passes of the next step.
#[derive(Default)]
pub struct StepPlan {
    closed_passes: Vec<Pass>,
    /// The last pass, to which edits and rows are added.
    open_pass: Pass,
    /// The slot of each chunk, by the chunk's number.
    chunk_slots: Vec<usize>,
}

#[derive(Default)]
struct Pass {
    edits: Vec<SlotEdit>,
    rows: Vec<SlotRow>,
}

impl StepPlan {
    /// Returns whether no pass comes before the open one, so that an edit finds the memory as it is now.
    pub fn is_in_first_pass(&self) -> bool {
        self.closed_passes.is_empty()
    }

    /// Has an edit made before the open pass's batch. In the first pass, it is made at once.
    pub fn edit(&mut self, memory: &mut impl SlotMemory, edit: SlotEdit) {
        if self.is_in_first_pass() {
            memory.edit(edit);
        } else {
            self.open_pass.edits.push(edit);
        }
    }

    pub fn add_chunk(&mut self, slot: usize, rows: impl Iterator<Item = SlotRow>) {
        self.chunk_slots.push(slot);
        self.open_pass.rows.extend(rows);
    }

    /// Returns the position of the slot's first row in the open pass, if it has a row there.
    pub fn first_open_position(&self, slot: usize) -> Option<usize> {
        self.open_pass.rows.iter().find(|row| row.slot == slot).map(|row| row.position)
    }

    /// Starts a new pass, whose edits find exactly `length` tokens in the slot.
    pub fn start_pass_at(&mut self, slot: usize, length: usize) {
        let is_later = |row: &mut SlotRow| row.slot == slot && row.position >= length;
        let rows = self.open_pass.rows.extract_if(.., is_later).collect();
        let closed = std::mem::replace(&mut self.open_pass, Pass { edits: Vec::new(), rows });
        self.closed_passes.push(closed);
    }

    pub fn run(self, memory: &mut impl SlotMemory, on_logits: OnLogits<'_>) -> Result<()> {
        for Pass { edits, rows } in self.closed_passes.into_iter().chain([self.open_pass]) {
            for edit in edits {
                memory.edit(edit);
            }
            memory.decode(&rows, &mut |index, logits| {
                let row = rows[index];
                let chunk = self.chunk_slots.iter().position(|&slot| slot == row.slot);
                on_logits(chunk.expect("a row comes from a chunk"), row.position, logits);
            })?;
        }
        Ok(())
    }
}
