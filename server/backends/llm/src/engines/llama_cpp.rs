//! A model on llama.cpp, and the device for it.

use std::sync::Arc;

use despina_core::config::Draft;
use despina_engine::{MemoryReservation, PAGE_TOKENS};
use despina_llama::{Footprint, Gpu, LlamaCpp, MAX_SEQUENCES, Options, Outline};
use despina_models::Metadata;
use despina_proto::model_instance_group::Kind;
use despina_tensor::{Error, Result};
use despina_text::{Lexicon, Token, portable::Identity};

use super::{Candidate, Loaded, Prepared};
use crate::{
    language,
    memory::{self, Budget, Demand},
    source,
};

/// What a GPU needs beyond the weights, for working memory and a little KV memory.
const GPU_MARGIN_BYTES: usize = 1 << 30;
/// For the states of a recurrent model's sequences, unless `kv_cache_memory_bytes` is set.
const DEFAULT_STATE_BYTES: usize = 1 << 30;

pub struct Opened<'a> {
    model: &'a Candidate<'a>,
    metadata: Metadata,
    outline: Arc<Outline>,
    /// Or why it runs on the CPU.
    gpus: Result<Vec<Gpu>, String>,
}

/// The error is why there is none for this model.
pub fn gpus(draft: &Draft) -> Result<Vec<Gpu>, &'static str> {
    let (groups, all) = (&draft.config.instance_group, despina_llama::gpus());
    if groups.iter().all(|group| group.kind() == Kind::Cpu) {
        // With no GPU, a kind that is left out has been completed as KIND_CPU.
        let is_asked = !all.is_empty() || draft.is_written("instance_group[0].kind");
        return Err(if is_asked { "its instance group is KIND_CPU" } else { "no GPU was found" });
    }
    let named = Vec::from_iter(groups.iter().flat_map(|group| &group.gpus));
    let chosen = (0..).zip(all).filter(|(number, _)| named.is_empty() || named.contains(&number));
    let gpus = Vec::from_iter(chosen.map(|(_, gpu)| gpu));
    if gpus.is_empty() { Err("no GPU was found") } else { Ok(gpus) }
}

fn free_bytes(gpus: &[Gpu]) -> usize {
    gpus.iter().map(|gpu| gpu.free_bytes).sum()
}

impl<'a> Opened<'a> {
    pub fn new(model: &'a Candidate<'a>, draft: &Draft) -> Result<Self> {
        let path = &model.files.weights;
        let metadata = Metadata::read_gguf(path)?;
        let outline = Outline::read(path).map_err(|error| error.context(path.display()))?;
        let needed = outline.weight_bytes() + GPU_MARGIN_BYTES;
        let gpus = gpus(draft).map_err(str::to_owned).and_then(|gpus| match free_bytes(&gpus) {
            free if free >= needed => Ok(gpus),
            free => {
                Err(format!("it needs {} MiB on a GPU, and {} are free", needed >> 20, free >> 20))
            }
        });
        Ok(Self { model, metadata, outline: Arc::new(outline), gpus })
    }

    pub fn why_no_gpu(&self) -> Option<&str> {
        self.gpus.as_ref().err().map(String::as_str)
    }

