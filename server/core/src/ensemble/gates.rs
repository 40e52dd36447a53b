//! Keeps a sequence's requests in order on their way to each ensemble step that may keep state.
//!
//! Two requests of a sequence go through the earlier steps side by side, so the second could reach
//! a stateful step first. Each such step therefore has a [`SequenceGate`], and a request takes a
//! turn at all of them when it is submitted to the ensemble.

use std::{collections::HashMap, sync::Arc};

use parking_lot::Mutex;

use crate::{
    Model, Name, Request, SequenceKey,
    backend::StartContext,
    sequence::{AbortFence, GateDestination, GateTurn, SequenceGate, Statefulness},
};

/// The gates of one ensemble.
pub(super) struct StepGates {
    /// The gate of each step, or `None` if the step's model is stateless.
    gates: Vec<Option<Arc<SequenceGate>>>,
    /// For each step, the names of the models within it that have a sequence batcher.
    state_holders: Vec<Arc<[Name]>>,
    /// A lock that a request holds while it joins the gates, so that all of them have the same
    /// order.
    join_lock: Mutex<()>,
}

/// The model behind a step's gate.
struct StepDestination {
    model: Arc<Model>,
}

impl StepGates {
    /// Makes the gates for steps that have these models and these state holders.
    pub fn new(
        context: &StartContext<'_>,
        models: &[Arc<Model>],
        state_holders: Vec<Arc<[Name]>>,
    ) -> Self {
        let mut occurrences = HashMap::<Name, usize>::new();
        let make_gate = |model: &Arc<Model>| {
            // The label does not depend on the step's position. So a reloaded ensemble gives the
            // same step the same label, and its requests wait for those of the old ensemble.
            let occurrence = occurrences.entry(model.name().clone()).or_default();
            *occurrence += 1;
            if model.statefulness() == Statefulness::Stateless {
                return None;
            }
            let label = format!("{}/{occurrence}", model.name());
            let destination = StepDestination { model: Arc::clone(model) };
            Some(SequenceGate::with_destination(
                context.sequence_lanes,
                &context.config.name,
                &label,
                destination,
            ))
        };
        let gates = models.iter().map(make_gate).collect();
        Self { gates, state_holders, join_lock: Mutex::default() }
    }

    /// Returns a turn for each step that has a gate, and `None` for each of the others. The list is
    /// empty if the request is in no sequence.
    pub fn join(&self, request: &Request, models: &[Arc<Model>]) -> Vec<Option<GateTurn>> {
        if SequenceKey::of(request).is_none() {
            return Vec::new();
        }
        let _guard = self.join_lock.lock();
        let take_turn = |(step, model): (usize, &Arc<Model>)| {
            let gate = self.gates[step].as_ref()?;
            if model.statefulness() == Statefulness::Stateful {
                gate.mark_stateful();
            }
            let mut turn = gate.join(request)?;
            turn.note_start();
            turn.announce(&self.state_holders[step]);
            Some(turn)
        };
        models.iter().enumerate().map(take_turn).collect()
    }

    /// Counts a request that never reached the ensemble as missed at every gate.
    pub fn abort(&self, sequence: &SequenceKey) {
        for gate in self.gates.iter().flatten() {
            gate.abort(sequence);
        }
    }

    /// Returns the names of the models within any step that have a sequence batcher. A name may
    /// repeat.
    pub fn state_holders(&self) -> impl Iterator<Item = &Name> {
        self.state_holders.iter().flat_map(|names| names.iter())
    }
}

impl GateDestination for StepDestination {
    fn abort(&self, fence: AbortFence) {
        self.model.abort_sequence(fence.sequence());
        // The model may know the sequence by another id, which only the missed request would have
        // revealed. The gate must then do the refusing.
        if fence.may_have_changed_id() {
            fence.remember();
        }
    }
}
