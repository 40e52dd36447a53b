//! A receiver's side of `despina.DataPlane`: the gRPC calls that it makes to a tensor's owner.

use std::time::Duration;

use despina_proto::plane::{Chunk, DeviceHandle, TensorId, data_plane_client::DataPlaneClient};
use despina_tensor::{Error, ErrorKind, Result};
use tokio::time::timeout;
use tonic::{
    Code, Request, Status, Streaming,
    transport::{Channel, Endpoint},
};

use crate::{
    Descriptor, ID_HEADER,
    status::{kind_of, tensor_gone},
};

/// How long an owner may be silent before a call to it fails.
const OWNER_TIMEOUT: Duration = Duration::from_secs(30);

/// A gRPC channel to one owner of tensors.
#[derive(Clone)]
pub struct Connection(pub Channel);

impl Connection {
    /// Sets an endpoint's timeouts, and flow-control windows that keep a fast link full.
    pub fn tune(endpoint: Endpoint) -> Endpoint {
        endpoint
            .connect_timeout(Duration::from_secs(10))
            .tcp_keepalive(Some(Duration::from_secs(60)))
            // Pings end the calls to a frozen server. They cannot be more frequent, since servers
            // built on gRPC's own libraries hang up on pings that are under 5 minutes apart.
            .http2_keep_alive_interval(Duration::from_secs(310))
            .keep_alive_timeout(Duration::from_secs(50))
            .initial_stream_window_size(4 << 20)
            .initial_connection_window_size(1 << 30)
            .max_frame_size(256 << 10)
    }

    /// Sets windows with which 8,000 unread streams still leave room for the connection's others.
    pub fn tune_for_slow_readers(endpoint: Endpoint) -> Endpoint {
        endpoint
            .initial_stream_window_size(256 << 10)
            .initial_connection_window_size(i32::MAX as u32)
    }

    /// Opens a stream of the tensor's bytes.
    pub(crate) async fn fetch(&self, descriptor: &Descriptor) -> Result<Streaming<Chunk>> {
        let mut client = self.client();
        Ok(await_owner(descriptor, client.fetch(request(descriptor))).await?.into_inner())
    }

    /// Opens a stream that yields the tensor's CUDA IPC handle. The owner keeps the memory for as
    /// long as the stream is open.
    pub(crate) async fn hold(&self, descriptor: &Descriptor) -> Result<Streaming<DeviceHandle>> {
        let mut client = self.client();
        Ok(await_owner(descriptor, client.hold(request(descriptor))).await?.into_inner())
    }

    /// Ends the owner's offer of the tensor.
    pub(crate) async fn release(&self, descriptor: &Descriptor) -> Result<()> {
        let mut client = self.client();
        await_owner(descriptor, client.release(request(descriptor))).await?;
        Ok(())
    }

    fn client(&self) -> DataPlaneClient<Channel> {
        DataPlaneClient::new(self.0.clone())
    }
}

/// Awaits an answer from a tensor's owner for at most [`OWNER_TIMEOUT`], and converts its failure.
pub(crate) async fn await_owner<T>(
    descriptor: &Descriptor,
    call: impl Future<Output = Result<T, Status>>,
) -> Result<T> {
    let address = &descriptor.address;
    match timeout(OWNER_TIMEOUT, call).await {
        Ok(Ok(answer)) => Ok(answer),
        // The id of a tensor on offer serves as the call's API key, so an owner that requires keys
        // answers `Unauthenticated` once the offer has ended.
        Ok(Err(status)) if matches!(status.code(), Code::NotFound | Code::Unauthenticated) => {
            Err(tensor_gone())
        }
        Ok(Err(status)) => {
            let kind = kind_of(status.code()).unwrap_or(ErrorKind::Unavailable);
            let message = format!("cannot take the tensor from {address}: {}", status.message());
            Err(Error::new(kind, message))
        }
        Err(_) => Err(Error::unavailable(format!(
            "the tensor's owner at {address} was silent for {OWNER_TIMEOUT:?}"
        ))),
    }
}

/// Returns a request that names the tensor both in its message and in [`ID_HEADER`].
fn request(descriptor: &Descriptor) -> Request<TensorId> {
    let mut request = Request::new(TensorId { id: descriptor.id.to_be_bytes().to_vec().into() });
    let id = format!("{:x}", descriptor.id).parse().expect("hex digits are ASCII");
    request.metadata_mut().insert(ID_HEADER, id);
    request
}
