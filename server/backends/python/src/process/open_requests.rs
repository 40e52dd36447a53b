//! The requests that a worker process has been sent and has not yet ended.
//!
//! Every request but a PyTorch model's is open while its batch executes. A request that `execute`
//! does not answer, such as a decoupled model's, stays open until its response sender sends the
//! final flag, its caller goes, or the process dies. This file is the server's half of
//! `InferenceResponseSender`.

use std::{
    collections::{BTreeSet, HashMap},
    future::poll_fn,
    mem,
    sync::Arc,
    task::{Poll, Waker, ready},
    time::Instant,
};

use despina_core::{Reply, Response, tasks::Task};
use despina_tensor::{Error, Result};
use parking_lot::{Mutex, MutexGuard};

use super::{
    MessageId, WorkerProcess,
    backpressure::{self, BacklogReport, ExcessBytes},
    stall::{StallDetector, UnreadCounts},
};
use crate::wire::FrameBuilder;

/// With more abandoned steps of sequences than this, the oldest of them is ended.
const MAX_ABANDONED_STEPS: usize = 1024;

/// Names an open request. Keys count from 1, in the order in which requests are sent. The worker
/// counts the same way, so a request's frame need not carry its key.
pub type RequestKey = u64;

/// The open requests of one worker process.
#[derive(Default)]
pub struct OpenRequests {
    table: Mutex<RequestTable>,
    /// The count has its own lock because the scheduler reads it under the scheduler's lock. That
    /// must not wait for the table, which is held while a response is copied.
    occupancy: Mutex<Occupancy>,
}

#[derive(Default)]
struct RequestTable {
    requests: HashMap<RequestKey, OpenRequest>,
    /// The steps of sequences whose callers have gone. They do not count against the instance's
    /// limit, but stay in `requests`, since a late response still lets a sequence go on.
    abandoned_steps: BTreeSet<RequestKey>,
    last_key: RequestKey,
    /// The error for every request, once the process has ended.
    exit_error: Option<Error>,
}

#[derive(Default)]
struct Occupancy {
    /// A copy of [`RequestTable::active_count`].
    count: usize,
    /// Wakes a scheduler that waits for the count to fall.
    waker: Option<Waker>,
}

struct OpenRequest {
    reply: Reply,
    /// Whether the request's batch is still executing. If so, it is the instance's thread that fails
    /// or abandons the request.
    is_in_batch: bool,
    /// Whether the request is a step of one of this model's sequences.
    is_sequence_step: bool,
    has_sent_response: bool,
    /// Whether the model has called `is_cancelled`, and so must be told if the caller goes.
    reports_cancellation: bool,
    /// The messages that are answered once the caller has read enough.
    room_waiters: Vec<MessageId>,
    /// The task that runs [`WorkerProcess::watch_caller`] for this request, and its waker.
    watcher: Option<Task<()>>,
    watcher_waker: Option<Waker>,
    /// The unread bytes that the request has sent while its stream had no room, if it ever has.
    excess: Option<Arc<ExcessBytes>>,
    /// Whether the response sender has been told that its stream is congested.
    knows_of_congestion: bool,
    stall_detector: StallDetector,
}

impl RequestTable {
    fn active_count(&self) -> usize {
        self.requests.len() - self.abandoned_steps.len()
    }
}

impl OpenRequest {
    fn unread_counts(&self) -> UnreadCounts {
        UnreadCounts {
            stream_bytes: self.reply.unread_bytes(),
            excess_bytes: self.excess.as_deref().map_or(0, ExcessBytes::get),
        }
    }

    /// Returns whether a response of `byte_size` would pass the limit of the stream or the model.
    fn is_at_limit(&self, model_excess: &ExcessBytes, byte_size: usize) -> bool {
        let UnreadCounts { stream_bytes, excess_bytes } = self.unread_counts();
        !self.reply.has_room()
            && backpressure::is_at_limit(stream_bytes.max(excess_bytes), model_excess, byte_size)
    }

    /// Returns whether the other requests on this request's gRPC stream have left much unread.
    fn is_congested(&self) -> bool {
        let UnreadCounts { stream_bytes, excess_bytes } = self.unread_counts();
        stream_bytes.saturating_sub(excess_bytes) >= backpressure::CONGESTED_BYTES
    }

    /// Returns whether the stream has room, and shows the stall detector how far the caller has read.
    fn observe_room(&mut self) -> bool {
        let has_room = self.reply.has_room();
        if has_room {
            self.stall_detector.observe_room();
        } else {
            self.stall_detector.observe_backlog(self.unread_counts(), Instant::now());
        }
        has_room
    }
}

impl OpenRequests {
    /// Opens a request that is about to be sent to the worker, and returns its key.
    pub fn insert(&self, reply: Reply, is_sequence_step: bool) -> RequestKey {
        let request = OpenRequest {
            reply,
            is_in_batch: true,
            is_sequence_step,
            has_sent_response: false,
            reports_cancellation: false,
            room_waiters: Vec::new(),
            watcher: None,
            watcher_waker: None,
            excess: None,
            knows_of_congestion: false,
            stall_detector: StallDetector::default(),
        };
        let mut table = self.table.lock();
        table.last_key += 1;
        let key = table.last_key;
        table.requests.insert(key, request);
        self.occupancy.lock().count = table.active_count();
        key
    }

