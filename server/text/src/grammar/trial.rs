//! Compiles a grammar in a child process, to learn whether this one can afford to.

use std::{
    fs,
    io::{self, Read, Write},
    path::PathBuf,
    process::{Child, Command, Stdio},
    sync::{
        atomic::{AtomicBool, Ordering::Relaxed},
        mpsc,
    },
    thread,
    time::{Duration, Instant},
};

use despina_tensor::{Error, Result};
use llguidance::toktrie::TokTrie;
use serde::{Deserialize, Serialize};

use super::{
    Guide,
    compiler::{self, Compiler},
};
use crate::Language;

/// Run with this subcommand, the program must limit itself to [`MEMORY_BYTES`] and [`CPU_TIME`], and
/// then call [`run_for_parent`].
pub const SUBCOMMAND: &str = "try-grammar";
pub const MEMORY_BYTES: u64 = 512 << 20;
pub const CPU_TIME: Duration = Duration::from_secs(10);

static IS_ALLOWED: AtomicBool = AtomicBool::new(false);

/// Says that this program answers to [`SUBCOMMAND`]. One that only has us as a library does not.
pub fn allow() {
    IS_ALLOWED.store(true, Relaxed);
}

pub(super) fn is_allowed() -> bool {
    IS_ALLOWED.load(Relaxed)
}

/// A vocabulary's special tokens and single bytes. The compiler's cost hardly depends on the other
/// tokens, and they would take a child far longer to prepare than most grammars do.
#[derive(Serialize, Deserialize)]
pub(super) struct Sample {
    vocabulary: usize,
    words: Vec<(usize, Vec<u8>)>,
}

impl Sample {
    pub fn of(language: &Language) -> Self {
        let is_needed = |word: &[u8]| matches!(word, [_] | [TokTrie::SPECIAL_TOKEN_MARKER, ..]);
        let words = compiler::words(language).enumerate().filter(|(_, word)| is_needed(word));
        Self { vocabulary: language.vocabulary, words: words.collect() }
    }
}

/// Dropping it kills the child.
pub(super) struct Trial {
    child: Child,
    started: Instant,
    answer: mpsc::Receiver<Vec<u8>>,
}

impl Trial {
    pub fn start(sample: &Sample, lark: &str) -> Result<Self> {
        let question = serde_json::to_vec(&(sample, lark)).expect("it is plain data");
        let failed = |error: io::Error| {
            Error::unavailable(format!("cannot start a process to compile it in: {error}"))
        };
        let mut child = Command::new(own_program().map_err(failed)?)
            .arg(SUBCOMMAND)
            // The allocator's usual first reservation would be over the child's limit.
            .env("MIMALLOC_ARENA_RESERVE", "32MiB")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .map_err(failed)?;
        let pipes = child.stdin.take().zip(child.stdout.take());
        let (done, answer) = mpsc::channel();
        let trial = Self { child, started: Instant::now(), answer };
        let talk = move || {
            let (mut input, mut output) = pipes?;
            input.write_all(&question).ok()?;
            drop(input);
            let mut answer = Vec::new();
            output.read_to_end(&mut answer).ok()?;
            done.send(answer).ok()
        };
        thread::Builder::new().name("grammar".to_owned()).spawn(talk).map_err(failed)?;
        Ok(trial)
    }

    /// `None` if it is still running after `time`.
    pub fn verdict(&self, time: Duration) -> Option<Result<()>> {
        let answer = match self.answer.recv_timeout(time) {
            Err(mpsc::RecvTimeoutError::Timeout) => return None,
            answer => answer.unwrap_or_default(),
        };
        let verdict = serde_json::from_slice::<Result<(), String>>(&answer);
        Some(verdict.map_or_else(|_| Err(too_costly()), |verdict| verdict.map_err(Error::invalid)))
    }

    /// Where the system does not tell, this is the time since its start.
    pub fn cpu_time(&self) -> Duration {
        /// Linux reports it in these units on every machine.
        const TICK: Duration = Duration::from_millis(10);
        let ticks = || {
            let stat = fs::read_to_string(format!("/proc/{}/stat", self.child.id())).ok()?;
            let times = stat.rsplit_once(')')?.1.split_whitespace().skip(11).take(2);
            times.map(|ticks| ticks.parse::<u32>().ok()).sum::<Option<u32>>()
        };
        ticks().map_or_else(|| self.started.elapsed(), |ticks| TICK * ticks)
    }
}

impl Drop for Trial {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

pub(super) fn too_costly() -> Error {
    Error::invalid(format!(
        "compiling it went over the limit of {CPU_TIME:?} or of {} MiB; simplify it",
        MEMORY_BYTES >> 20
    ))
}

/// On Linux, this is the running program even after an upgrade has replaced its file.
fn own_program() -> io::Result<PathBuf> {
    if cfg!(target_os = "linux") { Ok("/proc/self/exe".into()) } else { std::env::current_exe() }
}

/// The child's side: a grammar on standard input, and the verdict on standard output.
pub fn run_for_parent() -> Result<()> {
    let answer = || {
        let (sample, lark): (Sample, String) =
            serde_json::from_str(&io::read_to_string(io::stdin())?)?;
        let verdict = compile(sample, &lark).map_err(|error| error.message().to_owned());
        let mut output = io::stdout();
        output.write_all(&serde_json::to_vec(&verdict)?).and_then(|()| output.flush())
    };
    // What fits in this stack leaves room to spare in those of the parent's threads.
    let thread = thread::Builder::new().stack_size(Guide::STACK_BYTES / 2).spawn(answer);
    let outcome =
        thread.and_then(|thread| thread.join().map_err(|_| io::Error::other("it panicked"))?);
    outcome.map_err(|error| Error::internal(error.to_string()))
}

fn compile(sample: Sample, lark: &str) -> Result<()> {
    let mut words = vec![Vec::new(); sample.vocabulary];
    sample.words.into_iter().for_each(|(token, word)| words[token] = word);
    let grammar = Compiler::of_words(words, None, &[])?.compile(lark)?;
    // Only its cost matters here, since it may fail for want of a token that the sample lacks.
    let _ = grammar.prepare();
    Ok(())
}
