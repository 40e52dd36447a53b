//! Survives the SIGBUS that comes from touching pages which a client has truncated away.
//!
//! The handler marks the mapping as poisoned and puts private zeroed pages in its place, so the
//! instruction that faulted, which may be deep inside an engine, runs again and succeeds. Its
//! request then fails when it checks its lease.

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

/// A fixed table of atomics, because a signal handler may neither lock nor allocate.
static SLOTS: [Slot; MAX_REGIONS] = [const { Slot::new() }; MAX_REGIONS];
static EARLIER_ACTION: OnceLock<libc::sigaction> = OnceLock::new();

struct Slot {
    claimed: AtomicBool,
    poisoned: AtomicBool,
    /// Odd while `start` and `byte_size` change, so that they are only read as a pair.
    revision: AtomicUsize,
    start: AtomicUsize,
    byte_size: AtomicUsize,
}

impl Slot {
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

    /// A slot that is changing has no lease, and so cannot be the one that faulted.
    fn range_around(&self, address: usize) -> Option<(usize, usize)> {
        let revision = self.revision.load(SeqCst);
        let (start, byte_size) = (self.start.load(SeqCst), self.byte_size.load(SeqCst));
        let steady = revision.is_multiple_of(2) && revision == self.revision.load(SeqCst);
        (steady && address.wrapping_sub(start) < byte_size).then_some((start, byte_size))
    }
}

/// One mapping's place in the handler's table.
pub struct Guard(&'static Slot);

impl Guard {
    pub fn claim() -> Result<Self> {
        EARLIER_ACTION.get_or_init(install_handler);
        let slot = SLOTS.iter().find(|slot| !slot.claimed.swap(true, SeqCst)).ok_or_else(|| {
            Error::unavailable(format!(
                "the limit of {MAX_REGIONS} regions is reached; unregister some"
            ))
        })?;
        slot.poisoned.store(false, SeqCst);
        Ok(Self(slot))
    }

    /// Names the pages that the handler may replace.
    ///
    /// # Safety
    /// The caller must have them mapped until it drops the guard, and rely on nothing that they hold.
    pub unsafe fn cover(&self, start: usize, byte_size: usize) {
        self.0.set_range(start, byte_size);
    }

    pub fn is_poisoned(&self) -> bool {
        self.0.poisoned.load(SeqCst)
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        self.0.set_range(0, 0);
        self.0.claimed.store(false, SeqCst);
    }
}

fn install_handler() -> libc::sigaction {
    // SAFETY: all zeros is a valid `sigaction`, and `on_sigbus` has the signature that SA_SIGINFO
    // calls for and makes only system calls and atomic accesses.
    unsafe {
        let (mut ours, mut earlier): (libc::sigaction, libc::sigaction) = mem::zeroed();
        ours.sa_sigaction = on_sigbus as *const () as usize;
        ours.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
        libc::sigaction(libc::SIGBUS, &ours, &mut earlier);
        earlier
    }
}

extern "C" fn on_sigbus(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    // SAFETY: the kernel passes a valid `siginfo_t` to a handler installed with SA_SIGINFO.
    let details = unsafe { &*info };
    // A signal that a process has sent carries no address, and no instruction will raise it again.
    let is_fault = (libc::BUS_ADRALN..=libc::BUS_OBJERR).contains(&details.si_code);
    // SAFETY: the field can be read whatever the signal's origin.
    let address = unsafe { details.si_addr() }.addr();
    for slot in SLOTS.iter().filter(|_| is_fault) {
        if let Some((start, byte_size)) = slot.range_around(address) {
            slot.poisoned.store(true, SeqCst);
            let pages = ptr::with_exposed_provenance_mut(start);
            let access = libc::PROT_READ | libc::PROT_WRITE;
            let flags = libc::MAP_FIXED | libc::MAP_PRIVATE | libc::MAP_ANON | libc::MAP_NORESERVE;
            // SAFETY: the thread that faulted holds a lease, so these pages are still the
            // mapping's own, and nothing relies on what they hold.
            if unsafe { libc::mmap(pages, byte_size, access, flags, -1, 0) } != libc::MAP_FAILED {
                return;
            }
        }
    }
    // SAFETY: these are the arguments that the kernel passed.
    unsafe { pass_on(signal, info, context, is_fault) };
}

/// Does what would have happened without our handler. If the process lives on, so does the handler.
///
/// # Safety
/// The first three must be the arguments of a running signal handler.
unsafe fn pass_on(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void, is_fault: bool) {
    type Plain = extern "C" fn(c_int);
    type Detailed = extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void);
    let earlier = EARLIER_ACTION.get();
    let is_detailed = earlier.is_some_and(|action| action.sa_flags & libc::SA_SIGINFO != 0);
    // SAFETY: the calls are async-signal-safe, and the action came from the kernel, so its flags
    // tell its handler's signature.
    unsafe {
        match earlier.map_or(libc::SIG_DFL, |action| action.sa_sigaction) {
            libc::SIG_IGN if !is_fault => {}
            libc::SIG_DFL | libc::SIG_IGN => {
                // It is blocked for now, and ends the process as soon as this handler returns.
                libc::signal(signal, libc::SIG_DFL);
                libc::raise(signal);
                return;
            }
            handler if is_detailed => {
                mem::transmute::<usize, Detailed>(handler)(signal, info, context)
            }
            handler => mem::transmute::<usize, Plain>(handler)(signal),
        }
    }
    // Rust's own handler restores the default action, and counts on the fault to come again.
    if !is_fault {
        install_handler();
    }
}
