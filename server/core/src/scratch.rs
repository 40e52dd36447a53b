//! Temporary folders, which only the server's user can enter and whose names cannot be guessed.
//!
//! A process keeps all of them inside one locked folder. The next process deletes such a folder if it
//! finds the lock free, and so clears away what a killed server left.

use std::{
    env,
    fs::{self, File, Permissions},
    io,
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
    sync::{Arc, Weak},
};

use parking_lot::Mutex;

const PREFIX: &str = "despina-scratch-";
/// The file that is locked for as long as the folder's process lives.
const LOCK_FILE: &str = "lock";
const PRIVATE: u32 = 0o700;

static ROOTS: Mutex<Vec<Weak<Root>>> = Mutex::new(Vec::new());

/// An empty folder at first. Dropping it deletes the folder.
pub struct Scratch {
    path: PathBuf,
    _root: Arc<Root>,
}

struct Root {
    parent: PathBuf,
    path: PathBuf,
    _locks: [File; 2],
}

impl Scratch {
    /// Under `TMPDIR`.
    pub fn new() -> io::Result<Self> {
        Self::new_in(&env::temp_dir())
    }

    pub fn new_in(parent: &Path) -> io::Result<Self> {
        let root = Root::shared(parent)?;
        Ok(Self { path: make_private_folder(&root.path, "")?, _root: root })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        remove(&self.path);
    }
}

impl Root {
    fn shared(parent: &Path) -> io::Result<Arc<Self>> {
        let mut roots = ROOTS.lock();
        roots.retain(|root| root.strong_count() > 0);
        // Something else may have emptied the parent since.
        let is_usable = |root: &Arc<Self>| root.parent == parent && is_own_folder(&root.path);
        if let Some(root) = roots.iter().filter_map(Weak::upgrade).find(is_usable) {
            return Ok(root);
        }
        remove_abandoned(parent);
        let path = make_private_folder(parent, PREFIX)?;
        let locks = lock(&path).inspect_err(|_| remove(&path))?;
        let root = Arc::new(Self { parent: parent.to_owned(), path, _locks: locks });
        roots.push(Arc::downgrade(&root));
        Ok(root)
    }
}

impl Drop for Root {
    fn drop(&mut self) {
        remove(&self.path);
    }
}

/// Deletes every scratch folder of this process, which is about to exit without dropping them.
pub fn remove_all() {
    ROOTS.lock().iter().filter_map(Weak::upgrade).for_each(|root| remove(&root.path));
}

/// Deletes what this user's processes have left in `parent` when they were killed.
pub fn remove_abandoned(parent: &Path) {
    for entry in fs::read_dir(parent).into_iter().flatten().flatten() {
        let path = entry.path();
        if entry.file_name().to_string_lossy().starts_with(PREFIX)
            && is_own_folder(&path)
            && File::open(path.join(LOCK_FILE)).is_ok_and(|file| file.try_lock().is_ok())
        {
            remove(&path);
        }
    }
}

fn make_private_folder(parent: &Path, prefix: &str) -> io::Result<PathBuf> {
    let mut builder = tempfile::Builder::new();
    builder.prefix(prefix).rand_bytes(12).permissions(Permissions::from_mode(PRIVATE));
    Ok(builder.tempdir_in(parent)?.keep())
}

fn lock(folder: &Path) -> io::Result<[File; 2]> {
    // The file gets its name only once it is locked, so that no other process finds it free.
    let file = tempfile::NamedTempFile::new_in(folder)?;
    file.as_file().lock()?;
    let file = file.persist(folder.join(LOCK_FILE))?;
    // systemd-tmpfiles deletes old files in /tmp, unless their folder is locked.
    let folder = File::open(folder)?;
    let _ = folder.try_lock_shared();
    Ok([file, folder])
}

fn is_own_folder(path: &Path) -> bool {
    let user = rustix::process::geteuid().as_raw();
    path.symlink_metadata().is_ok_and(|found| found.is_dir() && found.uid() == user)
}

fn remove(folder: &Path) {
    let is_denied = |error: io::Error| error.kind() == io::ErrorKind::PermissionDenied;
    if !fs::remove_dir_all(folder).is_err_and(is_denied) {
        return;
    }
    // An archive may have held folders that are read-only.
    let mut folders = vec![folder.to_owned()];
    while let Some(next) = folders.pop() {
        let _ = fs::set_permissions(&next, Permissions::from_mode(PRIVATE));
        let entries = fs::read_dir(next).into_iter().flatten().flatten();
        folders.extend(entries.map(|entry| entry.path()).filter(|path| is_own_folder(path)));
    }
    let _ = fs::remove_dir_all(folder);
}
