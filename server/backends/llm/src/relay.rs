//! A generation that other processes compute, and that any of them can take over from another.
//!
//! The workers send only tokens. The caller's side turns them into responses with the code that a
//! lone server uses, and so always knows exactly what is left to do.

use std::sync::Arc;

use despina_core::{Named, Request, RequestedOutput, Response};
use despina_engine::Prefix;
use despina_proto::cluster::{Progress, Score, Step};
use despina_tensor::{DataType, Error, Result, Tensor, strings};
use despina_text::{Language, Sampling, Scored, Token};
use prost::Message;
use serde::{Deserialize, Serialize};

use crate::{
    answer::Answer,
    choice::Finish,
    options::{self, Returns},
    order::Order,
};

/// The part of a generation that one worker does.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Leg {
    /// What each choice has so far, or `None` if it has finished.
    pub earlier: Vec<Option<Vec<Token>>>,
    /// Each choice gets one token and no more.
    pub is_prefill: bool,
}

/// An [`Order`] that has been checked, without its prompt.
#[derive(Serialize, Deserialize)]
struct Brief {
    sampling: Sampling,
    seed: u64,
    max_tokens: usize,
    end_tokens: Vec<Token>,
    banned: Vec<Vec<Token>>,
    leg: Leg,
}

pub struct Relay {
    answer: Answer,
    tokens: Vec<Vec<Token>>,
    language: Arc<Language>,
}

impl Relay {
    /// This may tokenise. A request with no seed gets one.
    pub fn read(
        request: Request,
        outputs: &[RequestedOutput],
        language: Arc<Language>,
    ) -> Result<Self> {
        let order = Arc::new(Order::read(request, outputs, &language)?);
        Ok(Self {
            tokens: vec![Vec::new(); order.sampling.n],
            answer: Answer::new(order),
            language,
        })
    }

    pub fn prompt_tokens(&self) -> usize {
        self.answer.order.prompt.len()
    }

    /// The context that it may fill.
    pub fn length(&self) -> usize {
        self.prompt_tokens() + self.answer.order.max_tokens
    }

    /// The prompt's pages, as far as the next leg could take them from a cache.
    pub fn chain(&self) -> Vec<Prefix> {
        let order = &*self.answer.order;
        Prefix::chain(&order.prefix_salt(), &order.prompt)
    }

    /// Whether the next leg must compute every token of the prompt, to score it.
    pub fn scores_prompt(&self) -> bool {
        !self.has_begun() && self.answer.order.sampling.prompt_logprobs.is_some()
    }

    pub fn has_begun(&self) -> bool {
        self.answer.cached_tokens.is_some()
    }

    /// For a worker that is to go on from here.
    pub fn request(&self, is_prefill: bool) -> Result<Request> {
        let order = &*self.answer.order;
        let choices = self.answer.choices.iter().zip(&self.tokens);
        let earlier = choices.map(|(it, tokens)| it.finish.is_none().then(|| tokens.clone()));
        let prompt_logprobs = order.sampling.prompt_logprobs.filter(|_| self.scores_prompt());
        let brief = Brief {
            sampling: Sampling {
                logprobs: order.scores(),
                prompt_logprobs,
                ..order.sampling.clone()
            },
            seed: order.seed,
            max_tokens: order.max_tokens,
            end_tokens: order.end_tokens.clone(),
            banned: order.banned.clone(),
            leg: Leg { earlier: earlier.collect(), is_prefill },
        };
        let brief = Tensor::of_strings([serde_json::to_vec(&brief).expect("it is plain data")])?;
        let ids = order.prompt.iter().map(|token| token.to_le_bytes());
        let inputs = vec![
            Named { name: "sampling_parameters".into(), tensor: brief },
            Named { name: "input_ids".into(), tensor: Tensor::of_elements(DataType::Int32, ids)? },
        ];
        let id = order.id.clone();
        Ok(Request { id, tenant: order.tenant, inputs, is_relayed: true, ..Request::default() })
    }

