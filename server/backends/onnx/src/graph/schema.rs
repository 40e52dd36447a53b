//! The part of ONNX's protobuf schema that is needed to analyse a graph, and to write one for rten.
//!
//! Messages and fields follow `onnx.proto`, which documents them. Decoding skips every field that
//! is not declared here, so a model that is decoded and encoded again loses those fields.

use std::collections::HashSet;

use bytes::Bytes;
use despina_tensor::DataType;
use prost::Message;

/// The values of `TensorProto.DataType` that the v2 protocol has too.
const ELEMENT_TYPES: [(i32, DataType); 14] = [
    (1, DataType::Fp32),
    (2, DataType::Uint8),
    (3, DataType::Int8),
    (4, DataType::Uint16),
    (5, DataType::Int16),
    (6, DataType::Int32),
    (7, DataType::Int64),
    (8, DataType::Bytes),
    (9, DataType::Bool),
    (10, DataType::Fp16),
    (11, DataType::Fp64),
    (12, DataType::Uint32),
    (13, DataType::Uint64),
    (16, DataType::Bf16),
];

// These are the values of `TensorProto.DataType` that other modules refer to by name.
pub const FLOAT: i32 = 1;
pub const UINT8: i32 = 2;
pub const INT8: i32 = 3;
pub const INT32: i32 = 6;
pub const INT64: i32 = 7;

/// The values of `AttributeProto.AttributeType`.
pub mod attribute_type {
    pub const FLOAT: i32 = 1;
    pub const INT: i32 = 2;
    pub const STRING: i32 = 3;
    pub const INTS: i32 = 7;
}

/// Returns the v2 protocol's type for one of ONNX's element types, if the protocol has one.
pub fn data_type(element_type: i32) -> Option<DataType> {
    let (_, data_type) = ELEMENT_TYPES.iter().find(|(number, _)| *number == element_type)?;
    Some(*data_type)
}

/// The contents of an `.onnx` file.
#[derive(Clone, Message)]
pub struct ModelProto {
    #[prost(int64, tag = "1")]
    pub ir_version: i64,
    #[prost(message, optional, tag = "7")]
    pub graph: Option<GraphProto>,
    #[prost(message, repeated, tag = "8")]
    pub opset_import: Vec<OperatorSetIdProto>,
    #[prost(message, repeated, tag = "25")]
    pub functions: Vec<FunctionProto>,
}

impl ModelProto {
    /// Returns the version of the standard operator set, or `None` if the model imports no version
    /// or several different ones.
    pub fn opset(&self) -> Option<i64> {
        let standard = self.opset_import.iter().filter(|opset| is_standard(&opset.domain));
        let mut versions = standard.map(|opset| opset.version);
        let first = versions.next()?;
        versions.all(|version| version == first).then_some(first)
    }

    pub fn local_functions(&self) -> LocalFunctions<'_> {
        let functions = self.functions.iter();
        let keys = functions.map(|function| LocalFunctions::key(&function.domain, &function.name));
        LocalFunctions(keys.collect())
    }
}

/// The domains and names of the functions that a model defines itself.
///
/// Such a function can take the name of a standard operator, so an analysis must not trust a node's
/// `op_type` before it has looked here.
pub struct LocalFunctions<'a>(HashSet<(&'a str, &'a str)>);

impl LocalFunctions<'_> {
    /// Whether the node may be a call of one of the functions.
    pub fn is_called_by(&self, node: &NodeProto) -> bool {
        self.0.contains(&Self::key(&node.domain, &node.op_type))
    }

    fn key<'a>(domain: &'a str, name: &'a str) -> (&'a str, &'a str) {
        (if is_standard(domain) { "" } else { domain }, name)
    }
}

/// Whether this is one of the two spellings of ONNX's standard domain.
fn is_standard(domain: &str) -> bool {
    matches!(domain, "" | "ai.onnx")
}

