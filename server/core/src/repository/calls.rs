//! Load and unload calls. Each model's run in their order on one thread, and a caller that waits holds none.

use std::{
    collections::{BTreeMap, VecDeque},
    panic::{AssertUnwindSafe, catch_unwind},
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, Waker},
};

use despina_tensor::{Error, Quoted, Result};
use parking_lot::{Condvar, Mutex};

use super::{
    ControlMode, Overrides, Repository, folder,
    load::{self, Cause, Control, Load},
    slots::Slots,
};
use crate::{
    Name,
    scheduler::{Backlog, Place, QueueLimits},
    tasks,
};

/// The most load calls that may wait for one model, and the most unload calls.
const MAX_CALLS: usize = 1024;
/// The most models that may have calls under way.
const MAX_MODELS: usize = 1024;
/// Of those, so many load at once.
const CONCURRENT_LOADS: usize = 32;

pub(super) struct Calls {
    /// For each model, with the operation that runs in front.
    queues: Mutex<BTreeMap<Name, VecDeque<Operation>>>,
    /// Bounds the configs and files of the calls that have not begun.
    sent: Backlog,
    slots: Arc<Slots>,
}

/// What one or more calls have asked for.
struct Operation {
    action: Action,
    /// Taken when the operation begins.
    waiting: Option<(Overrides, Option<Place>)>,
    control: Arc<Control>,
    outcome: Arc<Outcome>,
}

#[derive(Clone, Copy, PartialEq)]
enum Action {
    /// With a digest of what the call sent, if it sent anything.
    Load(Option<blake3::Hash>),
    Unload {
        with_steps: bool,
    },
}

#[derive(Default)]
struct Outcome {
    state: Mutex<OutcomeState>,
    has_come: Condvar,
}

#[derive(Default)]
struct OutcomeState {
    result: Option<Result<()>>,
    callers: BTreeMap<u64, Waker>,
    serial: u64,
}

/// The result of a load or unload call. The change goes on if this is dropped.
pub struct PendingChange {
    outcome: Arc<Outcome>,
    serial: u64,
}

impl Calls {
    pub fn new(limits: QueueLimits) -> Self {
        let sent = Backlog::new(QueueLimits { requests: usize::MAX, ..limits });
        Self { queues: Mutex::default(), sent, slots: Arc::default() }
    }
}

impl Repository {
    /// Loads a model, or reloads what has changed of it. On failure, what was being served goes on
    /// being served.
    pub fn load(&self, name: &str, overrides: Overrides) -> Result<()> {
        self.begin_load(name, overrides)?.wait()
    }

    /// Requests that were accepted still finish, and it does not wait for those.
    pub fn unload(&self, name: &str, with_steps: bool) -> Result<()> {
        self.begin_unload(name, with_steps)?.wait()
    }

    /// [`Self::load`] without the wait. It only hashes the overrides.
    pub fn begin_load(&self, name: &str, overrides: Overrides) -> Result<PendingChange> {
        self.require_explicit_mode()?;
        let action = Action::Load(overrides.digest());
        let pending = folder::check_name(name).and_then(|()| self.enqueue(name, action, overrides));
        pending.map_err(|error| action.explain(name, error))
    }

    /// [`Self::unload`] without the wait.
    pub fn begin_unload(&self, name: &str, with_steps: bool) -> Result<PendingChange> {
        self.require_explicit_mode()?;
        let action = Action::Unload { with_steps };
        self.enqueue(name, action, Overrides::default())
            .map_err(|error| action.explain(name, error))
    }

    fn require_explicit_mode(&self) -> Result<()> {
        if self.models.is_closed() {
            Err(Error::unavailable("the server is shutting down"))
        } else if matches!(self.mode, ControlMode::None | ControlMode::Poll) {
            Err(Error::unavailable(
                "clients may load and unload models only with --model-control-mode=explicit or on-demand",
            ))
        } else {
            Ok(())
        }
    }

    fn enqueue(&self, name: &str, action: Action, overrides: Overrides) -> Result<PendingChange> {
        let mut queues = self.calls.queues.lock();
        let queue = queues.get(name);
        let alike =
            queue.into_iter().flatten().filter(|it| it.action.is_load() == action.is_load());
        if alike.map(|it| it.outcome.callers().max(1)).sum::<usize>() >= MAX_CALLS {
            let problem = format!("{MAX_CALLS} such calls are waiting for it; try again later");
            return Err(Error::unavailable(problem));
        }
        // One that has begun may have read the files before this caller changed them.
        let last = queue.and_then(VecDeque::back);
        if let Some(same) = last.filter(|it| it.action == action && it.waiting.is_some()) {
            return Ok(same.outcome.join());
        }
        let place =
            (overrides.byte_size() > 0).then(|| self.calls.sent.enter(overrides.byte_size()));
        let place = place.transpose()?;
        let name = Name::from(name);
        if queue.is_none() {
            if queues.len() >= MAX_MODELS {
                let problem = format!("{MAX_MODELS} models are being changed; try again later");
                return Err(Error::unavailable(problem));
            }
            let repository = self.shared();
            let name = name.clone();
            tasks::spawn("load-calls", move || repository.serve_calls(&name))?;
        }
        let queue = queues.entry(name.clone()).or_default();
        let reason = match action {
            Action::Load(_) => load::replaced(),
            Action::Unload { .. } => load::unloaded(),
        };
        let superseded = queue.iter().filter(|it| it.action.is_load() && it.action != action);
        superseded.for_each(|operation| operation.control.supersede(&reason));
        let outcome = Arc::<Outcome>::default();
        let pending = outcome.join();
        let waiting = Some((overrides, place));
        queue.push_back(Operation { action, waiting, control: Arc::default(), outcome });
        Ok(pending)
    }

