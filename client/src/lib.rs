//! Health checks against any KServe v2 server, over gRPC. This crate knows nothing of the server.
//!
//! ```no_run
//! # async fn example() -> Result<(), despina_client::Error> {
//! let client = despina_client::Client::connect("http://127.0.0.1:8001").await?;
//! if client.is_model_ready("add_sub", None).await? {
//!     println!("ready");
//! }
//! # Ok(())
//! # }
//! ```

use std::{error::Error as StdError, fmt};

use despina_proto::{ModelReadyRequest, grpc_inference_service_client::GrpcInferenceServiceClient};
use tonic::transport::{Channel, Endpoint};

/// A connection to a server. Clones share it.
#[derive(Clone, Debug)]
pub struct Client(GrpcInferenceServiceClient<Channel>);

impl Client {
    /// Connects to a server's gRPC port, given as `http://HOST:PORT`.
    pub async fn connect(url: &str) -> Result<Self, Error> {
        let connect = async { Endpoint::from_shared(url.to_owned())?.connect().await };
        let channel =
            connect.await.map_err(|cause| Error::new(format!("cannot connect to {url}"), cause))?;
        Ok(Self(GrpcInferenceServiceClient::new(channel)))
    }

    /// Whether the server is running.
    pub async fn is_live(&self) -> Result<bool, Error> {
        Ok(answer(self.0.clone().server_live(despina_proto::ServerLiveRequest {}).await)?.live)
    }

    /// Whether the server should be sent requests.
    pub async fn is_ready(&self) -> Result<bool, Error> {
        Ok(answer(self.0.clone().server_ready(despina_proto::ServerReadyRequest {}).await)?.ready)
    }

    /// Whether the server serves that version of a model, or with `None`, any version.
    pub async fn is_model_ready(&self, name: &str, version: Option<u64>) -> Result<bool, Error> {
        let version = version.map(|version| version.to_string()).unwrap_or_default();
        Ok(answer(
            self.0.clone().model_ready(ModelReadyRequest { name: name.to_owned(), version }).await,
        )?
        .ready)
    }
}

fn answer<T>(outcome: Result<tonic::Response<T>, tonic::Status>) -> Result<T, Error> {
    outcome
        .map(tonic::Response::into_inner)
        .map_err(|status| Error::new(format!("the call failed: {}", status.message()), status))
}

/// A connection or a call that failed.
#[derive(Debug)]
pub struct Error {
    message: String,
    cause: Box<dyn StdError + Send + Sync>,
}

impl Error {
    fn new(message: String, cause: impl StdError + Send + Sync + 'static) -> Self {
        Self { message, cause: Box::new(cause) }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl StdError for Error {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        Some(&*self.cause)
    }
}
