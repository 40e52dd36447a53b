//! What the values in a request can steer: the shapes in a graph, how much it computes, and which
//! memory it touches.
//!
//! An operator that is not listed here is assumed to let them steer everything.

use std::collections::HashSet;

use super::schema::{GraphProto, ModelProto, NodeProto};

/// No input of these is read as a size.
const PLAIN: &str = "Abs Acos Add And ArgMax ArgMin Asin Atan AveragePool BatchNormalization Cast \
    CastLike Ceil Clip Concat Constant Conv ConvInteger ConvTranspose Cos Cosh CumSum DepthToSpace \
    DequantizeLinear Div DynamicQuantizeLinear Einsum Elu Equal Erf Exp Flatten Floor Gather \
    GatherElements GatherND Gelu Gemm GlobalAveragePool GlobalMaxPool Greater GreaterOrEqual \
    HardSigmoid HardSwish Identity InstanceNormalization IsInf IsNaN LayerNormalization LeakyRelu \
    Less LessOrEqual Log LogSoftmax LpNormalization MatMul MatMulInteger Max MaxPool Mean Min Mod \
    Mul Neg Not Or PRelu Pow QuantizeLinear Reciprocal Relu Round ScatterND Selu Shape Sigmoid Sign \
    Sin Sinh Size Softmax Softplus Softsign SpaceToDepth Sqrt Sub Sum Tan Tanh Transpose Trilu Where Xor";

/// Every input of these but the first is a size, an axis or a bound.
const SIZED: &str = "Expand Pad ReduceL1 ReduceL2 ReduceLogSumExp ReduceMax ReduceMean ReduceMin \
    ReduceProd ReduceSum ReduceSumSquare Reshape Resize Slice Split Squeeze Tile TopK Unsqueeze";

/// The inputs of these after the first hold indices or divisors.
const INDEXED: &str = "CumSum Div Gather GatherElements GatherND Mod ScatterND Trilu";

/// Classical models, whose work for a row is bounded by the model's size.
const CLASSICAL: &str = "LinearClassifier LinearRegressor Normalizer Scaler TreeEnsembleClassifier TreeEnsembleRegressor";

/// An optimiser may remove one of these, or run it in place, leaving its output a view of its input.
const MAY_ALIAS: &str = "Add Cast CastLike Concat Div Expand Flatten Identity Mul Pad Reshape Slice \
    Split Squeeze Sub Tile Transpose Unsqueeze";

pub fn is_among(node: &NodeProto, operators: &str) -> bool {
    operators.split(' ').any(|operator| operator == node.op_type)
}

pub fn follows_shapes(graph: &GraphProto) -> bool {
    // The length of a string is a size that no shape shows.
    let is_numeric = |value: &super::schema::ValueInfoProto| {
        value
            .tensor()
            .and_then(|tensor| super::data_type(tensor.elem_type))
            .is_some_and(|kind| kind.byte_size().is_some())
    };
    let mut from_values: HashSet<&str> =
        graph.input.iter().map(|input| input.name.as_str()).collect();
    graph.input.iter().all(is_numeric)
        && graph.node.iter().all(|node| {
            let sizes = match node.domain.as_str() {
                "" | "ai.onnx" if is_among(node, PLAIN) => &[],
                "" | "ai.onnx" if is_among(node, SIZED) => node.input.get(1..).unwrap_or_default(),
                "" | "ai.onnx" if is_among(node, "ConstantOfShape Range") => &node.input[..],
                "ai.onnx.ml" if is_among(node, CLASSICAL) => &[],
                _ => return false,
            };
            let reads_values =
                |inputs: &[String]| inputs.iter().any(|input| from_values.contains(input.as_str()));
            if reads_values(sizes) {
                return false;
            }
            if reads_values(&node.input) && !is_among(node, "Shape Size") {
                from_values.extend(node.output.iter().map(String::as_str));
            }
            true
        })
}

/// Whether one of the operators is anywhere in a model, whose main graph is given apart.
pub fn uses_any(model: &ModelProto, graph: &GraphProto, operators: &str) -> bool {
    fn has(nodes: &[NodeProto], operators: &str) -> bool {
        let is_inside = |node: &NodeProto| node.subgraphs().any(|it| has(&it.node, operators));
        nodes.iter().any(|node| is_among(node, operators) || is_inside(node))
    }
    has(&graph.node, operators) || model.functions.iter().any(|it| has(&it.node, operators))
}

/// The values that an operator may check and then read again, as indices, sizes or keys to sort by.
/// If one changed in between, the operator could reach outside its memory.
pub fn must_hold_still<'a>(graph: &'a GraphProto, found: &mut HashSet<&'a str>) {
    for node in graph.node.iter().rev() {
        node.subgraphs().for_each(|subgraph| must_hold_still(subgraph, found));
        let feeds_one = node.output.iter().any(|output| found.contains(output.as_str()));
        let trusted = match node.domain.as_str() {
            _ if feeds_one && is_among(node, MAY_ALIAS) => 0,
            "" | "ai.onnx" if node.op_type == "TopK" => 0,
            "" | "ai.onnx" if is_among(node, SIZED) || is_among(node, INDEXED) => 1,
            "" | "ai.onnx" if is_among(node, PLAIN) => usize::MAX,
            "ai.onnx.ml" if is_among(node, CLASSICAL) => usize::MAX,
            _ => 0,
        };
        found.extend(node.input.iter().skip(trusted).map(String::as_str));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::graph::schema::{TensorTypeProto, TypeProto, ValueInfoProto};

    /// Each node is "output = operator input input ...", and `x` is the graph's input.
    fn graph(nodes: &[&str]) -> GraphProto {
        let node = |text: &&str| {
            let words: Vec<_> = text.split(' ').map(str::to_owned).collect();
            NodeProto {
                output: words[..1].into(),
                op_type: words[2].clone(),
                input: words[3..].into(),
                ..Default::default()
            }
        };
        let tensor_type = Some(TensorTypeProto { elem_type: 7, shape: None });
        let x = ValueInfoProto { name: "x".into(), r#type: Some(TypeProto { tensor_type }) };
        GraphProto { node: nodes.iter().map(node).collect(), input: vec![x], ..Default::default() }
    }

    fn follows(nodes: &[&str]) -> bool {
        follows_shapes(&graph(nodes))
    }

    #[test]
    fn an_input_must_hold_still_if_it_may_itself_be_read_as_an_index() {
        for (nodes, expected) in [
            (&["flat = Flatten x", "y = Gather table flat"][..], true),
            (&["y = NonZero x"], true),
            (&["y = Gather x first"], false),
            (&["copy = Abs x", "y = Gather table copy"], false),
        ] {
            let (graph, mut found) = (graph(nodes), HashSet::new());
            must_hold_still(&graph, &mut found);
            assert_eq!(found.contains("x"), expected, "{nodes:?}");
        }
    }

    #[test]
    fn a_size_may_come_from_a_shape_but_not_from_a_value() {
        assert!(follows(&["s = Shape x", "t = Mul s two", "y = Expand x t"]));
        assert!(!follows(&["t = Mul x two", "y = Expand ones t"]));
        assert!(!follows(&["y = Range zero x one"]));
        assert!(!follows(&["y = Loop ten"]));
    }
}
