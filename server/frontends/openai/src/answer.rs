//! Writes a generation as one JSON body, or as server-sent events.

use bytes::Bytes;
use despina_text::Fault;
use despina_web::{Body, EVENT_STREAM, JSON, Offload, respond};
use futures_util::{StreamExt, stream};
use http::{Response, StatusCode};
use serde_json::{Value, json};

use crate::{
    error,
    generation::{Delta, Generation, Usage},
    logprobs,
    request::Kind,
};

struct Answer {
    generation: Generation,
    id: String,
    created: u64,
    /// By choice: the characters in the tokens that have been listed.
    offsets: Vec<usize>,
}

pub async fn answer(generation: Generation, offload: &Offload) -> Result<Response<Body>, Fault> {
    let prefix = if generation.kind == Kind::Chat { "chatcmpl" } else { "cmpl" };
    let (id, offsets) =
        (format!("{prefix}-{:032x}", fastrand::u128(..)), vec![0; generation.choices]);
    let mut answer = Answer { generation, id, created: crate::unix_seconds(), offsets };
    if answer.generation.stream {
        let opening = answer.opening();
        let rest = stream::unfold(Some(answer), |answer| async { Some(answer?.events().await) });
        return Ok(respond(
            StatusCode::OK,
            EVENT_STREAM,
            Body::stream(stream::iter([opening]).chain(rest)),
        ));
    }
    // Kept as text, which takes a small part of the memory of a tree.
    let mut choices = vec![String::new(); answer.generation.choices];
    while let Some(event) = answer.generation.next().await {
        let byte_size = event.byte_size();
        let write = move || {
            for delta in answer.generation.read(event)? {
                choices[delta.index] = answer.choice(&delta).to_string();
            }
            Ok((answer, choices))
        };
        (answer, choices) = offload.run(byte_size, write).await?;
    }
    let json = answer.wrap(&choices.join(","), Some(usage(&answer.generation.usage)));
    Ok(respond(StatusCode::OK, JSON, json.into_bytes()))
}

impl Answer {
    fn opening(&self) -> Bytes {
        let choices = (0..self.generation.choices).filter(|_| self.generation.kind == Kind::Chat);
        let role = |index| {
            let delta = json!({"role": "assistant", "content": ""});
            self.chunk(
                &json!({"index": index, "delta": delta, "logprobs": null, "finish_reason": null}),
            )
        };
        choices.map(role).collect::<String>().into()
    }

    /// Gives the next events, and itself unless they are the last.
    async fn events(mut self) -> (Bytes, Option<Self>) {
        let last = match self.generation.next().await.map(|event| self.generation.read(event)) {
            Some(Ok(deltas)) => {
                let events: String = deltas.into_iter().map(|delta| self.news(delta)).collect();
                return (events.into(), Some(self));
            }
            Some(Err(error)) => event(error::envelope(&error.into())),
            None if self.generation.include_usage => {
                event(self.wrap("", Some(usage(&self.generation.usage))))
            }
            None => String::new(),
        };
        ((last + &event("[DONE]")).into(), None)
    }

    fn news(&mut self, mut delta: Delta) -> String {
        // OpenAI ends a chat with a chunk that has no text, and some clients rely on that.
        let has_content = !delta.text.is_empty() || !delta.scores.is_empty();
        let finish_reason =
            delta.finish_reason.take_if(|_| has_content && self.generation.kind == Kind::Chat);
        let end =
            finish_reason.map(|_| Delta { index: delta.index, finish_reason, ..Delta::default() });
        let choices: Vec<_> = [delta].iter().chain(&end).map(|delta| self.choice(delta)).collect();
        choices.iter().map(|choice| self.chunk(choice)).collect()
    }

    fn choice(&mut self, delta: &Delta) -> Value {
        let Generation { kind, stream, language, sampling, .. } = &self.generation;
        let (key, content) = match kind {
            Kind::Completion => ("text", delta.text.as_str().into()),
            Kind::Chat if !stream => {
                ("message", json!({"role": "assistant", "content": delta.text, "refusal": null}))
            }
            Kind::Chat if delta.finish_reason.is_some() => ("delta", json!({})),
            Kind::Chat => ("delta", json!({"content": delta.text})),
        };
        let logprobs = sampling.logprobs.and_then(|_| match kind {
            Kind::Chat if *stream && delta.scores.is_empty() => None,
            Kind::Chat => Some(logprobs::for_chat(&language.tokenizer, &delta.scores)),
            Kind::Completion => Some(logprobs::for_completion(
                &language.tokenizer,
                delta,
                &mut self.offsets[delta.index],
            )),
        });
        json!({"index": delta.index, key: content, "logprobs": logprobs, "finish_reason": delta.finish_reason})
    }

    fn chunk(&self, choice: &Value) -> String {
        event(self.wrap(&choice.to_string(), self.generation.include_usage.then_some(Value::Null)))
    }

    fn wrap(&self, choices: &str, usage: Option<Value>) -> String {
        let Self { generation: Generation { kind, stream, model_name, .. }, id, created, .. } =
            self;
        let object = match kind {
            Kind::Completion => "text_completion",
            Kind::Chat if *stream => "chat.completion.chunk",
            Kind::Chat => "chat.completion",
        };
        let (model, usage) = (
            json!(model_name),
            usage.map(|usage| format!(r#","usage":{usage}"#)).unwrap_or_default(),
        );
        format!(
            r#"{{"id":"{id}","object":"{object}","created":{created},"model":{model},"choices":[{choices}]{usage}}}"#
        )
    }
}

fn usage(usage: &Usage) -> Value {
    json!({
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    })
}

fn event(data: impl std::fmt::Display) -> String {
    format!("data: {data}\n\n")
}
