//! A summary of a model's graph: its inputs and outputs, and the results of analysing it.
//!
//! The summary is made once, at load. It holds no weights, so it can be kept after the model's file
//! has been dropped.

use std::{collections::HashSet, fmt};

use despina_tensor::DataType;

use crate::{
    files::ModelFile,
    graph::{
        flow, row_independence,
        schema::{DimensionProto, ValueInfoProto, data_type},
    },
    guards::GuardPlan,
};

/// What the backend knows about a graph before an engine has loaded it.
pub struct GraphInfo {
    pub inputs: Vec<GraphPort>,
    pub outputs: Vec<GraphPort>,
    pub node_count: usize,
    /// Whether the shapes of the inputs determine the shapes of the outputs and the amount of work,
    /// whatever values the inputs hold.
    pub is_shape_determined: bool,
    /// Whether the model has a `Loop` or a `Scan`, whose end can depend on a request's values.
    pub has_loops: bool,
    /// The outputs that are proven to give each row of a batch what that row would get alone. The
    /// proof assumes that no input overrides an initializer.
    pub independent_outputs: HashSet<String>,
    /// The guard nodes that the graph needs before ONNX Runtime may run it on the CPU.
    pub guards: GuardPlan,
}

/// An input or an output of a graph.
pub struct GraphPort {
    pub name: String,
    /// ONNX's number for the element type, or `None` if the value is not a tensor.
    element_type: Option<i32>,
    /// The declared shape, where -1 is a dynamic dimension, or `None` if the graph declares none.
    pub dims: Option<Vec<i64>>,
    /// Whether an initializer has the same name, which makes an input optional.
    has_default: bool,
    /// Whether the tensor must be kept out of memory that a client can change during a run. See
    /// [`flow::collect_reread_values`] for the danger.
    pub needs_private_copy: bool,
}

impl GraphInfo {
    pub fn new(file: &ModelFile) -> Self {
        let ModelFile { model, graph, .. } = file;
        let mut reread = HashSet::new();
        flow::collect_reread_values(graph, &mut reread);
        let guards = GuardPlan::new(model, graph);
        if guards.reads_values {
            // A check is worthless if the client can change the integers after the guard has run.
            let ports = graph.input.iter().chain(&graph.output);
            reread.extend(ports.filter(|port| has_integers(port)).map(|port| port.name.as_str()));
        }
        let initializers = graph.initializer.iter().map(|tensor| tensor.name.as_str()).collect();
        let to_port = |value| GraphPort::new(value, &initializers, &reread);
        let independent_outputs = row_independence::independent_outputs(model, graph);
        Self {
            inputs: graph.input.iter().map(to_port).collect(),
            outputs: graph.output.iter().map(to_port).collect(),
            node_count: graph.node.len(),
            is_shape_determined: flow::is_shape_determined(graph),
            has_loops: flow::uses_any(model, graph, "Loop Scan"),
            independent_outputs: independent_outputs.into_iter().map(str::to_owned).collect(),
            guards,
        }
    }

    /// Returns the inputs that have no initializer to fall back on.
    pub fn required_inputs(&self) -> impl Iterator<Item = &GraphPort> {
        self.inputs.iter().filter(|port| !port.has_default)
    }

    /// Whether it is proven that no tensor in a run exceeds a fixed multiple of the inputs' size.
    pub fn grows_linearly(&self) -> bool {
        let has_independent_rows =
            self.outputs.iter().all(|port| self.independent_outputs.contains(&port.name));
        // With independent rows, the work is proportional to the batch, so that dimension may vary.
        let first_static_axis = usize::from(has_independent_rows);
        let is_static = |dims: &Vec<i64>| dims.iter().skip(first_static_axis).all(|&size| size > 0);
        self.is_shape_determined
            && self.required_inputs().all(|port| port.dims.as_ref().is_some_and(is_static))
    }
}

fn has_integers(value: &ValueInfoProto) -> bool {
    use DataType::{Int8, Int16, Int32, Int64, Uint8, Uint16, Uint32, Uint64};
    let element = value.tensor().and_then(|tensor| data_type(tensor.elem_type));
    matches!(element, Some(Int8 | Int16 | Int32 | Int64 | Uint8 | Uint16 | Uint32 | Uint64))
}

impl GraphPort {
    fn new(value: &ValueInfoProto, initializers: &HashSet<&str>, reread: &HashSet<&str>) -> Self {
        let size = |dim: &DimensionProto| dim.size().unwrap_or(-1);
        Self {
            name: value.name.clone(),
            element_type: value.tensor().map(|tensor| tensor.elem_type),
            dims: value.dims().map(|dims| dims.iter().map(size).collect()),
            needs_private_copy: reread.contains(value.name.as_str()),
            has_default: initializers.contains(value.name.as_str()),
        }
    }

    /// Returns the v2 protocol's type for the tensor. If there is none, the error describes the
    /// value in words that can follow "is" in a message.
    pub fn data_type(&self) -> Result<DataType, String> {
        let element_type = self.element_type.ok_or("a sequence, a map or an optional")?;
        data_type(element_type).ok_or_else(|| format!("of ONNX element type {element_type}"))
    }
}

impl fmt::Display for GraphPort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.data_type(), &self.dims) {
            (Ok(data_type), Some(dims)) => write!(f, "{data_type} {dims:?}"),
            (Ok(data_type), None) => write!(f, "{data_type}"),
            (Err(description), _) => f.write_str(&description),
        }
    }
}
