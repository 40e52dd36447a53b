//! The options of other servers, such as vLLM and llama-server, that would change an answer.
//!
//! Clients send many of them by default, so each is accepted with a value that switches it off.

use despina_tensor::Result;
use despina_text::{Encoding, Fields, Sampling};
use serde_json::Value;

const OUT: &str = "leave it out";

/// Each with the numbers that switch it off.
const NUMBERS: [(&str, &[f64]); 25] = [
    ("typical_p", &[1.0]),
    ("typ_p", &[1.0]),
    ("tfs_z", &[1.0]),
    ("tfs", &[1.0]),
    ("top_a", &[0.0]),
    ("top_n_sigma", &[-1.0, 0.0]),
    ("min_keep", &[0.0, 1.0]),
    ("mirostat", &[0.0]),
    ("mirostat_mode", &[0.0]),
    ("dynatemp_range", &[0.0]),
    ("xtc_probability", &[0.0]),
    ("dry_multiplier", &[0.0]),
    ("adaptive_target", &[-1.0]),
    ("epsilon_cutoff", &[0.0]),
    ("eta_cutoff", &[0.0]),
    ("penalty_alpha", &[0.0]),
    ("guidance_scale", &[1.0]),
    ("no_repeat_ngram_size", &[0.0]),
    ("num_beams", &[1.0]),
    ("n_probs", &[0.0]),
    ("n_indent", &[0.0]),
    ("t_max_predict_ms", &[-1.0, 0.0]),
    ("reasoning_budget", &[-1.0]),
    ("thinking_budget_tokens", &[-1.0]),
    ("thinking_token_budget", &[-1.0]),
];

/// These are off where they are false or empty.
const FEATURES: [&str; 10] = [
    "grammar_triggers",
    "structural_tag",
    "lora",
    "image_data",
    "response_fields",
    "post_sampling_probs",
    "return_token_ids",
    "return_tokens_as_token_ids",
    "repetition_detection",
    "vllm_xargs",
];

/// Those of encoders, likewise.
const ENCODER_FEATURES: [&str; 7] = [
    "prompt_name",
    "instruction",
    "chat_template",
    "pooling_type",
    "raw_scores",
    "max_tokens_per_doc",
    "max_tokens_per_query",
];

/// Gives options our names. Returns whether the request asks for an answer of any length.
pub fn rename(fields: &mut Fields) -> Result<bool> {
    if let Some(penalty) = fields.number("repeat_penalty", 0.001..=100.0)? {
        fields.set("repetition_penalty", penalty.into());
    }
    if fields.peek("grammar").is_some_and(|grammar| grammar == "") {
        fields.take("grammar");
    }
    fields.alias("n_cmpl", "n");
    let mut is_endless = false;
    for name in ["max_new_tokens", "n_predict"] {
        match fields.integer(name, -1..=u32::MAX.into())? {
            Some(-1) => is_endless = true,
            Some(count) => fields.set("max_completion_tokens", (count as u64).into()),
            None => {}
        }
    }
    Ok(is_endless)
}

/// For the fields that are left once `sampling` has been read.
pub fn refuse_for_generation(fields: &mut Fields, sampling: &Sampling) -> Result<()> {
    for (name, off) in NUMBERS {
        fields.refuse_unless(name, |it| it.as_f64().is_some_and(|it| off.contains(&it)), OUT)?;
    }
    FEATURES.into_iter().try_for_each(|name| fields.refuse_unless(name, is_off, OUT))?;
    let has_penalty = sampling.repetition_penalty != 1.0
        || sampling.presence_penalty != 0.0
        || sampling.frequency_penalty != 0.0;
    let advice = "penalties have no window, so leave it out";
    fields.refuse_unless("repeat_last_n", |count| !has_penalty || count == -1, advice)?;
    let is_greedy = sampling.temperature == 0.0;
    fields.refuse_unless("do_sample", |on| on == true || is_greedy, "set 'temperature' to 0")?;
    fields.refuse_unless("include_reasoning", |on| on == true, OUT)?;
    fields.refuse_unless("reasoning_format", |it| it == "auto" || it == "deepseek", OUT)?;
    fields.refuse_unless("samplers", is_default_chain, OUT)
}

pub fn refuse_for_encoding(fields: &mut Fields, encoding: &Encoding) -> Result<()> {
    ENCODER_FEATURES.into_iter().try_for_each(|name| fields.refuse_unless(name, is_off, OUT))?;
    for name in ["add_special_tokens", "use_activation", "activation"] {
        fields.refuse_unless(name, |on| on == true, OUT)?;
    }
    let advice = "the model's files decide that, so leave it out";
    fields.refuse_unless("normalize", |on| *on == encoding.is_normalized, advice)?;
    let norm: i32 = if encoding.is_normalized { 2 } else { -1 };
    fields.refuse_unless("embd_normalize", |given| *given == norm, advice)?;
    for name in ["truncation_side", "truncation_direction"] {
        let own = if encoding.truncates_left { "left" } else { "right" };
        let is_own = |side: &Value| side.as_str().is_some_and(|it| it.eq_ignore_ascii_case(own));
        fields.refuse_unless(name, is_own, advice)?;
    }
    fields.refuse_unless("embed_dtype", |kind| kind == "float32", OUT)?;
    fields.refuse_unless("endianness", |order| order == "native" || order == "little", OUT)
}

fn is_off(value: &Value) -> bool {
    match value {
        Value::Array(items) => items.is_empty(),
        Value::Object(members) => members.is_empty(),
        other => other == false || other == "" || other == 0,
    }
}

/// Whether it has the samplers that we have too, in the order that llama-server has by default.
fn is_default_chain(chain: &Value) -> bool {
    const SHARED: [&str; 4] = ["top_k", "top_p", "min_p", "temperature"];
    match chain {
        Value::Array(names) => {
            names.iter().filter_map(Value::as_str).filter(|name| SHARED.contains(name)).eq(SHARED)
        }
        Value::String(letters) => {
            letters.chars().filter(|it| "kpmt".contains(*it)).eq("kpmt".chars())
        }
        _ => false,
    }
}
