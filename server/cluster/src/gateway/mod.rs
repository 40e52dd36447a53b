//! A gateway: it follows the workers, and puts a stand-in for each of their models into its table.

mod dispatch;
mod fleet;
mod follower;
mod proxy;
mod sequences;

use std::{
    collections::{BTreeMap, HashMap},
    pin::pin,
    sync::{Arc, Weak, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use despina_bus::{Bus, Card, Role};
use despina_core::{Model, Models, scheduler::QueueLimits};
use despina_plane::Dialer;
use despina_proto::cluster::ModelKey;
use despina_tensor::{Error, Quoted, Result};
use futures_util::StreamExt;
use parking_lot::Mutex;
use tokio::{
    runtime::Handle,
    sync::mpsc,
    time::{sleep, timeout},
};

use self::{
    fleet::{Fleet, Peer},
    proxy::{ProxyModel, Record},
};
use crate::{Settings, link::Link, router::Policy, secret::Secret};

/// With this header a caller picks a worker, and is told which one it got.
pub const WORKER_HEADER: &str = "x-despina-worker";
/// Bounds what strangers on NATS can make us remember.
const MAX_STRANGERS: usize = 1024;
/// How long members take to connect to a NATS that has come back, learn its secret, and announce themselves.
const REJOIN_TIME: Duration = Duration::from_secs(3);

pub struct Gateway {
    id: u64,
    policy: Policy,
    prefill_threshold: usize,
    limits: QueueLimits,
    models: Arc<Models>,
    secret: Arc<Secret>,
    dialer: Dialer,
    runtime: Handle,
    /// How many of a model's requests are read at once.
    threads: usize,
    membership: Mutex<Membership>,
    /// The workers whose reports are coming, by id.
    connected: Mutex<HashMap<u64, Arc<Peer>>>,
    /// By name. Held while the table of models is changed.
    families: Mutex<HashMap<String, Family>>,
    /// So that workers that join together are asked for one description. Each model has its own lock.
    describing: Mutex<HashMap<ModelKey, Weak<tokio::sync::Mutex<()>>>>,
}

#[derive(Default)]
struct Membership {
    /// The workers that are being followed, with when each last announced itself.
    heard: HashMap<u64, Instant>,
    /// The latest announcement, our own included, and since when they have come with no pause.
    nats: Option<(Instant, Instant)>,
    /// Those whose cards we could not verify, with how often.
    strangers: HashMap<u64, usize>,
}

/// A model's fleets, of any version and interface.
#[derive(Default)]
struct Family {
    fleets: Vec<Weak<Fleet>>,
    /// By version. They outlast the workers, so that counters never fall.
    records: BTreeMap<u64, Record>,
}

impl Gateway {
    pub fn new(
        id: u64,
        settings: &Settings,
        models: Arc<Models>,
        secret: Arc<Secret>,
        dialer: Dialer,
    ) -> Arc<Self> {
        let &Settings { policy, prefill_threshold, limits, threads, .. } = settings;
        let (membership, connected, families, describing) = Default::default();
        let runtime = Handle::current();
        Arc::new(Self {
            id,
            policy,
            prefill_threshold,
            limits,
            models,
            secret,
            dialer,
            runtime,
            threads,
            membership,
            connected,
            families,
            describing,
        })
    }

    /// Returns once the workers that are there already have been asked, or after `patience`.
    pub async fn start(self: &Arc<Self>, bus: &Bus, patience: Duration) -> Result<()> {
        let announcements = bus.announcements().await?;
        // Nothing is sent. Each follower that begins while a sender exists holds one until its first report.
        let (asking, mut asked) = mpsc::channel::<()>(1);
        let gateway = Arc::clone(self);
        let late_asking = asking.downgrade();
        tokio::spawn(async move {
            let mut announcements = pin!(announcements);
            while let Some(card) = announcements.next().await {
                gateway.hear(card, late_asking.upgrade());
            }
        });
        let mut cards = bus.members().await.unwrap_or_default();
        let is_recovering = cards.iter().any(|card| card.has_rejoined);
        cards.retain(|card| card.role != Role::Gateway && self.secret.token_for(card).is_some());
        for card in &cards {
            self.hear(card.clone(), Some(asking.clone()));
        }
        // A NATS that has come back empty looks like a new one, until its workers have found it again.
        if is_recovering || cards.is_empty() {
            tracing::info!(
                "waiting {REJOIN_TIME:?} for workers that may be on their way back to NATS"
            );
            sleep(REJOIN_TIME).await;
        }
        drop(asking);
        let _ = timeout(patience, asked.recv()).await;
        cards.retain(|card| !self.connected.lock().contains_key(&card.id));
        for (name, _) in cards.iter().flat_map(|card| &card.models) {
            self.note_unavailable(name);
        }
        Ok(())
    }

    /// Some worker has this model. If none has served it here yet, it is so "unavailable", and not unknown.
    fn note_unavailable(&self, name: &str) {
        let mut families = self.families.lock();
        if !families.contains_key(name) {
            families.insert(name.to_owned(), Family::default());
            self.models.install(name, Vec::new(), no_healthy_worker());
        }
    }

    fn hear(self: &Arc<Self>, card: Card, asking: Option<mpsc::Sender<()>>) {
        let (mut membership, now) = (self.membership.lock(), Instant::now());
        let unbroken = membership.nats.filter(|(last, _)| now - *last < 2 * Card::INTERVAL);
        membership.nats = Some((now, unbroken.map_or(now, |it| it.1)));
        if card.role == Role::Gateway {
            return;
        }
        let Some(token) = self.secret.token_for(&card) else {
            if membership.strangers.len() >= MAX_STRANGERS {
                membership.strangers.clear();
            }
            let count = membership.strangers.entry(card.id).or_default();
            *count += 1;
            // A shared secret that has just changed takes a moment to reach everyone.
            if *count == 3 {
                let name = Quoted(&card.name);
                tracing::warn!(
                    "worker {name} has another secret, so it is not used; give every member the same --cluster-secret"
                );
            }
            return;
        };
        if membership.heard.insert(card.id, now).is_none() {
            match Link::new(&card.address, token, &self.dialer) {
                Ok(link) => {
                    let peer = Peer { id: card.id, name: card.name, role: card.role, link };
                    tokio::spawn(follower::follow(Arc::clone(self), Arc::new(peer), asking));
                }
                Err(error) => tracing::warn!("worker {}: {error}", Quoted(&card.name)),
            }
        }
    }

    /// Whether a worker that cannot be reached may yet come back. Its silence means nothing while
    /// NATS is away.
    fn expects(&self, id: u64) -> bool {
        let membership = self.membership.lock();
        let has_nats = membership.nats.is_some_and(|(last, since)| {
            last.elapsed() < 2 * Card::INTERVAL && since.elapsed() > Card::LIFETIME
        });
        !has_nats || membership.heard.get(&id).is_some_and(|it| it.elapsed() < Card::LIFETIME)
    }

    /// The fleet for a model, which `peer` is asked to describe if there is none.
    async fn fleet(&self, key: &ModelKey, peer: &Peer) -> Result<Arc<Fleet>> {
        let known = || {
            let families = self.families.lock();
            families
                .get(&key.name)?
                .fleets
                .iter()
                .filter_map(Weak::upgrade)
                .find(|it| it.key == *key)
        };
        if let Some(fleet) = known() {
            return Ok(fleet);
        }
        let lock = self.description_lock(key);
        let _turn = lock.lock().await;
        if let Some(fleet) = known() {
            return Ok(fleet);
        }
        let fleet = Fleet::describe(key.clone(), &peer.link, self.policy).await?;
        let mut families = self.families.lock();
        let fleets = &mut families.entry(key.name.clone()).or_default().fleets;
        fleets.retain(|fleet| fleet.strong_count() > 0);
        fleets.push(Arc::downgrade(&fleet));
        Ok(fleet)
    }

    fn description_lock(&self, key: &ModelKey) -> Arc<tokio::sync::Mutex<()>> {
        let mut locks = self.describing.lock();
        locks.retain(|_, lock| lock.strong_count() > 0);
        let lock = locks.get(key).and_then(Weak::upgrade).unwrap_or_default();
        locks.insert(key.clone(), Arc::downgrade(&lock));
        lock
    }

    /// Brings the table in line with a model's workers. `has_gone` tells a worker's going from an unload.
    fn reconcile(self: &Arc<Self>, name: &str, has_gone: bool) {
        let mut families = self.families.lock();
        let Some(Family { fleets, records }) = families.get_mut(name) else { return };
        let current = |version| self.models.resolve(name, Some(version)).ok();
        let serves = |model: &Model, fleet: &Arc<Fleet>| {
            model.scheduler::<ProxyModel>().is_some_and(|it| it.serves(fleet))
        };
        // Workers that compute different things cannot stand in for each other, so the most win.
        let mut fleets = Vec::from_iter(
            fleets.iter().filter_map(Weak::upgrade).filter(|it| it.size() > 0 || it.is_leaving()),
        );
        fleets.sort_by_cached_key(|it| {
            let is_current = current(it.key.version).is_some_and(|model| serves(&model, it));
            (it.size() > 0, it.has_decoder(), it.size(), it.has_responsive_worker(&[]), is_current)
        });
        let mut chosen = BTreeMap::new();
        for fleet in fleets {
            if let Some(other) = chosen.insert(fleet.key.version, fleet)
                && other.size() > 0
                && other.reported_size.swap(other.size(), Relaxed) != other.size()
            {
                tracing::warn!(
                    "model '{name}' has other weights, files, tensors or settings on {}, so it is not used there",
                    other.names()
                );
            }
        }
        let models = chosen.into_iter().filter_map(|(version, fleet)| {
            let is_current = |model: &Arc<Model>| {
                serves(model, &fleet)
                    && model
                        .scheduler::<ProxyModel>()
                        .is_some_and(|it| it.context == fleet.context())
            };
            current(version).filter(is_current).or_else(|| {
                let made =
                    ProxyModel::model(self, &fleet, records.entry(version).or_default().clone());
                made.inspect_err(|error| tracing::warn!("model '{name}': {error}"))
                    .ok()
                    .map(Arc::new)
            })
        });
        let absence = match has_gone {
            true => no_healthy_worker(),
            false => Error::not_found("is no longer served by any worker"),
        };
        self.models.install(name, models.collect(), absence);
    }
}

fn no_healthy_worker() -> Error {
    Error::unavailable("has no healthy worker; try again later")
}
