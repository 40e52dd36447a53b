//! What a family's file provides, and the steps around it that are the same for every family.

use despina_tensor::{Error, Result};

use crate::{
    Metadata, ModelSpec,
    config::{DecoderConfig, Defaults, GgufConfig, JsonConfig, WeightLayout, screen::screen},
    files::Tensors,
    limits::{MAX_SCORE_CAP, positive, within},
};

/// A family of decoders that share one `modeling_*.py` file in `transformers`.
pub struct Family {
    /// The value of `model_type` in config.json.
    pub model_type: &'static str,
    /// The class that generates text, as `architectures` names it in config.json.
    pub class: &'static str,
    /// The value of `general.architecture` in a GGUF file.
    pub gguf_architecture: &'static str,
    /// A Python module that published checkpoints name in `auto_map`, and that `transformers` has
    /// since taken in. Any other custom code is refused.
    pub upstreamed_module: Option<&'static str>,
    pub defaults: Defaults,
    /// Reads the family's own keys from config.json, and builds the spec.
    pub from_config: fn(&DecoderConfig, &JsonConfig) -> Result<ModelSpec>,
    /// Reads the family's own keys from a GGUF file, and builds the spec.
    pub from_gguf: fn(&DecoderConfig, &GgufConfig<'_>) -> Result<ModelSpec>,
}

/// The part of a checkpoint that generates text.
pub struct TextModel {
    pub spec: ModelSpec,
    /// How the names of the other parts' tensors begin, such as those of a vision tower.
    pub discarded_prefixes: Vec<String>,
}

impl Family {
    pub fn spec_from_config(&self, keys: Metadata, layout: &WeightLayout) -> Result<ModelSpec> {
        screen(&keys, self.upstreamed_module)?;
        let json = JsonConfig::new(keys, self.defaults)?;
        let spec = (self.from_config)(&json.decoder(self.model_type, layout)?, &json)?;
        check(&spec)?;
        json.refuse_unread(spec.max_context)?;
        Ok(ModelSpec { unknown_keys: json.unknown_keys(), ..spec })
    }

    pub fn describe_gguf(&self, metadata: &Metadata, tensors: &Tensors) -> Result<TextModel> {
        let gguf = GgufConfig { architecture: self.gguf_architecture, metadata, tensors };
        let layout = WeightLayout::of_gguf(tensors);
        let spec = (self.from_gguf)(&gguf.decoder(self.model_type, &layout)?, &gguf)?;
        check(&spec)?;
        gguf.refuse_unread()?;
        Ok(TextModel { spec, discarded_prefixes: layout.discarded_prefixes() })
    }
}

/// Checks the settings that many families pass straight into their spec.
fn check(spec: &ModelSpec) -> Result<()> {
    for window in spec.attentions().filter_map(|attention| attention.sliding_window) {
        within("sliding_window", window, usize::MAX)?;
    }
    for cap in spec.attentions().filter_map(|attention| attention.score_cap) {
        if positive("attn_logit_softcapping", cap)? > MAX_SCORE_CAP {
            return Err(Error::unsupported(format!(
                "attn_logit_softcapping is {cap}, but must be at most {MAX_SCORE_CAP}, or null"
            )));
        }
    }
    if let Some(cap) = spec.logits_cap {
        positive("final_logit_softcapping", cap)?;
    }
    Ok(())
}
