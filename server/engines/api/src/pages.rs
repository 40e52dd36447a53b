//! The accounting of KV pages: which sequences hold each, and which can be found again by their
//! key.
//!
//! A page is in one of three states. It is *held* while a sequence uses it. After that it is
//! *evictable* if it has a key, and so is still in the prefix cache, and otherwise it is *free*.

use std::collections::{BTreeMap, HashMap, hash_map::Entry};

use crate::{PAGE_TOKENS, PrefixKey, Prompt};

/// The index of a page in an executor's KV memory.
pub type PageId = u32;

/// All of one model's KV pages. vLLM calls this the block pool. It never touches a page's bytes.
pub struct PagePool {
    capacity: usize,
    /// The state of each page that has ever been used. Pages are first used from the lowest up, so
    /// the memory of the others stays untouched.
    states: Vec<PageState>,
    free_pages: Vec<PageId>,
    /// The evictable pages by their [`PageState::released_at`], so the least recently used is
    /// first.
    evictable: BTreeMap<u64, PageId>,
    by_key: HashMap<PrefixKey, PageId>,
    /// Counts the times that a page has become evictable.
    clock: u64,
    /// The events since [`Self::take_events`] was last called, or `None` if it never was.
    events: Option<Vec<KvEvent>>,
}

/// One sequence's pages. vLLM calls this the block table. Only a full page is ever shared, so no
/// page is ever copied.
pub struct PageTable {
    pub pages: Vec<PageId>,
    pub computed_tokens: usize,
    /// The [`Prompt::uses_long_rope`] that every one of these pages is computed with.
    pub uses_long_rope: bool,
    /// The key of the last page that is wholly computed, or the prompt's root key.
    last_key: PrefixKey,
}

/// A change in what the prefix cache holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KvEvent {
    pub key: PrefixKey,
    /// Whether the page was stored. If not, it was evicted.
    pub is_stored: bool,
}

#[derive(Default)]
struct PageState {
    /// The number of sequences that hold the page.
    holders: usize,
    key: Option<PrefixKey>,
    /// The pool's clock when the page last became evictable.
    released_at: u64,
}

/// A page that was found in the prefix cache.
#[derive(Clone, Copy)]
struct CachedPage {
    page: PageId,
    key: PrefixKey,
}

impl PagePool {
    pub fn new(capacity: usize) -> Self {
        Self {
            capacity,
            states: Vec::new(),
            free_pages: Vec::new(),
            evictable: BTreeMap::new(),
            by_key: HashMap::new(),
            clock: 0,
            events: None,
        }
    }

    /// Returns the share of the pages that sequences hold, from 0 to 1.
    pub fn usage(&self) -> f64 {
        self.held() as f64 / self.capacity as f64
    }

    /// Returns a table with pages for all of `prompt`, of which up to `reusable` tokens may come
    /// from the cache. If there are too few pages, it returns `None` and changes nothing.
    pub fn admit(&mut self, prompt: Prompt<'_>, reusable: usize) -> Option<PageTable> {
        let mut table = PageTable::new(prompt);
        let cached = self.find_cached(&table, prompt.prefix(reusable));
        let is_held = |cached: &&CachedPage| self.states[cached.page as usize].holders > 0;
        let already_held = cached.iter().filter(is_held).count();
        if prompt.tokens.len().div_ceil(PAGE_TOKENS) - already_held > self.available() {
            return None;
        }
        for page in cached {
            self.share(&mut table, page);
        }
        assert!(self.grow(&mut table, prompt.tokens.len()), "the pages were counted");
        Some(table)
    }

    /// Replaces the table's next uncomputed pages with cached ones, as far as `prompt` finds any.
    pub fn reuse_prefix(&mut self, table: &mut PageTable, prompt: Prompt<'_>) {
        for page in self.find_cached(table, prompt) {
            self.share(table, page);
        }
    }

    /// Adds pages until the table has room for `length` tokens. Returns whether there were enough.
    pub fn grow(&mut self, table: &mut PageTable, length: usize) -> bool {
        let missing = length.div_ceil(PAGE_TOKENS).saturating_sub(table.pages.len());
        let has_room = missing <= self.available();
        if has_room {
            table.pages.extend((0..missing).map(|_| self.allocate()));
        }
        has_room
    }

