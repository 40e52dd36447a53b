//! What an ONNX file says about itself, read without an engine.

pub mod flow;
mod rows;
pub mod schema;

use std::{collections::HashSet, fmt};

use despina_tensor::DataType;

pub use self::schema::data_type;
use self::schema::{GraphProto, ValueInfoProto};
use crate::files::ModelFile;

pub struct Graph {
    pub inputs: Vec<Port>,
    pub outputs: Vec<Port>,
    pub node_count: usize,
    /// Whether the shapes of the inputs settle the shapes of the outputs, and the work to be done.
    pub follows_shapes: bool,
    /// The outputs that are proven to give each row of a batch what it would get alone, as long as no
    /// input overrides an initializer.
    pub independent_outputs: HashSet<String>,
}

/// An input or an output.
pub struct Port {
    pub name: String,
    /// `None` if it is not a tensor.
    element_type: Option<i32>,
    /// -1 is any size, and `None` any rank.
    pub dims: Option<Vec<i64>>,
    /// An input with an initializer may be left out.
    has_default: bool,
    /// It is not safe in memory that a client can change during a run.
    pub must_hold_still: bool,
}

impl Graph {
    pub fn new(ModelFile { model, graph, .. }: &ModelFile) -> Self {
        let mut steering = HashSet::new();
        flow::must_hold_still(graph, &mut steering);
        let port = |value| Port::new(value, graph, &steering);
        let independent_outputs = rows::independent_outputs(model, graph);
        Self {
            inputs: graph.input.iter().map(port).collect(),
            outputs: graph.output.iter().map(port).collect(),
            node_count: graph.node.len(),
            follows_shapes: flow::follows_shapes(graph),
            independent_outputs: independent_outputs.into_iter().map(str::to_owned).collect(),
        }
    }

    pub fn required_inputs(&self) -> impl Iterator<Item = &Port> {
        self.inputs.iter().filter(|port| !port.has_default)
    }
}

impl Port {
    fn new(value: &ValueInfoProto, graph: &GraphProto, steering: &HashSet<&str>) -> Self {
        let shape = value.tensor().and_then(|tensor| tensor.shape.as_ref());
        let size = |dim: &schema::DimensionProto| dim.size().unwrap_or(-1);
        Self {
            name: value.name.clone(),
            element_type: value.tensor().map(|tensor| tensor.elem_type),
            dims: shape.map(|shape| shape.dim.iter().map(size).collect()),
            must_hold_still: steering.contains(value.name.as_str()),
            has_default: graph.initializer.iter().any(|tensor| tensor.name == value.name),
        }
    }

    /// Or else what it is instead.
    pub fn data_type(&self) -> Result<DataType, String> {
        let element_type = self.element_type.ok_or("a sequence, a map or an optional")?;
        data_type(element_type).ok_or_else(|| format!("of ONNX element type {element_type}"))
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.data_type(), &self.dims) {
            (Ok(data_type), Some(dims)) => write!(f, "{data_type} {dims:?}"),
            (Ok(data_type), None) => write!(f, "{data_type}"),
            (Err(kind), _) => f.write_str(&kind),
        }
    }
}
