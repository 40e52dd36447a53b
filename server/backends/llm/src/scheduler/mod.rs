//! Decides which tokens each step computes. It has no thread, lock or clock.
//!
//! A sequence has tokens that are known and tokens that are computed. Each step first gives one
//! token to every sequence that lacks only one, and spends what is left of its budget on prompts.
//!
//! The sequences of one request are a group. When places or memory run short, they go to the groups
//! that have the fewest, so a request with many choices cannot keep out those that come after it.

mod shares;

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
};

use despina_engine::{Engine, PAGE_TOKENS, Prompt, SequenceHandle};
use despina_text::Token;

pub use self::shares::Shares;

/// Each takes a row of logits, so a prompt that is scored goes in small chunks.
const MAX_SCORED_TOKENS: usize = 32;
/// A sequence may pass one that waits for memory if that one is at least this many times as long.
const PASSING_RATIO: usize = 4;

#[derive(Clone, Copy)]
pub struct Limits {
    /// That hold KV memory at once.
    pub sequences: usize,
    pub step_tokens: usize,
    /// How many the engine's KV memory holds.
    pub kv_tokens: usize,
}

pub struct Entry<T> {
    pub owner: T,
    pub tokens: Vec<Token>,
    /// Without one, it is a group by itself.
    pub group: Option<u64>,
    /// Lower for one that was added earlier.
    arrival: u64,
    /// How many of the last tokens are guesses. There are none between steps, unless it is sampling.
    pub guessed: usize,
    /// The first position whose logits are still wanted. It cannot come from the cache.
    logits_from: usize,
    /// How much of its prompt it may share with others.
    shareable: usize,
    /// The scheduler's `departures` when others were last pre-empted for it in vain.
    failed_at: Option<u64>,
    salt: Arc<[u8]>,
    sequence: Option<SequenceHandle>,
    computed: usize,
    /// The tokens that it has not had to compute.
    pub reused: usize,
    /// While set, the sequence holds no memory and gets no turn.
    pub is_paused: bool,
    /// While set, its last logits have not yet given a token. It keeps its memory and gets no turn.
    pub is_sampling: bool,
}

impl<T> Entry<T> {
    pub fn new(owner: T, tokens: Vec<Token>, logits_from: usize, salt: Arc<[u8]>) -> Self {
        Self {
            owner,
            tokens,
            group: None,
            arrival: 0,
            guessed: 0,
            logits_from,
            shareable: logits_from,
            failed_at: None,
            salt,
            sequence: None,
            computed: 0,
            reused: 0,
            is_paused: false,
            is_sampling: false,
        }
    }

    /// Whether the step that is planned reaches its last token.
    pub fn is_due(&self) -> bool {
        self.missing() == 0
    }

    /// Adds guesses to the entry's `chunk` of the planned step, if there is memory for them.
    pub fn guess(&mut self, engine: &mut dyn Engine, chunk: usize, guesses: &[Token]) {
        if !guesses.is_empty() && engine.add_drafts(chunk, guesses) {
            self.tokens.extend_from_slice(guesses);
            self.guessed = guesses.len();
        }
    }

    /// Takes the next token that the step gave. Gives whether it had been guessed.
    pub fn extend(&mut self, engine: &mut dyn Engine, token: Token) -> bool {
        let known = self.tokens.len() - self.guessed;
        let Some(sequence) = self.sequence.filter(|_| self.tokens.get(known) == Some(&token))
        else {
            self.tokens.splice(known.., [token]);
            self.guessed = 0;
            self.logits_from = known;
            return false;
        };
        (self.guessed, self.computed, self.logits_from) = (self.guessed - 1, known + 1, known + 1);
        engine.accept_draft(sequence, self.prompt().prefix(known + 1));
        true
    }

    pub fn known(&self) -> &[Token] {
        &self.tokens[..self.tokens.len() - self.guessed]
    }

    fn prompt(&self) -> Prompt<'_> {
        Prompt { tokens: &self.tokens, salt: &self.salt }
    }

    fn missing(&self) -> usize {
        if self.is_sampling { 0 } else { self.tokens.len() - self.computed }
    }

    fn can_start(&self) -> bool {
        !self.is_paused && !self.is_sampling
    }

    /// How many of the first `limit` tokens it has in common with another.
    fn common(&self, other: &Self, limit: usize) -> usize {
        self.tokens.iter().zip(&other.tokens).take(limit).take_while(|(a, b)| a == b).count()
    }

    fn release(&mut self, engine: &mut dyn Engine) {
        self.sequence.take().into_iter().for_each(|sequence| engine.free(sequence));
        self.computed = 0;
    }
}

pub struct Scheduler<T> {
    limits: Limits,
    /// In the order of admission.
    pub running: Vec<Entry<T>>,
    waiting: VecDeque<Entry<T>>,
    arrivals: u64,
    /// How many running sequences have ended or been paused.
    departures: u64,
    pub preemptions: u64,
    /// The tokens in the last plan.
    pub planned: usize,
}

