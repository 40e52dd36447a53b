//! Shared-memory and CUDA regions: making them, registering them with a server, and unregistering
//! them when they are dropped.

use std::{
    mem::ManuallyDrop,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use despina_proto as wire;
use despina_tensor::{Buffer, Device, DeviceMemory, Lease, Memory, Object};

use crate::{Client, DataType, Error, ErrorKind, Result, Tensor};

/// A block of shared or CUDA memory that a server on this machine reads and writes in place, so
/// that tensors need not cross the socket.
///
/// [`Client::shared_region`] and [`Client::cuda_region`] make one. Clones share the memory.
///
/// A region is unregistered once it, its clones and every tensor in it have been dropped. That
/// happens in the background, so drop them and then call [`Client::close`] before the program ends.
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

/// A region's registration with a server. It is attached to the region's memory, and so is dropped,
/// which unregisters the region, when the last lease on that memory ends.
pub(crate) struct Registration {
    client: Client,
    name: String,
    is_registered: AtomicBool,
    /// The GPU memory of a CUDA region. It may be freed only after the server has closed its
    /// handle.
    allocation: Option<Arc<DeviceMemory>>,
}

impl Client {
    /// Creates `byte_size` bytes of POSIX shared memory, and registers them with the server.
    ///
    /// The server must be on this machine and see the same `/dev/shm`. The object's name is removed
    /// as soon as the server has answered, so nothing is left behind if this process is killed
    /// later. On a cluster this fails with [`ErrorKind::Unsupported`].
    pub async fn shared_region(&self, byte_size: usize) -> Result<Region> {
        struct UnlinkOnDrop(String);
        impl Drop for UnlinkOnDrop {
            fn drop(&mut self) {
                Object::unlink(&self.0);
            }
        }
        let name = unique_region_name();
        let byte_size = byte_size as u64;
        let key = UnlinkOnDrop(format!("/{name}"));
        let object = Object::create(&key.0, byte_size).map_err(Error::from_internal)?;
        let region = self.new_region(&name, Memory::Object(object), None);
        let request = wire::SystemSharedMemoryRegisterRequest {
            name,
            key: key.0.clone(),
            offset: 0,
            byte_size,
        };
        self.require_one_server("a region")?;
        self.call(request, async |mut grpc, request| {
            grpc.system_shared_memory_register(request).await
        })
        .await?;
        Ok(region)
    }

    /// Allocates `byte_size` bytes on a GPU, and registers them with the server through CUDA IPC.
    ///
    /// The server must be on this machine, and must know the GPU by the same number `device`. On a
    /// cluster this fails with [`ErrorKind::Unsupported`].
    pub async fn cuda_region(&self, device: u32, byte_size: usize) -> Result<Region> {
        let allocate = move || {
            let memory = DeviceMemory::allocate(Device::open(device.into())?, byte_size)?;
            memory.export().map(|handle| (memory, handle))
        };
        let allocated = tokio::task::spawn_blocking(allocate).await;
        let (memory, handle) = allocated
            .map_err(|error| Error::new(ErrorKind::Cancelled, error.to_string()))?
            .map_err(Error::from_internal)?;
        let name = unique_region_name();
        let region = self.new_region(&name, Memory::Device(memory.alias()), Some(Arc::new(memory)));
        let request = wire::CudaSharedMemoryRegisterRequest {
            name,
            raw_handle: handle.to_vec().into(),
            device_id: device.into(),
            byte_size: byte_size as u64,
        };
        self.require_one_server("a region")?;
        self.call(request, async |mut grpc, request| {
            grpc.cuda_shared_memory_register(request).await
        })
        .await?;
        Ok(region)
    }

    /// Makes a region that counts as registered from the start, since a registration that fails or
    /// is dropped may still have reached the server.
    fn new_region(
        &self,
        name: &str,
        memory: Memory,
        allocation: Option<Arc<DeviceMemory>>,
    ) -> Region {
        let registration = Registration {
            client: self.clone(),
            name: name.to_owned(),
            is_registered: true.into(),
            allocation,
        };
        Region(despina_tensor::Region::new(name, memory).into_lease(registration))
    }
}

impl Region {
    /// Returns the name under which the region is registered with the server.
    pub fn name(&self) -> &str {
        self.0.region().name()
    }

    /// Returns the size of the region, in bytes.
    pub fn byte_size(&self) -> usize {
        self.0.byte_size()
    }

    /// Copies a tensor into the region at the byte `offset`, and returns a tensor that points at
    /// the copy.
    ///
    /// When that tensor is used as an input, the request carries only its position in the region. A
    /// BYTES tensor is the exception: its data is always sent in the request.
    ///
    /// # Errors
    /// Fails if the tensor does not fit into the region at that offset.
    pub fn write(&self, offset: usize, tensor: &Tensor) -> Result<Tensor> {
        let lease = self.lease(offset, tensor.byte_size())?;
        lease.write(tensor.0.buffer()).map_err(Error::from_internal)?;
        Tensor::from_buffer(tensor.data_type(), tensor.shape(), Buffer::Shared(lease))
    }

    /// Returns a tensor that points at the region's bytes from `offset` on, without a copy.
    /// [`Tensor::to_dlpack`] can lend it to a library that fills it in place.
    ///
    /// # Errors
    /// Fails if the tensor does not fit into the region, or if `data_type` is BYTES.
    pub fn tensor(&self, offset: usize, data_type: DataType, shape: &[usize]) -> Result<Tensor> {
        let size = data_type
            .byte_size()
            .ok_or_else(|| Error::invalid("a BYTES tensor has no fixed size; use write"))?;
        let byte_size = shape.iter().fold(size, |product, &dim| product.saturating_mul(dim));
        Tensor::from_buffer(data_type, shape, Buffer::Shared(self.lease(offset, byte_size)?))
    }

    /// Unregisters the region now, and waits until the server has finished with the memory. Tensors
    /// in the region stay readable.
    pub async fn unregister(self) -> Result<()> {
        let registration = self.0.attachment::<Registration>().expect("a region has one");
        let is_cuda = registration.allocation.is_some();
        unregister(&registration.client, registration.name.clone(), is_cuda).await?;
        registration.is_registered.store(false, Relaxed);
        Ok(())
    }

    pub(crate) fn lease(&self, offset: usize, byte_size: usize) -> Result<Lease> {
        self.0.region().lease(offset as u64, byte_size as u64).map_err(Error::from_internal)
    }
}

impl Registration {
    /// Returns whether the region is still registered, and through `client` or a clone of it.
    pub fn is_registered_with(&self, client: &Client) -> bool {
        Arc::ptr_eq(&self.client.0, &client.0) && self.is_registered.load(Relaxed)
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        if self.is_registered.load(Relaxed) {
            let client = self.client.clone();
            let name = self.name.clone();
            // Freeing GPU memory that the server has open is undefined behaviour, so the memory is
            // leaked unless the server confirms that it has unregistered the region.
            let allocation = ManuallyDrop::new(self.allocation.take());
            self.client.spawn_cleanup(async move {
                let is_cuda = allocation.is_some();
                if unregister(&client, name, is_cuda).await.is_ok() {
                    drop(ManuallyDrop::into_inner(allocation));
                }
            });
        }
    }
}

/// Unregisters a region. The call has no timeout, since the server first waits for the requests
/// that use the region.
async fn unregister(client: &Client, name: String, is_cuda: bool) -> Result<()> {
    if is_cuda {
        let request = wire::CudaSharedMemoryUnregisterRequest { name };
        client
            .call_with_timeout(None, request, async |mut grpc, request| {
                grpc.cuda_shared_memory_unregister(request).await
            })
            .await?;
    } else {
        let request = wire::SystemSharedMemoryUnregisterRequest { name };
        client
            .call_with_timeout(None, request, async |mut grpc, request| {
                grpc.system_shared_memory_unregister(request).await
            })
            .await?;
    }
    Ok(())
}

fn unique_region_name() -> String {
    format!("despina-{:x}", despina_plane::random_id())
}
