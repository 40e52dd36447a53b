//! Finds workers through their announcements on NATS, and decides when to give up on one.

use std::{
    collections::HashMap,
    pin::pin,
    sync::Arc,
    time::{Duration, Instant},
};

use despina_bus::{Bus, Card, Role};
use despina_tensor::{Quoted, Result};
use futures_util::StreamExt;
use tokio::{
    sync::mpsc,
    time::{sleep, timeout},
};

use super::{
    Gateway,
    follower::{self, StartupGuard},
};
use crate::link::{WorkerLink, WorkerPeer};

/// Bounds the memory that senders on NATS without the cluster's secret can make a gateway use.
const MAX_UNVERIFIED_WORKERS: usize = 1024;
/// How long members take to reconnect to a restarted NATS, learn its secret, and announce
/// themselves.
const REJOIN_TIME: Duration = Duration::from_secs(3);

/// What a gateway has heard on NATS.
#[derive(Default)]
pub struct Membership {
    /// When each worker that is being followed last announced itself, by id.
    last_announced: HashMap<u64, Instant>,
    nats_activity: Option<NatsActivity>,
    /// The number of cards that could not be verified, by the id on them.
    unverified: HashMap<u64, usize>,
}

/// The latest run of announcements with no pause in it. The gateway's own announcements count.
#[derive(Clone, Copy)]
struct NatsActivity {
    first: Instant,
    last: Instant,
}

impl Gateway {
    /// Starts to follow workers. Returns once those that are already there have reported their
    /// models, or once they have had `report_timeout` to do so.
    pub async fn start(self: &Arc<Self>, bus: &Bus, report_timeout: Duration) -> Result<()> {
        let announcements = bus.announcements().await?;
        // Nothing is sent on this channel. It closes once every guard has been dropped.
        let (guard, mut all_reported) = mpsc::channel::<()>(1);
        let gateway = Arc::clone(self);
        let weak_guard = guard.downgrade();
        tokio::spawn(async move {
            let mut announcements = pin!(announcements);
            while let Some(card) = announcements.next().await {
                gateway.handle_announcement(card, weak_guard.upgrade());
            }
        });
        let mut cards = bus.members().await.unwrap_or_default();
        let is_recovering = cards.iter().any(|card| card.has_rejoined);
        cards.retain(|card| card.role != Role::Gateway && self.secret.token_for(card).is_some());
        for card in &cards {
            self.handle_announcement(card.clone(), Some(guard.clone()));
        }
        // A NATS that has restarted empty looks like a new one, until its workers have found it
        // again.
        if is_recovering || cards.is_empty() {
            tracing::info!(
                "waiting {REJOIN_TIME:?} for workers that may be on their way back to NATS"
            );
            sleep(REJOIN_TIME).await;
        }
        drop(guard);
        let _ = timeout(report_timeout, all_reported.recv()).await;
        cards.retain(|card| !self.connected.lock().contains_key(&card.id));
        for (name, _) in cards.iter().flat_map(|card| &card.models) {
            self.note_unavailable(name);
        }
        Ok(())
    }

    /// Starts a follower if the card is from a new worker that has the cluster's secret.
    fn handle_announcement(self: &Arc<Self>, card: Card, startup: Option<StartupGuard>) {
        let mut membership = self.membership.lock();
        let now = Instant::now();
        membership.note_nats_activity(now);
        if card.role == Role::Gateway {
            return;
        }
        let Some(token) = self.secret.token_for(&card) else {
            membership.note_unverified(&card);
            return;
        };
        if membership.last_announced.insert(card.id, now).is_some() {
            return;
        }
        match WorkerLink::new(&card.address, token, &self.dialer) {
            Ok(link) => {
                let peer = WorkerPeer { id: card.id, name: card.name, role: card.role, link };
                tokio::spawn(follower::follow(Arc::clone(self), Arc::new(peer), startup));
            }
            Err(error) => tracing::warn!("worker {}: {error}", Quoted(&card.name)),
        }
    }
}

impl Membership {
    /// Returns whether a worker that cannot be reached may yet come back. Its silence means nothing
    /// while NATS is down.
    pub fn may_return(&self, id: u64) -> bool {
        let is_nats_up = self.nats_activity.is_some_and(|NatsActivity { first, last }| {
            last.elapsed() < 2 * Card::INTERVAL && first.elapsed() > Card::LIFETIME
        });
        !is_nats_up || self.last_announced.get(&id).is_some_and(|at| at.elapsed() < Card::LIFETIME)
    }

    /// Forgets a worker, so that its next announcement starts a new follower.
    pub fn forget(&mut self, id: u64) {
        self.last_announced.remove(&id);
    }

    fn note_nats_activity(&mut self, now: Instant) {
        let unbroken = self.nats_activity.filter(|run| now - run.last < 2 * Card::INTERVAL);
        let first = unbroken.map_or(now, |run| run.first);
        self.nats_activity = Some(NatsActivity { first, last: now });
    }

    fn note_unverified(&mut self, card: &Card) {
        if self.unverified.len() >= MAX_UNVERIFIED_WORKERS {
            self.unverified.clear();
        }
        let count = self.unverified.entry(card.id).or_default();
        *count += 1;
        // The first two get no warning, since a new shared secret takes a moment to reach everyone.
        if *count == 3 {
            let name = Quoted(&card.name);
            tracing::warn!(
                "worker {name} has another secret, so it is not used; give every member the same --cluster-secret"
            );
        }
    }
}
