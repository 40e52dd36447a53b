//! Load and unload calls. Each model's run in their order on one thread, and a caller that waits holds none.
//!
//! Nothing tells a slow load from a hung one, so a load that a later one makes pointless is set aside
//! after its grace. Its callers succeed with the later load. If that fails, theirs is run again.

use std::{
    collections::{BTreeMap, VecDeque},
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
    thread,
};

use despina_base::threads;
use despina_tensor::{Error, Quoted, Result};
use parking_lot::Mutex;

use super::{
    ControlMode, Overrides, Repository, folder,
    load::{self, CHECK_INTERVAL, Cause, Control, GRACE, Interruption, Load},
    outcome::{Outcome, PendingChange},
    slots::Slots,
};
use crate::{
    Name,
    scheduler::{Backlog, QueueLimits, QueuePermit},
};

/// The most load calls that may wait for one model, and the most unload calls.
const MAX_CALLS: usize = 1024;
/// The most models that may have calls under way.
const MAX_MODELS: usize = 1024;
/// Of those, so many load at once.
const CONCURRENT_LOADS: usize = 32;

const QUEUED: &str = "a model's queue has an operation for as long as its thread runs";

pub(super) struct Calls {
    queues: Mutex<BTreeMap<Name, Queue>>,
    /// Bounds the configs and files of the calls that have not begun.
    sent: Backlog,
    slots: Arc<Slots>,
}

/// One model's.
#[derive(Default)]
struct Queue {
    /// The one that runs is in front.
    operations: VecDeque<Operation>,
    /// The loads that wait for the result of a later one, oldest first.
    set_aside: Vec<Operation>,
    /// How many running loads have been set aside since one succeeded. Each doubles the next one's
    /// grace, so that some load ends however the calls keep coming.
    interruptions: u32,
}

/// What one or more calls have asked for.
struct Operation {
    action: Action,
    overrides: Overrides,
    /// Given up when the operation begins.
    place: Option<QueuePermit>,
    has_begun: bool,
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

    /// Waits until the model's calls have ended, for a load that one of them has replaced.
    pub(super) fn await_calls(&self, name: &Name, check: impl Fn() -> Result<()>) -> Result<()> {
        while self.calls.queues.lock().contains_key(name) {
            check()?;
            thread::sleep(CHECK_INTERVAL);
        }
        Ok(())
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
        let all = queue.into_iter().flat_map(|it| it.operations.iter().chain(&it.set_aside));
        let alike = all.filter(|it| it.action.is_load() == action.is_load());
        if alike.map(|it| it.outcome.callers().max(1)).sum::<usize>() >= MAX_CALLS {
            let problem = format!("{MAX_CALLS} such calls are waiting for it; try again later");
            return Err(Error::unavailable(problem));
        }
        // One that has begun may have read the files before this caller changed them.
        let last = queue.and_then(|it| it.operations.back());
        if let Some(same) = last.filter(|it| it.action == action && !it.has_begun) {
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
            threads::spawn("load-calls", move || repository.serve_calls(&name))?;
        }
        let queue = queues.entry(name.clone()).or_default();
        queue.operations.iter().for_each(|earlier| queue.supersede(earlier, action));
        let outcome = Arc::<Outcome>::default();
        let pending = outcome.join();
        let control = Arc::default();
        let operation = Operation { action, overrides, place, has_begun: false, control, outcome };
        queue.operations.push_back(operation);
        Ok(pending)
    }

    fn serve_calls(&self, name: &Name) {
        loop {
            let mut queues = self.calls.queues.lock();
            let operation = queues.get_mut(name).and_then(|it| it.operations.front_mut());
            let operation = operation.expect(QUEUED);
            operation.has_begun = true;
            operation.place = None;
            let overrides = operation.overrides.clone();
            let action = operation.action;
            let control = Arc::clone(&operation.control);
            drop(queues);
            let run = || self.run_call(name, action, overrides, control);
            let result = catch_unwind(AssertUnwindSafe(run))
                .unwrap_or_else(|_| Err(Error::internal("the call panicked")));

            let mut queues = self.calls.queues.lock();
            let queue = queues.get_mut(name).expect(QUEUED);
            let ended = queue.settle(result);
            let is_done = queue.operations.is_empty() && queues.remove(name).is_some();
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

impl Queue {
    /// Has `operation` given up after its grace, if it is a load that a `later` call makes pointless.
    fn supersede(&self, operation: &Operation, later: Action) {
        let (reason, grace) = match later {
            _ if !operation.action.is_load() || operation.action == later => return,
            Action::Load(_) => (load::replaced(), GRACE * (1 << self.interruptions.min(16))),
            Action::Unload { .. } => (load::unloaded(), GRACE),
        };
        operation.control.supersede(&reason, grace);
    }

    /// Takes the result of the operation that ran, and gives the operations that have ended with it.
    fn settle(&mut self, result: Result<()>) -> Vec<(Operation, Result<()>)> {
        let ran = self.operations.pop_front().expect(QUEUED);
        let action = ran.action;
        let interruption = ran.control.interruption().filter(|_| result.is_err());
        let unload = self.operations.iter().position(|it| !it.action.is_load());
        let mut ended = Vec::new();
        let mut result = result;
        match (interruption, unload) {
            (Some(Interruption::Unwanted), Some(unload)) => {
                if result.as_ref().is_err_and(load::is_replaced) {
                    result = Err(load::unloaded());
                }
                ended.push(ran);
                ended.append(&mut self.set_aside);
                ended.extend(self.operations.drain(..unload));
            }
            (Some(Interruption::Unwanted), None) if !self.operations.is_empty() => {
                self.interruptions += 1;
                self.set_aside.push(ran);
                let before_last = self.operations.len() - 1;
                self.set_aside.extend(self.operations.drain(..before_last));
                return Vec::new();
            }
            // Its repeats would hang as long again.
            (Some(Interruption::TimedOut), _) => {
                ended.push(ran);
                ended.extend(self.set_aside.extract_if(.., |it| it.action == action));
                while let Some(repeat) = self.operations.pop_front_if(|it| it.action == action) {
                    ended.push(repeat);
                }
            }
            _ if result.is_ok() => {
                self.interruptions = 0;
                ended.push(ran);
                ended.append(&mut self.set_aside);
            }
            _ => ended.push(ran),
        }
        if let Some(earlier) = self.set_aside.pop() {
            let again = Operation { control: Arc::default(), ..earlier };
            self.operations.iter().for_each(|later| self.supersede(&again, later.action));
            self.operations.push_front(again);
        }
        ended.into_iter().map(|operation| (operation, result.clone())).collect()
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
