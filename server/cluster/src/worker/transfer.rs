//! Moves a prompt's KV pages from a prefill worker to a decode worker, by reference.
//!
//! Nothing is pinned on either side. Pages are found and stored in the prefix cache, so whatever
//! fails to come is computed like any other miss, and a cancelled request leaves nothing held.

use std::{collections::HashMap, sync::Arc, time::Duration};

use despina_core::resume::{KvCache, PageKey, Resumable};
use despina_plane::{Connection, Descriptor, OfferAllocator, Receiver, ReferenceOwner, Route};
use despina_proto::cluster::{ExportRequest, KvSource};
use despina_tensor::{Buffer, Error, OutputAllocator, Result};
use parking_lot::Mutex;
use tokio::{
    sync::{OwnedSemaphorePermit, oneshot},
    task::spawn_blocking,
    time::timeout,
};

use super::catalog::OfferedModel;
use crate::link::{WorkerLink, root_cause};

/// How long the transfer of one batch of pages may take.
pub const BATCH_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_BATCH_BYTES: usize = 64 << 20;
/// The most connections to prefill workers that are kept for reuse.
const MAX_LINKS: usize = 256;

/// A worker's side of KV transfers, in both directions.
pub struct KvTransfers {
    /// The address of this worker's data plane, from which exported pages are fetched.
    address: String,
    /// Allocates the memory of exports. They share its segments, since a member that may read one
    /// page may read any.
    outlet: OfferAllocator,
    receiver: Arc<Receiver>,
    /// The connections to prefill workers, by token. A token is new each time that a worker starts.
    links: Mutex<HashMap<String, WorkerLink>>,
    /// A lock for each batch that is being pulled, by the key of its first page.
    pulls: Mutex<HashMap<PageKey, Arc<tokio::sync::Mutex<()>>>>,
}

/// A copy of some pages that another worker can fetch by reference, until this is dropped.
pub struct ExportedPages {
    owner: Arc<ReferenceOwner>,
    descriptor: Option<Descriptor>,
    _permit: OwnedSemaphorePermit,
}

impl KvTransfers {
    pub fn new(address: String, owner: Arc<ReferenceOwner>, receiver: Arc<Receiver>) -> Self {
        Self {
            address,
            outlet: OfferAllocator { owner, id: despina_plane::random_id(), threshold: 0 },
            receiver,
            links: Mutex::default(),
            pulls: Mutex::default(),
        }
    }

    /// Offers as many of the leading blocks as the prefix cache has, up to one batch.
    pub async fn export(
        &self,
        offered: &OfferedModel,
        ExportRequest { kv_fingerprint, page_keys, .. }: ExportRequest,
    ) -> Result<ExportedPages> {
        if kv_fingerprint != shareable_fingerprint(offered)?[..] {
            return Err(Error::invalid("its weights or its layout of KV memory differ from ours"));
        }
        let blocks = read_page_keys(&page_keys)?;
        let permit = Arc::clone(&offered.transfer_permits.exports)
            .acquire_owned()
            .await
            .expect("it is never closed");
        let pages = Buffer::from(
            with_cache(offered, move |cache| cache.export(&blocks, MAX_BATCH_BYTES)).await?,
        );
        let outlet = self.outlet.clone();
        let address = self.address.clone();
        let write = move || {
            let lease = outlet.allocate(pages.len(), None)?;
            if let Some(lease) = &lease {
                lease.write(&pages)?;
            }
            let descriptor = lease.and_then(|lease| outlet.owner.offer(&lease, &address));
            Ok(ExportedPages { owner: outlet.owner, descriptor, _permit: permit })
        };
        spawn_blocking(write).await.map_err(|error| Error::internal(error.to_string()))?
    }

    /// Pulls as many of a prompt's missing pages as it can into the model's prefix cache. A failure
    /// is only counted and logged, since the model then computes those pages itself.
    pub async fn pull(&self, offered: &OfferedModel, source: KvSource) {
        let Some(resumable) = offered.model.resumable() else { return };
        let batches = async {
            let link = self.link(&source)?;
            let page_keys: Arc<[PageKey]> = read_page_keys(&source.page_keys)?.into();
            let mut has_all_pages = false;
            while !has_all_pages {
                let batch = async {
                    let _permit = offered.transfer_permits.imports.acquire().await;
                    self.pull_batch(offered, resumable, &link, &page_keys).await
                };
                let batch = timeout(BATCH_TIMEOUT, batch).await;
                has_all_pages = batch.map_err(|_| Error::unavailable("it took too long"))??;
            }
            Ok::<_, Error>(())
        };
        if let Err(error) = batches.await {
            // A worker that dies fails many transfers at once, so only a few are logged.
            if resumable.count_failed_transfer().is_power_of_two() {
                let model = offered.model.name();
                let from = source.address;
                tracing::warn!(
                    "model '{model}' computes a prompt itself, for want of its pages from {from}: {error}"
                );
            }
        }
    }

