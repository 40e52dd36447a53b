//! The model's side of a request, and the only way back to its caller.

use std::{
    future::poll_fn,
    ops::Range,
    sync::{Arc, Weak},
    task::{Context, Poll},
    time::{Duration, Instant},
};

use despina_tensor::{Error, ErrorKind, Result};

use crate::{
    RequestedOutput, Response, Responses, Signature,
    channel::{Channel, Hold, Withdraw},
    delivery::Delivery,
    scheduler::{SharedTurn, Ticket},
    statistics::{Failure, Phases, Statistics},
    trace::RequestSpans,
};

/// Carries zero or more responses and exactly one end. Dropping it ends the request with an error.
pub struct Reply {
    channel: Arc<Channel>,
    delivery: Delivery,
    statistics: Arc<Statistics>,
    arrived: Instant,
    phases: Option<Phases>,
    ended: bool,
    /// With the outputs that the model is asked for, in place of the caller's.
    tap: Option<(Vec<RequestedOutput>, Box<dyn Tap>)>,
    origin: Origin,
    pub(crate) record: Option<Box<RequestSpans>>,
    /// What the next step of its sequence waits for.
    pub(crate) turn: Option<SharedTurn>,
    /// Its error is the model's own answer to it.
    is_declined: bool,
}

/// Sees each response as the model gave it.
pub(crate) trait Tap: Send + Sync {
    fn see(&mut self, wanted: &[RequestedOutput], response: &Response);

    /// Whether it is to see a response whose caller has gone, which the model may have cut short.
    fn sees_cancelled(&self) -> bool {
        false
    }

    /// The request has failed or been cancelled. `is_declined` is as for [`Reply::decline`].
    fn failed(&mut self, _is_declined: bool) {}
}

#[derive(PartialEq)]
enum Origin {
    Model,
    Cache,
    /// It has no caller, and is not counted.
    Filler,
}

impl Reply {
    pub(crate) fn new(delivery: Delivery, statistics: Arc<Statistics>) -> (Self, Responses) {
        let channel = Arc::<Channel>::default();
        let responses = Responses(Arc::clone(&channel));
        statistics.enter_queue();
        let reply = Self {
            channel,
            delivery,
            statistics,
            arrived: Instant::now(),
            phases: None,
            ended: false,
            tap: None,
            origin: Origin::Model,
            record: None,
            turn: None,
            is_declined: false,
        };
        (reply, responses)
    }

    /// For a row that only fills a place in this request's batch.
    pub(crate) fn filler(&self) -> (Self, Responses) {
        let delivery = Delivery::new(Arc::clone(&self.delivery.signature));
        let (mut reply, responses) = Self::new(delivery, Arc::clone(&self.statistics));
        let outputs = self.outputs().iter().map(|it| RequestedOutput::named(it.name.clone()));
        reply.set_tap(outputs.collect(), Box::new(()));
        reply.origin = Origin::Filler;
        reply.start(reply.arrived);
        (reply, responses)
    }

    /// Whether it only fills a place in a batch, and has no caller.
    pub fn is_filler(&self) -> bool {
        self.origin == Origin::Filler
    }

    pub fn signature(&self) -> &Signature {
        &self.delivery.signature
    }

    /// The outputs that the caller wants. Any others are dropped from a response.
    pub fn outputs(&self) -> &[RequestedOutput] {
        self.tap.as_ref().map_or(&self.delivery.outputs, |tap| &tap.0)
    }

    pub fn arrived(&self) -> Instant {
        self.arrived
    }

    pub fn statistics(&self) -> &Arc<Statistics> {
        &self.statistics
    }

    pub fn is_cancelled(&self) -> bool {
        self.channel.is_cancelled()
    }

    /// Under overload, the times in the queue after which callers have been leaving unanswered. Such a
    /// request should start only if no other waits.
    pub fn likely_abandoned_waits(&self) -> Option<Range<Duration>> {
        self.statistics.load_shedder.likely_abandoned()
    }

    pub fn is_likely_abandoned(&self) -> bool {
        self.likely_abandoned_waits().is_some_and(|waits| waits.contains(&self.arrived.elapsed()))
    }

    /// Whether [`Self::send`] would return at once. A model that serves many requests from one
    /// thread asks first, so that a slow reader slows only its own request.
    pub fn has_room(&self) -> bool {
        self.channel.has_room()
    }

    /// What its caller has left unread, also of other requests on the same stream.
    pub fn unread_bytes(&self) -> usize {
        self.channel.unread_bytes()
    }

    /// Ready once the caller has gone, or with `or_room`, once there is room.
    pub fn poll_change(&self, context: &Context<'_>, or_room: bool) -> Poll<()> {
        self.channel.poll_change(context, or_room)
    }

    /// Finishes once [`Self::send`] would return at once.
    pub async fn room(&self) {
        poll_fn(|context| self.channel.poll_change(context, true)).await
    }

    /// Finishes once the caller has gone.
    pub async fn cancelled(&self) {
        poll_fn(|context| self.channel.poll_change(context, false)).await
    }

    /// Marks the end of the wait in the queue.
    pub fn start(&mut self, now: Instant) {
        self.set_phases(Phases { started: now, inputs_ready: now, computed: None });
    }

