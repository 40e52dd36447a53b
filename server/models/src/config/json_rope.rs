//! Reads the RoPE settings of a config.json, under their present keys and their older ones.

use despina_tensor::{Error, Quoted, Result};
use serde_json::{Map, Value};

use super::{Defaults, JsonConfig, RopeConfig, rope::RopeScaling};
use crate::Metadata;

const ORIGINAL_CONTEXT: &str = "original_max_position_embeddings";

impl JsonConfig {
    /// Reads the RoPE of the layers of `layer_type`, or that of all layers. `theta` is the base if
    /// their parameters state none.
    pub fn rope(
        &self,
        layer_type: Option<&str>,
        head_dim: usize,
        theta: f32,
    ) -> Result<RopeConfig> {
        let rope = &self.rope_parameters;
        let key = |name: &str| match layer_type {
            Some(layer_type) => format!("{layer_type}.{name}"),
            None => name.to_owned(),
        };
        let unless_zero = |name: &str| -> Result<Option<f32>> {
            Ok(rope.get(&key(name))?.filter(|&value: &f32| value != 0.0))
        };
        let outer_share =
            self.nullable("partial_rotary_factor", Some(self.defaults.partial_rotary_factor))?;
        let rotated_share = rope.get(&key("partial_rotary_factor"))?.or(outer_share);
        let rope_type: Option<String> = rope.get(&key("rope_type"))?.or(rope.get(&key("type"))?);
        let is_yarn = rope_type.as_deref() == Some("yarn");
        let outer_context = if layer_type.is_none() { self.get(ORIGINAL_CONTEXT)? } else { None };
        Ok(RopeConfig {
            theta: rope.get(&key("rope_theta"))?.unwrap_or(theta),
            head_dim,
            rotary_dim: (head_dim as f64 * rotated_share.unwrap_or(1.0)) as usize,
            max_position_embeddings: self
                .or("max_position_embeddings", self.defaults.max_position_embeddings)?,
            scaling: RopeScaling {
                rope_type,
                factor: rope.get(&key("factor"))?,
                original_context: outer_context.or(rope.get(&key(ORIGINAL_CONTEXT))?),
                low_freq_factor: rope.get(&key("low_freq_factor"))?,
                high_freq_factor: rope.get(&key("high_freq_factor"))?,
                attention_factor: if is_yarn { rope.get(&key("attention_factor"))? } else { None },
                beta_fast: unless_zero("beta_fast")?,
                beta_slow: unless_zero("beta_slow")?,
                mscale: unless_zero("mscale")?,
                mscale_all_dim: unless_zero("mscale_all_dim")?,
                // `transformers` does not look for this key in a layer type's parameters.
                truncate: rope.get("truncate")?,
            },
            gguf_attention_factor: 1.0,
            gguf_frequency_divisors: None,
        })
    }
}

/// Returns the RoPE parameters. If a file has both names, the older `rope_scaling` wins. A layer
/// type's parameters get keys such as `full_attention.rope_theta`.
pub(super) fn rope_parameters(keys: &Metadata, defaults: &Defaults) -> Result<Metadata> {
    let stated: Option<Map<String, Value>> = keys.get("rope_parameters")?;
    let default = || (defaults.rope_parameters)().as_object().cloned().unwrap_or_default();
    let parameters = stated.unwrap_or_else(default);
    let scaling: Map<String, Value> = keys.get("rope_scaling")?.unwrap_or_default();
    if defaults.has_rope_by_layer_type {
        // The older key scales only the layers with full attention.
        let older = ("full_attention".to_owned(), Value::Object(scaling));
        return Ok(Metadata::new(parameters.into_iter().chain([older]).flat_map(flatten)));
    }
    for (key, object) in [("rope_parameters", &parameters), ("rope_scaling", &scaling)] {
        if let Some((layer_type, _)) = object.iter().find(|(_, value)| value.is_object()) {
            return Err(Error::unsupported(format!(
                "'{key}' by layer type ({}) is not supported; give one set for all layers",
                Quoted(layer_type)
            )));
        }
    }
    Ok(Metadata::new(if scaling.is_empty() { parameters } else { scaling }))
}

fn flatten((outer_key, value): (String, Value)) -> Vec<(String, Value)> {
    match value {
        Value::Object(entries) => {
            entries.into_iter().map(|(key, value)| (format!("{outer_key}.{key}"), value)).collect()
        }
        other => vec![(outer_key, other)],
    }
}
