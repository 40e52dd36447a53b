//! A proxy model takes a gateway's requests for one model, and dispatches each to the workers.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use despina_core::{
    Model, SequenceKey,
    backend::{Health, Job, Scheduler, StartedModel},
    metrics::{Metric, MetricValue},
    routing::RoutingNotice,
    scheduler::ProxyQuota,
    statistics::Statistics,
};
use despina_tensor::{Error, Quoted, Result};
use despina_text::TextInterface;
use tokio::sync::Semaphore;

use super::{
    Gateway, WORKER_HEADER,
    dispatch::{self, DispatchContext, DispatchCounters},
    fleet::Fleet,
    sequences::{SequenceLocations, SequenceRouter},
};

/// The scheduler of a proxy model.
pub struct ProxyModel {
    /// The fleet's context length when this model was made.
    pub context_length: usize,
    /// Counts and bounds the in-flight requests. The queues themselves are on the workers.
    backlog: ProxyQuota,
    /// Orders the steps of sequences, or is `None` if the model has no state.
    sequences: Option<Arc<SequenceRouter>>,
    context: Arc<DispatchContext>,
}

/// The state of one version of a model, which each of its proxy models hands on to the next.
#[derive(Clone, Default)]
pub struct VersionState {
    statistics: Arc<Statistics>,
    counters: Arc<DispatchCounters>,
    locations: Arc<SequenceLocations>,
}

impl ProxyModel {
    /// Builds a model that forwards its requests to `fleet`.
    pub fn model(gateway: &Arc<Gateway>, fleet: &Arc<Fleet>, state: VersionState) -> Result<Model> {
        let VersionState { statistics, counters, locations } = state;
        let context_length = fleet.context_length();
        let text = fleet.text.as_ref().map(|text| text.interface(context_length));
        let language = text.as_ref().and_then(TextInterface::language);
        let language = language.filter(|_| fleet.is_generator).cloned();
        let sequences =
            fleet.may_have_state.then(|| SequenceRouter::new(gateway, fleet, locations));
        // A generation's responses are put together here, and not by a worker.
        let keeps_order = !fleet.is_generator;
        Model::proxy(fleet.interface.clone(), fleet.key.version, keeps_order, statistics, |lease| {
            let backlog = ProxyQuota::new(gateway.limits);
            let context = Arc::new(DispatchContext {
                gateway: Arc::clone(gateway),
                fleet: Arc::clone(fleet),
                language,
                counters,
                prepare_permits: Semaphore::new(gateway.prepare_threads),
                _lease: lease,
            });
            let scheduler = Box::new(Self { context_length, backlog, sequences, context });
            StartedModel { engine: "the cluster's workers".to_owned(), scheduler, text }
        })
    }

    pub fn forwards_to(&self, fleet: &Arc<Fleet>) -> bool {
        Arc::ptr_eq(&self.context.fleet, fleet)
    }
}

impl Scheduler for ProxyModel {
    fn submit(&self, mut job: Job) {
        let notice = job.request.routing.take().map(RoutingNotice::new);
        let fleet = &self.context.fleet;
        let step = self.sequences.as_ref().and_then(|sequences| sequences.join(&job.request));
        if let Some(pinned) = notice.as_ref().and_then(RoutingNotice::pinned_worker)
            && !fleet.has_worker_named(pinned)
        {
            let names = fleet.worker_names();
            let problem =
                format!("{WORKER_HEADER} is {}, but its workers are {names}", Quoted(pinned));
            return job.reply.finish(Err(Error::not_found(problem)));
        }
        match self.backlog.enter(&job.request) {
            Ok(permit) => {
                let work = dispatch::run(Arc::clone(&self.context), job, notice, step, permit);
                self.context.gateway.runtime.spawn(work);
            }
            Err(full) => job.reply.finish(Err(full)),
        }
    }

    /// Does nothing, since no request waits for a batch on a gateway.
    fn stop_delaying(&self) {}

    fn health(&self) -> Health {
        if self.context.fleet.is_leaving() {
            Health::Down("its workers are shutting down".to_owned())
        } else {
            Health::Ready
        }
    }

    fn has_open_sequences(&self) -> bool {
        self.sequences.as_ref().is_some_and(|sequences| sequences.has_open())
    }

    fn abort_sequence(&self, sequence: &SequenceKey) {
        if let Some(sequences) = &self.sequences {
            sequences.abort(sequence);
        }
    }

    fn metrics(&self) -> Vec<Metric> {
        use MetricValue::{Counter, Gauge};
        let DispatchContext { fleet, counters, .. } = &*self.context;
        let all = [
            ("despina_cluster_workers", "Healthy workers", Gauge(fleet.size() as f64)),
            (
                "despina_cluster_unresponsive_workers",
                "Workers that are avoided because they have left requests unanswered",
                Gauge(fleet.unresponsive_workers() as f64),
            ),
            (
                "despina_cluster_requests",
                "Requests under way",
                Gauge(self.backlog.requests() as f64),
            ),
            (
                "despina_cluster_indexed_blocks",
                "Different KV blocks that the workers hold",
                Gauge(fleet.indexed_blocks() as f64),
            ),
            (
                "despina_cluster_migrations_total",
                "Times that a request lost its worker",
                Counter(counters.migrations.load(Relaxed)),
            ),
            (
                "despina_cluster_splits_total",
                "Prompts that a prefill worker computed",
                Counter(counters.remote_prefills.load(Relaxed)),
            ),
        ];
        all.map(|(name, help, reading)| Metric { name, help, reading }).into()
    }
}
