//! A decoder's shape, as llama.cpp reads it from GGUF's metadata.

use despina_tensor::{Error, Result};

use super::{Shape, Stated, layer_count, partly_rotated};
use crate::{
    Metadata, architectures,
    files::{Tensors, config::is_off},
    rope::Scaling,
};

/// Keys that only repeat the shape of a tensor, or that say how the model was trained.
const HARMLESS: [&str; 4] =
    ["attention.value_length", "expert_used_count", "rope.scaling.finetuned", "vocab_size"];

impl Shape {
    pub(crate) fn from_gguf(metadata: &Metadata, tensors: &Tensors) -> Result<Self> {
        let architecture = architectures::of_gguf(metadata)?;
        let key = |name: &str| format!("{}.{name}", architecture.gguf_name);
        if metadata.get::<u64>(&key("expert_count"))?.is_some_and(|count| count > 0) {
            return Err(Error::unsupported(
                "a mixture of experts is not supported; use a dense model",
            ));
        }
        metadata.refuse_unless(&key("nextn_predict_layers"), is_off, "use a file without them")?;
        let harmless = HARMLESS.map(key);
        metadata.ignore(|name| harmless.iter().any(|known| known == name));

        let older_factor = metadata.get(&key("rope.scale_linear"))?;
        let factor = metadata.get(&key("rope.scaling.factor"))?.or(older_factor);
        // For these architectures, llama.cpp reads none of the keys `rope.scaling.yarn_*`.
        let scaling = Scaling {
            kind: metadata.get(&key("rope.scaling.type"))?.or(Some("linear".to_owned())),
            factor: factor.filter(|&factor: &f32| factor != 0.0).or(Some(1.0)),
            original_context: (metadata.get(&key("rope.scaling.original_context_length"))?)
                .filter(|&length| length != 0),
            ..Scaling::default()
        };
        let embeddings = tensors.0.get("token_embd.weight").and_then(|stored| stored.dims.first());
        let stated = Stated {
            // If there are none, loading them says so.
            vocabulary: embeddings.copied().unwrap_or(1),
            hidden: metadata.require(&key("embedding_length"))?,
            intermediate: metadata.require(&key("feed_forward_length"))?,
            heads: metadata.require(&key("attention.head_count"))?,
            kv_heads: metadata.get(&key("attention.head_count_kv"))?,
            head_size: metadata.get(&key("attention.key_length"))?,
            context: metadata.require(&key("context_length"))?,
            windows: vec![None; layer_count(metadata.require(&key("block_count"))?)?],
            epsilon: metadata.require(&key("attention.layer_norm_rms_epsilon"))?,
            is_tied: true,
            theta: metadata.get(&key("rope.freq_base"))?,
            scaling,
        };
        let mut shape = Self::new(architecture, stated)?;
        let rotated = metadata.get::<usize>(&key("rope.dimension_count"))?;
        if rotated.is_some_and(|rotated| rotated != shape.head_size) {
            return Err(partly_rotated());
        }
        shape.rope.magnitude *= metadata.get(&key("rope.scaling.attn_factor"))?.unwrap_or(1.0_f32);
        // Llama 3's scaling, worked out by the converter.
        if tensors.0.contains_key("rope_freqs.weight") {
            let factors = tensors.get("rope_freqs.weight", &[shape.head_size / 2])?.vector()?;
            shape.rope.frequencies.iter_mut().zip(factors).for_each(|(to, factor)| *to /= factor);
        }
        Ok(shape)
    }
}
