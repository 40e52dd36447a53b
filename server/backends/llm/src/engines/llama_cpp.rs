//! Prepares and loads a model on llama.cpp, and chooses the device for it.

use std::{path::Path, sync::Arc};

use despina_core::{backend::StartContext, config::ConfigDraft};
use despina_engine::{KvGeometry, MemoryReservation, PAGE_TOKENS};
use despina_llama::{Footprint, Gpu, LlamaCpp, LlamaCppOptions, MAX_SEQUENCES, ModelHeader};
use despina_models::Metadata;
use despina_placement::Placement;
use despina_proto::model_instance_group::Kind;
use despina_tensor::Result;
use despina_text::{ExternalTokenizer, ModelIdentity, Token};

use super::{
    kv_budget::{self, KvBudget, KvDemand},
    stages::{EngineSetup, LoadedInstance, LoadedModel, PreparedModel},
    warm_up::warm_up,
};
use crate::{language, settings::Settings, source};

/// What a GPU needs beyond the weights, for working memory and a little KV memory.
const GPU_MARGIN_BYTES: usize = 1 << 30;
/// The memory for the states of a recurrent model's sequences, unless `kv_cache_memory_bytes` is set.
const DEFAULT_STATE_BYTES: usize = 1 << 30;

/// A GGUF file that llama.cpp has accepted, and the device on which it would run.
pub struct LlamaCppModel<'a> {
    setup: &'a EngineSetup<'a>,
    metadata: Metadata,
    header: Arc<ModelHeader>,
    /// The GPUs for the model, or the reason why it runs on the CPU.
    gpus: Result<Vec<Gpu>, String>,
}

/// Returns the GPUs that the model's instance groups allow, or the reason why there are none.
pub fn allowed_gpus(draft: &ConfigDraft) -> Result<Vec<Gpu>, &'static str> {
    let groups = &draft.config.instance_group;
    let all = despina_llama::gpus();
    if groups.iter().all(|group| group.kind() == Kind::Cpu) {
        // With no GPU, a kind that is left out has been auto-completed as KIND_CPU.
        let is_asked = !all.is_empty() || draft.is_written("instance_group[0].kind");
        return Err(if is_asked { "its instance group is KIND_CPU" } else { "no GPU was found" });
    }
    let named: Vec<_> = groups.iter().flat_map(|group| &group.gpus).collect();
    let allowed = (0..).zip(all).filter(|(number, _)| named.is_empty() || named.contains(&number));
    let gpus: Vec<_> = allowed.map(|(_, gpu)| gpu).collect();
    if gpus.is_empty() { Err("no GPU was found") } else { Ok(gpus) }
}

/// Returns the allowed GPUs if together they have room for the weights, or the reason why not.
fn gpus_with_room(draft: &ConfigDraft, weight_bytes: usize) -> Result<Vec<Gpu>, String> {
    let gpus = allowed_gpus(draft).map_err(str::to_owned)?;
    let needed = weight_bytes + GPU_MARGIN_BYTES;
    let free = free_bytes(&gpus);
    if free < needed {
        return Err(format!("it needs {} MiB on a GPU, and {} are free", needed >> 20, free >> 20));
    }
    Ok(gpus)
}

fn free_bytes(gpus: &[Gpu]) -> usize {
    gpus.iter().map(|gpu| gpu.free_bytes).sum()
}

/// Hashes all the parts of the model whose first file is `path`.
fn identify(path: &Path) -> Result<ModelIdentity> {
    let parts = source::gguf_parts(path);
    parts.iter().try_fold(ModelIdentity::of("llama.cpp"), |identity, part| identity.with_file(part))
}

impl<'a> LlamaCppModel<'a> {
    /// Reads the file's header, and chooses the device.
    pub fn open(setup: &'a EngineSetup<'a>, draft: &ConfigDraft) -> Result<Self> {
        let path = &setup.files.weights;
        let metadata = Metadata::read_gguf(path)?;
        let header = ModelHeader::read(path).map_err(|error| error.context(path.display()))?;
        let gpus = gpus_with_room(draft, header.weight_bytes());
        Ok(Self { setup, metadata, header: Arc::new(header), gpus })
    }

    /// Returns why the model would run on the CPU, or `None` if it would run on a GPU.
    pub fn why_no_gpu(&self) -> Option<&str> {
        self.gpus.as_ref().err().map(String::as_str)
    }

