//! A check of a request's inputs, for a fault that no node in the graph could guard against.
//!
//! `SkipLayerNormalization` divides by zero if only one of its two addends has an empty batch. ONNX
//! Runtime makes that node itself, from an `Add` and a layer normalisation, trusting dimensions of
//! one name to be equal. A guard between them would prevent the fusion.

use std::collections::{HashMap, HashSet};

use despina_core::Named;
use despina_tensor::{Error, Result};

use super::facts::Scope;
use crate::graph::{
    flow::{is_among, uses_any},
    schema::{Functions, GraphProto, ModelProto, NodeProto},
};

const FUSED: &str = "SkipLayerNormalization SkipSimplifiedLayerNormalization";
const NORMALIZATIONS: &str = "LayerNormalization RMSNormalization SimplifiedLayerNormalization";
/// An optimiser may remove one of these from between a sum and its normalisation.
const REMOVABLE: &str = "Cast CastLike Dropout Expand Identity Slice";

/// By input, the name of its first dimension. It is empty for a graph that is not at risk.
#[derive(Default)]
pub struct BatchNames(HashMap<String, String>);

impl BatchNames {
    pub fn new(model: &ModelProto, graph: &GraphProto) -> Self {
        let is_fused = uses_any(model, graph, FUSED);
        if !is_fused && !may_fuse(model, graph) {
            return Self::default();
        }
        let names = graph.input.iter().filter_map(|input| {
            let first = input.tensor()?.shape.as_ref()?.dim.first()?;
            // A node that is fused already does not depend on names, so those without one count as equal.
            let counts = first.size().is_none() && (is_fused || !first.dim_param.is_empty());
            counts.then(|| (input.name.clone(), first.dim_param.clone()))
        });
        Self(names.collect())
    }

    /// Refuses inputs that share a first dimension, if it is 0 in some and not in others.
    pub fn check(&self, inputs: &[Named]) -> Result<()> {
        let rows = |input: &Named| input.tensor.shape().first().copied();
        let mut empty = HashMap::new();
        for input in inputs.iter().filter(|input| rows(input) == Some(0)) {
            empty.extend(self.0.get(input.name.as_str()).map(|batch| (batch, &input.name)));
        }
        if empty.is_empty() {
            return Ok(());
        }
        let mut filled = inputs.iter().filter(|input| rows(input) > Some(0));
        match filled.find_map(|it| Some((it, empty.get(self.0.get(it.name.as_str())?)?))) {
            None => Ok(()),
            Some((Named { name, tensor }, empty)) => Err(Error::invalid(format!(
                "input '{empty}' has an empty batch, but input '{name}' has shape {}; give both the same first dimension",
                tensor.shape()
            ))),
        }
    }
}

/// Whether the model normalises a sum of two values that are not constant.
fn may_fuse(model: &ModelProto, graph: &GraphProto) -> bool {
    let functions = &model.functions();
    let search = || Search { functions, sums: HashSet::new(), squares: HashSet::new() };
    search().finds(&graph.node, Scope::of_graph(graph, None))
        || model.functions.iter().any(|function| {
            // A function is inlined, so any value that it is given may be a sum.
            let mut search = search();
            search.sums.extend(function.node.iter().flat_map(|node| &node.input));
            for output in function.node.iter().flat_map(|node| &node.output) {
                search.sums.remove(output);
            }
            search.finds(&function.node, Scope::default())
        })
}

struct Search<'a> {
    functions: &'a Functions<'a>,
    /// The values that may be such a sum, also with a bias added or the mean taken away.
    sums: HashSet<&'a String>,
    /// Their squares. Older graphs spell a normalisation with the `ReduceMean` of one.
    squares: HashSet<&'a String>,
}

impl<'a> Search<'a> {
    fn finds<'s>(&mut self, nodes: &'a [NodeProto], mut scope: Scope<'s>) -> bool
    where
        'a: 's,
    {
        for node in nodes {
            let is_inside =
                |it: &'a GraphProto| self.finds(&it.node, Scope::of_graph(it, Some(&scope)));
            if node.subgraphs().any(is_inside) {
                return true;
            }
            let first = node.input.first();
            let takes_sum = first.is_some_and(|it| self.sums.contains(it));
            let takes_square = first.is_some_and(|it| self.squares.contains(it));
            let is_variable = |at| !scope.input(node, at).is_constant;
            let has_sum = node.input.iter().any(|it| self.sums.contains(it));
            match node.op_type.as_str() {
                // What a function or a branch gives is out of sight here, and may be inlined.
                _ if self.functions.has(node) => self.sums.extend(&node.output),
                "If" => self.sums.extend(&node.output),
                _ if takes_sum && is_among(node, NORMALIZATIONS) => return true,
                "ReduceMean" if takes_square => return true,
                "Pow" if takes_sum => self.squares.extend(&node.output),
                "Mul" if takes_sum && first == node.input.last() => {
                    self.squares.extend(&node.output)
                }
                "Add" if has_sum || (is_variable(0) && is_variable(1)) => {
                    self.sums.extend(&node.output)
                }
                "Sub" if takes_sum => self.sums.extend(&node.output),
                // A product with 1 or a quotient by 1 is removed too.
                "Div" | "Mul" if has_sum && !(is_variable(0) && is_variable(1)) => {
                    self.sums.extend(&node.output)
                }
                _ if takes_sum && is_among(node, REMOVABLE) => self.sums.extend(&node.output),
                _ if takes_square && is_among(node, REMOVABLE) => self.squares.extend(&node.output),
                _ => {}
            }
            scope.learn(node);
        }
        false
    }
}
