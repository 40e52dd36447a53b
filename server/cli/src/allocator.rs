//! The binary's allocator, which is mimalloc with huge pages for the largest allocations.
//!
//! A request makes dozens of small allocations, which cost less in mimalloc than in the system's
//! allocator. It may also make a few so large that their page faults cost more than all the rest.

use std::{
    alloc::{GlobalAlloc, Layout},
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    thread,
    time::Duration,
};

use despina_base::threads;
use mimalloc::MiMalloc;

/// From about this size on, mimalloc maps each allocation afresh.
const LARGE_BYTES: usize = 30 << 20;
const HUGE_PAGE_BYTES: usize = 2 << 20;

/// The global allocator of the `despina` binary.
pub struct Allocator;

// SAFETY: mimalloc does all the allocating, and advice changes no byte.
unsafe impl GlobalAlloc for Allocator {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller upholds `GlobalAlloc`'s contract, which is also mimalloc's.
        advise_huge_pages(unsafe { MiMalloc.alloc(layout) }, layout.size())
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller upholds `GlobalAlloc`'s contract, which is also mimalloc's.
        advise_huge_pages(unsafe { MiMalloc.alloc_zeroed(layout) }, layout.size())
    }

    #[inline]
    unsafe fn realloc(&self, old: *mut u8, layout: Layout, byte_size: usize) -> *mut u8 {
        // SAFETY: the caller upholds `GlobalAlloc`'s contract, which is also mimalloc's.
        advise_huge_pages(unsafe { MiMalloc.realloc(old, layout, byte_size) }, byte_size)
    }

    #[inline]
    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        // SAFETY: the caller upholds `GlobalAlloc`'s contract, which is also mimalloc's.
        unsafe { MiMalloc.dealloc(memory, layout) }
    }
}

/// Asks the kernel to back a large allocation with huge pages, and returns `memory`.
///
/// The allocation's start stays in small pages. Otherwise a client could declare a large body, send
/// one byte of it, and cost the server megabytes.
#[inline]
fn advise_huge_pages(memory: *mut u8, byte_size: usize) -> *mut u8 {
    #[cfg(target_os = "linux")]
    if byte_size >= LARGE_BYTES && !memory.is_null() {
        let start = (memory.addr() + HUGE_PAGE_BYTES / 2).next_multiple_of(HUGE_PAGE_BYTES);
        let length = (memory.addr() + byte_size - start) / HUGE_PAGE_BYTES * HUGE_PAGE_BYTES;
        // SAFETY: the range lies inside the allocation, and the advice changes no byte.
        unsafe { libc::madvise(memory.with_addr(start).cast(), length, libc::MADV_HUGEPAGE) };
    }
    memory
}

/// Lets the process use transparent huge pages.
///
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

/// Limits the freed memory that glibc's allocator keeps, except where the environment has tuned it.
///
/// Libraries such as ONNX Runtime allocate from glibc, which has up to eight heaps for each core. Left to
/// itself, it comes to keep up to 64 MiB of freed memory at the end of each, where `malloc_trim` does not
/// reach. A reloaded model's threads get other heaps, so the process would grow with its reloads.
pub fn limit_glibc_free_memory() {
    #[cfg(target_env = "gnu")]
    {
        let tunables = std::env::var("GLIBC_TUNABLES").unwrap_or_default();
        // Setting the trim threshold stops the mmap threshold from rising by itself, so the mmap
        // threshold is set to its highest value.
        for (parameter, name, bytes) in [
            (libc::M_TRIM_THRESHOLD, "trim_threshold", 1 << 20),
            (libc::M_MMAP_THRESHOLD, "mmap_threshold", 32 << 20),
            // A small block in a fast bin can separate free memory from a heap's end. `malloc_trim`
            // joins the two, and then returns neither to the system. So fast bins are turned off.
            (libc::M_MXFAST, "mxfast", 0),
        ] {
            let variable = format!("MALLOC_{}_", name.to_uppercase());
            if !tunables.contains(name) && std::env::var_os(variable).is_none() {
                // SAFETY: `mallopt` takes no pointer, and no other thread has been started.
                unsafe { libc::mallopt(parameter, bytes) };
            }
        }
    }
}

/// Has a background thread return freed memory to the system in a moment.
///
/// Left to itself, mimalloc returns memory only in the course of later work, of which an idle server has none.
pub fn return_memory_soon() {
    // This counts the calls since the collecting thread started, and is 0 when there is no such thread.
    static REQUESTS: AtomicUsize = AtomicUsize::new(0);
    let collect = || {
        let mut served = REQUESTS.load(Relaxed);
        loop {
            // An unloaded model's last threads are still ending, and still hold memory.
            thread::sleep(Duration::from_millis(200));
            mimalloc::collect(true);
            // A call that came meanwhile gets another round.
            match REQUESTS.compare_exchange(served, 0, Relaxed, Relaxed) {
                Ok(_) => return,
                Err(more) => served = more,
            }
        }
    };
    if REQUESTS.fetch_add(1, Relaxed) == 0 && threads::spawn("collect", collect).is_err() {
        REQUESTS.store(0, Relaxed);
    }
}
