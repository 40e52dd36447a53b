//! The modules that a model imports from outside its folder, as its first import of each found them.

use std::{
    collections::HashMap,
    fs,
    path::{Path, PathBuf},
    sync::Arc,
};

use despina_core::files::{LateFiles, Stamp};
use despina_tensor::{Error, Result};

/// Beyond these, a module is read from its file, and must then not change.
const MAX_KEPT_BYTES: u64 = 16 << 20;
const MAX_MODULE_BYTES: u64 = 1 << 20;
/// Beyond this, modules are imported as installed packages are.
const MAX_PATHS: usize = 20_000;

#[derive(Default)]
pub struct Modules {
    /// Each is under the path that it was imported by, and under its real path.
    known: HashMap<PathBuf, Arc<Module>>,
    kept_bytes: u64,
    pub files: LateFiles,
}

enum Module {
    /// Its bytes, read as Latin-1.
    Kept(String),
    OnDisk(Stamp),
}

impl Modules {
    /// Gives the text to import, or `None` if the worker is to read the file.
    pub fn source(&mut self, path: &Path) -> Result<Option<String>> {
        let real = path.canonicalize().unwrap_or_else(|_| path.to_owned());
        let known = self.known.get(path).or_else(|| self.known.get(&real)).cloned();
        match known.or_else(|| self.add(path, real)).as_deref() {
            Some(Module::Kept(text)) => Ok(Some(text.clone())),
            Some(Module::OnDisk(stamp)) if Stamp::of(path) != Some(*stamp) => {
                Err(Error::unavailable(format!(
                    "{} has changed since the model imported it, and no copy was kept; load the model again",
                    path.display()
                )))
            }
            _ => Ok(None),
        }
    }

    fn add(&mut self, path: &Path, real: PathBuf) -> Option<Arc<Module>> {
        if self.known.len() >= MAX_PATHS || !path.is_file() {
            return None;
        }
        self.files.add(path);
        let stamp = Stamp::of(path)?;
        let fits = stamp.byte_size <= MAX_MODULE_BYTES.min(MAX_KEPT_BYTES - self.kept_bytes);
        let module = Arc::new(match fits.then(|| fs::read(path)) {
            Some(Ok(bytes)) => {
                self.kept_bytes += stamp.byte_size;
                Module::Kept(bytes.into_iter().map(char::from).collect())
            }
            _ => Module::OnDisk(stamp),
        });
        self.known.extend([path.to_owned(), real].map(|path| (path, Arc::clone(&module))));
        Some(module)
    }
}
