//! The cluster's membership, and its shared secret.
//!
//! Each member describes itself in a [`Card`]. It repeats the card on a subject, for members that
//! are listening, and keeps it in a bucket, for clients and for members that start later.

use std::time::Duration;

use async_nats::jetstream::stream::{Config, StorageType};
use bytes::Bytes;
use despina_tensor::{Error, Result};
use futures_util::{
    Stream, StreamExt, TryStreamExt,
    future::{BoxFuture, try_join_all},
};
use serde::{Deserialize, Serialize};

use crate::{Bus, connection::with_timeout};

/// The only key in the bucket that holds the cluster's secret.
const SECRET_KEY: &str = "secret";

/// What a member does in the cluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    /// Serves models, and runs a generation from its prompt to its end.
    Worker,
    /// Computes prompts, whose KV cache then moves to another worker.
    Prefill,
    /// Continues generations whose prompts a prefill worker has computed.
    Decode,
    /// Routes requests to workers.
    Gateway,
}

/// A member's description of itself. Released clients read its JSON, so the fields keep their
/// names.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Card {
    /// A random id, which is new each time that the member starts.
    pub id: u64,
    /// The name by which operators know the member.
    pub name: String,
    pub role: Role,
    /// The address of the member's data plane, as `[TLS-NAME@]HOST:PORT`.
    pub address: String,
    /// A signature of the four fields above, made with the cluster's secret.
    pub signature: String,
    /// The name and version of each model that the member serves.
    pub models: Vec<(String, u64)>,
    /// Whether the member has only just reconnected to NATS, in which case other members may still
    /// be on their way back.
    #[serde(default)]
    pub has_rejoined: bool,
}

impl Card {
    /// How often a member repeats its card.
    pub const INTERVAL: Duration = Duration::from_secs(1);
    /// How long a card stays valid if it is not repeated.
    pub const LIFETIME: Duration = Duration::from_secs(6);

    fn encode(&self) -> Bytes {
        serde_json::to_vec(self).expect("it is plain data").into()
    }
}

impl Bus {
    /// Publishes a card to the members that are listening.
    ///
    /// The card's models are left out, since a long list would not fit into a message. Listeners
    /// ask the member for them.
    pub async fn announce(&self, card: Card) -> Result<()> {
        let card = Card { models: Vec::new(), ..card };
        with_timeout(self.client.publish(self.subject("members"), card.encode())).await
    }

    /// Returns a stream of every card that is announced from now on, our own included.
    pub async fn announcements(&self) -> Result<impl Stream<Item = Card> + use<>> {
        let messages = with_timeout(self.client.subscribe(self.subject("members"))).await?;
        Ok(messages.filter_map(async |message| serde_json::from_slice(&message.payload).ok()))
    }

    /// Stores or renews a card in the members' bucket, where it expires after [`Card::LIFETIME`].
    pub fn register(&self, card: Card) -> BoxFuture<'_, Result<()>> {
        Box::pin(async move {
            let config = Config {
                max_age: Card::LIFETIME,
                storage: StorageType::Memory,
                ..Config::default()
            };
            let bucket = self.open_or_create_bucket("members", config).await?;
            with_timeout(bucket.put(card.id.to_string(), card.encode())).await.map(drop)
        })
    }

    /// Deletes a member's card from the bucket.
    pub fn deregister(&self, id: u64) -> BoxFuture<'_, Result<()>> {
        Box::pin(async move {
            let bucket = with_timeout(self.open_bucket("members")).await?;
            with_timeout(bucket.delete(id.to_string())).await
        })
    }

    /// Returns the cards in the members' bucket, skipping any that cannot be parsed.
    pub fn members(&self) -> BoxFuture<'_, Result<Vec<Card>>> {
        Box::pin(async move {
            let bucket = with_timeout(self.open_bucket("members")).await.map_err(|error| {
                error.context(format_args!("no member of namespace '{}' was found", self.namespace))
            })?;
            let keys = with_timeout(bucket.keys()).await?;
            let keys: Vec<String> = with_timeout(keys.try_collect()).await?;
            let cards =
                with_timeout(try_join_all(keys.into_iter().map(|key| bucket.get(key)))).await?;
            Ok(cards
                .iter()
                .flatten()
                .filter_map(|card| serde_json::from_slice(card).ok())
                .collect())
        })
    }

    /// Returns the cluster's secret as NATS holds it. If NATS holds none, `ours` becomes the
    /// secret.
    pub fn share_secret<'a>(&'a self, ours: &'a [u8]) -> BoxFuture<'a, Result<Bytes>> {
        Box::pin(async move {
            let bucket = self.open_or_create_bucket("secret", Config::default()).await?;
            if let Some(stored) = with_timeout(bucket.get(SECRET_KEY)).await? {
                return Ok(stored);
            }
            // Of several members that start together, only one can create the key. All read it back.
            let created =
                with_timeout(bucket.create(SECRET_KEY, Bytes::copy_from_slice(ours))).await;
            let stored = with_timeout(bucket.get(SECRET_KEY)).await?;
            stored
                .ok_or_else(|| created.err().unwrap_or(Error::unavailable("NATS lost the secret")))
        })
    }
}
