//! Who holds which page of KV memory, and which pages can be found again by what they hold.

use std::collections::{BTreeMap, HashMap};

use sha2::{Digest, Sha256};

use crate::Token;

pub const PAGE_TOKENS: usize = 16;

pub type Page = u32;

/// Stands for a salt and every token up to the end of a page. It is a cryptographic hash, so that
/// no prompt can be made to find another's pages.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Prefix([u8; 16]);

impl Prefix {
    fn of(parts: [&[u8]; 2]) -> Self {
        let digest = Sha256::new().chain_update(parts[0]).chain_update(parts[1]).finalize();
        Self(std::array::from_fn(|at| digest[at]))
    }

    fn extend(self, tokens: &[Token]) -> Self {
        Self::of([&self.0, bytemuck::cast_slice(tokens)])
    }
}

/// One sequence's pages. Only a full page is ever shared, so none is copied.
pub struct Table {
    pub pages: Vec<Page>,
    pub computed: usize,
    /// Up to the last page that is wholly computed.
    prefix: Prefix,
}

pub struct Pages {
    capacity: usize,
    /// For the pages that have ever been used, which are the lowest.
    states: Vec<State>,
    blank: Vec<Page>,
    /// Pages that no sequence holds and that can still be found, by when they were released.
    idle: BTreeMap<u64, Page>,
    by_prefix: HashMap<Prefix, Page>,
    releases: u64,
}

#[derive(Default)]
struct State {
    holders: usize,
    prefix: Option<Prefix>,
    released: u64,
}

impl Pages {
    pub fn new(capacity: usize) -> Self {
        let (idle, by_prefix) = Default::default();
        Self { capacity, states: Vec::new(), blank: Vec::new(), idle, by_prefix, releases: 0 }
    }

    pub fn capacity(&self) -> usize {
        self.capacity
    }

    pub fn held(&self) -> usize {
        self.states.len() - self.blank.len() - self.idle.len()
    }

    /// Changes nothing if there are too few pages.
    pub fn admit(&mut self, tokens: &[Token], reusable: usize, salt: &[u8]) -> Option<Table> {
        // The label is longer than a page's input, so that no salt can pass for a prefix.
        let prefix = Prefix::of([&[b's'; 96], salt]);
        let mut table = Table { pages: Vec::new(), computed: 0, prefix };
        let found = self.find(&table, &tokens[..reusable]);
        let shared = found.iter().filter(|(page, _)| self.states[*page as usize].holders > 0);
        if tokens.len().div_ceil(PAGE_TOKENS) - shared.count() > self.capacity - self.held() {
            return None;
        }
        self.adopt(&mut table, found);
        assert!(self.grow(&mut table, tokens.len()), "the pages were counted");
        Some(table)
    }

    pub fn reuse(&mut self, table: &mut Table, tokens: &[Token]) {
        self.adopt(table, self.find(table, tokens));
    }

    pub fn grow(&mut self, table: &mut Table, length: usize) -> bool {
        let missing = length.div_ceil(PAGE_TOKENS).saturating_sub(table.pages.len());
        let has_room = missing <= self.capacity - self.held();
        if has_room {
            table.pages.extend((0..missing).map(|_| self.take()));
        }
        has_room
    }

    /// Counts `tokens` as computed, and lets others find the pages that they fill. That is right
    /// even before the step, because a layer stores all of a step's keys before it reads any.
    pub fn advance(&mut self, table: &mut Table, tokens: &[Token]) {
        let pages = table.pages.iter().zip(tokens.chunks_exact(PAGE_TOKENS));
        for (&page, tokens) in pages.skip(table.computed / PAGE_TOKENS) {
            table.prefix = table.prefix.extend(tokens);
            if *self.by_prefix.entry(table.prefix).or_insert(page) == page {
                self.states[page as usize].prefix = Some(table.prefix);
            }
        }
        table.computed = tokens.len();
    }

    /// The end goes first, since it is of no use without the beginning.
    pub fn free(&mut self, table: Table) {
        table.pages.into_iter().rev().for_each(|page| self.release(page));
    }

