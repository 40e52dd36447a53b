//! Changes the instances of a scheduler that goes on running, with its queue and its sequences.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use despina_tensor::Result;
use parking_lot::Mutex;

use super::Instance;
use crate::{
    Model, SequenceKey,
    backend::{Job, Scheduler},
    sequence::Statefulness,
};

/// Higher for an instance that was started later.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct InstanceId(u64);

pub(super) type Identified = Vec<(InstanceId, Box<dyn Instance>)>;

pub(super) trait Resizable: Scheduler {
    /// Takes `added` into service. Each running instance that is not in `ids` gets no new work, and is
    /// dropped once it has finished what it has.
    fn resize(&self, ids: &[InstanceId], added: Identified) -> Result<()>;

    /// Ends the sequences whose callers name no version.
    fn end_unversioned_sequences(&self) {}
}

/// A scheduler and the instances that one config gives it. The scheduler stops once every clone has gone.
#[derive(Clone)]
pub(crate) struct Running {
    pub(super) scheduler: Arc<dyn Resizable>,
    /// In the config's order.
    pub(super) ids: Vec<InstanceId>,
}

/// A change that has been prepared. Dropping it leaves the scheduler as it was.
pub(crate) struct Resize {
    pub running: Running,
    pub(super) added: Identified,
}

/// Passes between the loader and [`super::start`], through the backend.
#[derive(Default)]
pub(crate) struct Handover {
    /// The model whose scheduler goes on, if any.
    pub earlier: Option<Arc<Model>>,
    /// If so, for each instance of the new config, the running one that it is.
    pub kept: Vec<Option<InstanceId>>,
    /// What [`super::start`] has made.
    pub outcome: Mutex<Option<Resize>>,
}

impl InstanceId {
    pub(super) fn next() -> Self {
        static COUNT: AtomicU64 = AtomicU64::new(0);
        Self(COUNT.fetch_add(1, Relaxed))
    }
}

impl Running {
    pub fn ids(&self) -> &[InstanceId] {
        &self.ids
    }

    /// The change after which only these of its instances are left.
    pub fn keeping(&self, ids: Vec<InstanceId>) -> Resize {
        Resize { running: Self { scheduler: Arc::clone(&self.scheduler), ids }, added: Vec::new() }
    }

    pub fn end_unversioned_sequences(&self) {
        self.scheduler.end_unversioned_sequences();
    }
}

impl Resize {
    pub fn apply(self) -> Result<()> {
        self.running.scheduler.resize(&self.running.ids, self.added)
    }
}

impl Handover {
    pub fn is_kept(&self, at: usize) -> bool {
        self.kept.get(at).is_some_and(Option::is_some)
    }
}

impl Scheduler for Running {
    fn submit(&self, job: Job) {
        self.scheduler.submit(job);
    }

    fn stop_delaying(&self) {
        self.scheduler.stop_delaying();
    }

    fn waits_for_slot(&self, sequence: &SequenceKey) -> Option<bool> {
        self.scheduler.waits_for_slot(sequence)
    }

    fn has_open_sequences(&self) -> bool {
        self.scheduler.has_open_sequences()
    }

    fn statefulness(&self) -> Statefulness {
        self.scheduler.statefulness()
    }

    fn abort_sequence(&self, sequence: &SequenceKey) {
        self.scheduler.abort_sequence(sequence);
    }
}
