//! A model's [`Language`] or [`Encoding`] as bytes, for a process that has none of its files.

use std::{fs::File, path::Path, sync::Arc};

use despina_base::text_file::unreadable;
use despina_tensor::{Error, Result};
use serde::{Deserialize, Serialize};

use crate::{
    Encoding, Language, Sampling, Templates, TextInterface, Token, Tokenizer,
    encoding::{Purpose, Similarity},
};

const PLAIN: &str = "it is plain data";

/// A hash of what a backend computes with: its engine, its settings and every byte of its weights.
/// No path or time goes into it.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity(pub [u8; 32]);

impl Identity {
    pub fn of(engine: &str) -> Self {
        Self([0; 32]).with(engine.as_bytes())
    }

    pub fn with(self, bytes: &[u8]) -> Self {
        Self(blake3::keyed_hash(&self.0, bytes).into())
    }

    /// Adds the whole content of a file.
    pub fn with_file(self, path: &Path) -> Result<Self> {
        let mut hasher = blake3::Hasher::new_keyed(&self.0);
        let read = File::open(path).and_then(|file| hasher.update_reader(file).map(drop));
        read.map_err(|error| unreadable(path, &error))?;
        Ok(Self(hasher.finalize().into()))
    }
}

/// A digest of all that decides the answers of a language model or an encoder. Two processes may
/// stand in for each other only if theirs are equal.
pub fn identity(text: &TextInterface) -> [u8; 32] {
    let Summary { traits, tokenizer, computation, .. } = Summary::of(text);
    let rules = serde_json::to_vec(&(traits.rules, traits.vocabulary, computation)).expect(PLAIN);
    // A tokenizer that only llama.cpp has is a part of the GGUF file, which `computation` covers.
    let tokenizer = tokenizer.to_json().unwrap_or_default();
    Identity::of("text").with(&rules).with(&tokenizer).0
}

/// All that two processes must agree on in order to answer alike, but for the tokenizer.
#[derive(Clone, Serialize, Deserialize)]
enum Rules {
    Language {
        templates: Templates,
        end_tokens: Vec<Token>,
        defaults: Box<Sampling>,
        default_max_tokens: Option<usize>,
        takes_token_ids: bool,
    },
    Encoding {
        purpose: Purpose,
        dimensions: usize,
        is_normalized: bool,
        similarity: Similarity,
        truncates_left: bool,
        has_segments: bool,
        /// It decides where a text is cut.
        context: usize,
        prompt: String,
    },
}

#[derive(Serialize, Deserialize)]
struct Traits {
    rules: Rules,
    vocabulary: usize,
    aliases: Vec<String>,
}

#[derive(Default)]
pub struct Packed {
    pub tokenizer: Vec<u8>,
    pub traits: Vec<u8>,
    pub context: usize,
}

pub struct Unpacked {
    tokenizer: Tokenizer,
    traits: Traits,
}

/// What a [`Language`] and an [`Encoding`] have in common.
struct Summary {
    traits: Traits,
    tokenizer: Tokenizer,
    context: usize,
    computation: Option<Identity>,
}

impl Summary {
    fn of(text: &TextInterface) -> Self {
        match text {
            TextInterface::Language(language) => Self::of_language(language),
            TextInterface::Encoding(encoding) => Self::of_encoding(encoding),
        }
    }

    fn of_language(language: &Language) -> Self {
        let rules = Rules::Language {
            templates: language.templates.clone(),
            end_tokens: language.end_tokens.clone(),
            defaults: Box::new(language.defaults.clone()),
            default_max_tokens: language.default_max_tokens,
            takes_token_ids: language.takes_token_ids,
        };
        Self {
            traits: Traits {
                rules,
                vocabulary: language.vocabulary,
                aliases: language.aliases.clone(),
            },
            tokenizer: language.tokenizer.clone(),
            context: language.context,
            computation: language.identity,
        }
    }

    fn of_encoding(encoding: &Encoding) -> Self {
        let rules = Rules::Encoding {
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
            traits: Traits {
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

pub fn pack(text: &TextInterface) -> Result<Packed> {
    let Summary { traits, tokenizer, context, .. } = Summary::of(text);
    let traits = serde_json::to_vec(&traits).expect(PLAIN);
    Ok(Packed { tokenizer: tokenizer.to_json()?, traits, context })
}

impl Unpacked {
    pub fn read(tokenizer: &[u8], traits: &[u8]) -> Result<Self> {
        let traits = serde_json::from_slice(traits).map_err(|error| {
            Error::unsupported(format!("{error}; run the same release on every member"))
        })?;
        Ok(Self { tokenizer: Tokenizer::from_json(tokenizer)?, traits })
    }

    pub fn interface(&self, context: usize) -> TextInterface {
        let (tokenizer, vocabulary) = (self.tokenizer.clone(), self.traits.vocabulary);
        let aliases = self.traits.aliases.clone();
        match self.traits.rules.clone() {
            Rules::Language {
                templates,
                end_tokens,
                defaults,
                default_max_tokens,
                takes_token_ids,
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
                identity: None,
            })),
            Rules::Encoding {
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
