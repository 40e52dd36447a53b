//! A small linear layer that runs once for a text, after the encoder.

use std::path::Path;

use despina_tensor::{Error, Quoted, Result};

use super::weights::Table;
use crate::files::{ReadText, Tensors, safetensors};

pub struct Dense {
    /// A row for each output.
    weights: Vec<f32>,
    biases: Vec<f32>,
}

impl Dense {
    /// From the folder of one of sentence-transformers' `Dense` modules.
    pub fn open(folder: &Path, inputs: usize, has_bias: bool, read_text: ReadText) -> Result<Self> {
        let tensors = safetensors::open(folder, read_text)?;
        let dense = Self::read(&tensors, "linear", inputs)?;
        if has_bias {
            tensors.get("linear.bias", &[dense.outputs()])?;
        }
        let stray_bias =
            Some("linear.bias").filter(|name| !has_bias && tensors.0.contains_key(*name));
        if let Some(name) = tensors.unused().next().or(stray_bias) {
            return Err(Error::invalid(format!(
                "{}: the weights hold {}, which has no place in a Dense module with this config",
                folder.display(),
                Quoted(name)
            )));
        }
        Ok(dense)
    }

    pub(super) fn read(tensors: &Tensors, stem: &str, inputs: usize) -> Result<Self> {
        let (name, bias) = (format!("{stem}.weight"), format!("{stem}.bias"));
        let outputs = tensors.0.get(&name).and_then(|stored| stored.dims.first());
        let outputs = outputs.map_or(1, |&count| count.max(1));
        let table = Table::read(tensors, &name, [outputs, inputs])?;
        let mut weights = vec![0.0; outputs * inputs];
        weights.chunks_mut(inputs).enumerate().for_each(|(at, row)| table.copy(at, row));
        let biases = match tensors.0.contains_key(&bias) {
            true => tensors.get(&bias, &[outputs])?.vector()?,
            false => vec![0.0; outputs],
        };
        Ok(Self { weights, biases })
    }

    pub fn outputs(&self) -> usize {
        self.biases.len()
    }

    /// The weights and then the biases.
    pub fn parameters(&self) -> [&[f32]; 2] {
        [&self.weights, &self.biases]
    }

    pub fn apply(&self, input: &[f32]) -> Vec<f32> {
        let output = |(row, bias): (&[f32], &f32)| {
            let mut lanes = [0.0; 16];
            for (weights, values) in row.chunks(16).zip(input.chunks(16)) {
                let products = weights.iter().zip(values).map(|(weight, value)| weight * value);
                lanes.iter_mut().zip(products).for_each(|(lane, product)| *lane += product);
            }
            lanes.iter().sum::<f32>() + bias
        };
        self.weights.chunks(input.len()).zip(&self.biases).map(output).collect()
    }
}
