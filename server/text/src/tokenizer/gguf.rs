//! Rebuilds a tokenizer.json from the vocabulary in a GGUF file, so that the `tokenizers` crate gives
//! a text the ids that llama.cpp does.

use std::collections::HashMap;

use despina_base::spelling;
use despina_tensor::{Error, Quoted, Result};
use serde_json::{Value, json};

use super::pre_tokenizer::PreTokenizer;
use crate::Token;

/// The values of a GGUF file's `tokenizer.ggml` keys.
pub struct GgufVocabulary {
    /// The kind of tokenizer: `gpt2` for byte-level BPE, or `llama` for SentencePiece.
    pub model: String,
    /// The name of the pre-tokenizer, which splits a text into words.
    pub pre: String,
    pub tokens: Vec<String>,
    /// Each token's type, as llama.cpp numbers them.
    pub types: Vec<i32>,
    /// The merges of byte-level BPE, in order. Each is two tokens with a space between them.
    pub merges: Vec<String>,
    /// Each token's SentencePiece score.
    pub scores: Vec<f32>,
    pub unknown: Option<Token>,
    /// The BOS token, if one goes before every text.
    pub bos: Option<Token>,
    /// The EOS token, if one goes after every text.
    pub eos: Option<Token>,
    /// Whether SentencePiece puts a space before a text.
    pub add_space_prefix: bool,
    /// Whether a text is first put in Unicode's form NFC, or `None` if the file does not say.
    pub is_nfc: Option<bool>,
    /// Whether an added token swallows the white space after it (`rstrip`), as Phi-3's do.
    pub strips_after_special: bool,
}

// These are the values of `tokenizer.ggml.token_type` that matter here.
const NORMAL: i32 = 1;
const UNKNOWN: i32 = 2;
const CONTROL: i32 = 3;
const USER_DEFINED: i32 = 4;

/// The added tokens of Phi-3 that do not swallow the white space after them.
const NEVER_STRIPPING: [&str; 3] = ["<unk>", "<s>", "<|endoftext|>"];
/// The most ways of cutting one token in two that are tried, which bounds the time for a huge token.
const MAX_CUTS_OF_A_TOKEN: usize = 256;

impl GgufVocabulary {
    /// Returns whether a text gets a BOS token if the file has no `add_bos_token`.
    pub fn adds_bos_by_default(model: &str, pre: &str) -> bool {
        model == "llama"
            || PreTokenizer::from_gguf_name(pre).is_some_and(PreTokenizer::adds_bos_by_default)
    }

    /// Makes a token a control token, which answers do not show, whatever type the file gave it.
    pub fn make_control(&mut self, token: Token) {
        if self.types.len() < self.tokens.len() {
            self.types.resize(self.tokens.len(), NORMAL);
        }
        if let Some(token_type) = self.types.get_mut(token as usize) {
            *token_type = CONTROL;
        }
    }

    /// Returns the content of the tokenizer.json.
    pub(super) fn to_json(&self) -> Result<Vec<u8>> {
        // The order is reversed so that, of two tokens that are spelt alike, a text gets the first.
        let ids: HashMap<&str, Token> =
            self.tokens.iter().enumerate().rev().map(|(id, name)| (&**name, id as Token)).collect();
        let mut tokenizer = match self.model.as_str() {
            "gpt2" => self.byte_level_rules()?,
            "llama" => self.sentence_piece_rules(&ids),
            other => return Err(unsupported("tokenizer", other, ["gpt2", "llama"])),
        };
        tokenizer["model"]["type"] = "BPE".into();
        tokenizer["model"]["vocab"] = json!(ids);
        tokenizer["added_tokens"] = self.added_tokens().into();
        tokenizer["post_processor"] = self.post_processor()?;
        Ok(tokenizer.to_string().into_bytes())
    }

    /// Returns the parts of a tokenizer.json that are particular to byte-level BPE.
    fn byte_level_rules(&self) -> Result<Value> {
        let Some(pre_tokenizer) = PreTokenizer::from_gguf_name(&self.pre) else {
            return Err(unsupported("pre-tokenizer", &self.pre, PreTokenizer::gguf_names()));
        };
        let pattern = pre_tokenizer.pattern();
        let uses_gpt2_pattern = pattern.is_none();
        let mut steps = Vec::new();
        if let Some(pattern) = pattern {
            steps.push(json!({
                "type": "Split",
                "pattern": {"Regex": pattern},
                "behavior": "Isolated",
                "invert": false,
            }));
        }
        if pre_tokenizer == PreTokenizer::Gpt2SingleDigits {
            steps.push(json!({"type": "Digits", "individual_digits": true}));
        }
        steps.push(json!({
            "type": "ByteLevel",
            "add_prefix_space": false,
            "trim_offsets": false,
            "use_regex": uses_gpt2_pattern,
        }));
        let is_nfc = self.is_nfc.unwrap_or(pre_tokenizer == PreTokenizer::Qwen2);
        let normalizer = if is_nfc { json!({"type": "NFC"}) } else { Value::Null };
        let merges: Vec<_> = self.merges.iter().filter_map(|pair| pair.split_once(' ')).collect();
        Ok(json!({
            "normalizer": normalizer,
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
            "decoder": {
                "type": "ByteLevel",
                "add_prefix_space": false,
                "trim_offsets": false,
                "use_regex": true,
            },
            "model": {"merges": merges, "ignore_merges": pre_tokenizer.ignores_merges()},
        }))
    }

