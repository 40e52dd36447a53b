//! How to load a model: from its `model.json`, and over that its config's `parameters`.

use std::path::Path;

use despina_core::config::Draft;
use despina_core::config::read_settings;
use despina_models::Quantization;
use despina_tensor::Result;
use despina_text::Fields;
use despina_text::mismatch;

use crate::pooling::Pooling;

const MAX_STEP_TOKENS: usize = 65_536;

pub struct Settings {
    /// A source. Without one, the files are in the version folder.
    pub model: Option<String>,
    pub revision: Option<String>,
    /// The path of an ONNX file in the source, to use in place of its safetensors.
    pub onnx_file: Option<String>,
    pub pooling: Option<Pooling>,
    pub normalize: Option<bool>,
    pub quantize: Option<Quantization>,
    pub max_model_len: Option<usize>,
    pub max_num_batched_tokens: Option<usize>,
}

impl Settings {
    pub fn for_model(draft: &mut Draft, version_folder: &Path) -> Result<Self> {
        let name = draft.config.default_model_filename.clone();
        let is_graph = !name.is_empty() && !name.ends_with(".json");
        let file = if name.ends_with(".json") { &name } else { "model.json" };
        let settings = read_settings(draft, version_folder, file, Self::read)?;
        Ok(Self { onnx_file: settings.onnx_file.or(is_graph.then_some(name)), ..settings })
    }

    fn read(fields: &mut Fields) -> Result<Self> {
        let pooling = fields.text("pooling")?.map(|name| {
            Pooling::named(&name).ok_or_else(|| mismatch("pooling", Pooling::names(), &name.into()))
        });
        let quantize = match fields.text("quantize")?.map(|name| name.to_lowercase()).as_deref() {
            None | Some("none") => None,
            Some("q8_0") => Some(Quantization::Q8_0),
            Some(other) => return Err(mismatch("quantize", "q8_0 or none", &other.into())),
        };
        Ok(Self {
            model: fields.text("model")?,
            revision: fields.text("revision")?,
            onnx_file: fields.text("onnx_file")?,
            pooling: pooling.transpose()?,
            normalize: fields.flag("normalize")?,
            quantize,
            max_model_len: fields.count("max_model_len", 2..=usize::MAX)?,
            max_num_batched_tokens: fields.count("max_num_batched_tokens", 1..=MAX_STEP_TOKENS)?,
        })
    }
}
