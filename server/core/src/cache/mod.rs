//! The response cache: one store for all models, which forgets what was used least recently.

mod lookups;

use std::{
    collections::{BTreeMap, HashMap},
    sync::{
        Arc,
        atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
    time::Instant,
};

use despina_tensor::{Result, Tensor};
use parking_lot::Mutex;

use self::lookups::Lookups;
use crate::{
    Named, RequestedOutput, Response, Sequence, backend::Job, name_index::NameIndex, reply::Tap,
    scheduler::QueueLimits,
};

/// What an entry costs beyond its response.
const ENTRY_BYTES: usize = 256;

type Key = blake3::Hash;

pub struct Cache {
    capacity: usize,
    owners: AtomicU64,
    store: Mutex<Store>,
}

#[derive(Default)]
struct Store {
    /// With when each was last used.
    entries: HashMap<Key, (u64, Entry)>,
    by_use: BTreeMap<u64, Key>,
    clock: u64,
    byte_size: usize,
}

struct Entry {
    owner: u64,
    response: Response,
}

/// One loaded model's part of the cache, which goes when the model does.
pub(crate) struct ModelCache {
    cache: Arc<Cache>,
    owner: u64,
    largest_response_bytes: AtomicUsize,
    lookups: Lookups,
}

impl Cache {
    pub fn new(capacity: usize) -> Arc<Self> {
        Arc::new(Self { capacity, owners: AtomicU64::new(0), store: Mutex::default() })
    }

    pub(crate) fn model_cache(self: &Arc<Self>, limits: QueueLimits) -> Arc<ModelCache> {
        Arc::new(ModelCache {
            cache: Arc::clone(self),
            owner: self.owners.fetch_add(1, Relaxed),
            largest_response_bytes: AtomicUsize::new(0),
            lookups: Lookups::new(limits),
        })
    }
}

impl ModelCache {
    /// Answers a job, or gives it back with a tap that will keep its response.
    fn consult(self: &Arc<Self>, mut job: Job) -> Option<Job> {
        if !Sequence::read(&job.request.parameters).is_ok_and(|it| it.id.is_none()) {
            return Some(job);
        }
        let began = Instant::now();
        let key = match self.key(&mut job) {
            Ok(key) => key,
            Err(error) => {
                job.reply.finish(Err(error));
                return None;
            }
        };
        let found = self.cache.store.lock().get(key);
        job.reply.statistics().record_lookup(found.is_some(), began.elapsed());
        if let Some(response) = found {
            job.reply.finish_from_cache(response);
            return None;
        }
        // A client could change what the model wrote straight to its memory before we had a copy.
        let plain = |it: &RequestedOutput| RequestedOutput::named(it.name.clone());
        let outputs = job.reply.outputs().iter().map(plain).collect();
        job.reply.set_tap(outputs, Box::new(Filler(Arc::clone(self), key)));
        Some(job)
    }

    /// Classes and destinations are left out, since they apply after the cache.
    fn key(&self, Job { request, reply, .. }: &mut Job) -> Result<Key> {
        let mut outputs = Vec::from_iter(reply.outputs().iter().map(|output| &output.name));
        let mut parameters = Vec::from_iter(&request.parameters);
        // A model that keeps order may answer two orders differently. Its inputs are unsorted too.
        if !reply.signature().keeps_order {
            outputs.sort_unstable();
        }
        parameters.sort_by_key(|it| &it.0);
        let inputs = request.inputs.iter();
        let inputs = inputs.map(|it| (&it.name, it.tensor.data_type(), &**it.tensor.shape()));
        let head = (
            self.owner,
            request.tenant.cache_scope(),
            reply.signature().is_proxy.then_some((request.names_outputs, request.names_version)),
            outputs,
            parameters,
            Vec::from_iter(inputs),
        );
        let mut hasher = blake3::Hasher::new();
        hasher.update(format!("{head:?}").as_bytes());
        for Named { tensor, .. } in &mut request.inputs {
            // The model must get the bytes that were hashed.
            let source = tensor.buffer().clone();
            tensor.make_private();
            source.verify()?;
            hasher.update(&tensor.buffer().to_bytes());
        }
        Ok(hasher.finalize())
    }

    fn largest_response_bytes(&self) -> usize {
        self.largest_response_bytes.load(Relaxed)
    }

    pub fn clear(&self) {
        let store = &mut *self.cache.store.lock();
        let own = store.entries.iter().filter(|(_, (_, entry))| entry.owner == self.owner);
        Vec::from_iter(own.map(|it| *it.0)).into_iter().for_each(|key| _ = store.remove(key));
    }
}

impl Drop for ModelCache {
    fn drop(&mut self) {
        self.clear();
    }
}

struct Filler(Arc<ModelCache>, Key);

impl Tap for Filler {
    fn see(&mut self, wanted: &[RequestedOutput], response: &Response) {
        let (ModelCache { cache, owner, largest_response_bytes, .. }, key) = (&*self.0, self.1);
        let wanted = NameIndex::new(wanted, |wanted| &wanted.name);
        let kept = response.outputs.iter().filter(|output| wanted.find(&output.name).is_some());
        if kept.clone().map(|it| it.tensor.buffer().len()).sum::<usize>() > cache.capacity {
            return;
        }
        // Copies, since an output may be a small part of a batch's buffer.
        let copy = |Named { name, tensor }: &Named| {
            let bytes = tensor.buffer().aligned_copy();
            tensor.buffer().verify().ok()?;
            let tensor = Tensor::new(tensor.data_type(), tensor.shape().clone(), bytes).ok()?;
            Some(Named { name: name.clone(), tensor })
        };
        let Some(outputs) = kept.map(copy).collect() else { return };
        let response = Response::new(outputs, response.parameters.clone());
        let entry = Entry { owner: *owner, response };
        let Some(room) = cache.capacity.checked_sub(entry.byte_size()) else { return };
        largest_response_bytes.fetch_max(entry.byte_size(), Relaxed);
        let mut store = cache.store.lock();
        store.remove(key);
        while store.byte_size > room
            && let Some((_, &oldest)) = store.by_use.first_key_value()
        {
            store.remove(oldest);
        }
        store.insert(key, entry);
    }
}

impl Store {
    fn get(&mut self, key: Key) -> Option<Response> {
        let entry = self.remove(key)?;
        let response = entry.response.clone();
        self.insert(key, entry);
        Some(response)
    }

    fn insert(&mut self, key: Key, entry: Entry) {
        self.clock += 1;
        self.byte_size += entry.byte_size();
        self.by_use.insert(self.clock, key);
        self.entries.insert(key, (self.clock, entry));
    }

    fn remove(&mut self, key: Key) -> Option<Entry> {
        let (used, entry) = self.entries.remove(&key)?;
        self.by_use.remove(&used);
        self.byte_size -= entry.byte_size();
        Some(entry)
    }
}

impl Entry {
    fn byte_size(&self) -> usize {
        ENTRY_BYTES + self.response.byte_size()
    }
}
