//! The workers that serve one model alike, and the choice among them.

use std::{
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    sync::{Arc, atomic::AtomicUsize},
    time::Duration,
};

use bytes::Bytes;
use despina_bus::Role;
use despina_core::{SequenceId, TensorInterface, spelling};
use despina_engine::PAGE_TOKENS;
use despina_proto::cluster::{Listing, Load, ModelKey};
use despina_tensor::{Error, Result};
use despina_text::portable::Unpacked;
use parking_lot::Mutex;
use prost::Message;
use tokio::sync::Notify;

use crate::{
    link::{Link, cause},
    router::{Booking, Policy, Prompt, Router, Seat},
    worker::LINGER,
};

pub struct Peer {
    pub id: u64,
    pub name: String,
    pub role: Role,
    pub link: Link,
}

pub struct Fleet {
    pub key: ModelKey,
    pub interface: TensorInterface,
    pub text: Option<Unpacked>,
    pub is_generator: bool,
    pub may_have_state: bool,
    /// How long a sequence may rest between two steps, if the workers know.
    pub max_sequence_idle: Option<Duration>,
    /// Wakes the requests that have no worker.
    pub arrivals: Notify,
    /// Its size when the log last said that it is not used.
    pub reported_size: AtomicUsize,
    roster: Mutex<Roster>,
}

struct Roster {
    router: Router,
    /// By seat.
    members: Vec<Option<Member>>,
    has_warned_of_weights: bool,
}

#[derive(Clone)]
pub struct Member {
    pub peer: Arc<Peer>,
    /// Empty if its pages cannot be shared.
    pub weights: Bytes,
    context: usize,
    /// It has unloaded the model, and takes only what was already on its way.
    is_retired: bool,
    /// It is stopping, and takes only the later steps of sequences.
    is_leaving: bool,
    /// It has requests, and has answered none for its stall timeout.
    is_stalled: bool,
    /// The requests that it has left unanswered, since it last answered any, until their callers went.
    abandoned: u64,
}

/// A worker's place in a fleet, until it is dropped.
pub struct Post(Arc<Fleet>, Seat);

/// A request's claim on a worker, until it is dropped.
pub struct Ticket {
    pub member: Member,
    fleet: Arc<Fleet>,
    booking: Booking,
}

#[derive(Default)]
pub struct Wish<'a> {
    pub prompt: Prompt<'a>,
    /// The context that it needs.
    pub length: usize,
    pub sequence: Option<&'a SequenceId>,
    /// Whether it is a later step of a sequence.
    pub is_bound: bool,
    /// The id of the worker that had its sequence.
    pub home: Option<u64>,
    /// A worker's name.
    pub pin: Option<&'a str>,
    /// The ids of workers that have failed or refused it.
    pub avoid: &'a [u64],
    /// The fewest uncached tokens for which it is split, if it may be.
    pub threshold: Option<usize>,
}

impl Fleet {
    pub async fn describe(key: ModelKey, link: &Link, policy: Policy) -> Result<Arc<Self>> {
        let description = link.client().describe(link.request(key.clone())).await;
        let description = description.map_err(cause)?.into_inner();
        let read = move || {
            let config = Message::decode(description.config)
                .map_err(|error| Error::invalid(format!("its config cannot be read: {error}")))?;
            let labels = description
                .labels
                .into_iter()
                .map(|it| it.labels.into_iter().map(Vec::from).collect())
                .collect();
            let (tokenizer, traits) = (description.tokenizer, description.traits);
            let router = Router::new(policy, PAGE_TOKENS, fastrand::u64(..));
            Ok(Arc::new(Self {
                key,
                interface: TensorInterface {
                    config,
                    labels,
                    takes_batch_of_one: description.takes_batch_of_one,
                },
                text: (!traits.is_empty())
                    .then(|| Unpacked::read(&tokenizer, &traits))
                    .transpose()?,
                is_generator: description.is_generator,
                may_have_state: description.may_have_state,
                max_sequence_idle: Some(Duration::from_micros(
                    description.max_sequence_idle_micros,
                ))
                .filter(|idle| !idle.is_zero()),
                arrivals: Notify::new(),
                reported_size: AtomicUsize::new(0),
                roster: Mutex::new(Roster {
                    router,
                    members: Vec::new(),
                    has_warned_of_weights: false,
                }),
            }))
        };
        tokio::task::spawn_blocking(read)
            .await
            .map_err(|error| Error::internal(error.to_string()))?
    }

    /// It gets requests from its first [`Post::update`] on.
    pub fn join(self: Arc<Self>, peer: Arc<Peer>) -> Option<Post> {
        let mut roster = self.roster.lock();
        let seat = roster.router.join()?;
        let length = roster.members.len().max(seat.number() + 1);
        roster.members.resize(length, None);
        roster.members[seat.number()] = Some(Member {
            peer,
            weights: Bytes::new(),
            context: usize::MAX,
            is_retired: false,
            is_leaving: false,
            is_stalled: false,
            abandoned: 0,
        });
        drop(roster);
        Some(Post(self, seat))
    }

