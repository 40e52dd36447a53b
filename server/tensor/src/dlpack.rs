//! Exchanges tensors with other libraries in this process through DLPack, without a copy.
//!
//! The `dlpack` crate provides the description of a tensor. It lacks the codes for BF16 and
//! booleans, the versioned wrapper, and a deleter that may be null, so those are defined here.

use std::{ffi::c_void, ptr::NonNull, slice};

use bytes::Bytes;
use dlpack::{data_type_codes::*, device_type_codes::*};

use crate::{Buffer, DataType, Device, DeviceMemory, Error, Memory, Region, Result, Shape, Tensor};

/// DLPack's type code `kDLBfloat`.
const BFLOAT: u8 = 4;
/// DLPack's type code `kDLBool`.
const BOOL: u8 = 6;
/// The bit of [`Versioned`]'s flags that forbids writing to the elements.
const READ_ONLY: u64 = 1;

/// DLPack's `DLManagedTensorVersioned`, which Python passes in a capsule named
/// `dltensor_versioned`.
#[repr(C)]
pub struct Versioned {
    version: [u32; 2],
    context: *mut c_void,
    deleter: Option<unsafe extern "C" fn(*mut Self)>,
    flags: u64,
    tensor: dlpack::Tensor,
}

/// DLPack's `DLManagedTensor`, from before version 1.0, which Python passes in a capsule named
/// `dltensor`. It has no way to mark a tensor as read-only.
#[repr(C)]
pub struct Unversioned {
    tensor: dlpack::Tensor,
    context: *mut c_void,
    deleter: Option<unsafe extern "C" fn(*mut Self)>,
}

/// A DLPack tensor with its deleter: either [`Versioned`] or [`Unversioned`].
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

/// An exported tensor, with everything that its description points to.
#[repr(C)]
struct ExportedTensor<M> {
    /// This must be the first field, so that a pointer to it is also a pointer to the whole struct.
    managed: M,
    _shape_and_strides: Vec<i64>,
    _buffer: Buffer,
}

/// Lends a tensor to another library. The tensor lives until that calls the deleter, and is copied
/// only if it is misaligned.
pub fn export<M: Managed>(mut tensor: Tensor) -> Result<NonNull<M>> {
    let (code, size) = type_code_and_size(tensor.data_type())
        .ok_or_else(|| Error::invalid("DLPack has no type for BYTES"))?;
    tensor.align();
    tensor.buffer().verify()?;
    let buffer = tensor.buffer().clone();
    let rank = tensor.shape().len();
    // One vector holds the shape and then the strides.
    let mut dims: Vec<i64> = tensor.shape().signed().collect();
    dims.extend(strides(tensor.shape()));
    let (device_type, device_id) = match buffer.device() {
        Some(device) => (GPU, device.ordinal() as i32),
        None => (CPU, 0),
    };
    let description = dlpack::Tensor {
        data: buffer.address().cast_mut().cast(),
        ctx: dlpack::Context { device_type, device_id },
        ndim: rank as i32,
        dtype: dlpack::DataType { code, bits: 8 * size as u8, lanes: 1 },
        shape: dims.as_mut_ptr(),
        strides: dims.as_mut_ptr().wrapping_add(rank),
        byte_offset: 0,
    };
    let is_read_only = matches!(buffer, Buffer::Host(_));
    let managed = M::wrap(description, is_read_only);
    let export = Box::new(ExportedTensor { managed, _shape_and_strides: dims, _buffer: buffer });
    Ok(NonNull::from(Box::leak(export)).cast())
}

/// The deleter of the tensors that [`export`] makes.
unsafe extern "C" fn delete<M>(managed: *mut M) {
    // SAFETY: only `export` hands this function out, with a box that begins with `managed`.
    drop(unsafe { Box::from_raw(managed.cast::<ExportedTensor<M>>()) });
}