/// An operator that the model defines as a list of nodes.
#[derive(Clone, Message)]
pub struct FunctionProto {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(message, repeated, tag = "7")]
    pub node: Vec<NodeProto>,
    #[prost(string, tag = "10")]
    pub domain: String,
    /// The default values of the function's attributes.
    #[prost(message, repeated, tag = "11")]
    pub attribute_proto: Vec<AttributeProto>,
}

impl FunctionProto {
    /// Adds to `found` every tensor that the function holds, including those of its subgraphs.
    pub fn collect_tensors<'a>(&'a self, found: &mut Vec<&'a TensorProto>) {
        let attributes = self.node.iter().flat_map(|node| &node.attribute);
        for attribute in attributes.chain(&self.attribute_proto) {
            attribute.collect_tensors(found);
        }
    }
}

/// The version of one domain's operators that a model or a function uses.
#[derive(Clone, Message)]
pub struct OperatorSetIdProto {
    #[prost(string, tag = "1")]
    pub domain: String,
    #[prost(int64, tag = "2")]
    pub version: i64,
}

/// A main graph or a subgraph, with its nodes in topological order.
#[derive(Clone, Message)]
pub struct GraphProto {
    #[prost(message, repeated, tag = "1")]
    pub node: Vec<NodeProto>,
    #[prost(message, repeated, tag = "5")]
    pub initializer: Vec<TensorProto>,
    #[prost(message, repeated, tag = "11")]
    pub input: Vec<ValueInfoProto>,
    #[prost(message, repeated, tag = "12")]
    pub output: Vec<ValueInfoProto>,
    #[prost(message, repeated, tag = "15")]
    pub sparse_initializer: Vec<SparseTensorProto>,
}

impl GraphProto {
    /// Adds to `found` every tensor that the graph holds, including those of its nodes and subgraphs.
    pub fn collect_tensors<'a>(&'a self, found: &mut Vec<&'a TensorProto>) {
        found.extend(&self.initializer);
        found.extend(self.sparse_initializer.iter().flat_map(SparseTensorProto::parts));
        for attribute in self.node.iter().flat_map(|node| &node.attribute) {
            attribute.collect_tensors(found);
        }
    }
}

/// One use of an operator. An optional input or output that is left out has an empty name.
#[derive(Clone, Message)]
pub struct NodeProto {
    #[prost(string, repeated, tag = "1")]
    pub input: Vec<String>,
    #[prost(string, repeated, tag = "2")]
    pub output: Vec<String>,
    #[prost(string, tag = "3")]
    pub name: String,
    #[prost(string, tag = "4")]
    pub op_type: String,
    #[prost(message, repeated, tag = "5")]
    pub attribute: Vec<AttributeProto>,
    #[prost(string, tag = "7")]
    pub domain: String,
}

impl NodeProto {
    /// Whether the node's operator is in ONNX's standard domain.
    pub fn is_standard(&self) -> bool {
        is_standard(&self.domain)
    }

    /// Whether `op_type` is in a space-separated list of operators. The domain is not compared.
    pub fn is_one_of(&self, operators: &str) -> bool {
        operators.split(' ').any(|operator| operator == self.op_type)
    }

    /// Returns the name of an input, or `None` if that input is left out.
    pub fn input_name(&self, index: usize) -> Option<&str> {
        self.input.get(index).map(String::as_str).filter(|name| !name.is_empty())
    }

    pub fn attribute(&self, name: &str) -> Option<&AttributeProto> {
        self.attribute.iter().find(|attribute| attribute.name == name)
    }

    /// Returns the value of an integer attribute, or `default` if the node does not have it.
    pub fn int_attribute(&self, name: &str, default: i64) -> i64 {
        self.attribute(name).map_or(default, |attribute| attribute.i)
    }

    /// Returns the graphs that the node holds, such as the branches of an `If`.
    pub fn subgraphs(&self) -> impl Iterator<Item = &GraphProto> {
        self.attribute.iter().filter_map(|attribute| attribute.g.as_ref())
    }
}

