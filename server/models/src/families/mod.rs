//! The families of decoders, one file each. `docs/guides/model-family.md` says how to add one.

mod blocks;
mod deepseek_v3;
mod family;
mod gemma2;
mod gemma3;
mod gemma4;
mod glm4_moe;
mod gpt_oss;
mod granite;
mod lfm2;
mod llama;
mod ministral3;
mod mistral;
mod mixtral;
mod phi3;
mod qwen2;
mod qwen3;
mod qwen3_5;
mod qwen3_moe;
mod qwen3_next;
mod smollm3;
#[cfg(test)]
mod tests;
mod wrapper;

use std::{borrow::Borrow, fmt::Display};

use despina_tensor::{Error, Quoted, Result};

pub use self::family::TextModel;
use self::{family::Family, wrapper::Wrapper};
use crate::{Metadata, ModelSpec, config::WeightLayout, encoder::EncoderSpec, files::Tensors};

/// Of several families with one GGUF architecture, the first reads the GGUF files.
const FAMILIES: &[&Family] = &[
    &llama::LLAMA,
    &mistral::MISTRAL,
    &mistral::MINISTRAL,
    &ministral3::MINISTRAL3,
    &mixtral::MIXTRAL,
    &qwen2::QWEN2,
    &qwen3::QWEN3,
    &qwen3_moe::QWEN3_MOE,
    &qwen3_next::QWEN3_NEXT,
    &qwen3_5::QWEN3_5_TEXT,
    &qwen3_5::QWEN3_5_MOE_TEXT,
    &gemma2::GEMMA2,
    &gemma3::GEMMA3_TEXT,
    &gemma4::GEMMA4_TEXT,
    &gpt_oss::GPT_OSS,
    &deepseek_v3::DEEPSEEK_V3,
    &deepseek_v3::KIMI_K2,
    &glm4_moe::GLM4_MOE,
    &glm4_moe::GLM4_MOE_LITE,
    &granite::GRANITE,
    &granite::GRANITE_MOE,
    &lfm2::LFM2,
    &phi3::PHI3,
    &smollm3::SMOLLM3,
];

const WRAPPERS: &[&Wrapper] = &[
    &ministral3::MISTRAL3,
    &qwen3_5::QWEN3_5,
    &qwen3_5::QWEN3_5_MOE,
    &gemma3::GEMMA3,
    &gemma4::GEMMA4,
];

impl ModelSpec {
    /// Builds the spec from the text of a config.json, which is UTF-8 with no byte-order mark. It
    /// needs no weights, so a model that we cannot run is refused before they are downloaded.
    pub fn from_config(json: &[u8]) -> Result<Self> {
        Ok(describe_folder(json, None)?.spec)
    }
}

/// Builds the spec from the text of a config.json. Where checkpoints of one family differ in their
/// names or layouts, the spec has those of `tensors`.
pub fn describe_folder(json: &[u8], tensors: Option<&Tensors>) -> Result<TextModel> {
    let keys = Metadata::from_json(json)?;
    let model_type = supported_model_type(&keys)?;
    let layout = WeightLayout::of_folder(tensors);
    let spec = match WRAPPERS.iter().find(|wrapper| wrapper.model_type == model_type) {
        Some(wrapper) => wrapper.spec_from_config(&keys, &layout)?,
        None => find_by_type(model_type)?.spec_from_config(keys, &layout)?,
    };
    Ok(TextModel { spec, discarded_prefixes: layout.discarded_prefixes() })
}

pub fn find_for_gguf(metadata: &Metadata) -> Result<&'static Family> {
    let architecture: String = metadata.require("general.architecture")?;
    let found = FAMILIES.iter().find(|family| family.gguf_architecture == architecture);
    found.copied().ok_or_else(|| {
        let mut supported: Vec<_> =
            FAMILIES.iter().map(|family| family.gguf_architecture).collect();
        supported.sort_unstable();
        supported.dedup();
        unsupported(Quoted(&architecture), &supported)
    })
}

fn find_by_type(model_type: &str) -> Result<&'static Family> {
    let found = FAMILIES.iter().find(|family| family.model_type == model_type);
    found.copied().ok_or_else(|| unsupported_type(Quoted(model_type)))
}

/// As in `transformers`, `model_type` decides the arithmetic. The class in `architectures` tells
/// whether the model generates text.
fn supported_model_type(keys: &Metadata) -> Result<&'static str> {
    let model_type: String = keys.get("model_type")?.unwrap_or_default();
    let classes: Vec<String> = keys.get("architectures")?.unwrap_or_default();
    if EncoderSpec::supports(&model_type) {
        return Err(Error::unsupported(format!(
            "{} is an encoder, which generates no text; it needs backend \"encoder\"",
            Quoted(&model_type)
        )));
    }
    let by_type = types_and_classes().find(|(known, _)| *known == model_type);
    let Some(class) = classes.first() else {
        return by_type.map(|(name, _)| name).ok_or_else(|| unsupported_type(Quoted(&model_type)));
    };
    let by_class = types_and_classes().find(|(_, known)| known.eq_ignore_ascii_case(class));
    let found = if model_type.is_empty() { by_class } else { by_class.and(by_type) };
    let refusal = || unsupported_type(format_args!("{} ({})", Quoted(&model_type), Quoted(class)));
    found.map(|(name, _)| name).ok_or_else(refusal)
}

fn types_and_classes() -> impl Iterator<Item = (&'static str, &'static str)> {
    let families = FAMILIES.iter().map(|family| (family.model_type, family.class));
    families.chain(WRAPPERS.iter().map(|wrapper| (wrapper.model_type, wrapper.class)))
}

fn unsupported_type(given: impl Display) -> Error {
    let supported =
        types_and_classes().map(|(model_type, class)| format!("{model_type} ({class})"));
    unsupported(given, &supported.collect::<Vec<_>>())
}

fn unsupported(given: impl Display, supported: &[impl Borrow<str>]) -> Error {
    Error::unsupported(format!("architecture {given} is not supported"))
        .with_advice(format_args!("those that work are {}", supported.join(", ")))
}
