//! Finds the control tokens and the end tokens of a GGUF vocabulary.
//!
//! GGUF keeps no list of end tokens, and converters often give a control token another type. So
//! llama.cpp knows these tokens by their names, and we do the same.

use despina_models::Metadata;
use despina_tensor::Result;
use despina_text::{GgufVocabulary, Token};

use super::keys::token_id;

/// The spellings of tokens that end an answer.
const END_TOKENS: [&str; 24] = [
    "</s>",
    "<EOT>",
    "<end_of_turn>",
    "<end_of_utterance>",
    "<eos>",
    "<turn|>",
    "<|call|>",
    "<|calls|>",
    "<|end_of_text|>",
    "<|endoftext|>",
    "<|end|>",
    "<|eom_id|>",
    "<|eot_id|>",
    "<|eot|>",
    "<|flush|>",
    "<|ifm|im_end|>",
    "<|im_end|>",
    "<|return|>",
    "<|tool_response>",
    "<｜end▁of▁sentence｜>",
    "[EOS]",
    "[EOT]",
    "[e~[",
    "_<EOT>",
];

/// A token for filling in the middle of a text.
struct Infill {
    /// The token's roles in the metadata's keys. If no such key exists, its spelling identifies it.
    roles: &'static [&'static str],
    spellings: &'static [&'static str],
    ends_answer: bool,
}

const INFILL: [Infill; 6] = [
    Infill {
        roles: &["prefix", "fim_pre"],
        spellings: &[
            "<|fim_prefix|>",
            "<fim-prefix>",
            "<fim_prefix>",
            "<｜fim▁begin｜>",
            "<PRE>",
            "▁<PRE>",
            "<|code_prefix|>",
            "<|prefix|>",
        ],
        ends_answer: false,
    },
    Infill {
        roles: &["suffix", "fim_suf"],
        spellings: &[
            "<|fim_suffix|>",
            "<fim-suffix>",
            "<fim_suffix>",
            "<｜fim▁hole｜>",
            "<SUF>",
            "▁<SUF>",
            "<|code_suffix|>",
            "<|suffix|>",
        ],
        ends_answer: false,
    },
    Infill {
        roles: &["middle", "fim_mid"],
        spellings: &[
            "<|fim_middle|>",
            "<fim-middle>",
            "<fim_middle>",
            "<｜fim▁end｜>",
            "<MID>",
            "▁<MID>",
            "<|code_middle|>",
            "<|middle|>",
        ],
        ends_answer: false,
    },
    Infill {
        roles: &["fim_pad"],
        spellings: &["<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"],
        ends_answer: true,
    },
    Infill {
        roles: &["fim_rep"],
        spellings: &["<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"],
        ends_answer: true,
    },
    Infill { roles: &["fim_sep"], spellings: &["<|file_sep|>"], ends_answer: true },
];

/// Marks the tokens that are known by their spelling as control tokens. Returns all end tokens.
pub fn mark_control_tokens(
    metadata: &Metadata,
    vocabulary: &mut GgufVocabulary,
) -> Result<Vec<Token>> {
    let find =
        |name: &str| vocabulary.tokens.iter().position(|token| token == name).map(|id| id as Token);
    let has = |name| find(name).is_some();
    // Harmony's `<|end|>` closes only a part of an answer, and Gemma's `</s>` is an HTML tag.
    let has_channels =
        (has("<|return|>") || has("<|flush|>")) && (has("<|call|>") || has("<|calls|>"));
    let is_ordinary = |name: &str| match name {
        "<|end|>" => has_channels,
        "</s>" => has("<|tool_response>"),
        _ => false,
    };
    let names = END_TOKENS.into_iter().filter(|name| !is_ordinary(name));
    let mut ends: Vec<_> = names.filter_map(find).collect();
    let mut controls = ends.clone();
    for Infill { roles, spellings, ends_answer } in INFILL {
        let mut stated = None;
        for role in roles {
            stated = stated.or(token_id(metadata, role)?);
        }
        let Some(token) = stated.or_else(|| spellings.iter().find_map(|name| find(name))) else {
            continue;
        };
        if stated.is_none() {
            controls.push(token);
        }
        if ends_answer {
            ends.push(token);
        }
    }
    for role in ["eos", "eot", "eom"] {
        ends.extend(token_id(metadata, role)?);
    }
    for token in controls {
        vocabulary.make_control(token);
    }
    ends.sort_unstable();
    ends.dedup();
    Ok(ends)
}
