//! One request's choices, and the responses that they make.

use std::sync::Arc;

use despina_core::{NamedTensor, Response};
use despina_tensor::{DataType, Result, Shape, Tensor};
use despina_text::{TokenLogprobs, Tokenizer};

use crate::{
    choice::{Choice, Finish, Unsent},
    request::GenerateRequest,
};

/// All that has been generated for one request, and not yet sent.
pub struct Answer {
    pub request: Arc<GenerateRequest>,
    pub choices: Vec<Choice>,
    /// The prompt's log-probabilities from its second token on, if they were asked for. They go with
    /// the first response.
    pub prompt_scores: Option<Vec<TokenLogprobs>>,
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

    /// Returns whether a response is due before the end. None is due until the first choice has begun.
    pub fn has_news(&self) -> bool {
        let has_tokens = self.choices.iter().any(|choice| !choice.unsent.tokens.is_empty());
        self.request.stream && self.cached_tokens.is_some() && has_tokens
    }

    /// Moves what has not been sent into a response. Each output has an element, or a row, for each choice.
    pub fn response(&mut self, tokenizer: &Tokenizer) -> Result<Response> {
        let unsent: Vec<_> =
            self.choices.iter_mut().map(|choice| std::mem::take(&mut choice.unsent)).collect();
        let returns = self.request.returns;
        let mut outputs = Vec::new();
        let mut add =
            |name: &'static str, tensor| outputs.push(NamedTensor { name: name.into(), tensor });
        // Only a request with a single response has an echo.
        let texts = unsent.iter().map(|unsent| self.request.echo.clone() + &unsent.text);
        add("text_output", Tensor::of_strings(texts)?);
        if returns.finish_reason {
            let reasons = self.choices.iter().map(|choice| finish_reason(choice.finish));
            add("finish_reason", Tensor::of_strings(reasons)?);
        }
        if returns.cumulative_logprob {
            let sums = self.choices.iter().map(|choice| choice.cumulative_logprob.to_le_bytes());
            add("cumulative_logprob", Tensor::of_elements(DataType::Fp32, sums)?);
        }
        if returns.logprobs {
            let arrays = unsent.iter().map(|unsent| [b"[", &unsent.scores[..], b"]"].concat());
            add("logprobs", Tensor::of_strings(arrays)?);
        }
        if returns.num_input_tokens {
            add("num_input_tokens", counts([self.request.prompt.len()])?);
        }
        if returns.num_output_tokens {
            add("num_output_tokens", counts(unsent.iter().map(|unsent| unsent.tokens.len()))?);
        }
        if returns.output_ids {
            add("output_ids", output_ids(&unsent)?);
        }
        if returns.num_cached_tokens {
            add("num_cached_tokens", counts([self.cached_tokens.unwrap_or(0)])?);
        }
        if let Some(scores) = self.prompt_scores.take() {
            add(
                "prompt_logprobs",
                Tensor::of_strings([TokenLogprobs::write_all(&scores, tokenizer)])?,
            );
        }
        Ok(Response { outputs, ..Response::default() })
    }
}

fn finish_reason(finish: Option<Finish>) -> &'static str {
    match finish {
        Some(Finish::Stop) => "stop",
        Some(Finish::Length) => "length",
        // The clients of Triton's vLLM backend expect Python's spelling.
        None => "None",
    }
}

fn counts(counts: impl IntoIterator<Item = usize>) -> Result<Tensor> {
    Tensor::of_elements(
        DataType::Uint32,
        counts.into_iter().map(|count| (count as u32).to_le_bytes()),
    )
}

/// Returns a row of new token ids for each choice. The shorter rows are padded with -1.
fn output_ids(unsent: &[Unsent]) -> Result<Tensor> {
    let width = unsent.iter().map(|unsent| unsent.tokens.len()).max().unwrap_or(0);
    let rows = unsent.iter().flat_map(|unsent| {
        (0..width).map(|at| unsent.tokens.get(at).map_or(-1, |&token| token as i32).to_le_bytes())
    });
    let mut tensor = Tensor::of_elements(DataType::Int32, rows)?;
    tensor.reshape(Shape::new([unsent.len(), width])?)?;
    Ok(tensor)
}
