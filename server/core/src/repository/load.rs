//! One load of one model while it is under way, and the reasons for which it is given up.
//!
//! Whatever waits during a load calls [`Load::check`] every [`CHECK_INTERVAL`], and stops if that fails.

use std::{
    borrow::Cow,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use despina_base::threads;
use despina_tensor::{Error, Result};
use parking_lot::Mutex;

use super::{Repository, loader::Source, roots::Found};
use crate::{Name, stopping::shutting_down};

pub(super) const CHECK_INTERVAL: Duration = Duration::from_millis(50);
/// A load that another call makes pointless may still run until it is this old. So quick loads that
/// overlap all run, in their order.
pub(super) const GRACE: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Cause {
    StartUp,
    Poll,
    /// A load call.
    Request,
    /// A request for a model that is not served, where models load on demand.
    Demand,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Interruption {
    TimedOut,
    FilesChanged,
    /// The model was unloaded or replaced, its ensemble's load was given up, or the server is stopping.
    Unwanted,
}

/// The ledger lists it until it is dropped.
pub(super) struct Load<'a> {
    repository: &'a Repository,
    pub name: &'a Name,
    pub cause: Cause,
    /// The load of the ensemble that waits for this one.
    pub parent: Option<&'a Load<'a>>,
    /// Lower for a load that began earlier. A step has its ensemble's.
    pub rank: u64,
    /// The models that may be loaded, if the repositories have just been listed.
    listed: Option<&'a Found>,
    began: Instant,
    control: Arc<Control>,
}

/// The part of a load that other threads reach.
#[derive(Default)]
pub(super) struct Control(Mutex<State>);

#[derive(Default)]
struct State {
    /// Why a later call has made the load pointless, and the age at which it is given up.
    superseded: Option<(Error, Duration)>,
    interruption: Option<(Interruption, Error)>,
    watch: Option<Arc<FileWatch>>,
}

/// Looks for a change to a model's files from time to time.
pub(super) struct FileWatch {
    has_changed: Box<dyn Fn() -> bool + Send + Sync>,
    interval: Duration,
    progress: Mutex<Look>,
}

enum Look {
    DueAt(Instant),
    Running,
    FoundChange,
}

impl<'a> Load<'a> {
    pub fn new(
        repository: &'a Repository,
        name: &'a Name,
        cause: Cause,
        listed: Option<&'a Found>,
        control: Arc<Control>,
    ) -> Self {
        static RANKS: AtomicU64 = AtomicU64::new(0);
        let rank = RANKS.fetch_add(1, Relaxed);
        repository.ledger.lock().note_begun(name, &control);
        Self { repository, name, cause, parent: None, rank, listed, began: Instant::now(), control }
    }

    pub fn step<'b>(&'b self, name: &'b Name) -> Load<'b> {
        let mut step = Load::new(self.repository, name, self.cause, self.listed, Arc::default());
        step.parent = Some(self);
        step.rank = self.rank;
        step
    }

    /// This load, and then those of the ensembles that wait for it.
    pub fn chain(&self) -> impl Iterator<Item = &Load<'a>> {
        std::iter::successors(Some(self), |load| load.parent)
    }

    /// Whether the repositories have a model of this name that this load may bring in.
    pub fn can_find(&self, name: &Name) -> Result<bool> {
        match self.listed {
            Some(listed) => Ok(listed.contains_key(name)),
            None => Ok(!self.repository.roots.find(name)?.is_empty()),
        }
    }

    /// Downloads the model, if it is in a bucket and has changed.
    pub fn locate(&self) -> Result<Source> {
        let roots = &self.repository.roots;
        let found = match self.listed.filter(|listed| listed.contains_key(self.name)) {
            Some(listed) => Cow::Borrowed(listed),
            None => Cow::Owned(roots.find_or_scan(self.name)?),
        };
        let Some(places) = found.get(self.name).filter(|_| roots.is_remote(self.name, &found))
        else {
            return roots.locate(self.name, &found);
        };
        let name = self.name.clone();
        let found = Found::from([(name.clone(), places.clone())]);
        let repository = self.repository.shared();
        self.repository.loader.run(self, move |_| repository.roots.locate(&name, &found))?
    }

    /// From now on, the load is given up if `watch` finds a change, and no longer for an earlier one.
    pub fn watch(&self, watch: Option<FileWatch>) {
        let mut state = self.control.0.lock();
        state.watch = watch.map(Arc::new);
        state.interruption.take_if(|(kind, _)| *kind == Interruption::FilesChanged);
    }

    /// Fails once the load has been given up.
    pub fn check(&self) -> Result<()> {
        if let Some((_, reason)) = &self.control.0.lock().interruption {
            return Err(reason.clone());
        }
        let Some((kind, reason)) = self.find_interruption() else { return Ok(()) };
        self.control.0.lock().interruption = Some((kind, reason.clone()));
        Err(reason)
    }

    /// Why [`Self::check`] has failed, if it has.
    pub fn interruption(&self) -> Option<Interruption> {
        self.control.interruption()
    }

    fn find_interruption(&self) -> Option<(Interruption, Error)> {
        let age = self.began.elapsed();
        if let Some(limit) = self.repository.loader.time_limit.filter(|limit| age > *limit) {
            let problem = format!(
                "the load did not end in {limit:?}, and was given up; if it needs longer, raise --model-load-timeout-secs"
            );
            return Some((Interruption::TimedOut, Error::unavailable(problem)));
        }
        let unwanted = match self.parent {
            Some(parent) => parent.check().err().map(|reason| {
                let is_direct = parent.parent.is_none();
                let context = format_args!("as a step of '{}'", parent.name);
                if is_direct { reason.context(context) } else { reason }
            }),
            // A model that is finishing a request may need this one.
            None => (self.repository.models.is_closed()
                && !self.repository.demand.is_asked_by_model(self.name))
            .then(shutting_down),
        };
        if let Some(reason) = unwanted.or_else(|| self.control.superseded_at(age)) {
            return Some((Interruption::Unwanted, reason));
        }
        let watch = self.control.0.lock().watch.clone()?;
        let problem =
            "its files changed while it was being loaded; load the model once they are complete";
        watch.poll().then(|| (Interruption::FilesChanged, Error::unavailable(problem)))
    }
}

