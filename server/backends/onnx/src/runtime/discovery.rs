//! Where ONNX Runtime's library may be, in the order in which we look.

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

const PYTHON_PATIENCE: Duration = Duration::from_secs(5);
const SYSTEM_NAMES: [&str; 3] =
    ["libonnxruntime.so.1", "libonnxruntime.so", "libonnxruntime.dylib"];

/// The library's path and version.
pub fn find() -> Result<Option<(PathBuf, String)>> {
    if let Some(path) =
        env::var_os("ORT_DYLIB_PATH").filter(|path| !path.is_empty()).map(PathBuf::from)
    {
        // `ort` would take a relative path to start at our executable.
        let path = fs::canonicalize(&path).unwrap_or(path);
        return match probe(&path) {
            Ok(version) => Ok(Some((path, version))),
            Err(why) => Err(Error::invalid(format!(
                "ORT_DYLIB_PATH is {}, which is not a usable ONNX Runtime: {why}; correct it, or unset it and run `despina install onnxruntime`",
                path.display()
            ))),
        };
    }
    let folders = iter::once(cache_folder())
        .chain(environment_folders())
        .chain(iter::once_with(ask_python_seldom).flatten());
    let installed =
        folders.filter_map(|folder| library_in(&folder)).find_map(|path| match probe(&path) {
            Ok(version) => Some((path, version)),
            Err(why) => {
                tracing::warn!("passing over {}: {why}", path.display());
                None
            }
        });
    Ok(installed.or_else(|| {
        SYSTEM_NAMES.iter().find_map(|name| Some((name.into(), probe(Path::new(name)).ok()?)))
    }))
}

pub fn cache_folder() -> PathBuf {
    despina_hub::user_cache().join("despina/onnxruntime")
}

/// A wheel names it `libonnxruntime.so.1.N.0` or `libonnxruntime.1.N.0.dylib`.
pub fn library_in(folder: &Path) -> Option<PathBuf> {
    children(folder, "libonnxruntime.").filter(|path| path.is_file()).max()
}

/// In an active virtual or conda environment, or in the one that our wheel was installed in. Found without the cost of starting Python.
fn environment_folders() -> impl Iterator<Item = PathBuf> {
    let prefixes = ["VIRTUAL_ENV", "CONDA_PREFIX"]
        .into_iter()
        .filter_map(env::var_os)
        .filter(|prefix| !prefix.is_empty())
        .chain(despina_core::own_environment().map(PathBuf::into_os_string));
    prefixes.flat_map(|prefix| {
        let lib = Path::new(&prefix).join("lib");
        children(&lib, "python3")
            .map(|python| python.join("site-packages/onnxruntime/capi"))
            .chain([lib])
    })
}

/// Starting Python takes far longer than loading a small model, so models that load together share an answer.
fn ask_python_seldom() -> Option<PathBuf> {
    static LAST: Mutex<Option<(Instant, Option<PathBuf>)>> = Mutex::new(None);
    let mut last = LAST.lock();
    last.take_if(|(asked, _)| asked.elapsed() > Duration::from_secs(2));
    let ask = || {
        let answer = ask_python();
        (Instant::now(), answer)
    };
    last.get_or_insert_with(ask).1.clone()
}

/// Asks where the package is, without importing it.
fn ask_python() -> Option<PathBuf> {
    const SCRIPT: &str = "import importlib.util as u; print(u.find_spec('onnxruntime').submodule_search_locations[0])";
    let mut command = Command::new("python3");
    // `-c` searches the current folder, which must not get to choose our library.
    command.args(["-c", &format!("import sys; sys.path = [p for p in sys.path if p]; {SCRIPT}")]);
    let mut child =
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().ok()?;
    let (mut stdout, (sender, answer)) = (child.stdout.take()?, mpsc::channel());
    thread::spawn(move || {
        let mut text = String::new();
        let _ = stdout.read_to_string(&mut text).map(|_| sender.send(text));
    });
    let answer = answer.recv_timeout(PYTHON_PATIENCE);
    let _ = (child.kill(), child.wait());
    Some(Path::new(answer.ok()?.lines().next_back()?).join("capi"))
}

fn children(folder: &Path, prefix: &'static str) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries
        .filter(move |entry| entry.file_name().to_string_lossy().starts_with(prefix))
        .map(|entry| entry.path())
}
