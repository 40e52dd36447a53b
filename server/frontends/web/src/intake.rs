//! The limit on what requests hold together, from their first byte until a model has them.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use despina_tensor::{Error, Result};

use crate::Metered;

/// Requests of up to this size have a limit of their own, so that large ones cannot keep them out.
pub(crate) const SMALL_BYTES: usize = 64 << 10;
const MAX_BYTES_OF_SMALL_REQUESTS: usize = 256 << 20;

pub struct Intake {
    /// How long a client has for each step of sending.
    pub patience: Duration,
    large: Pool,
    small: Pool,
}

struct Pool {
    max_bytes: usize,
    bytes: AtomicUsize,
}

/// Memory that counts against the [`Intake`] until this is dropped.
pub struct Charge {
    intake: Arc<Intake>,
    byte_size: usize,
}

impl Intake {
    pub fn new(max_bytes: usize, patience: Duration) -> Arc<Self> {
        let pool = |max_bytes| Pool { max_bytes, bytes: AtomicUsize::new(0) };
        Arc::new(Self {
            patience,
            large: pool(max_bytes),
            small: pool(MAX_BYTES_OF_SMALL_REQUESTS),
        })
    }

    pub fn meter<B>(self: &Arc<Self>, body: B) -> Metered<B> {
        Metered::new(body, self.charge())
    }

    /// Gives a charge of no bytes.
    pub fn charge(self: &Arc<Self>) -> Charge {
        Charge { intake: Arc::clone(self), byte_size: 0 }
    }

    /// Whoever could as well leave bytes with its client should do so from here on.
    pub fn is_half_full(&self) -> bool {
        self.large.bytes.load(Relaxed) > self.large.max_bytes / 2
    }

    fn pool(&self, byte_size: usize) -> &Pool {
        if byte_size > SMALL_BYTES { &self.large } else { &self.small }
    }
}

impl Charge {
    pub fn intake(&self) -> &Intake {
        &self.intake
    }

    pub fn byte_size(&self) -> usize {
        self.byte_size
    }

    /// Fails, and releases what it had, if that passes the limit. A lone charge may have any size.
    pub fn resize(&mut self, byte_size: usize) -> Result<()> {
        self.force(byte_size);
        let pool = self.intake.pool(byte_size);
        let limit = pool.max_bytes;
        if byte_size == 0 || pool.bytes.load(Relaxed) <= limit.max(byte_size) {
            return Ok(());
        }
        self.release();
        let advice = if byte_size > SMALL_BYTES { ", or raise --max-incoming-bytes" } else { "" };
        Err(Error::unavailable(format!(
            "other requests that no model has yet hold {limit} bytes; try again later{advice}"
        )))
    }

    /// [`Self::resize`] for memory that it is too late to refuse.
    pub fn force(&mut self, byte_size: usize) {
        if byte_size > 0 {
            self.intake.pool(byte_size).bytes.fetch_add(byte_size, Relaxed);
        }
        if self.byte_size > 0 {
            self.intake.pool(self.byte_size).bytes.fetch_sub(self.byte_size, Relaxed);
        }
        self.byte_size = byte_size;
    }

    pub fn release(&mut self) {
        self.force(0);
    }

    /// Moves its bytes to a new charge.
    pub fn take(&mut self) -> Self {
        Self { intake: Arc::clone(&self.intake), byte_size: std::mem::take(&mut self.byte_size) }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.release();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lone_charge_may_pass_the_limit_and_keeps_out_only_large_ones() {
        let intake = Intake::new(1 << 20, Duration::MAX);
        let mut lone = intake.charge();
        lone.resize(5 << 20).unwrap();
        assert!(intake.charge().resize(SMALL_BYTES + 1).is_err());
        intake.charge().resize(SMALL_BYTES).unwrap();
        drop(lone);
        intake.charge().resize(SMALL_BYTES + 1).unwrap();
    }
}
