//! Clients' load and unload calls.
//!
//! Each model with calls has a queue, and a thread that runs them in their order. A caller that waits
//! holds no thread. Identical calls that arrive before their turn share one operation.
//!
//! Nothing tells a slow load from a hung one. So when a later load call makes a running load
//! pointless, the running one is given up after its grace period, and is *deferred*: its callers
//! succeed if the later load does. If the later load fails, the deferred one is run again.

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
    ControlMode, Overrides, Repository,
    active_load::{
        self, ActiveLoad, CHECK_INTERVAL, GRACE_PERIOD, Interruption, LoadCause, LoadControl,
    },
    folder,
    load_permits::LoadPermits,
    pending_change::{PendingChange, SharedResult},
};
use crate::{
    Name,
    scheduler::{QueueLimits, QueuePermit, QueueQuota},
};

/// The most load calls that may wait for one model. As many unload calls may wait besides.
const MAX_CALLS: usize = 1024;
/// The most models that may have calls under way.
const MAX_MODELS: usize = 1024;
/// The number of those models that may load at once.
const CONCURRENT_LOADS: usize = 32;

const QUEUE_INVARIANT: &str = "a model's queue has an operation for as long as its thread runs";

/// The load and unload calls that have not ended.
pub(super) struct LoadCalls {
    queues: Mutex<BTreeMap<Name, OperationQueue>>,
    /// Bounds the memory of the configs and files that came with calls that have not begun.
    overrides_backlog: QueueQuota,
    permits: Arc<LoadPermits>,
}

/// The operations of one model.
#[derive(Default)]
struct OperationQueue {
    /// The running operation is at the front.
    operations: VecDeque<ControlOperation>,
    /// The loads that wait for the result of a later one, oldest first.
    deferred: Vec<ControlOperation>,
    /// The number of running loads that have been deferred since an operation succeeded. Each doubles
    /// the next one's grace period, so that some load ends even if calls keep coming.
    deferrals: u32,
}

/// A load or an unload that one or more calls have asked for.
struct ControlOperation {
    action: ControlAction,
    overrides: Overrides,
    /// The overrides' share of the backlog, which is released when the operation begins.
    backlog_permit: Option<QueuePermit>,
    has_begun: bool,
    control: Arc<LoadControl>,
    result: Arc<SharedResult>,
}

/// What a call asks for. Two calls with equal actions have the same effect.
#[derive(Clone, Copy, PartialEq)]
enum ControlAction {
    Load {
        /// A digest of the config and files that the call sent, if it sent any.
        overrides_digest: Option<blake3::Hash>,
    },
    Unload {
        with_steps: bool,
    },
}

impl LoadCalls {
    pub fn new(limits: QueueLimits) -> Self {
        let overrides_backlog = QueueQuota::new(QueueLimits { requests: usize::MAX, ..limits });
        Self { queues: Mutex::default(), overrides_backlog, permits: Arc::default() }
    }
}

impl Repository {
    /// Loads a model, or reloads the parts of it that have changed. After a failure, the versions that
    /// were being served go on serving.
    pub fn load(&self, name: &str, overrides: Overrides) -> Result<()> {
        self.begin_load(name, overrides)?.wait()
    }

    /// Unloads a model. Requests that it has accepted still finish, and this does not wait for them.
    ///
    /// `with_steps` also unloads the models that were loaded only as steps of this ensemble.
    pub fn unload(&self, name: &str, with_steps: bool) -> Result<()> {
        self.begin_unload(name, with_steps)?.wait()
    }

    /// Begins a [load](Self::load) without waiting. The only slow work here is hashing the overrides.
    pub fn begin_load(&self, name: &str, overrides: Overrides) -> Result<PendingChange> {
        self.check_calls_allowed()?;
        let action = ControlAction::Load { overrides_digest: overrides.digest() };
        let pending = folder::check_name(name).and_then(|()| self.enqueue(name, action, overrides));
        pending.map_err(|error| action.add_context(name, error))
    }