/// A named constant of a node. `type` says which field holds the value: `f` for a float, `i` for an
/// integer, `s` for a string, `t` for a tensor, `g` for a graph, or one of the lists.
#[derive(Clone, Message)]
pub struct AttributeProto {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(float, tag = "2")]
    pub f: f32,
    #[prost(int64, tag = "3")]
    pub i: i64,
    #[prost(bytes = "bytes", tag = "4")]
    pub s: Bytes,
    #[prost(message, optional, tag = "5")]
    pub t: Option<TensorProto>,
    #[prost(message, optional, tag = "6")]
    pub g: Option<GraphProto>,
    #[prost(float, repeated, packed = "false", tag = "7")]
    pub floats: Vec<f32>,
    #[prost(int64, repeated, packed = "false", tag = "8")]
    pub ints: Vec<i64>,
    #[prost(message, repeated, tag = "10")]
    pub tensors: Vec<TensorProto>,
    #[prost(message, repeated, tag = "11")]
    pub graphs: Vec<GraphProto>,
    #[prost(int32, tag = "20")]
    pub r#type: i32,
    /// Inside a function, the name of the caller's attribute from which this attribute takes its value.
    #[prost(string, tag = "21")]
    pub ref_attr_name: String,
    #[prost(message, optional, tag = "22")]
    pub sparse_tensor: Option<SparseTensorProto>,
}

