//! One load of one model while it is under way, and the reasons for which it is given up.
//!
//! Whatever waits during a load calls [`ActiveLoad::check`] every [`CHECK_INTERVAL`], and stops
//! waiting if that fails.

use std::{
    borrow::Cow,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use despina_tensor::{Error, Result};
use parking_lot::Mutex;

use super::{
    Repository, change_monitor::ChangeMonitor, roots::ModelLocations, source::ModelSource,
};
use crate::{Name, stopping::shutting_down};

pub(super) const CHECK_INTERVAL: Duration = Duration::from_millis(50);

/// A load that a later call has made pointless may still run until it is this old. Quick loads that
/// overlap therefore all run, in their order.
pub(super) const GRACE_PERIOD: Duration = Duration::from_secs(3);

/// What began a load.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum LoadCause {
    StartUp,
    Poll,
    /// A client made a load call.
    LoadCall,
    /// An inference request named a model that is not served, and models load on demand.
    OnDemand,
}

/// Why a load was given up.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Interruption {
    TimedOut,
    FilesChanged,
    /// The model was unloaded or replaced, its ensemble's load was given up, or the server is stopping.
    Unwanted,
}

/// A load that is under way. The repository's state lists it until it is dropped.
pub(super) struct ActiveLoad<'a> {
    repository: &'a Repository,
    pub name: &'a Name,
    pub cause: LoadCause,
    /// The load of the ensemble that waits for this one.
    pub parent: Option<&'a ActiveLoad<'a>>,
    /// The load's position in the order in which loads began. A step has its ensemble's rank.
    pub rank: u64,
    /// The models that may be loaded, if the caller has just scanned the repositories.
    scanned: Option<&'a ModelLocations>,
    began: Instant,
    control: Arc<LoadControl>,
}

/// The part of a load that other threads can reach, in order to end it.
#[derive(Default)]
pub(super) struct LoadControl(Mutex<ControlState>);

#[derive(Default)]
struct ControlState {
    /// Why a later call has made the load pointless, and the age at which the load is given up.
    superseded: Option<(Error, Duration)>,
    /// Why the load has been given up, once [`ActiveLoad::check`] has found that it is.
    interruption: Option<(Interruption, Error)>,
    monitor: Option<Arc<ChangeMonitor>>,
}

impl<'a> ActiveLoad<'a> {
    pub fn new(
        repository: &'a Repository,
        name: &'a Name,
        cause: LoadCause,
        scanned: Option<&'a ModelLocations>,
        control: Arc<LoadControl>,
    ) -> Self {
        static NEXT_RANK: AtomicU64 = AtomicU64::new(0);
        let rank = NEXT_RANK.fetch_add(1, Relaxed);
        repository.state.lock().add_load(name, &control);
        let began = Instant::now();
        Self { repository, name, cause, parent: None, rank, scanned, began, control }
    }

    /// Begins the load of one of this ensemble's steps.
    pub fn begin_step<'b>(&'b self, name: &'b Name) -> ActiveLoad<'b> {
        let mut step =
            ActiveLoad::new(self.repository, name, self.cause, self.scanned, Arc::default());
        step.parent = Some(self);
        step.rank = self.rank;
        step
    }

