//! A fleet is the set of workers that list the same [`ModelKey`], and so compute the same answers.
//!
//! This file holds the fleet's lock and keeps its workers up to date. `selection` chooses among
//! them.

mod selection;

use std::{
    sync::{Arc, atomic::AtomicUsize},
    time::Duration,
};

use bytes::Bytes;
use despina_base::spelling;
use despina_bus::Role;
use despina_core::TensorInterface;
use despina_engine::PAGE_TOKENS;
use despina_proto::cluster::{Load, ModelDescription, ModelKey, ModelReport};
use despina_tensor::{Error, Result};
use despina_text::serialization::UnpackedInterface;
use parking_lot::Mutex;
use prost::Message;
use tokio::{sync::Notify, task::spawn_blocking};

pub use self::selection::RouteRequest;
use self::selection::{FleetWorker, SelectedWorker, WorkerSelector};
use crate::{
    link::{WorkerLink, WorkerPeer, root_cause},
    router::{Reservation, Router, RoutingPolicy, WorkerIndex},
    worker::UNLOAD_GRACE_PERIOD,
};

/// One model's description, and the workers that serve it.
pub struct Fleet {
    pub key: ModelKey,
    pub interface: TensorInterface,
    /// The model's tokenizer and text settings, if it has any.
    pub text: Option<UnpackedInterface>,
    /// Whether the model generates text, and can resume a generation that began on another worker.
    pub is_generator: bool,
    /// Whether the order of a sequence's steps may matter to the model.
    pub may_have_state: bool,
    /// How long a sequence may be idle between two steps, if the workers know.
    pub max_sequence_idle: Option<Duration>,
    /// Wakes the requests that are waiting for a worker.
    pub worker_joined: Notify,
    /// The fleet's size when the log last warned that the fleet is not used.
    pub size_at_last_warning: AtomicUsize,
    selector: Mutex<WorkerSelector>,
}

/// Keeps a worker in a fleet, until it is dropped.
pub struct FleetRegistration {
    fleet: Arc<Fleet>,
    index: WorkerIndex,
}

/// Counts a request in a worker's load, until it is dropped.
pub struct Assignment {
    pub peer: Arc<WorkerPeer>,
    fleet: Arc<Fleet>,
    reservation: Reservation,
}

impl Fleet {
    /// Asks a worker to describe a model, and returns an empty fleet for that model.
    pub async fn describe(
        key: ModelKey,
        link: &WorkerLink,
        policy: RoutingPolicy,
    ) -> Result<Arc<Self>> {
        let response = link.client().describe(link.request(key.clone())).await;
        let description = response.map_err(root_cause)?.into_inner();
        let parsing = spawn_blocking(move || Self::new(key, description, policy).map(Arc::new));
        parsing.await.map_err(|error| Error::internal(error.to_string()))?
    }

    /// Parses a description, which is slow if it has a tokenizer.
    fn new(key: ModelKey, description: ModelDescription, policy: RoutingPolicy) -> Result<Self> {
        let config = Message::decode(description.config)
            .map_err(|error| Error::invalid(format!("its config cannot be read: {error}")))?;
        let labels = (description.labels.into_iter())
            .map(|output| output.labels.into_iter().map(Vec::from).collect())
            .collect();
        let takes_batch_of_one = description.takes_batch_of_one;
        let text = if description.traits.is_empty() {
            None
        } else {
            Some(UnpackedInterface::read(&description.tokenizer, &description.traits)?)
        };
        let max_idle = Duration::from_micros(description.max_sequence_idle_micros);
        let router = Router::new(policy, PAGE_TOKENS, fastrand::u64(..));
        Ok(Self {
            key,
            interface: TensorInterface { config, labels, takes_batch_of_one },
            text,
            is_generator: description.is_generator,
            may_have_state: description.may_have_state,
            max_sequence_idle: (!max_idle.is_zero()).then_some(max_idle),
            worker_joined: Notify::new(),
            size_at_last_warning: AtomicUsize::new(0),
            selector: Mutex::new(WorkerSelector::new(router)),
        })
    }

    /// Adds a worker, which is announced to waiting requests at its first
    /// [`FleetRegistration::update`]. Returns `None` if the fleet is full.
    pub fn register(self: Arc<Self>, peer: Arc<WorkerPeer>) -> Option<FleetRegistration> {
        let index = self.selector.lock().add(peer)?;
        Some(FleetRegistration { fleet: self, index })
    }

    /// Returns the worker that is to answer, and a prefill worker if the prompt is worth sending to
    /// one. Returns `None` if no worker can take the request.
    pub fn assign(
        self: &Arc<Self>,
        request: &RouteRequest<'_>,
    ) -> Option<(Assignment, Option<Assignment>)> {
        let (answering, prefill) =
            self.selector.lock().select(request, self.is_generator, &self.key.name)?;
        let assign = |SelectedWorker { peer, reservation }| Assignment {
            peer,
            fleet: Arc::clone(self),
            reservation,
        };
        Some((assign(answering), prefill.map(assign)))
    }

