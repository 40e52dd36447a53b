//! Chooses among a model's instances, by their load and by the prompts that each has been sent.

use std::{
    cmp::Reverse,
    num::NonZeroUsize,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use despina_engine::{PAGE_TOKENS, PrefixKey};
use lru::LruCache;

/// The number of pages that are remembered for each instance.
const REMEMBERED_PAGES: NonZeroUsize = NonZeroUsize::new(1 << 16).unwrap();
/// One more sequence on an instance weighs as much as this many pages that it need not compute.
const SEQUENCE_PAGES: usize = 256 / PAGE_TOKENS;
/// No prefix is worth more than this many sequences, so a popular one spreads to every instance.
const MAX_PREFIX_SEQUENCES: usize = 16;

/// Decides which instance gets a request. It predicts what each prefix cache holds, so a wrong
/// guess costs only a miss.
pub struct Balancer {
    instances: Vec<InstanceRecord>,
    /// The number of choices so far.
    clock: u64,
}

struct InstanceRecord {
    /// The sequences of the instance's requests that have not ended.
    sequences: Arc<AtomicUsize>,
    /// The short keys of the pages that were last sent to the instance, each with the time.
    pages: LruCache<u64, u64>,
    last_chosen: u64,
}

/// Counts a request's sequences as its instance's load, until it is dropped.
pub struct LoadTicket {
    load: Arc<AtomicUsize>,
    sequences: usize,
}

impl Balancer {
    pub fn new(instances: usize) -> Self {
        let record = |_| InstanceRecord {
            sequences: Arc::default(),
            pages: LruCache::sparse(REMEMBERED_PAGES),
            last_chosen: 0,
        };
        Self { instances: (0..instances).map(record).collect(), clock: 0 }
    }

    /// Chooses the instance for a prompt with these keys. It is one that `can_serve`, if any does.
    pub fn choose(&mut self, keys: &[PrefixKey], can_serve: impl Fn(usize) -> bool) -> usize {
        let rank = |&(index, instance): &(usize, &InstanceRecord)| {
            // An instance that was sent a page was sent all those before it too.
            let known_pages = keys.partition_point(|key| instance.pages.contains(&key.short()));
            let saving = known_pages.min(MAX_PREFIX_SEQUENCES * SEQUENCE_PAGES);
            let load = instance.sequences.load(Relaxed) * SEQUENCE_PAGES;
            let cost = load as isize - saving as isize;
            (!can_serve(index), cost, Reverse(known_pages), instance.last_chosen)
        };
        let best = self.instances.iter().enumerate().min_by_key(rank);
        let (index, _) = best.expect("a model has an instance");
        self.clock += 1;
        let instance = &mut self.instances[index];
        instance.last_chosen = self.clock;
        // The first pages go in last, so that they are the last to be forgotten.
        for key in keys.iter().rev() {
            instance.pages.put(key.short(), self.clock);
        }
        index
    }

    /// Returns the instance that was last sent the last of these pages, or else chooses one. So all
    /// the tasks that move one prompt's pages meet on one instance, however the loads change.
    pub fn find(&mut self, keys: &[PrefixKey], can_serve: impl Fn(usize) -> bool) -> usize {
        let sent_at = |(index, instance): (usize, &InstanceRecord)| {
            let time = instance.pages.peek(&keys.last()?.short())?;
            can_serve(index).then_some((*time, index))
        };
        match self.instances.iter().enumerate().filter_map(sent_at).max() {
            Some((_, index)) => index,
            None => self.choose(keys, can_serve),
        }
    }

    pub fn add_load(&self, instance: usize, sequences: usize) -> LoadTicket {
        let load = Arc::clone(&self.instances[instance].sequences);
        load.fetch_add(sequences, Relaxed);
        LoadTicket { load, sequences }
    }
}

impl Drop for LoadTicket {
    fn drop(&mut self) {
        self.load.fetch_sub(self.sequences, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use despina_engine::Prompt;

    use super::*;

    fn keys(token: u32, length: usize) -> Vec<PrefixKey> {
        Prompt::new(&vec![token; length], b"").prefix_keys()
    }

    #[test]
    fn new_prompts_take_turns_and_avoid_an_instance_that_is_busy_or_has_failed() {
        let mut balancer = Balancer::new(3);
        assert_eq!(
            [0, 1, 2, 3].map(|token| balancer.choose(&keys(token, 64), |_| true)),
            [0, 1, 2, 0]
        );
        let busy = balancer.add_load(1, 1);
        assert_eq!([4, 5].map(|token| balancer.choose(&keys(token, 64), |at| at != 2)), [0, 0]);
        drop(busy);
        assert_eq!(balancer.choose(&keys(6, 64), |_| true), 1);
    }

    #[test]
    fn a_known_prefix_outweighs_a_few_sequences_but_never_many() {
        let choose = |length, sequences| {
            let mut balancer = Balancer::new(2);
            assert_eq!(balancer.choose(&keys(7, length), |_| true), 0);
            let _busy = balancer.add_load(0, sequences);
            balancer.choose(&keys(7, length + 99), |_| true)
        };
        assert_eq!([choose(512, 2), choose(512, 3)], [0, 1]);
        assert_eq!([choose(9000, 16), choose(9000, 17)], [0, 1]);
    }

    #[test]
    fn the_tasks_of_a_transfer_stay_on_one_instance() {
        let mut balancer = Balancer::new(2);
        let chain = keys(7, 64);
        let first = balancer.find(&chain, |_| true);
        let _busy = balancer.add_load(first, 100);
        assert_eq!(balancer.find(&chain[1..3], |_| true), first);
        assert_ne!(balancer.find(&chain, |at| at != first), first);
    }
}
