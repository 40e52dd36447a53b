//! Business logic scripting (BLS): a Python model's requests to other models.
//!
//! The worker asks for each response of a decoupled model in turn. So the called model meets the
//! same back-pressure from a Python model as from any other caller.

use std::{
    collections::HashMap,
    future::poll_fn,
    sync::Arc,
    task::{Poll, ready},
};

use despina_core::{
    Event, Model, Request, Response, Responses, Sequence, SequenceKey, sequence::Statefulness,
    tasks::Task,
};
use despina_tensor::{Error, ErrorKind, Result};
use parking_lot::Mutex;

use super::{MessageId, WorkerProcess};
use crate::{scheduler::PythonScheduler, wire};

const MAX_BLS_REQUESTS: usize = 65_536;

/// A worker's BLS requests that are under way, each under the id of the message that began it.
#[derive(Default)]
pub struct BlsRequests(Mutex<HashMap<MessageId, BlsRequest>>);

/// A BLS request that has been submitted. Dropping it cancels the request.
struct BlsRequest {
    responses: Responses,
    /// Whether the model wants every response, rather than only the first.
    is_stream: bool,
    /// The message that is to be answered with the next response.
    waiting_message: Option<MessageId>,
    /// The task that waits for that response.
    reader: Option<Task<()>>,
}

/// The model that a BLS request is for, and how it is called.
pub struct BlsTarget {
    pub model_name: String,
    /// The version, or `None` to let the server choose.
    pub version: Option<u64>,
    /// The `decoupled` argument of `exec`.
    pub is_stream: bool,
}

impl BlsRequests {
    pub fn cancel_all(&self) {
        // The requests are dropped after the lock has been released.
        let _requests = std::mem::take(&mut *self.0.lock());
    }
}

impl WorkerProcess {
    /// Starts the BLS request of message `id`. In on-demand mode, its model is loaded first.
    ///
    /// `request` is an error if it could not be decoded, and the message is then answered with that.
    pub(super) fn start_bls_request(
        self: &Arc<Self>,
        id: MessageId,
        target: BlsTarget,
        request: Result<Request>,
    ) {
        if let Ok(repository) = self.services.repository()
            && repository.models().is_on_demand()
            && let Ok(tasks) = self.tasks()
        {
            let process = Arc::clone(self);
            let load_and_submit = async move {
                let byte_size = request.as_ref().map_or(0, Request::byte_size);
                let calling_model = Some(&*process.services.model_name);
                let name = &target.model_name;
                match repository
                    .ensure_loaded(name, byte_size, calling_model, &Default::default())
                    .await
                {
                    Ok(_keeps_model_loaded) => process.submit_and_answer(id, &target, request),
                    Err(error) => process.answer_with_error(id, error),
                }
            };
            tasks.run(load_and_submit).detach();
            return;
        }
        self.submit_and_answer(id, &target, request);
    }

    /// Submits a request. A stream's message is answered at once with the stream's id, and any other
    /// message is answered with the first response.
    fn submit_and_answer(
        self: &Arc<Self>,
        id: MessageId,
        target: &BlsTarget,
        request: Result<Request>,
    ) {
        let sequence = request.as_ref().ok().and_then(SequenceKey::of);
        let responses = match self.submit(target, request, sequence.is_some()) {
            Ok(responses) => responses,
            Err(error) => {
                // A sequence must not go on without the step that was refused.
                if let (Some(sequence), Ok(repository)) = (sequence, self.services.repository()) {
                    let models = repository.models();
                    models.abort_sequence(&target.model_name, target.version, &sequence);
                }
                return self.answer_with_error(id, error);
            }
        };
        let is_stream = target.is_stream;
        let request = BlsRequest { responses, is_stream, waiting_message: None, reader: None };
        self.bls_requests.0.lock().insert(id, request);
        if is_stream {
            self.answer(id, |_| Ok(id));
        } else {
            self.answer_with_next_response(id, id);
        }
    }

