//! Searches for ONNX Runtime's shared library.
//!
//! The first usable library wins, in this order:
//!
//! 1. The file that `ORT_DYLIB_PATH` names. If that is set and unusable, the search fails.
//! 2. The cache folder that `despina install onnxruntime` fills.
//! 3. The `onnxruntime` package of a Python environment.
//! 4. The system's libraries.

use std::{
    env, fs,
    io::Read,
    iter,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    sync::mpsc,
    thread,
    time::{Duration, Instant},
};

use despina_tensor::{Error, Result};
use parking_lot::Mutex;

use super::library::probe;

/// How long `python3` may take to say where its package is.
const PYTHON_TIMEOUT: Duration = Duration::from_secs(5);
/// How long an answer from `python3` is reused.
const PYTHON_ANSWER_LIFETIME: Duration = Duration::from_secs(2);
const SYSTEM_NAMES: [&str; 3] =
    ["libonnxruntime.so.1", "libonnxruntime.so", "libonnxruntime.dylib"];

/// Returns the library's path and its version, or `None` if there is no usable library.
pub fn find() -> Result<Option<(PathBuf, String)>> {
    if let Some(path) = env::var_os("ORT_DYLIB_PATH").filter(|path| !path.is_empty()) {
        // The `ort` crate would resolve a relative path from our executable's folder.
        let path = fs::canonicalize(&path).unwrap_or_else(|_| path.into());
        return match probe(&path) {
            Ok(version) => Ok(Some((path, version))),
            Err(why) => Err(Error::invalid(format!(
                "ORT_DYLIB_PATH is {}, which is not a usable ONNX Runtime: {why}; correct it, or unset it and run `despina install onnxruntime`",
                path.display()
            ))),
        };
    }
    // The chain is lazy, so Python is started only if no earlier folder has a usable library.
    let folders = iter::once(cache_folder())
        .chain(environment_folders())
        .chain(iter::once_with(ask_python_cached).flatten());
    for path in folders.filter_map(|folder| library_in(&folder)) {
        match probe(&path) {
            Ok(version) => return Ok(Some((path, version))),
            Err(why) => tracing::warn!("passing over {}: {why}", path.display()),
        }
    }
    for name in SYSTEM_NAMES {
        if let Ok(version) = probe(Path::new(name)) {
            return Ok(Some((name.into(), version)));
        }
    }
    Ok(None)
}

/// Returns the folder that `despina install onnxruntime` fills.
pub fn cache_folder() -> PathBuf {
    despina_hub::user_cache().join("despina/onnxruntime")
}

/// Returns the library in a folder, if there is one. A wheel names it `libonnxruntime.so.1.N.0` or
/// `libonnxruntime.1.N.0.dylib`.
pub fn library_in(folder: &Path) -> Option<PathBuf> {
    children_with_prefix(folder, "libonnxruntime.").filter(|path| path.is_file()).max()
}

/// Returns the folders to search in an active virtual or conda environment, and in the environment
/// that our own wheel was installed in. These are found without the cost of starting Python.
fn environment_folders() -> impl Iterator<Item = PathBuf> {
    let prefixes = ["VIRTUAL_ENV", "CONDA_PREFIX"]
        .into_iter()
        .filter_map(env::var_os)
        .filter(|prefix| !prefix.is_empty())
        .chain(despina_base::installation::python_environment().map(PathBuf::into_os_string));
    prefixes.flat_map(|prefix| {
        let lib = Path::new(&prefix).join("lib");
        children_with_prefix(&lib, "python3")
            .map(|python| python.join("site-packages/onnxruntime/capi"))
            .chain([lib])
    })
}

/// Calls [`ask_python`], unless that was done a moment ago. Starting Python takes far longer than
/// loading a small model, so models that load together share an answer.
fn ask_python_cached() -> Option<PathBuf> {
    static LAST_ANSWER: Mutex<Option<(Instant, Option<PathBuf>)>> = Mutex::new(None);
    let mut last_answer = LAST_ANSWER.lock();
    if let Some((answered_at, folder)) = &*last_answer
        && answered_at.elapsed() <= PYTHON_ANSWER_LIFETIME
    {
        return folder.clone();
    }
    let folder = ask_python();
    *last_answer = Some((Instant::now(), folder.clone()));
    folder
}

/// Asks the `python3` on `PATH` for the folder of its `onnxruntime` library, without importing that
/// package.
fn ask_python() -> Option<PathBuf> {
    const SCRIPT: &str = "import importlib.util as u; print(u.find_spec('onnxruntime').submodule_search_locations[0])";
    let mut command = Command::new("python3");
    // With `-c`, Python also searches the current folder, which must not get to choose our library.
    command.args(["-c", &format!("import sys; sys.path = [p for p in sys.path if p]; {SCRIPT}")]);
    let mut child =
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().ok()?;
    let mut stdout = child.stdout.take()?;
    // Reading has no timeout, so another thread does it.
    let (sender, receiver) = mpsc::channel();
    thread::spawn(move || {
        let mut text = String::new();
        if stdout.read_to_string(&mut text).is_ok() {
            let _ = sender.send(text);
        }
    });
    let answer = receiver.recv_timeout(PYTHON_TIMEOUT);
    let _ = child.kill();
    let _ = child.wait();
    let answer = answer.ok()?;
    let package_folder = answer.lines().next_back()?;
    Some(Path::new(package_folder).join("capi"))
}

/// Returns the folder's entries whose names start with `prefix`. An unreadable folder has none.
fn children_with_prefix(
    folder: &Path,
    prefix: &'static str,
) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten().filter_map(Result::ok);
    entries
        .filter(move |entry| entry.file_name().to_string_lossy().starts_with(prefix))
        .map(|entry| entry.path())
}
