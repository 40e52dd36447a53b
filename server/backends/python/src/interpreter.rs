//! Chooses the Python that runs a model, and builds the command that starts it.

use std::{
    env, fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::Command,
    sync::Arc,
};

use despina_core::{backend::Cancellation, scratch::Scratch};
use despina_tensor::{Error, Result};

use crate::archives::ArchiveCache;

/// The config parameter that gives a model a Python environment of its own.
pub const ENVIRONMENT_PARAMETER: &str = "EXECUTION_ENV_PATH";

/// Activates the environment `$1` as Triton does, and then runs the remaining arguments. A conda
/// environment's activation sets the variables that its packages need.
const ACTIVATION_SCRIPT: &str = r#"root=$1; shift; command=("$@"); set --
    [ ! -f "$root/bin/activate" ] || source "$root/bin/activate"
    export PATH=$root/bin:$PATH LD_LIBRARY_PATH=$root/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
    exec "${command[@]}""#;

/// A Python executable, with the environment that it runs in.
pub struct Interpreter {
    pub program: PathBuf,
    /// The model's own environment, which is activated before the program starts.
    environment: Option<PathBuf>,
    /// Keeps the folder in place, if the environment was unpacked from an archive.
    _unpacked: Option<Arc<Scratch>>,
}

impl Interpreter {
    fn without_environment(program: PathBuf) -> Self {
        Self { program, environment: None, _unpacked: None }
    }

    /// Returns the interpreter for a model that has no environment of its own. `named` is the value
    /// of `--python`.
    pub fn find_default(named: Option<&Path>) -> Result<Self> {
        let program = match named {
            Some(named) => find_named_python(named).ok_or_else(|| {
                let named = named.display();
                Error::invalid(format!("--python {named} is neither a program nor an environment"))
            })?,
            None => find_ambient_python().ok_or_else(|| {
                Error::unavailable("there is no python3 on the PATH; install Python 3.9 or later with NumPy, or name one with --python")
            })?,
        };
        Ok(Self::without_environment(program))
    }

    /// Returns the interpreter of a model's own environment. `path` is an environment's folder, an
    /// archive of such a folder, or an interpreter. Without `archives`, an archive is not unpacked,
    /// and the result is `None`.
    pub fn from_environment(
        path: &Path,
        archives: Option<&ArchiveCache>,
        cancellation: &Cancellation,
    ) -> Result<Option<Self>> {
        let setting = format!("{ENVIRONMENT_PARAMETER} {}", path.display());
        let metadata =
            fs::metadata(path).map_err(|error| Error::invalid(format!("{setting}: {error}")))?;
        let unpacked = if metadata.is_dir() {
            None
        } else if is_archive(path) {
            let Some(archives) = archives else { return Ok(None) };
            let folder = archives
                .unpack(path, cancellation)
                .map_err(|error| Error::invalid(format!("cannot unpack {setting}: {error}")))?;
            Some(folder)
        } else {
            return Ok(Some(Self::without_environment(path.to_owned())));
        };
        let folder = unpacked.as_ref().map_or(path, |folder| folder.path());
        let program = python_in(folder).ok_or_else(|| {
            Error::invalid(format!(
                "{setting}: it has no bin/python; make it with conda-pack or venv"
            ))
        })?;
        Ok(Some(Self { program, environment: Some(folder.to_owned()), _unpacked: unpacked }))
    }

    /// Returns a command that runs the interpreter, to which the caller adds Python's arguments.
    pub fn command(&self) -> Command {
        let Some(folder) = &self.environment else { return Command::new(&self.program) };
        let bash =
            ["/bin/bash", "/usr/bin/bash"].map(Path::new).into_iter().find(|path| is_program(path));
        let Some(bash) = bash else { return Command::new(&self.program) };
        let mut command = Command::new(bash);
        // With a socket as its input, bash takes itself for a remote shell, and would read `.bashrc`
        // without `--norc`.
        command.args(["--norc", "-c", ACTIVATION_SCRIPT, "despina"]).arg(folder).arg(&self.program);
        command
    }
}

/// Describes the default interpreter and its packages, for `despina doctor`.
pub fn describe_interpreter(named: Option<&Path>) -> Result<String> {
    const SCRIPT: &str = "import importlib.metadata as m, sys
def version(name, advice):
    try: return name + ' ' + m.version(name)
    except m.PackageNotFoundError: return 'no ' + name + ' (pip install it for ' + advice + ')'
uses = {'numpy': 'Python models', 'torch': 'the pytorch backend', 'vllm': 'the vllm backend'}
print(sys.version.split()[0], 'at', '; '.join([sys.executable] + [version(*use) for use in uses.items()]))";
    let interpreter = Interpreter::find_default(named)?;
    let program = std::path::absolute(&interpreter.program).unwrap_or(interpreter.program);
    // The script runs in the root folder, so that it imports no module from the current folder.
    let output = Command::new(&program).args(["-c", SCRIPT]).current_dir("/").output();
    let output = output.ok().filter(|output| output.status.success()).ok_or_else(|| {
        Error::unavailable(format!(
            "{} does not run as Python 3.9 or later; name another with --python",
            program.display()
        ))
    })?;
    Ok(String::from_utf8_lossy(&output.stdout).trim().to_owned())
}

/// Returns whether an environment is packed, and so is neither a folder nor an interpreter.
pub fn is_archive(path: &Path) -> bool {
    let has_ending =
        [".tar", ".tar.gz", ".tgz"].iter().any(|ending| path.to_string_lossy().ends_with(ending));
    !path.is_dir() && (has_ending || !is_program(path))
}

/// Finds the value of `--python`, which is an environment, a program's path, or a name on the `PATH`.
fn find_named_python(named: &Path) -> Option<PathBuf> {
    python_in(named)
        // The dot keeps a bare file name from being looked up on the `PATH`.
        .or_else(|| is_program(named).then(|| Path::new(".").join(named)))
        .or_else(|| find_on_path(named))
}

/// Finds the Python of the active environment, or else of the environment that Despina is installed
/// in, or else the first on the `PATH`.
fn find_ambient_python() -> Option<PathBuf> {
    let python_in_variable = |variable| {
        let folder = env::var_os(variable).filter(|folder| !folder.is_empty())?;
        python_in(Path::new(&folder))
    };
    python_in_variable("VIRTUAL_ENV")
        .or_else(|| python_in_variable("CONDA_PREFIX"))
        .or_else(|| python_in(&despina_base::installation::python_environment()?))
        .or_else(|| find_on_path(Path::new("python3")))
        .or_else(|| find_on_path(Path::new("python")))
}

fn find_on_path(name: &Path) -> Option<PathBuf> {
    let folders = env::var_os("PATH").unwrap_or_default();
    env::split_paths(&folders).map(|folder| folder.join(name)).find(|path| is_program(path))
}

fn python_in(environment: &Path) -> Option<PathBuf> {
    ["bin/python3", "bin/python"]
        .into_iter()
        .map(|name| environment.join(name))
        .find(|path| is_program(path))
}

fn is_program(path: &Path) -> bool {
    fs::metadata(path).is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
}
