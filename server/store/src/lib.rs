//! Model repositories in S3, Google Cloud Storage and Azure. This crate knows no model's format.
//!
//! A model is served from a copy on disk. A copy is made in a folder of its own, is handed out only when
//! it is whole, and is never changed. So a download that breaks off harms nothing.

mod address;
mod download;

use std::{
    collections::BTreeMap,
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
    address::Address,
    download::{Manifest, cannot_store},
};

/// Copies that no loaded model uses are kept for the next load, up to this much.
const MAX_SPARE_BYTES: u64 = 16 << 30;
/// So that a run of requests for unknown models is not a run of listings.
const NAMES_LIFETIME: Duration = Duration::from_secs(1);

pub struct Store {
    url: String,
    objects: Arc<dyn ObjectStore>,
    prefix: Path,
    runtime: Handle,
    /// Where the copies go.
    scratch_parent: PathBuf,
    /// With when they were asked for.
    names: Mutex<Option<(Instant, Vec<String>)>>,
    /// Each is locked while its model is downloaded.
    copies: Mutex<BTreeMap<String, Arc<Mutex<Option<Copy>>>>>,
    keeps_names: bool,
    max_spare_bytes: u64,
}

struct Copy {
    folder: Arc<Scratch>,
    manifest: Manifest,
    used: Instant,
}

impl Store {
    /// Asks nothing of the store yet. Its calls wait for `runtime`, so none may be made on it.
    /// With `keeps_names`, a new model may take a second to be seen, and a failed listing does not keep
    /// other repositories' models from loading.
    pub fn open(url: &str, runtime: Handle, keeps_names: bool) -> Result<Self> {
        let Address { objects, prefix, scratch_variable } = Address::parse(url)?;
        let scratch_parent =
            env::var_os(scratch_variable).map_or_else(env::temp_dir, PathBuf::from);
        // This finds a folder that cannot be written at the start, and not at the first load.
        Scratch::new_in(&scratch_parent).map_err(cannot_store)?;
        Ok(Self {
            url: url.trim_end_matches('/').to_owned(),
            objects,
            prefix,
            runtime,
            scratch_parent,
            names: Mutex::default(),
            copies: Mutex::default(),
            keeps_names,
            max_spare_bytes: MAX_SPARE_BYTES,
        })
    }

    fn drop_spare_copies(&self) {
        let slots = Vec::from_iter(self.copies.lock().values().cloned());
        let mut spare = Vec::from_iter(slots.iter().filter_map(|slot| slot.try_lock()));
        spare.retain(|slot| slot.as_ref().is_some_and(|it| Arc::strong_count(&it.folder) == 1));
        spare.sort_by_key(|slot| std::cmp::Reverse(slot.as_ref().map(|it| it.used)));
        let mut total = 0;
        for slot in &mut spare {
            total += slot.as_ref().map_or(0, |it| it.manifest.byte_size());
            slot.take_if(|_| total > self.max_spare_bytes);
        }
    }
}

impl Bucket for Store {
    fn names(&self) -> Result<Vec<String>> {
        let asked = Instant::now();
        let is_fresh = |it: &&(Instant, _)| self.keeps_names && asked - it.0 < NAMES_LIFETIME;
        if let Some((_, names)) = self.names.lock().as_ref().filter(is_fresh) {
            return Ok(names.clone());
        }
        let listing = self.runtime.block_on(self.objects.list_with_delimiter(Some(&self.prefix)));
        let folders = match listing.map_err(|error| failure(error).context(&self.url)) {
            Ok(listing) => listing.common_prefixes,
            Err(error) => {
                let mut known = self.names.lock();
                let Some((at, names)) = known.as_mut().filter(|_| self.keeps_names) else {
                    return Err(error);
                };
                tracing::warn!("{error}; its models are taken to be the same");
                *at = Instant::now();
                return Ok(names.clone());
            }
        };
        let names = Vec::from_iter(folders.iter().filter_map(Path::filename).map(str::to_owned));
        let present = std::collections::BTreeSet::from_iter(&names);
        let _gone =
            Vec::from_iter(self.copies.lock().extract_if(.., |name, _| !present.contains(name)));
        *self.names.lock() = Some((asked, names.clone()));
        Ok(names)
    }

    fn copy(&self, name: &str) -> Result<Arc<Scratch>> {
        let about = |error: Error| error.context(format_args!("{}/{name}", self.url));
        let slot = Arc::clone(self.copies.lock().entry(name.to_owned()).or_default());
        let mut slot = slot.lock();
        // Parsed, since joining would escape the name.
        let prefix = Path::parse(format!("{}/{name}", self.prefix))
            .map_err(|it| about(failure(it.into())))?;
        let manifest =
            self.runtime.block_on(Manifest::list(&*self.objects, &prefix)).map_err(about)?;
        if let Some(copy) = slot.as_mut().filter(|copy| copy.manifest == manifest) {
            copy.used = Instant::now();
            return Ok(Arc::clone(&copy.folder));
        }
        let began = Instant::now();
        let folder = Arc::new(Scratch::new_in(&self.scratch_parent).map_err(cannot_store)?);
        let earlier = slot.as_ref().map(|it| (&it.manifest, it.folder.path().join(name)));
        let target = folder.path().join(name);
        let fetched = manifest.download(&*self.objects, &target, earlier);
        let byte_size = self.runtime.block_on(fetched).map_err(about)?;
        tracing::info!(
            "downloaded {byte_size} bytes of {}/{name} in {:.0?}",
            self.url,
            began.elapsed()
        );
        *slot = Some(Copy { folder: Arc::clone(&folder), manifest, used: began });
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

fn failure(error: object_store::Error) -> Error {
    if let object_store::Error::InvalidPath { source } = &error {
        return Error::invalid(format!(
            "an object's key cannot be a file's path; rename or delete it: {source}"
        ));
    }
    let root = std::iter::successors(std::error::Error::source(&error), |it| it.source()).last();
    let mut text = error.to_string();
    text.extend(
        root.map(ToString::to_string).filter(|it| !text.contains(it)).map(|it| format!(": {it}")),
    );
    // A URL's query may hold a signature, and so may the store's account of a request.
    let mut words = text
        .split_whitespace()
        .map(|word| word.split_once('?').filter(|it| it.0.contains("://")).map_or(word, |it| it.0));
    let text = Vec::from_iter(words.by_ref()).join(" ");
    let text = text.split("</Message>").next().unwrap_or_default();
    Error::unavailable(format!("{text}; check the address, the credentials and the network"))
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
            keeps_names: false,
            max_spare_bytes: 250,
        };
        let _in_use = store.copy("used").unwrap();
        let folders = names.map(|name| store.copy(name).unwrap().path().to_owned());
        assert_eq!(folders.map(|folder| folder.exists()), [true, false, true, true, true]);
    }
}
