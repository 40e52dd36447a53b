//! Keeps the source of the modules that a model imports from outside its folder, such as helpers
//! that several models share. A restarted worker then runs the same code as the first worker did.

use std::{
    collections::HashMap,
    fs,
    path::{Path, PathBuf},
    sync::Arc,
};

use despina_core::files::{FileStamp, LateFiles};
use despina_tensor::{Error, Result};

/// The most source that is kept, in all and for one module. A module beyond these limits is read
/// from its file, which must then not change.
const MAX_KEPT_BYTES: u64 = 16 << 20;
const MAX_MODULE_BYTES: u64 = 1 << 20;
/// Beyond this many paths, modules are not tracked, and are imported as installed packages are.
const MAX_PATHS: usize = 20_000;

/// One model's external modules, each as its first import found it.
#[derive(Default)]
pub struct ExternalModules {
    /// Each module is listed under the path that it was imported by, and under its real path.
    known: HashMap<PathBuf, Arc<ModuleSource>>,
    kept_bytes: u64,
    /// The modules' files, which the repository watches for changes.
    pub files: LateFiles,
}

enum ModuleSource {
    /// The file's bytes, decoded as Latin-1 so that JSON can carry any of them.
    Kept(String),
    /// No copy was kept, and the file must still have this stamp.
    OnDisk(FileStamp),
}

impl ExternalModules {
    /// Returns the source to import, or `None` if the worker is to read the file itself.
    pub fn source(&mut self, path: &Path) -> Result<Option<String>> {
        let real_path = path.canonicalize().unwrap_or_else(|_| path.to_owned());
        let known = self.known.get(path).or_else(|| self.known.get(&real_path)).cloned();
        match known.or_else(|| self.add(path, real_path)).as_deref() {
            Some(ModuleSource::Kept(text)) => Ok(Some(text.clone())),
            Some(ModuleSource::OnDisk(stamp)) if FileStamp::of(path) != Some(*stamp) => {
                Err(Error::unavailable(format!(
                    "{} has changed since the model imported it, and no copy was kept; load the model again",
                    path.display()
                )))
            }
            _ => Ok(None),
        }
    }

    /// Records a module that is imported for the first time. Returns `None` if it is not tracked.
    fn add(&mut self, path: &Path, real_path: PathBuf) -> Option<Arc<ModuleSource>> {
        if self.known.len() >= MAX_PATHS || !path.is_file() {
            return None;
        }
        self.files.add(path);
        let stamp = FileStamp::of(path)?;
        let fits = stamp.byte_size <= MAX_MODULE_BYTES.min(MAX_KEPT_BYTES - self.kept_bytes);
        let module = if fits && let Ok(bytes) = fs::read(path) {
            self.kept_bytes += stamp.byte_size;
            ModuleSource::Kept(bytes.into_iter().map(char::from).collect())
        } else {
            ModuleSource::OnDisk(stamp)
        };
        let module = Arc::new(module);
        self.known.extend([path.to_owned(), real_path].map(|path| (path, Arc::clone(&module))));
        Some(module)
    }
}
