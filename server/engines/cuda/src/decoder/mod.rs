//! The executor of a decoder's ops.

mod attention;
mod buffers;
mod experts;
mod graphs;
mod kv_plan;
mod limits;
mod outputs;
#[allow(unsafe_code)]
mod pages;
mod pass;
mod recurrent;
mod shape;
mod weights;

use std::collections::HashMap;

use despina_engine::{
    AllocateStaging, Batch, Draw, Executor, KvGeometry, KvLayout, OnLogits, PageId, Program, Row,
    RowInput, catch_panic, program::Op,
};
use despina_models::{
    Quantization,
    files::{Tensors, WeightFormat},
};
use despina_tensor::{Buffer, Device, DeviceMemory, Error, Result};

use self::{
    buffers::{BAND_ROWS, Buffers},
    graphs::Graphs,
    kv_plan::KvPlan,
    outputs::{Band, Outputs},
    pages::PagePool,
    pass::Pass,
    shape::StepShape,
    weights::{Constants, DecoderSource},
};
use crate::{
    driver::{Gpu, Stream},
    kernels::{self, Kernels},
    memory::{Footprint, Partition},
    step::StepData,
    weights::{LoadedWeights, WeightPlan, start_threads},
};

/// How a model is to run on a GPU.
pub struct CudaOptions {
    /// The number of the host's threads that pack the weights, and that sample from logits.
    pub threads: usize,
    /// The format that float weights are converted to as they load.
    pub quantization: Option<Quantization>,
    /// The number of KV pages.
    pub pages: usize,
    /// The most rows in one step.
    pub max_rows: usize,
}

/// Runs a decoder's program on one GPU.
pub struct CudaExecutor {
    /// It is dropped first, which waits for any work that still uses the other fields' memory.
    stream: Stream,
    graphs: Graphs,
    model: Model,
    pages: PagePool,
    data: StepData,
    outputs: Outputs,
    quantization: Option<Quantization>,
    max_rows: usize,
    failure: Option<Error>,
}

/// All that stays the same from step to step.
struct Model {
    program: Program,
    kernels: Kernels,
    weights: LoadedWeights,
    constants: Constants,
    /// The value of each parameter by which the residual is scaled, under its index.
    factors: HashMap<usize, f32>,
    kv_plan: KvPlan,
    buffer_memory: DeviceMemory,
    buffers: Buffers,
}

impl CudaExecutor {
    /// Returns the memory that a model would take apart from its KV pages, or refuses a model that
    /// this engine cannot run. It needs no GPU, and reads no weight.
    pub fn footprint(
        program: &Program,
        tensors: &Tensors,
        quantization: Option<Quantization>,
        max_rows: usize,
    ) -> Result<Footprint> {
        limits::check(program)?;
        let kv_plan = &KvPlan::new(&program.kv_layout);
        let source = DecoderSource { program, tensors, quantization, kv_plan };
        let (weight_bytes, matrices) =
            WeightPlan::measure(tensors, |plan, partition| source.add_to(plan, partition))?;
        let (buffer_bytes, _) = Partition::measure(|partition| {
            Buffers::new(program, &matrices, kv_plan, max_rows, partition)
        });
        let other_bytes = StepData::INITIAL_BYTES + Graphs::max_bytes(program.ops.len());
        Ok(Footprint { weight_bytes, buffer_bytes: buffer_bytes + other_bytes })
    }

    /// Packs the weights that the program names, copies them to the GPU, and allocates KV memory. The
    /// executor keeps no file open.
    pub fn load(
        gpu: &Gpu,
        program: Program,
        tensors: &Tensors,
        options: &CudaOptions,
    ) -> Result<Self> {
        let &CudaOptions { threads, quantization, pages, max_rows } = options;
        limits::check(&program)?;
        let device = gpu.device();
        let kernels = Kernels::load(gpu)?;
        let threads = start_threads(threads)?;
        let kv_plan = KvPlan::new(&program.kv_layout);
        let source = DecoderSource { program: &program, tensors, quantization, kv_plan: &kv_plan };
        let (weights, constants) = WeightPlan::load(gpu, tensors, &threads, |plan, partition| {
            source.add_to(plan, partition)
        })?;
        let mut factors = HashMap::new();
        for op in &program.ops {
            if let Op::ScaleResidual(factor) = op {
                factors.insert(factor.0, program.parameters[factor.0].read(tensors)?[0]);
            }
        }
        let (buffer_memory, buffers) = Partition::allocate(device, |partition| {
            Buffers::new(&program, &weights.matrices, &kv_plan, max_rows, partition)
        })?;
        Ok(Self {
            stream: Stream::new(device)?,
            graphs: Graphs::new(device),
            data: StepData::new(device)?,
            outputs: Outputs::new(device, program.vocab_size, max_rows, threads)?,
            pages: PagePool::new(device, kv_plan.geometry.page_bytes, pages)?,
            model: Model {
                program,
                kernels,
                weights,
                constants,
                factors,
                kv_plan,
                buffer_memory,
                buffers,
            },
            quantization,
            max_rows,
            failure: None,
        })
    }

