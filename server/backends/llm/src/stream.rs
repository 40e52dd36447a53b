//! One request while it runs on this engine.

use std::{collections::VecDeque, sync::Arc, time::Instant};

use despina_core::{
    Reply, Response,
    resume::{GeneratedToken, Progress, Stage},
    scheduler::QueuePermit,
};
use despina_generation::{Answer, Finish};
use despina_tensor::Result;
use despina_text::{Scored, Token, Tokenizer};

use crate::{guided::GuidedSampler, owner::Owner, queue::Ready, scheduler::Entry};

pub struct Stream {
    pub answer: Answer,
    pub reply: Reply,
    /// Held until it starts.
    pub place: Option<QueuePermit>,
    /// When each choice last got a token.
    pub last_tokens: Vec<Option<Instant>>,
    /// The first choice that runs here, which speaks for the prompt.
    pub lead: usize,
    /// From the first logits on, if it has a constraint.
    pub sampler: Option<GuidedSampler>,
    /// The choices that the scheduler has not been given.
    unscheduled: VecDeque<usize>,
    salt: Arc<[u8]>,
    /// What a gateway has not been sent.
    unsent_tokens: Vec<GeneratedToken>,
}

impl Stream {
    /// Catches up with what other workers have generated.
    pub fn new(Ready { order, salt, reply, place }: Ready, tokenizer: &Tokenizer) -> Self {
        let order = Arc::new(order);
        let mut answer = Answer::new(Arc::clone(&order));
        for (at, choice) in answer.choices.iter_mut().enumerate() {
            let earlier = order.earlier(at);
            for &token in earlier.unwrap_or_default() {
                choice.push(&order, tokenizer, token, None, false);
            }
            choice.finish = choice.finish.or(earlier.is_none().then_some(Finish::Stop));
        }
        let is_open = |&at: &usize| answer.choices[at].finish.is_none();
        let unscheduled = VecDeque::from_iter((0..order.sampling.n).filter(is_open));
        Self {
            last_tokens: vec![None; order.sampling.n],
            lead: unscheduled.front().copied().unwrap_or(0),
            sampler: None,
            unscheduled,
            salt,
            answer,
            reply,
            place: Some(place),
            unsent_tokens: Vec::new(),
        }
    }

    /// Whether its reader is too far behind for it to go on.
    pub fn is_paused(&self) -> bool {
        self.answer.request.stream && !self.reply.has_room()
    }

    pub fn has_choice_to_schedule(&self) -> bool {
        !self.unscheduled.is_empty() && !self.is_paused()
    }

    /// The next choice for the scheduler. Each has a copy of the prompt, so none is made early.
    pub fn next_entry(&mut self, id: u64) -> Option<Entry<Owner>> {
        let owner = Owner::new(id, self.unscheduled.pop_front()?, Arc::clone(&self.answer.request));
        Some(owner.into_entry(Arc::clone(&self.salt)))
    }

    /// `None` ends a choice that asked for no token.
    pub fn push(
        &mut self,
        at: usize,
        token: Option<Token>,
        score: Option<Scored>,
        is_last: bool,
        tokenizer: &Tokenizer,
    ) {
        let Answer { request: order, choices, .. } = &mut self.answer;
        if order.resumed.is_some() {
            self.unsent_tokens.push(GeneratedToken {
                choice: at,
                token,
                score: score.clone(),
                is_last,
            });
        }
        if let Some(token) = token {
            choices[at].push(order, tokenizer, token, score, is_last);
        }
        if token.is_none()
            || order.resumed.as_ref().is_some_and(|state| state.stage == Stage::Prefill)
        {
            choices[at].finish.get_or_insert(Finish::Length);
        }
    }

    /// Sends its news, if it has any and its reader has room.
    pub fn flush(&mut self, tokenizer: &Tokenizer) -> Result<()> {
        if !self.answer.has_news() || !self.reply.has_room() {
            return Ok(());
        }
        let response = self.response(tokenizer)?;
        self.reply.send(response)
    }

    /// Takes what has not been sent.
    pub fn response(&mut self, tokenizer: &Tokenizer) -> Result<Response> {
        if self.answer.request.resumed.is_none() {
            return self.answer.response(tokenizer);
        }
        // The gateway makes the text again from the tokens.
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
