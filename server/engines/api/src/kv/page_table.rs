//! The pages of one sequence. vLLM calls this the block table.

use std::ops::Range;

use super::{
    KvGeometry, PageId,
    block_pool::{BlockId, BlockKey},
};
use crate::{PAGE_TOKENS, PrefixKey, Prompt};

/// One sequence's pages. Only a block that is complete is ever shared, so none is ever copied.
pub struct PageTable {
    pub groups: Vec<GroupPages>,
    /// The pages of the sequence's own recurrent state, if the model has any.
    pub state: Vec<PageId>,
    /// The pages of a checkpoint that must replace that state before the next token is computed.
    pub resumed_checkpoint: Option<Vec<PageId>>,
    /// The checkpoints that the next step must write, in the order of their tokens.
    pub new_checkpoints: Vec<Checkpoint>,
    pub computed_tokens: usize,
    /// The [`Prompt::uses_long_rope`] that every one of these pages is computed with.
    pub uses_long_rope: bool,
    /// The number of tokens that memory has been reserved for.
    pub(super) length: usize,
    /// The number of complete blocks in the prompt that the sequence was admitted with.
    pub(super) prompt_blocks: usize,
    /// The number of blocks that may come from the prefix cache.
    pub(super) reusable_blocks: usize,
    /// The number of blocks that the sequence was last seen to have in common with another.
    pub(super) common_blocks: usize,
    /// The number of blocks that are known to be the prefix cache's own, and no duplicates.
    pub(super) settled_blocks: usize,
    /// The prompt's root key, and then the key of each block that has been hashed so far.
    keys: Vec<PrefixKey>,
}

/// The blocks that a sequence holds in one group, which are consecutive.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct GroupPages {
    /// The blocks before this one lie behind the window, and have been released.
    first_block: usize,
    block_pages: usize,
    /// The pages of one block after another.
    pages: Vec<PageId>,
}

/// A copy of the recurrent state, as it is after a sequence's first `tokens` tokens.
pub struct Checkpoint {
    pub tokens: usize,
    pub pages: Vec<PageId>,
}

impl PageTable {
    pub(super) fn new(prompt: Prompt<'_>, geometry: &KvGeometry) -> Self {
        let groups = geometry.groups.iter().map(|group| GroupPages {
            first_block: 0,
            block_pages: group.block_pages,
            pages: Vec::new(),
        });
        Self {
            groups: groups.collect(),
            state: Vec::new(),
            resumed_checkpoint: None,
            new_checkpoints: Vec::new(),
            computed_tokens: 0,
            uses_long_rope: prompt.uses_long_rope,
            length: prompt.tokens.len(),
            prompt_blocks: prompt.full_pages(),
            reusable_blocks: 0,
            common_blocks: 0,
            settled_blocks: 0,
            keys: vec![prompt.root_key()],
        }
    }

    /// Returns the first slot that has no page yet.
    pub fn end_slot(&self) -> usize {
        let ends = self.groups.iter().map(|group| group.blocks().end * PAGE_TOKENS);
        ends.min().unwrap_or(usize::MAX)
    }

    /// Returns whether any block that the sequence has yet to compute may come from the cache.
    pub(crate) fn could_reuse_more(&self) -> bool {
        self.reusable_blocks > self.computed_blocks()
    }

    pub(super) fn computed_blocks(&self) -> usize {
        self.computed_tokens / PAGE_TOKENS
    }

    /// Makes sure that the keys of the prompt's first `blocks` blocks are known.
    pub(super) fn hash(&mut self, prompt: Prompt<'_>, blocks: usize) {
        for block in self.keys.len() - 1..blocks {
            self.keys.push(prompt.page_key(block, self.keys[block]));
        }
    }

    /// Returns the key of the sequence's first `blocks` blocks, if they have been hashed.
    pub(super) fn prefix_key(&self, blocks: usize) -> Option<PrefixKey> {
        self.keys.get(blocks).copied()
    }

    /// Returns the key of block number `block` of a group. It must have been hashed.
    pub(super) fn key(&self, group: usize, block: usize) -> BlockKey {
        BlockKey { prefix: self.keys[block + 1], group }
    }
}

impl GroupPages {
    /// Returns page number `page` of block number `block`, which the sequence must hold.
    #[inline]
    pub fn page(&self, block: usize, page: usize) -> PageId {
        self.pages[(block - self.first_block) * self.block_pages + page]
    }

    /// Returns the number of the first block that the sequence holds, and the pages of one block
    /// after another from there.
    pub fn held_pages(&self) -> (usize, &[PageId]) {
        (self.first_block, &self.pages)
    }

    pub(super) fn blocks(&self) -> Range<usize> {
        self.first_block..self.first_block + self.pages.len() / self.block_pages
    }

    pub(super) fn id(&self, block: usize) -> BlockId {
        self.page(block, 0)
    }

    /// Gives block number `block` these pages. It is either held already, or is the next one.
    /// Returns the block that was there.
    pub(super) fn put(
        &mut self,
        block: usize,
        pages: impl Iterator<Item = PageId>,
    ) -> Option<BlockId> {
        let start = (block - self.first_block) * self.block_pages;
        let end = self.pages.len().min(start + self.block_pages);
        self.pages.splice(start..end, pages).next()
    }

    /// Makes `first` the first block, and passes each held block before it to `release`.
    pub(super) fn drop_before(&mut self, first: usize, release: impl FnMut(BlockId)) {
        let pages = self.pages.len().min((first - self.first_block) * self.block_pages);
        self.pages.drain(..pages).step_by(self.block_pages).for_each(release);
        self.first_block = first;
    }
}