    /// Returns the number of workers that take new requests.
    pub fn size(&self) -> usize {
        self.selector.lock().active().filter(|worker| !worker.is_leaving).count()
    }

    /// Returns whether the fleet has workers, and all of them are stopping.
    pub fn is_leaving(&self) -> bool {
        let selector = self.selector.lock();
        selector.active().next().is_some() && selector.active().all(|worker| worker.is_leaving)
    }

    /// Returns the number of workers that are stalled or have abandoned requests.
    pub fn unresponsive_workers(&self) -> usize {
        let selector = self.selector.lock();
        selector.active().filter(|worker| worker.is_stalled || worker.abandoned > 0).count()
    }

    pub fn has_worker(&self, id: u64) -> bool {
        self.selector.lock().active().any(|worker| worker.peer.id == id)
    }

    pub fn has_worker_named(&self, name: &str) -> bool {
        self.selector.lock().active().any(|worker| worker.peer.name == name)
    }

    /// Returns whether a worker whose id is not in `except` takes new requests and is not stalled.
    pub fn has_responsive_worker(&self, except: &[u64]) -> bool {
        let is_responsive =
            |worker: &FleetWorker| worker.is_responsive() && !except.contains(&worker.peer.id);
        self.selector.lock().active().any(is_responsive)
    }

    /// Returns whether some worker is meant to answer requests, and not only to compute prompts.
    pub fn has_decoder(&self) -> bool {
        !self.is_generator
            || self.selector.lock().active().any(|worker| worker.peer.role != Role::Prefill)
    }

    /// Returns the number of different KV blocks that the workers hold.
    pub fn indexed_blocks(&self) -> usize {
        self.selector.lock().router.indexed_blocks()
    }

    /// Returns the longest context that every worker can take.
    pub fn context_length(&self) -> usize {
        self.selector.lock().active().map(|worker| worker.context_length).min().unwrap_or(0)
    }

    pub fn peers(&self) -> Vec<Arc<WorkerPeer>> {
        self.selector.lock().active().map(|worker| Arc::clone(&worker.peer)).collect()
    }

    /// Returns the workers' names, as a list for a message.
    pub fn worker_names(&self) -> String {
        spelling::list(self.selector.lock().active().map(|worker| worker.peer.name.as_str()))
    }
}

impl FleetRegistration {
    /// Takes the worker out of the fleet. For a grace period it still gets the requests that found
    /// the model just before it was replaced.
    pub fn retire(self) {
        self.fleet.selector.lock().worker_mut(self.index).is_retired = true;
        tokio::spawn(async move {
            tokio::time::sleep(UNLOAD_GRACE_PERIOD).await;
            drop(self);
        });
    }

    /// Applies the worker's latest report. Returns whether that may change which fleet serves the
    /// model, or with what context length.
    pub fn update(&self, report: &ModelReport) -> bool {
        let selector = &mut *self.fleet.selector.lock();
        let worker = selector.worker_mut(self.index);
        let has_changed = report.is_snapshot
            || report.is_leaving != worker.is_leaving
            || report.is_stalled != worker.is_stalled;
        let name = &worker.peer.name;
        let model = &self.fleet.key.name;
        if report.is_stalled && !worker.is_stalled {
            tracing::warn!(
                "model '{model}' has answered nothing on worker '{name}' for its --stall-timeout-secs, so other workers are preferred"
            );
        } else if worker.is_stalled && !report.is_stalled && report.abandoned == 0 {
            tracing::info!("model '{model}' answers again on worker '{name}'");
        }
        worker.is_leaving = report.is_leaving;
        worker.is_stalled = report.is_stalled;
        worker.abandoned = report.abandoned;
        if report.is_snapshot {
            // This is copied, since a slice of the snapshot would keep all of it in memory.
            worker.kv_fingerprint = Bytes::copy_from_slice(&report.kv_fingerprint);
            worker.context_length = report.context_length as usize;
            let has_cache = !report.kv_fingerprint.is_empty();
            selector.router.reset_cache(self.index, has_cache);
            if has_cache {
                selector.router.set_blocks_to_resume(report.blocks_to_resume as usize);
            }
            self.fleet.worker_joined.notify_waiters();
        }
        let mut load = report.load.unwrap_or_default();
        load.requests = load.requests.saturating_add(report.abandoned);
        selector.router.update(self.index, load, &report.kv_events);
        has_changed
    }
}

impl Drop for FleetRegistration {
    fn drop(&mut self) {
        self.fleet.selector.lock().remove(self.index);
    }
}

impl Assignment {
    /// Returns the load that the request adds to its worker.
    pub fn load(&self) -> Load {
        self.reservation.load
    }

    /// Notes that the request's prompt has been computed.
    pub fn mark_prefill_complete(&mut self) {
        if self.reservation.load.prefill_tokens > 0 {
            self.fleet.selector.lock().router.mark_prefill_complete(&mut self.reservation);
        }
    }
}

impl Drop for Assignment {
    fn drop(&mut self) {
        self.fleet.selector.lock().router.release(&mut self.reservation);
    }
}
