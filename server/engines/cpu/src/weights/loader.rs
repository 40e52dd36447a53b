//! Gives each strip of each matrix its place in the arena, and then fills them all in parallel.

use despina_models::{
    Quantization,
    files::{BLOCK, StoredTensor, Tensors, WeightFormat},
    spec::Projection,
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
}

/// A projection, with its weights as the files store them.
struct StoredProjection<'a, 'p> {
    projection: &'p Projection,
    weight: &'a StoredTensor,
    /// The bias of each stored row.
    bias: Option<Vec<f32>>,
}

/// A strip that has a place, and has not been read yet.
struct PendingStrip<'a> {
    weight: &'a StoredTensor,
    /// The stored row for each of the strip's columns.
    rows: Vec<usize>,
    location: StripLocation,
}

impl<'a> MatrixLoader<'a> {
    pub fn new(tensors: &'a Tensors) -> Self {
        Self { tensors, pending: Vec::new(), blocks_by_format: Default::default() }
    }

    /// Adds one matrix with the outputs of projections that have the same input, one after another.
    /// Each is padded to whole strips. `quantization` applies to those that are stored as floats.
    pub fn add_concatenated(
        &mut self,
        projections: &[&Projection],
        quantization: Option<Quantization>,
    ) -> Result<PackedMatrix> {
        let parts = self.find(projections)?;
        let mut matrix = empty_matrix(&parts, 1, quantization);
        for part in &parts {
            for strip in 0..part.strips() {
                self.add_strip(&mut matrix, part, strip, quantization);
            }
        }
        Ok(matrix)
    }

    /// Adds one matrix in which the strips of projections of the same shape take turns. So one task
    /// computes the same outputs of each, and can combine them.
    pub fn add_interleaved(
        &mut self,
        projections: &[&Projection],
        quantization: Option<Quantization>,
    ) -> Result<PackedMatrix> {
        let parts = self.find(projections)?;
        let mut matrix = empty_matrix(&parts, parts.len(), quantization);
        for strip in 0..parts[0].strips() {
            for part in &parts {
                self.add_strip(&mut matrix, part, strip, quantization);
            }
        }
        Ok(matrix)
    }

    /// Reads and packs every matrix. `other_bytes` is the size of the model's weights that are kept
    /// outside the arena, which must fit in memory too.
    pub fn load(self, threads: &mut ThreadPool, other_bytes: usize) -> Result<WeightArena> {
        let locations: Vec<_> = self.pending.iter().map(|strip| strip.location).collect();
        let mut arena = WeightArena::new(&locations, other_bytes)?;
        let mut destinations = arena.split_mut(&locations);
        let mut results = vec![Ok(()); threads.count()];
        threads.for_each_chunk(&mut results, &mut destinations, 1, |result, index, destination| {
            if result.is_ok() {
                *result = self.pending[index].fill(&mut destination[0]);
            }
        });
        results.into_iter().collect::<Result<()>>()?;
        Ok(arena)
    }

    fn find<'p>(&self, projections: &[&'p Projection]) -> Result<Vec<StoredProjection<'a, 'p>>> {
        let find_one = |&projection: &&'p Projection| {
            let weight = projection.find_weight(self.tensors)?;
            let bias = projection.find_bias(self.tensors)?.map(StoredTensor::read_values);
            Ok(StoredProjection { projection, weight, bias: bias.transpose()? })
        };
        projections.iter().map(find_one).collect()
    }

    /// Appends strip number `strip` of a projection to a matrix.
    fn add_strip(
        &mut self,
        matrix: &mut PackedMatrix,
        part: &StoredProjection<'a, '_>,
        strip: usize,
        quantization: Option<Quantization>,
    ) {
        let outputs = strip * STRIP..part.projection.outputs().min((strip + 1) * STRIP);
        let rows: Vec<_> = outputs.map(|output| part.projection.stored_row(output)).collect();
        let bias = part.bias.as_ref().map(|bias| {
            Box::new(std::array::from_fn(|column| rows.get(column).map_or(0.0, |&row| bias[row])))
        });
        let format = matrix.kernel.packed_format(part.weight.format, quantization);
        let first_block = self.blocks_by_format[format as usize];
        self.blocks_by_format[format as usize] += matrix.blocks;
        let location = StripLocation { format, first_block, blocks: matrix.blocks };
        matrix.strips.push(MatrixStrip { location, bias });
        self.pending.push(PendingStrip { weight: part.weight, rows, location });
    }
}

/// Chooses the kernel for a matrix that will have the strips of `parts`.
fn empty_matrix(
    parts: &[StoredProjection<'_, '_>],
    strips_per_task: usize,
    quantization: Option<Quantization>,
) -> PackedMatrix {
    let has_floats = parts.iter().any(|part| part.weight.format.is_float());
    // All strips of a product read one input. So if only some are quantised, those become floats.
    let kernel =
        if has_floats { MatmulKernel::for_floats(quantization) } else { MatmulKernel::Integers };
    let blocks = parts[0].projection.inputs.div_ceil(BLOCK);
    PackedMatrix { kernel, blocks, strips_per_task, strips: Vec::new() }
}

impl StoredProjection<'_, '_> {
    fn strips(&self) -> usize {
        self.projection.outputs().div_ceil(STRIP)
    }
}

impl PendingStrip<'_> {
    /// Reads the strip's rows, packs them as a standalone strip, and copies that to its `segments`
    /// in the arena.
    fn fill(&self, segments: &mut [&mut [CacheLine]]) -> Result<()> {
        let StripLocation { format, blocks, .. } = self.location;
        let row_bytes = self.weight.row_bytes();
        let first_row = self.rows.iter().min().copied().unwrap_or(0);
        let last_row = self.rows.iter().max().copied().unwrap_or(0);
        let mut bytes = vec![0; (last_row + 1 - first_row) * row_bytes];
        self.weight.read_rows(first_row, &mut bytes)?;

        let mut scratch = vec![0.0; blocks * BLOCK];
        let mut strip = vec![[0; 64]; format.strip_lines(blocks)];
        for (column, row) in self.rows.iter().enumerate() {
            let row = &bytes[(row - first_row) * row_bytes..][..row_bytes];
            pack(self.weight.format, row, format, &mut strip, column, &mut scratch);
        }
        let mut rest = &strip[..];
        for segment in segments {
            let lines = rest.split_off(..segment.len()).expect("the segments make up the strip");
            segment.copy_from_slice(lines);
        }
        Ok(())
    }
}
