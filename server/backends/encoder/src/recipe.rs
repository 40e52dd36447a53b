//! What a model's files say, read as sentence-transformers reads them.

use despina_core::config::read_text;
use despina_engine::check_weights_fit;
use despina_models::{
    encoder::{DenseWeights, EncoderCheckpoint, EncoderSpec},
    shard_names,
};
use despina_onnx::{Export, OnnxBackend};
use despina_tensor::{Error, Quoted, Result};
use despina_text::{Configured, Encoding, Parts, encoding::Purpose, neighbours, tokenizer_in};
use serde_json::Value;

use crate::{
    head::{Activation, Head, Step},
    modules::{Module, Modules},
    network::{Blueprint, Graph},
    pooling::Pooling,
    settings::Settings,
    source::Source,
};

const CLASSIFIER: &str = "ForSequenceClassification";
const GRAPHS: [&str; 2] = ["model.onnx", "onnx/model.onnx"];
/// For an export that states none.
const USUAL_CONTEXT: usize = 512;

pub struct Recipe {
    pub encoding: Encoding,
    pub blueprint: Blueprint,
    pub head: Head,
    pub warnings: Vec<String>,
}

/// Whether a source that names no backend is ours, and not a language model's.
pub fn is_encoder(source: &mut Source) -> Result<bool> {
    let config = source.json("config.json")?;
    let class = class_of(&config);
    if class.ends_with("ForCausalLM") || class.ends_with("LMHeadModel") {
        return Ok(neighbours::makes_embeddings(&source.json(neighbours::MODULES_FILE)?));
    }
    // On the hub, to look for a file is to download it, which is a waste if its head is refused.
    let may_look_for_export = source.folder().is_some() || refuse_other_heads(class).is_ok();
    Ok(EncoderSpec::supports(config["model_type"].as_str().unwrap_or_default())
        || source.file(neighbours::MODULES_FILE)?.is_some()
        || class.ends_with(CLASSIFIER)
        || (may_look_for_export
            && source.file("tokenizer.json")?.is_some()
            && source.file(GRAPHS[0])?.is_some()))
}

impl Recipe {
    /// What the small files can rule out is refused before any weights are downloaded.
    pub fn read(source: &mut Source, settings: &Settings, onnx: &OnnxBackend) -> Result<Self> {
        let config = source.json("config.json")?;
        if source.file(neighbours::ADAPTER_FILE)?.is_some() {
            return Err(neighbours::unmerged_adapter());
        }
        let modules = Modules::read(source)?;
        let pools = !modules.poolings.is_empty() || settings.pooling.is_some();
        if !pools {
            refuse_other_heads(class_of(&config))?;
        }
        let tokenizer_config = source.json("tokenizer_config.json")?;
        let Configured { tokenizer, truncates_left, has_segments, mut warnings, .. } =
            read_tokenizer(source, modules.lowercases)?;
        let activation =
            modules.activation.map_or_else(|| stated_activation(&config), |it| Ok(Some(it)))?;
        if let Ok(spec) = EncoderSpec::from_config(&config) {
            check_length(settings, spec.max_context)?;
        }

        let blueprint = blueprint(source, settings, &config, onnx, pools).map_err(|error| {
            match class_of(&config).ends_with("ForCausalLM") && !modules.poolings.is_empty() {
                true => error.context("modules.json makes this an embedding model"),
                false => error,
            }
        })?;
        let scores = match &blueprint {
            Blueprint::Native(checkpoint) => {
                warnings.extend(Parts::unknown_config_keys(&checkpoint.spec.unknown_keys));
                !pools && class_of(&config).ends_with(CLASSIFIER)
            }
            Blueprint::Onnx(graph) => graph.output == Graph::LOGITS,
        };
        let head = match scores {
            true => scoring_head(&blueprint, activation)?,
            false => embedding_head(source, settings, &modules, &blueprint)?,
        };

        let size = |value: &Value| {
            value.as_u64().filter(|size| (2..1 << 24).contains(size)).map(|size| size as usize)
        };
        let stated =
            size(&modules.max_length.into()).or(size(&tokenizer_config["model_max_length"]));
        let (most, vocabulary) = match &blueprint {
            Blueprint::Native(checkpoint) => {
                (checkpoint.spec.max_context, checkpoint.spec.vocab_size)
            }
            Blueprint::Onnx(_) => {
                let most = EncoderSpec::from_config(&config).map(|spec| spec.max_context).ok();
                let most = most
                    .or(size(&config["max_position_embeddings"]))
                    .or(stated)
                    .or(settings.max_model_len);
                (
                    most.unwrap_or(USUAL_CONTEXT),
                    size(&config["vocab_size"]).unwrap_or(tokenizer.size()),
                )
            }
        };
        check_length(settings, most)?;
        let encoding = Encoding {
            tokenizer,
            purpose: if scores { Purpose::Scores } else { Purpose::Embeds },
            dimensions: head.dimensions(blueprint.width()),
            is_normalized: matches!(head.steps.last(), Some(Step::Normalize)),
            context: settings.max_model_len.or(stated).unwrap_or(most).min(most),
            vocabulary,
            similarity: modules.similarity,
            truncates_left,
            has_segments,
            prompt: modules.prompt,
            identity: None,
            aliases: source.aliases.clone(),
        };
        encoding.reader(None)?;
        warnings.extend(modules.warnings);
        Ok(Self { encoding, blueprint, head, warnings })
    }
}

