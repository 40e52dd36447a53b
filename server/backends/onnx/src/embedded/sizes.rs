//! Adds nodes that predict the size of a result, so that a guard can refuse it before it is made.
//!
//! rten aborts the process when it cannot allocate a tensor, and some operators make a huge result
//! from a tiny request. A `ConstantOfShape` of `[100000, 100000]` does, and so does adding a long
//! column to a long row. Only such operators get a bound. Any other result is at most a fixed multiple
//! of the request's size.
//!
//! The functions here build graph nodes, and return the names of their outputs. Sizes are computed in
//! floats, which do not wrap around.

use super::builder::GraphBuilder;
use crate::graph::schema::{AttributeProto, FLOAT, NodeProto};

/// The operators that broadcast their inputs against each other.
const BROADCASTING: &str = "Add And Div Equal Greater GreaterOrEqual Less LessOrEqual Max Mean Min Mod \
    Mul Or Pow Sub Sum Where Xor";

/// Shapes are padded to this rank before they are compared.
const RANK: usize = despina_tensor::Shape::MAX_RANK;

/// Adds a scalar that is about the number of elements in the node's result, or more. Returns `None`
/// if the node needs no bound.
pub fn result_size(builder: &mut GraphBuilder, node: &NodeProto) -> Option<String> {
    let is_variable = |index: usize| {
        node.input_name(index).is_some() && builder.constant_input(node, index).is_none()
    };
    let mut variable_inputs: Vec<_> =
        (0..node.input.len()).filter(|&index| is_variable(index)).collect();
    // A tensor that is combined with itself, as in `x * x`, does not grow.
    variable_inputs.dedup_by_key(|index| &node.input[*index]);
    let input = |index: usize| node.input[index].as_str();
    let axis = |default| node.int_attribute("axis", default);
    // The size is the product of all the elements of these tensors.
    let factors = match node.op_type.as_str() {
        "ConstantOfShape" if is_variable(0) => vec![sizes_from_list(builder, input(0))],
        "Resize" if is_variable(3) => vec![sizes_from_list(builder, input(3))],
        "Expand" if is_variable(1) => {
            let shape = builder.shape(input(0));
            let shapes = [align_shape(builder, &shape), align_shape(builder, input(1))];
            vec![builder.add("Max", &[&shapes[0], &shapes[1]])]
        }
        "Tile" if is_variable(1) => {
            vec![sizes_of_tensor(builder, input(0)), sizes_from_list(builder, input(1))]
        }
        "OneHot" if is_variable(1) => {
            vec![sizes_of_tensor(builder, input(0)), sizes_from_list(builder, input(1))]
        }
        "Pad" if is_variable(1) => vec![padded_shape(builder, input(0), input(1))],
        "Range" if !variable_inputs.is_empty() => vec![range_length(builder, node)],
        "Gather" if is_variable(0) && is_variable(1) => {
            vec![slice_size(builder, input(0), axis(0)), sizes_of_tensor(builder, input(1))]
        }
        // rten allocates the result before it compares `k` with the axis.
        "TopK" if is_variable(1) => {
            vec![slice_size(builder, input(0), axis(-1)), sizes_from_list(builder, input(1))]
        }
        "Gemm" if is_variable(0) && is_variable(1) => {
            let is_set = |flag| node.int_attribute(flag, 0) != 0;
            let row_axis = if is_set("transA") { 1 } else { 0 };
            let column_axis = if is_set("transB") { 0 } else { 1 };
            let left = sizes_of_tensor(builder, input(0));
            let right = sizes_of_tensor(builder, input(1));
            let rows = list_element(builder, &left, row_axis);
            let columns = list_element(builder, &right, column_axis);
            vec![rows, columns]
        }
        "MatMul" if is_variable(0) && is_variable(1) => {
            let left = shape_without_axis(builder, input(0), RANK - 1);
            let right = shape_without_axis(builder, input(1), RANK - 2);
            vec![builder.add("Max", &[&left, &right])]
        }
        _ if node.is_one_of(BROADCASTING) && variable_inputs.len() > 1 => {
            let mut shapes = Vec::new();
            for &index in &variable_inputs {
                let shape = builder.shape(input(index));
                shapes.push(align_shape(builder, &shape));
            }
            let shapes: Vec<_> = shapes.iter().map(String::as_str).collect();
            vec![builder.add("Max", &shapes)]
        }
        _ => return None,
    };
    let products: Vec<_> =
        factors.iter().map(|factor| builder.reduce_all("ReduceProd", factor)).collect();
    products.into_iter().reduce(|left, right| builder.add("Mul", &[&left, &right]))
}

