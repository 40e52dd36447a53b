//! What a step's logits mean for each choice: a score, or a token.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use despina_cpu::Isa;
use despina_engine::Engine;
use despina_generation::GenerateRequest;
use despina_tensor::{Error, Result};
use despina_text::{Guide, Scored, Token};
use parking_lot::Mutex;

use crate::{
    guesser::{Bill, Guesser},
    sampler::{self, Sampler},
    scheduler::Entry,
};

/// Each choice is a sequence. They share their prompt as any sequences would, through the cache.
pub struct Owner {
    pub stream: u64,
    pub choice: usize,
    pub order: Arc<GenerateRequest>,
    /// What its grammar forces next.
    pub forced: Vec<Token>,
    /// From its first token on, if the model guesses.
    guesser: Option<Guesser>,
}

/// What the logits at one position gave.
#[derive(Clone, Debug, PartialEq)]
pub enum Outcome {
    PromptScore(Scored),
    /// With whether its constraint lets nothing follow it.
    Token(Token, Option<Scored>, bool),
    /// The logits of a constrained choice, for its request's own thread.
    Logits(Vec<f32>),
    /// The prompt is computed, and no token was asked for.
    Nothing,
    Failure(Error),
}

impl Owner {
    pub fn new(stream: u64, choice: usize, order: Arc<GenerateRequest>) -> Self {
        Self { stream, choice, order, forced: Vec::new(), guesser: None }
    }

    pub fn into_entry(self, salt: Arc<[u8]>) -> Entry<Self> {
        let order = &*self.order;
        let tokens = [&order.prompt, order.earlier(self.choice).unwrap_or_default()].concat();
        let is_scored = order.sampling.prompt_logprobs.is_some() && self.choice == 0;
        let logits_from = if is_scored { 0 } else { tokens.len() - 1 };
        let group = order.group;
        let mut entry = Entry::new(self, tokens, logits_from, salt);
        entry.group = group;
        entry
    }

    /// `next` is what follows `tokens` in a prompt that is scored.
    fn outcome(
        &self,
        isa: Isa,
        tokens: &[Token],
        next: Option<&Token>,
        logits: &mut [f32],
    ) -> Result<Outcome> {
        let order = &*self.order;
        if let Some(&next) = next {
            let top = order.sampling.prompt_logprobs.unwrap_or(0);
            return sampler::score(isa, logits, next, top)
                .map(Outcome::PromptScore)
                .ok_or_else(no_token);
        } else if order.max_tokens == 0 {
            return Ok(Outcome::Nothing);
        } else if order.grammar.is_some() {
            return Ok(Outcome::Logits(logits.to_vec()));
        }
        let (token, score, is_last) = choose(isa, order, self.choice, tokens, logits, None)?;
        Ok(Outcome::Token(token, score, is_last))
    }
}

/// Gives the token that follows `tokens`, its score, and whether `guide` lets nothing follow it.
pub fn choose(
    isa: Isa,
    order: &GenerateRequest,
    choice: usize,
    tokens: &[Token],
    logits: &mut [f32],
    mut guide: Option<&mut Guide>,
) -> Result<(Token, Option<Scored>, bool)> {
    let mut own_logits = order.scores().map(|top| (logits.to_vec(), top));
    if let Some(guide) = &mut guide {
        guide.restrict(logits, &order.end_tokens)?;
    }
    let sampler = Sampler { isa, order, choice };
    let is_early = tokens.len() + 1 - order.prompt.len() < order.sampling.min_tokens;
    let token = match &guide {
        Some(guide) if is_early => sampler.choose_unfinished(tokens, logits, guide),
        _ => sampler.choose(tokens, logits),
    };
    let token = token.ok_or_else(|| match guide.is_some() {
        true => Error::invalid(
            "each token that the constraint allows is ruled out by min_tokens, bad_words or logit_bias; drop one of them",
        ),
        false => no_token(),
    })?;
    let score = own_logits
        .as_mut()
        .map(|(own, top)| sampler::score(isa, own, token, *top).ok_or_else(no_token));
    let guide = guide.filter(|_| !order.end_tokens.contains(&token));
    Ok((token, score.transpose()?, guide.map_or(Ok(false), |guide| guide.advance(token))?))
}

fn no_token() -> Error {
    Error::internal("no token can be chosen: the logits are not finite")
}

impl Entry<Owner> {
    /// As [`Self::extend`], and the guesser learns from it.
    pub(crate) fn take(&mut self, engine: &mut dyn Engine, token: Token, guesses: bool) -> bool {
        let was_guessed = self.extend(engine, token);
        if guesses {
            let known = &self.tokens[..self.tokens.len() - self.guessed];
            self.owner.guesser.get_or_insert_default().observe(known);
        }
        was_guessed
    }

    /// Adds at most `most` guesses to its `chunk`: what its grammar forces, or else what is worth a try.
    pub(crate) fn speculate(
        &mut self,
        engine: &mut dyn Engine,
        chunk: usize,
        most: usize,
        bill: &mut Bill,
    ) {
        let is_due = self.is_due();
        let Owner { order, forced, guesser: Some(guesser), .. } = &mut self.owner else { return };
        let room = (order.prompt.len() + order.max_tokens).saturating_sub(self.tokens.len() + 1);
        let most = if is_due && most.min(room) > 0 { most.min(room) } else { return };
        let mut guesses = std::mem::take(forced);
        guesses.truncate(most);
        guesses.retain(|_| bill.admits(1.0));
        if guesses.is_empty() {
            let likely =
                guesser.guesses(&self.tokens).take(most).take_while(|it| bill.admits(it.1));
            guesses.extend(likely.map(|it| it.0));
        }
        self.guess(engine, chunk, &guesses);
    }
}

/// Runs the enlisted step, whose chunks are those of `entries`. The outcomes are in order.
pub fn compute(
    engine: &mut dyn Engine,
    isa: Isa,
    entries: &[&Entry<Owner>],
) -> Result<Vec<(usize, Outcome)>> {
    let outcomes = Mutex::new(Vec::new());
    let strayed = Vec::from_iter(entries.iter().map(|_| AtomicBool::new(false)));
    engine.step(&|chunk, position, logits| {
        // Logits after a wrong guess are of no use.
        if strayed[chunk].load(Relaxed) {
            return;
        }
        let (entry, next) = (entries[chunk], position + 1);
        let outcome =
            entry.owner.outcome(isa, &entry.tokens[..next], entry.known().get(next), logits);
        let goes_on = match outcome {
            Ok(Outcome::Token(token, ..)) => entry.tokens.get(next) == Some(&token),
            _ => matches!(outcome, Ok(Outcome::Logits(_))),
        };
        if entry.guessed > 0 && !goes_on {
            strayed[chunk].store(true, Relaxed);
        }
        outcomes.lock().push((chunk, position, outcome.unwrap_or_else(Outcome::Failure)));
    })?;
    let mut outcomes = outcomes.into_inner();
    outcomes.sort_unstable_by_key(|&(chunk, position, _)| (chunk, position));
    Ok(outcomes.into_iter().map(|(chunk, _, outcome)| (chunk, outcome)).collect())
}
