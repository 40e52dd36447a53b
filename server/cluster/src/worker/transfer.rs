//! Moves a prompt's pages from a prefill worker to a decode worker, by reference.
//!
//! Nothing is pinned on either side. Pages are found and stored in the prefix cache, so whatever
//! fails to come is computed like any other miss, and a cancelled request leaves nothing held.

use std::{collections::HashMap, sync::Arc, time::Duration};

use despina_core::{
    kv_events::KvEventLog,
    resume::{KvCache, PageKey, Resumable},
};
use despina_plane::{Connection, Descriptor, Outlet, Owner, Receiver, Route};
use despina_proto::cluster::{Pull, Wanted};
use despina_tensor::{Buffer, Error, Outbox, Result};
use parking_lot::Mutex;
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore, oneshot},
    task::spawn_blocking,
    time::timeout,
};

use super::catalogue::Entry;
use crate::link::{Link, cause};

/// For one batch.
pub const PATIENCE: Duration = Duration::from_secs(30);
const MAX_BATCH_BYTES: usize = 64 << 20;
/// Of one model, in each direction at once.
const MAX_BATCHES: usize = 8;
const MAX_LINKS: usize = 256;

pub struct Transfers {
    address: String,
    /// Whoever may have one page may have any, so all share its segments.
    outlet: Outlet,
    receiver: Arc<Receiver>,
    /// By token, which is new each time that a worker starts.
    links: Mutex<HashMap<String, Link>>,
    /// By the first page of each batch that is being pulled.
    pulls: Mutex<HashMap<PageKey, Arc<tokio::sync::Mutex<()>>>>,
}

/// Each model has its own, so that one whose engine is stuck holds up no other's transfers.
pub struct Slots {
    exports: Arc<Semaphore>,
    imports: Semaphore,
}

impl Default for Slots {
    fn default() -> Self {
        Self {
            exports: Arc::new(Semaphore::new(MAX_BATCHES)),
            imports: Semaphore::new(MAX_BATCHES),
        }
    }
}

/// Dropping it withdraws the pages.
pub struct Offer {
    owner: Arc<Owner>,
    descriptor: Option<Descriptor>,
    _permit: OwnedSemaphorePermit,
}

impl Transfers {
    pub fn new(address: String, owner: Arc<Owner>, receiver: Arc<Receiver>) -> Self {
        Self {
            address,
            outlet: Outlet { owner, id: despina_plane::random_id(), threshold: 0 },
            receiver,
            links: Mutex::default(),
            pulls: Mutex::default(),
        }
    }

    pub async fn offer(
        &self,
        entry: &Entry,
        Wanted { weights, chain, .. }: Wanted,
    ) -> Result<Offer> {
        let (ledger, ours) = sharing(entry)?;
        if weights != ours[..] {
            return Err(Error::invalid("its weights or its layout of KV memory differ from ours"));
        }
        let mut chain = read_chain(&chain)?;
        chain.truncate(batch(ledger));
        let permit = Arc::clone(&entry.transfer_slots.exports)
            .acquire_owned()
            .await
            .expect("it is never closed");
        let pages = Buffer::from(errand(entry, move |cache| cache.export(&chain)).await?);
        let (outlet, address) = (self.outlet.clone(), self.address.clone());
        let write = move || {
            let lease = outlet.allocate(pages.len(), None)?;
            lease.iter().try_for_each(|lease| lease.write(&pages))?;
            let descriptor = lease.and_then(|lease| outlet.owner.offer(&lease, &address));
            Ok(Offer { owner: outlet.owner, descriptor, _permit: permit })
        };
        spawn_blocking(write).await.map_err(|error| Error::internal(error.to_string()))?
    }

    /// Takes as many of the pages that it lacks as it can.
    pub async fn pull(&self, entry: &Entry, pull: Pull) {
        let Some(worker) = entry.model.resumable() else { return };
        let batches = async {
            let (link, chain) =
                (self.link(&pull)?, Arc::<[PageKey]>::from(read_chain(&pull.chain)?));
            let mut is_whole = false;
            while !is_whole {
                let batch = async {
                    let _permit = entry.transfer_slots.imports.acquire().await;
                    self.pull_batch(entry, worker, &link, &chain).await
                };
                let batch = timeout(PATIENCE, batch).await;
                is_whole = batch.map_err(|_| Error::unavailable("it took too long"))??;
            }
            Ok::<_, Error>(())
        };
        if let Err(error) = batches.await {
            // A worker that dies fails many at once.
            if worker.count_failed_transfer().is_power_of_two() {
                let (model, from) = (entry.model.name(), pull.address);
                tracing::warn!(
                    "model '{model}' computes a prompt itself, for want of its pages from {from}: {error}"
                );
            }
        }
    }

