//! Reads the weights of a projection's outputs from a model's files, however they lie there.

use std::{ops::Range, ptr};

use bytemuck::cast_slice_mut;
use despina_tensor::Result;

use super::Projection;
use crate::files::{StoredTensor, WeightFormat};

/// Rows that are at most this far apart are read with one call.
const MAX_ROW_GAP: usize = 2;

/// A projection, with its weights as the files store them.
pub struct StoredProjection<'a> {
    pub projection: Projection,
    pub weight: &'a StoredTensor,
}

/// One thread's buffer for reading. Each output of a transposed matrix needs all of its rows, so the
/// last such matrix is kept for the outputs that follow.
#[derive(Default)]
pub struct ProjectionReader<'a> {
    /// The tensor and the rows that `matrix` holds.
    held: Option<(&'a StoredTensor, Range<usize>)>,
    /// The bytes of those rows. They are held as `f32` only for their alignment.
    matrix: Vec<f32>,
}

impl StoredProjection<'_> {
    /// Returns the format in which an output's weights are read. A stored column cuts across blocks
    /// and their scales, so it is widened unless it is plain floats.
    #[inline]
    pub fn format(&self) -> WeightFormat {
        let stored = self.weight.format;
        let is_plain = matches!(stored, WeightFormat::F16 | WeightFormat::BF16);
        if self.projection.transposed_from_row.is_none() || is_plain {
            stored
        } else {
            WeightFormat::F32
        }
    }
}

impl<'a> ProjectionReader<'a> {
    /// Calls `take` with each of `outputs` and the bytes of its weights.
    pub fn read(
        &mut self,
        stored: &StoredProjection<'a>,
        outputs: Range<usize>,
        mut take: impl FnMut(usize, &[u8]),
    ) -> Result<()> {
        let StoredProjection { projection, weight } = stored;
        let mut indices: Vec<_> =
            outputs.map(|output| (projection.stored_index(output), output)).collect();
        let mut bytes = Vec::new();
        if let Some(first_row) = projection.transposed_from_row {
            let size = stored.format().storage_unit().byte_size;
            let matrix = self.read_matrix(stored, first_row..first_row + projection.inputs)?;
            let rows = matrix.chunks_exact(matrix.len() / projection.inputs);
            for (column, output) in indices {
                bytes.clear();
                rows.clone().for_each(|row| bytes.extend_from_slice(&row[column * size..][..size]));
                take(output, &bytes);
            }
            return Ok(());
        }
        indices.sort_unstable();
        let row_bytes = weight.row_bytes();
        for run in indices.chunk_by(|(row, _), (next, _)| next - row <= MAX_ROW_GAP) {
            let first_row = run[0].0;
            bytes.resize((run[run.len() - 1].0 + 1 - first_row) * row_bytes, 0);
            weight.read_rows(first_row, &mut bytes)?;
            for &(row, output) in run {
                take(output, &bytes[(row - first_row) * row_bytes..][..row_bytes]);
            }
        }
        Ok(())
    }

    /// Returns the bytes of some stored rows, in [`StoredProjection::format`].
    fn read_matrix(&mut self, stored: &StoredProjection<'a>, rows: Range<usize>) -> Result<&[u8]> {
        let weight = stored.weight;
        let columns = weight.dims.last().expect("a matrix has a dimension");
        let byte_size = rows.len() * columns * stored.format().storage_unit().byte_size;
        if self.held.take().is_none_or(|(tensor, held)| !ptr::eq(tensor, weight) || held != rows) {
            self.matrix.resize(byte_size.div_ceil(size_of::<f32>()), 0.0);
            if stored.format() == weight.format {
                weight.read_rows(rows.start, &mut cast_slice_mut(&mut self.matrix)[..byte_size])?;
            } else {
                weight.read_row_values(rows.start, &mut self.matrix)?;
            }
        }
        self.held = Some((weight, rows));
        Ok(&cast_slice_mut(&mut self.matrix)[..byte_size])
    }
}
