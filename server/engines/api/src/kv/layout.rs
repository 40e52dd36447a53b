//! What a model keeps in KV memory. Each executor chooses the order of the bytes itself.

use std::cmp::Reverse;

use despina_models::spec::{AttentionHeads, DeltaHeads};

/// What a model stores for each token, and for each sequence. An op names a layer or a state by its
/// index here.
pub struct KvLayout {
    pub format: KvFormat,
    /// The attention layers that store keys and values, in order.
    pub layers: Vec<KvLayer>,
    pub states: Vec<StateShape>,
}

/// One attention layer's part of KV memory.
#[derive(Clone, Copy)]
pub struct KvLayer {
    pub shape: KvShape,
    /// How many tokens a token attends to, itself included, or `None` if it attends to all.
    pub window: Option<usize>,
}

/// What an attention layer stores for each token.
#[derive(Clone, Copy)]
pub enum KvShape {
    /// A key and a value for each KV head.
    Heads(AttentionHeads),
    /// One latent and one rotated key. Together they are the key of every head, and the latent
    /// alone is the value. They are F16 whatever the layout's format is.
    Latent { query_heads: usize, latent_size: usize, rope_size: usize },
}

/// What a recurrent op keeps for each sequence.
pub enum StateShape {
    /// The last `taps - 1` inputs of each channel. The channels come in parts of these sizes.
    Conv { channels: Vec<usize>, taps: usize },
    /// A matrix for each value head. It is F32, but is rounded to 16 bits after every
    /// [`PAGE_TOKENS`](crate::PAGE_TOKENS) tokens, so that a checkpoint is exact at half the size.
    Delta(DeltaHeads),
}

/// The type in which keys and values are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KvFormat {
    F16,
    /// Signed bytes, with a scale for each token in each head.
    Int8,
}

impl KvLayout {
    /// Returns the window of each group of layers, from the widest to the narrowest.
    pub fn group_windows(&self) -> Vec<Option<usize>> {
        let mut windows: Vec<_> = self.layers.iter().map(|layer| layer.window).collect();
        windows.sort_unstable_by_key(|window| window.map(Reverse));
        windows.dedup();
        windows
    }
}

impl KvFormat {
    /// Parses the value of the `kv_cache_dtype` setting. An error lists the values that it takes.
    pub fn parse(name: &str) -> Result<Self, &'static str> {
        match name.to_lowercase().as_str() {
            "auto" | "f16" | "float16" => Ok(Self::F16),
            "int8" | "q8_0" => Ok(Self::Int8),
            _ => Err("f16 or int8"),
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::F16 => "f16",
            Self::Int8 => "int8",
        }
    }
}