    /// Returns whether fewer than `limit` requests are open. If not, `waker` is woken when a request
    /// ends or its caller goes.
    pub fn poll_room(&self, limit: usize, waker: &Waker) -> bool {
        let mut occupancy = self.occupancy.lock();
        let has_room = occupancy.count < limit;
        occupancy.waker = if has_room { None } else { Some(waker.clone()) };
        has_room
    }

    pub fn has_waiting_caller(&self) -> bool {
        self.table.lock().requests.values().any(|request| !request.reply.is_cancelled())
    }

    /// Fails every request that is not in a batch, because the process has ended.
    pub(super) fn fail_all(&self, error: &Error) {
        let mut table = self.table.lock();
        table.exit_error = Some(error.clone());
        table.abandoned_steps.clear();
        for (_, request) in table.requests.extract_if(|_, request| !request.is_in_batch) {
            request.reply.finish(Err(error.clone()));
        }
    }

    /// Unlocks the table after its count has fallen, and wakes the scheduler.
    fn unlock_and_wake_scheduler(&self, table: MutexGuard<'_, RequestTable>) {
        let mut occupancy = self.occupancy.lock();
        occupancy.count = table.active_count();
        let waker = occupancy.waker.take();
        drop(occupancy);
        drop(table);
        if let Some(waker) = waker {
            waker.wake();
        }
    }
}

impl WorkerProcess {
    /// Records that a request's batch is over, and that the model will answer the request later.
    pub fn leave_request_open(self: &Arc<Self>, key: RequestKey) {
        let mut table = self.open_requests.table.lock();
        if let Some(error) = table.exit_error.clone() {
            if let Some(request) = table.requests.remove(&key) {
                request.reply.finish(Err(error));
            }
            return;
        }
        let Some(request) = table.requests.get_mut(&key) else { return };
        request.is_in_batch = false;
        if request.reply.is_cancelled() {
            drop(table);
            self.abandon_request(key);
        } else {
            self.wake_watcher(key, request);
        }
    }

    /// Removes a request and returns its reply, or returns `None` if the request has already ended.
    pub fn close_request(&self, key: RequestKey) -> Option<Reply> {
        let mut table = self.open_requests.table.lock();
        let request = table.requests.remove(&key)?;
        table.abandoned_steps.remove(&key);
        self.open_requests.unlock_and_wake_scheduler(table);
        self.release_room_waiters(request.room_waiters);
        Some(request.reply)
    }

    /// Delivers what a response sender has sent. The final flag or an error ends the request.
    pub(super) fn respond(
        &self,
        key: RequestKey,
        response: Option<Result<Response>>,
        is_final: bool,
    ) {
        let end = match response.transpose() {
            Ok(Some(response)) if !is_final => match self.push_response(key, response) {
                Ok(()) => return,
                Err(error) => Err(error),
            },
            end => end,
        };
        let model_may_go_on = end.is_err() && !is_final;
        if let Some(reply) = self.close_request(key) {
            match end {
                Ok(last_response) => reply.finish(Ok(last_response)),
                Err(error) => reply.decline(error),
            }
        }
        // A model that goes on after an error is told that nobody reads its responses.
        if model_may_go_on {
            self.report_cancellation(key);
        }
    }

    /// Adds a response to the request's stream, even if the stream has no room. It is the response
    /// sender that waits for room, or says that it cannot wait.
    fn push_response(&self, key: RequestKey, mut response: Response) -> Result<()> {
        let mut table = self.open_requests.table.lock();
        let Some(request) = table.requests.get_mut(&key) else { return Ok(()) };
        request.has_sent_response = true;
        if request.observe_room() {
            request.reply.push(response)?;
        } else {
            let counters = [&*request.excess.get_or_insert_default(), &self.services.excess];
            backpressure::count_as_excess(&mut response, counters.map(Arc::clone))?;
            request.reply.push(response)?;
            request.observe_room();
        }
        if !request.knows_of_congestion && request.is_congested() {
            request.knows_of_congestion = true;
            drop(table);
            self.notify("congested", key);
        }
        Ok(())
    }

    /// Ends a request whose response sender was garbage-collected before it sent the final flag.
    /// That is an error only if the request has had no response.
    pub(super) fn end_dropped_request(&self, key: RequestKey) {
        let table = self.open_requests.table.lock();
        let has_sent = table.requests.get(&key).is_some_and(|request| request.has_sent_response);
        drop(table);
        let unanswered =
            Error::internal("the model dropped the request without a response or the final flag");
        let response = if has_sent { None } else { Some(Err(unanswered)) };
        let is_final = true;
        self.respond(key, response, is_final);
    }

    /// Fails a request whose caller has left too much unread.
    pub(super) fn fail_with_overflow(&self, key: RequestKey) {
        let is_final = false;
        self.respond(key, Some(Err(backpressure::overflow_error())), is_final);
    }