    /// Counts all of `prompt` as computed, and puts the pages that it fills in the cache.
    ///
    /// That is right even before the step that computes them, because a layer stores the keys and
    /// values of all of a step's rows before it reads any.
    pub fn mark_computed(&mut self, table: &mut PageTable, prompt: Prompt<'_>) {
        let end = prompt.full_pages().min(table.pages.len());
        for index in table.computed_pages()..end {
            table.last_key = prompt.page_key(index, table.last_key);
            self.cache(table.pages[index], table.last_key);
        }
        table.computed_tokens = prompt.tokens.len();
    }

    /// Releases a sequence's pages. The last page goes first, and so is evicted first, since it is
    /// of no use without those before it.
    pub fn free(&mut self, table: PageTable) {
        for page in table.pages.into_iter().rev() {
            self.release(page);
        }
    }

    /// Empties the prefix cache. This is for when pages may not hold what their keys say.
    pub fn clear_cache(&mut self) {
        if let Some(events) = &mut self.events {
            events.extend(self.by_key.keys().map(|&key| KvEvent { key, is_stored: false }));
        }
        self.by_key.clear();
        for state in &mut self.states {
            state.key = None;
        }
        self.free_pages.extend(std::mem::take(&mut self.evictable).into_values());
    }

    /// Returns the events since the last call. Nothing is recorded until the first call.
    pub fn take_events(&mut self) -> Vec<KvEvent> {
        self.events.replace(Vec::new()).unwrap_or_default()
    }

    /// Returns the cached pages of a chain of keys, up to the first that is missing.
    pub fn lookup(&self, chain: &[PrefixKey]) -> impl Iterator<Item = PageId> {
        chain.iter().map_while(|key| self.by_key.get(key).copied())
    }

    /// Caches a chain of keys as if a sequence had computed it and ended, as far as there is room.
    ///
    /// `fill` is called with the index in the chain and the new page for each key that is missing.
    /// It cannot fill any before index `first`, so the import stops if one of those is missing.
    pub fn import(
        &mut self,
        chain: &[PrefixKey],
        first: usize,
        mut fill: impl FnMut(usize, PageId),
    ) {
        // The table holds the chain's earlier pages, so that the later ones cannot evict them.
        let mut table = PageTable::new(Prompt::new(&[], b""));
        for (index, &key) in chain.iter().enumerate() {
            if let Some(&page) = self.by_key.get(&key) {
                self.share(&mut table, CachedPage { page, key });
            } else if index >= first && self.grow(&mut table, (index + 1) * PAGE_TOKENS) {
                fill(index, table.pages[index]);
                self.cache(table.pages[index], key);
                table.computed_tokens += PAGE_TOKENS;
            } else {
                break;
            }
        }
        self.free(table);
    }

    fn held(&self) -> usize {
        self.states.len() - self.free_pages.len() - self.evictable.len()
    }

    fn available(&self) -> usize {
        self.capacity - self.held()
    }

    /// Puts a page in the cache, unless another page already has its key.
    fn cache(&mut self, page: PageId, key: PrefixKey) {
        if let Entry::Vacant(entry) = self.by_key.entry(key) {
            entry.insert(page);
            self.states[page as usize].key = Some(key);
            self.record(KvEvent { key, is_stored: true });
        }
    }

    /// Returns the cached pages of `prompt` that directly follow what the table has computed.
    fn find_cached(&self, table: &PageTable, prompt: Prompt<'_>) -> Vec<CachedPage> {
        let mut key = table.last_key;
        let find = |index| {
            key = prompt.page_key(index, key);
            Some(CachedPage { page: *self.by_key.get(&key)?, key })
        };
        (table.computed_pages()..prompt.full_pages()).map_while(find).collect()
    }

    /// Makes a cached page the table's next computed page, in place of any page that it had there.
    fn share(&mut self, table: &mut PageTable, CachedPage { page, key }: CachedPage) {
        let state = &mut self.states[page as usize];
        if state.holders == 0 {
            self.evictable.remove(&state.released_at);
        }
        state.holders += 1;
        let index = table.computed_pages();
        match table.pages.get_mut(index) {
            Some(own_page) => self.release(std::mem::replace(own_page, page)),
            None => table.pages.push(page),
        }
        table.computed_tokens = (index + 1) * PAGE_TOKENS;
        table.last_key = key;
    }

    /// Takes a free page, or else one that was never used, or else evicts the least recently used.
    fn allocate(&mut self) -> PageId {
        let page = if let Some(page) = self.free_pages.pop() {
            page
        } else if self.states.len() < self.capacity {
            self.states.push(PageState::default());
            self.states.len() as PageId - 1
        } else {
            self.evictable.pop_first().expect("the caller counted the pages").1
        };
        let state = &mut self.states[page as usize];
        state.holders = 1;
        if let Some(key) = state.key.take() {
            self.by_key.remove(&key);
            self.record(KvEvent { key, is_stored: false });
        }
        page
    }