    /// Returns the parts of a tokenizer.json that are particular to SentencePiece.
    fn sentence_piece_rules(&self, ids: &HashMap<&str, Token>) -> Value {
        let replace =
            |from, to| json!({"type": "Replace", "pattern": {"String": from}, "content": to});
        let mut normalizers = vec![replace(" ", "▁")];
        let mut decoders =
            vec![replace("▁", " "), json!({"type": "ByteFallback"}), json!({"type": "Fuse"})];
        if self.add_space_prefix {
            normalizers.insert(0, json!({"type": "Prepend", "prepend": "▁"}));
            decoders.push(json!({"type": "Strip", "content": " ", "start": 1, "stop": 0}));
        }
        json!({
            "normalizer": {"type": "Sequence", "normalizers": normalizers},
            "decoder": {"type": "Sequence", "decoders": decoders},
            "model": {
                "merges": self.sentence_piece_merges(ids),
                "unk_token": self.tokens.get(self.unknown.unwrap_or(0) as usize),
                "byte_fallback": true,
                "fuse_unk": true,
            },
        })
    }

    /// Returns the BPE merges that tokenise as SentencePiece does. SentencePiece keeps no merges, but
    /// joins the two neighbours that make the token with the highest score. So each way of cutting a
    /// token into two others is a merge, and the merges are ranked by that token's score.
    fn sentence_piece_merges(&self, ids: &HashMap<&str, Token>) -> Vec<(&str, &str)> {
        // A file that was converted from tokenizer.json has no scores, and its ids follow the merges.
        let is_unscored = self.scores.windows(2).all(|pair| pair[0] == pair[1]);
        let mut merges = Vec::new();
        for (id, (token, &score)) in self.tokens.iter().zip(&self.scores).enumerate() {
            if self.types.get(id).is_some_and(|&token_type| token_type != NORMAL) {
                continue;
            }
            let score = if is_unscored { -(id as f32) } else { score };
            for (offset, _) in token.char_indices().skip(1).take(MAX_CUTS_OF_A_TOKEN) {
                let (left, right) = token.split_at(offset);
                if ids.contains_key(left) && ids.contains_key(right) {
                    merges.push(ScoredMerge { score, left, right });
                }
            }
        }
        // The highest score comes first, and of equals the merge with the longer left side.
        merges.sort_by(|a, b| b.score.total_cmp(&a.score).then(b.left.len().cmp(&a.left.len())));
        merges.into_iter().map(|merge| (merge.left, merge.right)).collect()
    }

    /// Returns the tokens that are found in a text before it is split into words.
    fn added_tokens(&self) -> Vec<Value> {
        let mut added = Vec::new();
        for (id, (content, &token_type)) in self.tokens.iter().zip(&self.types).enumerate() {
            if ![UNKNOWN, CONTROL, USER_DEFINED].contains(&token_type) {
                continue;
            }
            let rstrip = self.strips_after_special && !NEVER_STRIPPING.contains(&content.as_str());
            added.push(json!({
                "id": id,
                "content": content,
                "special": token_type != USER_DEFINED,
                "single_word": false,
                "lstrip": false,
                "rstrip": rstrip,
                "normalized": false,
            }));
        }
        added
    }

    /// Returns the post-processor, which puts the BOS and EOS tokens around a text.
    fn post_processor(&self) -> Result<Value> {
        let mut special_tokens = json!({});
        let mut declare = |role: &str, token: Token| -> Result<Value> {
            let name = self.tokens.get(token as usize).ok_or_else(|| {
                Error::invalid(format!("the {role} token, {token}, is not in the vocabulary"))
            })?;
            special_tokens[role] = json!({"id": role, "ids": [token], "tokens": [name]});
            Ok(json!({"SpecialToken": {"id": role, "type_id": 0}}))
        };
        let mut template = Vec::new();
        if let Some(bos) = self.bos {
            template.push(declare("opening", bos)?);
        }
        template.push(json!({"Sequence": {"id": "A", "type_id": 0}}));
        if let Some(eos) = self.eos {
            template.push(declare("closing", eos)?);
        }
        Ok(json!({
            "type": "TemplateProcessing",
            "single": template,
            "pair": template,
            "special_tokens": special_tokens,
        }))
    }
}

/// Two tokens that join into a third, with the score of the third.
struct ScoredMerge<'a> {
    score: f32,
    left: &'a str,
    right: &'a str,
}

fn unsupported<'a>(what: &str, name: &str, known: impl IntoIterator<Item = &'a str>) -> Error {
    Error::unsupported(format!("{what} {} is not supported", Quoted(name))).with_advice(
        format_args!(
            "those that work are {}. Set 'tokenizer' in model.json to the folder or hub id of the \
         original model",
            spelling::list(known)
        ),
    )
}
