//! The open steps of a decoupled model's sequence, on one stream.
//!
//! Such a model may answer a step only once later ones have come, so no step can wait for the one
//! before it. The other server takes a stream's requests in order.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
};

use despina_client::{Client, Request, Response, Responses};
use despina_core::{SequenceKey, sequence::Gate};
use despina_tensor::{Error, Result};
use parking_lot::Mutex;
use tokio::{sync::mpsc, task::JoinSet};

use crate::convert;

/// One model's.
pub struct Sessions {
    client: Client,
    gate: Arc<Gate>,
    /// A session lasts for as long as one of its steps is open.
    open: Mutex<HashMap<SequenceKey, Weak<Session>>>,
}

struct Session {
    sessions: Arc<Sessions>,
    sequence: SequenceKey,
    /// After a failure, its cause.
    state: Mutex<Result<Stream>>,
}

/// Dropping it cancels the call.
struct Stream {
    send: Box<dyn Fn(Request) -> despina_client::Result<()> + Send>,
    /// By the request's id, which its responses repeat.
    steps: HashMap<String, mpsc::Sender<Response>>,
    serial: u64,
    _reader: JoinSet<()>,
}

/// A step that has been sent. Dropping it before its last response ends its sequence.
pub struct Step {
    session: Arc<Session>,
    responses: mpsc::Receiver<Response>,
    has_ended: bool,
}

impl Sessions {
    pub fn new(client: Client, gate: Arc<Gate>) -> Arc<Self> {
        Arc::new(Self { client, gate, open: Mutex::default() })
    }

    /// It must be the step's turn. `id` is the one that `request` has.
    pub fn send(
        self: &Arc<Self>,
        sequence: &SequenceKey,
        id: &str,
        request: Request,
    ) -> Result<Step> {
        let known = self.open.lock().get(sequence).and_then(Weak::upgrade);
        let session = match known.filter(|session| session.state.lock().is_ok()) {
            Some(session) => session,
            None => self.begin(sequence, &request)?,
        };
        let (sender, responses) = mpsc::channel(1);
        let mut state = session.state.lock();
        let stream = state.as_mut().map_err(|error| error.clone())?;
        let mut unique = id.to_owned();
        while stream.steps.contains_key(&unique) {
            stream.serial += 1;
            unique = format!("{id}#{}", stream.serial);
        }
        (stream.send)(request.id(&unique)).map_err(convert)?;
        stream.steps.insert(unique, sender);
        drop(state);
        Ok(Step { session, responses, has_ended: false })
    }

    fn begin(self: &Arc<Self>, sequence: &SequenceKey, like: &Request) -> Result<Arc<Session>> {
        let (send, responses) = self.client.shared_stream(like).map_err(convert)?;
        // The reader runs on this thread, and so not before the session is whole.
        let session = Arc::new_cyclic(|session: &Weak<Session>| {
            let (session, mut reader) = (session.clone(), JoinSet::new());
            reader.spawn(async move {
                let cause = match responses.await {
                    Ok(responses) => hand_out(responses, &session).await,
                    Err(error) => convert(error),
                };
                session.upgrade().into_iter().for_each(|session| session.fail(cause.clone()));
            });
            let stream =
                Stream { send: Box::new(send), steps: HashMap::new(), serial: 0, _reader: reader };
            Session {
                sessions: Arc::clone(self),
                sequence: sequence.clone(),
                state: Mutex::new(Ok(stream)),
            }
        });
        self.open.lock().insert(sequence.clone(), Arc::downgrade(&session));
        Ok(session)
    }
}

/// Gives each response to its step, and then why the stream has ended.
async fn hand_out(mut responses: Responses, session: &Weak<Session>) -> Error {
    loop {
        let response = match responses.next().await {
            Ok(Some(response)) => response,
            Ok(None) => return Error::unavailable("the stream ended before its last response"),
            Err(error) => return convert(error),
        };
        if let Some(step) = session.upgrade().and_then(|session| session.step_for(&response)) {
            let _ = step.send(response).await;
        }
    }
}

impl Session {
    fn step_for(&self, response: &Response) -> Option<mpsc::Sender<Response>> {
        let mut state = self.state.lock();
        let steps = &mut state.as_mut().ok()?.steps;
        let id = if steps.len() == 1 { steps.keys().next()?.clone() } else { response.id.clone() };
        if response.is_final { steps.remove(&id) } else { steps.get(&id).cloned() }
    }

    /// Fails every open step, and if there is one, ends the sequence.
    fn fail(&self, cause: Error) {
        let mut state = self.state.lock();
        let Ok(stream) = &*state else { return };
        if !stream.steps.is_empty() {
            self.sessions.gate.end_now(&self.sequence);
        }
        *state = Err(cause);
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        let mut open = self.sessions.open.lock();
        if open.get(&self.sequence).is_some_and(|session| session.strong_count() == 0) {
            open.remove(&self.sequence);
        }
    }
}

impl Step {
    /// The next response. The last one is final.
    pub async fn next(&mut self) -> Result<Response> {
        let response = self.responses.recv().await.ok_or_else(|| {
            let cause = self.session.state.lock().as_ref().err().cloned();
            cause.unwrap_or_else(|| Error::internal("the step has had its last response"))
        })?;
        self.has_ended = response.is_final;
        Ok(response)
    }
}

impl Drop for Step {
    fn drop(&mut self) {
        if !self.has_ended {
            let problem = "another request of the sequence failed or was cancelled, which ends it";
            self.session.fail(Error::invalid(problem));
        }
    }
}
