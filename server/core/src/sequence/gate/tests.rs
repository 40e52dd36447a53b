//! Tests of the order of turns, and of what a missed step does to its sequence.

use super::*;
use crate::{SequenceId, Tenant, sequence::open::MAX_REMEMBERED};

const START: StepFlags = StepFlags { starts: true, ends: false };
const MIDDLE: StepFlags = StepFlags { starts: false, ends: false };

/// A destination that keeps each fence until the test drops it.
#[derive(Clone, Default)]
struct HeldFences(Arc<Mutex<Vec<AbortFence>>>);

impl GateDestination for HeldFences {
    fn abort(&self, fence: AbortFence) {
        self.0.lock().push(fence);
    }
}

fn key(id: usize) -> SequenceKey {
    SequenceKey { tenant: Tenant::default(), id: SequenceId::Number(id as u64) }
}

/// Returns a turn for a step of sequence 1.
fn join(gate: &Arc<SequenceGate>, flags: StepFlags) -> GateTurn {
    gate.take_turn(key(1), flags)
}

fn status(turn: &GateTurn) -> &'static str {
    match turn.poll(&Context::from_waker(Waker::noop())) {
        Poll::Pending => "waits",
        Poll::Ready(Ok(())) => "goes",
        Poll::Ready(Err(_)) => "refused",
    }
}

#[test]
fn a_missed_step_ends_its_sequence_after_the_earlier_steps_and_before_the_later() {
    let lanes = Arc::<SequenceLanes>::default();
    let fences = HeldFences::default();
    let gate = SequenceGate::with_destination(&lanes, "m", "", fences.clone());
    let [first, second, third, fourth] =
        [START, MIDDLE, MIDDLE, MIDDLE].map(|flags| join(&gate, flags));
    drop(second);
    drop(third);
    assert_eq!([&first, &fourth].map(status), ["goes", "waits"]);
    assert!(fences.0.lock().is_empty());
    first.pass();
    let fence = fences.0.lock().pop().unwrap();
    assert_eq!(status(&fourth), "waits");
    drop(fence);
    assert_eq!(status(&fourth), "goes", "the destination refuses it, and not the gate");
    fourth.pass();
    assert!(lanes.0.lock().lanes.is_empty());
}

#[test]
fn a_step_that_is_lost_after_passing_closes_its_own_sequence_and_no_later_one() {
    let gate = SequenceGate::new(&Arc::default(), "m");
    let is_open = || gate.has_open_sequences(Duration::MAX);
    let [old_start, old_step, _, step] =
        [START, MIDDLE, START, MIDDLE].map(|flags| join(&gate, flags).pass_on());
    old_start.note_loss();
    old_step.note_loss();
    assert!(is_open());
    step.note_loss();
    assert!(!is_open());
    join(&gate, MIDDLE).pass();
    assert!(is_open(), "a caller that goes on is waited for again");
}

// Exceeds the limit "Sequences that ensembles, remote models and gateways remember".
#[test]
fn the_sequence_that_was_called_longest_ago_is_forgotten() {
    let lanes = Arc::<SequenceLanes>::default();
    let gate = SequenceGate::new(&lanes, "m");
    for id in 0..=MAX_REMEMBERED {
        let start = gate.take_turn(key(id), START);
        start.note_start();
        start.pass();
    }
    assert_eq!([0, 1].map(|id| lanes.is_open("m", &key(id))), [false, true]);
    assert_eq!(lanes.0.lock().registry.started_count(), MAX_REMEMBERED);
    gate.mark_stateful();
    for id in 0..=MAX_REMEMBERED {
        gate.abort_now(&key(id));
    }
    let next = [0, 1].map(|id| gate.take_turn(key(id), MIDDLE));
    assert_eq!(next.each_ref().map(status), ["goes", "refused"]);
}

#[test]
fn a_gate_that_cannot_end_a_sequence_refuses_it_until_it_starts_again() {
    let lanes = Arc::<SequenceLanes>::default();
    let gate = SequenceGate::new(&lanes, "m");
    drop(join(&gate, MIDDLE));
    assert_eq!(status(&join(&gate, MIDDLE)), "goes", "a stateless model misses nothing");
    let first = join(&gate, START);
    drop(join(&gate, MIDDLE));
    gate.mark_stateful();
    first.pass();
    let reloaded = SequenceGate::new(&lanes, "m");
    assert_eq!(status(&join(&reloaded, MIDDLE)), "refused");
    let start = join(&reloaded, START);
    let next = join(&reloaded, MIDDLE);
    assert_eq!(status(&start), "goes");
    start.pass();
    assert_eq!(status(&next), "goes");
}
