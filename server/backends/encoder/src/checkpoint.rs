//! Chooses and checks the files of a model's transformer: safetensors, or an ONNX export.

use std::path::PathBuf;

use despina_base::text_file;
use despina_cpu::CpuEncoder;
use despina_engine::check_weights_fit;
use despina_models::{
    Quantization,
    encoder::{EncoderCheckpoint, EncoderSpec},
    shard_names,
};
use despina_onnx::{OnnxBackend, OnnxExport};
use despina_tensor::{Error, Result};
use despina_text::ModelIdentity;
use serde_json::Value;

use crate::{files::EncoderFiles, onnx::OnnxTransformer, settings::EncoderSettings};

/// Where an export is looked for, if the settings name none.
const DEFAULT_ONNX_PATHS: [&str; 2] = ["model.onnx", "onnx/model.onnx"];

/// A transformer whose files have been checked, and that no engine has loaded yet.
pub enum TransformerCheckpoint {
    /// Safetensors, which our own engine runs.
    Native(Box<EncoderCheckpoint>),
    Onnx(Box<OnnxTransformer>),
}

impl TransformerCheckpoint {
    /// Opens the export that the settings name. If they name none, opens the safetensors if our
    /// engine can run them, and otherwise an export in a usual place.
    ///
    /// `config` is the model's config.json. `has_pooling` says whether its files or its settings
    /// name a pooling mode, in which case its hidden states are wanted whatever head it has.
    pub fn open(
        files: &mut EncoderFiles,
        settings: &EncoderSettings,
        config: &Value,
        onnx: &OnnxBackend,
        has_pooling: bool,
    ) -> Result<Self> {
        if let Some(path) = &settings.onnx_file {
            return Self::open_onnx(files, path, config, onnx, has_pooling);
        }
        let config_error = match EncoderSpec::from_config(config) {
            Ok(spec) => {
                if let Some(file) = fetch_safetensors(files)?
                    && let Some(folder) = file.parent()
                {
                    let mut checkpoint = EncoderCheckpoint::open(folder, spec)?;
                    if has_pooling {
                        checkpoint.ignore_head();
                    }
                    return Ok(Self::Native(Box::new(checkpoint)));
                }
                None
            }
            Err(_) if config.is_null() => None,
            Err(error) => Some(error.context("config.json")),
        };
        for path in DEFAULT_ONNX_PATHS {
            if files.fetch(path)?.is_some() {
                return Self::open_onnx(files, path, config, onnx, has_pooling);
            }
        }

        // There is no export either, so the error says why the safetensors could not be used.
        if let Some(error) = config_error {
            return Err(error);
        }
        let advice = "an encoder needs it and config.json, or else model.onnx";
        files.require("model.safetensors", advice)?;
        Err(Error::invalid("config.json does not exist; save the model with save_pretrained"))
    }

    fn open_onnx(
        files: &mut EncoderFiles,
        path: &str,
        config: &Value,
        onnx: &OnnxBackend,
        has_pooling: bool,
    ) -> Result<Self> {
        let file = files.require(path, "correct 'onnx_file'")?;
        // A large export keeps its weights in a second file.
        files.fetch(&format!("{path}_data"))?;
        check_weights_fit(file.metadata().map_or(0, |metadata| metadata.len() as usize))?;
        let export = OnnxExport::read(onnx, &file)?;
        let transformer = OnnxTransformer::new(export, config, has_pooling)
            .map_err(|error| error.context(file.display()))?;
        Ok(Self::Onnx(Box::new(transformer)))
    }

    pub fn is_onnx(&self) -> bool {
        matches!(self, Self::Onnx(_))
    }

    /// Estimates the bytes that the weights take once they are loaded.
    pub fn estimated_bytes(&self, quantization: Option<Quantization>) -> usize {
        match self {
            Self::Native(checkpoint) => checkpoint.estimated_bytes(quantization),
            Self::Onnx(transformer) => transformer.weight_bytes(),
        }
    }

    /// Returns a hash of everything that the transformer's output depends on, on the CPU. This
    /// reads every weight.
    pub fn identity(&self, quantization: Option<Quantization>) -> Result<ModelIdentity> {
        match self {
            Self::Native(checkpoint) => {
                let fingerprint = CpuEncoder::fingerprint(checkpoint, quantization)?;
                Ok(ModelIdentity::of("native").with(&fingerprint))
            }
            Self::Onnx(transformer) => transformer.identity(),
        }
    }

    /// Returns the number of values in each row that the transformer passes to the head.
    pub fn output_size(&self) -> usize {
        match self {
            Self::Native(checkpoint) => checkpoint.spec.hidden_size,
            Self::Onnx(transformer) => transformer.output_size,
        }
    }
}

/// Fetches the model's safetensors, with all their shards. Returns the path of the single file or
/// of the shards' index, or `None` if the model has neither.
fn fetch_safetensors(files: &mut EncoderFiles) -> Result<Option<PathBuf>> {
    if let Some(file) = files.fetch("model.safetensors")? {
        return Ok(Some(file));
    }
    let Some(index) = files.fetch("model.safetensors.index.json")? else { return Ok(None) };
    for shard in shard_names(&text_file::read(&index)?)? {
        files.fetch(&shard)?;
    }
    Ok(Some(index))
}
