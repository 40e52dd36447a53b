//! Finds the control tokens and the end tokens of a GGUF vocabulary.
//!
//! GGUF keeps no list of end tokens, and converters often give a control token another type. So
//! llama.cpp knows these tokens by their names, and we do the same.

use despina_models::Metadata;
use despina_tensor::Result;
use despina_text::{GgufVocabulary, Token, TokenType};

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

/// GLM ends its turn by beginning the user's or a tool's. Other families have the first of these
/// tokens too, but do not end with it.
const GLM_END_TOKENS: [&str; 2] = ["<|user|>", "<|observation|>"];

/// Gemma 4's tokenizer.json makes these markers special, but the converter does not.
const SPECIAL_MARKERS: [&str; 7] = [
    "<|channel>",
    "<channel|>",
    "<|tool_call>",
    "<tool_call|>",
    "<|tool_response>",
    "<tool_response|>",
    "<|\"|>",
];

/// DeepSeek's and Kimi's own files do not make the markers of reasoning and of a call special, but
/// the converter does. These are the beginnings of those markers.
const ORDINARY_MARKER_PREFIXES: [&str; 7] = [
    "<think>",
    "</think>",
    "<｜tool▁",
    "<|tool_calls_section_",
    "<|tool_call_begin|>",
    "<|tool_call_argument_begin|>",
    "<|tool_call_end|>",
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

/// Gives the markers of tool calls and reasoning the types that they have in the original model, so
/// that an answer is the same from a GGUF file as from a folder.
pub fn restore_marker_types(vocabulary: &mut GgufVocabulary) {
    if vocabulary.model == "gemma4" {
        for marker in SPECIAL_MARKERS {
            if let Some(token) = vocabulary.find(marker) {
                vocabulary.set_type(token, TokenType::Control);
            }
        }
    }
    if ["deepseek-v3", "kimi-k2"].contains(&vocabulary.pre.as_str()) {
        for token in 0..vocabulary.tokens.len() as Token {
            let spelling = &vocabulary.tokens[token as usize];
            if ORDINARY_MARKER_PREFIXES.iter().any(|prefix| spelling.starts_with(prefix)) {
                vocabulary.set_type(token, TokenType::UserDefined);
            }
        }
    }
}

/// Marks the tokens that are known by their spelling as control tokens. Returns all end tokens.
pub fn mark_control_tokens(
    metadata: &Metadata,
    vocabulary: &mut GgufVocabulary,
) -> Result<Vec<Token>> {
    let mut ends = end_tokens_by_spelling(vocabulary);
    let mut controls = ends.clone();
    for Infill { roles, spellings, ends_answer } in INFILL {
        let mut stated = None;
        for role in roles {
            stated = stated.or(token_id(metadata, role)?);
        }
        let by_spelling = || spellings.iter().find_map(|name| vocabulary.find(name));
        let Some(token) = stated.or_else(by_spelling) else {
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
        vocabulary.set_type(token, TokenType::Control);
    }
    ends.sort_unstable();
    ends.dedup();
    Ok(ends)
}

fn end_tokens_by_spelling(vocabulary: &GgufVocabulary) -> Vec<Token> {
    let has = |name| vocabulary.find(name).is_some();
    let has_channels =
        (has("<|return|>") || has("<|flush|>")) && (has("<|call|>") || has("<|calls|>"));
    let is_gemma = has("<end_of_turn>") || has("<|tool_response>");
    let is_qwen = vocabulary.pre.starts_with("qwen");
    let ends_answer = |name: &str, token: Token| match name {
        // Harmony's `<|end|>` closes only a part of an answer.
        "<|end|>" => !has_channels,
        // For Gemma and Qwen, `</s>` is an HTML tag.
        "</s>" if is_gemma || is_qwen => vocabulary.has_type(token, TokenType::Control),
        _ => true,
    };
    let mut names = END_TOKENS.to_vec();
    if GLM_END_TOKENS.into_iter().all(has) {
        names.extend(GLM_END_TOKENS);
    }
    let find_end = |name| vocabulary.find(name).filter(|&token| ends_answer(name, token));
    names.into_iter().filter_map(find_end).collect()
}
