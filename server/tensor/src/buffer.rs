//! The bytes of a tensor, which stay in the memory in which they arrived.

use std::ops::Range;

use bytes::{Buf, Bytes};

use crate::{Device, Error, Lease, Result};

/// A tensor's bytes, wherever they are. A buffer is cheap to clone and to slice, and may have any
/// alignment.
#[derive(Clone, Debug)]
pub enum Buffer {
    /// Immutable bytes in this process's memory.
    Host(Bytes),
    /// A GPU's memory, or memory that another process can change at any moment. It is therefore
    /// never lent as a Rust slice.
    Shared(Lease),
}

impl Buffer {
    pub fn len(&self) -> usize {
        match self {
            Self::Host(bytes) => bytes.len(),
            Self::Shared(lease) => lease.byte_size(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Returns the GPU that holds the bytes, or `None` if they are in host memory.
    pub fn device(&self) -> Option<Device> {
        match self {
            Self::Host(_) => None,
            Self::Shared(lease) => lease.device(),
        }
    }

    /// Returns a pointer that is valid for reads of `len` bytes for as long as the buffer lives.
    ///
    /// # Panics
    /// Panics if the buffer is on a GPU.
    pub fn as_ptr(&self) -> *const u8 {
        assert!(self.device().is_none(), "a GPU's memory must be copied first");
        self.address()
    }

    /// Returns the address of the first byte, on the host or on [`Self::device`].
    pub fn address(&self) -> *const u8 {
        match self {
            Self::Host(bytes) => bytes.as_ptr(),
            Self::Shared(lease) => lease.address(),
        }
    }

    /// Checks that what has been read from the buffer so far can be trusted. It cannot be if a
    /// client has shrunk the shared memory, if its owner has reused it, or if a copy from the GPU has
    /// failed.
    pub fn verify(&self) -> Result<()> {
        match self {
            Self::Host(_) => Ok(()),
            Self::Shared(lease) => lease.verify(),
        }
    }

    /// Returns a range of the buffer, without a copy.
    pub fn slice(&self, range: Range<usize>) -> Self {
        match self {
            Self::Host(bytes) => Self::Host(bytes.slice(range)),
            Self::Shared(lease) => Self::Shared(lease.slice(range)),
        }
    }

    /// Returns the bytes in this process's own memory. Only a shared buffer is copied, and the
    /// caller must [`verify`](Self::verify) it afterwards.
    pub fn to_bytes(&self) -> Bytes {
        match self {
            Self::Host(bytes) => bytes.clone(),
            Self::Shared(_) => self.aligned_copy(),
        }
    }

    /// Returns a copy that is aligned for every element type. As with [`Self::to_bytes`], the
    /// caller must verify the buffer afterwards.
    pub fn aligned_copy(&self) -> Bytes {
        let mut copy = BufferMut::with_capacity(self.len());
        copy.append(self);
        copy.freeze()
    }
}

impl From<Bytes> for Buffer {
    fn from(bytes: Bytes) -> Self {
        Self::Host(bytes)
    }
}

impl From<Vec<u8>> for Buffer {
    fn from(bytes: Vec<u8>) -> Self {
        Self::Host(bytes.into())
    }
}

/// Builds a host buffer. If it stays within its initial capacity, the result is aligned for every
/// element type.
pub struct BufferMut {
    bytes: Vec<u8>,
    /// The number of unused bytes at the start of `bytes`, which align the rest.
    padding: usize,
}

impl BufferMut {
    const ALIGNMENT: usize = 16;

    pub fn with_capacity(byte_size: usize) -> Self {
        Self::aligned(Vec::with_capacity(byte_size + Self::ALIGNMENT))
    }

    /// Works like [`Self::with_capacity`], but returns an error instead of aborting if memory is
    /// short. Use it for a size that another process claims.
    pub fn try_with_capacity(byte_size: usize) -> Result<Self> {
        let mut bytes = Vec::new();
        let reserved = bytes.try_reserve_exact(byte_size.saturating_add(Self::ALIGNMENT));
        reserved.map_err(|_| Error::unavailable(format!("cannot allocate {byte_size} bytes")))?;
        Ok(Self::aligned(bytes))
    }

    fn aligned(mut bytes: Vec<u8>) -> Self {
        let padding = bytes.as_ptr().addr().wrapping_neg() % Self::ALIGNMENT;
        bytes.resize(padding, 0);
        Self { bytes, padding }
    }

    #[inline]
    pub fn extend_from_slice(&mut self, bytes: &[u8]) {
        self.bytes.extend_from_slice(bytes);
    }

    /// Makes room for `byte_size` more bytes. If that moves the bytes, they may lose their
    /// alignment.
    pub fn reserve(&mut self, byte_size: usize) {
        self.bytes.reserve_exact(byte_size);
    }

    /// Appends a copy of a buffer, which the caller must [`verify`](Buffer::verify) afterwards.
    pub fn append(&mut self, buffer: &Buffer) {
        match buffer {
            Buffer::Host(bytes) => self.extend_from_slice(bytes),
            Buffer::Shared(lease) => lease.append_to(&mut self.bytes),
        }
    }

    /// Returns the finished bytes, without a copy.
    pub fn freeze(self) -> Bytes {
        let mut bytes = Bytes::from(self.bytes);
        bytes.advance(self.padding);
        bytes
    }
}
