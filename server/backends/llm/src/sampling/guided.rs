//! Guided decoding: samples the tokens of a constrained request on a thread of its own.
//!
//! A grammar's work for one token may take microseconds or seconds. So a step only hands over the
//! logits. A choice whose token is late sits out the next steps, and the other sequences go on.

use std::{
    sync::{Arc, mpsc},
    thread::Thread,
    time::{Duration, Instant},
};

use despina_cpu::Isa;
use despina_generation::GenerateRequest;
use despina_tensor::{Error, Result};
use despina_text::{Grammar, GrammarMatcher, Token, grammar::MatcherInterrupt};
use parking_lot::Mutex;

use super::{next_token::next_token, output::PositionOutput, priority::ThreadPriority};
use crate::{settings::Settings, threads::ModelThreads};

/// The most time that a grammar may take for one token. llguidance limits its own work to far less,
/// but does not count all of it.
const MAX_TOKEN_TIME: Duration = Duration::from_secs(30);

/// The engine loop's handle on one request's sampling thread. Dropping it stops the thread.
pub struct GuidedSampler {
    inputs: mpsc::Sender<GuidedInput>,
    activity: Arc<Mutex<MatcherActivity>>,
}

/// The logits that one step computed for a choice.
pub struct GuidedInput {
    pub choice: usize,
    /// The whole sequence, with its draft tokens at the end.
    pub tokens: Vec<Token>,
    /// The logits after the last known token, and then after each draft token.
    pub logits: Vec<Vec<f32>>,
    pub wants_forced_tokens: bool,
    pub step_number: u64,
}

/// What the thread sampled from one [`GuidedInput`].
pub struct GuidedOutput {
    pub request_id: u64,
    pub choice: usize,
    pub step_number: u64,
    pub outputs: Vec<PositionOutput>,
    /// The tokens that the grammar forces next, which make certain draft tokens.
    pub forced_tokens: Vec<Token>,
}

/// What all the guided samplers of one model have in common.
#[derive(Clone)]
pub struct GuidedContext {
    pub isa: Isa,
    pub threads: ModelThreads,
    pub outputs: mpsc::Sender<GuidedOutput>,
}

/// The state through which the engine loop times and stops a sampling thread.
#[derive(Default)]
struct MatcherActivity {
    /// The start of the matcher's call that is running, and the means to interrupt that call.
    current_call: Option<(Instant, MatcherInterrupt)>,
    is_stopped: bool,
}

impl GuidedSampler {
    /// Starts a request's thread, which unparks `engine_thread` after each output.
    pub fn start(
        context: &GuidedContext,
        engine_thread: Thread,
        request_id: u64,
        request: Arc<GenerateRequest>,
        grammar: Arc<Grammar>,
    ) -> Result<Self> {
        let (inputs, receiver) = mpsc::channel();
        let activity = Arc::<Mutex<MatcherActivity>>::default();
        let thread_activity = Arc::clone(&activity);
        let GuidedContext { isa, outputs, .. } = context.clone();
        context.threads.spawn_with_stack("constraint", GrammarMatcher::STACK_BYTES, move || {
            let thread = SamplingThread {
                isa,
                request_id,
                matchers: vec![None; request.sampling.n],
                initial_matcher: grammar.guide(),
                request,
                activity: thread_activity,
            };
            thread.run(&receiver, |output| {
                let _ = outputs.send(output);
                engine_thread.unpark();
            });
        })?;
        Ok(Self { inputs, activity })
    }

    pub fn submit(&self, input: GuidedInput) -> Result<()> {
        self.inputs.send(input).map_err(|_| Error::internal("the constraint's thread has ended"))
    }

    /// Returns an error if the thread's current call of its matcher has taken too long.
    pub fn check_time(&self, now: Instant) -> Result<()> {
        let activity = self.activity.lock();
        check_time(activity.current_call.as_ref().map(|(started, _)| *started), now)
    }
}

fn check_time(call_started: Option<Instant>, now: Instant) -> Result<()> {
    if call_started.is_some_and(|started| now.saturating_duration_since(started) > MAX_TOKEN_TIME) {
        return Err(Error::invalid(format!(
            "the answer cannot be held to its constraint: a token took over {MAX_TOKEN_TIME:?}, \
             which is the limit"
        ))
        .with_advice("simplify it"));
    }
    Ok(())
}

impl Drop for GuidedSampler {
    fn drop(&mut self) {
        let mut activity = self.activity.lock();
        activity.is_stopped = true;
        if let Some((_, interrupt)) = &activity.current_call {
            interrupt.fire();
        }
    }
}

