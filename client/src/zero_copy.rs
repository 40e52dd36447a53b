//! Memory that we read on another's word.

use std::ptr::NonNull;

use bytes::Bytes;
use despina_tensor::{Buffer, Lease, dlpack};

use crate::{Error, Result, Tensor, dlpack::Managed};

impl Tensor {
    /// Lends the elements to another library, such as NumPy or PyTorch, which must call the deleter
    /// once. Those in a region or on a GPU may be written, and the others only read.
    ///
    /// ```
    /// use despina_client::{Tensor, dlpack::Versioned, ndarray::array};
    ///
    /// let tensor = Tensor::from(array![1u8, 2, 3]);
    /// let managed = tensor.to_dlpack::<Versioned>()?;
    /// // SAFETY: it is valid, and nothing else will delete it.
    /// let again = unsafe { Tensor::from_dlpack(managed)? };
    /// assert_eq!(again.view::<u8>()?.as_ptr(), tensor.view::<u8>()?.as_ptr());
    /// # Ok::<_, despina_client::Error>(())
    /// ```
    pub fn to_dlpack<M: Managed>(&self) -> Result<NonNull<M>> {
        dlpack::export(self.0.clone()).map_err(Error::of)
    }

    /// Takes over a contiguous tensor on the CPU or a CUDA device. Its deleter is called once, when
    /// the last clone goes or on an error. Work on a GPU that writes it must have finished.
    ///
    /// # Safety
    /// It must be a valid DLPack tensor that nothing else will delete, and whose deleter any thread
    /// may call. On the CPU, its elements must not change while a clone lives.
    pub unsafe fn from_dlpack<M: Managed>(managed: NonNull<M>) -> Result<Self> {
        // SAFETY: the conditions are the same.
        unsafe { dlpack::import(managed) }.map(Self).map_err(Error::of)
    }
}

/// Lets a tensor that was taken by mapping be borrowed like any other.
pub fn settle(taken: Buffer) -> Buffer {
    match taken {
        Buffer::Shared(lease) if lease.device().is_none() => {
            Buffer::Host(Bytes::from_owner(Claimed(lease)))
        }
        other => other,
    }
}

struct Claimed(Lease);

impl AsRef<[u8]> for Claimed {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the lease keeps the segment mapped, and its seal keeps it from shrinking. Its
        // owner, the server that our user chose, writes a segment only while nobody has claimed it.
        unsafe { std::slice::from_raw_parts(self.0.address(), self.0.byte_size()) }
    }
}
