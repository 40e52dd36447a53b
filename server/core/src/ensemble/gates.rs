//! Keeps a sequence's steps in order up to each of an ensemble's models that may keep state.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
};

use parking_lot::Mutex;

use crate::{
    Model, Name, Request, SequenceKey,
    backend::Context,
    config,
    sequence::{Destination, Fence, SequenceGate, Statefulness, Turn},
};

pub struct Gates {
    /// For each step.
    gates: Vec<Option<Arc<SequenceGate>>>,
    /// For each step, the models within it that have a sequence batcher.
    holders: Vec<Arc<[Name]>>,
    /// Held while a request joins them, so that all have the same order.
    joining: Mutex<()>,
}

struct Step {
    model: Arc<Model>,
}

impl Gates {
    pub fn new(context: &Context<'_>, models: &[Arc<Model>]) -> Self {
        let mut occurrences = HashMap::<Name, usize>::new();
        let gate = |model: &Arc<Model>| {
            // A reloaded ensemble gives the same step the same name, and so waits for the old one.
            let occurrence = occurrences.entry(model.name().clone()).or_default();
            *occurrence += 1;
            let name = format!("{}/{occurrence}", model.name());
            let step = Step { model: Arc::clone(model) };
            (model.statefulness() > Statefulness::Stateless)
                .then(|| SequenceGate::before(context.lanes, &context.config.name, &name, step))
        };
        let gates = models.iter().map(gate).collect();
        let holders = models.iter().map(|model| holders(model).into_iter().collect()).collect();
        Self { gates, holders, joining: Mutex::default() }
    }

    /// Gives a turn for each step, or none at all for a request that is in no sequence.
    pub fn join(&self, request: &Request, models: &[Arc<Model>]) -> Vec<Option<Turn>> {
        if SequenceKey::of(request).is_none() {
            return Vec::new();
        }
        let _joining = self.joining.lock();
        let turn = |(at, model): (usize, &Arc<Model>)| {
            let gate = self.gates[at].as_ref()?;
            if model.statefulness() == Statefulness::Stateful {
                gate.note_state();
            }
            let mut turn = gate.join(request)?;
            turn.note_start();
            turn.announce(&self.holders[at]);
            Some(turn)
        };
        models.iter().enumerate().map(turn).collect()
    }

    pub fn abort(&self, sequence: &SequenceKey) {
        self.gates.iter().flatten().for_each(|gate| gate.abort(sequence));
    }
}

fn holders(model: &Model) -> BTreeSet<Name> {
    let own = config::sequence_batching(model.config()).map(|_| model.name().clone());
    let within = model.scheduler::<super::Ensemble>().into_iter();
    let within = within.flat_map(|ensemble| &ensemble.pipeline.gates.holders);
    within.flat_map(|names| names.iter().cloned()).chain(own).collect()
}

impl Destination for Step {
    fn abort(&self, fence: Fence) {
        self.model.abort_sequence(fence.sequence());
        // The model may know the sequence by an id that only the missed step would have told.
        if fence.may_have_changed_id() {
            fence.remember();
        }
    }
}
