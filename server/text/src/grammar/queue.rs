//! Takes each new grammar through its dry run and its compilation, on threads of its own.
//!
//! One queue serves all of the process's models. `lanes.rs` decides the order.

use std::{
    sync::{Arc, OnceLock, Weak, mpsc},
    thread,
    time::{Duration, Instant},
};

use despina_base::threads;
use despina_tensor::{Error, Result};
use parking_lot::Mutex;

use super::{
    cache::GrammarCache,
    compilation::CompileJob,
    compiler::{Compiler, Grammar},
    dry_run::{self, DryRun, ReducedVocabulary},
    lanes::{CompileLane, CompileLanes},
};
use crate::Language;

/// The CPU time that a grammar may take in the quick lane.
const QUICK_LANE_TIME: Duration = Duration::from_millis(250);
/// The limit on elapsed time. On a busy machine, it may pass before a grammar has had its CPU time.
const MAX_WALL_TIME: Duration = Duration::from_secs(120);
/// How often a dry run's CPU time is read.
const POLL_INTERVAL: Duration = Duration::from_millis(10);
/// The compiler's stack. A grammar that had no dry run may nest as deeply as its size allows.
const STACK_BYTES: usize = 256 << 20;

static LANES: Mutex<CompileLanes<CompileTask>> = Mutex::new(CompileLanes::new());

/// What one model keeps for constrained decoding. Each part is made when it is first needed.
#[derive(Default)]
pub struct ModelGrammars {
    compiler: OnceLock<Result<Compiler>>,
    reduced_vocabulary: OnceLock<ReducedVocabulary>,
    pub(super) cache: Mutex<GrammarCache>,
}

/// Queues a new job. If the queue is full, the job ends at once with an error.
pub(super) fn submit(language: &Arc<Language>, job: &Arc<CompileJob>) {
    CompileTask { language: Arc::clone(language), job: Arc::downgrade(job) }
        .enqueue(CompileLane::Quick);
}

/// Starts a thread for each waiting task that its lane has room for.
fn start_due_tasks() {
    loop {
        let Some((lane, task)) = LANES.lock().pop() else { return };
        if !task.is_wanted() {
            LANES.lock().release(lane);
            continue;
        }
        // The thread makes the permit, since dropping one here would call this function again.
        let for_thread = task.clone();
        let run = move || for_thread.run(&Arc::new(LanePermit { lane: Mutex::new(lane) }));
        if let Err(error) = threads::spawn("grammar", run) {
            LANES.lock().release(lane);
            task.finish(Err(error));
        }
    }
}

/// Counts as one of a lane's running tasks until it is dropped.
struct LanePermit {
    lane: Mutex<CompileLane>,
}

/// Whether the work that is about to move to the slow lane could be stopped instead.
#[derive(PartialEq)]
enum Stoppable {
    Yes,
    No,
}

impl LanePermit {
    /// Moves to the slow lane, if that has room or the work cannot be stopped. Returns whether the
    /// permit is now in the slow lane.
    fn move_to_slow_lane(&self, stoppable: Stoppable) -> bool {
        let mut lane = self.lane.lock();
        if *lane == CompileLane::Quick {
            let mut lanes = LANES.lock();
            if stoppable == Stoppable::Yes && !lanes.has_room_to_run(CompileLane::Slow) {
                return false;
            }
            lanes.move_running_to_slow();
            *lane = CompileLane::Slow;
            drop(lanes);
            start_due_tasks();
        }
        true
    }
}

impl Drop for LanePermit {
    fn drop(&mut self) {
        LANES.lock().release(*self.lane.get_mut());
        start_due_tasks();
    }
}

/// How a dry run ended, if it did not fail.
enum DryRunOutcome {
    Passed,
    /// The run outlasted the quick lane while the slow lane was full, so it must wait there and
    /// begin again.
    Deferred,
}

/// A job as the queue holds it.
#[derive(Clone)]
struct CompileTask {
    language: Arc<Language>,
    /// Only requests hold an unfinished job, so it is gone once all of them have ended.
    job: Weak<CompileJob>,
}

impl CompileTask {
    fn is_wanted(&self) -> bool {
        self.job.strong_count() > 0
    }

