//! A client's view of a cluster: which member to call for a model.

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
    Bus, Card, Options, Role,
    tunnel::{self, Failure},
};

/// How long a list of members is used, unless it lacks what a call needs.
const FRESH: Duration = Duration::from_secs(3);
/// A sequence that has been forgotten goes to the member that its id hashes to.
const MAX_HOMES: NonZeroUsize = NonZeroUsize::new(1 << 16).unwrap();

pub struct Directory {
    options: Options,
    bus: OnceCell<Bus>,
    lookup: Mutex<Option<Lookup>>,
    /// The member that took each open sequence's last step, by the model's name and the sequence's id.
    homes: parking_lot::Mutex<LruCache<(String, String), u64>>,
}

/// A call's place in its sequence.
#[derive(Clone)]
pub struct SequenceStep {
    pub id: String,
    pub starts: bool,
    pub ends: bool,
}

/// The latest attempt to read the list of members.
struct Lookup {
    began: Instant,
    ended: Instant,
    outcome: Result<Arc<[Card]>>,
}

impl Directory {
    pub fn new(options: Options) -> Result<Self> {
        options.check()?;
        let homes = parking_lot::Mutex::new(LruCache::sparse(MAX_HOMES));
        Ok(Self { options, bus: OnceCell::new(), lookup: Mutex::default(), homes })
    }

    /// Connects, the first time.
    pub async fn bus(&self) -> Result<&Bus> {
        self.bus.get_or_try_init(|| self.options.connect()).await
    }

    /// Gives a list that was read at `since` or later.
    pub async fn members(&self, since: Instant) -> Result<Arc<[Card]>> {
        let asked = Instant::now();
        let mut latest = self.lookup.lock().await;
        // Callers that waited for a failure share it. Each would otherwise wait for its own in turn.
        let applies = |lookup: &&Lookup| match lookup.outcome {
            Ok(_) => lookup.began >= since,
            Err(_) => lookup.ended > asked,
        };
        if let Some(lookup) = latest.as_ref().filter(applies) {
            return lookup.outcome.clone();
        }
        let began = Instant::now();
        let outcome = async { self.bus().await?.members().await.map(Arc::from) }.await;
        latest.insert(Lookup { began, ended: Instant::now(), outcome }).outcome.clone()
    }

    /// Calls a member that has the model, if one is named. One that does not answer is passed over.
    /// A sequence stays with the member that it began on, even while that one is stopping.
    pub async fn call(
        &self,
        model: Option<(&str, Option<u64>)>,
        step: Option<&SequenceStep>,
        head: &Parts,
        body: Bytes,
    ) -> Result<Response<Body>> {
        let Some(((name, _), step)) = model.zip(step) else {
            return Ok(self.call_any(model, None, head, body).await?.1);
        };
        let key = (name.to_owned(), step.id.clone());
        let home = self.homes.lock().get(&key).copied().filter(|_| !step.starts);
        let mut answer = None;
        if let Some(home) = home {
            let mut head = head.clone();
            head.headers.insert(tunnel::CONTINUES, 1.into());
            match tunnel::call(self.bus().await?, home, &head, body.clone()).await {
                Ok(response) => answer = Some((home, response)),
                Err(Failure::Absent) => {}
                Err(Failure::Other(error)) => return Err(error),
            }
        }
        let (member, response) = match answer {
            Some(answer) => answer,
            None => self.call_any(model, Some(&step.id), head, body).await?,
        };
        match step.ends {
            true => self.homes.lock().pop(&key),
            false => self.homes.lock().put(key, member),
        };
        Ok(response)
    }

    /// Gives the id of the member that answered too. Calls with the same `affinity` go to the same
    /// member while the members stay the same.
    async fn call_any(
        &self,
        model: Option<(&str, Option<u64>)>,
        affinity: Option<&str>,
        head: &Parts,
        body: Bytes,
    ) -> Result<(u64, Response<Body>)> {
        let (began, mut silent) = (Instant::now(), Vec::new());
        let mut since = began.checked_sub(FRESH).unwrap_or(began);
        loop {
            let members = self.members(since).await?;
            let answering = members.iter().filter(|card| !silent.contains(&card.id));
            // A gateway, then the highest version, and then any. One without the model says why.
            let rank = |card: &&Card| {
                let versions = card.models.iter().filter(|(name, version)| {
                    model.is_some_and(|it| it.0 == name && it.1.is_none_or(|it| it == *version))
                });
                let (version, hasher) =
                    (versions.map(|it| it.1).max(), BuildHasherDefault::<DefaultHasher>::default());
                let luck =
                    affinity.map_or_else(|| fastrand::u64(..), |it| hasher.hash_one((it, card.id)));
                (version.is_some(), card.role == Role::Gateway, version, luck)
            };
            let best = answering.max_by_key(rank);
            if best.is_none_or(|card| model.is_some() && !rank(&card).0) && since < began {
                since = began;
                continue;
            }
            let Some(member) = best else {
                let Options { namespace, .. } = &self.options;
                return Err(Error::unavailable(format!(
                    "no member of namespace '{namespace}' answers on NATS at {}",
                    self.options
                )));
            };
            match tunnel::call(self.bus().await?, member.id, head, body.clone()).await {
                Ok(response)
                    if response.headers().contains_key(tunnel::TURNED_AWAY)
                        && silent.len() + 1 < members.len() =>
                {
                    silent.push(member.id)
                }
                Ok(response) => return Ok((member.id, response)),
                Err(Failure::Absent) => silent.push(member.id),
                Err(Failure::Other(error)) => return Err(error),
            }
        }
    }
}
