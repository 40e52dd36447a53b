//! Checks at each run, for operators on which rten agrees with ONNX Runtime only for some values.
//!
//! A guard computes 1 if its condition holds and 0 if not. The shape of the node's first input is
//! multiplied by 1 divided by that, so the run fails at the division before the node can see such values.

use std::collections::HashMap;

use despina_tensor::DataType::{self, Bool, Fp32, Int32, Int64};

use super::{FIX, builder::Builder, sizes, types::Typed};
use crate::{
    graph::schema::{AttributeProto, FLOAT, NodeProto},
    limits::{self, Limits},
};

/// A little under 2^31, since the comparison is made in floats, which round.
const MAX_INTEGER: f32 = 2.1e9;
/// For the sum of a tensor's magnitudes.
const MAX_MODERATE: f32 = 1e18;
/// An element takes four bytes, and a run holds several tensors and a copy of each output.
const WORKING_BYTES_PER_ELEMENT: usize = 16;

#[derive(Clone, Copy, PartialEq)]
pub enum Guard {
    /// No input holds NaN.
    NoNan,
    /// The first input holds no NaN, no infinity and no number whose square may overflow.
    Moderate,
    /// The first input has elements.
    NotEmpty,
    /// The second input has elements.
    SecondNotEmpty,
    /// The first input does not have exactly one element.
    NotSingle,
    /// An integer result fits in rten's 32 bits.
    Fits,
    /// A `Pad` that is not with a constant adds less than an axis holds, and removes nothing.
    ShortPads,
}

/// The message for a request that is refused, by the name of the node that fails.
pub type Refusals = HashMap<String, String>;

/// Puts the node's guards in front of it.
pub fn add(builder: &mut Builder, node: &mut NodeProto, typed: &Typed, refusals: &mut Refusals) {
    for guard in &typed.entry.guards {
        for holds in guard.conditions(builder, node, typed) {
            let what = format!("{} {}", node.op_type, guard.breach());
            let message = format!("the built-in rten cannot compute {what} exactly; {FIX}");
            refusals.insert(require(builder, node, &holds), message);
        }
    }
}

/// Keeps the node from making a result that is too large. It must come before the other guards,
/// some of which compute that result too.
pub fn bound_size(
    builder: &mut Builder,
    node: &mut NodeProto,
    limits: &Limits,
    refusals: &mut Refusals,
) {
    let Some(size) = sizes::result_size(builder, node) else { return };
    let most = (limits.working_bytes / WORKING_BYTES_PER_ELEMENT).min(MAX_INTEGER as usize);
    let limit = builder.float(most as f32);
    let holds = builder.add("LessOrEqual", &[&size, &limit]);
    let message = format!(
        "{} would make a tensor of more than {most} elements; ask for less, or raise {}",
        node.op_type,
        limits::flag(limits::WORKING_BYTES_KEY)
    );
    refusals.insert(require(builder, node, &holds), message);
}

/// Gives the name of the added node that fails unless the condition holds.
fn require(builder: &mut Builder, node: &mut NodeProto, holds: &str) -> String {
    // A scalar's shape has nothing to divide, so the division is of a number of its own.
    let one = builder.integer(1);
    let checked_one = builder.add("Div", &[&one, holds]);
    let division = builder.nodes.last().expect("a node was just added").name.clone();
    let shape = builder.shape(&node.input[0]);
    let shape = builder.add("Mul", &[&shape, &checked_one]);
    node.input[0] = builder.reshape(&node.input[0], &shape);
    division
}

impl Guard {
    pub fn named(name: &str) -> Option<Self> {
        Some(match name {
            "no-nan" => Self::NoNan,
            "moderate" => Self::Moderate,
            "not-empty" => Self::NotEmpty,
            "second-not-empty" => Self::SecondNotEmpty,
            "not-single" => Self::NotSingle,
            "fits" => Self::Fits,
            "short-pads" => Self::ShortPads,
            _ => return None,
        })
    }

