//! The model's side of a request, and the only way back to its caller.

mod accounting;
mod tap;

use std::{
    future::poll_fn,
    ops::Range,
    sync::{Arc, Weak},
    task::{Context, Poll},
    time::{Duration, Instant},
};

use despina_tensor::{Error, ErrorKind, Result};

pub(crate) use self::tap::Tap;
use self::{
    accounting::{Accounting, AnswerSource},
    tap::AttachedTap,
};
use crate::{
    RequestedOutput, Response, Responses, Signature,
    channel::{Channel, Hold, Withdraw},
    delivery::Delivery,
    scheduler::QueueTicket,
    sequence::SharedTurn,
    statistics::{Phases, Statistics},
    trace::RequestSpans,
};

/// Carries zero or more responses and exactly one end to a request's caller.
///
/// Dropping a reply ends the request with an error, so a backend that returns early or panics
/// cannot leave a caller waiting.
pub struct Reply {
    channel: Arc<Channel>,
    delivery: Delivery,
    accounting: Accounting,
    has_ended: bool,
    tap: Option<AttachedTap>,
    /// The request's spans, if it is being traced.
    pub(crate) record: Option<Box<RequestSpans>>,
    /// The next step of the request's sequence waits for this until the first response or the end.
    pub(crate) turn: Option<SharedTurn>,
    /// Whether the request's error is the model's own answer to it. See [`Self::decline`].
    is_declined: bool,
}

impl Reply {
    /// Counts a new request, and returns the model's side of it and the caller's.
    pub(crate) fn new(delivery: Delivery, statistics: Arc<Statistics>) -> (Self, Responses) {
        let channel = Arc::<Channel>::default();
        let responses = Responses(Arc::clone(&channel));
        let reply = Self {
            channel,
            delivery,
            accounting: Accounting::begin(statistics),
            has_ended: false,
            tap: None,
            record: None,
            turn: None,
            is_declined: false,
        };
        (reply, responses)
    }

    /// Makes the reply for a row that only fills an empty slot in this request's batch.
    pub(crate) fn filler(&self) -> (Self, Responses) {
        let delivery = Delivery::new(Arc::clone(&self.delivery.signature));
        let (mut reply, responses) = Self::new(delivery, Arc::clone(self.statistics()));
        let names = self.outputs().iter().map(|output| output.name.clone());
        reply.set_tap(names.map(RequestedOutput::named).collect(), Box::new(()));
        reply.accounting.source = AnswerSource::Filler;
        reply.start(reply.arrived());
        (reply, responses)
    }

    /// Returns whether the request only fills a slot in a batch, and has no caller.
    pub fn is_filler(&self) -> bool {
        self.accounting.source == AnswerSource::Filler
    }

    pub fn signature(&self) -> &Signature {
        &self.delivery.signature
    }

    /// Returns the outputs that the model must compute. Any others are dropped from a response.
    pub fn outputs(&self) -> &[RequestedOutput] {
        match &self.tap {
            Some(attached) => &attached.outputs,
            None => &self.delivery.outputs,
        }
    }

    pub fn arrived(&self) -> Instant {
        self.accounting.arrived
    }

    pub fn statistics(&self) -> &Arc<Statistics> {
        &self.accounting.statistics
    }

    /// Returns whether the caller has gone.
    pub fn is_cancelled(&self) -> bool {
        self.channel.is_cancelled()
    }

    /// Under overload, returns the range of waits after which callers have been giving up. A request
    /// that has waited so long should start only if no other is waiting.
    pub fn likely_abandoned_waits(&self) -> Option<Range<Duration>> {
        self.statistics().load_shedder.likely_abandoned()
    }

    /// Returns whether this request's wait is among the [`Self::likely_abandoned_waits`].
    pub fn is_likely_abandoned(&self) -> bool {
        self.likely_abandoned_waits().is_some_and(|waits| waits.contains(&self.arrived().elapsed()))
    }

    /// Returns whether [`Self::send`] would return at once. A model that serves many requests from
    /// one thread asks first, so that a slow reader slows only its own request.
    pub fn has_room(&self) -> bool {
        self.channel.has_room()
    }

