//! An owner's side of `despina.DataPlane`, the gRPC service through which receivers take tensors
//! that they cannot map.

use std::sync::Arc;

use despina_proto::plane::{
    Chunk, DeviceHandle, Released, TensorId,
    data_plane_server::{DataPlane, DataPlaneServer},
};
use despina_tensor::{Buffer, Error, Memory};
use futures_util::{StreamExt, stream, stream::BoxStream};
use tonic::{Request, Response, Status, codegen::http::HeaderMap};

use crate::{ReferenceOwner, status::to_status};

/// The header that repeats the tensor's id in hex, so that a server can admit a call before it
/// reads the message.
pub const ID_HEADER: &str = "despina-tensor";
/// The size of a stream's messages. It is under the 4 MiB that gRPC receivers accept by default,
/// and small enough to stay in a CPU cache.
const CHUNK_BYTES: usize = 256 << 10;

/// Serves one [`ReferenceOwner`]'s tensors over gRPC.
pub struct DataPlaneService(Arc<ReferenceOwner>);

impl DataPlaneService {
    /// The service's name, with which the paths of its calls begin.
    pub const NAME: &str = "despina.DataPlane";

    pub fn server(owner: Arc<ReferenceOwner>) -> DataPlaneServer<Self> {
        DataPlaneServer::new(Self(owner)).max_decoding_message_size(1024)
    }

    /// Returns whether a call's headers name a tensor that is on offer. Such a call needs no API
    /// key, since the id cannot be guessed.
    pub fn admits(owner: &ReferenceOwner, headers: &HeaderMap) -> bool {
        let id =
            headers.get(ID_HEADER).and_then(|id| u128::from_str_radix(id.to_str().ok()?, 16).ok());
        id.is_some_and(|id| owner.knows(id))
    }
}

fn tensor_id(request: &Request<TensorId>) -> Result<u128, Status> {
    let id = request.get_ref().id[..].try_into();
    id.map(u128::from_be_bytes).map_err(|_| Status::invalid_argument("a tensor's id has 16 bytes"))
}

/// Ends an offer when its stream is dropped, however the stream ends.
struct WithdrawOnDrop {
    owner: Arc<ReferenceOwner>,
    id: u128,
}

impl Drop for WithdrawOnDrop {
    fn drop(&mut self) {
        self.owner.withdraw(self.id);
    }
}

type StreamResponse<T> = Result<Response<BoxStream<'static, Result<T, Status>>>, Status>;

#[tonic::async_trait]
impl DataPlane for DataPlaneService {
    type FetchStream = BoxStream<'static, Result<Chunk, Status>>;
    type HoldStream = BoxStream<'static, Result<DeviceHandle, Status>>;

    async fn fetch(&self, request: Request<TensorId>) -> StreamResponse<Chunk> {
        let id = tensor_id(&request)?;
        let byte_size = self.0.begin_stream(id).map_err(to_status)?;
        let guard = WithdrawOnDrop { owner: Arc::clone(&self.0), id };
        // The lease is looked up again for each chunk, so that a receiver that stalls holds no
        // memory once the offer has expired.
        let chunk = move |start: usize| {
            // Borrowing the whole guard makes the closure own it, and not only its fields.
            let WithdrawOnDrop { owner, id } = &guard;
            let end = byte_size.min(start + CHUNK_BYTES);
            let part = Buffer::Shared(owner.continue_stream(*id)?.slice(start..end));
            let data = part.to_bytes();
            part.verify().map(|()| Chunk { data })
        };
        let starts = stream::iter((0..byte_size).step_by(CHUNK_BYTES));
        Ok(Response::new(starts.map(move |start| chunk(start).map_err(to_status)).boxed()))
    }

    async fn hold(&self, request: Request<TensorId>) -> StreamResponse<DeviceHandle> {
        let lease = self.0.offered_lease(tensor_id(&request)?).map_err(to_status)?;
        let handle = match lease.region().memory() {
            Memory::Device(memory) => memory.export(),
            _ => Err(Error::invalid("the tensor is not on a GPU; use Fetch")),
        };
        let handle = DeviceHandle { raw_handle: handle.map_err(to_status)?.to_vec().into() };
        let closed = self.0.closed();
        // A receiver keeps a staging buffer open for later tensors, so it holds only the memory.
        let staging_buffer = self.0.staging_buffer_of(&lease);
        let lease = staging_buffer.is_none().then_some(lease);
        // After the handle, the stream stays open and holds the memory, until the receiver drops it
        // or the owner closes.
        let holding = stream::once(async move {
            let _held = (lease, staging_buffer);
            closed.await;
            Err(Status::unavailable("the tensor's owner is shutting down"))
        });
        Ok(Response::new(stream::iter([Ok(handle)]).chain(holding).boxed()))
    }

    async fn release(&self, request: Request<TensorId>) -> Result<Response<Released>, Status> {
        self.0.withdraw(tensor_id(&request)?);
        Ok(Response::new(Released {}))
    }
}
