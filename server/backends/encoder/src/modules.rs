//! Reads the files that sentence-transformers adds to a model: modules.json, the config of each
//! module that it lists, and the config of the model as a whole.
//!
//! A key that we ignored in silence could make our vectors differ from theirs. So each key is used,
//! known to be harmless, refused, or reported in a warning.

use std::num::NonZeroUsize;

use despina_models::{Metadata, is_falsy};
use despina_tensor::{Error, Quoted, Result};
use despina_text::{companion_files, encoding::Similarity, unknown_keys};
use serde_json::{Map, Value};

use crate::{activation::HeadActivation, files::EncoderFiles, pooling::Pooling};

const MODEL_CONFIG_FILE: &str = "config_sentence_transformers.json";
/// Early releases named the `Transformer` module's config `sentence_X_config.json`, where X was one
/// of these architectures. Today it is always `bert`.
const LEGACY_ARCHITECTURES: [&str; 6] =
    ["roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet"];
/// The arguments that a module may pass to `transformers` without changing its answers.
const HARMLESS_ARGUMENTS: [&str; 7] = [
    "attn_implementation",
    "device_map",
    "dtype",
    "padding_side",
    "torch_dtype",
    "trust_remote_code",
    "use_fast",
];

/// Everything that the files of sentence-transformers say. No weights have been read.
#[derive(Default)]
pub struct ModuleConfigs {
    /// The modes of the `Pooling` module. The list is empty if the model has no such module.
    pub poolings: Vec<Pooling>,
    pub after_pooling: Vec<HeadModule>,
    /// The most tokens in an input.
    pub max_seq_length: Option<u64>,
    /// Whether a text is converted to lower case before it is tokenised.
    pub lowercases: bool,
    /// The default prompt, which goes before each input.
    pub prompt: String,
    pub similarity: Similarity,
    /// The number of dimensions that an embedding is cut to.
    pub truncate_dim: Option<usize>,
    /// The activation that turns a cross-encoder's logits into scores.
    pub score_activation: Option<HeadActivation>,
    /// The warnings about keys that we do not know.
    pub warnings: Vec<String>,
}

/// The config of a module that follows the `Pooling` module.
pub enum HeadModule {
    Dense { folder: String, has_bias: bool, activation: HeadActivation },
    Normalize,
}

/// An entry of modules.json, other than the `Transformer` that comes first.
struct ListedModule {
    class: ModuleClass,
    /// The module's folder, relative to the model's.
    folder: String,
}

/// The classes of sentence-transformers that may follow the `Transformer`.
#[derive(PartialEq)]
enum ModuleClass {
    Pooling,
    Dense,
    Normalize,
}

impl ModuleConfigs {
    /// Reads all the files. A plain `transformers` model has none of them, and gets the defaults.
    pub fn read(files: &mut EncoderFiles) -> Result<Self> {
        let mut configs = Self::default();
        configs.read_file(files, MODEL_CONFIG_FILE, Self::read_model)?;
        let listed_modules = read_module_list(files)?;

        let mut transformer_file = "sentence_bert_config.json".to_owned();
        for architecture in LEGACY_ARCHITECTURES {
            if listed_modules.is_empty() || files.fetch(&transformer_file)?.is_some() {
                break;
            }
            transformer_file = format!("sentence_{architecture}_config.json");
        }
        configs.read_file(files, &transformer_file, Self::read_transformer)?;

        for ListedModule { class, folder } in listed_modules {
            let file = format!("{folder}/config.json");
            if class != ModuleClass::Normalize {
                files.require(&file, "modules.json names it")?;
            }
            match class {
                ModuleClass::Pooling => configs.read_file(files, &file, Self::read_pooling)?,
                ModuleClass::Dense => {
                    let read =
                        |configs: &mut Self, config: &Metadata| configs.read_dense(config, folder);
                    configs.read_file(files, &file, read)?;
                }
                // A module with no folder has no config of its own.
                ModuleClass::Normalize if folder.is_empty() => {
                    configs.after_pooling.push(HeadModule::Normalize);
                }
                ModuleClass::Normalize => configs.read_file(files, &file, Self::read_normalize)?,
            }
        }
        Ok(configs)
    }

    /// Returns whether the model has a `Pooling` module.
    pub fn has_pooling(&self) -> bool {
        !self.poolings.is_empty()
    }

