//! Reads and writes one repository's folder in the hub's cache, which has this layout:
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

use crate::{HubFile, address::is_safe_name, lock, settings::HubSettings};

/// Another process's download may make no progress for this many download timeouts before we stop
/// waiting for it.
const LOCK_TIMEOUT_FACTOR: u32 = 10;

/// One repository's folder in the cache, seen from one of its files at one revision.
pub struct RepoCache<'a> {
    settings: &'a HubSettings,
    /// The folder's name, `models--OWNER--NAME`.
    name: String,
    file: &'a HubFile,
}

impl<'a> RepoCache<'a> {
    pub fn new(settings: &'a HubSettings, file: &'a HubFile) -> Self {
        Self { settings, name: format!("models--{}", file.repo.replace('/', "--")), file }
    }

    /// Returns the file's path if it is cached, in the revision's commit or in the later commit
    /// that it had to be taken from.
    pub fn find(&self) -> Option<PathBuf> {
        let commit = self.commit();
        let in_commit =
            |commit: &str| Some(self.path("snapshots", commit)).filter(|path| path.is_file());
        in_commit(&commit).or_else(|| {
            let later_commit = read_commit(&self.path(".later", &commit))?;
            in_commit(&later_commit)
        })
    }

    /// Returns whether any file of the revision has been downloaded.
    pub fn has_snapshot(&self) -> bool {
        self.folder("snapshots").join(self.commit()).is_dir()
    }

    /// Returns the paths of the revision's cached files, in its top folder and in the folders
    /// directly below that.
    pub fn paths(&self) -> Vec<String> {
        let list = |folder: &Path| {
            let entries = fs::read_dir(folder).into_iter().flatten().flatten();
            entries.map(|entry| entry.path()).collect::<Vec<_>>()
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

    /// Returns whether the hub has the file in the cached commit, or `None` if the cache cannot
    /// tell.
    pub fn is_on_hub(&self) -> Option<bool> {
        let commit = self.commit();
        let listed = || {
            let json = fs::read(self.folder("trees").join(format!("{commit}.json"))).ok()?;
            let tree: Value = serde_json::from_slice(&json).ok()?;
            let files = tree["files"].as_object().filter(|_| tree["format_version"] == 1)?;
            Some(files.contains_key(&self.file.path))
        };
        // The list takes precedence, since older versions of Despina marked a file as absent after
        // any 404.
        listed().or_else(|| self.path(".no_exist", &commit).is_file().then_some(false))
    }

    /// Records that the hub has said that `commit` lacks the file.
    pub fn mark_absent(&self, commit: &str) -> Result<()> {
        write_atomically(&self.path(".no_exist", commit), "")
    }

    /// Returns the path of the file that records which commit the revision stands for.
    pub fn ref_path(&self) -> PathBuf {
        self.folder("refs").join(&self.file.revision)
    }

    /// Returns the commit that the revision stands for in the cache, or the revision itself if the
    /// cache has no record of it.
    pub fn commit(&self) -> String {
        read_commit(&self.ref_path()).unwrap_or_else(|| self.file.revision.clone())
    }

    /// Returns the path under which content with this ETag is stored.
    pub fn blob(&self, etag: &str) -> PathBuf {
        self.folder("blobs").join(etag)
    }

    /// Waits for any other process that is downloading the blob, and returns a file that keeps
    /// others out until it is dropped. Returns `None` on a file system that has no locks.
    pub fn lock(&self, etag: &str) -> Result<Option<File>> {
        let locks = self.settings.cache.join(".locks").join(&self.name);
        fs::create_dir_all(&locks)?;
        fs::create_dir_all(self.folder("blobs"))?;
        let max_stall = self.settings.download_timeout * LOCK_TIMEOUT_FACTOR;
        lock::acquire(
            &locks.join(format!("{etag}.lock")),
            &self.blob(etag),
            max_stall,
            &self.settings.cancellation,
        )
    }

    /// Makes a finished blob appear in `commit`'s snapshot, and returns its path there.
    ///
    /// A branch that the cache has recorded keeps its commit, because every file that is found
    /// through the branch would otherwise be lost.
    pub fn publish(&self, etag: &str, commit: &str) -> Result<PathBuf> {
        let path = self.path("snapshots", commit);
        if !path.is_file() {
            self.link(etag, &path)?;
        }
        if commit != self.file.revision {
            match read_commit(&self.ref_path()) {
                None => write_atomically(&self.ref_path(), commit)?,
                Some(cached) if cached == commit => {}
                Some(cached) => write_atomically(&self.path(".later", &cached), commit)?,
            }
        }
        Ok(path)
    }

    /// Makes `path` show a blob's content: by a symbolic link, or else a hard link, or else a copy.
    fn link(&self, etag: &str, path: &Path) -> Result<()> {
        if let Some(folder) = path.parent() {
            fs::create_dir_all(folder)?;
        }
        // A link is left dangling when its blob is deleted.
        if path.is_symlink() {
            fs::remove_file(path)?;
        }
        // The link is relative, and climbs out of the file's folders, the commit's, and
        // `snapshots`.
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

    /// Returns the file's path under `part`, which has a folder for each commit.
    fn path(&self, part: &str, commit: &str) -> PathBuf {
        self.folder(part).join(commit).join(&self.file.path)
    }

    fn folder(&self, part: &str) -> PathBuf {
        self.settings.cache.join(&self.name).join(part)
    }
}

/// Reads a file that holds a commit's id. Content that is not safe as a folder's name is ignored.
fn read_commit(path: &Path) -> Option<String> {
    let text = fs::read_to_string(path).ok()?;
    let commit = text.trim();
    is_safe_name(commit).then(|| commit.to_owned())
}

/// Writes a small file so that no reader sees only a part of it.
fn write_atomically(path: &Path, content: &str) -> Result<()> {
    let folder = path.parent().expect("every path here is below the cache");
    fs::create_dir_all(folder)?;
    let permissions = PermissionsExt::from_mode(0o666);
    let mut new = tempfile::Builder::new().permissions(permissions).tempfile_in(folder)?;
    new.write_all(content.as_bytes())?;
    Ok(new.persist(path).map(drop)?)
}
