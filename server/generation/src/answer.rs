//! One request's choices, and the responses that they make.

use std::sync::Arc;

use despina_core::{Named, Response};
use despina_tensor::{DataType, Result, Shape, Tensor};
use despina_text::{Scored, Tokenizer};

use crate::{
    choice::{Choice, Finish, Unsent},
    request::GenerateRequest,
};

pub struct Answer {
    pub request: Arc<GenerateRequest>,
    pub choices: Vec<Choice>,
    /// From the prompt's second token on. They go with the first response after they are whole.
    pub prompt_scores: Option<Vec<Scored>>,
    /// How many of the prompt's tokens came from the cache, once the first choice has them all.
    pub cached_tokens: Option<usize>,
}

impl Answer {
    pub fn new(request: Arc<GenerateRequest>) -> Self {
        Self {
            prompt_scores: request.sampling.prompt_logprobs.map(|_| Vec::new()),
            choices: (0..request.sampling.n).map(|_| Choice::default()).collect(),
            request,
            cached_tokens: None,
        }
    }

    pub fn is_finished(&self) -> bool {
        self.choices.iter().all(|choice| choice.finish.is_some())
    }

    /// Whether a response is due before the end. None is until the first choice has begun.
    pub fn has_news(&self) -> bool {
        let has_tokens = self.choices.iter().any(|choice| !choice.unsent.tokens.is_empty());
        self.request.stream && self.cached_tokens.is_some() && has_tokens
    }

    /// Takes what has not been sent. Each output has an element, or a row, for each choice.
    pub fn response(&mut self, tokenizer: &Tokenizer) -> Result<Response> {
        let unsent: Vec<_> =
            self.choices.iter_mut().map(|choice| std::mem::take(&mut choice.unsent)).collect();
        let (choices, returns, mut outputs) =
            (self.choices.iter(), self.request.returns, Vec::new());
        let mut add = |is_wanted: bool, name: &'static str, tensor: &dyn Fn() -> Result<Tensor>| {
            if is_wanted {
                outputs.push(Named { name: name.into(), tensor: tensor()? });
            }
            Ok(()) as Result<()>
        };
        // Only a request with a single response has an echo.
        add(true, "text_output", &|| {
            Tensor::of_strings(unsent.iter().map(|unsent| self.request.echo.clone() + &unsent.text))
        })?;
        add(returns.finish_reason, "finish_reason", &|| {
            Tensor::of_strings(choices.clone().map(|choice| match choice.finish {
                Some(Finish::Stop) => "stop",
                Some(Finish::Length) => "length",
                // As Python spells it, for the clients of Triton's vLLM backend.
                None => "None",
            }))
        })?;
        add(returns.cumulative_logprob, "cumulative_logprob", &|| {
            let sums = choices.clone().map(|choice| choice.cumulative_logprob.to_le_bytes());
            Tensor::of_elements(DataType::Fp32, sums)
        })?;
        add(returns.logprobs, "logprobs", &|| {
            Tensor::of_strings(
                unsent.iter().map(|unsent| [b"[", &unsent.scores[..], b"]"].concat()),
            )
        })?;
        add(returns.num_input_tokens, "num_input_tokens", &|| counts([self.request.prompt.len()]))?;
        add(returns.num_output_tokens, "num_output_tokens", &|| {
            counts(unsent.iter().map(|unsent| unsent.tokens.len()))
        })?;
        add(returns.output_ids, "output_ids", &|| ids(&unsent))?;
        add(returns.num_cached_tokens, "num_cached_tokens", &|| {
            counts([self.cached_tokens.unwrap_or(0)])
        })?;
        if let Some(scores) = self.prompt_scores.take() {
            add(true, "prompt_logprobs", &|| {
                Tensor::of_strings([Scored::write_all(&scores, tokenizer)])
            })?;
        }
        Ok(Response { outputs, ..Response::default() })
    }
}

fn counts(counts: impl IntoIterator<Item = usize>) -> Result<Tensor> {
    Tensor::of_elements(
        DataType::Uint32,
        counts.into_iter().map(|count| (count as u32).to_le_bytes()),
    )
}

/// The shorter rows end in -1.
fn ids(unsent: &[Unsent]) -> Result<Tensor> {
    let width = unsent.iter().map(|unsent| unsent.tokens.len()).max().unwrap_or(0);
    let rows = unsent.iter().flat_map(|unsent| {
        (0..width).map(|at| unsent.tokens.get(at).map_or(-1, |&token| token as i32).to_le_bytes())
    });
    let mut tensor = Tensor::of_elements(DataType::Int32, rows)?;
    tensor.reshape(Shape::new([unsent.len(), width])?).map(|()| tensor)
}
