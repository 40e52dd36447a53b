//! Decides which grammars are compiled when, for all of the process's models.
//!
//! Nothing tells a grammar's cost in advance. So each begins in the quick lane, and has to leave that
//! for the slow one once it has taken more than a moment. A cheap grammar never waits in the slow lane.

use std::{
    collections::VecDeque,
    sync::{Arc, Weak, mpsc},
    thread,
    time::{Duration, Instant},
};

use despina_base::threads;
use despina_tensor::{Error, Result};
use parking_lot::Mutex;

use super::{
    Grammar,
    compilation::Job,
    compiler::Compiler,
    trial::{self, Sample, Trial},
};
use crate::Language;

/// The CPU time that a grammar may take in the quick lane.
const QUICK_TIME: Duration = Duration::from_millis(250);
/// On a busy machine, this may pass before a grammar has had its CPU time.
const MAX_WALL_TIME: Duration = Duration::from_secs(120);
/// How many grammars each lane compiles at once.
const PLACES: usize = 2;
/// How many grammars may wait for the quick lane, and for the slow one.
const MAX_WAITING: [usize; 2] = [4096, 64];
/// Without trials, a compiler cannot be stopped. This many such may be running on.
const MAX_UNSTOPPED: usize = 8;
const POLL: Duration = Duration::from_millis(10);
/// A grammar that had no trial may nest as deeply as its size allows.
const STACK_BYTES: usize = 256 << 20;

static LANES: Mutex<Lanes<Task>> = Mutex::new(Lanes::new());

#[derive(Clone, Copy, Debug, PartialEq)]
enum Lane {
    Quick,
    Slow,
}

/// Which tasks run and which wait. It has no thread, lock or clock.
struct Lanes<T> {
    waiting: [VecDeque<T>; 2],
    running: [usize; 2],
    takes_newest: bool,
}

impl<T> Lanes<T> {
    const fn new() -> Self {
        Self { waiting: [VecDeque::new(), VecDeque::new()], running: [0; 2], takes_newest: false }
    }

    /// Gives the task back if there is no room for it.
    fn push(&mut self, lane: Lane, task: T, is_wanted: impl Fn(&T) -> bool) -> Result<(), T> {
        let waiting = &mut self.waiting[lane as usize];
        if waiting.len() >= MAX_WAITING[lane as usize] {
            waiting.retain(is_wanted);
        }
        let is_full = waiting.len() >= MAX_WAITING[lane as usize];
        let unstopped = if trial::is_allowed() { 0 } else { self.running[Lane::Slow as usize] };
        if is_full || unstopped >= MAX_UNSTOPPED {
            return Err(task);
        }
        waiting.push_back(task);
        Ok(())
    }

    /// Gives a task that may start, and counts it as running.
    fn pop(&mut self) -> Option<(Lane, T)> {
        let is_due = |&lane: &Lane| {
            self.running[lane as usize] < PLACES && !self.waiting[lane as usize].is_empty()
        };
        let lane = [Lane::Quick, Lane::Slow].into_iter().find(is_due)?;
        self.running[lane as usize] += 1;
        let waiting = &mut self.waiting[lane as usize];
        // The newest and the oldest take turns, so that a cheap grammar does not wait until a whole
        // burst of costly ones has been found out.
        self.takes_newest ^= lane == Lane::Quick;
        let task = match lane == Lane::Quick && self.takes_newest {
            true => waiting.pop_back(),
            false => waiting.pop_front(),
        };
        task.map(|task| (lane, task))
    }
}

/// One of a lane's running tasks, until it is dropped.
struct Place {
    lane: Mutex<Lane>,
}

impl Place {
    /// Moves to the slow lane, if that has room or the work cannot be stopped. Gives whether it is there.
    fn slow_down(&self, can_stop: bool) -> bool {
        let mut lane = self.lane.lock();
        if *lane == Lane::Quick {
            let mut lanes = LANES.lock();
            if can_stop && lanes.running[Lane::Slow as usize] >= PLACES {
                return false;
            }
            lanes.running[Lane::Quick as usize] -= 1;
            lanes.running[Lane::Slow as usize] += 1;
            *lane = Lane::Slow;
            drop(lanes);
            start_due_tasks();
        }
        true
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        LANES.lock().running[*self.lane.get_mut() as usize] -= 1;
        start_due_tasks();
    }
}

#[derive(Clone)]
struct Task {
    language: Arc<Language>,
    /// Only requests hold the job, so it is gone once they all are.
    job: Weak<Job>,
}

pub(super) fn submit(language: &Arc<Language>, job: &Arc<Job>) {
    Task { language: Arc::clone(language), job: Arc::downgrade(job) }.enqueue(Lane::Quick);
}

fn start_due_tasks() {
    loop {
        let Some((lane, task)) = LANES.lock().pop() else { return };
        let own = task.clone();
        let run = move || own.run(&Arc::new(Place { lane: Mutex::new(lane) }));
        let started = task.is_wanted().then(|| threads::spawn("grammar", run));
        if !matches!(started, Some(Ok(()))) {
            LANES.lock().running[lane as usize] -= 1;
        }
        if let Some(Err(error)) = started {
            task.finish(Err(error));
        }
    }
}

