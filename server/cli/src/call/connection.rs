//! The flags with which `despina models` and `despina infer` reach a server.

use std::{path::PathBuf, time::Duration};

use clap::Args;
use despina_base::text_file;
use despina_client::{Builder, Client};
use despina_net::threads::run_on_this_thread;
use despina_plane::Credentials;
use despina_tensor::{Error, Result};

use crate::certificates::CertificateFlags;

#[derive(Args)]
pub struct ConnectionFlags {
    /// The server's gRPC address, with https:// for TLS; or a cluster's nats:// or tls://
    #[arg(long, env = "DESPINA_GRPC_URL", default_value = "127.0.0.1:8001")]
    url: String,

    #[arg(long, value_name = "KEY", env = "DESPINA_API_KEY", hide_env_values = true)]
    api_key: Option<String>,

    #[command(flatten)]
    certificates: CertificateFlags,

    /// Which of the clusters on that NATS [default: default]
    #[arg(long, value_name = "NAME")]
    namespace: Option<String>,

    /// A .creds file, or one with an NKey's seed
    #[arg(long, value_name = "FILE")]
    nats_credentials: Option<PathBuf>,

    /// The deadline of each call [default: none]
    #[arg(long, value_name = "SECONDS")]
    timeout: Option<f64>,
}

impl ConnectionFlags {
    /// Connects to the server, and runs `work` with the client until it is done.
    pub fn with_client(&self, work: impl AsyncFnOnce(&Client) -> Result<()>) -> Result<()> {
        let builder = self.client_builder()?;
        run_on_this_thread(Box::pin(async {
            let client = builder.connect().await.map_err(|error| {
                Error::unavailable(error.to_string())
                    .with_advice("--url takes a server's gRPC port, or a cluster's NATS")
            })?;
            work(&client).await
        }))
    }

    fn client_builder(&self) -> Result<Builder> {
        let mut builder = Client::builder(&self.url);
        if let Some(key) = &self.api_key {
            builder = builder.api_key(key);
        }
        let Credentials { authorities, identity } = self.certificates.read()?;
        if let Some(authorities) = authorities {
            builder = builder.ca_certificate(authorities);
        }
        if let Some((certificate, key)) = identity {
            builder = builder.identity(certificate, key);
        }
        if let Some(namespace) = &self.namespace {
            builder = builder.namespace(namespace);
        }
        if let Some(file) = &self.nats_credentials {
            builder = builder.nats_credentials(String::from_utf8_lossy(&text_file::read(file)?));
        }
        if let Some(seconds) = self.timeout {
            let timeout = Duration::try_from_secs_f64(seconds)
                .map_err(|error| Error::invalid(format!("--timeout: {error}")))?;
            builder = builder.timeout(timeout);
        }
        Ok(builder)
    }
}
