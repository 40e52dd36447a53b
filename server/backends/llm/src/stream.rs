//! One request while it runs on this engine.

use std::{collections::VecDeque, sync::Arc, time::Instant};

use despina_core::{Reply, Response, scheduler::Place};
use despina_proto::cluster::Step;
use despina_tensor::Result;
use despina_text::{Scored, Token, Tokenizer};

use crate::{
    answer::Answer, choice::Finish, guided::GuidedSampler, owner::Owner, queue::Ready, relay,
    scheduler::Entry,
};

pub struct Stream {
    pub answer: Answer,
    pub reply: Reply,
    /// Held until it starts.
    pub place: Option<Place>,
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
    steps: Vec<Step>,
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
            steps: Vec::new(),
        }
    }

    /// Whether its reader is too far behind for it to go on.
    pub fn is_paused(&self) -> bool {
        self.answer.order.stream && !self.reply.has_room()
    }

    pub fn has_choice_to_schedule(&self) -> bool {
        !self.unscheduled.is_empty() && !self.is_paused()
    }

    /// The next choice for the scheduler. Each has a copy of the prompt, so none is made early.
    pub fn next_entry(&mut self, id: u64) -> Option<Entry<Owner>> {
        let owner = Owner::new(id, self.unscheduled.pop_front()?, Arc::clone(&self.answer.order));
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
        let Answer { order, choices, .. } = &mut self.answer;
        if order.leg.is_some() {
            let score = score.as_ref().map(relay::pack);
            self.steps.push(Step { choice: at as u32, token, score, is_last });
        }
        if let Some(token) = token {
            choices[at].push(order, tokenizer, token, score, is_last);
        }
        if token.is_none() || order.leg.as_ref().is_some_and(|leg| leg.is_prefill) {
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
        match self.answer.order.leg {
            Some(_) => relay::progress(std::mem::take(&mut self.steps), &mut self.answer),
            None => self.answer.response(tokenizer),
        }
    }
}