impl Task {
    fn is_wanted(&self) -> bool {
        self.job.strong_count() > 0
    }

    fn enqueue(self, lane: Lane) {
        let pushed = LANES.lock().push(lane, self, Self::is_wanted);
        match pushed {
            Ok(()) => start_due_tasks(),
            Err(task) => task.finish(Err(Error::unavailable(
                "too many constraints are waiting to be compiled; try again later",
            ))),
        }
    }

    fn run(self, place: &Arc<Place>) {
        let Some(lark) = self.job.upgrade().map(|job| Arc::clone(&job.lark)) else { return };
        let passed = if trial::is_allowed() { self.try_out(&lark, place) } else { Ok(true) };
        match passed {
            Ok(true) => self.finish(self.compile(lark, place)),
            Ok(false) => self.enqueue(Lane::Slow),
            Err(error) => self.finish(Err(error)),
        }
    }

    /// Gives false if the trial was stopped, and has to wait for the slow lane.
    fn try_out(&self, lark: &str, place: &Place) -> Result<bool> {
        let sample = self.language.grammars.sample.get_or_init(|| Sample::of(&self.language));
        let started = Instant::now();
        let trial = Trial::start(sample, lark)?;
        loop {
            if let Some(verdict) = trial.verdict(POLL) {
                return verdict.map(|()| true);
            }
            let spent = trial.cpu_time();
            if !self.is_wanted() || spent > trial::CPU_TIME || started.elapsed() > MAX_WALL_TIME {
                return Err(trial::too_costly());
            }
            if spent > QUICK_TIME && !place.slow_down(true) {
                return Ok(false);
            }
        }
    }

    /// The compiler's thread keeps the place until it ends, even if nobody waits for it any more.
    fn compile(&self, lark: Arc<str>, place: &Arc<Place>) -> Result<Grammar> {
        let language = Arc::clone(&self.language);
        // Once for each model. It takes long, and says nothing about this grammar.
        language
            .grammars
            .compiler
            .get_or_init(|| Compiler::new(&language))
            .as_ref()
            .map_err(Error::clone)?;
        let held = Arc::clone(place);
        let (done, outcome) = mpsc::channel();
        let work = move || {
            let _place = held;
            let Some(Ok(compiler)) = language.grammars.compiler.get() else { return };
            let grammar = compiler.compile(&lark);
            let _ = done.send(grammar.and_then(|grammar| grammar.prepare().map(|()| grammar)));
        };
        (thread::Builder::new().name("grammar".to_owned()).stack_size(STACK_BYTES).spawn(work))
            .map_err(|error| Error::unavailable(format!("cannot start a thread: {error}")))?;
        let limit = if trial::is_allowed() { MAX_WALL_TIME } else { trial::CPU_TIME };
        let started = Instant::now();
        loop {
            match outcome.recv_timeout(QUICK_TIME) {
                Ok(outcome) => return outcome,
                Err(mpsc::RecvTimeoutError::Timeout) => place.slow_down(false),
                Err(_) => return Err(Error::invalid("the compiler failed on it; simplify it")),
            };
            if !self.is_wanted() || started.elapsed() > limit {
                return Err(trial::too_costly());
            }
        }
    }

    fn finish(&self, outcome: Result<Grammar>) {
        let Some(job) = self.job.upgrade() else { return };
        if let Ok(grammar) = &outcome {
            self.language.grammars.cache.lock().keep(&job, grammar.byte_size());
        }
        job.finish(outcome.map(Arc::new));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn filled(lane: Lane) -> (Lanes<usize>, usize) {
        let mut lanes = Lanes::new();
        let count = (0..).take_while(|&task| lanes.push(lane, task, |_| true).is_ok()).count();
        (lanes, count)
    }

    // Exceeds the limit "Constraints that wait to be compiled".
    #[test]
    fn a_full_lane_refuses_unless_a_waiting_task_has_lost_its_callers() {
        assert_eq!(filled(Lane::Quick).1, 4096);
        let (mut lanes, count) = filled(Lane::Slow);
        assert_eq!(count, 64);
        assert_eq!(lanes.push(Lane::Slow, 64, |&task| task != 3), Ok(()));
        lanes.running[Lane::Slow as usize] = MAX_UNSTOPPED;
        assert_eq!(lanes.push(Lane::Quick, 65, |_| true), Err(65));
    }

    #[test]
    fn a_new_task_waits_neither_for_the_slow_lane_nor_for_a_burst() {
        let (mut lanes, _) = filled(Lane::Slow);
        assert_eq!(std::iter::from_fn(|| lanes.pop()).count(), PLACES);
        (100..200).for_each(|task| lanes.push(Lane::Quick, task, |_| true).unwrap());
        let started = Vec::from_iter(std::iter::from_fn(|| lanes.pop()));
        assert_eq!(started, [(Lane::Quick, 199), (Lane::Quick, 100)]);
    }
}
