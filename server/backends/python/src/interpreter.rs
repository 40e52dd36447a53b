//! Which Python runs a model, and the command that starts it.

use std::{
    env, fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::Command,
    sync::Arc,
};

use despina_core::{backend::Cancellation, scratch::Scratch};
use despina_tensor::{Error, Result};

use crate::archives::Archives;

pub const ENVIRONMENT: &str = "EXECUTION_ENV_PATH";

pub struct Interpreter {
    pub program: PathBuf,
    /// One of the model's own, which is activated first.
    environment: Option<PathBuf>,
    _unpacked: Option<Arc<Scratch>>,
}

impl Interpreter {
    /// The one that `--python` names, or else the active one, or the one that we were installed in.
    pub fn usual(named: Option<&Path>) -> Result<Self> {
        let on_path = |name: &Path| {
            let folders = env::var_os("PATH").unwrap_or_default();
            env::split_paths(&folders).map(|folder| folder.join(name)).find(|it| is_program(it))
        };
        let program = match named {
            Some(named) => (inside(named).or_else(|| is_program(named).then(|| Path::new(".").join(named))))
                .or_else(|| on_path(named))
                .ok_or_else(|| Error::invalid(format!("--python {} is neither a program nor an environment", named.display()))),
            None => (["VIRTUAL_ENV", "CONDA_PREFIX"].into_iter())
                .find_map(|name| inside(Path::new(&env::var_os(name).filter(|it| !it.is_empty())?)))
                .or_else(|| inside(&despina_core::own_environment()?))
                .or_else(|| on_path(Path::new("python3")).or_else(|| on_path(Path::new("python"))))
                .ok_or_else(|| Error::unavailable("there is no python3 on the PATH; install Python 3.9 or later with NumPy, or name one with --python")),
        };
        Ok(Self { program: program?, environment: None, _unpacked: None })
    }

    /// `path` is an environment's folder, an archive of one, or an interpreter. Without `archives`,
    /// an archive gives `None`.
    pub fn own(
        path: &Path,
        archives: Option<&Archives>,
        cancellation: &Cancellation,
    ) -> Result<Option<Self>> {
        let failed = |problem: &dyn std::fmt::Display| {
            Error::invalid(format!("{ENVIRONMENT} {}: {problem}", path.display()))
        };
        let metadata = fs::metadata(path).map_err(|error| failed(&error))?;
        let unpacked = match archives {
            _ if metadata.is_dir() => None,
            _ if !is_archive(path) => {
                return Ok(Some(Self {
                    program: path.to_owned(),
                    environment: None,
                    _unpacked: None,
                }));
            }
            None => return Ok(None),
            Some(archives) => Some(archives.unpack(path, cancellation).map_err(|error| {
                Error::invalid(format!("cannot unpack {ENVIRONMENT} {}: {error}", path.display()))
            })?),
        };
        let folder = unpacked.as_ref().map_or(path, |folder| folder.path());
        let program = inside(folder)
            .ok_or_else(|| failed(&"it has no bin/python; make it with conda-pack or venv"))?;
        Ok(Some(Self { program, environment: Some(folder.to_owned()), _unpacked: unpacked }))
    }

    pub fn command(&self) -> Command {
        let Some(folder) = &self.environment else { return Command::new(&self.program) };
        // As Triton does. A conda environment's scripts set what its packages need.
        const SCRIPT: &str = r#"root=$1; shift; command=("$@"); set --
            [ ! -f "$root/bin/activate" ] || source "$root/bin/activate"
            export PATH=$root/bin:$PATH LD_LIBRARY_PATH=$root/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
            exec "${command[@]}""#;
        let Some(bash) =
            ["/bin/bash", "/usr/bin/bash"].into_iter().find(|it| is_program(Path::new(it)))
        else {
            return Command::new(&self.program);
        };
        let mut command = Command::new(bash);
        // With a socket for its input, it would otherwise take itself for a remote shell and read .bashrc.
        command.args(["--norc", "-c", SCRIPT, "despina"]).arg(folder).arg(&self.program);
        command
    }
}

/// The usual interpreter and its packages, for `despina doctor`.
pub fn survey(named: Option<&Path>) -> Result<String> {
    const SCRIPT: &str = "import importlib.metadata as m, sys
def version(name, advice):
    try: return name + ' ' + m.version(name)
    except m.PackageNotFoundError: return 'no ' + name + ' (pip install it for ' + advice + ')'
uses = {'numpy': 'Python models', 'torch': 'the pytorch backend', 'vllm': 'the vllm backend'}
print(sys.version.split()[0], 'at', '; '.join([sys.executable] + [version(*it) for it in uses.items()]))";
    let interpreter = Interpreter::usual(named)?;
    // In the root folder, so that no module in the current one is imported.
    let program = std::path::absolute(&interpreter.program).unwrap_or(interpreter.program);
    let output = Command::new(&program).args(["-c", SCRIPT]).current_dir("/").output();
    let output = output.ok().filter(|it| it.status.success()).ok_or_else(|| {
        Error::unavailable(format!(
            "{} does not run as Python 3.9 or later; name another with --python",
            program.display()
        ))
    })?;
    Ok(String::from_utf8_lossy(&output.stdout).trim().to_owned())
}

/// Whether an environment is packed, and so neither a folder nor an interpreter.
pub fn is_archive(path: &Path) -> bool {
    let has_ending =
        [".tar", ".tar.gz", ".tgz"].iter().any(|ending| path.to_string_lossy().ends_with(ending));
    !path.is_dir() && (has_ending || !is_program(path))
}

fn inside(environment: &Path) -> Option<PathBuf> {
    ["bin/python3", "bin/python"]
        .into_iter()
        .map(|name| environment.join(name))
        .find(|it| is_program(it))
}

fn is_program(path: &Path) -> bool {
    fs::metadata(path).is_ok_and(|it| it.is_file() && it.permissions().mode() & 0o111 != 0)
}
