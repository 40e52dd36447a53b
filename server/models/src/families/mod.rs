//! The families of decoders, one file each. `docs/guides/model-family.md` says how to add one.

mod family;
mod granite;
mod llama;
mod mistral;
mod phi3;
mod qwen2;
mod qwen3;
mod smollm3;

use despina_tensor::{Error, Quoted, Result};

use self::family::Family;
use crate::{Metadata, ModelSpec, encoder::EncoderSpec};

/// Of several families with one GGUF architecture, the first reads the GGUF files.
const FAMILIES: &[&Family] = &[
    &llama::LLAMA,
    &mistral::MISTRAL,
    &mistral::MINISTRAL,
    &qwen2::QWEN2,
    &qwen3::QWEN3,
    &granite::GRANITE,
    &phi3::PHI3,
    &smollm3::SMOLLM3,
];

impl ModelSpec {
    /// Builds the spec from the text of a config.json, which is UTF-8 with no byte-order mark. It
    /// needs no weights, so a model that we cannot run is refused before they are downloaded.
    pub fn from_config(json: &[u8]) -> Result<Self> {
        let keys = Metadata::from_json(json)?;
        find_for_config(&keys)?.spec_from_config(keys)
    }
}

pub fn find_for_gguf(metadata: &Metadata) -> Result<&'static Family> {
    let architecture: String = metadata.require("general.architecture")?;
    find(|family| family.gguf_architecture == architecture)
        .ok_or_else(|| unsupported(Quoted(&architecture).to_string()))
}

/// As in `transformers`, `model_type` decides the arithmetic. The class in `architectures` tells
/// whether the model generates text.
fn find_for_config(keys: &Metadata) -> Result<&'static Family> {
    let model_type: String = keys.get("model_type")?.unwrap_or_default();
    let classes: Vec<String> = keys.get("architectures")?.unwrap_or_default();
    if EncoderSpec::supports(&model_type) {
        return Err(Error::unsupported(format!(
            "{} is an encoder, which generates no text; it needs backend \"encoder\"",
            Quoted(&model_type)
        )));
    }
    let by_type = find(|family| family.model_type == model_type);
    let Some(class) = classes.first() else {
        return by_type.ok_or_else(|| unsupported(Quoted(&model_type).to_string()));
    };
    let by_class = find(|family| family.class.eq_ignore_ascii_case(class));
    let found = if model_type.is_empty() { by_class } else { by_class.and(by_type) };
    found.ok_or_else(|| unsupported(format!("{} ({})", Quoted(&model_type), Quoted(class))))
}

fn find(matches: impl Fn(&Family) -> bool) -> Option<&'static Family> {
    FAMILIES.iter().copied().find(|family| matches(family))
}

fn unsupported(given: String) -> Error {
    let supported: Vec<_> =
        FAMILIES.iter().map(|family| format!("{} ({})", family.model_type, family.class)).collect();
    Error::unsupported(format!("architecture {given} is not supported"))
        .with_advice(format_args!("those that work are {}", supported.join(", ")))
}