impl<T> Scheduler<T> {
    pub fn new(limits: Limits) -> Self {
        Self {
            limits,
            running: Vec::new(),
            waiting: VecDeque::new(),
            arrivals: 0,
            departures: 0,
            preemptions: 0,
            planned: 0,
        }
    }

    pub fn limits(&self) -> Limits {
        self.limits
    }

    /// How many sequences each group has that are not paused, whether they run or wait.
    pub fn shares(&self) -> Shares {
        Shares::of(self.running.iter().chain(&self.waiting).filter(|entry| !entry.is_paused))
    }

    pub fn add(&mut self, entry: Entry<T>) {
        self.arrivals += 1;
        self.waiting.push_back(Entry { arrival: self.arrivals, ..entry });
    }

    /// The place of a sequence, where those that wait follow those that run.
    pub fn position(&self, is_it: impl Fn(&T) -> bool) -> Option<usize> {
        self.running.iter().chain(&self.waiting).position(|entry| is_it(&entry.owner))
    }

    /// Takes a [`Self::position`].
    pub fn entry_mut(&mut self, at: usize) -> &mut Entry<T> {
        match at.checked_sub(self.running.len()) {
            Some(at) => &mut self.waiting[at],
            None => &mut self.running[at],
        }
    }

    /// Keeps the sequences that `review` says to, and lets it pause and resume them.
    pub fn review(
        &mut self,
        engine: &mut dyn Engine,
        mut review: impl FnMut(&mut Entry<T>) -> bool,
    ) {
        self.waiting.retain_mut(&mut review);
        for at in (0..self.running.len()).rev() {
            let stays = review(&mut self.running[at]);
            if !stays || self.running[at].is_paused {
                let mut entry = self.running.remove(at);
                entry.release(engine);
                self.departures += 1;
                if stays {
                    self.waiting.push_front(entry);
                }
            }
        }
    }

    /// Enlists the next step's chunks. Gives the place in `running` of each one's sequence.
    pub fn plan(&mut self, engine: &mut dyn Engine) -> Vec<usize> {
        self.planned = 0;
        let preempted = self.make_room(engine) || self.make_way(engine);
        let mut chunks: Vec<_> =
            (0..self.running.len()).filter(|&at| self.running[at].missing() == 1).collect();
        chunks.iter().for_each(|&at| _ = self.enlist(engine, at, 1));
        // However many are decoding, prompts make progress.
        let step_tokens = self.limits.step_tokens;
        let mut budget = step_tokens.saturating_sub(chunks.len()).max(step_tokens.div_ceil(4));
        let mut at = 0;
        let mut has_long_chunk = false;
        while budget > 0 && (at < self.running.len() || (!preempted && self.admit_next(engine))) {
            let missing = self.running[at].missing();
            let is_long = self.is_long(missing);
            // Long prompts leave a quarter to those behind them, so that they hold none up for long.
            if missing > 0 && !(is_long && has_long_chunk && self.has_short_prompt_after(at)) {
                let is_last = at + 1 == self.running.len() && self.waiting.is_empty();
                let share = if is_long && !is_last { budget - budget / 4 } else { budget };
                budget -= self.enlist(engine, at, share);
                chunks.push(at);
                has_long_chunk |= is_long;
            }
            at += 1;
        }
        chunks
    }

    fn is_long(&self, tokens: usize) -> bool {
        tokens > 2 * self.limits.step_tokens
    }

    fn has_short_prompt_after(&self, at: usize) -> bool {
        let next = self.next_waiting().filter(|_| self.running.len() < self.limits.sequences);
        let mut later = self.running[at + 1..].iter().chain(next.map(|at| &self.waiting[at]));
        later.any(|entry| entry.missing() > 0 && !self.is_long(entry.missing()))
    }

    /// What the last plan left of a step's budget. None while a sequence waits, which may be for memory.
    pub fn spare(&self) -> usize {
        if !self.waiting.iter().any(Entry::can_start) {
            self.limits.step_tokens.saturating_sub(self.planned)
        } else {
            0
        }
    }

    /// Gives each running sequence memory for all its tokens, at the cost of others. Gives whether
    /// any lost its place.
    fn make_room(&mut self, engine: &mut dyn Engine) -> bool {
        let before = self.preemptions;
        let mut at = 0;
        while let Some(entry) = self.running.get(at) {
            if entry.sequence.is_some_and(|sequence| engine.grow(sequence, entry.tokens.len())) {
                at += 1;
            } else if let Some((victim, _)) = self.victim() {
                let entry = self.preempt(engine, victim);
                self.waiting.push_front(entry);
                at -= usize::from(victim < at);
            }
        }
        self.preemptions > before
    }

    /// Admits the sequences of groups that have far fewer running than another, at that one's cost.
    /// Gives whether any lost its place in vain, which happens once until another sequence leaves.
    fn make_way(&mut self, engine: &mut dyn Engine) -> bool {
        let mut tokens = 0;
        while tokens < self.limits.step_tokens
            && let Some(next) = self.next_waiting()
            && self.victim_for(next).is_some()
        {
            tokens += self.waiting[next].tokens.len();
            if self.admit(engine, next) {
                continue;
            }
            if self.waiting[next].failed_at == Some(self.departures) || !self.may_fit(engine, next)
            {
                return false;
            }
            loop {
                let Some(victim) = self.victim_for(next) else {
                    self.waiting[next].failed_at = Some(self.departures);
                    return true;
                };
                let entry = self.preempt(engine, victim);
                self.waiting.push_back(entry);
                if self.admit(engine, next) {
                    break;
                }
            }
        }
        false
    }

