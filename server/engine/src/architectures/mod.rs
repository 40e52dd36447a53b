//! How each family of models differs from the plain decoder. To add one, write its file and list it.
//!
//! Biases need no entry: a projection has one if the weights do.

mod llama;
mod mistral;
mod qwen2;
mod qwen3;

use despina_tensor::{Error, Quoted, Result};

use crate::{Metadata, shape::Config};

const ALL: [&Architecture; 4] = [&llama::LLAMA, &mistral::MISTRAL, &qwen2::QWEN2, &qwen3::QWEN3];

pub struct Architecture {
    /// `model_type` in config.json.
    pub name: &'static str,
    /// The class that generates text, as `architectures` names it.
    pub class: &'static str,
    /// `general.architecture`.
    pub gguf_name: &'static str,
    /// Whether GGUF reorders the query and key weights so that neighbours rotate together.
    pub gguf_interleaves: bool,
    /// Whether each head's query and key are normalised.
    pub normalizes_heads: bool,
    /// How many tokens a layer sees, its own included, if not all.
    pub window: fn(&Config, usize) -> Option<usize>,
}

pub fn of_config(model_type: &str, classes: &[String]) -> Result<&'static Architecture> {
    if crate::EncoderShape::knows(model_type) {
        return Err(Error::unsupported(format!(
            "{} is an encoder, which generates no text; it needs backend \"encoder\"",
            Quoted(model_type)
        )));
    }
    let fits = |known: &&Architecture| match classes.first() {
        Some(class) => known.class.eq_ignore_ascii_case(class),
        None => known.name == model_type,
    };
    ALL.into_iter().find(fits).ok_or_else(|| match classes.first() {
        Some(class) => unsupported(format!("{} ({})", Quoted(model_type), Quoted(class))),
        None => unsupported(Quoted(model_type).to_string()),
    })
}

pub fn of_gguf(metadata: &Metadata) -> Result<&'static Architecture> {
    let name: String = metadata.require("general.architecture")?;
    let found = ALL.into_iter().find(|known| known.gguf_name == name);
    found.ok_or_else(|| unsupported(Quoted(&name).to_string()))
}

fn unsupported(given: String) -> Error {
    let supported = ALL.map(|known| format!("{} ({})", known.name, known.class)).join(", ");
    Error::unsupported(format!(
        "architecture {given} is not supported; those that work are {supported}"
    ))
}
