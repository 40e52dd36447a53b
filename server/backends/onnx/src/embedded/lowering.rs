//! Translates a model into the ONNX file that rten is given.
//!
//! The model may hold only nodes that the allowlist allows. The result has its weights inside it, its
//! guards added, and its nodes rewritten where rten would read them differently from ONNX Runtime.

use despina_tensor::Quoted;
use prost::Message;

use super::{
    builder::{GraphBuilder, NAME_PREFIX},
    guards::{self, RefusalMessages},
    rewrites, types,
};
use crate::{
    graph::schema::{GraphProto, ModelProto},
    limits::MemoryLimits,
};

/// A model that is ready for rten.
pub struct LoweredModel {
    /// The contents of an ONNX file.
    pub bytes: Vec<u8>,
    pub refusals: RefusalMessages,
    /// The number of nodes, including those that were added.
    pub node_count: usize,
}

/// Translates a model whose main graph is `graph`, which must have no external data.
///
/// Without `size_limits`, the sizes of results are not guarded. The error completes a sentence that
/// begins with the model, as in "it has a sparse initializer".
pub fn lower(
    model: &ModelProto,
    mut graph: GraphProto,
    size_limits: Option<&MemoryLimits>,
) -> Result<LoweredModel, String> {
    let opset = model.opset().ok_or("does not name one version of ONNX's operators")?;
    if !graph.sparse_initializer.is_empty() {
        return Err("has a sparse initializer".to_owned());
    }
    let functions = model.local_functions();
    if let Some(node) = graph.node.iter().find(|node| functions.is_called_by(node)) {
        return Err(format!("defines {} as a function of its own", Quoted(&node.op_type)));
    }
    if defined_names(&graph).any(|name| name.starts_with(NAME_PREFIX)) {
        return Err(format!("has a name that begins with '{NAME_PREFIX}'"));
    }
    let node_types = types::infer(&graph, opset)?;
    let mut builder = GraphBuilder::new(&graph, opset);
    let mut refusals = RefusalMessages::new();
    for (node, types) in graph.node.iter().zip(&node_types) {
        let mut node = node.clone();
        if let Some(limits) = size_limits {
            guards::guard_result_size(&mut builder, &mut node, limits, &mut refusals);
        }
        guards::guard_preconditions(&mut builder, &mut node, types, &mut refusals);
        rewrites::apply(&mut builder, &mut node, types)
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
    Ok(LoweredModel { bytes: model.encode_to_vec(), refusals, node_count })
}

/// Returns the names of a graph's nodes, and of all the values that it defines.
fn defined_names(graph: &GraphProto) -> impl Iterator<Item = &String> {
    let in_nodes = graph.node.iter().flat_map(|node| node.output.iter().chain([&node.name]));
    in_nodes
        .chain(graph.input.iter().map(|input| &input.name))
        .chain(graph.initializer.iter().map(|tensor| &tensor.name))
}
