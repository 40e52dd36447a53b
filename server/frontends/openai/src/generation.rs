//! Sends each prompt to the model as tensors, and reads its responses back as news of each choice.

use std::{
    collections::VecDeque,
    future::poll_fn,
    sync::Arc,
    task::{Context, Poll, Waker},
};

use despina_core::{Event, Named, Request, Response, Responses};
use despina_tensor::{DataType, Error, Result, Tensor, strings};
use despina_text::{Language, Sampling, Scored};

use crate::request::{Asked, Kind, Prompt};

/// It does not hold the model, so a stream keeps none from being unloaded once it has ended.
pub struct Generation {
    pub kind: Kind,
    pub model_name: String,
    pub language: Arc<Language>,
    pub sampling: Sampling,
    pub stream: bool,
    pub include_usage: bool,
    pub choices: usize,
    pub usage: Usage,
    /// The prompts that have not ended.
    calls: VecDeque<Call>,
}

#[derive(Default)]
pub struct Usage {
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    pub completion_tokens: usize,
}

/// What is new of one choice. Without streaming, that is all of it.
#[derive(Default)]
pub struct Delta {
    pub index: usize,
    pub text: String,
    /// An echoed prompt's first token, which has no score.
    pub unscored: Option<despina_text::Token>,
    pub scores: Vec<Scored>,
    pub finish_reason: Option<&'static str>,
}

struct Call {
    first_index: usize,
    /// Until its first response.
    prompt: Option<Prompt>,
    finished: Vec<bool>,
    responses: Responses,
    early: Option<Event>,
}

impl Generation {
    /// Fails if the model refuses a prompt at once, as it does when its queue is full.
    pub fn start(
        Asked { kind, speaker, prompts, sampling, stream, include_usage }: Asked,
    ) -> Result<Self> {
        let (mut calls, choices) = (VecDeque::new(), prompts.len() * sampling.n);
        for (at, prompt) in prompts.into_iter().enumerate() {
            let mut responses = speaker.model.submit(request(&prompt, &sampling, stream)?);
            let early = match responses.poll_event(&mut Context::from_waker(Waker::noop())) {
                Poll::Ready(Event::End(Err(error))) => return Err(error),
                Poll::Ready(event) => Some(event),
                Poll::Pending => None,
            };
            let (first_index, finished) = (at * sampling.n, vec![false; sampling.n]);
            calls.push_back(Call { first_index, prompt: Some(prompt), finished, responses, early });
        }
        let (model_name, language, usage) = (speaker.name, speaker.language, Usage::default());
        Ok(Self {
            kind,
            model_name,
            language,
            sampling,
            stream,
            include_usage,
            choices,
            usage,
            calls,
        })
    }

    /// The next response of any prompt, to be given to [`Self::read`]. `None` once all have ended.
    pub async fn next(&mut self) -> Option<Event> {
        poll_fn(|context| {
            // The prompt that answered last is at the front, and now goes last.
            for _ in 0..self.calls.len() {
                self.calls.rotate_left(1);
                let call = &mut self.calls[0];
                let event = call
                    .early
                    .take()
                    .map_or_else(|| call.responses.poll_event(context), Poll::Ready);
                if event.is_ready() {
                    return event.map(Some);
                }
            }
            if self.calls.is_empty() { Poll::Ready(None) } else { Poll::Pending }
        })
        .await
    }

    pub fn read(&mut self, event: Event) -> Result<Vec<Delta>> {
        let (response, is_last) = match event {
            Event::Response(response) => (Some(response), false),
            Event::End(end) => (end?, true),
        };
        let deltas = response.map_or(Ok(Vec::new()), |response| self.deltas(&response))?;
        if is_last && self.calls.pop_front().is_some_and(|call| call.finished.contains(&false)) {
            return Err(Error::internal(
                "the model ended its stream before each choice had finished",
            ));
        }
        Ok(deltas)
    }

    fn deltas(&mut self, response: &Response) -> Result<Vec<Delta>> {
        let output = |name: &str| {
            let found = response.outputs.iter().find(|output| output.name == name);
            found.map(|output| output.tensor.buffer().to_bytes()).unwrap_or_default()
        };
        let total = |name| {
            output(name)
                .as_chunks()
                .0
                .iter()
                .map(|&word| u32::from_le_bytes(word) as usize)
                .sum::<usize>()
        };
        let (call, top) = (&mut self.calls[0], self.sampling.logprobs);
        let mut opening = Delta::default();
        if let Some(prompt) = call.prompt.take() {
            self.usage.prompt_tokens += prompt.tokens.len();
            self.usage.cached_tokens += total("num_cached_tokens");
            opening.text = prompt.echo;
            if let Some(json) = strings::elements(&output("prompt_logprobs")).next() {
                opening.unscored = prompt.tokens.first().copied();
                opening.scores = Scored::read_all(json, top.unwrap_or(0))?;
            }
        }
        self.usage.completion_tokens += total("num_output_tokens");
        let (texts, reasons, scores) =
            (output("text_output"), output("finish_reason"), output("logprobs"));
        let (mut scores, mut deltas) = (strings::elements(&scores), Vec::new());
        let choices =
            strings::elements(&texts).zip(strings::elements(&reasons)).zip(&mut call.finished);
        for (index, ((text, reason), finished)) in (call.first_index..).zip(choices) {
            let mut scores = scores
                .next()
                .zip(top)
                .map_or(Ok(Vec::new()), |(json, top)| Scored::read_all(json, top))?;
            let finish_reason =
                ["stop", "length"].into_iter().find(|known| known.as_bytes() == reason);
            if std::mem::replace(finished, finish_reason.is_some()) {
                continue;
            }
            // The token that ends a turn is no part of the text, so OpenAI does not list it.
            let ends = self.language.end_tokens.iter().chain(&self.sampling.stop_token_ids);
            let is_hidden =
                finish_reason == Some("stop") && !self.sampling.include_stop_str_in_output;
            scores.pop_if(|last| is_hidden && ends.clone().any(|&end| end == last.token));
            let text = format!("{}{}", opening.text, String::from_utf8_lossy(text));
            let scores = [opening.scores.clone(), scores].concat();
            if !text.is_empty()
                || !scores.is_empty()
                || finish_reason.is_some()
                || opening.unscored.is_some()
            {
                deltas.push(Delta {
                    index,
                    text,
                    unscored: opening.unscored,
                    scores,
                    finish_reason,
                });
            }
        }
        Ok(deltas)
    }
}

fn request(prompt: &Prompt, sampling: &Sampling, stream: bool) -> Result<Request> {
    let options = Sampling { max_tokens: Some(prompt.max_tokens), ..sampling.clone() };
    let options = serde_json::to_string(&options).expect("integers serve as keys");
    let ids = prompt.tokens.iter().map(|token| token.to_le_bytes());
    let mut inputs = vec![
        Named { name: "input_ids".into(), tensor: Tensor::of_elements(DataType::Int32, ids)? },
        Named { name: "sampling_parameters".into(), tensor: Tensor::of_strings([options])? },
    ];
    let flags = [
        ("stream", stream),
        ("exclude_input_in_output", true),
        ("return_finish_reason", true),
        ("return_logprobs", sampling.logprobs.is_some()),
        ("return_num_output_tokens", true),
        ("return_num_cached_tokens", true),
    ];
    for (name, value) in flags {
        inputs.push(Named {
            name: name.into(),
            tensor: Tensor::of_elements(DataType::Bool, [[value.into()]])?,
        });
    }
    Ok(Request { inputs, ..Request::default() })
}
