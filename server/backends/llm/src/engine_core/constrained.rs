//! Hands the logits of constrained requests to their threads, and takes back the tokens.

use std::{
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use despina_tensor::{Error, Result};

use super::{EndedRequests, EngineCore, outputs::fail_request};
use crate::{
    sampling::guided::{GuidedInput, GuidedOutput, GuidedSampler},
    sequence_state::SequenceState,
};

/// After a step, constrained choices get this long to return their tokens, or a quarter of the step's
/// time if that is more. That is all the time that a costly constraint can take from other requests.
const MIN_SAMPLING_TIMEOUT: Duration = Duration::from_millis(2);

impl EngineCore {
    /// Passes the logits of the sequence at `index` to its request's thread, which starts if need be.
    pub(super) fn submit_guided(&mut self, index: usize, logits: Vec<Vec<f32>>) -> Result<()> {
        let sequence = self.scheduler.sequence_mut(index);
        let SequenceState { request_id, choice, ref request, .. } = sequence.state;
        let Some(active) = self.active.get_mut(&request_id) else { return Ok(()) };
        let sampler = match &mut active.guided_sampler {
            Some(sampler) => sampler,
            vacant => {
                let compiled =
                    request.grammar.as_ref().and_then(|grammar| grammar.outcome().cloned());
                let grammar = compiled.ok_or_else(|| Error::internal("it was not compiled"))??;
                vacant.insert(GuidedSampler::start(
                    &self.guided_context,
                    thread::current(),
                    request_id,
                    Arc::clone(request),
                    grammar,
                )?)
            }
        };
        sampler.submit(GuidedInput {
            choice,
            tokens: sequence.tokens.clone(),
            logits,
            wants_forced_tokens: self.max_draft_tokens > 0,
            step_number: self.step_number,
        })?;
        sequence.is_sampling = true;
        Ok(())
    }

    /// Applies the tokens that the threads have returned, and waits a little for those of the
    /// sequences that this step `scheduled`. Returns whether any came.
    pub(super) fn collect_guided(
        &mut self,
        scheduled: &[usize],
        step_time: Duration,
        ended: &mut EndedRequests,
    ) -> bool {
        let deadline = Instant::now() + MIN_SAMPLING_TIMEOUT.max(step_time / 4);
        let mut awaited =
            scheduled.iter().filter(|&&index| self.scheduler.running[index].is_sampling).count();
        let mut has_received = false;
        loop {
            let received = if awaited == 0 {
                self.guided_outputs.try_recv().ok()
            } else {
                let timeout = deadline.saturating_duration_since(Instant::now());
                self.guided_outputs.recv_timeout(timeout).ok()
            };
            let Some(received) = received else { break };
            let GuidedOutput { request_id, choice, step_number, outputs, forced_tokens } = received;
            if step_number == self.step_number {
                awaited -= 1;
            }
            has_received = true;
            let is_wanted =
                |state: &SequenceState| state.request_id == request_id && state.choice == choice;
            let Some(index) = self.scheduler.position(is_wanted) else { continue };
            let sequence = self.scheduler.sequence_mut(index);
            sequence.is_sampling = false;
            sequence.state.forced_tokens = forced_tokens;
            ended.extend(self.apply_outputs(outputs.into_iter().map(|output| (index, output))));
        }
        self.fail_overdue_requests(ended);
        has_received
    }

    /// Fails each request whose grammar has spent too long on one token.
    fn fail_overdue_requests(&mut self, ended: &mut EndedRequests) {
        let now = Instant::now();
        let mut overdue = Vec::new();
        for (&request_id, active) in &self.active {
            if let Some(sampler) = &active.guided_sampler
                && let Err(error) = sampler.check_time(now)
            {
                overdue.push((request_id, error));
            }
        }
        for (request_id, error) in overdue {
            fail_request(&mut self.active, request_id, error, ended);
        }
    }
}