    /// Begins an [unload](Self::unload) without waiting.
    pub fn begin_unload(&self, name: &str, with_steps: bool) -> Result<PendingChange> {
        self.check_calls_allowed()?;
        let action = ControlAction::Unload { with_steps };
        let pending = self.enqueue(name, action, Overrides::default());
        pending.map_err(|error| action.add_context(name, error))
    }

    /// Waits until a model's calls have ended, or until `check` fails. This is for a load that one of
    /// those calls has replaced.
    pub(super) fn wait_for_calls(&self, name: &Name, check: impl Fn() -> Result<()>) -> Result<()> {
        while self.load_calls.queues.lock().contains_key(name) {
            check()?;
            thread::sleep(CHECK_INTERVAL);
        }
        Ok(())
    }

    fn check_calls_allowed(&self) -> Result<()> {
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

    /// Adds a call to its model's queue, and starts that queue's thread if there is none.
    fn enqueue(
        &self,
        name: &str,
        action: ControlAction,
        overrides: Overrides,
    ) -> Result<PendingChange> {
        let mut queues = self.load_calls.queues.lock();
        if let Some(queue) = queues.get(name) {
            if queue.count_calls_like(action) >= MAX_CALLS {
                let problem = format!("{MAX_CALLS} such calls are waiting for it; try again later");
                return Err(Error::unavailable(problem));
            }
            // An operation that has begun may have read the files before this caller changed them.
            if let Some(last) = queue.operations.back()
                && last.action == action
                && !last.has_begun
            {
                return Ok(last.result.add_caller());
            }
        }
        let backlog_permit = match overrides.byte_size() {
            0 => None,
            byte_size => Some(self.load_calls.overrides_backlog.enter(byte_size)?),
        };
        let name = Name::from(name);
        if !queues.contains_key(&name) {
            if queues.len() >= MAX_MODELS {
                let problem = format!("{MAX_MODELS} models are being changed; try again later");
                return Err(Error::unavailable(problem));
            }
            let repository = self.shared();
            let name = name.clone();
            threads::spawn("load-calls", move || repository.run_operations(&name))?;
        }
        let queue = queues.entry(name).or_default();
        for earlier in &queue.operations {
            queue.supersede(earlier, action);
        }
        let result = Arc::<SharedResult>::default();
        let pending = result.add_caller();
        queue.operations.push_back(ControlOperation {
            action,
            overrides,
            backlog_permit,
            has_begun: false,
            control: Arc::default(),
            result,
        });
        Ok(pending)
    }

    /// Runs a model's operations until its queue is empty, and then removes the queue.
    fn run_operations(&self, name: &Name) {
        loop {
            let mut queues = self.load_calls.queues.lock();
            let operation = queues.get_mut(name).and_then(|queue| queue.operations.front_mut());
            let operation = operation.expect(QUEUE_INVARIANT);
            operation.has_begun = true;
            operation.backlog_permit = None;
            let overrides = operation.overrides.clone();
            let action = operation.action;
            let control = Arc::clone(&operation.control);
            drop(queues);

            let run = || self.run_operation(name, action, overrides, control);
            let result = catch_unwind(AssertUnwindSafe(run))
                .unwrap_or_else(|_| Err(Error::internal("the call panicked")));

            let mut queues = self.load_calls.queues.lock();
            let queue = queues.get_mut(name).expect(QUEUE_INVARIANT);
            let (ended, result) = queue.finish_running(result);
            let is_empty = queue.operations.is_empty();
            if is_empty {
                queues.remove(name);
            }
            drop(queues);
            let result = result.map_err(|error| action.add_context(name, error));
            for operation in ended {
                operation.result.set(result.clone());
            }
            if is_empty {
                return;
            }
        }
    }

    fn run_operation(
        &self,
        name: &Name,
        action: ControlAction,
        overrides: Overrides,
        control: Arc<LoadControl>,
    ) -> Result<()> {
        match action {
            ControlAction::Unload { with_steps } => {
                let steps = self.remove_model(name);
                if with_steps {
                    self.remove_unneeded_steps(steps);
                }
                Ok(())
            }
            ControlAction::Load { overrides_digest } => {
                // Loads with other causes read the repository's own files, which overrides replace.
                if overrides_digest.is_some() {
                    self.state.lock().supersede_loads(name, &active_load::replaced());
                }
                let _permit = self.load_calls.permits.acquire(CONCURRENT_LOADS, || false);
                let load = ActiveLoad::new(self, name, LoadCause::LoadCall, None, control);
                let source = overrides.apply(|| load.locate())?;
                self.state.lock().loaded_only_as_steps.remove(name);
                self.load_and_pin(load, Ok(source))
            }
        }
    }
}

impl OperationQueue {
    /// Counts the waiting load calls if `action` is a load, and otherwise the waiting unload calls.
    /// An operation whose callers have all gone still counts as one.
    fn count_calls_like(&self, action: ControlAction) -> usize {
        self.operations
            .iter()
            .chain(&self.deferred)
            .filter(|operation| operation.action.is_load() == action.is_load())
            .map(|operation| operation.result.caller_count().max(1))
            .sum()
    }

