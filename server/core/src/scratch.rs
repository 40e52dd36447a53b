//! Temporary folders, which only the server's user can enter and whose names cannot be guessed.
//!
//! A process keeps all of them inside one locked folder. The current process deletes such a folder if it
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
const OWNER_ONLY: u32 = 0o700;

/// This process's roots. There is one for each parent folder that has scratch folders.
static ROOTS: Mutex<Vec<Weak<ScratchRoot>>> = Mutex::new(Vec::new());

/// A temporary folder, which is empty at first. Dropping this deletes the folder.
pub struct Scratch {
    path: PathBuf,
    _root: Arc<ScratchRoot>,
}

/// The locked folder that holds all of this process's scratch folders under one parent.
struct ScratchRoot {
    parent: PathBuf,
    path: PathBuf,
    _locks: [File; 2],
}

impl Scratch {
    /// Makes a folder under `TMPDIR`.
    pub fn new() -> io::Result<Self> {
        Self::new_in(&env::temp_dir())
    }

    pub fn new_in(parent: &Path) -> io::Result<Self> {
        let root = ScratchRoot::get_or_create(parent)?;
        Ok(Self { path: make_private_folder(&root.path, "")?, _root: root })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        remove_folder(&self.path);
    }
}

impl ScratchRoot {
    /// Returns this process's root under `parent`, and makes it if there is none.
    fn get_or_create(parent: &Path) -> io::Result<Arc<Self>> {
        let mut roots = ROOTS.lock();
        roots.retain(|root| root.strong_count() > 0);
        // Something else may have emptied the parent since.
        let is_usable = |root: &Arc<Self>| root.parent == parent && is_own_folder(&root.path);
        if let Some(root) = roots.iter().filter_map(Weak::upgrade).find(is_usable) {
            return Ok(root);
        }
        remove_abandoned(parent);
        let path = make_private_folder(parent, PREFIX)?;
        let locks = lock_folder(&path).inspect_err(|_| remove_folder(&path))?;
        let root = Arc::new(Self { parent: parent.to_owned(), path, _locks: locks });
        roots.push(Arc::downgrade(&root));
        Ok(root)
    }
}

impl Drop for ScratchRoot {
    fn drop(&mut self) {
        remove_folder(&self.path);
    }
}

/// Deletes every scratch folder of this process, which is about to exit without dropping them.
pub fn remove_all() {
    for root in ROOTS.lock().iter().filter_map(Weak::upgrade) {
        remove_folder(&root.path);
    }
}

/// Deletes what this user's processes have left in `parent` when they were killed.
pub fn remove_abandoned(parent: &Path) {
    for entry in fs::read_dir(parent).into_iter().flatten().flatten() {
        let path = entry.path();
        if entry.file_name().to_string_lossy().starts_with(PREFIX)
            && is_own_folder(&path)
            && File::open(path.join(LOCK_FILE)).is_ok_and(|file| file.try_lock().is_ok())
        {
            remove_folder(&path);
        }
    }
}

fn make_private_folder(parent: &Path, prefix: &str) -> io::Result<PathBuf> {
    let mut builder = tempfile::Builder::new();
    builder.prefix(prefix).rand_bytes(12).permissions(Permissions::from_mode(OWNER_ONLY));
    Ok(builder.tempdir_in(parent)?.keep())
}

/// Locks a root against other servers, and against the cleaner of temporary files. The locks last until
/// the two files are closed.
fn lock_folder(folder: &Path) -> io::Result<[File; 2]> {
    // The file gets its name only once it is locked, so that no other process finds it free.
    let file = tempfile::NamedTempFile::new_in(folder)?;
    file.as_file().lock()?;
    let file = file.persist(folder.join(LOCK_FILE))?;
    // systemd-tmpfiles deletes old files in /tmp, unless their folder is locked.
    let folder = File::open(folder)?;
    let _ = folder.try_lock_shared();
    Ok([file, folder])
}

/// Returns whether a path is a folder of this user's, and not a link to one.
fn is_own_folder(path: &Path) -> bool {
    let user = rustix::process::geteuid().as_raw();
    path.symlink_metadata().is_ok_and(|metadata| metadata.is_dir() && metadata.uid() == user)
}

/// Deletes a folder as far as it can, and reports no failure.
fn remove_folder(folder: &Path) {
    let is_denied = |error: io::Error| error.kind() == io::ErrorKind::PermissionDenied;
    if !fs::remove_dir_all(folder).is_err_and(is_denied) {
        return;
    }
    // An archive may have held folders that are read-only.
    let mut folders = vec![folder.to_owned()];
    while let Some(current) = folders.pop() {
        let _ = fs::set_permissions(&current, Permissions::from_mode(OWNER_ONLY));
        let entries = fs::read_dir(current).into_iter().flatten().flatten();
        folders.extend(entries.map(|entry| entry.path()).filter(|path| is_own_folder(path)));
    }
    let _ = fs::remove_dir_all(folder);
}
