//! A check of a request's inputs, for a fault that no node in the graph could guard against.
//!
//! `SkipLayerNormalization` divides by zero if only one of its two addends has an empty batch. ONNX
//! Runtime makes that node itself, from an `Add` and a layer normalisation, trusting dimensions of
//! one name to be equal. A guard between them would prevent the fusion.

use std::collections::HashMap;

use despina_core::Named;
use despina_tensor::{Error, Result};

use crate::graph::{
    flow::uses_any,
    schema::{GraphProto, ModelProto},
};

const FUSED: &str = "SkipLayerNormalization SkipSimplifiedLayerNormalization";
/// Older graphs spell a layer normalisation with `ReduceMean`.
const FUSIBLE: &str = "LayerNormalization RMSNormalization ReduceMean SimplifiedLayerNormalization";

/// By input, the name of its first dimension. It is empty for a graph that is not at risk.
#[derive(Default)]
pub struct BatchNames(HashMap<String, String>);

impl BatchNames {
    pub fn new(model: &ModelProto, graph: &GraphProto) -> Self {
        let uses = |operators| uses_any(model, graph, operators);
        let is_fused = uses(FUSED);
        if !is_fused && !uses(FUSIBLE) {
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
