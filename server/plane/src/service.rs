//! An owner's side of `despina.DataPlane`.

use std::sync::Arc;

use despina_proto::plane::{
    Chunk, DeviceHandle, Released, TensorId,
    data_plane_server::{DataPlane, DataPlaneServer},
};
use despina_tensor::{Buffer, Error, Memory};
use futures_util::{StreamExt, stream, stream::BoxStream};
use tonic::{Request, Response, Status, codegen::http::HeaderMap};

use crate::{Owner, status};

/// Repeats the id, in hex, so that a server can admit the call before it reads the message.
pub const ID_HEADER: &str = "despina-tensor";
/// Under the 4 MiB that gRPC receivers take by default, and small enough to stay in a cache.
const CHUNK_BYTES: usize = 256 << 10;

pub struct Service(Arc<Owner>);

impl Service {
    pub const NAME: &str = "despina.DataPlane";

    pub fn server(owner: Arc<Owner>) -> DataPlaneServer<Self> {
        DataPlaneServer::new(Self(owner)).max_decoding_message_size(1024)
    }

    /// Whether a call names a tensor that is on offer, and so needs no other key.
    pub fn admits(owner: &Owner, headers: &HeaderMap) -> bool {
        let id =
            headers.get(ID_HEADER).and_then(|id| u128::from_str_radix(id.to_str().ok()?, 16).ok());
        id.is_some_and(|id| owner.knows(id))
    }
}

fn id(request: &Request<TensorId>) -> Result<u128, Status> {
    let id = request.get_ref().id[..].try_into();
    id.map(u128::from_be_bytes).map_err(|_| Status::invalid_argument("a tensor's id has 16 bytes"))
}

/// Ends an offer with its stream, however that ends.
struct Withdraw(Arc<Owner>, u128);

impl Drop for Withdraw {
    fn drop(&mut self) {
        self.0.withdraw(self.1);
    }
}

type Streamed<T> = Result<Response<BoxStream<'static, Result<T, Status>>>, Status>;

#[tonic::async_trait]
impl DataPlane for Service {
    type FetchStream = BoxStream<'static, Result<Chunk, Status>>;
    type HoldStream = BoxStream<'static, Result<DeviceHandle, Status>>;

    async fn fetch(&self, request: Request<TensorId>) -> Streamed<Chunk> {
        let id = id(&request)?;
        let byte_size = self.0.begin_stream(id).map_err(status)?;
        let streamed = Withdraw(Arc::clone(&self.0), id);
        // Looked up for each chunk, so that a receiver that stalls holds nothing past the expiry.
        let chunk = move |start: usize| {
            let Withdraw(owner, id) = &streamed;
            let end = byte_size.min(start + CHUNK_BYTES);
            let part = Buffer::Shared(owner.continue_stream(*id)?.slice(start..end));
            let data = part.to_bytes();
            part.verify().map(|()| Chunk { data })
        };
        let starts = stream::iter((0..byte_size).step_by(CHUNK_BYTES));
        Ok(Response::new(starts.map(move |start| chunk(start).map_err(status)).boxed()))
    }

    async fn hold(&self, request: Request<TensorId>) -> Streamed<DeviceHandle> {
        let lease = self.0.claim(id(&request)?).map_err(status)?;
        let handle = match lease.region().memory() {
            Memory::Device(memory) => memory.export(),
            _ => Err(Error::invalid("the tensor is not on a GPU; use Fetch")),
        };
        let handle = DeviceHandle { raw_handle: handle.map_err(status)?.to_vec().into() };
        let closed = self.0.closed();
        let holding = stream::once(async move {
            let _lease = lease;
            closed.await;
            Err(Status::unavailable("the tensor's owner is shutting down"))
        });
        Ok(Response::new(stream::iter([Ok(handle)]).chain(holding).boxed()))
    }

    async fn release(&self, request: Request<TensorId>) -> Result<Response<Released>, Status> {
        self.0.withdraw(id(&request)?);
        Ok(Response::new(Released {}))
    }
}
