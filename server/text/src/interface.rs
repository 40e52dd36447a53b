//! The two ways in which a model can be called with text.

use std::sync::Arc;

use crate::{Encoding, Language};

/// What a frontend needs in order to turn text into a model's inputs, and its outputs into text.
#[derive(Clone)]
pub enum TextInterface {
    /// The model generates text.
    Language(Arc<Language>),
    /// The model embeds or scores text.
    Encoding(Arc<Encoding>),
}

impl TextInterface {
    pub fn language(&self) -> Option<&Arc<Language>> {
        match self {
            Self::Language(language) => Some(language),
            Self::Encoding(_) => None,
        }
    }

    pub fn encoding(&self) -> Option<&Arc<Encoding>> {
        match self {
            Self::Encoding(encoding) => Some(encoding),
            Self::Language(_) => None,
        }
    }

    /// Returns the most tokens that the model can have in one sequence.
    pub fn context(&self) -> usize {
        match self {
            Self::Language(language) => language.context,
            Self::Encoding(encoding) => encoding.context,
        }
    }

    /// Returns the model's other names, such as its hub id.
    pub fn aliases(&self) -> &[String] {
        match self {
            Self::Language(language) => &language.aliases,
            Self::Encoding(encoding) => &encoding.aliases,
        }
    }
}
