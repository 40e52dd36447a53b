//! Keeps a sequence's steps in order and on one worker, and ends it there if one is missed.

use std::{
    num::NonZeroUsize,
    sync::{Arc, Weak},
    time::Duration,
};

use despina_core::{
    Request, SequenceKey, config,
    sequence::{Destination, Fence, Passed, SequenceGate, Turn},
};
use despina_proto::cluster::ModelKey;
use despina_tensor::Result;
use futures_util::future::join_all;
use lru::LruCache;
use parking_lot::Mutex;

use super::{
    Gateway,
    fleet::{Fleet, Peer},
};
use crate::wire;

/// A sequence that has been forgotten is looked for on each worker in turn.
const MAX_HOMES: usize = 1 << 16;
/// How long a stopping gateway waits for a sequence's next step, if its model states no idle limit.
const DEFAULT_MAX_IDLE: Duration = Duration::from_secs(10);

/// One model's.
pub struct Sequences {
    gate: Arc<SequenceGate>,
    workers: Workers,
    homes: Arc<Homes>,
    max_idle: Duration,
}

/// Where each sequence was last seen. This outlasts a stand-in, so that a sequence stays with its
/// worker when workers with other files take the model over.
pub struct Homes(Mutex<LruCache<SequenceKey, Home>>);

#[derive(Clone)]
pub struct Home {
    pub worker: u64,
    pub fleet: Weak<Fleet>,
}

impl Default for Homes {
    fn default() -> Self {
        Self(Mutex::new(LruCache::sparse(NonZeroUsize::new(MAX_HOMES).expect("it is not 0"))))
    }
}

#[derive(Clone)]
struct Workers {
    gateway: Weak<Gateway>,
    model: ModelKey,
}

/// One request of a sequence. Dropping it before a worker has taken it ends the sequence.
pub struct Step {
    sequences: Arc<Sequences>,
    key: SequenceKey,
    starts: bool,
    ends: bool,
    /// Until the next step cannot overtake this one.
    turn: Option<Turn>,
    passed: Option<Passed>,
    /// Whether its model has responded, after which cancelling it does not end its sequence.
    pub has_answer: bool,
}

impl Sequences {
    pub fn new(gateway: &Arc<Gateway>, fleet: &Fleet, homes: Arc<Homes>) -> Arc<Self> {
        let model = &fleet.key;
        let workers = Workers { gateway: Arc::downgrade(gateway), model: model.clone() };
        let (lanes, version) = (gateway.models.lanes(), model.version.to_string());
        let gate = SequenceGate::before(lanes, &model.name, &version, workers.clone());
        if config::sequence_batching(&fleet.interface.config).is_some() {
            gate.note_state();
        }
        let max_idle = fleet.max_sequence_idle.unwrap_or(DEFAULT_MAX_IDLE);
        Arc::new(Self { gate, workers, homes, max_idle })
    }

    /// Whether one that began here may still get another step.
    pub fn has_open(&self) -> bool {
        self.gate.has_open_sequences(self.max_idle)
    }

    /// Gives `None` for a request that is in no sequence.
    pub fn join(self: &Arc<Self>, request: &Request) -> Option<Step> {
        let turn = self.gate.join(request)?;
        let (key, starts, ends) = (turn.sequence().clone(), turn.starts(), turn.ends());
        turn.note_start();
        Some(Step {
            sequences: Arc::clone(self),
            key,
            starts,
            ends,
            turn: Some(turn),
            passed: None,
            has_answer: false,
        })
    }

    pub fn abort(&self, sequence: &SequenceKey) {
        self.gate.abort(sequence);
    }
}

impl Step {
    pub async fn wait(&self) -> Result<()> {
        match &self.turn {
            Some(turn) => turn.wait().await,
            None => Ok(()),
        }
    }

    /// Whether it relies on an earlier step, so that only one worker can take it, and only once.
    pub fn is_bound(&self) -> bool {
        !self.starts
    }

    /// Whether later steps may have gone ahead, so that it cannot be sent again.
    pub fn has_passed(&self) -> bool {
        self.turn.is_none()
    }

    pub fn home(&self) -> Option<Home> {
        self.sequences.homes.0.lock().get(&self.key).cloned().filter(|_| self.is_bound())
    }

    /// The step has its place on this worker, which has or begins its sequence.
    pub fn settle_on(&mut self, fleet: &Arc<Fleet>, worker: u64) {
        let Some(turn) = self.turn.take() else { return };
        let mut homes = self.sequences.homes.0.lock();
        match self.ends {
            true => homes.pop(&self.key),
            false => homes.put(self.key.clone(), Home { worker, fleet: Arc::downgrade(fleet) }),
        };
        drop(homes);
        self.passed = Some(turn.pass_on());
    }

    /// See [`Passed::note_loss`]. A step that has not passed ends its sequence by being dropped.
    pub fn note_loss(&self) {
        self.passed.iter().for_each(Passed::note_loss);
    }

    /// For a start. An older sequence with its id may be open on others, and must get none of its steps.
    pub fn evict_from(&self, fleet: &Fleet, own: u64) {
        let mut others = if self.starts { fleet.peers() } else { Vec::new() };
        others.retain(|peer| peer.id != own);
        if !others.is_empty() {
            tokio::spawn(self.sequences.workers.abort_on(others, &self.key));
        }
    }

    /// Its worker has turned out not to have its sequence.
    pub fn forget_home(&self) {
        self.sequences.homes.0.lock().pop(&self.key);
    }
}

impl Workers {
    fn abort_on(
        &self,
        peers: Vec<Arc<Peer>>,
        sequence: &SequenceKey,
    ) -> impl Future<Output = ()> + use<> {
        let missed = wire::pack_missed(&self.model, sequence);
        let calls = peers.into_iter().map(move |peer| {
            let request = peer.link.request(missed.clone());
            // A worker that cannot be reached ends our sequences when we connect again.
            async move { _ = peer.link.client().abort(request).await }
        });
        async { _ = join_all(calls).await }
    }
}

impl Destination for Workers {
    /// Every worker is told, since one that lists the model as down may still hold the sequence.
    fn abort(&self, fence: Fence) {
        let Some(gateway) = self.gateway.upgrade() else { return };
        let peers = Vec::from_iter(gateway.connected.lock().values().cloned());
        let aborting = self.abort_on(peers, fence.sequence());
        gateway.runtime.spawn(async move {
            aborting.await;
            drop(fence);
        });
    }
}
