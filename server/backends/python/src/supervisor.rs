//! Restarts an instance's worker process when it dies, and tells the scheduler whether it is up.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    task::Waker,
    time::{Duration, Instant},
};

use despina_base::threads;
use despina_tensor::{Error, Result};
use parking_lot::{Condvar, Mutex};
use serde_json::Value;

use crate::{
    launcher::{InitializeArguments, Launcher},
    process::{ModelServices, WorkerGuard, WorkerProcess},
    snapshot::FileView,
};

/// The wait before a restart doubles from the minimum to the maximum. It is reset once a process
/// has served a batch, or has lived for longer than the maximum.
const MIN_BACKOFF: Duration = Duration::from_millis(50);
const MAX_BACKOFF: Duration = Duration::from_secs(10);
/// After this many restarts in a row have failed, the instance counts as down. Restarts go on, but
/// requests no longer wait for them.
const MAX_FAILED_RESTARTS: u32 = 3;
/// A restart may take this long, or ten times as long as the first start if that is more.
const MIN_RESTART_TIMEOUT: Duration = Duration::from_secs(60);

/// Keeps one instance's worker process running, from a thread of its own.
pub struct InstanceSupervisor {
    launcher: Arc<Launcher>,
    arguments: InitializeArguments,
    restart_timeout: Duration,
    /// The number of the model's instances that are not down. All its supervisors share the count.
    viable_instances: Arc<AtomicUsize>,
    state: Mutex<SupervisorState>,
    state_changed: Condvar,
}

#[derive(Default)]
struct SupervisorState {
    /// The instance's process. A dead process stays here until another has replaced it.
    current: Option<Arc<WorkerProcess>>,
    /// The replacement, while it imports and initialises the model.
    starting: Option<Arc<WorkerProcess>>,
    /// The number of processes that came before `current`.
    incarnation: u64,
    /// The last incarnation that the scheduler has been told of.
    reported_incarnation: u64,
    /// The number of restarts that have failed since the last one that worked.
    failed_restarts: u32,
    last_restart_error: Option<Error>,
    /// Wakes the scheduler when the state changes.
    waker: Option<Waker>,
    is_shutting_down: bool,
    /// Whether the supervisor's thread has finished, and its last process has gone.
    has_shut_down: bool,
}

impl InstanceSupervisor {
    /// Takes over a process whose model has been initialised, which took `startup_time`.
    pub fn start(
        worker: WorkerGuard,
        startup_time: Duration,
        launcher: Arc<Launcher>,
        arguments: InitializeArguments,
        viable_instances: Arc<AtomicUsize>,
    ) -> Result<Arc<Self>> {
        let state = SupervisorState { current: Some(Arc::clone(&worker)), ..Default::default() };
        viable_instances.fetch_add(1, Relaxed);
        let supervisor = Arc::new(Self {
            launcher,
            arguments,
            restart_timeout: MIN_RESTART_TIMEOUT.max(10 * startup_time),
            viable_instances,
            state: Mutex::new(state),
            state_changed: Condvar::new(),
        });
        let this = Arc::clone(&supervisor);
        threads::spawn("python-restart", move || {
            this.supervise(worker);
            this.update(|state| {
                // The model's other instances may go on without this one.
                if !state.is_down() {
                    this.viable_instances.fetch_sub(1, Relaxed);
                }
                state.has_shut_down = true;
                state.current = None;
                state.starting = None;
            });
        })?;
        Ok(supervisor)
    }

    /// Replaces the process each time that it dies. Returns once the instance is shutting down.
    fn supervise(&self, mut worker: WorkerGuard) {
        let model = &self.launcher.services.model_name;
        let mut backoff = MIN_BACKOFF;
        loop {
            let started_at = Instant::now();
            let mut error = worker.wait_for_exit();
            if worker.has_served() || started_at.elapsed() > MAX_BACKOFF {
                backoff = MIN_BACKOFF;
            }
            worker = loop {
                let mut state = self.state.lock();
                if !state.is_shutting_down && !self.launcher.cancellation.is_cancelled() {
                    tracing::error!("model '{model}': {error}; starting another in {backoff:?}");
                }
                let is_wanted = |state: &mut SupervisorState| !state.is_shutting_down;
                self.state_changed.wait_while_for(&mut state, is_wanted, backoff);
                if state.is_shutting_down {
                    return;
                }
                drop(state);
                backoff = MAX_BACKOFF.min(2 * backoff);
                match self.restart() {
                    Ok(replacement) => break replacement,
                    Err(restart_error) => error = restart_error,
                }
                self.record_failed_restart(&error);
            };
            tracing::info!("model '{model}' has a new Python process");
            self.record_restart();
        }
    }

    fn record_failed_restart(&self, error: &Error) {
        self.update(|state| {
            state.last_restart_error = Some(error.clone());
            state.starting = None;
            state.failed_restarts += 1;
            if state.failed_restarts == MAX_FAILED_RESTARTS {
                self.viable_instances.fetch_sub(1, Relaxed);
            }
        });
    }

    fn record_restart(&self) {
        self.update(|state| {
            if state.is_down() {
                self.viable_instances.fetch_add(1, Relaxed);
            }
            state.current = state.starting.take();
            state.failed_restarts = 0;
            state.last_restart_error = None;
            state.incarnation += 1;
        });
    }

