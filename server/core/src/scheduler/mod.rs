//! Queues requests for a model's instances, and joins them into batches.
//!
//! [`batcher`], [`quick`] and [`tuner`] decide, given the time. [`pool`] owns the threads and the lock.

mod backlog;
mod batcher;
mod calling;
mod handover;
mod joined;
mod limiter;
mod order;
mod policy;
mod pool;
mod quick;
mod ragged;
mod sequences;
mod tuner;
mod warm_up;

use std::{sync::Arc, task::Waker};

use despina_tensor::Result;

pub use backlog::{Backlog, ProxyBacklog, ProxyPermit, QueuePermit};
pub(crate) use batcher::Ticket;
pub(crate) use calling::SharedTurn;
pub use calling::start_calling;
pub(crate) use handover::{Handover, InstanceId, Resize, Running};
pub use joined::{Function, Joined, call_contained};
pub use limiter::Limiter;
pub use policy::QueueLimits;

use self::{
    handover::Resizable,
    pool::Pool,
    sequences::{Controls, Sequences},
};
use crate::{
    backend::{self, Context, Job, Scheduler},
    config,
};

/// Runs the config's warm-up on each instance, and starts the scheduler that the config asks for.
/// In a reload that changes only the instances, these join the scheduler that is running instead.
pub fn start(
    context: &Context<'_>,
    mut instances: Instances,
    latitude: Latitude,
) -> Result<Box<dyn Scheduler>> {
    let batching = config::sequence_batching(context.config);
    let controls = batching.map(|batching| Controls::new(context, batching)).transpose()?;
    for instance in &mut instances {
        warm_up::warm_up(context, controls.as_ref(), instance.as_mut())?;
    }
    let handover = context.handover;
    if let Some(limiter) = context.limiter {
        let places = backend::places(context.config).into_iter().enumerate();
        let places = places.filter(|(at, _)| !handover.is_kept(*at)).map(|(_, place)| place);
        let limited =
            instances.into_iter().zip(places).map(|(instance, (group, gpu))| {
                match &group.rate_limiter {
                    Some(needs) => limiter.limit(instance, needs, gpu.unwrap_or(0)),
                    None => Ok(instance),
                }
            });
        instances = limited.collect::<Result<_>>()?;
    }
    let mut added = Vec::from_iter(instances.into_iter().map(|it| (InstanceId::next(), it)));
    let mut new_ids = added.iter().map(|(id, _)| *id);
    let mut ids =
        Vec::from_iter(handover.kept.iter().filter_map(|id| id.or_else(|| new_ids.next())));
    ids.extend(new_ids);
    let earlier = handover.earlier.as_ref().and_then(|model| model.instances.as_ref());
    let scheduler: Arc<dyn Resizable> = match (earlier, batching.zip(controls)) {
        (Some(earlier), _) => Arc::clone(&earlier.scheduler),
        (None, Some((batching, controls))) => {
            Arc::new(Sequences::start(context, batching, controls, std::mem::take(&mut added))?)
        }
        (None, None) => Arc::new(Pool::start(context, std::mem::take(&mut added), latitude)?),
    };
    let running = Running { scheduler, ids };
    *handover.outcome.lock() = Some(Resize { running: running.clone(), added });
    Ok(Box::new(running))
}

type Instances = Vec<Box<dyn Instance>>;

/// What a config leaves for the scheduler to choose, by the model's measured cost.
#[derive(Default)]
pub struct Latitude {
    /// Whether a batch may be smaller than what waits would allow.
    pub batches: bool,
    pub narrow: Option<Narrow>,
}

/// Instances that share the threads among them, and stand in for the config's under a crowd.
pub struct Narrow {
    pub count: usize,
    /// It is called when they are first wanted, on a thread of its own.
    pub load: Box<dyn FnOnce() -> Result<Instances> + Send>,
}

/// One copy of a model, which runs one batch at a time, on any thread.
pub trait Instance: Send {
    /// Takes the jobs out of the list and answers each, now or later. In an iterative sequence, one
    /// that it leaves there comes again.
    fn execute(&mut self, jobs: &mut Vec<Job>) -> Cost;

    /// Whether it can take a batch now. If not, it has `waker` woken when it may, though never from
    /// within one of these calls, which come under the scheduler's lock.
    fn poll_ready(&mut self, _waker: &Waker) -> bool {
        true
    }

    /// There is no batch for it after all.
    fn rest(&mut self) {}

    /// Changes when it has lost what it knew of its sequences.
    fn incarnation(&self) -> u64 {
        0
    }
}

/// What the time that an execution took says about the next.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Cost {
    Unknown,
    /// It did all its work in this time, and inputs no larger in any dimension cannot take longer,
    /// whatever values they hold.
    FollowsShapes(std::time::Duration),
}