    /// Passes a file's keys to `read`, and warns of those that it leaves unread. A missing file is
    /// read as one with no keys.
    fn read_file(
        &mut self,
        files: &mut EncoderFiles,
        file: &str,
        read: impl FnOnce(&mut Self, &Metadata) -> Result<()>,
    ) -> Result<()> {
        let config = match files.read_json(file)? {
            Value::Null => Metadata::new([]),
            Value::Object(entries) => Metadata::new(entries),
            _ => return Err(Error::invalid(format!("{file} must be a JSON object"))),
        };
        read(self, &config).map_err(|error| error.context(file))?;
        self.warnings.extend(unknown_keys(file, config.unread().iter().map(String::as_str)));
        Ok(())
    }

    /// Reads [`MODEL_CONFIG_FILE`], which is about the model as a whole.
    fn read_model(&mut self, config: &Metadata) -> Result<()> {
        config.ignore(|key| ["__version__", "keep_in_fp32_modules"].contains(&key));
        config.refuse_unless(
            "model_type",
            |kind| kind == "SentenceTransformer" || kind == "CrossEncoder",
            "it must be SentenceTransformer or CrossEncoder",
        )?;
        let prompts: Map<String, Value> = config.get("prompts")?.unwrap_or_default();
        if let Some(name) = config.get::<String>("default_prompt_name")? {
            // Every embedding model has these two prompts, which are empty unless it sets them.
            let is_built_in = name == "query" || name == "document";
            if !prompts.contains_key(&name) && !is_built_in {
                let problem =
                    format!("'default_prompt_name' {} is not in 'prompts'", Quoted(&name));
                return Err(Error::invalid(problem));
            }
            self.prompt = prompts.get(&name).and_then(Value::as_str).unwrap_or_default().to_owned();
        }
        self.similarity = config.get("similarity_fn_name")?.unwrap_or_default();
        self.truncate_dim = config.get::<NonZeroUsize>("truncate_dim")?.map(usize::from);
        let class_path: Option<String> = config.get("activation_fn")?;
        self.score_activation =
            class_path.as_deref().map(HeadActivation::from_class_path).transpose()?;
        Ok(())
    }

    /// Reads the config of the `Transformer` module.
    fn read_transformer(&mut self, config: &Metadata) -> Result<()> {
        config.ignore(|key| ["backend", "unpad_inputs"].contains(&key));
        self.max_seq_length = config.get("max_seq_length")?;
        self.lowercases = config.get("do_lower_case")?.unwrap_or(false);
        refuse_other_outputs(config)?;
        for key in ["processing_kwargs", "query_expansion", "query_length", "document_length"] {
            config.refuse_unless(key, is_falsy, "all texts are tokenised in the same way")?;
        }
        config.refuse_unless(
            "tokenizer_name_or_path",
            is_falsy,
            "save the tokenizer with the model",
        )?;
        for key in ["tokenizer_args", "processor_kwargs"] {
            let mut arguments: Map<String, Value> = config.get(key)?.unwrap_or_default();
            if let Some(length) = arguments.remove("model_max_length")
                && let Some(length) = length.as_u64()
            {
                self.max_seq_length = Some(length);
            }
            refuse_arguments(key, &arguments, "tokenizer_config.json")?;
        }
        for key in ["model_args", "model_kwargs", "config_args", "config_kwargs"] {
            refuse_arguments(key, &config.get(key)?.unwrap_or_default(), "config.json")?;
        }
        Ok(())
    }

    /// Reads the config of the `Pooling` module. It has a `pooling_mode` with one name or a list of
    /// names, or else a flag for each mode, as older releases wrote it.
    fn read_pooling(&mut self, config: &Metadata) -> Result<()> {
        config.ignore(|key| ["embedding_dimension", "word_embedding_dimension"].contains(&key));
        let has_prompt = !self.prompt.is_empty();
        config.refuse_unless(
            "include_prompt",
            |includes_prompt| includes_prompt == true || !has_prompt,
            "the prompt cannot be left out of the pooling",
        )?;
        let mut flagged = Vec::new();
        for pooling in Pooling::ALL {
            if config.get::<bool>(pooling.legacy_flag())? == Some(true) {
                flagged.push(pooling);
            }
        }
        let parse = |name: &Value| Pooling::from_name(name.as_str()?);
        let poolings = match config.get("pooling_mode")? {
            None if flagged.is_empty() => Some(vec![Pooling::Mean]),
            None => Some(flagged),
            Some(Value::Array(names)) => names.iter().map(parse).collect(),
            Some(name) => parse(&name).map(|pooling| vec![pooling]),
        };
        self.poolings = poolings.filter(|poolings| !poolings.is_empty()).ok_or_else(|| {
            Error::invalid(format!("the pooling mode must be {}", Pooling::valid_names()))
        })?;
        Ok(())
    }

