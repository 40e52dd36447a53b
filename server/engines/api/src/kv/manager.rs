//! Gives blocks to sequences, and finds how much of a prompt the prefix cache can stand in for.

use std::ops::Range;

use super::{KvEvent, KvGeometry, PageTable, block_pool::BlockPool};
use crate::{PAGE_TOKENS, Prompt};

/// Manages all of one model's KV pages.
pub struct KvManager {
    pub(super) pool: BlockPool,
    pub(super) geometry: KvGeometry,
    /// The most tokens of one sequence that a step computes. A window's blocks are held for so many.
    chunk_tokens: usize,
}

impl KvManager {
    pub fn new(geometry: KvGeometry, pages: usize, chunk_tokens: usize) -> Self {
        Self { pool: BlockPool::new(pages, geometry.routed_group()), geometry, chunk_tokens }
    }

    /// Keeps the prefix cache within the memory that sequences have already used. This is for when
    /// requests share nothing, and so only the choices of one request can find a cached block.
    pub fn evict_early(&mut self) {
        self.pool.evicts_early = true;
    }

    /// Empties the prefix cache, and starts again with so many pages. No sequence may hold any.
    pub fn resize(&mut self, pages: usize) {
        self.pool.resize(pages);
    }

    /// Returns the share of the pages that sequences hold, from 0 to 1.
    pub fn usage(&self) -> f64 {
        self.pool.usage()
    }

    /// Returns the most pages that a sequence of `length` tokens holds.
    pub fn pages_to_run(&self, length: usize) -> usize {
        self.geometry.pages_to_run(length, self.chunk_tokens)
    }

    /// Returns a table with the pages that `prompt` needs, of which up to `reusable` tokens may
    /// come from the cache. If there are too few pages, it returns `None` and changes nothing.
    pub fn admit(&mut self, prompt: Prompt<'_>, reusable: usize) -> Option<PageTable> {
        let mut table = PageTable::new(prompt, &self.geometry);
        let blocks = self.find_resumable(&mut table, prompt.prefix(reusable));
        if !self.resume(&mut table, blocks) {
            return None;
        }
        if self.geometry.state.is_some() {
            // Other sequences look ahead in this one, for a checkpoint that is worth waiting for.
            table.hash(prompt, prompt.full_pages());
        }
        Some(table)
    }

    /// Moves the table ahead, as far into `prompt` as the cache and the available pages allow.
    pub fn reuse_prefix(&mut self, table: &mut PageTable, prompt: Prompt<'_>) {
        let blocks = self.find_resumable(table, prompt);
        if blocks > table.computed_blocks() {
            self.resume(table, blocks);
        }
    }

    /// Adds the pages that the table needs for `length` tokens. Returns whether there were enough.
    pub fn grow(&mut self, table: &mut PageTable, length: usize) -> bool {
        let groups = 0..table.groups.len();
        let missing_pages = groups.clone().map(|group| {
            self.missing_blocks(table, group, length).len()
                * self.geometry.groups[group].block_pages
        });
        if missing_pages.sum::<usize>() > self.pool.available() {
            return false;
        }
        for group in groups {
            for block in self.missing_blocks(table, group, length) {
                let id = self.pool.allocate(self.geometry.groups[group].block_pages);
                table.groups[group].put(block, self.pool.pages(id));
            }
        }
        table.length = table.length.max(length);
        true
    }

    /// Counts all of `prompt` as computed, and puts the blocks that it fills in the cache.
    ///
    /// That is right even before the step that computes them, because a layer stores the keys and
    /// values of all of a step's rows before it reads any.
    pub fn mark_computed(&mut self, table: &mut PageTable, prompt: Prompt<'_>) {
        let end = prompt.full_pages().min(table.end_slot() / PAGE_TOKENS);
        table.hash(prompt, end);
        for block in table.computed_blocks()..end {
            for (group, pages) in table.groups.iter().enumerate() {
                self.pool.cache(pages.id(block), table.key(group, block));
            }
        }
        table.computed_tokens = prompt.tokens.len();
    }

    /// Releases what a sequence no longer needs after a step that has computed some of it.
    pub fn finish_step(&mut self, table: &mut PageTable) {
        self.finish_checkpoints(table);
        let computed_blocks = table.computed_blocks();
        for group in 0..table.groups.len() {
            // A block that was computed again gives way to the cached one. That saves its memory,
            // and keeps the cached one from being evicted before the blocks that follow it.
            for block in table.settled_blocks..computed_blocks {
                self.pool.cache(table.groups[group].id(block), table.key(group, block));
                self.share(table, group, block);
            }
            let first = self.geometry.groups[group].first_block(table.computed_tokens);
            table.groups[group].drop_before(first, |id| self.pool.release(id));
        }
        table.settled_blocks = computed_blocks;
    }