    /// Returns how much the caller has left unread, also of other requests on the same stream.
    pub fn unread_bytes(&self) -> usize {
        self.channel.unread_bytes()
    }

    /// Is ready once the caller has gone. With `or_room`, it is also ready once there is room.
    pub fn poll_change(&self, context: &Context<'_>, or_room: bool) -> Poll<()> {
        self.channel.poll_change(context, or_room)
    }

    /// Waits until [`Self::send`] would return at once.
    pub async fn room(&self) {
        let or_room = true;
        poll_fn(|context| self.channel.poll_change(context, or_room)).await
    }

    /// Waits until the caller has gone.
    pub async fn cancelled(&self) {
        let or_room = false;
        poll_fn(|context| self.channel.poll_change(context, or_room)).await
    }

    /// Marks the end of the request's wait in the queue.
    pub fn start(&mut self, now: Instant) {
        self.set_phases(Phases { started: now, inputs_ready: now, computed: None });
    }

    /// Is [`Self::start`] for a backend that times the stages of an execution itself.
    pub fn set_phases(&mut self, phases: Phases) {
        self.accounting.set_phases(phases);
    }

    /// Sends a response that is not the last, and waits while too much is unread. After an error
    /// the model should stop, and pass that error to [`Self::finish`].
    pub fn send(&mut self, response: Response) -> Result<()> {
        self.deliver(response, Channel::send)
    }

    /// Is [`Self::send`] without the wait, for a model that bounds [`Self::unread_bytes`] itself.
    pub fn push(&mut self, response: Response) -> Result<()> {
        self.deliver(response, Channel::push)
    }

    fn deliver(&mut self, response: Response, send: fn(&Channel, Response)) -> Result<()> {
        self.observe(&response);
        if let Some(turn) = self.turn.take() {
            let has_run = true;
            turn.settle(has_run);
        }
        if let Some(spans) = &mut self.record {
            spans.note_response();
        }
        if !self.is_cancelled() {
            send(&self.channel, self.delivery.prepare(response)?);
        }
        if self.is_cancelled() { Err(cancelled()) } else { Ok(()) }
    }

    /// Ends the request, with a last response or an error. This never waits.
    pub fn finish(mut self, end: Result<Option<Response>>) {
        self.end(end);
    }

    /// Ends the request with an error that the model gave for it alone. The model has seen the
    /// request, so a sequence whose state the model keeps goes on.
    pub fn decline(mut self, error: Error) {
        self.is_declined = true;
        self.end(Err(error));
    }

    /// Ends a request whose caller has gone.
    pub fn abandon(self) {
        self.finish(Err(cancelled()));
    }

    pub(crate) fn finish_from_cache(mut self, response: Response) {
        self.accounting.source = AnswerSource::ResponseCache;
        self.finish(Ok(Some(response)));
    }

    /// Asks the model for `outputs` in place of the caller's, and shows each response to `tap`.
    pub(crate) fn set_tap(&mut self, outputs: Vec<RequestedOutput>, tap: Box<dyn Tap>) {
        self.tap = Some(AttachedTap { outputs, tap });
    }

    /// Compares a response with the config and shows it to the tap, before anything changes it.
    fn observe(&mut self, response: &Response) {
        if self.accounting.source == AnswerSource::Model {
            self.delivery.signature.warn_of_loose_outputs(&self.delivery.outputs, response);
        }
        if let Some(AttachedTap { outputs, tap }) = &mut self.tap
            && (tap.sees_cancelled() || !self.channel.is_cancelled())
        {
            tap.see(outputs, response);
        }
    }

    pub(crate) fn delivery_mut(&mut self) -> &mut Delivery {
        &mut self.delivery
    }

    /// Names the queue that holds the request, so that a caller who leaves can withdraw it at once.
    pub(crate) fn set_queue(&self, queue: Weak<dyn Withdraw>, ticket: QueueTicket) {
        self.channel.set_queue(queue, ticket);
    }

    /// Keeps the responses from the caller until the result is dropped.
    pub(crate) fn hold(&self) -> Hold {
        self.channel.hold()
    }

