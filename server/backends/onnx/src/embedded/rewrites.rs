//! Rewrites nodes so that rten computes what ONNX Runtime does.
//!
//! The two engines differ in many small ways. For example, rten divides by a single number by
//! multiplying with its reciprocal, so that 41 / 41 is less than 1. Each function here handles one
//! operator, and its comment states the difference that it works around. It does one of three things:
//!
//! - It edits the node, for example by stating a default that rten lacks.
//! - It adds other nodes that compute the same, and returns the name of their result. The original
//!   node then becomes an `Identity` of that result, so its output keeps its name.
//! - It refuses a use of the operator for which there is no exact equivalent.

use despina_tensor::DataType::{Bool, Fp32, Int8, Uint8};

use super::{builder::GraphBuilder, types::NodeTypes};
use crate::graph::schema::{AttributeProto, FLOAT, INT8, INT32, NodeProto, TensorProto, UINT8};

/// Rewrites one node, if it needs that. The error names the unsupported use in words that follow the
/// operator's name, as in "GRU without 'linear_before_reset'".
pub fn apply(
    builder: &mut GraphBuilder,
    node: &mut NodeProto,
    types: &NodeTypes,
) -> Result<(), &'static str> {
    // Optional outputs that are left out at the end are removed altogether.
    while node.output.last().is_some_and(String::is_empty) {
        node.output.pop();
    }
    let replacement = match node.op_type.as_str() {
        "AveragePool" | "Conv" | "ConvTranspose" | "MaxPool" => return conv_or_pool(builder, node),
        "Resize" => return resize(builder, node),
        "Cast" | "CastLike" => cast(builder, node, types),
        "Div" if types.output == Fp32 && !divides_exactly(builder.constant_input(node, 1)) => {
            Some(divide(builder, &node.input[0], &node.input[1]))
        }
        // Outside training, `Dropout` changes nothing.
        "Dropout" => Some(node.input[0].clone()),
        "LayerNormalization" | "RMSNormalization" => layer_norm(builder, node),
        "LogSoftmax" | "Softmax" if builder.opset < 13 => {
            Some(softmax_over_trailing_axes(builder, node))
        }
        "MatMul"
            if builder.constant_input(node, 1).is_some_and(|right| right.dims.contains(&0)) =>
        {
            return Err("with an empty constant");
        }
        // To ONNX Runtime, a scalar is a list of one element.
        "NonZero" => {
            let one = builder.integers(&[1]);
            node.input[0] = builder.add("Expand", &[&node.input[0], &one]);
            None
        }
        "MatMul" => matmul(builder, node),
        "Pow" => Some(power(builder, node, types)?),
        "QuantizeLinear" => Some(quantize(builder, node)),
        "GRU" if node.attribute("linear_before_reset").is_none() => {
            return Err("without 'linear_before_reset'");
        }
        "Pad" => return pad(builder, node),
        "Slice" => return slice(builder, node),
        "Split" => return split(builder, node),
        "Squeeze" => squeeze(builder, node),
        _ => None,
    };
    if let Some(replacement) = replacement {
        node.op_type = "Identity".to_owned();
        node.input = vec![replacement];
        node.attribute.clear();
    }
    Ok(())
}

fn set_default_attribute(node: &mut NodeProto, attribute: AttributeProto) {
    if node.attribute(&attribute.name).is_none() {
        node.attribute.push(attribute);
    }
}

/// rten takes the number of spatial axes from `kernel_shape`, and has no default for a pool's strides.
fn conv_or_pool(builder: &GraphBuilder, node: &mut NodeProto) -> Result<(), &'static str> {
    if let Some(filters) = builder.constant_input(node, 1)
        && let [_, _, kernel @ ..] = &filters.dims[..]
    {
        set_default_attribute(node, AttributeProto::ints("kernel_shape", kernel.to_vec()));
    }
    let rank = node.attribute("kernel_shape").ok_or("without 'kernel_shape'")?.ints.len();
    if !(1..=2).contains(&rank) {
        return Err("over more than two axes");
    }
    set_default_attribute(node, AttributeProto::ints("strides", vec![1; rank]));
    let Some(mode) = node.attribute("auto_pad").filter(|mode| mode.s != "NOTSET") else {
        return Ok(());
    };
    if node.attribute("pads").is_some() || node.int_attribute("ceil_mode", 0) != 0 {
        return Err("with 'auto_pad' beside 'pads' or 'ceil_mode'");
    }
    // Where a stride is longer than the kernel, ONNX Runtime's padding can be negative.
    let list = |name| node.attribute(name).into_iter().flat_map(|attribute| &attribute.ints);
    let has_gaps = list("strides").zip(list("kernel_shape")).any(|(stride, size)| stride > size);
    let is_dilated = list("dilations").any(|&dilation| dilation != 1);
    if mode.s == "SAME_UPPER" && (has_gaps || is_dilated) {
        return Err("with SAME_UPPER and dilations, or strides longer than its kernel");
    }
    Ok(())
}