    /// Has `operation` given up after its grace period, if it is a load that a `later` call makes
    /// pointless.
    fn supersede(&self, operation: &ControlOperation, later: ControlAction) {
        if !operation.action.is_load() || operation.action == later {
            return;
        }
        if later.is_load() {
            let grace_period = GRACE_PERIOD * (1 << self.deferrals.min(16));
            operation.control.supersede(&active_load::replaced(), grace_period);
        } else {
            operation.control.supersede(&active_load::unloaded(), GRACE_PERIOD);
        }
    }

    /// Takes the result of the running operation. Returns the operations that end now, and the result
    /// that all their callers get.
    fn finish_running(&mut self, mut result: Result<()>) -> (Vec<ControlOperation>, Result<()>) {
        let finished = self.operations.pop_front().expect(QUEUE_INVARIANT);
        let action = finished.action;
        let interruption = if result.is_err() { finished.control.interruption() } else { None };
        let next_unload = self.operations.iter().position(|operation| !operation.action.is_load());
        let mut ended = Vec::new();
        match (interruption, next_unload) {
            // An unload is waiting, so every load before it ends with this one.
            (Some(Interruption::Unwanted), Some(next_unload)) => {
                if result.as_ref().is_err_and(active_load::is_replaced) {
                    result = Err(active_load::unloaded());
                }
                ended.push(finished);
                ended.append(&mut self.deferred);
                ended.extend(self.operations.drain(..next_unload));
            }
            // Later loads are waiting. Only the last one runs, and the others wait for its result.
            (Some(Interruption::Unwanted), None) if !self.operations.is_empty() => {
                self.deferrals += 1;
                self.deferred.push(finished);
                let last = self.operations.len() - 1;
                self.deferred.extend(self.operations.drain(..last));
                return (Vec::new(), result);
            }
            // Identical loads end too, because they would hang just as long.
            (Some(Interruption::TimedOut), _) => {
                let is_repeat = |operation: &mut ControlOperation| operation.action == action;
                ended.push(finished);
                ended.extend(self.deferred.extract_if(.., is_repeat));
                while let Some(repeat) = self.operations.pop_front_if(is_repeat) {
                    ended.push(repeat);
                }
            }
            _ if result.is_ok() => {
                self.deferrals = 0;
                ended.push(finished);
                ended.append(&mut self.deferred);
            }
            _ => ended.push(finished),
        }
        self.retry_newest_deferred();
        (ended, result)
    }

    /// Puts the newest deferred load at the front of the queue, since the load that replaced it failed.
    fn retry_newest_deferred(&mut self) {
        let Some(deferred) = self.deferred.pop() else { return };
        let retry = ControlOperation { control: Arc::default(), ..deferred };
        for later in &self.operations {
            self.supersede(&retry, later.action);
        }
        self.operations.push_front(retry);
    }
}

impl ControlAction {
    fn is_load(self) -> bool {
        matches!(self, Self::Load { .. })
    }

    fn add_context(self, name: &str, error: Error) -> Error {
        let verb = if self.is_load() { "load" } else { "unload" };
        error.context(format_args!("cannot {verb} model {}", Quoted(name)))
    }
}
