//! Builds the list of nodes that rten is given.
//!
//! Values in a graph are known by name. Each method that adds a node takes the names of its inputs
//! and returns the name of its output, so calls compose like arithmetic:
//!
//! ```text
//! let zero = builder.float(0.0);
//! let is_zero = builder.add("Equal", &[input, &zero]);
//! ```
//!
//! Some parameters, such as `axes`, are an attribute in one opset and an input in another. rten
//! accepts both forms in every opset, so added nodes use whichever is handier.

use std::collections::HashMap;

use crate::graph::schema::{AttributeProto, GraphProto, NodeProto, TensorProto};

/// The names of added values begin with this prefix, so a model's own names must not.
pub const NAME_PREFIX: &str = "despina::";

/// The new graph's nodes so far, in the order of execution.
pub struct GraphBuilder<'a> {
    /// The model's version of the standard operators.
    pub opset: i64,
    pub nodes: Vec<NodeProto>,
    /// The original graph's initializers and `Constant` nodes, by name.
    constants: HashMap<&'a str, &'a TensorProto>,
}

impl<'a> GraphBuilder<'a> {
    /// Starts an empty list of nodes that will replace those of `graph`.
    pub fn new(graph: &'a GraphProto, opset: i64) -> Self {
        let initializers = graph.initializer.iter().map(|tensor| (tensor.name.as_str(), tensor));
        let constant_nodes = graph.node.iter().filter(|node| node.op_type == "Constant");
        let node_values = constant_nodes.filter_map(|node| {
            Some((node.output.first()?.as_str(), node.attribute("value")?.t.as_ref()?))
        });
        Self { opset, nodes: Vec::new(), constants: initializers.chain(node_values).collect() }
    }

    /// Returns the value of a node's input, if that input is a constant of the original graph.
    pub fn constant_input(&self, node: &NodeProto, index: usize) -> Option<&'a TensorProto> {
        self.constants.get(node.input_name(index)?).copied()
    }

    /// Adds a node, and returns the name of its output.
    pub fn add(&mut self, operator: &str, inputs: &[&str]) -> String {
        self.add_with(operator, inputs, [])
    }

    /// Adds a node that has attributes, and returns the name of its output.
    pub fn add_with(
        &mut self,
        operator: &str,
        inputs: &[&str],
        attributes: impl IntoIterator<Item = AttributeProto>,
    ) -> String {
        let output = format!("{NAME_PREFIX}{}", self.nodes.len());
        self.nodes.push(NodeProto {
            input: inputs.iter().map(|&name| name.to_owned()).collect(),
            output: vec![output.clone()],
            name: format!("{output}::{operator}"),
            op_type: operator.to_owned(),
            attribute: attributes.into_iter().collect(),
            domain: String::new(),
        });
        output
    }

    /// Adds a constant scalar.
    pub fn float(&mut self, value: f32) -> String {
        self.add_with("Constant", &[], [AttributeProto::float("value_float", value)])
    }

    /// Adds a constant scalar.
    pub fn integer(&mut self, value: i64) -> String {
        self.add_with("Constant", &[], [AttributeProto::int("value_int", value)])
    }

    /// Adds a constant list.
    pub fn integers(&mut self, values: &[i64]) -> String {
        self.add_with("Constant", &[], [AttributeProto::ints("value_ints", values.to_vec())])
    }

    pub fn cast(&mut self, input: &str, element_type: i32) -> String {
        self.add_with("Cast", &[input], [AttributeProto::int("to", element_type.into())])
    }

    pub fn shape(&mut self, input: &str) -> String {
        self.add("Shape", &[input])
    }

    /// Adds the rank of `input`, as a list of one integer.
    pub fn rank(&mut self, input: &str) -> String {
        let shape = self.shape(input);
        self.shape(&shape)
    }

    /// Adds a `Reshape` in which a 0 in `shape` is a size like any other, and copies no dimension.
    pub fn reshape(&mut self, input: &str, shape: &str) -> String {
        self.add_with("Reshape", &[input, shape], [AttributeProto::int("allowzero", 1)])
    }

    /// Broadcasts `input` against `other`.
    pub fn expand_like(&mut self, input: &str, other: &str) -> String {
        let shape = self.shape(other);
        self.add("Expand", &[input, &shape])
    }

    /// Takes the first `count` elements of a list, where `count` is a list of one integer.
    pub fn take_first(&mut self, list: &str, count: &str) -> String {
        let start = self.integers(&[0]);
        self.add("Slice", &[list, &start, count])
    }

    /// Reduces a whole tensor to a scalar.
    pub fn reduce_all(&mut self, operator: &str, input: &str) -> String {
        self.add_with(operator, &[input], [AttributeProto::int("keepdims", 0)])
    }
}