    /// Releases a sequence's pages. What is released first is evicted first, so each block goes
    /// before those without which it is of no use.
    pub fn free(&mut self, mut table: PageTable) {
        self.free_state(&mut table);
        for pages in table.groups.iter().rev() {
            for block in pages.blocks().rev() {
                self.pool.release(pages.id(block));
            }
        }
    }

    /// Empties the prefix cache. This is for when pages may not hold what their keys say.
    pub fn clear_cache(&mut self) {
        self.pool.clear_cache();
    }

    /// Returns the events since the last call. Nothing is recorded until the first call.
    pub fn take_events(&mut self) -> Vec<KvEvent> {
        self.pool.take_events()
    }

    /// Returns the most blocks of `prompt` after which the table could resume. That is the number
    /// that it has computed if the cache is of no help.
    fn find_resumable(&self, table: &mut PageTable, prompt: Prompt<'_>) -> usize {
        let groups = &self.geometry.groups;
        let mut resumable = table.computed_blocks();
        table.reusable_blocks = prompt.full_pages();
        // For each group, the block after the last that the cache lacks.
        let mut gap_ends = Vec::new();
        for block in table.computed_blocks()..prompt.full_pages() {
            table.hash(prompt, block + 1);
            let is_cached = |group| self.pool.find(table.key(group, block).hash()).is_some();
            gap_ends.resize(groups.len(), 0);
            for group in (0..groups.len()).filter(|&group| !is_cached(group)) {
                if groups[group].window.is_none() {
                    return resumable;
                }
                gap_ends[group] = block + 1;
            }
            let next_slot = (block + 1) * PAGE_TOKENS;
            let mut gaps = groups.iter().zip(&gap_ends);
            if gaps.all(|(group, &gap_end)| gap_end <= group.first_block(next_slot)) {
                if self.geometry.state.is_none() || is_cached(self.geometry.checkpoint_group()) {
                    resumable = block + 1;
                }
                if !groups.is_empty() {
                    table.common_blocks = block + 1;
                }
            }
        }
        resumable
    }

    /// Makes the table go on after `blocks` blocks, which [`Self::find_resumable`] has found, and
    /// gives it all else that it needs there. Returns whether there were enough pages.
    fn resume(&mut self, table: &mut PageTable, blocks: usize) -> bool {
        if !self.has_room_to_resume(table, blocks) {
            return false;
        }
        let slot = blocks * PAGE_TOKENS;
        for group in 0..table.groups.len() {
            let first = self.geometry.groups[group].first_block(slot);
            table.groups[group].drop_before(first, |id| self.pool.release(id));
            for block in first.max(table.computed_blocks())..blocks {
                self.share(table, group, block);
            }
        }
        // Nothing is allocated until all that was found is held, so none of it can be evicted.
        self.resume_state(table, blocks);
        table.computed_tokens = slot;
        table.settled_blocks = blocks;
        assert!(self.grow(table, table.length), "the pages were counted");
        true
    }

    fn has_room_to_resume(&self, table: &PageTable, blocks: usize) -> bool {
        let mut taken = self.pages_to_resume_state(table, blocks);
        let mut given_back = 0;
        for (index, (group, own)) in self.geometry.groups.iter().zip(&table.groups).enumerate() {
            let first = group.first_block(blocks * PAGE_TOKENS);
            let shared = first.max(table.computed_blocks())..blocks;
            let is_unheld = |&block: &usize| {
                let cached = self.pool.find(table.key(index, block).hash());
                cached.is_some_and(|id| self.pool.holders(id) == 0)
            };
            let end = group.held_blocks(first, table.length, self.chunk_tokens).end;
            let new_blocks = end.saturating_sub(own.blocks().end.max(blocks));
            taken += (shared.clone().filter(is_unheld).count() + new_blocks) * group.block_pages;
            let dropped = own.blocks().filter(|block| *block < first || shared.contains(block));
            let unshared = dropped.filter(|&block| self.pool.holders(own.id(block)) == 1);
            given_back += unshared.count() * group.block_pages;
        }
        taken <= self.pool.available() + given_back
    }

    /// Gives the table a cached block, in place of any that it had there.
    fn share(&mut self, table: &mut PageTable, group: usize, block: usize) {
        let cached = self.pool.find(table.key(group, block).hash()).expect("it has been found");
        self.pool.hold(cached);
        if let Some(own) = table.groups[group].put(block, self.pool.pages(cached)) {
            self.pool.release(own);
        }
    }

    fn missing_blocks(&self, table: &PageTable, group: usize, length: usize) -> Range<usize> {
        let held = table.groups[group].blocks();
        held.end..self.geometry.groups[group].held_blocks(held.start, length, self.chunk_tokens).end
    }
}
