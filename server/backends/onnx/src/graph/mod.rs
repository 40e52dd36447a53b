//! What an ONNX file says about itself, read without an engine.

mod divergence;
mod exactness;
mod flow;
mod schema;

use std::{collections::HashSet, fmt, fs, path::Path};

use bytes::Bytes;
use despina_core::config;
use despina_tensor::{DataType, Error, Result};
use prost::Message;

pub use self::schema::data_type;
use self::schema::{GraphProto, ModelProto, ValueInfoProto};

/// Protobuf's own limit. A larger model keeps its weights in other files.
const MAX_FILE_BYTES: u64 = 2 << 30;

pub struct Graph {
    pub inputs: Vec<Port>,
    pub outputs: Vec<Port>,
    pub node_count: usize,
    /// Whether the shapes of the inputs settle the shapes of the outputs, and the work to be done.
    pub follows_shapes: bool,
    /// Why rten might give other results than ONNX Runtime, if it might.
    pub inexact_on_rten: Option<String>,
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
    pub fn read(file: &Path) -> Result<Self> {
        let unreadable = |error| config::unreadable(file, &error);
        let not_onnx = |why: &dyn fmt::Display| {
            Error::invalid(format!("{} is not an ONNX model: {why}", file.display()))
        };
        let metadata = fs::metadata(file).map_err(unreadable)?;
        if !metadata.is_file() || metadata.len() > MAX_FILE_BYTES {
            return Err(not_onnx(
                &"it must be a file of at most 2 GiB; save larger weights as external data",
            ));
        }
        let bytes = Bytes::from(fs::read(file).map_err(unreadable)?);
        if bytes.starts_with(b"version https://git-lfs") {
            return Err(not_onnx(&"it is a Git LFS pointer; run git lfs pull"));
        }
        let model = ModelProto::decode(bytes).map_err(|error| {
            not_onnx(&format_args!("{error}; it may be cut off, so copy or export it again"))
        })?;
        let graph = model
            .graph
            .as_ref()
            .ok_or_else(|| not_onnx(&"it holds no graph; copy or export it again"))?;
        let mut steering = HashSet::new();
        flow::must_hold_still(graph, &mut steering);
        let port = |value| Port::new(value, graph, &steering);
        Ok(Self {
            inputs: graph.input.iter().map(port).collect(),
            outputs: graph.output.iter().map(port).collect(),
            node_count: graph.node.len(),
            follows_shapes: flow::follows_shapes(graph),
            inexact_on_rten: divergence::check(&model, graph)
                .and_then(|()| exactness::check(graph))
                .err(),
        })
    }

    pub fn required_inputs(&self) -> impl Iterator<Item = &Port> {
        self.inputs.iter().filter(|port| !port.has_default)
    }
}

impl Port {
    fn new(value: &ValueInfoProto, graph: &GraphProto, steering: &HashSet<&str>) -> Self {
        let shape = value.tensor().and_then(|tensor| tensor.shape.as_ref());
        let size =
            |dim: &schema::DimensionProto| dim.dim_value.filter(|&size| size > 0).unwrap_or(-1);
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
