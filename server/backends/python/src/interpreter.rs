//! Which Python runs a model, and the command that starts it.

use std::{
    env,
    fs::{self, File},
    io::{self, BufRead, BufReader},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::Command,
    sync::{Arc, Weak},
    time::SystemTime,
};

use despina_tensor::{Error, Result};
use flate2::bufread::MultiGzDecoder;
use parking_lot::Mutex;
use tempfile::TempDir;

pub const ENVIRONMENT: &str = "EXECUTION_ENV_PATH";

pub struct Interpreter {
    pub program: PathBuf,
    /// One of the model's own, which is activated first.
    environment: Option<PathBuf>,
    _unpacked: Option<Arc<TempDir>>,
}

/// The archives that some model uses, each with the time that it was written.
#[derive(Default)]
pub struct Archives(Mutex<Vec<(PathBuf, SystemTime, Weak<TempDir>)>>);

impl Interpreter {
    /// The one that `--python` names, or else the active one.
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
                .or_else(|| on_path(Path::new("python3")).or_else(|| on_path(Path::new("python"))))
                .ok_or_else(|| Error::unavailable("there is no python3 on the PATH; install Python 3.9 or later with NumPy, or name one with --python")),
        };
        Ok(Self { program: program?, environment: None, _unpacked: None })
    }

    /// `path` is an environment's folder, an archive of one, or an interpreter. Without `archives`,
    /// an archive gives `None`.
    pub fn own(path: &Path, archives: Option<&Archives>) -> Result<Option<Self>> {
        let failed = |problem: &dyn std::fmt::Display| {
            Error::invalid(format!("{ENVIRONMENT} {}: {problem}", path.display()))
        };
        let metadata = fs::metadata(path).map_err(|error| failed(&error))?;
        let is_archive =
            [".tar", ".tar.gz", ".tgz"].iter().any(|it| path.to_string_lossy().ends_with(it));
        let unpacked = match archives {
            _ if metadata.is_dir() => None,
            _ if is_program(path) && !is_archive => {
                return Ok(Some(Self {
                    program: path.to_owned(),
                    environment: None,
                    _unpacked: None,
                }));
            }
            None => return Ok(None),
            Some(archives) => Some(archives.unpack(path).map_err(|error| {
                failed(&format_args!("it cannot be unpacked as a .tar.gz into TMPDIR: {error}"))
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

impl Archives {
    fn unpack(&self, path: &Path) -> io::Result<Arc<TempDir>> {
        let (path, written, mut all) =
            (path.canonicalize()?, fs::metadata(path)?.modified()?, self.0.lock());
        all.retain(|it| it.2.strong_count() > 0);
        if let Some(folder) =
            all.iter().find(|it| it.0 == path && it.1 == written).and_then(|it| it.2.upgrade())
        {
            return Ok(folder);
        }
        let folder = Arc::new(tempfile::Builder::new().prefix("despina-").tempdir()?);
        let mut file = BufReader::new(File::open(&path)?);
        match file.fill_buf()? {
            [0x1f, 0x8b, ..] => {
                tar::Archive::new(MultiGzDecoder::new(file)).unpack(folder.path())?
            }
            _ => tar::Archive::new(file).unpack(folder.path())?,
        }
        all.push((path, written, Arc::downgrade(&folder)));
        Ok(folder)
    }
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
