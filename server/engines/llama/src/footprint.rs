//! Estimates the memory that sequences take, since llama.cpp is given counts and not bytes.

use despina_models::Metadata;
use despina_tensor::Result;

/// The memory that a model takes for each token and for each sequence. The estimate is too high
/// for a model whose layers share or compress their keys.
pub struct Footprint {
    /// The size of one token's keys and values, in F16.
    pub token_bytes: usize,
    /// The size of one sequence's state in the recurrent layers, in F32.
    pub sequence_bytes: usize,
}

impl Footprint {
    pub fn estimate(metadata: &Metadata) -> Result<Self> {
        let architecture: String = metadata.require("general.architecture")?;
        let key = |name: &str| format!("{architecture}.{name}");
        let number = |name: &str| metadata.get::<u32>(&key(name)).ok().flatten().map(u128::from);
        let layers = number("block_count").unwrap_or(0);
        // A file gives either one count of heads for every layer, or a list with a count for each.
        let in_all_layers = |name: &str| match metadata.get::<Vec<u32>>(&key(name)) {
            Ok(list) => list.map(|list| list.into_iter().map(u128::from).sum()),
            Err(_) => number(name).map(|count| count * layers),
        };
        let hidden = number("embedding_length").unwrap_or(0);
        let heads = in_all_layers("attention.head_count").unwrap_or(0);
        let kv_heads = in_all_layers("attention.head_count_kv").unwrap_or(heads)
            / number("full_attention_interval").unwrap_or(1).max(1);
        let head_size = (hidden * layers).checked_div(heads).unwrap_or(0);
        let size = |name| number(name).unwrap_or(head_size);
        let key_and_value_size = size("attention.key_length") + size("attention.value_length");
        // Each kind of recurrent layer has keys of its own, and those of other kinds are absent.
        let or_zero = |name: &str| number(name).unwrap_or(0);
        let mamba =
            (or_zero("ssm.state_size") + or_zero("ssm.conv_kernel")) * or_zero("ssm.inner_size");
        let rwkv = or_zero("wkv.head_size") * hidden;
        let short_convolution = or_zero("shortconv.l_cache") * hidden;
        let delta_attention = or_zero("kda.head_dim").pow(2) * heads;
        let states = layers * (mamba + rwkv + short_convolution) + delta_attention;
        // A damaged file may have any numbers, and the limit keeps later products from overflowing.
        let bytes = |count: u128| count.min(1 << 40) as usize;
        Ok(Self {
            token_bytes: bytes(2 * kv_heads * key_and_value_size),
            sequence_bytes: bytes(4 * states),
        })
    }
}
