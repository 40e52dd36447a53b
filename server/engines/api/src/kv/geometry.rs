//! The sizes of a model's blocks, and what follows from them for a sequence of some length.

use std::{num::NonZeroUsize, ops::Range};

use super::CHECKPOINT_TOKENS;
use crate::PAGE_TOKENS;

/// How an executor cuts a model's KV memory into pages.
#[derive(Clone, Debug)]
pub struct KvGeometry {
    pub page_bytes: usize,
    /// The groups, in the order of [`KvLayout::group_windows`](super::KvLayout::group_windows).
    pub groups: Vec<KvGroup>,
    /// The size of the recurrent layers' state, if the model has any.
    pub state: Option<StatePages>,
}

/// The attention layers that have the same window.
#[derive(Clone, Copy, Debug)]
pub struct KvGroup {
    pub window: Option<usize>,
    /// The number of pages in one block.
    pub block_pages: usize,
}

/// The number of pages that the state of all recurrent layers takes.
#[derive(Clone, Copy, Debug)]
pub struct StatePages {
    /// Those of a running sequence's own state.
    pub live: usize,
    pub checkpoint: usize,
}

impl KvGeometry {
    /// Describes a model whose layers all attend to every token.
    pub fn plain(page_bytes: usize) -> Self {
        Self { page_bytes, groups: vec![KvGroup { window: None, block_pages: 1 }], state: None }
    }

    /// Returns how many consecutive blocks of the routed group a sequence needs in order to resume
    /// after them, or `None` if it needs all from its start.
    pub fn blocks_to_resume(&self) -> Option<NonZeroUsize> {
        let blocks = match self.state {
            Some(_) => 1,
            None => (self.groups.last()?.window? - 1).div_ceil(PAGE_TOKENS),
        };
        NonZeroUsize::new(blocks.max(1))
    }

    /// Returns the most pages that a sequence of `length` tokens needs at once, if no step computes
    /// more than `chunk_tokens` of them.
    pub fn pages_to_run(&self, length: usize, chunk_tokens: usize) -> usize {
        let group_pages = |group: &KvGroup| {
            group.held_blocks(0, length, chunk_tokens).len().saturating_mul(group.block_pages)
        };
        let state_pages = self.state.map_or(0, |state| state.live + state.checkpoint);
        self.groups.iter().map(group_pages).fold(state_pages, usize::saturating_add)
    }

    /// Returns the pages that the prefix cache takes for all blocks and checkpoints of
    /// [`CHECKPOINT_TOKENS`] tokens.
    pub fn pages_between_checkpoints(&self) -> usize {
        let block_pages: usize = self.groups.iter().map(|group| group.block_pages).sum();
        block_pages * (CHECKPOINT_TOKENS / PAGE_TOKENS)
            + self.state.map_or(0, |state| state.checkpoint)
    }

    /// Returns the number under which checkpoints are keyed, as if they were one more group.
    pub(super) fn checkpoint_group(&self) -> usize {
        self.groups.len()
    }

    /// Returns the *routed group*, whose blocks leave the cache first. Where enough of those are cached, a
    /// sequence can almost always resume, so they are the blocks that a router is told of.
    pub(super) fn routed_group(&self) -> usize {
        self.checkpoint_group() - usize::from(self.state.is_none())
    }
}

impl KvGroup {
    /// Returns the first block that the token in `slot` attends to.
    pub(super) fn first_block(self, slot: usize) -> usize {
        self.window.map_or(0, |window| (slot + 1).saturating_sub(window) / PAGE_TOKENS)
    }

    /// Returns the blocks that a sequence of `length` tokens holds, when it needs none before
    /// `first`. With a window, those are as many as the window and one chunk can touch.
    pub(super) fn held_blocks(
        self,
        first: usize,
        length: usize,
        chunk_tokens: usize,
    ) -> Range<usize> {
        let most_blocks = self.window.map_or(usize::MAX, |window| {
            window.saturating_add(chunk_tokens).div_ceil(PAGE_TOKENS) + 1
        });
        first..length.div_ceil(PAGE_TOKENS).min(first.saturating_add(most_blocks))
    }
}
