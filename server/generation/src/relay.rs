//! A gateway's side of a generation that workers compute, and that any worker can take over.
//!
//! The workers send only tokens. The gateway turns them into responses with the code that a lone
//! server uses, and so always knows exactly what is left to do.

use std::sync::Arc;

use despina_core::{
    Request, RequestedOutput, Response,
    resume::{GeneratedToken, Progress, ResumeState, Resumption, Stage},
};
use despina_tensor::{Error, Result};
use despina_text::{Language, SamplingParams, Token};

use crate::{Answer, Finish, GenerateRequest};

/// One generation at a gateway, with every token that it has had from any worker.
pub struct Relay {
    answer: Answer,
    /// The tokens of each choice so far.
    generated: Vec<Vec<Token>>,
    language: Arc<Language>,
}

impl Relay {
    /// Checks and tokenises a request, which may take a while. A request with no seed gets one, so
    /// that every worker draws the same tokens.
    pub fn read(
        request: Request,
        outputs: &[RequestedOutput],
        language: Arc<Language>,
    ) -> Result<Self> {
        let request = Arc::new(GenerateRequest::read(request, outputs, &language)?);
        Ok(Self {
            generated: vec![Vec::new(); request.sampling.n],
            answer: Answer::new(request),
            language,
        })
    }

    pub fn request(&self) -> &GenerateRequest {
        &self.answer.request
    }

    pub fn language(&self) -> &Language {
        &self.language
    }

    /// Returns how much of a worker's context the generation may fill.
    pub fn max_length(&self) -> usize {
        self.request().prompt.len() + self.request().max_tokens
    }

    /// Returns whether the next worker must compute every token of the prompt, to score it.
    pub fn scores_prompt(&self) -> bool {
        !self.has_begun() && self.request().sampling.prompt_logprobs.is_some()
    }

    /// Returns whether any worker has computed the prompt.
    pub fn has_begun(&self) -> bool {
        self.answer.cached_tokens.is_some()
    }

    /// Returns what a worker needs in order to go on from here.
    pub fn resumption(&self, stage: Stage) -> Resumption {
        let request = self.request();
        let generated = (self.answer.choices.iter().zip(&self.generated))
            .map(|(choice, tokens)| choice.finish.is_none().then(|| tokens.clone()))
            .collect();
        let sampling = SamplingParams {
            logprobs: request.scores(),
            prompt_logprobs: request.sampling.prompt_logprobs.filter(|_| self.scores_prompt()),
            ..request.sampling.clone()
        };
        Resumption {
            prompt: request.prompt.clone(),
            sampling,
            seed: request.seed,
            max_tokens: request.max_tokens,
            end_tokens: request.end_tokens.clone(),
            banned: request.banned.clone(),
            state: ResumeState { generated, stage },
        }
    }

    /// Adds the tokens that a worker has generated.
    pub fn advance(&mut self, progress: Progress) -> Result<()> {
        if self.scores_prompt() {
            self.answer.prompt_scores = Some(progress.prompt_scores);
        }
        let Answer { request, choices, cached_tokens, .. } = &mut self.answer;
        cached_tokens.get_or_insert(progress.cached_tokens);
        for GeneratedToken { choice: index, token, score, is_last } in progress.tokens {
            let Some(choice) = choices.get_mut(index).filter(|choice| choice.finish.is_none())
            else {
                return Err(Error::internal("a worker's progress is malformed"));
            };
            let Some(token) = token else {
                choice.finish = Some(Finish::Length);
                continue;
            };
            self.generated[index].push(token);
            choice.push(request, &self.language.tokenizer, token, score, is_last);
        }
        Ok(())
    }

    pub fn is_finished(&self) -> bool {
        self.answer.is_finished()
    }

    /// Returns the response that the caller is due now, if there is one.
    pub fn response(&mut self) -> Result<Option<Response>> {
        let is_due = self.is_finished() || self.answer.has_news();
        is_due.then(|| self.answer.response(&self.language.tokenizer)).transpose()
    }
}
