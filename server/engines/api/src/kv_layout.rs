//! What a page of KV memory must hold. Each executor chooses the order of the bytes itself.

use despina_models::{ModelSpec, spec::AttentionHeads};

/// The keys and values that a model stores for each token.
pub struct KvLayout {
    pub format: KvFormat,
    /// The heads of each attention layer, in order. An op names a layer by its index here.
    pub layers: Vec<AttentionHeads>,
}

/// The type in which keys and values are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KvFormat {
    F16,
    /// Signed bytes, with a scale for each token in each head.
    Int8,
}

impl KvLayout {
    pub fn new(spec: &ModelSpec, format: KvFormat) -> Self {
        Self { format, layers: spec.attentions().map(|attention| attention.heads).collect() }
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
