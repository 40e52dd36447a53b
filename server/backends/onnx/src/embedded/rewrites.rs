//! Spells a node so that rten computes what ONNX Runtime does.

use despina_tensor::DataType::{Bool, Fp32, Int8, Uint8};

use super::{builder::Builder, types::Typed};
use crate::graph::schema::{AttributeProto, FLOAT, INT8, INT32, NodeProto, TensorProto, UINT8};

/// The error says which use of the operator has no such spelling.
pub fn apply(
    builder: &mut Builder,
    node: &mut NodeProto,
    typed: &Typed,
) -> Result<(), &'static str> {
    while node.output.last().is_some_and(String::is_empty) {
        node.output.pop();
    }
    let result = match node.op_type.as_str() {
        "AveragePool" | "Conv" | "ConvTranspose" | "MaxPool" => return window(builder, node),
        "Resize" => return resize(builder, node),
        "Cast" | "CastLike" => cast(builder, node, typed),
        "Div" if typed.output == Fp32 && !is_exact_divisor(builder.constant(node, 1)) => {
            Some(divide(builder, &node.input[0], &node.input[1]))
        }
        // Outside training, it drops nothing.
        "Dropout" => Some(node.input[0].clone()),
        "LayerNormalization" | "RMSNormalization" => normalize(builder, node),
        "LogSoftmax" | "Softmax" if builder.opset < 13 => Some(span_later_axes(builder, node)),
        "MatMul" if builder.constant(node, 1).is_some_and(|right| right.dims.contains(&0)) => {
            return Err("with an empty constant");
        }
        // To ONNX Runtime, a scalar is a list of one element.
        "NonZero" => {
            let one = builder.integers(&[1]);
            node.input[0] = builder.add("Expand", &[&node.input[0], &one]);
            None
        }
        "MatMul" => matmul(builder, node),
        "Pow" => Some(power(builder, node, typed)?),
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
    if let Some(result) = result {
        node.op_type = "Identity".to_owned();
        node.input = vec![result];
        node.attribute.clear();
    }
    Ok(())
}

fn set_default(node: &mut NodeProto, attribute: AttributeProto) {
    if node.attribute(&attribute.name).is_none() {
        node.attribute.push(attribute);
    }
}

/// rten takes the number of spatial axes from `kernel_shape`, and has no default for a pool's strides.
fn window(builder: &Builder, node: &mut NodeProto) -> Result<(), &'static str> {
    if let Some([_, _, kernel @ ..]) = builder.constant(node, 1).map(|filters| &filters.dims[..]) {
        set_default(node, AttributeProto::ints("kernel_shape", kernel.to_vec()));
    }
    let rank = node.attribute("kernel_shape").ok_or("without 'kernel_shape'")?.ints.len();
    if !(1..=2).contains(&rank) {
        return Err("over more than two axes");
    }
    set_default(node, AttributeProto::ints("strides", vec![1; rank]));
    let is_one = |name| node.attribute(name).is_none_or(|all| all.ints.iter().all(|&it| it == 1));
    let Some(mode) = node.attribute("auto_pad").filter(|mode| mode.s != "NOTSET") else {
        return Ok(());
    };
    if node.attribute("pads").is_some() || node.attribute("ceil_mode").is_some_and(|it| it.i != 0) {
        return Err("with 'auto_pad' beside 'pads' or 'ceil_mode'");
    }
    // Where a stride is longer than the kernel, ONNX Runtime's padding can be negative.
    let strides = node.attribute("strides").into_iter().flat_map(|all| &all.ints);
    let kernel = node.attribute("kernel_shape").into_iter().flat_map(|all| &all.ints);
    let has_gaps = strides.zip(kernel).any(|(stride, size)| stride > size);
    if mode.s == "SAME_UPPER" && (has_gaps || !is_one("dilations")) {
        return Err("with SAME_UPPER and dilations, or strides longer than its kernel");
    }
    Ok(())
}

