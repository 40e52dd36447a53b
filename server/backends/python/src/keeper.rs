//! Keeps one instance's process running, and says whether it is.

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
    plan::Launcher,
    process::{Child, Process},
    snapshot::View,
};

/// The wait before a restart doubles from the first to the second, until a process has served a
/// batch or has lived for the second.
const BACK_OFF: [Duration; 2] = [Duration::from_millis(50), Duration::from_secs(10)];
/// After this many starts in a row have failed, requests no longer wait for the next.
const PATIENT_STARTS: u32 = 3;
/// A restart may take this long, or ten times as long as the first start.
const RESTART_LIMIT: Duration = Duration::from_secs(60);

pub struct Keeper {
    launcher: Arc<Launcher>,
    /// For `initialize`.
    arguments: Value,
    restart_limit: Duration,
    /// How many of the model's instances are up, or expected back.
    hopeful: Arc<AtomicUsize>,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    /// It may be dead, until another has taken its place.
    current: Option<Arc<Process>>,
    /// One that is on its way.
    starting: Option<Arc<Process>>,
    /// How many processes came before `current`.
    incarnation: u64,
    /// The last one that the scheduler has been told of.
    reported_incarnation: u64,
    failed_starts: u32,
    last_failure: Option<Error>,
    waker: Option<Waker>,
    is_closing: bool,
    is_closed: bool,
}

impl Keeper {
    /// Takes a process whose model has been initialised, which `took` that long.
    pub fn start(
        child: Child,
        took: Duration,
        launcher: Arc<Launcher>,
        arguments: Value,
        hopeful: Arc<AtomicUsize>,
    ) -> Result<Arc<Self>> {
        let state = Mutex::new(State { current: Some(Arc::clone(&child)), ..State::default() });
        let restart_limit = RESTART_LIMIT.max(10 * took);
        hopeful.fetch_add(1, Relaxed);
        let keeper = Arc::new(Self {
            launcher,
            arguments,
            restart_limit,
            hopeful,
            state,
            changed: Condvar::new(),
        });
        let own = Arc::clone(&keeper);
        threads::spawn("python-keeper", move || {
            own.keep(child);
            own.update(|state| {
                // The model's other instances may go on without this one.
                own.hopeful.fetch_sub(usize::from(state.failed_starts < PATIENT_STARTS), Relaxed);
                (state.is_closed, state.current, state.starting) = (true, None, None)
            });
        })?;
        Ok(keeper)
    }

    fn keep(&self, mut child: Child) -> Option<()> {
        let (model, mut pause) = (&self.launcher.services.model, BACK_OFF[0]);
        loop {
            let (began, mut error) = (Instant::now(), child.wait());
            if child.has_served.load(Relaxed) || began.elapsed() > BACK_OFF[1] {
                pause = BACK_OFF[0];
            }
            child = loop {
                let mut state = self.state.lock();
                if !state.is_closing && !self.launcher.cancellation.is_cancelled() {
                    tracing::error!("model '{model}': {error}; starting another in {pause:?}");
                }
                self.changed.wait_while_for(&mut state, |state| !state.is_closing, pause);
                (!state.is_closing).then_some(())?;
                drop(state);
                pause = BACK_OFF[1].min(2 * pause);
                match self.restart() {
                    Ok(child) => break child,
                    Err(failure) => error = failure,
                }
                self.update(|state| {
                    (state.last_failure, state.starting) = (Some(error.clone()), None);
                    state.failed_starts += 1;
                    self.hopeful
                        .fetch_sub(usize::from(state.failed_starts == PATIENT_STARTS), Relaxed);
                });
            };
            tracing::info!("model '{model}' has a new Python process");
            self.update(|state| {
                self.hopeful.fetch_add(usize::from(state.failed_starts >= PATIENT_STARTS), Relaxed);
                (state.current, state.failed_starts, state.last_failure) =
                    (state.starting.take(), 0, None);
                state.incarnation += 1;
            });
        }
    }

    fn restart(&self) -> Result<Child> {
        let view = self.launcher.view()?;
        let child = self.start_process(view)?;
        // A file may have changed while the process was reading it.
        if self.launcher.view()? == view {
            return Ok(child);
        }
        drop(child);
        self.start_process(View::Copy)
    }

