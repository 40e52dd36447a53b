//! Chat completions for a caller in this process, such as the C API, with no HTTP and no async runtime.

use std::{
    sync::Arc,
    task::{Context, Poll, ready},
};

use despina_chat::Usage;
use despina_core::{CallContext, Models, Tenant};
use despina_tensor::{Error, Result};
use despina_text::Fields;
use serde_json::json;

use crate::{
    chat::{self, ChatFormat},
    choices::{self, ChoiceFormat, ChoicesWriter},
    context::{ApiState, DecodeContext},
    error,
    json_text::unix_seconds,
};

/// Starts chat completions on a table of models.
pub struct InProcessChat(DecodeContext);

/// The chunks of one chat completion, as JSON. Dropping it cancels the request.
pub struct ChatChunks {
    writer: ChoicesWriter<ChatFormat>,
    has_begun: bool,
}

impl InProcessChat {
    pub fn new(models: Arc<Models>) -> Self {
        let state = Arc::new(ApiState::new(models, None));
        Self(DecodeContext { state, tenant: Tenant::default(), loaded_model: None })
    }

    /// Starts a chat whose chunks have `id`. The answer is streamed whatever `fields` say.
    ///
    /// This renders and tokenises the prompt on the calling thread, and then waits for the grammar to
    /// be compiled, until `is_cancelled`.
    pub fn start(
        &self,
        id: &str,
        mut fields: Fields,
        is_cancelled: impl Fn() -> bool,
    ) -> Result<ChatChunks> {
        fields.flag("stream")?;
        fields.take("stream_options");
        fields.set("stream", true.into());
        let request = chat::read(&self.0, &mut fields)?;
        let prepared = request.prepared.compiled_blocking(is_cancelled)?;
        let stream = prepared.submit(&CallContext::default())?;
        let writer =
            ChoicesWriter::new(stream, request.format, id.to_owned(), request.include_usage, None);
        Ok(ChatChunks { writer, has_begun: false })
    }
}

impl ChatChunks {
    /// Adds the chunks that are available to `chunks`. The result is ready once only
    /// [`Self::into_last_chunk`] is left.
    pub fn poll(&mut self, context: &mut Context<'_>, chunks: &mut Vec<String>) -> Poll<()> {
        let writer = &mut self.writer;
        if !std::mem::replace(&mut self.has_begun, true) {
            chunks.extend(writer.opening_chunks());
        }
        while let Some(output) = ready!(writer.stream.poll_next(context)) {
            match writer.chunks(output) {
                Ok(more) => chunks.extend(more),
                Err(error) => {
                    chunks.push(Self::error_chunk(&writer.id, writer.stream.model_name(), &error));
                    break;
                }
            }
        }
        Poll::Ready(())
    }

    /// Ends the request, and returns its last chunk, which counts the tokens that have been polled.
    pub fn into_last_chunk(self) -> String {
        self.writer.usage_chunk()
    }

    /// Returns the last chunk of a request that never began.
    pub fn empty_last_chunk(id: &str, model: &str) -> String {
        head(id, model) + &choices::usage_tail(&Usage::default())
    }

    /// Returns the chunk that reports an error, both as the choice's content and as `error`.
    pub fn error_chunk(id: &str, model: &str, error: &Error) -> String {
        let delta = json!({"role": "assistant", "content": error.message()});
        let choice =
            json!({"index": 0, "delta": delta, "logprobs": null, "finish_reason": "error"});
        let details = &error::envelope(error)["error"];
        format!(r#"{}{choice}],"error":{details}}}"#, head(id, model))
    }
}

fn head(id: &str, model: &str) -> String {
    choices::head(id, ChatFormat::CHUNK_OBJECT, unix_seconds(), model)
}
