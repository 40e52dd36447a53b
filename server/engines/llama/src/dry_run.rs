//! Tries a GGUF file in a child process before it is loaded.
//!
//! llama.cpp answers many faults in a file with a failed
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

use crate::ffi::{ContextSizes, LlamaContext, LlamaModel, LoadMode};

/// The program's hidden subcommand for a dry run. When it is run with this and a path, it must
/// call [`dry_run_gguf`]. After an error it must print the message to standard error, and exit
/// with a failure.
pub const DRY_RUN_SUBCOMMAND: &str = "rehearse-gguf";
/// The CPU time after which a dry run should give up.
pub const DRY_RUN_TIME_LIMIT: Duration = Duration::from_secs(1800);

/// Loads the file and computes two tokens. This is what the child process does.
pub fn dry_run_gguf(path: &Path) -> Result<()> {
    let threads = std::thread::available_parallelism().map_or(1, |count| count.get().min(8));
    let sizes = ContextSizes { cells: 256, slots: 2, token_budget: 16, threads };
    LlamaContext::new(LlamaModel::load(path, LoadMode::Mapped)?, sizes).map(drop)
}

static IS_ENABLED: AtomicBool = AtomicBool::new(false);

/// Declares that this program has the subcommand [`DRY_RUN_SUBCOMMAND`]. A program that only embeds
/// the server as a library does not have it, and so loads files without a dry run.
pub fn enable_dry_runs() {
    IS_ENABLED.store(true, Relaxed);
}

/// Has a child process try the file, if dry runs are enabled, and returns its verdict.
pub(crate) fn run_in_child(path: &Path) -> Result<()> {
    if !IS_ENABLED.load(Relaxed) {
        return Ok(());
    }
    let run = || {
        let mut command = Command::new(own_program()?);
        // llama.cpp would otherwise start a debugger to print a trace.
        command.args([DRY_RUN_SUBCOMMAND, "--"]).arg(path).env("GGML_NO_BACKTRACE", "1");
        command.stdin(Stdio::null()).output()
    };
    let output = run().map_err(|error: io::Error| {
        Error::unavailable(format!("cannot start a process to try the file in: {error}"))
    })?;
    let stderr = String::from_utf8_lossy(&output.stderr);
    let stderr = stderr.trim();
    match output.status.signal() {
        None if output.status.success() => Ok(()),
        None => Err(Error::invalid(stderr.trim_start_matches("error: "))),
        Some(signal) => {
            // An assertion comes after the path of a source file.
            let last = stderr.lines().next_back().unwrap_or("it gave no reason");
            let cause = last.rsplit_once("llama.cpp/").map_or(last, |(_, cause)| cause);
            Err(Error::invalid(format!(
                "llama.cpp crashed on it in a trial, with signal {signal}: {cause}; the file is \
                 probably damaged, so download or convert it again"
            )))
        }
    }
}

/// Returns the path of this program. On Linux, that is the running program even after an upgrade has replaced its file.
fn own_program() -> io::Result<PathBuf> {
    if cfg!(target_os = "linux") { Ok("/proc/self/exe".into()) } else { std::env::current_exe() }
}
