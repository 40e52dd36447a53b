//! The files that sentence-transformers adds to a model. Each key is used, refused or warned of.

use despina_models::{Metadata, is_falsy};
use despina_tensor::{Error, Quoted, Result};
use despina_text::{encoding::Similarity, neighbours, unknown_keys};
use serde_json::{Map, Value};

use crate::{
    head::Activation,
    pooling::{MODES, Pooling},
    source::Source,
};

const GENERAL_FILE: &str = "config_sentence_transformers.json";
/// Early releases named the file `sentence_X_config.json` after the architecture.
const OLDER_NAMES: [&str; 6] =
    ["roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet"];
/// What a module's arguments for `transformers` may set without changing its answers.
const HARMLESS_ARGUMENTS: [&str; 7] = [
    "attn_implementation",
    "device_map",
    "dtype",
    "padding_side",
    "torch_dtype",
    "trust_remote_code",
    "use_fast",
];

/// All that the files say, with no weights read.
#[derive(Default)]
pub struct Modules {
    /// Empty without a Pooling module.
    pub poolings: Vec<Pooling>,
    /// Those that follow the pooling.
    pub later: Vec<Module>,
    pub max_length: Option<u64>,
    pub lowercases: bool,
    pub prompt: String,
    pub similarity: Similarity,
    pub truncate_dim: Option<usize>,
    /// For a cross-encoder's scores.
    pub activation: Option<Activation>,
    pub warnings: Vec<String>,
}

pub enum Module {
    Dense { folder: String, has_bias: bool, activation: Activation },
    Normalize,
}

impl Modules {
    pub fn read(source: &mut Source) -> Result<Self> {
        let mut modules = Self::default();
        modules.read_file(source, GENERAL_FILE, Self::general)?;
        let listed = listed(source)?;
        let mut file = "sentence_bert_config.json".to_owned();
        for name in OLDER_NAMES {
            if !listed.is_empty() && source.file(&file)?.is_none() {
                file = format!("sentence_{name}_config.json");
            }
        }
        modules.read_file(source, &file, Self::transformer)?;
        for (class, folder) in listed {
            let file = format!("{folder}/config.json");
            if class != "Normalize" {
                source.require(&file, "modules.json names it")?;
            }
            match class.as_str() {
                "Pooling" => modules.read_file(source, &file, Self::pooling)?,
                "Dense" => modules.read_file(source, &file, |all, it| all.dense(it, folder))?,
                _ if folder.is_empty() => modules.later.push(Module::Normalize),
                _ => modules.read_file(source, &file, Self::normalize)?,
            }
        }
        Ok(modules)
    }

    /// A file that is not there has no keys.
    fn read_file(
        &mut self,
        source: &mut Source,
        file: &str,
        read: impl FnOnce(&mut Self, &Metadata) -> Result<()>,
    ) -> Result<()> {
        let config = match source.json(file)? {
            Value::Null => Metadata::new([]),
            Value::Object(entries) => Metadata::new(entries),
            _ => return Err(Error::invalid(format!("{file} must be a JSON object"))),
        };
        read(self, &config).map_err(|error| error.context(file))?;
        self.warnings.extend(unknown_keys(file, config.unread().iter().map(String::as_str)));
        Ok(())
    }

    fn general(&mut self, config: &Metadata) -> Result<()> {
        config.ignore(|key| ["__version__", "keep_in_fp32_modules"].contains(&key));
        config.refuse_unless(
            "model_type",
            |kind| kind == "SentenceTransformer" || kind == "CrossEncoder",
            "it must be SentenceTransformer or CrossEncoder",
        )?;
        let prompts: Map<String, Value> = config.get("prompts")?.unwrap_or_default();
        if let Some(name) = config.get::<String>("default_prompt_name")? {
            // Every embedding model has these two prompts, which are empty unless it sets them.
            if !prompts.contains_key(&name) && name != "query" && name != "document" {
                let problem =
                    format!("'default_prompt_name' {} is not in 'prompts'", Quoted(&name));
                return Err(Error::invalid(problem));
            }
            self.prompt = prompts.get(&name).and_then(Value::as_str).unwrap_or_default().to_owned();
        }
        self.similarity = config.get("similarity_fn_name")?.unwrap_or_default();
        self.truncate_dim = config.get::<std::num::NonZeroUsize>("truncate_dim")?.map(usize::from);
        let activation: Option<String> = config.get("activation_fn")?;
        self.activation = activation.as_deref().map(Activation::named).transpose()?;
        Ok(())
    }

