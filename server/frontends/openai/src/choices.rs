//! The answer that chats and completions have in common: an object with a list of `choices`, which is
//! sent whole, or as chunks in server-sent events.

use std::{
    fmt::{Display, Write},
    sync::Arc,
};

use bytes::Bytes;
use despina_chat::{ChatEvent, ChatStream, FinishReason, ModelOutput, PreparedRequest, Usage};
use despina_tensor::Result;
use despina_web::{Body, EVENT_STREAM, JSON, Offload, ReceivedBody, respond};
use futures_util::{StreamExt, stream};
use http::{Response, StatusCode};
use serde_json::{Value, json};

use crate::{error, json_text::unix_seconds};

/// The ways in which a chat's answer differs from a completion's.
pub trait ChoiceFormat: Send + 'static {
    const ID_PREFIX: &str;
    /// The `object` of a whole answer.
    const OBJECT: &str;
    /// The `object` of a chunk.
    const CHUNK_OBJECT: &str;
    /// Whether a stream sends a choice's finish reason apart from its last content.
    const FINISHES_IN_OWN_CHUNK: bool;

    /// Returns the choice that a stream sends before the model has answered, if there is one.
    fn opening_choice(index: usize) -> Option<Value>;

    /// Writes the members of a choice between its `index` and its `finish_reason`.
    fn write_members(&mut self, out: &mut String, stream: &ChatStream, event: &ChatEvent);
}

/// A chat or a completion that has been read, with the way to write its answer.
pub struct ChoicesRequest<F> {
    pub prepared: PreparedRequest,
    /// Whether a stream ends with a chunk of token counts.
    pub include_usage: bool,
    pub format: F,
}

/// Writes the events of a [`ChatStream`] as JSON. Dropping it cancels the request.
pub struct ChoicesWriter<F> {
    pub stream: ChatStream,
    pub id: String,
    format: F,
    created: u64,
    include_usage: bool,
    /// The request's body, which stands for the prompts in the server's count of memory.
    _body: Option<ReceivedBody>,
}

impl<F: ChoiceFormat> ChoicesWriter<F> {
    pub fn new(
        stream: ChatStream,
        format: F,
        id: String,
        include_usage: bool,
        body: Option<ReceivedBody>,
    ) -> Self {
        Self { stream, id, format, created: unix_seconds(), include_usage, _body: body }
    }

    /// Returns a stream of events at once, or else waits for the whole answer.
    pub async fn respond(self, offload: &Arc<Offload>) -> Result<Response<Body>> {
        if !self.stream.is_streamed() {
            let body = self.whole_answer(offload).await?;
            return Ok(respond(StatusCode::OK, JSON, body.into_bytes()));
        }
        let opening = stream::iter([data_events(self.opening_chunks())]);
        let rest = stream::unfold((Some(self), Arc::clone(offload)), async |(writer, offload)| {
            let (events, writer) = writer?.next_events(&offload).await;
            Some((events, (writer, offload)))
        });
        Ok(respond(StatusCode::OK, EVENT_STREAM, Body::stream(opening.chain(rest))))
    }

    /// Returns the chunks that a stream begins with.
    pub fn opening_chunks(&self) -> Vec<String> {
        let choices = (0..self.stream.choice_count()).filter_map(F::opening_choice);
        choices.map(|choice| format!("{}{choice}{}", self.head(), self.chunk_tail())).collect()
    }

    /// Returns the chunks for one output of the model.
    pub fn chunks(&mut self, output: ModelOutput) -> Result<Vec<String>> {
        let mut chunks = Vec::new();
        for mut event in self.stream.decode(output)? {
            let has_content = !event.content.is_empty() || !event.logprobs.tokens.is_empty();
            let finish_reason =
                event.finish_reason.take_if(|_| F::FINISHES_IN_OWN_CHUNK && has_content);
            chunks.push(self.chunk(&event));
            if finish_reason.is_some() {
                let end = ChatEvent { choice: event.choice, finish_reason, ..ChatEvent::default() };
                chunks.push(self.chunk(&end));
            }
        }
        Ok(chunks)
    }

