//! Streams a worker's models, loads and KV events to one gateway, as they change.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use despina_core::kv_events::KvEvents;
use despina_proto::cluster::{ModelReport, WorkerReport};
use futures_util::{Stream, stream};
use tokio::{sync::watch, time::sleep};

use super::{Worker, catalog::OfferedModel};

/// Changes that come faster are sent together.
const MIN_INTERVAL: Duration = Duration::from_millis(2);
/// A report lists every model, so a worker with many reports less often.
const INTERVAL_PER_MODEL: Duration = Duration::from_micros(50);

/// The state of one gateway's stream of reports.
struct Reporter {
    worker: Arc<Worker>,
    gateway: u64,
    changes: watch::Receiver<()>,
    /// How much of each listed model's log of KV events has been sent, by the model's serial
    /// number.
    cursors: HashMap<u64, Option<u64>>,
    /// The last report without its KV events, which is what the next report is if nothing changes.
    baseline: Option<WorkerReport>,
}

/// Returns a gateway's stream of reports. A report is made only when the last has been taken, so a
/// slow gateway costs no memory.
pub fn stream_for(worker: Arc<Worker>, gateway: u64) -> impl Stream<Item = WorkerReport> {
    let changes = worker.changes.subscribe();
    let reporter = Reporter { worker, gateway, changes, cursors: HashMap::new(), baseline: None };
    stream::unfold(reporter, async |mut reporter| Some((reporter.next().await?, reporter)))
}

impl Reporter {
    /// Waits until there is something new to report. Returns `None` once the worker has left.
    async fn next(&mut self) -> Option<WorkerReport> {
        loop {
            if self.baseline.is_some() {
                sleep(MIN_INTERVAL.max(INTERVAL_PER_MODEL * self.cursors.len() as u32)).await;
                self.changes.changed().await.ok()?;
            }
            let (mut listed, mut down) = self.worker.catalog.listed();
            let is_leaving = self.worker.models.is_closed();
            if is_leaving {
                // A stopping worker stays only for the models that its open sequences may need.
                let stateless =
                    listed.extract_if(.., |offered| !offered.description.may_have_state);
                down.extend(stateless.map(|offered| offered.key.name.clone()));
                if listed.is_empty() || !self.worker.models.has_open_sequences() {
                    return None;
                }
            }
            let serials: HashSet<_> = listed.iter().map(|offered| offered.serial).collect();
            self.cursors.retain(|serial, _| serials.contains(serial));
            let models = listed
                .iter()
                .map(|offered| ModelReport { is_leaving, ..self.model_report(offered) });
            let report = WorkerReport { models: models.collect(), down };
            let mut baseline = report.clone();
            for model in &mut baseline.models {
                model.kv_events = Vec::new();
                model.is_snapshot = false;
            }
            if self.baseline.replace(baseline).as_ref() != Some(&report) {
                return Some(report);
            }
        }
    }

    /// Returns one model's state, with the KV events that this gateway has not had.
    fn model_report(&mut self, offered: &OfferedModel) -> ModelReport {
        let is_new = !self.cursors.contains_key(&offered.serial);
        let cursor = self.cursors.entry(offered.serial).or_default();
        let KvEvents { events, is_snapshot } = match &offered.kv_events {
            Some(log) => log.read(cursor),
            None => KvEvents { events: Vec::new(), is_snapshot: is_new },
        };
        let fingerprint = offered.kv_events.as_ref().and_then(|log| log.fingerprint);
        let blocks_to_resume = offered.kv_events.as_ref().and_then(|log| log.blocks_to_resume);
        let status = offered.stall_detector.status();
        ModelReport {
            key: Some(offered.key.clone()),
            kv_fingerprint: fingerprint.map(Vec::from).unwrap_or_default().into(),
            context_length: offered.context_length as u64,
            load: Some(self.worker.loads.of_other_gateways(&offered.key, self.gateway)),
            is_snapshot,
            kv_events: events,
            abandoned: status.abandoned,
            is_stalled: status.is_stalled,
            is_leaving: false,
            blocks_to_resume: blocks_to_resume.map_or(0, |blocks| blocks.get() as u64),
        }
    }
}
