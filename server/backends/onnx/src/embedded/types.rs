//! Infers the element type of each value in a graph, and with it each node's entry in the allowlist.
//!
//! rten has only f32, i32, i8 and u8, and silently narrows every other type. That is exact for BOOL,
//! and for INT64 as long as no value leaves 32 bits. Three places see to that: this module checks the
//! constants, `values` checks the requests, and the `fits` guard checks what is computed from them.
//!
//! Each error here completes a sentence that begins with the model, as in "it uses FP64".

use std::collections::HashMap;

use despina_tensor::{
    DataType::{self, Bool, Fp32, Int8, Int32, Int64, Uint8},
    Quoted,
};

use super::allowlist::{self, AllowlistEntry};
use crate::graph::schema::{GraphProto, NodeProto, TensorProto, ValueInfoProto, data_type};

const RETURN_BOOL: &str = "Equal Greater GreaterOrEqual IsInf IsNaN Less LessOrEqual";
const RETURN_INT64: &str = "NonZero Shape Size";

/// The types at a node that rten may run.
pub struct NodeTypes {
    /// The line of the allowlist that allows the node.
    pub entry: &'static AllowlistEntry,
    /// The type of each input, or `None` for an input that is left out.
    pub inputs: Vec<Option<DataType>>,
    /// The type of the first output.
    pub output: DataType,
}

/// What is inferred about one value.
#[derive(Clone, Copy)]
struct InferredType {
    data_type: DataType,
    /// Whether the value holds an INT64 constant beyond 32 bits, which rten clamps.
    is_clamped: bool,
}

impl From<DataType> for InferredType {
    fn from(data_type: DataType) -> Self {
        Self { data_type, is_clamped: false }
    }
}

/// Returns the types at each of the graph's nodes, or the reason why rten may not run the graph.
pub fn infer(graph: &GraphProto, opset: i64) -> Result<Vec<NodeTypes>, String> {
    let mut values = HashMap::new();
    for tensor in &graph.initializer {
        values.insert(tensor.name.as_str(), type_of_tensor(tensor)?);
    }
    for input in &graph.input {
        values.entry(&input.name).or_insert(declared_type(input)?.into());
    }
    let mut nodes = Vec::new();
    for node in &graph.node {
        let look_up = |name: &String| match values.get(name.as_str()) {
            _ if name.is_empty() => Ok(None),
            Some(&value) => Ok(Some(value)),
            None => Err(format!("uses {} before any node has computed it", Quoted(name))),
        };
        let inputs: Vec<_> = node.input.iter().map(look_up).collect::<Result<_, _>>()?;
        let input_types: Vec<_> =
            inputs.iter().map(|input| input.map(|value| value.data_type)).collect();
        let entry = allowlist::find(node, opset, &input_types)?;
        let output = first_output_type(node, &inputs)?;
        for (index, name) in node.output.iter().enumerate().filter(|(_, name)| !name.is_empty()) {
            let holds_indices = node.op_type == "TopK" && index == 1;
            let inferred = if holds_indices { Int64.into() } else { output };
            if values.insert(name, inferred).is_some() {
                return Err(format!("gives two values the name {}", Quoted(name)));
            }
        }
        nodes.push(NodeTypes { entry, inputs: input_types, output: output.data_type });
    }
    for output in &graph.output {
        let data_type = declared_type(output)?;
        match values.get(output.name.as_str()) {
            Some(value) if value.is_clamped => return Err(too_large(&output.name)),
            Some(value) if value.data_type == data_type => {}
            _ => return Err(format!("computes no {data_type} output {}", Quoted(&output.name))),
        }
    }
    Ok(nodes)
}

/// Infers the type of a node's first output, and refuses a node that computes with a clamped value.
///
/// A clamped value is harmless only as a start or an end of a `Slice`, where any huge number means
/// "as far as it goes". Exporters build lists of those, so such a value may also pass through the
/// operators that build a list.
fn first_output_type(
    node: &NodeProto,
    inputs: &[Option<InferredType>],
) -> Result<InferredType, String> {
    let operator = node.op_type.as_str();
    let is_clamped = |index: &usize| inputs[*index].is_some_and(|input| input.is_clamped);
    let mut clamped_inputs = (0..inputs.len()).filter(is_clamped);
    let misused_input = match operator {
        "Concat" | "Identity" | "Unsqueeze" if is_clamped(&0) || operator == "Concat" => {
            let data_type = inputs[0].map_or(Int64, |input| input.data_type);
            return Ok(InferredType { data_type, is_clamped: clamped_inputs.next().is_some() });
        }
        "Slice" => clamped_inputs.find(|index| ![1, 2].contains(index)),
        _ => clamped_inputs.next(),
    };
    if let Some(index) = misused_input {
        return Err(too_large(&node.input[index]));
    }

    let input_type =
        |index: usize| inputs.get(index).copied().flatten().map(|input| input.data_type);
    let data_type = match operator {
        "Constant" => return type_of_constant_node(node),
        "ConstantOfShape" => match node.attribute("value").and_then(|value| value.t.as_ref()) {
            Some(fill) => return type_of_tensor(fill),
            None => Some(Fp32),
        },
        "Cast" => Some(supported_type(node.int_attribute("to", 0) as i32)?),
        "CastLike" | "DequantizeLinear" | "Where" => input_type(1),
        "OneHot" => input_type(2),
        "QuantizeLinear" => input_type(2).or(Some(Uint8)),
        _ if node.is_one_of(RETURN_BOOL) => Some(Bool),
        _ if node.is_one_of(RETURN_INT64) => Some(Int64),
        _ => input_type(0),
    };
    data_type.map(InferredType::from).ok_or_else(|| format!("uses {operator} without an input"))
}

fn type_of_constant_node(node: &NodeProto) -> Result<InferredType, String> {
    let value = node.attribute.first().ok_or("has a Constant with no value")?;
    match (value.name.as_str(), &value.t) {
        ("value", Some(tensor)) => type_of_tensor(tensor),
        ("value_int" | "value_ints", _) => {
            Ok(type_of_int64s(value.ints.iter().copied().chain([value.i])))
        }
        _ => Ok(Fp32.into()),
    }
}

fn type_of_tensor(tensor: &TensorProto) -> Result<InferredType, String> {
    Ok(match supported_type(tensor.data_type)? {
        Int64 => type_of_int64s(tensor.integers()),
        data_type => data_type.into(),
    })
}

fn type_of_int64s(mut integers: impl Iterator<Item = i64>) -> InferredType {
    let is_clamped = integers.any(|integer| i32::try_from(integer).is_err());
    InferredType { data_type: Int64, is_clamped }
}

fn declared_type(value: &ValueInfoProto) -> Result<DataType, String> {
    let not_a_tensor = || format!("has {}, which is not a typed tensor", Quoted(&value.name));
    supported_type(value.tensor().ok_or_else(not_a_tensor)?.elem_type)
}

/// Converts one of ONNX's element types, provided that rten can represent it exactly.
fn supported_type(element_type: i32) -> Result<DataType, String> {
    match data_type(element_type) {
        Some(data_type @ (Fp32 | Int64 | Int32 | Int8 | Uint8 | Bool)) => Ok(data_type),
        Some(other) => Err(format!("uses {other}")),
        None => Err(format!("uses ONNX element type {element_type}")),
    }
}

fn too_large(name: &str) -> String {
    format!("has an INT64 constant, {}, that does not fit in 32 bits", Quoted(name))
}
