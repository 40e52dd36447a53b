//! Tests of the queue's decisions, with fake requests and a clock that the test sets.

use std::ops::Range;

use proptest::{prelude::*, test_runner::RngSeed};

use super::*;
use crate::{scheduler::QueueLimits, testing};

const MS: Duration = Duration::from_millis(1);

#[derive(Clone, Debug, Default)]
struct FakeRequest {
    id: usize,
    rows: usize,
    /// The size of one row in bytes. Only requests of the same width can be batched.
    width: usize,
    priority: u64,
    timeout: Option<Duration>,
    likely_abandoned: Option<Range<Duration>>,
}

impl Batchable for FakeRequest {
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
    fn can_batch_with(&self, other: &Self) -> bool {
        self.width == other.width
    }
}

fn new_queue(batching: &str) -> BatchQueue<FakeRequest> {
    let config = testing::config(&format!("max_batch_size: 8 dynamic_batching {{ {batching} }}"));
    BatchQueue::new(BatchPolicy::new(&config, QueueLimits { requests: 20, bytes: 1000 }))
}

fn one_row(id: usize) -> FakeRequest {
    FakeRequest { id, rows: 1, ..FakeRequest::default() }
}

/// Empties the queue, and returns the ids of its requests in order.
fn drain(queue: &mut BatchQueue<FakeRequest>) -> Vec<usize> {
    std::iter::from_fn(|| queue.pop()).map(|request| request.id).collect()
}

/// Queues requests with these numbers of rows, and checks how many of them run after `after_ms`.
/// An `expected` of `None` means that the batch waits until 10 ms have passed.
#[track_caller]
fn check(batching: &str, rows: &[usize], after_ms: u32, expected: Option<usize>) {
    let mut queue = new_queue(batching);
    let start = Instant::now();
    for &rows in rows {
        queue.push(FakeRequest { rows, ..FakeRequest::default() }, start).unwrap();
    }
    let expected = expected.map_or(NextBatch::WaitUntil(start + 10 * MS), NextBatch::Run);
    assert_eq!(queue.next_batch(start + after_ms * MS), expected);
}

#[test]
fn likely_abandoned_requests_go_last_until_they_have_waited_longer_still() {
    for (batching, times, expected) in [
        ("", &[35][..], [0, 3, 1, 2]),
        ("", &[35, 41], [0, 1, 2, 3]),
        ("preserve_ordering: true", &[35], [0, 1, 2, 3]),
    ] {
        let mut queue = new_queue(batching);
        let start = Instant::now();
        for id in 0..4 {
            let request = FakeRequest { likely_abandoned: Some(10 * MS..30 * MS), ..one_row(id) };
            queue.push(request, start + 10 * MS * id as u32).unwrap();
        }
        for &time in times {
            queue.demote_likely_abandoned(start + time * MS);
        }
        assert_eq!(drain(&mut queue), expected);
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
    let mut queue = new_queue("priority_levels: 3 default_priority_level: 2");
    let now = Instant::now();
    for (id, priority) in [3, 0, 99, 1].into_iter().enumerate() {
        queue.push(FakeRequest { priority, ..one_row(id) }, now).unwrap();
    }
    assert_eq!(drain(&mut queue), [3, 1, 2, 0]);
}

#[test]
fn a_request_can_shorten_its_timeout_but_not_lengthen_it() {
    let policy =
        "default_queue_policy { default_timeout_microseconds: 5000 allow_timeout_override: true }";
    let mut queue = new_queue(policy);
    let start = Instant::now();
    queue.push(FakeRequest { timeout: Some(Duration::MAX), ..one_row(0) }, start).unwrap();
    queue.push(FakeRequest { timeout: Some(MS), ..one_row(1) }, start).unwrap();
    let mut expired = |after_ms| {
        queue
            .expire(start + after_ms * MS)
            .iter()
            .map(|(request, _)| request.id)
            .collect::<Vec<_>>()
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
    let mut queue = new_queue(policy);
    let start = Instant::now();
    queue.push(one_row(0), start).unwrap();
    let (ticket, _) = queue.push(one_row(1), start).unwrap();
    queue.push(one_row(2), start + 4 * MS).unwrap();
    assert!(queue.expire(start + 5 * MS).is_empty());
    assert_eq!(queue.withdraw(ticket).unwrap().id, 1);
    assert_eq!(drain(&mut queue), [2, 0]);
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
        let mut queue = new_queue(batching);
        let request = FakeRequest { width, ..one_row(0) };
        for _ in 0..accepted {
            queue.push(request.clone(), Instant::now()).unwrap();
        }
        let (_, error) = queue.push(request, Instant::now()).unwrap_err();
        assert!(error.message().contains(limit), "{error}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn every_request_leaves_once_and_every_batch_is_legal(
        steps in prop::collection::vec((1..=8usize, 0..3usize, 0..4u64, 0..6u32), 0..80),
    ) {
        let mut queue = new_queue(
            "preferred_batch_size: [3, 6] max_queue_delay_microseconds: 4000
             priority_levels: 3 default_priority_level: 2
             default_queue_policy { default_timeout_microseconds: 9000 }
             priority_queue_policy { key: 3 value { default_timeout_microseconds: 2000 timeout_action: DELAY } }",
        );
        let mut now = Instant::now();
        let mut departed = Vec::new();
        let mut tickets = Vec::new();
        for (id, &(rows, width, priority, action)) in steps.iter().enumerate() {
            now += MS;
            let request = FakeRequest { id, rows, width, priority, ..FakeRequest::default() };
            match queue.push(request, now) {
                Ok((ticket, _)) => tickets.push(ticket),
                Err(_) => departed.push(id),
            }
            departed.extend(queue.expire(now).iter().map(|(request, _)| request.id));
            // Action 0 withdraws a request, 1 and 2 run a batch, and the others let the queue grow.
            if action == 0 {
                departed.extend(queue.withdraw(tickets[tickets.len() / 2]).map(|request| request.id));
            } else if let (1 | 2, NextBatch::Run(count)) = (action, queue.next_batch(now)) {
                let batch: Vec<_> = (0..count).map(|_| queue.pop().unwrap()).collect();
                prop_assert!(batch.iter().map(|request| request.rows).sum::<usize>() <= 8);
                prop_assert!(batch.iter().all(|request| request.width == batch[0].width));
                departed.extend(batch.iter().map(|request| request.id));
            }
        }
        departed.extend(drain(&mut queue));
        departed.sort_unstable();
        prop_assert_eq!(departed, (0..steps.len()).collect::<Vec<_>>());
        prop_assert_eq!(queue.byte_size, 0);
        prop_assert!(queue.deadlines.is_empty());
        prop_assert!(queue.counts_by_priority.is_empty());
    }
}
