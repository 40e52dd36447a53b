//! Writes a generation as one JSON body, or as server-sent events.

use std::sync::Arc;

use bytes::Bytes;
use despina_core::Event;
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
    offsets: Vec<isize>,
}

pub async fn answer(
    generation: Generation,
    offload: &Arc<Offload>,
) -> Result<Response<Body>, Fault> {
    let prefix = if generation.kind == Kind::Chat { "chatcmpl" } else { "cmpl" };
    let (id, offsets) =
        (format!("{prefix}-{:032x}", fastrand::u128(..)), vec![0; generation.choices]);
    let mut answer = Answer { generation, id, created: crate::unix_seconds(), offsets };
    if answer.generation.stream {
        let opening = answer.opening();
        let rest =
            stream::unfold((Some(answer), Arc::clone(offload)), async |(answer, offload)| {
                let (events, answer) = answer?.events(&offload).await;
                Some((events, (answer, offload)))
            });
        return Ok(respond(
            StatusCode::OK,
            EVENT_STREAM,
            Body::stream(stream::iter([opening]).chain(rest)),
        ));
    }
    let mut choices = Vec::from_iter(
        (0..answer.generation.choices).map(|index| Delta { index, ..Delta::default() }),
    );
    let mut byte_size = 0;
    while let Some(event) = answer.generation.next().await {
        let weight = answer.weigh(&event);
        let read = move || {
            answer
                .generation
                .read(event)?
                .into_iter()
                .for_each(|delta| choices[delta.index].append(delta));
            Ok((answer, choices))
        };
        ((answer, choices), byte_size) = (offload.run(weight, read).await?, byte_size + weight);
    }
    let write = move || {
        // Each becomes text at once, which takes a small part of the memory of a tree.
        let choices =
            Vec::from_iter(choices.into_iter().map(|delta| answer.choice(&delta).to_string()));
        Ok(answer.wrap(&choices.join(","), Some(usage(&answer.generation.usage))))
    };
    Ok(respond(StatusCode::OK, JSON, offload.run(byte_size, write).await?.into_bytes()))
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
    async fn events(mut self, offload: &Offload) -> (Bytes, Option<Self>) {
        let last = match self.generation.next().await {
            Some(next) => {
                let weight = self.weigh(&next);
                let write = move || {
                    let deltas = self.generation.read(next)?;
                    Ok((
                        String::from_iter(deltas.into_iter().map(|delta| self.news(delta))).into(),
                        Some(self),
                    ))
                };
                match offload.run(weight, write).await {
                    Ok(events) => return events,
                    Err(error) => event(error::envelope(&error.into())),
                }
            }
            None if self.generation.include_usage => {
                event(self.wrap("", Some(usage(&self.generation.usage))))
            }
            None => String::new(),
        };
        ((last + &event("[DONE]")).into(), None)
    }

    /// About how many bytes an event becomes. A prompt's scores are repeated for each choice.
    fn weigh(&self, event: &Event) -> usize {
        let sampling = &self.generation.sampling;
        event.byte_size() * if sampling.prompt_logprobs.is_some() { sampling.n } else { 1 }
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
