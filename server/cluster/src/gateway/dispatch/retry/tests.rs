//! Each case is the history of one request, with the decision that each of its events must get.

use self::{
    Happening::*,
    SequencePosition::{Bound, Outside, Start},
};
use super::*;

#[derive(Clone, Copy, Debug)]
enum Happening {
    // These change what is true of the request, and get no decision.
    Accepted,
    Responded,
    StreamedTensors,
    PassedGate,
    Pinned,
    WorkersLeaving,
    // These end an attempt.
    Finished,
    EndedEarly,
    Refused,
    PrefillRefused,
    Unreachable,
    StreamBroke,
    SequenceNotFound,
    /// No worker is left to try, this many seconds after the request came.
    NoWorker(u64),
}

#[track_caller]
fn check(position: SequencePosition, history: &[Happening], expected: &[&str]) {
    let mut policy = RetryPolicy::new(position);
    let mut facts = AttemptFacts::default();
    let mut are_workers_leaving = false;
    let start = Instant::now();
    let mut decisions = Vec::new();
    for &happening in history {
        let mut outcome = None;
        match happening {
            Accepted => policy.note_accepted(),
            Responded => policy.note_response(),
            StreamedTensors => facts.has_streamed_tensors = true,
            PassedGate => facts.has_passed_gate = true,
            Pinned => facts.was_on_pinned_worker = true,
            WorkersLeaving => are_workers_leaving = true,
            Finished => outcome = Some(CallOutcome::Finished(None)),
            EndedEarly => outcome = Some(CallOutcome::Prefilled),
            Refused | PrefillRefused => {
                outcome = Some(CallOutcome::Refused(Error::unavailable("full")));
            }
            Unreachable => outcome = Some(CallOutcome::Lost(Error::unavailable("down"))),
            StreamBroke => {
                policy.note_broken_stream();
                outcome = Some(CallOutcome::Lost(Error::unavailable("reset")));
            }
            SequenceNotFound => {
                outcome = Some(CallOutcome::SequenceNotFound(Error::invalid("not open")));
            }
            NoWorker(seconds) => {
                let now = start + Duration::from_secs(seconds);
                let may_wait = policy.check_may_wait(|| are_workers_leaving);
                decisions.push(match may_wait.and_then(|()| policy.check_wait_timeout(now)) {
                    Ok(()) => "wait".to_owned(),
                    Err(error) => error.message().to_owned(),
                });
            }
        }
        let Some(outcome) = outcome else { continue };
        facts.ended_in_prefill = matches!(happening, PrefillRefused);
        decisions.push(match policy.after_attempt(outcome, facts) {
            RetryDecision::Finish(_) => "finish".to_owned(),
            RetryDecision::Retry if policy.may_disaggregate() => "retry".to_owned(),
            RetryDecision::Retry => "retry on one worker".to_owned(),
            RetryDecision::Fail(error) => error.message().to_owned(),
            RetryDecision::FailAndForgetWorker(error) => format!("forget: {}", error.message()),
        });
    }
    assert_eq!(decisions, expected);
}

#[test]
fn a_worker_must_end_the_whole_request() {
    check(Outside, &[Accepted, Finished], &["finish"]);
    check(
        Outside,
        &[Accepted, EndedEarly],
        &["the worker ended its stream before each choice had finished"],
    );
}

#[test]
fn a_new_request_that_every_worker_refuses_fails_at_once() {
    check(Outside, &[Refused, Finished], &["retry", "finish"]);
    check(Outside, &[Refused, Refused, NoWorker(0)], &["retry", "retry", "full"]);
    check(Outside, &[WorkersLeaving, Refused, NoWorker(0)], &["retry", "full"]);
}

#[test]
fn a_request_that_was_accepted_or_lost_a_worker_waits_out_refusals() {
    check(Outside, &[Accepted, Refused, NoWorker(0)], &["retry", "wait"]);
    check(Outside, &[Unreachable, Refused, NoWorker(0)], &["retry", "retry", "wait"]);
}

#[test]
fn a_pinned_workers_refusal_is_final_only_for_a_new_request() {
    check(Outside, &[Pinned, Refused], &["full"]);
    check(Outside, &[Pinned, Accepted, Refused], &["retry"]);
    check(Outside, &[Pinned, Unreachable], &["retry"]);
}

#[test]
fn a_refused_prefill_is_left_to_the_decode_worker() {
    check(Outside, &[PrefillRefused], &["retry on one worker"]);
    check(Outside, &[Pinned, PrefillRefused, Refused], &["retry on one worker", "full"]);
}

#[test]
fn a_bound_step_is_never_sent_twice() {
    check(Bound, &[Refused], &["its worker refused it, which ends its sequence: full"]);
    check(Bound, &[Unreachable], &["its worker was lost, which ends its sequence: down"]);
}

#[test]
fn a_bound_step_looks_for_its_sequence_until_it_has_passed_the_gate() {
    check(Bound, &[SequenceNotFound, Finished], &["retry", "finish"]);
    check(Bound, &[Accepted, SequenceNotFound, NoWorker(0)], &["retry", "not open"]);
    check(Bound, &[Accepted, PassedGate, SequenceNotFound], &["forget: not open"]);
}

#[test]
fn the_start_of_a_sequence_moves_until_it_has_passed_the_gate() {
    check(Start, &[Refused, Unreachable, NoWorker(0)], &["retry", "retry", "wait"]);
    let lost = "its worker was lost, which ends its sequence: reset";
    check(Start, &[Accepted, PassedGate, StreamBroke], &[lost]);
}

#[test]
fn a_stream_of_tensors_does_not_migrate() {
    check(Outside, &[Accepted, StreamBroke], &["retry"]);
    let lost = "its worker was lost in mid-stream: reset";
    check(Outside, &[Accepted, Responded, StreamedTensors, StreamBroke], &[lost]);
}

#[test]
fn only_workers_that_die_with_no_progress_count_towards_the_limit() {
    let too_many = ["6 workers were lost while they had the request: reset"];
    check(Outside, &[StreamBroke; 6], &[&["retry"; 5][..], &too_many].concat());
    let with_progress = [&[StreamBroke; 5][..], &[Responded], &[StreamBroke; 5]].concat();
    check(Outside, &with_progress, &["retry"; 10]);
    check(Outside, &[Unreachable; 10], &["retry"; 10]);
}

#[test]
fn a_new_request_does_not_wait_for_leaving_workers_or_in_a_sequence() {
    let leaving = "its workers are shutting down; try again later";
    check(Outside, &[WorkersLeaving, NoWorker(0)], &[leaving]);
    check(Outside, &[Unreachable, WorkersLeaving, NoWorker(0)], &["retry", "wait"]);
    for position in [Start, Bound] {
        let absent = "no worker has the model now, which ends the request's sequence";
        check(position, &[NoWorker(0)], &[absent]);
    }
}

#[test]
fn the_wait_for_a_worker_times_out_and_restarts_when_one_accepts() {
    let timed_out = "no worker took the request in 30s; start one";
    check(Outside, &[NoWorker(5), NoWorker(35), NoWorker(36)], &["wait", "wait", timed_out]);
    check(
        Outside,
        &[NoWorker(0), Accepted, StreamBroke, NoWorker(40), NoWorker(71)],
        &["wait", "retry", "wait", "no worker took the request in 30s (reset); start one"],
    );
}
