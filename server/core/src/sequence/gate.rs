//! Keeps a sequence's steps in order on their way to the model that holds its state.
//!
//! An ensemble, a remote model, a gateway and a Python model each take some time to pass a request on,
//! and may fail to. Each therefore takes a [`Turn`] at a [`SequenceGate`] as the request is submitted, and passes the
//! request on only when that turn has come. A turn that is dropped is a step that was missed. The gate
//! then ends the sequence, after the steps before that one and before those that follow.

use std::{
    collections::{HashMap, HashSet, VecDeque},
    future::poll_fn,
    num::NonZeroUsize,
    sync::Arc,
    task::{Context, Poll, Waker},
    time::Duration,
};

use despina_tensor::{Error, Result};
use lru::LruCache;
use parking_lot::{Mutex, MutexGuard};

use super::{Sequence, SequenceKey, open::OpenSequences};
use crate::{Name, Request};

/// The most sequences that are remembered as open, as begun, and as ended.
pub(super) const MAX_REMEMBERED: NonZeroUsize = NonZeroUsize::new(1 << 18).unwrap();

/// The steps that wait at any of a server's gates. It outlasts the models, so that a reload cannot reorder them.
pub struct SequenceLanes(Mutex<State>);

struct State {
    /// One for each sequence at each gate, with the step whose turn it is in front.
    lanes: HashMap<LaneKey, VecDeque<Slot>>,
    /// By the name of the model that must refuse them.
    ended: LruCache<(Name, SequenceKey), ()>,
    /// Those that a caller has started on a model that is not known to have state, and has not ended.
    begun: LruCache<(Name, SequenceKey), ()>,
    /// Those that may go on while the server stops.
    open: OpenSequences,
    /// By the model that holds a sequence's state, how many of its steps are on their way there.
    on_their_way: HashMap<(Name, SequenceKey), usize>,
    /// The models behind which some state has turned out to lie.
    stateful: HashSet<Name>,
    /// The models that have passed a step on under another sequence's id.
    moving: HashSet<Name>,
    serial: u64,
}

/// A gate's name and a sequence.
type LaneKey = (Name, SequenceKey);

enum Slot {
    Waiting {
        serial: u64,
        waker: Option<Waker>,
    },
    /// Once the steps before it have passed, this gate ends the sequence.
    Missed(Arc<SequenceGate>),
    /// The sequence is being ended.
    Aborting,
}

/// What lies behind a gate.
pub trait Destination: Send + Sync {
    /// Ends the fence's sequence. No later step gets through until the fence has been dropped.
    fn abort(&self, fence: Fence);
}

pub struct SequenceGate {
    lanes: Arc<SequenceLanes>,
    model: Name,
    name: Name,
    /// Without one, what lies behind cannot be told to end a sequence, so the gate remembers the end.
    destination: Option<Box<dyn Destination>>,
}

/// A step's place in its sequence's lane.
pub struct Turn {
    gate: Arc<SequenceGate>,
    key: LaneKey,
    serial: u64,
    starts: bool,
    ends: bool,
    has_passed: bool,
    /// The models that have been told that it is on its way.
    holders: Option<Arc<[Name]>>,
}

/// A step that has passed its gate, and that may yet be lost on another server.
pub struct Passed {
    gate: Arc<SequenceGate>,
    sequence: SequenceKey,
    serial: u64,
}

/// Holds a lane shut while its sequence is being ended.
pub struct Fence {
    gate: Arc<SequenceGate>,
    key: LaneKey,
}

impl Default for SequenceLanes {
    fn default() -> Self {
        Self(Mutex::new(State {
            lanes: HashMap::new(),
            ended: LruCache::unbounded(),
            begun: LruCache::unbounded(),
            open: OpenSequences::default(),
            on_their_way: HashMap::new(),
            stateful: HashSet::new(),
            moving: HashSet::new(),
            serial: 0,
        }))
    }
}

