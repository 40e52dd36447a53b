//! How a folder's weights were quantised, as `quantization_config` in its config.json says.

use despina_tensor::{Error, Quoted, Result};
use serde_json::Value;

use super::{Metadata, is_falsy};

/// Settings that say which tensors are quantised, which the tensors' own types also say, or that
/// bear only on how PyTorch computes. We never round activations to FP8.
const HARMLESS: [&str; 9] = [
    "act_per_tensor",
    "activation_scheme",
    "dequantize",
    "ignored_layers",
    "is_checkpoint_fp8_serialized",
    "modules_to_convert",
    "modules_to_not_convert",
    "scale_fmt",
    "weight_per_tensor",
];

/// The way in which safetensors files pair quantised weights with their scales.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StoredQuantization {
    /// The weights are plain floats.
    None,
    /// `X_blocks` holds 4-bit floats, and `X_scales` a power of two for each 32 of them.
    Mxfp4,
    /// `X` holds 8-bit floats. `X_scale_inv` holds a scale for each block of `[rows, columns]`, for
    /// each row, or for the whole matrix.
    Fp8 { block_size: [usize; 2] },
}

impl StoredQuantization {
    /// Finds the setting in the text of a config.json. As in `transformers`, it may also be in the
    /// config of a wrapped text model.
    pub(crate) fn of_model(config_json: &[u8]) -> Result<Self> {
        let config: Value = serde_json::from_slice(config_json)
            .map_err(|error| Error::invalid(error.to_string()))?;
        let places = [&config, &config["text_config"]];
        let mut settings = places.into_iter().map(|place| &place["quantization_config"]);
        settings.find(|setting| !setting.is_null()).map_or(Ok(Self::None), Self::from_config)
    }

    /// Reads a `quantization_config`, and refuses by name a method or a setting that we lack.
    pub fn from_config(config: &Value) -> Result<Self> {
        let settings = Metadata::new(config.as_object().cloned().unwrap_or_default());
        let method: Option<String> = settings.get("quant_method")?;
        let quantization = match method.as_deref() {
            Some("mxfp4") => Self::Mxfp4,
            Some("fp8") => Self::read_fp8(&settings)?,
            // The older configs of bitsandbytes name no method.
            None if config.get("load_in_8bit").is_some() => return Err(refusal("bitsandbytes")),
            other => return Err(refusal(other.unwrap_or("quantization_config"))),
        };
        settings.ignore(|key| HARMLESS.contains(&key) || is_falsy(&config[key]));
        if let Some(key) = settings.unread().first() {
            let problem = format!("{} in 'quantization_config' is not supported", Quoted(key));
            return Err(Error::unsupported(problem)
                .with_advice("remove it if it has no bearing on how the weights are stored"));
        }
        Ok(quantization)
    }

    fn read_fp8(settings: &Metadata) -> Result<Self> {
        settings.refuse_unless("fmt", |format| format == "e4m3", "FP8 weights must be e4m3")?;
        settings.refuse_unless("expert_dtype", |dtype| dtype == "fp8", "experts must be fp8")?;
        let block_size: [usize; 2] = settings.get("weight_block_size")?.unwrap_or([128, 128]);
        if block_size.contains(&0) {
            let problem = format!("a 'weight_block_size' of {block_size:?} is not valid");
            return Err(Error::invalid(problem).with_advice("a block must hold some weights"));
        }
        Ok(Self::Fp8 { block_size })
    }
}

/// Returns the error for weights that were quantised by a method that we lack.
pub(crate) fn refusal(method: &str) -> Error {
    Error::unsupported(format!(
        "weights quantised with {} are not supported; use the original ones with 'quantize' set \
         to q8_0, or a GGUF file",
        Quoted(method)
    ))
}
