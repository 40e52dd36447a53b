//! A model's [`Language`] or [`Encoding`] as bytes, for a process that has none of its files.

use std::{any::Any, sync::Arc};

use despina_core::Model;
use despina_tensor::{Error, Result};
use serde::{Deserialize, Serialize};

use crate::{Encoding, Language, Sampling, Templates, Token, Tokenizer, encoding::Purpose};

/// All that two processes must agree on in order to answer alike, but for the tokenizer.
#[derive(Clone, Serialize, Deserialize)]
enum Rules {
    Language {
        templates: Templates,
        end_tokens: Vec<Token>,
        defaults: Box<Sampling>,
        default_max_tokens: Option<usize>,
    },
    Encoding {
        purpose: Purpose,
        dimensions: usize,
        is_normalized: bool,
        lowercases: bool,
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
    /// The part of `traits` that bears on an answer.
    pub rules: Vec<u8>,
    pub context: usize,
}

pub struct Unpacked {
    tokenizer: Tokenizer,
    traits: Traits,
}

/// `None` for a model that has neither.
pub fn pack(model: &Model) -> Result<Option<Packed>> {
    let (language, encoding) = (model.attachment::<Language>(), model.attachment::<Encoding>());
    let (rules, tokenizer, vocabulary, context, aliases) = match (&language, &encoding) {
        (Some(it), _) => {
            let rules = Rules::Language {
                templates: it.templates.clone(),
                end_tokens: it.end_tokens.clone(),
                defaults: Box::new(it.defaults.clone()),
                default_max_tokens: it.default_max_tokens,
            };
            (rules, &it.tokenizer, it.vocabulary, it.context, it.aliases.clone())
        }
        (_, Some(it)) => {
            let Encoding { purpose, dimensions, is_normalized, lowercases, .. } = **it;
            let prompt = it.prompt.clone();
            let rules = Rules::Encoding { purpose, dimensions, is_normalized, lowercases, prompt };
            (rules, &it.tokenizer, it.vocabulary, it.context, it.aliases.clone())
        }
        _ => return Ok(None),
    };
    const PLAIN: &str = "it is plain data";
    Ok(Some(Packed {
        tokenizer: tokenizer.to_json()?,
        rules: serde_json::to_vec(&(&rules, vocabulary)).expect(PLAIN),
        traits: serde_json::to_vec(&Traits { rules, vocabulary, aliases }).expect(PLAIN),
        context,
    }))
}

impl Unpacked {
    pub fn read(tokenizer: &[u8], traits: &[u8]) -> Result<Self> {
        let traits = serde_json::from_slice(traits).map_err(|error| {
            Error::unsupported(format!("{error}; run the same release on every member"))
        })?;
        Ok(Self { tokenizer: Tokenizer::from_json(tokenizer)?, traits })
    }

    pub fn attachment(&self, context: usize) -> Arc<dyn Any + Send + Sync> {
        let (tokenizer, vocabulary) = (self.tokenizer.clone(), self.traits.vocabulary);
        let aliases = self.traits.aliases.clone();
        match self.traits.rules.clone() {
            Rules::Language { templates, end_tokens, defaults, default_max_tokens } => {
                Arc::new(Language {
                    tokenizer,
                    templates,
                    context,
                    vocabulary,
                    end_tokens,
                    defaults: *defaults,
                    default_max_tokens,
                    aliases,
                    grammars: Default::default(),
                })
            }
            Rules::Encoding { purpose, dimensions, is_normalized, lowercases, prompt } => {
                Arc::new(Encoding {
                    tokenizer,
                    purpose,
                    dimensions,
                    is_normalized,
                    context,
                    vocabulary,
                    lowercases,
                    prompt,
                    aliases,
                })
            }
        }
    }
}
