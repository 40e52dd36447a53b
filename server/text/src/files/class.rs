//! The tokenizer classes of `transformers`. Each builds some of its rules from tokenizer_config.json,
//! whatever tokenizer.json says.

use serde_json::{Value, json};

use crate::Fields;
use despina_tensor::{Error, Result};

#[derive(Clone, Copy, PartialEq)]
pub enum Class {
    /// It takes tokenizer.json as it is.
    Plain,
    Bert,
    Mpnet,
    Roberta,
    XlmRoberta,
    Gpt2,
    Qwen2,
    Llama,
    CodeLlama,
    /// One whose rules we do not know, so that its settings get a warning.
    Other,
}

/// The settings that only some classes read.
const SETTINGS: [&str; 5] =
    ["add_prefix_space", "do_lower_case", "legacy", "strip_accents", "tokenize_chinese_chars"];

impl Class {
    /// As `AutoTokenizer` chooses. A class counts only if `spec` has its kind of vocabulary.
    pub fn choose(stated: Option<&str>, model_type: &str, spec: &Value) -> Self {
        let stated = stated.map(|name| name.trim_end_matches("Fast").trim_end_matches("Tokenizer"));
        let class = match (model_type, stated) {
            ("mistral" | "ministral", _) => Self::Plain,
            ("qwen2", _) | ("qwen3", None) | (_, Some("Qwen2")) => Self::Qwen2,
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
            ("llama", None) => Self::Plain,
            _ => Self::Other,
        };
        // Older files do not name the type of their model.
        let model = &spec["model"];
        let is_bpe = model["merges"].is_array();
        let is_byte_level = steps(&spec["pre_tokenizer"]).any(|step| step["type"] == "ByteLevel");
        let fits = match class {
            Self::Bert | Self::Mpnet => model["max_input_chars_per_word"].is_number(),
            Self::XlmRoberta => model["vocab"].is_array(),
            Self::Roberta | Self::Gpt2 | Self::Qwen2 => is_bpe && is_byte_level,
            Self::Llama | Self::CodeLlama => is_bpe && !is_byte_level,
            Self::Plain | Self::Other => true,
        };
        match class {
            _ if fits => class,
            Self::Llama => Self::Plain,
            _ => Self::Other,
        }
    }

