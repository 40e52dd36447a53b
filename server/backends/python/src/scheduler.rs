//! A running Python model, as core sees it.

use std::{
    collections::HashSet,
    sync::{Arc, Weak, atomic::AtomicUsize},
};

use despina_core::{
    backend::{Health, Job, Scheduler},
    sequence::{SequenceKey, Statefulness},
};

use crate::{process::ModelServices, supervisor::InstanceSupervisor};

/// Wraps the ordinary scheduler that queues and batches the model's requests. It adds the health of
/// the model's worker processes, and the names of the models that the model may call.
pub struct PythonScheduler {
    pub inner: Box<dyn Scheduler>,
    pub supervisors: Vec<Weak<InstanceSupervisor>>,
    /// The number of instances that are up, or are expected back after a restart.
    pub viable_instances: Arc<AtomicUsize>,
    /// The names that may be targets of the model's BLS requests.
    pub callees: HashSet<String>,
}

impl PythonScheduler {
    /// Returns whether the model has exactly one instance, and that instance uses `services`.
    pub fn has_sole_instance_using(&self, services: &Arc<ModelServices>) -> bool {
        matches!(&self.active_supervisors()[..], [only] if only.uses(services))
    }

    /// Returns the supervisors of the model's instances, without those that a reload has removed.
    pub fn active_supervisors(&self) -> Vec<Arc<InstanceSupervisor>> {
        let supervisors = self.supervisors.iter().filter_map(Weak::upgrade);
        supervisors.filter(|supervisor| !supervisor.is_shutting_down()).collect()
    }
}

impl Scheduler for PythonScheduler {
    fn submit(&self, job: Job) {
        self.inner.submit(job);
    }

    fn stop_delaying(&self) {
        self.inner.stop_delaying();
    }

    fn health(&self) -> Health {
        let supervisors = self.active_supervisors();
        let mut problems: Vec<_> =
            supervisors.iter().filter_map(|supervisor| supervisor.problem()).collect();
        let all_have_problems = problems.len() == supervisors.len();
        match problems.pop() {
            None => Health::Ready,
            Some(problem) if all_have_problems => Health::Down(problem),
            Some(problem) => Health::Degraded(problem),
        }
    }

    fn statefulness(&self) -> Statefulness {
        self.inner.statefulness()
    }

    fn abort_sequence(&self, sequence: &SequenceKey) {
        self.inner.abort_sequence(sequence);
    }

    fn waits_for_slot(&self, sequence: &SequenceKey) -> Option<bool> {
        self.inner.waits_for_slot(sequence)
    }

    fn has_open_sequences(&self) -> bool {
        self.inner.has_open_sequences()
    }

    fn names_model(&self, name: &str) -> bool {
        self.callees.contains(name)
    }

    fn may_call_models(&self) -> bool {
        true
    }
}
