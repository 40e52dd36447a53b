//! DLPack: tensors to and from other libraries in this process, without a copy.
//!
//! The `dlpack` crate has the description of a tensor. It lacks the codes for BF16 and booleans,
//! the versioned wrapper, and a deleter that may be null, which are added here.

use std::{ffi::c_void, ptr::NonNull, slice};

use bytes::Bytes;
use dlpack::{data_type_codes::*, device_type_codes::*};

use crate::{Buffer, DataType, Device, DeviceMemory, Error, Memory, Region, Result, Shape, Tensor};

const BFLOAT: u8 = 4;
const BOOL: u8 = 6;
const READ_ONLY: u64 = 1;

/// `DLManagedTensorVersioned`, which Python passes in a capsule named `dltensor_versioned`.
#[repr(C)]
pub struct Versioned {
    version: [u32; 2],
    context: *mut c_void,
    deleter: Option<unsafe extern "C" fn(*mut Self)>,
    flags: u64,
    tensor: dlpack::Tensor,
}

/// `DLManagedTensor`, from before DLPack 1.0, which Python passes in a capsule named `dltensor`.
#[repr(C)]
pub struct Unversioned {
    tensor: dlpack::Tensor,
    context: *mut c_void,
    deleter: Option<unsafe extern "C" fn(*mut Self)>,
}

/// Either wrapper.
pub trait Managed: Sized + 'static {
    #[doc(hidden)]
    fn wrap(tensor: dlpack::Tensor, is_read_only: bool) -> Self;
    #[doc(hidden)]
    fn tensor(&self) -> Result<&dlpack::Tensor>;
    #[doc(hidden)]
    fn deleter(&self) -> Option<unsafe extern "C" fn(*mut Self)>;
}

impl Managed for Versioned {
    fn wrap(tensor: dlpack::Tensor, is_read_only: bool) -> Self {
        let flags = if is_read_only { READ_ONLY } else { 0 };
        Self {
            version: [1, 0],
            context: std::ptr::null_mut(),
            deleter: Some(delete),
            flags,
            tensor,
        }
    }

    fn tensor(&self) -> Result<&dlpack::Tensor> {
        match self.version {
            [1, _] => Ok(&self.tensor),
            [major, minor] => Err(Error::unsupported(format!(
                "DLPack {major}.{minor} is not supported; ask for version 1"
            ))),
        }
    }

    fn deleter(&self) -> Option<unsafe extern "C" fn(*mut Self)> {
        self.deleter
    }
}

impl Managed for Unversioned {
    fn wrap(tensor: dlpack::Tensor, _: bool) -> Self {
        Self { tensor, context: std::ptr::null_mut(), deleter: Some(delete) }
    }

    fn tensor(&self) -> Result<&dlpack::Tensor> {
        Ok(&self.tensor)
    }

    fn deleter(&self) -> Option<unsafe extern "C" fn(*mut Self)> {
        self.deleter
    }
}

#[repr(C)]
struct Export<M> {
    /// First, so that its address is the whole's.
    managed: M,
    _shape_and_strides: Vec<i64>,
    _buffer: Buffer,
}

/// The tensor lives until the deleter is called. It is copied only if it is misaligned.
pub fn export<M: Managed>(mut tensor: Tensor) -> Result<NonNull<M>> {
    let (code, size) = code_of(tensor.data_type())
        .ok_or_else(|| Error::invalid("DLPack has no type for BYTES"))?;
    tensor.align();
    tensor.buffer().verify()?;
    let (buffer, rank) = (tensor.buffer().clone(), tensor.shape().len());
    let mut dims: Vec<i64> = tensor.shape().signed().collect();
    dims.extend(strides(tensor.shape()));
    let (device_type, device_id) =
        buffer.device().map_or((CPU, 0), |device| (GPU, device.ordinal() as i32));
    let description = dlpack::Tensor {
        data: buffer.address().cast_mut().cast(),
        ctx: dlpack::Context { device_type, device_id },
        ndim: rank as i32,
        dtype: dlpack::DataType { code, bits: 8 * size as u8, lanes: 1 },
        shape: dims.as_mut_ptr(),
        strides: dims.as_mut_ptr().wrapping_add(rank),
        byte_offset: 0,
    };
    let managed = M::wrap(description, matches!(buffer, Buffer::Host(_)));
    let export = Box::new(Export { managed, _shape_and_strides: dims, _buffer: buffer });
    Ok(NonNull::from(Box::leak(export)).cast())
}

