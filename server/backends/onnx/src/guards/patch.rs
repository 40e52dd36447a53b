//! Writes planned guards into the bytes of a model.
//!
//! Decoding the model and encoding it again would lose every field that `graph::schema` leaves out.
//! So this module edits protobuf's wire format directly. It descends only into the messages that
//! change, and copies every other field byte for byte.

use prost::{
    Message,
    encoding::{self, DecodeContext, WireType},
};

use super::{
    check::DOMAIN,
    plan::{GraphEdits, GuardPlan, NodeEdit},
};
use crate::graph::schema::OperatorSetIdProto;

// These are the tags of the fields in `onnx.proto`, each named for its message and its field.
const MODEL_GRAPH: u32 = 7;
const MODEL_OPSET: u32 = 8;
const MODEL_FUNCTION: u32 = 25;
const FUNCTION_NODE: u32 = 7;
const FUNCTION_OPSET: u32 = 9;
const GRAPH_NODE: u32 = 1;
const NODE_INPUT: u32 = 1;
const NODE_ATTRIBUTE: u32 = 5;
const ATTRIBUTE_GRAPH: u32 = 6;

/// The version of our own domain that an edited model imports.
const DOMAIN_VERSION: i64 = 1;

impl GuardPlan {
    /// Returns a copy of `model` with the guards added. `model` must be the file that this plan was
    /// made for.
    ///
    /// Returns `None` if the file holds a graph in several parts. Protobuf allows that, and merges
    /// the parts, but the plan's node indices would then be wrong.
    pub fn apply(&self, model: &[u8]) -> Option<Vec<u8>> {
        let model = edit_graph(model, MODEL_GRAPH, &self.graph)?;
        let mut model = edit_fields(&model, MODEL_FUNCTION, |index, function, output| {
            match self.functions.get(&index) {
                Some(edits) => {
                    write_field(output, MODEL_FUNCTION, &self.edit_function(function, edits)?);
                }
                None => write_field(output, MODEL_FUNCTION, function),
            }
            Some(())
        })?;
        import_opset(&mut model, MODEL_OPSET, DOMAIN, DOMAIN_VERSION)?;
        Some(model)
    }

    fn edit_function(&self, function: &[u8], edits: &GraphEdits) -> Option<Vec<u8>> {
        let mut function = edit_nodes(function, FUNCTION_NODE, edits)?;
        // The guard's `Reshape` may be the function's only standard operator.
        if let Some(opset) = self.opset {
            import_opset(&mut function, FUNCTION_OPSET, "", opset)?;
        }
        import_opset(&mut function, FUNCTION_OPSET, DOMAIN, DOMAIN_VERSION)?;
        Some(function)
    }
}

/// Edits the graph in the field `tag` of `parent`, which is a model or an attribute.
fn edit_graph(parent: &[u8], tag: u32, edits: &GraphEdits) -> Option<Vec<u8>> {
    edit_fields(parent, tag, |index, graph, output| {
        write_field(output, tag, &edit_nodes(graph, GRAPH_NODE, edits)?);
        let is_only_part = index == 0;
        is_only_part.then_some(())
    })
}

/// Edits the nodes in the field `tag` of `parent`, which is a graph or a function.
fn edit_nodes(parent: &[u8], tag: u32, edits: &GraphEdits) -> Option<Vec<u8>> {
    edit_fields(parent, tag, |index, node, output| {
        match edits.get(&index) {
            Some(edit) => {
                for inserted in &edit.inserted {
                    write_field(output, tag, &inserted.encode_to_vec());
                }
                write_field(output, tag, &edit_node(node, edit)?);
            }
            None => write_field(output, tag, node),
        }
        Some(())
    })
}

/// Renames a node's inputs and edits its subgraphs.
fn edit_node(node: &[u8], edit: &NodeEdit) -> Option<Vec<u8>> {
    let node = edit_fields(node, NODE_INPUT, |index, old_name, output| {
        let name = edit.renamed_inputs.get(&index).map_or(old_name, String::as_bytes);
        write_field(output, NODE_INPUT, name);
        Some(())
    })?;
    edit_fields(&node, NODE_ATTRIBUTE, |index, attribute, output| {
        match edit.subgraphs.get(&index) {
            Some(edits) => {
                let edited = edit_graph(attribute, ATTRIBUTE_GRAPH, edits)?;
                write_field(output, NODE_ATTRIBUTE, &edited);
            }
            None => write_field(output, NODE_ATTRIBUTE, attribute),
        }
        Some(())
    })
}

/// Adds an operator set to a model or a function, unless that domain is imported already.
fn import_opset(parent: &mut Vec<u8>, tag: u32, domain: &str, version: i64) -> Option<()> {
    for field in fields(parent) {
        let field = field?;
        if field.tag == tag && OperatorSetIdProto::decode(field.payload()?).ok()?.domain == domain {
            return Some(());
        }
    }
    let opset = OperatorSetIdProto { domain: domain.to_owned(), version };
    write_field(parent, tag, &opset.encode_to_vec());
    Some(())
}

/// Copies a message, and has `replace` write whatever takes the place of each field with this tag.
///
/// `replace` gets the field's index among those with the tag, the field's payload, and the output.
/// The result is `None` if the message is malformed or `replace` returns `None`.
fn edit_fields(
    message: &[u8],
    tag: u32,
    mut replace: impl FnMut(usize, &[u8], &mut Vec<u8>) -> Option<()>,
) -> Option<Vec<u8>> {
    let mut output = Vec::with_capacity(message.len());
    let mut index = 0;
    for field in fields(message) {
        let field = field?;
        if field.tag == tag {
            replace(index, field.payload()?, &mut output)?;
            index += 1;
        } else {
            output.extend_from_slice(field.encoded);
        }
    }
    Some(output)
}

/// One field of a protobuf message, still encoded.
struct EncodedField<'a> {
    tag: u32,
    /// All of the field's bytes, including its key and its length.
    encoded: &'a [u8],
}

impl<'a> EncodedField<'a> {
    /// Returns the bytes after the key and the length. The field must be a string or a message.
    fn payload(&self) -> Option<&'a [u8]> {
        let mut rest = self.encoded;
        encoding::decode_key(&mut rest).ok()?;
        encoding::decode_varint(&mut rest).ok()?;
        Some(rest)
    }
}

/// Iterates over the fields of a message. An item is `None` where the message is malformed.
fn fields(mut rest: &[u8]) -> impl Iterator<Item = Option<EncodedField<'_>>> {
    std::iter::from_fn(move || if rest.is_empty() { None } else { Some(take_field(&mut rest)) })
}

/// Removes the first field from `rest` and returns it, or returns `None` if it is malformed.
fn take_field<'a>(rest: &mut &'a [u8]) -> Option<EncodedField<'a>> {
    let start = *rest;
    let (tag, wire_type) = encoding::decode_key(rest).ok()?;
    encoding::skip_field(wire_type, tag, rest, DecodeContext::default()).ok()?;
    Some(EncodedField { tag, encoded: &start[..start.len() - rest.len()] })
}

/// Appends a field that is a string or a message.
fn write_field(message: &mut Vec<u8>, tag: u32, payload: &[u8]) {
    encoding::encode_key(tag, WireType::LengthDelimited, message);
    encoding::encode_varint(payload.len() as u64, message);
    message.extend_from_slice(payload);
}
