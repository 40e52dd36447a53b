//! What an ONNX file says about itself, read without an engine.

pub mod flow;
mod rows;
pub mod schema;

use std::{collections::HashSet, fmt};

use despina_tensor::DataType;

use self::schema::ValueInfoProto;
pub use self::schema::data_type;
use crate::{files::ModelFile, guards::Guards};

pub struct Graph {
    pub inputs: Vec<Port>,
    pub outputs: Vec<Port>,
    pub node_count: usize,
    /// Whether the shapes of the inputs settle the shapes of the outputs, and the work to be done.
    pub follows_shapes: bool,
    /// Whether it may have a `Loop`, whose end can depend on a request's values.
    pub has_loops: bool,
    /// The outputs that are proven to give each row of a batch what it would get alone, as long as no
    /// input overrides an initializer.
    pub independent_outputs: HashSet<String>,
    /// For ONNX Runtime.
    pub guards: Guards,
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
        let guards = Guards::new(model, graph);
        if guards.reads_values {
            let ports = graph.input.iter().chain(&graph.output);
            steering.extend(ports.filter(|port| has_integers(port)).map(|port| port.name.as_str()));
        }
        let defaults = HashSet::from_iter(graph.initializer.iter().map(|it| it.name.as_str()));
        let port = |value| Port::new(value, &defaults, &steering);
        let independent_outputs = rows::independent_outputs(model, graph);
        Self {
            inputs: graph.input.iter().map(port).collect(),
            outputs: graph.output.iter().map(port).collect(),
            node_count: graph.node.len(),
            follows_shapes: flow::follows_shapes(graph),
            has_loops: flow::uses_any(model, graph, "Loop Scan"),
            independent_outputs: independent_outputs.into_iter().map(str::to_owned).collect(),
            guards,
        }
    }

    pub fn required_inputs(&self) -> impl Iterator<Item = &Port> {
        self.inputs.iter().filter(|port| !port.has_default)
    }

    /// Whether it is proven that no tensor in a run is more than a fixed multiple of the inputs' size.
    pub fn grows_linearly(&self) -> bool {
        let is_fixed_from = |axis: usize| {
            let is_fixed = |dims: &Vec<i64>| dims.iter().skip(axis).all(|&size| size > 0);
            self.required_inputs().all(|port| port.dims.as_ref().is_some_and(is_fixed))
        };
        let has_rows = self.outputs.iter().all(|it| self.independent_outputs.contains(&it.name));
        self.follows_shapes && is_fixed_from(usize::from(has_rows))
    }
}

fn has_integers(value: &ValueInfoProto) -> bool {
    use DataType::{Int8, Int16, Int32, Int64, Uint8, Uint16, Uint32, Uint64};
    let element = value.tensor().and_then(|tensor| data_type(tensor.elem_type));
    matches!(element, Some(Int8 | Int16 | Int32 | Int64 | Uint8 | Uint16 | Uint32 | Uint64))
}

impl Port {
    fn new(value: &ValueInfoProto, defaults: &HashSet<&str>, steering: &HashSet<&str>) -> Self {
        let shape = value.tensor().and_then(|tensor| tensor.shape.as_ref());
        let size = |dim: &schema::DimensionProto| dim.size().unwrap_or(-1);
        Self {
            name: value.name.clone(),
            element_type: value.tensor().map(|tensor| tensor.elem_type),
            dims: shape.map(|shape| shape.dim.iter().map(size).collect()),
            must_hold_still: steering.contains(value.name.as_str()),
            has_default: defaults.contains(value.name.as_str()),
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
