//! Submits a prepared request to its model, and decodes the model's responses into chat events.

use std::{
    collections::VecDeque,
    future::poll_fn,
    iter,
    sync::Arc,
    task::{Context, Poll, Waker},
};

use bytes::Bytes;
use despina_core::{CallContext, Event, Model, Request, Response, Responses};
use despina_tensor::{Error, Result, strings};
use despina_text::{Compilation, Language, SamplingParams, TokenLogprobs, Tokenizer};

use crate::{
    ChatEvent, ContentDelta, FinishReason, Logprobs, PreparedRequest, Usage, character_count,
    inputs::TokenizedPrompt, parser::AnswerParser,
};

/// The most requests that one stream has at the model, so that it cannot fill the model's queue.
const MAX_OPEN_REQUESTS: usize = 256;
/// The same limit for a streamed answer, each of whose requests may hold 4 MiB of unread responses.
const MAX_OPEN_STREAMED_REQUESTS: usize = 64;

/// The answer to a chat or a completion, as it is being generated. Dropping it cancels the request.
///
/// Reading takes two steps, so that an async caller can move the costly one to another thread:
/// [`Self::next`] waits for a [`ModelOutput`], and [`Self::decode`] turns that into [`ChatEvent`]s.
///
/// The stream holds the model only until its last prompt has been submitted, so an answer that is
/// never read does not keep the model from being unloaded.
pub struct ChatStream {
    model_name: String,
    language: Arc<Language>,
    sampling: SamplingParams,
    is_streamed: bool,
    choice_count: usize,
    usage: Usage,
    /// The requests that the model has not finished. The one that answered last is at the front.
    open: VecDeque<OpenRequest>,
    unsent: VecDeque<UnsentRequest>,
    /// Keeps the compiled grammar in the model's cache.
    _grammar: Option<Compilation>,
    /// One parser for each choice, or none at all if the answer is only prose.
    parsers: Vec<AnswerParser>,
}

/// A response of the model, or the end of one of its requests, that has not been decoded yet.
pub struct ModelOutput(Event);

/// A request that waits until the stream has fewer open ones.
struct UnsentRequest {
    model: Arc<Model>,
    context: CallContext,
    request: Request,
    prompt: Arc<TokenizedPrompt>,
    first_choice: usize,
    choice_count: usize,
}

/// A request that has been submitted to the model.
struct OpenRequest {
    /// The index of this request's first choice among all the choices of the stream.
    first_choice: usize,
    /// The prompt, which is taken for the first response.
    prompt: Option<Arc<TokenizedPrompt>>,
    /// The answer so far, which is kept only for a model that takes text.
    text_answer: Option<TextAnswer>,
    /// Whether each of this request's choices has finished.
    finished: Vec<bool>,
    responses: Responses,
    /// The event that was ready as soon as the request was submitted, such as a refusal.
    first_event: Option<Event>,
}

/// The answer of a model that need not report how many tokens it generated, or why it stopped.
struct TextAnswer {
    text: String,
    /// The number of tokens, if the model has reported any.
    reported_tokens: Option<usize>,
    max_tokens: usize,
}

/// What is new in one choice, before its text has been parsed.
struct UnparsedEvent {
    choice: usize,
    text: String,
    logprobs: Logprobs,
    finish_reason: Option<FinishReason>,
}

impl PreparedRequest {
    /// Submits the request. This fails if the model refuses at once, as it does when its queue is full.
    pub fn submit(self, context: &CallContext) -> Result<ChatStream> {
        let Self { model, prompts, model_requests, sampling, stream, tenant, parser, grammar } =
            self;
        let choice_count = prompts.len() * sampling.n;
        let choices_per_request = choice_count / model_requests.len();
        let prompt_tokens = prompts.iter().map(|prompt| prompt.tokens.len()).sum();
        let prompts: Vec<_> = prompts.into_iter().map(Arc::new).collect();
        let mut unsent = VecDeque::with_capacity(model_requests.len());
        for (index, mut request) in model_requests.into_iter().enumerate() {
            let first_choice = index * choices_per_request;
            model.model.signature().sort_inputs(&mut request.inputs);
            unsent.push_back(UnsentRequest {
                model: Arc::clone(&model.model),
                context: context.clone(),
                request: Request { tenant, is_from_chat_layer: true, ..request },
                prompt: Arc::clone(&prompts[first_choice / sampling.n]),
                first_choice,
                choice_count: choices_per_request,
            });
        }
        let parsers = match parser {
            Some(config) => iter::repeat_n(config, choice_count).map(AnswerParser::new).collect(),
            None => Vec::new(),
        };
        let mut stream = ChatStream {
            model_name: model.name,
            language: model.language,
            sampling,
            is_streamed: stream,
            choice_count,
            usage: Usage { prompt_tokens, ..Usage::default() },
            open: VecDeque::new(),
            unsent,
            _grammar: grammar.map(|grammar| grammar.compilation),
            parsers,
        };
        while let Some(request) = stream.submit_next() {
            if let Some(Event::End(Err(error))) = &request.first_event {
                return Err(error.clone());
            }
        }
        Ok(stream)
    }
}

