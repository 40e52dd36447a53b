//! Moves a prompt's KV pages from a prefill worker to a decode worker, by reference.
//!
//! Nothing is pinned on either side. Pages are found and stored in the prefix cache, so whatever
//! fails to come is computed like any other miss, and a cancelled request leaves nothing held.
//!
//! Between GPUs on one host, the sender gathers each batch in a staging buffer, which the receiver's
//! GPU reads through CUDA IPC. In every other case a batch goes through host memory.

use std::{
    collections::HashMap,
    fs,
    sync::Arc,
    time::{Duration, Instant},
};

use despina_core::resume::{KvCache, PageKey, Resumable, TransferCount};
use despina_plane::{Connection, Descriptor, OfferAllocator, Receiver, ReferenceOwner, Route};
use despina_proto::cluster::{ExportRequest, KvSource};
use despina_tensor::{Buffer, Device, Error, Lease, OutputAllocator, Result};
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
/// How long a prefill worker's pages go through host memory after CUDA IPC has failed with it.
const IPC_RETRY_INTERVAL: Duration = Duration::from_secs(60);

/// A worker's side of KV transfers, in both directions.
pub struct KvTransfers {
    /// The address of this worker's data plane, from which exported pages are fetched.
    address: String,
    /// Tells whether another worker is on this host. Containers on one host share it.
    boot_id: String,
    /// Allocates the host memory of exports. They share its segments, as they share the staging
    /// buffers, since a member that may read one page may read any.
    outlet: OfferAllocator,
    receiver: Arc<Receiver>,
    /// The prefill workers, by token. A token is new each time that a worker starts.
    senders: Mutex<HashMap<String, Arc<Sender>>>,
    /// A lock for each batch that is being pulled, by the key of its first page.
    pulls: Mutex<HashMap<PageKey, Arc<tokio::sync::Mutex<()>>>>,
}

