//! The text handling that language models and encoders share with the frontends: tokenizers, chat
//! templates, grammars and the options of a request.
//!
//! This crate must never know an engine or a wire protocol.

mod answer_size;
pub mod companion_files;
pub mod constraint;
mod constraint_limits;
pub mod encoding;
mod field_values;
mod fields;
mod files;
pub mod grammar;
mod identity;
mod interface;
pub mod json;
mod language;
mod sampling;
mod scores;
pub mod serialization;
pub mod template;
mod token;
mod tokenizer;

pub use self::{
    answer_size::{check_echo_bytes, check_logprob_count},
    constraint::Constraint,
    encoding::Encoding,
    field_values::mismatch,
    fields::Fields,
    files::{ConfiguredTokenizer, LanguageParts, load_tokenizer, stated_sizes, unknown_keys},
    grammar::{Compilation, Grammar, GrammarMatcher, ModelGrammars},
    identity::ModelIdentity,
    interface::TextInterface,
    language::{FieldNames, Language, MAX_TEXT_BYTES},
    sampling::SamplingParams,
    scores::TokenLogprobs,
    template::Templates,
    token::Token,
    tokenizer::{Escaper, ExternalTokenizer, GgufVocabulary, TokenType, Tokenizer},
};
