//! DeepSeek's multi-head latent attention: its settings, and the layouts of its weights.

use despina_tensor::Result;

use crate::{
    config::{DecoderConfig, GgufConfig, JsonConfig, WeightName},
    families::llama::{O_PROJ, Q_PROJ},
    limits::{MAX_HEAD_DIM, MAX_LATENT, MAX_PARTS, MAX_SIZE, within},
    spec::{LatentAttention, Projection, QueryCompression, RmsNorm, RowOrder},
};

const Q_A_PROJ: WeightName = ["self_attn.q_a_proj", "attn_q_a"];
const Q_A_NORM: WeightName = ["self_attn.q_a_layernorm", "attn_q_a_norm"];
const Q_B_PROJ: WeightName = ["self_attn.q_b_proj", "attn_q_b"];
const KV_A_PROJ: WeightName = ["self_attn.kv_a_proj_with_mqa", "attn_kv_a_mqa"];
const KV_A_NORM: WeightName = ["self_attn.kv_a_layernorm", "attn_kv_a_norm"];
const KV_B_PROJ: WeightName = ["self_attn.kv_b_proj", "attn_kv_b"];
/// The two halves into which llama.cpp's converter cuts `kv_b_proj`.
const K_B_PROJ: WeightName = ["", "attn_k_b.weight"];
const V_B_PROJ: WeightName = ["", "attn_v_b.weight"];

/// `transformers` gives the two inner norms this epsilon, whatever `rms_norm_eps` is.
const INNER_NORM_EPS: f32 = 1e-6;

/// The settings of latent attention. The size of a head's rotated part is the `head_dim` of the
/// [`DecoderConfig`].
pub struct LatentConfig {
    pub q_lora_rank: Option<usize>,
    pub kv_lora_rank: usize,
    pub qk_nope_head_dim: usize,
    pub v_head_dim: usize,
    /// Whether the two dimensions that are rotated together are neighbours.
    pub rope_interleave: bool,
    pub attention_bias: bool,
}

impl LatentConfig {
    /// Reads the settings, and takes those that are missing from `self`.
    pub fn updated_from(&self, config: &DecoderConfig, json: &JsonConfig) -> Result<Self> {
        // `transformers` saves this sum of two other keys.
        json.ignore(&["qk_head_dim"]);
        let interleaves = json.nullable("rope_interleave", Some(self.rope_interleave))?;
        let latent = Self {
            q_lora_rank: json.nullable("q_lora_rank", self.q_lora_rank)?,
            kv_lora_rank: json.or("kv_lora_rank", self.kv_lora_rank)?,
            qk_nope_head_dim: json.or("qk_nope_head_dim", self.qk_nope_head_dim)?,
            v_head_dim: json.or("v_head_dim", self.v_head_dim)?,
            rope_interleave: interleaves.unwrap_or(false),
            attention_bias: json.or("attention_bias", self.attention_bias)?,
        };
        latent.checked(config)
    }

    pub fn from_gguf(config: &DecoderConfig, gguf: &GgufConfig<'_>) -> Result<Self> {
        // Newer files give the plain keys the sizes of the cache, and not those of a head.
        let head_size = |name: &str| -> Result<usize> {
            let older = gguf.require(name)?;
            Ok(gguf.nonzero(&format!("{name}_mla"))?.unwrap_or(older))
        };
        let key_size = head_size("attention.key_length")?;
        let latent = Self {
            q_lora_rank: gguf.nonzero("attention.q_lora_rank")?,
            kv_lora_rank: gguf.require("attention.kv_lora_rank")?,
            qk_nope_head_dim: key_size.saturating_sub(config.heads.head_dim),
            v_head_dim: head_size("attention.value_length")?,
            rope_interleave: true,
            attention_bias: false,
        };
        latent.checked(config)
    }