    /// The running sequence that would give way to the one that waits at `at`.
    fn victim_for(&self, at: usize) -> Option<usize> {
        let (victim, most) = self.victim()?;
        (most >= Shares::of(&self.running).count(self.waiting[at].group) + 2).then_some(victim)
    }

    /// Whether the one that waits at `at` would find memory once all had given way that must. Only the
    /// engine knows what sequences share, so this errs towards yes.
    fn may_fit(&self, engine: &dyn Engine, at: usize) -> bool {
        let next = &self.waiting[at];
        let kept = Shares::of(&self.running).count(next.group) + 1;
        let mut free = ((1.0 - engine.kv_usage()) * self.limits.kv_tokens as f64).ceil() as usize;
        let mut groups = HashMap::new();
        for entry in &self.running {
            let Some(group) = entry.group else { continue };
            let (oldest, count) = groups.entry(group).or_insert((entry, 0));
            *count += 1;
            if *count > kept {
                let shared_pages = entry.common(oldest, entry.shareable) / PAGE_TOKENS;
                free += (entry.tokens.len().div_ceil(PAGE_TOKENS) - shared_pages) * PAGE_TOKENS;
            }
        }
        let shared = self.running.iter().map(|entry| next.common(entry, next.logits_from)).max();
        next.tokens.len() - shared.unwrap_or(0) <= free
    }

    /// The youngest running sequence of the largest group, and the size of that group.
    fn victim(&self) -> Option<(usize, usize)> {
        let shares = Shares::of(&self.running);
        let sizes = self.running.iter().map(|entry| shares.count(entry.group).max(1));
        sizes.enumerate().max_by_key(|&(_, size)| size)
    }

    fn preempt(&mut self, engine: &mut dyn Engine, at: usize) -> Entry<T> {
        let mut entry = self.running.remove(at);
        entry.release(engine);
        self.preemptions += 1;
        entry
    }

    /// The first of those whose groups have the fewest running.
    fn next_waiting(&self) -> Option<usize> {
        let mut candidates = self.waiting.iter().enumerate().filter(|(_, entry)| entry.can_start());
        let (first, entry) = candidates.next()?;
        let shares = Shares::of(&self.running);
        let mut best = (shares.count(entry.group), first);
        while best.0 > 0
            && let Some((at, entry)) = candidates.next()
        {
            best = best.min((shares.count(entry.group), at));
        }
        Some(best.1)
    }

    /// One that finds no memory stays first. Far shorter ones may pass it, but only while a sequence
    /// that came before it still runs, so they cannot starve it.
    fn admit_next(&mut self, engine: &mut dyn Engine) -> bool {
        let has_place = self.running.len() < self.limits.sequences;
        let Some(next) = has_place.then(|| self.next_waiting()).flatten() else { return false };
        if self.admit(engine, next) {
            return true;
        }
        let blocked = self.waiting.remove(next).expect("it was not admitted");
        let may_be_passed = self.running.iter().any(|entry| entry.arrival < blocked.arrival);
        let longest = blocked.tokens.len() / PASSING_RATIO;
        self.waiting.push_front(blocked);
        let passes = |entry: &Entry<T>| entry.can_start() && entry.tokens.len() <= longest;
        may_be_passed
            && self.waiting.iter().position(passes).is_some_and(|at| self.admit(engine, at))
    }

    /// Gives whether there was a place and memory for the one that waits at `at`.
    fn admit(&mut self, engine: &mut dyn Engine, at: usize) -> bool {
        if self.running.len() >= self.limits.sequences {
            return false;
        }
        let entry = &mut self.waiting[at];
        entry.sequence = engine.admit(entry.prompt(), entry.logits_from);
        let is_admitted = entry.sequence.is_some();
        if is_admitted {
            self.running.extend(self.waiting.remove(at));
        }
        is_admitted
    }

    /// Gives how many tokens it took, from 1 to `budget`.
    fn enlist(&mut self, engine: &mut dyn Engine, at: usize, budget: usize) -> usize {
        let entry = &mut self.running[at];
        let sequence = entry.sequence.expect("a running sequence has been admitted");
        let start = engine.reuse_prefix(sequence, entry.prompt().prefix(entry.logits_from));
        let end = entry.tokens.len().min(start + budget).min(entry.logits_from + MAX_SCORED_TOKENS);
        engine.add_chunk(sequence, entry.prompt().prefix(end), entry.logits_from);
        entry.reused += start - entry.computed;
        (entry.computed, entry.logits_from) = (end, entry.logits_from.max(end));
        self.planned += end - start;
        end - start
    }
}

#[cfg(test)]
mod tests;
