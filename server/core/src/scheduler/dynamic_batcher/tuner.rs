//! Auto-tuning: chooses, from measured run times, what a CPU model's config leaves open.
//!
//! The tuner makes two choices. It has no lock, thread or clock.
//!
//! **Which instances to use.** A lone request finishes soonest on an instance that has all the
//! threads. Under load, many single-threaded instances get more done, because their threads never
//! wait for each other. So the tuner asks for those once the model has been *saturated* for a
//! while, which means that there were enough requests to occupy all of them. The log calls them
//! narrow instances.
//!
//! **Whether to batch.** Cheap requests are always batched. Expensive ones are batched only if that
//! has been measured to save time. No batch is ever delayed: where the CPU is the limit, the queue
//! fills by itself.

use std::time::Duration;

use despina_tensor::Result;

use crate::scheduler::instance::Instances;

/// A shorter run is no reason for single-threaded instances, since handing it to another thread
/// costs much of what that gains.
const MIN_PARALLEL_RUN: Duration = Duration::from_micros(200);
/// A run this long may take much memory, so no more such runs go at once than the config says.
const MAX_PARALLEL_RUN: Duration = Duration::from_secs(1);
/// How many saturated runs it takes before single-threaded instances are worth loading.
const MIN_SATURATED_RUNS: u32 = 8;
/// Above this share of saturated runs, the load counts as steady.
const STEADY_SATURATION: f64 = 0.75;
/// A request that takes longer than this is batched only if that saves time.
const MAX_CHEAP_REQUEST: Duration = Duration::from_millis(2);
/// Batching saves time if it costs less than this share of what running alone costs.
const MAX_BATCHED_COST_RATIO: f64 = 0.95;
/// Once in this many runs, the tuner tries the option that it thinks worse, to keep measuring both.
const RUNS_BETWEEN_TRIALS: u32 = 32;
/// Each sample moves an exponential moving average by one part in this many.
const AVERAGE_WINDOW: f64 = 8.0;

/// What a model's config leaves for the scheduler to choose. The default leaves nothing.
#[derive(Default)]
pub struct AutoTune {
    /// Whether the scheduler may make a batch smaller than the queue would allow.
    pub batches: bool,
    /// The instances that the scheduler may switch to under load.
    pub narrow: Option<SingleThreadInstances>,
}

/// Instances that have about one thread each, and that replace the configured instances under load.
pub struct SingleThreadInstances {
    pub count: usize,
    /// Loads the instances. It is called on a thread of its own, when they are first wanted.
    pub load: Box<dyn FnOnce() -> Result<Instances> + Send>,
}

/// The measurements of one model, and the choices that follow from them.
#[derive(Default)]
pub(super) struct Tuner {
    /// How many single-threaded instances the model may have.
    single_threaded_count: usize,
    tunes_batch_size: bool,
    /// The share of recent runs that began while the model was saturated, from 0 to 1.
    saturation: f64,
    /// A count that rises with each saturated run of a suitable length, and falls with any other
    /// run.
    saturated_runs: u32,
    runs: u32,
    /// The cost of a request that runs alone, once one has been measured.
    lone_cost: Option<RequestCost>,
    /// The cost of a request that runs in a batch, once one has been measured.
    batched_cost: Option<RequestCost>,
}

/// The moving averages of the duration and the size of one request.
#[derive(Clone, Copy)]
struct RequestCost {
    seconds: f64,
    bytes: f64,
}

impl Tuner {
    pub fn new(single_threaded_count: usize, tunes_batch_size: bool) -> Self {
        Self { single_threaded_count, tunes_batch_size, ..Self::default() }
    }

    /// Learns from a run of this many requests and bytes. `demand` is the number of requests that
    /// were queued, plus the number of batches that were running, when the run began.
    pub fn observe(&mut self, requests: usize, bytes: usize, duration: Duration, demand: usize) {
        let sample = RequestCost {
            seconds: duration.as_secs_f64() / requests as f64,
            bytes: (bytes / requests).max(1) as f64,
        };
        let cost = if requests > 1 { &mut self.batched_cost } else { &mut self.lone_cost };
        let cost = cost.get_or_insert(sample);
        update_average(&mut cost.seconds, sample.seconds);
        update_average(&mut cost.bytes, sample.bytes);

        let is_saturated = self.single_threaded_count > 0 && demand >= self.single_threaded_count;
        update_average(&mut self.saturation, f64::from(is_saturated));
        if is_saturated && (MIN_PARALLEL_RUN..MAX_PARALLEL_RUN).contains(&duration) {
            // The cap lets the count fall soon after the load has ended.
            self.saturated_runs = (self.saturated_runs + 1).min(2 * MIN_SATURATED_RUNS);
        } else {
            self.saturated_runs = self.saturated_runs.saturating_sub(1);
        }
        self.runs = self.runs.wrapping_add(1);
    }