impl SequenceLanes {
    /// Has the gates of `model` refuse the sequence until it starts again, if there may be state for it.
    pub(crate) fn remember_end(&self, model: &Name, sequence: &SequenceKey) {
        let (state, key) = (&mut *self.0.lock(), (model.clone(), sequence.clone()));
        if state.stateful.contains(model) || state.begun.contains(&key) {
            remember(&mut state.ended, key);
        }
        state.open.note_end(model, sequence);
    }

    /// Whether the sequence has begun at one of the model's gates, and has not ended there.
    pub(crate) fn is_open(&self, model: &str, sequence: &SequenceKey) -> bool {
        self.0.lock().open.contains(model, sequence)
    }

    /// Whether a step of the sequence has been [announced](Turn::announce) to the model, and has not passed.
    pub(crate) fn is_on_its_way(&self, model: &Name, sequence: &SequenceKey) -> bool {
        self.0.lock().on_their_way.contains_key(&(model.clone(), sequence.clone()))
    }

    /// The models with a step that is on its way, and that may therefore be about to open a sequence.
    pub(crate) fn models_with_steps(&self) -> HashSet<Name> {
        // A model's name has no slash, and the name of each of its gates begins with it.
        let model = |gate: &Name| gate.split('/').next().unwrap_or_default().into();
        self.0.lock().lanes.keys().map(|(gate, _)| model(gate)).collect()
    }
}

fn remember(sequences: &mut LruCache<(Name, SequenceKey), ()>, key: (Name, SequenceKey)) {
    sequences.put(key, ());
    if sequences.len() > MAX_REMEMBERED.get() {
        sequences.pop_lru();
    }
}

impl SequenceGate {
    /// The gate of a model that cannot tell what lies behind it to end a sequence. A missed step
    /// matters there only after [`Self::note_state`] or [`Turn::note_start`].
    pub fn new(lanes: &Arc<SequenceLanes>, model: &str) -> Arc<Self> {
        let lanes = Arc::clone(lanes);
        Arc::new(Self { lanes, model: model.into(), name: model.into(), destination: None })
    }

    /// A gate within `model`. Gates with the same `name` share their lanes.
    pub fn before(
        lanes: &Arc<SequenceLanes>,
        model: &str,
        name: &str,
        destination: impl Destination + 'static,
    ) -> Arc<Self> {
        Arc::new(Self {
            lanes: Arc::clone(lanes),
            model: model.into(),
            name: format!("{model}/{name}").into(),
            destination: Some(Box::new(destination)),
        })
    }

    /// Notes that some model behind this one keeps state for sequences.
    pub fn note_state(&self) {
        self.lanes.0.lock().stateful.insert(self.model.clone());
    }

    pub fn has_state(&self) -> bool {
        self.lanes.0.lock().stateful.contains(&self.model)
    }

    /// Whether a sequence has begun at this gate's model, has not ended, and has had a step within
    /// `max_idle`. A scheduler that passes sequences on to another server gives this as its
    /// [`has_open_sequences`](crate::backend::Scheduler::has_open_sequences), so that a stopping server
    /// waits for them.
    pub fn has_open_sequences(&self, max_idle: Duration) -> bool {
        let last_step = self.lanes.0.lock().open.last_step(&self.model);
        last_step.is_some_and(|time| time.elapsed() < max_idle)
    }

    /// Gives `None` for a request that is in no sequence. Turns come in the order of calls.
    pub fn join(self: &Arc<Self>, request: &Request) -> Option<Turn> {
        let sequence = SequenceKey::of(request)?;
        let Sequence { starts, ends, .. } = Sequence::read(&request.parameters).unwrap_or_default();
        let mut turn = self.enter(sequence, starts);
        turn.ends = ends;
        Some(turn)
    }

    /// Counts a step that never reached the gate as missed.
    pub fn abort(self: &Arc<Self>, sequence: &SequenceKey) {
        drop(self.enter(sequence.clone(), false));
    }

