//! A proof that a graph treats the rows of a batch independently, so that requests may be joined.
//!
//! The proof follows the batch from the first dimension of each input through every node. An
//! operator that has no rule here, or whose rule does not apply, leaves its outputs unproven, and so
//! all that is computed from them. Subgraphs and functions have no rule.

mod layers;
mod layout;
mod size;
mod sizes;
mod value;

use std::collections::{HashMap, HashSet};

use self::{
    size::{Size, Symbols},
    value::Value,
};
use super::schema::{GraphProto, ModelProto, NodeProto};

/// The rules follow the operators' definitions in these versions of the standard operator set.
const OPSETS: std::ops::RangeInclusive<i64> = 7..=28;
const MAX_RANK: usize = 32;

/// The outputs whose first dimension is the batch, and each of whose rows is what the same row of
/// the inputs would give alone.
pub fn independent_outputs<'a>(model: &ModelProto, graph: &'a GraphProto) -> HashSet<&'a str> {
    let mut sizes = Sizes::default();
    let mut values = starting_values(graph, &mut sizes.symbols);
    let opset = model.opset().filter(|opset| OPSETS.contains(opset));
    let functions = model.functions();
    for node in graph.node.iter().filter(|node| !functions.has(node)) {
        let input = |name: &String| match name.as_str() {
            "" => Some(None),
            name => values.get(name).map(Some),
        };
        let Some(inputs) = node.input.iter().map(input).collect() else { continue };
        let outputs = Step { node, opset, inputs, sizes: &mut sizes }.outputs();
        values.extend(node.output.iter().map(String::as_str).zip(outputs.into_iter().flatten()));
    }
    let is_proven = |name: &&str| {
        values.get(name).is_some_and(|value| value.dims.first() == Some(&Size::batch()))
    };
    graph.output.iter().map(|output| output.name.as_str()).filter(is_proven).collect()
}

fn starting_values<'a>(graph: &'a GraphProto, symbols: &mut Symbols) -> HashMap<&'a str, Value> {
    let constants = graph.initializer.iter();
    let mut values: HashMap<_, _> =
        constants.map(|tensor| (tensor.name.as_str(), Value::constant(tensor))).collect();
    for input in &graph.input {
        let Some(shape) = input.tensor().and_then(|tensor| tensor.shape.as_ref()) else { continue };
        let Some((first, rest)) = shape.dim.split_first() else { continue };
        if first.size().is_none() {
            // No engine checks that two dimensions of one name are equal, so names count for nothing.
            let rest =
                rest.iter().map(|dim| dim.size().map_or_else(|| symbols.fresh(), Size::known));
            let dims = [Size::batch()].into_iter().chain(rest).collect();
            values.entry(&input.name).or_insert(Value::new(dims));
        }
    }
    values
}

#[derive(Default)]
struct Sizes {
    symbols: Symbols,
    /// What each pair of unknown sizes gives when they are broadcast.
    broadcasts: HashMap<[Size; 2], Size>,
}

/// One node, all of whose inputs are proven. Each rule gives `None` if it does not apply.
struct Step<'a> {
    node: &'a NodeProto,
    opset: Option<i64>,
    /// `None` for an optional input that is left out.
    inputs: Vec<Option<&'a Value>>,
    sizes: &'a mut Sizes,
}

impl<'a> Step<'a> {
    fn outputs(&mut self) -> Option<Vec<Value>> {
        let outputs = if self.node.domain == "ai.onnx.ml" {
            self.classical()?
        } else if !self.node.is_standard() || self.opset.is_none() {
            return None;
        } else if let Some(output) = self.on_sizes() {
            return Some(vec![output]).filter(|outputs| is_well_formed(&outputs[0]));
        } else {
            self.layout().or_else(|| self.layer())?
        };
        // These operators take sizes as their later inputs. To any other, a size would be data.
        let first_size = match self.node.op_type.as_str() {
            "Expand" | "Reshape" | "Resize" | "Tile" => 1,
            _ => usize::MAX,
        };
        let mut data = self.inputs.iter().take(first_size).flatten();
        let has_rows = self.given().any(|input| input.batch_axis().is_some());
        let is_sound =
            |output: &Value| is_well_formed(output) && (!has_rows || output.batch_axis().is_some());
        (!data.any(|input| input.counts_rows()) && outputs.iter().all(is_sound)).then_some(outputs)
    }

    fn input(&self, at: usize) -> Option<&'a Value> {
        self.inputs.get(at).copied().flatten()
    }

    fn given(&self) -> impl Iterator<Item = &'a Value> {
        self.inputs.iter().copied().flatten()
    }

    /// The first input, if all the others are the same for every batch.
    fn data(&self) -> Option<&'a Value> {
        self.input(0).filter(|_| self.given().skip(1).all(Value::is_shared))
    }

    fn integer(&self, name: &str, default: i64) -> i64 {
        self.node.attribute(name).map_or(default, |attribute| attribute.i)
    }

    /// A list that older opsets give as an attribute, and newer ones as an input. It is empty if it
    /// is left out, and `None` if it is not known.
    fn integers(&self, name: &str, at: usize) -> Option<Vec<i64>> {
        match (self.node.attribute(name), self.input(at)) {
            (None, None) => Some(Vec::new()),
            (Some(attribute), None) => Some(attribute.ints.clone()),
            (None, Some(input)) => input.integers(),
            (Some(_), Some(_)) => None,
        }
    }

    fn fresh(&mut self) -> Size {
        self.sizes.symbols.fresh()
    }

    /// The batch may only meet itself, or a dimension of 1.
    fn broadcast(&mut self, left: &[Size], right: &[Size]) -> Option<Vec<Size>> {
        let rank = left.len().max(right.len());
        let aligned = |dims: &[Size], at: usize| {
            (at + dims.len()).checked_sub(rank).map_or(Size::ONE, |at| dims[at].clone())
        };
        let dim = |at| match [aligned(left, at), aligned(right, at)] {
            [left, right] if left == right || right == Size::ONE => Some(left),
            [left, right] if left == Size::ONE => Some(right),
            [left, right] if left.has_batch() || right.has_batch() => None,
            [known, _] | [_, known] if known.value().is_some() => Some(known),
            pair => {
                let Sizes { symbols, broadcasts } = &mut *self.sizes;
                Some(broadcasts.entry(pair).or_insert_with(|| symbols.fresh()).clone())
            }
        };
        (0..rank).map(dim).collect()
    }
}

/// A tensor that holds the batch twice, such as the products of all pairs of rows, is not.
fn is_well_formed(value: &Value) -> bool {
    value.rank() <= MAX_RANK
        && value.dims.iter().map(Size::batch_power).sum::<usize>() <= 1
        && !value.dims.iter().any(Size::is_negative)
}
