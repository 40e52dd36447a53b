//! Applies a step's outputs to their sequences and requests, and sends the responses.

use std::{collections::BTreeMap, time::Instant};

use despina_tensor::Error;

use super::{EndedRequests, EngineCore, active_request::ActiveRequest};
use crate::{
    metrics::Metrics, sampling::PositionOutput, scheduler::ScheduledSequence,
    sequence_state::SequenceState,
};

impl EngineCore {
    /// Applies outputs, each of which comes with the scheduler's index of its sequence. Returns the
    /// requests that failed.
    pub(super) fn apply_outputs(
        &mut self,
        outputs: impl Iterator<Item = (usize, PositionOutput)>,
    ) -> EndedRequests {
        let mut constrained_logits = BTreeMap::<usize, Vec<Vec<f32>>>::new();
        let mut failed = Vec::new();
        let now = Instant::now();
        let mut metrics = self.metrics.lock();
        let tokenizer = &self.language.tokenizer;
        for (index, output) in outputs {
            let sequence = self.scheduler.sequence_mut(index);
            let SequenceState { request_id, choice, .. } = sequence.state;
            let Some(active) = self.active.get_mut(&request_id) else { continue };
            if active.is_choice_finished(choice) {
                continue;
            }
            let mut was_drafted = false;
            match output {
                PositionOutput::PromptLogprobs(logprobs) => {
                    active.answer.prompt_scores.get_or_insert_default().push(logprobs);
                    continue;
                }
                PositionOutput::Logits(logits) => {
                    constrained_logits.entry(index).or_default().push(logits);
                    continue;
                }
                PositionOutput::Failure(error) => {
                    fail_request(&mut self.active, request_id, error, &mut failed);
                    continue;
                }
                PositionOutput::PromptComputed => active.finish_without_token(choice),
                PositionOutput::Token(sampled) => {
                    let token = sampled.token;
                    active.push_token(choice, sampled, tokenizer);
                    was_drafted = sequence.append_token(&mut *self.engine, token);
                    if self.max_draft_tokens > 0 {
                        sequence.update_proposer();
                    }
                    metrics.accepted_draft_tokens += u64::from(was_drafted);
                    metrics.generated_tokens += 1;
                }
            }
            record_token_time(&mut metrics, active, sequence, now);
            // Another token of this step follows an accepted draft. Each gets a response of its
            // own, because tools that measure a stream count its responses.
            if was_drafted
                && !active.is_choice_finished(choice)
                && let Err(error) = active.flush(tokenizer)
            {
                fail_request(&mut self.active, request_id, error, &mut failed);
            }
        }
        drop(metrics);
        for (index, logits) in constrained_logits {
            if let Err(error) = self.submit_guided(index, logits) {
                let request_id = self.scheduler.sequence_mut(index).state.request_id;
                fail_request(&mut self.active, request_id, error, &mut failed);
            }
        }
        failed
    }

    /// Sends the last response of each ended request, and the new tokens of each stream that goes on.
    pub(super) fn send_responses(&mut self, ended: EndedRequests) {
        let tokenizer = &self.language.tokenizer;
        for (mut active, result) in ended {
            let last_response = result.and_then(|()| active.take_response(tokenizer));
            active.reply.finish(last_response.map(Some));
        }
        let mut failed = Vec::new();
        for (&id, active) in &mut self.active {
            if let Err(error) = active.flush(tokenizer) {
                failed.push((id, error));
            }
        }
        if failed.is_empty() {
            return;
        }
        for (id, error) in failed {
            if let Some(active) = self.active.remove(&id) {
                active.reply.finish(Err(error));
            }
        }
        self.update_sequences();
    }
}

/// Moves a request from `active` to `ended` with its error, unless it has ended already.
pub(super) fn fail_request(
    active: &mut BTreeMap<u64, ActiveRequest>,
    request_id: u64,
    error: Error,
    ended: &mut EndedRequests,
) {
    if let Some(request) = active.remove(&request_id) {
        ended.push((request, Err(error)));
    }
}

/// Records the latency of a choice's new token. The request's first token also settles how much of
/// the prompt came from the prefix cache.
fn record_token_time(
    metrics: &mut Metrics,
    active: &mut ActiveRequest,
    sequence: &ScheduledSequence<SequenceState>,
    now: Instant,
) {
    let SequenceState { choice, ref request, .. } = sequence.state;
    if let Some(previous) = active.last_token_times[choice].replace(now) {
        metrics.inter_token.record((now - previous).as_secs_f64());
    } else if choice == active.first_choice {
        // A sequence's last token is always computed. Unless other workers have generated some,
        // that is the prompt's last token.
        let ends_with_prompt = request.earlier(choice) == Some(&[]);
        let cacheable_tokens = request.prompt.len() - usize::from(ends_with_prompt);
        let cached_tokens = sequence.reused_tokens.min(cacheable_tokens);
        active.answer.cached_tokens = Some(cached_tokens);
        metrics.first_token.record((now - active.reply.arrived()).as_secs_f64());
        metrics.prompt_tokens += request.prompt.len() as u64;
        metrics.cached_tokens += cached_tokens as u64;
    }
}
