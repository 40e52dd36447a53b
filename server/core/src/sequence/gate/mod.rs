//! Keeps a sequence's steps in order on their way to the model that holds its state.
//!
//! A model that takes time to pass a step on, and may fail to, uses a [`SequenceGate`] like this:
//!
//! 1. While the step is being submitted, the model [joins](SequenceGate::join) the gate and gets a
//!    [`GateTurn`]. The turns of one sequence at one gate form a queue, which is called a *lane*.
//! 2. The model does whatever comes first, and then [waits](GateTurn::wait) until the turn is at the
//!    front.
//! 3. It submits the step to the next model, and [passes](GateTurn::pass) the turn as soon as no later
//!    step could overtake this one.
//!
//! A turn that is dropped without being passed is a *missed* step. So every error path and every
//! cancellation is covered, even one that nobody has thought of. The miss keeps the step's position
//! in the lane. When it reaches the front, the gate ends the sequence: the steps before it have
//! gone through, and those after it are refused until the sequence starts again.
//!
//! If the gate has a [`GateDestination`], that ends the sequence in the stateful model, which frees its
//! batch slot and does the refusing. A [`AbortFence`] holds the lane shut meanwhile. A gate with no
//! destination [remembers](super::registry) the sequence as aborted, and refuses its steps itself.
//!
//! One lock guards all the lanes. It is released before a waker or a destination is called.

#[cfg(test)]
mod tests;

use std::{
    collections::{HashMap, HashSet, VecDeque},
    future::poll_fn,
    sync::Arc,
    task::{Context, Poll, Waker},
    time::Duration,
};

use despina_tensor::Result;
use parking_lot::{Mutex, MutexGuard};

use super::{
    parameters::{Sequence, SequenceKey},
    registry::SequenceRegistry,
};
use crate::{Name, Request};

/// A point that the steps of each sequence pass one at a time, in the order in which they joined
/// it.
pub struct SequenceGate {
    lanes: Arc<SequenceLanes>,
    /// The name of the model that the gate belongs to. A model may have several gates.
    model: Name,
    /// The name of the model, and then a slash and a label if the gate has a destination. Gates
    /// that have the same name share their lanes, as those of a model before and after a reload do.
    name: Name,
    destination: Option<Box<dyn GateDestination>>,
}

/// What lies behind a gate, if that can be told to end a sequence.
pub trait GateDestination: Send + Sync {
    /// Ends the fence's sequence. No later step gets through the gate until the fence is dropped.
    fn abort(&self, fence: AbortFence);
}

/// A step's position in its lane. Dropping it without [passing](Self::pass) it ends the sequence.
pub struct GateTurn {
    gate: Arc<SequenceGate>,
    key: LaneKey,
    /// A number that no other turn has, and that rises in the order of joining.
    serial: u64,
    starts: bool,
    ends: bool,
    has_passed: bool,
    /// The models to which the step has been [announced](Self::announce).
    announced_to: Option<Arc<[Name]>>,
}

/// A step that has passed its gate, and that may yet be lost on another server.
pub struct ForwardedStep {
    gate: Arc<SequenceGate>,
    sequence: SequenceKey,
    /// The serial number of the step's turn.
    serial: u64,
}

/// Holds a lane shut while its sequence is being ended. Dropping it lets the next step go.
pub struct AbortFence {
    gate: Arc<SequenceGate>,
    key: LaneKey,
}

/// The lanes of all of a server's gates. They outlast the models, so a reload cannot reorder steps.
pub struct SequenceLanes(Mutex<LanesState>);

struct LanesState {
    /// Each lane that is not empty. The step whose turn has come is at the front.
    lanes: HashMap<LaneKey, VecDeque<LaneEntry>>,
    registry: SequenceRegistry,
    last_serial: u64,
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct LaneKey {
    gate_name: Name,
    sequence: SequenceKey,
}

enum LaneEntry {
    /// The entry of a [`GateTurn`] that has been neither passed nor dropped.
    Pending { serial: u64, waker: Option<Waker> },
    /// A missed step. When it reaches the front, this gate ends the sequence.
    Missed(Arc<SequenceGate>),
    /// A missed step at the front, for which a [`AbortFence`] is held.
    Aborting,
}

impl SequenceGate {
    /// Makes the gate of a model that cannot tell what lies behind it to end a sequence. A missed
    /// step ends its sequence there only after [`Self::mark_stateful`] or [`GateTurn::note_start`].
    pub fn new(lanes: &Arc<SequenceLanes>, model: &str) -> Arc<Self> {
        let lanes = Arc::clone(lanes);
        Arc::new(Self { lanes, model: model.into(), name: model.into(), destination: None })
    }

