//! A client's view of a cluster, which decides which member to call for a model.

use std::{
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    num::NonZeroUsize,
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use despina_tensor::{Error, Result};
use http::{Response, request::Parts};
use lru::LruCache;
use tokio::{
    sync::{Mutex, OnceCell},
    time::Instant,
};
use tonic::body::Body;

use crate::{
    Bus, Card, NatsOptions, Role,
    tunnel::{self, CallError},
};

/// How long a list of members is reused, unless it lacks the model that a call needs.
const MEMBER_LIST_MAX_AGE: Duration = Duration::from_secs(3);
/// The number of open sequences whose member is remembered. A sequence that has been forgotten goes
/// to the member that its id hashes to.
const MAX_SEQUENCES: NonZeroUsize = NonZeroUsize::new(1 << 16).unwrap();

/// Routes a client's calls to the members of a cluster. It connects to NATS on first use.
pub struct Directory {
    options: NatsOptions,
    bus: OnceCell<Bus>,
    /// The lock is held during a lookup, so that concurrent callers share one.
    lookup: Mutex<Option<MemberLookup>>,
    /// The member that took each open sequence's last step, by the model's name and the sequence's
    /// id.
    sequence_members: parking_lot::Mutex<LruCache<(String, String), u64>>,
}

/// A call's position in a sequence, from its request's `sequence_id`, `sequence_start` and
/// `sequence_end` parameters.
#[derive(Clone)]
pub struct SequenceStep {
    pub id: String,
    pub starts: bool,
    pub ends: bool,
}

/// The latest attempt to read the list of members.
struct MemberLookup {
    began: Instant,
    ended: Instant,
    outcome: Result<Arc<[Card]>>,
}

/// How well a member suits a call. Fields are compared in order, and the greatest member is called.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Preference {
    /// A member without the model is called only as a last resort, and its answer then says why the
    /// model is not served.
    has_model: bool,
    is_gateway: bool,
    /// The highest version that the member has and the call accepts.
    version: Option<u64>,
    tie_breaker: u64,
}

impl Preference {
    fn new(card: &Card, model: Option<(&str, Option<u64>)>, affinity: Option<&str>) -> Self {
        let version = model.and_then(|(name, wanted)| highest_version(card, name, wanted));
        let tie_breaker = match affinity {
            // This is rendezvous hashing: one key always ranks the same members alike.
            Some(key) => BuildHasherDefault::<DefaultHasher>::default().hash_one((key, card.id)),
            None => fastrand::u64(..),
        };
        Self {
            has_model: version.is_some(),
            is_gateway: card.role == Role::Gateway,
            version,
            tie_breaker,
        }
    }
}

/// Returns the member's highest version of a model, or only the version `wanted` if that is set.
fn highest_version(card: &Card, model: &str, wanted: Option<u64>) -> Option<u64> {
    let versions =
        card.models.iter().filter(|(name, _)| name == model).map(|&(_, version)| version);
    versions.filter(|&version| wanted.is_none_or(|wanted| wanted == version)).max()
}

impl Directory {
    /// Checks the options, but does not connect yet.
    pub fn new(options: NatsOptions) -> Result<Self> {
        options.check()?;
        let sequence_members = parking_lot::Mutex::new(LruCache::sparse(MAX_SEQUENCES));
        Ok(Self { options, bus: OnceCell::new(), lookup: Mutex::default(), sequence_members })
    }

    /// Returns the connection to NATS, which the first call makes.
    pub async fn bus(&self) -> Result<&Bus> {
        self.bus.get_or_try_init(|| self.options.connect()).await
    }

