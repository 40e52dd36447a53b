//! The interface between a scheduler and the model instances that it runs.

use std::{
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    task::Waker,
    time::Duration,
};

use crate::backend::Job;

/// One copy of a model. It runs one batch at a time, on any thread.
pub trait Instance: Send {
    /// Runs a batch. The instance takes the jobs out of the list and answers each, now or later.
    /// In an iterative sequence, a job that stays in the list is scheduled again.
    fn execute(&mut self, jobs: &mut Vec<Job>) -> ExecutionCost;

    /// Returns whether the instance can take a batch now. If it cannot, it arranges for `waker` to
    /// be woken when that may have changed.
    ///
    /// The scheduler holds its lock during this call and [`Self::release_reservation`], and `waker`
    /// takes that lock. So the instance must never wake it from within either call.
    fn poll_ready(&mut self, _waker: &Waker) -> bool {
        true
    }

    /// Releases whatever [`Self::poll_ready`] has reserved, because there is no batch to run after
    /// all.
    fn release_reservation(&mut self) {}

    /// Returns a number that changes whenever the instance loses the state of its sequences, as it
    /// does when its process restarts.
    fn incarnation(&self) -> u64 {
        0
    }
}

/// What the duration of an execution says about later executions.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ExecutionCost {
    /// The duration predicts nothing.
    Unknown,
    /// The instance did all its work in this time. Inputs that are no larger in any dimension
    /// cannot take longer, whatever values they hold.
    FollowsShapes(Duration),
}

/// Identifies an instance across reloads. An instance that was started later has a higher id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct InstanceId(u64);

impl InstanceId {
    pub(super) fn next() -> Self {
        static COUNT: AtomicU64 = AtomicU64::new(0);
        Self(COUNT.fetch_add(1, Relaxed))
    }
}

pub(super) type Instances = Vec<Box<dyn Instance>>;

pub(super) type IdentifiedInstances = Vec<(InstanceId, Box<dyn Instance>)>;
