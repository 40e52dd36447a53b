//! Small models with seeded weights, in which no size is a whole number of vectors.

use std::{collections::BTreeMap, fs};

use despina_engine::{KvFormat, Program, program::MatrixSpec};
use despina_models::{
    ModelSpec,
    spec::{Projection, Transform},
};
use fastrand::Rng;
use serde_json::{Value, json};
use tempfile::TempDir;

pub const VOCABULARY: usize = 97;

const FULL: &str = "full_attention";
const SLIDING: &str = "sliding_attention";
const LINEAR: &str = "linear_attention";

/// Every layer attends to every token.
pub fn plain() -> Value {
    json!({"model_type": "qwen2", "tie_word_embeddings": true})
}

/// The second layer's window is longer than a span.
pub fn long_window() -> Value {
    json!({
        "model_type": "qwen2", "use_sliding_window": true, "sliding_window": 150,
        "layer_types": [FULL, SLIDING, FULL],
    })
}

/// Every layer has a window, which is shorter than a page.
pub fn only_windows() -> Value {
    json!({"model_type": "mistral", "sliding_window": 11})
}

/// Attention's scores are capped.
pub fn gemma2() -> Value {
    json!({
        "model_type": "gemma2", "sliding_window": 37, "query_pre_attn_scalar": 9,
        "attn_logit_softcapping": 1.5,
    })
}

/// There are experts with biases, attention sinks and windows.
pub fn gpt_oss() -> Value {
    json!({
        "model_type": "gpt_oss", "num_local_experts": 7, "num_experts_per_tok": 3,
        "sliding_window": 37, "layer_types": [SLIDING, FULL, SLIDING],
    })
}

/// There are latent attention, groups of experts and a shared one.
pub fn deepseek() -> Value {
    json!({
        "model_type": "deepseek_v3", "num_key_value_heads": 6, "head_dim": 12, "q_lora_rank": 52,
        "kv_lora_rank": 36, "qk_nope_head_dim": 20, "qk_rope_head_dim": 12, "v_head_dim": 28,
        "n_routed_experts": 9, "n_group": 3, "topk_group": 2, "num_experts_per_tok": 3,
        "moe_intermediate_size": 44, "first_k_dense_replace": 1,
    })
}

/// There are windows, layers that share keys and values, per-layer inputs and experts.
pub fn gemma4() -> Value {
    json!({
        "model_type": "gemma4_text", "num_hidden_layers": 4, "global_head_dim": 40,
        "sliding_window": 37, "layer_types": [SLIDING, FULL, SLIDING, FULL],
        "num_kv_shared_layers": 2, "hidden_size_per_layer_input": 12,
        "vocab_size_per_layer_input": VOCABULARY, "final_logit_softcapping": 6.0,
        "enable_moe_block": true, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 44,
    })
}

/// Short convolutions come before and after the attention.
pub fn lfm2() -> Value {
    json!({
        "model_type": "lfm2", "layer_types": ["conv", FULL, "conv"], "block_auto_adjust_ff_dim": false,
    })
}

/// There are delta rules, gated attention, and experts with a gated shared one.
pub fn qwen3_5() -> Value {
    json!({
        "model_type": "qwen3_5_moe_text", "head_dim": 40, "layer_types": [LINEAR, FULL, LINEAR],
        "linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_key_head_dim": 20,
        "linear_value_head_dim": 84, "num_experts": 7, "num_experts_per_tok": 3,
        "moe_intermediate_size": 44, "shared_expert_intermediate_size": 52,
    })
}

/// Writes the model whose config has these `settings`, with each weight that its program names.
pub fn write(settings: Value) -> TempDir {
    let mut config = json!({
        "vocab_size": VOCABULARY, "hidden_size": 40, "intermediate_size": 72, "num_hidden_layers": 3,
        "num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 20,
    });
    config.as_object_mut().unwrap().extend(settings.as_object().unwrap().clone());
    let config = config.to_string();
    let program =
        Program::lower(&ModelSpec::from_config(config.as_bytes()).unwrap(), KvFormat::F16);

    let mut rng = Rng::with_seed(1);
    let mut header = json!({});
    let mut data = Vec::new();
    for (name, (shape, middle)) in tensors_of(&program) {
        let start = data.len();
        let values = 0..shape.iter().product::<usize>();
        data.extend(values.flat_map(|_| (middle + rng.f32() - 0.5).to_le_bytes()));
        header[name] = json!({"dtype": "F32", "shape": shape, "data_offsets": [start, data.len()]});
    }
    let header = header.to_string().into_bytes();
    let file = [&header.len().to_le_bytes()[..], &header, &data].concat();
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("model.safetensors"), file).unwrap();
    fs::write(folder.path().join("config.json"), config).unwrap();
    folder
}

/// Returns the shape of each tensor, and the middle of its values.
fn tensors_of(program: &Program) -> BTreeMap<String, (Vec<usize>, f32)> {
    let mut tensors = BTreeMap::new();
    for projection in program.matrices.iter().flat_map(projections_of) {
        let Projection { weight, bias, shape, .. } = projection;
        tensors.insert(weight.clone(), (shape.clone(), 0.0));
        tensors.extend(bias.clone().map(|name| (name, (projection.bias_shape(), 0.0))));
    }
    let norms = program.norms.iter().flat_map(|norm| &norm.weight);
    for parameter in norms.chain(&program.parameters) {
        let middle = match parameter.transform {
            // A state that decays slowly still shows a wrong token long afterwards.
            Transform::NegatedExp => -5.0,
            Transform::PlusOne => 0.0,
            Transform::None | Transform::Times(_) => 1.0,
        };
        tensors.insert(parameter.name.clone(), (parameter.shape.clone(), middle));
    }
    tensors
}

fn projections_of(matrix: &MatrixSpec) -> &[Projection] {
    match matrix {
        MatrixSpec::Concatenated(all) | MatrixSpec::Router(all) | MatrixSpec::Stack(all) => all,
        MatrixSpec::Vocabulary(table) => std::slice::from_ref(table),
        MatrixSpec::GateUp { pairs, .. } => pairs.as_flattened(),
    }
}
