//! Lists one model's objects, and downloads them into a folder.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::Write,
    path::{Path, PathBuf},
};

use despina_core::config::stays_inside;
use despina_tensor::{Error, Quoted, Result};
use futures_util::{StreamExt, TryStreamExt, stream};
use object_store::{GetOptions, GetRange, ObjectMeta, ObjectStore, path::Path as Key};

use crate::error::{disk_error, store_error};

const MAX_OBJECTS: usize = 100_000;
const MAX_CONCURRENT_DOWNLOADS: usize = 8;

/// A model's objects, by their paths inside the model's folder. Two manifests are equal if no
/// object has changed between them.
#[derive(PartialEq)]
pub struct Manifest(BTreeMap<PathBuf, ObjectMeta>);

impl Manifest {
    /// Lists the objects under a model's prefix, and refuses any whose key leads out of it.
    pub async fn list(objects: &dyn ObjectStore, prefix: &Key) -> Result<Self> {
        let mut listing = objects.list(Some(prefix));
        let mut files = BTreeMap::new();
        while let Some(object) = listing.try_next().await.map_err(store_error)? {
            let key = object.location.as_ref();
            let path = key.strip_prefix(prefix.as_ref()).and_then(|rest| rest.strip_prefix('/'));
            let Some(path) = path else { continue };
            if !stays_inside(path) {
                let problem =
                    format!("object {} leaves the model's folder; rename it", Quoted(key));
                return Err(Error::invalid(problem));
            }
            if files.len() == MAX_OBJECTS {
                return Err(Error::invalid(format!(
                    "a model may have at most {MAX_OBJECTS} objects"
                )));
            }
            files.insert(path.into(), object);
        }
        Ok(Self(files))
    }

    pub fn byte_size(&self) -> u64 {
        self.0.values().map(|object| object.size).sum()
    }

    /// Fills `folder` with the objects, and returns how many bytes had to be fetched.
    ///
    /// `earlier` is the manifest and the folder of an earlier copy. Files that have not changed
    /// since then are linked or copied from there.
    pub async fn download(
        &self,
        objects: &dyn ObjectStore,
        folder: &Path,
        earlier: Option<(&Self, PathBuf)>,
    ) -> Result<u64> {
        let mut fetches = Vec::new();
        let mut links = Vec::new();
        for (path, object) in &self.0 {
            let file = folder.join(path);
            if self.is_folder_marker(path, object) {
                fs::create_dir_all(&file).map_err(disk_error)?;
                continue;
            }
            fs::create_dir_all(file.parent().unwrap_or(folder)).map_err(disk_error)?;
            if let Some((earlier_manifest, earlier_folder)) = &earlier
                && earlier_manifest.0.get(path) == Some(object)
                && earlier_folder.join(path).is_file()
            {
                links.push((earlier_folder.join(path), file));
            } else {
                fetches.push((object, file));
            }
        }
        let byte_size = fetches.iter().map(|(object, _)| object.size).sum();
        let fetch = async |(object, file): (&ObjectMeta, PathBuf)| {
            let fetched = fetch_object(objects, object, &file).await;
            fetched.map_err(|error| error.context(Quoted(object.location.as_ref())))
        };
        stream::iter(fetches)
            .map(fetch)
            .buffer_unordered(MAX_CONCURRENT_DOWNLOADS)
            .try_collect::<()>()
            .await?;
        for (old, new) in links {
            fs::hard_link(&old, &new)
                .or_else(|_| fs::copy(old, new).map(drop))
                .map_err(disk_error)?;
        }
        Ok(byte_size)
    }

    /// Returns whether an object only stands for a folder.
    ///
    /// Web consoles mark a folder with an empty object whose key ends in a slash, but a listing
    /// drops that slash. So an empty object counts as a folder if it is named like a version, or if
    /// other objects lie below it.
    fn is_folder_marker(&self, path: &Path, object: &ObjectMeta) -> bool {
        let is_version = path.to_string_lossy().bytes().all(|byte| byte.is_ascii_digit());
        let next = self.0.range(path.to_owned()..).nth(1);
        object.size == 0 && (is_version || next.is_some_and(|(next, _)| next.starts_with(path)))
    }
}

/// Downloads one object into `file`.
///
/// The store's client resumes a broken response only a few times in all, however far it has come.
/// So this requests the rest again for as long as each request brings more.
async fn fetch_object(objects: &dyn ObjectStore, object: &ObjectMeta, file: &Path) -> Result<()> {
    let mut file = File::create(file).map_err(disk_error)?;
    let mut received = 0;
    while received < object.size {
        let start = received;
        let options = GetOptions {
            // This fails the download if the object has changed since the listing, so that a copy
            // never mixes old content with new.
            if_match: object.e_tag.clone(),
            range: (start > 0).then_some(GetRange::Bounded(start..object.size)),
            ..Default::default()
        };
        let answer = objects.get_opts(&object.location, options).await.map_err(store_error)?;
        let mut parts = answer.into_stream();
        let cause = loop {
            match parts.next().await {
                Some(Ok(part)) if received + part.len() as u64 > object.size => {
                    let problem = format!("more than its {} bytes came; try again", object.size);
                    return Err(Error::unavailable(problem));
                }
                Some(Ok(part)) => {
                    received += part.len() as u64;
                    file.write_all(&part).map_err(disk_error)?;
                }
                Some(Err(error)) => break store_error(error),
                None => {
                    let size = object.size;
                    break Error::unavailable(format!(
                        "{received} of its {size} bytes came; try again"
                    ));
                }
            }
        };
        // Without an ETag, a further request could bring the rest of another version.
        if received < object.size && (received == start || object.e_tag.is_none()) {
            return Err(cause);
        }
    }
    Ok(())
}
