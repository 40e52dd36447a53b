//! Submits a request's prompts, and reads the model's responses back as news of each choice.

use std::{
    collections::VecDeque,
    future::poll_fn,
    sync::Arc,
    task::{Context, Poll, Waker},
};

use despina_core::CallContext;
use despina_core::{Event, Model, Request, Response, Responses, Tenant};
use despina_tensor::{Error, Result, strings};
use despina_text::{Compilation, Language, Sampling, Scored};
use despina_web::Received;

use crate::{
    dialect::Dialect,
    parser::{self, Parser, Piece},
    request::{Asked, Kind, Prompt},
};

/// How many of its prompts the model has at once, so that one request cannot fill the model's queue.
const MAX_OPEN_CALLS: usize = 256;
/// Each call of a stream may hold 4 MiB that its caller has not read.
const MAX_STREAMED_CALLS: usize = 64;

/// It holds the model only until its last prompt is submitted, so a stream that has ended keeps no
/// model from being unloaded.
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
    unsent: VecDeque<Unsent>,
    _grammar: Option<Compilation>,
    /// It stands for what was parsed from it, in the server's count of memory.
    _body: Option<Received>,
    /// One for each choice, or none if all is prose.
    parsers: Vec<Parser>,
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
    /// As the model wrote it. By the time that a caller has this, it has become `pieces`.
    pub text: String,
    pub pieces: Vec<Piece>,
    /// An echoed prompt's first token, which has no score.
    pub unscored: Option<despina_text::Token>,
    /// The characters that an echoed prompt's tokens have and its text lacks, such as a first token's.
    pub unseen: usize,
    pub scores: Vec<Scored>,
    pub finish_reason: Option<&'static str>,
}

/// A call that has not been submitted.
struct Unsent {
    model: Arc<Model>,
    context: CallContext,
    request: Request,
    prompt: Arc<Prompt>,
    first_index: usize,
    choices: usize,
}

struct Call {
    first_index: usize,
    /// Until its first response.
    prompt: Option<Arc<Prompt>>,
    /// For a model that may not say how many tokens it made, or why it stopped.
    transcript: Option<Transcript>,
    finished: Vec<bool>,
    responses: Responses,
    early: Option<Event>,
}

#[derive(Default)]
struct Transcript {
    text: String,
    counted: Option<usize>,
    max_tokens: usize,
}

impl Delta {
    pub fn append(&mut self, next: Self) {
        next.pieces.into_iter().for_each(|piece| parser::append(&mut self.pieces, piece));
        self.scores.extend(next.scores);
        (self.unscored, self.unseen) = (self.unscored.or(next.unscored), self.unseen + next.unseen);
        self.finish_reason = next.finish_reason;
    }
}

impl Unsent {
    fn submit(self) -> Call {
        let Self { model, context, request, prompt, first_index, choices } = self;
        let mut responses = model.submit_in(&context, request);
        let early = match responses.poll_event(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(event) => Some(event),
            Poll::Pending => None,
        };
        let transcript = (!Dialect::is_ours(&model))
            .then(|| Transcript { max_tokens: prompt.max_tokens, ..Transcript::default() });
        let finished = vec![false; choices];
        Call { first_index, prompt: Some(prompt), transcript, finished, responses, early }
    }
}

impl Generation {
    /// Fails if the model refuses a prompt at once, as it does when its queue is full.
    pub fn start(
        asked: Asked,
        tenant: Tenant,
        context: CallContext,
        body: Option<Received>,
    ) -> Result<Self> {
        let Asked {
            kind,
            speaker,
            prompts,
            requests,
            sampling,
            stream,
            include_usage,
            outline,
            grammar,
            ..
        } = asked;
        let choices = prompts.len() * sampling.n;
        let each = choices / requests.len();
        let prompts = Vec::from_iter(prompts.into_iter().map(Arc::new));
        let unsent = (0..).step_by(each).zip(requests).map(|(first_index, mut request)| {
            speaker.model.signature().sort_inputs(&mut request.inputs);
            Unsent {
                model: Arc::clone(&speaker.model),
                context: context.clone(),
                request: Request { tenant, is_from_connector: true, ..request },
                prompt: Arc::clone(&prompts[first_index / sampling.n]),
                first_index,
                choices: each,
            }
        });
        let unsent = unsent.collect();
        let usage = Usage {
            prompt_tokens: prompts.iter().map(|prompt| prompt.tokens.len()).sum(),
            ..Usage::default()
        };
        let mut generation = Self {
            kind,
            model_name: speaker.name,
            language: speaker.language,
            sampling,
            stream,
            include_usage,
            choices,
            usage,
            calls: VecDeque::new(),
            unsent,
            _grammar: grammar,
            _body: body,
            parsers: outline
                .iter()
                .flat_map(|it| (0..choices).map(|_| Parser::new(Arc::clone(it))))
                .collect(),
        };
        while let Some(call) = generation.submit_next() {
            if let Some(Event::End(Err(error))) = &call.early {
                return Err(error.clone());
            }
        }
        Ok(generation)
    }

    /// Gives the new call, if there was a prompt left and room for it.
    fn submit_next(&mut self) -> Option<&Call> {
        let most = if self.stream { MAX_STREAMED_CALLS } else { MAX_OPEN_CALLS };
        let unsent = self.unsent.pop_front_if(|_| self.calls.len() < most)?;
        self.calls.push_back(unsent.submit());
        self.calls.back()
    }

