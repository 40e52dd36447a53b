//! A model's calls to other models. The worker pulls each response, so a stream is bounded as any other.

use std::{
    collections::HashMap,
    future::poll_fn,
    sync::Arc,
    task::{Poll, ready},
};

use despina_core::{
    Event, Request, Response, Responses, Sequence, SequenceKey, sequence::Statefulness, tasks::Task,
};
use despina_tensor::{Error, ErrorKind, Result};
use parking_lot::Mutex;

use super::Process;
use crate::wire;

const MAX_CALLS: usize = 65_536;

/// By the number of the message that began each.
#[derive(Default)]
pub struct Calls(Mutex<HashMap<u64, Call>>);

struct Call {
    responses: Responses,
    /// Only its first response is wanted.
    is_single: bool,
    /// The message that waits for the next.
    waiting: Option<u64>,
    reader: Option<Task<()>>,
}

impl Calls {
    pub fn clear(&self) {
        let _calls = std::mem::take(&mut *self.0.lock());
    }
}

impl Process {
    pub(super) fn infer(
        self: &Arc<Self>,
        number: u64,
        (name, version): (String, i64),
        is_stream: bool,
        request: Result<Request>,
    ) {
        let supplier = self.services.repository().ok().filter(|it| it.models().is_on_demand());
        let Some((supplier, tasks)) = supplier.and_then(|it| Some((it, self.tasks().ok()?))) else {
            return self.submit(number, (&name, version), is_stream, request);
        };
        let process = Arc::clone(self);
        let call = async move {
            let byte_size = request.as_ref().map_or(0, Request::byte_size);
            let asker = Some(&*process.services.model);
            match supplier.ensure_loaded(&name, byte_size, asker, &Default::default()).await {
                Ok(_held) => process.submit(number, (&name, version), is_stream, request),
                Err(error) => process.answer::<()>(number, |_| Err(error)),
            }
        };
        tasks.run(call).detach();
    }

    fn submit(
        self: &Arc<Self>,
        number: u64,
        (name, version): (&str, i64),
        is_stream: bool,
        request: Result<Request>,
    ) {
        let sequence = request.as_ref().ok().and_then(SequenceKey::of);
        let starts =
            request.iter().flat_map(|it| Sequence::read(&it.parameters)).any(|it| it.starts);
        // Of a model that may keep state, only a start shows that it does.
        let least = if starts { Statefulness::Unknown } else { Statefulness::Stateful };
        let submit = || {
            let model = self
                .services
                .repository()?
                .models()
                .resolve_for_model(name, version.try_into().ok())?;
            if sequence.is_some() && model.statefulness() >= least {
                self.services.gate.get().into_iter().for_each(|gate| gate.note_state());
            }
            if model.is_decoupled() && !is_stream {
                Err(Error::invalid(format!(
                    "model '{name}' is decoupled; call it with decoupled=True"
                )))
            } else if self.services.would_wait_for_itself(&model) {
                Err(Error::invalid(format!(
                    "model '{name}' cannot call itself with one instance; give it more"
                )))
            } else if self.calls.0.lock().len() >= MAX_CALLS {
                Err(Error::unavailable(format!(
                    "the instance has {MAX_CALLS} calls under way; wait for some"
                )))
            } else {
                let is_recursive = name == self.services.model;
                self.tasks()
                    .and(request)
                    .map(|request| model.submit(Request { is_recursive, ..request }))
            }
        };
        let responses = match submit() {
            Ok(responses) => responses,
            Err(error) => {
                if let (Some(sequence), Ok(repository)) = (sequence, self.services.repository()) {
                    repository.models().abort_sequence(name, version.try_into().ok(), &sequence);
                }
                return self.answer::<()>(number, |_| Err(error));
            }
        };
        self.calls
            .0
            .lock()
            .insert(number, Call { responses, is_single: !is_stream, waiting: None, reader: None });
        if is_stream { self.answer(number, |_| Ok(number)) } else { self.next(number, number) }
    }

    pub(super) fn next(self: &Arc<Self>, number: u64, key: u64) {
        let mut calls = self.calls.0.lock();
        let Some((call, tasks)) =
            calls.get_mut(&key).filter(|it| it.waiting.is_none()).zip(self.tasks().ok())
        else {
            drop(calls);
            return self.answer::<()>(number, |_| Err(cancelled()));
        };
        call.waiting = Some(number);
        call.reader = Some(tasks.run_later(Arc::clone(self).pass_on(number, key)));
    }

    pub(super) fn cancel_call(&self, key: u64) {
        let call = self.calls.0.lock().remove(&key);
        call.and_then(|call| call.waiting)
            .into_iter()
            .for_each(|it| self.answer::<()>(it, |_| Err(cancelled())));
    }

    async fn pass_on(self: Arc<Self>, number: u64, key: u64) {
        let next = poll_fn(|context| {
            let mut calls = self.calls.0.lock();
            let Some(call) = calls.get_mut(&key) else { return Poll::Ready(None) };
            let (response, is_last) = match ready!(call.responses.poll_event(context)) {
                Event::Response(response) => (Ok(response), call.is_single),
                Event::End(end) => (end.map(Option::unwrap_or_default), true),
            };
            call.waiting = None;
            Poll::Ready(Some((response, is_last.then(|| calls.remove(&key)))))
        });
        let Some((response, ended)) = next.await else { return };
        self.answer(number, |parcel| {
            let mut response = response?;
            // Or a model that passes this response on would seem to have the other's version.
            response.take_version();
            let Response { outputs, parameters, .. } = response;
            Ok((parcel.tensors(&outputs)?, wire::to_json(&parameters), ended.is_some()))
        });
    }
}

fn cancelled() -> Error {
    Error::new(ErrorKind::Cancelled, "the call was cancelled, or another thread is reading it")
}
