//! Loads a model on the native engine, with GPUs as its executors.

use std::sync::OnceLock;

use despina_core::backend::StartContext;
use despina_cuda::{CudaExecutor, CudaOptions, self_check};
use despina_engine::{Engine, KvGeometry, PAGE_TOKENS, Program};
use despina_models::{ModelSpec, ResolvedModel};
use despina_placement::{GpuLease, Instance, MemoryDemand, Placement, Started};
use despina_tensor::Result;

use super::{
    GpuKvMemory,
    kv_budget::{KvBudget, KvDemand},
    native::NativeOptions,
    stages::{LoadedInstance, LoadedModel},
};
use crate::scheduler;

/// A model as the CUDA engine would run it.
pub struct CudaModel<'a> {
    model: &'a ResolvedModel,
    options: &'a NativeOptions,
    program: Program,
    geometry: KvGeometry,
    /// The model's digest, which the first instance to be loaded computes.
    digest: OnceLock<Result<Option<[u8; 32]>>>,
}

/// An instance that has only its guaranteed KV memory so far.
struct WarmEngine {
    engine: Box<dyn Engine>,
    budget: KvBudget,
    weight_bytes: usize,
    description: String,
}

/// Loads the model on its GPUs, or returns `None` if it is to run on the CPU.
pub fn load(
    placement: &Placement,
    context: &StartContext<'_>,
    model: &ResolvedModel,
    options: &NativeOptions,
) -> Result<Option<LoadedModel>> {
    // A model that has no GPU to try is not lowered for one.
    let cuda_model = OnceLock::new();
    let cuda_model = || cuda_model.get_or_init(|| CudaModel::new(model, options));
    let load_instance = |lease: &GpuLease| cuda_model().load_instance(lease);
    match placement.start(context, || cuda_model().demand(), load_instance)? {
        Started::OnGpus(instances) => cuda_model().finish(context, instances).map(Some),
        Started::OnCpu => Ok(None),
    }
}

/// Refuses settings that leave a model too little KV memory on any GPU.
pub fn check_kv_settings(spec: &ModelSpec, options: &NativeOptions) -> Result<()> {
    let program = Program::lower(spec, options.settings.kv_cache_dtype);
    let geometry = CudaExecutor::kv_geometry_for(&program.kv_layout);
    kv_demand(&geometry, options).on_gpu(&options.settings).map(drop)
}

fn kv_demand<'a>(geometry: &'a KvGeometry, options: &NativeOptions) -> KvDemand<'a> {
    KvDemand {
        context: options.context,
        geometry,
        chunk_tokens: options.settings.gpu_token_budget(),
    }
}

impl<'a> CudaModel<'a> {
    pub fn new(model: &'a ResolvedModel, options: &'a NativeOptions) -> Self {
        let program = Program::lower(&model.spec, options.settings.kv_cache_dtype);
        let geometry = CudaExecutor::kv_geometry_for(&program.kv_layout);
        Self { model, options, program, geometry, digest: OnceLock::new() }
    }

    /// Returns what one instance needs of a GPU, or why the engine cannot run the model.
    pub fn demand(&self) -> Result<MemoryDemand> {
        let settings = &self.options.settings;
        let tensors = &self.model.tensors;
        let footprint =
            CudaExecutor::footprint(&self.program, tensors, settings.quantize, self.max_rows())?;
        Ok(MemoryDemand {
            fixed_bytes: footprint.weight_bytes + footprint.buffer_bytes,
            kv: self.kv_demand().on_gpu(settings)?,
        })
    }

    fn kv_demand(&self) -> KvDemand<'_> {
        kv_demand(&self.geometry, self.options)
    }

    fn max_rows(&self) -> usize {
        let settings = &self.options.settings;
        let keeps_drafts = self.geometry.state.is_none();
        let step_rows = scheduler::max_step_rows(
            settings.max_num_seqs,
            settings.gpu_token_budget(),
            keeps_drafts,
        );
        // The warm-up has nearly a page of tokens, however small the budget is.
        step_rows.max(PAGE_TOKENS)
    }

    fn load_instance(&self, lease: &GpuLease) -> Result<WarmEngine> {
        let Self { model, options, .. } = *self;
        let settings = &options.settings;
        let quantization = settings.quantize;
        self_check::decoder(lease.gpu(), &self.program, &model.tensors, quantization)?;

        let pages = lease.guaranteed_kv_bytes() / self.geometry.page_bytes;
        let budget = KvBudget::of_pages(self.kv_demand(), pages, settings)?;
        let cuda_options = CudaOptions {
            threads: options.threads,
            quantization,
            pages,
            max_rows: self.max_rows(),
        };
        let program = Program::lower(&model.spec, settings.kv_cache_dtype);
        let executor = CudaExecutor::load(lease.gpu(), program, &model.tensors, &cuda_options)?;
        self.digest.get_or_init(|| options.digest(model, &executor)).clone()?;
        Ok(WarmEngine {
            weight_bytes: executor.weight_bytes(),
            description: format!(
                "{} {:?} CUDA kernels",
                model.spec.model_type,
                executor.weight_format()
            ),
            engine: options.start_engine(executor, settings.gpu_token_budget(), budget.context)?,
            budget,
        })
    }

    /// Gives each instance its share of the memory that is really free, now that all have loaded.
    fn finish(
        &self,
        context: &StartContext<'_>,
        warm: Vec<Instance<WarmEngine>>,
    ) -> Result<LoadedModel> {
        let budgets = warm.iter().map(|instance| &instance.engine.budget);
        let smallest = budgets.min_by_key(|budget| budget.context).expect("there is an instance");
        smallest.log_warning(context);
        let served_context = smallest.context;
        let gpus: Vec<_> = warm.iter().map(|instance| instance.lease.gpu().to_string()).collect();
        let description = format!("{} on {}", warm[0].engine.description, gpus.join(" and "));
        let counted_bytes = warm.iter().map(|instance| instance.engine.weight_bytes).sum();

        let mut instances = Vec::new();
        for Instance { engine: WarmEngine { engine, budget, .. }, lease } in warm {
            let model = context.signature.name().clone();
            let memory = GpuKvMemory::new(model, lease, self.geometry.page_bytes, budget.pages);
            let mut instance =
                LoadedInstance { engine, kv_slots: 0, gpu_memory: None, reservation: None };
            let memory = instance.gpu_memory.insert(memory);
            memory.resize(&mut *instance.engine, |_| ())?;
            instance.kv_slots = memory.slots();
            instances.push(instance);
        }
        let settings = &self.options.settings;
        let pages = instances[0].kv_slots / PAGE_TOKENS;
        let digest = self.digest.get().and_then(|digest| digest.clone().ok()).flatten();
        let (fingerprint, identity) = self.options.identify(digest);
        Ok(LoadedModel {
            instances,
            description,
            counted_bytes,
            context: served_context,
            kv_bytes: pages * self.geometry.page_bytes,
            kv_tokens: KvBudget::of_pages(self.kv_demand(), pages, settings)?.tokens,
            blocks_to_resume: self.geometry.blocks_to_resume(),
            sequences: settings.max_num_seqs,
            token_budget: settings.gpu_token_budget(),
            fingerprint,
            identity,
        })
    }
}
