//! Hands a running scheduler over to the reloaded model, when a reload changes only its instances.
//!
//! Starting a second scheduler would lose the first one's sequences, and would load again the
//! instances that have not changed. So the scheduler goes on, with its queue, and is resized:
//!
//! 1. The loader fills in a [`SchedulerHandover`] with the earlier model and the instances to keep.
//! 2. The backend starts the other instances, and passes them to [`start`](super::start) as usual.
//! 3. `start` warms them up, and leaves them in the `SchedulerHandover` as a [`PendingResize`]. The scheduler has
//!    not changed yet, so a reload that fails only has to drop that value.
//! 4. Once the whole reload has succeeded, the loader calls [`PendingResize::apply`].
//!
//! A reload that only removes instances needs no backend, and gets its change from
//! [`SchedulerHandle::keeping`].

use std::sync::Arc;

use despina_tensor::Result;
use parking_lot::Mutex;

use super::instance::{IdentifiedInstances, InstanceId};
use crate::{
    Model, SequenceKey,
    backend::{Job, Scheduler},
    sequence::Statefulness,
};

/// What the loader and [`start`](super::start) tell each other. The backend between them passes it
/// on unread, inside its context.
#[derive(Default)]
pub(crate) struct SchedulerHandover {
    /// The model whose scheduler goes on, or `None` if a new scheduler is to start.
    pub earlier: Option<Arc<Model>>,
    /// For each instance of the new config, the running instance that is kept for it, if there is
    /// one. The list is empty if a new scheduler is to start.
    pub kept: Vec<Option<InstanceId>>,
    /// The scheduler and the instances that `start` has prepared.
    pub outcome: Mutex<Option<PendingResize>>,
}

/// A scheduler whose instances can change while it serves.
pub(super) trait Resizable: Scheduler {
    /// Makes `ids` the scheduler's instances, of which `added` are new. A running instance that is
    /// not in `ids` gets no new work, and is dropped once it has finished the work that it has.
    fn resize(&self, ids: &[InstanceId], added: IdentifiedInstances) -> Result<()>;

    /// Ends the sequences whose callers name no version of the model.
    fn end_unversioned_sequences(&self) {}
}

/// A handle to a scheduler, with the instances that one config gives it. The models before and
/// after a reload each have their own handle, and the scheduler stops once the last handle is
/// dropped.
#[derive(Clone)]
pub(crate) struct SchedulerHandle {
    pub(super) scheduler: Arc<dyn Resizable>,
    /// The ids of the instances, in the config's order.
    pub(super) ids: Vec<InstanceId>,
}

/// A prepared change to a scheduler's instances. Dropping it leaves the scheduler as it was.
pub(crate) struct PendingResize {
    /// The scheduler, with the instances that it will have after the change.
    pub running: SchedulerHandle,
    /// The new instances, which are warmed up and do not serve yet.
    pub(super) added: IdentifiedInstances,
}

impl SchedulerHandover {
    /// Returns whether the new config's instance at this index is one that is running already.
    pub fn is_kept(&self, index: usize) -> bool {
        self.kept.get(index).is_some_and(Option::is_some)
    }

    /// Returns the ids of the new config's instances, in its order. The `added` instances fill the
    /// gaps between those that are kept.
    pub(super) fn merge_ids(&self, added: &IdentifiedInstances) -> Vec<InstanceId> {
        let mut added_ids = added.iter().map(|(id, _)| *id);
        let mut ids: Vec<InstanceId> =
            self.kept.iter().filter_map(|kept| kept.or_else(|| added_ids.next())).collect();
        ids.extend(added_ids);
        ids
    }
}

impl SchedulerHandle {
    /// Returns the ids of the instances, in the config's order.
    pub fn ids(&self) -> &[InstanceId] {
        &self.ids
    }

    /// Prepares a change that removes every instance except these.
    pub fn keeping(&self, ids: Vec<InstanceId>) -> PendingResize {
        PendingResize {
            running: Self { scheduler: Arc::clone(&self.scheduler), ids },
            added: Vec::new(),
        }
    }

    /// Ends the sequences whose callers name no version of the model.
    pub fn end_unversioned_sequences(&self) {
        self.scheduler.end_unversioned_sequences();
    }
}

impl PendingResize {
    /// Makes the change. It fails if the thread for a new instance cannot be started.
    pub fn apply(self) -> Result<()> {
        self.running.scheduler.resize(&self.running.ids, self.added)
    }
}

impl Scheduler for SchedulerHandle {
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