    fn breach(self) -> &'static str {
        match self {
            Self::NoNan => "of NaN",
            Self::Moderate => "of NaN or of numbers as large as these",
            Self::NotEmpty | Self::SecondNotEmpty => "of an empty tensor",
            Self::NotSingle => "of a single element",
            Self::Fits => "with a result that may not fit in 32 bits",
            Self::ShortPads => "with pads that are negative or as long as their axis",
        }
    }

    /// Each is a scalar.
    fn conditions(self, builder: &mut Builder, node: &NodeProto, typed: &Typed) -> Vec<String> {
        let inputs = node.input.iter().zip(&typed.inputs);
        let floats = inputs.filter(|(_, given)| **given == Some(Fp32)).map(|(name, _)| name);
        match self {
            Self::NoNan => floats.map(|input| has_no_nan(builder, input)).collect(),
            Self::Moderate => {
                let sum = builder.reduce("ReduceL1", &node.input[0]);
                vec![is_below(builder, &sum, MAX_MODERATE)]
            }
            Self::NotEmpty => vec![has_elements(builder, &node.input[0])],
            Self::SecondNotEmpty => match builder.constant(node, 1) {
                Some(weights) if !weights.dims.contains(&0) => Vec::new(),
                _ => vec![has_elements(builder, &node.input[1])],
            },
            Self::NotSingle => {
                let count = builder.add("Size", &[&node.input[0]]);
                let one = builder.integer(1);
                let is_single = builder.add("Equal", &[&count, &one]);
                vec![builder.add("Not", &[&is_single])]
            }
            Self::Fits => {
                let results = in_floats(builder, node, typed);
                results.iter().map(|result| is_below(builder, result, MAX_INTEGER)).collect()
            }
            Self::ShortPads => Vec::from_iter(has_short_pads(builder, node)),
        }
    }
}

fn has_no_nan(builder: &mut Builder, input: &str) -> String {
    let sum = builder.reduce("ReduceL1", input);
    builder.add("Equal", &[&sum, &sum])
}

/// NaN is below nothing.
fn is_below(builder: &mut Builder, input: &str, limit: f32) -> String {
    let magnitudes = builder.add("Abs", &[input]);
    let largest = builder.reduce("ReduceMax", &magnitudes);
    let limit = builder.float(limit);
    builder.add("Less", &[&largest, &limit])
}

fn has_elements(builder: &mut Builder, input: &str) -> String {
    let count = builder.add("Size", &[input]);
    let zero = builder.integer(0);
    builder.add("Greater", &[&count, &zero])
}

fn has_short_pads(builder: &mut Builder, node: &NodeProto) -> Option<String> {
    node.attribute("mode").filter(|mode| mode.s != "constant")?;
    let pads = match node.attribute("pads") {
        Some(pads) => builder.integers(&pads.ints),
        None => node.given(1)?.to_owned(),
    };
    let shape = builder.shape(&node.input[0]);
    let limits = builder.add_with("Concat", &[&shape, &shape], [AttributeProto::int("axis", 0)]);
    let zero = builder.integer(0);
    let is_short = builder.add("Less", &[&pads, &limits]);
    let adds = builder.add("GreaterOrEqual", &[&pads, &zero]);
    let both = builder.add("And", &[&is_short, &adds]);
    Some(builder.reduce("ReduceMin", &both))
}

/// Bounds on the integers that the node computes, as floats, which do not wrap around.
fn in_floats(builder: &mut Builder, node: &NodeProto, typed: &Typed) -> Vec<String> {
    let is_integer = |data_type: DataType| [Int32, Int64].contains(&data_type);
    let operator = node.op_type.as_str();
    if ["Cast", "CastLike"].contains(&operator) {
        let narrows = typed.inputs[0] == Some(Fp32) && ![Fp32, Bool].contains(&typed.output);
        return Vec::from_iter(narrows.then(|| node.input[0].clone()));
    }
    if !is_integer(typed.output) {
        return Vec::new();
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
    let inputs = Vec::from_iter(inputs.iter().map(String::as_str));
    vec![match operator {
        // It counts one step beyond its limit.
        "Range" => builder.add("Add", &inputs[1..]),
        // Only the lowest integer has no opposite, and it cannot be divided by -1.
        "Abs" | "Div" | "Mod" | "Neg" => inputs[0].to_owned(),
        // No partial sum or product can be larger than these.
        "CumSum" => builder.reduce("ReduceL1", inputs[0]),
        "ReduceProd" => {
            let magnitudes = builder.add("Abs", &inputs[..1]);
            let one = builder.float(1.0);
            let factors = builder.add("Max", &[&magnitudes, &one]);
            let inputs = [&[factors.as_str()], &inputs[1..]].concat();
            builder.add_with(operator, &inputs, node.attribute.clone())
        }
        "ReduceSum" => builder.add_with("ReduceL1", &inputs, node.attribute.clone()),
        _ => builder.add(operator, &inputs),
    }]
}
