//! Data-flow analysis of what the values in a request can control.
//!
//! Most operators treat their inputs as plain numbers. Some read an input as a size, as `Expand`
//! does, or as an index, as `Gather` does. If a request's values reach such an input, they control
//! how much the graph computes or which memory it touches, and some shortcuts become unsafe:
//!
//! - [`is_shape_determined`] tells whether a run's cost and output shapes can be predicted from an
//!   earlier run with the same input shapes.
//! - [`collect_reread_values`] tells which tensors must not be used in a client's shared memory.
//!
//! Both are conservative. An operator that is not listed here is assumed to let its inputs control
//! everything.

use std::collections::HashSet;

use super::schema::{GraphProto, ModelProto, NodeProto, ValueInfoProto, data_type};

/// The operators that read none of their inputs as a size.
const NO_SIZE_INPUTS: &str = "Abs Acos Add And ArgMax ArgMin Asin Atan AveragePool BatchNormalization Cast \
    CastLike Ceil Clip Concat Constant Conv ConvInteger ConvTranspose Cos Cosh CumSum DepthToSpace \
    DequantizeLinear Div DynamicQuantizeLinear Einsum Elu Equal Erf Exp Flatten Floor Gather \
    GatherElements GatherND Gelu Gemm GlobalAveragePool GlobalMaxPool Greater GreaterOrEqual \
    HardSigmoid HardSwish Identity InstanceNormalization IsInf IsNaN LayerNormalization LeakyRelu \
    Less LessOrEqual Log LogSoftmax LpNormalization MatMul MatMulInteger Max MaxPool Mean Min Mod \
    Mul Neg Not Or PRelu Pow QuantizeLinear Reciprocal Relu Round ScatterND Selu Shape Sigmoid Sign \
    Sin Sinh Size Softmax Softplus Softsign SpaceToDepth Sqrt Sub Sum Tan Tanh Transpose Trilu Where Xor";

/// The operators whose inputs after the first are all sizes, axes or bounds.
const LATER_INPUTS_ARE_SIZES: &str = "Expand Pad ReduceL1 ReduceL2 ReduceLogSumExp ReduceMax ReduceMean ReduceMin \
    ReduceProd ReduceSum ReduceSumSquare Reshape Resize Slice Split Squeeze Tile TopK Unsqueeze";

/// The operators whose inputs after the first hold indices or divisors.
const LATER_INPUTS_ARE_INDICES: &str =
    "CumSum Div Gather GatherElements GatherND Mod ScatterND Trilu";

/// The operators of `ai.onnx.ml` whose work for each row is bounded by the model's size.
const CLASSICAL_ML: &str = "LinearClassifier LinearRegressor Normalizer Scaler TreeEnsembleClassifier TreeEnsembleRegressor";

/// The operators that an optimiser may remove or run in place, which leaves the output a view of
/// the input.
const MAY_ALIAS: &str = "Add Cast CastLike Concat Div Expand Flatten Identity Mul Pad Reshape Slice \
    Split Squeeze Sub Tile Transpose Unsqueeze";

/// Whether the shapes of the inputs determine the shapes of the outputs and the amount of work.
///
/// That holds if no size in the graph is computed from a request's values. `Expand(x, Shape(y))`
/// passes, and `Expand(x, y)` does not.
pub fn is_shape_determined(graph: &GraphProto) -> bool {
    // The length of a string is a size that no shape shows.
    if !graph.input.iter().all(is_numeric) {
        return false;
    }
    let mut value_dependent: HashSet<&str> =
        graph.input.iter().map(|input| input.name.as_str()).collect();
    for node in &graph.node {
        let Some(size_inputs) = size_inputs(node) else { return false };
        let depends_on_values =
            |inputs: &[String]| inputs.iter().any(|input| value_dependent.contains(input.as_str()));
        if depends_on_values(size_inputs) {
            return false;
        }
        if depends_on_values(&node.input) && !node.is_one_of("Shape Size") {
            value_dependent.extend(node.output.iter().map(String::as_str));
        }
    }
    true
}

fn is_numeric(value: &ValueInfoProto) -> bool {
    let element = value.tensor().and_then(|tensor| data_type(tensor.elem_type));
    element.is_some_and(|element| element.byte_size().is_some())
}

