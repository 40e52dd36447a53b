//! A check of a request's inputs, for one fault that a guard node cannot prevent.
//!
//! `SkipLayerNormalization` divides by zero if only one of its two addends has an empty batch. The
//! model's file need not contain that operator: ONNX Runtime fuses it from an `Add` and a layer
//! normalisation, and trusts that dimensions with the same name are equal. A guard between the two
//! nodes would prevent the fusion.
//!
//! So if a graph has or may get such a node, each request is checked instead. Where two inputs have
//! the same name for their first dimension, either both or neither must be empty along it.

use std::collections::{HashMap, HashSet};

use despina_core::NamedTensor;
use despina_tensor::{Error, Result};

use super::facts::FactScope;
use crate::graph::{
    flow::uses_any,
    schema::{GraphProto, LocalFunctions, ModelProto, NodeProto},
};

const FUSED: &str = "SkipLayerNormalization SkipSimplifiedLayerNormalization";
const NORMALIZATIONS: &str = "LayerNormalization RMSNormalization SimplifiedLayerNormalization";
/// The operators that an optimiser may remove from between a sum and its normalisation.
const REMOVABLE: &str = "Cast CastLike Dropout Expand Identity Slice";

/// The check for one model. It passes every request if the model is not at risk.
#[derive(Default)]
pub struct EmptyBatchCheck {
    /// The symbolic name of each input's first dimension, by the input's name.
    batch_dim_names: HashMap<String, String>,
}

impl EmptyBatchCheck {
    pub fn new(model: &ModelProto, graph: &GraphProto) -> Self {
        let is_fused = uses_any(model, graph, FUSED);
        if !is_fused && !may_fuse(model, graph) {
            return Self::default();
        }
        let mut batch_dim_names = HashMap::new();
        for input in &graph.input {
            let Some([first, ..]) = input.dims() else { continue };
            // A node that is fused already does not depend on names. So in that case the dimensions
            // that have no name count as sharing one.
            if first.size().is_none() && (is_fused || !first.dim_param.is_empty()) {
                batch_dim_names.insert(input.name.clone(), first.dim_param.clone());
            }
        }
        Self { batch_dim_names }
    }

    /// Refuses inputs that share their first dimension, if it is 0 in some and not in others.
    pub fn check(&self, inputs: &[NamedTensor]) -> Result<()> {
        let row_count = |input: &NamedTensor| input.tensor.shape().first().copied();
        let dim_name = |input: &NamedTensor| self.batch_dim_names.get(input.name.as_str());
        let mut empty_input_by_dim = HashMap::new();
        for input in inputs.iter().filter(|input| row_count(input) == Some(0)) {
            if let Some(dim) = dim_name(input) {
                empty_input_by_dim.insert(dim, &input.name);
            }
        }
        if empty_input_by_dim.is_empty() {
            return Ok(());
        }
        for input in inputs.iter().filter(|input| row_count(input) > Some(0)) {
            if let Some(empty) = dim_name(input).and_then(|dim| empty_input_by_dim.get(dim)) {
                let NamedTensor { name, tensor } = input;
                return Err(Error::invalid(format!(
                    "input '{empty}' has an empty batch, but input '{name}' has shape {}; give both the same first dimension",
                    tensor.shape()
                )));
            }
        }
        Ok(())
    }
}

/// Whether the model may normalise a sum of two values that are not constant.
fn may_fuse(model: &ModelProto, graph: &GraphProto) -> bool {
    let functions = &model.local_functions();
    let new_search = || FusionSearch { functions, sums: HashSet::new(), squares: HashSet::new() };
    if new_search().finds_pattern(&graph.node, FactScope::of_graph(graph, None)) {
        return true;
    }
    model.functions.iter().any(|function| {
        // A function is inlined, so any value that it reads and does not compute may be a sum.
        let mut search = new_search();
        search.sums.extend(function.node.iter().flat_map(|node| &node.input));
        for output in function.node.iter().flat_map(|node| &node.output) {
            search.sums.remove(output);
        }
        search.finds_pattern(&function.node, FactScope::default())
    })
}

/// Follows sums through a graph, in search of one that is normalised.
struct FusionSearch<'a> {
    functions: &'a LocalFunctions<'a>,
    /// The values that may be a sum of two non-constants, perhaps with a bias added or the mean
    /// subtracted.
    sums: HashSet<&'a String>,
    /// The squares of those sums. Older graphs write a normalisation out as several nodes, among
    /// which is the `ReduceMean` of such a square.
    squares: HashSet<&'a String>,
}

impl<'a> FusionSearch<'a> {
    /// Whether one of the nodes, or a node of their subgraphs, may normalise a sum.
    fn finds_pattern<'s>(&mut self, nodes: &'a [NodeProto], mut scope: FactScope<'s>) -> bool
    where
        'a: 's,
    {
        for node in nodes {
            for subgraph in node.subgraphs() {
                if self.finds_pattern(&subgraph.node, FactScope::of_graph(subgraph, Some(&scope))) {
                    return true;
                }
            }
            let first = node.input.first();
            let first_is_sum = first.is_some_and(|name| self.sums.contains(name));
            let first_is_square = first.is_some_and(|name| self.squares.contains(name));
            let any_is_sum = node.input.iter().any(|name| self.sums.contains(name));
            let is_variable = |index| !scope.input_facts(node, index).is_constant;
            let both_vary = || is_variable(0) && is_variable(1);
            match node.op_type.as_str() {
                // A function or a branch may be inlined, and what it returns is not visible here.
                _ if self.functions.is_called_by(node) => self.sums.extend(&node.output),
                "If" => self.sums.extend(&node.output),
                _ if first_is_sum && node.is_one_of(NORMALIZATIONS) => return true,
                "ReduceMean" if first_is_square => return true,
                "Pow" if first_is_sum => self.squares.extend(&node.output),
                "Mul" if first_is_sum && first == node.input.last() => {
                    self.squares.extend(&node.output)
                }
                "Add" if any_is_sum || both_vary() => self.sums.extend(&node.output),
                "Sub" if first_is_sum => self.sums.extend(&node.output),
                // An optimiser also removes a multiplication or a division by a constant 1.
                "Div" | "Mul" if any_is_sum && !both_vary() => self.sums.extend(&node.output),
                _ if first_is_sum && node.is_one_of(REMOVABLE) => self.sums.extend(&node.output),
                _ if first_is_square && node.is_one_of(REMOVABLE) => {
                    self.squares.extend(&node.output)
                }
                _ => {}
            }
            scope.infer_outputs(node);
        }
        false
    }
}
