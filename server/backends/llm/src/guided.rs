//! Chooses the tokens of a constrained request on a thread of its own.
//!
//! A grammar's work for one token may take microseconds or seconds. So a step only hands over the
//! logits. A choice whose token is late sits out the next steps, and the others go on.

use std::{
    sync::{Arc, mpsc},
    thread::Thread,
    time::{Duration, Instant},
};

use despina_cpu::Isa;
use despina_generation::GenerateRequest;
use despina_tensor::{Error, Result};
use despina_text::{Grammar, Guide, Token, grammar::Interrupt};
use parking_lot::Mutex;

use crate::{
    Settings, Threads,
    owner::{self, Outcome},
};

/// llguidance limits its own work for a token to far less, but does not count all of it.
const MAX_TOKEN_TIME: Duration = Duration::from_secs(30);
/// A thread that takes more CPU time than this for its average token gives way to the others.
#[cfg(target_os = "linux")]
const COSTLY_TOKEN_TIME: Duration = Duration::from_millis(20);

/// Dropping it stops the thread.
pub struct GuidedSampler {
    rows: mpsc::Sender<Rows>,
    activity: Arc<Mutex<Activity>>,
}

/// The logits that one step gave for a choice.
pub struct Rows {
    pub choice: usize,
    /// All of the sequence, with its guesses at the end.
    pub tokens: Vec<Token>,
    /// For the last known token, and then for each guess.
    pub logits: Vec<Vec<f32>>,
    pub wants_forced: bool,
    pub step: u64,
}

/// What became of [`Rows`].
pub struct Sampled {
    pub stream: u64,
    pub choice: usize,
    pub step: u64,
    pub outcomes: Vec<Outcome>,
    /// The tokens that must come next.
    pub forced: Vec<Token>,
}

/// What the samplers of one model have in common.
#[derive(Clone)]
pub struct Context {
    pub isa: Isa,
    pub threads: Threads,
    pub results: mpsc::Sender<Sampled>,
}

#[derive(Default)]
struct Activity {
    /// The call of a guide that is running, with its start.
    call: Option<(Instant, Interrupt)>,
    is_stopped: bool,
}

impl GuidedSampler {
    /// `engine` is woken by each result.
    pub fn start(
        context: &Context,
        engine: Thread,
        stream: u64,
        order: Arc<GenerateRequest>,
        grammar: Arc<Grammar>,
    ) -> Result<Self> {
        let (rows, arrivals) = mpsc::channel();
        let activity = Arc::<Mutex<Activity>>::default();
        let own = Arc::clone(&activity);
        let Context { isa, results, .. } = context.clone();
        context.threads.spawn_with_stack("constraint", Guide::STACK_BYTES, move || {
            let guides = vec![None; order.sampling.n];
            let start = grammar.guide();
            let guides = Guides { isa, stream, order, start, guides, activity: own };
            guides.run(&arrivals, |sampled| {
                let _ = results.send(sampled);
                engine.unpark();
            });
        })?;
        Ok(Self { rows, activity })
    }

    pub fn submit(&self, rows: Rows) -> Result<()> {
        self.rows.send(rows).map_err(|_| Error::internal("the constraint's thread has ended"))
    }

    pub fn check_time(&self, now: Instant) -> Result<()> {
        check_time(self.activity.lock().call.as_ref().map(|(started, _)| *started), now)
    }
}

fn check_time(started: Option<Instant>, now: Instant) -> Result<()> {
    match started.filter(|&started| now.saturating_duration_since(started) > MAX_TOKEN_TIME) {
        Some(_) => Err(Error::invalid(format!(
            "the answer cannot be held to its constraint: a token took over {MAX_TOKEN_TIME:?}, \
             which is the limit; simplify it"
        ))),
        None => Ok(()),
    }
}

impl Drop for GuidedSampler {
    fn drop(&mut self) {
        let mut activity = self.activity.lock();
        activity.is_stopped = true;
        activity.call.iter().for_each(|(_, interrupt)| interrupt.fire());
    }
}

/// The thread's side.
struct Guides {
    isa: Isa,
    stream: u64,
    order: Arc<GenerateRequest>,
    start: Guide,
    /// For each choice that has begun and has not ended.
    guides: Vec<Option<Guide>>,
    activity: Arc<Mutex<Activity>>,
}

