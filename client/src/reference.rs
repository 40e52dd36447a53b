use std::{fmt, sync::Arc};

use despina_plane::{Descriptor, Owner};
use despina_tensor::Buffer;

use crate::{Client, DataType, Error, Result, Route, Tensor};

/// A tensor that is still with its owner. Take it, pass it to a server as an input, or drop it,
/// which releases it. One that is left alone expires, by default after a minute.
///
/// ```no_run
/// # use despina_client::{Client, Request, Tensor};
/// # async fn example(first: Client, second: Client, image: Tensor) -> despina_client::Result<()> {
/// let request = Request::new("decode").input("IMAGE", image).outputs_by_reference(1 << 20);
/// let pixels = first.infer(request).await?.reference("PIXELS").expect("it is large");
/// // The pixels go from one server to the other, and never through this process.
/// let mut labels = second.infer(Request::new("classify").input_reference("PIXELS", pixels)).await?;
/// # Ok(())
/// # }
/// ```
pub struct Reference {
    pub(crate) data_type: DataType,
    pub(crate) shape: Vec<usize>,
    pub(crate) descriptor: Descriptor,
    /// `None` once there is nothing to release.
    pub(crate) owner: Option<Holder>,
}

#[derive(Clone)]
pub(crate) enum Holder {
    /// It is reached over the client's own connection, if that is to one server.
    Server(Client),
    Local(Arc<Owner>),
}

impl Reference {
    pub fn data_type(&self) -> DataType {
        self.data_type
    }

    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    pub fn byte_size(&self) -> usize {
        self.descriptor.byte_size
    }

    /// Takes it by the cheapest route, and says which. Dropping the tensor releases the memory.
    pub async fn take(self) -> Result<(Tensor, Route)> {
        self.receive(true).await
    }

    /// Takes a copy in this process's own memory, even where the owner's could be shared.
    pub async fn fetch(self) -> Result<Tensor> {
        Ok(self.receive(false).await?.0)
    }

    async fn receive(mut self, may_share: bool) -> Result<(Tensor, Route)> {
        let taken = match self.owner.as_ref().expect("only taking and sending clear it") {
            Holder::Server(client) => {
                client
                    .0
                    .receiver
                    .take(&self.descriptor, &client.owner_of(&self.descriptor)?, may_share)
                    .await
            }
            Holder::Local(owner) => {
                owner.take(&self.descriptor).map(|lease| match Buffer::Shared(lease) {
                    shared if !may_share => (shared.to_bytes().into(), Route::Stream),
                    shared => (shared, Route::Mapping),
                })
            }
        };
        let (buffer, route) = taken.map_err(Error::of)?;
        self.owner = None;
        Ok((Tensor::over(self.data_type, &self.shape, crate::zero_copy::settle(buffer))?, route))
    }
}

impl Drop for Reference {
    fn drop(&mut self) {
        match self.owner.take() {
            Some(Holder::Local(owner)) => drop(owner.take(&self.descriptor)),
            Some(Holder::Server(client)) => {
                let (receiver, descriptor) =
                    (Arc::clone(&client.0.receiver), self.descriptor.clone());
                if let Ok(owner) = client.owner_of(&descriptor) {
                    client.later(async move { receiver.release(&descriptor, &owner).await });
                }
            }
            None => {}
        }
    }
}

/// Without the id, which is the right to take the tensor.
impl fmt::Debug for Reference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Reference({} {:?} at {})", self.data_type, self.shape, self.descriptor.address)
    }
}
