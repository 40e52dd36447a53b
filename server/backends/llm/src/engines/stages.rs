//! The stages that a model goes through on any engine: it is set up, then prepared, then loaded.

use std::num::NonZeroUsize;

use despina_core::config::ConfigDraft;
use despina_cpu::Isa;
use despina_engine::{Engine, MemoryReservation};
use despina_proto::model_instance_group::Kind;
use despina_tensor::Result;
use despina_text::{Language, ModelIdentity};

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
}

/// A model whose files an engine has checked, and whose weights have not been read yet.
pub struct PreparedModel {
    pub language: Language,
    /// Reads the weights and starts the engine.
    pub load: Box<dyn FnOnce() -> Result<LoadedEngine>>,
    /// Names the engine and the device, and says why they were chosen. It is `None` in a build that
    /// has only one engine.
    pub engine_reason: Option<String>,
    pub is_on_gpu: bool,
    /// An estimate of the bytes that the weights and the KV memory will take.
    pub estimated_bytes: usize,
}

/// An engine that holds a model's weights, and is ready to compute.
pub struct LoadedEngine {
    pub engine: Box<dyn Engine>,
    /// Describes the model and what computes it, for people.
    pub description: String,
    pub weight_bytes: usize,
    pub kv_bytes: usize,
    /// The number of tokens that KV memory has room for, as people are told it.
    pub kv_tokens: usize,
    /// The size of KV memory, in the unit of [`Engine::slots_to_run`].
    pub kv_slots: usize,
    /// See [`KvGeometry::blocks_to_resume`](despina_engine::KvGeometry::blocks_to_resume).
    pub blocks_to_resume: Option<NonZeroUsize>,
    /// The most sequences that can run at once.
    pub sequences: usize,
    /// What another process must match to exchange KV pages with this one, or `None` if the pages
    /// are not shared.
    pub fingerprint: Option<[u8; 32]>,
    /// Identifies the weights. Only a cluster's worker computes it, since that takes a pass over them.
    pub identity: Option<ModelIdentity>,
    /// The host memory of an engine that does not reserve its own.
    pub reservation: Option<MemoryReservation>,
}

impl PreparedModel {
    /// Makes the config say where the model really runs, and warns if its author asked for a GPU in vain.
    pub fn correct_placement(&self, draft: &mut ConfigDraft) {
        if self.is_on_gpu {
            return;
        }
        for index in 0..draft.config.instance_group.len() {
            let group = &mut draft.config.instance_group[index];
            if group.kind() != Kind::Gpu {
                continue;
            }
            group.set_kind(Kind::Cpu);
            group.gpus.clear();
            let field = format!("instance_group[{index}].kind");
            if let Some(reason) = &self.engine_reason
                && draft.is_written(&field)
            {
                draft.warn(&field, format_args!("the model is not on a GPU: it takes {reason}"));
            }
        }
    }
}
