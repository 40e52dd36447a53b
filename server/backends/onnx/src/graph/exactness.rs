//! Whether rten would compute what ONNX Runtime computes.
//!
//! rten has only f32, i32, i8 and u8, and narrows every other type without a word. That is exact
//! for INT64 and BOOL as long as no value leaves the narrow type's range. Requests are checked as
//! they come; this walk makes sure that the graph cannot make such a value out of them.

use std::collections::HashMap;

use despina_tensor::DataType::{self, Bool, Fp32, Int8, Int32, Int64, Uint8};

use super::{
    flow::is_among,
    schema::{GraphProto, NodeProto, TensorProto, ValueInfoProto, data_type},
};

/// These only move or choose among the values that they are given, or count elements.
const KEEP_RANGE: &str = "ArgMax ArgMin Cast CastLike Clip Concat ConstantOfShape Expand Flatten Gather \
    GatherElements GatherND Identity Max Min NonMaxSuppression NonZero OneHot Pad ReduceMax ReduceMin \
    Reshape Sign Slice Split Squeeze Tile TopK Transpose Trilu Unsqueeze Where";
const GIVE_BOOL: &str = "Equal Greater GreaterOrEqual IsInf IsNaN Less LessOrEqual";
const GIVE_INT64: &str = "ArgMax ArgMin NonMaxSuppression NonZero Shape Size";

#[derive(Clone, Copy)]
struct Value {
    data_type: DataType,
    /// It depends on the values in a request, and not only on their shapes.
    from_request: bool,
    /// A constant that rten clamps to 32 bits.
    clamped: bool,
}

/// The error completes "it ...".
pub fn check(graph: &GraphProto) -> Result<(), String> {
    walk(graph, &mut HashMap::new()).map(drop)
}

/// Gives the types of the graph's outputs.
fn walk<'a>(
    graph: &'a GraphProto,
    values: &mut HashMap<&'a str, Value>,
) -> Result<Vec<DataType>, String> {
    for tensor in &graph.initializer {
        values.insert(&tensor.name, constant(tensor)?);
    }
    for input in &graph.input {
        let value = Value { data_type: declared(input)?, from_request: true, clamped: false };
        values.entry(&input.name).or_insert(value);
    }
    for node in &graph.node {
        let outputs = step(node, values)?;
        for (at, name) in node.output.iter().enumerate() {
            values.insert(name, outputs[at.min(outputs.len() - 1)]);
        }
    }
    let output = |output: &ValueInfoProto| match values.get(output.name.as_str()) {
        Some(value) if value.clamped => Err(too_large(&output.name)),
        Some(value) if output.tensor().is_none() => Ok(value.data_type),
        _ => declared(output),
    };
    graph.output.iter().map(output).collect()
}

/// The node's outputs. The last stands for any that follow.
fn step<'a>(
    node: &'a NodeProto,
    values: &mut HashMap<&'a str, Value>,
) -> Result<Vec<Value>, String> {
    let operator = node.op_type.as_str();
    let inputs: Vec<_> = node.input.iter().map(|name| values.get(name.as_str()).copied()).collect();
    // To Slice, any huge bound means "to the end".
    let checked = if operator == "Slice" { 1 } else { usize::MAX };
    if let Some(at) =
        inputs.iter().take(checked).position(|input| input.is_some_and(|input| input.clamped))
    {
        return Err(too_large(&node.input[at]));
    }
    let computed = |data_type, from_request| Value { data_type, from_request, clamped: false };
    let mut branch_outputs = Vec::new();
    for subgraph in node.attribute.iter().filter_map(|attribute| attribute.g.as_ref()) {
        // A loop's body gives its condition first.
        branch_outputs =
            walk(subgraph, values)?.into_iter().skip(usize::from(operator == "Loop")).collect();
    }
    if !branch_outputs.is_empty() {
        return Ok(branch_outputs.into_iter().map(|data_type| computed(data_type, true)).collect());
    }
    if operator == "Constant" {
        return constant_node(node).map(|value| vec![value]);
    }

    let type_of =
        |at: usize| inputs.get(at).copied().flatten().map_or(Fp32, |input| input.data_type);
    let attribute = |name| node.attribute.iter().find(|attribute| attribute.name == name);
    let data_type = match operator {
        "Cast" => supported(attribute("to").map_or(0, |to| to.i as i32))?,
        "ConstantOfShape" => {
            match attribute("value").and_then(|value| value.t.as_ref()).map(constant).transpose()? {
                Some(value) if value.clamped => return Err(too_large(operator)),
                value => value.map_or(Fp32, |value| value.data_type),
            }
        }
        "CastLike" | "DequantizeLinear" | "Where" => type_of(1),
        "OneHot" => type_of(2),
        "ConvInteger" | "MatMulInteger" => Int32,
        _ if is_among(node, GIVE_BOOL) => Bool,
        _ if is_among(node, GIVE_INT64) => Int64,
        _ => type_of(0),
    };
    let from_request =
        !is_among(node, "Shape Size") && inputs.iter().flatten().any(|input| input.from_request);
    let is_cast = is_among(node, "Cast CastLike");
    if is_cast && data_type == Bool && type_of(0) != Bool {
        return Err(format!("casts {} to BOOL", type_of(0)));
    }
    if data_type == Int64
        && from_request
        && (!is_among(node, KEEP_RANGE) || (is_cast && type_of(0) == Fp32))
    {
        return Err(format!("applies {operator} to values that may need all of INT64"));
    }
    let indices = is_among(node, "TopK MaxPool").then_some(computed(Int64, from_request));
    Ok([computed(data_type, from_request)].into_iter().chain(indices).collect())
}

fn constant_node(node: &NodeProto) -> Result<Value, String> {
    let attribute = node.attribute.first().ok_or("has a Constant with no value")?;
    let (data_type, clamped) = match (attribute.name.as_str(), &attribute.t) {
        (_, Some(tensor)) => return constant(tensor),
        ("value_int" | "value_ints", _) => {
            (Int64, attribute.ints.iter().chain([&attribute.i]).any(|&value| is_wide(value)))
        }
        ("value_float" | "value_floats", _) => (Fp32, false),
        (name, _) => return Err(format!("has a Constant with '{name}'")),
    };
    Ok(Value { data_type, from_request: false, clamped })
}

fn constant(tensor: &TensorProto) -> Result<Value, String> {
    let data_type = supported(tensor.data_type)?;
    let raw = tensor.raw_data.as_chunks().0.iter().copied().map(i64::from_le_bytes);
    // Values in another file have not been seen.
    let clamped = data_type == Int64
        && (tensor.data_location != 0 || raw.chain(tensor.int64_data.iter().copied()).any(is_wide));
    Ok(Value { data_type, from_request: false, clamped })
}

fn declared(value: &ValueInfoProto) -> Result<DataType, String> {
    supported(
        value
            .tensor()
            .ok_or_else(|| format!("has '{}', which is not a typed tensor", value.name))?
            .elem_type,
    )
}

fn supported(element_type: i32) -> Result<DataType, String> {
    match data_type(element_type) {
        Some(data_type @ (Fp32 | Int64 | Int32 | Int8 | Uint8 | Bool)) => Ok(data_type),
        Some(other) => Err(format!("uses {other}")),
        None => Err(format!("uses ONNX element type {element_type}")),
    }
}

fn is_wide(value: i64) -> bool {
    i32::try_from(value).is_err()
}

fn too_large(name: &str) -> String {
    format!("has an INT64 constant, '{name}', that may not fit in 32 bits")
}
