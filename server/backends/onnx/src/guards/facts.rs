//! Infers what is certain about each value in a graph, so that a node which cannot fault gets no
//! guard.
//!
//! A guard hides its node from ONNX Runtime's operator fusions, and so costs speed. Most guards are
//! not needed: a division is usually of floats or by a positive constant, and a convolution's
//! weights usually have a fixed shape. Where a fact is unknown, the node gets its guard.

use std::collections::HashMap;

use despina_tensor::DataType;

use crate::graph::schema::{GraphProto, INT32, INT64, NodeProto, TensorProto, data_type};

/// The operators whose first output always holds floats.
const RETURN_FLOATS: &str = "AveragePool BatchNormalization Ceil Conv ConvTranspose Cos \
    DequantizeLinear Elu Exp Floor GRU Gelu GlobalAveragePool HardSigmoid HardSwish \
    InstanceNormalization LSTM LayerNormalization LeakyRelu Log LogSoftmax LpNormalization \
    Reciprocal Round Sigmoid Sin Softmax Softplus Sqrt Tanh";

/// The operators whose first output has the type of their first input.
const KEEP_TYPE: &str = "Abs Clip Compress CumSum Erf Expand Flatten Gather GatherElements GatherND \
    Identity MaxPool Neg Pad Pow ReduceL1 ReduceL2 ReduceLogSumExp ReduceMax ReduceMean ReduceMin \
    ReduceProd ReduceSum ReduceSumSquare Relu Reshape Resize ScatterND Slice Split Squeeze \
    StringNormalizer Tile Transpose Trilu Unsqueeze";

/// The operators whose inputs and outputs all have one type.
const SHARE_TYPE: &str =
    "Add Concat Div Einsum Gemm MatMul Max Mean Min Mod Mul PRelu Range StringConcat Sub Sum";

/// What is certain about one value. The default is that nothing is.
#[derive(Clone, Copy, Default)]
pub struct ValueFacts {
    /// The class of the elements, or `None` if they are of another type or the type is unknown.
    pub class: Option<ElementClass>,
    /// Whether the shape is the same for every request.
    pub has_fixed_shape: bool,
    /// Whether no request can change the value at all.
    pub is_constant: bool,
    /// Whether all elements are integers from 1 to the largest INT32.
    pub is_positive: bool,
    pub rank: Option<usize>,
}

/// The element types that the guards' rules tell apart.
#[derive(Clone, Copy, PartialEq)]
pub enum ElementClass {
    Float,
    String,
}

/// The facts about the values of one graph or function. A subgraph also sees the enclosing scopes.
#[derive(Default)]
pub struct FactScope<'a> {
    values: HashMap<&'a str, ValueFacts>,
    outer: Option<&'a FactScope<'a>>,
}

impl<'a> FactScope<'a> {
    /// Starts from a graph's initializers and inputs. `outer` is `None` for the main graph.
    pub fn of_graph(graph: &'a GraphProto, outer: Option<&'a Self>) -> Self {
        let mut values = HashMap::new();
        for tensor in &graph.initializer {
            values.insert(tensor.name.as_str(), ValueFacts::of_tensor(tensor));
        }
        for input in &graph.input {
            // A request may override an initializer that is also an input, so only its rank is kept.
            let initializer = values.get(input.name.as_str()).copied().unwrap_or_default();
            let is_static =
                input.dims().is_some_and(|dims| dims.iter().all(|dim| dim.size().is_some()));
            let facts = ValueFacts {
                class: input.tensor().and_then(|tensor| ElementClass::of(tensor.elem_type)),
                // ONNX Runtime enforces declared shapes only for the inputs of the main graph.
                has_fixed_shape: is_static && outer.is_none(),
                rank: initializer.rank,
                ..ValueFacts::default()
            };
            values.insert(&input.name, facts);
        }
        Self { values, outer }
    }