    /// Pulls the next batch of missing pages. Returns whether the cache then has all the pages.
    async fn pull_batch(
        &self,
        offered: &OfferedModel,
        resumable: &dyn Resumable,
        link: &WorkerLink,
        page_keys: &Arc<[PageKey]>,
    ) -> Result<bool> {
        let kv_fingerprint = shareable_fingerprint(offered)?;
        let keys = Arc::clone(page_keys);
        let missing =
            with_cache(offered, move |cache| cache.missing(&keys, MAX_BATCH_BYTES)).await?;
        if missing.is_empty() {
            return Ok(true);
        }
        // Requests that lack the same pages pull them once. The others then count again.
        let lock = self.pull_lock(missing[0]);
        let Ok(_pulling) = lock.try_lock() else {
            drop(lock.lock().await);
            return Ok(false);
        };
        let request = ExportRequest {
            key: Some(offered.key.clone()),
            kv_fingerprint: kv_fingerprint.to_vec().into(),
            page_keys: bytemuck::cast_slice(&missing).to_vec().into(),
        };
        let mut call =
            link.client().export(link.request(request)).await.map_err(root_cause)?.into_inner();
        let reference = call.message().await.map_err(root_cause)?.unwrap_or_default().reference;
        if reference.is_empty() {
            return Err(Error::unavailable("it has evicted them; give it more KV memory"));
        }
        let connection = Connection(link.channel.clone());
        let may_share = true;
        let (pages, route) =
            self.receiver.take(&reference.parse()?, &connection, may_share).await?;
        let network_bytes = if route == Route::Stream { pages.len() } else { 0 };
        let copy = spawn_blocking(move || pages.to_bytes()).await;
        let pages = copy.map_err(|error| Error::internal(error.to_string()))?;
        drop(call);
        let keys = Arc::clone(page_keys);
        let import = move |cache: &mut dyn KvCache| {
            let imported = cache.import(&keys, &missing, &pages);
            (imported, cache.missing(&keys, 0).pop(), missing[0])
        };
        let (imported, next_missing, first_asked) = with_cache(offered, import).await?;
        resumable.count_transfer(imported.tokens, network_bytes);
        if !imported.had_room {
            return Err(Error::unavailable("running requests hold our KV memory"));
        }
        if next_missing == Some(first_asked) {
            return Err(Error::invalid("it sent less than a block"));
        }
        Ok(next_missing.is_none())
    }

    fn pull_lock(&self, first: PageKey) -> Arc<tokio::sync::Mutex<()>> {
        let mut pulls = self.pulls.lock();
        pulls.retain(|_, lock| Arc::strong_count(lock) > 1);
        Arc::clone(pulls.entry(first).or_default())
    }

    fn link(&self, KvSource { address, token, .. }: &KvSource) -> Result<WorkerLink> {
        let mut links = self.links.lock();
        if let Some(link) = links.get(token) {
            return Ok(link.clone());
        }
        if links.len() >= MAX_LINKS {
            links.clear();
        }
        let link = WorkerLink::new(address, token.clone(), &self.receiver.dialer)?;
        links.insert(token.clone(), link.clone());
        Ok(link)
    }
}

impl ExportedPages {
    /// Returns the reference to the pages, or an empty string if the cache had none of them.
    pub fn reference(&self) -> String {
        self.descriptor.as_ref().map(Descriptor::to_string).unwrap_or_default()
    }
}

impl Drop for ExportedPages {
    fn drop(&mut self) {
        if let Some(descriptor) = &self.descriptor {
            drop(self.owner.take(descriptor));
        }
    }
}

/// Returns the model's KV fingerprint, if its pages can be shared.
fn shareable_fingerprint(offered: &OfferedModel) -> Result<[u8; 32]> {
    let fingerprint = offered.kv_events.as_ref().and_then(|log| log.fingerprint);
    fingerprint.ok_or_else(|| Error::unsupported("the model cannot share its KV memory"))
}

fn read_page_keys(bytes: &[u8]) -> Result<Vec<PageKey>> {
    let page_keys = bytemuck::try_cast_slice(bytes).map(<[PageKey]>::to_vec);
    page_keys.map_err(|_| Error::invalid("a chain has 16 bytes for each page"))
}

/// Runs `work` on the engine's thread, which owns the prefix cache. The work is skipped if its
/// caller has gone by then.
async fn with_cache<T: Send + 'static>(
    offered: &OfferedModel,
    work: impl FnOnce(&mut dyn KvCache) -> T + Send + 'static,
) -> Result<T> {
    let (done, outcome) = oneshot::channel();
    if let Some(resumable) = offered.model.resumable() {
        resumable.with_cache(Box::new(move |cache| {
            if !done.is_closed() {
                let _ = done.send(work(cache));
            }
        }));
    } else {
        drop(done);
    }
    outcome.await.map_err(|_| Error::unavailable("the engine has stopped"))
}
