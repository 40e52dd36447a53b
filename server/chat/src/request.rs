//! The typed requests that a frontend's codec builds.

use despina_text::{Constraint, FieldNames, SamplingParams, Token};

use crate::{Conversation, ToolSet};

/// The sampling options that a model may have its own defaults for.
pub const OPTIONS_WITH_MODEL_DEFAULTS: [&str; 5] =
    ["temperature", "top_p", "top_k", "min_p", "repetition_penalty"];

/// A request for the assistant's next turn in a conversation.
pub struct ChatRequest {
    pub conversation: Conversation,
    /// The tools that the model may call in its answer.
    pub tools: ToolSet,
    pub options: GenerationOptions,
}

/// A request to continue one or more prompts, which go through no chat template.
pub struct CompletionRequest {
    pub prompts: Vec<CompletionPrompt>,
    /// Whether each choice begins with its prompt.
    pub echo: bool,
    /// The protocol's limit on an answer, for a request that sets no `max_tokens`.
    pub default_max_tokens: Option<usize>,
    pub options: GenerationOptions,
}

/// A prompt that the model gets as it is. Unlike a chat message, it may hold control tokens.
pub enum CompletionPrompt {
    Text(String),
    Tokens(Vec<Token>),
}

/// The options that chats and completions have in common.
pub struct GenerationOptions {
    /// The sampling parameters. Their `constraint` is ignored in favour of `response_format`.
    pub sampling: SamplingParams,
    /// Those of [`OPTIONS_WITH_MODEL_DEFAULTS`] that the caller left out. They are not sent to the
    /// model, since only the server that runs the model is sure to know its defaults.
    pub unset_options: Vec<&'static str>,
    pub response_format: Option<ResponseFormat>,
    /// Whether the tokenizer adds its own special tokens, such as BOS, to the prompt.
    pub add_special_tokens: bool,
    /// Whether the model sends its tokens as it generates them, rather than all at the end.
    pub stream: bool,
    /// The caller's names for the prompt and the limit on the answer, which errors use.
    pub field_names: FieldNames<'static>,
}

/// A form that the answer must have, such as a JSON schema.
pub struct ResponseFormat {
    pub constraint: Constraint,
    /// The path of the constraint in the caller's request, which errors use.
    pub field: String,
}