/// rten resizes only the last two axes of an image. It multiplies a coordinate by the scale's
/// reciprocal, which picks a different nearest pixel unless that reciprocal is exact.
fn resize(builder: &GraphBuilder, node: &NodeProto) -> Result<(), &'static str> {
    let is_nearest = node.attribute("mode").is_none_or(|mode| mode.s == "nearest");
    let scales = match builder.constant_input(node, 2) {
        Some(scales) => scales.floats().collect(),
        None if node.input_name(2).is_none() => Vec::new(),
        None => return Err("with scales that are not constant"),
    };
    match scales[..] {
        [] | [1.0, 1.0, _] | [1.0, 1.0, _, _] if !is_nearest => Ok(()),
        [1.0, 1.0, _] | [1.0, 1.0, _, _] if scales.iter().copied().all(is_power_of_two) => Ok(()),
        _ if is_nearest => Err("to the nearest pixel, other than of an image by a power of two"),
        _ => Err("of more than an image's height and width"),
    }
}

fn is_power_of_two(value: f32) -> bool {
    const FRACTION_BITS: u32 = (1 << 23) - 1;
    value.is_normal() && value.to_bits() & FRACTION_BITS == 0
}

/// rten casts differently to BOOL, and from a float to an integer of 8 bits.
fn cast(builder: &mut GraphBuilder, node: &NodeProto, types: &NodeTypes) -> Option<String> {
    let input = node.input[0].as_str();
    match (types.inputs[0]?, types.output) {
        (Bool, _) => None,
        // rten's BOOL is an INT32, so it would keep the number where the result must be 0 or 1.
        (_, Bool) => {
            let number = builder.cast(input, FLOAT);
            let zero = builder.float(0.0);
            let is_zero = builder.add("Equal", &[&number, &zero]);
            Some(builder.add("Not", &[&is_zero]))
        }
        // ONNX Runtime wraps a float that does not fit in 8 bits. rten wraps only an integer.
        (Fp32, Int8 | Uint8) => {
            let integer = builder.cast(input, INT32);
            Some(builder.cast(&integer, if types.output == Uint8 { UINT8 } else { INT8 }))
        }
        _ => None,
    }
}

/// Whether rten's own `Div` is right for this divisor, which is `None` if it is not a constant.
///
/// If a divisor has one element, rten drops its dimensions and multiplies by its reciprocal. That is
/// exact only for a scalar that is a power of two.
fn divides_exactly(divisor: Option<&TensorProto>) -> bool {
    let Some(divisor) = divisor else { return false };
    let is_single_element = divisor.dims.iter().all(|&size| size == 1);
    !is_single_element || (divisor.dims.is_empty() && divisor.floats().all(is_power_of_two))
}

/// Adds a division that avoids rten's shortcut for a divisor of one element.
///
/// Both operands are broadcast and flattened. If that leaves one element, the divisor is repeated to
/// make two, and the extra quotient is dropped again.
fn divide(builder: &mut GraphBuilder, dividend: &str, divisor: &str) -> String {
    let dividend = builder.expand_like(dividend, divisor);
    let divisor = builder.expand_like(divisor, &dividend);
    let shape = builder.shape(&divisor);
    let any_length = builder.integers(&[-1]);
    let one = builder.integers(&[1]);
    let two = builder.integers(&[2]);
    let dividend = builder.reshape(&dividend, &any_length);
    let divisor = builder.reshape(&divisor, &any_length);
    let count = builder.shape(&divisor);
    let is_single = builder.add("Equal", &[&count, &one]);
    let length = builder.add("Where", &[&is_single, &two, &count]);
    let divisor = builder.add("Expand", &[&divisor, &length]);
    let quotients = builder.add("Div", &[&dividend, &divisor]);
    let quotients = builder.take_first(&quotients, &count);
    builder.reshape(&quotients, &shape)
}

/// rten takes only a float exponent, and drops its dimensions if it has one element.
fn power(
    builder: &mut GraphBuilder,
    node: &NodeProto,
    types: &NodeTypes,
) -> Result<String, &'static str> {
    let constant = builder.constant_input(node, 1);
    let base = match constant {
        Some(exponent) if exponent.dims.is_empty() => node.input[0].clone(),
        _ => builder.expand_like(&node.input[0], &node.input[1]),
    };
    let fits_a_float =
        |tensor: &TensorProto| tensor.integers().all(|integer| integer.unsigned_abs() <= 1 << 24);
    let exponent = match types.inputs[1] {
        Some(Fp32) => node.input[1].clone(),
        _ if constant.is_some_and(fits_a_float) => builder.cast(&node.input[1], FLOAT),
        _ => return Err("with an integer exponent that is not a small constant"),
    };
    Ok(builder.add("Pow", &[&base, &exponent]))
}

