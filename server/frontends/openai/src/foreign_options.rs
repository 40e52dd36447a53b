//! The options of other servers, such as vLLM and llama-server, that would change an answer.
//!
//! Clients send many of them by default, so each is accepted with a value that switches it off.

use despina_tensor::Result;
use despina_text::{Encoding, Fields, SamplingParams};
use serde_json::Value;

const LEAVE_OUT: &str = "leave it out";

/// The numeric options that we lack, each with the values that switch it off.
const NUMERIC_OPTIONS: [(&str, &[f64]); 25] = [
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

/// The other options of generation that we lack. Each is off if it is false, zero or empty.
const GENERATION_FEATURES: [&str; 10] = [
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

/// The options of encoders that we lack. Each is off if it is false, zero or empty.
const ENCODER_FEATURES: [&str; 7] = [
    "prompt_name",
    "instruction",
    "chat_template",
    "pooling_type",
    "raw_scores",
    "max_tokens_per_doc",
    "max_tokens_per_query",
];

/// Moves the options that we implement under another name to our own names. Returns whether the
/// request asks for an answer of any length, which llama-server's clients do with a limit of -1.
pub fn translate(fields: &mut Fields) -> Result<bool> {
    if let Some(penalty) = fields.number("repeat_penalty", 0.001..=100.0)? {
        fields.set("repetition_penalty", penalty.into());
    }
    if fields.peek("grammar").is_some_and(|grammar| grammar == "") {
        fields.take("grammar");
    }
    fields.alias("n_cmpl", "n");
    let mut is_unlimited = false;
    for name in ["max_new_tokens", "n_predict"] {
        match fields.integer(name, -1..=u32::MAX.into())? {
            Some(-1) => is_unlimited = true,
            Some(count) => fields.set("max_completion_tokens", (count as u64).into()),
            None => {}
        }
    }
    Ok(is_unlimited)
}

/// Refuses the options of generation that are switched on. `sampling` has been taken from `fields`.
pub fn refuse_for_generation(fields: &mut Fields, sampling: &SamplingParams) -> Result<()> {
    for (name, off_values) in NUMERIC_OPTIONS {
        let is_off =
            |value: &Value| value.as_f64().is_some_and(|number| off_values.contains(&number));
        fields.refuse_unless(name, is_off, LEAVE_OUT)?;
    }
    for name in GENERATION_FEATURES {
        fields.refuse_unless(name, is_off, LEAVE_OUT)?;
    }
    let has_penalty = sampling.repetition_penalty != 1.0
        || sampling.presence_penalty != 0.0
        || sampling.frequency_penalty != 0.0;
    let advice = "penalties have no window, so leave it out";
    fields.refuse_unless("repeat_last_n", |count| !has_penalty || count == -1, advice)?;
    let is_greedy = sampling.temperature == 0.0;
    fields.refuse_unless("do_sample", |on| on == true || is_greedy, "set 'temperature' to 0")?;
    fields.refuse_unless("include_reasoning", |on| on == true, LEAVE_OUT)?;
    fields.refuse_unless(
        "reasoning_format",
        |format| format == "auto" || format == "deepseek",
        LEAVE_OUT,
    )?;
    fields.refuse_unless("samplers", is_default_chain, LEAVE_OUT)
}

/// Refuses the options of encoders that ask for anything but what the model does anyway.
pub fn refuse_for_encoding(fields: &mut Fields, encoding: &Encoding) -> Result<()> {
    for name in ENCODER_FEATURES {
        fields.refuse_unless(name, is_off, LEAVE_OUT)?;
    }
    for name in ["add_special_tokens", "use_activation", "activation"] {
        fields.refuse_unless(name, |on| on == true, LEAVE_OUT)?;
    }
    let advice = "the model's files decide that, so leave it out";
    fields.refuse_unless("normalize", |on| *on == encoding.is_normalized, advice)?;
    // llama-server takes 2 for the Euclidean norm, and -1 for none.
    let norm: i32 = if encoding.is_normalized { 2 } else { -1 };
    fields.refuse_unless("embd_normalize", |given| *given == norm, advice)?;
    for name in ["truncation_side", "truncation_direction"] {
        let own = if encoding.truncates_left { "left" } else { "right" };
        let is_own =
            |side: &Value| side.as_str().is_some_and(|side| side.eq_ignore_ascii_case(own));
        fields.refuse_unless(name, is_own, advice)?;
    }
    fields.refuse_unless("embed_dtype", |kind| kind == "float32", LEAVE_OUT)?;
    fields.refuse_unless("endianness", |order| order == "native" || order == "little", LEAVE_OUT)
}

fn is_off(value: &Value) -> bool {
    match value {
        Value::Array(items) => items.is_empty(),
        Value::Object(members) => members.is_empty(),
        other => other == false || other == "" || other == 0,
    }
}

/// Returns whether a chain of llama-server's samplers has those that we have too, in the default
/// order. The chain is a list of names, or a string with a letter for each.
fn is_default_chain(chain: &Value) -> bool {
    const SHARED: [&str; 4] = ["top_k", "top_p", "min_p", "temperature"];
    match chain {
        Value::Array(names) => {
            names.iter().filter_map(Value::as_str).filter(|name| SHARED.contains(name)).eq(SHARED)
        }
        Value::String(letters) => {
            letters.chars().filter(|&letter| "kpmt".contains(letter)).eq("kpmt".chars())
        }
        _ => false,
    }
}
