//! Gives each strip of each matrix its place in the arena, and then fills them all in parallel.

use std::{collections::HashMap, sync::Arc};

use despina_models::{
    Quantization,
    files::{BLOCK, Tensors, WeightFormat},
    spec::{Activation, Projection, ProjectionReader, StoredProjection},
};
use despina_tensor::Result;

use super::{PackedMatrix, WeightArena, arena::StripLocation, matrix::MatrixStrip};
use crate::{
    kernels::matmul::MatmulKernel,
    packing::{FormatLayout, STRIP, pack},
    simd::CacheLine,
    threads::ThreadPool,
};

/// Collects a model's matrices. Strips lie in the arena in the order in which they were added, so
/// matrices should be added in the order in which a step reads them.
pub struct MatrixLoader<'a> {
    tensors: &'a Tensors,
    pending: Vec<PendingStrip<'a>>,
    /// The number of blocks so far in the strips of each format.
    blocks_by_format: [usize; WeightFormat::ALL.len()],
    /// The stored biases of the matrix that is being added. All of a stack's may be one tensor.
    biases: HashMap<String, Vec<f32>>,
}

/// A projection that is being added to a matrix.
struct Part<'a> {
    stored: Arc<StoredProjection<'a>>,
    /// The bias of each output.
    bias: Option<Vec<f32>>,
}

/// A strip that has a place, and has not been read yet.
struct PendingStrip<'a> {
    stored: Arc<StoredProjection<'a>>,
    /// The strip's number in its projection.
    number: usize,
    location: StripLocation,
}

impl<'a> MatrixLoader<'a> {
    pub fn new(tensors: &'a Tensors) -> Self {
        Self { tensors, pending: Vec::new(), blocks_by_format: [0; _], biases: HashMap::new() }
    }

    /// Adds one matrix with the outputs of projections that have the same input, one after another.
    /// Each is padded to whole strips. `quantization` applies to those that are stored as floats.
    pub fn add_concatenated(
        &mut self,
        projections: &[&Projection],
        quantization: Option<Quantization>,
    ) -> Result<PackedMatrix> {
        let mut matrix = empty_matrix(projections, None);
        for projection in projections {
            self.add_interleaved(&mut matrix, &[projection], quantization)?;
        }
        Ok(self.finish(matrix))
    }

    /// Adds a stack with a matrix for each element of `matrices`, which all have the same shape. With
    /// an `activation`, each is a gate and an up projection. Otherwise each is one projection.
    pub fn add_stack<'p, const N: usize>(
        &mut self,
        matrices: impl Iterator<Item = [&'p Projection; N]> + Clone,
        activation: Option<Activation>,
        quantization: Option<Quantization>,
    ) -> Result<PackedMatrix> {
        let first = matrices.clone().next().expect("a stack has a matrix");
        let mut stack = empty_matrix(&first[..1], activation);
        for projections in matrices {
            self.add_interleaved(&mut stack, &projections, quantization)?;
        }
        Ok(self.finish(stack))
    }

    /// Reads and packs every matrix. `other_bytes` is the size of the model's weights that are kept
    /// outside the arena, which must fit in memory too.
    pub fn load(self, threads: &mut ThreadPool, other_bytes: usize) -> Result<WeightArena> {
        let locations: Vec<_> = self.pending.iter().map(|strip| strip.location).collect();
        let mut arena = WeightArena::new(&locations, other_bytes)?;
        let mut destinations = arena.split_mut(&locations);
        let mut states: Vec<_> =
            (0..threads.count()).map(|_| (ProjectionReader::default(), Ok(()))).collect();
        threads.for_each_chunk(
            &mut states,
            &mut destinations,
            1,
            |(reader, result), index, destination| {
                if result.is_ok() {
                    *result = self.pending[index].fill(reader, &mut destination[0]);
                }
            },
        );
        states.into_iter().try_for_each(|(_, result)| result)?;
        Ok(arena)
    }