    /// Reads the config of the `Dense` module in `folder`.
    fn read_dense(&mut self, config: &Metadata, folder: String) -> Result<()> {
        // The sizes are taken from the shape of the weights.
        config.ignore(|key| ["in_features", "out_features"].contains(&key));
        refuse_other_features(config)?;
        config.refuse_unless("use_residual", is_falsy, "use an ONNX export of the whole model")?;
        let class_path: Option<String> = config.get("activation_function")?;
        let has_bias = config.get("bias")?.unwrap_or(true);
        let activation = match class_path {
            Some(class_path) => HeadActivation::from_class_path(&class_path)?,
            None => HeadActivation::Tanh,
        };
        self.after_pooling.push(HeadModule::Dense { folder, has_bias, activation });
        Ok(())
    }

    /// Reads the config of a `Normalize` module.
    fn read_normalize(&mut self, config: &Metadata) -> Result<()> {
        self.after_pooling.push(HeadModule::Normalize);
        refuse_other_features(config)
    }
}

/// Reads modules.json, and returns the modules after the `Transformer`.
fn read_module_list(files: &mut EncoderFiles) -> Result<Vec<ListedModule>> {
    let entries = match files.read_json(companion_files::MODULES_FILE)? {
        Value::Null => Vec::new(),
        Value::Array(entries) => entries,
        _ => return Err(Error::invalid("modules.json must be a JSON array")),
    };
    let mut modules = Vec::new();
    for (index, entry) in entries.iter().enumerate() {
        let class_path = entry["type"].as_str().unwrap_or_default();
        // A class of another package keeps its full path, since it may share a name with one of
        // these.
        let class_name = class_path
            .strip_prefix("sentence_transformers.")
            .and_then(|path| path.rsplit('.').next())
            .unwrap_or(class_path);
        let folder = entry["path"].as_str().unwrap_or_default();
        let class = match (index, class_name) {
            (0, "Transformer") if folder.is_empty() => continue,
            (1, "Pooling") => ModuleClass::Pooling,
            (2.., "Dense") => ModuleClass::Dense,
            (2.., "Normalize") => ModuleClass::Normalize,
            _ => {
                return Err(Error::unsupported(format!(
                    "module {} in modules.json is not supported; a Transformer in the model's own \
                     folder is, then Pooling, then any of Dense and Normalize",
                    Quoted(class_name)
                )));
            }
        };
        modules.push(ListedModule { class, folder: folder.to_owned() });
    }
    Ok(modules)
}

/// Refuses a `Transformer` module that returns anything but a text's hidden states or its logits.
fn refuse_other_outputs(config: &Metadata) -> Result<()> {
    const ADVICE: &str = "the Transformer module must give a text's states or its logits";
    let is_known_task =
        |task: &Value| task == "feature-extraction" || task == "sequence-classification";
    config.refuse_unless("transformer_task", is_known_task, ADVICE)?;
    let is_known_output = |name: &Value| name == "token_embeddings" || name == "scores";
    config.refuse_unless("module_output_name", is_known_output, ADVICE)?;
    let takes_plain_text = |modalities: &Value| {
        let output = &modalities["text"]["method_output_name"];
        modalities["text"]["method"] == "forward"
            && (output == "last_hidden_state" || output == "logits")
            && modalities["message"].is_null()
    };
    config.refuse_unless("modality_config", takes_plain_text, ADVICE)
}

/// Refuses any argument for `transformers` under `key` that could change the answers. `proper_file`
/// is the file in which we would read such an argument.
fn refuse_arguments(key: &str, arguments: &Map<String, Value>, proper_file: &str) -> Result<()> {
    match arguments.keys().find(|name| !HARMLESS_ARGUMENTS.contains(&name.as_str())) {
        Some(name) => Err(Error::unsupported(format!(
            "{} in '{key}' is not supported; move it to {proper_file}",
            Quoted(name)
        ))),
        None => Ok(()),
    }
}

/// Refuses a module that reads or writes any feature but the pooled `sentence_embedding`.
fn refuse_other_features(config: &Metadata) -> Result<()> {
    for key in ["module_input_name", "module_output_name"] {
        config.refuse_unless(
            key,
            |name| name == "sentence_embedding",
            "it must be sentence_embedding",
        )?;
    }
    Ok(())
}
