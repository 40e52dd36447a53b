//! Decides whether a model's weights fit in the memory that the process may have.
//!
//! The kernel kills a process that goes over its cgroup's limit, with every model in it. So weights
//! are counted before they are read.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use despina_base::memory::{machine_bytes, resident_bytes};
use despina_tensor::{Error, Result};

/// The sum of all of the process's reservations.
static RESERVED_BYTES: AtomicUsize = AtomicUsize::new(0);

/// The host memory that one model's weights take, from before they are read until this is dropped.
pub struct MemoryReservation {
    byte_size: usize,
}

impl MemoryReservation {
    /// Reserves `byte_size` bytes, or says how many are needed and how many there are.
    pub fn new(byte_size: usize) -> Result<Self> {
        let limit = machine_bytes();
        check_within(byte_size, 0, limit)?;
        let reserved_by_others = RESERVED_BYTES.fetch_add(byte_size, Relaxed);
        let reservation = Self { byte_size };
        // Weights that are still loading are reserved, but are not yet resident.
        let used = reserved_by_others.max(resident_bytes());
        check_within(byte_size, used, limit)?;
        Ok(reservation)
    }
}

impl Drop for MemoryReservation {
    fn drop(&mut self) {
        RESERVED_BYTES.fetch_sub(self.byte_size, Relaxed);
    }
}

/// Refuses weights that would not fit even if nothing else were loaded.
pub fn check_weights_fit(byte_size: usize) -> Result<()> {
    check_within(byte_size, 0, machine_bytes())
}

fn check_within(byte_size: usize, used: usize, limit: usize) -> Result<()> {
    if used.saturating_add(byte_size) <= limit {
        return Ok(());
    }
    let finding = format!(
        "the model needs {} MiB of memory, and the limit of the machine or the cgroup is {} MiB",
        byte_size.div_ceil(1 << 20),
        limit >> 20
    );
    Err(match used {
        0 => Error::invalid(format!("{finding}; raise it, or use smaller or quantised weights")),
        _ => Error::unavailable(format!(
            "{finding}, of which {} are in use; raise it, or first unload a model",
            used >> 20
        )),
    })
}
