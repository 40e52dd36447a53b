//! Chooses the workers for a request. Nothing here has a lock, socket or clock.
//!
//! This file decides which workers are eligible, by their role and health and by the request's pin
//! or sequence. The [`Router`] then picks among those by cache and load.

use std::{
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    sync::Arc,
};

use bytes::Bytes;
use despina_bus::Role;
use despina_core::SequenceId;

use crate::{
    link::WorkerPeer,
    router::{PromptBlocks, Reservation, Router, WorkerIndex},
};

/// The workers of one fleet, with the router that tracks their caches and loads.
pub struct WorkerSelector {
    pub router: Router,
    /// The workers, by [`WorkerIndex`].
    workers: Vec<Option<FleetWorker>>,
    has_warned_of_weights: bool,
}

/// What a gateway knows of one model on one worker.
#[derive(Clone)]
pub struct FleetWorker {
    pub peer: Arc<WorkerPeer>,
    /// A hash of the model's weights and KV layout, or empty if its pages cannot be shared.
    pub kv_fingerprint: Bytes,
    pub context_length: usize,
    /// The worker has unloaded the model, and takes only requests that were already on their way.
    pub is_retired: bool,
    /// The worker is stopping, and takes only the later steps of sequences.
    pub is_leaving: bool,
    /// The model has requests, and has answered none for the worker's stall timeout.
    pub is_stalled: bool,
    /// The number of requests whose callers left without an answer since the model last answered
    /// any.
    pub abandoned: u64,
}

/// All that the choice of a worker needs to know of a request.
#[derive(Default)]
pub struct RouteRequest<'a> {
    pub prompt: PromptBlocks<'a>,
    /// The context length that the request needs.
    pub context_length: usize,
    pub sequence: Option<&'a SequenceId>,
    /// Whether the request is a later step of a sequence.
    pub is_bound_step: bool,
    /// The id of the worker that last had the request's sequence.
    pub sequence_worker: Option<u64>,
    /// The name of the worker that the caller has asked for.
    pub pinned_worker: Option<&'a str>,
    /// The ids of the workers that have failed or refused the request.
    pub tried_workers: &'a [u64],
    /// The fewest uncached tokens for which the prompt goes to a prefill worker, or `None` if it
    /// may not go to one.
    pub prefill_threshold: Option<usize>,
}

/// A chosen worker, to whose load the request has been added.
pub struct SelectedWorker {
    pub peer: Arc<WorkerPeer>,
    pub reservation: Reservation,
}

/// A test of whether a worker is suitable.
type WorkerFilter<'a> = &'a dyn Fn(&FleetWorker) -> bool;

impl FleetWorker {
    pub fn is_responsive(&self) -> bool {
        !(self.is_retired || self.is_leaving || self.is_stalled)
    }
}

impl WorkerSelector {
    pub fn new(router: Router) -> Self {
        Self { router, workers: Vec::new(), has_warned_of_weights: false }
    }

    /// Adds a worker. Returns `None` if the router is full.
    pub fn add(&mut self, peer: Arc<WorkerPeer>) -> Option<WorkerIndex> {
        let index = self.router.add_worker()?;
        let length = self.workers.len().max(index.get() + 1);
        self.workers.resize(length, None);
        self.workers[index.get()] = Some(FleetWorker {
            peer,
            kv_fingerprint: Bytes::new(),
            context_length: usize::MAX,
            is_retired: false,
            is_leaving: false,
            is_stalled: false,
            abandoned: 0,
        });
        Some(index)
    }

    pub fn remove(&mut self, index: WorkerIndex) {
        self.router.remove_worker(index);
        self.workers[index.get()] = None;
    }

    pub fn worker_mut(&mut self, index: WorkerIndex) -> &mut FleetWorker {
        self.workers[index.get()]
            .as_mut()
            .expect("a worker stays until its registration is dropped")
    }

    /// Returns the workers that have the model loaded.
    pub fn active(&self) -> impl Iterator<Item = &FleetWorker> + Clone {
        self.workers.iter().flatten().filter(|worker| !worker.is_retired)
    }

    /// Returns the worker that is to answer, and a prefill worker if the prompt is worth sending to
    /// one. `model` is the model's name, for the log.
    pub fn select(
        &mut self,
        request: &RouteRequest<'_>,
        is_generator: bool,
        model: &str,
    ) -> Option<(SelectedWorker, Option<SelectedWorker>)> {
        let uncached = self.router.uncached_tokens(request.prompt);
        let (index, worker) = self.choose_answering_worker(&uncached, request, is_generator)?;
        let own_uncached = uncached[index.get()];
        // Blocks that the router predicts for a decode worker may still be on their way from a
        // prefill worker, so the blocks that it has stored are checked too.
        let is_long = request.prefill_threshold.is_some_and(|threshold| {
            own_uncached >= threshold
                || self.router.uncached_tokens_without_predictions(request.prompt, index)
                    >= threshold
        });
        let prefill = if is_long {
            self.choose_prefill_worker(&worker, &uncached, request, model)
        } else {
            None
        };

        let mut reserve = |index: WorkerIndex, worker: FleetWorker, prefill_tokens| {
            let reservation =
                self.router.reserve(index, request.prompt, uncached[index.get()], prefill_tokens);
            SelectedWorker { peer: worker.peer, reservation }
        };
        let prefill = prefill.map(|(index, worker)| reserve(index, worker, uncached[index.get()]));
        let prefill_tokens = if prefill.is_some() { 0 } else { own_uncached };
        Some((reserve(index, worker, prefill_tokens), prefill))
    }