    /// For a step that failed after it had passed. Those that wait are refused too.
    pub fn end_now(&self, sequence: &SequenceKey) {
        self.lanes.remember_end(&self.model, sequence);
    }

    fn enter(self: &Arc<Self>, sequence: SequenceKey, starts: bool) -> Turn {
        let key = (self.name.clone(), sequence);
        let state = &mut *self.lanes.0.lock();
        state.serial += 1;
        let serial = state.serial;
        state.open.note_step(&self.model, &key.1, starts.then_some(serial));
        state
            .lanes
            .entry(key.clone())
            .or_default()
            .push_back(Slot::Waiting { serial, waker: None });
        Turn {
            gate: Arc::clone(self),
            key,
            serial,
            starts,
            ends: false,
            has_passed: false,
            holders: None,
        }
    }
}

impl Turn {
    pub fn sequence(&self) -> &SequenceKey {
        &self.key.1
    }

    pub fn starts(&self) -> bool {
        self.starts
    }

    pub fn ends(&self) -> bool {
        self.ends
    }

    /// If this step is a start, takes that as a sign that something keeps state for its sequence.
    pub fn note_start(&self) {
        let state = &mut *self.gate.lanes.0.lock();
        if self.starts && !state.stateful.contains(&self.gate.model) {
            remember(&mut state.begun, (self.gate.model.clone(), self.key.1.clone()));
        }
    }

    /// Keeps the sequence from falling idle at these models, which hold its state, until this step has
    /// passed. A start does not, since it needs nothing that they hold.
    pub(crate) fn announce(&mut self, holders: &Arc<[Name]>) {
        if self.starts || holders.is_empty() {
            return;
        }
        let state = &mut *self.gate.lanes.0.lock();
        for holder in holders.iter() {
            *state.on_their_way.entry((holder.clone(), self.key.1.clone())).or_default() += 1;
        }
        self.holders = Some(Arc::clone(holders));
    }

    /// Notes that this step goes on under another sequence's id, which an earlier model has named.
    pub fn note_move(&self) {
        self.gate.lanes.0.lock().moving.insert(self.gate.model.clone());
    }

    /// Ready once every earlier step has been passed on, and with an error if the gate has ended the sequence.
    pub fn poll(&self, context: &Context<'_>) -> Poll<Result<()>> {
        let state = &mut *self.gate.lanes.0.lock();
        let (lane, at) = self.find(&mut state.lanes);
        if let (1.., Slot::Waiting { waker, .. }) = (at, &mut lane[at]) {
            *waker = Some(context.waker().clone());
            return Poll::Pending;
        }
        let ended = (self.gate.model.clone(), self.key.1.clone());
        if self.starts {
            state.ended.pop(&ended);
        }
        Poll::Ready(match state.ended.get(&ended) {
            Some(()) => Err(missed(&ended.1)),
            None => Ok(()),
        })
    }

    pub async fn wait(&self) -> Result<()> {
        poll_fn(|context| self.poll(context)).await
    }

    /// The step has its place wherever it was going, so the next one cannot overtake it.
    pub fn pass(mut self) {
        self.has_passed = true;
    }

    /// As [`Self::pass`], for a step that goes to another server.
    pub fn pass_on(self) -> Passed {
        let (gate, sequence) = (Arc::clone(&self.gate), self.key.1.clone());
        let passed = Passed { gate, sequence, serial: self.serial };
        self.pass();
        passed
    }