    fn transformer(&mut self, config: &Metadata) -> Result<()> {
        const PLAIN: &str = "the Transformer module must give a text's states or its logits";
        config.ignore(|key| ["backend", "unpad_inputs"].contains(&key));
        self.max_length = config.get("max_seq_length")?;
        self.lowercases = config.get("do_lower_case")?.unwrap_or(false);
        let is_plain =
            |task: &Value| task == "feature-extraction" || task == "sequence-classification";
        config.refuse_unless("transformer_task", is_plain, PLAIN)?;
        let is_plain = |name: &Value| name == "token_embeddings" || name == "scores";
        config.refuse_unless("module_output_name", is_plain, PLAIN)?;
        let is_plain = |modalities: &Value| {
            let output = &modalities["text"]["method_output_name"];
            modalities["text"]["method"] == "forward"
                && (output == "last_hidden_state" || output == "logits")
                && modalities["message"].is_null()
        };
        config.refuse_unless("modality_config", is_plain, PLAIN)?;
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
            let length = arguments.remove("model_max_length");
            self.max_length = length.and_then(|length| length.as_u64()).or(self.max_length);
            refuse_arguments(key, &arguments, "tokenizer_config.json")?;
        }
        for key in ["model_args", "model_kwargs", "config_args", "config_kwargs"] {
            refuse_arguments(key, &config.get(key)?.unwrap_or_default(), "config.json")?;
        }
        Ok(())
    }

    fn pooling(&mut self, config: &Metadata) -> Result<()> {
        config.ignore(|key| ["embedding_dimension", "word_embedding_dimension"].contains(&key));
        let has_prompt = !self.prompt.is_empty();
        config.refuse_unless(
            "include_prompt",
            |includes| includes == true || !has_prompt,
            "the prompt cannot be left out of the pooling",
        )?;
        let mut flagged = Vec::new();
        for (pooling, _, flag) in MODES {
            flagged.extend(config.get::<bool>(flag)?.filter(|&is_on| is_on).map(|_| pooling));
        }
        let named = |name: &Value| Pooling::named(name.as_str()?);
        let poolings = match config.get("pooling_mode")? {
            None if flagged.is_empty() => Some(vec![Pooling::Mean]),
            None => Some(flagged),
            Some(Value::Array(names)) => names.iter().map(named).collect(),
            Some(name) => named(&name).map(|one| vec![one]),
        };
        self.poolings = poolings.filter(|all| !all.is_empty()).ok_or_else(|| {
            Error::invalid(format!("the pooling mode must be {}", Pooling::names()))
        })?;
        Ok(())
    }

    fn dense(&mut self, config: &Metadata, folder: String) -> Result<()> {
        // The weights have their own shape.
        config.ignore(|key| ["in_features", "out_features"].contains(&key));
        refuse_other_features(config)?;
        config.refuse_unless("use_residual", is_falsy, "use an ONNX export of the whole model")?;
        let activation: Option<String> = config.get("activation_function")?;
        self.later.push(Module::Dense {
            folder,
            has_bias: config.get("bias")?.unwrap_or(true),
            activation: activation.as_deref().map_or(Ok(Activation::Tanh), Activation::named)?,
        });
        Ok(())
    }

    fn normalize(&mut self, config: &Metadata) -> Result<()> {
        self.later.push(Module::Normalize);
        refuse_other_features(config)
    }
}

/// The class and the folder of each module after the transformer.
fn listed(source: &mut Source) -> Result<Vec<(String, String)>> {
    let listed = match source.json(neighbours::MODULES_FILE)? {
        Value::Null => Vec::new(),
        Value::Array(listed) => listed,
        _ => return Err(Error::invalid("modules.json must be a JSON array")),
    };
    let mut modules = Vec::new();
    for (at, module) in listed.iter().enumerate() {
        let path = module["type"].as_str().unwrap_or_default();
        // A class of another package may share its name with one that we know.
        let own = path.strip_prefix("sentence_transformers.");
        let class = own.and_then(|own| own.rsplit('.').next()).unwrap_or(path);
        let folder = module["path"].as_str().unwrap_or_default();
        match (at, class) {
            (0, "Transformer") if folder.is_empty() => {}
            (1, "Pooling") | (2.., "Dense" | "Normalize") => {
                modules.push((class.to_owned(), folder.to_owned()));
            }
            _ => {
                return Err(Error::unsupported(format!(
                    "module {} in modules.json is not supported; a Transformer in the model's own \
                     folder is, then Pooling, then any of Dense and Normalize",
                    Quoted(class)
                )));
            }
        }
    }
    Ok(modules)
}

fn refuse_arguments(key: &str, arguments: &Map<String, Value>, home: &str) -> Result<()> {
    match arguments.keys().find(|name| !HARMLESS_ARGUMENTS.contains(&name.as_str())) {
        Some(name) => Err(Error::unsupported(format!(
            "{} in '{key}' is not supported; move it to {home}",
            Quoted(name)
        ))),
        None => Ok(()),
    }
}

fn refuse_other_features(config: &Metadata) -> Result<()> {
    ["module_input_name", "module_output_name"].into_iter().try_for_each(|key| {
        config.refuse_unless(
            key,
            |name| name == "sentence_embedding",
            "it must be sentence_embedding",
        )
    })
}
