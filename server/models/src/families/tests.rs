//! What a config.json alone decides. `tests/test_llm_weights.py` compares each family's arithmetic
//! with `transformers`.

use serde_json::{Value, json};

use super::{FAMILIES, WRAPPERS};
use crate::{
    ModelSpec,
    spec::{FeedForward, KvSource, Mixer},
};

/// Returns a small config of `model_type` with `changes`.
fn config(model_type: &str, changes: Value) -> Value {
    let mut config = json!({
        "model_type": model_type, "vocab_size": 100, "hidden_size": 64, "intermediate_size": 96,
        "num_hidden_layers": 6, "num_attention_heads": 8, "num_key_value_heads": 4,
    });
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    config
}

fn try_build(config: &Value) -> despina_tensor::Result<ModelSpec> {
    ModelSpec::from_config(config.to_string().as_bytes())
}

#[track_caller]
fn build(model_type: &str, changes: Value) -> ModelSpec {
    try_build(&config(model_type, changes)).unwrap()
}

#[track_caller]
fn check_refusal(model_type: &str, changes: Value, words: &str) {
    let error = try_build(&config(model_type, changes)).err().expect("the config was accepted");
    assert!(error.message().contains(words), "{error}");
}

fn windows(spec: &ModelSpec) -> Vec<Option<usize>> {
    spec.attentions().map(|attention| attention.sliding_window).collect()
}

#[test]
fn every_type_is_described_from_its_config_alone() {
    for family in FAMILIES {
        let spec = build(family.model_type, json!({"architectures": [family.class]}));
        assert_eq!((spec.model_type, spec.layers.len()), (family.model_type, 6));
        assert_eq!(spec.unknown_keys, [""; 0], "{}", family.model_type);
    }
    for wrapper in WRAPPERS {
        let outer = json!({
            "model_type": wrapper.model_type, "architectures": [wrapper.class], "outer": 1,
            "text_config": config(wrapper.text_family.model_type, json!({"inner": 1})),
            "vision_config": {"hidden_size": 8}, "image_token_index": 7,
        });
        let spec = try_build(&outer).unwrap();
        assert_eq!((spec.model_type, spec.hidden_size), (wrapper.model_type, 64));
        assert_eq!(spec.unknown_keys, ["inner", "outer"]);
    }
}

#[test]
fn a_setting_that_is_not_implemented_is_refused_by_name() {
    let cases = [
        ("deepseek_v3", "scoring_func", json!("softmax")),
        ("deepseek_v3", "topk_method", json!("greedy")),
        ("deepseek_v3", "moe_layer_freq", json!(2)),
        ("gemma2", "use_bidirectional_attention", json!(true)),
        ("gemma3_text", "attn_logit_softcapping", json!(50)),
        ("gemma3_text", "use_bidirectional_attention", json!(true)),
        ("gemma3_text", "hidden_activation", json!("relu")),
        ("gemma3_text", "per_layer_config", json!({"0": {"head_dim": 8}})),
        ("gemma4_text", "attn_logit_softcapping", json!(50)),
        ("gemma4_text", "use_bidirectional_attention", json!("all")),
        ("gemma4_text", "per_layer_config", json!({"0": {"skip": ["mlp"]}})),
        ("gemma4_text", "per_layer_config", json!({"6": {"head_dim": 8}})),
        ("gpt_oss", "hidden_act", json!("gelu")),
        ("lfm2", "layer_types", json!(vec!["sliding_attention"; 6])),
        ("qwen3_5_text", "output_gate_type", json!("sigmoid")),
        ("qwen3_5_moe_text", "norm_topk_prob", json!(false)),
        ("qwen3_next", "sliding_window", json!(16)),
        ("qwen3_moe", "rope_parameters", json!({"full_attention": {}})),
    ];
    for (model_type, key, value) in cases {
        check_refusal(model_type, json!({key: value}), key);
    }
    check_refusal("mistral3", json!({"text_config": {"model_type": "mistral4"}}), "'mistral4'");
    check_refusal("gemma3", json!({}), "'text_config'");
}

#[test]
fn sizes_that_an_engine_cannot_run_are_refused() {
    let cases = [
        ("mixtral", json!({"num_local_experts": 1025}), "1025, but must be 1 to 1024"),
        ("mixtral", json!({"num_local_experts": 1024, "num_hidden_layers": 65}), "all layers"),
        ("mixtral", json!({"num_experts_per_tok": 9}), "9, but must be 1 to 8"),
        ("deepseek_v3", json!({"n_group": 7}), "n_group (7) must divide"),
        ("deepseek_v3", json!({"n_group": 256}), "groups of at least 2"),
        ("deepseek_v3", json!({"n_group": 128, "topk_group": 3}), "must hold"),
        ("deepseek_v3", json!({"topk_group": 9}), "topk_group is 9"),
        ("deepseek_v3", json!({"kv_lora_rank": 4097}), "kv_lora_rank is 4097"),
        ("deepseek_v3", json!({"qk_rope_head_dim": 7}), "must be even"),
        ("qwen3_next", json!({"linear_num_key_heads": 5}), "must divide"),
        ("qwen3_next", json!({"linear_conv_kernel_dim": 17}), "must be 1 to 16"),
        ("gemma2", json!({"attn_logit_softcapping": 0}), "must be above 0"),
        ("gemma2", json!({"attn_logit_softcapping": 1001}), "must be at most 1000"),
        ("gemma4_text", json!({"num_kv_shared_layers": 6}), "must be less than"),
        ("gemma4_text", json!({"num_kv_shared_layers": 1}), "makes layer 5 share"),
        ("gemma4_text", json!({"vocab_size_per_layer_input": 99}), "is 99"),
        ("gemma4_text", json!({"final_logit_softcapping": 0}), "must be above 0"),
    ];
    for (model_type, changes, words) in cases {
        check_refusal(model_type, changes, words);
    }
}