    /// Returns the members, from a lookup that began at `since` or later.
    pub async fn members(&self, since: Instant) -> Result<Arc<[Card]>> {
        let asked = Instant::now();
        let mut latest = self.lookup.lock().await;
        // Callers that waited while a lookup failed share its failure. Otherwise each of them would
        // wait in turn for a failure of its own.
        let is_usable = |lookup: &&MemberLookup| match lookup.outcome {
            Ok(_) => lookup.began >= since,
            Err(_) => lookup.ended > asked,
        };
        if let Some(lookup) = latest.as_ref().filter(is_usable) {
            return lookup.outcome.clone();
        }
        let began = Instant::now();
        let outcome = async { self.bus().await?.members().await.map(Arc::from) }.await;
        latest.insert(MemberLookup { began, ended: Instant::now(), outcome }).outcome.clone()
    }

    /// Makes a gRPC call to a member that serves `model`, which is a name and perhaps a version. A
    /// member that does not take the call is skipped.
    ///
    /// The steps of a sequence stay with the member that it began on, even while that member is
    /// stopping.
    pub async fn call(
        &self,
        model: Option<(&str, Option<u64>)>,
        step: Option<&SequenceStep>,
        head: &Parts,
        body: Bytes,
    ) -> Result<Response<Body>> {
        let Some(((name, _), step)) = model.zip(step) else {
            let (_, response) = self.call_any(model, None, head, body).await?;
            return Ok(response);
        };
        let key = (name.to_owned(), step.id.clone());
        let last_member = self.sequence_members.lock().get(&key).copied().filter(|_| !step.starts);
        let mut answer = None;
        if let Some(last_member) = last_member {
            let mut head = head.clone();
            head.headers.insert(tunnel::CONTINUES_SEQUENCE_HEADER, 1.into());
            match tunnel::call(self.bus().await?, last_member, &head, body.clone()).await {
                Ok(response) => answer = Some((last_member, response)),
                Err(CallError::NotTaken) => {}
                Err(CallError::Other(error)) => return Err(error),
            }
        }
        let (member, response) = match answer {
            Some(answer) => answer,
            None => self.call_any(model, Some(&step.id), head, body).await?,
        };
        if step.ends {
            self.sequence_members.lock().pop(&key);
        } else {
            self.sequence_members.lock().put(key, member);
        }
        Ok(response)
    }

    /// Calls the most suitable member that takes the call, and returns its id with the response.
    /// Calls with the same `affinity` go to the same member for as long as the members stay the
    /// same.
    async fn call_any(
        &self,
        model: Option<(&str, Option<u64>)>,
        affinity: Option<&str>,
        head: &Parts,
        body: Bytes,
    ) -> Result<(u64, Response<Body>)> {
        let began = Instant::now();
        let mut skipped = Vec::new();
        let mut since = began.checked_sub(MEMBER_LIST_MAX_AGE).unwrap_or(began);
        loop {
            let members = self.members(since).await?;
            let best = members
                .iter()
                .filter(|card| !skipped.contains(&card.id))
                .max_by_key(|card| Preference::new(card, model, affinity));
            let lacks_model = |card: &Card| {
                model.is_some_and(|(name, wanted)| highest_version(card, name, wanted).is_none())
            };
            // If a cached list has no suitable member, it may be stale, so it is read once more.
            if best.is_none_or(lacks_model) && since < began {
                since = began;
                continue;
            }
            let Some(member) = best else {
                let NatsOptions { namespace, .. } = &self.options;
                return Err(Error::unavailable(format!(
                    "no member of namespace '{namespace}' answers on NATS at {}",
                    self.options
                )));
            };
            match tunnel::call(self.bus().await?, member.id, head, body.clone()).await {
                // The last member's refusal is passed on to the caller.
                Ok(response)
                    if response.headers().contains_key(tunnel::REFUSED_HEADER)
                        && skipped.len() + 1 < members.len() =>
                {
                    skipped.push(member.id)
                }
                Ok(response) => return Ok((member.id, response)),
                Err(CallError::NotTaken) => skipped.push(member.id),
                Err(CallError::Other(error)) => return Err(error),
            }
        }
    }
}