/// A prefill worker from which pages are pulled.
struct Sender {
    link: WorkerLink,
    /// When CUDA IPC last failed with this worker.
    ipc_failed_at: Mutex<Option<Instant>>,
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
            boot_id: fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default(),
            outlet: OfferAllocator { owner, id: despina_plane::random_id(), threshold: 0 },
            receiver,
            senders: Mutex::default(),
            pulls: Mutex::default(),
        }
    }

    /// Offers as many of the leading blocks as the prefix cache has, up to one batch.
    pub async fn export(
        &self,
        offered: &OfferedModel,
        request: ExportRequest,
    ) -> Result<ExportedPages> {
        if request.kv_fingerprint != shareable_fingerprint(offered)?[..] {
            return Err(Error::invalid("its weights or its layout of KV memory differ from ours"));
        }
        let keys = read_page_keys(&request.page_keys)?;
        let blocks = keys.clone();
        let permit = Arc::clone(&offered.transfer_permits.exports)
            .acquire_owned()
            .await
            .expect("it is never closed");
        let may_stage = request.reads_gpu_memory && request.boot_id == self.boot_id;
        let owner = Arc::clone(&self.outlet.owner);
        let staging = move |byte_size, gpu| {
            let staged = may_stage.then(|| owner.stage(byte_size, gpu))?;
            staged
                .inspect_err(|error| tracing::debug!("KV pages go through host memory: {error}"))
                .ok()
        };
        let export =
            move |cache: &mut dyn KvCache| cache.export(&blocks, MAX_BATCH_BYTES, &staging);
        let pages = with_cache(offered, &keys, export).await??;
        let outlet = self.outlet.clone();
        let address = self.address.clone();
        let write = move || {
            let lease = match pages {
                Buffer::Shared(staged) => Some(staged),
                Buffer::Host(_) => copy_to_segment(&outlet, &pages)?,
            };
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
            let sender = self.sender(&source)?;
            let page_keys: Arc<[PageKey]> = read_page_keys(&source.page_keys)?.into();
            let mut has_all_pages = false;
            while !has_all_pages {
                let batch = async {
                    let _permit = offered.transfer_permits.imports.acquire().await;
                    self.pull_batch(offered, resumable, &sender, &page_keys).await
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
        sender: &Sender,
        page_keys: &Arc<[PageKey]>,
    ) -> Result<bool> {
        let kv_fingerprint = shareable_fingerprint(offered)?;
        let keys = Arc::clone(page_keys);
        let list =
            move |cache: &mut dyn KvCache| (cache.missing(&keys, MAX_BATCH_BYTES), cache.gpu());
        let (missing, gpu) = with_cache(offered, page_keys, list).await?;
        if missing.is_empty() {
            return Ok(true);
        }
        // Requests that lack the same pages pull them once. The others then count again.
        let lock = self.pull_lock(missing[0]);
        let Ok(_pulling) = lock.try_lock() else {
            drop(lock.lock().await);
            return Ok(false);
        };
        let gpu = gpu.filter(|_| sender.may_try_ipc());
        let link = &sender.link;
        let request = ExportRequest {
            key: Some(offered.key.clone()),
            kv_fingerprint: kv_fingerprint.to_vec().into(),
            page_keys: bytemuck::cast_slice(&missing).to_vec().into(),
            reads_gpu_memory: gpu.is_some(),
            boot_id: self.boot_id.clone(),
        };
        let mut call =
            link.client().export(link.request(request)).await.map_err(root_cause)?.into_inner();
        let reference = call.message().await.map_err(root_cause)?.unwrap_or_default().reference;
        if reference.is_empty() {
            return Err(Error::unavailable("it has evicted them; give it more KV memory"));
        }
        let (pages, route) = self.take(&reference.parse()?, sender, gpu).await?;
        // Staged pages stay in the sender's memory, which it keeps only while the call is open.
        let _call = (route == Route::CudaIpc).then_some(call);
        let byte_size = pages.len();
        let keys = Arc::clone(page_keys);
        let import = move |cache: &mut dyn KvCache| {
            let imported = cache.import(&keys, &missing, &pages);
            (imported, cache.missing(&keys, 0).pop(), missing[0])
        };
        let (imported, next_missing, first_asked) = with_cache(offered, page_keys, import).await?;
        if let (Err(error), Route::CudaIpc) = (&imported, route) {
            sender.note_ipc_failure(error);
        }
        let imported = imported?;
        let bytes_by = |counted| if route == counted { byte_size } else { 0 };
        resumable.count_transfer(TransferCount {
            tokens: imported.tokens,
            streamed_bytes: bytes_by(Route::Stream),
            cuda_ipc_bytes: bytes_by(Route::CudaIpc),
        });
        if !imported.had_room {
            return Err(Error::unavailable("running requests hold our KV memory"));
        }
        if next_missing == Some(first_asked) {
            return Err(Error::invalid("it sent less than a block"));
        }
        Ok(next_missing.is_none())
    }

    /// Opens a batch in the sender's staging buffer if `gpu` can read it there, and otherwise copies
    /// it to this process's memory.
    async fn take(
        &self,
        descriptor: &Descriptor,
        sender: &Sender,
        gpu: Option<Device>,
    ) -> Result<(Buffer, Route)> {
        let connection = Connection(sender.link.channel.clone());
        if let Some(gpu) = gpu {
            match self.receiver.open_staged(descriptor, &connection, gpu).await {
                Ok(Some(pages)) => return Ok((pages, Route::CudaIpc)),
                Ok(None) => {}
                Err(error) => sender.note_ipc_failure(&error),
            }
        }
        let may_share = true;
        let (pages, route) = self.receiver.take(descriptor, &connection, may_share).await?;
        let copy = move || {
            let bytes = pages.to_bytes();
            pages.verify().map(|()| (bytes.into(), route))
        };
        spawn_blocking(copy).await.map_err(|error| Error::internal(error.to_string()))?
    }

    fn pull_lock(&self, first: PageKey) -> Arc<tokio::sync::Mutex<()>> {
        let mut pulls = self.pulls.lock();
        pulls.retain(|_, lock| Arc::strong_count(lock) > 1);
        Arc::clone(pulls.entry(first).or_default())
    }

    fn sender(&self, KvSource { address, token, .. }: &KvSource) -> Result<Arc<Sender>> {
        let mut senders = self.senders.lock();
        if let Some(sender) = senders.get(token) {
            return Ok(Arc::clone(sender));
        }
        if senders.len() >= MAX_LINKS {
            senders.clear();
        }
        let link = WorkerLink::new(address, token.clone(), &self.receiver.dialer)?;
        let sender = Arc::new(Sender { link, ipc_failed_at: Mutex::default() });
        senders.insert(token.clone(), Arc::clone(&sender));
        Ok(sender)
    }
}

impl Sender {
    fn may_try_ipc(&self) -> bool {
        self.ipc_failed_at.lock().is_none_or(|time| time.elapsed() > IPC_RETRY_INTERVAL)
    }

    /// Sends this worker's next pages through host memory. Only the first failure is logged.
    fn note_ipc_failure(&self, error: &Error) {
        if self.ipc_failed_at.lock().replace(Instant::now()).is_none() {
            let from = &self.link.address;
            tracing::warn!(
                "KV pages from {from} go through host memory, because CUDA IPC failed: {error}"
            );
        }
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

/// Copies pages to shared memory that can be offered, unless there are none.
fn copy_to_segment(outlet: &OfferAllocator, pages: &Buffer) -> Result<Option<Lease>> {
    let Some(lease) = outlet.allocate(pages.len(), None)? else { return Ok(None) };
    lease.write(pages)?;
    Ok(Some(lease))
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
    keys: &[PageKey],
    work: impl FnOnce(&mut dyn KvCache) -> T + Send + 'static,
) -> Result<T> {
    let (done, outcome) = oneshot::channel();
    if let Some(resumable) = offered.model.resumable() {
        resumable.with_cache(
            keys,
            Box::new(move |cache| {
                if !done.is_closed() {
                    let _ = done.send(work(cache));
                }
            }),
        );
    } else {
        drop(done);
    }
    outcome.await.map_err(|_| Error::unavailable("the engine has stopped"))
}
