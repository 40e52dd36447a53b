//! One GPU as all the models of the process share it: the accounts of its memory, and its fault.

use std::{
    collections::BTreeMap,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use despina_core::{
    Name,
    backend::{ModelLease, StartContext},
};
use despina_cuda::{Gpu, GpuMemory};
use despina_tensor::{Error, Result};
use parking_lot::{Condvar, Mutex};

use crate::shares::{self, KvBounds, MemoryDemand};

/// How long a model that does not fit waits for other loads, which may need less than they reserved.
const LOAD_WAIT: Duration = Duration::from_secs(600);
/// How long a load waits for unloaded models to finish their requests, and for others to shrink.
const RELEASE_WAIT: Duration = Duration::from_secs(30);
const CHECK_INTERVAL: Duration = Duration::from_millis(100);
/// The most memory that is left to the driver, for the kernels and graphs that it loads later.
const MAX_MARGIN_BYTES: usize = 512 << 20;

static GPUS: Mutex<BTreeMap<u32, Arc<SharedGpu>>> = Mutex::new(BTreeMap::new());

/// What the process knows of one GPU.
#[derive(Default)]
pub(crate) struct SharedGpu {
    /// The error that has ruined the GPU's context, for every model on it.
    pub fault: OnceLock<Error>,
    /// The lock is held during each resize, so that free memory is never measured halfway through.
    pub accounts: Mutex<Vec<Account>>,
    changed: Condvar,
}

/// The memory of one instance.
pub(crate) struct Account {
    /// The flags that the instance reads. They also identify the account.
    pub signals: Arc<ResizeSignals>,
    model: Name,
    model_lease: ModelLease,
    /// What is set aside while the instance loads. Part of it may have been allocated already.
    pub reserved_bytes: usize,
    pub bounds: KvBounds,
    pub kv_bytes: usize,
    pub target_kv_bytes: usize,
    /// Makes the instance's thread look at its signals and its health.
    pub wake: Option<Box<dyn Fn() + Send>>,
}

/// What an instance should do about its KV memory. Reading these takes no lock.
#[derive(Default)]
pub(crate) struct ResizeSignals {
    pub must_shrink: AtomicBool,
    pub may_grow: AtomicBool,
}

impl SharedGpu {
    /// Returns the state of the GPU with this number, without opening it.
    pub fn get(ordinal: u32) -> Arc<Self> {
        Arc::clone(GPUS.lock().entry(ordinal).or_default())
    }

    /// Returns the KV memory that is guaranteed to a served copy of `model` here, if there is one.
    pub fn guarantee_of(&self, model: &Name) -> Option<usize> {
        let is_served =
            |account: &&Account| account.model == *model && account.model_lease.is_served();
        self.accounts.lock().iter().find(is_served).map(|account| account.bounds.guaranteed_bytes)
    }

    /// Opens `count` accounts, and returns their signals and bounds once the memory is free.
    pub fn reserve(
        &self,
        gpu: &Gpu,
        context: &StartContext<'_>,
        demand: &MemoryDemand,
        count: usize,
    ) -> Result<(Vec<Arc<ResizeSignals>>, KvBounds)> {
        let began = Instant::now();
        let mut accounts = self.accounts.lock();
        let bounds = loop {
            context.cancellation.check()?;
            let memory = gpu.memory()?;
            let bounds = demand.bounds(spare_bytes(&accounts, &memory) / count, memory.total_bytes);
            let is_whole = bounds.as_ref().is_ok_and(|bounds| {
                bounds.guaranteed_bytes >= demand.kv.context_bytes.min(bounds.max_bytes)
            });
            let may_free_memory = |account: &Account| {
                (account.is_loading() && began.elapsed() < LOAD_WAIT)
                    || (account.model_lease.is_retired() && began.elapsed() < RELEASE_WAIT)
            };
            if is_whole || !accounts.iter().any(may_free_memory) {
                break bounds?;
            }
            self.changed.wait_for(&mut accounts, CHECK_INTERVAL);
        };

        let signals: Vec<Arc<ResizeSignals>> = (0..count).map(|_| Arc::default()).collect();
        accounts.extend(signals.iter().map(|signals| Account {
            signals: Arc::clone(signals),
            model: context.signature.name().clone(),
            model_lease: context.lease.clone(),
            reserved_bytes: (demand.fixed_bytes + bounds.guaranteed_bytes).max(1),
            bounds,
            kv_bytes: bounds.guaranteed_bytes,
            target_kv_bytes: bounds.guaranteed_bytes,
            wake: None,
        }));
        self.divide_memory(gpu, &mut accounts);
        // If an instance is stuck and does not shrink, the load goes on and may run out of memory.
        let is_shrinking = |accounts: &mut Vec<Account>| accounts.iter().any(Account::must_shrink);
        self.changed.wait_while_for(&mut accounts, is_shrinking, RELEASE_WAIT);
        Ok((signals, bounds))
    }

    /// Sets each account's target from the memory that is free now, and tells the instances.
    pub fn divide_memory(&self, gpu: &Gpu, accounts: &mut [Account]) {
        if let Ok(memory) = gpu.memory() {
            let bounds: Vec<_> = accounts.iter().map(|account| account.bounds).collect();
            let targets = shares::divide(&bounds, spare_bytes(accounts, &memory));
            let mut free_bytes = unreserved_bytes(accounts, &memory);
            for (account, target) in accounts.iter_mut().zip(targets) {
                // A resize empties the prefix cache, so a small change is made only if it is needed.
                let kept_bytes = account.kv_bytes.saturating_sub(target);
                let is_small = account.kv_bytes.abs_diff(target) <= memory.total_bytes / 64;
                if is_small && kept_bytes < free_bytes && account.wake.is_some() {
                    free_bytes -= kept_bytes;
                    account.target_kv_bytes = account.kv_bytes;
                } else {
                    account.target_kv_bytes = target;
                }
            }
        }
        self.signal(accounts);
    }

    /// Wakes each instance that should resize, and each load that waits. No instance grows until
    /// all have shrunk.
    pub fn signal(&self, accounts: &[Account]) {
        let is_any_shrinking = accounts.iter().any(Account::must_shrink);
        for account in accounts {
            let may_grow = !is_any_shrinking && account.target_kv_bytes > account.kv_bytes;
            account.signals.must_shrink.store(account.must_shrink(), Relaxed);
            account.signals.may_grow.store(may_grow, Relaxed);
            if may_grow || account.must_shrink() {
                account.wake();
            }
        }
        self.changed.notify_all();
    }

    /// Finds out, after one model's `error`, whether the GPU's context is ruined. The driver then
    /// fails every call in it. If so, this tells the other models.
    pub fn check_context(&self, gpu: &Gpu, error: &Error) {
        let advice = "restart the server, since a process cannot use a GPU again after a fault";
        if gpu.memory().is_err() && self.fault.set(failure_of(error, advice)).is_ok() {
            self.accounts.lock().iter().for_each(Account::wake);
        }
    }
}

impl Account {
    fn is_loading(&self) -> bool {
        self.reserved_bytes > 0
    }

    fn must_shrink(&self) -> bool {
        self.target_kv_bytes < self.kv_bytes
    }

    fn wake(&self) {
        if let Some(wake) = &self.wake {
            wake();
        }
    }
}

/// Returns the error that callers get from an instance that has failed. `cause` names the GPU.
pub(crate) fn failure_of(cause: &Error, advice: &str) -> Error {
    Error::unavailable(cause.message()).with_advice(advice)
}

/// Returns the memory that can be allocated now, without taking what loads have reserved.
pub(crate) fn unreserved_bytes(accounts: &[Account], memory: &GpuMemory) -> usize {
    memory.free_bytes.saturating_sub(set_aside_bytes(accounts, memory))
}

/// Returns the memory that would be unreserved if each instance had only its guarantee.
fn spare_bytes(accounts: &[Account], memory: &GpuMemory) -> usize {
    let beyond_guarantee =
        |account: &Account| account.kv_bytes.saturating_sub(account.bounds.guaranteed_bytes);
    let reclaimable_bytes: usize = accounts.iter().map(beyond_guarantee).sum();
    (memory.free_bytes + reclaimable_bytes).saturating_sub(set_aside_bytes(accounts, memory))
}

fn set_aside_bytes(accounts: &[Account], memory: &GpuMemory) -> usize {
    let reserved_bytes: usize = accounts.iter().map(|account| account.reserved_bytes).sum();
    reserved_bytes + MAX_MARGIN_BYTES.min(memory.total_bytes / 32)
}