    /// Returns the chunk that has the token counts so far, and no choices.
    pub fn usage_chunk(&self) -> String {
        self.head() + &usage_tail(self.stream.usage())
    }

    /// Returns the next server-sent events, and the writer unless those events are the last.
    async fn next_events(mut self, offload: &Offload) -> (Bytes, Option<Self>) {
        let last_chunk = match self.stream.next().await {
            Some(output) => {
                let byte_size = self.stream.decoded_size(&output);
                let write = move || Ok((data_events(self.chunks(output)?), Some(self)));
                match offload.run(byte_size, write).await {
                    Ok(events_and_writer) => return events_and_writer,
                    Err(error) => Some(error::envelope(&error).to_string()),
                }
            }
            None => self.include_usage.then(|| self.usage_chunk()),
        };
        (data_events(last_chunk.as_deref().into_iter().chain(["[DONE]"])), None)
    }

    async fn whole_answer(mut self, offload: &Offload) -> Result<String> {
        let mut choices: Vec<_> = (0..self.stream.choice_count())
            .map(|choice| ChatEvent { choice, ..ChatEvent::default() })
            .collect();
        let mut total_bytes = 0;
        while let Some(output) = self.stream.next().await {
            let byte_size = self.stream.decoded_size(&output);
            let collect = move || {
                for event in self.stream.decode(output)? {
                    choices[event.choice].append(event);
                }
                Ok((self, choices))
            };
            (self, choices) = offload.run(byte_size, collect).await?;
            total_bytes += byte_size;
        }
        offload.run(total_bytes, move || Ok(self.write_whole(choices))).await
    }

    fn write_whole(mut self, choices: Vec<ChatEvent>) -> String {
        let mut body = self.head();
        for event in choices {
            if event.choice > 0 {
                body.push(',');
            }
            self.write_choice(&mut body, &event);
        }
        body + &usage_tail(self.stream.usage())
    }

    fn chunk(&mut self, event: &ChatEvent) -> String {
        let mut chunk = self.head();
        self.write_choice(&mut chunk, event);
        chunk + self.chunk_tail()
    }

    fn write_choice(&mut self, out: &mut String, event: &ChatEvent) {
        let _ = write!(out, r#"{{"index":{},"#, event.choice);
        self.format.write_members(out, &self.stream, event);
        let finish_reason = match event.finish_reason {
            None => "null",
            Some(FinishReason::Stop) => r#""stop""#,
            Some(FinishReason::Length) => r#""length""#,
            Some(FinishReason::ToolCalls) => r#""tool_calls""#,
        };
        let _ = write!(out, r#","finish_reason":{finish_reason}}}"#);
    }

    fn head(&self) -> String {
        let object = if self.stream.is_streamed() { F::CHUNK_OBJECT } else { F::OBJECT };
        head(&self.id, object, self.created, self.stream.model_name())
    }

    /// Returns the JSON after a chunk's choices. If the last chunk has the usage, the others have null.
    fn chunk_tail(&self) -> &'static str {
        if self.include_usage { r#"],"usage":null}"# } else { "]}" }
    }
}

/// Returns the JSON of an answer or a chunk up to its first choice.
pub fn head(id: &str, object: &str, created: u64, model: &str) -> String {
    let id = json!(id);
    let model = json!(model);
    format!(r#"{{"id":{id},"object":"{object}","created":{created},"model":{model},"choices":["#)
}

/// Returns the JSON after the last choice, with the token counts.
pub fn usage_tail(usage: &Usage) -> String {
    let usage = json!({
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.total_tokens(),
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    });
    format!(r#"],"usage":{usage}}}"#)
}

/// Returns one server-sent event for each item.
fn data_events(items: impl IntoIterator<Item: Display>) -> Bytes {
    items.into_iter().map(|data| format!("data: {data}\n\n")).collect::<String>().into()
}