    fn submit(
        &self,
        target: &BlsTarget,
        request: Result<Request>,
        is_sequence_step: bool,
    ) -> Result<Responses> {
        let name = target.model_name.as_str();
        let starts_sequence = request.as_ref().is_ok_and(|request| {
            Sequence::read(&request.parameters).is_ok_and(|sequence| sequence.starts)
        });
        let model = self.services.repository()?.models().resolve_for_model(name, target.version)?;

        // A model that passes sequences on to a stateful model is stateful itself. Where it is
        // unknown whether the called model keeps state, a sequence's start is taken to show it.
        let threshold =
            if starts_sequence { Statefulness::Unknown } else { Statefulness::Stateful };
        if is_sequence_step
            && model.statefulness() >= threshold
            && let Some(gate) = self.services.gate.get()
        {
            gate.mark_stateful();
        }

        if model.is_decoupled() && !target.is_stream {
            return Err(Error::invalid(format!(
                "model '{name}' is decoupled; call it with decoupled=True"
            )));
        }
        if self.would_wait_for_itself(&model) {
            return Err(Error::invalid(format!(
                "model '{name}' cannot call itself with one instance; give it more"
            )));
        }
        if self.bls_requests.0.lock().len() >= MAX_BLS_REQUESTS {
            return Err(Error::unavailable(format!(
                "the instance has {MAX_BLS_REQUESTS} calls under way; wait for some"
            )));
        }
        // Without the executor, nothing could read the responses.
        self.tasks()?;
        let is_recursive = name == self.services.model_name;
        Ok(model.submit(Request { is_recursive, ..request? }))
    }

    /// Returns whether a request to `model` would deadlock, because only this process could run it.
    fn would_wait_for_itself(&self, model: &Model) -> bool {
        let scheduler = model.scheduler::<PythonScheduler>();
        scheduler.is_some_and(|scheduler| scheduler.has_sole_instance_using(&self.services))
            && !model.is_decoupled()
    }

    /// Answers message `id` with the next response to the BLS request that `request_id` began.
    pub(super) fn answer_with_next_response(
        self: &Arc<Self>,
        id: MessageId,
        request_id: MessageId,
    ) {
        let mut requests = self.bls_requests.0.lock();
        let request =
            requests.get_mut(&request_id).filter(|request| request.waiting_message.is_none());
        let (Some(request), Ok(tasks)) = (request, self.tasks()) else {
            drop(requests);
            return self.answer_with_error(id, cancelled_error());
        };
        request.waiting_message = Some(id);
        request.reader = Some(tasks.run_later(Arc::clone(self).forward_response(id, request_id)));
    }

    pub(super) fn cancel_bls_request(&self, request_id: MessageId) {
        let request = self.bls_requests.0.lock().remove(&request_id);
        // The closure drops the request, and so cancels it before the worker is answered.
        if let Some(id) = request.and_then(|request| request.waiting_message) {
            self.answer_with_error(id, cancelled_error());
        }
    }

    /// Waits for a BLS request's next response, and answers message `id` with it.
    async fn forward_response(self: Arc<Self>, id: MessageId, request_id: MessageId) {
        let next_response = poll_fn(|context| {
            let mut requests = self.bls_requests.0.lock();
            let Some(request) = requests.get_mut(&request_id) else { return Poll::Ready(None) };
            let (response, is_last) = match ready!(request.responses.poll_event(context)) {
                Event::Response(response) => (Ok(response), !request.is_stream),
                Event::End(end) => (end.map(Option::unwrap_or_default), true),
            };
            request.waiting_message = None;
            // A finished request is handed out, so that it is not dropped under the lock.
            let finished = if is_last { requests.remove(&request_id) } else { None };
            Poll::Ready(Some((response, finished)))
        });
        let Some((response, finished)) = next_response.await else { return };
        let is_last = finished.is_some();
        self.answer(id, |builder| {
            let mut response = response?;
            // A model that passes this response on must not seem to have the called model's version.
            response.take_version();
            let Response { outputs, parameters, .. } = response;
            Ok((builder.add_tensors(&outputs)?, wire::parameters_to_json(&parameters), is_last))
        });
    }
}

fn cancelled_error() -> Error {
    Error::new(ErrorKind::Cancelled, "the call was cancelled, or another thread is reading it")
}
