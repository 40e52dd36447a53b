//! Memory in the form that ONNX Runtime's kernels expect.

use std::{
    alloc::{self, GlobalAlloc, Layout, System},
    ptr::NonNull,
};

/// For the widest vector instructions. It is also the room in front of a block's data, and behind it,
/// where the quantised kernels read a few bytes too many.
pub const ALIGNMENT: usize = 64;
/// From here on, blocks come from the system's allocator, as ONNX Runtime's own do. It gives a large
/// one back at once, and the others when a model is unloaded.
const MIN_SYSTEM_BYTES: usize = 64 << 10;

/// Uninitialised bytes, which are freed when this is dropped.
pub struct Block {
    start: NonNull<u8>,
    layout: Layout,
}

// SAFETY: it owns its memory, which any thread may free.
unsafe impl Send for Block {}

impl Block {
    /// `None` if there is not that much memory.
    pub fn new(capacity: usize) -> Option<Self> {
        let layout =
            Layout::from_size_align(capacity.checked_add(2 * ALIGNMENT)?, ALIGNMENT).ok()?;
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

    pub fn capacity(&self) -> usize {
        self.layout.size() - 2 * ALIGNMENT
    }

    /// Valid for [`Self::capacity`] bytes, and for [`ALIGNMENT`] more on either side.
    pub fn data(&self) -> *mut u8 {
        self.start.as_ptr().wrapping_add(ALIGNMENT)
    }
}

impl Drop for Block {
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
