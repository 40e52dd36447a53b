//! Names the weights in a model's files, and says which part of a stored tensor each one is.

use despina_tensor::Result;
use serde::Serialize;

use crate::files::{StoredTensor, Tensors};

/// A small tensor that an engine keeps as floats, such as the weight of a norm.
#[derive(Clone, Serialize)]
pub struct Parameter {
    /// The tensor's whole name in the model's files.
    pub name: String,
    pub shape: Vec<usize>,
    pub transform: Transform,
}

/// What is done to each stored value of a [`Parameter`] as it is read.
#[derive(Clone, Copy, Serialize)]
pub enum Transform {
    None,
    PlusOne,
    Times(f32),
    NegatedExp,
}

/// RMS normalisation.
#[derive(Clone, Serialize)]
pub struct RmsNorm {
    /// A learned factor for each value, if the norm has any.
    pub weight: Option<Parameter>,
    pub size: usize,
    pub epsilon: f32,
}

/// A linear layer. Its weights are a part or the whole of one stored tensor, which is taken as its
/// rows one after another, whatever its rank.
#[derive(Clone, PartialEq, Serialize)]
pub struct Projection {
    /// The whole name of the stored tensor.
    pub weight: String,
    /// The whole name of the stored bias. [`Checkpoint::resolve`](crate::Checkpoint::resolve)
    /// clears this if the files hold none.
    pub bias: Option<String>,
    /// The shape of the stored tensor.
    pub shape: Vec<usize>,
    pub inputs: usize,
    pub row_order: RowOrder,
    /// Usually each output is a stored row. If this is set, each output is a stored column, and the
    /// inputs are consecutive rows from this one on.
    pub transposed_from_row: Option<usize>,
    outputs: Selection,
}

/// The stored rows, or columns, that are a projection's outputs: `count` of them in all, in runs of
/// `run`, which start `stride` apart from `first` on.
#[derive(Clone, Copy, PartialEq, Serialize)]
struct Selection {
    first: usize,
    count: usize,
    run: usize,
    stride: usize,
}

/// The order in which a file stores a projection's outputs.
#[derive(Clone, Copy, PartialEq, Serialize)]
pub enum RowOrder {
    /// Row `n` is output `n`.
    Natural,
    /// Within each head, the rows of its first and its second half take turns, so that the two
    /// dimensions that RoPE rotates together are neighbours.
    InterleavedHalves { head_dim: usize },
}

impl Parameter {
    pub fn new(name: String, shape: &[usize]) -> Self {
        Self { name, shape: shape.to_vec(), transform: Transform::None }
    }

    pub fn transformed(self, transform: Transform) -> Self {
        Self { transform, ..self }
    }

    /// Returns the stored tensor, after checking its shape.
    pub fn find<'a>(&self, tensors: &'a Tensors) -> Result<&'a StoredTensor> {
        tensors.get(&self.name, &self.shape)
    }

    pub fn read(&self, tensors: &Tensors) -> Result<Vec<f32>> {
        let transform = |value: f32| match self.transform {
            Transform::None => value,
            Transform::PlusOne => value + 1.0,
            Transform::Times(factor) => value * factor,
            Transform::NegatedExp => -value.exp(),
        };
        Ok(self.find(tensors)?.read_values()?.into_iter().map(transform).collect())
    }
}

impl RmsNorm {
    /// Describes a norm whose weight is stored as `name` with `.weight` after it.
    pub fn new(name: &str, size: usize, epsilon: f32) -> Self {
        Self { weight: Some(Parameter::new(format!("{name}.weight"), &[size])), size, epsilon }
    }

    /// Returns the factor for each value, which is 1 if the norm has no weight.
    pub fn read_weight(&self, tensors: &Tensors) -> Result<Vec<f32>> {
        match &self.weight {
            Some(weight) => weight.read(tensors),
            None => Ok(vec![1.0; self.size]),
        }
    }
}

impl Projection {
    /// Describes a whole stored matrix, whose tensors are `name` with `.weight` and `.bias` after
    /// it. The other arguments have the order of PyTorch's `nn.Linear`.
    pub fn new(name: String, inputs: usize, outputs: usize, bias: bool) -> Self {
        let bias = bias.then(|| format!("{name}.bias"));
        Self::whole(format!("{name}.weight"), bias, &[outputs, inputs])
    }

