//! The uses of an operator for which rten loads a graph and then gives other results than ONNX
//! Runtime. Each is a case in `tests/test_engines.py`.

use super::{
    flow::is_among,
    schema::{GraphProto, ModelProto, NodeProto},
};

/// The error completes "it ...".
pub fn check(model: &ModelProto, graph: &GraphProto) -> Result<(), String> {
    for node in &graph.node {
        let operator = &node.op_type;
        let says = |name, value: &str| node.attribute(name).is_some_and(|given| given.s == value);
        if is_among(node, "ArgMax ArgMin") {
            return Err(format!("uses {operator}, whose ties rten breaks the other way"));
        } else if operator == "Sign" {
            return Err("uses Sign, which rten gets wrong at 0".to_owned());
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
    let declared = graph.input.iter().chain(&graph.output).chain(&graph.value_info);
    let mut ranks = declared
        .filter(|value| node.input.contains(&value.name) || node.output.contains(&value.name))
        .filter_map(|value| Some(value.tensor()?.shape.as_ref()?.dim.len() as i64));
    // PyTorch's exporter moves the axis to the end first.
    !is_old || axis == -1 || model.producer_name == "pytorch" || ranks.any(|rank| rank - 1 == axis)
}
