//! Whether a graph computes the same in 32 bits.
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

/// For arithmetic on constants and sizes. A size counts as 1, so this leaves it room.
const MAX_COMPUTED: f64 = (1 << 24) as f64;

#[derive(Clone, Copy)]
struct Value {
    data_type: DataType,
    /// It depends on the values in a request, and not only on their shapes.
    from_request: bool,
    /// An estimate of its largest element, from the constants that it was made of.
    magnitude: f64,
}

impl Value {
    fn from_request(data_type: DataType) -> Self {
        Self { data_type, from_request: true, magnitude: 1.0 }
    }

    /// rten clamps such a constant to 32 bits.
    fn is_clamped(self) -> bool {
        self.data_type == Int64 && self.magnitude > f64::from(i32::MAX)
    }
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
        let value = Value::from_request(declared(input)?);
        values.entry(&input.name).or_insert(value);
    }
    for node in &graph.node {
        let outputs = step(node, values)?;
        for (at, name) in node.output.iter().enumerate() {
            values.insert(name, outputs[at.min(outputs.len() - 1)]);
        }
    }
    let output = |output: &ValueInfoProto| match values.get(output.name.as_str()) {
        Some(value) if value.is_clamped() => Err(too_large(&output.name)),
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
        inputs.iter().take(checked).position(|input| input.is_some_and(Value::is_clamped))
    {
        return Err(too_large(&node.input[at]));
    }

    let mut branch_outputs = Vec::new();
    for subgraph in node.subgraphs() {
        // A loop's body gives its condition first.
        branch_outputs =
            walk(subgraph, values)?.into_iter().skip(usize::from(operator == "Loop")).collect();
    }
    if !branch_outputs.is_empty() {
        return Ok(branch_outputs.into_iter().map(Value::from_request).collect());
    }
    if operator == "Constant" {
        return constant_node(node).map(|value| vec![value]);
    }
    if let ("ConstantOfShape", Some(fill)) =
        (operator, node.attribute("value").and_then(|value| value.t.as_ref()))
    {
        return constant(fill).map(|value| vec![value]);
    }

    let type_of =
        |at: usize| inputs.get(at).copied().flatten().map_or(Fp32, |input| input.data_type);
    let data_type = match operator {
        "Cast" => supported(node.attribute("to").map_or(0, |to| to.i as i32))?,
        "ConstantOfShape" => Fp32,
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
    let magnitude = magnitude(node, &inputs);
    let can_grow = !is_among(node, KEEP_RANGE) || (is_cast && type_of(0) == Fp32);
    if data_type == Int64 && can_grow && (from_request || magnitude > MAX_COMPUTED) {
        return Err(format!("applies {operator} to values that may need all of INT64"));
    }
    let indices = is_among(node, "TopK MaxPool").then_some(Value {
        data_type: Int64,
        from_request,
        magnitude: 1.0,
    });
    // A request's values were checked as they came, and these operators keep their range.
    let magnitude = if from_request { 1.0 } else { magnitude };
    Ok([Value { data_type, from_request, magnitude }].into_iter().chain(indices).collect())
}

fn magnitude(node: &NodeProto, inputs: &[Option<Value>]) -> f64 {
    let mut all = inputs.iter().flatten().map(|input| input.magnitude);
    match node.op_type.as_str() {
        _ if is_among(node, GIVE_INT64) || is_among(node, GIVE_BOOL) => 1.0,
        "Mul" => all.product(),
        "Add" | "Sub" | "Sum" => all.sum(),
        "Pow" => all.reduce(f64::powf).unwrap_or(1.0),
        "Div" | "Gather" | "Slice" => all.next().unwrap_or(1.0),
        _ => all.fold(1.0, f64::max),
    }
}

fn constant_node(node: &NodeProto) -> Result<Value, String> {
    let given = node.attribute.first().ok_or("has a Constant with no value")?;
    match (given.name.as_str(), &given.t) {
        (_, Some(tensor)) => constant(tensor),
        ("value_int" | "value_ints", _) => {
            Ok(fixed(Int64, given.ints.iter().chain([&given.i]).map(|&value| value as f64)))
        }
        ("value_float" | "value_floats", _) => {
            Ok(fixed(Fp32, given.floats.iter().chain([&given.f]).map(|&value| value.into())))
        }
        (name, _) => Err(format!("has a Constant with '{name}'")),
    }
}

fn constant(tensor: &TensorProto) -> Result<Value, String> {
    /// Larger ones are weights, which are not worth going through.
    const FEW_BYTES: usize = 1024;
    let (data_type, raw) = (supported(tensor.data_type)?, &tensor.raw_data);
    Ok(match data_type {
        // Values in another file have not been seen.
        _ if tensor.data_location != 0 => fixed(data_type, [f64::INFINITY]),
        Int64 => {
            let raw = raw.as_chunks().0.iter().copied().map(i64::from_le_bytes);
            fixed(Int64, raw.chain(tensor.int64_data.iter().copied()).map(|value| value as f64))
        }
        Fp32 if raw.len() > FEW_BYTES => fixed(Fp32, [f64::INFINITY]),
        Fp32 => {
            let raw = raw.as_chunks().0.iter().copied().map(f32::from_le_bytes);
            fixed(Fp32, raw.chain(tensor.float_data.iter().copied()).map(f64::from))
        }
        Int32 => fixed(Int32, [i32::MAX.into()]),
        _ => fixed(data_type, [u8::MAX.into()]),
    })
}

fn fixed(data_type: DataType, values: impl IntoIterator<Item = f64>) -> Value {
    let magnitude = values.into_iter().map(f64::abs).fold(1.0, f64::max);
    Value { data_type, from_request: false, magnitude }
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

fn too_large(name: &str) -> String {
    format!("has an INT64 constant, '{name}', that may not fit in 32 bits")
}
