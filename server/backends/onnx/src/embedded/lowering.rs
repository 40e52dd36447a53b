//! Turns a model into the graph that rten is given.
//!
//! That graph holds only what the allowlist has seen, with its weights inside it, its guards added,
//! and its nodes rewritten where rten would read them otherwise than ONNX Runtime does.

use despina_tensor::Quoted;
use prost::Message;

use super::{
    builder::{Builder, PREFIX},
    guards::{self, Refusals},
    rewrites, types,
};
use crate::{
    graph::schema::{GraphProto, ModelProto},
    limits::Limits,
};

pub struct Lowered {
    /// An ONNX file.
    pub bytes: Vec<u8>,
    pub refusals: Refusals,
    pub node_count: usize,
}

/// The graph must have no external data. Without `limits`, the sizes of its results are not checked.
/// The error completes "it ...".
pub fn lower(
    model: &ModelProto,
    mut graph: GraphProto,
    limits: Option<&Limits>,
) -> Result<Lowered, String> {
    let opset = model.opset().ok_or("does not name one version of ONNX's operators")?;
    if !graph.sparse_initializer.is_empty() {
        return Err("has a sparse initializer".to_owned());
    }
    let functions = model.functions();
    if let Some(node) = graph.node.iter().find(|node| functions.has(node)) {
        return Err(format!("defines {} as a function of its own", Quoted(&node.op_type)));
    }
    if names(&graph).any(|name| name.starts_with(PREFIX)) {
        return Err(format!("has a name that begins with '{PREFIX}'"));
    }
    let typed = types::infer(&graph, opset)?;
    let mut builder = Builder::new(&graph, opset);
    let mut refusals = Refusals::new();
    for (node, typed) in graph.node.iter().zip(&typed) {
        let mut node = node.clone();
        if let Some(limits) = limits {
            guards::bound_size(&mut builder, &mut node, limits, &mut refusals);
        }
        guards::add(&mut builder, &mut node, typed, &mut refusals);
        rewrites::apply(&mut builder, &mut node, typed)
            .map_err(|what| format!("uses {} {what}, which is unsupported", node.op_type))?;
        builder.nodes.push(node);
    }
    let node_count = builder.nodes.len();
    graph.node = builder.nodes;
    let model = ModelProto {
        ir_version: model.ir_version,
        graph: Some(graph),
        opset_import: model.opset_import.clone(),
        functions: Vec::new(),
    };
    Ok(Lowered { bytes: model.encode_to_vec(), refusals, node_count })
}

fn names(graph: &GraphProto) -> impl Iterator<Item = &String> {
    let in_nodes = graph.node.iter().flat_map(|node| node.output.iter().chain([&node.name]));
    in_nodes
        .chain(graph.input.iter().map(|input| &input.name))
        .chain(graph.initializer.iter().map(|tensor| &tensor.name))
}