/// Returns the inputs that the node reads as sizes, or `None` if its operator is not listed.
fn size_inputs(node: &NodeProto) -> Option<&[String]> {
    Some(match node.domain.as_str() {
        "" | "ai.onnx" if node.is_one_of(NO_SIZE_INPUTS) => &[],
        "" | "ai.onnx" if node.is_one_of(LATER_INPUTS_ARE_SIZES) => {
            node.input.get(1..).unwrap_or_default()
        }
        "" | "ai.onnx" if node.is_one_of("ConstantOfShape Range") => &node.input[..],
        "ai.onnx.ml" if node.is_one_of(CLASSICAL_ML) => &[],
        _ => return None,
    })
}

/// Whether any of the space-separated `operators` occurs in the model, including its subgraphs and
/// functions. `graph` is the model's main graph.
pub fn uses_any(model: &ModelProto, graph: &GraphProto, operators: &str) -> bool {
    fn occurs_in(nodes: &[NodeProto], operators: &str) -> bool {
        nodes.iter().any(|node| {
            node.is_one_of(operators)
                || node.subgraphs().any(|subgraph| occurs_in(&subgraph.node, operators))
        })
    }
    occurs_in(&graph.node, operators)
        || model.functions.iter().any(|function| occurs_in(&function.node, operators))
}

/// Adds to `found` the values that an operator may check and then read again, as indices, sizes or
/// sort keys.
///
/// If a client changed such a value between the two reads, the operator could reach outside its
/// memory. The nodes are walked backwards, so that the danger also spreads to whatever a found
/// value may be a view of.
pub fn collect_reread_values<'a>(graph: &'a GraphProto, found: &mut HashSet<&'a str>) {
    for node in graph.node.iter().rev() {
        for subgraph in node.subgraphs() {
            collect_reread_values(subgraph, found);
        }
        let output_is_reread = node.output.iter().any(|output| found.contains(output.as_str()));
        // This many of the node's inputs, from the first on, are safe in a client's memory.
        let safe_inputs = match node.domain.as_str() {
            _ if output_is_reread && node.is_one_of(MAY_ALIAS) => 0,
            "" | "ai.onnx" if node.op_type == "TopK" => 0,
            "" | "ai.onnx" if node.is_one_of(LATER_INPUTS_ARE_SIZES) => 1,
            "" | "ai.onnx" if node.is_one_of(LATER_INPUTS_ARE_INDICES) => 1,
            "" | "ai.onnx" if node.is_one_of(NO_SIZE_INPUTS) => usize::MAX,
            "ai.onnx.ml" if node.is_one_of(CLASSICAL_ML) => usize::MAX,
            _ => 0,
        };
        found.extend(node.input.iter().skip(safe_inputs).map(String::as_str));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::graph::schema::{INT64, TensorTypeProto, TypeProto};

    /// Builds a graph whose input is `x`, from nodes written as "output = operator input input ...".
    fn graph(nodes: &[&str]) -> GraphProto {
        let parse_node = |text: &&str| {
            let words: Vec<_> = text.split(' ').map(str::to_owned).collect();
            NodeProto {
                output: words[..1].into(),
                op_type: words[2].clone(),
                input: words[3..].into(),
                ..Default::default()
            }
        };
        let tensor_type = Some(TensorTypeProto { elem_type: INT64, shape: None });
        let x = ValueInfoProto { name: "x".into(), r#type: Some(TypeProto { tensor_type }) };
        let node = nodes.iter().map(parse_node).collect();
        GraphProto { node, input: vec![x], ..Default::default() }
    }

    #[test]
    fn an_input_needs_a_private_copy_if_it_may_itself_be_read_as_an_index() {
        for (nodes, expected) in [
            (&["flat = Flatten x", "y = Gather table flat"][..], true),
            (&["y = NonZero x"], true),
            (&["y = Gather x first"], false),
            (&["copy = Abs x", "y = Gather table copy"], false),
        ] {
            let graph = graph(nodes);
            let mut found = HashSet::new();
            collect_reread_values(&graph, &mut found);
            assert_eq!(found.contains("x"), expected, "{nodes:?}");
        }
    }

    #[test]
    fn a_size_may_come_from_a_shape_but_not_from_a_value() {
        let is_determined = |nodes: &[&str]| is_shape_determined(&graph(nodes));
        assert!(is_determined(&["s = Shape x", "t = Mul s two", "y = Expand x t"]));
        assert!(!is_determined(&["t = Mul x two", "y = Expand ones t"]));
        assert!(!is_determined(&["y = Range zero x one"]));
        assert!(!is_determined(&["y = Loop ten"]));
    }
}
