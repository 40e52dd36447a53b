//! Rebuilds a tokenizer.json from what a GGUF file keeps of it.

use std::collections::HashMap;

use despina_base::spelling;
use despina_tensor::{Error, Quoted, Result};
use serde_json::{Value, json};

use crate::Token;

/// The `tokenizer.ggml` keys.
pub struct GgufVocabulary {
    /// `gpt2` for byte-level BPE, or `llama` for SentencePiece.
    pub model: String,
    /// The name of the rules that split a text into words.
    pub pre: String,
    pub tokens: Vec<String>,
    pub types: Vec<i32>,
    pub merges: Vec<String>,
    pub scores: Vec<f32>,
    pub unknown: Option<Token>,
    /// The tokens that go before and after a text.
    pub opening: Option<Token>,
    pub closing: Option<Token>,
    pub add_space_prefix: bool,
    /// Whether a text is first put in Unicode's form NFC, where the file says.
    pub is_nfc: Option<bool>,
    /// Whether a special token swallows the white space after it, as Phi-3's do.
    pub strips_after_special: bool,
}

const NORMAL: i32 = 1;
const UNKNOWN: i32 = 2;
const CONTROL: i32 = 3;
const USER_DEFINED: i32 = 4;

#[derive(Clone, Copy, PartialEq)]
enum Words {
    Gpt2,
    /// GPT-2's, with each digit alone.
    Digits,
    Llama3,
    /// Llama 3's words, but a word that is a token is still merged from its bytes.
    Smaug,
    Qwen2,
    Tekken,
}

const SPLITTERS: [(&str, Words); 13] = [
    ("gpt-2", Words::Gpt2),
    ("olmo", Words::Gpt2),
    ("smollm", Words::Digits),
    ("starcoder", Words::Digits),
    ("refact", Words::Digits),
    ("llama-bpe", Words::Llama3),
    ("llama3", Words::Llama3),
    ("llama-v3", Words::Llama3),
    ("smaug-bpe", Words::Smaug),
    ("qwen2", Words::Qwen2),
    ("deepseek-r1-qwen", Words::Qwen2),
    ("megrez", Words::Qwen2),
    ("tekken", Words::Tekken),
];

impl GgufVocabulary {
    /// Whether files with these rules add a first token when they do not say.
    pub fn opens_by_default(model: &str, pre: &str) -> bool {
        let opens = |words| matches!(words, Words::Llama3 | Words::Tekken);
        model == "llama" || SPLITTERS.iter().any(|&(name, words)| name == pre && opens(words))
    }

    /// Gives a token the type of those that are not shown, whatever type the file gave it.
    pub fn make_control(&mut self, token: Token) {
        if self.types.len() < self.tokens.len() {
            self.types.resize(self.tokens.len(), NORMAL);
        }
        if let Some(kind) = self.types.get_mut(token as usize) {
            *kind = CONTROL;
        }
    }

    pub(crate) fn tekken_pattern() -> Option<String> {
        Words::Tekken.pattern()
    }

    pub(super) fn to_json(&self) -> Result<Vec<u8>> {
        // Of two tokens that are spelt alike, the first is the one that a text gets.
        let ids: HashMap<&str, Token> =
            self.tokens.iter().enumerate().rev().map(|(id, name)| (&**name, id as Token)).collect();
        let mut tokenizer = match self.model.as_str() {
            "gpt2" => self.byte_level()?,
            "llama" => self.sentence_piece(&ids),
            other => return Err(unsupported("tokenizer", other, ["gpt2", "llama"])),
        };
        tokenizer["model"]["type"] = "BPE".into();
        tokenizer["model"]["vocab"] = json!(ids);
        tokenizer["added_tokens"] = self.added_tokens().collect();
        tokenizer["post_processor"] = self.post_processor()?;
        Ok(tokenizer.to_string().into_bytes())
    }

