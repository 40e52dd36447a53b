//! A decoder's shape, as `transformers` reads it from config.json.

use despina_tensor::{Error, Quoted, Result};
use serde_json::{Map, Value};

use super::{Shape, Stated, layer_count, partly_rotated};
use crate::{Metadata, architectures, files::config, rope::Scaling};

impl Shape {
    /// `json` is UTF-8 with no byte-order mark.
    pub fn from_config(json: &[u8]) -> Result<Self> {
        let config = Metadata::from_json(json)?;
        let architecture = architectures::of_config(&config)?;
        config::screen(&config)?;
        refuse_other_arithmetic(&config)?;
        let rope = rope_parameters(&config)?;
        let part: Option<f32> = config.get("partial_rotary_factor")?;
        if rope.get("partial_rotary_factor")?.or(part).is_some_and(|part| part != 1.0) {
            return Err(partly_rotated());
        }
        let layers = layer_count(config.require("num_hidden_layers")?)?;
        let context = config.get("max_position_embeddings")?;
        let stated = Stated {
            vocabulary: config.require("vocab_size")?,
            hidden: config.require("hidden_size")?,
            intermediate: config.require("intermediate_size")?,
            heads: config.require("num_attention_heads")?,
            kv_heads: config.get("num_key_value_heads")?,
            head_size: config.get("head_dim")?.or(architecture.default_head_size),
            context: context.unwrap_or(architecture.default_context),
            windows: (architecture.windows)(&config, layers)?,
            epsilon: config.get("rms_norm_eps")?.unwrap_or(1e-6),
            is_tied: config.get("tie_word_embeddings")?.unwrap_or(false),
            theta: rope.get("rope_theta")?.or(config.get("rope_theta")?),
            scaling: scaling(&config, &rope)?,
        };
        let mut shape = Self::new(architecture, stated)?;
        shape.biased = Some((architecture.biased)(&config)?);
        refuse_stray_windows(&config, shape.context)?;
        shape.unknown_keys = config.unread();
        shape.unknown_keys.retain(|key| !asks_for_nothing(&config, key));
        shape.unknown_keys.extend(rope.unread().iter().map(|key| format!("rope_parameters.{key}")));
        Ok(shape)
    }
}

fn refuse_other_arithmetic(config: &Metadata) -> Result<()> {
    let activation: Option<String> = config.get("hidden_act")?;
    if let Some(other) = activation.filter(|name| name != "silu" && name != "swish") {
        let problem = format!("hidden_act {} is not supported; 'silu' is", Quoted(&other));
        return Err(Error::unsupported(problem));
    }
    config.refuse_unless(
        "is_causal",
        |is_causal| is_causal == true,
        "a model whose tokens see later ones makes embeddings, and generates no text",
    )
}

/// Whatever the architecture, these keys make `transformers` drop old tokens from its cache.
fn refuse_stray_windows(config: &Metadata, context: usize) -> Result<()> {
    const ADVICE: &str =
        "this architecture has no window, so remove the key or correct 'model_type'";
    let unread = config.unread();
    let is_unread = |key: &str| unread.iter().any(|name| name == key);
    for key in ["sliding_window", "attention_chunk_size"].into_iter().filter(|key| is_unread(key)) {
        let covers_context = |size: &Value| size.as_u64().is_none_or(|size| size >= context as u64);
        config.refuse_unless(key, covers_context, ADVICE)?;
    }
    if is_unread("layer_types") {
        let is_full = |types: &Value| {
            types.as_array().is_some_and(|types| types.iter().all(|kind| kind == "full_attention"))
        };
        config.refuse_unless("layer_types", is_full, ADVICE)?;
    }
    Ok(())
}

/// Whether a key that belongs to another architecture has the value that turns it off.
fn asks_for_nothing(config: &Metadata, key: &str) -> bool {
    const SWITCHES: [&str; 7] = [
        "attention_bias",
        "bias",
        "is_decoder",
        "mlp_bias",
        "rope_interleaved",
        "use_mrope",
        "use_sliding_window",
    ];
    SWITCHES.contains(&key) && matches!(config.get(key), Ok(Some(false)))
}

/// `rope_scaling` is the older name, and wins.
fn rope_parameters(config: &Metadata) -> Result<Metadata> {
    let mut chosen = Map::new();
    for key in ["rope_parameters", "rope_scaling"] {
        let parameters: Map<String, Value> = config.get(key)?.unwrap_or_default();
        if let Some((kind, _)) = parameters.iter().find(|(_, value)| value.is_object()) {
            return Err(Error::unsupported(format!(
                "'{key}' by layer type ({}) is not supported; give one set for all layers",
                Quoted(kind)
            )));
        }
        if !parameters.is_empty() {
            chosen = parameters;
        }
    }
    Ok(Metadata::new(chosen))
}

fn scaling(config: &Metadata, rope: &Metadata) -> Result<Scaling> {
    const ORIGINAL: &str = "original_max_position_embeddings";
    let kind: Option<String> = rope.get("rope_type")?.or(rope.get("type")?);
    let is_yarn = kind.as_deref() == Some("yarn");
    let unless_zero =
        |key: &str| rope.get::<f32>(key).map(|value| value.filter(|&value| value != 0.0));
    Ok(Scaling {
        kind,
        factor: rope.get("factor")?,
        original_context: config.get(ORIGINAL)?.or(rope.get(ORIGINAL)?),
        low_freq_factor: rope.get("low_freq_factor")?,
        high_freq_factor: rope.get("high_freq_factor")?,
        attention_factor: if is_yarn { rope.get("attention_factor")? } else { None },
        beta_fast: unless_zero("beta_fast")?,
        beta_slow: unless_zero("beta_slow")?,
        mscale: unless_zero("mscale")?,
        mscale_all_dim: unless_zero("mscale_all_dim")?,
        truncate: rope.get("truncate")?,
    })
}
