//! Guards for the operators with which ONNX Runtime lets a request end the process.
//!
//! A guard is a node of an operator of our own, which either fails the run or gives the shape of one
//! input of the guarded node. That input then goes through a `Reshape` to its own shape, which changes
//! nothing and keeps the guarded node from running first. A graph that needs no guard is left as it is.
//!
//! [`rules`] says which nodes need one, [`wire`] writes them into the file, and `runtime::guard` runs them.

mod batches;
mod check;
mod facts;
mod rules;
mod wire;

use std::{collections::BTreeMap, sync::Arc};

use despina_tensor::Quoted;

pub use self::{
    batches::BatchNames,
    check::{Check, has_overflowing_pair},
};
use self::{facts::Scope, rules::Guard};
use crate::graph::schema::{AttributeProto, Functions, GraphProto, ModelProto, NodeProto};

pub const DOMAIN: &str = "despina";
pub const OPERATOR: &str = "Guard";
/// The attribute that says which node is guarded, in words for an error.
pub const SUBJECT: &str = "subject";

/// The changes that a model's file needs.
#[derive(Default)]
pub struct Guards {
    graph: Edits,
    /// By the function's place in the model.
    functions: BTreeMap<usize, Edits>,
    opset: Option<i64>,
    /// Whether a guard reads integers that the guarded node then reads again.
    pub reads_values: bool,
    pub batch_names: Arc<BatchNames>,
}

/// By the node's place in its graph or function.
type Edits = BTreeMap<usize, Edit>;

#[derive(Default)]
struct Edit {
    /// These go in front of the node.
    added: Vec<NodeProto>,
    /// By the input's place, the name that it has instead.
    inputs: BTreeMap<usize, String>,
    /// By the place of the attribute that holds the subgraph.
    subgraphs: BTreeMap<usize, Edits>,
}

impl Guards {
    pub fn new(model: &ModelProto, graph: &GraphProto) -> Self {
        let mut planner = Planner { functions: model.functions(), count: 0, reads_values: false };
        let batch_names = Arc::new(BatchNames::new(model, graph));
        let graph = planner.plan(&graph.node, Scope::of_graph(graph, None));
        let bodies = model.functions.iter().map(|it| planner.plan(&it.node, Scope::default()));
        let functions = bodies.enumerate().filter(|(_, edits)| !edits.is_empty()).collect();
        Self {
            graph,
            functions,
            opset: model.opset(),
            reads_values: planner.reads_values,
            batch_names,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.graph.is_empty() && self.functions.is_empty()
    }
}

struct Planner<'a> {
    functions: Functions<'a>,
    /// How many guards there are so far, by which each gets names of its own.
    count: usize,
    reads_values: bool,
}

impl Planner<'_> {
    fn plan<'a>(&mut self, nodes: &'a [NodeProto], mut scope: Scope<'a>) -> Edits {
        let mut edits = Edits::new();
        for (at, node) in nodes.iter().enumerate() {
            let mut edit = Edit::default();
            for (place, attribute) in node.attribute.iter().enumerate() {
                let Some(subgraph) = &attribute.g else { continue };
                let inner = self.plan(&subgraph.node, Scope::of_graph(subgraph, Some(&scope)));
                if !inner.is_empty() {
                    edit.subgraphs.insert(place, inner);
                }
            }
            if let Some(guard) = rules::guard(node, &scope) {
                self.add(&mut edit, node, &guard);
            }
            if !edit.added.is_empty() || !edit.subgraphs.is_empty() {
                edits.insert(at, edit);
            }
            if !self.functions.has(node) {
                scope.learn(node);
            }
        }
        edits
    }

    fn add(&mut self, edit: &mut Edit, node: &NodeProto, guard: &Guard) {
        let places = [guard.carrier].into_iter().chain(guard.examined.iter().copied());
        let inputs = places.map(|at| node.given(at).map(str::to_owned));
        // ONNX Runtime refuses to load a node that lacks an input.
        let Some(inputs) = inputs.collect::<Option<Vec<_>>>() else { return };
        self.count += 1;
        self.reads_values |= guard.check.reads_values();
        let shape = format!("{DOMAIN}::shape{}", self.count);
        let checked = format!("{DOMAIN}::checked{}", self.count);
        let subject = match node.name.as_str() {
            "" => node.op_type.clone(),
            name => format!("{} {}", node.op_type, Quoted(name)),
        };
        let mut attribute = guard.check.attributes();
        attribute.push(AttributeProto::string(SUBJECT, &subject));
        let reshape = NodeProto {
            input: vec![inputs[0].clone(), shape.clone()],
            output: vec![checked.clone()],
            name: checked.clone(),
            op_type: "Reshape".to_owned(),
            ..NodeProto::default()
        };
        let check = NodeProto {
            input: inputs,
            output: vec![shape.clone()],
            name: shape,
            op_type: OPERATOR.to_owned(),
            attribute,
            domain: DOMAIN.to_owned(),
        };
        edit.added = vec![check, reshape];
        edit.inputs.insert(guard.carrier, checked);
    }
}
