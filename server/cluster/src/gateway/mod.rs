//! A gateway: it follows the workers, and puts a stand-in for each of their models into its table.

mod dispatch;
mod fleet;
mod follower;
mod routing;
mod sequences;
mod stand_in;

use std::{
    collections::{BTreeMap, HashMap},
    pin::pin,
    sync::{Arc, Weak, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use despina_bus::{Bus, Card, Role};
use despina_core::{Model, Models, scheduler::QueueLimits, statistics::Statistics};
use despina_plane::Dialer;
use despina_proto::cluster::ModelKey;
use despina_tensor::{Error, Quoted, Result};
use futures_util::StreamExt;
use parking_lot::Mutex;
use tokio::{
    runtime::Handle,
    sync::{Semaphore, mpsc},
};

pub use self::routing::{Routing, WORKER_HEADER};
use self::{
    fleet::{Fleet, Peer},
    stand_in::{Counters, StandIn},
};
use crate::{Settings, link::Link, router::Policy, secret::Secret};

/// Bounds what strangers on NATS can make us remember.
const MAX_STRANGERS: usize = 1024;

pub struct Gateway {
    id: u64,
    policy: Policy,
    prefill_threshold: usize,
    limits: QueueLimits,
    models: Arc<Models>,
    secret: Arc<Secret>,
    dialer: Dialer,
    runtime: Handle,
    /// For reading prompts.
    threads: Semaphore,
    membership: Mutex<Membership>,
    /// The workers whose reports are coming, by id.
    connected: Mutex<HashMap<u64, Arc<Peer>>>,
    /// By name. Held while the table of models is changed.
    families: Mutex<HashMap<String, Family>>,
    /// So that workers that join together are asked for one description.
    describing: tokio::sync::Mutex<()>,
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
    records: BTreeMap<u64, (Arc<Statistics>, Arc<Counters>)>,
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
        let (runtime, threads) = (Handle::current(), Semaphore::new(threads));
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
        let (announcements, gateway) = (bus.announcements().await?, Arc::clone(self));
        // Nothing is sent. Each follower holds a sender until its first report.
        let (asking, mut asked) = mpsc::channel::<()>(1);
        for card in bus.members().await.unwrap_or_default() {
            self.hear(card, Some(asking.clone()));
        }
        tokio::spawn(async move {
            let mut announcements = pin!(announcements);
            while let Some(card) = announcements.next().await {
                gateway.hear(card, None);
            }
        });
        drop(asking);
        let _ = tokio::time::timeout(patience, asked.recv()).await;
        Ok(())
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
        let _turn = self.describing.lock().await;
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

    /// Brings the table in line with a model's workers. `has_gone` tells a worker's going from an unload.
    fn reconcile(self: &Arc<Self>, name: &str, has_gone: bool) {
        let mut families = self.families.lock();
        let Some(Family { fleets, records }) = families.get_mut(name) else { return };
        let current = |version| self.models.resolve(name, Some(version)).ok();
        let serves = |model: &Model, fleet: &Arc<Fleet>| {
            model.scheduler::<StandIn>().is_some_and(|it| it.serves(fleet))
        };
        // Workers that compute different things cannot stand in for each other, so the most win.
        let mut fleets =
            Vec::from_iter(fleets.iter().filter_map(Weak::upgrade).filter(|it| it.size() > 0));
        fleets.sort_by_cached_key(|it| {
            let is_current = current(it.key.version).is_some_and(|model| serves(&model, it));
            (it.has_decoder(), it.size(), is_current)
        });
        let mut chosen = BTreeMap::new();
        for fleet in fleets {
            if let Some(other) = chosen.insert(fleet.key.version, fleet)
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
                    && model.scheduler::<StandIn>().is_some_and(|it| it.context == fleet.context())
            };
            current(version).filter(is_current).or_else(|| {
                let made =
                    StandIn::model(self, &fleet, records.entry(version).or_default().clone());
                made.inspect_err(|error| tracing::warn!("model '{name}': {error}"))
                    .ok()
                    .map(Arc::new)
            })
        });
        let absence = match has_gone {
            true => Error::unavailable("has no healthy worker; try again later"),
            false => Error::not_found("is no longer served by any worker"),
        };
        self.models.install(name, models.collect(), absence);
    }
}
