//! Chooses how to run a model whose config leaves that open. It has no lock, thread or clock.
//!
//! A lone request is quickest on an instance that has all the threads. A crowd is served sooner by
//! many *narrow* instances, whose threads never wait for each other. No batch is ever delayed: where
//! the CPU is the limit, the queue fills by itself.

use std::time::Duration;

/// Under this, a hand-off to another thread costs much of what it gains.
const CHEAP_RUN: Duration = Duration::from_micros(200);
/// A run this long may take much memory, so no more of them go at once than the config says.
const HUGE_RUN: Duration = Duration::from_secs(1);
/// Runs in a crowd, before narrow instances are worth loading.
const PATIENCE: u32 = 8;
/// A request that takes longer than this is joined with others only if that saves time.
const JOINED_RUN: Duration = Duration::from_millis(2);
const RUNS_BETWEEN_TRIALS: u32 = 32;
const MEMORY: f64 = 8.0;

#[derive(Default)]
pub(super) struct Tuner {
    /// How many narrow instances the model may have.
    narrow: usize,
    chooses_batches: bool,
    /// From 0 to 1: how far recent runs had enough requests to fill the narrow instances.
    crowd: f64,
    crowded_runs: u32,
    runs: u32,
    /// Of lone requests and of batches.
    costs: [Option<Cost>; 2],
}

/// Running means, for one request.
#[derive(Clone, Copy)]
struct Cost {
    seconds: f64,
    bytes: f64,
}

impl Tuner {
    pub fn new(narrow: usize, chooses_batches: bool) -> Self {
        Self { narrow, chooses_batches, ..Self::default() }
    }

    /// `demand` counts the requests that were waiting, and the batches that were running, when this one began.
    pub fn observe(&mut self, requests: usize, bytes: usize, took: Duration, demand: usize) {
        let new = Cost {
            seconds: took.as_secs_f64() / requests as f64,
            bytes: (bytes / requests).max(1) as f64,
        };
        let cost = self.costs[usize::from(requests > 1)].get_or_insert(new);
        cost.seconds += (new.seconds - cost.seconds) / MEMORY;
        cost.bytes += (new.bytes - cost.bytes) / MEMORY;
        let is_crowded = self.narrow > 0 && demand >= self.narrow;
        self.crowd += (f64::from(is_crowded) - self.crowd) / MEMORY;
        let suits = is_crowded && (CHEAP_RUN..HUGE_RUN).contains(&took);
        self.crowded_runs = if suits {
            self.crowded_runs.saturating_add(1)
        } else {
            self.crowded_runs.saturating_sub(1)
        }
        .min(2 * PATIENCE);
        self.runs = self.runs.wrapping_add(1);
    }

    /// Callers that wait for each answer leave the queue a little short at times, which changes nothing.
    pub fn wants_narrow(&self, demand: usize) -> bool {
        let enough = if self.crowd > 0.75 { self.narrow.div_ceil(2) } else { self.narrow };
        self.crowded_runs >= PATIENCE && demand >= enough
    }

    /// How many of the requests that could be joined are to be. There are `free` instances for the `waiting`.
    pub fn batch(&self, count: usize, waiting: usize, free: usize) -> usize {
        if !self.chooses_batches {
            return count;
        }
        let joins = match self.costs {
            [Some(lone), Some(joined)] if lone.seconds > JOINED_RUN.as_secs_f64() => {
                let pays = joined.seconds / joined.bytes < 0.95 * lone.seconds / lone.bytes;
                pays != self.runs.is_multiple_of(RUNS_BETWEEN_TRIALS)
            }
            // What a lone request costs is not known yet.
            [None, Some(_)] => false,
            _ => true,
        };
        if joins { count.min(waiting.div_ceil(free.max(1))) } else { 1 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: Duration = Duration::from_millis(1);

    #[test]
    fn only_a_lasting_crowd_of_middling_runs_gets_narrow_instances() {
        let after = |runs, took, demand, now| {
            let mut tuner = Tuner::new(8, false);
            (0..runs).for_each(|_| tuner.observe(1, 100, took, demand));
            tuner.wants_narrow(now)
        };
        assert!(after(20, MS, 8, 8) && after(20, MS, 8, 5));
        assert!(!after(20, MS, 8, 1) && !after(20, MS, 3, 8) && !after(3, MS, 8, 8));
        assert!(!after(20, MS / 10, 8, 8) && !after(20, 2000 * MS, 8, 8));
    }

    #[test]
    fn dear_requests_are_joined_only_where_that_saves_time_and_the_config_is_silent() {
        let joined = |is_open, fixed: Duration, each: Duration| {
            let mut tuner = Tuner::new(0, is_open);
            let run = |_: &u32| {
                let count = tuner.batch(4, 9, 1);
                tuner.observe(count, 100 * count, fixed + each * count as u32, 9);
                count == 4
            };
            (0..100).filter(run).count()
        };
        assert!(joined(true, 5 * MS, MS) > 90 && joined(true, MS / 100, MS) > 90);
        assert!(joined(true, MS / 100, 5 * MS) < 10);
        assert_eq!(joined(false, MS / 100, 5 * MS), 100);
        assert_eq!(Tuner::new(2, true).batch(4, 4, 2), 2);
    }
}
