//! What one gateway is told of a worker, as it changes.

use std::{collections::HashMap, sync::Arc, time::Duration};

use despina_proto::cluster::{Listing, Report};
use futures_util::{Stream, stream};
use tokio::{sync::watch, time::sleep};

use super::{Worker, catalogue::Entry};

/// Changes that come faster are sent together.
const MIN_INTERVAL: Duration = Duration::from_millis(2);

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
                sleep(MIN_INTERVAL).await;
                self.changes.changed().await.ok()?;
            }
            if *self.worker.has_left.borrow() {
                return None;
            }
            let (listed, down) = self.worker.catalogue.listed();
            self.cursors.retain(|serial, _| listed.iter().any(|entry| entry.serial == *serial));
            let report =
                Report { listings: listed.iter().map(|it| self.listing(it)).collect(), down };
            let mut settled = report.clone();
            for listing in &mut settled.listings {
                (listing.blocks, listing.is_snapshot) = Default::default();
            }
            if self.last.replace(settled).as_ref() != Some(&report) {
                return Some(report);
            }
        }
    }

    fn listing(&mut self, Entry { key, serial, context, ledger, .. }: &Entry) -> Listing {
        let is_new = !self.cursors.contains_key(serial);
        let cursor = self.cursors.entry(*serial).or_default();
        let (blocks, is_snapshot) =
            ledger.as_ref().map_or((Vec::new(), is_new), |it| it.read(cursor));
        let weights = ledger.as_ref().and_then(|ledger| ledger.fingerprint);
        Listing {
            key: Some(key.clone()),
            weights: weights.map(Vec::from).unwrap_or_default().into(),
            context: *context as u64,
            load: Some(self.worker.loads.of_others(key, self.gateway)),
            is_snapshot,
            blocks,
        }
    }
}
