//! Walks a model, with its subgraphs and functions, and lists the edits that add its guards.

use std::{collections::BTreeMap, sync::Arc};

use despina_tensor::Quoted;

use super::{
    check::{DOMAIN, OPERATOR, SUBJECT_ATTRIBUTE},
    empty_batch::EmptyBatchCheck,
    facts::FactScope,
    rules::{self, GuardSpec},
};
use crate::graph::schema::{AttributeProto, GraphProto, LocalFunctions, ModelProto, NodeProto};

/// The edits that add guards to one model. [`Self::apply`] makes them.
#[derive(Default)]
pub struct GuardPlan {
    /// The edits to the main graph.
    pub(super) graph: GraphEdits,
    /// The edits to the model's functions, by the function's index.
    pub(super) functions: BTreeMap<usize, GraphEdits>,
    /// The model's version of the standard operators.
    pub(super) opset: Option<i64>,
    /// Whether some guard checks integers that the guarded node then reads again.
    pub reads_values: bool,
    /// The check that runs on a request's inputs, outside the graph.
    pub empty_batch_check: Arc<EmptyBatchCheck>,
}

/// The edits to a graph or a function, by the index of the node.
pub(super) type GraphEdits = BTreeMap<usize, NodeEdit>;

/// The changes at one node.
#[derive(Default)]
pub(super) struct NodeEdit {
    /// The nodes to insert in front of this node.
    pub inserted: Vec<NodeProto>,
    /// The new names of the node's inputs, by the input's index.
    pub renamed_inputs: BTreeMap<usize, String>,
    /// The edits to the node's subgraphs, by the index of the attribute that holds each.
    pub subgraphs: BTreeMap<usize, GraphEdits>,
}

impl GuardPlan {
    /// Plans the guards of a model whose main graph is `graph`.
    pub fn new(model: &ModelProto, graph: &GraphProto) -> Self {
        let mut planner = GuardPlanner {
            functions: model.local_functions(),
            guard_count: 0,
            reads_values: false,
        };
        let empty_batch_check = Arc::new(EmptyBatchCheck::new(model, graph));
        let graph_edits = planner.plan(&graph.node, FactScope::of_graph(graph, None));
        let mut function_edits = BTreeMap::new();
        for (index, function) in model.functions.iter().enumerate() {
            let edits = planner.plan(&function.node, FactScope::default());
            if !edits.is_empty() {
                function_edits.insert(index, edits);
            }
        }
        Self {
            graph: graph_edits,
            functions: function_edits,
            opset: model.opset(),
            reads_values: planner.reads_values,
            empty_batch_check,
        }
    }

    /// Whether the model needs no guard node.
    pub fn is_empty(&self) -> bool {
        self.graph.is_empty() && self.functions.is_empty()
    }
}

/// The state that is carried through all the graphs of one model.
struct GuardPlanner<'a> {
    functions: LocalFunctions<'a>,
    /// The number of guards so far, which makes the names of each guard's values unique.
    guard_count: usize,
    reads_values: bool,
}

impl GuardPlanner<'_> {
    /// Returns the edits to the nodes of one graph or function.
    fn plan<'a>(&mut self, nodes: &'a [NodeProto], mut scope: FactScope<'a>) -> GraphEdits {
        let mut edits = GraphEdits::new();
        for (node_index, node) in nodes.iter().enumerate() {
            let mut edit = NodeEdit::default();
            for (attribute_index, attribute) in node.attribute.iter().enumerate() {
                let Some(subgraph) = &attribute.g else { continue };
                let inner = self.plan(&subgraph.node, FactScope::of_graph(subgraph, Some(&scope)));
                if !inner.is_empty() {
                    edit.subgraphs.insert(attribute_index, inner);
                }
            }
            if let Some(guard) = rules::guard_for(node, &scope) {
                self.add_guard(&mut edit, node, &guard);
            }
            if !edit.inserted.is_empty() || !edit.subgraphs.is_empty() {
                edits.insert(node_index, edit);
            }
            if !self.functions.is_called_by(node) {
                scope.infer_outputs(node);
            }
        }
        edits
    }

    /// Records in `edit` the `Guard` and the `Reshape` that go in front of `node`.
    fn add_guard(&mut self, edit: &mut NodeEdit, node: &NodeProto, guard: &GuardSpec) {
        let mut guard_inputs = Vec::new();
        for &index in [guard.gated_input].iter().chain(&guard.checked_inputs) {
            // A node that lacks the input needs no guard, since ONNX Runtime refuses to load it.
            let Some(name) = node.input_name(index) else { return };
            guard_inputs.push(name.to_owned());
        }
        self.guard_count += 1;
        self.reads_values |= guard.check.reads_values();
        let shape = format!("{DOMAIN}::shape{}", self.guard_count);
        let checked = format!("{DOMAIN}::checked{}", self.guard_count);
        let subject = match node.name.as_str() {
            "" => node.op_type.clone(),
            name => format!("{} {}", node.op_type, Quoted(name)),
        };
        let mut attributes = guard.check.to_attributes();
        attributes.push(AttributeProto::string(SUBJECT_ATTRIBUTE, &subject));
        let reshape_node = NodeProto {
            input: vec![guard_inputs[0].clone(), shape.clone()],
            output: vec![checked.clone()],
            name: checked.clone(),
            op_type: "Reshape".to_owned(),
            ..NodeProto::default()
        };
        let guard_node = NodeProto {
            input: guard_inputs,
            output: vec![shape.clone()],
            name: shape,
            op_type: OPERATOR.to_owned(),
            attribute: attributes,
            domain: DOMAIN.to_owned(),
        };
        edit.inserted = vec![guard_node, reshape_node];
        edit.renamed_inputs.insert(guard.gated_input, checked);
    }
}
