//! Queues requests for a model's instances, and joins them into batches.
//!
//! [`batcher`] and [`quick`] decide, given the time. [`pool`] owns the threads and the lock.

mod backlog;
mod batcher;
mod joined;
mod order;
mod policy;
mod pool;
mod quick;
mod warm_up;

pub use backlog::{Backlog, Place};
pub(crate) use batcher::Ticket;
pub use joined::{Function, Joined, call_contained};
pub use policy::QueueLimits;
pub use pool::Pool;

use crate::backend::Job;

/// One copy of a model, which runs one batch at a time, on any thread.
pub trait Instance: Send {
    /// Takes the jobs out of the list and answers each, now or later.
    fn execute(&mut self, jobs: &mut Vec<Job>) -> Cost;
}

/// What the time that an execution took says about the next.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Cost {
    Unknown,
    /// It did all its work in this time, and inputs no larger in any dimension cannot take longer,
    /// whatever values they hold.
    FollowsShapes(std::time::Duration),
}