    /// Appends projections of the same shape to a matrix, with their strips taking turns. So one
    /// task computes the same outputs of each, and can combine them.
    fn add_interleaved(
        &mut self,
        matrix: &mut PackedMatrix,
        projections: &[&Projection],
        quantization: Option<Quantization>,
    ) -> Result<()> {
        let parts = projections.iter().map(|projection| self.find(projection));
        let parts = parts.collect::<Result<Vec<_>>>()?;
        for strip in 0..projections[0].outputs().div_ceil(STRIP) {
            for part in &parts {
                self.add_strip(matrix, part, strip, quantization);
            }
        }
        Ok(())
    }

    fn find(&mut self, projection: &Projection) -> Result<Part<'a>> {
        if let (Some(name), Some(stored)) = (&projection.bias, projection.find_bias(self.tensors)?)
            && !self.biases.contains_key(name)
        {
            self.biases.insert(name.clone(), stored.read_values()?);
        }
        let bias = projection.bias.as_ref().map(|name| projection.select_bias(&self.biases[name]));
        let weight = projection.find_weight(self.tensors)?;
        Ok(Part {
            stored: Arc::new(StoredProjection { projection: projection.clone(), weight }),
            bias,
        })
    }

    /// Appends strip number `number` of a projection to a matrix.
    fn add_strip(
        &mut self,
        matrix: &mut PackedMatrix,
        part: &Part<'a>,
        number: usize,
        quantization: Option<Quantization>,
    ) {
        let bias = part.bias.as_ref().map(|bias| {
            let bias = &bias[number * STRIP..];
            Box::new(std::array::from_fn(|column| bias.get(column).copied().unwrap_or(0.0)))
        });
        let stored = part.stored.format();
        let kernel = if stored.is_float() {
            MatmulKernel::for_floats(quantization)
        } else {
            MatmulKernel::Integers
        };
        let format = kernel.packed_format(stored, quantization);
        let first_block = self.blocks_by_format[format as usize];
        self.blocks_by_format[format as usize] += matrix.blocks;
        let location = StripLocation { format, first_block, blocks: matrix.blocks };
        matrix.strips.push(MatrixStrip { location, bias });
        self.pending.push(PendingStrip { stored: Arc::clone(&part.stored), number, location });
    }

    /// Settles the form of a matrix's input, now that it has all of its strips.
    fn finish(&mut self, matrix: PackedMatrix) -> PackedMatrix {
        self.biases.clear();
        let has =
            |kernel| (0..matrix.strips.len()).any(|strip| matrix.strip_kernel(strip) == kernel);
        match (has(MatmulKernel::Floats), has(MatmulKernel::Integers)) {
            (true, is_mixed) => PackedMatrix { kernel: MatmulKernel::Floats, is_mixed, ..matrix },
            (false, _) => PackedMatrix { kernel: MatmulKernel::Integers, ..matrix },
        }
    }
}

/// Makes a matrix that will have the outputs of `parts`, and has no strips yet.
fn empty_matrix(parts: &[&Projection], activation: Option<Activation>) -> PackedMatrix {
    let mut end: usize = 0;
    let place = |part: &&Projection| {
        let start = end.next_multiple_of(STRIP);
        end = start + part.outputs();
        start..end
    };
    PackedMatrix {
        kernel: MatmulKernel::Floats,
        is_mixed: false,
        blocks: parts[0].inputs.div_ceil(BLOCK),
        activation,
        parts: parts.iter().map(place).collect(),
        strips: Vec::new(),
    }
}

impl<'a> PendingStrip<'a> {
    /// Reads the strip's outputs, packs them as a standalone strip, and copies that to its
    /// `segments` in the arena.
    fn fill(
        &self,
        reader: &mut ProjectionReader<'a>,
        segments: &mut [&mut [CacheLine]],
    ) -> Result<()> {
        let StripLocation { format, blocks, .. } = self.location;
        let first = self.number * STRIP;
        let outputs = first..self.stored.projection.outputs().min(first + STRIP);
        let mut scratch = vec![0.0; blocks * BLOCK];
        let mut strip = vec![[0; 64]; format.strip_lines(blocks)];
        reader.read(&self.stored, outputs, |output, weights| {
            pack(self.stored.format(), weights, format, &mut strip, output - first, &mut scratch);
        })?;
        let mut rest = &strip[..];
        for segment in segments {
            let lines = rest.split_off(..segment.len()).expect("the segments make up the strip");
            segment.copy_from_slice(lines);
        }
        Ok(())
    }
}
