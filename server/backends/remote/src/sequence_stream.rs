//! Carries the steps of a decoupled model's sequence on one gRPC stream.
//!
//! Such a model may answer a step only once later steps have come, so a step cannot wait for the
//! answer to the step before it. A shared stream keeps the steps in order without that wait, since
//! the other server takes a stream's requests in order.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
};

use despina_client::{
    Client, Request, Response,
    shared::{SharedResponse, SharedResponses, SharedSender},
};
use despina_core::{
    SequenceKey,
    sequence::{GateTurn, SequenceGate},
};
use despina_tensor::{Error, Result};
use parking_lot::Mutex;
use tokio::{sync::mpsc, task::JoinSet};

use crate::convert::from_client_error;

/// The streams of one model's sequences.
pub struct SequenceStreams {
    client: Client,
    gate: Arc<SequenceGate>,
    /// The steps own their stream, which therefore lasts for as long as one of them is open.
    streams: Mutex<HashMap<SequenceKey, Weak<SequenceStream>>>,
}

/// The stream for one sequence id. A new sequence with the same id uses it too, if it is still open.
struct SequenceStream {
    owner: Arc<SequenceStreams>,
    sequence: SequenceKey,
    /// The call, or the error with which it has ended.
    call: Mutex<Result<StreamCall>>,
}

/// A stream's gRPC call, while it runs. Dropping it cancels the call.
struct StreamCall {
    sender: SharedSender,
    /// The steps that the other server has not ended, by the request id that their responses repeat.
    steps: HashMap<String, UnfinishedStep>,
    last_position: StepPosition,
    _reader: JoinSet<()>,
}

#[derive(Clone)]
struct UnfinishedStep {
    position: StepPosition,
    /// Where the step's responses go. It is `None` once the step has failed on this server.
    responses: Option<ResponseSender>,
}

type ResponseSender = mpsc::Sender<Result<Response>>;

/// Where a step stands among all the steps that its stream has carried.
#[derive(Clone, Copy, Default)]
struct StepPosition {
    /// The number of sequence starts up to and including this step. Steps with the same number
    /// belong to the same sequence.
    starts: u64,
    /// The number of steps up to and including this step.
    index: u64,
}

/// A step that has been sent. Dropping it before its last response ends its sequence.
pub struct SentStep {
    stream: Arc<SequenceStream>,
    position: StepPosition,
    responses: mpsc::Receiver<Result<Response>>,
    /// Whether the step has returned its final response or an error.
    has_ended: bool,
}

impl SequenceStreams {
    pub fn new(client: Client, gate: Arc<SequenceGate>) -> Arc<Self> {
        Arc::new(Self { client, gate, streams: Mutex::default() })
    }

    /// Sends a step whose turn has come, and opens its sequence's stream if need be. `id` is the
    /// request's own id.
    pub fn send(self: &Arc<Self>, turn: &GateTurn, id: &str, request: Request) -> Result<SentStep> {
        let existing = self.streams.lock().get(turn.sequence()).and_then(Weak::upgrade);
        let stream = match existing.filter(|stream| stream.call.lock().is_ok()) {
            Some(stream) => stream,
            None => self.open_stream(turn.sequence(), &request)?,
        };
        let (sender, receiver) = mpsc::channel(1);
        let mut guard = stream.call.lock();
        let call = guard.as_mut().map_err(|error| error.clone())?;
        let position = StepPosition {
            starts: call.last_position.starts + u64::from(turn.starts()),
            index: call.last_position.index + 1,
        };
        // Responses are matched to steps by id, and callers need not choose distinct ids.
        let mut unique_id = id.to_owned();
        while call.steps.contains_key(&unique_id) {
            unique_id = format!("{unique_id}#{}", position.index);
        }
        call.sender.send(request.id(&unique_id)).map_err(from_client_error)?;
        call.steps.insert(unique_id, UnfinishedStep { position, responses: Some(sender) });
        call.last_position = position;
        drop(guard);
        Ok(SentStep { stream, position, responses: receiver, has_ended: false })
    }