/// Converts a list of integers to their magnitudes as floats. Each counts as at least 1, so that an
/// empty result cannot hide a huge dimension.
fn sizes_from_list(builder: &mut GraphBuilder, integers: &str) -> String {
    let floats = builder.cast(integers, FLOAT);
    let absolute = builder.add("Abs", &[&floats]);
    let one = builder.float(1.0);
    builder.add("Max", &[&absolute, &one])
}

/// Adds a tensor's shape, converted as [`sizes_from_list`] does.
fn sizes_of_tensor(builder: &mut GraphBuilder, tensor: &str) -> String {
    let shape = builder.shape(tensor);
    sizes_from_list(builder, &shape)
}

fn list_element(builder: &mut GraphBuilder, list: &str, index: i64) -> String {
    let index = builder.integer(index);
    builder.add("Gather", &[list, &index])
}

/// Adds the number of elements that a tensor has at each index along one axis.
fn slice_size(builder: &mut GraphBuilder, tensor: &str, axis: i64) -> String {
    let sizes = sizes_of_tensor(builder, tensor);
    let whole = builder.reduce_all("ReduceProd", &sizes);
    let length = list_element(builder, &sizes, axis);
    builder.add("Div", &[&whole, &length])
}

/// Pads a shape to [`RANK`] dimensions with ones in front, as broadcasting does.
fn align_shape(builder: &mut GraphBuilder, shape: &str) -> String {
    let ones = builder.integers(&[1; RANK]);
    let longer = builder.add_with("Concat", &[&ones, shape], [AttributeProto::int("axis", 0)]);
    let start = builder.integers(&[-(RANK as i64)]);
    let end = builder.integers(&[i32::MAX.into()]);
    let last = builder.add("Slice", &[&longer, &start, &end]);
    sizes_from_list(builder, &last)
}

/// Adds a tensor's aligned shape, with 1 at `axis`, which a matrix product sums over.
fn shape_without_axis(builder: &mut GraphBuilder, tensor: &str, axis: usize) -> String {
    let shape = builder.shape(tensor);
    let mut caps = [i32::MAX.into(); RANK];
    caps[axis] = 1;
    let caps = builder.integers(&caps);
    let caps = builder.cast(&caps, FLOAT);
    let sizes = align_shape(builder, &shape);
    builder.add("Min", &[&sizes, &caps])
}

/// Adds the shape that a tensor has after a `Pad`.
fn padded_shape(builder: &mut GraphBuilder, tensor: &str, pads: &str) -> String {
    let rank = builder.rank(tensor);
    let end = builder.integers(&[i32::MAX.into()]);
    let pads = builder.cast(pads, FLOAT);
    let before = builder.take_first(&pads, &rank);
    let after = builder.add("Slice", &[&pads, &rank, &end]);
    let shape = builder.shape(tensor);
    let shape = builder.cast(&shape, FLOAT);
    let sum = builder.add("Sum", &[&shape, &before, &after]);
    sizes_from_list(builder, &sum)
}

/// Adds the number of steps that a `Range` takes, which is 0 if it leads away from its limit.
fn range_length(builder: &mut GraphBuilder, range: &NodeProto) -> String {
    let [start, limit, delta] = [0, 1, 2].map(|index| builder.cast(&range.input[index], FLOAT));
    let span = builder.add("Sub", &[&limit, &start]);
    let steps = builder.add("Div", &[&span, &delta]);
    let zero = builder.float(0.0);
    // A step of 0 passes this guard, since rten refuses it with a message of its own.
    let is_zero_step = builder.add("Equal", &[&delta, &zero]);
    let steps = builder.add("Where", &[&is_zero_step, &zero, &steps]);
    builder.add("Max", &[&steps, &zero])
}