    fn start_process(&self, view: View) -> Result<Child> {
        let child = self.launcher.spawn()?;
        let limit = Some(self.restart_limit);
        let mut state = self.state.lock();
        if state.is_closing {
            return Err(Error::unavailable("the model is being unloaded"));
        }
        state.starting = Some(Arc::clone(&child));
        drop(state);
        child.boot()?;
        self.launcher.import(&child, view, limit)?;
        self.launcher.initialize::<Value>(&child, &self.arguments, view, limit).map(|_| child)
    }

    fn update(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.state.lock();
        change(&mut state);
        let waker = state.waker.take();
        drop(state);
        self.changed.notify_all();
        waker.into_iter().for_each(Waker::wake);
    }

    /// Whether a batch would be run, or else failed, at once. It is failed only if no instance is
    /// expected back, or with `is_pinned`, if this one is not.
    pub fn poll_ready(&self, waker: &Waker, max_open: usize, is_pinned: bool) -> bool {
        let mut state = self.state.lock();
        if !state.waker.as_ref().is_some_and(|it| it.will_wake(waker)) {
            state.waker = Some(waker.clone());
        }
        match state.alive() {
            Some(process) => process.open.has_room(max_open, waker),
            None => {
                state.failed_starts >= PATIENT_STARTS
                    && (is_pinned || self.hopeful.load(Relaxed) == 0)
            }
        }
    }

    /// Waits for a restart that is still expected to work. With `is_pinned`, it gives only the process
    /// that the scheduler knows of, since a later one lacks the state of the batch's sequences.
    pub fn process(&self, is_pinned: bool) -> Result<Arc<Process>> {
        let mut state = self.state.lock();
        self.changed
            .wait_while(&mut state, |it| it.alive().is_none() && it.failed_starts < PATIENT_STARTS);
        if is_pinned && state.incarnation > state.reported_incarnation {
            return Err(Error::internal(
                "its Python process ended, and the sequence's state with it",
            ));
        }
        let failure = || Error::unavailable(state.failure().unwrap_or_default());
        // If it has died since, asking it says so.
        state.current.clone().filter(|_| state.failed_starts < PATIENT_STARTS).ok_or_else(failure)
    }

    /// That of the process which is to run the next batch.
    pub fn incarnation(&self) -> u64 {
        let mut state = self.state.lock();
        state.reported_incarnation = state.incarnation + u64::from(state.alive().is_none());
        state.reported_incarnation
    }

    pub fn is_closing(&self) -> bool {
        self.state.lock().is_closing
    }

    pub fn has_services(&self, services: &Arc<crate::process::Services>) -> bool {
        Arc::ptr_eq(&self.launcher.services, services)
    }

    pub fn problem(&self) -> Option<String> {
        let state = self.state.lock();
        state.failure().or_else(|| state.current.as_ref()?.problem())
    }

    /// Lets the model answer what it still holds, finalises it, and waits until its process has gone.
    pub fn close(&self) {
        let mut state = self.state.lock();
        state.is_closing = true;
        state.starting.iter().for_each(|process| process.kill(None));
        let process = state.alive().cloned();
        drop(state);
        self.changed.notify_all();
        if let Some(process) = process {
            while process.is_alive() && process.open.is_awaited() {
                process.wait_for(Duration::from_millis(10));
            }
            let limit = self.launcher.finalize_limit;
            let began = Instant::now();
            match process.call::<()>("finalize", [(); 0], Some(limit)) {
                Ok(()) => process.wait_for(limit.saturating_sub(began.elapsed())),
                Err(error) => tracing::warn!(
                    "model '{}' did not finalize: {error}",
                    self.launcher.services.model
                ),
            }
            process.kill(None);
        }
        self.changed.wait_while(&mut self.state.lock(), |state| !state.is_closed);
    }
}

impl State {
    fn alive(&self) -> Option<&Arc<Process>> {
        self.current.as_ref().filter(|process| process.is_alive())
    }

    fn failure(&self) -> Option<String> {
        self.last_failure
            .as_ref()
            .map(|error| format!("its Python process cannot be restarted: {error}"))
    }
}
