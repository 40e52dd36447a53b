//! The gated delta rule of Qwen3-Next and Qwen3.5: its settings, and the layouts of its weights.

use despina_tensor::{Error, Result};

use crate::{
    config::{DecoderConfig, GgufConfig, JsonConfig, WeightName},
    limits::{MAX_HEAD_DIM, MAX_HEADS, MAX_TAPS, within},
    spec::{DeltaHeads, GatedDeltaRule, Projection, RmsNorm, Transform, ValueHeadOrder},
};

// Qwen3.5 has a matrix for each of these.
const QKV_PROJ: WeightName = ["linear_attn.in_proj_qkv", "attn_qkv"];
const Z_PROJ: WeightName = ["linear_attn.in_proj_z", "attn_gate"];
const B_PROJ: WeightName = ["linear_attn.in_proj_b", "ssm_beta"];
const A_PROJ: WeightName = ["linear_attn.in_proj_a", "ssm_alpha"];
// Qwen3-Next fuses them, with the rows that belong to each key head together.
const GROUPED_QKVZ_PROJ: WeightName = ["linear_attn.in_proj_qkvz", "ssm_in"];
const GROUPED_BA_PROJ: WeightName = ["linear_attn.in_proj_ba", "ssm_ba"];
// llama.cpp's converter may store Qwen3.5's matrices one after another.
const JOINED_QKVZ_PROJ: WeightName = ["", "attn_qkv_gate"];
const JOINED_BA_PROJ: WeightName = ["", "ssm_beta_alpha"];

const CONV: WeightName = ["linear_attn.conv1d", "ssm_conv1d"];
const A_LOG: WeightName = ["linear_attn.A_log", "ssm_a"];
const DT_BIAS: WeightName = ["linear_attn.dt_bias", "ssm_dt.bias"];
const NORM: WeightName = ["linear_attn.norm", "ssm_norm"];
const OUT_PROJ: WeightName = ["linear_attn.out_proj", "ssm_out"];

/// The settings that all of a model's delta rules share.
pub struct DeltaRuleConfig {
    heads: DeltaHeads,
    taps: usize,
}

impl DeltaRuleConfig {
    pub fn from_config(json: &JsonConfig) -> Result<Self> {
        let heads = DeltaHeads {
            key_heads: json.or("linear_num_key_heads", 16)?,
            value_heads: json.or("linear_num_value_heads", 32)?,
            key_dim: json.or("linear_key_head_dim", 128)?,
            value_dim: json.or("linear_value_head_dim", 128)?,
            order: ValueHeadOrder::Grouped,
        };
        Self::new(heads, json.or("linear_conv_kernel_dim", 4)?)
    }

    /// GGUF keeps the sizes under the names of Mamba's.
    pub fn from_gguf(gguf: &GgufConfig<'_>, order: ValueHeadOrder) -> Result<Self> {
        let value_heads: usize = gguf.require("ssm.time_step_rank")?;
        let value_size: usize = gguf.require("ssm.inner_size")?;
        let heads = DeltaHeads {
            key_heads: gguf.require("ssm.group_count")?,
            value_heads,
            key_dim: gguf.require("ssm.state_size")?,
            value_dim: value_size / value_heads.max(1),
            order,
        };
        Self::new(heads, gguf.require("ssm.conv_kernel")?)
    }

    pub fn rule(&self, config: &DecoderConfig, layer: usize) -> GatedDeltaRule {
        let DeltaHeads { key_heads, value_heads, key_dim, value_dim, .. } = self.heads;
        let value_size = value_heads * value_dim;
        let channels = 2 * key_heads * key_dim + value_size;
        let [q_proj, k_proj, v_proj, z_proj] = self.qkvz_projections(config, layer);
        let [b_proj, a_proj] = self.ba_projections(config, layer);
        // llama.cpp's converter has already turned `A_log` into the rate.
        let to_rate = if config.is_gguf() { Transform::None } else { Transform::NegatedExp };
        GatedDeltaRule {
            heads: self.heads,
            q_proj,
            k_proj,
            v_proj,
            z_proj,
            b_proj,
            a_proj,
            conv: config.causal_conv(layer, CONV, channels, self.taps, false),
            decay_rate: config.vector(layer, A_LOG, value_heads).transformed(to_rate),
            dt_bias: config.vector(layer, DT_BIAS, value_heads),
            // Unlike the model's other norms, this one adds nothing to its weight.
            norm: RmsNorm::new(&config.layout.name_in(layer, NORM), value_dim, config.rms_norm_eps),
            out_proj: config.linear(layer, OUT_PROJ, value_size, config.hidden_size, false),
        }
    }

    fn new(heads: DeltaHeads, taps: usize) -> Result<Self> {
        let DeltaHeads { key_heads, value_heads, key_dim, value_dim, .. } = heads;
        within("linear_num_key_heads", key_heads, MAX_HEADS)?;
        within("linear_num_value_heads", value_heads, MAX_HEADS)?;
        within("linear_key_head_dim", key_dim, MAX_HEAD_DIM)?;
        within("linear_value_head_dim", value_dim, MAX_HEAD_DIM)?;
        if !value_heads.is_multiple_of(key_heads) {
            return Err(Error::invalid(format!(
                "linear_num_key_heads ({key_heads}) must divide linear_num_value_heads \
                 ({value_heads})"
            )));
        }
        Ok(Self { heads, taps: within("linear_conv_kernel_dim", taps, MAX_TAPS)? })
    }

    fn qkvz_projections(&self, config: &DecoderConfig, layer: usize) -> [Projection; 4] {
        let DeltaHeads { key_heads, value_heads, key_dim, value_dim, .. } = self.heads;
        let linear = |name, outputs| config.linear(layer, name, config.hidden_size, outputs, false);
        let keys = key_heads * key_dim;
        let values = value_heads * value_dim;
        let sizes = [keys, keys, values, values];
        if config.layout.has_module(layer, GROUPED_QKVZ_PROJ) {
            let fused = linear(GROUPED_QKVZ_PROJ, sizes.iter().sum());
            return fused.split_groups(key_heads, sizes.map(|size| size / key_heads));
        }
        if config.layout.has_module(layer, JOINED_QKVZ_PROJ) {
            return linear(JOINED_QKVZ_PROJ, sizes.iter().sum()).split(sizes);
        }
        let [q_proj, k_proj, v_proj] =
            linear(QKV_PROJ, 2 * keys + values).split([keys, keys, values]);
        [q_proj, k_proj, v_proj, linear(Z_PROJ, values)]
    }

    fn ba_projections(&self, config: &DecoderConfig, layer: usize) -> [Projection; 2] {
        let DeltaHeads { key_heads, value_heads, .. } = self.heads;
        let linear = |name, outputs| config.linear(layer, name, config.hidden_size, outputs, false);
        if config.layout.has_module(layer, GROUPED_BA_PROJ) {
            let fused = linear(GROUPED_BA_PROJ, 2 * value_heads);
            return fused.split_groups(key_heads, [value_heads / key_heads; 2]);
        }
        if config.layout.has_module(layer, JOINED_BA_PROJ) {
            return linear(JOINED_BA_PROJ, 2 * value_heads).split([value_heads; 2]);
        }
        [B_PROJ, A_PROJ].map(|name| linear(name, value_heads))
    }
}