    fn serve_calls(&self, name: &Name) {
        const QUEUED: &str = "a model's queue has an operation for as long as its thread runs";
        loop {
            let mut queues = self.calls.queues.lock();
            let operation = queues.get_mut(name).and_then(VecDeque::front_mut).expect(QUEUED);
            let (overrides, _) = operation.waiting.take().unwrap_or_default();
            let action = operation.action;
            let control = Arc::clone(&operation.control);
            drop(queues);
            let run = || self.run_call(name, action, overrides, Arc::clone(&control));
            let result = catch_unwind(AssertUnwindSafe(run))
                .unwrap_or_else(|_| Err(Error::internal("the call panicked")));

            let mut queues = self.calls.queues.lock();
            let queue = queues.get_mut(name).expect(QUEUED);
            let mut ended = vec![(queue.pop_front().expect(QUEUED), result.clone())];
            // After a load that hung, neither its repeats nor other pointless loads get their own wait.
            while result.is_err()
                && control.interruption().is_some()
                && let Some(next) = queue
                    .pop_front_if(|it| it.action == action || it.control.superseded().is_some())
            {
                let result = next.control.superseded().map_or_else(|| result.clone(), Err);
                ended.push((next, result));
            }
            let is_done = queue.is_empty() && queues.remove(name).is_some();
            drop(queues);
            for (operation, result) in ended {
                operation.outcome.set(result.map_err(|error| action.explain(name, error)));
            }
            if is_done {
                return;
            }
        }
    }

    fn run_call(
        &self,
        name: &Name,
        action: Action,
        overrides: Overrides,
        control: Arc<Control>,
    ) -> Result<()> {
        if let Action::Unload { with_steps } = action {
            let steps = self.remove(name);
            if with_steps {
                self.remove_implied(steps);
            }
            return Ok(());
        }
        // The loads that no call began are from the repository's own files.
        if action != Action::Load(None) {
            self.ledger.lock().supersede_loads(name, &load::replaced());
        }
        let _slot = self.calls.slots.take(CONCURRENT_LOADS, || false);
        let load = Load::new(self, name, Cause::Request, None, control);
        let source = overrides.apply(|| load.locate())?;
        self.ledger.lock().implied.remove(name);
        self.load_and_keep(load, Ok(source))
    }
}

impl Action {
    fn is_load(self) -> bool {
        matches!(self, Self::Load(_))
    }

    fn explain(self, name: &str, error: Error) -> Error {
        let verb = if self.is_load() { "load" } else { "unload" };
        error.context(format_args!("cannot {verb} model {}", Quoted(name)))
    }
}

impl Outcome {
    fn callers(&self) -> usize {
        self.state.lock().callers.len()
    }

    fn join(self: &Arc<Self>) -> PendingChange {
        let mut state = self.state.lock();
        state.serial += 1;
        let serial = state.serial;
        state.callers.insert(serial, Waker::noop().clone());
        PendingChange { outcome: Arc::clone(self), serial }
    }

    fn set(&self, result: Result<()>) {
        let mut state = self.state.lock();
        state.result = Some(result);
        let callers = std::mem::take(&mut state.callers);
        drop(state);
        self.has_come.notify_all();
        callers.into_values().for_each(Waker::wake);
    }
}

impl PendingChange {
    fn wait(self) -> Result<()> {
        let mut state = self.outcome.state.lock();
        loop {
            if let Some(result) = state.result.clone() {
                return result;
            }
            self.outcome.has_come.wait(&mut state);
        }
    }
}

impl Future for PendingChange {
    type Output = Result<()>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        let mut state = self.outcome.state.lock();
        if let Some(waker) = state.callers.get_mut(&self.serial) {
            waker.clone_from(context.waker());
        }
        state.result.clone().map_or(Poll::Pending, Poll::Ready)
    }
}

impl Drop for PendingChange {
    fn drop(&mut self) {
        let _waker = self.outcome.state.lock().callers.remove(&self.serial);
    }
}