    /// Makes a gate of `model` that stands before a destination. `label` tells the gate from the
    /// model's others, and gates with the same model and label share their lanes.
    pub fn with_destination(
        lanes: &Arc<SequenceLanes>,
        model: &str,
        label: &str,
        destination: impl GateDestination + 'static,
    ) -> Arc<Self> {
        Arc::new(Self {
            lanes: Arc::clone(lanes),
            model: model.into(),
            name: format!("{model}/{label}").into(),
            destination: Some(Box::new(destination)),
        })
    }

    /// Notes that some model behind this gate's model keeps state for sequences.
    pub fn mark_stateful(&self) {
        self.lanes.0.lock().registry.stateful_models.insert(self.model.clone());
    }

    /// Returns whether [`Self::mark_stateful`] has been called on any gate of this model.
    pub fn is_stateful(&self) -> bool {
        self.lanes.0.lock().registry.stateful_models.contains(&self.model)
    }

    /// Returns whether a sequence has started at this gate's model, has not ended, and has had a
    /// step within `max_idle`. A scheduler that passes sequences on to another server returns this
    /// from its [`has_open_sequences`](crate::backend::Scheduler::has_open_sequences), so that a
    /// stopping server waits for them.
    pub fn has_open_sequences(&self, max_idle: Duration) -> bool {
        let last_step = self.lanes.0.lock().registry.open.last_step(&self.model);
        last_step.is_some_and(|time| time.elapsed() < max_idle)
    }

    /// Returns a turn for the request, or `None` if it is in no sequence. A sequence's turns come
    /// in the order in which this method was called.
    pub fn join(self: &Arc<Self>, request: &Request) -> Option<GateTurn> {
        let sequence = SequenceKey::of(request)?;
        let Sequence { starts, ends, .. } = Sequence::read(&request.parameters).unwrap_or_default();
        Some(self.take_turn(sequence, StepFlags { starts, ends }))
    }

    /// Counts a step that never reached the gate as missed.
    pub fn abort(self: &Arc<Self>, sequence: &SequenceKey) {
        drop(self.take_turn(sequence.clone(), StepFlags::default()));
    }

    /// Ends a sequence because a step has failed after it had passed the gate. The steps that are
    /// waiting in the lane are refused too.
    pub fn abort_now(&self, sequence: &SequenceKey) {
        self.lanes.remember_abort(&self.model, sequence);
    }

    fn take_turn(self: &Arc<Self>, sequence: SequenceKey, flags: StepFlags) -> GateTurn {
        let StepFlags { starts, ends } = flags;
        let key = LaneKey { gate_name: self.name.clone(), sequence };
        let state = &mut *self.lanes.0.lock();
        state.last_serial += 1;
        let serial = state.last_serial;
        state.registry.open.note_step(&self.model, &key.sequence, starts.then_some(serial));
        let lane = state.lanes.entry(key.clone()).or_default();
        lane.push_back(LaneEntry::Pending { serial, waker: None });
        let gate = Arc::clone(self);
        GateTurn { gate, key, serial, starts, ends, has_passed: false, announced_to: None }
    }
}

/// Whether a step has `sequence_start` and `sequence_end`.
#[derive(Clone, Copy, Default)]
struct StepFlags {
    starts: bool,
    ends: bool,
}

impl GateTurn {
    pub fn sequence(&self) -> &SequenceKey {
        &self.key.sequence
    }

    pub fn starts(&self) -> bool {
        self.starts
    }

    pub fn ends(&self) -> bool {
        self.ends
    }

    /// If this step is a start, takes that as a sign that something keeps state for its sequence.
    pub fn note_start(&self) {
        let mut state = self.gate.lanes.0.lock();
        if self.starts {
            state.registry.note_start(&self.gate.model, self.sequence());
        }
    }

