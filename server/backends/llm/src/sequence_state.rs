//! What the backend knows about a sequence, beyond what the scheduler needs.

use std::sync::Arc;

use despina_engine::Engine;
use despina_generation::GenerateRequest;
use despina_text::Token;

use crate::{
    scheduler::ScheduledSequence,
    speculation::{NgramProposer, SpeculationBudget},
};

/// Ties a sequence to the choice that it generates.
///
/// Each choice of a request is a sequence of its own. The choices share their prompt as any
/// sequences would, through the prefix cache.
pub struct SequenceState {
    /// The number under which the engine core keeps the sequence's request.
    pub request_id: u64,
    pub choice: usize,
    pub request: Arc<GenerateRequest>,
    /// The tokens that the request's grammar forces next.
    pub forced_tokens: Vec<Token>,
    /// The source of draft tokens. If the model speculates, it exists from the first generated token on.
    proposer: Option<NgramProposer>,
}

impl SequenceState {
    pub fn new(request_id: u64, choice: usize, request: Arc<GenerateRequest>) -> Self {
        Self { request_id, choice, request, forced_tokens: Vec::new(), proposer: None }
    }

    /// Makes the scheduler's sequence, with the prompt and any tokens that other workers generated.
    pub fn into_sequence(self, salt: Arc<[u8]>) -> ScheduledSequence<Self> {
        let request = &*self.request;
        let tokens = [&request.prompt, request.earlier(self.choice).unwrap_or_default()].concat();
        // The prompt's log-probabilities are the same for every choice, so only the first gets them.
        let scores_prompt = request.sampling.prompt_logprobs.is_some() && self.choice == 0;
        let logits_from = if scores_prompt { 0 } else { tokens.len() - 1 };
        let group = request.group;
        let mut sequence = ScheduledSequence::new(self, tokens, logits_from, salt);
        sequence.group = group;
        sequence
    }
}

impl ScheduledSequence<SequenceState> {
    /// Shows the token that was just appended to the sequence's proposer.
    pub(crate) fn update_proposer(&mut self) {
        let known_tokens = &self.tokens[..self.tokens.len() - self.draft_count];
        self.state.proposer.get_or_insert_default().observe(known_tokens);
    }

    /// Adds up to `max_drafts` draft tokens to the sequence's `chunk` of the next step. They are
    /// the tokens that its grammar forces, or else those of its proposer that are worth a try.
    pub(crate) fn speculate(
        &mut self,
        engine: &mut dyn Engine,
        chunk: usize,
        max_drafts: usize,
        budget: &mut SpeculationBudget,
    ) {
        let is_fully_scheduled = self.is_fully_scheduled();
        let SequenceState { request, forced_tokens, proposer, .. } = &mut self.state;
        let Some(proposer) = proposer else { return };
        // The step samples one token more than there are drafts, and that token must fit too.
        let max_length = request.prompt.len() + request.max_tokens;
        let max_drafts = max_drafts.min(max_length.saturating_sub(self.tokens.len() + 1));
        if !is_fully_scheduled || max_drafts == 0 {
            return;
        }
        let mut draft_tokens = std::mem::take(forced_tokens);
        draft_tokens.truncate(max_drafts);
        // A forced token is certain, so the budget counts it and never turns it down.
        draft_tokens.retain(|_| budget.try_add(1.0));
        if draft_tokens.is_empty() {
            let proposals = proposer.propose(&self.tokens).take(max_drafts);
            let worthwhile = proposals.take_while(|proposal| budget.try_add(proposal.probability));
            draft_tokens.extend(worthwhile.map(|proposal| proposal.token));
        }
        self.add_drafts(engine, chunk, &draft_tokens);
    }
}
