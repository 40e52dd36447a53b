//! How this program was installed.

use std::{env, path::PathBuf};

/// Returns the Python environment that holds this program, if it was installed as a wheel.
pub fn python_environment() -> Option<PathBuf> {
    // The program is PREFIX/bin/despina.
    let prefix = env::current_exe().ok()?.parent()?.parent()?.to_owned();
    let is_environment = ["pyvenv.cfg", "conda-meta"].iter().any(|mark| prefix.join(mark).exists());
    is_environment.then_some(prefix)
}
