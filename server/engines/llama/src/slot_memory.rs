//! What the engine needs of a llama.cpp context. A *slot* is one of that context's sequence ids.

use despina_engine::Token;
use despina_tensor::Result;

/// A model's KV memory, divided among slots. The tests have a fake one.
pub trait SlotMemory: Send {
    fn rewind(&self) -> Rewind;

    /// Returns the position from which every layer still has the slot's tokens.
    fn first_position(&self, slot: usize) -> usize;

    fn edit(&mut self, edit: SlotEdit);

    /// Computes `rows`. For each row that wants logits, `on_logits` gets them with the row's index.
    fn decode(
        &mut self,
        rows: &[SlotRow],
        on_logits: &mut dyn FnMut(usize, &mut [f32]),
    ) -> Result<()>;
}

/// Whether a model can continue a sequence from a position before its end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rewind {
    Always,
    /// Some layers attend only to so many tokens, and llama.cpp may overwrite the cells before those.
    Window(usize),
    /// Some layers keep one recurrent state for the whole sequence.
    Never,
}

/// A change to a slot's contents that computes nothing.
#[derive(Clone, Copy)]
pub enum SlotEdit {
    Clear(usize),
    /// Copies the first `length` tokens of a slot, or all of them, into an empty slot.
    Copy {
        from: usize,
        to: usize,
        length: Option<usize>,
    },
}

/// One token to compute, at the end of a slot.
#[derive(Clone, Copy)]
pub struct SlotRow {
    pub slot: usize,
    pub position: usize,
    pub token: Token,
    pub wants_logits: bool,
}
