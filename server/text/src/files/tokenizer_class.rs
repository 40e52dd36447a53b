//! The tokenizer classes of `transformers`. Each class builds some of its rules from
//! tokenizer_config.json, whatever tokenizer.json says.

use despina_tensor::{Error, Result};
use serde_json::{Value, json};

use super::class_rules::{
    apply_bert, apply_gemma, apply_gpt2, apply_llama, apply_qwen, apply_xlm_roberta, contradicts,
    pre_tokenizer_steps,
};
use crate::{Fields, tokenizer::PreTokenizer};

/// A tokenizer class of `transformers`, or several that behave alike.
#[derive(Clone, Copy, PartialEq)]
pub enum TokenizerClass {
    /// `TokenizersBackend` or `PreTrainedTokenizerFast`, which takes tokenizer.json as it is.
    Plain,
    Bert,
    Mpnet,
    Roberta,
    XlmRoberta,
    Gpt2,
    Qwen2,
    Qwen35,
    Llama,
    CodeLlama,
    Gemma,
    /// A class whose rules we do not know, so that its settings get a warning or an error.
    Other,
}

/// The settings that only some classes read.
const CLASS_SETTINGS: [&str; 6] = [
    "add_prefix_space",
    "do_lower_case",
    "legacy",
    "remove_space",
    "strip_accents",
    "tokenize_chinese_chars",
];

/// The model types that get the plain class, whichever class their files name.
const ALWAYS_PLAIN: [&str; 10] = [
    "glm4_moe",
    "glm4_moe_lite",
    "granite",
    "granitemoe",
    "ministral",
    "ministral3",
    "mistral",
    "mistral3",
    "mixtral",
    "phi3",
];
/// The model types that get the plain class if their files name none.
const PLAIN_BY_DEFAULT: [&str; 7] =
    ["deepseek_v3", "gemma4", "gemma4_text", "gpt_oss", "lfm2", "llama", "smollm3"];

impl TokenizerClass {
    /// Chooses a class as `AutoTokenizer` does, from the `tokenizer_class` and the `model_type` that
    /// the files state. A class counts only if `tokenizer_json` has its kind of vocabulary.
    pub fn choose(class_name: Option<&str>, model_type: &str, tokenizer_json: &Value) -> Self {
        let class = Self::from_names(class_name, model_type);
        if class.fits(tokenizer_json) {
            class
        } else if class == Self::Llama {
            // Some byte-level tokenizers name this class, and `AutoTokenizer` overrules them.
            Self::Plain
        } else {
            Self::Other
        }
    }

    fn from_names(class_name: Option<&str>, model_type: &str) -> Self {
        let class_name =
            class_name.map(|name| name.trim_end_matches("Fast").trim_end_matches("Tokenizer"));
        match (model_type, class_name) {
            // For these families, `AutoTokenizer` ignores the class that the files name.
            _ if ALWAYS_PLAIN.contains(&model_type) => Self::Plain,
            ("qwen3_5" | "qwen3_5_moe" | "qwen3_5_moe_text", _) => Self::Qwen35,
            ("qwen2", _) => Self::Qwen2,
            // For the others, the model type counts only if the files name no class.
            ("qwen3" | "qwen3_moe" | "qwen3_next", None) | (_, Some("Qwen2")) => Self::Qwen2,
            ("qwen3_5_text", None) | (_, Some("Qwen3_5")) => Self::Qwen35,
            ("gemma2" | "gemma3" | "gemma3_text", None) | (_, Some("Gemma")) => Self::Gemma,
            (_, Some("PreTrained" | "TokenizersBackend")) => Self::Plain,
            ("bert" | "distilbert" | "electra" | "nomic_bert", None)
            | (_, Some("Bert" | "DistilBert" | "Electra")) => Self::Bert,
            ("mpnet", None) | (_, Some("MPNet")) => Self::Mpnet,
            ("roberta", None) | (_, Some("Roberta")) => Self::Roberta,
            ("xlm-roberta" | "camembert", None) | (_, Some("XLMRoberta" | "Camembert")) => {
                Self::XlmRoberta
            }
            ("gpt2", None) | (_, Some("GPT2")) => Self::Gpt2,
            (_, Some("Llama")) => Self::Llama,
            (_, Some("CodeLlama")) => Self::CodeLlama,
            (_, None) if PLAIN_BY_DEFAULT.contains(&model_type) => Self::Plain,
            _ => Self::Other,
        }
    }

