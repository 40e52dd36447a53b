//! The settings of a language model. They come from the flags, the model's `model.json` and its
//! config's `parameters`, each of which overrides the one before. Only `max_model_len` differs:
//! a model can lower the flag's value, and cannot raise it. The keys are vLLM's where it has them.

use std::{ops::RangeInclusive, path::Path};

use despina_core::config::{ConfigDraft, read_settings};
use despina_engine::KvFormat;
use despina_models::Quantization;
use despina_placement::EngineChoice;
use despina_tensor::Result;
use despina_text::{Fields, LanguageParts, mismatch};
use serde_json::{Map, Value};

/// How to load and run one model.
#[derive(Clone)]
pub struct Settings {
    /// The source of the weights: a folder, a GGUF file or a hub id. Without a source, the weights
    /// are in the version folder.
    pub model: Option<String>,
    /// The branch, tag or commit of a source on the hub.
    pub revision: Option<String>,
    /// A folder or hub id to take the tokenizer and templates from.
    pub tokenizer: Option<String>,
    /// The path of a chat template that replaces the model's own.
    pub chat_template: Option<String>,
    /// Keys that replace those of the model's generation config. A null removes a key.
    pub override_generation_config: Option<Map<String, Value>>,
    pub engine: EngineChoice,
    /// The format to which the weights are quantised as they load.
    pub quantize: Option<Quantization>,
    pub kv_cache_dtype: KvFormat,
    /// The most draft tokens that one sequence gets in one step.
    pub num_speculative_tokens: usize,
    /// The most tokens that a prompt and its answer may have together.
    pub max_model_len: Option<usize>,
    pub kv_cache_memory_bytes: Option<usize>,
    /// The most that the model may take of a GPU's total memory, with its weights and its KV memory.
    pub gpu_memory_utilization: Option<f32>,
    /// The most sequences that may run at once.
    pub max_num_seqs: usize,
    /// The token budget of one step. Its default depends on the device.
    pub max_num_batched_tokens: Option<usize>,
    pub enable_prefix_caching: bool,
}

impl Settings {
    pub const DEFAULT: Self = Self {
        model: None,
        revision: None,
        tokenizer: None,
        chat_template: None,
        override_generation_config: None,
        engine: EngineChoice::Auto,
        quantize: None,
        kv_cache_dtype: KvFormat::F16,
        num_speculative_tokens: 16,
        max_model_len: None,
        kv_cache_memory_bytes: None,
        gpu_memory_utilization: None,
        max_num_seqs: 128,
        max_num_batched_tokens: None,
        enable_prefix_caching: true,
    };
    /// The highest value of `max_num_seqs`.
    pub const MAX_SEQUENCES: usize = 1024;
    /// The highest value of `num_speculative_tokens`.
    pub const MAX_DRAFT_TOKENS: usize = 64;
    /// The highest value of `max_num_batched_tokens`.
    pub const MAX_STEP_TOKENS: usize = 16_384;
    /// The values of `gpu_memory_utilization`.
    pub const GPU_UTILIZATIONS: RangeInclusive<f32> = 0.001..=1.0;

    pub(crate) fn cpu_token_budget(&self) -> usize {
        self.max_num_batched_tokens.unwrap_or(256)
    }

    /// A GPU needs far more rows than a CPU does before reading the weights stops being the limit.
    pub(crate) fn gpu_token_budget(&self) -> usize {
        self.max_num_batched_tokens.unwrap_or(2048)
    }

    /// Reads one model's settings, with `self` as the defaults.
    pub(crate) fn for_model(&self, draft: &mut ConfigDraft, version_folder: &Path) -> Result<Self> {
        // The config's file name is that of either the settings or the weights.
        let name = draft.config.default_model_filename.clone();
        let is_settings_file = name.ends_with(".json");
        let settings_file = if is_settings_file { name.as_str() } else { "" };
        let mut settings =
            read_settings(draft, version_folder, settings_file, |fields| self.read(fields))?;
        if !is_settings_file {
            settings.model.get_or_insert(name);
        }
        Ok(settings)
    }

