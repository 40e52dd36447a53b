//! Model repositories in S3, Google Cloud Storage and Azure. This crate must never know the format
//! of a model's files.
//!
//! A model is served from a copy on disk. Each copy is made in a folder of its own, is handed out
//! only when it is whole, and is never changed. A download that breaks off therefore harms nothing.

mod address;
mod download;
mod error;

use std::{
    collections::{BTreeMap, BTreeSet},
    env, fmt,
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use despina_core::{repository::Bucket, scratch::Scratch};
use despina_tensor::{Error, Result};
use object_store::{ObjectStore, path::Path};
use parking_lot::Mutex;
use tokio::runtime::Handle;

pub use self::address::is_url;
use self::{
    address::StoreAddress,
    download::Manifest,
    error::{disk_error, store_error},
};

/// The limit on spare copies, which no loaded model uses but which are kept for the next load.
const MAX_SPARE_BYTES: u64 = 16 << 30;
/// How long a list of model names is reused, so that a burst of requests for unknown models does
/// not become a burst of listings.
const NAMES_LIFETIME: Duration = Duration::from_secs(1);

/// One model repository in an object store, with the local copies of its models.
pub struct Store {
    url: String,
    objects: Arc<dyn ObjectStore>,
    prefix: Path,
    runtime: Handle,
    /// The folder in which copies are made.
    scratch_parent: PathBuf,
    /// The latest list of model names, with the time at which it was requested.
    names: Mutex<Option<(Instant, Vec<String>)>>,
    /// Each model's latest copy, by the model's name. The inner lock is held during a download.
    copies: Mutex<BTreeMap<String, Arc<Mutex<Option<LocalCopy>>>>>,
    caches_names: bool,
    max_spare_bytes: u64,
}

/// A downloaded model.
struct LocalCopy {
    /// The folder, which is deleted once neither the store nor a loaded model holds it.
    folder: Arc<Scratch>,
    manifest: Manifest,
    last_used: Instant,
}

impl Store {
    /// Prepares to use the repository at `url`, without a request to the store yet.
    ///
    /// The store's methods block on `runtime`, so they must not be called from it. With
    /// `caches_names`, a new model may take a second to be seen, and a failed listing falls back on
    /// the last one, so that it does not keep other repositories' models from loading.
    pub fn open(url: &str, runtime: Handle, caches_names: bool) -> Result<Self> {
        let StoreAddress { objects, prefix, scratch_variable } = StoreAddress::parse(url)?;
        let scratch_parent =
            env::var_os(scratch_variable).map_or_else(env::temp_dir, PathBuf::from);
        // A folder that cannot be written is thereby reported at start-up, and not at the first
        // load.
        Scratch::new_in(&scratch_parent).map_err(disk_error)?;
        Ok(Self {
            url: url.trim_end_matches('/').to_owned(),
            objects,
            prefix,
            runtime,
            scratch_parent,
            names: Mutex::default(),
            copies: Mutex::default(),
            caches_names,
            max_spare_bytes: MAX_SPARE_BYTES,
        })
    }

    /// Deletes the least recently used spare copies until the rest are within the limit.
    fn drop_spare_copies(&self) {
        let slots: Vec<_> = self.copies.lock().values().cloned().collect();
        // A slot that is locked is being loaded, so its copy is not spare.
        let mut spare: Vec<_> = slots.iter().filter_map(|slot| slot.try_lock()).collect();
        spare.retain(|slot| slot.as_ref().is_some_and(|copy| Arc::strong_count(&copy.folder) == 1));
        spare.sort_by_key(|slot| std::cmp::Reverse(slot.as_ref().map(|copy| copy.last_used)));
        let mut total_bytes = 0;
        for slot in &mut spare {
            total_bytes += slot.as_ref().map_or(0, |copy| copy.manifest.byte_size());
            if total_bytes > self.max_spare_bytes {
                **slot = None;
            }
        }
    }
}

impl Bucket for Store {
    fn names(&self) -> Result<Vec<String>> {
        let asked = Instant::now();
        if let Some((listed_at, names)) = &*self.names.lock()
            && self.caches_names
            && asked - *listed_at < NAMES_LIFETIME
        {
            return Ok(names.clone());
        }
        let listing = self.runtime.block_on(self.objects.list_with_delimiter(Some(&self.prefix)));
        let folders = match listing.map_err(|error| store_error(error).context(&self.url)) {
            Ok(listing) => listing.common_prefixes,
            Err(error) => {
                let mut known = self.names.lock();
                let Some((listed_at, names)) = known.as_mut().filter(|_| self.caches_names) else {
                    return Err(error);
                };
                tracing::warn!("{error}; its models are taken to be the same");
                *listed_at = Instant::now();
                return Ok(names.clone());
            }
        };
        let names: Vec<_> = folders.iter().filter_map(Path::filename).map(str::to_owned).collect();
        let present: BTreeSet<_> = names.iter().collect();
        // The copies of models that have gone are collected, so that their folders are deleted only
        // after the lock is released.
        let _removed: Vec<_> =
            self.copies.lock().extract_if(.., |name, _| !present.contains(name)).collect();
        *self.names.lock() = Some((asked, names.clone()));
        Ok(names)
    }

    fn copy(&self, name: &str) -> Result<Arc<Scratch>> {
        let with_model = |error: Error| error.context(format_args!("{}/{name}", self.url));
        let slot = Arc::clone(self.copies.lock().entry(name.to_owned()).or_default());
        let mut slot = slot.lock();
        // The key is parsed, since joining the name to the prefix would percent-encode it.
        let prefix = Path::parse(format!("{}/{name}", self.prefix))
            .map_err(|error| with_model(store_error(error.into())))?;
        let manifest =
            self.runtime.block_on(Manifest::list(&*self.objects, &prefix)).map_err(with_model)?;
        if let Some(copy) = slot.as_mut().filter(|copy| copy.manifest == manifest) {
            copy.last_used = Instant::now();
            return Ok(Arc::clone(&copy.folder));
        }
        let began = Instant::now();
        let folder = Arc::new(Scratch::new_in(&self.scratch_parent).map_err(disk_error)?);
        let earlier = slot.as_ref().map(|copy| (&copy.manifest, copy.folder.path().join(name)));
        let target = folder.path().join(name);
        let fetched = manifest.download(&*self.objects, &target, earlier);
        let byte_size = self.runtime.block_on(fetched).map_err(with_model)?;
        tracing::info!(
            "downloaded {byte_size} bytes of {}/{name} in {:.0?}",
            self.url,
            began.elapsed()
        );
        *slot = Some(LocalCopy { folder: Arc::clone(&folder), manifest, last_used: began });
        drop(slot);
        self.drop_spare_copies();
        Ok(folder)
    }
}

impl fmt::Display for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.url)
    }
}

#[cfg(test)]
mod tests {
    use object_store::{PutOptions, memory::InMemory};

    use super::*;

    // Exceeds the limit "Downloaded copies that no loaded model uses".
    #[test]
    fn the_oldest_spare_copies_are_deleted_and_those_in_use_are_kept() {
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        let objects = Arc::new(InMemory::new());
        let names = ["used", "oldest", "older", "old", "new"];
        for name in names {
            let key = Path::from(format!("models/{name}/weights"));
            let put = objects.put_opts(&key, vec![0; 100].into(), PutOptions::default());
            runtime.block_on(put).unwrap();
        }
        let store = Store {
            url: "memory".to_owned(),
            objects,
            prefix: "models".into(),
            runtime: runtime.handle().clone(),
            scratch_parent: env::temp_dir(),
            names: Mutex::default(),
            copies: Mutex::default(),
            caches_names: false,
            max_spare_bytes: 250,
        };
        let _in_use = store.copy("used").unwrap();
        let folders = names.map(|name| store.copy(name).unwrap().path().to_owned());
        assert_eq!(folders.map(|folder| folder.exists()), [true, false, true, true, true]);
    }
}