    /// Returns whether the next batch should run on a single-threaded instance.
    pub fn wants_single_threaded(&self, demand: usize) -> bool {
        // Callers that wait for each answer leave the queue a little short at times. Under steady
        // load, that must not switch the instances back and forth.
        let min_demand = if self.saturation > STEADY_SATURATION {
            self.single_threaded_count.div_ceil(2)
        } else {
            self.single_threaded_count
        };
        self.saturated_runs >= MIN_SATURATED_RUNS && demand >= min_demand
    }

    /// Returns how many requests the next batch should have, of the `max_requests` that it could
    /// have. A batch takes no more than an equal share of the `queued` requests among the
    /// `free_instances`.
    pub fn batch_size(&self, max_requests: usize, queued: usize, free_instances: usize) -> usize {
        if !self.tunes_batch_size {
            max_requests
        } else if self.should_batch() {
            max_requests.min(queued.div_ceil(free_instances.max(1)))
        } else {
            1
        }
    }

    fn should_batch(&self) -> bool {
        match (self.lone_cost, self.batched_cost) {
            (Some(lone), Some(batched)) if lone.seconds > MAX_CHEAP_REQUEST.as_secs_f64() => {
                // The costs are compared by the byte, since requests differ in size.
                let saves_time = batched.seconds / batched.bytes
                    < MAX_BATCHED_COST_RATIO * lone.seconds / lone.bytes;
                let is_trial = self.runs.is_multiple_of(RUNS_BETWEEN_TRIALS);
                if is_trial { !saves_time } else { saves_time }
            }
            // A request must run alone, so that its cost can be measured.
            (None, Some(_)) => false,
            _ => true,
        }
    }
}

fn update_average(average: &mut f64, sample: f64) {
    *average += (sample - *average) / AVERAGE_WINDOW;
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: Duration = Duration::from_millis(1);

    #[test]
    fn only_lasting_saturation_with_runs_of_medium_length_gets_single_threaded_instances() {
        for (runs, duration, past_demand, demand, expected) in [
            (20, MS, 8, 8, true),
            (20, MS, 8, 5, true),
            (20, MS, 8, 1, false),
            (20, MS, 3, 8, false),
            (3, MS, 8, 8, false),
            (20, MS / 10, 8, 8, false),
            (20, 2000 * MS, 8, 8, false),
        ] {
            let mut tuner = Tuner { single_threaded_count: 8, ..Tuner::default() };
            for _ in 0..runs {
                tuner.observe(1, 100, duration, past_demand);
            }
            assert_eq!(
                tuner.wants_single_threaded(demand),
                expected,
                "{runs} runs of {duration:?} at a demand of {past_demand}, and then {demand}"
            );
        }
    }

    /// Returns how many of 100 runs are full batches, for a model with these costs.
    fn count_batches(mut tuner: Tuner, per_run: Duration, per_request: Duration) -> usize {
        let mut batches = 0;
        for _ in 0..100 {
            let requests = tuner.batch_size(4, 9, 1);
            tuner.observe(requests, 100 * requests, per_run + per_request * requests as u32, 9);
            batches += usize::from(requests == 4);
        }
        batches
    }

    #[test]
    fn expensive_requests_are_batched_only_if_that_saves_time_or_the_config_says_so() {
        let tuned = || Tuner { tunes_batch_size: true, ..Tuner::default() };
        assert!(count_batches(tuned(), 5 * MS, MS) > 90);
        assert!(count_batches(tuned(), MS / 100, MS) > 90);
        assert!(count_batches(tuned(), MS / 100, 5 * MS) < 10);
        assert_eq!(count_batches(Tuner::default(), MS / 100, 5 * MS), 100);
    }

    #[test]
    fn free_instances_share_the_queue() {
        let tuner = Tuner { single_threaded_count: 2, tunes_batch_size: true, ..Tuner::default() };
        assert_eq!(tuner.batch_size(4, 4, 2), 2);
    }
}
