//! Adds nodes to a graph that fail a run where rten would give a wrong answer or run out of memory.
//!
//! For some operators, rten agrees with ONNX Runtime only on some values. ONNX has no operator that
//! asserts, so a guard is built from an integer division, which rten refuses if the divisor is 0. For
//! `y = Relu(x)`, on which the engines differ if `x` holds NaN, the graph becomes:
//!
//! ```text
//! sum   = ReduceL1(x)
//! holds = Equal(sum, sum)                    0 if x holds NaN, and otherwise 1
//! one   = Div(1, holds)                      fails the run if the condition does not hold
//! same  = Reshape(x, Mul(Shape(x), one))     equals x, but has to wait for the division
//! y     = Relu(same)
//! ```
//!
//! rten's error names the `Div` that failed, and [`RefusalMessages`] maps that name to an explanation.

use std::collections::HashMap;

use despina_tensor::DataType::{Bool, Fp32, Int32, Int64};

use super::{
    builder::GraphBuilder, errors::INSTALL_ADVICE, precondition::Precondition, sizes,
    types::NodeTypes,
};
use crate::{
    graph::schema::{AttributeProto, FLOAT, NodeProto},
    limits::{self, MemoryLimits},
};

/// The bound on integers. It is a little under 2^31, since it is compared in floats, which round.
const MAX_INTEGER: f32 = 2.1e9;
/// The bound on the sum of a tensor's magnitudes, for [`Precondition::Moderate`].
const MAX_MODERATE: f32 = 1e18;
/// An element takes four bytes, and a run holds several tensors and a copy of each output.
const WORKING_BYTES_PER_ELEMENT: usize = 16;

/// The error message for each guard, by the name of the node at which that guard fails.
pub type RefusalMessages = HashMap<String, String>;

/// Adds a guard for each precondition that the allowlist states for the node.
pub fn guard_preconditions(
    builder: &mut GraphBuilder,
    node: &mut NodeProto,
    types: &NodeTypes,
    refusals: &mut RefusalMessages,
) {
    for &precondition in &types.entry.preconditions {
        for holds in conditions(precondition, builder, node, types) {
            let what = format!("{} {}", node.op_type, precondition.describe_violation());
            let message =
                format!("the built-in rten cannot compute {what} exactly; {INSTALL_ADVICE}");
            refusals.insert(add_assertion(builder, node, &holds), message);
        }
    }
}

/// Adds a guard that keeps the node from making a result that is too large, if it could.
///
/// Call it before [`guard_preconditions`], since some of those guards compute the same result.
pub fn guard_result_size(
    builder: &mut GraphBuilder,
    node: &mut NodeProto,
    limits: &MemoryLimits,
    refusals: &mut RefusalMessages,
) {
    let Some(size) = sizes::result_size(builder, node) else { return };
    let max_elements = (limits.working_bytes / WORKING_BYTES_PER_ELEMENT).min(MAX_INTEGER as usize);
    let limit = builder.float(max_elements as f32);
    let holds = builder.add("LessOrEqual", &[&size, &limit]);
    let message = format!(
        "{} would make a tensor of more than {max_elements} elements; ask for less, or raise {}",
        node.op_type,
        limits::backend_flag(limits::WORKING_BYTES_KEY)
    );
    refusals.insert(add_assertion(builder, node, &holds), message);
}

/// Makes `node` wait for a division by the scalar `holds`, and returns the name of that division.
fn add_assertion(builder: &mut GraphBuilder, node: &mut NodeProto, holds: &str) -> String {
    // Dividing the shape itself would not fail for a scalar, whose shape has no elements.
    let one = builder.integer(1);
    let checked_one = builder.add("Div", &[&one, holds]);
    let division = builder.nodes.last().expect("a node was just added").name.clone();
    let shape = builder.shape(&node.input[0]);
    let shape = builder.add("Mul", &[&shape, &checked_one]);
    node.input[0] = builder.reshape(&node.input[0], &shape);
    division
}

