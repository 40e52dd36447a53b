//! Bounds the results that can be far larger than the request, since rten aborts the process when it
//! cannot allocate one. Any other result is at most a fixed multiple of the request's size.
//!
//! Sizes are computed in floats, which do not wrap around.

use super::builder::Builder;
use crate::graph::{
    flow::is_among,
    schema::{AttributeProto, FLOAT, NodeProto},
};

const BROADCAST: &str = "Add And Div Equal Greater GreaterOrEqual Less LessOrEqual Max Mean Min Mod \
    Mul Or Pow Sub Sum Where Xor";

/// Shapes are brought to this length before they are compared.
const RANK: usize = despina_tensor::Shape::MAX_RANK;

/// A scalar that is about the number of elements in the node's result, or more. `None` if the node
/// needs no bound.
pub fn result_size(builder: &mut Builder, node: &NodeProto) -> Option<String> {
    let varies = |at: usize| node.given(at).is_some() && builder.constant(node, at).is_none();
    let mut varying = Vec::from_iter((0..node.input.len()).filter(|&at| varies(at)));
    varying.dedup_by_key(|at| &node.input[*at]);
    let input = |at: usize| node.input[at].as_str();
    let axis = |default| node.attribute("axis").map_or(default, |axis| axis.i);
    let factors = match node.op_type.as_str() {
        "ConstantOfShape" if varies(0) => vec![magnitudes(builder, input(0))],
        "Resize" if varies(3) => vec![magnitudes(builder, input(3))],
        "Expand" if varies(1) => {
            let shape = builder.shape(input(0));
            let shapes = [aligned(builder, &shape), aligned(builder, input(1))];
            vec![builder.add("Max", &[&shapes[0], &shapes[1]])]
        }
        "Tile" if varies(1) => vec![sizes(builder, input(0)), magnitudes(builder, input(1))],
        "OneHot" if varies(1) => vec![sizes(builder, input(0)), magnitudes(builder, input(1))],
        "Pad" if varies(1) => vec![padded(builder, input(0), input(1))],
        "Range" if !varying.is_empty() => vec![steps(builder, node)],
        "Gather" if varies(0) && varies(1) => {
            vec![slice_size(builder, input(0), axis(0)), sizes(builder, input(1))]
        }
        // rten allocates the result before it compares `k` with the axis.
        "TopK" if varies(1) => {
            vec![slice_size(builder, input(0), axis(-1)), magnitudes(builder, input(1))]
        }
        "Gemm" if varies(0) && varies(1) => {
            let is_set = |name| node.attribute(name).is_some_and(|flag| flag.i != 0);
            let left = sizes(builder, input(0));
            let right = sizes(builder, input(1));
            let rows = element(builder, &left, is_set("transA").into());
            vec![rows, element(builder, &right, (!is_set("transB")).into())]
        }
        "MatMul" if varies(0) && varies(1) => {
            let left = without_axis(builder, input(0), RANK - 1);
            let right = without_axis(builder, input(1), RANK - 2);
            vec![builder.add("Max", &[&left, &right])]
        }
        _ if is_among(node, BROADCAST) && varying.len() > 1 => {
            let shapes = varying.iter().map(|&at| {
                let shape = builder.shape(input(at));
                aligned(builder, &shape)
            });
            let shapes = Vec::from_iter(shapes);
            vec![builder.add("Max", &Vec::from_iter(shapes.iter().map(String::as_str)))]
        }
        _ => return None,
    };
    let products = Vec::from_iter(factors.iter().map(|it| builder.reduce("ReduceProd", it)));
    products.into_iter().reduce(|left, right| builder.add("Mul", &[&left, &right]))
}

/// Each counts as at least 1, so that an empty result cannot hide a huge dimension.
fn magnitudes(builder: &mut Builder, integers: &str) -> String {
    let floats = builder.cast(integers, FLOAT);
    let absolute = builder.add("Abs", &[&floats]);
    let one = builder.float(1.0);
    builder.add("Max", &[&absolute, &one])
}

fn sizes(builder: &mut Builder, tensor: &str) -> String {
    let shape = builder.shape(tensor);
    magnitudes(builder, &shape)
}

fn element(builder: &mut Builder, list: &str, at: i64) -> String {
    let at = builder.integer(at);
    builder.add("Gather", &[list, &at])
}

/// How many elements a tensor has for each place along one axis.
fn slice_size(builder: &mut Builder, tensor: &str, axis: i64) -> String {
    let sizes = sizes(builder, tensor);
    let whole = builder.reduce("ReduceProd", &sizes);
    let length = element(builder, &sizes, axis);
    builder.add("Div", &[&whole, &length])
}

/// A shape with ones in front, as broadcasting has it.
fn aligned(builder: &mut Builder, shape: &str) -> String {
    let ones = builder.integers(&[1; RANK]);
    let longer = builder.add_with("Concat", &[&ones, shape], [AttributeProto::int("axis", 0)]);
    let start = builder.integers(&[-(RANK as i64)]);
    let end = builder.integers(&[i32::MAX.into()]);
    let last = builder.add("Slice", &[&longer, &start, &end]);
    magnitudes(builder, &last)
}

/// A tensor's aligned shape, with 1 for the axis that a product sums over.
fn without_axis(builder: &mut Builder, tensor: &str, axis: usize) -> String {
    let shape = builder.shape(tensor);
    let mut caps = [i32::MAX.into(); RANK];
    caps[axis] = 1;
    let caps = builder.integers(&caps);
    let caps = builder.cast(&caps, FLOAT);
    let sizes = aligned(builder, &shape);
    builder.add("Min", &[&sizes, &caps])
}

fn padded(builder: &mut Builder, tensor: &str, pads: &str) -> String {
    let rank = builder.rank(tensor);
    let end = builder.integers(&[i32::MAX.into()]);
    let pads = builder.cast(pads, FLOAT);
    let before = builder.prefix(&pads, &rank);
    let after = builder.add("Slice", &[&pads, &rank, &end]);
    let shape = builder.shape(tensor);
    let shape = builder.cast(&shape, FLOAT);
    let sum = builder.add("Sum", &[&shape, &before, &after]);
    magnitudes(builder, &sum)
}

/// How many steps a `Range` takes, which is negative for one that leads away from its limit.
fn steps(builder: &mut Builder, range: &NodeProto) -> String {
    let [start, limit, delta] = [0, 1, 2].map(|at| builder.cast(&range.input[at], FLOAT));
    let span = builder.add("Sub", &[&limit, &start]);
    let steps = builder.add("Div", &[&span, &delta]);
    let zero = builder.float(0.0);
    // rten refuses a step of 0 in words of its own.
    let is_still = builder.add("Equal", &[&delta, &zero]);
    let steps = builder.add("Where", &[&is_still, &zero, &steps]);
    builder.add("Max", &[&steps, &zero])
}
