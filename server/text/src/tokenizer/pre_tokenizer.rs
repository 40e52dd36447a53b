//! The pre-tokenizers that a GGUF file can name in `tokenizer.ggml.pre`.
//!
//! A pre-tokenizer splits a text into words before byte-level BPE merges the bytes of each word. A
//! GGUF file keeps only a name for these rules, and llama.cpp's `llama-vocab.cpp` says what each name
//! means.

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
    Qwen2,
    Tekken,
    Gpt4o,
}

const BY_GGUF_NAME: [(&str, PreTokenizer); 15] = [
    ("gpt-2", PreTokenizer::Gpt2),
    ("olmo", PreTokenizer::Gpt2),
    ("smollm", PreTokenizer::Gpt2SingleDigits),
    ("starcoder", PreTokenizer::Gpt2SingleDigits),
    ("refact", PreTokenizer::Gpt2SingleDigits),
    ("llama-bpe", PreTokenizer::Llama3),
    ("llama3", PreTokenizer::Llama3),
    ("llama-v3", PreTokenizer::Llama3),
    ("smaug-bpe", PreTokenizer::Dbrx),
    ("dbrx", PreTokenizer::Dbrx),
    ("qwen2", PreTokenizer::Qwen2),
    ("deepseek-r1-qwen", PreTokenizer::Qwen2),
    ("megrez", PreTokenizer::Qwen2),
    ("tekken", PreTokenizer::Tekken),
    ("gpt-4o", PreTokenizer::Gpt4o),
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
        matches!(self, Self::Llama3 | Self::Tekken)
    }

    /// Returns the regular expression that matches one word, or `None` for GPT-2's, which is built
    /// into the `ByteLevel` step. A model was trained on exactly these splits.
    pub fn pattern(self) -> Option<String> {
        /// A word may begin with one space or one punctuation mark.
        const LEAD: &str = r"[^\r\n\p{L}\p{N}]?";
        const UPPER: &str = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]";
        const LOWER: &str = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]";
        const CONTRACTION: &str = "(?i:'s|'t|'re|'ve|'m|'ll|'d)";
        const WHITE_SPACE: &str = r"\s*[\r\n]+|\s+(?!\S)|\s+";

        let letters = match self {
            Self::Gpt2 | Self::Gpt2SingleDigits => return None,
            Self::Llama3 | Self::Dbrx | Self::Qwen2 => format!(r"{CONTRACTION}|{LEAD}\p{{L}}+"),
            // The last two begin a new word at a capital, as in `camelCase`.
            Self::Tekken => format!("{LEAD}{UPPER}*{LOWER}+|{LEAD}{UPPER}+{LOWER}*"),
            Self::Gpt4o => {
                format!("{LEAD}{UPPER}*{LOWER}+{CONTRACTION}?|{LEAD}{UPPER}+{LOWER}*{CONTRACTION}?")
            }
        };
        let digits = match self {
            Self::Qwen2 | Self::Tekken => r"\p{N}",
            _ => r"\p{N}{1,3}",
        };
        let punctuation = match self {
            Self::Tekken | Self::Gpt4o => r" ?[^\s\p{L}\p{N}]+[\r\n/]*",
            _ => r" ?[^\s\p{L}\p{N}]+[\r\n]*",
        };
        Some(format!("{letters}|{digits}|{punctuation}|{WHITE_SPACE}"))
    }
}
