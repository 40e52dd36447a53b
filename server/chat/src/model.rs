//! The language model that a request is for.

use std::sync::Arc;

use despina_core::Model;
use despina_text::Language;

/// A model that generates text, with its tokenizer and templates.
pub struct ChatModel {
    pub model: Arc<Model>,
    pub language: Arc<Language>,
    /// The model's name as the request spelt it, which may be an alias.
    pub name: String,
}
