//! Sends a generation as one JSON body, or as server-sent events.

use std::{fmt::Display, sync::Arc};

use bytes::Bytes;
use despina_core::Event;
use despina_tensor::Result;
use despina_web::{Body, EVENT_STREAM, JSON, Offload, respond};
use futures_util::{StreamExt, stream};
use http::{Response, StatusCode};

use crate::{
    chunks::Writer,
    error,
    generation::{Delta, Generation},
    request::Kind,
};

pub async fn answer(generation: Generation, offload: &Arc<Offload>) -> Result<Response<Body>> {
    let prefix = if generation.kind == Kind::Chat { "chatcmpl" } else { "cmpl" };
    let mut writer = Writer::new(generation, &format!("{prefix}-{:032x}", fastrand::u128(..)));
    if writer.generation.stream {
        let opening = stream::iter([events(writer.opening())]);
        let rest =
            stream::unfold((Some(writer), Arc::clone(offload)), async |(writer, offload)| {
                let (events, writer) = next_events(writer?, &offload).await;
                Some((events, (writer, offload)))
            });
        return Ok(respond(StatusCode::OK, EVENT_STREAM, Body::stream(opening.chain(rest))));
    }
    let mut choices = Vec::from_iter(
        (0..writer.generation.choices).map(|index| Delta { index, ..Delta::default() }),
    );
    let mut byte_size = 0;
    while let Some(event) = writer.generation.next().await {
        let weight = weigh(&writer.generation, &event);
        let read = move || {
            writer
                .generation
                .read(event)?
                .into_iter()
                .for_each(|delta| choices[delta.index].append(delta));
            Ok((writer, choices))
        };
        ((writer, choices), byte_size) = (offload.run(weight, read).await?, byte_size + weight);
    }
    let body = offload.run(byte_size, move || Ok(writer.whole(choices))).await?;
    Ok(respond(StatusCode::OK, JSON, body.into_bytes()))
}

/// Gives the writer too, unless they are the last.
async fn next_events(mut writer: Writer, offload: &Offload) -> (Bytes, Option<Writer>) {
    let last = match writer.generation.next().await {
        Some(next) => {
            let weight = weigh(&writer.generation, &next);
            match offload.run(weight, move || Ok((events(writer.read(next)?), Some(writer)))).await
            {
                Ok(events) => return events,
                Err(error) => Some(error::envelope(&error).to_string()),
            }
        }
        None => writer.generation.include_usage.then(|| writer.usage_chunk()),
    };
    (events(last.as_deref().into_iter().chain(["[DONE]"])), None)
}

/// About how many bytes an event becomes. A prompt's text and scores are repeated for each choice.
fn weigh(generation: &Generation, event: &Event) -> usize {
    let sampling = &generation.sampling;
    let echo_bytes = generation.pending_echo_bytes() * sampling.n;
    event.byte_size() * if sampling.prompt_logprobs.is_some() { sampling.n } else { 1 } + echo_bytes
}

fn events(all: impl IntoIterator<Item: Display>) -> Bytes {
    String::from_iter(all.into_iter().map(|data| format!("data: {data}\n\n"))).into()
}