fn check_length(settings: &Settings, positions: usize) -> Result<()> {
    match settings.max_model_len.filter(|&asked| asked > positions) {
        Some(asked) => Err(Error::invalid(format!(
            "'max_model_len' is {asked}, but the model has only {positions} positions"
        ))),
        None => Ok(()),
    }
}

fn class_of(config: &Value) -> &str {
    config["architectures"][0].as_str().unwrap_or_default()
}

/// The head of a model that was only pre-trained is left out, as sentence-transformers leaves it.
fn refuse_other_heads(class: &str) -> Result<()> {
    let task = class.rsplit_once("For").map(|(_, task)| task);
    match task.filter(|task| task.starts_with(char::is_uppercase)) {
        None | Some("MaskedLM" | "PreTraining" | "SequenceClassification") => Ok(()),
        Some(_) => Err(Error::unsupported(format!(
            "the head of {} is not supported; serve an ONNX export with backend \"onnxruntime\", or \
             set 'pooling' to get embeddings from the layers under the head",
            Quoted(class)
        ))),
    }
}

fn read_tokenizer(source: &mut Source, lowercases: bool) -> Result<Configured> {
    let advice = "write it with AutoTokenizer.from_pretrained(...).save_pretrained(...)";
    let file = source.require("tokenizer.json", advice)?;
    for name in ["special_tokens_map.json", "added_tokens.json"] {
        source.file(name)?;
    }
    tokenizer_in(file.parent().unwrap_or(&file), lowercases)
}

