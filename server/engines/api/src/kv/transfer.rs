//! Moves blocks between the prefix caches of two processes.
//!
//! A `chain` holds the key of each 16 tokens of a prompt. The receiver lists the blocks that it
//! lacks to resume at the chain's end, the sender exports those, and the receiver imports them.

use std::collections::{HashMap, HashSet};

use despina_tensor::Result;

use super::{KvManager, PageId, block_pool::BlockKey};
use crate::{PAGE_TOKENS, PrefixKey};

/// What came of an import.
#[derive(Debug, PartialEq, Eq)]
pub struct Import {
    /// The number of tokens whose keys and values came.
    pub tokens: usize,
    /// Whether there was memory for all that came.
    pub had_room: bool,
}

/// A block that a sequence needs in order to resume, and its number of pages.
type NeededBlock = (BlockKey, usize);

impl KvManager {
    /// Returns the hashes of the next blocks that the cache lacks for a chain. They make up at most
    /// `max_bytes`, unless one alone is larger.
    pub fn missing(&self, chain: &[PrefixKey], max_bytes: usize) -> Vec<PrefixKey> {
        let needed = self.needed(chain).into_iter().map(|(key, pages)| (key.hash(), pages));
        self.first_batch(needed.filter(|&(hash, _)| self.pool.find(hash).is_none()), max_bytes)
    }

    /// Returns the pages of the blocks with these hashes, up to the first that is not cached.
    /// `max_bytes` is as for [`Self::missing`].
    pub fn pages_to_export(&self, hashes: &[PrefixKey], max_bytes: usize) -> Vec<PageId> {
        let found = hashes.iter().map_while(|&hash| self.pool.find(hash));
        let blocks = self.first_batch(found.map(|id| (id, self.pool.pages(id).count())), max_bytes);
        blocks.into_iter().flat_map(|id| self.pool.pages(id)).collect()
    }

    /// Caches blocks of a chain, as if a sequence had computed them and ended. The blocks with
    /// these `hashes` came as `page_count` pages, and may be cut short.
    ///
    /// `fill` is given the page that each of those goes to, or `None` for one that is not wanted.
    /// If it fails, nothing is cached.
    pub fn import(
        &mut self,
        chain: &[PrefixKey],
        hashes: &[PrefixKey],
        page_count: usize,
        fill: impl FnOnce(&[Option<PageId>]) -> Result<()>,
    ) -> Result<Import> {
        let needed = self.needed(chain);
        // The chain's other blocks are held meanwhile, so that the new ones cannot evict them.
        for (key, _) in &needed {
            if let Some(id) = self.pool.find(key.hash()) {
                self.pool.hold(id);
            }
        }
        let by_hash: HashMap<_, _> = needed.iter().map(|block| (block.0.hash(), *block)).collect();
        let mut import = Import { tokens: 0, had_room: true };
        let mut targets = Vec::new();
        let mut new_blocks = Vec::new();
        let mut seen = HashSet::new();
        for &(key, pages) in hashes.iter().map_while(|hash| by_hash.get(hash)) {
            if targets.len() + pages > page_count {
                break;
            }
            if !seen.insert(key.hash()) || self.pool.find(key.hash()).is_some() {
                targets.resize(targets.len() + pages, None);
                continue;
            }
            if pages > self.pool.available() {
                import.had_room = false;
                break;
            }
            let id = self.pool.allocate(pages);
            targets.extend(self.pool.pages(id).map(Some));
            new_blocks.push((id, key));
            import.tokens += if key.group == 0 { PAGE_TOKENS } else { 0 };
        }
        let filled = fill(&targets);
        for (id, key) in new_blocks {
            if filled.is_ok() {
                self.pool.cache(id, key);
            } else {
                self.pool.release(id);
            }
        }
        // The order is that in which a sequence's blocks are freed.
        for group in needed.chunk_by(|one, next| one.0.group == next.0.group) {
            for (key, _) in group.iter().rev() {
                if let Some(id) = self.pool.find(key.hash()) {
                    self.pool.release(id);
                }
            }
        }
        filled.map(|()| import)
    }

    /// Lists what a sequence needs to resume at the end of a chain. The checkpoint and the narrow
    /// windows come first: a sender is likeliest to lack those, and then nothing is moved in vain.
    fn needed(&self, chain: &[PrefixKey]) -> Vec<NeededBlock> {
        let mut needed = Vec::new();
        if let (Some(state), Some(&prefix)) = (self.geometry.state, chain.last()) {
            let group = self.geometry.checkpoint_group();
            needed.push((BlockKey { prefix, group }, state.checkpoint));
        }
        for (group, sizes) in self.geometry.groups.iter().enumerate().rev() {
            let seen = &chain[sizes.first_block(chain.len() * PAGE_TOKENS)..];
            needed
                .extend(seen.iter().map(|&prefix| (BlockKey { prefix, group }, sizes.block_pages)));
        }
        // A chain comes from another process, so it may repeat a key.
        let mut seen = HashSet::new();
        needed.retain(|(key, _)| seen.insert(key.hash()));
        needed
    }

    /// Takes the leading items whose pages fit in `max_bytes`, and at least one.
    fn first_batch<T>(&self, items: impl Iterator<Item = (T, usize)>, max_bytes: usize) -> Vec<T> {
        let mut byte_size = 0;
        let batch = items.enumerate().take_while(|(index, (_, pages))| {
            byte_size += pages * self.geometry.page_bytes;
            *index == 0 || byte_size <= max_bytes
        });
        batch.map(|(_, (item, _))| item).collect()
    }
}
