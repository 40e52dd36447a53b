//! The limit on the memory that all requests hold together, from their first byte until a model's
//! queue has them. `--max-incoming-bytes` sets it.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use despina_tensor::{Error, Result};

use crate::MeteredBody;

/// Requests of up to this size have a limit of their own, so that large ones cannot keep them out.
pub(crate) const SMALL_BYTES: usize = 64 << 10;
const MAX_BYTES_OF_SMALL_REQUESTS: usize = 256 << 20;

/// The memory that requests may hold while they arrive and are decoded. All ports share one budget.
pub struct IncomingBudget {
    /// How long a client may take to send each further 16 KiB of a body.
    pub client_timeout: Duration,
    large: SizeClass,
    small: SizeClass,
}

/// The bytes that requests of one size class hold, and their limit.
struct SizeClass {
    max_bytes: usize,
    bytes: AtomicUsize,
}

/// One request's memory, which counts against the [`IncomingBudget`] until this is dropped.
pub struct Charge {
    budget: Arc<IncomingBudget>,
    byte_size: usize,
}

impl IncomingBudget {
    pub fn new(max_bytes: usize, client_timeout: Duration) -> Arc<Self> {
        let size_class = |max_bytes| SizeClass { max_bytes, bytes: AtomicUsize::new(0) };
        Arc::new(Self {
            client_timeout,
            large: size_class(max_bytes),
            small: size_class(MAX_BYTES_OF_SMALL_REQUESTS),
        })
    }

    /// Wraps a body, so that it counts against this budget as it arrives.
    pub fn meter<B>(self: &Arc<Self>, body: B) -> MeteredBody<B> {
        MeteredBody::new(body, self.charge())
    }

    /// Returns a charge of no bytes, which the caller can then resize.
    pub fn charge(self: &Arc<Self>) -> Charge {
        Charge { budget: Arc::clone(self), byte_size: 0 }
    }

    /// Returns whether large requests hold more than half of their limit. A stream should then stop
    /// reading ahead, and leave further requests with its client.
    pub fn is_half_full(&self) -> bool {
        self.large.bytes.load(Relaxed) > self.large.max_bytes / 2
    }

    fn size_class(&self, byte_size: usize) -> &SizeClass {
        if byte_size > SMALL_BYTES { &self.large } else { &self.small }
    }
}

impl Charge {
    pub fn budget(&self) -> &IncomingBudget {
        &self.budget
    }

    pub fn byte_size(&self) -> usize {
        self.byte_size
    }

    /// Sets the charge's size. If the budget is then exceeded, the whole charge is released and an
    /// error is returned. A charge that is alone in the budget may have any size.
    pub fn resize(&mut self, byte_size: usize) -> Result<()> {
        self.force(byte_size);
        let size_class = self.budget.size_class(byte_size);
        let limit = size_class.max_bytes;
        if byte_size == 0 || size_class.bytes.load(Relaxed) <= limit.max(byte_size) {
            return Ok(());
        }
        self.release();
        let advice = if byte_size > SMALL_BYTES { ", or raise --max-incoming-bytes" } else { "" };
        Err(Error::unavailable(format!(
            "other requests that no model has yet hold {limit} bytes; try again later{advice}"
        )))
    }

    /// Sets the charge's size whatever the limit, for memory that it is too late to refuse.
    pub fn force(&mut self, byte_size: usize) {
        if byte_size > 0 {
            self.budget.size_class(byte_size).bytes.fetch_add(byte_size, Relaxed);
        }
        if self.byte_size > 0 {
            self.budget.size_class(self.byte_size).bytes.fetch_sub(self.byte_size, Relaxed);
        }
        self.byte_size = byte_size;
    }

    pub fn release(&mut self) {
        self.force(0);
    }

    /// Moves this charge's bytes to a new charge, and leaves this one empty.
    pub fn take(&mut self) -> Self {
        Self { budget: Arc::clone(&self.budget), byte_size: std::mem::take(&mut self.byte_size) }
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
        let budget = IncomingBudget::new(1 << 20, Duration::MAX);
        let mut lone = budget.charge();
        lone.resize(5 << 20).unwrap();
        assert!(budget.charge().resize(SMALL_BYTES + 1).is_err());
        budget.charge().resize(SMALL_BYTES).unwrap();
        drop(lone);
        budget.charge().resize(SMALL_BYTES + 1).unwrap();
    }
}
