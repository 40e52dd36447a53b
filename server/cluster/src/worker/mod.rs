//! A worker runs the requests that gateways forward to it, and reports its state to them.
//!
//! A request arrives at the gRPC `service`. `call` finds its model in the `catalog`, submits it,
//! and streams its events back. On the way:
//! - `loads` counts the request, so that other gateways can be told of it;
//! - `transfer` pulls its prompt's KV pages, if a prefill worker has computed them;
//! - `sequences` notes which gateway has its sequence open;
//! - `stall` notes whether the model answers it.
//!
//! `reports` streams the catalog, loads, stalls and KV events to each gateway. `identity` computes
//! the hash by which gateways tell whether two workers' models are the same.

mod call;
mod catalog;
mod identity;
mod loads;
mod reports;
mod sequences;
mod service;
mod stall;
mod transfer;

use std::{sync::Arc, time::Duration};

use despina_core::Models;
use despina_plane::{Receiver, ReferenceOwner};
use tokio::time::sleep;

use self::{
    catalog::ModelCatalog, loads::GatewayLoads, sequences::GatewaySequences, transfer::KvTransfers,
};
pub use self::{catalog::UNLOAD_GRACE_PERIOD, service::WorkerService};
use crate::changes::ChangeNotifier;

/// How often the catalog is compared with the loaded models.
const REFRESH_INTERVAL: Duration = Duration::from_millis(100);

/// The state that all the calls from gateways share.
pub struct Worker {
    models: Arc<Models>,
    catalog: ModelCatalog,
    /// Keeps refreshes of the catalog from overlapping.
    refreshing: tokio::sync::Mutex<()>,
    loads: Arc<GatewayLoads>,
    sequences: GatewaySequences,
    transfers: KvTransfers,
    changes: ChangeNotifier,
    stall_timeout: Duration,
}

impl Worker {
    pub fn new(
        address: String,
        models: Arc<Models>,
        owner: Arc<ReferenceOwner>,
        receiver: Arc<Receiver>,
        changes: ChangeNotifier,
        stall_timeout: Duration,
    ) -> Arc<Self> {
        Arc::new(Self {
            catalog: ModelCatalog::default(),
            loads: GatewayLoads::new(changes.clone()),
            refreshing: Default::default(),
            sequences: GatewaySequences::new(Arc::clone(&models)),
            models,
            transfers: KvTransfers::new(address, owner, receiver),
            changes,
            stall_timeout,
        })
    }

    /// Fills the catalog, and keeps it up to date from now on.
    pub async fn start(self: &Arc<Self>) {
        self.refresh().await;
        let worker = Arc::clone(self);
        tokio::spawn(async move {
            loop {
                sleep(REFRESH_INTERVAL).await;
                worker.refresh().await;
            }
        });
    }

    /// Returns once no gateway can reach a model that has been replaced or unloaded by now.
    pub async fn wait_until_unloads_apply(&self) {
        self.refresh().await;
        sleep(self.catalog.remaining_grace_period()).await;
    }

    async fn refresh(&self) {
        let _refreshing = self.refreshing.lock().await;
        if self.catalog.refresh(&self.models, self.stall_timeout).await {
            self.changes.notify();
        }
    }

    /// Tells the gateways that the worker's models have been closed, and waits for the requests
    /// that they had sent by then. The later steps of open sequences are still taken afterwards.
    pub async fn leave(&self) {
        self.changes.notify();
        sleep(UNLOAD_GRACE_PERIOD + 2 * REFRESH_INTERVAL).await;
    }
}