    /// Returns the facts about one of a node's inputs. There are none if the input is left out.
    pub fn input_facts(&self, node: &NodeProto, index: usize) -> ValueFacts {
        node.input_name(index).map(|name| self.look_up(name)).unwrap_or_default()
    }

    fn look_up(&self, name: &str) -> ValueFacts {
        match (self.values.get(name), self.outer) {
            (Some(&facts), _) => facts,
            (None, Some(outer)) => outer.look_up(name),
            (None, None) => ValueFacts::default(),
        }
    }

    /// Records the facts about the node's first output, or about all outputs of a `Split`.
    pub fn infer_outputs(&mut self, node: &'a NodeProto) {
        if !node.is_standard() || node.subgraphs().next().is_some() {
            return;
        }
        let facts = self.first_output_facts(node);
        let count = if node.op_type == "Split" { node.output.len() } else { 1 };
        self.values.extend(node.output.iter().take(count).map(|name| (name.as_str(), facts)));
    }

    fn first_output_facts(&self, node: &NodeProto) -> ValueFacts {
        let first = self.input_facts(node, 0);
        let inputs =
            || node.input.iter().filter(|name| !name.is_empty()).map(|name| self.look_up(name));
        let cast_target = node.int_attribute("to", 0) as i32;
        let class = match node.op_type.as_str() {
            "Constant" => return ValueFacts::of_constant_node(node),
            "Cast" => ElementClass::of(cast_target),
            "CastLike" | "Where" => self.input_facts(node, 1).class,
            _ if node.is_one_of(RETURN_FLOATS) => Some(ElementClass::Float),
            _ if node.is_one_of(KEEP_TYPE) => first.class,
            _ if node.is_one_of(SHARE_TYPE) => inputs().find_map(|input| input.class),
            _ => None,
        };
        let keeps_values = node.is_one_of("Identity Reshape Squeeze Unsqueeze")
            || (node.op_type == "Cast" && [INT32, INT64].contains(&cast_target));
        let keeps_shape = node.is_one_of("Cast DequantizeLinear Identity QuantizeLinear");
        let is_constant = inputs().all(|input| input.is_constant);
        ValueFacts {
            class,
            has_fixed_shape: is_constant || (keeps_shape && first.has_fixed_shape),
            is_constant,
            is_positive: keeps_values && first.is_positive,
            rank: if keeps_shape { first.rank } else { None },
        }
    }
}

impl ValueFacts {
    fn of_tensor(tensor: &TensorProto) -> Self {
        let has_integers = [INT32, INT64].contains(&tensor.data_type);
        let is_readable = has_integers && tensor.external_location().is_none();
        Self {
            class: ElementClass::of(tensor.data_type),
            has_fixed_shape: true,
            is_constant: true,
            is_positive: is_readable && tensor.integers().all(is_positive_int32),
            rank: Some(tensor.dims.len()),
        }
    }

    fn of_constant_node(node: &NodeProto) -> Self {
        let constant = Self { has_fixed_shape: true, is_constant: true, ..Self::default() };
        let Some(value) = node.attribute.first() else { return constant };
        match (value.name.as_str(), &value.t) {
            (_, Some(tensor)) => Self::of_tensor(tensor),
            ("value_float" | "value_floats", _) => {
                Self { class: Some(ElementClass::Float), ..constant }
            }
            ("value_int", _) => Self { is_positive: is_positive_int32(value.i), ..constant },
            _ => constant,
        }
    }
}

/// The upper bound keeps the integer positive through a `Cast` to INT32.
fn is_positive_int32(integer: i64) -> bool {
    (1..=i32::MAX.into()).contains(&integer)
}

impl ElementClass {
    fn of(element_type: i32) -> Option<Self> {
        match data_type(element_type)? {
            DataType::Fp16 | DataType::Bf16 | DataType::Fp32 | DataType::Fp64 => Some(Self::Float),
            DataType::Bytes => Some(Self::String),
            _ => None,
        }
    }
}