    /// Its lane, and its place there.
    fn find<'a>(
        &self,
        lanes: &'a mut HashMap<LaneKey, VecDeque<Slot>>,
    ) -> (&'a mut VecDeque<Slot>, usize) {
        const KEPT: &str = "a turn keeps its slot until it is dropped";
        let lane = lanes.get_mut(&self.key).expect(KEPT);
        let is_own =
            |slot: &Slot| matches!(slot, Slot::Waiting { serial, .. } if *serial == self.serial);
        // A refused step is the last, and one that passes is the first.
        let at = match lane.back().is_some_and(is_own) {
            true => lane.len() - 1,
            false => lane.iter().position(is_own).expect(KEPT),
        };
        (lane, at)
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        let mut state = self.gate.lanes.0.lock();
        for holder in self.holders.iter().flat_map(|holders| holders.iter()) {
            let key = (holder.clone(), self.key.1.clone());
            match state.on_their_way.get_mut(&key) {
                Some(count @ 2..) => *count -= 1,
                _ => _ = state.on_their_way.remove(&key),
            }
        }
        let (lane, at) = self.find(&mut state.lanes);
        // Misses in a row count as one, which bounds the lane however many steps are refused.
        let is_missed = |slot: &&Slot| matches!(slot, Slot::Missed(_));
        let before = lane.range(..at).rev().take_while(is_missed);
        let is_counted = (before.chain(lane.range(at + 1..).take_while(is_missed)))
            .any(|slot| matches!(slot, Slot::Missed(gate) if Arc::ptr_eq(gate, &self.gate)));
        match self.has_passed || is_counted {
            true => _ = lane.remove(at),
            false => lane[at] = Slot::Missed(Arc::clone(&self.gate)),
        }
        // With more in the lane, the id may have been started again.
        if self.has_passed && self.ends && lane.is_empty() {
            state.begun.pop(&(self.gate.model.clone(), self.key.1.clone()));
            state.open.note_end(&self.gate.model, &self.key.1);
        } else if self.has_passed && !self.ends {
            state.open.note_step(&self.gate.model, &self.key.1, self.starts.then_some(self.serial));
        }
        advance(state, &self.key);
    }
}

impl Passed {
    /// For a failure that has ended the step's sequence. Its caller will send no further step, so a
    /// stopping server does not wait for one.
    pub fn note_loss(&self) {
        self.gate.lanes.0.lock().open.note_loss(&self.gate.model, &self.sequence, self.serial);
    }
}

impl Fence {
    pub fn sequence(&self) -> &SequenceKey {
        &self.key.1
    }

    /// Whether the destination may know the sequence by another id. See [`Turn::note_move`].
    pub fn may_have_moved(&self) -> bool {
        self.gate.lanes.0.lock().moving.contains(&self.gate.model)
    }

    /// For a destination that may not have ended the sequence. Its model then refuses the sequence itself.
    pub fn remember(&self) {
        self.gate.lanes.remember_end(&self.gate.model, &self.key.1);
    }
}

impl Drop for Fence {
    fn drop(&mut self) {
        let mut state = self.gate.lanes.0.lock();
        state.lanes.get_mut(&self.key).and_then(VecDeque::pop_front);
        advance(state, &self.key);
    }
}

/// Releases the lock, and acts on whatever is now in front of a lane.
fn advance(mut state: MutexGuard<'_, State>, key: &LaneKey) {
    let Some(lane) = state.lanes.get_mut(key) else { return };
    match lane.front_mut() {
        None => _ = state.lanes.remove(key),
        Some(Slot::Aborting) => {}
        Some(Slot::Waiting { waker, .. }) => {
            let waker = waker.take();
            drop(state);
            waker.into_iter().for_each(Waker::wake);
        }
        Some(Slot::Missed(gate)) => {
            let gate = Arc::clone(gate);
            lane[0] = Slot::Aborting;
            state.open.note_end(&gate.model, &key.1);
            // The destination takes over whatever was remembered.
            state.ended.pop(&(gate.model.clone(), key.1.clone()));
            drop(state);
            let fence = Fence { gate: Arc::clone(&gate), key: key.clone() };
            match &gate.destination {
                Some(destination) => destination.abort(fence),
                None => fence.remember(),
            }
        }
    }
}

