//! The few fields of ONNX's protobuf schema that are needed to describe a graph, and to write one
//! for rten. Decoding skips the rest.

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

pub fn data_type(element_type: i32) -> Option<DataType> {
    ELEMENT_TYPES.iter().find(|pair| pair.0 == element_type).map(|pair| pair.1)
}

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
    /// The version of the standard operators, unless the model names none or several.
    pub fn opset(&self) -> Option<i64> {
        let standard = self.opset_import.iter().filter(|opset| is_standard(&opset.domain));
        let mut versions = standard.map(|opset| opset.version);
        versions.next().filter(|&first| versions.all(|version| version == first))
    }

    pub fn functions(&self) -> Functions<'_> {
        Functions(self.functions.iter().map(|it| Functions::key(&it.domain, &it.name)).collect())
    }
}

/// The domains and names of a model's own functions.
pub struct Functions<'a>(HashSet<(&'a str, &'a str)>);

impl Functions<'_> {
    /// Whether a node may be a call of one of them.
    pub fn has(&self, node: &NodeProto) -> bool {
        self.0.contains(&Self::key(&node.domain, &node.op_type))
    }

    fn key<'a>(domain: &'a str, name: &'a str) -> (&'a str, &'a str) {
        (if is_standard(domain) { "" } else { domain }, name)
    }
}

fn is_standard(domain: &str) -> bool {
    matches!(domain, "" | "ai.onnx")
}

#[derive(Clone, Message)]
pub struct FunctionProto {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(message, repeated, tag = "7")]
    pub node: Vec<NodeProto>,
    #[prost(string, tag = "10")]
    pub domain: String,
    /// The defaults of its attributes.
    #[prost(message, repeated, tag = "11")]
    pub attribute_proto: Vec<AttributeProto>,
}

impl FunctionProto {
    pub fn collect_tensors<'a>(&'a self, found: &mut Vec<&'a TensorProto>) {
        let attributes = self.node.iter().flat_map(|node| &node.attribute);
        for attribute in attributes.chain(&self.attribute_proto) {
            attribute.collect_tensors(found);
        }
    }
}

#[derive(Clone, Message)]
pub struct OperatorSetIdProto {
    #[prost(string, tag = "1")]
    pub domain: String,
    #[prost(int64, tag = "2")]
    pub version: i64,
}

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
    /// Those of its nodes and subgraphs too.
    pub fn collect_tensors<'a>(&'a self, found: &mut Vec<&'a TensorProto>) {
        found.extend(&self.initializer);
        found.extend(self.sparse_initializer.iter().flat_map(SparseTensorProto::parts));
        for attribute in self.node.iter().flat_map(|node| &node.attribute) {
            attribute.collect_tensors(found);
        }
    }
}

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
    pub fn is_standard(&self) -> bool {
        is_standard(&self.domain)
    }

    /// The name of an input, unless it is left out.
    pub fn given(&self, at: usize) -> Option<&str> {
        self.input.get(at).map(String::as_str).filter(|name| !name.is_empty())
    }

    pub fn attribute(&self, name: &str) -> Option<&AttributeProto> {
        self.attribute.iter().find(|attribute| attribute.name == name)
    }

    pub fn subgraphs(&self) -> impl Iterator<Item = &GraphProto> {
        self.attribute.iter().filter_map(|attribute| attribute.g.as_ref())
    }
}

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
    /// In a function, the attribute of the call that gives this one its value.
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
        self.g.iter().chain(&self.graphs).for_each(|graph| graph.collect_tensors(found));
    }
}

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
    /// Not 0 if the data is in another file.
    #[prost(int32, tag = "14")]
    pub data_location: i32,
}

impl TensorProto {
    /// The file that holds its data, relative to the model's folder, if the data is external.
    pub fn location(&self) -> Option<&str> {
        (self.data_location != 0).then(|| self.external("location").unwrap_or_default())
    }

    pub fn external(&self, key: &str) -> Option<&str> {
        self.external_data.iter().rfind(|entry| entry.key == key).map(|entry| entry.value.as_str())
    }

    /// The elements of an INT32 or INT64 tensor, unless they are external.
    pub fn integers(&self) -> impl Iterator<Item = i64> {
        let raw = |data_type| if self.data_type == data_type { &self.raw_data[..] } else { &[] };
        let narrow = raw(INT32).as_chunks().0.iter().copied().map(i32::from_le_bytes);
        let wide = raw(INT64).as_chunks().0.iter().copied().map(i64::from_le_bytes);
        let narrow = narrow.chain(self.int32_data.iter().copied()).map(i64::from);
        narrow.chain(wide).chain(self.int64_data.iter().copied())
    }

    /// The elements of an FP32 tensor, unless they are external.
    pub fn floats(&self) -> impl Iterator<Item = f32> {
        let raw = self.raw_data.as_chunks().0.iter().copied().map(f32::from_le_bytes);
        raw.chain(self.float_data.iter().copied())
    }
}

#[derive(Clone, Message)]
pub struct StringStringEntryProto {
    #[prost(string, tag = "1")]
    pub key: String,
    #[prost(string, tag = "2")]
    pub value: String,
}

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

#[derive(Clone, Message)]
pub struct ValueInfoProto {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(message, optional, tag = "2")]
    pub r#type: Option<TypeProto>,
}

impl ValueInfoProto {
    /// `None` for a sequence, a map or an optional.
    pub fn tensor(&self) -> Option<&TensorTypeProto> {
        self.r#type.as_ref()?.tensor_type.as_ref()
    }
}

#[derive(Clone, Message)]
pub struct TypeProto {
    #[prost(message, optional, tag = "1")]
    pub tensor_type: Option<TensorTypeProto>,
}

#[derive(Clone, Message)]
pub struct TensorTypeProto {
    #[prost(int32, tag = "1")]
    pub elem_type: i32,
    #[prost(message, optional, tag = "2")]
    pub shape: Option<ShapeProto>,
}

#[derive(Clone, Message)]
pub struct ShapeProto {
    #[prost(message, repeated, tag = "1")]
    pub dim: Vec<DimensionProto>,
}

#[derive(Clone, Message)]
pub struct DimensionProto {
    #[prost(int64, optional, tag = "1")]
    pub dim_value: Option<i64>,
    #[prost(string, tag = "2")]
    pub dim_param: String,
}

impl DimensionProto {
    /// `None` if it can vary.
    pub fn size(&self) -> Option<i64> {
        self.dim_value.filter(|&size| size > 0)
    }
}
