//! Writes a generation as a response, or as the events that build one.

use std::{fmt::Write, sync::Arc};

use bytes::Bytes;
use despina_core::Event;
use despina_tensor::{Error, Result};
use despina_web::{Body, EVENT_STREAM, JSON, Offload, respond};
use futures_util::{StreamExt, stream};
use http::{Response, StatusCode};
use serde_json::{Value, json};

use crate::{generation::Generation, parser::Piece};

struct Answer {
    generation: Generation,
    /// The members of the response that never change, as JSON without its braces.
    constants: String,
    done: Vec<Value>,
    open: Option<Item>,
    is_cut: bool,
    reasoning_tokens: usize,
    /// Those that have not been sent.
    events: String,
    sequence: usize,
}

struct Item {
    kind: Kind,
    id: String,
    /// Or a call's arguments.
    text: String,
}

#[derive(PartialEq)]
enum Kind {
    Reasoning,
    Message,
    Call { id: String, name: String },
}

pub async fn answer(
    generation: Generation,
    settings: String,
    offload: &Arc<Offload>,
) -> Result<Response<Body>> {
    let head = json!({"id": new_id("resp"), "object": "response", "created_at": crate::unix_seconds(), "model": generation.model_name});
    let constants = [members(&settings), members(&head.to_string())].join(",");
    let (done, open, events) = Default::default();
    let mut answer = Answer {
        generation,
        constants,
        done,
        open,
        is_cut: false,
        reasoning_tokens: 0,
        events,
        sequence: 0,
    };
    if !answer.generation.stream {
        while let Some(event) = answer.generation.next().await {
            answer =
                offload.run(event.byte_size(), move || answer.read(event).map(|()| answer)).await?;
        }
        let body = offload.run(answer.weight(), move || Ok(answer.end(None).1)).await?;
        return Ok(respond(StatusCode::OK, JSON, body.into_bytes()));
    }
    let weight = answer.weight();
    let open = move || {
        for kind in ["created", "in_progress"] {
            answer.emit_response(kind, &answer.to_text(&answer.response("in_progress")));
        }
        Ok((Bytes::from(std::mem::take(&mut answer.events)), answer))
    };
    let (opening, answer) = offload.run(weight, open).await?;
    let opening = stream::iter([opening]);
    let rest = stream::unfold((Some(answer), Arc::clone(offload)), async |(answer, offload)| {
        let (events, answer) = answer?.next_events(&offload).await.ok()?;
        Some((events, (answer, offload)))
    });
    Ok(respond(StatusCode::OK, EVENT_STREAM, Body::stream(opening.chain(rest))))
}

impl Answer {
    /// Gives itself too, unless they are the last.
    async fn next_events(mut self, offload: &Offload) -> Result<(Bytes, Option<Self>)> {
        let event = self.generation.next().await;
        let weight = event.as_ref().map_or_else(|| self.weight(), Event::byte_size);
        let write = move || {
            let outcome = event.map(|event| self.read(event));
            let goes_on = outcome == Some(Ok(()));
            if !goes_on {
                let (status, response) = self.end(outcome.and_then(Result::err));
                self.emit_response(status, &response);
            }
            Ok((std::mem::take(&mut self.events).into(), goes_on.then_some(self)))
        };
        offload.run(weight, write).await
    }

    fn weight(&self) -> usize {
        self.constants.len() + 16 * self.generation.usage.completion_tokens
    }

    fn read(&mut self, event: Event) -> Result<()> {
        for delta in self.generation.read(event)? {
            self.is_cut |= delta.finish_reason == Some("length");
            delta.pieces.into_iter().for_each(|piece| self.add(piece));
        }
        Ok(())
    }

    fn add(&mut self, piece: Piece) {
        let (kind, text) = match piece {
            Piece::Reasoning(text) => (Some(Kind::Reasoning), text),
            Piece::Text(text) => (Some(Kind::Message), text),
            Piece::Call { id, name, .. } => (Some(Kind::Call { id, name }), String::new()),
            Piece::Arguments { text, .. } => (None, text),
        };
        if let Some(kind) =
            kind.filter(|kind| self.open.as_ref().is_none_or(|item| item.kind != *kind))
        {
            self.close("completed");
            self.begin(kind);
        }
        if let Some(mut item) = self.open.take_if(|_| !text.is_empty()) {
            item.text += &text;
            self.emit_within(&item, &format!("{}.delta", item.kind.stem()), json!({"delta": text}));
            self.open = Some(item);
        }
    }

    fn begin(&mut self, kind: Kind) {
        let prefix = match kind {
            Kind::Reasoning => "rs",
            Kind::Message => "msg",
            Kind::Call { .. } => "fc",
        };
        let item = Item { kind, id: new_id(prefix), text: String::new() };
        self.emit(
            "output_item.added",
            json!({"output_index": self.done.len(), "item": item.to_json("in_progress")}),
        );
        if let Some(part) = item.part() {
            self.emit_within(&item, "content_part.added", json!({"part": part}));
        }
        self.open = Some(item);
    }

