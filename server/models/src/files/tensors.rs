//! The table of a model's stored tensors, whichever files they are in.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use despina_tensor::{Error, Quoted, Result};
use serde::Serialize;
use serde_json::json;

use super::{
    Quantization, WeightFormat, dequantize_row,
    weight_file::{WeightFile, invalid_file},
};

/// A model's tensors by name. It remembers which were asked for, so that a weight that the model's
/// code would leave out can be refused.
#[derive(Default)]
pub struct Tensors {
    by_name: BTreeMap<String, StoredTensor>,
    /// The tensors of a type that we lack, each with the error for whoever asks for it.
    unreadable: BTreeMap<String, Error>,
}

/// A row-major tensor in a file.
pub struct StoredTensor {
    file: Arc<WeightFile>,
    offset: u64,
    pub dims: Vec<usize>,
    pub format: WeightFormat,
    is_used: AtomicBool,
}

impl Tensors {
    /// Returns a tensor that must exist with these dimensions, and marks it as used.
    pub fn get(&self, name: &str, dims: &[usize]) -> Result<&StoredTensor> {
        if let Some(error) = self.unreadable.get(name) {
            return Err(error.clone());
        }
        let Some(tensor) = self.find(name) else {
            return Err(Error::invalid(format!(
                "the weights lack '{name}'; check that they are whole, and belong to the config"
            )));
        };
        if tensor.dims != dims {
            return Err(invalid_file(
                &tensor.file.path,
                format!("'{name}' has shape {:?}, but the config calls for {dims:?}", tensor.dims),
            ));
        }
        tensor.is_used.store(true, Relaxed);
        Ok(tensor)
    }

    /// Returns a tensor if it exists and can be read, without marking it as used.
    pub fn find(&self, name: &str) -> Option<&StoredTensor> {
        self.by_name.get(name)
    }

    pub fn contains(&self, name: &str) -> bool {
        self.by_name.contains_key(name) || self.unreadable.contains_key(name)
    }

    /// Forgets the tensors that the model has no use for, such as those of a vision tower.
    pub fn discard(&mut self, is_unused: impl Fn(&str) -> bool) {
        self.by_name.retain(|name, _| !is_unused(name));
        self.unreadable.retain(|name, _| !is_unused(name));
    }

    /// Returns a hash of `settings` and of every tensor. It reads all of the weights.
    pub fn digest(&self, settings: &impl Serialize) -> Result<[u8; 32]> {
        let mut hasher = blake3::Hasher::new();
        hasher.update(json!(settings).to_string().as_bytes());
        let mut buffer = vec![0; 1 << 20];
        for (name, tensor) in &self.by_name {
            let header = json!([name, tensor.dims, tensor.format.gguf_type()]);
            hasher.update(header.to_string().as_bytes());
            let byte_size = tensor.byte_size();
            for start in (0..byte_size).step_by(buffer.len()) {
                let length = buffer.len().min(byte_size - start);
                let part = &mut buffer[..length];
                tensor.file.read_at(tensor.offset + start as u64, part)?;
                hasher.update(part);
            }
        }
        Ok(hasher.finalize().into())
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.by_name.keys().chain(self.unreadable.keys()).map(String::as_str)
    }

    /// Returns the names of the tensors that [`Self::get`] has not been asked for.
    pub(crate) fn unused(&self) -> impl Iterator<Item = &str> {
        let unused = self.by_name.iter().filter(|(_, tensor)| !tensor.is_used.load(Relaxed));
        unused.map(|(name, _)| name).chain(self.unreadable.keys()).map(String::as_str)
    }

    /// Estimates the bytes that the tensors take in memory. Quantisation never widens a tensor.
    pub(crate) fn loaded_bytes(&self, quantization: Option<Quantization>) -> usize {
        let max_bits = quantization.map_or(usize::MAX, Quantization::bits);
        let loaded_size = |tensor: &StoredTensor| {
            let weights: usize = tensor.dims.iter().product();
            tensor.byte_size().min((weights / 8).saturating_mul(max_bits))
        };
        self.by_name.values().map(loaded_size).sum()
    }

    /// Adds a tensor that gives `error` if it is asked for.
    pub(super) fn insert_unreadable(&mut self, name: String, error: Error) {
        self.unreadable.insert(name, error);
    }

    /// Adds a tensor, after checking that it lies inside its file.
    pub(super) fn insert(&mut self, name: String, tensor: StoredTensor) -> Result<()> {
        let file = &tensor.file;
        let quoted = Quoted(&name);
        let Some(end) = tensor.checked_end() else {
            return Err(file.damaged(format!("{quoted} has shape {:?}", tensor.dims)));
        };
        if end > file.byte_size {
            return Err(file.damaged(format!(
                "it is cut off: {quoted} ends at byte {end}, and the file has {}",
                file.byte_size
            )));
        }
        self.by_name.insert(name, tensor);
        Ok(())
    }
}

impl StoredTensor {
    pub(super) fn new(
        file: &Arc<WeightFile>,
        offset: u64,
        dims: Vec<usize>,
        format: WeightFormat,
    ) -> Self {
        Self { file: Arc::clone(file), offset, dims, format, is_used: AtomicBool::new(false) }
    }

    pub fn row_bytes(&self) -> usize {
        let unit = self.format.storage_unit();
        self.dims.last().map_or(1, |columns| columns / unit.weights) * unit.byte_size
    }

    pub fn byte_size(&self) -> usize {
        let rows: usize = self.dims.iter().rev().skip(1).product();
        rows * self.row_bytes()
    }

    /// Fills `rows` with the stored bytes from the start of row `first_row` on.
    pub fn read_rows(&self, first_row: usize, rows: &mut [u8]) -> Result<()> {
        self.file.read_at(self.offset + (first_row * self.row_bytes()) as u64, rows)
    }

    /// Reads and decodes the whole of a tensor of any rank.
    pub fn read_values(&self) -> Result<Vec<f32>> {
        let mut bytes = vec![0; self.byte_size()];
        self.read_rows(0, &mut bytes)?;
        let mut values = vec![0.0; self.dims.iter().product()];
        dequantize_row(self.format, &bytes, &mut values);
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

    /// Returns the offset at which the tensor ends, or `None` if its dimensions are impossible.
    fn checked_end(&self) -> Option<u64> {
        let unit = self.format.storage_unit();
        // No product of the dimensions may overflow, even if one of them is 0.
        self.dims
            .iter()
            .try_fold(unit.byte_size, |product, &dim| product.checked_mul(dim.max(1)))?;
        if !self.dims.last().unwrap_or(&1).is_multiple_of(unit.weights) {
            return None;
        }
        self.offset.checked_add(self.byte_size() as u64)
    }
}
