//! The open steps of a decoupled model's sequence, on one stream.
//!
//! Such a model may answer a step only once later ones have come, so no step can wait for the one
//! before it. The other server takes a stream's requests in order.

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
    sequence::{SequenceGate, Turn},
};
use despina_tensor::{Error, Result};
use parking_lot::Mutex;
use tokio::{sync::mpsc, task::JoinSet};

use crate::convert;

/// One model's.
pub struct Sessions {
    client: Client,
    gate: Arc<SequenceGate>,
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
    sender: SharedSender,
    /// The steps that the other server has not ended, by the id that their responses repeat. One that
    /// has failed here has no sender.
    steps: HashMap<String, (Position, Option<StepSender>)>,
    latest: Position,
    _reader: JoinSet<()>,
}

type StepSender = mpsc::Sender<Result<Response>>;

#[derive(Clone, Copy, Default)]
struct Position {
    /// How many starts the stream has carried up to this step.
    starts: u64,
    serial: u64,
}

/// A step that has been sent. Dropping it before its last response ends its sequence.
pub struct Step {
    session: Arc<Session>,
    position: Position,
    responses: mpsc::Receiver<Result<Response>>,
    /// Whether its end is accounted for.
    has_ended: bool,
}

impl Sessions {
    pub fn new(client: Client, gate: Arc<SequenceGate>) -> Arc<Self> {
        Arc::new(Self { client, gate, open: Mutex::default() })
    }

    /// The step's turn must have come. `id` is the one that `request` has.
    pub fn send(self: &Arc<Self>, turn: &Turn, id: &str, request: Request) -> Result<Step> {
        let known = self.open.lock().get(turn.sequence()).and_then(Weak::upgrade);
        let session = match known.filter(|session| session.state.lock().is_ok()) {
            Some(session) => session,
            None => self.begin(turn.sequence(), &request)?,
        };
        let (sender, responses) = mpsc::channel(1);
        let mut state = session.state.lock();
        let stream = state.as_mut().map_err(|error| error.clone())?;
        let Position { starts, serial } = stream.latest;
        let position = Position { starts: starts + u64::from(turn.starts()), serial: serial + 1 };
        let mut id = id.to_owned();
        while stream.steps.contains_key(&id) {
            id = format!("{id}#{}", position.serial);
        }
        stream.sender.send(request.id(&id)).map_err(convert)?;
        stream.steps.insert(id, (position, Some(sender)));
        stream.latest = position;
        drop(state);
        Ok(Step { session, position, responses, has_ended: false })
    }

    fn begin(self: &Arc<Self>, sequence: &SequenceKey, like: &Request) -> Result<Arc<Session>> {
        let (sender, responses) = self.client.shared_stream(like).map_err(convert)?;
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
            let stream = Stream {
                sender,
                steps: HashMap::new(),
                latest: Position::default(),
                _reader: reader,
            };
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
async fn hand_out(mut responses: SharedResponses, session: &Weak<Session>) -> Error {
    loop {
        let response = match responses.next().await {
            Ok(response) => response,
            Err(error) => return convert(error),
        };
        if let Some(step) = session.upgrade().and_then(|session| session.step_for(&response)) {
            let _ = step.send(response.outcome.map_err(convert)).await;
        }
    }
}

impl Session {
    fn step_for(&self, response: &SharedResponse) -> Option<StepSender> {
        let mut state = self.state.lock();
        let stream = state.as_mut().ok()?;
        let steps = &mut stream.steps;
        let id = if steps.len() == 1 { steps.keys().next()?.clone() } else { response.id.clone() };
        let (position, sender) =
            if response.is_final { steps.remove(&id) } else { steps.get(&id).cloned() }?;
        // At once, since the next message may answer a step that ran without this one.
        if response.outcome.is_err() && sender.is_some() {
            self.cut(stream, position);
        }
        sender
    }

    /// Ends the sequence at a step. The steps before it go on, and so do those from the next start.
    fn cut(&self, stream: &mut Stream, at: Position) {
        for (position, sender) in stream.steps.values_mut() {
            if position.starts == at.starts && position.serial >= at.serial {
                *sender = None;
            }
        }
        if stream.latest.starts == at.starts {
            self.sessions.gate.end_now(&self.sequence);
        }
    }

    /// The stream has ended, which fails every open step.
    fn fail(&self, cause: Error) {
        let mut state = self.state.lock();
        let Ok(stream) = &*state else { return };
        if stream.steps.values().any(|(_, sender)| sender.is_some()) {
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
        let next = self.responses.recv().await.unwrap_or_else(|| {
            let cause = self.session.state.lock().as_ref().err().cloned();
            let problem =
                "an earlier request of the sequence failed or was cancelled, which ends it";
            Err(cause.unwrap_or_else(|| Error::invalid(problem)))
        });
        self.has_ended = next.as_ref().map_or(true, |response| response.is_final);
        next
    }
}

impl Drop for Step {
    fn drop(&mut self) {
        if !self.has_ended
            && let Ok(stream) = &mut *self.session.state.lock()
        {
            self.session.cut(stream, self.position);
        }
    }
}
