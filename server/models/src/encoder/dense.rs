//! The weights of a small linear layer that runs once for each text, after the encoder.

use std::path::Path;

use despina_tensor::{Error, Quoted, Result};

use super::LookupTable;
use crate::files::{StoredQuantization, Tensors, safetensors};

/// A layer of a classifier, or one of sentence-transformers' `Dense` modules.
pub struct DenseWeights {
    /// The matrix, with a row for each output.
    pub weights: Vec<f32>,
    /// The bias of each output, which is 0 in a layer that has none.
    pub biases: Vec<f32>,
}

impl DenseWeights {
    /// Reads the folder of one of sentence-transformers' `Dense` modules.
    pub fn open(folder: &Path, inputs: usize, has_bias: bool) -> Result<Self> {
        const BIAS: &str = "linear.bias";
        let tensors = safetensors::open(folder, StoredQuantization::None)?;
        let dense = Self::read(&tensors, "linear", inputs)?;
        if has_bias {
            tensors.get(BIAS, &[dense.outputs()])?;
        }
        let stray_bias = (!has_bias && tensors.contains(BIAS)).then_some(BIAS);
        if let Some(name) = tensors.unused().next().or(stray_bias) {
            return Err(Error::invalid(format!(
                "{}: the weights hold {}, which has no place in a Dense module with this config",
                folder.display(),
                Quoted(name)
            )));
        }
        Ok(dense)
    }

    pub fn outputs(&self) -> usize {
        self.biases.len()
    }

    /// Reads the layer called `name`, with as many outputs as its stored matrix has rows.
    pub(super) fn read(tensors: &Tensors, name: &str, inputs: usize) -> Result<Self> {
        let weight_name = format!("{name}.weight");
        let stored_rows = tensors.find(&weight_name).and_then(|tensor| tensor.dims.first());
        let outputs = stored_rows.map_or(1, |&rows| rows.max(1));
        let table = LookupTable::read(tensors.get(&weight_name, &[outputs, inputs])?)?;
        let mut weights = vec![0.0; outputs * inputs];
        for (output, row) in weights.chunks_mut(inputs).enumerate() {
            table.copy_row(output, row);
        }
        let bias_name = format!("{name}.bias");
        let biases = if tensors.contains(&bias_name) {
            tensors.get(&bias_name, &[outputs])?.read_values()?
        } else {
            vec![0.0; outputs]
        };
        Ok(Self { weights, biases })
    }
}