impl ChatStream {
    /// Returns the model's name as the request spelt it.
    pub fn model_name(&self) -> &str {
        &self.model_name
    }

    pub fn tokenizer(&self) -> &Tokenizer {
        &self.language.tokenizer
    }

    /// Returns whether the request asked for its tokens as they are generated.
    pub fn is_streamed(&self) -> bool {
        self.is_streamed
    }

    /// Returns whether the request asked for log-probabilities.
    pub fn has_logprobs(&self) -> bool {
        self.sampling.logprobs.is_some()
    }

    /// Returns the number of choices over all prompts.
    pub fn choice_count(&self) -> usize {
        self.choice_count
    }

    /// Returns the token counts of everything that has been decoded so far.
    pub fn usage(&self) -> &Usage {
        &self.usage
    }

    /// Waits for the next output of any prompt, and returns `None` once all have ended. Each output
    /// must go to [`Self::decode`] before the next is asked for.
    pub async fn next(&mut self) -> Option<ModelOutput> {
        poll_fn(|context| self.poll_next(context)).await
    }

    /// Does the same as [`Self::next`] for a caller that has no async runtime.
    pub fn poll_next(&mut self, context: &mut Context<'_>) -> Poll<Option<ModelOutput>> {
        while self.submit_next().is_some() {}
        // The request that answered last goes to the back, so that each gets its turn.
        for _ in 0..self.open.len() {
            self.open.rotate_left(1);
            let request = &mut self.open[0];
            let polled = match request.first_event.take() {
                Some(event) => Poll::Ready(event),
                None => request.responses.poll_event(context),
            };
            if let Poll::Ready(event) = polled {
                return Poll::Ready(Some(ModelOutput(event)));
            }
        }
        if self.open.is_empty() { Poll::Ready(None) } else { Poll::Pending }
    }

    /// Estimates the number of bytes that `output` decodes to. Each choice repeats an echoed prompt's
    /// text and log-probabilities.
    pub fn decoded_size(&self, output: &ModelOutput) -> usize {
        let prompt = self.open.front().and_then(|request| request.prompt.as_ref());
        let echo_bytes = prompt.map_or(0, |prompt| prompt.echo.len()) * self.sampling.n;
        let copies = if self.sampling.prompt_logprobs.is_some() { self.sampling.n } else { 1 };
        output.0.byte_size() * copies + echo_bytes
    }

    /// Turns an output into an event for each choice that has anything new. It returns the model's
    /// error if the request has failed.
    pub fn decode(&mut self, output: ModelOutput) -> Result<Vec<ChatEvent>> {
        let mut events = Vec::new();
        match output.0 {
            Event::Response(response) => self.decode_response(&response, &mut events)?,
            Event::End(end) => {
                if let Some(response) = end? {
                    self.decode_response(&response, &mut events)?;
                }
                self.end_request(&mut events)?;
            }
        }
        events.retain(|event| !event.is_empty());
        Ok(events)
    }

    /// Submits one more request and returns it, if one is left and there is room for it.
    fn submit_next(&mut self) -> Option<&OpenRequest> {
        let limit = if self.is_streamed { MAX_OPEN_STREAMED_REQUESTS } else { MAX_OPEN_REQUESTS };
        let unsent = self.unsent.pop_front_if(|_| self.open.len() < limit)?;
        self.open.push_back(unsent.submit(&self.language));
        self.open.back()
    }

    /// Decodes a response of the request at the front, whose tensors have one element for each choice.
    fn decode_response(&mut self, response: &Response, events: &mut Vec<ChatEvent>) -> Result<()> {
        let request = &mut self.open[0];
        let top_count = self.sampling.logprobs;
        let mut echo = String::new();
        let mut prompt_logprobs = Logprobs::default();
        if let Some(prompt) = request.prompt.take() {
            self.usage.cached_tokens += sum_output(response, "num_cached_tokens").unwrap_or(0);
            echo.clone_from(&prompt.echo);
            if let Some(json) = strings::elements(&output_bytes(response, "prompt_logprobs")).next()
            {
                prompt_logprobs = Logprobs {
                    first_prompt_token: prompt.tokens.first().copied(),
                    hidden_characters: hidden_characters(&prompt, &self.language.tokenizer),
                    tokens: TokenLogprobs::read_all(json, top_count.unwrap_or(0))?,
                };
            }
        }

        let new_tokens = sum_output(response, "num_output_tokens");
        self.usage.completion_tokens += new_tokens.unwrap_or(0);
        let texts = output_bytes(response, "text_output");
        if let Some(answer) = &mut request.text_answer {
            answer.text.extend(strings::elements(&texts).take(1).map(String::from_utf8_lossy));
            if let Some(count) = new_tokens {
                *answer.reported_tokens.get_or_insert(0) += count;
            }
        }

        let reasons = output_bytes(response, "finish_reason");
        let logprobs = output_bytes(response, "logprobs");
        let mut texts = strings::elements(&texts);
        let mut reasons = strings::elements(&reasons);
        let mut logprobs = strings::elements(&logprobs);
        for (choice, finished) in (request.first_choice..).zip(&mut request.finished) {
            let text = texts.next().unwrap_or_default();
            let finish_reason = match reasons.next() {
                Some(b"stop") => Some(FinishReason::Stop),
                Some(b"length") => Some(FinishReason::Length),
                _ => None,
            };
            let new_logprobs = match logprobs.next().zip(top_count) {
                Some((json, top_count)) => TokenLogprobs::read_all(json, top_count)?,
                None => Vec::new(),
            };
            // The model repeats a finished choice's reason while the other choices go on.
            if std::mem::replace(finished, finish_reason.is_some()) {
                continue;
            }
            let text = format!("{echo}{}", String::from_utf8_lossy(text));
            let mut logprobs = prompt_logprobs.clone();
            logprobs.tokens.extend(new_logprobs);
            let event = UnparsedEvent { choice, text, logprobs, finish_reason };
            events.push(event.parse(&mut self.parsers));
        }
        Ok(())
    }

