//! Handles to tensors that are still in the memory of the process that made them.

use std::{fmt, sync::Arc};

use despina_plane::{Descriptor, ReferenceOwner};
use despina_tensor::Buffer;

use crate::{Client, DataType, Error, Result, Route, Tensor};

/// A handle to a tensor whose bytes are still with its owner: a Despina server, or an
/// [`Exporter`](crate::Exporter) in this process.
///
/// A reference can be used once. [`take`](Self::take) or [`fetch`](Self::fetch) it to read the
/// tensor, pass it to [`Request::input_reference`](crate::Request::input_reference), or drop it to
/// release the owner's memory. A reference that is left unused expires, by default after a minute.
///
/// ```no_run
/// # use despina_client::{Client, Request, Tensor};
/// # async fn example(first: Client, second: Client, image: Tensor) -> despina_client::Result<()> {
/// let request = Request::new("decode").input("IMAGE", image).outputs_by_reference(1 << 20);
/// let pixels = first.infer(request).await?.reference("PIXELS").expect("it is large");
/// // The pixels go from one server to the other, and never through this process.
/// let request = Request::new("classify").input_reference("PIXELS", pixels);
/// let labels = second.infer(request).await?;
/// # Ok(())
/// # }
/// ```
pub struct Reference {
    pub(crate) data_type: DataType,
    pub(crate) shape: Vec<usize>,
    pub(crate) descriptor: Descriptor,
    /// The owner to tell on a drop, or `None` once the tensor has been taken.
    pub(crate) owner: Option<OwnerHandle>,
}

/// The way to reach the owner of a referenced tensor.
#[derive(Clone)]
pub(crate) enum OwnerHandle {
    /// The tensor is an output of a server that this client called.
    Server(Client),
    /// The tensor was offered by an exporter in this process.
    Local(Arc<ReferenceOwner>),
}

impl Reference {
    /// Returns the type of the tensor's elements.
    pub fn data_type(&self) -> DataType {
        self.data_type
    }

    /// Returns the tensor's dimensions.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// Returns the size of the tensor's data, in bytes.
    pub fn byte_size(&self) -> usize {
        self.descriptor.byte_size
    }

    /// Takes the tensor by the cheapest route, and returns it with the route that was used.
    ///
    /// On the owner's machine the tensor shares the owner's memory, which is released when the
    /// tensor and its clones are dropped. Elsewhere it is copied over gRPC.
    ///
    /// # Errors
    /// Fails with [`ErrorKind::NotFound`](crate::ErrorKind::NotFound) if the reference has expired.
    pub async fn take(self) -> Result<(Tensor, Route)> {
        let may_share = true;
        self.receive(may_share).await
    }

    /// Copies the tensor into this process's own memory, even where [`take`](Self::take) would
    /// share the owner's.
    pub async fn fetch(self) -> Result<Tensor> {
        let may_share = false;
        let (tensor, _) = self.receive(may_share).await?;
        Ok(tensor)
    }

    /// Drops a reference whose tensor a server has taken, without telling the owner.
    pub(crate) fn drop_without_release(mut self) {
        self.owner = None;
    }

    async fn receive(mut self, may_share: bool) -> Result<(Tensor, Route)> {
        let taken = match self.owner.as_ref().expect("only taking and sending clear it") {
            OwnerHandle::Server(client) => {
                let owner = client.connection_to_owner(&self.descriptor)?;
                client.0.receiver.take(&self.descriptor, &owner, may_share).await
            }
            OwnerHandle::Local(owner) => owner.take(&self.descriptor).map(|lease| {
                let shared = Buffer::Shared(lease);
                if may_share {
                    (shared, Route::Mapping)
                } else {
                    (shared.to_bytes().into(), Route::Stream)
                }
            }),
        };
        let (buffer, route) = taken.map_err(Error::from_internal)?;
        self.owner = None;
        let buffer = crate::zero_copy::make_borrowable(buffer);
        Ok((Tensor::from_buffer(self.data_type, &self.shape, buffer)?, route))
    }
}

impl Drop for Reference {
    fn drop(&mut self) {
        match self.owner.take() {
            Some(OwnerHandle::Local(owner)) => drop(owner.take(&self.descriptor)),
            Some(OwnerHandle::Server(client)) => {
                let receiver = Arc::clone(&client.0.receiver);
                let descriptor = self.descriptor.clone();
                if let Ok(owner) = client.connection_to_owner(&descriptor) {
                    client
                        .spawn_cleanup(async move { receiver.release(&descriptor, &owner).await });
                }
            }
            None => {}
        }
    }
}

/// The output leaves out the tensor's id, since whoever knows the id can take the tensor.
impl fmt::Debug for Reference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Reference({} {:?} at {})", self.data_type, self.shape, self.descriptor.address)
    }
}