    pub fn set_phases(&mut self, phases: Phases) {
        if self.phases.replace(phases).is_none() {
            self.statistics.load_shedder.note_started();
            self.statistics.leave_queue();
        }
    }

    /// Sends a response that is not the last, waiting while too much is unread. After an error
    /// the model should stop, and pass that error to [`Self::finish`].
    pub fn send(&mut self, response: Response) -> Result<()> {
        self.pass(response, true)
    }

    /// [`Self::send`] that never waits, for a model that bounds [`Self::unread_bytes`] itself.
    pub fn push(&mut self, response: Response) -> Result<()> {
        self.pass(response, false)
    }

    fn pass(&mut self, response: Response, may_wait: bool) -> Result<()> {
        self.show(&response);
        self.turn.take().into_iter().for_each(|turn| turn.settle(true));
        self.record.iter_mut().for_each(|record| record.respond());
        if !self.is_cancelled() {
            self.channel.send(self.delivery.prepare(response)?, may_wait);
        }
        if self.is_cancelled() { Err(cancelled()) } else { Ok(()) }
    }

    /// Ends the request, with a last response or an error. Never waits.
    pub fn finish(mut self, end: Result<Option<Response>>) {
        self.end(end);
    }

    /// Ends the request with an error that the model gave for it alone. The model has seen the request,
    /// so a sequence whose state the model keeps goes on.
    pub fn decline(mut self, error: Error) {
        self.is_declined = true;
        self.end(Err(error));
    }

    /// Ends a request whose caller has gone.
    pub fn abandon(self) {
        self.finish(Err(cancelled()));
    }

    pub(crate) fn finish_from_cache(mut self, response: Response) {
        self.origin = Origin::Cache;
        self.finish(Ok(Some(response)));
    }

    pub(crate) fn set_tap(&mut self, outputs: Vec<RequestedOutput>, tap: Box<dyn Tap>) {
        self.tap = Some((outputs, tap));
    }

    fn show(&mut self, response: &Response) {
        if self.origin == Origin::Model {
            self.delivery.signature.review(&self.delivery.outputs, response);
        }
        if let Some((outputs, tap)) = &mut self.tap
            && (tap.sees_cancelled() || !self.channel.is_cancelled())
        {
            tap.see(outputs, response);
        }
    }

    pub(crate) fn delivery_mut(&mut self) -> &mut Delivery {
        &mut self.delivery
    }

    pub(crate) fn set_place(&self, queue: Weak<dyn Withdraw>, ticket: Ticket) {
        self.channel.set_place(queue, ticket);
    }

    pub(crate) fn hold(&self) -> Hold {
        self.channel.hold()
    }

    fn end(&mut self, end: Result<Option<Response>>) {
        self.ended = true;
        end.iter().flatten().for_each(|response| self.show(response));
        let is_cancelled = self.is_cancelled();
        let is_declined = self.is_declined && !is_cancelled;
        let has_failed = end.is_err() || is_cancelled;
        if let Some((_, mut tap)) = self.tap.take().filter(|_| has_failed) {
            tap.failed(is_declined);
        }
        if let Some(turn) = self.turn.take() {
            turn.settle(!has_failed || is_declined);
        }
        let end = match end {
            // Above all, this keeps us out of shared memory that the client may have reused.
            _ if self.is_cancelled() => Err(cancelled()),
            Ok(last) => last.map(|response| self.delivery.prepare(response)).transpose(),
            // Memory that went away is the likelier cause of whatever the model ran into.
            Err(error) => self.delivery.verify_sources().and(Err(error)),
        };
        let (load_shedder, arrived) = (&self.statistics.load_shedder, self.arrived);
        match self.phases {
            None => self.statistics.leave_queue(),
            Some(it) if self.is_cancelled() => {
                load_shedder.note_wasted(it.started - arrived, arrived.elapsed())
            }
            Some(_) => load_shedder.note_answered(),
        }
        // Counted before it is sent, so that a caller never sees counters trail its response.
        match &end {
            _ if self.origin == Origin::Filler => {}
            Ok(_) if self.origin == Origin::Cache => self.statistics.record_hit(self.arrived),
            Ok(_) => self.statistics.record_success(self.delivery.rows, self.arrived, self.phases),
            Err(error) => self.statistics.record_failure(self.failure(error), self.arrived),
        }
        if let Some(record) = self.record.take() {
            record.end(self.phases.map(|phases| phases.started), end.as_ref().err());
        }
        self.statistics.close_request();
        let model = self.delivery.signature.name();
        // The field is one of this model's inputs, which a client of another API never wrote.
        let for_caller =
            |error: Error| error.without_field().context(format_args!("model '{model}'"));
        self.channel.end(end.map_err(for_caller));
    }

    fn failure(&self, error: &Error) -> Failure {
        match error.kind() {
            ErrorKind::Cancelled => Failure::Cancelled,
            _ if self.phases.is_some() => Failure::Backend,
            ErrorKind::Unavailable => Failure::Rejected,
            _ => Failure::Other,
        }
    }
}

impl Tap for () {
    fn see(&mut self, _: &[RequestedOutput], _: &Response) {}
}

pub(crate) fn cancelled() -> Error {
    Error::new(ErrorKind::Cancelled, "the caller has gone")
}

impl Drop for Reply {
    fn drop(&mut self) {
        if !self.ended {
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