    /// Returns whether a tokenizer.json has the kind of vocabulary that this class expects.
    fn fits(self, tokenizer_json: &Value) -> bool {
        // Older files do not name the type of their model, so its keys have to tell.
        let model = &tokenizer_json["model"];
        let is_word_piece = model["max_input_chars_per_word"].is_number();
        let is_unigram = model["vocab"].is_array();
        let is_bpe = model["merges"].is_array();
        let is_byte_level =
            pre_tokenizer_steps(tokenizer_json).iter().any(|step| step["type"] == "ByteLevel");
        match self {
            Self::Bert | Self::Mpnet => is_word_piece,
            Self::XlmRoberta => is_unigram,
            Self::Roberta | Self::Gpt2 | Self::Qwen2 | Self::Qwen35 => is_bpe && is_byte_level,
            Self::Llama | Self::CodeLlama | Self::Gemma => is_bpe && !is_byte_level,
            Self::Plain | Self::Other => true,
        }
    }

    /// Returns the name and the text of each special token that the class has unless a file says
    /// otherwise.
    pub fn default_special_tokens(self) -> &'static [(&'static str, &'static str)] {
        const END: &str = "<|endoftext|>";
        match self {
            Self::Bert => &[
                ("cls_token", "[CLS]"),
                ("sep_token", "[SEP]"),
                ("unk_token", "[UNK]"),
                ("pad_token", "[PAD]"),
                ("mask_token", "[MASK]"),
            ],
            Self::Mpnet | Self::Roberta | Self::XlmRoberta => &[
                ("bos_token", "<s>"),
                ("eos_token", "</s>"),
                ("cls_token", "<s>"),
                ("sep_token", "</s>"),
                ("pad_token", "<pad>"),
                ("mask_token", "<mask>"),
            ],
            Self::Gpt2 => &[("bos_token", END), ("eos_token", END), ("unk_token", END)],
            Self::Gemma => &[
                ("bos_token", "<bos>"),
                ("eos_token", "<eos>"),
                ("unk_token", "<unk>"),
                ("pad_token", "<pad>"),
                ("mask_token", "<mask>"),
            ],
            Self::Qwen2 | Self::Qwen35 => {
                &[("eos_token", END), ("unk_token", END), ("pad_token", END)]
            }
            Self::Llama | Self::CodeLlama => {
                &[("bos_token", "<s>"), ("eos_token", "</s>"), ("unk_token", "<unk>")]
            }
            Self::Plain | Self::Other => &[],
        }
    }

    /// Returns the post-processor that the class puts in place of the file's, if it has its own.
    /// `text_and_id` takes the name of a special token, and returns the JSON pair `[text, id]`.
    pub fn post_processor(self, text_and_id: impl Fn(&str) -> Option<Value>) -> Option<Value> {
        let [first, last] = match self {
            Self::Bert | Self::Mpnet | Self::Roberta => ["cls_token", "sep_token"],
            Self::XlmRoberta => ["bos_token", "eos_token"],
            _ => return None,
        };
        let cls = text_and_id(first)?;
        let sep = text_and_id(last)?;
        if self == Self::Bert {
            return Some(json!({"type": "BertProcessing", "cls": cls, "sep": sep}));
        }
        Some(json!({
            "type": "RobertaProcessing",
            "cls": cls,
            "sep": sep,
            "trim_offsets": false,
            "add_prefix_space": false,
        }))
    }

    /// Writes into `tokenizer_json` the rules that the class builds from its settings, and takes
    /// those settings.
    pub fn apply(self, settings: &mut Fields, tokenizer_json: &mut Value) -> Result<()> {
        match self {
            Self::Bert | Self::Mpnet => apply_bert(settings, tokenizer_json)?,
            Self::XlmRoberta => apply_xlm_roberta(settings, tokenizer_json)?,
            Self::Roberta | Self::Gpt2 => apply_gpt2(settings, tokenizer_json)?,
            Self::Qwen2 => apply_qwen(PreTokenizer::Qwen2, settings, tokenizer_json)?,
            Self::Qwen35 => apply_qwen(PreTokenizer::Qwen35, settings, tokenizer_json)?,
            Self::Llama => apply_llama(settings, tokenizer_json)?,
            Self::CodeLlama => {
                // This class has no legacy form.
                settings.take("legacy");
                apply_llama(settings, tokenizer_json)?;
            }
            Self::Gemma => apply_gemma(tokenizer_json),
            Self::Plain | Self::Other => {}
        }
        if settings.take("auto_map").is_some_and(|map| map.to_string().contains("Tokenizer")) {
            let problem = "names a tokenizer's own code, which is not run; remove it if \
                           tokenizer.json alone gives the right tokens";
            return Err(Error::invalid_field("auto_map", problem));
        }
        // A known class ignores the settings that it has not read. An unknown class might apply
        // them, so there a setting is refused, or stays in `settings` to get a warning.
        for name in CLASS_SETTINGS {
            let flag = settings.peek(name).and_then(Value::as_bool);
            if self != Self::Other || flag == Some(false) {
                settings.take(name);
            } else if flag == Some(true) && contradicts(tokenizer_json, name) {
                let problem = "differs from tokenizer.json, and this 'tokenizer_class' is not \
                               known here; make the two files agree";
                return Err(Error::invalid_field(name, problem));
            }
        }
        Ok(())
    }
}
