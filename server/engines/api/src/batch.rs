//! One step's work, as a plain value that any executor can run.

use crate::{DeviceDraws, PageTable, Token};

/// The tokens that one step computes.
///
/// The rows of one chunk are consecutive and in order. Sequences with a common prefix are
/// neighbours, so that an executor can read their shared pages once.
pub struct Batch<'a> {
    pub rows: Vec<Row<'a>>,
    /// An executor that does not draw tokens ignores this, and reports every row's logits.
    pub draws: Option<&'a dyn DeviceDraws>,
}

/// One token of a batch.
#[derive(Clone, Copy)]
pub struct Row<'a> {
    /// The pages of the row's sequence.
    pub sequence: &'a PageTable,
    /// The number of the row's chunk in its step, under which its logits are reported.
    pub chunk: usize,
    pub input: RowInput,
    /// The token's index in its sequence. It says where the row's key and value are stored, and
    /// which others the row attends to.
    pub slot: usize,
    /// The position that RoPE encodes. For text it equals the slot.
    pub position: usize,
    pub output: RowOutput,
}

/// What enters the first layer for a row.
#[derive(Clone, Copy)]
pub enum RowInput {
    Token(Token),
}

/// What a row asks for, apart from having its key and value stored.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum RowOutput {
    Nothing,
    Logits,
    /// The logits after a draft token. They are reported after those of the row before, and on the
    /// same thread, because they count only if the token that was drawn there equals the draft.
    DraftLogits,
}

impl Row<'_> {
    #[inline]
    pub fn is_draft(&self) -> bool {
        self.output == RowOutput::DraftLogits
    }

    /// Returns whether the row must go through the whole model, and not only store its keys and
    /// values.
    #[inline]
    pub fn is_wanted(&self) -> bool {
        self.output != RowOutput::Nothing
    }
}
