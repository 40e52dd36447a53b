//! A loaded ensemble: admits each request, starts its run, and answers for its steps' models.

use std::{collections::BTreeSet, sync::Arc};

use despina_tensor::Result;

use super::{gates::StepGates, graph::EnsembleGraph, pipeline::Pipeline, run::run_request};
use crate::{
    Model, Name, SequenceKey,
    backend::{Health, Job, Scheduler, StartContext},
    config,
    scheduler::ProxyQuota,
    sequence::Statefulness,
    tasks::Tasks,
};

/// The scheduler of an ensemble.
pub(super) struct EnsembleScheduler {
    pub pipeline: Arc<Pipeline>,
    /// The quota for the requests in flight. The queues themselves belong to the steps' models.
    quota: ProxyQuota,
    /// The thread on which a request's run goes on when one of its steps has responded.
    tasks: Tasks,
    nesting_depth: usize,
}

impl EnsembleScheduler {
    pub fn start(
        context: &StartContext<'_>,
        graph: EnsembleGraph,
        models: Vec<Arc<Model>>,
    ) -> Result<Self> {
        let state_holders = models.iter().map(|model| state_holders(model)).collect();
        let gates = StepGates::new(context, &models, state_holders);
        Ok(Self {
            nesting_depth: 1 + models.iter().map(|model| nesting_depth(model)).max().unwrap_or(0),
            pipeline: Arc::new(Pipeline { graph, models, gates, _lease: context.lease.clone() }),
            quota: ProxyQuota::new(context.limits),
            tasks: Tasks::start(&context.config.name)?,
        })
    }
}

impl Scheduler for EnsembleScheduler {
    fn submit(&self, job: Job) {
        let pipeline = Arc::clone(&self.pipeline);
        // The turns are taken first, so that a step which the quota refuses ends its sequence.
        let turns = pipeline.gates.join(&job.request, &pipeline.models);
        match self.quota.enter(&job.request) {
            Ok(permit) => self.tasks.run(run_request(pipeline, job, turns, permit)).detach(),
            Err(queue_full) => job.reply.finish(Err(queue_full)),
        }
    }

    /// Does nothing, since no request waits for a batch in the ensemble itself.
    fn stop_delaying(&self) {}

    /// Returns the worst health of any step.
    fn health(&self) -> Health {
        let models = self.pipeline.models.iter();
        models.map(|model| model.health().about(model.name())).max().unwrap_or(Health::Ready)
    }

    fn statefulness(&self) -> Statefulness {
        let models = self.pipeline.models.iter();
        models.map(|model| model.statefulness()).max().unwrap_or(Statefulness::Stateless)
    }

    fn abort_sequence(&self, sequence: &SequenceKey) {
        self.pipeline.gates.abort(sequence);
    }

    /// Never returns `Some(false)`. A slot at one step says nothing about the later steps, which
    /// the sequence may not have reached yet.
    fn waits_for_slot(&self, sequence: &SequenceKey) -> Option<bool> {
        let waits = |model: &Arc<Model>| model.waits_for_slot(sequence) == Some(true);
        self.pipeline.models.iter().any(waits).then_some(true)
    }

    fn has_open_sequences(&self) -> bool {
        self.pipeline.models.iter().any(|model| model.scheduler.has_open_sequences())
    }

    fn may_call_models(&self) -> bool {
        self.pipeline.models.iter().any(|model| model.scheduler.may_call_models())
    }
}

/// Returns the model of each of an ensemble's steps. The list is empty for any other model.
pub(crate) fn step_models(model: &Model) -> &[Arc<Model>] {
    model.scheduler::<EnsembleScheduler>().map_or(&[], |ensemble| &ensemble.pipeline.models)
}

/// Returns how many levels of ensembles a model has, which is 0 if it is not an ensemble.
pub(super) fn nesting_depth(model: &Model) -> usize {
    model.scheduler::<EnsembleScheduler>().map_or(0, |ensemble| ensemble.nesting_depth)
}

/// Returns the names of the models that have a sequence batcher, among this one and its nested
/// steps.
fn state_holders(model: &Model) -> Arc<[Name]> {
    let mut names = BTreeSet::new();
    if let Some(ensemble) = model.scheduler::<EnsembleScheduler>() {
        names.extend(ensemble.pipeline.gates.state_holders().cloned());
    }
    if config::sequence_batching(model.config()).is_some() {
        names.insert(model.name().clone());
    }
    names.into_iter().collect()
}
