//! Detects and breaks a stream's deadlocks. Each has its own remedy:
//!
//! - Answers are held behind a sequence that waits for a slot. The order of answers is split, so
//!   that they can pass.
//! - The stream is full of steps of a sequence that has no slot, so the steps that would free a
//!   slot cannot be read. The waiting sequence is refused.
//! - The stream is full, and its client writes without reading. Further requests are discarded, and
//!   the call ends with an error.
//! - Answers turn out larger than expected, and the client does not read. They are deferred at
//!   first, and then replaced by errors.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use despina_tensor::Error;
use tokio::time::{Instant, Sleep, sleep};
use tonic::Status;

use super::{
    InferStream, MAX_HELD_BYTES, PLANNED_BYTES,
    admission::WithdrawnStep,
    running::{RequestEvent, RequestInfo, RunningRequest},
    writer::StreamAnswer,
};
use crate::{
    grpc::{decode::DecodedRequest, infer::RequestIdentity, received::ReceivedRequest},
    sequence_abort::SequenceAddress,
};

/// The period of a stream's timer, which runs only while something on the stream waits.
const TICK: Duration = Duration::from_millis(100);
/// Answers pass a sequence's first step once nothing has happened on the stream for this long.
const QUIET_TICKS_TO_PASS: u32 = 1;
/// On a busy stream, answers pass a sequence's first step once they have been held for this long.
const HELD_TICKS_TO_PASS: u32 = 20;
/// A full stream refuses a sequence that has no slot once nothing has happened for this long.
const QUIET_TICKS_TO_REFUSE: u32 = 2;
/// A full stream waits this long instead, if the model cannot tell whether the sequence has a slot.
const QUIET_TICKS_TO_GUESS: u32 = 100;
/// A full stream refuses further requests once its client has read nothing for this long.
const UNREAD_TICKS_TO_REFUSE: u32 = 50;
/// A stream drops the answers that do not fit once its client has read nothing for this long.
const UNREAD_TIME_TO_SHED: Duration = Duration::from_secs(1);
/// This much may be unread merely because the connection has not had its turn yet, so it does not
/// count as a client that has stopped reading.
const IN_TRANSIT_BYTES: usize = 16 << 10;

/// Measures how long a stream has been stuck, in each of the ways in which it can be.
#[derive(Default)]
pub struct StreamStallDetector {
    timer: Option<Pin<Box<Sleep>>>,
    /// Whether anything has happened on the stream since the last tick.
    has_activity: bool,
    /// The consecutive ticks in which nothing happened.
    quiet_ticks: u32,
    /// The consecutive ticks in which answers were held behind a sequence's first step.
    held_ticks: u32,
    /// The consecutive ticks in which the stream was full, and its client read nothing.
    unread_ticks: u32,
    /// How many bytes the client had read when the stream last looked.
    read_bytes: usize,
    /// The time since which the client has had something to read, and has read nothing.
    unread_since: Option<Instant>,
}

impl StreamStallDetector {
    pub fn note_activity(&mut self) {
        self.has_activity = true;
    }

    /// Records how far the client has read. `answer_bytes` is the size of all answers that the
    /// stream holds, whether or not the client could read them yet.
    pub fn note_reading(&mut self, read_bytes: usize, unread_bytes: usize, answer_bytes: usize) {
        if read_bytes != self.read_bytes {
            self.read_bytes = read_bytes;
            self.unread_ticks = 0;
            self.unread_since = None;
        }
        if unread_bytes > 0 && answer_bytes > IN_TRANSIT_BYTES {
            self.unread_since.get_or_insert_with(Instant::now);
        }
    }

    fn has_stopped_reading(&self) -> bool {
        self.unread_since.is_some_and(|since| since.elapsed() >= UNREAD_TIME_TO_SHED)
    }

    /// Returns whether the stream has long been full of answers that its client does not read.
    pub fn is_deadlocked(&self) -> bool {
        self.unread_ticks >= UNREAD_TICKS_TO_REFUSE
    }
}

/// Counts one more tick if a condition `holds`, and otherwise starts the count again.
fn count_while(ticks: &mut u32, holds: bool) {
    *ticks = if holds { ticks.saturating_add(1) } else { 0 };
}

impl InferStream {
    /// Runs the timer while anything waits. Returns `Ready` after each tick, since a tick may
    /// change what the stream can do.
    pub(super) fn poll_stalls(&mut self, context: &mut Context<'_>) -> Poll<()> {
        if self.stalls.timer.is_none() && !self.is_waiting() {
            self.stalls.held_ticks = 0;
            self.stalls.unread_ticks = 0;
            return Poll::Pending;
        }
        let timer = self.stalls.timer.get_or_insert_with(|| Box::pin(sleep(TICK)));
        ready!(timer.as_mut().poll(context));
        self.stalls.timer = None;
        self.tick();
        Poll::Ready(())
    }

