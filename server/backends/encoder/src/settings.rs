//! The settings that say how to load a model. They come from its `model.json`, and from its
//! config's `parameters`, which take precedence.

use std::path::Path;

use despina_core::config::{ConfigDraft, read_settings};
use despina_models::Quantization;
use despina_placement::EngineChoice;
use despina_tensor::Result;
use despina_text::{Fields, mismatch};

use crate::pooling::Pooling;

/// The limit on `max_num_batched_tokens`.
const MAX_BATCH_TOKENS: usize = 65_536;

/// One model's settings. Each field has the name of its key, and is `None` if that key is not set.
pub struct EncoderSettings {
    /// The folder or the hub id of the model's files. By default they are in the version folder.
    pub model: Option<String>,
    /// The branch, tag or commit of a model on the hub.
    pub revision: Option<String>,
    /// The path of an ONNX export among the model's files, to use in place of its safetensors.
    pub onnx_file: Option<String>,
    pub engine: Option<EngineChoice>,
    /// The pooling mode to use in place of the model's own.
    pub pooling: Option<Pooling>,
    /// Whether to scale each embedding to a length of 1, whatever the model's files say.
    pub normalize: Option<bool>,
    /// The format that safetensors weights are converted to as they load.
    pub quantize: Option<Quantization>,
    /// The most tokens in one input.
    pub max_model_len: Option<usize>,
    /// The most tokens in one batch, unless a single input is longer.
    pub max_num_batched_tokens: Option<usize>,
}

impl EncoderSettings {
    /// Reads a model's settings. The config's `default_model_filename` names the settings file if
    /// it ends in `.json`, and otherwise is the default for `onnx_file`.
    pub fn for_model(draft: &mut ConfigDraft, version_folder: &Path) -> Result<Self> {
        let file_name = draft.config.default_model_filename.clone();
        let names_settings = file_name.ends_with(".json");
        let settings_file = if names_settings { &file_name } else { "model.json" };
        let mut settings = read_settings(draft, version_folder, settings_file, Self::read)?;
        if settings.onnx_file.is_none() && !names_settings && !file_name.is_empty() {
            settings.onnx_file = Some(file_name);
        }
        Ok(settings)
    }

    fn read(fields: &mut Fields) -> Result<Self> {
        let pooling = fields.text("pooling")?.map(parse_pooling);
        let quantize = match fields.text("quantize")?.map(|name| name.to_lowercase()).as_deref() {
            None | Some("none") => None,
            Some("q8_0") => Some(Quantization::Q8_0),
            Some(other) => return Err(mismatch("quantize", "q8_0 or none", &other.into())),
        };
        let engine = match fields.text("engine")? {
            None => None,
            Some(name) => match EngineChoice::parse(&name) {
                Ok(EngineChoice::LlamaCpp) | Err(_) => {
                    return Err(mismatch("engine", "auto, cuda, cpu or native", &name.into()));
                }
                Ok(engine) => Some(engine),
            },
        };
        Ok(Self {
            engine,
            model: fields.text("model")?,
            revision: fields.text("revision")?,
            onnx_file: fields.text("onnx_file")?,
            pooling: pooling.transpose()?,
            normalize: fields.flag("normalize")?,
            quantize,
            max_model_len: fields.count("max_model_len", 2..=usize::MAX)?,
            max_num_batched_tokens: fields.count("max_num_batched_tokens", 1..=MAX_BATCH_TOKENS)?,
        })
    }
}

fn parse_pooling(name: String) -> Result<Pooling> {
    Pooling::from_name(&name)
        .ok_or_else(|| mismatch("pooling", Pooling::valid_names(), &name.into()))
}
