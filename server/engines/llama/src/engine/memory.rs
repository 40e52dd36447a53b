//! What the engine needs of a llama.cpp context. A slot is one of its sequence ids.

use despina_engine::Token;
use despina_tensor::Result;

pub trait Memory: Send {
    fn rewind(&self) -> Rewind;

    /// Every layer still has the slot's tokens from this position on.
    fn first_position(&self, slot: usize) -> usize;

    fn edit(&mut self, edit: Edit);

    /// Gives `on_logits` the place in `rows` of each one that wants logits.
    fn decode(&mut self, rows: &[Row], on_logits: &mut dyn FnMut(usize, &mut [f32])) -> Result<()>;
}

/// Whether a sequence can be taken up from before its end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rewind {
    Always,
    /// Some layers see only so many tokens, and llama.cpp may overwrite the cells before those.
    Window(usize),
    /// Some layers keep one state for the whole sequence.
    Never,
}

#[derive(Clone, Copy)]
pub enum Edit {
    Clear(usize),
    /// Into an empty slot. Without a length, all of the source.
    Copy {
        from: usize,
        to: usize,
        length: Option<usize>,
    },
}

#[derive(Clone, Copy)]
pub struct Row {
    pub slot: usize,
    pub position: usize,
    pub token: Token,
    pub wants_logits: bool,
}