/// Adds the nodes that evaluate a precondition. Returns the names of the scalars that are all 1 if it
/// holds, of which there are none if it always holds for this node.
fn conditions(
    precondition: Precondition,
    builder: &mut GraphBuilder,
    node: &NodeProto,
    types: &NodeTypes,
) -> Vec<String> {
    match precondition {
        Precondition::NoNan => {
            let inputs = node.input.iter().zip(&types.inputs);
            let float_inputs = inputs.filter(|(_, data_type)| **data_type == Some(Fp32));
            float_inputs.map(|(input, _)| has_no_nan(builder, input)).collect()
        }
        Precondition::Moderate => {
            let sum = builder.reduce_all("ReduceL1", &node.input[0]);
            vec![is_below(builder, &sum, MAX_MODERATE)]
        }
        Precondition::NotEmpty => vec![has_elements(builder, &node.input[0])],
        Precondition::SecondNotEmpty => match builder.constant_input(node, 1) {
            Some(weights) if !weights.dims.contains(&0) => Vec::new(),
            _ => vec![has_elements(builder, &node.input[1])],
        },
        Precondition::NotSingle => {
            let count = builder.add("Size", &[&node.input[0]]);
            let one = builder.integer(1);
            let is_single = builder.add("Equal", &[&count, &one]);
            vec![builder.add("Not", &[&is_single])]
        }
        Precondition::FitsInt32 => match integer_bound(builder, node, types) {
            Some(bound) => vec![is_below(builder, &bound, MAX_INTEGER)],
            None => Vec::new(),
        },
        Precondition::ShortPads => has_short_pads(builder, node).into_iter().collect(),
    }
}

/// A sum of magnitudes is NaN only if one of them is, and only NaN differs from itself.
fn has_no_nan(builder: &mut GraphBuilder, input: &str) -> String {
    let sum = builder.reduce_all("ReduceL1", input);
    builder.add("Equal", &[&sum, &sum])
}

/// Tests that the largest magnitude is below `limit`, which NaN is not.
fn is_below(builder: &mut GraphBuilder, input: &str, limit: f32) -> String {
    let magnitudes = builder.add("Abs", &[input]);
    let largest = builder.reduce_all("ReduceMax", &magnitudes);
    let limit = builder.float(limit);
    builder.add("Less", &[&largest, &limit])
}

fn has_elements(builder: &mut GraphBuilder, input: &str) -> String {
    let count = builder.add("Size", &[input]);
    let zero = builder.integer(0);
    builder.add("Greater", &[&count, &zero])
}

/// Tests [`Precondition::ShortPads`], or returns `None` if the node needs no such test.
fn has_short_pads(builder: &mut GraphBuilder, node: &NodeProto) -> Option<String> {
    if node.attribute("mode").is_none_or(|mode| mode.s == "constant") {
        return None;
    }
    let pads = match node.attribute("pads") {
        Some(pads) => builder.integers(&pads.ints),
        None => node.input_name(1)?.to_owned(),
    };
    let shape = builder.shape(&node.input[0]);
    let limits = builder.add_with("Concat", &[&shape, &shape], [AttributeProto::int("axis", 0)]);
    let zero = builder.integer(0);
    let is_short = builder.add("Less", &[&pads, &limits]);
    let is_not_negative = builder.add("GreaterOrEqual", &[&pads, &zero]);
    let is_allowed = builder.add("And", &[&is_short, &is_not_negative]);
    Some(builder.reduce_all("ReduceMin", &is_allowed))
}

/// Adds a tensor whose magnitudes bound the integers that the node computes, and returns its name,
/// or `None` if the node cannot overflow. The bound is computed in floats, which do not wrap around.
fn integer_bound(
    builder: &mut GraphBuilder,
    node: &NodeProto,
    types: &NodeTypes,
) -> Option<String> {
    let operator = node.op_type.as_str();
    if node.is_one_of("Cast CastLike") {
        let is_float_to_integer =
            types.inputs[0] == Some(Fp32) && !matches!(types.output, Fp32 | Bool);
        return is_float_to_integer.then(|| node.input[0].clone());
    }
    if !matches!(types.output, Int32 | Int64) {
        return None;
    }
    let operand_count = match operator {
        "Range" => 3,
        "Add" | "Mul" | "Sub" => 2,
        _ => 1,
    };
    let mut inputs = node.input.clone();
    for input in &mut inputs[..operand_count] {
        *input = builder.cast(input, FLOAT);
    }
    let inputs: Vec<_> = inputs.iter().map(String::as_str).collect();
    Some(match operator {
        // A `Range` counts one step beyond its limit.
        "Range" => builder.add("Add", &inputs[1..]),
        // These overflow only on the lowest integer, which has no opposite.
        "Abs" | "Div" | "Mod" | "Neg" => inputs[0].to_owned(),
        // The next three bound every partial sum or product, and not just the final one.
        "CumSum" => builder.reduce_all("ReduceL1", inputs[0]),
        "ReduceProd" => {
            let magnitudes = builder.add("Abs", &inputs[..1]);
            let one = builder.float(1.0);
            let factors = builder.add("Max", &[&magnitudes, &one]);
            let inputs = [&[factors.as_str()], &inputs[1..]].concat();
            builder.add_with(operator, &inputs, node.attribute.clone())
        }
        "ReduceSum" => builder.add_with("ReduceL1", &inputs, node.attribute.clone()),
        _ => builder.add(operator, &inputs),
    })
}