    /// Keeps the sequence from timing out as idle at these models, which hold its state, for as
    /// long as this turn lasts. A start is not announced, since it needs nothing that they hold.
    pub(crate) fn announce(&mut self, state_holders: &Arc<[Name]>) {
        if self.starts || state_holders.is_empty() {
            return;
        }
        let mut state = self.gate.lanes.0.lock();
        for model in state_holders.iter() {
            state.registry.begin_transit(model, &self.key.sequence);
        }
        self.announced_to = Some(Arc::clone(state_holders));
    }

    /// Notes that this step goes on under another sequence's id, which an earlier step of its
    /// ensemble has given it.
    pub(crate) fn note_id_change(&self) {
        self.gate.lanes.0.lock().registry.id_changing_models.insert(self.gate.model.clone());
    }

    /// Is ready once every earlier step of the lane has left it. The result is an error if the gate
    /// has ended the sequence, and this step does not start it again.
    pub fn poll(&self, context: &Context<'_>) -> Poll<Result<()>> {
        let LanesState { lanes, registry, .. } = &mut *self.gate.lanes.0.lock();
        let (lane, index) = self.locate(lanes);
        if index > 0
            && let LaneEntry::Pending { waker, .. } = &mut lane[index]
        {
            *waker = Some(context.waker().clone());
            return Poll::Pending;
        }
        if self.starts {
            registry.forget_abort(&self.gate.model, self.sequence());
        } else if registry.is_aborted(&self.gate.model, self.sequence()) {
            let reason = "an earlier request of it failed or was cancelled, which ends it";
            return Poll::Ready(Err(Sequence::not_open(&self.sequence().id, reason)));
        }
        Poll::Ready(Ok(()))
    }

    /// Waits until [`Self::poll`] is ready.
    pub async fn wait(&self) -> Result<()> {
        poll_fn(|context| self.poll(context)).await
    }

    /// Lets the next step go. This step must be so far on its way that the next cannot overtake it.
    pub fn pass(mut self) {
        self.has_passed = true;
    }

    /// Does what [`Self::pass`] does, for a step that goes to another server.
    pub fn pass_on(self) -> ForwardedStep {
        let gate = Arc::clone(&self.gate);
        let passed = ForwardedStep { gate, sequence: self.sequence().clone(), serial: self.serial };
        self.pass();
        passed
    }

    /// Returns this turn's lane, and the index of its entry there.
    fn locate<'a>(
        &self,
        lanes: &'a mut HashMap<LaneKey, VecDeque<LaneEntry>>,
    ) -> (&'a mut VecDeque<LaneEntry>, usize) {
        const INVARIANT: &str = "a turn keeps its entry until it is dropped";
        let lane = lanes.get_mut(&self.key).expect(INVARIANT);
        let is_own = |entry: &LaneEntry| match entry {
            LaneEntry::Pending { serial, .. } => *serial == self.serial,
            _ => false,
        };
        // A step that is refused on arrival is the last, and one that passes is the first. So
        // neither of the usual cases searches a long lane.
        let index = if lane.back().is_some_and(is_own) {
            lane.len() - 1
        } else {
            lane.iter().position(is_own).expect(INVARIANT)
        };
        (lane, index)
    }

    /// Returns whether this turn's gate has a miss among the misses that adjoin `index`.
    fn adjoins_own_miss(&self, lane: &VecDeque<LaneEntry>, index: usize) -> bool {
        let before = lane.range(..index).rev().map_while(LaneEntry::missed_at);
        let after = lane.range(index + 1..).map_while(LaneEntry::missed_at);
        before.chain(after).any(|gate| Arc::ptr_eq(gate, &self.gate))
    }
}

impl Drop for GateTurn {
    fn drop(&mut self) {
        let model = &self.gate.model;
        let sequence = &self.key.sequence;
        let mut state = self.gate.lanes.0.lock();
        let LanesState { lanes, registry, .. } = &mut *state;
        for state_holder in self.announced_to.as_deref().unwrap_or_default() {
            registry.end_transit(state_holder, sequence);
        }

        let (lane, index) = self.locate(lanes);
        // Misses in a row count as one, which bounds the lane however many steps are refused.
        if self.has_passed || self.adjoins_own_miss(lane, index) {
            lane.remove(index);
        } else {
            lane[index] = LaneEntry::Missed(Arc::clone(&self.gate));
        }

        if self.has_passed {
            if !self.ends {
                registry.open.note_step(model, sequence, self.starts.then_some(self.serial));
            } else if lane.is_empty() {
                // If more steps were in the lane, one of them could have started the same id again.
                registry.note_end(model, sequence);
            }
        }
        advance_lane(state, &self.key);
    }
}