impl Drop for Load<'_> {
    fn drop(&mut self) {
        self.repository.ledger.lock().note_ended(self.name, &self.control);
        self.repository.ledger_changed.notify_all();
    }
}

impl Control {
    /// Has the load given up once it is older than `grace`. Of several, the shortest holds.
    pub fn supersede(&self, reason: &Error, grace: Duration) {
        let superseded = &mut self.0.lock().superseded;
        if superseded.as_ref().is_none_or(|(_, earlier)| grace <= *earlier) {
            *superseded = Some((reason.clone(), grace));
        }
    }

    fn superseded_at(&self, age: Duration) -> Option<Error> {
        let superseded = self.0.lock().superseded.clone();
        superseded.filter(|(_, grace)| age > *grace).map(|(reason, _)| reason)
    }

    pub fn interruption(&self) -> Option<Interruption> {
        self.0.lock().interruption.as_ref().map(|(kind, _)| *kind)
    }
}

impl FileWatch {
    pub fn new(interval: Duration, has_changed: impl Fn() -> bool + Send + Sync + 'static) -> Self {
        let progress = Mutex::new(Look::DueAt(Instant::now() + interval));
        Self { has_changed: Box::new(has_changed), interval, progress }
    }

    /// Whether a change has been found. Each look has a thread of its own, since it may be slow too.
    fn poll(self: Arc<Self>) -> bool {
        let mut progress = self.progress.lock();
        if matches!(*progress, Look::DueAt(due) if due <= Instant::now()) {
            let watch = Arc::clone(&self);
            if threads::spawn("watch", move || watch.look()).is_ok() {
                *progress = Look::Running;
            }
        }
        matches!(*progress, Look::FoundChange)
    }

    fn look(&self) {
        let began = Instant::now();
        let outcome = match (self.has_changed)() {
            true => Look::FoundChange,
            // A folder of very many files is looked at less often.
            false => Look::DueAt(Instant::now() + self.interval.max(10 * began.elapsed())),
        };
        *self.progress.lock() = outcome;
    }
}

pub(super) fn replaced() -> Error {
    Error::unavailable("a later load call has replaced this load")
}

pub(super) fn is_replaced(error: &Error) -> bool {
    error.message() == replaced().message()
}

pub(super) fn unloaded() -> Error {
    Error::unavailable("it was unloaded before its load had ended")
}
