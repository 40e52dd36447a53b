//! What a stream does when waiting would not help: its client does not read, or a sequence that has
//! no slot is in the way of those that have one.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use despina_tensor::Error;
use futures_util::stream::SelectAll;
use tokio::time::{Instant, Sleep, sleep};
use tonic::Status;

use super::{
    InferStream, MAX_HELD_BYTES, PLANNED_BYTES,
    call::{Call, Open, Step},
    writer::Answer,
};
use crate::{
    grpc::{decode::Decoded, infer::Head},
    step::Address,
};

/// A stream has a clock only while something on it waits. The times below are counted in its ticks.
const TICK: Duration = Duration::from_millis(100);
/// Answers pass a sequence's first step once nothing has happened for the first of these, or once
/// they have been held for the second.
const QUIET_TICKS_TO_PASS: u32 = 1;
const HELD_TICKS_TO_PASS: u32 = 20;
/// A full stream refuses a sequence that has no slot once nothing has happened for the first of these.
/// It takes the second if the model cannot tell whether the sequence has one.
const QUIET_TICKS_TO_REFUSE: u32 = 2;
const QUIET_TICKS_TO_GUESS: u32 = 100;
/// A full stream refuses further requests once its client has read nothing for this long.
const UNREAD_TICKS_TO_REFUSE: u32 = 50;
/// It drops the answers that do not fit once its client has read nothing for this long.
const UNREAD_TIME_TO_SHED: Duration = Duration::from_secs(1);
/// So much may be unread merely because the connection has not had its turn. It starts no clock.
const IN_TRANSIT_BYTES: usize = 16 << 10;

#[derive(Default)]
pub struct Stalls {
    timer: Option<Pin<Box<Sleep>>>,
    has_activity: bool,
    quiet_ticks: u32,
    held_ticks: u32,
    unread_ticks: u32,
    /// How far the client had read at the last look.
    read_bytes: usize,
    /// Since when it has had something to read, and has read nothing.
    unread_since: Option<Instant>,
}

impl Stalls {
    pub fn note_activity(&mut self) {
        self.has_activity = true;
    }

    /// `answer_bytes` are all that the stream holds, whether or not the client could read them yet.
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

    /// Whether the stream has long been full of answers that its client does not read.
    pub fn is_deadlocked(&self) -> bool {
        self.unread_ticks >= UNREAD_TICKS_TO_REFUSE
    }
}

fn count_while(ticks: &mut u32, holds: bool) {
    *ticks = if holds { ticks.saturating_add(1) } else { 0 };
}

impl InferStream {
    /// Ready after each tick, since that may have changed what the stream can do.
    pub(super) fn poll_stalls(&mut self, context: &mut Context<'_>) -> Poll<()> {
        if self.stalls.timer.is_none() && !self.is_waiting() {
            self.stalls.held_ticks = 0;
            self.stalls.unread_ticks = 0;
            return Poll::Pending;
        }
        ready!(
            self.stalls.timer.get_or_insert_with(|| Box::pin(sleep(TICK))).as_mut().poll(context)
        );
        self.stalls.timer = None;
        self.tick();
        Poll::Ready(())
    }

    fn tick(&mut self) {
        self.admission.tick();
        let is_full = !self.can_read();
        let is_read = self.writer.unread_bytes() == 0;
        // A stream that is full of requests for a slow model will have room again by itself.
        let has_models_at_work =
            !self.ordered.is_empty() || !(self.decoupled.is_empty() || self.is_burst_over());
        let needs_reader = !has_models_at_work || self.answer_bytes() >= MAX_HELD_BYTES / 2;
        let models = &self.caller.server.models;
        let may_wait = |start| self.sequences.waits_for_slot(start, models) != Some(false);
        let is_held = self.has_ids && self.order.holding_start().is_some_and(may_wait);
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
            && let Some(waiter) = self.sequences.waiter_in_the_way(models, may_guess)
        {
            self.refuse_sequence(&waiter);
        }
    }

    fn refuse_sequence(&mut self, (model, version, sequence): &Address) {
        let error = Error::unavailable(format!(
            "model '{model}' has no slot for the sequence, and the stream is too full to keep it waiting; start it again when another has ended, or give it a stream of its own"
        ));
        let is_its = |open: &mut Open| {
            open.route.model == model && open.route.sequence.as_ref() == Some(sequence)
        };
        let mut cancelled = Vec::new();
        for calls in [&mut self.ordered, &mut self.decoupled] {
            let keep = |mut call: Call| match call.open.take_if(is_its) {
                Some(open) => {
                    cancelled.push(open);
                    None
                }
                None => Some(call),
            };
            *calls = SelectAll::from_iter(std::mem::take(calls).into_iter().filter_map(keep));
        }
        self.caller.server.models.abort_sequence(model, *version, sequence);
        let withdrawn = self.admission.withdraw(model, sequence);
        cancelled.sort_unstable_by_key(|open| open.ticket);
        for open in cancelled {
            self.settle(Step { open, outcome: Err(error.clone()), is_last: true });
        }
        for (ticket, route, mut arrival) in withdrawn {
            self.sequences.note_response(ticket, &route, true);
            let head = Head::take(&mut arrival.message);
            let answer = Answer { head, outcome: Err(error.clone()), is_last: true };
            let byte_size = answer.byte_size();
            self.order.answer(ticket, answer, byte_size);
        }
    }

    /// Drops a request that a full stream has no room for. The call ends with this as its status.
    pub(super) fn discard(&mut self, request: Decoded) {
        if let Some(step) = self.caller.arrival(self.principal, request).step {
            self.sequences.lose_step(*step);
        }
        self.fault.get_or_insert_with(|| {
            let problem = format!(
                "a stream holds at most {MAX_HELD_BYTES} bytes, and this one was full and unread for {:?}, so it took only its first {} requests; read while you write",
                TICK * UNREAD_TICKS_TO_REFUSE,
                self.next_ticket
            );
            tracing::warn!("ending a gRPC call: {problem}");
            Status::resource_exhausted(problem)
        });
    }

    /// Answers may turn out larger than was expected when their requests were submitted. Those that
    /// do not fit stay with their requests until the client has made room, or has stopped reading.
    pub(super) fn defers_answers(&self) -> bool {
        self.writer.unread_bytes() > 0
            && self.taken_answer_bytes() > PLANNED_BYTES
            && !self.stalls.has_stopped_reading()
    }

    /// Turns an answer that does not fit into an error, if the client has stopped reading.
    pub(super) fn shed_if_unread(&mut self, step: &mut Step) {
        let Ok(Some(response)) = &step.outcome else { return };
        let byte_size = response.byte_size();
        if self.taken_answer_bytes() + byte_size <= MAX_HELD_BYTES
            || !self.stalls.has_stopped_reading()
        {
            return;
        }
        let Open { route, head, .. } = &step.open;
        self.admission.note_answer(&route.model, byte_size);
        if let Some(sequence) = &route.sequence {
            // The step has run, so a client that went on would repeat it.
            let version = head.model_version.parse().ok();
            self.caller.server.models.abort_sequence(&route.model, version, sequence);
        }
        step.outcome = Err(Error::unavailable(format!(
            "the answer was dropped, because its stream may hold only {MAX_HELD_BYTES} unread bytes; read while you write"
        )));
    }
}
