//! The part of a loaded ensemble that its requests share.

use std::sync::Arc;

use super::{gates::StepGates, graph::EnsembleGraph};
use crate::{Model, Request, SequenceKey, Signature, backend::ModelLease, sequence::Statefulness};

/// An ensemble's graph, with the model of each step. Each request in flight holds it, and so keeps
/// those models loaded even after the ensemble has been replaced.
pub(super) struct Pipeline {
    pub graph: EnsembleGraph,
    /// The model of each of the graph's steps.
    pub models: Vec<Arc<Model>>,
    pub gates: StepGates,
    pub _lease: ModelLease,
}

impl Pipeline {
    /// Returns the tensors that a request must compute whichever outputs it asks for.
    ///
    /// A stateful step must see every request of a sequence. So for such a request the list has one
    /// output of each stateful step, unless no output of the ensemble depends on that step at all.
    pub fn tensors_of_stateful_steps(
        &self,
        signature: &Signature,
        request: &Request,
    ) -> Vec<usize> {
        if SequenceKey::of(request).is_none() {
            return Vec::new();
        }
        let graph = &self.graph;
        let all_outputs = signature.outputs().iter().map(|spec| graph.tensors_by_name[&spec.name]);
        let is_used = graph.needed_for(all_outputs);
        graph
            .steps
            .iter()
            .zip(&self.models)
            .filter(|(_, model)| model.statefulness() == Statefulness::Stateful)
            .filter_map(|(step, _)| step.output_tensors().find(|&tensor| is_used[tensor]))
            .collect()
    }
}