    fn end(&mut self, end: Result<Option<Response>>) {
        self.has_ended = true;
        if let Ok(Some(last)) = &end {
            self.observe(last);
        }
        self.tell_scheduler(end.is_err());
        let end = match end {
            // Above all, this keeps us out of shared memory that the client may have reused.
            _ if self.is_cancelled() => Err(cancelled()),
            Ok(last) => last.map(|response| self.delivery.prepare(response)).transpose(),
            // Memory that went away is the likelier cause of whatever the model ran into.
            Err(error) => self.delivery.verify_sources().and(Err(error)),
        };
        // The end is counted before it is sent, so a caller never sees counters trail its response.
        self.accounting.count_end(self.delivery.rows, end.as_ref().err(), self.is_cancelled());
        if let Some(spans) = self.record.take() {
            let started = self.accounting.phases.map(|phases| phases.started);
            spans.end(started, end.as_ref().err());
        }
        self.statistics().close_request();
        let model = self.delivery.signature.name();
        // An error's field is one of this model's inputs, which a client of another API never wrote.
        let for_caller =
            |error: Error| error.without_field().context(format_args!("model '{model}'"));
        self.channel.end(end.map_err(for_caller));
    }

    /// Tells the tap and the next step of the request's sequence how the request has ended.
    fn tell_scheduler(&mut self, is_error: bool) {
        let is_cancelled = self.is_cancelled();
        let is_declined = self.is_declined && !is_cancelled;
        let has_failed = is_error || is_cancelled;
        if let Some(mut attached) = self.tap.take()
            && has_failed
        {
            attached.tap.failed(is_declined);
        }
        if let Some(turn) = self.turn.take() {
            let has_run = !has_failed || is_declined;
            turn.settle(has_run);
        }
    }
}

pub(crate) fn cancelled() -> Error {
    Error::new(ErrorKind::Cancelled, "the caller has gone")
}

impl Drop for Reply {
    fn drop(&mut self) {
        if !self.has_ended {
            self.end(Err(Error::internal("the backend dropped the request without answering it")));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::{sync::mpsc, thread};

    use super::*;
    use crate::{
        Event,
        channel::MAX_UNREAD_BYTES,
        testing::{self, response, values},
    };

    #[test]
    fn responses_arrive_in_order_and_then_one_end() {
        let (mut reply, mut responses) = testing::reply();
        reply.send(response(&[1])).unwrap();
        reply.send(response(&[2])).unwrap();
        reply.finish(Ok(Some(response(&[3]))));
        assert!(matches!(responses.wait(), Event::Response(r) if values(&r) == [1]));
        assert!(matches!(responses.wait(), Event::Response(r) if values(&r) == [2]));
        assert!(matches!(responses.wait(), Event::End(Ok(Some(r))) if values(&r) == [3]));
    }

    #[test]
    fn a_dropped_reply_ends_the_request_with_an_error() {
        let (reply, mut responses) = testing::reply();
        drop(reply);
        assert!(matches!(responses.wait(), Event::End(Err(e)) if e.kind() == ErrorKind::Internal));
    }

    #[test]
    fn a_full_stream_waits_for_its_reader_and_stops_when_the_reader_goes() {
        let (mut reply, mut responses) = testing::reply();
        let large = vec![0; MAX_UNREAD_BYTES];
        let (sent, progress) = mpsc::channel();
        let model = thread::spawn(move || {
            while reply.send(response(&large)).is_ok() {
                sent.send(()).unwrap();
            }
            reply.is_cancelled()
        });
        progress.recv().unwrap();
        responses.wait();
        progress.recv().unwrap();
        drop(responses);
        assert!(model.join().unwrap());
        assert_eq!(progress.iter().count(), 0, "it ran ahead of the reader");
    }

    #[test]
    fn room_returns_as_the_reader_reads() {
        let (mut reply, mut responses) = testing::reply();
        reply.send(response(&vec![0; MAX_UNREAD_BYTES])).unwrap();
        assert!(!reply.has_room());
        responses.wait();
        assert!(reply.has_room());
    }
}
