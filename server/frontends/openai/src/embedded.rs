//! A chat for a caller in this process, with no HTTP and no async runtime.

use std::{
    sync::Arc,
    task::{Context, Poll},
};

use despina_core::{Models, Tenant};
use despina_tensor::{Error, Result};
use despina_text::Fields;
use serde_json::json;

use crate::{
    Shared,
    chunks::{self, Writer},
    error,
    generation::{Generation, Usage},
    request::{self, Kind},
};

pub struct Connector(Shared);

/// The chunks of one request, as JSON. Dropping it cancels the request.
pub struct Chat {
    writer: Writer,
    has_begun: bool,
}

impl Connector {
    pub fn new(models: Arc<Models>) -> Self {
        Self(Shared::new(models, None))
    }

    /// Renders and tokenises on this thread, and waits for the constraint until `is_cancelled`. The
    /// answer is streamed whatever `fields` say.
    pub fn chat(
        &self,
        id: &str,
        mut fields: Fields,
        is_cancelled: impl Fn() -> bool,
    ) -> Result<Chat> {
        fields.flag("stream")?;
        fields.take("stream_options");
        fields.set("stream", true.into());
        let tenant = Tenant::default();
        let asked = request::read(&self.0, Kind::Chat, &mut fields)?.begin_compiling(tenant)?;
        if let Some(grammar) = &asked.grammar {
            grammar.wait(is_cancelled).map_err(|error| asked.unusable(error))?;
        }
        let generation = Generation::start(asked, tenant, Default::default(), None)?;
        Ok(Chat { writer: Writer::new(generation, id), has_begun: false })
    }
}

impl Chat {
    /// Adds the chunks that are there. Is ready once only [`Self::end`] is left.
    pub fn poll(&mut self, context: &mut Context<'_>, chunks: &mut Vec<String>) -> Poll<()> {
        if !std::mem::replace(&mut self.has_begun, true) {
            chunks.extend(self.writer.opening());
        }
        while let Some(event) = std::task::ready!(self.writer.generation.poll_next(context)) {
            match self.writer.read(event) {
                Ok(more) => chunks.extend(more),
                Err(error) => {
                    chunks.push(Self::failure(
                        &self.writer.id,
                        &self.writer.generation.model_name,
                        &error,
                    ));
                    break;
                }
            }
        }
        Poll::Ready(())
    }

    /// The last chunk, with the tokens of what has been polled.
    pub fn end(self) -> String {
        self.writer.usage_chunk()
    }

    /// The last chunk of a request that never began.
    pub fn empty_end(id: &str, model: &str) -> String {
        chunks::wrap(
            id,
            chunks::CHAT_CHUNK,
            crate::unix_seconds(),
            model,
            "",
            Some(("usage", chunks::usage(&Usage::default()))),
        )
    }

    pub fn failure(id: &str, model: &str, error: &Error) -> String {
        let delta = json!({"role": "assistant", "content": error.message()});
        let choice =
            json!({"index": 0, "delta": delta, "logprobs": null, "finish_reason": "error"})
                .to_string();
        let error = Some(("error", error::envelope(error)["error"].take()));
        chunks::wrap(id, chunks::CHAT_CHUNK, crate::unix_seconds(), model, &choice, error)
    }
}