    pub fn attention(&self, config: &DecoderConfig, layer: usize) -> Result<LatentAttention> {
        let &DecoderConfig { hidden_size, layout, .. } = config;
        let heads = config.heads.query_heads;
        let rope_dim = config.heads.head_dim;
        let head_dim = self.qk_nope_head_dim + rope_dim;
        let bias = self.attention_bias;
        let norm = |name, size| RmsNorm::new(&layout.name_in(layer, name), size, INNER_NORM_EPS);

        let query_compression = self.q_lora_rank.map(|rank| QueryCompression {
            proj: config.linear(layer, Q_A_PROJ, hidden_size, rank, bias),
            norm: norm(Q_A_NORM, rank),
        });
        let q_proj = match self.q_lora_rank {
            Some(rank) => config.linear(layer, Q_B_PROJ, rank, heads * head_dim, false),
            None => config.linear(layer, Q_PROJ, hidden_size, heads * head_dim, false),
        };
        let [q_nope_proj, mut q_rope_proj] =
            q_proj.split_groups(heads, [self.qk_nope_head_dim, rope_dim]);
        let kv_a_proj =
            config.linear(layer, KV_A_PROJ, hidden_size, self.kv_lora_rank + rope_dim, bias);
        let [latent_proj, mut k_rope_proj] = kv_a_proj.split([self.kv_lora_rank, rope_dim]);
        if self.rope_interleave {
            q_rope_proj.row_order = RowOrder::InterleavedHalves { head_dim: rope_dim };
            k_rope_proj.row_order = q_rope_proj.row_order;
        }
        let (k_up_projs, v_up_projs) = self.up_projections(config, layer);
        Ok(LatentAttention {
            query_compression,
            q_nope_proj,
            q_rope_proj,
            latent_proj,
            latent_norm: norm(KV_A_NORM, self.kv_lora_rank),
            k_rope_proj,
            k_up_projs,
            v_up_projs,
            rope: config.rope.full()?,
            scale: config.rope.score_gain() / (head_dim as f32).sqrt(),
            o_proj: config.linear(layer, O_PROJ, heads * self.v_head_dim, hidden_size, bias),
        })
    }

    /// Returns each head's projection into the latent's space, and each head's out of it.
    fn up_projections(
        &self,
        config: &DecoderConfig,
        layer: usize,
    ) -> (Vec<Projection>, Vec<Projection>) {
        let &Self { kv_lora_rank, qk_nope_head_dim, v_head_dim, .. } = self;
        let heads = config.heads.query_heads;
        let name = |weight| config.layout.name_in(layer, weight);
        if config.is_gguf() && !config.layout.has_module(layer, KV_B_PROJ) {
            let keys =
                Projection::whole(name(K_B_PROJ), None, &[heads, kv_lora_rank, qk_nope_head_dim]);
            let values =
                Projection::whole(name(V_B_PROJ), None, &[heads, v_head_dim, kv_lora_rank]);
            return (keys.chunks(heads).collect(), values.chunks(heads).collect());
        }
        let outputs = heads * (qk_nope_head_dim + v_head_dim);
        let kv_b_proj = Projection::new(name(KV_B_PROJ), kv_lora_rank, outputs, false);
        let halves = kv_b_proj.chunks(heads).map(|head| head.split([qk_nope_head_dim, v_head_dim]));
        halves.map(|[key, value]| (key.transposed(), value)).unzip()
    }

    fn checked(self, config: &DecoderConfig) -> Result<Self> {
        within("q_lora_rank", self.q_lora_rank.unwrap_or(1), MAX_SIZE)?;
        within("kv_lora_rank", self.kv_lora_rank, MAX_LATENT)?;
        within("qk_nope_head_dim", self.qk_nope_head_dim, MAX_HEAD_DIM)?;
        within("v_head_dim", self.v_head_dim, MAX_HEAD_DIM)?;
        let all_heads = config.heads.query_heads * config.num_hidden_layers;
        within("the number of attention heads in all layers", all_heads, MAX_PARTS)?;
        Ok(self)
    }
}
