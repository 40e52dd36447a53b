//! Writes an answer as a response object, or as the server-sent events that build one.

use std::{fmt::Write, mem::take, sync::Arc};

use bytes::Bytes;
use despina_chat::{ChatStream, ContentDelta, FinishReason, ModelOutput};
use despina_tensor::{Error, Result};
use despina_web::{Body, EVENT_STREAM, JSON, Offload, ReceivedBody, respond};
use futures_util::{StreamExt, stream};
use http::{Response, StatusCode};
use serde_json::{Value, json};

use crate::json_text::unix_seconds;

/// About how many bytes each generated token adds to the final response.
const BYTES_PER_TOKEN: usize = 16;

/// Builds a response from the events of a [`ChatStream`]. Dropping it cancels the request.
pub struct ResponseWriter {
    stream: ChatStream,
    /// The request's body, which stands for the prompt in the server's count of memory.
    _body: ReceivedBody,
    /// The members of the response that never change, as JSON without its braces.
    constant_members: String,
    /// The items of `output` that are complete.
    done_items: Vec<Value>,
    /// The item that the model is writing.
    open_item: Option<OutputItem>,
    /// Whether the answer reached its limit of tokens.
    is_cut_off: bool,
    reasoning_tokens: usize,
    /// The server-sent events that have not been sent yet.
    unsent_events: String,
    /// The number of the next event.
    sequence_number: usize,
}

/// One item of a response's `output`.
struct OutputItem {
    kind: OutputItemKind,
    id: String,
    /// The item's text, or a call's arguments.
    text: String,
}

#[derive(PartialEq)]
enum OutputItemKind {
    Reasoning,
    Message,
    FunctionCall { call_id: String, name: String },
}

/// The state of a response or of one of its items.
#[derive(Clone, Copy, PartialEq)]
enum ResponseStatus {
    InProgress,
    Completed,
    Incomplete,
    Failed,
}

impl ResponseWriter {
    /// `settings` is the JSON object of the request's settings, which the response repeats.
    pub fn new(stream: ChatStream, settings: String, body: ReceivedBody) -> Self {
        let identity = json!({
            "id": new_id("resp"),
            "object": "response",
            "created_at": unix_seconds(),
            "model": stream.model_name(),
        });
        Self {
            stream,
            _body: body,
            constant_members: [members(&settings), members(&identity.to_string())].join(","),
            done_items: Vec::new(),
            open_item: None,
            is_cut_off: false,
            reasoning_tokens: 0,
            unsent_events: String::new(),
            sequence_number: 0,
        }
    }

    /// Returns a stream of events at once, or else waits for the whole response.
    pub async fn respond(mut self, offload: &Arc<Offload>) -> Result<Response<Body>> {
        if !self.stream.is_streamed() {
            let body = self.whole_response(offload).await?;
            return Ok(respond(StatusCode::OK, JSON, body.into_bytes()));
        }
        let byte_size = self.response_size();
        let open = move || {
            let response = self.to_text(&self.changing_members(ResponseStatus::InProgress));
            self.emit_response("created", &response);
            self.emit_response("in_progress", &response);
            Ok((Bytes::from(take(&mut self.unsent_events)), self))
        };
        let (opening, writer) = offload.run(byte_size, open).await?;
        let rest =
            stream::unfold((Some(writer), Arc::clone(offload)), async |(writer, offload)| {
                let (events, writer) = writer?.next_events(&offload).await.ok()?;
                Some((events, (writer, offload)))
            });
        Ok(respond(StatusCode::OK, EVENT_STREAM, Body::stream(stream::iter([opening]).chain(rest))))
    }

    async fn whole_response(mut self, offload: &Offload) -> Result<String> {
        while let Some(output) = self.stream.next().await {
            let byte_size = self.stream.decoded_size(&output);
            self = offload.run(byte_size, move || self.read(output).map(|()| self)).await?;
        }
        let byte_size = self.response_size();
        let write = move || {
            let (_, response) = self.finish(None);
            Ok(response)
        };
        offload.run(byte_size, write).await
    }

    /// Returns the next server-sent events, and the writer unless those events are the last.
    async fn next_events(mut self, offload: &Offload) -> Result<(Bytes, Option<Self>)> {
        let output = self.stream.next().await;
        let byte_size = match &output {
            Some(output) => self.stream.decoded_size(output),
            None => self.response_size(),
        };
        let write = move || {
            let failure = match output.map(|output| self.read(output)) {
                Some(Ok(())) => return Ok((take(&mut self.unsent_events).into(), Some(self))),
                Some(Err(error)) => Some(error),
                None => None,
            };
            let (status, response) = self.finish(failure);
            self.emit_response(status.name(), &response);
            Ok((take(&mut self.unsent_events).into(), None))
        };
        offload.run(byte_size, write).await
    }

