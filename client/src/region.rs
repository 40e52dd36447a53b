use std::{
    mem::ManuallyDrop,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use despina_proto as wire;
use despina_tensor::{Buffer, Device, DeviceMemory, Lease, Memory, Object};

use crate::{Client, DataType, Error, Result, Tensor};

/// Shared or CUDA memory that a server on this machine reads and writes in place.
///
/// It is unregistered once it and every tensor in it have been dropped. That happens in the
/// background, so drop it and then call [`Client::close`] before the program ends.
///
/// ```no_run
/// # use despina_client::{Client, Request, ndarray::Array1};
/// # async fn example(client: Client) -> despina_client::Result<()> {
/// let region = client.shared_region(8192).await?;
/// let input = region.write(0, &Array1::<f32>::ones(1024).into())?;
/// let request = Request::new("echo").input("X", input).output_into("Y", &region, 4096..8192);
/// let output = client.infer(request).await?.take("Y").await?;
/// # Ok(())
/// # }
/// ```
#[derive(Clone, Debug)]
pub struct Region(pub(crate) Lease);

pub(crate) struct Registration {
    client: Client,
    name: String,
    is_registered: AtomicBool,
    /// It may be freed only after the server has closed its handle.
    allocation: Option<Arc<DeviceMemory>>,
}

impl Client {
    /// Makes and registers POSIX shared memory. It leaves no name behind, even if this process is killed.
    pub async fn shared_region(&self, byte_size: usize) -> Result<Region> {
        struct Unlink(String);
        impl Drop for Unlink {
            fn drop(&mut self) {
                Object::unlink(&self.0);
            }
        }
        let (name, byte_size) = (fresh_name(), byte_size as u64);
        let key = Unlink(format!("/{name}"));
        let region = self.region(
            &name,
            Memory::Object(Object::create(&key.0, byte_size).map_err(Error::of)?),
            None,
        );
        let request = wire::SystemSharedMemoryRegisterRequest {
            name,
            key: key.0.clone(),
            offset: 0,
            byte_size,
        };
        self.require_one_server("a region")?;
        self.call(request, async |mut to, it| to.system_shared_memory_register(it).await)
            .await
            .map(|_| region)
    }

    /// Allocates and registers memory on a GPU, which the server must know by the same number.
    pub async fn cuda_region(&self, device: u32, byte_size: usize) -> Result<Region> {
        let allocate = move || {
            let memory = DeviceMemory::allocate(Device::open(device.into())?, byte_size)?;
            memory.export().map(|handle| (memory, handle))
        };
        let allocated = tokio::task::spawn_blocking(allocate).await;
        let (memory, handle) = allocated
            .map_err(|error| Error::new(crate::ErrorKind::Cancelled, error.to_string()))?
            .map_err(Error::of)?;
        let name = fresh_name();
        let region = self.region(&name, Memory::Device(memory.alias()), Some(Arc::new(memory)));
        let (raw_handle, device_id, byte_size) =
            (handle.to_vec().into(), device.into(), byte_size as u64);
        let request =
            wire::CudaSharedMemoryRegisterRequest { name, raw_handle, device_id, byte_size };
        self.require_one_server("a region")?;
        self.call(request, async |mut to, it| to.cuda_shared_memory_register(it).await)
            .await
            .map(|_| region)
    }

    /// Counted as registered from the start, since a call that fails or is dropped may have arrived.
    fn region(&self, name: &str, memory: Memory, allocation: Option<Arc<DeviceMemory>>) -> Region {
        let registration = Registration {
            client: self.clone(),
            name: name.to_owned(),
            is_registered: true.into(),
            allocation,
        };
        Region(despina_tensor::Region::new(name, memory).kept_by(registration))
    }
}

impl Region {
    /// As the server knows it.
    pub fn name(&self) -> &str {
        self.0.region().name()
    }

    pub fn byte_size(&self) -> usize {
        self.0.byte_size()
    }

    /// Copies a tensor in, and gives the copy. As an input, that sends only its place. A BYTES
    /// tensor is the exception, and is always sent in the request.
    pub fn write(&self, offset: usize, tensor: &Tensor) -> Result<Tensor> {
        let place = self.place(offset, tensor.byte_size())?;
        place.write(tensor.0.buffer()).map_err(Error::of)?;
        Tensor::over(tensor.data_type(), tensor.shape(), Buffer::Shared(place))
    }

    /// A part of the region as it is, which [`Tensor::to_dlpack`] can give to a library to fill.
    pub fn tensor(&self, offset: usize, data_type: DataType, shape: &[usize]) -> Result<Tensor> {
        let size = data_type
            .byte_size()
            .ok_or_else(|| Error::invalid("a BYTES tensor has no fixed size; use write"))?;
        let byte_size = shape.iter().fold(size, |all, &dim| all.saturating_mul(dim));
        Tensor::over(data_type, shape, Buffer::Shared(self.place(offset, byte_size)?))
    }

    /// Unregisters now, and waits until the server is done with the memory. Its tensors stay readable.
    pub async fn unregister(self) -> Result<()> {
        let registration = self.0.keeper::<Registration>().expect("a region has one");
        unregister(
            &registration.client,
            registration.name.clone(),
            registration.allocation.is_some(),
        )
        .await?;
        registration.is_registered.store(false, Relaxed);
        Ok(())
    }

    pub(crate) fn place(&self, offset: usize, byte_size: usize) -> Result<Lease> {
        self.0.region().lease(offset as u64, byte_size as u64).map_err(Error::of)
    }
}

impl Registration {
    pub fn is_with(&self, client: &Client) -> bool {
        Arc::ptr_eq(&self.client.0, &client.0) && self.is_registered.load(Relaxed)
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        if self.is_registered.load(Relaxed) {
            // Freeing what the server has open is undefined, so without its word the memory stays.
            let (client, name) = (self.client.clone(), self.name.clone());
            let allocation = ManuallyDrop::new(self.allocation.take());
            self.client.later(async move {
                let outcome = unregister(&client, name, allocation.is_some()).await;
                if outcome.is_ok() {
                    drop(ManuallyDrop::into_inner(allocation));
                }
            });
        }
    }
}

/// With no deadline, since the server waits for the requests that use the region.
async fn unregister(client: &Client, name: String, cuda: bool) -> Result<()> {
    if cuda {
        let request = wire::CudaSharedMemoryUnregisterRequest { name };
        return client
            .call_within(None, request, async |mut to, it| {
                to.cuda_shared_memory_unregister(it).await
            })
            .await
            .map(drop);
    }
    let request = wire::SystemSharedMemoryUnregisterRequest { name };
    client
        .call_within(None, request, async |mut to, it| to.system_shared_memory_unregister(it).await)
        .await
        .map(drop)
}

fn fresh_name() -> String {
    format!("despina-{:x}", despina_plane::random_id())
}
