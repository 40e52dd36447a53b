//! The keys of generation_config.json: those that we apply, those that we cannot, and those that
//! change no answer.

use serde_json::{Map, Value};

/// The keys that our sampler and scheduler apply.
const APPLIED: [&str; 8] = [
    "do_sample",
    "eos_token_id",
    "max_new_tokens",
    "min_p",
    "repetition_penalty",
    "temperature",
    "top_k",
    "top_p",
];

/// The keys that we do not apply, each with its neutral values. Such a key would change an answer
/// unless its value is null, false, empty or neutral.
const UNAPPLIED: [(&str, &[f64]); 30] = [
    ("bad_words_ids", &[]),
    ("begin_suppress_tokens", &[]),
    ("constraints", &[]),
    ("dola_layers", &[]),
    ("encoder_no_repeat_ngram_size", &[0.0]),
    ("encoder_repetition_penalty", &[1.0]),
    ("epsilon_cutoff", &[0.0]),
    ("eta_cutoff", &[0.0]),
    ("exponential_decay_length_penalty", &[]),
    ("force_words_ids", &[]),
    ("forced_bos_token_id", &[]),
    ("forced_decoder_ids", &[]),
    ("forced_eos_token_id", &[]),
    ("guidance_scale", &[1.0]),
    // This length includes the prompt, which has at least one token.
    ("min_length", &[0.0, 1.0]),
    ("min_new_tokens", &[0.0]),
    ("no_repeat_ngram_size", &[0.0]),
    ("num_beams", &[1.0]),
    ("penalty_alpha", &[0.0]),
    ("sequence_bias", &[]),
    ("stop_strings", &[]),
    ("suppress_tokens", &[]),
    ("token_healing", &[]),
    ("top_h", &[]),
    ("typical_p", &[1.0]),
    ("watermarking_config", &[]),
    // These keys come from GGUF files.
    ("mirostat", &[0.0]),
    ("penalty_last_n", &[-1.0]),
    ("sequence", &[]),
    ("xtc_probability", &[0.0]),
];

/// The keys that change no answer. They are about speed, the form of PyTorch's result, beam search,
/// or something that each request decides.
const HARMLESS: [&str; 40] = [
    "_commit_hash",
    "_from_model_config",
    "assistant_confidence_threshold",
    "assistant_early_exit",
    "assistant_lookbehind",
    "attn_implementation",
    "bos_token_id",
    "cache_config",
    "cache_implementation",
    "compile_config",
    "continuous_batching_config",
    "decoder_start_token_id",
    "disable_compile",
    "diversity_penalty",
    "early_stopping",
    "is_assistant",
    "length_penalty",
    "low_memory",
    "max_cache_len",
    "max_length",
    "max_matching_ngram_size",
    "max_time",
    "num_assistant_tokens",
    "num_assistant_tokens_schedule",
    "num_beam_groups",
    "num_return_sequences",
    "output_attentions",
    "output_hidden_states",
    "output_logits",
    "output_scores",
    "pad_token_id",
    "prefill_chunk_size",
    "prompt_lookup_num_tokens",
    "remove_invalid_values",
    "renormalize_logits",
    "return_dict_in_generate",
    "target_lookbehind",
    "transformers_version",
    "use_cache",
    "use_mtp",
];

pub fn is_known(key: &str) -> bool {
    APPLIED.contains(&key)
        || HARMLESS.contains(&key)
        || UNAPPLIED.iter().any(|(name, _)| *name == key)
}

/// Returns the keys of a generation config that ask for something that we do not do.
pub fn unapplied_keys(generation: &Map<String, Value>) -> impl Iterator<Item = &'static str> {
    let is_set = |(name, neutral): &(&str, &[f64])| match generation.get(*name) {
        None | Some(Value::Null | Value::Bool(false)) => false,
        Some(Value::Number(number)) => {
            number.as_f64().is_none_or(|value| !neutral.contains(&value))
        }
        Some(Value::Array(items)) => !items.is_empty(),
        Some(Value::Object(entries)) => !entries.is_empty(),
        Some(_) => true,
    };
    UNAPPLIED.into_iter().filter(is_set).map(|(name, _)| name)
}
