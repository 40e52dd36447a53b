//! The layout of one repository in the hub's cache.
//!
//! | Path | Holds |
//! |---|---|
//! | `blobs/ETAG` | A file's content |
//! | `snapshots/COMMIT/PATH` | A link to a blob |
//! | `refs/REVISION` | The commit that a branch or a tag stands for |
//! | `.no_exist/COMMIT/PATH` | Nothing. The hub has said that the commit lacks the file. |
//! | `trees/COMMIT.json` | A list of all the commit's files, which `hf download` writes |
//! | `.later/COMMIT/PATH` | The later commit that a file had to be taken from. Only we use this. |

use std::{
    fs::{self, File},
    io::{ErrorKind, Result, Write},
    os::unix::fs::{PermissionsExt, symlink},
    path::{Path, PathBuf},
};

use serde_json::Value;

use crate::{HubFile, environment::Settings, is_plain_name, lock};

/// How many times longer than a silent hub another process's download may stand still.
const LOCK_TIMEOUT_FACTOR: u32 = 10;

pub struct RepoCache<'a> {
    settings: &'a Settings,
    name: String,
    file: &'a HubFile,
}

impl<'a> RepoCache<'a> {
    pub fn new(settings: &'a Settings, file: &'a HubFile) -> Self {
        Self { settings, name: format!("models--{}", file.repo.replace('/', "--")), file }
    }

    pub fn find(&self) -> Option<PathBuf> {
        let commit = self.commit();
        let in_commit =
            |commit: &str| Some(self.path("snapshots", commit)).filter(|it| it.is_file());
        in_commit(&commit).or_else(|| in_commit(&read_commit(&self.path(".later", &commit))?))
    }

    /// Whether any file of the revision has been downloaded.
    pub fn has_snapshot(&self) -> bool {
        self.folder("snapshots").join(self.commit()).is_dir()
    }

    /// Of the revision's files, in its top folder and those directly below.
    pub fn paths(&self) -> Vec<String> {
        let list = |folder: &Path| {
            let entries = fs::read_dir(folder).into_iter().flatten().flatten();
            Vec::from_iter(entries.map(|entry| entry.path()))
        };
        let mut paths = Vec::new();
        for part in ["snapshots", ".later"] {
            let root = self.folder(part).join(self.commit());
            let files = list(&root)
                .into_iter()
                .flat_map(|path| if path.is_dir() { list(&path) } else { vec![path] })
                .filter(|path| path.is_file());
            paths.extend(
                files.filter_map(|path| Some(path.strip_prefix(&root).ok()?.to_str()?.to_owned())),
            );
        }
        paths
    }

    /// Whether the hub has the file in the cached commit, if the cache can tell.
    pub fn is_on_hub(&self) -> Option<bool> {
        let commit = self.commit();
        let listed = || {
            let json = fs::read(self.folder("trees").join(format!("{commit}.json"))).ok()?;
            let tree: Value = serde_json::from_slice(&json).ok()?;
            let files = tree["files"].as_object().filter(|_| tree["format_version"] == 1)?;
            Some(files.contains_key(&self.file.path))
        };
        // The list comes first, since older versions of ours took any 404 for an absence.
        listed().or_else(|| self.path(".no_exist", &commit).is_file().then_some(false))
    }

    pub fn note_absent(&self, commit: &str) -> Result<()> {
        write(&self.path(".no_exist", commit), "")
    }

    pub fn reference(&self) -> PathBuf {
        self.folder("refs").join(&self.file.revision)
    }

    /// The commit that the revision stands for in the cache, or else the revision itself.
    pub fn commit(&self) -> String {
        read_commit(&self.reference()).unwrap_or_else(|| self.file.revision.clone())
    }

    pub fn blob(&self, etag: &str) -> PathBuf {
        self.folder("blobs").join(etag)
    }

    /// Waits for any other process that is downloading the blob, and keeps the rest out. Gives `None`
    /// on a file system that has no locks.
    pub fn lock(&self, etag: &str) -> Result<Option<File>> {
        let locks = self.settings.cache.join(".locks").join(&self.name);
        fs::create_dir_all(&locks)?;
        fs::create_dir_all(self.folder("blobs"))?;
        let max_stall = self.settings.download_timeout * LOCK_TIMEOUT_FACTOR;
        lock::acquire(
            &locks.join(format!("{etag}.lock")),
            &self.blob(etag),
            max_stall,
            &self.settings.interrupt,
        )
    }

    /// Makes a finished blob appear under the file's path. A branch that is in the cache stays where
    /// it is, because every file that is found through it would otherwise be lost.
    pub fn publish(&self, etag: &str, commit: &str) -> Result<PathBuf> {
        let path = self.path("snapshots", commit);
        if !path.is_file() {
            self.link(etag, &path)?;
        }
        if commit != self.file.revision {
            match read_commit(&self.reference()) {
                None => write(&self.reference(), commit)?,
                Some(cached) if cached == commit => {}
                Some(cached) => write(&self.path(".later", &cached), commit)?,
            }
        }
        Ok(path)
    }

    fn link(&self, etag: &str, path: &Path) -> Result<()> {
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        // A link is left dangling when its blob is deleted.
        if path.is_symlink() {
            fs::remove_file(path)?;
        }
        let up = "../".repeat(self.file.path.split('/').count() + 1);
        if self.settings.makes_symlinks {
            match symlink(format!("{up}blobs/{etag}"), path) {
                // Some network file systems and mounted buckets have no links.
                Err(error)
                    if [ErrorKind::Unsupported, ErrorKind::PermissionDenied]
                        .contains(&error.kind()) => {}
                Err(error) if error.kind() == ErrorKind::AlreadyExists => return Ok(()),
                outcome => return outcome,
            }
        }
        let blob = self.blob(etag);
        if fs::symlink_metadata(&blob)?.is_file() && fs::hard_link(&blob, path).is_ok() {
            return Ok(());
        }
        let copy = tempfile::NamedTempFile::new_in(self.folder("blobs"))?;
        fs::copy(blob, copy.path())?;
        Ok(copy.persist(path).map(drop)?)
    }

    /// The file's place under `part`, which has a folder for each commit.
    fn path(&self, part: &str, commit: &str) -> PathBuf {
        self.folder(part).join(commit).join(&self.file.path)
    }

    fn folder(&self, part: &str) -> PathBuf {
        self.settings.cache.join(&self.name).join(part)
    }
}

fn read_commit(path: &Path) -> Option<String> {
    Some(fs::read_to_string(path).ok()?.trim().to_owned()).filter(|commit| is_plain_name(commit))
}

/// Writes a small file so that no reader sees a part of it.
fn write(path: &Path, content: &str) -> Result<()> {
    let folder = path.parent().expect("every path here is below the cache");
    fs::create_dir_all(folder)?;
    let permissions = PermissionsExt::from_mode(0o666);
    let mut new = tempfile::Builder::new().permissions(permissions).tempfile_in(folder)?;
    new.write_all(content.as_bytes())?;
    Ok(new.persist(path).map(drop)?)
}