    fn release(&mut self, page: PageId) {
        let state = &mut self.states[page as usize];
        state.holders -= 1;
        if state.holders > 0 {
            return;
        }
        if state.key.is_some() {
            self.clock += 1;
            state.released_at = self.clock;
            self.evictable.insert(self.clock, page);
        } else {
            self.free_pages.push(page);
        }
    }

    fn record(&mut self, event: KvEvent) {
        if let Some(events) = &mut self.events {
            events.push(event);
        }
    }
}

impl PageTable {
    fn new(prompt: Prompt<'_>) -> Self {
        Self {
            pages: Vec::new(),
            computed_tokens: 0,
            uses_long_rope: prompt.uses_long_rope,
            last_key: prompt.root_key(),
        }
    }

    fn computed_pages(&self) -> usize {
        self.computed_tokens / PAGE_TOKENS
    }
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use super::*;
    use crate::Token;

    fn unsalted(tokens: &[Token]) -> Prompt<'_> {
        Prompt::new(tokens, b"")
    }

    /// Computes and frees a prompt. Returns how many of its tokens were found in the cache.
    fn serve(pool: &mut PagePool, tokens: Range<Token>, salt: &str) -> usize {
        let tokens: Vec<_> = tokens.collect();
        let prompt = Prompt::new(&tokens, salt.as_bytes());
        let mut table = pool.admit(prompt, tokens.len() - 1).unwrap();
        let found = table.computed_tokens;
        pool.mark_computed(&mut table, prompt);
        pool.free(table);
        assert_eq!(pool.held(), 0);
        found
    }

    #[test]
    fn a_page_is_found_only_after_the_same_salt_and_tokens() {
        let pool = &mut PagePool::new(16);
        assert_eq!(serve(pool, 0..40, "a"), 0);
        assert_eq!(serve(pool, 0..50, "a"), 32);
        assert_eq!(serve(pool, 0..48, "a"), 32, "the last token must be computed");
        assert_eq!(serve(pool, 0..40, "b"), 0);
        assert_eq!(serve(pool, 16..50, "a"), 0);
    }

    #[test]
    fn the_end_of_the_oldest_prompt_is_evicted_first() {
        let pool = &mut PagePool::new(6);
        serve(pool, 0..48, "");
        serve(pool, 100..132, "");
        serve(pool, 200..232, "");
        assert_eq!(serve(pool, 0..49, ""), 32);
    }

    #[test]
    fn an_import_fills_only_what_is_missing_and_takes_nothing_from_a_sequence() {
        let pool = &mut PagePool::new(5);
        let tokens: Vec<_> = (0..96).collect();
        let chain = unsalted(&tokens).prefix_keys();
        let mut filled = Vec::new();
        pool.take_events();
        pool.import(&chain, 1, |index, _| filled.push(index));
        serve(pool, 0..17, "");
        let other = pool.admit(unsalted(&[7; 16]), 0).unwrap();
        pool.import(&chain, 1, |index, _| filled.push(index));
        assert_eq!(filled, [1, 2, 3]);
        assert_eq!(pool.held(), 1);
        assert_eq!(pool.lookup(&chain).count(), 4);

        pool.free(other);
        serve(pool, 100..132, "");
        let events = pool.take_events();
        let stored: Vec<_> =
            chain[..4].iter().map(|&key| KvEvent { key, is_stored: true }).collect();
        assert_eq!(events[..4], stored);
        assert_eq!(events[4], KvEvent { key: chain[3], is_stored: false });
        assert_eq!(events.len(), 7);
    }

    #[test]
    fn a_shared_page_counts_once_and_a_refusal_takes_nothing() {
        let mut pool = PagePool::new(4);
        let tokens: Vec<_> = (0..40).collect();
        let prompt = unsalted(&tokens);
        let mut first = pool.admit(prompt, 39).unwrap();
        assert!(pool.admit(prompt, 39).is_none());
        pool.mark_computed(&mut first, prompt);
        let mut second = pool.admit(prompt, 39).unwrap();
        assert_eq!(second.pages[..2], first.pages[..2]);
        assert_eq!(pool.held(), 4);
        assert!(!pool.grow(&mut second, 49));
        pool.free(first);
        assert!(pool.grow(&mut second, 49));
    }
}
