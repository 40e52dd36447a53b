//! What a model's files say, read as sentence-transformers reads them.

use despina_core::config::read_text;
use despina_engine::{Dense, EncoderCheckpoint, EncoderShape, shard_names};
use despina_onnx::{Export, OnnxBackend};
use despina_tensor::{Error, Quoted, Result};
use despina_text::{Encoding, encoding::Purpose, tokenizer_in};
use serde_json::Value;

use crate::{
    network::{Blueprint, Graph},
    pooling::{Head, MODES, Pooling, Step},
    settings::Settings,
    source::Source,
};

const GRAPHS: [&str; 2] = ["model.onnx", "onnx/model.onnx"];
/// For an export that states none.
const USUAL_CONTEXT: usize = 512;

pub struct Recipe {
    pub encoding: Encoding,
    pub blueprint: Blueprint,
    pub head: Head,
}

/// Whether a source that names no backend is ours, and not a language model's.
pub fn is_encoder(source: &mut Source) -> Result<bool> {
    let config = source.json("config.json")?;
    let class = config["architectures"][0].as_str().unwrap_or_default();
    if class.ends_with("ForCausalLM") || class.ends_with("LMHeadModel") {
        return Ok(false);
    }
    Ok(EncoderShape::knows(config["model_type"].as_str().unwrap_or_default())
        || source.file("modules.json")?.is_some()
        || (source.file("tokenizer.json")?.is_some() && source.file(GRAPHS[0])?.is_some())
        || class.ends_with("ForSequenceClassification"))
}

