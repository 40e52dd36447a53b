//! Writes the nodes of the graph that rten is given.
//!
//! rten reads an attribute or an input alike in every opset, so added nodes take whichever is handier.

use std::collections::HashMap;

use crate::graph::schema::{AttributeProto, GraphProto, NodeProto, TensorProto};

/// The names of added values begin with this, so no name in a model may.
pub const PREFIX: &str = "despina::";

pub struct Builder<'a> {
    pub opset: i64,
    pub nodes: Vec<NodeProto>,
    /// What the model itself holds, by name.
    constants: HashMap<&'a str, &'a TensorProto>,
}

impl<'a> Builder<'a> {
    pub fn new(graph: &'a GraphProto, opset: i64) -> Self {
        let initializers = graph.initializer.iter().map(|tensor| (tensor.name.as_str(), tensor));
        let nodes = graph.node.iter().filter(|node| node.op_type == "Constant");
        let in_nodes = nodes.filter_map(|node| {
            Some((node.output.first()?.as_str(), node.attribute("value")?.t.as_ref()?))
        });
        Self { opset, nodes: Vec::new(), constants: initializers.chain(in_nodes).collect() }
    }

    /// A node's input, if it is a constant of the model.
    pub fn constant(&self, node: &NodeProto, at: usize) -> Option<&'a TensorProto> {
        self.constants.get(node.given(at)?).copied()
    }

    /// Adds a node, and gives the name of its output.
    pub fn add(&mut self, operator: &str, inputs: &[&str]) -> String {
        self.add_with(operator, inputs, [])
    }

    pub fn add_with(
        &mut self,
        operator: &str,
        inputs: &[&str],
        attributes: impl IntoIterator<Item = AttributeProto>,
    ) -> String {
        let output = format!("{PREFIX}{}", self.nodes.len());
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

    pub fn float(&mut self, value: f32) -> String {
        self.add_with("Constant", &[], [AttributeProto::float("value_float", value)])
    }

    pub fn integer(&mut self, value: i64) -> String {
        self.add_with("Constant", &[], [AttributeProto::int("value_int", value)])
    }

    pub fn integers(&mut self, values: &[i64]) -> String {
        self.add_with("Constant", &[], [AttributeProto::ints("value_ints", values.to_vec())])
    }

    pub fn cast(&mut self, input: &str, element_type: i32) -> String {
        self.add_with("Cast", &[input], [AttributeProto::int("to", element_type.into())])
    }

    pub fn shape(&mut self, input: &str) -> String {
        self.add("Shape", &[input])
    }

    /// As a list of one integer.
    pub fn rank(&mut self, input: &str) -> String {
        let shape = self.shape(input);
        self.shape(&shape)
    }

    /// A 0 in `shape` is a size like any other.
    pub fn reshape(&mut self, input: &str, shape: &str) -> String {
        self.add_with("Reshape", &[input, shape], [AttributeProto::int("allowzero", 1)])
    }

    /// Broadcasts `input` against `other`.
    pub fn expand_like(&mut self, input: &str, other: &str) -> String {
        let shape = self.shape(other);
        self.add("Expand", &[input, &shape])
    }

    /// The first `count` elements of a list, where `count` is a list of one integer.
    pub fn prefix(&mut self, list: &str, count: &str) -> String {
        let start = self.integers(&[0]);
        self.add("Slice", &[list, &start, count])
    }

    /// Reduces a whole tensor to a scalar.
    pub fn reduce(&mut self, operator: &str, input: &str) -> String {
        self.add_with(operator, &[input], [AttributeProto::int("keepdims", 0)])
    }
}