impl ForwardedStep {
    /// Notes that the step has failed in a way that ended its sequence. Its caller will send no
    /// further step, so a stopping server does not wait for one.
    pub fn note_loss(&self) {
        let mut state = self.gate.lanes.0.lock();
        state.registry.open.note_loss(&self.gate.model, &self.sequence, self.serial);
    }
}

impl AbortFence {
    pub fn sequence(&self) -> &SequenceKey {
        &self.key.sequence
    }

    /// Returns whether the destination may know the sequence by another id. See
    /// [`GateTurn::note_id_change`].
    pub(crate) fn may_have_changed_id(&self) -> bool {
        self.gate.lanes.0.lock().registry.id_changing_models.contains(&self.gate.model)
    }

    /// Makes the gate's model refuse the sequence itself. A destination calls this if it may have
    /// failed to end the sequence.
    pub fn remember(&self) {
        self.gate.lanes.remember_abort(&self.gate.model, self.sequence());
    }
}

impl Drop for AbortFence {
    fn drop(&mut self) {
        let mut state = self.gate.lanes.0.lock();
        if let Some(lane) = state.lanes.get_mut(&self.key) {
            // The front of the lane is this fence's `Aborting` entry.
            lane.pop_front();
        }
        advance_lane(state, &self.key);
    }
}

impl Default for SequenceLanes {
    fn default() -> Self {
        let registry = SequenceRegistry::new();
        Self(Mutex::new(LanesState { lanes: HashMap::new(), registry, last_serial: 0 }))
    }
}

impl SequenceLanes {
    /// Makes the gates of `model` refuse the sequence until it starts again, if there may be state
    /// for it.
    pub(crate) fn remember_abort(&self, model: &Name, sequence: &SequenceKey) {
        self.0.lock().registry.note_abort(model, sequence);
    }

    /// Returns whether the sequence has started at one of the model's gates, and has not ended
    /// there.
    pub(crate) fn is_open(&self, model: &str, sequence: &SequenceKey) -> bool {
        self.0.lock().registry.open.contains(model, sequence)
    }

    /// Returns whether a step of the sequence has been [announced](GateTurn::announce) to the model,
    /// and still has its turn.
    pub(crate) fn is_in_transit(&self, model: &Name, sequence: &SequenceKey) -> bool {
        self.0.lock().registry.is_in_transit(model, sequence)
    }

    /// Returns the models that have a step at a gate, and that may therefore be about to open a
    /// sequence.
    pub(crate) fn models_with_steps(&self) -> HashSet<Name> {
        // A model's name has no slash, and the name of each of its gates begins with it.
        let model_of = |key: &LaneKey| key.gate_name.split('/').next().unwrap_or_default().into();
        self.0.lock().lanes.keys().map(model_of).collect()
    }
}

impl LaneEntry {
    /// Returns the gate at which the step was missed, if this entry is a miss.
    fn missed_at(&self) -> Option<&Arc<SequenceGate>> {
        match self {
            Self::Missed(gate) => Some(gate),
            _ => None,
        }
    }
}

/// Releases the lock, and acts on the entry that is now at the front of a lane: it wakes a waiting
/// step, or ends the sequence at a missed one.
fn advance_lane(mut state: MutexGuard<'_, LanesState>, key: &LaneKey) {
    let Some(lane) = state.lanes.get_mut(key) else { return };
    match lane.front_mut() {
        None => {
            state.lanes.remove(key);
        }
        Some(LaneEntry::Aborting) => {}
        Some(LaneEntry::Pending { waker, .. }) => {
            let waker = waker.take();
            drop(state);
            if let Some(waker) = waker {
                waker.wake();
            }
        }
        Some(LaneEntry::Missed(gate)) => {
            let gate = Arc::clone(gate);
            lane[0] = LaneEntry::Aborting;
            state.registry.open.note_end(&gate.model, &key.sequence);
            // The destination takes over from whatever was remembered, and may remember it again.
            state.registry.forget_abort(&gate.model, &key.sequence);
            drop(state);
            let fence = AbortFence { gate: Arc::clone(&gate), key: key.clone() };
            match &gate.destination {
                Some(destination) => destination.abort(fence),
                None => fence.remember(),
            }
        }
    }
}