/// rten broadcasts the scale and the bias only over the normalised axes. So unless both are known to
/// be lists or scalars, they are applied by nodes of their own.
fn layer_norm(builder: &mut GraphBuilder, node: &NodeProto) -> Option<String> {
    let is_list = |index: usize| {
        node.input_name(index).is_none()
            || builder.constant_input(node, index).is_some_and(|constant| constant.dims.len() <= 1)
    };
    if is_list(1) && is_list(2) {
        return None;
    }
    let one = builder.float(1.0);
    let normalized =
        builder.add_with(&node.op_type, &[&node.input[0], &one], node.attribute.clone());
    let scaled = builder.add("Mul", &[&normalized, &node.input[1]]);
    Some(match node.input_name(2) {
        Some(bias) => builder.add("Add", &[&scaled, bias]),
        None => scaled,
    })
}

/// Before opset 13, `Softmax` and `LogSoftmax` span their axis and all later axes. rten spans only one
/// axis, so those are flattened into one first.
fn softmax_over_trailing_axes(builder: &mut GraphBuilder, node: &NodeProto) -> String {
    let axis = AttributeProto::int("axis", node.int_attribute("axis", 1));
    let shape = builder.shape(&node.input[0]);
    let matrix = builder.add_with("Flatten", &[&node.input[0]], [axis]);
    let result = builder.add(&node.op_type, &[&matrix]);
    builder.reshape(&result, &shape)
}

/// For a stack of matrices times a vector, rten leaves a last dimension of 1. If the right operand
/// may be a vector, the added nodes find that out at run time and drop the dimension.
fn matmul(builder: &mut GraphBuilder, node: &NodeProto) -> Option<String> {
    if builder.constant_input(node, 1).is_some_and(|right| right.dims.len() >= 2) {
        return None;
    }
    let left_rank = builder.rank(&node.input[0]);
    let right_rank = builder.rank(&node.input[1]);
    let product = builder.add("MatMul", &[&node.input[0], &node.input[1]]);
    let one = builder.integers(&[1]);
    let all_dims = builder.integers(&[i32::MAX.into()]);
    let is_vector = builder.add("Equal", &[&right_rank, &one]);
    let all_but_last = builder.add("Sub", &[&left_rank, &one]);
    let rank = builder.add("Where", &[&is_vector, &all_but_last, &all_dims]);
    let shape = builder.shape(&product);
    let shape = builder.take_first(&shape, &rank);
    Some(builder.reshape(&product, &shape))
}

/// rten multiplies by the scale's reciprocal, which rounds a tie the other way. So the division is
/// done first, and rten quantises with a scale of 1. rten's defaults are not ONNX's either,
/// so the axis and the output type are stated.
fn quantize(builder: &mut GraphBuilder, node: &NodeProto) -> String {
    let axis = AttributeProto::int("axis", node.int_attribute("axis", 1));
    let one = builder.integer(1);
    // Dequantising ones spreads the scales over the input's shape, along the right axis.
    let ones = builder.expand_like(&one, &node.input[0]);
    let scales = builder.add_with("DequantizeLinear", &[&ones, &node.input[1]], [axis.clone()]);
    let steps = divide(builder, &node.input[0], &scales);
    let lowest = builder.float(-1024.0);
    let highest = builder.float(1024.0);
    let one = builder.float(1.0);
    let steps = builder.add("Clip", &[&steps, &lowest, &highest]);
    let ones = builder.expand_like(&one, &node.input[1]);
    match node.input_name(2) {
        Some(zero_point) => {
            builder.add_with("QuantizeLinear", &[&steps, &ones, zero_point], [axis])
        }
        None => {
            let to = AttributeProto::int("output_dtype", UINT8.into());
            builder.add_with("QuantizeLinear", &[&steps, &ones], [axis, to])
        }
    }
}

