//! One request, from when its first choice goes to the scheduler until its last response.

use std::{collections::VecDeque, sync::Arc, time::Instant};

use despina_core::{
    Reply, Response,
    resume::{GeneratedToken, Progress, Stage},
    scheduler::QueuePermit,
};
use despina_generation::{Answer, Finish};
use despina_tensor::Result;
use despina_text::Tokenizer;

use super::waiting::WaitingRequest;
use crate::{
    balancer::LoadTicket,
    sampling::{SampledToken, guided::GuidedSampler},
    scheduler::ScheduledSequence,
    sequence_state::SequenceState,
};

/// Collects the tokens of a request's choices, and sends them to its caller.
pub struct ActiveRequest {
    pub answer: Answer,
    pub reply: Reply,
    /// The request's share of the backlog, which it holds until a step first computes a chunk of it.
    pub permit: Option<QueuePermit>,
    /// The time at which each choice last got a token.
    pub last_token_times: Vec<Option<Instant>>,
    /// The first choice that runs here. The metrics of the prompt are taken from this choice.
    pub first_choice: usize,
    /// The thread that samples under the request's constraint. It starts with the first logits.
    pub guided_sampler: Option<GuidedSampler>,
    /// The choices that the scheduler has not been given yet.
    unscheduled_choices: VecDeque<usize>,
    salt: Arc<[u8]>,
    /// The tokens that the gateway has not been sent yet, if the request came from a gateway.
    unsent_tokens: Vec<GeneratedToken>,
    _load: Option<LoadTicket>,
}

impl ActiveRequest {
    /// Starts a request. Its choices catch up with any tokens that other workers have generated.
    pub fn new(waiting: WaitingRequest, tokenizer: &Tokenizer) -> Self {
        let WaitingRequest { request, salt, reply, permit, load } = waiting;
        let request = Arc::new(request);
        let mut answer = Answer::new(Arc::clone(&request));
        for (index, choice) in answer.choices.iter_mut().enumerate() {
            let Some(earlier_tokens) = request.earlier(index) else {
                // The choice has finished on another worker.
                choice.finish.get_or_insert(Finish::Stop);
                continue;
            };
            for &token in earlier_tokens {
                choice.push(&request, tokenizer, token, None, false);
            }
        }
        let is_unfinished = |&index: &usize| answer.choices[index].finish.is_none();
        let unscheduled_choices: VecDeque<_> =
            (0..request.sampling.n).filter(is_unfinished).collect();
        Self {
            last_token_times: vec![None; request.sampling.n],
            first_choice: unscheduled_choices.front().copied().unwrap_or(0),
            guided_sampler: None,
            unscheduled_choices,
            salt,
            answer,
            reply,
            permit: Some(permit),
            unsent_tokens: Vec::new(),
            _load: load,
        }
    }

    /// Returns whether the caller is too far behind in reading the stream for the request to go on.
    pub fn is_paused(&self) -> bool {
        self.answer.request.stream && !self.reply.has_room()
    }

    pub fn has_choice_to_schedule(&self) -> bool {
        !self.unscheduled_choices.is_empty() && !self.is_paused()
    }

    pub fn is_choice_finished(&self, choice: usize) -> bool {
        self.answer.choices[choice].finish.is_some()
    }

    /// Makes the sequence for the next choice. Each has a copy of the prompt, so none is made early.
    pub fn next_sequence(&mut self, request_id: u64) -> Option<ScheduledSequence<SequenceState>> {
        let choice = self.unscheduled_choices.pop_front()?;
        let state = SequenceState::new(request_id, choice, Arc::clone(&self.answer.request));
        Some(state.into_sequence(Arc::clone(&self.salt)))
    }

    /// Adds a token to a choice, which may finish that choice.
    pub fn push_token(&mut self, choice: usize, sampled: SampledToken, tokenizer: &Tokenizer) {
        let SampledToken { token, logprobs, is_last } = sampled;
        let Answer { request, choices, .. } = &mut self.answer;
        if request.resumed.is_some() {
            let score = logprobs.clone();
            self.unsent_tokens.push(GeneratedToken { choice, token: Some(token), score, is_last });
        }
        choices[choice].push(request, tokenizer, token, logprobs, is_last);
        // A prefill worker generates only the first token, and leaves the rest to another worker.
        if request.resumed.as_ref().is_some_and(|state| state.stage == Stage::Prefill) {
            choices[choice].finish.get_or_insert(Finish::Length);
        }
    }

    /// Finishes a choice of a request that asked for no tokens.
    pub fn finish_without_token(&mut self, choice: usize) {
        if self.answer.request.resumed.is_some() {
            let end = GeneratedToken { choice, token: None, score: None, is_last: true };
            self.unsent_tokens.push(end);
        }
        self.answer.choices[choice].finish.get_or_insert(Finish::Length);
    }

    /// Sends a response of the stream, if there are new tokens and the caller has room for them.
    pub fn flush(&mut self, tokenizer: &Tokenizer) -> Result<()> {
        if !self.answer.has_news() || !self.reply.has_room() {
            return Ok(());
        }
        let response = self.take_response(tokenizer)?;
        self.reply.send(response)
    }

    /// Moves all that has not been sent into a response.
    pub fn take_response(&mut self, tokenizer: &Tokenizer) -> Result<Response> {
        if self.answer.request.resumed.is_none() {
            return self.answer.response(tokenizer);
        }
        // A gateway gets only the tokens, and makes the text from them itself.
        for choice in &mut self.answer.choices {
            choice.unsent = Default::default();
        }
        let progress = Progress {
            tokens: std::mem::take(&mut self.unsent_tokens),
            cached_tokens: self.answer.cached_tokens.unwrap_or(0),
            prompt_scores: self.answer.prompt_scores.take().unwrap_or_default(),
        };
        Ok(Response { progress: Some(Box::new(progress)), ..Response::default() })
    }
}
