//! What one gateway is told of a worker, as it changes.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use despina_core::kv_events::KvEvents;
use despina_proto::cluster::{Listing, Report};
use futures_util::{Stream, stream};
use tokio::{sync::watch, time::sleep};

use super::{Worker, catalogue::Entry};

/// Changes that come faster are sent together.
const MIN_INTERVAL: Duration = Duration::from_millis(2);
/// A report lists every model, so a worker with many reports less often.
const INTERVAL_PER_MODEL: Duration = Duration::from_micros(50);

struct Watch {
    worker: Arc<Worker>,
    gateway: u64,
    changes: watch::Receiver<()>,
    /// For each listed model by its serial, how much of its ledger has been sent.
    cursors: HashMap<u64, Option<u64>>,
    /// The last report, as it would be if nothing had changed.
    last: Option<Report>,
}

/// A report is made only when the last has been taken, so a slow gateway costs no memory.
pub fn reports(worker: Arc<Worker>, gateway: u64) -> impl Stream<Item = Report> {
    let changes = worker.changes.0.subscribe();
    let watch = Watch { worker, gateway, changes, cursors: HashMap::new(), last: None };
    stream::unfold(watch, async |mut watch| Some((watch.next().await?, watch)))
}

impl Watch {
    async fn next(&mut self) -> Option<Report> {
        loop {
            if self.last.is_some() {
                sleep(MIN_INTERVAL.max(INTERVAL_PER_MODEL * self.cursors.len() as u32)).await;
                self.changes.changed().await.ok()?;
            }
            let (mut listed, mut down) = self.worker.catalogue.listed();
            let is_leaving = self.worker.models.is_closed();
            if is_leaving {
                let stateless = listed.extract_if(.., |entry| !entry.description.may_have_state);
                down.extend(stateless.map(|entry| entry.key.name.clone()));
                if listed.is_empty() || !self.worker.models.has_open_sequences() {
                    return None;
                }
            }
            let serials = HashSet::<u64>::from_iter(listed.iter().map(|entry| entry.serial));
            self.cursors.retain(|serial, _| serials.contains(serial));
            let listings = listed.iter().map(|entry| Listing { is_leaving, ..self.listing(entry) });
            let report = Report { listings: listings.collect(), down };
            let mut settled = report.clone();
            for listing in &mut settled.listings {
                (listing.blocks, listing.is_snapshot) = Default::default();
            }
            if self.last.replace(settled).as_ref() != Some(&report) {
                return Some(report);
            }
        }
    }

    fn listing(&mut self, Entry { key, serial, context, ledger, progress, .. }: &Entry) -> Listing {
        let is_new = !self.cursors.contains_key(serial);
        let cursor = self.cursors.entry(*serial).or_default();
        let KvEvents { events: blocks, is_snapshot } = match ledger {
            Some(log) => log.read(cursor),
            None => KvEvents { events: Vec::new(), is_snapshot: is_new },
        };
        let weights = ledger.as_ref().and_then(|ledger| ledger.fingerprint);
        let status = progress.status();
        Listing {
            key: Some(key.clone()),
            weights: weights.map(Vec::from).unwrap_or_default().into(),
            context: *context as u64,
            load: Some(self.worker.loads.of_others(key, self.gateway)),
            is_snapshot,
            blocks,
            abandoned: status.abandoned,
            is_stalled: status.is_stalled,
            is_leaving: false,
        }
    }
}