/// The state of one request's sampling thread.
struct SamplingThread {
    isa: Isa,
    request_id: u64,
    request: Arc<GenerateRequest>,
    /// The grammar's state before any token, of which each choice gets a copy.
    initial_matcher: GrammarMatcher,
    /// The grammar's state for each choice that has begun and has not ended.
    matchers: Vec<Option<GrammarMatcher>>,
    activity: Arc<Mutex<MatcherActivity>>,
}

impl SamplingThread {
    /// Samples from each input, until the [`GuidedSampler`] is dropped.
    fn run(mut self, inputs: &mpsc::Receiver<GuidedInput>, deliver: impl Fn(GuidedOutput)) {
        let mut choices_without_mask = Vec::new();
        let mut priority = ThreadPriority::default();
        loop {
            let input = match (inputs.try_recv(), choices_without_mask.last()) {
                (Ok(input), _) => input,
                // The next mask is computed while the engine computes the logits for it.
                (Err(mpsc::TryRecvError::Empty), Some(&choice)) => {
                    self.prepare_mask(choice, &mut priority);
                    choices_without_mask.pop();
                    continue;
                }
                (Err(_), _) => {
                    let Ok(input) = inputs.recv() else { return };
                    input
                }
            };
            let GuidedInput { choice, step_number, .. } = input;
            let mut output = GuidedOutput {
                request_id: self.request_id,
                choice,
                step_number,
                outputs: Vec::new(),
                forced_tokens: Vec::new(),
            };
            if let Err(error) = priority.run_and_lower_if_costly(|| self.sample(input, &mut output))
            {
                output.outputs.push(PositionOutput::Failure(error));
            }
            deliver(output);
            choices_without_mask.retain(|&other| other != choice);
            choices_without_mask.push(choice);
        }
    }

    fn prepare_mask(&mut self, choice: usize, priority: &mut ThreadPriority) {
        if let Some(matcher) = &mut self.matchers[choice] {
            // The matcher keeps a failure, and returns it again when its mask is needed.
            let _ = priority.run_and_lower_if_costly(|| {
                call_matcher(&self.activity, matcher, GrammarMatcher::prepare)
            });
        }
    }

    /// Samples a token from each of the input's logits, until one differs from the draft token or
    /// ends the choice. The tokens that were sampled before an error stay in `output`.
    fn sample(&mut self, input: GuidedInput, output: &mut GuidedOutput) -> Result<()> {
        let GuidedInput { choice, tokens, logits, wants_forced_tokens, .. } = input;
        let Self { isa, request, activity, .. } = self;
        let mut matcher = match self.matchers[choice].take() {
            Some(matcher) => matcher,
            None => {
                let mut matcher = self.initial_matcher.clone();
                // The grammar catches up with any tokens that other workers have generated.
                for &token in request.earlier(choice).unwrap_or_default() {
                    call_matcher(activity, &mut matcher, |matcher| matcher.advance(token))?;
                }
                matcher
            }
        };
        let known_length = tokens.len() + 1 - logits.len();
        for (length, mut logits) in (known_length..).zip(logits) {
            let sampled = call_matcher(activity, &mut matcher, |matcher| {
                next_token(*isa, request, choice, &tokens[..length], &mut logits, Some(matcher))
            })?;
            let token = sampled.token;
            let reaches_max_tokens = length + 1 >= request.prompt.len() + request.max_tokens;
            let ends_choice =
                sampled.is_last || reaches_max_tokens || request.end_tokens.contains(&token);
            output.outputs.push(PositionOutput::Token(sampled));
            if ends_choice {
                return Ok(());
            }
            // The logits after a rejected draft are of no use, and must not move the grammar on.
            if tokens.get(length) != Some(&token) {
                break;
            }
        }
        if wants_forced_tokens {
            output.forced_tokens = call_matcher(activity, &mut matcher, GrammarMatcher::forced)?;
            output.forced_tokens.truncate(Settings::MAX_DRAFT_TOKENS);
        }
        self.matchers[choice] = Some(matcher);
        GrammarMatcher::check_memory(self.matchers.iter().flatten())
    }
}

/// Runs a call of a matcher in such a way that the engine loop can time it and stop it.
fn call_matcher<T>(
    activity: &Mutex<MatcherActivity>,
    matcher: &mut GrammarMatcher,
    call: impl FnOnce(&mut GrammarMatcher) -> Result<T>,
) -> Result<T> {
    let mut locked = activity.lock();
    if locked.is_stopped {
        return Err(Error::internal("the request has ended"));
    }
    locked.current_call = Some((Instant::now(), matcher.interrupt()));
    drop(locked);
    let result = call(matcher);
    activity.lock().current_call = None;
    result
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