/// rten resizes only the last two axes of an image. It multiplies a coordinate by the scale's
/// reciprocal, which picks another nearest pixel unless that is exact.
fn resize(builder: &Builder, node: &NodeProto) -> Result<(), &'static str> {
    let is_nearest = node.attribute("mode").is_none_or(|mode| mode.s == "nearest");
    let scales = match builder.constant(node, 2) {
        Some(scales) => Vec::from_iter(scales.floats()),
        None if node.given(2).is_none() => Vec::new(),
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
    const FRACTION: u32 = (1 << 23) - 1;
    value.is_normal() && value.to_bits() & FRACTION == 0
}

fn cast(builder: &mut Builder, node: &NodeProto, typed: &Typed) -> Option<String> {
    let input = node.input[0].as_str();
    match (typed.inputs[0]?, typed.output) {
        (Bool, _) => None,
        // rten's BOOL is an INT32, to which it would copy the number.
        (_, Bool) => {
            let number = builder.cast(input, FLOAT);
            let zero = builder.float(0.0);
            let is_zero = builder.add("Equal", &[&number, &zero]);
            Some(builder.add("Not", &[&is_zero]))
        }
        // ONNX Runtime wraps a float that is beyond 8 bits, as rten does only with an integer.
        (Fp32, Int8 | Uint8) => {
            let integer = builder.cast(input, INT32);
            Some(builder.cast(&integer, if typed.output == Uint8 { UINT8 } else { INT8 }))
        }
        _ => None,
    }
}

/// Given a divisor of one element, rten drops its dimensions and multiplies by its reciprocal. Then
/// 41 / 41 is less than 1.
fn is_exact_divisor(divisor: Option<&TensorProto>) -> bool {
    divisor.is_some_and(|divisor| {
        divisor.dims.iter().any(|&size| size != 1)
            || (divisor.dims.is_empty() && divisor.floats().all(is_power_of_two))
    })
}

/// Divides two flat lists of equal length, and of two elements where there would be one.
fn divide(builder: &mut Builder, dividend: &str, divisor: &str) -> String {
    let dividend = builder.expand_like(dividend, divisor);
    let divisor = builder.expand_like(divisor, &dividend);
    let shape = builder.shape(&divisor);
    let [any_length, one, two] = [-1, 1, 2].map(|length| builder.integers(&[length]));
    let dividend = builder.reshape(&dividend, &any_length);
    let divisor = builder.reshape(&divisor, &any_length);
    let count = builder.shape(&divisor);
    let is_single = builder.add("Equal", &[&count, &one]);
    let length = builder.add("Where", &[&is_single, &two, &count]);
    let divisor = builder.add("Expand", &[&divisor, &length]);
    let quotients = builder.add("Div", &[&dividend, &divisor]);
    let quotients = builder.prefix(&quotients, &count);
    builder.reshape(&quotients, &shape)
}

/// rten takes only a float exponent, and drops its dimensions if it has one element.
fn power(builder: &mut Builder, node: &NodeProto, typed: &Typed) -> Result<String, &'static str> {
    let constant = builder.constant(node, 1);
    let base = match constant {
        Some(exponent) if exponent.dims.is_empty() => node.input[0].clone(),
        _ => builder.expand_like(&node.input[0], &node.input[1]),
    };
    let fits_a_float = |all: &TensorProto| all.integers().all(|it| it.unsigned_abs() <= 1 << 24);
    let exponent = match typed.inputs[1] {
        Some(Fp32) => node.input[1].clone(),
        _ if constant.is_some_and(fits_a_float) => builder.cast(&node.input[1], FLOAT),
        _ => return Err("with an integer exponent that is not a small constant"),
    };
    Ok(builder.add("Pow", &[&base, &exponent]))
}