    /// For when pages may not hold what they were announced with.
    pub fn forget(&mut self) {
        self.by_prefix.clear();
        self.states.iter_mut().for_each(|state| state.prefix = None);
        self.blank.extend(std::mem::take(&mut self.idle).into_values());
    }

    /// The pages that carry on from what the table has computed.
    fn find(&self, table: &Table, tokens: &[Token]) -> Vec<(Page, Prefix)> {
        let mut prefix = table.prefix;
        let pages = tokens.chunks_exact(PAGE_TOKENS).skip(table.computed / PAGE_TOKENS);
        let found = pages.map_while(|tokens| {
            prefix = prefix.extend(tokens);
            Some((*self.by_prefix.get(&prefix)?, prefix))
        });
        found.collect()
    }

    fn adopt(&mut self, table: &mut Table, found: Vec<(Page, Prefix)>) {
        for (page, prefix) in found {
            let state = &mut self.states[page as usize];
            if state.holders == 0 {
                self.idle.remove(&state.released);
            }
            state.holders += 1;
            let at = table.computed / PAGE_TOKENS;
            match table.pages.get_mut(at) {
                Some(own) => self.release(std::mem::replace(own, page)),
                None => table.pages.push(page),
            }
            (table.computed, table.prefix) = ((at + 1) * PAGE_TOKENS, prefix);
        }
    }

    fn take(&mut self) -> Page {
        let page = self.blank.pop().unwrap_or_else(|| {
            if self.states.len() < self.capacity {
                self.states.push(State::default());
                return self.states.len() as Page - 1;
            }
            self.idle.pop_first().expect("the caller counted the pages").1
        });
        let state = &mut self.states[page as usize];
        if let Some(prefix) = state.prefix.take() {
            self.by_prefix.remove(&prefix);
        }
        state.holders = 1;
        page
    }

    fn release(&mut self, page: Page) {
        let state = &mut self.states[page as usize];
        state.holders -= 1;
        match (state.holders, state.prefix) {
            (0, Some(_)) => {
                self.releases += 1;
                state.released = self.releases;
                self.idle.insert(state.released, page);
            }
            (0, None) => self.blank.push(page),
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Computes and frees a prompt. Gives how many of its tokens were found.
    fn serve(pages: &mut Pages, tokens: std::ops::Range<Token>, salt: &str) -> usize {
        let tokens: Vec<_> = tokens.collect();
        let mut table = pages.admit(&tokens, tokens.len() - 1, salt.as_bytes()).unwrap();
        let found = table.computed;
        pages.advance(&mut table, &tokens);
        pages.free(table);
        assert_eq!(pages.held(), 0);
        found
    }

    #[test]
    fn a_page_is_found_only_after_the_same_salt_and_tokens() {
        let pages = &mut Pages::new(16);
        assert_eq!(serve(pages, 0..40, "a"), 0);
        assert_eq!(serve(pages, 0..50, "a"), 32);
        assert_eq!(serve(pages, 0..48, "a"), 32, "the last token must be computed");
        assert_eq!(serve(pages, 0..40, "b"), 0);
        assert_eq!(serve(pages, 16..50, "a"), 0);
    }

    #[test]
    fn the_end_of_the_oldest_prompt_is_evicted_first() {
        let pages = &mut Pages::new(6);
        serve(pages, 0..48, "");
        serve(pages, 100..132, "");
        serve(pages, 200..232, "");
        assert_eq!(serve(pages, 0..49, ""), 32);
    }

    #[test]
    fn a_shared_page_counts_once_and_a_refusal_takes_nothing() {
        let (mut pages, tokens) = (Pages::new(4), Vec::from_iter(0..40));
        let mut first = pages.admit(&tokens, 39, b"").unwrap();
        assert!(pages.admit(&tokens, 39, b"").is_none());
        pages.advance(&mut first, &tokens);
        let mut second = pages.admit(&tokens, 39, b"").unwrap();
        assert_eq!((&second.pages[..2], pages.held()), (&first.pages[..2], 4));
        assert!(!pages.grow(&mut second, 49));
        pages.free(first);
        assert!(pages.grow(&mut second, 49));
    }
}
