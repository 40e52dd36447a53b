//! The dry run: compiles a grammar in a child process, to learn whether the server can afford to.
//!
//! The child is this same program, run with [`SUBCOMMAND`]. It reads the vocabulary and the grammar as
//! JSON on standard input, and writes the result as JSON on standard output. The compiled grammar
//! itself is thrown away.

use std::{
    io::{self, Write},
    path::PathBuf,
    process::Command,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};

use despina_base::child_call::ChildCall;
use despina_tensor::{Error, Result};
use llguidance::toktrie::TokTrie;
use procfs_core::{FromRead, process::Stat};
use serde::{Deserialize, Serialize};

use super::{
    compiler::{self, Compiler},
    matcher::GrammarMatcher,
};
use crate::Language;

/// Run with this subcommand, the program must limit itself to [`MEMORY_BYTES`] and [`CPU_TIME`], and
/// then call [`run_for_parent`].
pub const SUBCOMMAND: &str = "try-grammar";
/// The most memory that compiling one grammar may take.
pub const MEMORY_BYTES: u64 = 512 << 20;
/// The most CPU time that compiling one grammar may take.
pub const CPU_TIME: Duration = Duration::from_secs(10);

static IS_ENABLED: AtomicBool = AtomicBool::new(false);

/// Enables dry runs. Only a program that answers to [`SUBCOMMAND`] calls this, so a program that
/// embeds the server as a library has none.
pub fn enable() {
    IS_ENABLED.store(true, Relaxed);
}

pub(super) fn is_enabled() -> bool {
    IS_ENABLED.load(Relaxed)
}

/// A vocabulary's special tokens and single bytes. The compiler's cost hardly depends on the other
/// tokens, and a child would take far longer to index them than to compile most grammars.
#[derive(Serialize, Deserialize)]
pub(super) struct ReducedVocabulary {
    /// The size of the whole vocabulary.
    size: usize,
    /// The id and the bytes of each token that is kept.
    tokens: Vec<(usize, Vec<u8>)>,
}

impl ReducedVocabulary {
    pub fn new(language: &Language) -> Self {
        let is_kept = |bytes: &[u8]| matches!(bytes, [_] | [TokTrie::SPECIAL_TOKEN_MARKER, ..]);
        let kept = compiler::token_bytes(language).enumerate().filter(|(_, bytes)| is_kept(bytes));
        Self { size: language.vocabulary, tokens: kept.collect() }
    }
}

/// A child process that is compiling a grammar. Dropping this kills the child.
pub(super) struct DryRun {
    child: ChildCall,
    started: Instant,
}

impl DryRun {
    pub fn start(vocabulary: &ReducedVocabulary, lark: &str) -> Result<Self> {
        let input = serde_json::to_vec(&(vocabulary, lark)).expect("it is plain data");
        let cannot_start = |error: io::Error| {
            Error::unavailable(format!("cannot start a process to compile it in: {error}"))
        };
        let mut command = Command::new(own_program().map_err(cannot_start)?);
        // The allocator's usual first reservation would be over the child's limit.
        command.arg(SUBCOMMAND).env("MIMALLOC_ARENA_RESERVE", "32MiB");
        let child = ChildCall::start(&mut command, input).map_err(cannot_start)?;
        Ok(Self { child, started: Instant::now() })
    }

    /// Returns whether the grammar compiled, or `None` if the child still runs after `timeout`.
    pub fn wait(&self, timeout: Duration) -> Option<Result<()>> {
        let output = self.child.wait(timeout)?;
        Some(match serde_json::from_slice::<Result<(), String>>(&output) {
            Ok(result) => result.map_err(Error::invalid),
            // A child that went over a limit was ended before it wrote a result.
            Err(_) => Err(too_costly()),
        })
    }

    /// Returns the child's CPU time, or the time since its start on a system with no `/proc`.
    pub fn cpu_time(&self) -> Duration {
        /// Linux reports CPU time in ticks of this length on every machine.
        const TICK_MILLISECONDS: u64 = 10;
        match Stat::from_file(format!("/proc/{}/stat", self.child.process_id())) {
            Ok(stat) => Duration::from_millis((stat.utime + stat.stime) * TICK_MILLISECONDS),
            Err(_) => self.started.elapsed(),
        }
    }
}

/// Returns the error for a grammar that took too much time or memory to compile.
pub(super) fn too_costly() -> Error {
    Error::invalid(format!(
        "compiling it went over the limit of {CPU_TIME:?} or of {} MiB; simplify it",
        MEMORY_BYTES >> 20
    ))
}

/// Returns the path of this program. On Linux, the path leads to the running program even after an
/// upgrade has replaced its file.
fn own_program() -> io::Result<PathBuf> {
    if cfg!(target_os = "linux") { Ok("/proc/self/exe".into()) } else { std::env::current_exe() }
}

/// Runs the child's side of a dry run.
pub fn run_for_parent() -> Result<()> {
    // A grammar that fits in this stack leaves room to spare in those of the parent's threads.
    let builder = thread::Builder::new().stack_size(GrammarMatcher::STACK_BYTES / 2);
    let joined = builder
        .spawn(answer_parent)
        .and_then(|thread| thread.join().unwrap_or_else(|_| Err(io::Error::other("it panicked"))));
    joined.map_err(|error| Error::internal(error.to_string()))
}

fn answer_parent() -> io::Result<()> {
    let (vocabulary, lark): (ReducedVocabulary, String) =
        serde_json::from_str(&io::read_to_string(io::stdin())?)?;
    let result = compile(vocabulary, &lark).map_err(|error| error.message().to_owned());
    let mut stdout = io::stdout();
    stdout.write_all(&serde_json::to_vec(&result)?)?;
    stdout.flush()
}

fn compile(reduced: ReducedVocabulary, lark: &str) -> Result<()> {
    let mut token_bytes = vec![Vec::new(); reduced.size];
    for (token, bytes) in reduced.tokens {
        token_bytes[token] = bytes;
    }
    let grammar = Compiler::from_token_bytes(token_bytes, None, &[])?.compile(lark)?;
    // Only the mask's cost matters, since it may fail for want of a token that was left out.
    let _ = grammar.compute_first_mask();
    Ok(())
}