/// Takes ownership of another library's tensor. Its deleter is called exactly once: when the last
/// clone of the result is dropped, or before an error is returned.
///
/// # Safety
/// `managed` must point to a valid DLPack tensor that nothing else will delete, and whose deleter
/// any thread may call. On the CPU, its elements must not change while a clone of the result lives.
pub unsafe fn import<M: Managed>(managed: NonNull<M>) -> Result<Tensor> {
    // The owner is made first, so that every error below calls the deleter.
    let mut owner = ImportedTensor { managed, data: NonNull::dangling().as_ptr(), byte_size: 0 };
    // SAFETY: the caller promises that `managed` points to a valid tensor.
    let description = unsafe { managed.as_ref() }.tensor()?;
    let dlpack::DataType { code, bits, lanes } = description.dtype;
    let has_this_type = |&known: &DataType| {
        lanes == 1
            && type_code_and_size(known) == Some((code, usize::from(bits) / 8))
            && bits % 8 == 0
    };
    let data_type = DataType::ALL.into_iter().find(has_this_type).ok_or_else(|| {
        Error::unsupported(format!(
            "DLPack type {code} of {lanes} x {bits} bits has no v2 type; convert it"
        ))
    })?;
    let rank = usize::try_from(description.ndim)
        .map_err(|_| Error::invalid("the tensor's rank is negative"))?;
    let read_list = |pointer: *mut i64| -> &[i64] {
        if pointer.is_null() {
            return &[];
        }
        // SAFETY: a valid tensor has `rank` dimensions, and either as many strides or none.
        unsafe { slice::from_raw_parts(pointer, rank) }
    };
    let shape = Shape::from_signed(read_list(description.shape))?;
    if !is_row_major(&shape, read_list(description.strides)) {
        return Err(Error::invalid(
            "the tensor is not contiguous in row-major order; copy it into one that is",
        ));
    }
    owner.byte_size = shape.element_count() * usize::from(bits / 8);
    if owner.byte_size > 0 {
        owner.data = description.data.cast::<u8>().wrapping_add(description.byte_offset as usize);
    }
    let buffer = match description.ctx.device_type {
        CPU | CPU_PINNED => Buffer::Host(Bytes::from_owner(owner)),
        GPU => {
            let device = Device::open(description.ctx.device_id.into())?;
            let address = owner.data.addr() as u64;
            // SAFETY: a valid tensor has that many bytes there, and the region keeps its owner.
            let memory = unsafe { DeviceMemory::borrow(device, address, owner.byte_size) };
            Buffer::Shared(Region::new("DLPack", Memory::Device(memory)).into_lease(owner))
        }
        other => {
            return Err(Error::unsupported(format!(
                "DLPack device type {other} is not the CPU or CUDA; move the tensor"
            )));
        }
    };
    Tensor::new(data_type, shape, buffer)
}

/// Owns an imported tensor, and calls its deleter when it is dropped.
struct ImportedTensor<M: Managed> {
    managed: NonNull<M>,
    data: *mut u8,
    byte_size: usize,
}

// SAFETY: the caller of `import` promises that any thread may read and delete the tensor.
unsafe impl<M: Managed> Send for ImportedTensor<M> {}
// SAFETY: the same promise covers reads from several threads at once.
unsafe impl<M: Managed> Sync for ImportedTensor<M> {}

impl<M: Managed> AsRef<[u8]> for ImportedTensor<M> {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: this is called only for a tensor on the CPU, which holds that many bytes there.
        unsafe { slice::from_raw_parts(self.data, self.byte_size) }
    }
}

impl<M: Managed> Drop for ImportedTensor<M> {
    fn drop(&mut self) {
        // SAFETY: the tensor is valid and ours to delete, and this is the only place that does so.
        unsafe {
            if let Some(delete) = self.managed.as_ref().deleter() {
                delete(self.managed.as_ptr());
            }
        }
    }
}

/// Returns whether a tensor with these strides is contiguous in row-major order. No strides mean
/// that it is. The stride of a dimension of size 1 does not matter, and an empty tensor's strides
/// do not either.
fn is_row_major(shape: &Shape, given_strides: &[i64]) -> bool {
    let mut dims = shape.iter().zip(given_strides).zip(strides(shape));
    shape.element_count() == 0
        || dims.all(|((&dim, &given), expected)| dim <= 1 || given == expected)
}

/// Returns the strides of a row-major tensor, in elements.
fn strides(shape: &Shape) -> impl Iterator<Item = i64> {
    let product =
        |dims: &[usize]| dims.iter().fold(1i64, |product, &dim| product.saturating_mul(dim as i64));
    (0..shape.len()).map(move |axis| product(&shape[axis + 1..]))
}

/// Returns DLPack's code for a data type and the size of an element in bytes, or `None` for BYTES.
fn type_code_and_size(data_type: DataType) -> Option<(u8, usize)> {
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
