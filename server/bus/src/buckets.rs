//! JetStream's key-value buckets, made to fit whatever the servers and the account allow.

use std::{collections::HashMap, time::Duration};

use async_nats::{
    Client,
    jetstream::{
        self, ErrorCode,
        context::{CreateStreamErrorKind, KeyValueError, RequestErrorKind},
        kv::Store,
        response::Response,
        stream::{Config, DiscardPolicy, StorageType},
    },
};
use despina_tensor::{Error, Result};
use parking_lot::Mutex;
use serde::de::IgnoredAny;
use tokio::time::{Instant, sleep, timeout};

use crate::{
    Bus,
    connection::{PATIENCE, ask},
};

/// With this many, a bucket outlasts any one server.
const REPLICAS: usize = 3;
/// How often a member tries to give more replicas to a bucket that has too few.
const REPLICA_INTERVAL: Duration = Duration::from_secs(5);
/// JetStream answers at once if it refuses an account, so no longer wait would tell more.
const PROBE_TIMEOUT: Duration = Duration::from_secs(1);
/// A bucket's size limits, in the order in which they are tried. An account may demand a limit, and
/// then sets that much of its quota aside.
const MAX_BYTES: [i64; 3] = [-1, 4 << 20, 128 << 10];

/// When each bucket's replicas were last raised, by its name.
pub type Attempts = Mutex<HashMap<&'static str, Instant>>;

/// A server's greeting does not tell, since a leaf node may use its hub's JetStream, and an account may
/// be denied its server's.
pub async fn lacks_jetstream(client: &Client) -> bool {
    let jetstream = jetstream::new(client.clone());
    let deadline = Instant::now() + PATIENCE;
    loop {
        let asking = jetstream.request::<_, _, Response<IgnoredAny>>("INFO", &());
        match timeout(PROBE_TIMEOUT, asking).await {
            Ok(Ok(Response::Err { error })) => {
                return [
                    ErrorCode::JETSTREAM_NOT_ENABLED,
                    ErrorCode::JETSTREAM_NOT_ENABLED_FOR_ACCOUNT,
                ]
                .contains(&error.error_code());
            }
            // A leaf node that has just started needs a moment to reach its hub.
            Ok(Err(error))
                if error.kind() == RequestErrorKind::NoResponders
                    && !client.server_info().jetstream =>
            {
                if Instant::now() > deadline {
                    return true;
                }
                sleep(Duration::from_millis(100)).await;
            }
            // JetStream is silent while its servers elect a leader.
            _ => return false,
        }
    }
}

impl Bus {
    pub(crate) async fn open(&self, name: &str) -> Result<Store, KeyValueError> {
        jetstream::new(self.client.clone()).get_key_value(self.bucket_name(name)).await
    }

    /// Opens or makes a bucket. It is looked up each time, since a NATS that has restarted may have lost it.
    pub(crate) async fn bucket(&self, name: &'static str, config: Config) -> Result<Store> {
        if let Ok(bucket) = ask(self.open(name)).await {
            self.raise_replicas(name, &bucket);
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
        let mut created = self.create(Config { num_replicas: REPLICAS, ..config.clone() }).await;
        if created.is_err() {
            created = self.create(config).await;
        }
        // Another member may have made it meanwhile, with other settings.
        ask(self.open(name)).await.map_err(|error| created.err().unwrap_or(error))
    }

    /// Tries each size limit, and then the same on disk, since an account may be allowed no memory.
    async fn create(&self, config: Config) -> Result<()> {
        let jetstream = jetstream::new(self.client.clone());
        let mut storages = vec![config.storage, StorageType::File];
        storages.dedup();
        let mut refusal = String::new();
        for storage in storages {
            for max_bytes in MAX_BYTES {
                let creating =
                    jetstream.create_stream(Config { storage, max_bytes, ..config.clone() });
                let answer = async {
                    match creating.await {
                        Ok(_) => Ok(None),
                        Err(error) => match error.kind() {
                            CreateStreamErrorKind::JetStream(reason) => Ok(Some(reason)),
                            _ => Err(error),
                        },
                    }
                };
                match ask(answer).await? {
                    None => return Ok(()),
                    Some(reason) => refusal = reason.to_string(),
                }
            }
        }
        Err(Error::unavailable(format!("NATS refuses the stream {}: {refusal}", config.name)))
    }

    /// A bucket that was made while a server was down has one replica. It gets the rest once the
    /// cluster has servers for them.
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
            match ask(jetstream.update_stream(&config)).await {
                Ok(_) => tracing::info!("stream {} now has {REPLICAS} replicas", config.name),
                Err(error) => tracing::debug!("stream {} keeps its replicas: {error}", config.name),
            }
        });
    }

    fn bucket_name(&self, name: &str) -> String {
        format!("despina-{}-{name}", self.namespace)
    }
}
