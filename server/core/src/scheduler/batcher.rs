//! Decides who waits, who is refused and who runs together. It has no lock, thread or clock.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    time::{Duration, Instant},
};

use despina_tensor::Error;

use super::policy::Policy;

/// What the batcher needs to know of a request.
pub(super) trait Work {
    fn rows(&self) -> usize;
    fn byte_size(&self) -> usize;
    fn priority(&self) -> u64;
    fn timeout(&self) -> Option<Duration>;
    fn can_join(&self, other: &Self) -> bool;

    /// As [`Reply::likely_abandoned_waits`](crate::Reply::likely_abandoned_waits).
    fn likely_abandoned_waits(&self) -> Option<Range<Duration>> {
        None
    }
}

/// A place in the queue. The lowest runs first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Ticket {
    priority: u64,
    standing: Standing,
    serial: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Standing {
    Usual,
    /// Its caller is likely to leave before it could be answered.
    Hopeless,
    /// It timed out under the DELAY action.
    Late,
}

impl Ticket {
    /// For the sequence batcher, which has a queue for each sequence in place of each priority.
    pub fn for_step(sequence: u64, step: u64) -> Self {
        Self { priority: sequence, standing: Standing::Usual, serial: step }
    }

    /// Undoes [`Self::for_step`].
    pub fn sequence_and_step(self) -> (u64, u64) {
        (self.priority, self.serial)
    }
}

#[derive(Debug, PartialEq)]
pub(super) enum Next {
    Idle,
    WaitUntil(Instant),
    /// This many requests from the front.
    Run(usize),
}

pub(super) struct Batcher<T> {
    policy: Policy,
    queue: BTreeMap<Ticket, Waiting<T>>,
    deadlines: BTreeSet<(Instant, Ticket)>,
    requests_by_priority: BTreeMap<u64, usize>,
    byte_size: usize,
    serial: u64,
    hurried: bool,
}

struct Waiting<T> {
    work: T,
    arrived: Instant,
    deadline: Option<Instant>,
    byte_size: usize,
}

