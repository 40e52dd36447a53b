//! Estimates the memory that sequences take, since llama.cpp is given counts and not bytes.

use despina_models::Metadata;
use despina_tensor::Result;

/// It is too high for a model whose layers share or compress their keys.
pub struct Footprint {
    /// Keys and values, in F16.
    pub token_bytes: usize,
    /// The state of recurrent layers, in F32.
    pub sequence_bytes: usize,
}

impl Footprint {
    pub fn of(metadata: &Metadata) -> Result<Self> {
        let architecture: String = metadata.require("general.architecture")?;
        let key = |name: &str| format!("{architecture}.{name}");
        let number = |name: &str| metadata.get::<u32>(&key(name)).ok().flatten().map(u128::from);
        let layers = number("block_count").unwrap_or(0);
        // A count of heads is for every layer, or a list with one for each.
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
        let pair = size("attention.key_length") + size("attention.value_length");
        let [state, kernel, inner, wkv, short] = [
            "ssm.state_size",
            "ssm.conv_kernel",
            "ssm.inner_size",
            "wkv.head_size",
            "shortconv.l_cache",
        ]
        .map(|name| number(name).unwrap_or(0));
        let kda = number("kda.head_dim").unwrap_or(0).pow(2) * heads;
        let states = layers * ((state + kernel) * inner + (wkv + short) * hidden) + kda;
        let bytes = |count: u128| count.min(1 << 40) as usize;
        Ok(Self { token_bytes: bytes(2 * kv_heads * pair), sequence_bytes: bytes(4 * states) })
    }
}