/// Takes the safetensors if our engine can run them, and else an export.
fn blueprint(
    source: &mut Source,
    settings: &Settings,
    config: &Value,
    onnx: &OnnxBackend,
    pools: bool,
) -> Result<Blueprint> {
    let open = |source: &mut Source, path: &str| {
        let file = source.require(path, "correct 'onnx_file'")?;
        source.file(&format!("{path}_data"))?;
        check_weights_fit(file.metadata().map_or(0, |metadata| metadata.len() as usize))?;
        let graph = Graph::new(Export::read(onnx, &file)?, config, pools);
        graph
            .map(|graph| Blueprint::Onnx(Box::new(graph)))
            .map_err(|error| error.context(file.display()))
    };
    if let Some(path) = &settings.onnx_file {
        return open(source, path);
    }
    let refusal = match EncoderSpec::from_config(config) {
        Ok(spec) => {
            let mut file = source.file("model.safetensors")?;
            if file.is_none()
                && let Some(index) = source.file("model.safetensors.index.json")?
            {
                for shard in shard_names(&read_text(&index)?)? {
                    source.file(&shard)?;
                }
                file = Some(index);
            }
            if let Some(folder) = file.as_ref().and_then(|file| file.parent()) {
                let mut checkpoint = EncoderCheckpoint::open(folder, spec)?;
                if pools {
                    checkpoint.ignore_head();
                }
                return Ok(Blueprint::Native(Box::new(checkpoint)));
            }
            None
        }
        Err(refusal) => Some(refusal.context("config.json")).filter(|_| !config.is_null()),
    };
    for path in GRAPHS {
        if source.file(path)?.is_some() {
            return open(source, path);
        }
    }
    let advice = "an encoder needs it and config.json, or else model.onnx";
    let refusal = refusal.or_else(|| source.require("model.safetensors", advice).err());
    Err(refusal.unwrap_or_else(|| {
        Error::invalid("config.json does not exist; save the model with save_pretrained")
    }))
}

/// Earlier releases of sentence-transformers kept a cross-encoder's activation in config.json.
fn stated_activation(config: &Value) -> Result<Option<Activation>> {
    let named = [
        &config["sentence_transformers"]["activation_fn"],
        &config["sbert_ce_default_activation_function"],
    ];
    named.into_iter().find_map(Value::as_str).map(Activation::named).transpose()
}

fn scoring_head(blueprint: &Blueprint, activation: Option<Activation>) -> Result<Head> {
    let mut head = Head { poolings: vec![Pooling::First], steps: Vec::new() };
    if let Blueprint::Native(checkpoint) = blueprint {
        let [inner, outer] = checkpoint.classifier()?;
        head.steps = vec![Step::Dense(inner), Step::Activate(Activation::Tanh), Step::Dense(outer)];
    }
    let has_one_label = head.dimensions(blueprint.width()) == 1;
    let usual = if has_one_label { Activation::Sigmoid } else { Activation::Identity };
    head.steps.push(Step::Activate(activation.unwrap_or(usual)));
    Ok(head)
}

fn embedding_head(
    source: &mut Source,
    settings: &Settings,
    modules: &Modules,
    blueprint: &Blueprint,
) -> Result<Head> {
    let is_pooled = matches!(blueprint, Blueprint::Onnx(graph) if graph.is_pooled);
    let poolings = match settings.pooling {
        Some(_) if is_pooled => {
            return Err(Error::unsupported(
                "'pooling' cannot be applied, since the ONNX export pools its states itself; \
                 remove the setting, or export the states",
            ));
        }
        Some(pooling) => vec![pooling],
        None if is_pooled || modules.poolings.is_empty() => vec![Pooling::Mean],
        None => modules.poolings.clone(),
    };
    let mut head = Head { poolings, steps: Vec::new() };
    for module in &modules.later {
        match module {
            Module::Normalize => head.steps.push(Step::Normalize),
            Module::Dense { .. } if is_pooled => {}
            Module::Dense { folder, has_bias, activation } => {
                let file = source
                    .require(&format!("{folder}/model.safetensors"), "save the model again")?;
                let inputs = head.dimensions(blueprint.width());
                let dense = DenseWeights::open(file.parent().unwrap_or(&file), inputs, *has_bias)?;
                head.steps.extend([Step::Dense(dense), Step::Activate(*activation)]);
            }
        }
    }
    // With no file to say otherwise, vectors have a length of 1, as OpenAI's do.
    let normalizes = settings.normalize.or(modules.poolings.is_empty().then_some(true));
    if normalizes.is_some() {
        head.steps.pop_if(|step| matches!(step, Step::Normalize));
    }
    head.steps.extend(modules.truncate_dim.map(Step::Truncate));
    head.steps.extend((normalizes == Some(true)).then_some(Step::Normalize));
    Ok(head)
}
