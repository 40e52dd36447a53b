//! The backend as the model repository sees it. It recognises a language model, checks its config
//! and its files, and plans its load.

use std::path::Path;

use despina_core::{
    backend::{Backend, BackendInfo, LoadPlan, source_of},
    config::ConfigDraft,
    kv_events::OnChange,
};
use despina_cpu::Isa;
use despina_generation::tensors;
use despina_proto::ModelConfig;
use despina_tensor::Result;

use crate::{
    engines::{self, EngineSetup},
    load_plan::LlmPlan,
    settings::Settings,
    source,
    threads::ModelThreads,
};

const NAME: &str = "llm";

/// The backend for models that generate text.
pub struct LlmBackend {
    /// The number of threads that each model's engine computes with.
    pub threads: usize,
    /// The instruction set of the CPU kernels, or `None` for the fastest that the CPU has.
    pub kernels: Option<Isa>,
    /// The settings that apply where a model does not have its own.
    pub defaults: Settings,
    /// The threads that the backend's models have started.
    pub model_threads: ModelThreads,
    /// The callback for each model's log of KV events. Only a cluster's worker has one.
    pub on_change: Option<OnChange>,
}

impl LlmBackend {
    /// Returns the instruction set that the CPU kernels use.
    pub fn isa(&self) -> Isa {
        self.kernels.unwrap_or_else(Isa::best)
    }
}

impl Backend for LlmBackend {
    fn info(&self) -> BackendInfo {
        BackendInfo {
            name: NAME,
            platform: NAME,
            default_file: "model.json",
            default_instances: 1,
            // The clients of TensorRT-LLM send every input with a batch dimension of 1.
            takes_batch_of_one: true,
        }
    }

    fn recognises(&self, config: &ModelConfig, version_folder: &Path) -> bool {
        source_of(config, version_folder).is_some() || source::holds_weights(version_folder)
    }

    fn gpus(&self) -> Result<u32> {
        let count = despina_placement::gpu_count();
        #[cfg(feature = "llama-cpp")]
        if let (Err(_), count @ 1..) = (&count, despina_llama::gpus().len()) {
            return Ok(count as u32);
        }
        count
    }

    fn has_text(&self) -> bool {
        true
    }

    fn check(&self, draft: &mut ConfigDraft) {
        tensors::check(draft);
    }

    fn plan(
        &self,
        draft: &mut ConfigDraft,
        version_folder: &Path,
        may_download: bool,
    ) -> Result<Option<Box<dyn LoadPlan>>> {
        let settings = self.defaults.for_model(draft, version_folder)?;
        tensors::complete(&mut draft.config);
        let Some(files) = source::locate(&settings, draft, version_folder, may_download)? else {
            draft.warn("", "the model has not been downloaded, so its files were not checked");
            return Ok(None);
        };
        let setup = EngineSetup {
            settings: &settings,
            files: &files,
            threads: self.threads,
            kernels: self.kernels,
            is_worker: self.on_change.is_some(),
            has_folder: !version_folder.as_os_str().is_empty(),
        };
        let prepared = engines::prepare(&setup, draft)?;
        Ok(Some(Box::new(LlmPlan {
            prepared,
            settings,
            isa: self.isa(),
            threads: self.model_threads.clone(),
            on_change: self.on_change.clone(),
        })))
    }
}
