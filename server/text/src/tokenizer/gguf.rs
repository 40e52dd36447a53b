//! Rebuilds a tokenizer.json from the vocabulary in a GGUF file, so that the `tokenizers` crate gives
//! a text the ids that llama.cpp does.

use despina_base::spelling;
use despina_tensor::{Error, Quoted, Result};
use serde_json::{Value, json};
use tokenizers::models::bpe::{Merges, Vocab};

use super::{
    bpe_tables::BpeTables,
    pre_tokenizer::{PreTokenizer, split_step},
};
use crate::Token;

/// The values of a GGUF file's `tokenizer.ggml` keys.
#[derive(Default)]
pub struct GgufVocabulary {
    /// The kind of tokenizer: `gpt2` for byte-level BPE, `llama` for SentencePiece, or `gemma4` for
    /// SentencePiece's alphabet with a list of merges.
    pub model: String,
    /// The name of the pre-tokenizer, which splits a text into words.
    pub pre: String,
    pub tokens: Vec<String>,
    /// Each token's type, as llama.cpp numbers them.
    pub types: Vec<i32>,
    /// The merges of BPE, in order. Each is two tokens with a space between them.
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

/// The values of `tokenizer.ggml.token_type` that matter here.
#[derive(Clone, Copy)]
pub enum TokenType {
    Normal = 1,
    Unknown = 2,
    /// An added token that is special, so that answers do not show it.
    Control = 3,
    /// An added token that is not special.
    UserDefined = 4,
}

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

    /// Returns the id of the token with this spelling.
    pub fn find(&self, spelling: &str) -> Option<Token> {
        self.tokens.iter().position(|token| token == spelling).map(|id| id as Token)
    }

    /// Returns whether a token has this type. A token whose type the file lacks is normal.
    pub fn has_type(&self, token: Token, token_type: TokenType) -> bool {
        let stated = self.types.get(token as usize).copied();
        stated.unwrap_or(TokenType::Normal as i32) == token_type as i32
    }

    /// Gives a token a type, whatever type the file gave it.
    pub fn set_type(&mut self, token: Token, token_type: TokenType) {
        if self.types.len() < self.tokens.len() {
            self.types.resize(self.tokens.len(), TokenType::Normal as i32);
        }
        if let Some(stated) = self.types.get_mut(token as usize) {
            *stated = token_type as i32;
        }
    }

    /// Returns the content of the tokenizer.json.
    pub(crate) fn to_json(&self) -> Result<Value> {
        let (mut tokenizer_json, BpeTables { vocab, merges }) = self.rules_and_tables()?;
        tokenizer_json["model"]["vocab"] = json!(vocab);
        tokenizer_json["model"]["merges"] = json!(merges);
        Ok(tokenizer_json)
    }

    /// Returns the content of the tokenizer.json, with its vocabulary and merges apart.
    pub(super) fn rules_and_tables(&self) -> Result<(Value, BpeTables)> {
        // The order is reversed so that, of two tokens that are spelt alike, a text gets the first.
        let vocab: Vocab = self
            .tokens
            .iter()
            .enumerate()
            .rev()
            .map(|(id, name)| (name.clone(), id as Token))
            .collect();
        let (mut rules, merges) = match self.model.as_str() {
            "gpt2" => {
                let pre_tokenizer = self.pre_tokenizer()?;
                let needs_merges = self.merges.is_empty() && pre_tokenizer.ranks_merges_by_id();
                let merges = if needs_merges {
                    self.merges_from_scores(&vocab)
                } else {
                    self.listed_merges()
                };
                (self.byte_level_rules(pre_tokenizer), merges)
            }
            "llama" => (self.sentence_piece_rules(), self.merges_from_scores(&vocab)),
            "gemma4" => (self.gemma4_rules(), self.listed_merges_within(&vocab)),
            other => return Err(unsupported("tokenizer", other, ["gpt2", "llama", "gemma4"])),
        };
        rules["model"]["type"] = "BPE".into();
        rules["added_tokens"] = self.added_tokens().into();
        rules["post_processor"] = self.post_processor()?;
        Ok((rules, BpeTables { vocab, merges }))
    }