    /// Takes a worker's response.
    pub fn advance(&mut self, response: &Response) -> Result<()> {
        let malformed = || Error::internal("a worker's progress is malformed");
        let bytes = response.outputs.first().ok_or_else(malformed)?.tensor.buffer().to_bytes();
        let progress = strings::elements(&bytes).next().and_then(|it| Progress::decode(it).ok());
        let Progress { steps, cached_tokens, prompt_scores } = progress.ok_or_else(malformed)?;
        if self.scores_prompt() {
            self.answer.prompt_scores = Some(prompt_scores.into_iter().map(unpack).collect());
        }
        let Answer { order, choices, cached_tokens: cached, .. } = &mut self.answer;
        cached.get_or_insert(cached_tokens as usize);
        for Step { choice: at, token, score, is_last } in steps {
            let choice = choices.get_mut(at as usize).filter(|choice| choice.finish.is_none());
            let choice = choice.ok_or_else(malformed)?;
            let Some(token) = token else {
                choice.finish = Some(Finish::Length);
                continue;
            };
            self.tokens[at as usize].push(token);
            choice.push(order, &self.language.tokenizer, token, score.map(unpack), is_last);
        }
        Ok(())
    }

    pub fn is_finished(&self) -> bool {
        self.answer.is_finished()
    }

    /// What the caller is due now, if anything.
    pub fn response(&mut self) -> Result<Option<Response>> {
        let is_due = self.is_finished() || self.answer.has_news();
        is_due.then(|| self.answer.response(&self.language.tokenizer)).transpose()
    }
}

/// Undoes [`Relay::request`].
pub(crate) fn order(request: &Request, language: &Language) -> Result<Order> {
    let malformed = |cause: &dyn std::fmt::Display| {
        Error::unsupported(format!("a gateway's order cannot be read: {cause}"))
    };
    let [brief, ids] = &request.inputs[..] else { return Err(malformed(&"it lacks an input")) };
    let brief = brief.tensor.buffer().to_bytes();
    let brief = serde_json::from_slice(strings::elements(&brief).next().unwrap_or_default());
    let Brief { sampling, seed, max_tokens, end_tokens, banned, leg } =
        brief.map_err(|error| malformed(&error))?;
    let prompt = options::ids(&ids.tensor.buffer().to_bytes())?;
    // This worker may have a shorter context than the one that began.
    let lengths = Sampling { max_tokens: Some(max_tokens), ..Sampling::default() };
    language.limit("input_ids", &prompt, &lengths, None)?;
    if leg.earlier.len() != sampling.n {
        return Err(malformed(&"its choices do not add up"));
    }
    let (echo, returns, leg) = (String::new(), Returns::default(), Some(leg));
    Ok(Order {
        tenant: request.tenant,
        id: request.id.clone(),
        group: None,
        prompt,
        sampling,
        seed,
        max_tokens,
        end_tokens,
        banned,
        stream: true,
        echo,
        returns,
        grammar: None,
        leg,
    })
}

/// What a worker sends in place of a response.
pub(crate) fn progress(steps: Vec<Step>, answer: &mut Answer) -> Result<Response> {
    answer.choices.iter_mut().for_each(|choice| choice.unsent = Default::default());
    let progress = Progress {
        steps,
        cached_tokens: answer.cached_tokens.unwrap_or(0) as u64,
        prompt_scores: answer.prompt_scores.take().iter().flatten().map(pack).collect(),
    };
    let tensor = Tensor::of_strings([progress.encode_to_vec()])?;
    Ok(Response {
        outputs: vec![Named { name: "text_output".into(), tensor }],
        ..Response::default()
    })
}

pub(crate) fn pack(&Scored { token, logprob, rank, ref top }: &Scored) -> Score {
    let (top_tokens, top_logprobs) = top.iter().copied().unzip();
    Score { token, logprob, rank: rank as u64, top_tokens, top_logprobs }
}

fn unpack(Score { token, logprob, rank, top_tokens, top_logprobs }: Score) -> Scored {
    let top = top_tokens.into_iter().zip(top_logprobs).collect();
    Scored { token, logprob, rank: rank as usize, top }
}
