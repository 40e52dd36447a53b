//! A chat's or a completion's JSON: its chunks, or the whole.

use std::fmt::{Display, Write};

use despina_core::Event;
use despina_tensor::Result;
use serde_json::{Value, json};

use crate::{
    generation::{Delta, Generation, Usage},
    logprobs,
    parser::Piece,
    request::Kind,
};

pub const CHAT_CHUNK: &str = "chat.completion.chunk";

pub struct Writer {
    pub generation: Generation,
    pub id: String,
    created: u64,
    /// By choice: the characters in the tokens that have been listed.
    offsets: Vec<isize>,
}

impl Writer {
    pub fn new(generation: Generation, id: &str) -> Self {
        let offsets = vec![0; generation.choices];
        Self { generation, id: id.to_owned(), created: crate::unix_seconds(), offsets }
    }

    pub fn opening(&self) -> Vec<String> {
        let choices = (0..self.generation.choices).filter(|_| self.generation.kind == Kind::Chat);
        let role = |index| {
            let delta = json!({"role": "assistant", "content": ""});
            let choice =
                json!({"index": index, "delta": delta, "logprobs": null, "finish_reason": null});
            format!("{}{choice}{}", self.head(), self.chunk_tail())
        };
        choices.map(role).collect()
    }

    pub fn read(&mut self, event: Event) -> Result<Vec<String>> {
        let mut chunks = Vec::new();
        for mut delta in self.generation.read(event)? {
            // OpenAI ends a chat with a chunk that has no text, and some clients rely on that.
            let has_content = !delta.pieces.is_empty() || !delta.scores.is_empty();
            let finish_reason =
                delta.finish_reason.take_if(|_| has_content && self.generation.kind == Kind::Chat);
            let end = finish_reason.map(|_| Delta {
                index: delta.index,
                finish_reason,
                ..Delta::default()
            });
            for delta in [delta].iter().chain(&end) {
                let mut chunk = self.head();
                self.write_choice(&mut chunk, delta);
                chunks.push(chunk + &self.chunk_tail());
            }
        }
        Ok(chunks)
    }

    pub fn usage_chunk(&self) -> String {
        self.head() + &self.usage_tail()
    }

    pub fn whole(mut self, choices: Vec<Delta>) -> String {
        let mut body = self.head();
        for delta in choices {
            body += if delta.index > 0 { "," } else { "" };
            self.write_choice(&mut body, &delta);
        }
        body + &self.usage_tail()
    }

    fn write_choice(&mut self, out: &mut String, delta: &Delta) {
        let Generation { kind, stream, language, sampling, .. } = &self.generation;
        let mut message = message(&delta.pieces, *stream);
        let (key, content) = match kind {
            Kind::Completion => ("text", message["content"].as_str().unwrap_or_default().into()),
            Kind::Chat if *stream => {
                if delta.pieces.is_empty() && delta.finish_reason.is_none() {
                    message["content"] = "".into();
                }
                ("delta", message)
            }
            Kind::Chat => {
                if message["content"].is_null() && message["tool_calls"].is_null() {
                    message["content"] = "".into();
                }
                ("message", message)
            }
        };
        let _ = write!(out, r#"{{"index":{},"{key}":{content},"logprobs":"#, delta.index);
        let tokenizer = &language.tokenizer;
        match kind {
            _ if sampling.logprobs.is_none() => *out += "null",
            Kind::Chat if *stream && delta.scores.is_empty() => *out += "null",
            Kind::Chat => logprobs::write_for_chat(out, tokenizer, &delta.scores),
            Kind::Completion => {
                logprobs::write_for_completion(
                    out,
                    tokenizer,
                    delta,
                    &mut self.offsets[delta.index],
                );
            }
        }
        let _ = write!(out, r#","finish_reason":{}}}"#, json!(delta.finish_reason));
    }

    fn chunk_tail(&self) -> String {
        tail(self.generation.include_usage.then_some(("usage", Value::Null)))
    }

    fn usage_tail(&self) -> String {
        tail(Some(("usage", usage(&self.generation.usage))))
    }

    fn head(&self) -> String {
        let object = match self.generation.kind {
            Kind::Completion => "text_completion",
            Kind::Chat if self.generation.stream => CHAT_CHUNK,
            Kind::Chat => "chat.completion",
        };
        head(&self.id, object, self.created, &self.generation.model_name)
    }
}

/// A whole message, or with `stream` only what is new of one.
fn message(pieces: &[Piece], stream: bool) -> Value {
    let mut message = if stream {
        json!({})
    } else {
        json!({"role": "assistant", "content": null, "refusal": null})
    };
    let extend = |all: &mut Value, text: &str| match all {
        Value::String(all) => all.push_str(text),
        none => *none = text.into(),
    };
    let mut calls: Vec<Value> = Vec::new();
    for piece in pieces {
        match piece {
            Piece::Text(text) => extend(&mut message["content"], text),
            Piece::Reasoning(text) => extend(&mut message["reasoning_content"], text),
            Piece::Call { index, id, name } => {
                let mut call = json!({"id": id, "type": "function", "function": {"name": name, "arguments": ""}});
                if stream {
                    call["index"] = (*index).into();
                }
                calls.push(call);
            }
            Piece::Arguments { index, text } => match calls.last_mut() {
                Some(call) => extend(&mut call["function"]["arguments"], text),
                None => calls.push(json!({"index": index, "function": {"arguments": text}})),
            },
        }
    }
    if !calls.is_empty() {
        message["tool_calls"] = calls.into();
    }
    message
}

pub fn wrap(
    id: &str,
    object: &str,
    created: u64,
    model: &str,
    choices: &str,
    last: Option<(&str, Value)>,
) -> String {
    head(id, object, created, model) + choices + &tail(last)
}

/// What comes before the choices.
fn head(id: &str, object: &str, created: u64, model: &str) -> String {
    let id = json!(id);
    let model = json!(model);
    format!(r#"{{"id":{id},"object":"{object}","created":{created},"model":{model},"choices":["#)
}

/// What comes after the choices.
fn tail(last: Option<(&str, Value)>) -> String {
    last.map_or_else(|| "]}".to_owned(), |(key, value)| format!(r#"],"{key}":{value}}}"#))
}

/// Writes a JSON array, of items that each show as JSON.
pub fn write_array(out: &mut String, items: impl IntoIterator<Item: Display>) {
    out.push('[');
    for (at, item) in items.into_iter().enumerate() {
        let _ = write!(out, "{}{item}", if at > 0 { "," } else { "" });
    }
    out.push(']');
}

pub fn usage(usage: &Usage) -> Value {
    json!({
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    })
}
