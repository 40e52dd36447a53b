//! The binary's allocator. A request makes dozens of small allocations, which cost less in mimalloc
//! than in the system's, and may make a few so large that their page faults cost more than the rest.

use despina_base::threads;
use std::{
    alloc::{GlobalAlloc, Layout},
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    thread,
    time::Duration,
};

use mimalloc::MiMalloc;

/// From about here on, mimalloc maps each allocation afresh.
const LARGE_BYTES: usize = 30 << 20;
const HUGE_PAGE_BYTES: usize = 2 << 20;

pub struct Allocator;

// SAFETY: mimalloc does all the allocating, and advice changes no byte.
unsafe impl GlobalAlloc for Allocator {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise is the same.
        advised(unsafe { MiMalloc.alloc(layout) }, layout.size())
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above.
        advised(unsafe { MiMalloc.alloc_zeroed(layout) }, layout.size())
    }

    #[inline]
    unsafe fn realloc(&self, old: *mut u8, layout: Layout, byte_size: usize) -> *mut u8 {
        // SAFETY: as above.
        advised(unsafe { MiMalloc.realloc(old, layout, byte_size) }, byte_size)
    }

    #[inline]
    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { MiMalloc.dealloc(memory, layout) }
    }
}

/// The start stays in small pages, or a client could claim a size, send one byte and cost us megabytes.
#[inline]
fn advised(memory: *mut u8, byte_size: usize) -> *mut u8 {
    #[cfg(target_os = "linux")]
    if byte_size >= LARGE_BYTES && !memory.is_null() {
        let start = (memory.addr() + HUGE_PAGE_BYTES / 2).next_multiple_of(HUGE_PAGE_BYTES);
        let length = (memory.addr() + byte_size - start) / HUGE_PAGE_BYTES * HUGE_PAGE_BYTES;
        // SAFETY: the range lies inside the allocation, and the advice changes no byte.
        unsafe { libc::madvise(memory.with_addr(start).cast(), length, libc::MADV_HUGEPAGE) };
    }
    memory
}

/// To keep its heap in small pages, mimalloc forbids huge ones to the whole process and its children.
/// Weights and large tensors need them, so this narrows the ban to the heap's first gibibyte.
pub fn allow_huge_pages() {
    #[cfg(target_os = "linux")]
    {
        let heap = std::ptr::from_ref(&*std::hint::black_box(Box::new(0u8))).addr();
        let start = heap / HUGE_PAGE_BYTES * HUGE_PAGE_BYTES;
        // SAFETY: neither call changes a byte, and the first passes over what is not mapped.
        unsafe {
            libc::madvise(start as *mut _, 1 << 30, libc::MADV_NOHUGEPAGE);
            libc::prctl(libc::PR_SET_THP_DISABLE, 0usize, 0usize, 0usize, 0usize);
        }
    }
}

/// Libraries such as ONNX Runtime allocate from glibc, which has up to eight heaps for each core. Left to
/// itself, it comes to keep up to 64 MiB of freed memory at the end of each, where `malloc_trim` does not
/// reach. A reloaded model's threads get other heaps, so the process would grow with its reloads.
pub fn limit_what_glibc_keeps() {
    #[cfg(target_env = "gnu")]
    {
        let tunables = std::env::var("GLIBC_TUNABLES").unwrap_or_default();
        // Setting the first stops the second from rising, so that one is given its highest value.
        for (parameter, name, bytes) in [
            (libc::M_TRIM_THRESHOLD, "trim_threshold", 1 << 20),
            (libc::M_MMAP_THRESHOLD, "mmap_threshold", 32 << 20),
            // A small block in a fast bin parts free memory from a heap's end. `malloc_trim` joins the
            // two, and then returns neither.
            (libc::M_MXFAST, "mxfast", 0),
        ] {
            let variable = format!("MALLOC_{}_", name.to_uppercase());
            if !tunables.contains(name) && std::env::var_os(variable).is_none() {
                // SAFETY: it takes no pointer, and no other thread has been started.
                unsafe { libc::mallopt(parameter, bytes) };
            }
        }
    }
}

/// mimalloc gives freed memory back only in the course of later work, of which an idle server has none.
pub fn return_memory_soon() {
    static ASKED: AtomicUsize = AtomicUsize::new(0);
    let collect = || {
        let mut asked = ASKED.load(Relaxed);
        loop {
            // The last of a model's threads are still ending.
            thread::sleep(Duration::from_millis(200));
            mimalloc::collect(true);
            match ASKED.compare_exchange(asked, 0, Relaxed, Relaxed) {
                Ok(_) => return,
                Err(more) => asked = more,
            }
        }
    };
    if ASKED.fetch_add(1, Relaxed) == 0 && threads::spawn("collect", collect).is_err() {
        ASKED.store(0, Relaxed);
    }
}