unsafe extern "C" fn delete<M>(managed: *mut M) {
    // SAFETY: only `export` hands this function out, with a box that begins with `managed`.
    drop(unsafe { Box::from_raw(managed.cast::<Export<M>>()) });
}

/// Takes over a tensor. Its deleter is called once, when the last clone goes or on an error.
///
/// # Safety
/// It must be a valid DLPack tensor that nothing else will delete, and whose deleter any thread
/// may call. On the CPU, its elements must not change while a clone lives.
pub unsafe fn import<M: Managed>(managed: NonNull<M>) -> Result<Tensor> {
    let mut owner = Import { managed, data: NonNull::dangling().as_ptr(), byte_size: 0 };
    // SAFETY: the caller vouches for it.
    let given = unsafe { managed.as_ref() }.tensor()?;
    let dlpack::DataType { code, bits, lanes } = given.dtype;
    let is_it = |&known: &DataType| {
        lanes == 1 && code_of(known) == Some((code, usize::from(bits) / 8)) && bits % 8 == 0
    };
    let data_type = DataType::ALL.into_iter().find(is_it).ok_or_else(|| {
        Error::unsupported(format!(
            "DLPack type {code} of {lanes} x {bits} bits has no v2 type; convert it"
        ))
    })?;
    let rank =
        usize::try_from(given.ndim).map_err(|_| Error::invalid("the tensor's rank is negative"))?;
    // SAFETY: a valid tensor has that many dimensions, and as many strides or none.
    let list = |at: *mut i64| (!at.is_null()).then(|| unsafe { slice::from_raw_parts(at, rank) });
    let shape = Shape::from_signed(list(given.shape).unwrap_or_default())?;
    let steps = list(given.strides).unwrap_or_default().iter().zip(strides(&shape));
    if steps.zip(shape.iter()).any(|((&step, dense), &dim)| dim > 1 && step != dense)
        && shape.element_count() > 0
    {
        return Err(Error::invalid(
            "the tensor is not contiguous in row-major order; copy it into one that is",
        ));
    }
    owner.byte_size = shape.element_count() * usize::from(bits / 8);
    if owner.byte_size > 0 {
        owner.data = given.data.cast::<u8>().wrapping_add(given.byte_offset as usize);
    }
    let buffer = match given.ctx.device_type {
        CPU | CPU_PINNED => Buffer::Host(Bytes::from_owner(owner)),
        GPU => {
            let device = Device::open(given.ctx.device_id.into())?;
            let address = owner.data.addr() as u64;
            // SAFETY: a valid tensor has that many bytes there, and the region keeps its owner.
            let memory = unsafe { DeviceMemory::borrow(device, address, owner.byte_size) };
            Buffer::Shared(Region::new("DLPack", Memory::Device(memory)).kept_by(owner))
        }
        other => {
            return Err(Error::unsupported(format!(
                "DLPack device type {other} is not the CPU or CUDA; move the tensor"
            )));
        }
    };
    Tensor::new(data_type, shape, buffer)
}

struct Import<M: Managed> {
    managed: NonNull<M>,
    data: *mut u8,
    byte_size: usize,
}

// SAFETY: the caller of `import` vouches that any thread may read and delete it.
unsafe impl<M: Managed> Send for Import<M> {}
// SAFETY: as above.
unsafe impl<M: Managed> Sync for Import<M> {}

impl<M: Managed> AsRef<[u8]> for Import<M> {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: this is called only for a tensor on the CPU, which holds that many bytes there.
        unsafe { slice::from_raw_parts(self.data, self.byte_size) }
    }
}

impl<M: Managed> Drop for Import<M> {
    fn drop(&mut self) {
        // SAFETY: it is ours to delete, and this is the only place that does.
        unsafe { self.managed.as_ref().deleter().inspect(|delete| delete(self.managed.as_ptr())) };
    }
}

/// In elements, for row-major order.
fn strides(shape: &Shape) -> impl Iterator<Item = i64> {
    (1..=shape.len())
        .map(|after| shape[after..].iter().fold(1i64, |all, &dim| all.saturating_mul(dim as i64)))
}

/// With the size of an element.
fn code_of(data_type: DataType) -> Option<(u8, usize)> {
    use DataType::*;
    let code = match data_type {
        Bool => BOOL,
        Uint8 | Uint16 | Uint32 | Uint64 => UINT,
        Int8 | Int16 | Int32 | Int64 => INT,
        Fp16 | Fp32 | Fp64 => FLOAT,
        Bf16 => BFLOAT,
        Bytes => return None,
    };
    Some((code, data_type.byte_size()?))
}
