//! Opens and creates JetStream key-value buckets, with whatever settings the NATS servers and the
//! account allow.

use std::time::Duration;

use async_nats::jetstream::{
    self,
    context::{CreateStreamErrorKind, KeyValueError},
    kv::Store,
    stream::{Config, DiscardPolicy, StorageType},
};
use despina_tensor::{Error, Result};
use tokio::time::Instant;

use crate::{Bus, connection::with_timeout};

/// The number of replicas with which a bucket survives the loss of any one NATS server.
const REPLICAS: usize = 3;
/// How often a member tries to give more replicas to a bucket that has too few.
const REPLICA_INTERVAL: Duration = Duration::from_secs(5);
/// The size limits to try for a bucket, in order, where -1 means none. An account may demand a
/// limit, and then sets that much of its quota aside.
const MAX_BYTES: [i64; 3] = [-1, 4 << 20, 128 << 10];

impl Bus {
    /// Opens a bucket that exists. `name` is without the namespace.
    pub(crate) async fn open_bucket(&self, name: &str) -> Result<Store, KeyValueError> {
        jetstream::new(self.client.clone()).get_key_value(self.bucket_name(name)).await
    }

    /// Opens a bucket, or creates it from `config`. The bucket is looked up on every call, since a
    /// NATS that has restarted may have lost it.
    pub(crate) async fn open_or_create_bucket(
        &self,
        name: &'static str,
        config: Config,
    ) -> Result<Store> {
        if let Ok(bucket) = with_timeout(self.open_bucket(name)).await {
            self.raise_replicas(name, &bucket);
            return Ok(bucket);
        }
        // A bucket is a stream with these settings. It is created as one because `create_key_value`
        // first asks for fields that NATS 2.9 lacks.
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
        let mut created =
            self.create_stream(Config { num_replicas: REPLICAS, ..config.clone() }).await;
        if created.is_err() {
            created = self.create_stream(config).await;
        }
        // Even if both attempts failed, another member may have created the bucket meanwhile, with
        // other settings.
        with_timeout(self.open_bucket(name)).await.map_err(|error| created.err().unwrap_or(error))
    }

    /// Creates a stream with the first settings that JetStream accepts. This tries each size limit,
    /// and then each again on disk, since an account may be allowed no memory.
    async fn create_stream(&self, config: Config) -> Result<()> {
        let jetstream = jetstream::new(self.client.clone());
        let mut storages = vec![config.storage, StorageType::File];
        storages.dedup();
        let mut refusal = String::new();
        for storage in storages {
            for max_bytes in MAX_BYTES {
                let creating =
                    jetstream.create_stream(Config { storage, max_bytes, ..config.clone() });
                // A refusal leads to the next attempt, while any other failure ends the search.
                let refusal_if_any = async {
                    match creating.await {
                        Ok(_) => Ok(None),
                        Err(error) => match error.kind() {
                            CreateStreamErrorKind::JetStream(reason) => Ok(Some(reason)),
                            _ => Err(error),
                        },
                    }
                };
                match with_timeout(refusal_if_any).await? {
                    None => return Ok(()),
                    Some(reason) => refusal = reason.to_string(),
                }
            }
        }
        Err(Error::unavailable(format!("NATS refuses the stream {}: {refusal}", config.name)))
    }

    /// Asks in the background for more replicas of a bucket that has too few.
    ///
    /// A bucket that was created while a NATS server was down has one replica. It gets the rest
    /// once the NATS cluster has servers for them.
    fn raise_replicas(&self, name: &'static str, bucket: &Store) {
        let info = bucket.stream.cached_info();
        let is_clustered = info.cluster.as_ref().is_some_and(|cluster| cluster.name.is_some());
        let mut attempts = self.replica_attempts.lock();
        let is_due = attempts.get(name).is_none_or(|last| last.elapsed() > REPLICA_INTERVAL);
        if !is_clustered || info.config.num_replicas >= REPLICAS || !is_due {
            return;
        }
        attempts.insert(name, Instant::now());
        let config = Config { num_replicas: REPLICAS, ..info.config.clone() };
        let jetstream = jetstream::new(self.client.clone());
        tokio::spawn(async move {
            match with_timeout(jetstream.update_stream(&config)).await {
                Ok(_) => tracing::info!("stream {} now has {REPLICAS} replicas", config.name),
                Err(error) => tracing::debug!("stream {} keeps its replicas: {error}", config.name),
            }
        });
    }

    fn bucket_name(&self, name: &str) -> String {
        format!("despina-{}-{name}", self.namespace)
    }
}
