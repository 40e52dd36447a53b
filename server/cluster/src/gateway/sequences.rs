//! Keeps a sequence's steps in order and on one worker, and aborts the sequence if a step is
//! missed.

use std::{
    num::NonZeroUsize,
    sync::{Arc, Weak},
    time::Duration,
};

use despina_core::{
    Request, SequenceKey, config,
    sequence::{AbortFence, ForwardedStep, GateDestination, GateTurn, SequenceGate},
};
use despina_proto::cluster::ModelKey;
use despina_tensor::Result;
use futures_util::future::join_all;
use lru::LruCache;
use parking_lot::Mutex;

use super::{Gateway, fleet::Fleet};
use crate::{link::WorkerPeer, wire};

/// The most sequences whose worker is remembered. A forgotten sequence is looked for on each worker
/// in turn.
const MAX_LOCATIONS: usize = 1 << 16;
/// How long a stopping gateway waits for a sequence's next step, if its model states no idle limit.
const DEFAULT_MAX_IDLE: Duration = Duration::from_secs(10);

/// Orders the steps of one proxy model's sequences, and remembers which worker has each sequence.
pub struct SequenceRouter {
    gate: Arc<SequenceGate>,
    aborter: SequenceAborter,
    locations: Arc<SequenceLocations>,
    max_idle: Duration,
}

/// Where each sequence was last seen. This outlasts a proxy model, so that a sequence stays with
/// its worker when workers with other files take the model over.
pub struct SequenceLocations(Mutex<LruCache<SequenceKey, SequenceLocation>>);

/// The worker that has a sequence.
#[derive(Clone)]
pub struct SequenceLocation {
    /// The worker's id.
    pub worker: u64,
    pub fleet: Weak<Fleet>,
}

impl Default for SequenceLocations {
    fn default() -> Self {
        Self(Mutex::new(LruCache::sparse(NonZeroUsize::new(MAX_LOCATIONS).expect("it is not 0"))))
    }
}

/// Tells workers to abort a sequence of one model.
#[derive(Clone)]
struct SequenceAborter {
    gateway: Weak<Gateway>,
    model: ModelKey,
}

/// One request of a sequence. Dropping it before a worker has taken it ends the sequence.
pub struct RoutedStep {
    sequences: Arc<SequenceRouter>,
    key: SequenceKey,
    starts: bool,
    ends: bool,
    /// The step's turn at the gate, which it holds until the next step cannot overtake it.
    turn: Option<GateTurn>,
    passed: Option<ForwardedStep>,
    /// Whether the model has responded. After that, cancelling the step does not end its sequence.
    pub has_answer: bool,
}

impl SequenceRouter {
    pub fn new(
        gateway: &Arc<Gateway>,
        fleet: &Fleet,
        locations: Arc<SequenceLocations>,
    ) -> Arc<Self> {
        let model = &fleet.key;
        let aborter = SequenceAborter { gateway: Arc::downgrade(gateway), model: model.clone() };
        let lanes = gateway.models.lanes();
        let version = model.version.to_string();
        let gate = SequenceGate::with_destination(lanes, &model.name, &version, aborter.clone());
        if config::sequence_batching(&fleet.interface.config).is_some() {
            gate.mark_stateful();
        }
        let max_idle = fleet.max_sequence_idle.unwrap_or(DEFAULT_MAX_IDLE);
        Arc::new(Self { gate, aborter, locations, max_idle })
    }

    /// Returns whether a sequence that began on this gateway may still get another step.
    pub fn has_open(&self) -> bool {
        self.gate.has_open_sequences(self.max_idle)
    }

    /// Queues a request behind the earlier steps of its sequence. Returns `None` if it is in none.
    pub fn join(self: &Arc<Self>, request: &Request) -> Option<RoutedStep> {
        let turn = self.gate.join(request)?;
        turn.note_start();
        Some(RoutedStep {
            sequences: Arc::clone(self),
            key: turn.sequence().clone(),
            starts: turn.starts(),
            ends: turn.ends(),
            turn: Some(turn),
            passed: None,
            has_answer: false,
        })
    }

    pub fn abort(&self, sequence: &SequenceKey) {
        self.gate.abort(sequence);
    }
}

impl RoutedStep {
    /// Waits until the earlier steps of the sequence have passed the gate.
    pub async fn wait(&self) -> Result<()> {
        match &self.turn {
            Some(turn) => turn.wait().await,
            None => Ok(()),
        }
    }

    /// Returns whether the step relies on an earlier one, so that only one worker can take it, and
    /// only once.
    pub fn is_bound(&self) -> bool {
        !self.starts
    }

    /// Returns whether later steps may have gone ahead, so that this step cannot be sent again.
    pub fn has_passed_gate(&self) -> bool {
        self.turn.is_none()
    }

    /// Returns where the sequence was last seen, or `None` if this step starts it anew.
    pub fn location(&self) -> Option<SequenceLocation> {
        self.sequences.locations.0.lock().get(&self.key).cloned().filter(|_| self.is_bound())
    }

    /// Records that `worker` has taken the step and has its sequence, and lets the next step go.
    pub fn pass_gate(&mut self, fleet: &Arc<Fleet>, worker: u64) {
        let Some(turn) = self.turn.take() else { return };
        let mut locations = self.sequences.locations.0.lock();
        if self.ends {
            locations.pop(&self.key);
        } else {
            locations
                .put(self.key.clone(), SequenceLocation { worker, fleet: Arc::downgrade(fleet) });
        }
        drop(locations);
        self.passed = Some(turn.pass_on());
    }

    /// See [`ForwardedStep::note_loss`]. A step that has not passed ends its sequence by being dropped.
    pub fn note_loss(&self) {
        if let Some(passed) = &self.passed {
            passed.note_loss();
        }
    }

    /// If this step starts a sequence, aborts any older sequence with the same id on the other
    /// workers, since that must get none of the new steps.
    pub fn abort_on_other_workers(&self, fleet: &Fleet, chosen_worker: u64) {
        let mut others = if self.starts { fleet.peers() } else { Vec::new() };
        others.retain(|peer| peer.id != chosen_worker);
        if !others.is_empty() {
            tokio::spawn(self.sequences.aborter.abort_on(others, &self.key));
        }
    }

    /// Forgets the sequence's worker, which has turned out not to have the sequence.
    pub fn forget_location(&self) {
        self.sequences.locations.0.lock().pop(&self.key);
    }
}

impl SequenceAborter {
    fn abort_on(
        &self,
        peers: Vec<Arc<WorkerPeer>>,
        sequence: &SequenceKey,
    ) -> impl Future<Output = ()> + use<> {
        let message = wire::pack_abort(&self.model, sequence);
        let calls = peers.into_iter().map(move |peer| {
            let request = peer.link.request(message.clone());
            // A worker that cannot be reached ends our sequences when we connect again.
            async move { _ = peer.link.client().abort(request).await }
        });
        async { _ = join_all(calls).await }
    }
}

impl GateDestination for SequenceAborter {
    /// Tells every worker, since a worker that lists the model as down may still hold the sequence.
    fn abort(&self, fence: AbortFence) {
        let Some(gateway) = self.gateway.upgrade() else { return };
        let peers = gateway.connected.lock().values().cloned().collect();
        let aborting = self.abort_on(peers, fence.sequence());
        gateway.runtime.spawn(async move {
            aborting.await;
            drop(fence);
        });
    }
}