    /// Gives whether it then has them all.
    async fn pull_batch(
        &self,
        entry: &Entry,
        worker: &dyn Resumable,
        link: &Link,
        chain: &Arc<[PageKey]>,
    ) -> Result<bool> {
        let ((ledger, weights), own) = (sharing(entry)?, Arc::clone(chain));
        let first = errand(entry, move |cache| cache.count(&own)).await?;
        let lacking = &chain[first..chain.len().min(first + batch(ledger))];
        if lacking.is_empty() {
            return Ok(true);
        }
        // Requests that lack the same pages pull them once. The others then count again.
        let lock = self.lock_for(lacking[0]);
        let Ok(_pulling) = lock.try_lock() else {
            drop(lock.lock().await);
            return Ok(false);
        };
        let wanted = Wanted {
            key: Some(entry.key.clone()),
            weights: weights.to_vec().into(),
            chain: bytemuck::cast_slice(lacking).to_vec().into(),
        };
        let mut call =
            link.client().export(link.request(wanted)).await.map_err(cause)?.into_inner();
        let reference = call.message().await.map_err(cause)?.unwrap_or_default().reference;
        if reference.is_empty() {
            return Err(Error::unavailable("it has evicted them; give it more KV memory"));
        }
        let connection = Connection(link.channel.clone());
        let (pages, route) = self.receiver.take(&reference.parse()?, &connection, true).await?;
        let (chain, length) = (Arc::clone(chain), chain.len());
        let (byte_size, is_remote) = (pages.len(), route == Route::Stream);
        let copy = spawn_blocking(move || pages.to_bytes()).await;
        let pages = copy.map_err(|error| Error::internal(error.to_string()))?;
        drop(call);
        let count = errand(entry, move |cache| cache.import(&chain, first, &pages)).await?;
        worker.count_transfer(count.saturating_sub(first), if is_remote { byte_size } else { 0 });
        if count < first + byte_size / ledger.page_bytes {
            return Err(Error::unavailable("running requests hold our KV memory"));
        }
        Ok(count == length)
    }

    fn lock_for(&self, first: PageKey) -> Arc<tokio::sync::Mutex<()>> {
        let mut pulls = self.pulls.lock();
        pulls.retain(|_, lock| Arc::strong_count(lock) > 1);
        Arc::clone(pulls.entry(first).or_default())
    }

    fn link(&self, Pull { address, token, .. }: &Pull) -> Result<Link> {
        let mut links = self.links.lock();
        if let Some(link) = links.get(token) {
            return Ok(link.clone());
        } else if links.len() >= MAX_LINKS {
            links.clear();
        }
        let link = Link::new(address, token.clone(), &self.receiver.dialer)?;
        links.insert(token.clone(), link.clone());
        Ok(link)
    }
}

impl Offer {
    pub fn reference(&self) -> String {
        self.descriptor.as_ref().map(Descriptor::to_string).unwrap_or_default()
    }
}

impl Drop for Offer {
    fn drop(&mut self) {
        self.descriptor.iter().for_each(|descriptor| drop(self.owner.take(descriptor)));
    }
}

fn sharing(entry: &Entry) -> Result<(&KvEventLog, [u8; 32])> {
    let both = entry.ledger.as_deref().and_then(|ledger| Some((ledger, ledger.fingerprint?)));
    both.ok_or_else(|| Error::unsupported("the model cannot share its KV memory"))
}

fn batch(ledger: &KvEventLog) -> usize {
    (MAX_BATCH_BYTES / ledger.page_bytes).max(1)
}

fn read_chain(bytes: &[u8]) -> Result<Vec<PageKey>> {
    let chain = bytemuck::try_cast_slice(bytes).map(<[PageKey]>::to_vec);
    chain.map_err(|_| Error::invalid("a chain has 16 bytes for each page"))
}

async fn errand<T: Send + 'static>(
    entry: &Entry,
    work: impl FnOnce(&mut dyn KvCache) -> T + Send + 'static,
) -> Result<T> {
    let (done, outcome) = oneshot::channel();
    if let Some(worker) = entry.model.resumable() {
        worker.with_cache(Box::new(move |cache| {
            if !done.is_closed() {
                let _ = done.send(work(cache));
            }
        }));
    } else {
        drop(done);
    }
    outcome.await.map_err(|_| Error::unavailable("the engine has stopped"))
}
