//! The pre-tokenizers that a GGUF file can name in `tokenizer.ggml.pre`.
//!
//! A pre-tokenizer splits a text into words before byte-level BPE merges the bytes of each word. A
//! GGUF file keeps only a name for these rules, and llama.cpp's `llama-vocab.cpp` says what each name
//! means.

use serde_json::{Value, json};

/// A word may begin with one space or one punctuation mark.
const LEAD: &str = r"[^\r\n\p{L}\p{N}]?";
const CONTRACTION: &str = "(?i:'s|'t|'re|'ve|'m|'ll|'d)";
const WHITE_SPACE: &str = r"\s*[\r\n]+|\s+(?!\S)|\s+";

/// A set of rules for splitting a text into words.
#[derive(Clone, Copy, PartialEq)]
pub enum PreTokenizer {
    Gpt2,
    /// GPT-2's rules, with each digit as a word of its own.
    Gpt2SingleDigits,
    Llama3,
    /// Llama 3's words, but with no BOS token, and a word that is a token is still merged from its
    /// bytes.
    Dbrx,
    /// Llama 3's rules, but with no BOS token.
    Glm4,
    Qwen2,
    /// Qwen2's rules, but a combining mark stays with its letter.
    Qwen35,
    Tekken,
    Gpt4o,
    DeepSeekV3,
    KimiK2,
}

const BY_GGUF_NAME: [(&str, PreTokenizer); 22] = [
    ("gpt-2", PreTokenizer::Gpt2),
    ("olmo", PreTokenizer::Gpt2),
    ("smollm", PreTokenizer::Gpt2SingleDigits),
    ("starcoder", PreTokenizer::Gpt2SingleDigits),
    ("refact", PreTokenizer::Gpt2SingleDigits),
    ("llama-bpe", PreTokenizer::Llama3),
    ("llama3", PreTokenizer::Llama3),
    ("llama-v3", PreTokenizer::Llama3),
    ("lfm2", PreTokenizer::Llama3),
    ("glm4", PreTokenizer::Glm4),
    ("glm5", PreTokenizer::Glm4),
    ("smaug-bpe", PreTokenizer::Dbrx),
    ("dbrx", PreTokenizer::Dbrx),
    ("qwen2", PreTokenizer::Qwen2),
    ("deepseek-r1-qwen", PreTokenizer::Qwen2),
    ("megrez", PreTokenizer::Qwen2),
    ("qwen35", PreTokenizer::Qwen35),
    ("tekken", PreTokenizer::Tekken),
    ("pixtral", PreTokenizer::Tekken),
    ("gpt-4o", PreTokenizer::Gpt4o),
    ("deepseek-v3", PreTokenizer::DeepSeekV3),
    ("kimi-k2", PreTokenizer::KimiK2),
];

impl PreTokenizer {
    pub fn from_gguf_name(name: &str) -> Option<Self> {
        BY_GGUF_NAME.iter().find(|(known, _)| *known == name).map(|&(_, rules)| rules)
    }