    /// Describes a whole stored tensor of any rank above 0, whose last dimension is the inputs. For
    /// a stack of experts, [`Self::chunks`] then gives each one's matrix.
    pub fn whole(weight: String, bias: Option<String>, shape: &[usize]) -> Self {
        let (&inputs, outer) = shape.split_last().expect("a matrix has a dimension");
        Self {
            weight,
            bias,
            shape: shape.to_vec(),
            inputs,
            row_order: RowOrder::Natural,
            transposed_from_row: None,
            outputs: Selection::consecutive(0, outer.iter().product()),
        }
    }

    /// Cuts consecutive outputs into `count` equal projections.
    pub fn chunks(&self, count: usize) -> impl Iterator<Item = Self> {
        let size = self.outputs() / count;
        (0..count).map(move |index| {
            let outputs = Selection::consecutive(self.outputs.first + index * size, size);
            Self { outputs, ..self.clone() }
        })
    }

    /// Cuts consecutive outputs into projections that have `sizes` outputs.
    pub fn split<const N: usize>(self, sizes: [usize; N]) -> [Self; N] {
        self.split_groups(1, sizes)
    }

    /// Takes consecutive outputs as `groups` equal groups, such as heads, and cuts each group into
    /// parts of `sizes`. Each of the returned projections has one part of every group.
    pub fn split_groups<const N: usize>(self, groups: usize, sizes: [usize; N]) -> [Self; N] {
        let stride = sizes.iter().sum();
        let mut next = self.outputs.first;
        sizes.map(|run| {
            let outputs = Selection { first: next, count: groups * run, run, stride };
            next += run;
            Self { outputs, ..self.clone() }
        })
    }

    /// Swaps the inputs with the outputs, which must be consecutive rows.
    pub fn transposed(self) -> Self {
        Self {
            inputs: self.outputs.count,
            transposed_from_row: Some(self.outputs.first),
            outputs: Selection::consecutive(0, self.inputs),
            ..self
        }
    }

    pub fn outputs(&self) -> usize {
        self.outputs.count
    }

    /// Returns the stored row that holds the weights of `output`, or the stored column if the
    /// projection is transposed.
    pub fn stored_index(&self, output: usize) -> usize {
        let index = match self.row_order {
            RowOrder::Natural => output,
            RowOrder::InterleavedHalves { head_dim } => {
                let half = head_dim / 2;
                let in_head = output % head_dim;
                output - in_head + in_head % half * 2 + in_head / half
            }
        };
        let Selection { first, run, stride, .. } = self.outputs;
        first + index / run * stride + index % run
    }

    /// Returns the stored tensor, after checking its shape.
    pub fn find_weight<'a>(&self, tensors: &'a Tensors) -> Result<&'a StoredTensor> {
        tensors.get(&self.weight, &self.shape)
    }

    /// Returns the bias of each output, given all `values` of the stored bias.
    pub fn select_bias(&self, values: &[f32]) -> Vec<f32> {
        // In a stack of transposed matrices, each matrix has one row of the bias.
        let first = match (self.transposed_from_row, &self.shape[..]) {
            (Some(row), [.., rows, columns]) => row / rows * columns,
            _ => 0,
        };
        let bias_of = |output| values[first + self.stored_index(output)];
        (0..self.outputs()).map(bias_of).collect()
    }

    /// Checks that the files hold the layer's weights, and notes whether they hold its bias.
    pub(crate) fn resolve(&mut self, tensors: &Tensors) -> Result<()> {
        self.find_weight(tensors)?;
        self.bias.take_if(|name| !tensors.contains(name));
        self.find_bias(tensors)?;
        Ok(())
    }

    /// Returns the stored bias, if the layer has one, after checking its shape.
    pub fn find_bias<'a>(&self, tensors: &'a Tensors) -> Result<Option<&'a StoredTensor>> {
        self.bias.as_ref().map(|name| tensors.get(name, &self.bias_shape())).transpose()
    }

    /// Returns the shape of the stored bias, which is that of the weights without their inputs.
    pub fn bias_shape(&self) -> Vec<usize> {
        let mut shape = self.shape.clone();
        let inputs_from_end = if self.transposed_from_row.is_some() { 2 } else { 1 };
        shape.remove(shape.len() - inputs_from_end);
        shape
    }
}

impl Selection {
    fn consecutive(first: usize, count: usize) -> Self {
        Self { first, count, run: count, stride: count }
    }
}
