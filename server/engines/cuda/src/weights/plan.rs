//! Gives each weight its place in one allocation, and then fills them all in parallel.

use std::{
    collections::{HashMap, hash_map::Entry},
    ops::Range,
    sync::Arc,
};

use bytemuck::{NoUninit, cast_slice};
use despina_models::{
    Quantization,
    files::{StoredTensor, Tensors, WeightFormat},
    spec::{Projection, ProjectionReader, StoredProjection},
};
use despina_tensor::{DeviceMemory, Error, Result};
use rayon::prelude::*;

use super::{
    Matrix, PackedFormat, STRIP_OUTPUTS, Segment, UNIT_INPUTS,
    pack::{Conversion, RowPacker},
};
use crate::{
    driver::Gpu,
    kernels::{
        matmul::{MAX_OUTPUTS, MatmulKernels, OutputBound},
        within_limit,
    },
    memory::{self, Address, Partition},
};

/// A thread packs about so many bytes, and then copies them to the GPU.
const JOB_BYTES: usize = 4 << 20;

/// Collects a model's weights.
pub struct WeightPlan<'a> {
    tensors: &'a Tensors,
    /// It is `None` while the weights are only being measured.
    gpu: Option<&'a Gpu>,
    kernels: HashMap<PackedFormat, Arc<MatmulKernels>>,
    /// The matrices, under the numbers that adding them has returned.
    pub matrices: Vec<Matrix>,
    jobs: Vec<Job<'a>>,
    constants: Vec<(Address, ReadConstant<'a>)>,
    /// The stored biases, by name. All of a stack's may be one tensor.
    biases: HashMap<String, Vec<f32>>,
}

/// Returns the bytes of a small tensor.
type ReadConstant<'a> = Box<dyn Fn() -> Result<Vec<u8>> + 'a>;

/// A model's weights on its GPU.
pub struct LoadedWeights {
    pub memory: DeviceMemory,
    pub matrices: Vec<Matrix>,
    /// The format that most of the matrices' weights came from.
    pub main_format: WeightFormat,
}

/// A projection that is being added to a matrix.
struct Source<'a> {
    stored: StoredProjection<'a>,
    conversion: Conversion,
    /// The bias of each output.
    bias: Option<Vec<f32>>,
}

/// Some strips that have a place, and have not been read yet.
struct Job<'a> {
    matrix: usize,
    /// The projections whose outputs take turns in the strips: one, or a gate and its up.
    sources: Arc<[Source<'a>]>,
    strips: Range<usize>,
    weights: Address,
    affine: Address,
    needs_bounds: bool,
}

/// Starts the threads that pack weights, and later sample from logits.
pub fn start_threads(count: usize) -> Result<rayon::ThreadPool> {
    let builder = rayon::ThreadPoolBuilder::new().num_threads(count.max(1));
    let pool = builder.thread_name(|index| format!("gpu-host-{index}")).build();
    pool.map_err(|error| Error::unavailable(format!("cannot start {count} threads: {error}")))
}

impl<'a> WeightPlan<'a> {
    /// Returns the bytes that the weights would take, and their matrices. `add` adds them.
    pub fn measure<T>(
        tensors: &'a Tensors,
        add: impl FnOnce(&mut Self, &mut Partition) -> Result<T>,
    ) -> Result<(usize, Vec<Matrix>)> {
        let mut plan = Self::new(tensors, None);
        let (byte_size, added) = Partition::measure(|partition| add(&mut plan, partition));
        added?;
        Ok((byte_size, plan.matrices))
    }

    /// Loads the weights that `add` adds, and returns what that returned with them.
    pub fn load<T>(
        gpu: &'a Gpu,
        tensors: &'a Tensors,
        threads: &rayon::ThreadPool,
        add: impl Fn(&mut Self, &mut Partition) -> Result<T>,
    ) -> Result<(LoadedWeights, T)> {
        let (byte_size, _) = Self::measure(tensors, &add)?;
        let memory = memory::allocate(gpu.device(), byte_size)?;
        let mut plan = Self::new(tensors, Some(gpu));
        let added = add(&mut plan, &mut Partition::of(&memory))?;
        for (address, read) in &plan.constants {
            memory::write(&memory, *address, &read()?)?;
        }
        let jobs = &plan.jobs;
        let fill = |job: &Job<'_>| job.fill(&memory);
        let bounds: Vec<_> =
            threads.install(|| jobs.par_iter().map(fill).collect::<Result<_>>())?;

        let mut weights_by_format = [0; WeightFormat::ALL.len()];
        for (job, [first, second]) in jobs.iter().zip(bounds) {
            let matrix = &mut plan.matrices[job.matrix];
            matrix.bounds[0].raise_to(first);
            matrix.bounds[1].raise_to(second);
            let format = job.sources[0].conversion.source();
            weights_by_format[format as usize] += job.strips.len() * matrix.inputs;
        }
        let formats = WeightFormat::ALL.into_iter();
        let main_format = formats.max_by_key(|&format| weights_by_format[format as usize]);
        let main_format = main_format.expect("there are formats");
        Ok((LoadedWeights { memory, matrices: plan.matrices, main_format }, added))
    }