    pub fn gguf_names() -> impl Iterator<Item = &'static str> {
        BY_GGUF_NAME.into_iter().map(|(name, _)| name)
    }

    /// Returns whether a text gets a BOS token if the file does not say.
    pub fn adds_bos_by_default(self) -> bool {
        matches!(self, Self::Llama3 | Self::Tekken)
    }

    /// Returns whether a word that is in the vocabulary becomes that token, whatever the merges say.
    pub fn ignores_merges(self) -> bool {
        matches!(self, Self::Llama3 | Self::Glm4 | Self::Tekken | Self::KimiK2)
    }

    /// Returns whether the vocabulary comes from tiktoken, where a token's id is also its rank as
    /// a merge. Such a vocabulary needs no list of merges.
    pub fn ranks_merges_by_id(self) -> bool {
        matches!(self, Self::Tekken | Self::KimiK2)
    }

    /// Returns these rules as the `pre_tokenizer` of a tokenizer.json.
    pub fn to_json(self) -> Value {
        let patterns = self.patterns();
        let uses_gpt2_pattern = patterns.is_empty();
        let mut steps: Vec<_> = patterns.iter().map(|pattern| split_step(pattern)).collect();
        if self == Self::Gpt2SingleDigits {
            steps.push(json!({"type": "Digits", "individual_digits": true}));
        }
        steps.push(json!({
            "type": "ByteLevel",
            "add_prefix_space": false,
            "trim_offsets": false,
            "use_regex": uses_gpt2_pattern,
        }));
        json!({"type": "Sequence", "pretokenizers": steps})
    }

    /// Returns the regular expressions that split a text, each within the parts that the one before
    /// it leaves. GPT-2 has none, since its own is built into the `ByteLevel` step. A model was
    /// trained on exactly these splits.
    pub fn patterns(self) -> Vec<String> {
        let letters = match self {
            Self::Gpt2 | Self::Gpt2SingleDigits => return Vec::new(),
            Self::DeepSeekV3 => return deepseek_v3_patterns(),
            Self::Llama3 | Self::Dbrx | Self::Glm4 | Self::Qwen2 => {
                format!(r"{CONTRACTION}|{LEAD}\p{{L}}+")
            }
            Self::Qwen35 => format!(r"{CONTRACTION}|{LEAD}[\p{{L}}\p{{M}}]+"),
            Self::Tekken => cased_words("", ""),
            Self::Gpt4o => cased_words("", &format!("{CONTRACTION}?")),
            Self::KimiK2 => {
                let other_words = cased_words(r"&&[^\p{Han}]", &format!("{CONTRACTION}?"));
                format!(r"[\p{{Han}}]+|{other_words}")
            }
        };
        let digits = match self {
            Self::Qwen2 | Self::Qwen35 | Self::Tekken => r"\p{N}",
            _ => r"\p{N}{1,3}",
        };
        let punctuation = match self {
            Self::Tekken | Self::Gpt4o => r" ?[^\s\p{L}\p{N}]+[\r\n/]*",
            Self::Qwen35 => r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*",
            _ => r" ?[^\s\p{L}\p{N}]+[\r\n]*",
        };
        vec![format!("{letters}|{digits}|{punctuation}|{WHITE_SPACE}")]
    }
}

/// Returns the step of a pre-tokenizer that makes a word of each match of `pattern`, and of each
/// stretch between matches.
pub fn split_step(pattern: &str) -> Value {
    json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false})
}

/// Returns the pattern for words that begin anew at a capital, as in `camelCase`. `restriction` goes
/// at the end of each class of letters, and `suffix` at the end of a word.
fn cased_words(restriction: &str, suffix: &str) -> String {
    let upper = format!(r"[\p{{Lu}}\p{{Lt}}\p{{Lm}}\p{{Lo}}\p{{M}}{restriction}]");
    let lower = format!(r"[\p{{Ll}}\p{{Lm}}\p{{Lo}}\p{{M}}{restriction}]");
    format!("{LEAD}{upper}*{lower}+{suffix}|{LEAD}{upper}+{lower}*{suffix}")
}

/// DeepSeek V3 cuts out numbers, then Chinese and Japanese, and then splits the rest into words.
fn deepseek_v3_patterns() -> Vec<String> {
    const NUMBER: &str = r"\p{N}{1,3}";
    const HAN_AND_KANA: &str = "[\u{4e00}-\u{9fa5}\u{3040}-\u{30ff}]+";
    const ASCII_WORD_AFTER_SYMBOL: &str = r"[!-/:-@\[-`{-~][A-Za-z]+";
    const WORD: &str = r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+";
    const PUNCTUATION: &str = r" ?[\p{P}\p{S}]+[\r\n]*";
    let words = [ASCII_WORD_AFTER_SYMBOL, WORD, PUNCTUATION, WHITE_SPACE].join("|");
    vec![NUMBER.to_owned(), HAN_AND_KANA.to_owned(), words]
}
