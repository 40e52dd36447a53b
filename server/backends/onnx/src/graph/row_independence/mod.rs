//! Proves that a graph treats the rows of a batch independently, so that dynamic batching is safe.
//!
//! Batching concatenates requests along their first dimension and splits the outputs again. That is
//! only right if no row's answer depends on another row. A `Softmax` over axis 0 breaks this, and so
//! does an RNN whose first dimension is time. Neither fails: callers just get wrong numbers. So the
//! backend turns batching on by itself only where this proof succeeds.
//!
//! The proof is symbolic shape inference. The first dimension of each input is the symbol `B`, and
//! each operator has a rule that says where `B` is in its outputs, provided that the operator keeps
//! rows apart:
//!
//! ```text
//! x                            [B, 4, 8]
//! a = Reshape(x, [-1, 8])      [4B, 8]     each row of x is now four consecutive rows
//! b = MatMul(a, weights)       [4B, 3]     the sum is over an axis without B
//! y = Reshape(b, [-1, 12])     [B, 12]     proven
//! z = Softmax(y, axis=0)       unproven    the axis holds B
//! ```
//!
//! If an operator has no rule, or its rule does not apply, its outputs are unproven, and so is all
//! that is computed from them. Subgraphs and functions have no rule.
//!
//! [`sym_int`] and [`sym_tensor`] hold what is known of a size and of a tensor. The rules are in
//! [`shape_ops`], [`layout_ops`] and [`compute_ops`], as methods of [`NodeContext`].

mod compute_ops;
mod layout_ops;
mod node_context;
mod shape_ops;
mod sym_int;
mod sym_tensor;

use std::{
    collections::{HashMap, HashSet},
    ops::RangeInclusive,
};

use self::{
    node_context::NodeContext,
    sym_int::{SymInt, SymbolTable},
    sym_tensor::SymTensor,
};
use super::schema::{DimensionProto, GraphProto, ModelProto};

/// The rules follow the operators' definitions in these versions of the standard operator set.
const OPSETS: RangeInclusive<i64> = 7..=28;
/// A tensor with more dimensions is left unproven.
const MAX_RANK: usize = 32;

/// Returns the outputs whose first dimension is the batch, and in which each row is what the same
/// row of the inputs would give alone.
pub fn independent_outputs<'a>(model: &ModelProto, graph: &'a GraphProto) -> HashSet<&'a str> {
    let mut symbols = SymbolTable::default();
    let mut proven = initial_tensors(graph, &mut symbols);
    let opset = model.opset().filter(|opset| OPSETS.contains(opset));
    let functions = model.local_functions();
    for node in graph.node.iter().filter(|node| !functions.is_called_by(node)) {
        // An input that is left out is `Some(None)`. An unproven input is `None`, and skips the node.
        let look_up = |name: &String| match name.as_str() {
            "" => Some(None),
            name => proven.get(name).map(Some),
        };
        let Some(inputs) = node.input.iter().map(look_up).collect() else { continue };
        let mut context = NodeContext { node, opset, inputs, symbols: &mut symbols };
        if let Some(outputs) = infer_outputs(&mut context) {
            proven.extend(node.output.iter().map(String::as_str).zip(outputs));
        }
    }
    let is_batch_first = |name: &&str| {
        proven.get(name).is_some_and(|tensor| tensor.dims.first() == Some(&SymInt::batch()))
    };
    graph.output.iter().map(|output| output.name.as_str()).filter(is_batch_first).collect()
}

/// Returns the tensors that the proof starts from: the initializers, and the inputs whose first
/// dimension is dynamic.
fn initial_tensors<'a>(
    graph: &'a GraphProto,
    symbols: &mut SymbolTable,
) -> HashMap<&'a str, SymTensor> {
    let constants = graph.initializer.iter();
    let mut tensors: HashMap<_, _> =
        constants.map(|tensor| (tensor.name.as_str(), SymTensor::constant(tensor))).collect();
    for input in &graph.input {
        let Some([first, rest @ ..]) = input.dims() else { continue };
        if first.size().is_some() {
            continue;
        }
        // No engine checks that two dimensions with the same name are equal, so names are ignored
        // and each dynamic dimension gets a symbol of its own.
        let to_size = |dim: &DimensionProto| match dim.size() {
            Some(size) => SymInt::known(size),
            None => symbols.fresh(),
        };
        let mut dims = vec![SymInt::batch()];
        dims.extend(rest.iter().map(to_size));
        tensors.entry(&input.name).or_insert(SymTensor::new(dims));
    }
    tensors
}

/// Applies the rule for a node's operator, and then the conditions that all rules share. Returns
/// `None` if the node's outputs are unproven.
fn infer_outputs(context: &mut NodeContext<'_>) -> Option<Vec<SymTensor>> {
    let node = context.node;
    let outputs = if node.domain == "ai.onnx.ml" {
        context.infer_classical_ml_op()?
    } else if !node.is_standard() || context.opset.is_none() {
        return None;
    } else if let Some(output) = context.infer_shape_op() {
        return is_well_formed(&output).then(|| vec![output]);
    } else {
        context.infer_layout_op().or_else(|| context.infer_compute_op())?
    };

    // These operators read their later inputs as sizes. Any other input is data, and an answer that
    // is computed from the batch size changes when requests are batched.
    let data_input_count = match node.op_type.as_str() {
        "Expand" | "Reshape" | "Resize" | "Tile" => 1,
        _ => usize::MAX,
    };
    let mut data_inputs = context.inputs.iter().take(data_input_count).flatten();
    if data_inputs.any(|input| input.holds_batch_size()) {
        return None;
    }

    // An output that is computed from rows but has no batch axis has mixed them.
    let reads_rows = context.present_inputs().any(|input| input.batch_axis().is_some());
    let is_sound = |output: &SymTensor| {
        is_well_formed(output) && (!reads_rows || output.batch_axis().is_some())
    };
    outputs.iter().all(is_sound).then_some(outputs)
}

/// Whether the proof can go on with this tensor. It cannot if the shape holds the batch twice, as
/// the products of all pairs of rows do.
fn is_well_formed(tensor: &SymTensor) -> bool {
    tensor.rank() <= MAX_RANK
        && tensor.dims.iter().map(SymInt::batch_power).sum::<usize>() <= 1
        && !tensor.dims.iter().any(SymInt::is_negative)
}