impl AttributeProto {
    pub fn float(name: &str, f: f32) -> Self {
        Self { name: name.to_owned(), r#type: attribute_type::FLOAT, f, ..Self::default() }
    }

    pub fn int(name: &str, i: i64) -> Self {
        Self { name: name.to_owned(), r#type: attribute_type::INT, i, ..Self::default() }
    }

    pub fn string(name: &str, text: &str) -> Self {
        let s = Bytes::copy_from_slice(text.as_bytes());
        Self { name: name.to_owned(), r#type: attribute_type::STRING, s, ..Self::default() }
    }

    pub fn ints(name: &str, ints: Vec<i64>) -> Self {
        Self { name: name.to_owned(), r#type: attribute_type::INTS, ints, ..Self::default() }
    }

    fn collect_tensors<'a>(&'a self, found: &mut Vec<&'a TensorProto>) {
        found.extend(self.t.iter().chain(&self.tensors));
        found.extend(self.sparse_tensor.iter().flat_map(SparseTensorProto::parts));
        for graph in self.g.iter().chain(&self.graphs) {
            graph.collect_tensors(found);
        }
    }
}

/// A constant tensor. Its elements are in `raw_data`, in the list for their type, or in another file.
#[derive(Clone, Message)]
pub struct TensorProto {
    #[prost(int64, repeated, packed = "false", tag = "1")]
    pub dims: Vec<i64>,
    #[prost(int32, tag = "2")]
    pub data_type: i32,
    #[prost(float, repeated, tag = "4")]
    pub float_data: Vec<f32>,
    #[prost(int32, repeated, tag = "5")]
    pub int32_data: Vec<i32>,
    #[prost(int64, repeated, tag = "7")]
    pub int64_data: Vec<i64>,
    #[prost(string, tag = "8")]
    pub name: String,
    #[prost(bytes = "bytes", tag = "9")]
    pub raw_data: Bytes,
    #[prost(message, repeated, tag = "13")]
    pub external_data: Vec<StringStringEntryProto>,
    /// The value 0 if the data is in this message, and any other if it is in another file.
    #[prost(int32, tag = "14")]
    pub data_location: i32,
}

impl TensorProto {
    /// Returns the path of the tensor's external data, relative to the model's folder, or `None` if
    /// the data is not external.
    pub fn external_location(&self) -> Option<&str> {
        (self.data_location != 0).then(|| self.external_field("location").unwrap_or_default())
    }

    /// Returns one field of the description of external data, such as its `offset`.
    pub fn external_field(&self, key: &str) -> Option<&str> {
        self.external_data.iter().rfind(|entry| entry.key == key).map(|entry| entry.value.as_str())
    }

    /// Returns the elements of an INT32 or INT64 tensor. External data is not read.
    pub fn integers(&self) -> impl Iterator<Item = i64> {
        let raw = |data_type| if self.data_type == data_type { &self.raw_data[..] } else { &[] };
        let raw_int32 = raw(INT32).as_chunks().0.iter().copied().map(i32::from_le_bytes);
        let raw_int64 = raw(INT64).as_chunks().0.iter().copied().map(i64::from_le_bytes);
        let int32 = raw_int32.chain(self.int32_data.iter().copied()).map(i64::from);
        int32.chain(raw_int64).chain(self.int64_data.iter().copied())
    }

    /// Returns the elements of an FP32 tensor. External data is not read.
    pub fn floats(&self) -> impl Iterator<Item = f32> {
        let raw = self.raw_data.as_chunks().0.iter().copied().map(f32::from_le_bytes);
        raw.chain(self.float_data.iter().copied())
    }
}

/// A key and its value.
#[derive(Clone, Message)]
pub struct StringStringEntryProto {
    #[prost(string, tag = "1")]
    pub key: String,
    #[prost(string, tag = "2")]
    pub value: String,
}

/// A constant tensor that is stored as its non-zero values and their indices.
#[derive(Clone, Message)]
pub struct SparseTensorProto {
    #[prost(message, optional, tag = "1")]
    pub values: Option<TensorProto>,
    #[prost(message, optional, tag = "2")]
    pub indices: Option<TensorProto>,
}

impl SparseTensorProto {
    fn parts(&self) -> impl Iterator<Item = &TensorProto> {
        self.values.iter().chain(&self.indices)
    }
}

/// The name and the declared type of a graph's input or output.
#[derive(Clone, Message)]
pub struct ValueInfoProto {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(message, optional, tag = "2")]
    pub r#type: Option<TypeProto>,
}

impl ValueInfoProto {
    /// Returns the tensor's type, or `None` if the value is a sequence, a map or an optional.
    pub fn tensor(&self) -> Option<&TensorTypeProto> {
        self.r#type.as_ref()?.tensor_type.as_ref()
    }

    /// Returns the declared dimensions, or `None` if the value is no tensor or declares no shape.
    pub fn dims(&self) -> Option<&[DimensionProto]> {
        Some(&self.tensor()?.shape.as_ref()?.dim)
    }
}

/// The type of a value. Only tensor types are decoded.
#[derive(Clone, Message)]
pub struct TypeProto {
    #[prost(message, optional, tag = "1")]
    pub tensor_type: Option<TensorTypeProto>,
}

/// `TypeProto.Tensor` in `onnx.proto`.
#[derive(Clone, Message)]
pub struct TensorTypeProto {
    #[prost(int32, tag = "1")]
    pub elem_type: i32,
    #[prost(message, optional, tag = "2")]
    pub shape: Option<ShapeProto>,
}

/// `TensorShapeProto` in `onnx.proto`.
#[derive(Clone, Message)]
pub struct ShapeProto {
    #[prost(message, repeated, tag = "1")]
    pub dim: Vec<DimensionProto>,
}

/// A declared dimension, which has a size, a symbolic name such as "batch", or neither.
#[derive(Clone, Message)]
pub struct DimensionProto {
    #[prost(int64, optional, tag = "1")]
    pub dim_value: Option<i64>,
    #[prost(string, tag = "2")]
    pub dim_param: String,
}

impl DimensionProto {
    /// Returns the static size, or `None` if the dimension is dynamic.
    pub fn size(&self) -> Option<i64> {
        self.dim_value.filter(|&size| size > 0)
    }
}