    fn pre_tokenizer(&self) -> Result<PreTokenizer> {
        PreTokenizer::from_gguf_name(&self.pre)
            .ok_or_else(|| unsupported("pre-tokenizer", &self.pre, PreTokenizer::gguf_names()))
    }

    /// Returns the parts of a tokenizer.json that are particular to byte-level BPE.
    fn byte_level_rules(&self, pre_tokenizer: PreTokenizer) -> Value {
        let is_nfc = self.is_nfc.unwrap_or(pre_tokenizer == PreTokenizer::Qwen2);
        let normalizer = if is_nfc { json!({"type": "NFC"}) } else { Value::Null };
        json!({
            "normalizer": normalizer,
            "pre_tokenizer": pre_tokenizer.to_json(),
            "decoder": {
                "type": "ByteLevel",
                "add_prefix_space": false,
                "trim_offsets": false,
                "use_regex": true,
            },
            "model": {"ignore_merges": pre_tokenizer.ignores_merges()},
        })
    }

    /// Returns the parts of a tokenizer.json that are particular to SentencePiece.
    fn sentence_piece_rules(&self) -> Value {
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
                "unk_token": self.tokens.get(self.unknown.unwrap_or(0) as usize),
                "byte_fallback": true,
                "fuse_unk": true,
            },
        })
    }

    /// Gemma 4 has SentencePiece's rules, but no merge crosses the end of a line.
    fn gemma4_rules(&self) -> Value {
        let mut rules = self.sentence_piece_rules();
        rules["pre_tokenizer"] = split_step(r"\n+");
        rules
    }

    fn listed_merges(&self) -> Merges {
        let pairs = self.merges.iter().filter_map(|pair| pair.split_once(' '));
        pairs.map(|(left, right)| (left.to_owned(), right.to_owned())).collect()
    }

    /// Returns the listed merges whose tokens all exist. The converter respells the `▁` of an added
    /// token as a space, but keeps the merges that name the token.
    fn listed_merges_within(&self, vocab: &Vocab) -> Merges {
        let mut merges = self.listed_merges();
        merges.retain(|(left, right)| {
            let joined = format!("{left}{right}");
            [left, right, &joined].into_iter().all(|token| vocab.contains_key(token))
        });
        merges
    }

    /// Returns the BPE merges that tokenise as SentencePiece and tiktoken do. Those keep no merges,
    /// but join the two neighbours that make the token with the highest score. So each way of cutting
    /// a token into two others is a merge, and the merges are ranked by that token's score.
    fn merges_from_scores(&self, vocab: &Vocab) -> Merges {
        // A vocabulary from tiktoken or tokenizer.json has no scores, and its ids follow the merges.
        let is_unscored = self.scores.windows(2).all(|pair| pair[0] == pair[1]);
        let mut merges = Vec::new();
        for (id, token) in self.tokens.iter().enumerate() {
            if !self.has_type(id as Token, TokenType::Normal) {
                continue;
            }
            let stated_score = self.scores.get(id).filter(|_| !is_unscored);
            let score = stated_score.copied().unwrap_or(-(id as f32));
            for (offset, _) in token.char_indices().skip(1).take(MAX_CUTS_OF_A_TOKEN) {
                let (left, right) = token.split_at(offset);
                if vocab.contains_key(left) && vocab.contains_key(right) {
                    merges.push(ScoredMerge { score, left, right });
                }
            }
        }
        // The highest score comes first, and of equals the merge with the longer left side.
        merges.sort_by(|a, b| b.score.total_cmp(&a.score).then(b.left.len().cmp(&a.left.len())));
        merges.into_iter().map(|merge| (merge.left.to_owned(), merge.right.to_owned())).collect()
    }

    /// Returns the tokens that are found in a text before it is split into words.
    fn added_tokens(&self) -> Vec<Value> {
        let mut added = Vec::new();
        for (id, content) in (0..).zip(&self.tokens) {
            let is_special =
                self.has_type(id, TokenType::Control) || self.has_type(id, TokenType::Unknown);
            if !is_special && !self.has_type(id, TokenType::UserDefined) {
                continue;
            }
            let rstrip = self.strips_after_special && !NEVER_STRIPPING.contains(&content.as_str());
            added.push(json!({
                "id": id,
                "content": content,
                "special": is_special,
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
