//! The folder that holds one process's copies. The next process clears away what a killed one left.

use std::{
    env,
    fs::{self, File},
    path::PathBuf,
};

use despina_tensor::Result;
use tempfile::{Builder, TempDir};

use crate::download::cannot_store;

const PREFIX: &str = "despina-store-";
/// Locked for as long as the folder's process lives.
const LOCK: &str = "lock";

pub struct Scratch {
    root: TempDir,
    _lock: File,
}

impl Scratch {
    pub fn new(variable: &str) -> Result<Self> {
        let parent = env::var_os(variable).map_or_else(env::temp_dir, PathBuf::from);
        for entry in fs::read_dir(&parent).into_iter().flatten().flatten() {
            let is_ours = entry.file_name().to_string_lossy().starts_with(PREFIX)
                && entry.file_type().is_ok_and(|kind| kind.is_dir());
            if is_ours && File::open(entry.path().join(LOCK)).is_ok_and(|it| it.try_lock().is_ok())
            {
                let _ = fs::remove_dir_all(entry.path());
            }
        }
        let make = || {
            let private = std::os::unix::fs::PermissionsExt::from_mode(0o700);
            let root = Builder::new().prefix(PREFIX).permissions(private).tempdir_in(&parent)?;
            // It has its name only once it is locked.
            let lock = tempfile::NamedTempFile::new_in(&root)?;
            lock.as_file().lock()?;
            let _lock = lock.persist(root.path().join(LOCK))?;
            Ok(Self { root, _lock })
        };
        make().map_err(cannot_store)
    }

    pub fn folder(&self) -> Result<TempDir> {
        TempDir::new_in(&self.root).map_err(cannot_store)
    }

    pub fn remove(&self) {
        let _ = fs::remove_dir_all(&self.root);
    }
}
