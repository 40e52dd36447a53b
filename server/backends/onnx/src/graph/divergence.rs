//! The uses of an operator for which rten loads a graph and then gives other results than ONNX
//! Runtime, found by running both on ONNX's own cases for each operator and on edge cases.

use super::{
    flow::is_among,
    schema::{GraphProto, ModelProto, NodeProto},
};

const DIFFERENT: &str = "ArgMax ArgMin DynamicQuantizeLinear NonMaxSuppression Sign";

/// The error completes "it ...".
pub fn check(model: &ModelProto, graph: &GraphProto) -> Result<(), String> {
    for node in &graph.node {
        let operator = &node.op_type;
        let says = |name, value: &str| node.attribute(name).is_some_and(|given| given.s == value);
        if is_among(node, DIFFERENT) {
            return Err(format!("uses {operator}, where rten differs on ties or edge cases"));
        } else if operator == "MatMul"
            && node.input.iter().any(|input| rank(graph, input) == Some(1))
        {
            return Err("uses MatMul on a vector".to_owned());
        } else if says("auto_pad", "SAME_LOWER") {
            return Err(format!("uses {operator} with SAME_LOWER padding"));
        } else if says("mode", "cubic") {
            return Err(format!("uses a cubic {operator}"));
        } else if is_among(node, "Softmax LogSoftmax") && !means_one_axis(model, graph, node) {
            return Err(format!("uses {operator} as opsets before 13 define it"));
        }
        node.subgraphs().try_for_each(|subgraph| check(model, subgraph))?;
    }
    Ok(())
}

/// Before opset 13, the operator spans its axis and all that follow. rten takes the axis alone.
fn means_one_axis(model: &ModelProto, graph: &GraphProto, node: &NodeProto) -> bool {
    let is_old = model
        .opset_import
        .iter()
        .any(|opset| matches!(&*opset.domain, "" | "ai.onnx") && opset.version < 13);
    let axis = node.attribute("axis").map_or(1, |axis| axis.i);
    let mut ranks = node.input.iter().chain(&node.output).filter_map(|name| rank(graph, name));
    // PyTorch's exporter moves the axis to the end first.
    !is_old
        || axis == -1
        || model.producer_name == "pytorch"
        || ranks.any(|rank| rank as i64 - 1 == axis)
}

/// As far as the graph states it.
fn rank(graph: &GraphProto, name: &str) -> Option<usize> {
    let mut declared = graph.input.iter().chain(&graph.output).chain(&graph.value_info);
    let constant = graph.initializer.iter().find(|tensor| tensor.name == name);
    let stated =
        || Some(declared.find(|value| value.name == name)?.tensor()?.shape.as_ref()?.dim.len());
    constant.map(|tensor| tensor.dims.len()).or_else(stated)
}
