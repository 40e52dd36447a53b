//! What an instance does about its GPU between two steps: it resizes its KV memory, or ends all of
//! its requests after a fault.

use despina_placement::{GpuLease, InstanceHealth};
use despina_tensor::{Error, Result};

use super::EngineCore;

/// KV memory grows only while no sequence runs, or once sequences hold this share of it. Otherwise
/// it would not be worth computing them again.
const CROWDED_KV_USAGE: f64 = 0.5;

impl EngineCore {
    pub fn gpu_lease(&self) -> Option<&GpuLease> {
        self.gpu_memory.as_ref().map(|memory| &memory.lease)
    }

    pub fn health(&self) -> InstanceHealth {
        self.gpu_lease().map(|lease| lease.health().clone()).unwrap_or_default()
    }

    /// Fails if the instance can compute nothing more. The model is not ready from then on.
    pub(super) fn check_device(&self) -> Result<()> {
        let Some(lease) = self.gpu_lease() else { return Ok(()) };
        match self.engine.failure() {
            Some(cause) => Err(lease.report_failure(cause)),
            None => lease.health().failure().cloned().map_or(Ok(()), Err),
        }
    }

    /// Follows a change in the instance's share of its GPU. The running sequences are pre-empted for
    /// that, which changes none of their tokens.
    pub(super) fn resize_kv_memory(&mut self) -> Result<()> {
        let Some(memory) = &mut self.gpu_memory else { return Ok(()) };
        let wants_more =
            self.scheduler.running.is_empty() || self.engine.kv_usage() > CROWDED_KV_USAGE;
        if !(memory.lease.must_shrink() || (memory.lease.may_grow() && wants_more)) {
            return Ok(());
        }
        let old_bytes = memory.byte_size();
        let resized = memory.resize(&mut *self.engine, |engine| {
            self.scheduler.preempt_all(engine);
            if let Some(log) = &self.kv_events {
                log.clear(self.number);
            }
        });
        resized.map_err(|error| memory.lease.report_failure(&error.context(memory.lease.gpu())))?;
        self.scheduler.set_kv_slots(memory.slots());
        if memory.byte_size() != old_bytes {
            tracing::info!(
                "model '{}' now has {} MiB of KV memory on {}",
                memory.model,
                memory.byte_size().div_ceil(1 << 20),
                memory.lease.gpu()
            );
        }
        self.publish_kv_events();
        Ok(())
    }

    /// Ends every request with the device's `failure`, and frees the engine.
    pub fn shut_down(mut self, failure: &Error) {
        if let Some(memory) = &self.gpu_memory {
            tracing::error!("model '{}' is not ready: {failure}", memory.model);
        }
        if let Some(log) = &self.kv_events {
            log.clear(self.number);
        }
        self.metrics.lock().clear_gauges();
        for active in std::mem::take(&mut self.active).into_values() {
            drop(active.permit);
            active.reply.finish(Err(failure.clone()));
        }
        for waiting in self.waiting.drain() {
            waiting.fail(failure.clone());
        }
    }
}
