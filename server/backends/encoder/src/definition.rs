//! Works out what a model computes from its files and its settings, as sentence-transformers does.

use despina_models::encoder::{DenseWeights, EncoderSpec};
use despina_onnx::OnnxBackend;
use despina_tensor::{Error, Result};
use despina_text::{
    ConfiguredTokenizer, Encoding, LanguageParts, companion_files, encoding::EncoderPurpose,
    load_tokenizer,
};
use serde_json::Value;

use crate::{
    activation::HeadActivation,
    architecture::{check_task_head, class_name, is_sequence_classifier},
    checkpoint::TransformerCheckpoint,
    files::EncoderFiles,
    head::{EncoderHead, HeadLayer},
    modules::{HeadModule, ModuleConfigs},
    pooling::Pooling,
    settings::EncoderSettings,
};

/// The context length of an ONNX export whose files and settings state none.
const DEFAULT_CONTEXT: usize = 512;

/// A model whose files have been read and checked, except for the values of the transformer's
/// weights.
pub struct EncoderDefinition {
    /// The tokenizer, and all else that a frontend needs in order to call the model.
    pub encoding: Encoding,
    pub checkpoint: TransformerCheckpoint,
    pub head: EncoderHead,
    /// The warnings about the files, such as those about keys that we do not know.
    pub warnings: Vec<String>,
}

impl EncoderDefinition {
    /// Reads a model. The small files come first, so that a model that they rule out is refused
    /// before any weights are downloaded.
    pub fn read(
        files: &mut EncoderFiles,
        settings: &EncoderSettings,
        onnx: &OnnxBackend,
    ) -> Result<Self> {
        let config = files.read_json("config.json")?;
        let class = class_name(&config);
        if files.fetch(companion_files::ADAPTER_FILE)?.is_some() {
            return Err(companion_files::unmerged_adapter());
        }
        let modules = ModuleConfigs::read(files)?;
        let has_pooling = modules.has_pooling() || settings.pooling.is_some();
        if !has_pooling {
            check_task_head(class)?;
        }
        let tokenizer_config = files.read_json("tokenizer_config.json")?;
        let ConfiguredTokenizer { tokenizer, truncates_left, has_segments, mut warnings, .. } =
            read_tokenizer(files, modules.lowercases)?;
        let score_activation = match modules.score_activation {
            Some(activation) => Some(activation),
            None => legacy_score_activation(&config)?,
        };
        let spec_positions = EncoderSpec::from_config(&config).ok().map(|spec| spec.max_context);
        if let Some(positions) = spec_positions {
            check_max_model_len(settings, positions)?;
        }

        let checkpoint =
            match TransformerCheckpoint::open(files, settings, &config, onnx, has_pooling) {
                // The error says why this backend, and not the one for language models, has the
                // model.
                Err(error) if class.ends_with("ForCausalLM") && modules.has_pooling() => {
                    return Err(error.context("modules.json makes this an embedding model"));
                }
                outcome => outcome?,
            };
        let is_classifier = match &checkpoint {
            TransformerCheckpoint::Native(native) => {
                warnings.extend(LanguageParts::unknown_config_keys(&native.spec.unknown_keys));
                !has_pooling && is_sequence_classifier(class)
            }
            TransformerCheckpoint::Onnx(export) => export.outputs_logits(),
        };
        let head = if is_classifier {
            classifier_head(&checkpoint, score_activation)?
        } else {
            embedding_head(files, settings, &modules, &checkpoint)?
        };

        let max_seq_length = plausible_size(modules.max_seq_length)
            .or(plausible_size(tokenizer_config["model_max_length"].as_u64()));
        let positions = spec_positions
            .or(plausible_size(config["max_position_embeddings"].as_u64()))
            .or(max_seq_length)
            .or(settings.max_model_len)
            .unwrap_or(DEFAULT_CONTEXT);
        check_max_model_len(settings, positions)?;
        let vocabulary = match &checkpoint {
            TransformerCheckpoint::Native(native) => native.spec.vocab_size,
            TransformerCheckpoint::Onnx(_) => {
                plausible_size(config["vocab_size"].as_u64()).unwrap_or(tokenizer.size())
            }
        };
        let encoding = Encoding {
            tokenizer,
            purpose: if is_classifier { EncoderPurpose::Scores } else { EncoderPurpose::Embeds },
            dimensions: head.dimensions(checkpoint.output_size()),
            is_normalized: matches!(head.layers.last(), Some(HeadLayer::Normalize)),
            context: settings.max_model_len.or(max_seq_length).unwrap_or(positions).min(positions),
            vocabulary,
            similarity: modules.similarity,
            truncates_left,
            has_segments,
            prompt: modules.prompt,
            identity: None,
            aliases: files.aliases.clone(),
        };
        // A tokenizer whose special tokens cannot be laid out fails now, and not in each request.
        let truncation = None;
        encoding.reader(truncation)?;
        warnings.extend(modules.warnings);
        Ok(Self { encoding, checkpoint, head, warnings })
    }
}

