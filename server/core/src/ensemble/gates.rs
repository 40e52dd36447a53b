//! Keeps a sequence's steps in order up to each of an ensemble's models that may keep state.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::{
    Model, Request, SequenceKey,
    backend::Context,
    sequence::{Destination, Fence, Gate, Statefulness, Turn},
};

pub struct Gates {
    /// For each step.
    gates: Vec<Option<Arc<Gate>>>,
    /// Held while a request joins them, so that all have the same order.
    joining: Mutex<()>,
}

struct Step {
    model: Arc<Model>,
}

impl Gates {
    pub fn new(context: &Context<'_>, models: &[Arc<Model>]) -> Self {
        let gate = |(at, model): (usize, &Arc<Model>)| {
            // A reloaded ensemble gives the same step the same name, and so waits for the old one.
            let occurrence = models[..at].iter().filter(|it| it.name() == model.name()).count();
            let name = format!("{}/{occurrence}", model.name());
            let step = Step { model: Arc::clone(model) };
            (model.statefulness() > Statefulness::Stateless)
                .then(|| Gate::before(context.lanes, &context.config.name, &name, step))
        };
        let gates = models.iter().enumerate().map(gate).collect();
        Self { gates, joining: Mutex::default() }
    }

    /// Gives a turn for each step, or none at all for a request that is in no sequence.
    pub fn join(&self, request: &Request, models: &[Arc<Model>]) -> Vec<Option<Turn>> {
        if SequenceKey::of(request).is_none() {
            return Vec::new();
        }
        let _joining = self.joining.lock();
        let turn = |(gate, model): (&Option<Arc<Gate>>, &Arc<Model>)| {
            let gate = gate.as_ref()?;
            if model.statefulness() == Statefulness::Stateful {
                gate.note_state();
            }
            gate.join(request).inspect(Turn::note_start)
        };
        self.gates.iter().zip(models).map(turn).collect()
    }

    pub fn abort(&self, sequence: &SequenceKey) {
        self.gates.iter().flatten().for_each(|gate| gate.abort(sequence));
    }
}

impl Destination for Step {
    fn abort(&self, fence: Fence) {
        self.model.abort_sequence(fence.sequence());
        // The model may know the sequence by an id that only the missed step would have told.
        if fence.may_have_moved() {
            fence.remember();
        }
    }
}