    /// The workers that take new requests.
    pub fn size(&self) -> usize {
        self.roster.lock().members().filter(|member| !member.is_leaving).count()
    }

    /// Whether it has workers, and all of them are stopping.
    pub fn is_leaving(&self) -> bool {
        let roster = self.roster.lock();
        roster.members().next().is_some() && roster.members().all(|member| member.is_leaving)
    }

    /// The workers that are stalled, or have left requests unanswered since they last answered any.
    pub fn unresponsive(&self) -> usize {
        self.roster.lock().members().filter(|it| it.is_stalled || it.abandoned > 0).count()
    }

    pub fn has_worker(&self, id: u64) -> bool {
        self.roster.lock().members().any(|member| member.peer.id == id)
    }

    /// Whether a worker other than these takes new requests and is not stalled.
    pub fn has_responsive_worker(&self, except: &[u64]) -> bool {
        let is_responsive =
            |member: &Member| member.is_responsive() && !except.contains(&member.peer.id);
        self.roster.lock().members().any(is_responsive)
    }

    /// Whether some worker is meant to answer requests, and not only to compute prompts.
    pub fn has_decoder(&self) -> bool {
        !self.is_generator || self.roster.lock().members().any(|it| it.peer.role != Role::Prefill)
    }

    pub fn blocks(&self) -> usize {
        self.roster.lock().router.blocks()
    }

    /// What every worker can take.
    pub fn context(&self) -> usize {
        self.roster.lock().members().map(|it| it.context).min().unwrap_or(0)
    }

    pub fn has(&self, name: &str) -> bool {
        self.roster.lock().members().any(|it| it.peer.name == name)
    }

    pub fn peers(&self) -> Vec<Arc<Peer>> {
        self.roster.lock().members().map(|it| Arc::clone(&it.peer)).collect()
    }

    pub fn names(&self) -> String {
        spelling::list(self.roster.lock().members().map(|it| it.peer.name.as_str()))
    }

    /// Gives the worker that is to answer, and one that is to compute the prompt first if that pays.
    pub fn choose(self: &Arc<Self>, wish: &Wish<'_>) -> Option<(Ticket, Option<Ticket>)> {
        let roster = &mut *self.roster.lock();
        let is_pinned = |it: &Member| wish.pin == Some(&it.peer.name);
        let decodes = |it: &Member| !self.is_generator || it.peer.role != Role::Prefill;
        let uncached = roster.router.uncached(wish.prompt);
        let is_home = |it: &Member| wish.home == Some(it.peer.id);
        // A worker that has left requests unanswered gets another only once all others have as many
        // under way. That tries it again without a timer, and is all that a stuck one can cost.
        let least_requests = roster.least_requests();
        let answers = |it: &Member| decodes(it) && !it.is_stalled && it.abandoned <= least_requests;
        let is_unstalled = |it: &Member| decodes(it) && !it.is_stalled;
        // A prefill worker is better than a stream that is lost. All of a fleet compute the same.
        let wishes: [&dyn Fn(&Member) -> bool; 6] =
            [&is_pinned, &is_home, &answers, &is_unstalled, &decodes, &|_| true];
        let (seat, member) = (wishes.into_iter())
            .find_map(|fits| roster.choose(&uncached, wish, &|it| !it.is_retired && fits(it)))
            .or_else(|| roster.choose(&uncached, wish, &|_| true))?;
        let own = uncached[seat.number()];
        // What a decode worker has been promised may still be on its way from a prefill worker.
        let is_long = wish
            .threshold
            .is_some_and(|it| own >= it || roster.router.lacking(wish.prompt, seat) >= it);
        let prefill =
            is_long.then(|| roster.prefill_for(&member, &uncached, wish, &self.key.name)).flatten();
        let mut ticket = |seat: Seat, member, prefill_tokens| {
            let booking =
                roster.router.book(seat, wish.prompt, uncached[seat.number()], prefill_tokens);
            Ticket { member, fleet: Arc::clone(self), booking }
        };
        let prefill = prefill.map(|(seat, member)| ticket(seat, member, uncached[seat.number()]));
        Some((ticket(seat, member, if prefill.is_some() { 0 } else { own }), prefill))
    }
}

impl Member {
    fn is_responsive(&self) -> bool {
        !(self.is_retired || self.is_leaving || self.is_stalled)
    }
}