impl<T: Work> Batcher<T> {
    pub fn new(policy: Policy) -> Self {
        let (queue, deadlines, requests_by_priority) = Default::default();
        Self {
            policy,
            queue,
            deadlines,
            requests_by_priority,
            byte_size: 0,
            serial: 0,
            hurried: false,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    pub fn len(&self) -> usize {
        self.queue.len()
    }

    /// From now on, no batch waits to grow.
    pub fn stop_delaying(&mut self) {
        self.hurried = true;
    }

    /// Whether `work`, pushed now, would be the next batch, alone and at once.
    pub fn would_run_at_once(&self, work: &T) -> bool {
        self.is_empty()
            && (self.policy.max_delay.is_zero() || work.rows() >= self.largest_preferred())
    }

    /// Gives the request's place, or hands it back with the reason that there is none.
    pub fn push(&mut self, work: T, now: Instant) -> Result<(Ticket, &T), (T, Error)> {
        let priority = self.policy.priority(work.priority());
        let byte_size = work.byte_size();
        if let Some(limit) = self.exceeded_limit(priority, byte_size) {
            let message =
                format!("the queue is full, at {limit}; retry later, or raise that limit");
            return Err((work, Error::unavailable(message)));
        }
        self.serial += 1;
        let ticket = Ticket { priority, standing: Standing::Usual, serial: self.serial };
        let deadline =
            self.policy.level(priority).timeout(work.timeout()).map(|timeout| now + timeout);
        self.deadlines.extend(deadline.map(|deadline| (deadline, ticket)));
        *self.requests_by_priority.entry(priority).or_default() += 1;
        self.byte_size += byte_size;
        let waiting =
            self.queue.entry(ticket).or_insert(Waiting { work, arrived: now, deadline, byte_size });
        Ok((ticket, &waiting.work))
    }

    fn exceeded_limit(&self, priority: u64, byte_size: usize) -> Option<String> {
        let limits = self.policy.limits;
        match self.policy.level(priority).max_requests {
            Some(limit)
                if self
                    .requests_by_priority
                    .get(&priority)
                    .is_some_and(|&count| count >= limit) =>
            {
                Some(format!("{limit} requests (max_queue_size in the model's config)"))
            }
            None if self.queue.len() >= limits.requests => {
                Some(format!("{} requests (--max-queue-size)", limits.requests))
            }
            // An empty queue takes anything, or a large request could never run.
            _ if !self.is_empty() && self.byte_size + byte_size > limits.bytes => {
                Some(format!("{} bytes (--max-queue-bytes)", limits.bytes))
            }
            _ => None,
        }
    }

    /// Takes a request out, if it is still waiting.
    pub fn withdraw(&mut self, ticket: Ticket) -> Option<T> {
        [Standing::Usual, Standing::Hopeless, Standing::Late]
            .into_iter()
            .find_map(|standing| self.remove(Ticket { standing, ..ticket }))
            .map(|waiting| waiting.work)
    }

    /// Puts the hopeless requests of the most urgent priority behind its others, and those that have
    /// outlasted that back.
    pub fn triage(&mut self, now: Instant) {
        let Some((&Ticket { priority, .. }, first)) = self.queue.first_key_value() else { return };
        let waits = first.work.likely_abandoned_waits().filter(|_| !self.policy.preserve_ordering);
        let waits = waits.unwrap_or_default();
        let of = |standing| {
            Ticket { priority, standing, serial: 0 }..Ticket {
                priority,
                standing,
                serial: u64::MAX,
            }
        };
        let aged = |(&ticket, waiting): (&Ticket, &Waiting<T>)| (ticket, now - waiting.arrived);
        let aside =
            self.queue.range(of(Standing::Hopeless)).map(aged).take_while(|it| it.1 >= waits.end);
        let usual = self
            .queue
            .range(of(Standing::Usual))
            .map(aged)
            .take_while(|it| !waits.is_empty() && it.1 >= waits.start);
        let usual = usual.filter(|it| it.1 < waits.end).map(|it| (it.0, Standing::Hopeless));
        for (old, standing) in Vec::from_iter(aside.map(|it| (it.0, Standing::Usual)).chain(usual))
        {
            let (new, waiting) =
                (Ticket { standing, ..old }, self.queue.remove(&old).expect("it waits"));
            if let Some(deadline) = waiting.deadline {
                self.deadlines.remove(&(deadline, old));
                self.deadlines.insert((deadline, new));
            }
            self.queue.insert(new, waiting);
        }
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.deadlines.first().map(|(deadline, _)| *deadline)
    }

    /// Applies the timeouts that are due. Gives the requests to refuse, each with its timeout.
    pub fn expire(&mut self, now: Instant) -> Vec<(T, Duration)> {
        let mut refused = Vec::new();
        while let Some(&(deadline, ticket)) =
            self.deadlines.first().filter(|(deadline, _)| *deadline <= now)
        {
            self.deadlines.pop_first();
            if !self.policy.level(ticket.priority).delays {
                refused.extend(
                    self.remove(ticket).map(|waiting| (waiting.work, deadline - waiting.arrived)),
                );
            } else if let Some(waiting) = self.queue.remove(&ticket) {
                self.queue.insert(
                    Ticket { standing: Standing::Late, ..ticket },
                    Waiting { deadline: None, ..waiting },
                );
            }
        }
        refused
    }

    /// Triton's rule. Within the delay, a batch goes only at a preferred size or when it cannot
    /// grow. After the delay, everything that fits goes.
    pub fn next(&self, now: Instant) -> Next {
        let mut waiting = self.queue.values();
        let Some(first) = waiting.next() else { return Next::Idle };
        let (mut count, mut rows, mut oldest) = (1, first.work.rows(), first.arrived);
        let mut preferred = self.policy.preferred_rows.contains(&rows).then_some(count);
        let mut can_grow = true;
        for next in waiting {
            let grown = rows + next.work.rows();
            if grown > self.largest_preferred() {
                preferred.get_or_insert(count);
            }
            if grown > self.policy.max_rows || !first.work.can_join(&next.work) {
                can_grow = false;
                break;
            }
            (count, rows, oldest) = (count + 1, grown, oldest.min(next.arrived));
            if self.policy.preferred_rows.contains(&rows) {
                preferred = Some(count);
            }
        }
        let due = oldest + self.policy.max_delay;
        let overdue = !self.policy.max_delay.is_zero() && now >= due;
        match preferred {
            Some(preferred) if !overdue => Next::Run(preferred),
            _ if can_grow && rows < self.largest_preferred() && now < due && !self.hurried => {
                Next::WaitUntil(due)
            }
            _ => Next::Run(count),
        }
    }

    pub fn pop(&mut self) -> Option<T> {
        let (&first, _) = self.queue.first_key_value()?;
        self.remove(first).map(|waiting| waiting.work)
    }

    fn largest_preferred(&self) -> usize {
        self.policy.preferred_rows.last().copied().unwrap_or(1)
    }

    fn remove(&mut self, ticket: Ticket) -> Option<Waiting<T>> {
        let waiting = self.queue.remove(&ticket)?;
        if let Some(deadline) = waiting.deadline {
            self.deadlines.remove(&(deadline, ticket));
        }
        self.byte_size -= waiting.byte_size;
        match self.requests_by_priority.get_mut(&ticket.priority) {
            Some(count) if *count > 1 => *count -= 1,
            _ => _ = self.requests_by_priority.remove(&ticket.priority),
        }
        Some(waiting)
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;
    use crate::{scheduler::QueueLimits, testing};

    const MS: Duration = Duration::from_millis(1);

    #[derive(Clone, Debug, Default)]
    struct Fake {
        id: usize,
        rows: usize,
        width: usize,
        priority: u64,
        timeout: Option<Duration>,
        likely_abandoned: Option<Range<Duration>>,
    }

    impl Work for Fake {
        fn likely_abandoned_waits(&self) -> Option<Range<Duration>> {
            self.likely_abandoned.clone()
        }
        fn rows(&self) -> usize {
            self.rows
        }
        fn byte_size(&self) -> usize {
            self.rows * self.width
        }
        fn priority(&self) -> u64 {
            self.priority
        }
        fn timeout(&self) -> Option<Duration> {
            self.timeout
        }
        fn can_join(&self, other: &Self) -> bool {
            self.width == other.width
        }
    }

    fn batcher(batching: &str) -> Batcher<Fake> {
        let config =
            testing::config(&format!("max_batch_size: 8 dynamic_batching {{ {batching} }}"));
        Batcher::new(Policy::new(&config, QueueLimits { requests: 20, bytes: 1000 }))
    }

    fn one(id: usize) -> Fake {
        Fake { id, rows: 1, ..Fake::default() }
    }

    fn drain(batcher: &mut Batcher<Fake>) -> Vec<usize> {
        std::iter::from_fn(|| batcher.pop()).map(|work| work.id).collect()
    }

    /// `None` means that the batch waits.
    #[track_caller]
    fn check(batching: &str, rows: &[usize], after_ms: u32, expected: Option<usize>) {
        let (mut batcher, start) = (batcher(batching), Instant::now());
        for &rows in rows {
            batcher.push(Fake { rows, ..Fake::default() }, start).unwrap();
        }
        let expected = expected.map_or(Next::WaitUntil(start + 10 * MS), Next::Run);
        assert_eq!(batcher.next(start + after_ms * MS), expected);
    }

    #[test]
    fn hopeless_requests_go_last_until_they_have_outlasted_that() {
        for (batching, times, expected) in [
            ("", &[35][..], [0, 3, 1, 2]),
            ("", &[35, 41], [0, 1, 2, 3]),
            ("preserve_ordering: true", &[35], [0, 1, 2, 3]),
        ] {
            let (mut batcher, start) = (batcher(batching), Instant::now());
            for id in 0..4 {
                let work = Fake { likely_abandoned: Some(10 * MS..30 * MS), ..one(id) };
                batcher.push(work, start + 10 * MS * id as u32).unwrap();
            }
            times.iter().for_each(|&time| batcher.triage(start + time * MS));
            assert_eq!(drain(&mut batcher), expected);
        }
    }

    #[test]
    fn without_a_delay_whatever_fits_goes_at_once() {
        check("", &[1], 0, Some(1));
        check("", &[3, 3, 3], 0, Some(2));
        check("preferred_batch_size: [2, 4]", &[1; 7], 0, Some(4));
    }

    #[test]
    fn a_batch_waits_until_it_is_full_or_due() {
        let delay = "max_queue_delay_microseconds: 10000";
        check(delay, &[1, 1], 9, None);
        check(delay, &[1, 1], 10, Some(2));
        check(delay, &[4, 4], 0, Some(2));
        check(delay, &[5, 4], 0, Some(1));
    }

    #[test]
    fn a_preferred_size_goes_early_and_yields_to_the_delay() {
        let batching = "max_queue_delay_microseconds: 10000 preferred_batch_size: [2, 4]";
        check(batching, &[1], 0, None);
        check(batching, &[1, 1, 1], 0, Some(2));
        check(batching, &[1, 1, 1], 10, Some(3));
        check(batching, &[3, 3], 0, Some(1));
        check(batching, &[5], 0, Some(1));
    }

    #[test]
    fn lower_priority_numbers_go_first_and_unknown_ones_mean_the_default() {
        let (mut batcher, now) =
            (batcher("priority_levels: 3 default_priority_level: 2"), Instant::now());
        for (id, priority) in [3, 0, 99, 1].into_iter().enumerate() {
            batcher.push(Fake { priority, ..one(id) }, now).unwrap();
        }
        assert_eq!(drain(&mut batcher), [3, 1, 2, 0]);
    }

    #[test]
    fn a_request_can_shorten_its_timeout_but_not_lengthen_it() {
        let policy = "default_queue_policy { default_timeout_microseconds: 5000 allow_timeout_override: true }";
        let (mut batcher, start) = (batcher(policy), Instant::now());
        batcher.push(Fake { timeout: Some(Duration::MAX), ..one(0) }, start).unwrap();
        batcher.push(Fake { timeout: Some(MS), ..one(1) }, start).unwrap();
        let mut expired = |at| {
            batcher.expire(start + at * MS).iter().map(|(work, _)| work.id).collect::<Vec<_>>()
        };
        assert_eq!(
            [expired(0), expired(1), expired(4), expired(5)],
            [vec![], vec![1], vec![], vec![0]]
        );
    }

    #[test]
    fn a_delayed_request_goes_behind_and_can_still_be_withdrawn() {
        let policy =
            "default_queue_policy { default_timeout_microseconds: 5000 timeout_action: DELAY }";
        let (mut batcher, start) = (batcher(policy), Instant::now());
        batcher.push(one(0), start).unwrap();
        let (ticket, _) = batcher.push(one(1), start).unwrap();
        batcher.push(one(2), start + 4 * MS).unwrap();
        assert!(batcher.expire(start + 5 * MS).is_empty());
        assert_eq!(batcher.withdraw(ticket).unwrap().id, 1);
        assert_eq!(drain(&mut batcher), [2, 0]);
    }

    #[test]
    fn each_limit_refuses_by_name() {
        for (batching, width, accepted, limit) in [
            ("", 0, 20, "--max-queue-size"),
            ("", 400, 2, "--max-queue-bytes"),
            ("", 5000, 1, "--max-queue-bytes"),
            ("default_queue_policy { max_queue_size: 2 }", 0, 2, "max_queue_size"),
            ("default_queue_policy { max_queue_size: 30 }", 0, 30, "max_queue_size"),
        ] {
            let (mut batcher, work) = (batcher(batching), Fake { width, ..one(0) });
            for _ in 0..accepted {
                batcher.push(work.clone(), Instant::now()).unwrap();
            }
            let (_, error) = batcher.push(work, Instant::now()).unwrap_err();
            assert!(error.message().contains(limit), "{error}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn every_request_leaves_once_and_every_batch_is_legal(
            steps in prop::collection::vec((1..=8usize, 0..3usize, 0..4u64, 0..6u32), 0..80),
        ) {
            let mut batcher = batcher(
                "preferred_batch_size: [3, 6] max_queue_delay_microseconds: 4000
                 priority_levels: 3 default_priority_level: 2
                 default_queue_policy { default_timeout_microseconds: 9000 }
                 priority_queue_policy { key: 3 value { default_timeout_microseconds: 2000 timeout_action: DELAY } }",
            );
            let (mut now, mut left, mut tickets) = (Instant::now(), Vec::new(), Vec::new());
            for (id, &(rows, width, priority, action)) in steps.iter().enumerate() {
                now += MS;
                match batcher.push(Fake { id, rows, width, priority, timeout: None, likely_abandoned: None }, now) {
                    Ok((ticket, _)) => tickets.push(ticket),
                    Err(_) => left.push(id),
                }
                left.extend(batcher.expire(now).iter().map(|(work, _)| work.id));
                if action == 0 {
                    left.extend(batcher.withdraw(tickets[tickets.len() / 2]).map(|work| work.id));
                } else if let (1 | 2, Next::Run(count)) = (action, batcher.next(now)) {
                    let batch: Vec<_> = (0..count).map(|_| batcher.pop().unwrap()).collect();
                    prop_assert!(batch.iter().map(|work| work.rows).sum::<usize>() <= 8);
                    prop_assert!(batch.iter().all(|work| work.width == batch[0].width));
                    left.extend(batch.iter().map(|work| work.id));
                }
            }
            left.extend(drain(&mut batcher));
            left.sort_unstable();
            prop_assert_eq!(left, (0..steps.len()).collect::<Vec<_>>());
            prop_assert_eq!((batcher.byte_size, batcher.deadlines.len(), batcher.requests_by_priority.len()), (0, 0, 0));
        }
    }
}
