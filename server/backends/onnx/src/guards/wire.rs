//! Writes guards into a model's file. It edits protobuf's wire format, because decoding and encoding
//! the model would lose every field that `graph::schema` leaves out.

use prost::{
    Message,
    encoding::{self, DecodeContext, WireType},
};

use super::{DOMAIN, Edit, Edits, Guards};
use crate::graph::schema::OperatorSetIdProto;

/// The numbers of the fields in `onnx.proto`.
const MODEL_GRAPH: u32 = 7;
const MODEL_OPSET: u32 = 8;
const MODEL_FUNCTION: u32 = 25;
const FUNCTION_NODE: u32 = 7;
const FUNCTION_OPSET: u32 = 9;
const GRAPH_NODE: u32 = 1;
const NODE_INPUT: u32 = 1;
const NODE_ATTRIBUTE: u32 = 5;
const ATTRIBUTE_GRAPH: u32 = 6;

impl Guards {
    /// `model` is the file that the guards were planned for. `None` if it holds a graph in several parts.
    pub fn apply(&self, model: &[u8]) -> Option<Vec<u8>> {
        let model = edit_graph(model, MODEL_GRAPH, &self.graph)?;
        let mut model = edit_fields(&model, MODEL_FUNCTION, |at, function, into| {
            match self.functions.get(&at) {
                Some(edits) => {
                    let mut function = edit_nodes(function, FUNCTION_NODE, edits)?;
                    // The guard's `Reshape` may be the function's only standard operator.
                    if let Some(opset) = self.opset {
                        import(&mut function, FUNCTION_OPSET, "", opset)?;
                    }
                    import(&mut function, FUNCTION_OPSET, DOMAIN, 1)?;
                    put(into, MODEL_FUNCTION, &function);
                }
                None => put(into, MODEL_FUNCTION, function),
            }
            Some(())
        })?;
        import(&mut model, MODEL_OPSET, DOMAIN, 1)?;
        Some(model)
    }
}

/// `holder` is a model or an attribute, and `tag` the field that has its graph.
fn edit_graph(holder: &[u8], tag: u32, edits: &Edits) -> Option<Vec<u8>> {
    edit_fields(holder, tag, |at, graph, into| {
        put(into, tag, &edit_nodes(graph, GRAPH_NODE, edits)?);
        (at == 0).then_some(())
    })
}

fn edit_nodes(holder: &[u8], tag: u32, edits: &Edits) -> Option<Vec<u8>> {
    edit_fields(holder, tag, |at, node, into| {
        match edits.get(&at) {
            Some(edit) => {
                edit.added.iter().for_each(|added| put(into, tag, &added.encode_to_vec()));
                put(into, tag, &edit_node(node, edit)?);
            }
            None => put(into, tag, node),
        }
        Some(())
    })
}

fn edit_node(node: &[u8], edit: &Edit) -> Option<Vec<u8>> {
    let node = edit_fields(node, NODE_INPUT, |at, name, into| {
        put(into, NODE_INPUT, edit.inputs.get(&at).map_or(name, String::as_bytes));
        Some(())
    })?;
    edit_fields(&node, NODE_ATTRIBUTE, |at, attribute, into| {
        match edit.subgraphs.get(&at) {
            Some(edits) => {
                put(into, NODE_ATTRIBUTE, &edit_graph(attribute, ATTRIBUTE_GRAPH, edits)?);
            }
            None => put(into, NODE_ATTRIBUTE, attribute),
        }
        Some(())
    })
}

/// Adds an operator set to a model or a function, unless it has that domain already.
fn import(holder: &mut Vec<u8>, tag: u32, domain: &str, version: i64) -> Option<()> {
    for field in fields(holder) {
        let field = field?;
        if field.tag == tag && OperatorSetIdProto::decode(field.content()?).ok()?.domain == domain {
            return Some(());
        }
    }
    put(holder, tag, &OperatorSetIdProto { domain: domain.to_owned(), version }.encode_to_vec());
    Some(())
}

/// Copies a message, except for the fields with this tag. `write` gets the place and the content of
/// each of those, and writes what stands in for it.
fn edit_fields(
    message: &[u8],
    tag: u32,
    mut write: impl FnMut(usize, &[u8], &mut Vec<u8>) -> Option<()>,
) -> Option<Vec<u8>> {
    let mut edited = Vec::with_capacity(message.len());
    let mut places = 0..;
    for field in fields(message) {
        let field = field?;
        if field.tag == tag {
            write(places.next()?, field.content()?, &mut edited)?;
        } else {
            edited.extend_from_slice(field.whole);
        }
    }
    Some(edited)
}

struct Field<'a> {
    tag: u32,
    /// With its key and its length.
    whole: &'a [u8],
}

impl<'a> Field<'a> {
    /// Of a string or a message.
    fn content(&self) -> Option<&'a [u8]> {
        let mut rest = self.whole;
        encoding::decode_key(&mut rest).ok()?;
        encoding::decode_varint(&mut rest).ok()?;
        Some(rest)
    }
}

/// An item is `None` where the message is malformed.
fn fields(mut rest: &[u8]) -> impl Iterator<Item = Option<Field<'_>>> {
    std::iter::from_fn(move || {
        let start = rest;
        (!start.is_empty()).then(|| {
            let (tag, wire_type) = encoding::decode_key(&mut rest).ok()?;
            encoding::skip_field(wire_type, tag, &mut rest, DecodeContext::default()).ok()?;
            Some(Field { tag, whole: &start[..start.len() - rest.len()] })
        })
    })
}

fn put(message: &mut Vec<u8>, tag: u32, content: &[u8]) {
    encoding::encode_key(tag, WireType::LengthDelimited, message);
    encoding::encode_varint(content.len() as u64, message);
    message.extend_from_slice(content);
}
