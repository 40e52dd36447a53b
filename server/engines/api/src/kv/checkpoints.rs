//! The recurrent state of sequences, and when it is copied into the prefix cache.
//!
//! A state cannot be rewound, so a prompt can be resumed only where a checkpoint was taken.

use super::{Checkpoint, KvManager, PageTable, block_pool::BlockKey};
use crate::PAGE_TOKENS;

/// A checkpoint is taken after every so many tokens, so no more than these of a common prefix are
/// computed again.
pub const CHECKPOINT_TOKENS: usize = 256;

const CHECKPOINT_BLOCKS: usize = CHECKPOINT_TOKENS / PAGE_TOKENS;

impl KvManager {
    /// Gives the table pages for the checkpoints that are due in a chunk, which runs from
    /// `first_slot` to the table's computed tokens. One that finds no pages is left out.
    pub fn add_checkpoints(&mut self, table: &mut PageTable, first_slot: usize) {
        let Some(state) = self.geometry.state else { return };
        let mut blocks = next_checkpoint(table, first_slot);
        while blocks <= table.computed_blocks() {
            let tokens = blocks * PAGE_TOKENS;
            let is_cached = self.pool.touch(self.checkpoint_key(table, blocks));
            if !is_cached && state.checkpoint <= self.pool.available() {
                let id = self.pool.allocate(state.checkpoint);
                table
                    .new_checkpoints
                    .push(Checkpoint { tokens, pages: self.pool.pages(id).collect() });
            }
            blocks = next_checkpoint(table, tokens);
        }
    }

    /// Returns whether `table` could resume at the checkpoint that `other` is to take next, as that
    /// goes on from `other_slot`. It should then wait, and not compute the same tokens.
    pub fn is_about_to_share(
        &self,
        table: &PageTable,
        other: &PageTable,
        other_slot: usize,
    ) -> bool {
        if self.geometry.state.is_none() {
            return false;
        }
        let blocks = next_checkpoint(other, other_slot);
        (table.computed_blocks() + 1..=table.reusable_blocks).contains(&blocks)
            && table.prefix_key(blocks).is_some_and(|key| other.prefix_key(blocks) == Some(key))
    }

    /// Returns the number of pages that [`Self::resume_state`] would take from the available ones.
    pub(super) fn pages_to_resume_state(&self, table: &PageTable, blocks: usize) -> usize {
        let Some(state) = self.geometry.state else { return 0 };
        let is_unheld = blocks > 0
            && (self.pool.find(self.checkpoint_key(table, blocks).hash()))
                .is_some_and(|id| self.pool.holders(id) == 0);
        state.live - table.state.len() + if is_unheld { state.checkpoint } else { 0 }
    }

    /// Gives the table pages for its own state, and the checkpoint after `blocks` blocks.
    pub(super) fn resume_state(&mut self, table: &mut PageTable, blocks: usize) {
        let Some(state) = self.geometry.state else { return };
        if blocks > 0 {
            self.release_resumed_checkpoint(table);
            let key = self.checkpoint_key(table, blocks);
            let id = self.pool.find(key.hash()).expect("it has been found");
            self.pool.hold(id);
            table.resumed_checkpoint = Some(self.pool.pages(id).collect());
        }
        if table.state.is_empty() {
            let id = self.pool.allocate(state.live);
            table.state.extend(self.pool.pages(id));
        }
    }

    /// Puts the checkpoints that a step has written in the cache. Unlike a block of keys and values,
    /// one cannot be used by the step that writes it.
    pub(super) fn finish_checkpoints(&mut self, table: &mut PageTable) {
        self.release_resumed_checkpoint(table);
        for Checkpoint { tokens, pages } in std::mem::take(&mut table.new_checkpoints) {
            self.pool.cache(pages[0], self.checkpoint_key(table, tokens / PAGE_TOKENS));
            self.pool.release(pages[0]);
        }
    }

    /// Releases all of a table's state. The checkpoints that the conversation's next turn is
    /// likeliest to need become as recent as the sequence's other blocks.
    pub(super) fn free_state(&mut self, table: &mut PageTable) {
        let Some(&live) = table.state.first() else { return };
        self.release_resumed_checkpoint(table);
        self.pool.release(live);
        for checkpoint in table.new_checkpoints.drain(..) {
            self.pool.release(checkpoint.pages[0]);
        }
        let computed = table.computed_blocks();
        let regular = |blocks: usize| blocks - blocks % CHECKPOINT_BLOCKS;
        // An edit at the end of the prompt may reach back before the checkpoint there.
        let before_prompt_end = regular(table.prompt_blocks.saturating_sub(1));
        for blocks in [regular(computed), table.prompt_blocks, before_prompt_end] {
            if (1..=computed).contains(&blocks) {
                self.pool.touch(self.checkpoint_key(table, blocks));
            }
        }
    }

    fn release_resumed_checkpoint(&mut self, table: &mut PageTable) {
        if let Some(pages) = table.resumed_checkpoint.take() {
            self.pool.release(pages[0]);
        }
    }

    fn checkpoint_key(&self, table: &PageTable, blocks: usize) -> BlockKey {
        table.key(self.geometry.checkpoint_group(), blocks - 1)
    }
}

/// Returns the number of blocks after which a sequence that is at `slot` takes its next checkpoint.
/// Beside the regular ones, there is one at the end of its prompt, and one where it parts from an
/// earlier sequence, since later ones are likely to part there too.
fn next_checkpoint(table: &PageTable, slot: usize) -> usize {
    let first = slot / PAGE_TOKENS + 1;
    let special = [table.prompt_blocks, table.common_blocks].into_iter();
    special
        .filter(|&blocks| blocks >= first)
        .fold(first.next_multiple_of(CHECKPOINT_BLOCKS), usize::min)
}
