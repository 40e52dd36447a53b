//! The view of one node that every rule works from, and the helpers that the rules share.

use super::{
    sym_int::{SymInt, SymbolTable},
    sym_tensor::SymTensor,
};
use crate::graph::schema::NodeProto;

/// A node whose inputs are all proven.
///
/// The rules are methods of this type. Each returns the node's outputs or their shape, or `None` if
/// it cannot show that the node keeps rows apart. So every `?` in a rule is a condition of the proof,
/// even where the value is not used.
pub struct NodeContext<'a> {
    pub node: &'a NodeProto,
    /// The model's version of the standard operators, or `None` if the rules do not cover it.
    pub opset: Option<i64>,
    /// The node's inputs, with `None` for an optional input that is left out.
    pub inputs: Vec<Option<&'a SymTensor>>,
    pub symbols: &'a mut SymbolTable,
}

impl<'a> NodeContext<'a> {
    /// Returns an input, or `None` if it is left out.
    pub fn input(&self, index: usize) -> Option<&'a SymTensor> {
        self.inputs.get(index).copied().flatten()
    }

    /// Returns the inputs that are not left out.
    pub fn present_inputs(&self) -> impl Iterator<Item = &'a SymTensor> {
        self.inputs.iter().copied().flatten()
    }

    /// Returns the first input, provided that all other inputs are the same for every batch, as
    /// weights are.
    pub fn data_input(&self) -> Option<&'a SymTensor> {
        let data = self.input(0)?;
        self.present_inputs().skip(1).all(SymTensor::is_batch_invariant).then_some(data)
    }

    /// Returns a list of integers that older opsets give as the attribute `name`, and newer ones as
    /// the input at `index`. The list is empty if it is left out, and `None` if it is not known.
    pub fn int_list(&self, name: &str, index: usize) -> Option<Vec<i64>> {
        match (self.node.attribute(name), self.input(index)) {
            (None, None) => Some(Vec::new()),
            (Some(attribute), None) => Some(attribute.ints.clone()),
            (None, Some(input)) => input.known_integers(),
            (Some(_), Some(_)) => None,
        }
    }

    /// Returns the shape that a list of sizes describes, with a new symbol for each unknown size.
    pub fn dims_from_list(&mut self, list: &SymTensor) -> Option<Vec<SymInt>> {
        let sizes = list.elements_or_unknown()?;
        Some(sizes.into_iter().map(|size| size.unwrap_or_else(|| self.symbols.fresh())).collect())
    }

    /// Broadcasts two shapes by NumPy's rules. A dimension that holds the batch may only meet
    /// itself, or a dimension of 1.
    pub fn broadcast(&mut self, left: &[SymInt], right: &[SymInt]) -> Option<Vec<SymInt>> {
        let rank = left.len().max(right.len());
        // The shorter shape has implied dimensions of 1 in front.
        let dim_at = |dims: &[SymInt], axis: usize| match (axis + dims.len()).checked_sub(rank) {
            Some(own_axis) => dims[own_axis].clone(),
            None => SymInt::ONE,
        };
        let broadcast_axis = |axis| match [dim_at(left, axis), dim_at(right, axis)] {
            [left, right] if left == right || right == SymInt::ONE => Some(left),
            [left, right] if left == SymInt::ONE => Some(right),
            [left, right] if left.has_batch() || right.has_batch() => None,
            [known, _] | [_, known] if known.value().is_some() => Some(known),
            unknown_pair => Some(self.symbols.broadcast(unknown_pair)),
        };
        (0..rank).map(broadcast_axis).collect()
    }

    /// Returns the shape to which all of the node's inputs broadcast.
    pub fn broadcast_inputs(&mut self) -> Option<Vec<SymInt>> {
        let inputs: Vec<_> = self.present_inputs().collect();
        let mut dims = Vec::new();
        for input in inputs {
            dims = self.broadcast(&dims, &input.dims)?;
        }
        Some(dims)
    }
}