    /// Estimates the size of the response so far.
    fn response_size(&self) -> usize {
        self.constant_members.len() + BYTES_PER_TOKEN * self.stream.usage().completion_tokens
    }

    fn read(&mut self, output: ModelOutput) -> Result<()> {
        for event in self.stream.decode(output)? {
            self.is_cut_off |= event.finish_reason == Some(FinishReason::Length);
            for delta in event.content {
                self.add(delta);
            }
        }
        Ok(())
    }

    fn add(&mut self, delta: ContentDelta) {
        match delta {
            ContentDelta::Reasoning(text) => {
                self.switch_to(OutputItemKind::Reasoning);
                self.extend_item(text);
            }
            ContentDelta::Text(text) => {
                self.switch_to(OutputItemKind::Message);
                self.extend_item(text);
            }
            ContentDelta::ToolCallStart { id, name, .. } => {
                self.switch_to(OutputItemKind::FunctionCall { call_id: id, name });
            }
            ContentDelta::ToolCallArguments { text, .. } => self.extend_item(text),
        }
    }

    /// Closes the open item and opens another, unless the open item is of this kind.
    fn switch_to(&mut self, kind: OutputItemKind) {
        if self.open_item.as_ref().is_none_or(|item| item.kind != kind) {
            self.close_item(ResponseStatus::Completed);
            self.open(kind);
        }
    }

    fn open(&mut self, kind: OutputItemKind) {
        let item = OutputItem { id: new_id(kind.id_prefix()), kind, text: String::new() };
        let json = item.to_json(ResponseStatus::InProgress);
        self.emit(
            "output_item.added",
            json!({"output_index": self.done_items.len(), "item": json}),
        );
        if let Some(part) = item.content_part() {
            self.emit_for_item(&item, "content_part.added", json!({"part": part}));
        }
        self.open_item = Some(item);
    }

    fn extend_item(&mut self, text: String) {
        let Some(mut item) = self.open_item.take_if(|_| !text.is_empty()) else { return };
        item.text += &text;
        let event_type = format!("{}.delta", item.kind.event_prefix());
        self.emit_for_item(&item, &event_type, json!({"delta": text}));
        self.open_item = Some(item);
    }

    fn close_item(&mut self, mut status: ResponseStatus) {
        let Some(item) = self.open_item.take() else { return };
        let whole = match &item.kind {
            OutputItemKind::FunctionCall { name, .. } => {
                json!({"name": name, "arguments": item.text})
            }
            OutputItemKind::Reasoning | OutputItemKind::Message => json!({"text": item.text}),
        };
        self.emit_for_item(&item, &format!("{}.done", item.kind.event_prefix()), whole);
        if let Some(part) = item.content_part() {
            self.emit_for_item(&item, "content_part.done", json!({"part": part}));
        }
        if item.kind == OutputItemKind::Reasoning {
            let tokens = self.stream.tokenizer().encode(&item.text, false);
            self.reasoning_tokens += tokens.map_or(0, |tokens| tokens.len());
        }
        // A stop string may end a call in the middle of its arguments.
        if item.kind.is_call() && serde_json::from_str::<Value>(&item.text).is_err() {
            status = ResponseStatus::Incomplete;
        }
        let json = item.to_json(status);
        self.emit("output_item.done", json!({"output_index": self.done_items.len(), "item": json}));
        self.done_items.push(json);
    }

    /// Closes the last item, and returns the final status with the JSON of the final response.
    fn finish(&mut self, failure: Option<Error>) -> (ResponseStatus, String) {
        // An empty answer still has a message.
        if self.open_item.is_none() && failure.is_none() {
            self.open(OutputItemKind::Message);
        }
        let is_complete = !self.is_cut_off && failure.is_none();
        let item_status =
            if is_complete { ResponseStatus::Completed } else { ResponseStatus::Incomplete };
        self.close_item(item_status);

        let status = if failure.is_some() { ResponseStatus::Failed } else { item_status };
        let mut response = self.changing_members(status);
        if let Some(error) = failure {
            response["error"] = json!({"code": "server_error", "message": error.message()});
        } else if self.is_cut_off {
            response["incomplete_details"] = json!({"reason": "max_output_tokens"});
        }
        let usage = self.stream.usage();
        // The reasoning was counted by tokenising its text again, which may give more tokens.
        let reasoning_tokens = self.reasoning_tokens.min(usage.completion_tokens);
        response["usage"] = json!({
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": reasoning_tokens},
            "total_tokens": usage.total_tokens(),
        });
        (status, self.to_text(&response))
    }

