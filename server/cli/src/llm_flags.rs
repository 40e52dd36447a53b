//! The flags for language models. They are defaults, which a model's own settings override.
//!
//! The doc comments on the fields are the text of `--help`.

use clap::{
    ArgAction, Args,
    builder::{BoolishValueParser, RangedU64ValueParser},
};
use despina_cpu::Isa;
use despina_engine::KvFormat;
use despina_llm::{EngineChoice, LlmBackend, Settings};
use despina_models::Quantization;

#[derive(Args)]
#[command(next_help_heading = "Language models")]
pub struct LlmFlags {
    /// auto, cuda, cpu or llama-cpp, also for encoders; auto takes a GPU if the model fits, and native is cpu
    #[arg(long, value_name = "NAME", default_value = "auto", value_parser = |name: &str| EngineChoice::parse(name).map_err(expected))]
    engine: EngineChoice,

    /// Quantise float weights as they load
    #[arg(long, value_name = "TYPE", default_value = "none", ignore_case = true, value_parser = ["none", "q8_0", "q4_0"])]
    quantize: String,

    /// f16, or int8 for about twice the tokens in the same memory
    #[arg(long, value_name = "TYPE", default_value = "f16", value_parser = |name: &str| KvFormat::parse(name).map_err(expected))]
    kv_cache_dtype: KvFormat,

    /// The most tokens to guess ahead for a choice, where that pays; it never changes an answer
    #[arg(long, value_name = "N", default_value_t = Settings::DEFAULT.num_speculative_tokens, value_parser = between(0, Settings::MAX_DRAFT_TOKENS))]
    num_speculative_tokens: usize,

    /// The most tokens in a prompt and its answer [default: the model's]
    #[arg(long, value_name = "TOKENS", value_parser = between(2, u32::MAX as usize))]
    max_model_len: Option<usize>,

    /// Each model's KV memory, such as 2G [default: most of a GPU's free memory; on the CPU, for 32,768 tokens or one context]
    #[arg(long, value_name = "BYTES", value_parser = |text: &str| despina_base::byte_size::parse(text).map_err(expected))]
    kv_cache_memory_bytes: Option<usize>,

    /// The most that each model takes of a GPU's memory, with its weights, such as 0.5
    #[arg(long, value_name = "SHARE", value_parser = parse_utilization)]
    gpu_memory_utilization: Option<f32>,

    /// The most choices that a model generates at once
    #[arg(long, value_name = "N", default_value_t = Settings::DEFAULT.max_num_seqs, value_parser = between(1, Settings::MAX_SEQUENCES))]
    max_num_seqs: usize,

    /// The tokens in one step; fewer make streams smoother while prompts are read [default: 2048 on a GPU, 256 on the CPU]
    #[arg(long, value_name = "TOKENS", value_parser = between(1, Settings::MAX_STEP_TOKENS))]
    max_num_batched_tokens: Option<usize>,

    /// Let requests reuse the beginning of each other's prompts
    #[arg(long, value_name = "BOOL", action = ArgAction::Set, value_parser = BoolishValueParser::new())]
    #[arg(num_args = 0..=1, require_equals = true, default_value = "true", default_missing_value = "true")]
    enable_prefix_caching: bool,

    /// A Jinja file to use in place of each model's own template
    #[arg(long, value_name = "FILE")]
    chat_template: Option<String>,

    /// The CPU's kernels: avx512, avx2, neon or portable [default: the fastest that this CPU has]
    #[arg(long, value_name = "NAME", value_parser = parse_kernels)]
    kernels: Option<Isa>,
}

impl LlmFlags {
    /// Returns the `llm` backend with these flags as its defaults. Each model gets `threads` threads.
    pub fn backend(&self, threads: usize) -> LlmBackend {
        let defaults = Settings {
            engine: self.engine,
            quantize: Quantization::parse(&self.quantize).expect("clap has checked it"),
            kv_cache_dtype: self.kv_cache_dtype,
            num_speculative_tokens: self.num_speculative_tokens,
            max_model_len: self.max_model_len,
            kv_cache_memory_bytes: self.kv_cache_memory_bytes,
            gpu_memory_utilization: self.gpu_memory_utilization,
            max_num_seqs: self.max_num_seqs,
            max_num_batched_tokens: self.max_num_batched_tokens,
            enable_prefix_caching: self.enable_prefix_caching,
            chat_template: self.chat_template.clone(),
            ..Settings::DEFAULT
        };
        LlmBackend {
            threads,
            kernels: self.kernels,
            defaults,
            model_threads: Default::default(),
            on_change: None,
        }
    }
}

fn between(low: usize, high: usize) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(low as u64..=high as u64)
}

/// Words the error of a parser that returns a description of the values that it takes.
fn expected(valid_values: &str) -> String {
    format!("expected {valid_values}")
}

fn parse_utilization(text: &str) -> Result<f32, String> {
    let range = Settings::GPU_UTILIZATIONS;
    let share = text.parse().ok().filter(|share| range.contains(share));
    share.ok_or_else(|| format!("expected a number from {} to {}", range.start(), range.end()))
}

fn parse_kernels(name: &str) -> Result<Isa, String> {
    Isa::available().find(|isa| isa.name() == name).ok_or_else(|| {
        let names: Vec<_> = Isa::available().map(Isa::name).collect();
        format!("this CPU has {}", names.join(", "))
    })
}