    /// Puts `override_generation_config` over the model's generation config, and then refuses a
    /// config that asks for something that the sampler cannot do.
    pub(crate) fn apply_generation_overrides(&self, parts: &mut LanguageParts) -> Result<()> {
        let overrides = self.override_generation_config.clone().unwrap_or_default();
        // The end tokens were collected from several files already, so these are added to them.
        if let Some(ids) = overrides.get("eos_token_id") {
            parts.end_tokens.extend(LanguageParts::listed_tokens(ids));
        }
        parts.generation.extend(overrides);
        parts.refuse_unapplied_defaults()
    }

    /// Takes the known keys out of `fields`, with `self` as the default for each that is absent.
    /// `model`, `revision`, `tokenizer` and `override_generation_config` have no flag, and no default.
    pub fn read(&self, fields: &mut Fields) -> Result<Self> {
        let quantize = fields.text("quantize")?.map(|name| {
            Quantization::parse(&name)
                .map_err(|expected| mismatch("quantize", expected, &name.into()))
        });
        // If the value is one of vLLM's other types, the key is not taken, and so gets the warning
        // for a key that has no effect.
        let kv_format =
            fields.peek("kv_cache_dtype").and_then(|value| KvFormat::parse(value.as_str()?).ok());
        if kv_format.is_some() {
            fields.take("kv_cache_dtype");
        }
        let engine = fields.text("engine")?.map(|name| {
            EngineChoice::parse(&name)
                .map_err(|expected| mismatch("engine", expected, &name.into()))
        });
        let kv_bytes = fields.take("kv_cache_memory_bytes").map(|value| {
            let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
            despina_base::byte_size::parse(&text)
                .map_err(|expected| mismatch("kv_cache_memory_bytes", expected, &value))
        });
        fields.refuse_unless(
            "enable_lora",
            |is_enabled| *is_enabled == Value::Bool(false),
            "merge the adapter into the weights",
        )?;
        fields.refuse_unless(
            "quantization",
            |_| false,
            "set 'quantize' to q8_0 or q4_0, or use a GGUF file",
        )?;
        for name in ["hf_overrides", "rope_scaling", "rope_theta"] {
            fields.refuse_unless(name, |_| false, "change the model's config.json")?;
        }
        let max_model_len = fields.count("max_model_len", 2..=usize::MAX)?;
        Ok(Self {
            model: fields.text("model")?,
            revision: fields.text("revision")?,
            tokenizer: fields.text("tokenizer")?,
            chat_template: fields.text("chat_template")?.or(self.chat_template.clone()),
            override_generation_config: fields.object("override_generation_config")?,
            engine: engine.transpose()?.unwrap_or(self.engine),
            quantize: quantize.transpose()?.unwrap_or(self.quantize),
            kv_cache_dtype: kv_format.unwrap_or(self.kv_cache_dtype),
            num_speculative_tokens: fields
                .count("num_speculative_tokens", 0..=Self::MAX_DRAFT_TOKENS)?
                .unwrap_or(self.num_speculative_tokens),
            // The flag is a ceiling, which a model can lower and cannot raise.
            max_model_len: max_model_len.into_iter().chain(self.max_model_len).min(),
            kv_cache_memory_bytes: kv_bytes.transpose()?.or(self.kv_cache_memory_bytes),
            gpu_memory_utilization: fields
                .number("gpu_memory_utilization", Self::GPU_UTILIZATIONS)?
                .or(self.gpu_memory_utilization),
            max_num_seqs: fields
                .count("max_num_seqs", 1..=Self::MAX_SEQUENCES)?
                .unwrap_or(self.max_num_seqs),
            max_num_batched_tokens: fields
                .count("max_num_batched_tokens", 1..=Self::MAX_STEP_TOKENS)?
                .or(self.max_num_batched_tokens),
            enable_prefix_caching: fields
                .flag("enable_prefix_caching")?
                .unwrap_or(self.enable_prefix_caching),
        })
    }
}