    fn new(tensors: &'a Tensors, gpu: Option<&'a Gpu>) -> Self {
        Self {
            tensors,
            gpu,
            kernels: HashMap::new(),
            matrices: Vec::new(),
            jobs: Vec::new(),
            constants: Vec::new(),
            biases: HashMap::new(),
        }
    }

    /// Adds `count` values, which `read` will give as the model loads.
    pub fn add_constant<T: NoUninit>(
        &mut self,
        partition: &mut Partition,
        count: usize,
        read: impl Fn() -> Result<Vec<T>> + 'a,
    ) -> Address {
        let address = partition.take::<T>(count);
        let read_bytes = move || {
            let values = read()?;
            assert_eq!(values.len(), count, "a constant must fill its place");
            Ok(cast_slice(&values).to_vec())
        };
        self.constants.push((address, Box::new(read_bytes)));
        address
    }

    /// Adds one matrix with the outputs of projections that have the same input, one after another.
    /// `quantization` applies to those that are stored as floats. Returns the matrix's number.
    pub fn add_concatenated<'p>(
        &mut self,
        partition: &mut Partition,
        projections: impl IntoIterator<Item = &'p Projection>,
        quantization: Option<Quantization>,
    ) -> Result<usize> {
        let sources = projections.into_iter().map(|projection| self.find(projection, quantization));
        let sources = sources.collect::<Result<_>>()?;
        self.add_sources(partition, sources)
    }

    /// Adds a stored matrix whose rows are looked up.
    pub fn add_table(
        &mut self,
        partition: &mut Partition,
        weight: &'a StoredTensor,
    ) -> Result<usize> {
        let projection = Projection::whole(String::new(), None, &weight.dims);
        let conversion = Conversion::new(weight.format, None);
        let source =
            Source { stored: StoredProjection { projection, weight }, conversion, bias: None };
        self.add_sources(partition, vec![source])
    }

    /// Adds a stack with a matrix for each element of `matrices`, which all have the same shape. Each
    /// is one projection, or a gate and its up projection. The stack may feed an activation.
    pub fn add_stack<'p, const N: usize>(
        &mut self,
        partition: &mut Partition,
        matrices: impl IntoIterator<Item = [&'p Projection; N]>,
        feeds_activation: bool,
        quantization: Option<Quantization>,
    ) -> Result<usize> {
        let sources =
            matrices.into_iter().flatten().map(|projection| self.find(projection, quantization));
        let mut sources = sources.collect::<Result<Vec<_>>>()?;
        // One launch computes them all, so if their formats differ, they take the one that holds any.
        if sources.iter().any(|source| source.conversion.packed != sources[0].conversion.packed) {
            sources.iter_mut().for_each(|source| source.conversion.packed = PackedFormat::F16);
        }
        let Source { stored: StoredProjection { projection, .. }, .. } = &sources[0];
        let parts = std::iter::once(0..projection.outputs()).collect();
        let stacked = sources.len() / N;
        self.matrices.push(Matrix {
            inputs: projection.inputs,
            parts,
            stacked,
            ..Matrix::default()
        });
        let mut sources = sources.into_iter();
        let runs = (0..stacked).map(|_| sources.by_ref().take(N).collect()).collect();
        self.add_segment(partition, runs, 0, feeds_activation)?;
        Ok(self.matrices.len() - 1)
    }

    fn add_sources(
        &mut self,
        partition: &mut Partition,
        sources: Vec<Source<'a>>,
    ) -> Result<usize> {
        let number = self.matrices.len();
        let inputs = sources[0].stored.projection.inputs;
        self.matrices.push(Matrix { inputs, stacked: 1, ..Matrix::default() });
        let mut sources = sources.into_iter().peekable();
        while let Some(first) = sources.peek() {
            let format = first.conversion.packed;
            let matrix = &mut self.matrices[number];
            let first_output = matrix.width();
            let mut runs = Vec::new();
            while let Some(source) = sources.next_if(|source| source.conversion.packed == format) {
                matrix
                    .parts
                    .push(matrix.width()..matrix.width() + source.stored.projection.outputs());
                runs.push(Arc::from([source]));
            }
            self.add_segment(partition, runs, first_output, false)?;
        }
        Ok(number)
    }

    /// Adds a segment to the last matrix. Each of `runs` takes whole strips, and they have one format.
    fn add_segment(
        &mut self,
        partition: &mut Partition,
        runs: Vec<Arc<[Source<'a>]>>,
        first_output: usize,
        needs_bounds: bool,
    ) -> Result<()> {
        let number = self.matrices.len() - 1;
        let matrix = &mut self.matrices[number];
        let format = runs[0][0].conversion.packed;
        let strip_bytes = matrix.inputs.div_ceil(UNIT_INPUTS) * format.unit_bytes();
        let strips_of = |run: &[Source<'_>]| {
            (run.len() * run[0].stored.projection.outputs()).div_ceil(STRIP_OUTPUTS)
        };
        let all_strips: usize = runs.iter().map(|run| strips_of(run)).sum();
        let strips = all_strips / matrix.stacked;
        within_limit("the output of a matrix", strips * STRIP_OUTPUTS, MAX_OUTPUTS)?;
        let weights = partition.take::<u8>(all_strips * strip_bytes);
        let affine = partition.take::<[f32; 2]>(all_strips * STRIP_OUTPUTS);
        let Some(gpu) = self.gpu else { return Ok(()) };

        let mut first_strip = 0;
        for sources in runs {
            let count = strips_of(&sources);
            // A transposed matrix is read whole for any of its outputs, so it is one job.
            let is_transposed = sources[0].stored.projection.transposed_from_row.is_some();
            let job_strips = if is_transposed { count } else { JOB_BYTES.div_ceil(strip_bytes) };
            for first in (0..count).step_by(job_strips) {
                self.jobs.push(Job {
                    matrix: number,
                    sources: Arc::clone(&sources),
                    strips: first..count.min(first + job_strips),
                    weights: weights.at::<u8>((first_strip + first) * strip_bytes),
                    affine: affine.at::<[f32; 2]>((first_strip + first) * STRIP_OUTPUTS),
                    needs_bounds,
                });
            }
            first_strip += count;
        }
        let kernels = match self.kernels.entry(format) {
            Entry::Occupied(known) => Arc::clone(known.get()),
            Entry::Vacant(place) => {
                Arc::clone(place.insert(MatmulKernels::load(gpu, format)?.into()))
            }
        };
        matrix.segments.push(Segment { format, kernels, weights, affine, first_output, strips });
        Ok(())
    }

    fn find(
        &mut self,
        projection: &Projection,
        quantization: Option<Quantization>,
    ) -> Result<Source<'a>> {
        let mut bias = None;
        if let (Some(name), Some(_)) = (&projection.bias, self.gpu) {
            if !self.biases.contains_key(name) {
                let stored = self.tensors.get(name, &projection.bias_shape())?;
                self.biases.insert(name.clone(), stored.read_values()?);
            }
            bias = Some(projection.select_bias(&self.biases[name]));
        }
        let weight = projection.find_weight(self.tensors)?;
        let stored = StoredProjection { projection: projection.clone(), weight };
        Ok(Source { conversion: Conversion::new(stored.format(), quantization), stored, bias })
    }
}

