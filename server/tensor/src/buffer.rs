//! The bytes of a tensor, left where they arrived.

use std::ops::Range;

use bytes::{Buf, Bytes};

use crate::{Device, Error, Lease, Result};

/// Cheap to clone and to slice. It may have any alignment.
#[derive(Clone, Debug)]
pub enum Buffer {
    Host(Bytes),
    /// Another process's memory, which can change at any moment, or a GPU's. It is never lent as
    /// a slice.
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

    pub fn device(&self) -> Option<Device> {
        if let Self::Shared(lease) = self { lease.device() } else { None }
    }

    /// Valid for reads of `len` bytes for as long as the buffer lives. It must not be on a GPU.
    pub fn as_ptr(&self) -> *const u8 {
        assert!(self.device().is_none(), "a GPU's memory must be copied first");
        self.address()
    }

    /// Where it begins, on the host or on [`Self::device`].
    pub fn address(&self) -> *const u8 {
        match self {
            Self::Host(bytes) => bytes.as_ptr(),
            Self::Shared(lease) => lease.address(),
        }
    }

    /// Whether what has been read from it so far can be trusted.
    pub fn verify(&self) -> Result<()> {
        if let Self::Shared(lease) = self { lease.verify() } else { Ok(()) }
    }

    pub fn slice(&self, range: Range<usize>) -> Self {
        match self {
            Self::Host(bytes) => Self::Host(bytes.slice(range)),
            Self::Shared(lease) => Self::Shared(lease.slice(range)),
        }
    }

    /// The bytes in our own memory. Only shared memory is copied, so [`Self::verify`] it afterwards.
    pub fn to_bytes(&self) -> Bytes {
        match self {
            Self::Host(bytes) => bytes.clone(),
            Self::Shared(_) => self.aligned_copy(),
        }
    }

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

/// Builds a buffer. If it stays within its capacity, it is aligned for every element type.
pub struct BufferMut {
    bytes: Vec<u8>,
    padding: usize,
}

impl BufferMut {
    const ALIGNMENT: usize = 16;

    pub fn with_capacity(byte_size: usize) -> Self {
        Self::aligned(Vec::with_capacity(byte_size + Self::ALIGNMENT))
    }

    /// For a size that another process claims.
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

    /// Makes room for so many more bytes.
    pub fn reserve(&mut self, byte_size: usize) {
        self.bytes.reserve_exact(byte_size);
    }

    pub fn append(&mut self, buffer: &Buffer) {
        match buffer {
            Buffer::Host(bytes) => self.extend_from_slice(bytes),
            Buffer::Shared(lease) => lease.append_to(&mut self.bytes),
        }
    }

    pub fn freeze(self) -> Bytes {
        let mut bytes = Bytes::from(self.bytes);
        bytes.advance(self.padding);
        bytes
    }
}