    fn close(&mut self, status: &str) {
        let Some(item) = self.open.take() else { return };
        let whole = match &item.kind {
            Kind::Call { name, .. } => json!({"name": name, "arguments": item.text}),
            _ => json!({"text": item.text}),
        };
        self.emit_within(&item, &format!("{}.done", item.kind.stem()), whole);
        if let Some(part) = item.part() {
            self.emit_within(&item, "content_part.done", json!({"part": part}));
        }
        if item.kind == Kind::Reasoning {
            let tokens = self.generation.language.tokenizer.encode(&item.text, false);
            self.reasoning_tokens += tokens.map_or(0, |tokens| tokens.len());
        }
        // A stop string may end a call in the middle of its arguments.
        let is_cut = matches!(item.kind, Kind::Call { .. })
            && serde_json::from_str::<Value>(&item.text).is_err();
        let json = item.to_json(if is_cut { "incomplete" } else { status });
        self.emit("output_item.done", json!({"output_index": self.done.len(), "item": json}));
        self.done.push(json);
    }

    /// Gives the final status and response.
    fn end(&mut self, failure: Option<Error>) -> (&'static str, String) {
        if self.open.is_none() && failure.is_none() {
            self.begin(Kind::Message);
        }
        let is_whole = !self.is_cut && failure.is_none();
        let status = if is_whole { "completed" } else { "incomplete" };
        self.close(status);
        let status = if failure.is_some() { "failed" } else { status };
        let mut response = self.response(status);
        match failure {
            Some(error) => {
                response["error"] = json!({"code": "server_error", "message": error.message()})
            }
            None if self.is_cut => {
                response["incomplete_details"] = json!({"reason": "max_output_tokens"})
            }
            None => {}
        }
        let usage = &self.generation.usage;
        response["usage"] = json!({
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": self.reasoning_tokens.min(usage.completion_tokens)},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        });
        (status, self.to_text(&response))
    }

    /// The members of the response that change.
    fn response(&self, status: &str) -> Value {
        json!({"status": status, "output": self.done, "error": null, "incomplete_details": null, "usage": null})
    }

    fn to_text(&self, response: &Value) -> String {
        format!("{{{},{}}}", members(&response.to_string()), self.constants)
    }

    fn emit_response(&mut self, kind: &str, response: &str) {
        let number = self.sequence;
        let _ = write!(
            self.events,
            "event: response.{kind}\ndata: {{\"response\":{response},\"type\":\"response.{kind}\",\"sequence_number\":{number}}}\n\n"
        );
        self.sequence += 1;
    }

    fn emit_within(&mut self, item: &Item, kind: &str, mut fields: Value) {
        (fields["item_id"], fields["output_index"]) =
            (item.id.as_str().into(), self.done.len().into());
        if !matches!(item.kind, Kind::Call { .. }) {
            fields["content_index"] = 0.into();
        }
        if kind.starts_with(Kind::Message.stem()) {
            fields["logprobs"] = json!([]);
        }
        self.emit(kind, fields);
    }

    fn emit(&mut self, kind: &str, mut fields: Value) {
        if self.generation.stream {
            (fields["type"], fields["sequence_number"]) =
                (format!("response.{kind}").into(), self.sequence.into());
            let _ = write!(self.events, "event: response.{kind}\ndata: {fields}\n\n");
            self.sequence += 1;
        }
    }
}

impl Kind {
    /// Of the events that carry its text.
    fn stem(&self) -> &'static str {
        match self {
            Self::Reasoning => "reasoning_text",
            Self::Message => "output_text",
            Self::Call { .. } => "function_call_arguments",
        }
    }
}

impl Item {
    fn part(&self) -> Option<Value> {
        match self.kind {
            Kind::Reasoning => Some(json!({"type": "reasoning_text", "text": self.text})),
            Kind::Message => Some(
                json!({"type": "output_text", "text": self.text, "annotations": [], "logprobs": []}),
            ),
            Kind::Call { .. } => None,
        }
    }

    fn to_json(&self, status: &str) -> Value {
        let content = Vec::from_iter(self.part().filter(|_| status != "in_progress"));
        let mut json = match &self.kind {
            Kind::Reasoning => json!({"type": "reasoning", "summary": [], "content": content}),
            Kind::Message => json!({"type": "message", "role": "assistant", "content": content}),
            Kind::Call { id, name } => {
                json!({"type": "function_call", "call_id": id, "name": name, "arguments": self.text})
            }
        };
        (json["id"], json["status"]) = (self.id.as_str().into(), status.into());
        json
    }
}

/// The JSON of an object that has members, without its braces.
fn members(object: &str) -> &str {
    &object[1..object.len() - 1]
}

fn new_id(prefix: &str) -> String {
    format!("{prefix}_{:032x}", fastrand::u128(..))
}
