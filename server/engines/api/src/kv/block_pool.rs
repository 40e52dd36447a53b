//! Which pages make up each block, who holds it, and whether it can be found again by its key.
//!
//! A block is *held* while a sequence uses it. After that it is *evictable* if it has a key, and so
//! is still in the prefix cache. Otherwise its pages are *free*.

use std::collections::{BTreeMap, HashMap, hash_map::Entry};

use crate::PrefixKey;

/// The index of a page in an executor's KV memory.
pub type PageId = u32;

/// Names a block by its first page.
pub(super) type BlockId = PageId;

/// All of one model's KV pages.
pub(super) struct BlockPool {
    capacity: usize,
    /// Whether a cached block is evicted before a page that has never been used is taken.
    pub evicts_early: bool,
    held_pages: usize,
    /// An entry for each page that has ever been used, which counts if a block begins with that
    /// page. Pages are first used from the lowest up, so the memory of the others stays untouched.
    blocks: Vec<Block>,
    free_pages: Vec<PageId>,
    /// The evictable blocks by their [`Block::released_at`], so the least recently used is first.
    evictable: BTreeMap<u64, BlockId>,
    by_key: HashMap<PrefixKey, BlockId>,
    /// Counts the times that a block has become evictable.
    clock: u64,
    /// The group whose blocks make events.
    routed_group: usize,
    /// The events since [`Self::take_events`] was last called, or `None` if it never was.
    events: Option<Vec<KvEvent>>,
}

/// A change in the places at which a sequence can resume.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KvEvent {
    pub key: PrefixKey,
    /// Whether the block was stored. If not, it was evicted.
    pub is_stored: bool,
}

/// What a block is cached under: the tokens up to its end, and its group.
#[derive(Clone, Copy)]
pub(super) struct BlockKey {
    pub prefix: PrefixKey,
    pub group: usize,
}

#[derive(Default)]
struct Block {
    later_pages: Vec<PageId>,
    holders: usize,
    key: Option<BlockKey>,
    /// The pool's clock when the block last became evictable.
    released_at: u64,
}

impl BlockKey {
    pub fn hash(self) -> PrefixKey {
        self.prefix.in_group(self.group)
    }
}

impl BlockPool {
    pub fn new(capacity: usize, routed_group: usize) -> Self {
        Self {
            capacity,
            evicts_early: false,
            held_pages: 0,
            blocks: Vec::new(),
            free_pages: Vec::new(),
            evictable: BTreeMap::new(),
            by_key: HashMap::new(),
            clock: 0,
            routed_group,
            events: None,
        }
    }

    /// Evicts every block, and starts again with another capacity. No block may be held.
    pub fn resize(&mut self, capacity: usize) {
        self.clear_cache();
        let events = self.events.take();
        *self = Self {
            evicts_early: self.evicts_early,
            events,
            ..Self::new(capacity, self.routed_group)
        };
    }

    /// Returns the share of the pages that sequences hold, from 0 to 1.
    pub fn usage(&self) -> f64 {
        self.held_pages as f64 / self.capacity as f64
    }

    /// Returns the number of pages that nobody holds.
    pub fn available(&self) -> usize {
        self.capacity - self.held_pages
    }

    pub fn find(&self, hash: PrefixKey) -> Option<BlockId> {
        self.by_key.get(&hash).copied()
    }

    pub fn holders(&self, block: BlockId) -> usize {
        self.blocks[block as usize].holders
    }

    pub fn pages(&self, block: BlockId) -> impl Iterator<Item = PageId> {
        [block].into_iter().chain(self.blocks[block as usize].later_pages.iter().copied())
    }

    /// Makes a block that the caller holds. So many pages must be available.
    pub fn allocate(&mut self, pages: usize) -> BlockId {
        let id = self.take_page();
        let later_pages = (1..pages).map(|_| self.take_page()).collect();
        self.blocks[id as usize] = Block { later_pages, holders: 1, ..Block::default() };
        self.held_pages += pages;
        id
    }

    pub fn hold(&mut self, id: BlockId) {
        let block = &mut self.blocks[id as usize];
        if block.holders == 0 {
            self.evictable.remove(&block.released_at);
            self.held_pages += 1 + block.later_pages.len();
        }
        block.holders += 1;
    }

    pub fn release(&mut self, id: BlockId) {
        let block = &mut self.blocks[id as usize];
        block.holders -= 1;
        if block.holders > 0 {
            return;
        }
        self.held_pages -= 1 + block.later_pages.len();
        if block.key.is_some() {
            self.clock += 1;
            block.released_at = self.clock;
            self.evictable.insert(self.clock, id);
        } else {
            self.free(id);
        }
    }

    /// Makes a block the most recently used, if it is cached. Returns whether it is.
    pub fn touch(&mut self, key: BlockKey) -> bool {
        let Some(block) = self.find(key.hash()) else { return false };
        self.hold(block);
        self.release(block);
        true
    }

    /// Puts a held block in the cache, unless another already has its key. Returns the one that has
    /// the key now.
    pub fn cache(&mut self, id: BlockId, key: BlockKey) -> BlockId {
        match self.by_key.entry(key.hash()) {
            Entry::Occupied(entry) => *entry.get(),
            Entry::Vacant(entry) => {
                entry.insert(id);
                self.blocks[id as usize].key = Some(key);
                self.record(key, true);
                id
            }
        }
    }

    /// Empties the prefix cache.
    pub fn clear_cache(&mut self) {
        for id in 0..self.blocks.len() {
            self.forget_key(id as BlockId);
        }
        for id in std::mem::take(&mut self.evictable).into_values() {
            self.free(id);
        }
    }

    /// Returns the events since the last call. Nothing is recorded until the first call.
    pub fn take_events(&mut self) -> Vec<KvEvent> {
        self.events.replace(Vec::new()).unwrap_or_default()
    }

    /// Takes a free page, or else one that was never used, or else one of the least recently used
    /// block.
    fn take_page(&mut self) -> PageId {
        if self.free_pages.is_empty() {
            let evicts = self.evicts_early && !self.evictable.is_empty();
            if self.blocks.len() < self.capacity && !evicts {
                self.blocks.push(Block::default());
                return self.blocks.len() as PageId - 1;
            }
            let (_, oldest) = self.evictable.pop_first().expect("the caller counted the pages");
            self.forget_key(oldest);
            self.free(oldest);
        }
        self.free_pages.pop().expect("a block has a page")
    }

    /// The pages go back in reverse, so that the next block gets them in their order.
    fn free(&mut self, id: BlockId) {
        let later_pages = std::mem::take(&mut self.blocks[id as usize].later_pages);
        self.free_pages.extend(later_pages.into_iter().rev().chain([id]));
    }

    fn forget_key(&mut self, id: BlockId) {
        if let Some(key) = self.blocks[id as usize].key.take() {
            self.by_key.remove(&key.hash());
            self.record(key, false);
        }
    }

    fn record(&mut self, key: BlockKey, is_stored: bool) {
        if let Some(events) = &mut self.events
            && key.group == self.routed_group
        {
            events.push(KvEvent { key: key.prefix, is_stored });
        }
    }
}