    /// Returns this load, and then the loads of the ensembles that wait for it, innermost first.
    pub fn ancestors(&self) -> impl Iterator<Item = &ActiveLoad<'a>> {
        std::iter::successors(Some(self), |load| load.parent)
    }

    /// Returns whether the repositories have a model of this name that this load may use as a step.
    pub fn can_find(&self, name: &Name) -> Result<bool> {
        match self.scanned {
            Some(scanned) => Ok(scanned.contains_key(name)),
            None => Ok(!self.repository.roots.find(name)?.is_empty()),
        }
    }

    /// Finds the model's source. If the model is in a bucket and has changed, this downloads it.
    pub fn locate(&self) -> Result<ModelSource> {
        let roots = &self.repository.roots;
        let locations = match self.scanned {
            Some(scanned) if scanned.contains_key(self.name) => Cow::Borrowed(scanned),
            _ => Cow::Owned(roots.find_or_scan(self.name)?),
        };
        if !roots.is_in_bucket(self.name, &locations) {
            return roots.locate(self.name, &locations);
        }
        // A download may hang, so it runs on a thread that can be left behind.
        let name = self.name.clone();
        let locations = ModelLocations::from([(name.clone(), locations[self.name].clone())]);
        let repository = self.repository.shared();
        self.repository.loader.run(self, move |_| repository.roots.locate(&name, &locations))?
    }

    /// From now on, gives up the load if `monitor` finds a change. A change that an earlier monitor
    /// found no longer counts.
    pub fn set_monitor(&self, monitor: Option<ChangeMonitor>) {
        let mut state = self.control.0.lock();
        state.monitor = monitor.map(Arc::new);
        if matches!(state.interruption, Some((Interruption::FilesChanged, _))) {
            state.interruption = None;
        }
    }

    /// Fails once the load has been given up.
    pub fn check(&self) -> Result<()> {
        if let Some((_, reason)) = &self.control.0.lock().interruption {
            return Err(reason.clone());
        }
        let Some((interruption, reason)) = self.find_interruption() else { return Ok(()) };
        self.control.0.lock().interruption = Some((interruption, reason.clone()));
        Err(reason)
    }

    /// Returns why [`Self::check`] has failed, if it has.
    pub fn interruption(&self) -> Option<Interruption> {
        self.control.interruption()
    }

    fn find_interruption(&self) -> Option<(Interruption, Error)> {
        let age = self.began.elapsed();
        if let Some(limit) = self.repository.loader.time_limit
            && age > limit
        {
            let problem = format!(
                "the load did not end in {limit:?}, and was given up; if it needs longer, raise --model-load-timeout-secs"
            );
            return Some((Interruption::TimedOut, Error::unavailable(problem)));
        }
        if let Some(reason) = self.why_unwanted().or_else(|| self.control.superseded_at(age)) {
            return Some((Interruption::Unwanted, reason));
        }
        let monitor = self.control.0.lock().monitor.clone()?;
        let problem =
            "its files changed while it was being loaded; load the model once they are complete";
        monitor.poll().then(|| (Interruption::FilesChanged, Error::unavailable(problem)))
    }

    /// Returns an error if the load of this step's ensemble was given up, or if the server is stopping.
    fn why_unwanted(&self) -> Option<Error> {
        let Some(parent) = self.parent else {
            // A model that is finishing a request may still need this one.
            let is_unwanted = self.repository.models.is_closed()
                && !self.repository.waiting_requests.has_model_caller(self.name);
            return is_unwanted.then(shutting_down);
        };
        let reason = parent.check().err()?;
        // The message names only the outermost ensemble.
        if parent.parent.is_none() {
            Some(reason.context(format_args!("as a step of '{}'", parent.name)))
        } else {
            Some(reason)
        }
    }
}

impl Drop for ActiveLoad<'_> {
    fn drop(&mut self) {
        self.repository.state.lock().remove_load(self.name, &self.control);
        self.repository.state_changed.notify_all();
    }
}

impl LoadControl {
    /// Gives up the load once it is older than `grace_period`. Of several such periods, the shortest
    /// applies.
    pub fn supersede(&self, reason: &Error, grace_period: Duration) {
        let mut state = self.0.lock();
        if state.superseded.as_ref().is_none_or(|(_, earlier)| grace_period <= *earlier) {
            state.superseded = Some((reason.clone(), grace_period));
        }
    }

    /// Returns why the load was superseded, if its grace period is over at this age.
    fn superseded_at(&self, age: Duration) -> Option<Error> {
        let (reason, grace_period) = self.0.lock().superseded.clone()?;
        (age > grace_period).then_some(reason)
    }

    pub fn interruption(&self) -> Option<Interruption> {
        self.0.lock().interruption.as_ref().map(|(interruption, _)| *interruption)
    }
}

/// Returns the error of a load that a later load call has superseded.
pub(super) fn replaced() -> Error {
    Error::unavailable("a later load call has replaced this load")
}

/// Returns whether a load was itself replaced. The error of a step whose ensemble's load was replaced
/// has that ensemble as its context, and so does not count.
pub(super) fn is_replaced(error: &Error) -> bool {
    *error == replaced()
}

/// Returns the error of a load that an unload has superseded.
pub(super) fn unloaded() -> Error {
    Error::unavailable("it was unloaded before its load had ended")
}