/// rten broadcasts the scale and the bias only over the normalised axes.
fn normalize(builder: &mut Builder, node: &NodeProto) -> Option<String> {
    let is_list = |at: usize| {
        node.given(at).is_none() || builder.constant(node, at).is_some_and(|it| it.dims.len() <= 1)
    };
    if is_list(1) && is_list(2) {
        return None;
    }
    let one = builder.float(1.0);
    let plain = builder.add_with(&node.op_type, &[&node.input[0], &one], node.attribute.clone());
    let scaled = builder.add("Mul", &[&plain, &node.input[1]]);
    Some(match node.given(2) {
        Some(bias) => builder.add("Add", &[&scaled, bias]),
        None => scaled,
    })
}

/// Before opset 13, these operators span their axis and all that follow it.
fn span_later_axes(builder: &mut Builder, node: &NodeProto) -> String {
    let axis = AttributeProto::int("axis", node.attribute("axis").map_or(1, |axis| axis.i));
    let shape = builder.shape(&node.input[0]);
    let matrix = builder.add_with("Flatten", &[&node.input[0]], [axis]);
    let result = builder.add(&node.op_type, &[&matrix]);
    builder.reshape(&result, &shape)
}

/// For a stack of matrices times a vector, rten leaves a last dimension of 1.
fn matmul(builder: &mut Builder, node: &NodeProto) -> Option<String> {
    if builder.constant(node, 1).is_some_and(|right| right.dims.len() >= 2) {
        return None;
    }
    let left_rank = builder.rank(&node.input[0]);
    let right_rank = builder.rank(&node.input[1]);
    let product = builder.add("MatMul", &[&node.input[0], &node.input[1]]);
    let [one, all] = [1, i32::MAX.into()].map(|count| builder.integers(&[count]));
    let is_vector = builder.add("Equal", &[&right_rank, &one]);
    let all_but_one = builder.add("Sub", &[&left_rank, &one]);
    let rank = builder.add("Where", &[&is_vector, &all_but_one, &all]);
    let shape = builder.shape(&product);
    let shape = builder.prefix(&shape, &rank);
    Some(builder.reshape(&product, &shape))
}

/// rten multiplies by the scale's reciprocal, which rounds a tie the other way. So the division is
/// done first, and rten quantises with a scale of 1. Its defaults are not ONNX's either.
fn quantize(builder: &mut Builder, node: &NodeProto) -> String {
    let axis = AttributeProto::int("axis", node.attribute("axis").map_or(1, |axis| axis.i));
    let one = builder.integer(1);
    let ones = builder.expand_like(&one, &node.input[0]);
    let scales = builder.add_with("DequantizeLinear", &[&ones, &node.input[1]], [axis.clone()]);
    let steps = divide(builder, &node.input[0], &scales);
    let [lowest, highest, one] = [-1024.0, 1024.0, 1.0].map(|value| builder.float(value));
    let steps = builder.add("Clip", &[&steps, &lowest, &highest]);
    let ones = builder.expand_like(&one, &node.input[1]);
    match node.given(2) {
        Some(zero_point) => {
            builder.add_with("QuantizeLinear", &[&steps, &ones, zero_point], [axis])
        }
        None => {
            let to = AttributeProto::int("output_dtype", UINT8.into());
            builder.add_with("QuantizeLinear", &[&steps, &ones], [axis, to])
        }
    }
}