    fn byte_level(&self) -> Result<Value> {
        let Some(&(_, words)) = SPLITTERS.iter().find(|(name, _)| *name == self.pre) else {
            return Err(unsupported("pre-tokenizer", &self.pre, SPLITTERS.map(|(name, _)| name)));
        };
        let bytes = |splits: bool| json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": splits});
        let steps = match words.pattern() {
            Some(pattern) => {
                let split = json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false});
                vec![split, bytes(false)]
            }
            None if words == Words::Digits => {
                vec![json!({"type": "Digits", "individual_digits": true}), bytes(true)]
            }
            None => vec![bytes(true)],
        };
        let merges: Vec<_> = self.merges.iter().filter_map(|pair| pair.split_once(' ')).collect();
        Ok(json!({
            "normalizer": self.is_nfc.unwrap_or(words == Words::Qwen2).then(|| json!({"type": "NFC"})),
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
            "decoder": bytes(true),
            "model": {"merges": merges, "ignore_merges": matches!(words, Words::Llama3 | Words::Tekken)},
        }))
    }

    /// SentencePiece joins the neighbours that make the piece with the highest score.
    fn sentence_piece(&self, ids: &HashMap<&str, Token>) -> Value {
        let mut merges = Vec::new();
        // A file that was converted from tokenizer.json has no scores, and its ids follow the merges.
        let is_unscored = self.scores.windows(2).all(|pair| pair[0] == pair[1]);
        for ((token, &score), id) in (self.tokens.iter().zip(&self.scores).zip(0..))
            .filter(|&(_, id)| self.types.get(id).is_none_or(|&kind| kind == NORMAL))
        {
            let cuts = token.char_indices().skip(1).take(256).map(|(at, _)| token.split_at(at));
            let known =
                cuts.filter(|(left, right)| ids.contains_key(left) && ids.contains_key(right));
            merges.extend(known.map(|pair| (if is_unscored { -(id as f32) } else { score }, pair)));
        }
        merges.sort_by(|a, b| b.0.total_cmp(&a.0).then(b.1.0.len().cmp(&a.1.0.len())));
        let swap =
            |from, to| json!({"type": "Replace", "pattern": {"String": from}, "content": to});
        let mut normalizers = vec![swap(" ", "▁")];
        let mut decoders =
            vec![swap("▁", " "), json!({"type": "ByteFallback"}), json!({"type": "Fuse"})];
        if self.add_space_prefix {
            normalizers.insert(0, json!({"type": "Prepend", "prepend": "▁"}));
            decoders.push(json!({"type": "Strip", "content": " ", "start": 1, "stop": 0}));
        }
        json!({
            "normalizer": {"type": "Sequence", "normalizers": normalizers},
            "decoder": {"type": "Sequence", "decoders": decoders},
            "model": {
                "merges": Vec::from_iter(merges.into_iter().map(|(_, pair)| pair)),
                "unk_token": self.tokens.get(self.unknown.unwrap_or(0) as usize),
                "byte_fallback": true,
                "fuse_unk": true,
            },
        })
    }

    fn added_tokens(&self) -> impl Iterator<Item = Value> {
        let tokens = self.tokens.iter().zip(&self.types).enumerate();
        tokens.filter(|(_, (_, kind))| [UNKNOWN, CONTROL, USER_DEFINED].contains(kind)).map(
            |(id, (content, &kind))| {
                let strips = self.strips_after_special
                    && !["<unk>", "<s>", "<|endoftext|>"].contains(&content.as_str());
                json!({
                    "id": id, "content": content, "special": kind != USER_DEFINED,
                    "single_word": false, "lstrip": false, "rstrip": strips, "normalized": false,
                })
            },
        )
    }

    fn post_processor(&self) -> Result<Value> {
        let (mut single, mut special) = (Vec::new(), json!({}));
        for (place, token) in [("opening", self.opening), ("A", None), ("closing", self.closing)] {
            let Some(token) = token else {
                single
                    .extend((place == "A").then(|| json!({"Sequence": {"id": "A", "type_id": 0}})));
                continue;
            };
            let name = self.tokens.get(token as usize).ok_or_else(|| {
                Error::invalid(format!("the {place} token, {token}, is not in the vocabulary"))
            })?;
            single.push(json!({"SpecialToken": {"id": place, "type_id": 0}}));
            special[place] = json!({"id": place, "ids": [token], "tokens": [name]});
        }
        Ok(
            json!({"type": "TemplateProcessing", "single": single, "pair": single, "special_tokens": special}),
        )
    }
}

impl Words {
    /// Each model was trained on exactly these splits.
    fn pattern(self) -> Option<String> {
        const LEAD: &str = r"[^\r\n\p{L}\p{N}]?";
        const CAPITAL: &str = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]";
        const SMALL: &str = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]";
        let plain = format!(r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|{LEAD}\p{{L}}+");
        let (word, digits, line_ends) = match self {
            Self::Gpt2 | Self::Digits => return None,
            Self::Llama3 | Self::Smaug => (plain, "{1,3}", r"\r\n"),
            Self::Qwen2 => (plain, "", r"\r\n"),
            Self::Tekken => {
                (format!("{LEAD}{CAPITAL}*{SMALL}+|{LEAD}{CAPITAL}+{SMALL}*"), "", r"\r\n/")
            }
        };
        Some(format!(
            r"{word}|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[{line_ends}]*|\s*[\r\n]+|\s+(?!\S)|\s+"
        ))
    }
}

fn unsupported<'a>(what: &str, name: &str, known: impl IntoIterator<Item = &'a str>) -> Error {
    Error::unsupported(format!(
        "{what} {} is not supported; those that work are {}. Set 'tokenizer' in model.json to the \
         folder or hub id of the original model",
        Quoted(name),
        spelling::list(known)
    ))
}
