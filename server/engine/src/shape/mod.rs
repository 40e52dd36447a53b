//! A model's dimensions, from config.json or from GGUF's metadata.

mod config;
mod gguf;

use despina_tensor::{Error, Result};
use serde_json::{Value, json};

use crate::{
    KvFormat,
    architectures::{Architecture, Windows},
    rope::{Rope, Scaling},
    simd::Line,
};

const MAX_SIZE: usize = 1 << 24;
const MAX_LAYERS: usize = 1024;
const MAX_HEAD_SIZE: usize = 1024;

pub struct Shape {
    pub vocabulary: usize,
    /// The most tokens that the model was made for.
    pub context: usize,
    /// F16, unless it is changed before the model is loaded.
    pub kv_format: KvFormat,
    /// The keys of config.json that were neither used nor known to be harmless.
    pub unknown_keys: Vec<String>,
    pub(crate) architecture: &'static Architecture,
    pub(crate) hidden: usize,
    pub(crate) intermediate: usize,
    pub(crate) heads: usize,
    pub(crate) kv_heads: usize,
    pub(crate) head_size: usize,
    /// One for each layer. `usize::MAX` sees everything.
    pub(crate) windows: Vec<usize>,
    pub(crate) epsilon: f32,
    pub(crate) rope: Rope,
    /// Whether the embeddings may stand in for missing output weights.
    pub(crate) is_tied: bool,
    /// The projections that config.json gives a bias. In a GGUF file, any may have one.
    pub(crate) biased: Option<Vec<&'static str>>,
}

/// What a file says, before it is checked.
struct Stated {
    vocabulary: usize,
    hidden: usize,
    intermediate: usize,
    heads: usize,
    kv_heads: Option<usize>,
    head_size: Option<usize>,
    context: usize,
    windows: Windows,
    epsilon: f32,
    is_tied: bool,
    theta: Option<f32>,
    scaling: Scaling,
}

impl Shape {
    fn new(architecture: &'static Architecture, stated: Stated) -> Result<Self> {
        let hidden = within("hidden_size", stated.hidden, MAX_SIZE)?;
        let heads = within("num_attention_heads", stated.heads, MAX_SIZE)?;
        let kv_heads = stated.kv_heads.unwrap_or(heads);
        let head_size =
            within("head_dim", stated.head_size.unwrap_or(hidden / heads), MAX_HEAD_SIZE)?;
        if !heads.is_multiple_of(kv_heads) || !head_size.is_multiple_of(2) {
            return Err(Error::invalid(format!(
                "num_key_value_heads ({kv_heads}) must divide num_attention_heads ({heads}), \
                 and head_dim ({head_size}) must be even"
            )));
        }
        let theta = stated.theta.unwrap_or(10_000.0);
        let (rope, context) = Rope::new(theta, head_size, stated.context, &stated.scaling)?;
        let window =
            |size: Option<usize>| within("sliding_window", size.unwrap_or(usize::MAX), usize::MAX);
        Ok(Self {
            vocabulary: within("vocab_size", stated.vocabulary, MAX_SIZE)?,
            context: within("max_position_embeddings", context.min(MAX_SIZE), MAX_SIZE)?,
            kv_format: KvFormat::F16,
            unknown_keys: Vec::new(),
            architecture,
            hidden,
            intermediate: within("intermediate_size", stated.intermediate, MAX_SIZE)?,
            heads,
            kv_heads,
            head_size,
            windows: stated.windows.into_iter().map(window).collect::<Result<_>>()?,
            epsilon: stated.epsilon,
            rope,
            is_tied: stated.is_tied,
            biased: None,
        })
    }

    /// The KV memory that a page of tokens takes.
    pub fn page_bytes(&self) -> usize {
        self.windows.len()
            * self.kv_heads
            * self.kv_format.page_lines(self.head_size)
            * size_of::<Line>()
    }

    /// All that bears on the logits. Each field is named, so that a new one cannot be forgotten.
    pub(crate) fn arithmetic(&self) -> Value {
        let Self {
            vocabulary,
            context: _,
            kv_format,
            unknown_keys: _,
            architecture,
            hidden,
            intermediate,
            heads,
            kv_heads,
            head_size,
            windows,
            epsilon,
            rope: Rope { frequencies, magnitude },
            is_tied,
            biased: _,
        } = self;
        json!([
            [vocabulary, hidden, intermediate, heads, kv_heads, head_size],
            [architecture.name, *kv_format as u8, is_tied],
            [windows, epsilon, frequencies, magnitude],
        ])
    }
}

fn layer_count(stated: usize) -> Result<usize> {
    within("num_hidden_layers", stated, MAX_LAYERS)
}

pub(crate) fn within(name: &str, value: usize, limit: usize) -> Result<usize> {
    match value {
        1.. if value <= limit => Ok(value),
        _ => Err(Error::invalid(format!("{name} is {value}, but must be 1 to {limit}"))),
    }
}

fn partly_rotated() -> Error {
    Error::unsupported(
        "rotating only a part of each head ('partial_rotary_factor', or GGUF's \
         'rope.dimension_count') is not supported",
    )
}
