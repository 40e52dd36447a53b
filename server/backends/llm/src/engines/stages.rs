//! The stages that a model goes through on any engine: it is set up, then prepared, then loaded.

use std::num::NonZeroUsize;

use despina_core::backend::StartContext;
use despina_cpu::Isa;
use despina_engine::{Engine, MemoryReservation};
use despina_tensor::Result;
use despina_text::{Language, ModelIdentity};

use super::GpuKvMemory;
use crate::{settings::Settings, source::ModelFiles};

/// What an engine is told about a model that it may run.
#[derive(Clone, Copy)]
pub struct EngineSetup<'a> {
    pub settings: &'a Settings,
    pub files: &'a ModelFiles,
    /// The number of threads to compute with.
    pub threads: usize,
    /// The instruction set that `--kernels` asks for, if that flag is given.
    pub kernels: Option<Isa>,
    /// Whether the server is a cluster's worker.
    pub is_worker: bool,
    /// Whether the model is in a repository, and not only named by its source.
    pub has_folder: bool,
}

/// Reads a model's weights, and starts and warms up its engines.
pub type LoadModel = Box<dyn FnOnce(&StartContext<'_>) -> Result<LoadedModel>>;

/// A model whose files an engine has checked, and whose weights have not been read yet.
pub struct PreparedModel {
    /// The model's language, whose context the load may still shorten.
    pub language: Language,
    pub load: LoadModel,
    /// An estimate of [`LoadedModel::counted_bytes`].
    pub estimated_bytes: usize,
}

/// A model that is ready to compute.
pub struct LoadedModel {
    /// The model's copies. Only a model on GPUs has more than one.
    pub instances: Vec<LoadedInstance>,
    /// Describes the model and what computes it, for people.
    pub description: String,
    /// The memory that counts against `--model-memory-budget`.
    pub counted_bytes: usize,
    /// The context that every instance can serve.
    pub context: usize,
    /// The size of the first instance's KV memory.
    pub kv_bytes: usize,
    /// The number of tokens that this has room for, as people are told it.
    pub kv_tokens: usize,
    /// See [`KvGeometry::blocks_to_resume`](despina_engine::KvGeometry::blocks_to_resume).
    pub blocks_to_resume: Option<NonZeroUsize>,
    /// The most sequences that can run at once on each instance.
    pub sequences: usize,
    /// The number of tokens that a step aims to compute at most.
    pub token_budget: usize,
    /// What another process must match to exchange KV pages with this one, or `None` if the pages
    /// are not shared.
    pub fingerprint: Option<[u8; 32]>,
    /// Identifies the weights. Only a cluster's worker computes it, since that takes a pass over them.
    pub identity: Option<ModelIdentity>,
}

/// An engine that holds one copy of a model's weights. The engine comes first, so that it is dropped
/// before the claims on its memory.
pub struct LoadedInstance {
    pub engine: Box<dyn Engine>,
    /// The size of KV memory, in the unit of [`Engine::slots_to_run`].
    pub kv_slots: usize,
    /// The KV memory of an instance of the CUDA engine.
    pub gpu_memory: Option<GpuKvMemory>,
    /// The host memory of an engine that does not reserve its own.
    pub reservation: Option<MemoryReservation>,
}

impl EngineSetup<'_> {
    /// Returns the instruction set of the CPU's kernels, which also sample for any engine.
    pub fn isa(&self) -> Isa {
        self.kernels.unwrap_or_else(Isa::best)
    }
}
