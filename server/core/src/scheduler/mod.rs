//! Queues the requests for a model, forms batches of them, and runs those on the model's instances.
//!
//! A backend whose model runs one batch at a time implements [`Instance`] and hands its instances
//! to [`start`]. It then gets the scheduling that a Triton config can ask for. There are two
//! schedulers:
//!
//! - [`dynamic_batcher`] serves a stateless model from one queue. It also serves a model whose
//!   config names no scheduler, one request at a time.
//! - [`sequence_batcher`] serves a stateful model. It binds each sequence to a batch slot of one
//!   instance, and runs the sequence's requests in order.
//!
//! The other files hold what both schedulers use, or what wraps them:
//!
//! | File | Holds |
//! |---|---|
//! | [`instance`] | The trait that a backend implements |
//! | [`function`], [`ragged`] | An instance for a model that maps whole tensors to whole tensors |
//! | [`warm_up`] | The requests that an instance runs before it serves |
//! | [`rate_limiter`] | A wrapper that makes instances of any models share counted resources |
//! | [`gated`] | A wrapper that keeps sequences in order at a model that calls other models |
//! | [`handover`] | Changing the instances of a running scheduler at a reload |
//! | [`quota`] | The limits of a queue, which backends with their own scheduler use too |
//! | [`batchable`], [`ticket`], [`duration`] | What a queue knows of a request, and its timeouts |

mod batchable;
mod duration;
mod dynamic_batcher;
mod function;
mod gated;
mod handover;
mod instance;
mod quota;
mod ragged;
mod rate_limiter;
mod sequence_batcher;
mod ticket;
mod warm_up;

use std::{mem, sync::Arc};

use despina_tensor::Result;

use self::{
    dynamic_batcher::DynamicBatcher,
    gated::{DecoupledInstance, GatedScheduler},
    handover::Resizable,
    instance::{IdentifiedInstances, Instances},
    sequence_batcher::{ImplicitInputs, SequenceBatcher},
};
pub use self::{
    dynamic_batcher::{AutoTune, SingleThreadInstances},
    function::{BatchedFunction, TensorFunction, call_catching_panics},
    instance::{ExecutionCost, Instance},
    quota::{ProxyPermit, ProxyQuota, QueueLimits, QueuePermit, QueueQuota},
    rate_limiter::RateLimiter,
};
pub(crate) use self::{
    handover::{PendingResize, SchedulerHandle, SchedulerHandover},
    instance::InstanceId,
    ticket::QueueTicket,
};
use crate::{
    backend::{self, Scheduler, StartContext},
    config,
    sequence::SequenceGate,
};

/// Warms up each instance, and starts the scheduler that the config asks for.
///
/// In a reload that changes only the instances, no scheduler starts. The new instances are left in
/// the context's [`SchedulerHandover`], and join the running scheduler when the loader commits the reload.
pub fn start(
    context: &StartContext<'_>,
    mut instances: Instances,
    auto_tune: AutoTune,
) -> Result<Box<dyn Scheduler>> {
    let sequence_batching = config::sequence_batching(context.config);
    let implicit_inputs =
        sequence_batching.map(|batching| ImplicitInputs::new(context, batching)).transpose()?;
    for instance in &mut instances {
        warm_up::warm_up(context, implicit_inputs.as_ref(), instance.as_mut())?;
    }
    if let Some(limiter) = context.limiter {
        instances = apply_rate_limits(context, limiter, instances)?;
    }

    let handover = context.handover;
    let mut added: IdentifiedInstances =
        instances.into_iter().map(|instance| (InstanceId::next(), instance)).collect();
    let ids = handover.merge_ids(&added);
    let earlier = handover.earlier.as_ref().and_then(|model| model.instances.as_ref());
    // A new scheduler takes the instances at once, which leaves none for the loader to add.
    let scheduler: Arc<dyn Resizable> = if let Some(earlier) = earlier {
        Arc::clone(&earlier.scheduler)
    } else if let Some((batching, inputs)) = sequence_batching.zip(implicit_inputs) {
        Arc::new(SequenceBatcher::start(context, batching, inputs, mem::take(&mut added))?)
    } else {
        Arc::new(DynamicBatcher::start(context, mem::take(&mut added), auto_tune)?)
    };
    let running = SchedulerHandle { scheduler, ids };
    *handover.outcome.lock() = Some(PendingResize { running: running.clone(), added });
    Ok(Box::new(running))
}

/// Does what [`start`] does, for a model that may call other models and pass its callers' sequences
/// on to them. The model must call [`SequenceGate::mark_stateful`] whenever it passes a sequence on.
pub fn start_gated(
    context: &StartContext<'_>,
    mut instances: Instances,
    gate: Arc<SequenceGate>,
) -> Result<Box<dyn Scheduler>> {
    // The sequence batcher keeps each sequence in order by itself.
    if config::sequence_batching(context.config).is_some() {
        return start(context, instances, AutoTune::default());
    }
    if context.config.model_transaction_policy.is_some_and(|policy| policy.decoupled) {
        instances = instances.into_iter().map(DecoupledInstance::wrap).collect();
    }
    let inner = start(context, instances, AutoTune::default())?;
    Ok(Box::new(GatedScheduler::new(context, inner.into(), gate)))
}

/// Wraps each instance whose `instance_group` has a `rate_limiter`.
fn apply_rate_limits(
    context: &StartContext<'_>,
    limiter: &Arc<RateLimiter>,
    instances: Instances,
) -> Result<Instances> {
    // The backend has started no instance for a placement that a reload keeps.
    let placements = backend::instance_placements(context.config)
        .into_iter()
        .enumerate()
        .filter(|(index, _)| !context.handover.is_kept(*index))
        .map(|(_, placement)| placement);
    instances
        .into_iter()
        .zip(placements)
        .map(|(instance, (group, gpu))| match &group.rate_limiter {
            Some(config) => limiter.limit(instance, config, gpu.unwrap_or(0)),
            None => Ok(instance),
        })
        .collect()
}
