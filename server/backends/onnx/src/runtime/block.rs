//! A raw allocation with the alignment and the padding that ONNX Runtime's kernels expect.

use std::{
    alloc::{self, GlobalAlloc, Layout, System},
    ptr::NonNull,
};

/// The alignment of a block's data, which suits the widest vector instructions.
///
/// A block also has this much padding on each side of its data. The allocator keeps its header in
/// front, and the quantised kernels read a few bytes past the end.
pub const ALIGNMENT: usize = 64;
/// A block of this size or more comes from the system's allocator, as ONNX Runtime's own do, and not
/// from the program's global allocator. The system's allocator unmaps a large block
/// at once, and gives the others back when a model is unloaded.
const MIN_SYSTEM_BYTES: usize = 64 << 10;

/// Uninitialised bytes, which are freed on drop.
pub struct AlignedBlock {
    start: NonNull<u8>,
    layout: Layout,
}

// SAFETY: a block owns its memory, which any thread may free.
unsafe impl Send for AlignedBlock {}

impl AlignedBlock {
    /// Allocates a block, or returns `None` if there is not enough memory.
    pub fn new(capacity: usize) -> Option<Self> {
        let padded_size = capacity.checked_add(2 * ALIGNMENT)?;
        let layout = Layout::from_size_align(padded_size, ALIGNMENT).ok()?;
        // SAFETY: the size is not zero.
        let start = unsafe {
            if layout.size() < MIN_SYSTEM_BYTES {
                alloc::alloc(layout)
            } else {
                System.alloc(layout)
            }
        };
        Some(Self { start: NonNull::new(start)?, layout })
    }

    /// Returns the size of the data, without the padding.
    pub fn capacity(&self) -> usize {
        self.layout.size() - 2 * ALIGNMENT
    }

    /// Returns a pointer that is valid for [`Self::capacity`] bytes, and for [`ALIGNMENT`] more on
    /// either side.
    pub fn data(&self) -> *mut u8 {
        self.start.as_ptr().wrapping_add(ALIGNMENT)
    }
}

impl Drop for AlignedBlock {
    fn drop(&mut self) {
        // SAFETY: `new` got this memory from the same allocator, with this layout.
        unsafe {
            if self.layout.size() < MIN_SYSTEM_BYTES {
                alloc::dealloc(self.start.as_ptr(), self.layout);
            } else {
                System.dealloc(self.start.as_ptr(), self.layout);
            }
        }
    }
}