    /// The special tokens that it has where no file names them.
    pub fn default_tokens(self) -> &'static [(&'static str, &'static str)] {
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
            Self::Qwen2 => &[("eos_token", END), ("unk_token", END), ("pad_token", END)],
            Self::Llama | Self::CodeLlama => {
                &[("bos_token", "<s>"), ("eos_token", "</s>"), ("unk_token", "<unk>")]
            }
            Self::Plain | Self::Other => &[],
        }
    }

    /// The type of its post-processor, and the names of the tokens that open and close a text.
    pub fn frame(self) -> Option<(&'static str, [&'static str; 2])> {
        match self {
            Self::Bert => Some(("BertProcessing", ["cls_token", "sep_token"])),
            Self::Mpnet | Self::Roberta => Some(("RobertaProcessing", ["cls_token", "sep_token"])),
            Self::XlmRoberta => Some(("RobertaProcessing", ["bos_token", "eos_token"])),
            _ => None,
        }
    }

    /// Writes into `spec` the rules that it builds from its settings.
    pub fn apply(self, settings: &mut Fields, spec: &mut Value) -> Result<()> {
        match self {
            Self::Bert | Self::Mpnet => {
                spec["normalizer"] = json!({
                    "type": "BertNormalizer",
                    "clean_text": true,
                    "handle_chinese_chars": settings.flag("tokenize_chinese_chars")?.unwrap_or(true),
                    "strip_accents": settings.flag("strip_accents")?,
                    "lowercase": settings.flag("do_lower_case")?.unwrap_or(true),
                });
            }
            Self::XlmRoberta => {
                let adds_space = settings.flag("add_prefix_space")?.unwrap_or(true);
                let spaces = metaspace(if adds_space { "always" } else { "never" }, true);
                let steps = [json!({"type": "WhitespaceSplit"}), spaces];
                spec["pre_tokenizer"] = json!({"type": "Sequence", "pretokenizers": steps});
            }
            Self::Roberta | Self::Gpt2 | Self::Qwen2 => {
                let adds_space = settings.flag("add_prefix_space")?.unwrap_or(false);
                // These two split a text only once, so that only its beginning gets the space.
                if adds_space && self != Self::Qwen2 {
                    spec["pre_tokenizer"] = json!({"type": "ByteLevel", "trim_offsets": true});
                }
                for step in steps_mut(&mut spec["pre_tokenizer"]) {
                    if step["type"] == "ByteLevel" {
                        step["add_prefix_space"] = adds_space.into();
                    }
                }
            }
            Self::Llama | Self::CodeLlama => {
                let adds_space = settings.flag("add_prefix_space")?.unwrap_or(true);
                // The legacy form puts a space after every special token, and not only at the start.
                let is_legacy = self == Self::Llama && settings.flag("legacy")? == Some(true);
                let scheme = if is_legacy { "always" } else { "first" };
                spec["normalizer"] = Value::Null;
                spec["pre_tokenizer"] = metaspace(if adds_space { scheme } else { "never" }, false);
                let mut decoders = vec![
                    json!({"type": "Replace", "pattern": {"String": "▁"}, "content": " "}),
                    json!({"type": "ByteFallback"}),
                    json!({"type": "Fuse"}),
                ];
                if adds_space {
                    decoders.push(json!({"type": "Strip", "content": " ", "start": 1, "stop": 0}));
                }
                spec["decoder"] = json!({"type": "Sequence", "decoders": decoders});
            }
            Self::Plain | Self::Other => {}
        }
        if settings.take("auto_map").is_some_and(|map| map.to_string().contains("Tokenizer")) {
            let problem = "names a tokenizer's own code, which is not run; remove it if tokenizer.json alone gives the right tokens";
            return Err(Error::invalid_field("auto_map", problem));
        }
        for name in SETTINGS {
            if self != Self::Other || settings.peek(name).is_some_and(|value| value == false) {
                settings.take(name);
            } else if settings.peek(name).is_some_and(|value| value == true) && lacks(spec, name) {
                let problem = "differs from tokenizer.json, and this 'tokenizer_class' is not known here; make the two files agree";
                return Err(Error::invalid_field(name, problem));
            }
        }
        Ok(())
    }
}

/// Whether a `tokenizer.json` plainly does not do what this setting asks for when it is true.
fn lacks(spec: &Value, setting: &str) -> bool {
    let normalizer = &spec["normalizer"];
    let listed = normalizer["normalizers"].as_array();
    let mut normalizers = listed.map_or(std::slice::from_ref(normalizer), Vec::as_slice).iter();
    match setting {
        "add_prefix_space" => steps(&spec["pre_tokenizer"])
            .any(|step| step["add_prefix_space"] == false || step["prepend_scheme"] == "never"),
        "do_lower_case" => {
            !normalizers.any(|step| step["type"] == "Lowercase" || step["lowercase"] == true)
        }
        _ => false,
    }
}

fn metaspace(prepend_scheme: &str, split: bool) -> Value {
    json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": prepend_scheme, "split": split})
}

fn steps(pre_tokenizer: &Value) -> impl Iterator<Item = &Value> {
    let listed = pre_tokenizer["pretokenizers"].as_array();
    listed.map_or(std::slice::from_ref(pre_tokenizer), Vec::as_slice).iter()
}

pub fn steps_mut(pre_tokenizer: &mut Value) -> &mut [Value] {
    if pre_tokenizer["pretokenizers"].is_array() {
        return pre_tokenizer["pretokenizers"].as_array_mut().expect("it is an array");
    }
    std::slice::from_mut(pre_tokenizer)
}