    /// Opens a stream with the headers of `first_request`, and starts the task that reads it.
    fn open_stream(
        self: &Arc<Self>,
        sequence: &SequenceKey,
        first_request: &Request,
    ) -> Result<Arc<SequenceStream>> {
        let (sender, responses) =
            self.client.shared_stream(first_request).map_err(from_client_error)?;
        let stream = Arc::new_cyclic(|stream: &Weak<SequenceStream>| {
            let stream = stream.clone();
            let mut reader = JoinSet::new();
            // The task runs on this thread, and so cannot start before the `Arc` is complete.
            reader.spawn(async move {
                let cause = match responses.await {
                    Ok(responses) => dispatch_responses(responses, &stream).await,
                    Err(error) => from_client_error(error),
                };
                if let Some(stream) = stream.upgrade() {
                    stream.fail(cause);
                }
            });
            let call = StreamCall {
                sender,
                steps: HashMap::new(),
                last_position: StepPosition::default(),
                _reader: reader,
            };
            SequenceStream {
                owner: Arc::clone(self),
                sequence: sequence.clone(),
                call: Mutex::new(Ok(call)),
            }
        });
        self.streams.lock().insert(sequence.clone(), Arc::downgrade(&stream));
        Ok(stream)
    }
}

/// Sends each response to its step. Returns the error with which the stream ends.
async fn dispatch_responses(
    mut responses: SharedResponses,
    stream: &Weak<SequenceStream>,
) -> Error {
    loop {
        let response = match responses.next().await {
            Ok(response) => response,
            Err(error) => return from_client_error(error),
        };
        if let Some(step) = stream.upgrade().and_then(|stream| stream.route(&response)) {
            let _ = step.send(response.outcome.map_err(from_client_error)).await;
        }
    }
}

impl SequenceStream {
    /// Returns where a response goes, or `None` if its step is unknown or has already failed. A final
    /// response removes its step, and an error ends the sequence there.
    fn route(&self, response: &SharedResponse) -> Option<ResponseSender> {
        let mut guard = self.call.lock();
        let call = guard.as_mut().ok()?;
        let steps = &mut call.steps;
        // With only one unfinished step, the response is that step's even if it lacks the id.
        let id = if steps.len() == 1 { steps.keys().next()?.clone() } else { response.id.clone() };
        let step = if response.is_final { steps.remove(&id)? } else { steps.get(&id)?.clone() };
        // This cannot be left to the step's task, since the stream's next message may answer a later
        // step that ran without this one.
        if response.outcome.is_err() && step.responses.is_some() {
            self.end_sequence_at(call, step.position);
        }
        step.responses
    }

    /// Fails the step at `failed` and the later steps of its sequence. Earlier steps go on, and so do
    /// the steps from the next start onwards.
    fn end_sequence_at(&self, call: &mut StreamCall, failed: StepPosition) {
        for step in call.steps.values_mut() {
            if step.position.starts == failed.starts && step.position.index >= failed.index {
                step.responses = None;
            }
        }
        let is_current_sequence = call.last_position.starts == failed.starts;
        if is_current_sequence {
            self.owner.gate.abort_now(&self.sequence);
        }
    }

    /// Records that the call has ended, which fails every unfinished step.
    fn fail(&self, cause: Error) {
        let mut guard = self.call.lock();
        let Ok(call) = &*guard else { return };
        if call.steps.values().any(|step| step.responses.is_some()) {
            self.owner.gate.abort_now(&self.sequence);
        }
        *guard = Err(cause);
    }
}

impl Drop for SequenceStream {
    fn drop(&mut self) {
        let mut streams = self.owner.streams.lock();
        // If this stream has failed, the entry may already be its replacement's.
        if streams.get(&self.sequence).is_some_and(|stream| stream.strong_count() == 0) {
            streams.remove(&self.sequence);
        }
    }
}

impl SentStep {
    /// Returns the step's next response. The last response has `is_final` set.
    pub async fn next_response(&mut self) -> Result<Response> {
        let next = match self.responses.recv().await {
            Some(next) => next,
            None => Err(self.failure()),
        };
        self.has_ended = match &next {
            Ok(response) => response.is_final,
            Err(_) => true,
        };
        next
    }

    /// Returns why the step's channel was closed before its final response.
    fn failure(&self) -> Error {
        match &*self.stream.call.lock() {
            Err(cause) => cause.clone(),
            Ok(_) => Error::invalid(
                "an earlier request of the sequence failed or was cancelled, which ends it",
            ),
        }
    }
}

impl Drop for SentStep {
    fn drop(&mut self) {
        if !self.has_ended
            && let Ok(call) = &mut *self.stream.call.lock()
        {
            self.stream.end_sequence_at(call, self.position);
        }
    }
}
