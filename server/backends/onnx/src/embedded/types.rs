//! Finds the type of each value in a graph, and with it each node's entry in the allowlist.
//!
//! rten has only f32, i32, i8 and u8, and narrows every other type without a word. That is exact for
//! INT64 and BOOL as long as no value leaves 32 bits. This walk checks the constants, `values.rs`
//! checks the requests, and the `fits` guard checks what is computed from them.

use std::collections::HashMap;

use despina_tensor::{
    DataType::{self, Bool, Fp32, Int8, Int32, Int64, Uint8},
    Quoted,
};

use super::allowlist::{self, Entry};
use crate::graph::{
    flow::is_among,
    schema::{GraphProto, NodeProto, TensorProto, ValueInfoProto, data_type},
};

const GIVE_BOOL: &str = "Equal Greater GreaterOrEqual IsInf IsNaN Less LessOrEqual";
const GIVE_INT64: &str = "NonZero Shape Size";

#[derive(Clone, Copy)]
struct Value {
    data_type: DataType,
    /// It is an INT64 constant that rten clamps to 32 bits.
    is_clamped: bool,
}

impl From<DataType> for Value {
    fn from(data_type: DataType) -> Self {
        Self { data_type, is_clamped: false }
    }
}

/// What is known of a node that rten may run.
pub struct Typed {
    pub entry: &'static Entry,
    /// `None` for an input that is left out.
    pub inputs: Vec<Option<DataType>>,
    /// The type of its first output.
    pub output: DataType,
}

/// Gives an item for each node. The error completes "it ...".
pub fn infer(graph: &GraphProto, opset: i64) -> Result<Vec<Typed>, String> {
    let mut values = HashMap::new();
    for tensor in &graph.initializer {
        values.insert(tensor.name.as_str(), constant(tensor)?);
    }
    for input in &graph.input {
        values.entry(&input.name).or_insert(declared(input)?.into());
    }
    let mut nodes = Vec::new();
    for node in &graph.node {
        let input = |name: &String| match values.get(name.as_str()) {
            _ if name.is_empty() => Ok(None),
            Some(&value) => Ok(Some(value)),
            None => Err(format!("uses {} before any node has computed it", Quoted(name))),
        };
        let inputs: Vec<_> = node.input.iter().map(input).collect::<Result<_, _>>()?;
        let types = Vec::from_iter(inputs.iter().map(|input| input.map(|value| value.data_type)));
        let entry = allowlist::find(node, opset, &types)?;
        let output = first_output(node, &inputs)?;
        for (at, name) in node.output.iter().enumerate().filter(|(_, name)| !name.is_empty()) {
            let is_index = node.op_type == "TopK" && at == 1;
            if values.insert(name, if is_index { Int64.into() } else { output }).is_some() {
                return Err(format!("gives two values the name {}", Quoted(name)));
            }
        }
        nodes.push(Typed { entry, inputs: types, output: output.data_type });
    }
    for output in &graph.output {
        let data_type = declared(output)?;
        match values.get(output.name.as_str()) {
            Some(value) if value.is_clamped => return Err(too_large(&output.name)),
            Some(value) if value.data_type == data_type => {}
            _ => return Err(format!("computes no {data_type} output {}", Quoted(&output.name))),
        }
    }
    Ok(nodes)
}

fn first_output(node: &NodeProto, inputs: &[Option<Value>]) -> Result<Value, String> {
    let operator = node.op_type.as_str();
    let is_clamped = |at: &usize| inputs[*at].is_some_and(|input| input.is_clamped);
    let mut clamped = (0..inputs.len()).filter(is_clamped);
    // To Slice, any huge start or end means "as far as it goes". Exporters build lists of them.
    let misused = match operator {
        "Concat" | "Identity" | "Unsqueeze" if is_clamped(&0) || operator == "Concat" => {
            let data_type = inputs[0].map_or(Int64, |input| input.data_type);
            return Ok(Value { data_type, is_clamped: clamped.next().is_some() });
        }
        "Slice" => clamped.find(|at| ![1, 2].contains(at)),
        _ => clamped.next(),
    };
    if let Some(at) = misused {
        return Err(too_large(&node.input[at]));
    }

    let type_of = |at: usize| inputs.get(at).copied().flatten().map(|input| input.data_type);
    let data_type = match operator {
        "Constant" => return constant_node(node),
        "ConstantOfShape" => match node.attribute("value").and_then(|value| value.t.as_ref()) {
            Some(fill) => return constant(fill),
            None => Some(Fp32),
        },
        "Cast" => Some(supported(node.attribute("to").map_or(0, |to| to.i as i32))?),
        "CastLike" | "DequantizeLinear" | "Where" => type_of(1),
        "OneHot" => type_of(2),
        "QuantizeLinear" => type_of(2).or(Some(Uint8)),
        _ if is_among(node, GIVE_BOOL) => Some(Bool),
        _ if is_among(node, GIVE_INT64) => Some(Int64),
        _ => type_of(0),
    };
    data_type.map(Value::from).ok_or_else(|| format!("uses {operator} without an input"))
}

fn constant_node(node: &NodeProto) -> Result<Value, String> {
    let given = node.attribute.first().ok_or("has a Constant with no value")?;
    match (given.name.as_str(), &given.t) {
        ("value", Some(tensor)) => constant(tensor),
        ("value_int" | "value_ints", _) => Ok(wide(given.ints.iter().copied().chain([given.i]))),
        _ => Ok(Fp32.into()),
    }
}

fn constant(tensor: &TensorProto) -> Result<Value, String> {
    Ok(match supported(tensor.data_type)? {
        Int64 => wide(tensor.integers()),
        data_type => data_type.into(),
    })
}

fn wide(mut integers: impl Iterator<Item = i64>) -> Value {
    Value { data_type: Int64, is_clamped: integers.any(|integer| i32::try_from(integer).is_err()) }
}

fn declared(value: &ValueInfoProto) -> Result<DataType, String> {
    let not_a_tensor = || format!("has {}, which is not a typed tensor", Quoted(&value.name));
    supported(value.tensor().ok_or_else(not_a_tensor)?.elem_type)
}

fn supported(element_type: i32) -> Result<DataType, String> {
    match data_type(element_type) {
        Some(data_type @ (Fp32 | Int64 | Int32 | Int8 | Uint8 | Bool)) => Ok(data_type),
        Some(other) => Err(format!("uses {other}")),
        None => Err(format!("uses ONNX element type {element_type}")),
    }
}

fn too_large(name: &str) -> String {
    format!("has an INT64 constant, {}, that does not fit in 32 bits", Quoted(name))
}