    /// Returns how KV memory will be cut up, so that it can be budgeted before a model loads.
    pub fn kv_geometry_for(layout: &KvLayout) -> KvGeometry {
        KvPlan::new(layout).geometry
    }

    pub fn weight_bytes(&self) -> usize {
        self.model.weights.memory.byte_size()
    }

    /// Returns the format that most of the loaded weights came from.
    pub fn weight_format(&self) -> WeightFormat {
        self.model.weights.main_format
    }

    /// A kernel that left its buffer would spoil the GPU for the whole process, so a batch that our
    /// callers must never make is refused here too.
    fn check_batch(&self, rows: &[Row<'_>]) -> Result<()> {
        if rows.len() > self.max_rows {
            let finding =
                format!("a step has {} rows, and there is room for {}", rows.len(), self.max_rows);
            return Err(Error::internal(finding));
        }
        let is_known = |row: &Row<'_>| {
            let RowInput::Token(token) = row.input;
            (token as usize) < self.model.program.vocab_size
        };
        if !rows.iter().all(is_known) {
            return Err(Error::internal("a step has a token that is not in the vocabulary"));
        }
        Ok(())
    }

    /// Runs the step that `self.data` describes. Every error comes from the driver.
    fn compute(&mut self, shape: &StepShape, wanted: Band<'_>) -> Result<()> {
        let Self { stream, graphs, model, pages, data, outputs, .. } = self;
        let pass = || Pass::new(model, shape, data, pages.address());
        data.upload(stream)?;
        graphs.run(stream, shape, || pass().record())?;
        if wanted.rows.is_empty() {
            return stream.wait();
        }
        let bands = wanted.rows.chunks(BAND_ROWS).zip(wanted.draws.chunks(BAND_ROWS));
        for (number, (rows, draws)) in bands.enumerate() {
            if number > 0 {
                stream.launch(&pass().record_band(number * BAND_ROWS))?;
            }
            outputs.report(model, stream, Band { rows, draws, ..wanted })?;
        }
        Ok(())
    }
}

impl Executor for CudaExecutor {
    fn program(&self) -> &Program {
        &self.model.program
    }

    fn numerics_id(&self) -> String {
        kernels::numerics_id(&self.model.kernels.gpu, self.quantization)
    }

    fn run(&mut self, batch: Batch<'_>, on_logits: OnLogits<'_>) -> Result<()> {
        if let Some(failure) = &self.failure {
            return Err(failure.clone());
        }
        self.check_batch(&batch.rows)?;
        let rows: Vec<_> = batch.rows.iter().filter(|row| row.is_wanted()).collect();
        let draws: Vec<Option<Draw>> =
            rows.iter().map(|row| batch.draws?.plan(row.chunk, row.slot)).collect();
        let shape = StepShape::describe(&self.model, &batch.rows, &draws, &mut self.data);
        if self.data.reserve()? {
            self.graphs.clear();
        }
        let wanted = Band { rows: &rows, draws: &draws, on_token: batch.draws, on_logits };
        catch_panic(|| self.compute(&shape, wanted))?
            .map_err(|error| self.failure.insert(self.model.kernels.gpu.failed(error)).clone())
    }

    fn failure(&self) -> Option<&Error> {
        self.failure.as_ref()
    }

    fn page_count(&self) -> usize {
        self.pages.count()
    }

    fn kv_geometry(&self) -> &KvGeometry {
        &self.model.kv_plan.geometry
    }

    fn resize_kv(&mut self, pages: usize) -> Result<()> {
        self.graphs.clear();
        self.pages.resize(pages)
    }

    fn gpu(&self) -> Option<Device> {
        Some(self.model.kernels.gpu.device())
    }

    fn read_pages(&self, pages: &[PageId], staging: AllocateStaging<'_>) -> Result<Buffer> {
        self.pages.read(pages, staging)
    }

    fn write_pages(&mut self, source: &Buffer, targets: &[Option<PageId>]) -> Result<()> {
        self.pages.write(source, targets)
    }
}
