//! Who holds which page of KV memory, and which pages can be found again by what they hold.

use std::collections::{BTreeMap, HashMap, hash_map::Entry};

use crate::{Prefix, Token};

pub const PAGE_TOKENS: usize = 16;

pub type Page = u32;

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
    /// Kept once someone has asked for them.
    changes: Option<Vec<(Prefix, bool)>>,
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
        Self {
            capacity,
            states: Vec::new(),
            blank: Vec::new(),
            idle,
            by_prefix,
            releases: 0,
            changes: None,
        }
    }

    pub fn capacity(&self) -> usize {
        self.capacity
    }

    pub fn held(&self) -> usize {
        self.states.len() - self.blank.len() - self.idle.len()
    }

    /// Changes nothing if there are too few pages.
    pub fn admit(&mut self, tokens: &[Token], reusable: usize, salt: &[u8]) -> Option<Table> {
        let mut table = Table { pages: Vec::new(), computed: 0, prefix: Prefix::root(salt) };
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
            self.name(page, table.prefix);
        }
        table.computed = tokens.len();
    }

    /// The end goes first, since it is of no use without the beginning.
    pub fn free(&mut self, table: Table) {
        table.pages.into_iter().rev().for_each(|page| self.release(page));
    }

    /// For when pages may not hold what they were announced with.
    pub fn forget(&mut self) {
        let lost = self.by_prefix.drain().map(|(prefix, _)| (prefix, false));
        match &mut self.changes {
            Some(changes) => changes.extend(lost),
            None => drop(lost),
        }
        self.states.iter_mut().for_each(|state| state.prefix = None);
        self.blank.extend(std::mem::take(&mut self.idle).into_values());
    }

    /// As [`crate::Cache::changes`].
    pub fn changes(&mut self) -> Vec<(Prefix, bool)> {
        self.changes.replace(Vec::new()).unwrap_or_default()
    }

    /// A chain's pages, up to the first that is missing.
    pub fn lookup(&self, chain: &[Prefix]) -> impl Iterator<Item = Page> {
        chain.iter().map_while(|prefix| self.by_prefix.get(prefix).copied())
    }

    /// Stores a chain as if a sequence had computed it and ended, as far as there is room. `fill` is
    /// given each missing page with its place in the chain. None before `first` can be filled.
    pub fn import(&mut self, chain: &[Prefix], first: usize, mut fill: impl FnMut(usize, Page)) {
        let mut table = Table { pages: Vec::new(), computed: 0, prefix: Prefix::root(b"") };
        for (at, &prefix) in chain.iter().enumerate() {
            let page = match self.by_prefix.get(&prefix).copied() {
                Some(page) => page,
                None if at >= first && self.grow(&mut table, (at + 1) * PAGE_TOKENS) => {
                    fill(at, table.pages[at]);
                    self.name(table.pages[at], prefix);
                    table.computed += PAGE_TOKENS;
                    continue;
                }
                None => break,
            };
            self.adopt(&mut table, vec![(page, prefix)]);
        }
        self.free(table);
    }

    /// Lets a page be found, unless another holds the same.
    fn name(&mut self, page: Page, prefix: Prefix) {
        if let Entry::Vacant(place) = self.by_prefix.entry(prefix) {
            place.insert(page);
            self.states[page as usize].prefix = Some(prefix);
            self.changes.iter_mut().for_each(|changes| changes.push((prefix, true)));
        }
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
            self.changes.iter_mut().for_each(|changes| changes.push((prefix, false)));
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
    fn an_import_fills_only_what_is_missing_and_takes_nothing_from_a_sequence() {
        let (pages, chain) = (&mut Pages::new(5), Prefix::chain(b"", &Vec::from_iter(0..96)));
        let mut filled = Vec::new();
        pages.changes();
        pages.import(&chain, 1, |at, _| filled.push(at));
        serve(pages, 0..17, "");
        let other = pages.admit(&[7; 16], 0, b"").unwrap();
        pages.import(&chain, 1, |at, _| filled.push(at));
        assert_eq!((filled, pages.held(), pages.lookup(&chain).count()), (vec![1, 2, 3], 1, 4));
        pages.free(other);
        serve(pages, 100..132, "");
        let changes = pages.changes();
        assert_eq!(changes[..4], Vec::from_iter(chain[..4].iter().map(|&it| (it, true))));
        assert_eq!((changes[4], changes.len()), ((chain[3], false), 7));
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
