//! Who is in the cluster. Each member repeats its card on a subject, for those who are listening, and
//! keeps it in a bucket, for those who come later.

use std::time::Duration;

use async_nats::jetstream::stream::{Config, StorageType};
use bytes::Bytes;
use despina_tensor::{Error, Result};
use futures_util::{Stream, StreamExt, TryStreamExt, future::try_join_all};
use serde::{Deserialize, Serialize};

use crate::{Bus, connection::ask};

const SECRET_KEY: &str = "secret";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    Worker,
    Prefill,
    Decode,
    Gateway,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Card {
    /// New at each start.
    pub id: u64,
    pub name: String,
    pub role: Role,
    /// `[TLS-NAME@]HOST:PORT` of its data plane.
    pub address: String,
    /// Of the four above, with the cluster's secret.
    pub signature: String,
    /// Each name with a version.
    pub models: Vec<(String, u64)>,
    /// It has only just found NATS again, so other members may still be on their way back.
    #[serde(default)]
    pub has_rejoined: bool,
}

impl Card {
    /// How often a member repeats it.
    pub const INTERVAL: Duration = Duration::from_secs(1);
    pub const LIFETIME: Duration = Duration::from_secs(6);

    fn encode(&self) -> Bytes {
        serde_json::to_vec(self).expect("it is plain data").into()
    }
}

impl Bus {
    /// Leaves out the card's models. Listeners ask the member for them, and a long list would not fit
    /// into a message.
    pub async fn announce(&self, card: Card) -> Result<()> {
        let card = Card { models: Vec::new(), ..card };
        ask(self.client.publish(self.subject("members"), card.encode())).await
    }

    /// Every card from now on, our own included.
    pub async fn announcements(&self) -> Result<impl Stream<Item = Card> + use<>> {
        let messages = ask(self.client.subscribe(self.subject("members"))).await?;
        Ok(messages.filter_map(async |message| serde_json::from_slice(&message.payload).ok()))
    }

    pub async fn enrol(&self, card: &Card) -> Result<()> {
        let config =
            Config { max_age: Card::LIFETIME, storage: StorageType::Memory, ..Config::default() };
        let bucket = self.bucket("members", config).await?;
        ask(bucket.put(card.id.to_string(), card.encode())).await.map(drop)
    }

    pub async fn resign(&self, id: u64) -> Result<()> {
        ask(ask(self.open("members")).await?.delete(id.to_string())).await
    }

    pub async fn members(&self) -> Result<Vec<Card>> {
        let bucket = ask(self.open("members")).await.map_err(|error| {
            error.context(format_args!("no member of namespace '{}' was found", self.namespace))
        })?;
        let keys: Vec<String> = ask(ask(bucket.keys()).await?.try_collect()).await?;
        let cards = ask(try_join_all(keys.into_iter().map(|key| bucket.get(key)))).await?;
        Ok(cards.iter().flatten().filter_map(|card| serde_json::from_slice(card).ok()).collect())
    }

    /// Gives the secret that NATS holds, which is `ours` if it held none.
    pub async fn share_secret(&self, ours: &[u8]) -> Result<Bytes> {
        let bucket = self.bucket("secret", Config::default()).await?;
        if let Some(stored) = ask(bucket.get(SECRET_KEY)).await? {
            return Ok(stored);
        }
        // Of those who start together, one wins.
        let created = ask(bucket.create(SECRET_KEY, Bytes::copy_from_slice(ours))).await;
        let stored = ask(bucket.get(SECRET_KEY)).await?;
        stored.ok_or_else(|| created.err().unwrap_or(Error::unavailable("NATS lost the secret")))
    }
}
