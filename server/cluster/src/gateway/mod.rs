//! A gateway follows the cluster's workers, and serves a proxy model for each of their models.
//!
//! These files find out what there is to serve:
//! - `discovery` hears workers announce themselves on NATS, and starts a follower for each.
//! - `follower` reads one worker's reports of its models, loads and KV events.
//! - `fleet` groups the workers that compute the same answers for a model.
//! - `reconcile` picks the fleet that serves each version, and installs its proxy model.
//!
//! A request then travels through these:
//! - `proxy` takes it from a frontend, as any model's scheduler would.
//! - `sequences` holds it behind the earlier steps of its sequence, if it has one.
//! - `dispatch` asks the fleet for a worker and forwards the request. If that worker refuses or is
//!   lost, the request migrates to another.

mod discovery;
mod dispatch;
mod fleet;
mod follower;
mod proxy;
mod reconcile;
mod sequences;

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
};

use despina_core::{Models, scheduler::QueueLimits};
use despina_plane::Dialer;
use despina_proto::cluster::ModelKey;
use parking_lot::Mutex;
use tokio::runtime::Handle;

use self::{discovery::Membership, reconcile::ModelFleets};
use crate::{link::WorkerPeer, router::RoutingPolicy, secret::Secret, settings::MemberSettings};

/// With this header a caller picks a worker, and is told which worker it got.
pub const WORKER_HEADER: &str = "x-despina-worker";

/// The state that all of a gateway's followers and proxy models share.
pub struct Gateway {
    id: u64,
    policy: RoutingPolicy,
    prefill_threshold: usize,
    limits: QueueLimits,
    models: Arc<Models>,
    secret: Arc<Secret>,
    dialer: Dialer,
    runtime: Handle,
    /// How many of one model's requests are prepared at once.
    prepare_threads: usize,
    membership: Mutex<Membership>,
    /// The workers whose reports are arriving, by id.
    connected: Mutex<HashMap<u64, Arc<WorkerPeer>>>,
    /// The fleets of each model, by its name. The lock is held while `models` is changed.
    fleets: Mutex<HashMap<String, ModelFleets>>,
    /// A lock for each model that is being described, so that of several workers that join together
    /// only one is asked for the description.
    description_locks: Mutex<HashMap<ModelKey, Weak<tokio::sync::Mutex<()>>>>,
}

impl Gateway {
    pub fn new(
        id: u64,
        settings: &MemberSettings,
        models: Arc<Models>,
        secret: Arc<Secret>,
        dialer: Dialer,
    ) -> Arc<Self> {
        Arc::new(Self {
            id,
            policy: settings.policy,
            prefill_threshold: settings.prefill_threshold,
            limits: settings.limits,
            models,
            secret,
            dialer,
            runtime: Handle::current(),
            prepare_threads: settings.threads,
            membership: Mutex::default(),
            connected: Mutex::default(),
            fleets: Mutex::default(),
            description_locks: Mutex::default(),
        })
    }
}
