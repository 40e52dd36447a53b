//! One model's objects, and making a folder of them.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{self, Write},
    path::{Path, PathBuf},
};

use despina_core::config::stays_inside;
use despina_tensor::{Error, Quoted, Result};
use futures_util::{StreamExt, TryStreamExt, stream};
use object_store::{GetOptions, GetRange, ObjectMeta, ObjectStore, path::Path as Key};

use crate::failure;

const MAX_OBJECTS: usize = 100_000;
const DOWNLOADS_AT_ONCE: usize = 8;

/// By path inside the model's folder.
#[derive(PartialEq)]
pub struct Manifest(BTreeMap<PathBuf, ObjectMeta>);

impl Manifest {
    pub async fn list(objects: &dyn ObjectStore, prefix: &Key) -> Result<Self> {
        let (mut listing, mut files) = (objects.list(Some(prefix)), BTreeMap::new());
        while let Some(object) = listing.try_next().await.map_err(failure)? {
            let key = object.location.as_ref();
            let Some(path) = key.strip_prefix(prefix.as_ref()).and_then(|it| it.strip_prefix('/'))
            else {
                continue;
            };
            if !stays_inside(path) {
                let problem =
                    format!("object {} leaves the model's folder; rename it", Quoted(key));
                return Err(Error::invalid(problem));
            } else if files.len() == MAX_OBJECTS {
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

    /// Takes what is unchanged from an `earlier` copy. Gives how many bytes it had to fetch.
    pub async fn download(
        &self,
        objects: &dyn ObjectStore,
        folder: &Path,
        earlier: Option<(&Self, PathBuf)>,
    ) -> Result<u64> {
        let (mut fetches, mut links) = (Vec::new(), Vec::new());
        for (path, object) in &self.0 {
            let (file, is_folder) = (folder.join(path), self.is_folder(path, object));
            let inside = if is_folder { &file } else { file.parent().unwrap_or(folder) };
            fs::create_dir_all(inside).map_err(cannot_store)?;
            match earlier.as_ref().filter(|it| it.0.0.get(path) == Some(object)) {
                _ if is_folder => {}
                Some((_, old)) if old.join(path).is_file() => links.push((old.join(path), file)),
                _ => fetches.push((object, file)),
            }
        }
        let byte_size = fetches.iter().map(|it| it.0.size).sum();
        let fetch = async |(object, file): (&ObjectMeta, PathBuf)| {
            fetch(objects, object, &file)
                .await
                .map_err(|it| it.context(Quoted(object.location.as_ref())))
        };
        stream::iter(fetches)
            .map(fetch)
            .buffer_unordered(DOWNLOADS_AT_ONCE)
            .try_collect::<()>()
            .await?;
        for (old, new) in links {
            fs::hard_link(&old, &new)
                .or_else(|_| fs::copy(old, new).map(drop))
                .map_err(cannot_store)?;
        }
        Ok(byte_size)
    }

    /// Consoles mark a folder with an empty object whose name ends in a slash, which a listing drops.
    fn is_folder(&self, path: &Path, object: &ObjectMeta) -> bool {
        let is_version = path.to_string_lossy().bytes().all(|byte| byte.is_ascii_digit());
        let next = self.0.range(path.to_owned()..).nth(1);
        object.size == 0 && (is_version || next.is_some_and(|(next, _)| next.starts_with(path)))
    }
}

/// The store's client resumes a broken answer only a few times in all, however far it has come. So
/// the download asks again for the rest for as long as each request brings more.
async fn fetch(objects: &dyn ObjectStore, object: &ObjectMeta, file: &Path) -> Result<()> {
    let mut file = File::create(file).map_err(cannot_store)?;
    let mut received = 0;
    while received < object.size {
        let start = received;
        let options = GetOptions {
            // So that no copy mixes an object's new content with the others' old, or with its own.
            if_match: object.e_tag.clone(),
            range: (start > 0).then_some(GetRange::Bounded(start..object.size)),
            ..Default::default()
        };
        let answer = objects.get_opts(&object.location, options).await.map_err(failure)?;
        let mut parts = answer.into_stream();
        let cause = loop {
            match parts.next().await {
                Some(Ok(part)) if received + part.len() as u64 > object.size => {
                    let problem = format!("more than its {} bytes came; try again", object.size);
                    return Err(Error::unavailable(problem));
                }
                Some(Ok(part)) => {
                    received += part.len() as u64;
                    file.write_all(&part).map_err(cannot_store)?;
                }
                Some(Err(error)) => break failure(error),
                None => {
                    let size = object.size;
                    break Error::unavailable(format!(
                        "{received} of its {size} bytes came; try again"
                    ));
                }
            }
        };
        if received < object.size && (received == start || object.e_tag.is_none()) {
            return Err(cause);
        }
    }
    Ok(())
}

pub fn cannot_store(error: io::Error) -> Error {
    Error::unavailable(format!("cannot store the copy: {error}; set TMPDIR to a folder with room"))
}
