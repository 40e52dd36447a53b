//! Counts and durations for one version of a model, as Triton defines them.

use std::{
    collections::BTreeMap,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use crate::load_shedder::LoadShedder;

/// One model's live counters, which each of its requests updates.
#[derive(Default)]
pub struct Statistics {
    totals: Mutex<Totals>,
    /// The number of requests that have arrived and not started.
    pending: AtomicU64,
    /// The number of requests that have arrived and not ended.
    open: AtomicU64,
    pub(crate) load_shedder: LoadShedder,
}

/// The sums since the model was loaded, under the names of Triton's statistics extension.
#[derive(Clone, Default)]
pub struct Totals {
    pub last_inference: Option<Instant>,
    /// The number of rows in the requests that succeeded, other than from the cache.
    pub inference_count: u64,
    pub execution_count: u64,
    pub success: TimeSpent,
    pub fail: TimeSpent,
    /// The number of failures for each reason, indexed by [`Failure`].
    pub failures: [u64; 4],
    pub queue: TimeSpent,
    pub compute: Compute,
    pub cache_hit: TimeSpent,
    pub cache_miss: TimeSpent,
    /// The time of executions, by their batch size.
    pub batches: BTreeMap<usize, Compute>,
}

/// How often something has happened, and how long it took in all.
#[derive(Clone, Copy, Default)]
pub struct TimeSpent {
    pub count: u64,
    pub nanos: u64,
}

/// The time spent on gathering inputs, on running the model, and on sending outputs.
#[derive(Clone, Copy, Default)]
pub struct Compute {
    pub input: TimeSpent,
    pub infer: TimeSpent,
    pub output: TimeSpent,
}

/// Why a request failed, as Triton's metrics label it.
#[derive(Clone, Copy, Debug)]
pub enum Failure {
    /// The scheduler refused it, for a full queue or a timeout.
    Rejected,
    Cancelled,
    Backend,
    Other,
}

/// When an execution passed each of its stages.
#[derive(Clone, Copy)]
pub struct Phases {
    pub started: Instant,
    pub inputs_ready: Instant,
    /// When the model's outputs were ready. `None` counts everything up to the end as computing.
    pub computed: Option<Instant>,
}

impl Statistics {
    pub fn totals(&self) -> Totals {
        self.totals.lock().clone()
    }

    /// Returns the number of requests that have arrived and not started.
    pub fn pending(&self) -> u64 {
        self.pending.load(Relaxed)
    }

    /// Counts one run of the model, however many requests it served.
    pub fn record_execution(&self, rows: usize, phases: Phases) {
        let now = Instant::now();
        let mut totals = self.totals.lock();
        totals.execution_count += 1;
        totals.batches.entry(rows).or_default().add(phases, now);
    }

    /// Returns whether any request has arrived and not ended.
    pub fn is_busy(&self) -> bool {
        self.open.load(Relaxed) > 0
    }

    pub(crate) fn close_request(&self) {
        self.open.fetch_sub(1, Relaxed);
    }

    /// Counts a lookup in the response cache.
    pub(crate) fn record_lookup(&self, is_hit: bool, took: Duration) {
        let totals = &mut *self.totals.lock();
        let lookups = if is_hit { &mut totals.cache_hit } else { &mut totals.cache_miss };
        lookups.add(took);
    }

    /// Counts a request that the response cache has answered.
    pub(crate) fn record_hit(&self, arrived: Instant) {
        let now = Instant::now();
        let mut totals = self.totals.lock();
        totals.last_inference = Some(now);
        totals.success.add(now - arrived);
        totals.queue.add(Duration::ZERO);
    }

    pub(crate) fn enter_queue(&self) {
        self.open.fetch_add(1, Relaxed);
        self.pending.fetch_add(1, Relaxed);
    }

    pub(crate) fn leave_queue(&self) {
        if self.pending.fetch_sub(1, Relaxed) == 1 {
            self.load_shedder.note_empty_queue();
        }
    }

    pub(crate) fn record_success(&self, rows: usize, arrived: Instant, phases: Option<Phases>) {
        let now = Instant::now();
        let phases =
            phases.unwrap_or(Phases { started: arrived, inputs_ready: arrived, computed: None });
        let mut totals = self.totals.lock();
        totals.last_inference = Some(now);
        totals.inference_count += rows as u64;
        totals.success.add(now - arrived);
        totals.queue.add(phases.started - arrived);
        totals.compute.add(phases, now);
    }

    pub(crate) fn record_failure(&self, failure: Failure, arrived: Instant) {
        let spent = arrived.elapsed();
        let mut totals = self.totals.lock();
        totals.fail.add(spent);
        totals.failures[failure as usize] += 1;
    }
}

impl TimeSpent {
    fn add(&mut self, duration: Duration) {
        self.count += 1;
        self.nanos = self.nanos.wrapping_add(duration.as_nanos() as u64);
    }
}

impl Compute {
    fn add(&mut self, phases: Phases, ended: Instant) {
        let computed = phases.computed.unwrap_or(ended);
        self.input.add(phases.inputs_ready - phases.started);
        self.infer.add(computed - phases.inputs_ready);
        self.output.add(ended - computed);
    }
}