    /// Starts a process on the model's files as they were when it was loaded.
    fn restart(&self) -> Result<WorkerGuard> {
        let view = self.launcher.view_for_restart()?;
        let worker = self.start_process(view)?;
        // A file may have changed while the process was reading it.
        if self.launcher.view_for_restart()? == view {
            return Ok(worker);
        }
        drop(worker);
        self.start_process(FileView::Snapshot)
    }

    fn start_process(&self, view: FileView) -> Result<WorkerGuard> {
        let worker = self.launcher.spawn()?;
        let timeout = Some(self.restart_timeout);
        let mut state = self.state.lock();
        if state.is_shutting_down {
            return Err(Error::unavailable("the model is being unloaded"));
        }
        state.starting = Some(Arc::clone(&worker));
        drop(state);
        worker.boot()?;
        self.launcher.import_model(&worker, view, timeout)?;
        self.launcher.initialize::<Value>(&worker, &self.arguments, view, timeout)?;
        Ok(worker)
    }

    /// Changes the state, and then wakes the threads and the scheduler that wait for a change.
    fn update(&self, change: impl FnOnce(&mut SupervisorState)) {
        let mut state = self.state.lock();
        change(&mut state);
        let waker = state.waker.take();
        drop(state);
        self.state_changed.notify_all();
        if let Some(waker) = waker {
            waker.wake();
        }
    }

    /// Returns whether a batch would be run, or else failed, without a wait.
    ///
    /// An instance that is down takes batches, only to fail them, if no other instance could run
    /// them: either all are down, or the batches are steps of this instance's sequences.
    pub fn poll_ready(&self, waker: &Waker, max_open_requests: usize, is_stateful: bool) -> bool {
        let mut state = self.state.lock();
        if !state.waker.as_ref().is_some_and(|known| known.will_wake(waker)) {
            state.waker = Some(waker.clone());
        }
        match state.live_process() {
            Some(process) => process.open_requests.poll_room(max_open_requests, waker),
            None => state.is_down() && (is_stateful || self.viable_instances.load(Relaxed) == 0),
        }
    }

    /// Returns the process for the next batch, after waiting for a restart that may still work.
    ///
    /// For a stateful model, it fails if the process is newer than the scheduler knows, since that
    /// process lacks the state of the batch's sequences.
    pub fn wait_for_process(&self, is_stateful: bool) -> Result<Arc<WorkerProcess>> {
        let mut state = self.state.lock();
        self.state_changed
            .wait_while(&mut state, |state| state.live_process().is_none() && !state.is_down());
        if is_stateful && state.incarnation > state.reported_incarnation {
            return Err(Error::internal(
                "its Python process ended, and the sequence's state with it",
            ));
        }
        match &state.current {
            // If the process has died since the wait, the command that it is sent will fail.
            Some(process) if !state.is_down() => Ok(Arc::clone(process)),
            _ => Err(Error::unavailable(state.restart_problem().unwrap_or_default())),
        }
    }

    /// Returns the incarnation of the process that will run the next batch, for the scheduler.
    pub fn report_incarnation(&self) -> u64 {
        let mut state = self.state.lock();
        let awaits_restart = state.live_process().is_none();
        state.reported_incarnation = state.incarnation + u64::from(awaits_restart);
        state.reported_incarnation
    }

    pub fn is_shutting_down(&self) -> bool {
        self.state.lock().is_shutting_down
    }

    /// Returns whether this instance comes from the load of a model that `services` belongs to.
    pub fn uses(&self, services: &Arc<ModelServices>) -> bool {
        Arc::ptr_eq(&self.launcher.services, services)
    }

    /// Returns why the instance is not ready, or `None` if it is ready.
    pub fn problem(&self) -> Option<String> {
        let state = self.state.lock();
        state.restart_problem().or_else(|| state.current.as_ref()?.problem())
    }

    /// Lets the model answer its open requests, finalises it, and waits until its process has gone.
    pub fn shut_down(&self) {
        let mut state = self.state.lock();
        state.is_shutting_down = true;
        if let Some(starting) = &state.starting {
            starting.kill(None);
        }
        let process = state.live_process().cloned();
        drop(state);
        self.state_changed.notify_all();
        if let Some(process) = process {
            self.finalize(&process);
        }
        self.state_changed.wait_while(&mut self.state.lock(), |state| !state.has_shut_down);
    }

    fn finalize(&self, process: &WorkerProcess) {
        while process.is_alive() && process.open_requests.has_waiting_caller() {
            process.wait_for_exit_within(Duration::from_millis(10));
        }
        let timeout = self.launcher.finalize_timeout;
        let started_at = Instant::now();
        let no_arguments = [(); 0];
        match process.run_command::<()>("finalize", no_arguments, Some(timeout)) {
            Ok(()) => process.wait_for_exit_within(timeout.saturating_sub(started_at.elapsed())),
            Err(error) => {
                let model = &self.launcher.services.model_name;
                tracing::warn!("model '{model}' did not finalize: {error}");
            }
        }
        process.kill(None);
    }
}

impl SupervisorState {
    fn live_process(&self) -> Option<&Arc<WorkerProcess>> {
        self.current.as_ref().filter(|process| process.is_alive())
    }

    fn is_down(&self) -> bool {
        self.failed_restarts >= MAX_FAILED_RESTARTS
    }

    fn restart_problem(&self) -> Option<String> {
        let error = self.last_restart_error.as_ref()?;
        Some(format!("its Python process cannot be restarted: {error}"))
    }
}
