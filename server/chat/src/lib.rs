//! The chat layer, which turns a typed request into a stream of typed events from a language model.
//!
//! 1. A frontend's codec reads a [`ChatRequest`] or a [`CompletionRequest`] from its own format.
//! 2. `prepare` renders the chat template, tokenises the prompt, builds the grammar and checks every
//!    limit. The result is a [`PreparedRequest`], which only a full queue can still refuse.
//! 3. [`PreparedRequest::submit`] returns a [`ChatStream`], which parses the model's text into
//!    [`ChatEvent`]s: reasoning, text, tool calls, log-probabilities and a finish reason.
//! 4. The codec writes those events in its own format.
//!
//! This crate must never know HTTP, an async runtime, a backend, or the JSON of any API. The only
//! JSON that it builds is what chat templates read, whose form `transformers` defines.

mod conversation;
mod event;
#[doc(hidden)]
pub mod fuzzing;
mod grammar;
mod harmony;
mod inputs;
mod model;
mod parser;
mod prepare;
mod prompt;
mod reasoning;
mod request;
mod stream;
#[cfg(test)]
mod testing;
mod tools;
mod warnings;

pub use self::{
    conversation::{
        ChatMessage, ContentPart, Conversation, CustomTemplate, MessageRole, PromptEnding, ToolCall,
    },
    event::{ChatEvent, ContentDelta, FinishReason, Logprobs, Usage, character_count},
    model::ChatModel,
    prepare::PreparedRequest,
    prompt::{ChatTemplate, Sandbox, render_for_parent},
    request::{
        ChatRequest, CompletionPrompt, CompletionRequest, GenerationOptions,
        OPTIONS_WITH_MODEL_DEFAULTS, ResponseFormat,
    },
    stream::{ChatStream, ModelOutput},
    tools::{ToolChoice, ToolFunction, ToolMode, ToolSet},
    warnings::WarningLog,
};
