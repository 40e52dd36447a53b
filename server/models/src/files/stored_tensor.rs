//! One tensor of a model, and the reading of its rows.

use std::sync::atomic::AtomicBool;

use despina_tensor::Result;

use super::{WeightFormat, dequantize_row, scaled::SeparateScales, weight_file::FileRange};

/// A row-major tensor in a file. Its rows are counted through all dimensions but the last.
pub struct StoredTensor {
    pub dims: Vec<usize>,
    pub format: WeightFormat,
    pub(super) data: FileRange,
    /// The scales of a safetensors file's quantised weights. They are joined with the weights as
    /// rows are read, so that the rows are in `format`.
    pub(super) scales: Option<SeparateScales>,
    pub(super) is_used: AtomicBool,
}

impl StoredTensor {
    pub(super) fn new(data: FileRange, dims: Vec<usize>, format: WeightFormat) -> Self {
        Self { dims, format, data, scales: None, is_used: AtomicBool::new(false) }
    }

    #[inline]
    pub fn row_bytes(&self) -> usize {
        let unit = self.format.storage_unit();
        self.columns().div_ceil(unit.weights) * unit.byte_size
    }

    pub fn byte_size(&self) -> usize {
        let rows: usize = self.dims.iter().rev().skip(1).product();
        rows * self.row_bytes()
    }

    /// Fills `rows` with whole rows in the tensor's format, from row `first_row` on.
    #[inline]
    pub fn read_rows(&self, first_row: usize, rows: &mut [u8]) -> Result<()> {
        match &self.scales {
            Some(scales) => scales.read_rows(self, first_row, rows),
            None => self.data.read_at(first_row * self.row_bytes(), rows),
        }
    }

    /// Fills `values` with whole decoded rows, from row `first_row` on.
    #[inline]
    pub fn read_row_values(&self, first_row: usize, values: &mut [f32]) -> Result<()> {
        if values.is_empty() {
            return Ok(());
        }
        let mut bytes = vec![0; values.len() / self.columns() * self.row_bytes()];
        self.read_rows(first_row, &mut bytes)?;
        for (row, values) in bytes.chunks(self.row_bytes()).zip(values.chunks_mut(self.columns())) {
            dequantize_row(self.format, row, values);
        }
        Ok(())
    }

    /// Reads and decodes the whole of a tensor of any rank.
    #[inline]
    pub fn read_values(&self) -> Result<Vec<f32>> {
        let mut values = vec![0.0; self.dims.iter().product()];
        self.read_row_values(0, &mut values)?;
        Ok(values)
    }

    /// Returns whether two matrices hold the same bytes.
    pub(crate) fn equals(&self, other: &Self) -> Result<bool> {
        let &[rows, _] = &self.dims[..] else { return Ok(false) };
        if self.dims != other.dims || self.format != other.format || self.row_bytes() == 0 {
            return Ok(false);
        }
        let mut our_row = vec![0; self.row_bytes()];
        let mut their_row = vec![0; self.row_bytes()];
        for row in 0..rows {
            self.read_rows(row, &mut our_row)?;
            other.read_rows(row, &mut their_row)?;
            if our_row != their_row {
                return Ok(false);
            }
        }
        Ok(true)
    }

    #[inline]
    pub(super) fn columns(&self) -> usize {
        self.dims.last().copied().unwrap_or(1)
    }
}

/// Returns the bytes that a file needs for a tensor whose units hold `weights` in `unit_bytes`, or
/// `None` if its dimensions are impossible.
pub(super) fn checked_byte_size(
    dims: &[usize],
    weights: usize,
    unit_bytes: usize,
) -> Option<usize> {
    // No product of the dimensions may overflow, even if one of them is 0.
    dims.iter().try_fold(unit_bytes, |product, &dim| product.checked_mul(dim.max(1)))?;
    let has_whole_units = dims.last().unwrap_or(&1).is_multiple_of(weights);
    has_whole_units.then(|| dims.iter().product::<usize>() / weights * unit_bytes)
}
