//! A client's view of a cluster: which member to call for a model.

use std::{
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use despina_tensor::{Error, Result};
use http::{Response, request::Parts};
use tokio::{
    sync::{Mutex, OnceCell},
    time::Instant,
};

use crate::{
    Bus, Card, Options, Role,
    tunnel::{self, Failure},
};

/// How long a list of members is used, unless it lacks what a call needs.
const FRESH: Duration = Duration::from_secs(3);

pub struct Directory {
    options: Options,
    bus: OnceCell<Bus>,
    cards: Mutex<Option<(Instant, Arc<[Card]>)>>,
}

impl Directory {
    pub fn new(options: Options) -> Result<Self> {
        options.check()?;
        Ok(Self { options, bus: OnceCell::new(), cards: Mutex::default() })
    }

    /// Connects, the first time.
    pub async fn bus(&self) -> Result<&Bus> {
        self.bus.get_or_try_init(|| self.options.connect()).await
    }

    /// Gives a list that was read at `since` or later.
    pub async fn members(&self, since: Instant) -> Result<Arc<[Card]>> {
        let mut cards = self.cards.lock().await;
        if let Some((_, cards)) = cards.as_ref().filter(|(read, _)| *read >= since) {
            return Ok(Arc::clone(cards));
        }
        let (now, members) = (Instant::now(), self.bus().await?.members().await?);
        Ok(Arc::clone(&cards.insert((now, members.into())).1))
    }

    /// Calls a member that has the model, if one is named. One that does not answer is passed over.
    /// Calls with the same `affinity` go to the same member while the members stay the same.
    pub async fn call(
        &self,
        model: Option<(&str, Option<u64>)>,
        affinity: Option<&str>,
        head: &Parts,
        body: Bytes,
    ) -> Result<Response<tonic::body::Body>> {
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
                Ok(response) => return Ok(response),
                Err(Failure::Absent) => silent.push(member.id),
                Err(Failure::Other(error)) => return Err(error),
            }
        }
    }
}
