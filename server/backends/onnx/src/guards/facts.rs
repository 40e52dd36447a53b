//! What is sure of each value in a graph, so that nodes which cannot go wrong get no guard. A guard
//! hides a node from ONNX Runtime's fusions, and most divisions are of floats or by a constant.

use std::collections::HashMap;

use despina_tensor::DataType;

use crate::graph::{
    flow::is_among,
    schema::{GraphProto, INT32, INT64, NodeProto, TensorProto, data_type},
};

const GIVE_FLOATS: &str = "AveragePool BatchNormalization Ceil Conv ConvTranspose Cos \
    DequantizeLinear Elu Exp Floor GRU Gelu GlobalAveragePool HardSigmoid HardSwish \
    InstanceNormalization LSTM LayerNormalization LeakyRelu Log LogSoftmax LpNormalization \
    Reciprocal Round Sigmoid Sin Softmax Softplus Sqrt Tanh";

/// Their outputs have the type of their first input.
const KEEP_TYPE: &str = "Abs Clip Compress CumSum Erf Expand Flatten Gather GatherElements GatherND \
    Identity MaxPool Neg Pad Pow ReduceL1 ReduceL2 ReduceLogSumExp ReduceMax ReduceMean ReduceMin \
    ReduceProd ReduceSum ReduceSumSquare Relu Reshape Resize ScatterND Slice Split Squeeze \
    StringNormalizer Tile Transpose Trilu Unsqueeze";

/// All of their inputs and outputs have one type.
const SHARE_TYPE: &str =
    "Add Concat Div Einsum Gemm MatMul Max Mean Min Mod Mul PRelu Range StringConcat Sub Sum";

#[derive(Clone, Copy, Default)]
pub struct Facts {
    /// `None` for any other type, and where the type is not known.
    pub kind: Option<Kind>,
    /// No request can change its shape.
    pub has_fixed_shape: bool,
    /// No request can change it at all.
    pub is_constant: bool,
    /// It holds integers from 1 to the largest INT32.
    pub is_positive: bool,
    pub rank: Option<usize>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Float,
    String,
}

/// The values of a graph or a function, within those of the graphs around it.
#[derive(Default)]
pub struct Scope<'a> {
    values: HashMap<&'a str, Facts>,
    outer: Option<&'a Scope<'a>>,
}

impl<'a> Scope<'a> {
    pub fn of_graph(graph: &'a GraphProto, outer: Option<&'a Self>) -> Self {
        let constants = graph.initializer.iter().map(|it| (it.name.as_str(), Facts::of(it)));
        let mut values = HashMap::<_, Facts>::from_iter(constants);
        for input in &graph.input {
            // A request may override an initializer that is also an input.
            let default = values.get(input.name.as_str()).copied().unwrap_or_default();
            let dims = input.tensor().and_then(|tensor| tensor.shape.as_ref()).map(|it| &it.dim);
            let is_static = dims.is_some_and(|dims| dims.iter().all(|dim| dim.size().is_some()));
            let facts = Facts {
                kind: input.tensor().and_then(|tensor| Kind::of(tensor.elem_type)),
                // ONNX Runtime holds only the main graph's inputs to their declared shapes.
                has_fixed_shape: is_static && outer.is_none(),
                rank: default.rank,
                ..Facts::default()
            };
            values.insert(&input.name, facts);
        }
        Self { values, outer }
    }

    /// Of a node's input. Nothing is known of one that is left out.
    pub fn input(&self, node: &NodeProto, at: usize) -> Facts {
        node.given(at).map(|name| self.value(name)).unwrap_or_default()
    }

    fn value(&self, name: &str) -> Facts {
        let outside = || self.outer.map(|outer| outer.value(name));
        self.values.get(name).copied().or_else(outside).unwrap_or_default()
    }

    /// Notes what follows for the node's outputs.
    pub fn learn(&mut self, node: &'a NodeProto) {
        if !node.is_standard() || node.subgraphs().next().is_some() {
            return;
        }
        let facts = self.first_output(node);
        let count = if node.op_type == "Split" { node.output.len() } else { 1 };
        self.values.extend(node.output.iter().take(count).map(|name| (name.as_str(), facts)));
    }

    fn first_output(&self, node: &NodeProto) -> Facts {
        let first = self.input(node, 0);
        let inputs = || node.input.iter().filter(|it| !it.is_empty()).map(|it| self.value(it));
        let cast_to = node.attribute("to").map_or(0, |to| to.i as i32);
        let kind = match node.op_type.as_str() {
            "Constant" => return Facts::of_constant(node),
            "Cast" => Kind::of(cast_to),
            "CastLike" | "Where" => self.input(node, 1).kind,
            _ if is_among(node, GIVE_FLOATS) => Some(Kind::Float),
            _ if is_among(node, KEEP_TYPE) => first.kind,
            _ if is_among(node, SHARE_TYPE) => inputs().find_map(|input| input.kind),
            _ => None,
        };
        let keeps_values = is_among(node, "Identity Reshape Squeeze Unsqueeze")
            || (node.op_type == "Cast" && [INT32, INT64].contains(&cast_to));
        let keeps_shape = is_among(node, "Cast DequantizeLinear Identity QuantizeLinear");
        let is_constant = inputs().all(|input| input.is_constant);
        Facts {
            kind,
            has_fixed_shape: is_constant || (keeps_shape && first.has_fixed_shape),
            is_constant,
            is_positive: keeps_values && first.is_positive,
            rank: first.rank.filter(|_| keeps_shape),
        }
    }
}

impl Facts {
    fn of(tensor: &TensorProto) -> Self {
        let has_integers = [INT32, INT64].contains(&tensor.data_type);
        let is_readable = has_integers && tensor.location().is_none();
        Self {
            kind: Kind::of(tensor.data_type),
            has_fixed_shape: true,
            is_constant: true,
            is_positive: is_readable && tensor.integers().all(is_positive),
            rank: Some(tensor.dims.len()),
        }
    }

    fn of_constant(node: &NodeProto) -> Self {
        let unknown = Self { has_fixed_shape: true, is_constant: true, ..Self::default() };
        let Some(value) = node.attribute.first() else { return unknown };
        match (value.name.as_str(), &value.t) {
            (_, Some(tensor)) => Self::of(tensor),
            ("value_float" | "value_floats", _) => Self { kind: Some(Kind::Float), ..unknown },
            ("value_int", _) => Self { is_positive: is_positive(value.i), ..unknown },
            _ => unknown,
        }
    }
}

fn is_positive(integer: i64) -> bool {
    (1..=i32::MAX.into()).contains(&integer)
}

impl Kind {
    fn of(element_type: i32) -> Option<Self> {
        match data_type(element_type)? {
            DataType::Fp16 | DataType::Bf16 | DataType::Fp32 | DataType::Fp64 => Some(Self::Float),
            DataType::Bytes => Some(Self::String),
            _ => None,
        }
    }
}