    /// The next response of any prompt, to be given to [`Self::read`]. `None` once all have ended.
    pub async fn next(&mut self) -> Option<Event> {
        poll_fn(|context| self.poll_next(context)).await
    }

    pub fn poll_next(&mut self, context: &mut Context<'_>) -> Poll<Option<Event>> {
        while self.submit_next().is_some() {}
        // The prompt that answered last is at the front, and now goes last.
        for _ in 0..self.calls.len() {
            self.calls.rotate_left(1);
            let call = &mut self.calls[0];
            let event =
                call.early.take().map_or_else(|| call.responses.poll_event(context), Poll::Ready);
            if event.is_ready() {
                return event.map(Some);
            }
        }
        if self.calls.is_empty() { Poll::Ready(None) } else { Poll::Pending }
    }

    /// The size of the prompt that the event which was just given puts before each choice's text.
    pub fn pending_echo_bytes(&self) -> usize {
        self.calls
            .front()
            .and_then(|call| call.prompt.as_ref())
            .map_or(0, |prompt| prompt.echo.len())
    }

    pub fn read(&mut self, event: Event) -> Result<Vec<Delta>> {
        let mut deltas = self.read_text(event)?;
        for Delta { index, text, pieces, finish_reason, .. } in &mut deltas {
            let Some(parser) = self.parsers.get_mut(*index) else {
                parser::append(pieces, Piece::Text(std::mem::take(text)));
                continue;
            };
            *pieces = parser.read(&std::mem::take(text), finish_reason.is_some());
            if *finish_reason == Some("stop") && parser.has_whole_calls() {
                *finish_reason = Some("tool_calls");
            }
        }
        let is_news = |it: &Delta| {
            !it.pieces.is_empty()
                || !it.scores.is_empty()
                || it.finish_reason.is_some()
                || it.unscored.is_some()
        };
        deltas.retain(is_news);
        Ok(deltas)
    }

    fn read_text(&mut self, event: Event) -> Result<Vec<Delta>> {
        let (response, is_last) = match event {
            Event::Response(response) => (Some(response), false),
            Event::End(end) => (end?, true),
        };
        let mut deltas = response.map_or(Ok(Vec::new()), |response| self.deltas(&response))?;
        let Some(call) = self.calls.pop_front_if(|_| is_last) else { return Ok(deltas) };
        match call.transcript {
            Some(Transcript { text, counted, max_tokens }) => {
                let count = counted.map_or_else(
                    || self.language.tokenizer.encode(&text, false).map(|ids| ids.len()),
                    Ok,
                )?;
                self.usage.completion_tokens += if counted.is_none() { count } else { 0 };
                let finish_reason = Some(if count >= max_tokens { "length" } else { "stop" });
                let text = call.prompt.map(|prompt| prompt.echo.clone()).unwrap_or_default();
                deltas.extend((!call.finished[0]).then(|| Delta {
                    index: call.first_index,
                    text,
                    finish_reason,
                    ..Delta::default()
                }));
            }
            None if call.finished.contains(&false) => {
                return Err(Error::internal(
                    "the model ended its stream before each choice had finished",
                ));
            }
            None => {}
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
            self.usage.cached_tokens += total("num_cached_tokens");
            opening.text.clone_from(&prompt.echo);
            if let Some(json) = strings::elements(&output("prompt_logprobs")).next() {
                let width =
                    |&token| crate::logprobs::characters(self.language.tokenizer.piece(token));
                opening.unseen = prompt
                    .tokens
                    .iter()
                    .map(width)
                    .sum::<usize>()
                    .saturating_sub(prompt.echo.chars().count());
                opening.unscored = prompt.tokens.first().copied();
                opening.scores = Scored::read_all(json, top.unwrap_or(0))?;
            }
        }
        self.usage.completion_tokens += total("num_output_tokens");
        let (texts, reasons, scores) =
            (output("text_output"), output("finish_reason"), output("logprobs"));
        let (mut scores, mut deltas) = (strings::elements(&scores), Vec::new());
        if let Some(transcript) = &mut call.transcript {
            transcript.text.extend(strings::elements(&texts).take(1).map(String::from_utf8_lossy));
            if !output("num_output_tokens").is_empty() {
                *transcript.counted.get_or_insert(0) += total("num_output_tokens");
            }
        }
        let reasons = strings::elements(&reasons).chain(std::iter::repeat(&[][..]));
        let texts = strings::elements(&texts).chain(std::iter::repeat(&[][..]));
        let choices = texts.zip(reasons).zip(&mut call.finished);
        for (index, ((text, reason), finished)) in (call.first_index..).zip(choices) {
            let scores = scores
                .next()
                .zip(top)
                .map_or(Ok(Vec::new()), |(json, top)| Scored::read_all(json, top))?;
            let finish_reason =
                ["stop", "length"].into_iter().find(|known| known.as_bytes() == reason);
            if std::mem::replace(finished, finish_reason.is_some()) {
                continue;
            }
            let text = format!("{}{}", opening.text, String::from_utf8_lossy(text));
            let scores = [opening.scores.clone(), scores].concat();
            deltas.push(Delta {
                index,
                text,
                scores,
                finish_reason,
                pieces: Vec::new(),
                ..opening
            });
        }
        Ok(deltas)
    }
}
