//! The executor of a decoder's ops.

mod attention;
mod buffers;
mod experts;
mod kv_memory;
mod kv_plan;
mod latent;
mod pass;
mod recurrent;
mod spans;
mod weights;

use despina_engine::{
    AllocateStaging, Batch, Executor, KvGeometry, KvLayout, OnLogits, PageId, Program, catch_panic,
};
use despina_models::{
    Quantization,
    files::{Tensors, WeightFormat},
};
use despina_tensor::{Buffer, Result};

use self::{
    buffers::Buffers, kv_memory::KvMemory, kv_plan::KvPlan, pass::Pass, weights::DecoderWeights,
};
use crate::{compute_pool::ComputePool, kernels::kv_page, simd::Isa};

/// How a model is to run on the CPU.
pub struct CpuOptions {
    pub isa: Isa,
    pub threads: usize,
    /// The format that float weights are converted to as they load.
    pub quantization: Option<Quantization>,
    /// The number of KV pages.
    pub pages: usize,
}

/// Runs a decoder's program on the CPU.
pub struct CpuExecutor {
    program: Program,
    weights: DecoderWeights,
    quantization: Option<Quantization>,
    kv_plan: KvPlan,
    kv_memory: KvMemory,
    pool: ComputePool,
    buffers: Buffers,
}

impl CpuExecutor {
    /// Starts the threads, packs the weights that the program names, and maps KV memory. The
    /// executor keeps no file open.
    pub fn load(program: Program, tensors: &Tensors, options: &CpuOptions) -> Result<Self> {
        let &CpuOptions { isa, threads, quantization, pages } = options;
        let mut pool = ComputePool::start(isa, threads)?;
        let kv_plan = KvPlan::new(&program.kv_layout);
        Ok(Self {
            weights: DecoderWeights::load(&program, tensors, quantization, &mut pool.threads)?,
            kv_memory: KvMemory::new(&kv_plan, pages)?,
            kv_plan,
            buffers: Buffers::new(&program),
            program,
            quantization,
            pool,
        })
    }

    /// Returns how KV memory will be cut up, so that it can be budgeted before a model loads.
    pub fn kv_geometry_for(layout: &KvLayout) -> KvGeometry {
        KvPlan::new(layout).geometry
    }

    pub fn weight_bytes(&self) -> usize {
        self.weights.arena.byte_size()
    }

    /// Returns the format that most of the loaded weights have.
    pub fn weight_format(&self) -> WeightFormat {
        self.weights.arena.main_format
    }
}

impl Executor for CpuExecutor {
    fn program(&self) -> &Program {
        &self.program
    }

    /// The instruction set is not part of the id, so workers on different CPUs may exchange pages.
    fn numerics_id(&self) -> String {
        let matrices = self.weights.matrices.iter();
        let mut parts: Vec<_> = matrices.map(|matrix| matrix.kernel.numerics_id()).collect();
        parts.sort_unstable();
        parts.dedup();
        parts.extend(self.quantization.map(Quantization::name));
        parts.push(kv_page::LAYOUT_ID);
        parts.join(" ")
    }

    fn run(&mut self, batch: Batch<'_>, on_logits: OnLogits<'_>) -> Result<()> {
        let Self { program, weights, kv_plan, kv_memory, pool, buffers, .. } = self;
        let pass = Pass { program, weights, kv_plan, kv_memory, pool, buffers, rows: batch.rows };
        catch_panic(|| pass.run(on_logits))
    }

    fn page_count(&self) -> usize {
        self.kv_memory.page_count()
    }

    fn kv_geometry(&self) -> &KvGeometry {
        &self.kv_plan.geometry
    }

    fn read_pages(&self, pages: &[PageId], _staging: AllocateStaging<'_>) -> Result<Buffer> {
        let pages: Vec<_> = pages.iter().map(|&page| self.kv_memory.page(page)).collect();
        Ok(pages.concat().into())
    }

    fn write_pages(&mut self, source: &Buffer, targets: &[Option<PageId>]) -> Result<()> {
        let source = source.to_bytes();
        for (bytes, &target) in source.chunks_exact(self.kv_geometry().page_bytes).zip(targets) {
            if let Some(page) = target {
                self.kv_memory.page_mut(page).copy_from_slice(bytes);
            }
        }
        Ok(())
    }
}