    /// Returns an object of the response's members that change as the answer goes on.
    fn changing_members(&self, status: ResponseStatus) -> Value {
        json!({
            "status": status.name(),
            "output": self.done_items,
            "error": null,
            "incomplete_details": null,
            "usage": null,
        })
    }

    /// Returns the JSON of the whole response, given the members that change.
    fn to_text(&self, changing_members: &Value) -> String {
        format!("{{{},{}}}", members(&changing_members.to_string()), self.constant_members)
    }

    /// Adds an event that carries the whole response, which is JSON text already.
    fn emit_response(&mut self, event_type: &str, response: &str) {
        let number = self.sequence_number;
        let _ = write!(
            self.unsent_events,
            "event: response.{event_type}\ndata: {{\"response\":{response},\
             \"type\":\"response.{event_type}\",\"sequence_number\":{number}}}\n\n"
        );
        self.sequence_number += 1;
    }

    /// Adds an event about the content of an item, with the members that say which item.
    fn emit_for_item(&mut self, item: &OutputItem, event_type: &str, mut event: Value) {
        event["item_id"] = item.id.as_str().into();
        event["output_index"] = self.done_items.len().into();
        if !item.kind.is_call() {
            event["content_index"] = 0.into();
        }
        if event_type.starts_with(OutputItemKind::Message.event_prefix()) {
            event["logprobs"] = json!([]);
        }
        self.emit(event_type, event);
    }

    /// Adds an event, if the response is streamed.
    fn emit(&mut self, event_type: &str, mut event: Value) {
        if self.stream.is_streamed() {
            event["type"] = format!("response.{event_type}").into();
            event["sequence_number"] = self.sequence_number.into();
            let _ = write!(self.unsent_events, "event: response.{event_type}\ndata: {event}\n\n");
            self.sequence_number += 1;
        }
    }
}

impl ResponseStatus {
    fn name(self) -> &'static str {
        match self {
            Self::InProgress => "in_progress",
            Self::Completed => "completed",
            Self::Incomplete => "incomplete",
            Self::Failed => "failed",
        }
    }
}

impl OutputItemKind {
    fn is_call(&self) -> bool {
        matches!(self, Self::FunctionCall { .. })
    }

    fn id_prefix(&self) -> &'static str {
        match self {
            Self::Reasoning => "rs",
            Self::Message => "msg",
            Self::FunctionCall { .. } => "fc",
        }
    }

    /// Returns what precedes `.delta` and `.done` in the types of the events that carry the text.
    fn event_prefix(&self) -> &'static str {
        match self {
            Self::Reasoning => "reasoning_text",
            Self::Message => "output_text",
            Self::FunctionCall { .. } => "function_call_arguments",
        }
    }
}

impl OutputItem {
    /// Returns the one part of the item's `content`, or `None` for a call, which has no content.
    fn content_part(&self) -> Option<Value> {
        let text = &self.text;
        match self.kind {
            OutputItemKind::Reasoning => Some(json!({"type": "reasoning_text", "text": text})),
            OutputItemKind::Message => Some(
                json!({"type": "output_text", "text": text, "annotations": [], "logprobs": []}),
            ),
            OutputItemKind::FunctionCall { .. } => None,
        }
    }

    fn to_json(&self, status: ResponseStatus) -> Value {
        // A new item has no content. Its part follows in an event of its own.
        let part = self.content_part().filter(|_| status != ResponseStatus::InProgress);
        let content = part.as_slice();
        let mut json = match &self.kind {
            OutputItemKind::Reasoning => {
                json!({"type": "reasoning", "summary": [], "content": content})
            }
            OutputItemKind::Message => {
                json!({"type": "message", "role": "assistant", "content": content})
            }
            OutputItemKind::FunctionCall { call_id, name } => {
                json!({"type": "function_call", "call_id": call_id, "name": name, "arguments": self.text})
            }
        };
        json["id"] = self.id.as_str().into();
        json["status"] = status.name().into();
        json
    }
}

/// Returns the JSON of an object without its braces. The object must have at least one member.
fn members(object: &str) -> &str {
    &object[1..object.len() - 1]
}

fn new_id(prefix: &str) -> String {
    format!("{prefix}_{:032x}", fastrand::u128(..))
}
