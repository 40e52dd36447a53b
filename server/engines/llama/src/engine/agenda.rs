//! The work of the next step, in the order that makes its copies right.
//!
//! llama.cpp copies only what it has computed. So a step is one or more passes, each a list of
//! edits and then a batch, and a copy of tokens that are still to be computed starts a new pass.

use despina_engine::OnLogits;
use despina_tensor::Result;

use super::memory::{Edit, Memory, Row};

#[derive(Default)]
pub struct Agenda {
    closed: Vec<Pass>,
    open: Pass,
    /// The slot of each chunk.
    chunks: Vec<usize>,
}

#[derive(Default)]
struct Pass {
    edits: Vec<Edit>,
    rows: Vec<Row>,
}

impl Agenda {
    /// Whether an edit would find the memory as it is now.
    pub fn is_current(&self) -> bool {
        self.closed.is_empty()
    }

    /// The edit comes before the open pass's batch.
    pub fn edit(&mut self, memory: &mut impl Memory, edit: Edit) {
        if self.is_current() { memory.edit(edit) } else { self.open.edits.push(edit) }
    }

    pub fn add_chunk(&mut self, slot: usize, rows: impl Iterator<Item = Row>) {
        self.chunks.push(slot);
        self.open.rows.extend(rows);
    }

    /// Where the slot's rows in the open pass begin.
    pub fn first_open_position(&self, slot: usize) -> Option<usize> {
        self.open.rows.iter().find(|row| row.slot == slot).map(|row| row.position)
    }

    /// Starts a pass whose edits find exactly `length` tokens in the slot.
    pub fn cut(&mut self, slot: usize, length: usize) {
        let later = self.open.rows.extract_if(.., |row| row.slot == slot && row.position >= length);
        let next = Pass { edits: Vec::new(), rows: later.collect() };
        self.closed.push(std::mem::replace(&mut self.open, next));
    }

    pub fn run(self, memory: &mut impl Memory, on_logits: OnLogits<'_>) -> Result<()> {
        for Pass { edits, rows } in self.closed.into_iter().chain([self.open]) {
            edits.into_iter().for_each(|edit| memory.edit(edit));
            memory.decode(&rows, &mut |at, logits| {
                let chunk = self.chunks.iter().position(|&slot| slot == rows[at].slot);
                on_logits(chunk.expect("a row comes from a chunk"), rows[at].position, logits);
            })?;
        }
        Ok(())
    }
}