impl Job<'_> {
    /// Reads and packs the strips, and copies them to the GPU. Returns the bound on the outputs
    /// of each source, if those are needed.
    fn fill(&self, memory: &DeviceMemory) -> Result<[OutputBound; 2]> {
        let projection = &self.sources[0].stored.projection;
        let unit_words = self.sources[0].conversion.packed.unit_bytes() / size_of::<u32>();
        let strip_words = projection.inputs.div_ceil(UNIT_INPUTS) * unit_words;
        let mut words = vec![0; self.strips.len() * strip_words];
        let mut affine = vec![[0.0f32; 2]; self.strips.len() * STRIP_OUTPUTS];
        let mut packer = RowPacker::new(projection.inputs);
        let mut reader = ProjectionReader::default();
        let mut bounds = [OutputBound::default(); 2];

        let turns = self.sources.len();
        let first = self.strips.start * STRIP_OUTPUTS / turns;
        let end = projection.outputs().min(self.strips.end * STRIP_OUTPUTS / turns);
        for (turn, Source { stored, conversion, bias }) in self.sources.iter().enumerate() {
            reader.read(stored, first..end, |output, row| {
                let place = (output - first) * turns + turn;
                let strip = &mut words[place / STRIP_OUTPUTS * strip_words..][..strip_words];
                let scale = packer.pack(*conversion, row, strip, place % STRIP_OUTPUTS);
                let bias = bias.as_ref().map_or(0.0, |bias| bias[output]);
                affine[place] = [scale, bias];
                if self.needs_bounds {
                    // Rounding, above all to 4 bits, may make the weights a little longer.
                    let norm = 1.25 * packer.norm(conversion.stored, row);
                    bounds[turn].raise_to(OutputBound { norm, bias: bias.abs() });
                }
            })?;
        }
        memory::write(memory, self.weights, &words)?;
        memory::write(memory, self.affine, &affine)?;
        Ok(bounds)
    }
}
