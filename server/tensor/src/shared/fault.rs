//! Keeps the process alive through the SIGBUS that comes from touching pages which a client has
//! truncated away.
//!
//! The handler marks the mapping as poisoned and puts private zeroed pages in its place. The
//! instruction that faulted, which may be deep inside an engine, then runs again and succeeds. Its
//! request fails afterwards, when it verifies its lease.

use std::{
    ffi::{c_int, c_void},
    mem, ptr,
    sync::{
        OnceLock,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
};

use crate::{Error, Result};

const MAX_REGIONS: usize = 4096;

/// The mappings that the handler protects. It is a fixed table of atomics, because a signal handler
/// may neither lock nor allocate.
static GUARDED_RANGES: [GuardedRange; MAX_REGIONS] = [const { GuardedRange::new() }; MAX_REGIONS];
/// The action that SIGBUS had before our handler was installed.
static PREVIOUS_ACTION: OnceLock<libc::sigaction> = OnceLock::new();

/// One mapping's entry in the handler's table.
struct GuardedRange {
    /// Whether a [`SigbusGuard`] owns this entry.
    claimed: AtomicBool,
    /// Whether the handler has replaced the mapping's pages with zeros.
    poisoned: AtomicBool,
    /// A sequence lock. It is odd while `start` and `byte_size` change, so that a reader can tell
    /// whether the two belong together.
    revision: AtomicUsize,
    start: AtomicUsize,
    byte_size: AtomicUsize,
}

impl GuardedRange {
    const fn new() -> Self {
        Self {
            claimed: AtomicBool::new(false),
            poisoned: AtomicBool::new(false),
            revision: AtomicUsize::new(0),
            start: AtomicUsize::new(0),
            byte_size: AtomicUsize::new(0),
        }
    }

    fn set_range(&self, start: usize, byte_size: usize) {
        self.revision.fetch_add(1, SeqCst);
        self.start.store(start, SeqCst);
        self.byte_size.store(byte_size, SeqCst);
        self.revision.fetch_add(1, SeqCst);
    }

    /// Returns the range's start and size if it contains `address`. An entry that is changing has
    /// no lease, and so cannot be the one that faulted.
    fn range_containing(&self, address: usize) -> Option<(usize, usize)> {
        let revision = self.revision.load(SeqCst);
        let start = self.start.load(SeqCst);
        let byte_size = self.byte_size.load(SeqCst);
        let is_consistent = revision.is_multiple_of(2) && revision == self.revision.load(SeqCst);
        (is_consistent && address.wrapping_sub(start) < byte_size).then_some((start, byte_size))
    }
}

/// Protects one mapping from SIGBUS, by holding an entry in the handler's table until it is
/// dropped.
pub struct SigbusGuard(&'static GuardedRange);

impl SigbusGuard {
    /// Takes a free entry of the table. The first call installs the handler.
    pub fn claim() -> Result<Self> {
        PREVIOUS_ACTION.get_or_init(install_handler);
        let entry = GUARDED_RANGES
            .iter()
            .find(|entry| !entry.claimed.swap(true, SeqCst))
            .ok_or_else(|| {
                Error::unavailable(format!(
                    "the limit of {MAX_REGIONS} regions is reached; unregister some"
                ))
            })?;
        entry.poisoned.store(false, SeqCst);
        Ok(Self(entry))
    }

    /// Sets the pages that the handler may replace.
    ///
    /// # Safety
    /// The caller must keep the pages mapped until it drops the guard, and must not rely on
    /// anything that they hold.
    pub unsafe fn cover(&self, start: usize, byte_size: usize) {
        self.0.set_range(start, byte_size);
    }

    pub fn is_poisoned(&self) -> bool {
        self.0.poisoned.load(SeqCst)
    }
}

impl Drop for SigbusGuard {
    fn drop(&mut self) {
        self.0.set_range(0, 0);
        self.0.claimed.store(false, SeqCst);
    }
}

/// Installs [`on_sigbus`], and returns the action that it replaces.
fn install_handler() -> libc::sigaction {
    // SAFETY: all zeros is a valid `sigaction`, and `on_sigbus` has the signature that SA_SIGINFO
    // calls for and makes only system calls and atomic accesses.
    unsafe {
        let mut ours: libc::sigaction = mem::zeroed();
        let mut previous: libc::sigaction = mem::zeroed();
        ours.sa_sigaction = on_sigbus as *const () as usize;
        ours.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
        libc::sigaction(libc::SIGBUS, &ours, &mut previous);
        previous
    }
}

extern "C" fn on_sigbus(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    // SAFETY: the kernel passes a valid `siginfo_t` to a handler installed with SA_SIGINFO.
    let details = unsafe { &*info };
    // A signal that a process has sent carries no address, and no instruction will raise it again.
    let is_fault = (libc::BUS_ADRALN..=libc::BUS_OBJERR).contains(&details.si_code);
    // SAFETY: the field can be read whatever the signal's origin.
    let address = unsafe { details.si_addr() }.addr();
    // SAFETY: `is_fault` means that this thread has just faulted at that address.
    if is_fault && unsafe { replace_with_zeros(address) } {
        return;
    }
    // SAFETY: these are the arguments that the kernel passed.
    unsafe { call_previous_handler(signal, info, context, is_fault) };
}

/// Poisons the guarded mapping in which a fault happened, and maps zeros over it. Returns false if
/// no guarded mapping contains the address, or if the pages cannot be replaced.
///
/// # Safety
/// The calling thread must have just faulted at `address`.
unsafe fn replace_with_zeros(address: usize) -> bool {
    for entry in &GUARDED_RANGES {
        let Some((start, byte_size)) = entry.range_containing(address) else { continue };
        entry.poisoned.store(true, SeqCst);
        let pages = ptr::with_exposed_provenance_mut(start);
        let access = libc::PROT_READ | libc::PROT_WRITE;
        let flags = libc::MAP_FIXED | libc::MAP_PRIVATE | libc::MAP_ANON | libc::MAP_NORESERVE;
        // SAFETY: the thread that faulted holds a lease, so these pages are still the mapping's
        // own, and nothing relies on what they hold.
        if unsafe { libc::mmap(pages, byte_size, access, flags, -1, 0) } != libc::MAP_FAILED {
            return true;
        }
    }
    false
}

/// Does what would have happened without our handler. If the process survives that, our handler
/// stays installed.
///
/// # Safety
/// The first three arguments must be those of a running signal handler.
unsafe fn call_previous_handler(
    signal: c_int,
    info: *mut libc::siginfo_t,
    context: *mut c_void,
    is_fault: bool,
) {
    type PlainHandler = extern "C" fn(c_int);
    type SiginfoHandler = extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void);
    let previous = PREVIOUS_ACTION.get();
    let takes_siginfo = previous.is_some_and(|action| action.sa_flags & libc::SA_SIGINFO != 0);
    // SAFETY: the calls are async-signal-safe, and the action came from the kernel, so its flags
    // tell its handler's signature.
    unsafe {
        match previous.map_or(libc::SIG_DFL, |action| action.sa_sigaction) {
            libc::SIG_IGN if !is_fault => {}
            libc::SIG_DFL | libc::SIG_IGN => {
                // The signal is blocked for now, and ends the process as soon as this handler
                // returns.
                libc::signal(signal, libc::SIG_DFL);
                libc::raise(signal);
                return;
            }
            handler if takes_siginfo => {
                mem::transmute::<usize, SiginfoHandler>(handler)(signal, info, context)
            }
            handler => mem::transmute::<usize, PlainHandler>(handler)(signal),
        }
    }
    // Rust's own handler restores the default action, and counts on the fault to come again. A
    // signal that was sent does not come again, so our handler has to be put back.
    if !is_fault {
        install_handler();
    }
}