/// Returns a size from a file, unless it is a placeholder. For example, `transformers` writes a
/// huge `model_max_length` for a tokenizer that has no limit.
fn plausible_size(size: Option<u64>) -> Option<usize> {
    size.filter(|size| (2..1 << 24).contains(size)).map(|size| size as usize)
}

fn check_max_model_len(settings: &EncoderSettings, positions: usize) -> Result<()> {
    match settings.max_model_len {
        Some(max_model_len) if max_model_len > positions => Err(Error::invalid(format!(
            "'max_model_len' is {max_model_len}, but the model has only {positions} positions"
        ))),
        _ => Ok(()),
    }
}

fn read_tokenizer(files: &mut EncoderFiles, lowercases: bool) -> Result<ConfiguredTokenizer> {
    let advice = "write it with AutoTokenizer.from_pretrained(...).save_pretrained(...)";
    let file = files.require("tokenizer.json", advice)?;
    // The tokenizer is read from a folder, so its optional files must have been downloaded.
    for name in ["special_tokens_map.json", "added_tokens.json"] {
        files.fetch(name)?;
    }
    load_tokenizer(file.parent().unwrap_or(&file), lowercases)
}

/// Reads a cross-encoder's activation from config.json, where earlier releases of
/// sentence-transformers kept it.
fn legacy_score_activation(config: &Value) -> Result<Option<HeadActivation>> {
    let class_path = config["sentence_transformers"]["activation_fn"]
        .as_str()
        .or(config["sbert_ce_default_activation_function"].as_str());
    class_path.map(HeadActivation::from_class_path).transpose()
}

/// Builds the head of a cross-encoder or another classifier. An ONNX export has the classifier's
/// layers inside it, so its head is only the activation.
fn classifier_head(
    checkpoint: &TransformerCheckpoint,
    activation: Option<HeadActivation>,
) -> Result<EncoderHead> {
    let mut head = EncoderHead { poolings: vec![Pooling::Cls], layers: Vec::new() };
    if let TransformerCheckpoint::Native(native) = checkpoint {
        let [first, second] = native.classifier()?;
        head.layers = vec![
            HeadLayer::Dense(first),
            HeadLayer::Activation(HeadActivation::Tanh),
            HeadLayer::Dense(second),
        ];
    }
    let has_one_label = head.dimensions(checkpoint.output_size()) == 1;
    let default = if has_one_label { HeadActivation::Sigmoid } else { HeadActivation::Identity };
    head.layers.push(HeadLayer::Activation(activation.unwrap_or(default)));
    Ok(head)
}

/// Builds the head of an embedding model, and reads the weights of its `Dense` modules.
fn embedding_head(
    files: &mut EncoderFiles,
    settings: &EncoderSettings,
    modules: &ModuleConfigs,
    checkpoint: &TransformerCheckpoint,
) -> Result<EncoderHead> {
    let is_pooled = matches!(checkpoint, TransformerCheckpoint::Onnx(export) if export.is_pooled);
    let poolings = match settings.pooling {
        Some(_) if is_pooled => {
            return Err(Error::unsupported(
                "'pooling' cannot be applied, since the ONNX export pools its states itself; \
                 remove the setting, or export the states",
            ));
        }
        Some(pooling) => vec![pooling],
        // A pooled export returns a single row, which the mean leaves as it is.
        None if is_pooled || !modules.has_pooling() => vec![Pooling::Mean],
        None => modules.poolings.clone(),
    };
    let mut head = EncoderHead { poolings, layers: Vec::new() };
    for module in &modules.after_pooling {
        match module {
            HeadModule::Normalize => head.layers.push(HeadLayer::Normalize),
            // A pooled export has applied its `Dense` modules already.
            HeadModule::Dense { .. } if is_pooled => {}
            HeadModule::Dense { folder, has_bias, activation } => {
                let path = format!("{folder}/model.safetensors");
                let file = files.require(&path, "save the model again")?;
                let inputs = head.dimensions(checkpoint.output_size());
                let dense = DenseWeights::open(file.parent().unwrap_or(&file), inputs, *has_bias)?;
                head.layers.extend([HeadLayer::Dense(dense), HeadLayer::Activation(*activation)]);
            }
        }
    }

    let normalize_override = match settings.normalize {
        // With no modules to say otherwise, vectors have a length of 1, as OpenAI's do.
        None if !modules.has_pooling() => Some(true),
        setting => setting,
    };
    // An override replaces the model's own last `Normalize`, and applies after any truncation.
    if normalize_override.is_some() {
        head.layers.pop_if(|layer| matches!(layer, HeadLayer::Normalize));
    }
    if let Some(max_dimensions) = modules.truncate_dim {
        head.layers.push(HeadLayer::Truncate(max_dimensions));
    }
    if normalize_override == Some(true) {
        head.layers.push(HeadLayer::Normalize);
    }
    Ok(head)
}
