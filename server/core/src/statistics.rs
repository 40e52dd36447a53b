//! Counts and durations for one version of a model, as Triton defines them.

use std::{
    collections::BTreeMap,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use crate::load_shedder::LoadShedder;

#[derive(Default)]
pub struct Statistics {
    totals: Mutex<Totals>,
    pending: AtomicU64,
    open: AtomicU64,
    pub(crate) load_shedder: LoadShedder,
}

#[derive(Clone, Default)]
pub struct Totals {
    pub last_inference: Option<Instant>,
    /// Rows in the requests that succeeded, other than from the cache.
    pub inference_count: u64,
    pub execution_count: u64,
    pub success: Spent,
    pub fail: Spent,
    /// By [`Failure`].
    pub failures: [u64; 4],
    pub queue: Spent,
    pub compute: Compute,
    pub cache_hit: Spent,
    pub cache_miss: Spent,
    /// Executions by their number of rows.
    pub batches: BTreeMap<usize, Compute>,
}

#[derive(Clone, Copy, Default)]
pub struct Spent {
    pub count: u64,
    pub nanos: u64,
}

#[derive(Clone, Copy, Default)]
pub struct Compute {
    pub input: Spent,
    pub infer: Spent,
    pub output: Spent,
}

#[derive(Clone, Copy, Debug)]
pub enum Failure {
    /// By the scheduler: a full queue or a timeout.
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
    /// `None` counts everything up to the end as computing.
    pub computed: Option<Instant>,
}

impl Statistics {
    pub fn totals(&self) -> Totals {
        self.totals.lock().clone()
    }

    /// Requests that have arrived and not started.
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

    /// Whether a request has arrived and not ended.
    pub fn is_busy(&self) -> bool {
        self.open.load(Relaxed) > 0
    }

    pub(crate) fn close_request(&self) {
        self.open.fetch_sub(1, Relaxed);
    }

    pub(crate) fn record_lookup(&self, is_hit: bool, took: Duration) {
        let totals = &mut *self.totals.lock();
        if is_hit { &mut totals.cache_hit } else { &mut totals.cache_miss }.add(took);
    }

    pub(crate) fn record_hit(&self, arrived: Instant) {
        let (now, mut totals) = (Instant::now(), self.totals.lock());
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

impl Spent {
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