    /// Chooses from the first of several ever wider groups that has an eligible worker.
    fn choose_answering_worker(
        &mut self,
        uncached: &[usize],
        request: &RouteRequest<'_>,
        is_generator: bool,
    ) -> Option<(WorkerIndex, FleetWorker)> {
        let is_pinned = |worker: &FleetWorker| request.pinned_worker == Some(&worker.peer.name);
        let has_sequence = |worker: &FleetWorker| request.sequence_worker == Some(worker.peer.id);
        let decodes = |worker: &FleetWorker| !is_generator || worker.peer.role != Role::Prefill;
        let is_unstalled = |worker: &FleetWorker| decodes(worker) && !worker.is_stalled;
        // A worker with abandoned requests gets another only once all other workers have as many in
        // flight. That tries it again without a timer, and bounds what a stuck worker can cost.
        let least_requests = self.least_requests();
        let is_healthy =
            |worker: &FleetWorker| is_unstalled(worker) && worker.abandoned <= least_requests;
        // The last group includes prefill workers, which are better than losing a stream. All the
        // workers of a fleet compute the same answers.
        let groups: [WorkerFilter<'_>; 6] =
            [&is_pinned, &has_sequence, &is_healthy, &is_unstalled, &decodes, &|_| true];
        for is_in_group in groups {
            let is_suitable = |worker: &FleetWorker| !worker.is_retired && is_in_group(worker);
            if let Some(chosen) = self.choose(uncached, request, &is_suitable) {
                return Some(chosen);
            }
        }
        // Only retired workers are left.
        self.choose(uncached, request, &|_| true)
    }

    /// Chooses a prefill worker whose pages `decoder` can use.
    fn choose_prefill_worker(
        &mut self,
        decoder: &FleetWorker,
        uncached: &[usize],
        request: &RouteRequest<'_>,
        model: &str,
    ) -> Option<(WorkerIndex, FleetWorker)> {
        let has_role = |role| self.active().any(|worker| worker.peer.role == role);
        // Where there are decode workers, the prefill workers serve only those.
        let uses_prefill_workers = match decoder.peer.role {
            Role::Decode => true,
            Role::Worker => !has_role(Role::Decode),
            _ => false,
        };
        if !uses_prefill_workers || !has_role(Role::Prefill) {
            return None;
        }
        let is_compatible = |worker: &FleetWorker| {
            worker.peer.role == Role::Prefill && worker.kv_fingerprint == decoder.kv_fingerprint
        };
        if decoder.kv_fingerprint.is_empty() || !self.active().any(is_compatible) {
            if !self.has_warned_of_weights {
                self.has_warned_of_weights = true;
                tracing::warn!(
                    "worker '{}' computes its own prompts for model '{model}': no prefill worker has the same weights and KV layout, on the native engine with prefix caching",
                    decoder.peer.name
                );
            }
            return None;
        }
        self.choose(uncached, request, &is_compatible)
    }

    /// Chooses among the suitable workers that can take the request.
    fn choose(
        &mut self,
        uncached: &[usize],
        request: &RouteRequest<'_>,
        is_suitable: WorkerFilter<'_>,
    ) -> Option<(WorkerIndex, FleetWorker)> {
        let worker_at = |index: WorkerIndex| self.workers[index.get()].as_ref();
        let is_eligible = |worker: &FleetWorker| {
            is_suitable(worker)
                && worker.context_length >= request.context_length
                && (request.is_bound_step || !worker.is_leaving)
                && !request.tried_workers.contains(&worker.peer.id)
        };
        let hasher = BuildHasherDefault::<DefaultHasher>::default();
        let index = match request.sequence {
            // This is rendezvous hashing. Every gateway tries a sequence's workers in the same
            // order, so none needs to remember the sequence.
            Some(id) => self.router.choose_by_score(|index| {
                let worker = worker_at(index).filter(|worker| is_eligible(worker))?;
                Some(hasher.hash_one((id, worker.peer.id)))
            }),
            None => self.router.choose(uncached, |index| worker_at(index).is_some_and(is_eligible)),
        }?;
        Some((index, worker_at(index)?.clone()))
    }

    /// Returns the number of in-flight requests on the least busy responsive worker.
    fn least_requests(&self) -> u64 {
        let workers = self.workers.iter().enumerate();
        let responsive =
            workers.filter(|(_, worker)| worker.as_ref().is_some_and(FleetWorker::is_responsive));
        responsive.map(|(index, _)| self.router.requests(index)).min().unwrap_or(u64::MAX)
    }
}
