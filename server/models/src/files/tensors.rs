//! The table of a model's stored tensors, whichever files they are in.

use std::{collections::BTreeMap, sync::atomic::Ordering::Relaxed};

use despina_tensor::{Error, Result};
use serde::Serialize;
use serde_json::json;

use super::{
    Quantization, StoredTensor, WeightFormat,
    weight_file::{FileRange, invalid_file},
};

/// A model's tensors by name. It remembers which were asked for, so that a weight that the model's
/// code would leave out can be refused.
#[derive(Default)]
pub struct Tensors {
    by_name: BTreeMap<String, StoredTensor>,
    /// The tensors of a type that we lack, each with the error for whoever asks for it.
    unreadable: BTreeMap<String, Error>,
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
                tensor.data.path(),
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

    /// Adds a tensor that has no file. `bytes` must hold exactly its rows, in `format`.
    pub fn insert_bytes(
        &mut self,
        name: &str,
        dims: &[usize],
        format: WeightFormat,
        bytes: Vec<u8>,
    ) {
        let tensor = StoredTensor::new(FileRange::in_memory(bytes), dims.to_vec(), format);
        assert_eq!(tensor.data.byte_size, tensor.byte_size(), "the bytes must fit '{name}'");
        self.insert(name.to_owned(), tensor);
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
            let mut ranges = vec![&tensor.data];
            if let Some(scales) = &tensor.scales {
                hasher.update(json!(scales.block_size).to_string().as_bytes());
                ranges.push(&scales.data);
            }
            for range in ranges {
                for start in (0..range.byte_size).step_by(buffer.len()) {
                    let length = buffer.len().min(range.byte_size - start);
                    range.read_at(start, &mut buffer[..length])?;
                    hasher.update(&buffer[..length]);
                }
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

    /// Estimates the bytes that the tensors take in memory. Quantisation applies only to floats.
    pub(crate) fn loaded_bytes(&self, quantization: Option<Quantization>) -> usize {
        let max_bits = quantization.map_or(usize::MAX, Quantization::bits);
        let loaded_size = |tensor: &StoredTensor| {
            let max_bits = if tensor.format.is_float() { max_bits } else { usize::MAX };
            let weights: usize = tensor.dims.iter().product();
            tensor.byte_size().min(weights.div_ceil(8).saturating_mul(max_bits))
        };
        self.by_name.values().map(loaded_size).sum()
    }

    /// Adds a tensor that gives `error` if it is asked for.
    pub(super) fn insert_unreadable(&mut self, name: String, error: Error) {
        self.unreadable.insert(name, error);
    }

    pub(super) fn insert(&mut self, name: String, tensor: StoredTensor) {
        self.by_name.insert(name, tensor);
    }
}
