//! One instance's hold on a GPU's memory.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use despina_core::backend::StartContext;
use despina_cuda::Gpu;
use despina_tensor::{Error, Result};

use crate::{
    health::InstanceHealth,
    shared_gpu::{self, Account, ResizeSignals, SharedGpu},
    shares::MemoryDemand,
};

/// The right of one instance to its part of a GPU. It must be dropped after the instance's engine,
/// since the other instances then divide the memory that is free.
pub struct GpuLease {
    gpu: Gpu,
    shared: Arc<SharedGpu>,
    signals: Arc<ResizeSignals>,
    guaranteed_kv_bytes: usize,
    health: InstanceHealth,
}

impl GpuLease {
    /// Makes room on a GPU for `count` instances, which may take a while.
    pub(crate) fn reserve(
        gpu: &Gpu,
        context: &StartContext<'_>,
        demand: &MemoryDemand,
        count: usize,
    ) -> Result<Vec<Self>> {
        let shared = SharedGpu::get(gpu.ordinal());
        let (signals, bounds) = shared.reserve(gpu, context, demand, count)?;
        let lease = |signals| Self {
            gpu: gpu.clone(),
            shared: Arc::clone(&shared),
            signals,
            guaranteed_kv_bytes: bounds.guaranteed_bytes,
            health: InstanceHealth::on(Arc::clone(&shared)),
        };
        Ok(signals.into_iter().map(lease).collect())
    }

    pub fn gpu(&self) -> &Gpu {
        &self.gpu
    }

    pub fn health(&self) -> &InstanceHealth {
        &self.health
    }

    /// Returns the KV memory with which the instance is to load. It is never asked to have less.
    pub fn guaranteed_kv_bytes(&self) -> usize {
        self.guaranteed_kv_bytes
    }

    /// Says that the instance has allocated all that was reserved for it.
    pub(crate) fn finish_load(&self) {
        let mut accounts = self.shared.accounts.lock();
        self.account(&mut accounts).reserved_bytes = 0;
        self.shared.divide_memory(&self.gpu, &mut accounts);
    }

    /// Sets the function that is called when the instance should resize, or when its GPU has failed.
    /// The function must not wait.
    pub fn set_waker(&self, wake: impl Fn() + Send + 'static) {
        // A signal may have come before there was anybody to wake.
        wake();
        self.account(&mut self.shared.accounts.lock()).wake = Some(Box::new(wake));
    }

    /// Returns whether a load is waiting for part of the instance's KV memory.
    pub fn must_shrink(&self) -> bool {
        self.signals.must_shrink.load(Relaxed)
    }

    /// Returns whether there is more KV memory for the instance.
    pub fn may_grow(&self) -> bool {
        self.signals.may_grow.load(Relaxed)
    }

    /// Calls `resize` with the KV memory that the instance should have, unless it has that already.
    /// `resize` returns how much it has afterwards.
    pub fn resize_kv(&self, resize: impl FnOnce(usize) -> Result<usize>) -> Result<()> {
        let mut accounts = self.shared.accounts.lock();
        let free_bytes = shared_gpu::unreserved_bytes(&accounts, &self.gpu.memory()?);
        let account = self.account(&mut accounts);
        let byte_size = account.target_kv_bytes.min(account.kv_bytes + free_bytes);
        if byte_size != account.kv_bytes {
            account.kv_bytes = resize(byte_size)?;
        }
        account.target_kv_bytes = account.kv_bytes;
        self.shared.signal(&accounts);
        Ok(())
    }

    /// Records that the instance can compute nothing more, and returns the error for its callers.
    /// `cause` must name the GPU.
    pub fn report_failure(&self, cause: &Error) -> Error {
        self.shared.check_context(&self.gpu, cause);
        let advice = "load the model again, or restart the server";
        self.health.fail(shared_gpu::failure_of(cause, advice))
    }

    fn account<'a>(&self, accounts: &'a mut [Account]) -> &'a mut Account {
        let is_ours = |account: &&mut Account| Arc::ptr_eq(&account.signals, &self.signals);
        accounts.iter_mut().find(is_ours).expect("an account lasts as long as its lease")
    }
}

impl Drop for GpuLease {
    fn drop(&mut self) {
        let mut accounts = self.shared.accounts.lock();
        accounts.retain(|account| !Arc::ptr_eq(&account.signals, &self.signals));
        self.shared.divide_memory(&self.gpu, &mut accounts);
    }
}
