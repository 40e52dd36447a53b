//! The client's only unsafe code: it reads memory in place that another library or process owns.

use std::ptr::NonNull;

use bytes::Bytes;
use despina_tensor::{Buffer, Lease, dlpack};

use crate::{Error, Result, Tensor, dlpack::Managed};

impl Tensor {
    /// Lends the elements to another library, such as NumPy or PyTorch, as a DLPack tensor. They
    /// are copied only if they are misaligned.
    ///
    /// The receiver must call the DLPack deleter exactly once. It may write to elements that are in
    /// a region or on a GPU, and must only read any others. A BYTES tensor is an error, since
    /// DLPack has no such type.
    ///
    /// ```
    /// use despina_client::{Tensor, dlpack::Versioned, ndarray::array};
    ///
    /// let tensor = Tensor::from(array![1u8, 2, 3]);
    /// let managed = tensor.to_dlpack::<Versioned>()?;
    /// // SAFETY: `managed` is a valid tensor, and nothing else will delete it.
    /// let again = unsafe { Tensor::from_dlpack(managed)? };
    /// assert_eq!(again.view::<u8>()?.as_ptr(), tensor.view::<u8>()?.as_ptr());
    /// # Ok::<_, despina_client::Error>(())
    /// ```
    pub fn to_dlpack<M: Managed>(&self) -> Result<NonNull<M>> {
        dlpack::export(self.0.clone()).map_err(Error::from_internal)
    }

    /// Takes ownership of a DLPack tensor without copying it. The tensor must be contiguous in
    /// row-major order, and on the CPU or a CUDA device. Any work on a GPU that writes to it must
    /// have finished.
    ///
    /// Its deleter is called exactly once: when the last clone of the result is dropped, or before
    /// an error is returned.
    ///
    /// # Safety
    /// `managed` must point to a valid DLPack tensor that nothing else will delete, and whose
    /// deleter any thread may call. On the CPU, its elements must not change while a clone of the
    /// result lives.
    pub unsafe fn from_dlpack<M: Managed>(managed: NonNull<M>) -> Result<Self> {
        // SAFETY: `dlpack::import` has the same conditions, which our caller has promised to meet.
        unsafe { dlpack::import(managed) }.map(Self).map_err(Error::from_internal)
    }
}

/// Turns a tensor that was taken by mapping its owner's segment into a host buffer, so that
/// [`Tensor::view`] can borrow it. Any other buffer is returned as it is.
pub fn make_borrowable(taken: Buffer) -> Buffer {
    match taken {
        Buffer::Shared(lease) if lease.device().is_none() => {
            Buffer::Host(Bytes::from_owner(ClaimedSegment(lease)))
        }
        other => other,
    }
}

/// A lease on a segment that this process has claimed from its owner.
struct ClaimedSegment(Lease);

impl AsRef<[u8]> for ClaimedSegment {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the lease keeps the segment mapped, and its seal keeps it from shrinking. Its
        // owner, the server that our user chose, writes a segment only while nobody has claimed it.
        unsafe { std::slice::from_raw_parts(self.0.address(), self.0.byte_size()) }
    }
}