    /// Fails a request whose response sender cannot wait, if `byte_size` more would be too much.
    pub(super) fn fail_if_at_limit(&self, key: RequestKey, byte_size: usize) {
        let is_at_limit =
            |request: &OpenRequest| request.is_at_limit(&self.services.excess, byte_size);
        if self.open_requests.table.lock().requests.get(&key).is_some_and(is_at_limit) {
            self.fail_with_overflow(key);
        }
    }

    /// Describes the stream of a request that is about to send `byte_size` more. A request that has
    /// ended has room, since its responses are discarded.
    pub(super) fn backlog_report(&self, key: RequestKey, byte_size: usize) -> BacklogReport {
        let mut table = self.open_requests.table.lock();
        let has_other_requests = table.active_count() > 1;
        let Some(request) = table.requests.get_mut(&key) else {
            return BacklogReport { has_room: true, ..BacklogReport::default() };
        };
        request.knows_of_congestion = request.is_congested();
        BacklogReport {
            has_room: request.observe_room(),
            congested: request.knows_of_congestion,
            at_limit: request.is_at_limit(&self.services.excess, byte_size),
            others_wait: has_other_requests || request.reply.statistics().pending() > 0,
            has_stalled: request.stall_detector.has_stalled(Instant::now()),
        }
    }

    /// Answers the message `id` once the request's stream has room, or the request has ended.
    pub(super) fn answer_when_room(self: &Arc<Self>, id: MessageId, key: RequestKey) {
        let mut table = self.open_requests.table.lock();
        if let Some(request) = table.requests.get_mut(&key)
            && !request.reply.is_cancelled()
            && !request.reply.has_room()
            && self.wake_watcher(key, request)
        {
            request.room_waiters.push(id);
            return;
        }
        drop(table);
        self.answer(id, |_| Ok(()));
    }

    /// Returns whether the request is cancelled or has ended. If neither, the worker will be told
    /// when the request's caller goes.
    pub(super) fn watch_for_cancellation(self: &Arc<Self>, key: RequestKey) -> bool {
        let mut table = self.open_requests.table.lock();
        match table.requests.get_mut(&key) {
            Some(request) if !request.reply.is_cancelled() => {
                request.reports_cancellation = true;
                self.wake_watcher(key, request);
                false
            }
            _ => true,
        }
    }

    /// Starts or wakes the request's watcher, which looks at the request once the table is unlocked.
    /// Returns `false` if no watcher could be started.
    fn wake_watcher(self: &Arc<Self>, key: RequestKey, request: &mut OpenRequest) -> bool {
        if request.watcher.is_none()
            && let Ok(tasks) = self.tasks()
        {
            request.watcher = Some(tasks.run_later(Arc::clone(self).watch_caller(key)));
        }
        if let Some(waker) = request.watcher_waker.take() {
            waker.wake();
        }
        request.watcher.is_some()
    }

    /// Releases the request's room waiters whenever its caller has read enough, and abandons the
    /// request when its caller goes.
    async fn watch_caller(self: Arc<Self>, key: RequestKey) {
        let caller_has_gone = poll_fn(|context| {
            loop {
                let mut table = self.open_requests.table.lock();
                let Some(request) = table.requests.get_mut(&key) else { return Poll::Ready(()) };
                request.watcher_waker = Some(context.waker().clone());
                let awaits_room = !request.room_waiters.is_empty();
                ready!(request.reply.poll_change(context, awaits_room));
                if request.reply.is_cancelled() {
                    return Poll::Ready(());
                }
                let room_waiters = mem::take(&mut request.room_waiters);
                drop(table);
                self.release_room_waiters(room_waiters);
            }
        });
        caller_has_gone.await;
        self.abandon_request(key);
    }

    /// Stops counting a request whose caller has gone, since the model may keep its response sender
    /// for ever.
    fn abandon_request(&self, key: RequestKey) {
        let mut table = self.open_requests.table.lock();
        let Some(request) = table.requests.get_mut(&key) else { return };
        let reports_cancellation = mem::take(&mut request.reports_cancellation);
        let room_waiters = mem::take(&mut request.room_waiters);
        let key_to_close = if request.is_in_batch {
            None
        } else if request.is_sequence_step {
            table.abandoned_steps.insert(key);
            let has_too_many = table.abandoned_steps.len() > MAX_ABANDONED_STEPS;
            if has_too_many { table.abandoned_steps.first().copied() } else { None }
        } else {
            Some(key)
        };
        self.open_requests.unlock_and_wake_scheduler(table);
        if reports_cancellation {
            self.report_cancellation(key);
        }
        self.release_room_waiters(room_waiters);
        if let Some(reply) = key_to_close.and_then(|key| self.close_request(key)) {
            reply.abandon();
        }
    }

    fn release_room_waiters(&self, waiters: Vec<MessageId>) {
        for id in waiters {
            self.answer(id, |_| Ok(()));
        }
    }

    fn report_cancellation(&self, key: RequestKey) {
        self.notify("cancelled", key);
    }

    /// Tells the worker, unasked, of an event that concerns one request.
    fn notify(&self, event: &str, key: RequestKey) {
        self.message_socket.send(FrameBuilder::new(&self.arena).finish(event, &key));
    }
}