    /// Advances the counts of ticks, and splits the order or refuses a sequence if that is due.
    fn tick(&mut self) {
        self.admission.tick();
        let is_full = !self.can_read();
        let is_read = self.writer.unread_bytes() == 0;
        // A stream that is full of requests for a slow model will have room again by itself.
        let has_models_at_work =
            !self.ordered.is_empty() || !(self.decoupled.is_empty() || self.is_burst_over());
        let needs_reader = !has_models_at_work || self.answer_bytes() >= MAX_HELD_BYTES / 2;
        let models = &self.connection.server.models;
        let may_wait = |start| self.sequences.waits_for_slot(start, models) != Some(false);
        let is_held = self.has_ids && self.order.blocking_start().is_some_and(may_wait);
        let stalls = &mut self.stalls;
        count_while(&mut stalls.quiet_ticks, !std::mem::take(&mut stalls.has_activity));
        count_while(&mut stalls.held_ticks, is_held);
        count_while(&mut stalls.unread_ticks, is_full && !is_read && needs_reader);
        let may_pass = stalls.held_ticks >= HELD_TICKS_TO_PASS
            || (stalls.held_ticks > 0 && stalls.quiet_ticks >= QUIET_TICKS_TO_PASS);
        let may_guess = stalls.quiet_ticks >= QUIET_TICKS_TO_GUESS;
        if may_pass {
            self.order.split();
        } else if is_full
            && (is_read || !needs_reader)
            && self.inbound.is_some()
            && stalls.quiet_ticks >= QUIET_TICKS_TO_REFUSE
            && let Some(waiter) = self.sequences.blocking_sequence(models, may_guess)
        {
            self.refuse_sequence(&waiter);
        }
    }

    /// Aborts a sequence that has no slot, and fails each of its steps, running or waiting.
    fn refuse_sequence(&mut self, address: &SequenceAddress) {
        let SequenceAddress { model, version, key: sequence } = address;
        let error = Error::unavailable(format!(
            "model '{model}' has no slot for the sequence, and the stream is too full to keep it waiting; start it again when another has ended, or give it a stream of its own"
        ));
        let is_of_sequence = |info: &mut RequestInfo| {
            info.target.model == model && info.target.sequence.as_ref() == Some(sequence)
        };
        let mut cancelled = Vec::new();
        for requests in [&mut self.ordered, &mut self.decoupled] {
            let keep = |mut running: RunningRequest| match running.info.take_if(is_of_sequence) {
                Some(info) => {
                    cancelled.push(info);
                    None
                }
                None => Some(running),
            };
            *requests = std::mem::take(requests).into_iter().filter_map(keep).collect();
        }
        self.connection.server.models.abort_sequence(model, *version, sequence);
        let withdrawn = self.admission.withdraw(model, sequence);
        cancelled.sort_unstable_by_key(|info| info.number);
        for info in cancelled {
            self.handle_event(RequestEvent { info, outcome: Err(error.clone()), is_last: true });
        }
        for WithdrawnStep { number, target, mut request } in withdrawn {
            let has_failed = true;
            self.sequences.note_response(number, &target, has_failed);
            let identity = RequestIdentity::take(&mut request.message);
            let answer = StreamAnswer { identity, outcome: Err(error.clone()), is_last: true };
            let byte_size = answer.byte_size();
            self.order.answer(number, answer, byte_size);
        }
    }

    /// Drops a request that a full stream has no room for, and sets the error that will end the
    /// call.
    pub(super) fn discard(&mut self, request: DecodedRequest) {
        if let Some(step) =
            ReceivedRequest::new(&self.connection.server, self.principal, request).step
        {
            self.sequences.mark_broken(*step);
        }
        self.final_error.get_or_insert_with(|| {
            let problem = format!(
                "a stream holds at most {MAX_HELD_BYTES} bytes, and this one was full and unread for {:?}, so it took only its first {} requests; read while you write",
                TICK * UNREAD_TICKS_TO_REFUSE,
                self.next_number
            );
            tracing::warn!("ending a gRPC call: {problem}");
            Status::resource_exhausted(problem)
        });
    }

    /// Returns whether responses are being left with their requests. They may turn out larger than
    /// was expected at submission, and those that do not fit stay there until the client has made
    /// room, or has stopped reading.
    pub(super) fn defers_answers(&self) -> bool {
        self.writer.unread_bytes() > 0
            && self.taken_answer_bytes() > PLANNED_BYTES
            && !self.stalls.has_stopped_reading()
    }

    /// Turns an answer that does not fit into an error, if the client has stopped reading.
    pub(super) fn shed_if_unread(&mut self, event: &mut RequestEvent) {
        let Ok(Some(response)) = &event.outcome else { return };
        let byte_size = response.byte_size();
        if self.taken_answer_bytes() + byte_size <= MAX_HELD_BYTES
            || !self.stalls.has_stopped_reading()
        {
            return;
        }
        let RequestInfo { target, identity, .. } = &event.info;
        self.admission.note_answer(&target.model, byte_size);
        if let Some(sequence) = &target.sequence {
            // The step has run, so a client that went on would repeat it.
            let version = identity.model_version.parse().ok();
            self.connection.server.models.abort_sequence(&target.model, version, sequence);
        }
        event.outcome = Err(Error::unavailable(format!(
            "the answer was dropped, because its stream may hold only {MAX_HELD_BYTES} unread bytes; read while you write"
        )));
    }
}