impl Guides {
    fn run(mut self, arrivals: &mpsc::Receiver<Rows>, deliver: impl Fn(Sampled)) {
        let mut unprepared = Vec::new();
        let mut priority = Priority::default();
        loop {
            let rows = match (arrivals.try_recv(), unprepared.last()) {
                (Ok(rows), _) => rows,
                // The next mask is computed while the engine computes the logits for it.
                (Err(mpsc::TryRecvError::Empty), Some(&choice)) => {
                    self.prepare(choice, &mut priority);
                    unprepared.pop();
                    continue;
                }
                (Err(_), _) => match arrivals.recv() {
                    Ok(rows) => rows,
                    Err(_) => return,
                },
            };
            let Rows { choice, step, .. } = rows;
            let mut sampled = Sampled {
                stream: self.stream,
                choice,
                step,
                outcomes: Vec::new(),
                forced: Vec::new(),
            };
            let outcome = priority.watch(|| self.sample(rows, &mut sampled));
            sampled.outcomes.extend(outcome.err().map(Outcome::Failure));
            deliver(sampled);
            unprepared.retain(|&other| other != choice);
            unprepared.push(choice);
        }
    }

    fn prepare(&mut self, choice: usize, priority: &mut Priority) {
        if let Some(guide) = &mut self.guides[choice] {
            // The guide keeps a failure, and gives it again when its mask is needed.
            let _ = priority.watch(|| watched(&self.activity, guide, Guide::prepare));
        }
    }

    fn sample(&mut self, rows: Rows, sampled: &mut Sampled) -> Result<()> {
        let Rows { choice, tokens, logits, wants_forced, .. } = rows;
        let Self { isa, order, activity, .. } = self;
        let mut guide = match self.guides[choice].take() {
            Some(guide) => guide,
            None => {
                let mut guide = self.start.clone();
                for &token in order.earlier(choice).unwrap_or_default() {
                    watched(activity, &mut guide, |guide| guide.advance(token))?;
                }
                guide
            }
        };
        for (length, mut logits) in (tokens.len() + 1 - logits.len()..).zip(logits) {
            let (token, score, is_last) = watched(activity, &mut guide, |guide| {
                owner::choose(*isa, order, choice, &tokens[..length], &mut logits, Some(guide))
            })?;
            sampled.outcomes.push(Outcome::Token(token, score, is_last));
            let is_full = length + 1 >= order.prompt.len() + order.max_tokens;
            if is_last || is_full || order.end_tokens.contains(&token) {
                return Ok(());
            }
            // Logits after a wrong guess are of no use, and must not move the grammar on.
            if tokens.get(length) != Some(&token) {
                break;
            }
        }
        if wants_forced {
            sampled.forced = watched(activity, &mut guide, Guide::forced)?;
            sampled.forced.truncate(Settings::MAX_GUESSES);
        }
        self.guides[choice] = Some(guide);
        Guide::check_memory(self.guides.iter().flatten())
    }
}

/// Runs a call of a guide so that the engine's thread can time it and stop it.
fn watched<T>(
    activity: &Mutex<Activity>,
    guide: &mut Guide,
    call: impl FnOnce(&mut Guide) -> Result<T>,
) -> Result<T> {
    let mut state = activity.lock();
    if state.is_stopped {
        return Err(Error::internal("the request has ended"));
    }
    state.call = Some((Instant::now(), guide.interrupt()));
    drop(state);
    let outcome = call(guide);
    activity.lock().call = None;
    outcome
}

/// Lowers the priority of a thread whose grammar is costly, so that many such leave the engine its CPU.
#[derive(Default)]
struct Priority {
    calls: u32,
    is_lowered: bool,
}

impl Priority {
    /// Elsewhere a priority is the whole process's.
    #[cfg(not(target_os = "linux"))]
    fn watch<T>(&mut self, work: impl FnOnce() -> T) -> T {
        let _ = (self.calls, self.is_lowered);
        work()
    }

    #[cfg(target_os = "linux")]
    fn watch<T>(&mut self, work: impl FnOnce() -> T) -> T {
        let cpu_time = || {
            let times = std::fs::read_to_string("/proc/thread-self/schedstat").ok()?;
            times.split(' ').next()?.parse().ok().map(Duration::from_nanos)
        };
        let started = Instant::now();
        let outcome = work();
        self.calls += 1;
        if !self.is_lowered && started.elapsed() > COSTLY_TOKEN_TIME {
            // A token takes two calls, and the first few also teach the lexer its states.
            let allowed = COSTLY_TOKEN_TIME * (self.calls / 2 + 4);
            self.is_lowered = cpu_time() > Some(allowed) && rustix::process::nice(10).is_ok();
        }
        outcome
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    // Exceeds the limit "A constraint's time for one token".
    #[test]
    fn only_a_call_that_has_run_too_long_fails_its_request() {
        let started = Instant::now();
        let late = started + MAX_TOKEN_TIME + Duration::from_secs(1);
        assert!(check_time(Some(started), started + MAX_TOKEN_TIME).is_ok());
        assert!(check_time(None, late).is_ok());
        assert!(check_time(Some(started), late).unwrap_err().message().contains("30s"));
    }
}