#[test]
fn no_family_takes_a_size_of_zero_or_overflows_on_a_huge_one() {
    let keys = [
        ("deepseek_v3", &["n_routed_experts", "n_group", "q_lora_rank", "v_head_dim"][..]),
        ("gemma4_text", &["global_head_dim", "intermediate_size", "vocab_size_per_layer_input"]),
        ("gpt_oss", &["intermediate_size", "num_experts_per_tok", "num_attention_heads"]),
        (
            "lfm2",
            &["block_ff_dim", "block_ffn_dim_multiplier", "block_multiple_of", "conv_L_cache"],
        ),
        ("qwen3_next", &["linear_key_head_dim", "shared_expert_intermediate_size"]),
    ];
    for (model_type, keys) in keys {
        for key in keys {
            for size in [0, u64::MAX] {
                check_refusal(model_type, json!({*key: size}), "must be");
            }
        }
    }
}

#[test]
fn gemma_2_has_both_caps_unless_its_config_makes_them_null() {
    let caps = |spec: &ModelSpec| (spec.attentions().last().unwrap().score_cap, spec.logits_cap);
    let spec = build("gemma2", json!({}));
    assert_eq!(caps(&spec), (Some(50.0), Some(30.0)));
    assert_eq!(windows(&spec), [Some(4096), None].repeat(3));
    let nulls = json!({"attn_logit_softcapping": null, "final_logit_softcapping": null});
    assert_eq!(caps(&build("gemma2", nulls)), (None, None));
}

#[test]
fn gemma_3s_older_keys_mean_what_the_newer_ones_do() {
    let older = json!({
        "sliding_window_pattern": 3, "rope_theta": 5e4, "rope_local_base_freq": 300,
        "rope_scaling": {"rope_type": "linear", "factor": 8},
    });
    let pattern = ["sliding_attention", "sliding_attention", "full_attention"];
    let newer = json!({
        "layer_types": pattern.repeat(2),
        "rope_parameters": {
            "sliding_attention": {"rope_theta": 300},
            "full_attention": {"rope_type": "linear", "factor": 8, "rope_theta": 5e4},
        },
    });
    let spec = build("gemma3_text", older);
    assert_eq!(json!(spec), json!(build("gemma3_text", newer)));
    assert_eq!(windows(&spec), [Some(4096), Some(4096), None].repeat(2));
    let first_frequency =
        |layer| spec.attentions().nth(layer)?.rope.as_ref().map(|rope| rope.frequencies[0]);
    assert_eq!([first_frequency(0), first_frequency(2)], [Some(1.0), Some(0.125)]);
}

#[test]
fn gemma_4s_last_layers_share_the_keys_of_the_last_owner_of_their_type() {
    let [window, full] = ["sliding_attention", "full_attention"];
    // The last layer becomes one with full attention.
    let layer_types = [window, full, window, window, window, window];
    let spec = build("gemma4_text", json!({"layer_types": layer_types, "num_kv_shared_layers": 2}));
    let sources = spec.attentions().map(|attention| match attention.kv {
        KvSource::Own(_) => None,
        KvSource::Layer(source) => Some(source),
    });
    assert_eq!(sources.collect::<Vec<_>>(), [None, None, None, None, Some(3), Some(1)]);
    let head_dims: Vec<_> = spec.attentions().map(|attention| attention.heads.head_dim).collect();
    assert_eq!(head_dims, [256, 512, 256, 256, 256, 512]);
}

#[test]
fn each_layer_gets_the_blocks_that_its_config_places_there() {
    // A letter stands for a layer's mixer, and is a capital if the layer has experts.
    let plan = |model_type, changes| -> String {
        let letters = build(model_type, changes).layers.into_iter().map(|layer| {
            let letter = match layer.mixer {
                Mixer::Attention(_) => 'a',
                Mixer::LatentAttention(_) => 'l',
                Mixer::GatedDeltaRule(_) => 'd',
                Mixer::ShortConv(_) => 'c',
            };
            match layer.feed_forward {
                FeedForward::Dense(_) => letter,
                FeedForward::Experts(_) => letter.to_ascii_uppercase(),
            }
        });
        letters.collect()
    };
    assert_eq!(plan("deepseek_v3", json!({})), "lllLLL");
    assert_eq!(plan("glm4_moe_lite", json!({})), "lLLLLL");
    assert_eq!(
        plan("qwen3_moe", json!({"decoder_sparse_step": 2, "mlp_only_layers": [3]})),
        "aAaaaA"
    );
    assert_eq!(plan("qwen3_next", json!({})), "DDDADD");
    assert_eq!(plan("qwen3_5_text", json!({"full_attention_interval": 2})), "dadada");
    assert_eq!(plan("lfm2", json!({"full_attn_idxs": [2, 5]})), "ccacca");
}