impl Roster {
    /// The requests of the least busy worker that is responsive.
    fn least_requests(&self) -> u64 {
        let seats = self.members.iter().enumerate();
        let responsive =
            seats.filter(|(_, member)| member.as_ref().is_some_and(Member::is_responsive));
        responsive.map(|(number, _)| self.router.requests(number)).min().unwrap_or(u64::MAX)
    }

    fn members(&self) -> impl Iterator<Item = &Member> + Clone {
        self.members.iter().flatten().filter(|it| !it.is_retired)
    }

    fn choose(
        &mut self,
        uncached: &[usize],
        wish: &Wish<'_>,
        fits: &dyn Fn(&Member) -> bool,
    ) -> Option<(Seat, Member)> {
        let member = |seat: Seat| self.members[seat.number()].as_ref();
        let may_take = |it: &Member| {
            fits(it)
                && it.context >= wish.length
                && (wish.is_bound || !it.is_leaving)
                && !wish.avoid.contains(&it.peer.id)
        };
        let hasher = BuildHasherDefault::<DefaultHasher>::default();
        let seat = match wish.sequence {
            // Every gateway so tries a sequence's workers in the same order, and none need remember it.
            Some(id) => self.router.highest(|seat| {
                Some(hasher.hash_one((id, member(seat).filter(|it| may_take(it))?.peer.id)))
            }),
            None => self.router.choose(uncached, |seat| member(seat).is_some_and(may_take)),
        }?;
        Some((seat, member(seat)?.clone()))
    }

    fn prefill_for(
        &mut self,
        decoder: &Member,
        uncached: &[usize],
        wish: &Wish<'_>,
        model: &str,
    ) -> Option<(Seat, Member)> {
        let has = |role| self.members().any(|it| it.peer.role == role);
        let is_served = match decoder.peer.role {
            Role::Decode => true,
            Role::Worker => !has(Role::Decode),
            _ => false,
        };
        if !is_served || !has(Role::Prefill) {
            return None;
        }
        let fits = |it: &Member| it.peer.role == Role::Prefill && it.weights == decoder.weights;
        if decoder.weights.is_empty() || !self.members().any(fits) {
            if !std::mem::replace(&mut self.has_warned_of_weights, true) {
                tracing::warn!(
                    "worker '{}' computes its own prompts for model '{model}': no prefill worker has the same weights and KV layout, on the native engine with prefix caching",
                    decoder.peer.name
                );
            }
            return None;
        }
        self.choose(uncached, wish, &fits)
    }
}

impl Post {
    /// Leaves the fleet, but for requests that found the model just before it was replaced.
    pub fn retire(self) {
        self.0.roster.lock().members[self.1.number()]
            .iter_mut()
            .for_each(|it| it.is_retired = true);
        tokio::spawn(async move {
            tokio::time::sleep(LINGER).await;
            drop(self);
        });
    }

    /// Gives whether that may change which fleet serves the model, or with what context.
    pub fn update(&self, listing: &Listing) -> bool {
        let Self(fleet, seat) = self;
        let roster = &mut *fleet.roster.lock();
        let member = roster.members[seat.number()].as_mut().expect("a post keeps its seat");
        let has_changed = listing.is_snapshot
            || listing.is_leaving != member.is_leaving
            || listing.is_stalled != member.is_stalled;
        let worker = &member.peer.name;
        let model = &fleet.key.name;
        match (member.is_stalled, listing.is_stalled) {
            (false, true) => tracing::warn!(
                "model '{model}' has answered nothing on worker '{worker}' for its --stall-timeout-secs, so other workers are preferred"
            ),
            (true, false) if listing.abandoned == 0 => {
                tracing::info!("model '{model}' answers again on worker '{worker}'");
            }
            _ => {}
        }
        member.is_leaving = listing.is_leaving;
        member.is_stalled = listing.is_stalled;
        member.abandoned = listing.abandoned;
        if listing.is_snapshot {
            roster.router.reset(*seat, !listing.weights.is_empty());
            // A copy, since a part of a snapshot would keep all of it.
            member.weights = Bytes::copy_from_slice(&listing.weights);
            member.context = listing.context as usize;
            fleet.arrivals.notify_waiters();
        }
        let mut load = listing.load.unwrap_or_default();
        load.requests = load.requests.saturating_add(listing.abandoned);
        roster.router.update(*seat, load, &listing.blocks);
        has_changed
    }
}

impl Drop for Post {
    fn drop(&mut self) {
        let mut roster = self.0.roster.lock();
        roster.router.leave(self.1);
        roster.members[self.1.number()] = None;
    }
}

impl Ticket {
    pub fn load(&self) -> Load {
        self.booking.load
    }

    /// Its prompt has been computed.
    pub fn begin(&mut self) {
        if self.booking.load.prefill_tokens > 0 {
            self.fleet.roster.lock().router.begin(&mut self.booking);
        }
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.fleet.roster.lock().router.release(&mut self.booking);
    }
}