fn missed(sequence: &SequenceKey) -> Error {
    Sequence::not_open(
        &sequence.id,
        "an earlier request of it failed or was cancelled, which ends it",
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{SequenceId, Tenant};

    #[derive(Clone, Default)]
    struct Fences(Arc<Mutex<Vec<Fence>>>);

    impl Destination for Fences {
        fn abort(&self, fence: Fence) {
            self.0.lock().push(fence);
        }
    }

    fn join(gate: &Arc<SequenceGate>, starts: bool) -> Turn {
        gate.enter(SequenceKey { tenant: Tenant::default(), id: SequenceId::Number(1) }, starts)
    }

    fn look(turn: &Turn) -> &'static str {
        match turn.poll(&Context::from_waker(Waker::noop())) {
            Poll::Pending => "waits",
            Poll::Ready(Ok(())) => "goes",
            Poll::Ready(Err(_)) => "refused",
        }
    }

    #[test]
    fn a_missed_step_ends_its_sequence_after_the_earlier_steps_and_before_the_later() {
        let lanes = Arc::<SequenceLanes>::default();
        let fences = Fences::default();
        let gate = SequenceGate::before(&lanes, "m", "", fences.clone());
        let [first, second, third, fourth] = [true, false, false, false].map(|it| join(&gate, it));
        drop((second, third));
        assert_eq!([&first, &fourth].map(look), ["goes", "waits"]);
        assert!(fences.0.lock().is_empty());
        first.pass();
        let fence = fences.0.lock().pop().unwrap();
        assert_eq!(look(&fourth), "waits");
        drop(fence);
        assert_eq!(look(&fourth), "goes", "its model refuses it");
        fourth.pass();
        assert!(lanes.0.lock().lanes.is_empty());
    }

    #[test]
    fn a_step_that_is_lost_after_passing_closes_its_own_sequence_and_no_later_one() {
        let gate = SequenceGate::new(&Arc::default(), "m");
        let is_open = || gate.has_open_sequences(Duration::MAX);
        let [old_start, old_step, _, step] =
            [true, false, true, false].map(|starts| join(&gate, starts).pass_on());
        old_start.note_loss();
        old_step.note_loss();
        assert!(is_open());
        step.note_loss();
        assert!(!is_open());
        join(&gate, false).pass();
        assert!(is_open(), "a caller that goes on is waited for again");
    }

    // Exceeds the limit "Sequences that ensembles, remote models and gateways remember".
    #[test]
    fn the_sequence_that_was_called_longest_ago_is_forgotten() {
        let lanes = Arc::<SequenceLanes>::default();
        let gate = SequenceGate::new(&lanes, "m");
        let key = |id| SequenceKey { tenant: Tenant::default(), id: SequenceId::Number(id as u64) };
        let ids = || 0..=MAX_REMEMBERED.get();
        for id in ids() {
            let start = gate.enter(key(id), true);
            start.note_start();
            start.pass();
        }
        assert_eq!([0, 1].map(|id| lanes.is_open("m", &key(id))), [false, true]);
        assert_eq!(lanes.0.lock().begun.len(), MAX_REMEMBERED.get());
        gate.note_state();
        ids().for_each(|id| gate.end_now(&key(id)));
        let next = [0, 1].map(|id| gate.enter(key(id), false));
        assert_eq!(next.each_ref().map(look), ["goes", "refused"]);
    }

    #[test]
    fn a_gate_that_cannot_end_a_sequence_refuses_it_until_it_starts_again() {
        let lanes = Arc::<SequenceLanes>::default();
        let gate = SequenceGate::new(&lanes, "m");
        drop(join(&gate, false));
        assert_eq!(look(&join(&gate, false)), "goes", "a stateless model misses nothing");
        let first = join(&gate, true);
        drop(join(&gate, false));
        gate.note_state();
        first.pass();
        let reloaded = SequenceGate::new(&lanes, "m");
        assert_eq!(look(&join(&reloaded, false)), "refused");
        let [start, next] = [true, false].map(|starts| join(&reloaded, starts));
        assert_eq!(look(&start), "goes");
        start.pass();
        assert_eq!(look(&next), "goes");
    }
}
