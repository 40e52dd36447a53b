//! Serialises a model's [`Language`] or [`Encoding`] for a process that has none of its files.
//!
//! A cluster's worker publishes these bytes, and a gateway builds its proxy model from them. The
//! names and the order of the serialised fields are thus a wire format, and go into [`identity`].

use std::sync::Arc;

use despina_tensor::{Error, Result};
use serde::{Deserialize, Serialize};

use crate::{
    Encoding, Language, SamplingParams, Templates, TextInterface, Token, Tokenizer,
    encoding::{EncoderPurpose, Similarity},
    identity::ModelIdentity,
};

const IS_PLAIN_DATA: &str = "it is plain data";

/// Returns a digest of all that decides the answers of a language model or an encoder. Two workers
/// may take each other's requests only if their digests are equal.
pub fn identity(text: &TextInterface) -> [u8; 32] {
    let InterfaceSummary { settings, tokenizer, computation, .. } = InterfaceSummary::new(text);
    let rules = serde_json::to_vec(&(settings.rules, settings.vocabulary, computation))
        .expect(IS_PLAIN_DATA);
    // A tokenizer that only llama.cpp has is a part of the GGUF file, which `computation` covers.
    let tokenizer = tokenizer.to_json().unwrap_or_default();
    ModelIdentity::of("text").with(&rules).with(&tokenizer).0
}

/// The settings that two workers must agree on in order to answer alike. The fields are those of
/// [`Language`] and [`Encoding`].
#[derive(Clone, Serialize, Deserialize)]
enum AnswerSettings {
    Language {
        templates: Templates,
        end_tokens: Vec<Token>,
        defaults: Box<SamplingParams>,
        default_max_tokens: Option<usize>,
        takes_token_ids: bool,
        long_rope_after: Option<usize>,
    },
    Encoding {
        purpose: EncoderPurpose,
        dimensions: usize,
        is_normalized: bool,
        similarity: Similarity,
        truncates_left: bool,
        has_segments: bool,
        /// An encoder's context length decides where a text is cut, and so changes its answers.
        context: usize,
        prompt: String,
    },
}

/// All that is serialised about a model besides its tokenizer.
#[derive(Serialize, Deserialize)]
struct TextSettings {
    rules: AnswerSettings,
    vocabulary: usize,
    aliases: Vec<String>,
}

/// A serialised [`TextInterface`].
#[derive(Default)]
pub struct PackedInterface {
    /// The content of a tokenizer.json.
    pub tokenizer: Vec<u8>,
    /// The model's other settings, as JSON.
    pub traits: Vec<u8>,
    /// The context length, which is kept apart because it may differ between workers.
    pub context: usize,
}

/// A parsed [`PackedInterface`], which lacks only a context length to be a [`TextInterface`] again.
pub struct UnpackedInterface {
    tokenizer: Tokenizer,
    settings: TextSettings,
}

/// What a [`Language`] and an [`Encoding`] have in common.
struct InterfaceSummary {
    settings: TextSettings,
    tokenizer: Tokenizer,
    context: usize,
    /// The hash of the backend's engine and weights.
    computation: Option<ModelIdentity>,
}

impl InterfaceSummary {
    fn new(text: &TextInterface) -> Self {
        match text {
            TextInterface::Language(language) => Self::from_language(language),
            TextInterface::Encoding(encoding) => Self::from_encoding(encoding),
        }
    }

    fn from_language(language: &Language) -> Self {
        let rules = AnswerSettings::Language {
            templates: language.templates.clone(),
            end_tokens: language.end_tokens.clone(),
            defaults: Box::new(language.defaults.clone()),
            default_max_tokens: language.default_max_tokens,
            takes_token_ids: language.takes_token_ids,
            long_rope_after: language.long_rope_after,
        };
        Self {
            settings: TextSettings {
                rules,
                vocabulary: language.vocabulary,
                aliases: language.aliases.clone(),
            },
            tokenizer: language.tokenizer.clone(),
            context: language.context,
            computation: language.identity,
        }
    }

    fn from_encoding(encoding: &Encoding) -> Self {
        let rules = AnswerSettings::Encoding {
            purpose: encoding.purpose,
            dimensions: encoding.dimensions,
            is_normalized: encoding.is_normalized,
            similarity: encoding.similarity,
            truncates_left: encoding.truncates_left,
            has_segments: encoding.has_segments,
            context: encoding.context,
            prompt: encoding.prompt.clone(),
        };
        Self {
            settings: TextSettings {
                rules,
                vocabulary: encoding.vocabulary,
                aliases: encoding.aliases.clone(),
            },
            tokenizer: encoding.tokenizer.clone(),
            context: encoding.context,
            computation: encoding.identity,
        }
    }
}

/// Serialises a text interface. This fails for a tokenizer that only llama.cpp has.
pub fn pack(text: &TextInterface) -> Result<PackedInterface> {
    let InterfaceSummary { settings, tokenizer, context, .. } = InterfaceSummary::new(text);
    let traits = serde_json::to_vec(&settings).expect(IS_PLAIN_DATA);
    Ok(PackedInterface { tokenizer: tokenizer.to_json()?, traits, context })
}

impl UnpackedInterface {
    /// Parses the two fields of a [`PackedInterface`] that have these names.
    pub fn read(tokenizer: &[u8], traits: &[u8]) -> Result<Self> {
        let settings = serde_json::from_slice(traits).map_err(|error| {
            Error::unsupported(format!("{error}; run the same release on every member"))
        })?;
        Ok(Self { tokenizer: Tokenizer::from_json(tokenizer)?, settings })
    }

    /// Builds the text interface of a proxy model with this context length.
    pub fn interface(&self, context: usize) -> TextInterface {
        let tokenizer = self.tokenizer.clone();
        let vocabulary = self.settings.vocabulary;
        let aliases = self.settings.aliases.clone();
        match self.settings.rules.clone() {
            AnswerSettings::Language {
                templates,
                end_tokens,
                defaults,
                default_max_tokens,
                takes_token_ids,
                long_rope_after,
            } => TextInterface::Language(Arc::new(Language {
                tokenizer,
                templates,
                context,
                vocabulary,
                end_tokens,
                defaults: *defaults,
                default_max_tokens,
                aliases,
                grammars: Default::default(),
                takes_token_ids,
                long_rope_after,
                identity: None,
            })),
            AnswerSettings::Encoding {
                purpose,
                dimensions,
                is_normalized,
                similarity,
                truncates_left,
                has_segments,
                prompt,
                ..
            } => TextInterface::Encoding(Arc::new(Encoding {
                tokenizer,
                purpose,
                dimensions,
                is_normalized,
                context,
                vocabulary,
                similarity,
                truncates_left,
                has_segments,
                prompt,
                aliases,
                identity: None,
            })),
        }
    }
}