    /// Reads the model's language and sizes its KV memory. `why` is the reason for this engine.
    pub fn prepare(self, draft: &mut ConfigDraft, why: &str) -> Result<PreparedModel> {
        let EngineSetup { settings, files, threads, is_worker, .. } = *self.setup;
        let header = &self.header;
        self.warn_of_unused_options(draft);
        let tokenizer = Box::new(LlamaCppTokenizer(Arc::clone(header)));
        let parts = language::read(files, settings, Some(&self.metadata), Some(tokenizer))?;

        let footprint = Footprint::estimate(&self.metadata)?;
        let max_default_bytes = self.max_default_kv_bytes();
        let page_bytes = (footprint.token_bytes * PAGE_TOKENS).max(1);
        let geometry = &KvGeometry::plain(page_bytes);
        let token_budget = match self.gpus {
            Ok(_) => settings.gpu_token_budget(),
            Err(_) => settings.cpu_token_budget(),
        };
        let context = kv_budget::wanted_context(header.max_context(), settings, draft);
        let demand = KvDemand { context, geometry, chunk_tokens: token_budget };
        let KvBudget { pages, context, warning, .. } =
            KvBudget::new(demand, max_default_bytes, settings)?;
        if let Some(warning) = warning {
            draft.warn("", warning);
        }
        let state_bytes =
            settings.kv_cache_memory_bytes.unwrap_or(DEFAULT_STATE_BYTES.min(max_default_bytes));
        let options = LlamaCppOptions {
            gpus: self.gpus.clone().unwrap_or_default(),
            threads,
            cells: (pages * PAGE_TOKENS).min(1 << 30),
            sequences: settings.max_num_seqs,
            max_slots: state_bytes / footprint.sequence_bytes.max(1),
            token_budget,
        };

        let device = self.device_name();
        let description = format!("llama.cpp, {} on {device}", header.description());
        let path = files.weights.clone();
        let weight_bytes = std::fs::metadata(&path).map_or(0, |file| file.len() as usize);
        let cell_bytes = options.cells * footprint.token_bytes;
        // llama.cpp takes all of its KV memory as it loads.
        let host_bytes = header.weight_bytes() + cell_bytes;
        let reason = match self.why_no_gpu() {
            Some(why_no_gpu) => format!("llama.cpp on {device}, because {why} and {why_no_gpu}"),
            None => format!("llama.cpp on {device}, because {why}"),
        };
        if self.gpus.is_err() {
            if draft.needs_gpu() && !draft.force_cpu {
                let problem = format!("the model is not on a GPU: it takes {reason}");
                draft.warn("instance_group", problem);
            }
            Placement::report_cpu(draft);
        } else {
            Placement::report_one_engine(draft);
        }
        let isa = self.setup.isa();
        let vocab_size = header.vocab_size();
        let load = move |start: &StartContext<'_>| {
            tracing::info!("model '{}' takes {reason}", start.signature.name());
            let is_on_cpu = options.gpus.is_empty();
            let reservation =
                if is_on_cpu { Some(MemoryReservation::new(host_bytes)?) } else { None };
            let identity = is_worker.then(|| identify(&path));
            let mut engine =
                LlamaCpp::load(&path, &options).map_err(|error| error.context(path.display()))?;
            warm_up(&mut engine, isa, context, vocab_size)?;
            let max_sequences = engine.max_sequences();
            let description = if max_sequences < options.sequences {
                format!("{description}, {max_sequences} sequences at a time")
            } else {
                description
            };
            // The engine has one slot more than it runs sequences.
            let kv_bytes = cell_bytes + (max_sequences + 1) * footprint.sequence_bytes;
            let engine = Box::new(engine);
            let kv_slots = options.cells;
            Ok(LoadedModel {
                instances: vec![LoadedInstance { engine, kv_slots, gpu_memory: None, reservation }],
                description,
                counted_bytes: weight_bytes + kv_bytes,
                context,
                kv_bytes,
                kv_tokens: options.cells,
                blocks_to_resume: None,
                sequences: max_sequences.min(options.sequences),
                token_budget,
                fingerprint: None,
                identity: identity.transpose()?,
            })
        };
        Ok(PreparedModel {
            language: language::finish(parts, files, vocab_size, context, draft)?,
            load: Box::new(load),
            estimated_bytes: weight_bytes + cell_bytes,
        })
    }

    /// Returns the most that KV memory takes of the device's memory by default.
    fn max_default_kv_bytes(&self) -> usize {
        let weight_bytes = self.header.weight_bytes();
        match &self.gpus {
            // The other half is for working memory, and for other models.
            Ok(gpus) => (free_bytes(gpus) - weight_bytes) / 2,
            Err(_) => kv_budget::max_default_host_bytes(weight_bytes),
        }
    }

    fn device_name(&self) -> String {
        let Ok(gpus) = &self.gpus else { return "the CPU".to_owned() };
        let names: Vec<_> = gpus.iter().map(|gpu| gpu.name.as_str()).collect();
        names.join(" and ")
    }

    fn warn_of_unused_options(&self, draft: &mut ConfigDraft) {
        let EngineSetup { settings, kernels, .. } = self.setup;
        if settings.quantize.is_some() {
            let problem =
                "'quantize' (--quantize) has no effect on llama.cpp; use a quantised file";
            draft.warn("parameters[quantize]", problem);
        }
        let defaults = Settings::DEFAULT;
        if settings.kv_cache_dtype != defaults.kv_cache_dtype {
            draft.warn("parameters[kv_cache_dtype]", "'kv_cache_dtype' has no effect on llama.cpp");
        }
        if ![0, defaults.num_speculative_tokens].contains(&settings.num_speculative_tokens) {
            let problem = "'num_speculative_tokens' has no effect on llama.cpp";
            draft.warn("parameters[num_speculative_tokens]", problem);
        }
        if settings.gpu_memory_utilization.is_some() {
            let problem = "'gpu_memory_utilization' has no effect on llama.cpp";
            draft.warn("parameters[gpu_memory_utilization]", problem);
        }
        if kernels.is_some() {
            draft.warn("", "--kernels has no effect on llama.cpp, whose kernels are built in");
        }
        if settings.max_num_seqs > MAX_SEQUENCES {
            let problem = format!("'max_num_seqs' is at most {MAX_SEQUENCES} on llama.cpp");
            draft.warn("parameters[max_num_seqs]", problem);
        }
    }
}

/// Offers llama.cpp's own tokenizer to the text crate.
struct LlamaCppTokenizer(Arc<ModelHeader>);

impl ExternalTokenizer for LlamaCppTokenizer {
    fn encode(&self, text: &str) -> Result<Vec<Token>> {
        self.0.encode(text)
    }

    fn pieces(&self) -> Vec<(Vec<u8>, bool)> {
        self.0.pieces().collect()
    }

    fn bos_and_eos(&self) -> [Option<Token>; 2] {
        self.0.bos_and_eos()
    }

    fn end_tokens(&self) -> Vec<Token> {
        self.0.end_tokens()
    }
}
