//! How to load a model: from the flags, its `model.json`, and its config's `parameters`, each
//! overriding the one before. The keys are vLLM's where it has them.

use std::path::Path;

use despina_core::config::Draft;
use despina_core::config::read_settings;
use despina_engine::KvFormat;
use despina_models::Quantization;
use despina_tensor::Result;
use despina_text::Fields;
use despina_text::mismatch;
use serde_json::{Map, Value};

use crate::EngineChoice;

#[derive(Clone)]
pub struct Settings {
    /// A source. Without one, the weights are in the version folder.
    pub model: Option<String>,
    pub revision: Option<String>,
    /// A folder or hub id to take the tokenizer and templates from.
    pub tokenizer: Option<String>,
    /// A file.
    pub chat_template: Option<String>,
    /// Keys that replace those of the model's generation config. A null removes one.
    pub override_generation_config: Option<Map<String, Value>>,
    pub engine: EngineChoice,
    pub quantize: Option<Quantization>,
    pub kv_cache_dtype: KvFormat,
    pub num_speculative_tokens: usize,
    pub max_model_len: Option<usize>,
    pub kv_cache_memory_bytes: Option<usize>,
    pub max_num_seqs: usize,
    pub max_num_batched_tokens: usize,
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
        max_num_seqs: 128,
        max_num_batched_tokens: 256,
        enable_prefix_caching: true,
    };
    pub const MAX_SEQUENCES: usize = 1024;
    pub const MAX_GUESSES: usize = 64;
    pub const MAX_STEP_TOKENS: usize = 16_384;

    pub(crate) fn for_model(&self, draft: &mut Draft, version_folder: &Path) -> Result<Self> {
        let name = draft.config.default_model_filename.clone();
        let (file, weights) =
            if name.ends_with(".json") { (&*name, None) } else { ("", Some(name.clone())) };
        let settings = read_settings(draft, version_folder, file, |fields| self.read(fields))?;
        Ok(Self { model: settings.model.or(weights), ..settings })
    }

    /// Takes the keys that it knows, with `self` for the rest.
    pub fn read(&self, fields: &mut Fields) -> Result<Self> {
        let quantize = fields.text("quantize")?.map(|name| {
            Quantization::parse(&name)
                .map_err(|expected| mismatch("quantize", expected, &name.into()))
        });
        // One of vLLM's other types is left to be warned about, as a key that has no effect.
        let kv_format =
            fields.peek("kv_cache_dtype").and_then(|it| KvFormat::parse(it.as_str()?).ok());
        kv_format.inspect(|_| _ = fields.take("kv_cache_dtype"));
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
            |on| *on == Value::Bool(false),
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
        let own_length = fields.count("max_model_len", 2..=usize::MAX)?;
        Ok(Self {
            model: fields.text("model")?,
            revision: fields.text("revision")?,
            tokenizer: fields.text("tokenizer")?,
            chat_template: fields.text("chat_template")?.or(self.chat_template.clone()),
            override_generation_config: fields.object("override_generation_config")?,
            engine: engine.transpose()?.unwrap_or(self.engine),
            quantize: quantize.transpose()?.unwrap_or(self.quantize),
            kv_cache_dtype: kv_format.unwrap_or(self.kv_cache_dtype),
            num_speculative_tokens: (fields
                .count("num_speculative_tokens", 0..=Self::MAX_GUESSES)?)
            .unwrap_or(self.num_speculative_tokens),
            max_model_len: own_length.into_iter().chain(self.max_model_len).min(),
            kv_cache_memory_bytes: kv_bytes.transpose()?.or(self.kv_cache_memory_bytes),
            max_num_seqs: (fields.count("max_num_seqs", 1..=Self::MAX_SEQUENCES)?)
                .unwrap_or(self.max_num_seqs),
            max_num_batched_tokens: fields
                .count("max_num_batched_tokens", 1..=Self::MAX_STEP_TOKENS)?
                .unwrap_or(self.max_num_batched_tokens),
            enable_prefix_caching: (fields.flag("enable_prefix_caching")?)
                .unwrap_or(self.enable_prefix_caching),
        })
    }
}
