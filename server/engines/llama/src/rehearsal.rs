//! Tries a file in a child process. llama.cpp answers many faults in a file with a failed
//! assertion, which would end the server and every other model in it.

use std::{
    io,
    os::unix::process::ExitStatusExt,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use despina_tensor::{Error, Result};

use crate::ffi::{Context, Loading, Model, Sizes};

/// Run with this subcommand and a path, the program must call [`rehearse`]. After an error
/// it must print the message to standard error, and exit with a failure.
pub const REHEARSE: &str = "rehearse-gguf";
/// The CPU time after which the program should give up.
pub const REHEARSAL_TIME: Duration = Duration::from_secs(1800);

/// Loads the file and computes two tokens.
pub fn rehearse(path: &Path) -> Result<()> {
    let threads = std::thread::available_parallelism().map_or(1, |count| count.get().min(8));
    let sizes = Sizes { cells: 256, slots: 2, step_tokens: 16, threads };
    Context::new(Model::load(path, Loading::Mapped)?, sizes).map(drop)
}

static IS_ALLOWED: AtomicBool = AtomicBool::new(false);

/// Says that this program answers to [`REHEARSE`]. One that only has us as a library does not.
pub fn allow_rehearsals() {
    IS_ALLOWED.store(true, Relaxed);
}

pub(crate) fn arrange(path: &Path) -> Result<()> {
    if !IS_ALLOWED.load(Relaxed) {
        return Ok(());
    }
    let run = || {
        let mut command = Command::new(own_program()?);
        // llama.cpp would otherwise start a debugger to print a trace.
        command.args([REHEARSE, "--"]).arg(path).env("GGML_NO_BACKTRACE", "1");
        command.stdin(Stdio::null()).output()
    };
    let output = run().map_err(|error: io::Error| {
        Error::unavailable(format!("cannot start a process to try the file in: {error}"))
    })?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    let complaint = complaint.trim();
    match output.status.signal() {
        None if output.status.success() => Ok(()),
        None => Err(Error::invalid(complaint.trim_start_matches("error: "))),
        Some(signal) => {
            // An assertion comes after the path of a source file.
            let last = complaint.lines().next_back().unwrap_or("it gave no reason");
            let cause = last.rsplit_once("llama.cpp/").map_or(last, |(_, cause)| cause);
            Err(Error::invalid(format!(
                "llama.cpp crashed on it in a trial, with signal {signal}: {cause}; the file is \
                 probably damaged, so download or convert it again"
            )))
        }
    }
}

/// On Linux, this is the running program even after an upgrade has replaced its file.
fn own_program() -> io::Result<PathBuf> {
    if cfg!(target_os = "linux") { Ok("/proc/self/exe".into()) } else { std::env::current_exe() }
}
