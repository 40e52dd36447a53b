//! A connection to one worker, which fails soon if the worker freezes.

use std::time::Duration;

use despina_bus::Role;
use despina_plane::{Connection, Dialer};
use despina_proto::cluster::worker_client::WorkerClient;
use despina_tensor::{Error, Result};
use tonic::{Request, Status, transport::Channel};

/// The header that carries the token which opens a worker's service.
pub const TOKEN_HEADER: &str = "despina-token";
const PING_INTERVAL: Duration = Duration::from_secs(1);
const PING_TIMEOUT: Duration = Duration::from_secs(3);

/// A worker that a gateway has discovered, with the connection to it.
pub struct WorkerPeer {
    /// A random number, which is new each time that the worker starts.
    pub id: u64,
    pub name: String,
    pub role: Role,
    pub link: WorkerLink,
}

/// A gRPC channel to a worker's data-plane port, with the token for that worker.
#[derive(Clone)]
pub struct WorkerLink {
    pub address: String,
    pub token: String,
    pub channel: Channel,
}

impl WorkerLink {
    /// Returns a link that connects when it is first used, and again after a failure.
    pub fn new(address: &str, token: String, dialer: &Dialer) -> Result<Self> {
        let channel = dialer.dial(address, |endpoint| {
            Connection::tune_for_slow_readers(Connection::tune(endpoint))
                .connect_timeout(PING_TIMEOUT)
                .http2_keep_alive_interval(PING_INTERVAL)
                .keep_alive_timeout(PING_TIMEOUT)
        })?;
        Ok(Self { address: address.to_owned(), token, channel })
    }

    pub fn client(&self) -> WorkerClient<Channel> {
        WorkerClient::new(self.channel.clone()).max_decoding_message_size(usize::MAX)
    }

    /// Wraps a message in a request that carries the token.
    pub fn request<M>(&self, message: M) -> Request<M> {
        let mut request = Request::new(message);
        if let Ok(token) = self.token.parse() {
            request.metadata_mut().insert(TOKEN_HEADER, token);
        }
        request
    }
}

/// Returns why a call failed. tonic's own message, such as "transport error", leaves that to its
/// sources.
pub fn root_cause(status: Status) -> Error {
    let root =
        std::iter::successors(std::error::Error::source(&status), |error| error.source()).last();
    Error::unavailable(root.map_or_else(|| status.message().to_owned(), ToString::to_string))
}