    /// `why` is the reason for this engine.
    pub fn prepare(self, draft: &mut Draft, why: &str) -> Result<Prepared> {
        let (Candidate { backend, settings, files }, outline) = (*self.model, &self.outline);
        self.warn_of_unused_options(draft);
        let lexicon = Box::new(Vocabulary(Arc::clone(outline)));
        let parts = language::read(files, settings, Some(&self.metadata), Some(lexicon))?;
        let footprint = Footprint::of(&self.metadata)?;
        let (share, device, reason) = match &self.gpus {
            Ok(gpus) => (
                // The other half is for working memory, and for other models.
                (free_bytes(gpus) - outline.weight_bytes()) / 2,
                Vec::from_iter(gpus.iter().map(|gpu| gpu.name.as_str())).join(" and "),
                why.to_owned(),
            ),
            Err(no_gpu) => (
                memory::host_share(outline.weight_bytes()),
                "the CPU".into(),
                format!("{why} and {no_gpu}"),
            ),
        };
        let page_bytes = (footprint.token_bytes * PAGE_TOKENS).max(1);
        let demand = Demand { context: outline.context(), page_bytes };
        let Budget { pages, context } = Budget::new(demand, share, settings, draft)?;
        let state_bytes = settings.kv_cache_memory_bytes.unwrap_or(DEFAULT_STATE_BYTES.min(share));
        let options = Options {
            gpus: self.gpus.clone().unwrap_or_default(),
            threads: backend.threads,
            cells: (pages * PAGE_TOKENS).min(1 << 30),
            sequences: settings.max_num_seqs,
            max_slots: state_bytes / footprint.sequence_bytes.max(1),
            step_tokens: settings.max_num_batched_tokens,
        };
        let description = format!("llama.cpp, {} on {device}", outline.description());
        let path = files.weights.clone();
        let weight_bytes = std::fs::metadata(&path).map_or(0, |file| file.len() as usize);
        let likely_bytes = weight_bytes + options.cells * footprint.token_bytes;
        let hashed_files = backend.on_change.as_ref().map(|_| source::gguf_parts(&path));
        // llama.cpp takes all of its KV memory as it loads.
        let host_bytes = outline.weight_bytes() + options.cells * footprint.token_bytes;
        let load = move || {
            let reservation = options.gpus.is_empty().then(|| MemoryReservation::new(host_bytes));
            let reservation = reservation.transpose()?;
            let identity = hashed_files.map(|parts| {
                parts.iter().try_fold(Identity::of("llama.cpp"), |all, part| all.with_file(part))
            });
            let engine = LlamaCpp::load(&path, &options);
            let engine = engine.map_err(|error: Error| error.context(path.display()))?;
            let (room, kv_tokens) = (engine.sequences(), options.cells);
            Ok(Loaded {
                fingerprint: None,
                reservation,
                identity: identity.transpose()?,
                weight_bytes,
                engine: Box::new(engine),
                description: match room < options.sequences {
                    true => format!("{description}, {room} sequences at a time"),
                    false => description,
                },
                kv_bytes: kv_tokens * footprint.token_bytes + (room + 1) * footprint.sequence_bytes,
                kv_tokens,
                sequences: room.min(options.sequences),
            })
        };
        Ok(Prepared {
            language: language::finish(parts, files, outline.vocabulary(), context, draft)?,
            load: Box::new(load),
            likely_bytes,
            is_on_gpu: self.gpus.is_ok(),
            reason: Some(format!("llama.cpp on {device}, because {reason}")),
        })
    }

    fn warn_of_unused_options(&self, draft: &mut Draft) {
        let Candidate { backend, settings, .. } = self.model;
        if settings.quantize.is_some() {
            let problem =
                "'quantize' (--quantize) has no effect on llama.cpp; use a quantised file";
            draft.warn("parameters[quantize]", problem);
        }
        let usual = crate::Settings::DEFAULT;
        if settings.kv_cache_dtype != usual.kv_cache_dtype {
            draft.warn("parameters[kv_cache_dtype]", "'kv_cache_dtype' has no effect on llama.cpp");
        }
        if ![0, usual.num_speculative_tokens].contains(&settings.num_speculative_tokens) {
            let problem = "'num_speculative_tokens' has no effect on llama.cpp";
            draft.warn("parameters[num_speculative_tokens]", problem);
        }
        if backend.kernels.is_some() {
            draft.warn("", "--kernels has no effect on llama.cpp, whose kernels are built in");
        }
        if settings.max_num_seqs > MAX_SEQUENCES {
            let problem = format!("'max_num_seqs' is at most {MAX_SEQUENCES} on llama.cpp");
            draft.warn("parameters[max_num_seqs]", problem);
        }
    }
}

struct Vocabulary(Arc<Outline>);

impl Lexicon for Vocabulary {
    fn encode(&self, text: &str) -> Result<Vec<Token>> {
        self.0.encode(text)
    }

    fn pieces(&self) -> Vec<(Vec<u8>, bool)> {
        self.0.pieces().collect()
    }

    fn frame(&self) -> [Option<Token>; 2] {
        self.0.frame()
    }

    fn end_tokens(&self) -> Vec<Token> {
        self.0.end_tokens()
    }
}