/// Without `axes`, rten wants a start for every axis. Going backwards, ONNX Runtime begins no earlier
/// than at the first element, and takes the highest integer to mean "as far as it goes".
fn slice(builder: &mut Builder, node: &mut NodeProto) -> Result<(), &'static str> {
    if let Some(starts) = node.attribute("starts") {
        let axes = AttributeProto::ints("axes", (0..starts.ints.len() as i64).collect());
        set_default(node, axes);
        return Ok(());
    }
    if node.given(1).and(node.given(2)).is_none() {
        return Err("without starts or ends");
    }
    node.input.resize(5, String::new());
    if node.given(3).is_none() {
        let [zero, one] = [0, 1].map(|value| builder.integer(value));
        let count = builder.add("Size", &[&node.input[1]]);
        node.input[3] = builder.add("Range", &[&zero, &count, &one]);
    }
    let is_forwards = |steps: &TensorProto| steps.integers().all(|step| step > 0);
    if node.given(4).is_none() || builder.constant(node, 4).is_some_and(is_forwards) {
        return Ok(());
    }
    let shape = builder.shape(&node.input[0]);
    let lengths = builder.add("Gather", &[&shape, &node.input[3]]);
    let first = builder.add("Neg", &[&lengths]);
    node.input[1] = builder.add("Max", &[&node.input[1], &first]);

    let [lowest, zero, one, highest] =
        [i32::MIN, 0, 1, i32::MAX].map(|value| builder.integer(value.into()));
    // rten cannot go backwards along an empty axis.
    let is_empty = builder.add("Equal", &[&lengths, &zero]);
    node.input[4] = builder.add("Where", &[&is_empty, &one, &node.input[4]]);
    let is_backwards = builder.add("Less", &[&node.input[4], &zero]);
    let is_highest = builder.add("Equal", &[&node.input[2], &highest]);
    let runs_to_the_front = builder.add("And", &[&is_backwards, &is_highest]);
    node.input[2] = builder.add("Where", &[&runs_to_the_front, &lowest, &node.input[2]]);
    Ok(())
}

/// Other than with a constant, rten pads only the last two axes.
fn pad(builder: &Builder, node: &NodeProto) -> Result<(), &'static str> {
    if node.attribute("mode").is_none_or(|mode| mode.s == "constant") {
        return Ok(());
    }
    let pads = match (node.attribute("pads"), builder.constant(node, 1)) {
        (Some(pads), _) => pads.ints.clone(),
        (None, Some(pads)) => pads.integers().collect(),
        (None, None) => return Err("with a 'mode' and pads that are not constant"),
    };
    let (before, after) = pads.split_at(pads.len() / 2);
    let mut outer = before.iter().zip(after).rev().skip(2);
    if outer.all(|pair| pair == (&0, &0)) {
        Ok(())
    } else {
        Err("with a 'mode' on an axis before the last two")
    }
}

/// Left to find the lengths of the parts, rten gives none that is empty.
fn split(builder: &mut Builder, node: &mut NodeProto) -> Result<(), &'static str> {
    if node.given(1).is_some() || node.attribute("split").is_some() {
        return Ok(());
    }
    let count = node.output.len() as i64;
    if count == 0 || node.attribute("num_outputs").is_some_and(|stated| stated.i != count) {
        return Err("with 'num_outputs' other than the number of its outputs");
    }
    let axis = node.attribute("axis").map_or(0, |axis| axis.i);
    let [axis, zero, spare, parts] = [axis, 0, count - 1, count].map(|it| builder.integer(it));
    let shape = builder.shape(&node.input[0]);
    let length = builder.add("Gather", &[&shape, &axis]);
    let rounded_up = builder.add("Add", &[&length, &spare]);
    let share = builder.add("Div", &[&rounded_up, &parts]);
    let positions = builder.integers(&Vec::from_iter(0..count));
    let starts = builder.add("Mul", &[&positions, &share]);
    let remaining = builder.add("Sub", &[&length, &starts]);
    node.input.truncate(1);
    node.input.push(builder.add("Clip", &[&remaining, &zero, &share]));
    Ok(())
}

/// To ONNX Runtime an empty list of axes means all that are 1, and to rten it means none.
fn squeeze(builder: &mut Builder, node: &mut NodeProto) -> Option<String> {
    node.attribute.retain(|axes| !axes.ints.is_empty());
    let axes = node.given(1)?;
    if builder.constant(node, 1).is_some_and(|axes| axes.integers().next().is_some()) {
        return None;
    }
    let [zero, one] = [0, 1].map(|value| builder.integer(value));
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