impl Recipe {
    pub fn read(source: &mut Source, settings: &Settings, onnx: &OnnxBackend) -> Result<Self> {
        let config = source.json("config.json")?;
        let modules = modules(source)?;
        let (own, general) = (
            source.json("sentence_bert_config.json")?,
            source.json("config_sentence_transformers.json")?,
        );
        let tokenizer_config = source.json("tokenizer_config.json")?;
        let file = source.require(
            "tokenizer.json",
            "write it with AutoTokenizer.from_pretrained(...).save_pretrained(...)",
        )?;
        let tokenizer = tokenizer_in(&file, &tokenizer_config)?;

        let pools =
            modules.iter().any(|module| module.0 == "Pooling") || settings.pooling.is_some();
        let blueprint = blueprint(source, settings, &config, onnx, pools)?;
        let classifies = |class: &str| class.ends_with("ForSequenceClassification");
        let scores = match &blueprint {
            Blueprint::Native(_) => {
                !pools && config["architectures"][0].as_str().is_some_and(classifies)
            }
            Blueprint::Onnx(graph) => graph.output == Graph::LOGITS,
        };
        let prompt = general["default_prompt_name"]
            .as_str()
            .and_then(|name| general["prompts"][name].as_str());
        let prompt = prompt.unwrap_or_default().to_owned();
        let head = match scores {
            true => scoring_head(&blueprint, &config, &general)?,
            false => embedding_head(source, settings, &modules, &blueprint, !prompt.is_empty())?,
        };

        let size = |value: &Value| {
            value.as_u64().filter(|size| (2..1 << 24).contains(size)).map(|size| size as usize)
        };
        let stated = size(&own["max_seq_length"]).or(size(&tokenizer_config["model_max_length"]));
        let (most, vocabulary) = match &blueprint {
            Blueprint::Native(checkpoint) => {
                (checkpoint.shape.context, checkpoint.shape.vocabulary)
            }
            Blueprint::Onnx(_) => {
                let most = EncoderShape::from_config(&config).map(|shape| shape.context).ok();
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
        if let Some(asked) = settings.max_model_len.filter(|&asked| asked > most) {
            return Err(Error::invalid(format!(
                "'max_model_len' is {asked}, but the model has only {most} positions"
            )));
        }
        let encoding = Encoding {
            tokenizer,
            purpose: if scores { Purpose::Scores } else { Purpose::Embeds },
            dimensions: head.dimensions(blueprint.width()),
            is_normalized: matches!(head.steps.last(), Some(Step::Normalize)),
            context: settings.max_model_len.or(stated).unwrap_or(most).min(most),
            vocabulary,
            lowercases: own["do_lower_case"] == true,
            prompt,
            aliases: source.aliases.clone(),
        };
        encoding.reader(None)?;
        Ok(Self { encoding, blueprint, head })
    }
}

/// The class and the folder of each module after the transformer.
fn modules(source: &mut Source) -> Result<Vec<(String, String)>> {
    let listed = source.json("modules.json")?;
    let module = |module: &Value| {
        let class =
            module["type"].as_str().unwrap_or_default().rsplit('.').next().unwrap_or_default();
        (class.to_owned(), module["path"].as_str().unwrap_or_default().to_owned())
    };
    let mut modules = Vec::from_iter(listed.as_array().into_iter().flatten().map(module));
    if modules.first().is_some_and(|(class, path)| class == "Transformer" && path.is_empty()) {
        modules.remove(0);
    }
    let is_known = |at: usize, class: &str| {
        if at == 0 { class == "Pooling" } else { ["Dense", "Normalize"].contains(&class) }
    };
    match modules.iter().enumerate().find(|(at, (class, _))| !is_known(*at, class)) {
        Some((_, (class, _))) => Err(Error::unsupported(format!(
            "module {} in modules.json is not supported; a Transformer in the model's own folder is, then Pooling, then any of Dense and Normalize",
            Quoted(class)
        ))),
        None => Ok(modules),
    }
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
        let graph = Graph::new(Export::read(onnx, &file)?, config, pools);
        graph
            .map(|graph| Blueprint::Onnx(Box::new(graph)))
            .map_err(|error| error.context(file.display()))
    };
    if let Some(path) = &settings.onnx_file {
        return open(source, path);
    }
    let refusal = match EncoderShape::from_config(config) {
        Ok(shape) => {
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
                return EncoderCheckpoint::open(folder, shape)
                    .map(|it| Blueprint::Native(Box::new(it)));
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
    Err(refusal.or(source.require("model.safetensors", advice).err()).unwrap_or_else(|| {
        Error::invalid("config.json does not exist; save the model with save_pretrained")
    }))
}

fn scoring_head(blueprint: &Blueprint, config: &Value, general: &Value) -> Result<Head> {
    let layers = match blueprint {
        Blueprint::Native(checkpoint) => checkpoint.classifier()?,
        Blueprint::Onnx(_) => Vec::new(),
    };
    let mut head = Head {
        poolings: vec![Pooling::First],
        steps: layers.into_iter().map(Step::Dense).collect(),
    };
    let named = [
        &general["activation_fn"],
        &config["sentence_transformers"]["activation_fn"],
        &config["sbert_ce_default_activation_function"],
    ];
    let usual = if head.dimensions(blueprint.width()) == 1 { "Sigmoid" } else { "Identity" };
    head.steps
        .push(Step::Each(activation(named.into_iter().find_map(Value::as_str).unwrap_or(usual))?));
    Ok(head)
}

fn embedding_head(
    source: &mut Source,
    settings: &Settings,
    modules: &[(String, String)],
    blueprint: &Blueprint,
    has_prompt: bool,
) -> Result<Head> {
    let mut head =
        Head { poolings: vec![settings.pooling.unwrap_or(Pooling::Mean)], steps: Vec::new() };
    let is_pooled = matches!(blueprint, Blueprint::Onnx(graph) if graph.is_pooled);
    for (class, folder) in modules {
        match class.as_str() {
            "Normalize" => head.steps.push(Step::Normalize),
            _ if is_pooled => {}
            "Pooling" if settings.pooling.is_some() => {}
            "Pooling" => head.poolings = poolings(source, folder, has_prompt)?,
            _ => {
                let config = source.json(&format!("{folder}/config.json"))?;
                let function =
                    activation(config["activation_function"].as_str().unwrap_or("Tanh"))?;
                let file = source
                    .require(&format!("{folder}/model.safetensors"), "save the model again")?;
                let inputs = head.dimensions(blueprint.width());
                head.steps.push(Step::Dense(Dense::open(
                    file.parent().unwrap_or(&file),
                    inputs,
                    function,
                )?));
            }
        }
    }
    // With no file to say otherwise, vectors have a length of 1, as OpenAI's do.
    if let Some(normalizes) = settings.normalize.or(modules.is_empty().then_some(true)) {
        head.steps.pop_if(|step| matches!(step, Step::Normalize));
        head.steps.extend(normalizes.then_some(Step::Normalize));
    }
    Ok(head)
}

fn poolings(source: &mut Source, folder: &str, has_prompt: bool) -> Result<Vec<Pooling>> {
    let path = format!("{folder}/config.json");
    source.require(&path, "modules.json names it")?;
    let config = source.json(&path)?;
    if has_prompt && config["include_prompt"] == false {
        return Err(Error::unsupported(format!(
            "{path}: leaving the prompt out of the pooling is not supported"
        )));
    }
    let named = |name: &Value| Pooling::named(name.as_str()?);
    let poolings = match &config["pooling_mode"] {
        Value::Null => {
            Some(MODES.iter().filter(|mode| config[mode.2] == true).map(|mode| mode.0).collect())
        }
        Value::Array(names) => names.iter().map(named).collect(),
        name => named(name).map(|one| vec![one]),
    };
    poolings.filter(|all: &Vec<_>| !all.is_empty()).ok_or_else(|| {
        Error::invalid(format!("{path}: the pooling mode must be {}", Pooling::names()))
    })
}

/// From the name of a PyTorch class.
fn activation(path: &str) -> Result<fn(f32) -> f32> {
    Ok(match path.rsplit('.').next().unwrap_or_default() {
        "Identity" => |value| value,
        "Sigmoid" => |value| (1.0 + (-value).exp()).recip(),
        "Tanh" => f32::tanh,
        "ReLU" => |value| value.max(0.0),
        _ => {
            return Err(Error::unsupported(format!(
                "activation {} is not supported; Identity, Sigmoid, Tanh and ReLU are",
                Quoted(path)
            )));
        }
    })
}
