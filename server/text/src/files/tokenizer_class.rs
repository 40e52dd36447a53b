//! The tokenizer classes of `transformers`. Each class builds some of its rules from
//! tokenizer_config.json, whatever tokenizer.json says.

use despina_tensor::{Error, Result};
use serde_json::{Value, json};

use crate::Fields;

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
    Llama,
    CodeLlama,
    /// A class whose rules we do not know, so that its settings get a warning or an error.
    Other,
}

/// The settings that only some classes read.
const CLASS_SETTINGS: [&str; 5] =
    ["add_prefix_space", "do_lower_case", "legacy", "strip_accents", "tokenize_chinese_chars"];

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
            ("mistral" | "ministral" | "granite" | "granitemoe" | "phi3", _) => Self::Plain,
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
            ("llama" | "smollm3", None) => Self::Plain,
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
            Self::Roberta | Self::Gpt2 | Self::Qwen2 => is_bpe && is_byte_level,
            Self::Llama | Self::CodeLlama => is_bpe && !is_byte_level,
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
            Self::Qwen2 => &[("eos_token", END), ("unk_token", END), ("pad_token", END)],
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
            Self::Roberta | Self::Gpt2 | Self::Qwen2 => {
                self.apply_byte_level(settings, tokenizer_json)?;
            }
            Self::Llama | Self::CodeLlama => self.apply_llama(settings, tokenizer_json)?,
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

    fn apply_byte_level(self, settings: &mut Fields, tokenizer_json: &mut Value) -> Result<()> {
        let adds_space = settings.flag("add_prefix_space")?.unwrap_or(false);
        // RoBERTa and GPT-2 split a text only once, so that only its beginning gets the space.
        if adds_space && self != Self::Qwen2 {
            tokenizer_json["pre_tokenizer"] = json!({"type": "ByteLevel", "trim_offsets": true});
        }
        for step in pre_tokenizer_steps_mut(tokenizer_json) {
            if step["type"] == "ByteLevel" {
                step["add_prefix_space"] = adds_space.into();
            }
        }
        Ok(())
    }

    fn apply_llama(self, settings: &mut Fields, tokenizer_json: &mut Value) -> Result<()> {
        let adds_space = settings.flag("add_prefix_space")?.unwrap_or(true);
        // The legacy form puts a space after every special token, and not only at the start.
        let is_legacy = self == Self::Llama && settings.flag("legacy")? == Some(true);
        let prepend_scheme = if !adds_space {
            "never"
        } else if is_legacy {
            "always"
        } else {
            "first"
        };
        let splits_words = false;
        tokenizer_json["normalizer"] = Value::Null;
        tokenizer_json["pre_tokenizer"] = metaspace(prepend_scheme, splits_words);
        let mut decoders = vec![
            json!({"type": "Replace", "pattern": {"String": "▁"}, "content": " "}),
            json!({"type": "ByteFallback"}),
            json!({"type": "Fuse"}),
        ];
        if adds_space {
            decoders.push(json!({"type": "Strip", "content": " ", "start": 1, "stop": 0}));
        }
        tokenizer_json["decoder"] = json!({"type": "Sequence", "decoders": decoders});
        Ok(())
    }
}

fn apply_bert(settings: &mut Fields, tokenizer_json: &mut Value) -> Result<()> {
    tokenizer_json["normalizer"] = json!({
        "type": "BertNormalizer",
        "clean_text": true,
        "handle_chinese_chars": settings.flag("tokenize_chinese_chars")?.unwrap_or(true),
        "strip_accents": settings.flag("strip_accents")?,
        "lowercase": settings.flag("do_lower_case")?.unwrap_or(true),
    });
    Ok(())
}

fn apply_xlm_roberta(settings: &mut Fields, tokenizer_json: &mut Value) -> Result<()> {
    let adds_space = settings.flag("add_prefix_space")?.unwrap_or(true);
    let prepend_scheme = if adds_space { "always" } else { "never" };
    let splits_words = true;
    let steps = [json!({"type": "WhitespaceSplit"}), metaspace(prepend_scheme, splits_words)];
    tokenizer_json["pre_tokenizer"] = json!({"type": "Sequence", "pretokenizers": steps});
    Ok(())
}

/// Returns whether a tokenizer.json plainly does not do what a setting asks for when it is true.
fn contradicts(tokenizer_json: &Value, setting: &str) -> bool {
    match setting {
        "add_prefix_space" => pre_tokenizer_steps(tokenizer_json)
            .iter()
            .any(|step| step["add_prefix_space"] == false || step["prepend_scheme"] == "never"),
        "do_lower_case" => !steps(&tokenizer_json["normalizer"], "normalizers")
            .iter()
            .any(|step| step["type"] == "Lowercase" || step["lowercase"] == true),
        _ => false,
    }
}

/// Returns the pre-tokenizer that writes each space as `▁`, as SentencePiece does.
fn metaspace(prepend_scheme: &str, splits_words: bool) -> Value {
    json!({
        "type": "Metaspace",
        "replacement": "▁",
        "prepend_scheme": prepend_scheme,
        "split": splits_words,
    })
}

/// Returns the steps of a stage, which is one step or a `Sequence` that lists them under `key`.
fn steps<'a>(stage: &'a Value, key: &str) -> &'a [Value] {
    stage[key].as_array().map_or(std::slice::from_ref(stage), Vec::as_slice)
}

fn pre_tokenizer_steps(tokenizer_json: &Value) -> &[Value] {
    steps(&tokenizer_json["pre_tokenizer"], "pretokenizers")
}

pub fn pre_tokenizer_steps_mut(tokenizer_json: &mut Value) -> &mut [Value] {
    let pre_tokenizer = &mut tokenizer_json["pre_tokenizer"];
    if pre_tokenizer["pretokenizers"].is_array() {
        return pre_tokenizer["pretokenizers"].as_array_mut().expect("it is an array");
    }
    std::slice::from_mut(pre_tokenizer)
}