    fn enqueue(self, lane: CompileLane) {
        let pushed = LANES.lock().push(lane, self, Self::is_wanted);
        match pushed {
            Ok(()) => start_due_tasks(),
            Err(task) => task.finish(Err(Error::unavailable(
                "too many constraints are waiting to be compiled; try again later",
            ))),
        }
    }

    fn run(self, permit: &Arc<LanePermit>) {
        let Some(lark) = self.job.upgrade().map(|job| Arc::clone(&job.lark)) else { return };
        let outcome = if dry_run::is_enabled() {
            self.dry_run(&lark, permit)
        } else {
            Ok(DryRunOutcome::Passed)
        };
        match outcome {
            Ok(DryRunOutcome::Passed) => self.finish(self.compile(lark, permit)),
            Ok(DryRunOutcome::Deferred) => self.enqueue(CompileLane::Slow),
            Err(error) => self.finish(Err(error)),
        }
    }

    /// Compiles the grammar in a child process, which is killed when this returns.
    fn dry_run(&self, lark: &str, permit: &LanePermit) -> Result<DryRunOutcome> {
        let language = &self.language;
        let vocabulary =
            language.grammars.reduced_vocabulary.get_or_init(|| ReducedVocabulary::new(language));
        let started = Instant::now();
        let run = DryRun::start(vocabulary, lark)?;
        loop {
            if let Some(result) = run.wait(POLL_INTERVAL) {
                return result.map(|()| DryRunOutcome::Passed);
            }
            let spent = run.cpu_time();
            if !self.is_wanted() || spent > dry_run::CPU_TIME || started.elapsed() > MAX_WALL_TIME {
                return Err(dry_run::too_costly());
            }
            if spent > QUICK_LANE_TIME && !permit.move_to_slow_lane(Stoppable::Yes) {
                return Ok(DryRunOutcome::Deferred);
            }
        }
    }

    /// Compiles the grammar on a second thread, so that this one can give up on it. That thread
    /// keeps the permit until it ends, even if nobody waits for it any more.
    fn compile(&self, lark: Arc<str>, permit: &Arc<LanePermit>) -> Result<Grammar> {
        let language = Arc::clone(&self.language);
        // Making a model's compiler takes long but says nothing about this grammar, so it is done
        // before the clock starts.
        if let Err(error) = language.grammars.compiler.get_or_init(|| Compiler::new(&language)) {
            return Err(error.clone());
        }
        let thread_permit = Arc::clone(permit);
        let (sender, receiver) = mpsc::channel();
        let work = move || {
            let _permit = thread_permit;
            let Some(Ok(compiler)) = language.grammars.compiler.get() else { return };
            let grammar = compiler.compile(&lark).and_then(|grammar| {
                grammar.compute_first_mask()?;
                Ok(grammar)
            });
            let _ = sender.send(grammar);
        };
        let builder = thread::Builder::new().name("grammar".to_owned()).stack_size(STACK_BYTES);
        builder
            .spawn(work)
            .map_err(|error| Error::unavailable(format!("cannot start a thread: {error}")))?;
        // After a dry run, the grammar's CPU time is known to be within its limit.
        let timeout = if dry_run::is_enabled() { MAX_WALL_TIME } else { dry_run::CPU_TIME };
        let started = Instant::now();
        loop {
            match receiver.recv_timeout(QUICK_LANE_TIME) {
                Ok(grammar) => return grammar,
                Err(mpsc::RecvTimeoutError::Timeout) => {
                    permit.move_to_slow_lane(Stoppable::No);
                }
                Err(mpsc::RecvTimeoutError::Disconnected) => {
                    return Err(Error::invalid("the compiler failed on it; simplify it"));
                }
            }
            if !self.is_wanted() || started.elapsed() > timeout {
                return Err(dry_run::too_costly());
            }
        }
    }

    /// Caches a compiled grammar, and hands the result to the requests that wait for it.
    fn finish(&self, result: Result<Grammar>) {
        let Some(job) = self.job.upgrade() else { return };
        if let Ok(grammar) = &result {
            self.language.grammars.cache.lock().keep(&job, grammar.byte_size());
        }
        job.finish(result.map(Arc::new));
    }
}
