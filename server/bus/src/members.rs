//! Who is in the cluster. Each member repeats its card on a subject, for those who are listening, and
//! keeps it in a bucket, for those who come later.

use std::time::Duration;

use async_nats::jetstream::{
    self,
    kv::Store,
    stream::{Config, DiscardPolicy, StorageType},
};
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
    pub async fn announce(&self, card: &Card) -> Result<()> {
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

    async fn open(&self, name: &str) -> Result<Store, jetstream::context::KeyValueError> {
        jetstream::new(self.client.clone()).get_key_value(self.bucket_name(name)).await
    }

    /// Looked up each time, since a NATS that has restarted may have lost it.
    async fn bucket(&self, name: &str, config: Config) -> Result<Store> {
        if let Ok(bucket) = ask(self.open(name)).await {
            return Ok(bucket);
        }
        // A bucket is such a stream. `create_key_value` first asks for fields that NATS 2.9 lacks.
        let bucket = self.bucket_name(name);
        let config = Config {
            name: format!("KV_{bucket}"),
            subjects: vec![format!("$KV.{bucket}.>")],
            max_messages_per_subject: 1,
            discard: DiscardPolicy::New,
            allow_rollup: true,
            allow_direct: true,
            deny_delete: true,
            ..config
        };
        let (jetstream, is_clustered) =
            (jetstream::new(self.client.clone()), self.client.server_info().cluster.is_some());
        // So that it outlasts a server, where there are enough.
        if !is_clustered
            || ask(jetstream.create_stream(Config { num_replicas: 3, ..config.clone() }))
                .await
                .is_err()
        {
            ask(jetstream.create_stream(config)).await?;
        }
        ask(self.open(name)).await
    }

    fn bucket_name(&self, name: &str) -> String {
        format!("despina-{}-{name}", self.namespace)
    }
}