    /// Closes the request at the front. For a model that takes text, this works out the token count
    /// and the finish reason that the model has not reported.
    fn end_request(&mut self, events: &mut Vec<ChatEvent>) -> Result<()> {
        let Some(request) = self.open.pop_front() else { return Ok(()) };
        let Some(answer) = request.text_answer else {
            if request.finished.contains(&false) {
                let message = "the model ended its stream before each choice had finished";
                return Err(Error::internal(message));
            }
            return Ok(());
        };
        let token_count = match answer.reported_tokens {
            Some(count) => count,
            None => {
                let count = self.language.tokenizer.encode(&answer.text, false)?.len();
                self.usage.completion_tokens += count;
                count
            }
        };
        if !request.finished[0] {
            let is_cut_off = token_count >= answer.max_tokens;
            let reason = if is_cut_off { FinishReason::Length } else { FinishReason::Stop };
            let event = UnparsedEvent {
                choice: request.first_choice,
                // The prompt is still there if the model sent no response at all.
                text: request.prompt.map(|prompt| prompt.echo.clone()).unwrap_or_default(),
                logprobs: Logprobs::default(),
                finish_reason: Some(reason),
            };
            events.push(event.parse(&mut self.parsers));
        }
        Ok(())
    }
}

impl UnsentRequest {
    fn submit(self, language: &Language) -> OpenRequest {
        let Self { model, context, request, prompt, first_choice, choice_count } = self;
        let mut responses = model.submit_in(&context, request);
        let first_event = match responses.poll_event(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(event) => Some(event),
            Poll::Pending => None,
        };
        let text_answer = (!language.takes_token_ids).then(|| TextAnswer {
            text: String::new(),
            reported_tokens: None,
            max_tokens: prompt.max_tokens,
        });
        OpenRequest {
            first_choice,
            prompt: Some(prompt),
            text_answer,
            finished: vec![false; choice_count],
            responses,
            first_event,
        }
    }
}

impl UnparsedEvent {
    /// Splits the text into reasoning, prose and calls, with the parser of the event's choice.
    fn parse(self, parsers: &mut [AnswerParser]) -> ChatEvent {
        let Self { choice, text, logprobs, mut finish_reason } = self;
        let mut content = Vec::new();
        match parsers.get_mut(choice) {
            None => ContentDelta::Text(text).append_to(&mut content),
            Some(parser) if finish_reason.is_none() => content = parser.read(&text),
            Some(parser) => {
                let has_stopped = finish_reason == Some(FinishReason::Stop);
                content = parser.finish(&text, has_stopped);
                if has_stopped && parser.has_complete_calls() {
                    finish_reason = Some(FinishReason::ToolCalls);
                }
            }
        }
        ChatEvent { choice, content, logprobs, finish_reason }
    }
}

/// Returns the bytes of an output tensor, which are empty if the response has no such output.
fn output_bytes(response: &Response, name: &str) -> Bytes {
    let output = response.outputs.iter().find(|output| output.name == name);
    output.map(|output| output.tensor.buffer().to_bytes()).unwrap_or_default()
}

/// Returns the sum of an output of 32-bit counts, or `None` if the output is absent or empty.
fn sum_output(response: &Response, name: &str) -> Option<usize> {
    let bytes = output_bytes(response, name);
    let (words, _) = bytes.as_chunks();
    let sum = words.iter().map(|&word| u32::from_le_bytes(word) as usize).sum();
    (!bytes.is_empty()).then_some(sum)
}

/// Returns the number of characters that a prompt's tokens spell and its echoed text lacks.
fn hidden_characters(prompt: &TokenizedPrompt, tokenizer: &Tokenizer) -> usize {
    let spelt: usize =
        prompt.tokens.iter().map(|&token| character_count(tokenizer.piece(token))).sum();
    spelt.saturating_sub(prompt.echo.chars().count())
}