/// Without `axes`, rten wants a start for every axis, so the default axes are stated.
///
/// With a negative step, ONNX Runtime starts no earlier than at the first element, and takes an end of
/// the highest integer to mean "as far as it goes". The added nodes adjust the bounds to match.
fn slice(builder: &mut GraphBuilder, node: &mut NodeProto) -> Result<(), &'static str> {
    if let Some(starts) = node.attribute("starts") {
        let axes = AttributeProto::ints("axes", (0..starts.ints.len() as i64).collect());
        set_default_attribute(node, axes);
        return Ok(());
    }
    if node.input_name(1).and(node.input_name(2)).is_none() {
        return Err("without starts or ends");
    }
    // The inputs are the data, the starts, the ends, the axes and the steps.
    node.input.resize(5, String::new());
    if node.input_name(3).is_none() {
        let zero = builder.integer(0);
        let one = builder.integer(1);
        let count = builder.add("Size", &[&node.input[1]]);
        node.input[3] = builder.add("Range", &[&zero, &count, &one]);
    }
    let is_forwards = |steps: &TensorProto| steps.integers().all(|step| step > 0);
    if node.input_name(4).is_none() || builder.constant_input(node, 4).is_some_and(is_forwards) {
        return Ok(());
    }
    let shape = builder.shape(&node.input[0]);
    let lengths = builder.add("Gather", &[&shape, &node.input[3]]);
    let first = builder.add("Neg", &[&lengths]);
    node.input[1] = builder.add("Max", &[&node.input[1], &first]);

    let lowest = builder.integer(i32::MIN.into());
    let zero = builder.integer(0);
    let one = builder.integer(1);
    let highest = builder.integer(i32::MAX.into());
    // rten cannot go backwards along an empty axis.
    let is_empty = builder.add("Equal", &[&lengths, &zero]);
    node.input[4] = builder.add("Where", &[&is_empty, &one, &node.input[4]]);
    let is_backwards = builder.add("Less", &[&node.input[4], &zero]);
    let is_highest = builder.add("Equal", &[&node.input[2], &highest]);
    let runs_to_the_front = builder.add("And", &[&is_backwards, &is_highest]);
    node.input[2] = builder.add("Where", &[&runs_to_the_front, &lowest, &node.input[2]]);
    Ok(())
}

/// In any mode but `constant`, rten pads only the last two axes.
fn pad(builder: &GraphBuilder, node: &NodeProto) -> Result<(), &'static str> {
    if node.attribute("mode").is_none_or(|mode| mode.s == "constant") {
        return Ok(());
    }
    let pads = match (node.attribute("pads"), builder.constant_input(node, 1)) {
        (Some(pads), _) => pads.ints.clone(),
        (None, Some(pads)) => pads.integers().collect(),
        (None, None) => return Err("with a 'mode' and pads that are not constant"),
    };
    let (before, after) = pads.split_at(pads.len() / 2);
    let mut leading_axes = before.iter().zip(after).rev().skip(2);
    if leading_axes.all(|padding| padding == (&0, &0)) {
        Ok(())
    } else {
        Err("with a 'mode' on an axis before the last two")
    }
}

/// If rten has to choose the lengths of the parts itself, it returns no part that is empty. So the
/// added nodes compute the lengths for it.
fn split(builder: &mut GraphBuilder, node: &mut NodeProto) -> Result<(), &'static str> {
    if node.input_name(1).is_some() || node.attribute("split").is_some() {
        return Ok(());
    }
    let count = node.output.len() as i64;
    if count == 0 || node.attribute("num_outputs").is_some_and(|stated| stated.i != count) {
        return Err("with 'num_outputs' other than the number of its outputs");
    }
    let axis = node.int_attribute("axis", 0);
    let axis = builder.integer(axis);
    let zero = builder.integer(0);
    let parts_minus_one = builder.integer(count - 1);
    let parts = builder.integer(count);
    let shape = builder.shape(&node.input[0]);
    let length = builder.add("Gather", &[&shape, &axis]);
    let rounded_up = builder.add("Add", &[&length, &parts_minus_one]);
    let part_length = builder.add("Div", &[&rounded_up, &parts]);
    let positions = builder.integers(&(0..count).collect::<Vec<_>>());
    let starts = builder.add("Mul", &[&positions, &part_length]);
    let remaining = builder.add("Sub", &[&length, &starts]);
    node.input.truncate(1);
    node.input.push(builder.add("Clip", &[&remaining, &zero, &part_length]));
    Ok(())
}

/// To ONNX Runtime, an empty list of axes means all axes of size 1. To rten it means none. So if the
/// list may be empty, the added nodes put those axes into it at run time.
fn squeeze(builder: &mut GraphBuilder, node: &mut NodeProto) -> Option<String> {
    node.attribute.retain(|axes| !axes.ints.is_empty());
    let axes = node.input_name(1)?;
    if builder.constant_input(node, 1).is_some_and(|axes| axes.integers().next().is_some()) {
        return None;
    }
    let zero = builder.integer(0);
    let one = builder.integer(1);
    let count = builder.add("Size", &[axes]);
    let is_empty = builder.add("Equal", &[&count, &zero]);
    let shape = builder.shape(&node.input[0]);
    let is_one = builder.add("Equal", &[&shape, &one]);
    let is_implied = builder.add("And", &[&is_one, &is_empty]);
    let implied = builder.add("NonZero", &[&is_implied]);
    let implied = builder.add("Gather", &[&implied, &zero]);
    let axes = builder.add_with("Concat", &[axes, &implied], [AttributeProto::int("axis", 0)]);
    Some(builder.add("Squeeze", &[&node.input[0], &axes]))
}
