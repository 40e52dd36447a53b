//! What takes a gateway's requests for one model.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use despina_core::{
    Model, SequenceKey,
    backend::{Alive, Health, Job, Scheduler, Started},
    metrics::{Metric, Reading},
    routing::RoutingNotice,
    scheduler::ProxyBacklog,
    statistics::Statistics,
};
use despina_tensor::{Error, Quoted, Result};
use despina_text::{Language, TextInterface};
use tokio::sync::Semaphore;

use super::{
    Gateway, WORKER_HEADER, dispatch,
    fleet::Fleet,
    sequences::{Homes, Sequences},
};

pub struct ProxyModel {
    pub context: usize,
    /// The requests that are under way. The queues themselves are the workers'.
    backlog: ProxyBacklog,
    /// `None` for a model that has no state.
    sequences: Option<Arc<Sequences>>,
    desk: Arc<Desk>,
}

/// What each request needs.
pub struct Desk {
    pub gateway: Arc<Gateway>,
    pub fleet: Arc<Fleet>,
    /// For a model whose generations can move between workers.
    pub language: Option<Arc<Language>>,
    pub counters: Arc<Counters>,
    /// For reading requests. Each model has its own, so that its large ones delay no other model's.
    pub threads: Semaphore,
    _alive: Alive,
}

/// What outlasts the stand-ins of one version of a model.
#[derive(Clone, Default)]
pub struct Record {
    statistics: Arc<Statistics>,
    counters: Arc<Counters>,
    homes: Arc<Homes>,
}

#[derive(Default)]
pub struct Counters {
    pub migrations: AtomicU64,
    pub splits: AtomicU64,
}

impl ProxyModel {
    pub fn model(
        gateway: &Arc<Gateway>,
        fleet: &Arc<Fleet>,
        Record { statistics, counters, homes }: Record,
    ) -> Result<Model> {
        let context = fleet.context();
        let text = fleet.text.as_ref().map(|text| text.interface(context));
        let language = text.as_ref().and_then(TextInterface::language);
        let language = language.filter(|_| fleet.is_generator).cloned();
        let sequences = fleet.may_have_state.then(|| Sequences::new(gateway, fleet, homes));
        // A generation's responses are put together here, and not by a worker.
        let keeps_order = !fleet.is_generator;
        Model::proxy(fleet.interface.clone(), fleet.key.version, keeps_order, statistics, |alive| {
            let (backlog, gateway, fleet) =
                (ProxyBacklog::new(gateway.limits), Arc::clone(gateway), Arc::clone(fleet));
            let threads = Semaphore::new(gateway.threads);
            let desk =
                Arc::new(Desk { gateway, fleet, language, counters, threads, _alive: alive });
            let scheduler = Box::new(Self { context, backlog, sequences, desk });
            Started { engine: "the cluster's workers".to_owned(), scheduler, text }
        })
    }

    pub fn serves(&self, fleet: &Arc<Fleet>) -> bool {
        Arc::ptr_eq(&self.desk.fleet, fleet)
    }
}

impl Scheduler for ProxyModel {
    fn submit(&self, mut job: Job) {
        let notice = job.request.routing.take().map(RoutingNotice::new);
        let fleet = &self.desk.fleet;
        let step = self.sequences.as_ref().and_then(|sequences| sequences.join(&job.request));
        if let Some(pin) =
            notice.as_ref().and_then(RoutingNotice::pinned_worker).filter(|pin| !fleet.has(pin))
        {
            let (pin, names) = (Quoted(pin), fleet.names());
            let problem = format!("{WORKER_HEADER} is {pin}, but its workers are {names}");
            return job.reply.finish(Err(Error::not_found(problem)));
        }
        match self.backlog.enter(&job.request) {
            Ok(place) => {
                let work = dispatch::run(Arc::clone(&self.desk), job, notice, step, place);
                self.desk.gateway.runtime.spawn(work);
            }
            Err(full) => job.reply.finish(Err(full)),
        }
    }

    /// Nothing waits for a batch here.
    fn stop_delaying(&self) {}

    fn health(&self) -> Health {
        match self.desk.fleet.is_leaving() {
            true => Health::Down("its workers are shutting down".to_owned()),
            false => Health::Ready,
        }
    }

    fn has_open_sequences(&self) -> bool {
        self.sequences.as_ref().is_some_and(|sequences| sequences.has_open())
    }

    fn abort_sequence(&self, sequence: &SequenceKey) {
        self.sequences.iter().for_each(|sequences| sequences.abort(sequence));
    }

    fn metrics(&self) -> Vec<Metric> {
        use Reading::{Counter, Gauge};
        let Desk { fleet, counters, .. } = &*self.desk;
        let all = [
            ("despina_cluster_workers", "Healthy workers", Gauge(fleet.size() as f64)),
            (
                "despina_cluster_unresponsive_workers",
                "Workers that are avoided because they have left requests unanswered",
                Gauge(fleet.unresponsive() as f64),
            ),
            (
                "despina_cluster_requests",
                "Requests under way",
                Gauge(self.backlog.requests() as f64),
            ),
            (
                "despina_cluster_indexed_blocks",
                "Different KV blocks that the workers hold",
                Gauge(fleet.blocks() as f64),
            ),
            (
                "despina_cluster_migrations_total",
                "Times that a request lost its worker",
                Counter(counters.migrations.load(Relaxed)),
            ),
            (
                "despina_cluster_splits_total",
                "Prompts that a prefill worker computed",
                Counter(counters.splits.load(Relaxed)),
            ),
        ];
        all.map(|(name, help, reading)| Metric { name, help, reading }).into()
    }
}
