//! What the dynamic batcher's lock guards, and the choice of an instance for each batch.
//!
//! There are two kinds of instance. The *configured* ones are those of the config's
//! `instance_group`. The *single-threaded* ones are those that the [tuner](super::tuner) adds under
//! load.

use std::{
    iter, mem,
    panic::{AssertUnwindSafe, catch_unwind},
    task::Waker,
    time::{Duration, Instant},
};

use super::{
    ordering::ResponseOrder,
    policy::BatchPolicy,
    queue::BatchQueue,
    quick_path::{self, QuickPath, RequestTiming},
    tuner::{AutoTune, SingleThreadInstances, Tuner},
};
use crate::{
    backend::{Job, ModelLease},
    channel::Hold,
    scheduler::{
        batchable::Batchable,
        instance::{ExecutionCost, IdentifiedInstances, Instance, InstanceId, Instances},
    },
};

/// How many finished batches `preserve_ordering` holds back before instances wait for the slow one.
pub(super) const MAX_HELD_BATCHES: usize = 64;

/// The queue and the instances of a dynamic batcher.
pub(super) struct PoolState {
    pub queue: BatchQueue<Job>,
    /// The instances that run no batch. An instance is not tied to a thread, so that a request on
    /// the quick path can borrow one.
    idle: Vec<PooledInstance>,
    /// The ids of the configured instances, whether idle or running, in rising order.
    configured_ids: Vec<InstanceId>,
    /// The instances that a reload has removed and that run no batch. A serving thread frees each.
    pub removed: Vec<PooledInstance>,
    pub quick_path: QuickPath,
    /// The tuner, or `None` if the config leaves nothing to tune.
    tuner: Option<Tuner>,
    /// The means to load the single-threaded instances, until the tuner first wants them.
    unloaded_single_threaded: Option<(SingleThreadInstances, ModelLease)>,
    has_single_threaded: bool,
    /// The number of batches that are running on configured instances.
    running_configured: usize,
    /// The number of batches that are running on single-threaded instances.
    running_single_threaded: usize,
    /// The held responses of a model that has `preserve_ordering` and more than one instance.
    response_order: Option<ResponseOrder<Vec<Hold>>>,
    /// Whether the model has `preserve_ordering` and began with one instance, which keeps the order
    /// with no help. A reload may add instances, and then a `response_order` takes over.
    is_order_implied: bool,
    /// Whether the batcher has been dropped, so that no more requests will come.
    pub is_closed: bool,
    /// The waker that an instance gets in [`Instance::poll_ready`].
    waker: Waker,
}

/// An instance in the pool.
pub(super) struct PooledInstance {
    instance: Box<dyn Instance>,
    /// The batch that the instance is about to run. The list is reused, to save an allocation.
    pub jobs: Vec<Job>,
    /// The id of a configured instance, or `None` for a single-threaded one.
    id: Option<InstanceId>,
}

/// What [`PoolState::begin_batch`] notes about a batch for [`PoolState::finish_batch`].
pub(super) struct BatchInFlight {
    started: Instant,
    /// The batch's number in the [`ResponseOrder`], and the holds on its requests' responses.
    held_responses: Option<(u64, Vec<Hold>)>,
    /// The extra time that the quick path allows the first request.
    allowance: Duration,
    requests: usize,
    /// The size of the requests, which is measured only if there is a tuner.
    bytes: Option<usize>,
    /// The [demand](PoolState::demand) just before the batch's requests left the queue.
    demand: usize,
}

impl PoolState {
    pub fn new(
        policy: BatchPolicy,
        instances: IdentifiedInstances,
        auto_tune: AutoTune,
        lease: &ModelLease,
        waker: Waker,
    ) -> Self {
        let instance_count = instances.len();
        let single_threaded = auto_tune.narrow.filter(|_| !policy.preserve_ordering);
        let single_threaded_count = single_threaded.as_ref().map_or(0, |instances| instances.count);
        let has_tuner = auto_tune.batches || single_threaded_count > 0;
        Self {
            tuner: has_tuner.then(|| Tuner::new(single_threaded_count, auto_tune.batches)),
            unloaded_single_threaded: single_threaded.map(|instances| (instances, lease.clone())),
            has_single_threaded: false,
            running_configured: 0,
            running_single_threaded: 0,
            response_order: (policy.preserve_ordering && instance_count > 1)
                .then(ResponseOrder::new),
            is_order_implied: policy.preserve_ordering && instance_count == 1,
            queue: BatchQueue::new(policy),
            configured_ids: instances.iter().map(|(id, _)| *id).collect(),
            idle: instances.into_iter().map(PooledInstance::configured).collect(),
            removed: Vec::new(),
            quick_path: QuickPath::default(),
            is_closed: false,
            waker,
        }
    }

    /// Takes out an idle instance that is ready for a batch, if a batch may start now.
    pub fn take_instance(&mut self) -> Option<PooledInstance> {
        if !self.ordering_allows_batch() {
            self.release_reservations();
            return None;
        }
        let use_single_threaded = self.has_single_threaded && self.wants_single_threaded();
        // A configured instance takes every core while it runs, so the others wait until it
        // finishes.
        if use_single_threaded && self.running_configured > 0 {
            return None;
        }
        let index = self.idle.iter_mut().rposition(|idle| {
            idle.is_single_threaded() == use_single_threaded
                && idle.instance.poll_ready(&self.waker)
        })?;
        Some(self.idle.remove(index))
    }

    /// Returns whether `preserve_ordering` lets another batch start.
    fn ordering_allows_batch(&mut self) -> bool {
        if let Some(order) = &self.response_order {
            return order.held() < MAX_HELD_BATCHES;
        }
        if !self.is_order_implied {
            return true;
        }
        // The running batch has no number in any order, so no other may run beside it. That matters
        // once a reload has added an instance, or has replaced the only one.
        if self.running_configured > 0 {
            return false;
        }
        if self.configured_ids.len() > 1 {
            self.response_order = Some(ResponseOrder::new());
        }
        true
    }

    /// Moves requests from the front of the queue to the instance: `count` of them, unless the
    /// tuner chooses fewer.
    pub fn fill_batch(&mut self, instance: &mut PooledInstance, mut count: usize) {
        if let Some(tuner) = &self.tuner {
            let mut free_instances = 1;
            if instance.is_single_threaded() {
                free_instances += self.idle.iter().filter(|idle| idle.is_single_threaded()).count();
            }
            count = tuner.batch_size(count, self.queue.len(), free_instances);
        }
        instance.jobs.extend(iter::from_fn(|| self.queue.pop()).take(count));
    }

    /// Counts the instance's batch as running. [`Self::finish_batch`] must follow.
    pub fn begin_batch(&mut self, instance: &PooledInstance, started: Instant) -> BatchInFlight {
        let jobs = &instance.jobs;
        let held_responses = self.response_order.as_mut().map(|order| {
            let number = order.start();
            (number, jobs.iter().map(|job| job.reply.hold()).collect())
        });
        let allowance = match jobs.first() {
            Some(job) if self.configured_ids.len() == 1 => quick_path::allowance(&job.request),
            _ => Duration::ZERO,
        };
        let requests = jobs.len();
        let demand = self.demand() + requests;
        let bytes = self.tuner.is_some().then(|| jobs.iter().map(Batchable::byte_size).sum());
        *self.running_count(instance) += 1;
        BatchInFlight { started, held_responses, allowance, requests, bytes, demand }
    }

    /// Learns from a batch that has run, releases the responses that are now in order, and takes
    /// the instance back. `timing` is what [`PooledInstance::execute`] returned.
    pub fn finish_batch(
        &mut self,
        instance: PooledInstance,
        batch: BatchInFlight,
        timing: Option<RequestTiming>,
    ) {
        *self.running_count(&instance) -= 1;
        if let Some(tuner) = &mut self.tuner
            && let Some(bytes) = batch.bytes
        {
            let duration = match &timing {
                Some(timing) => timing.duration,
                None => batch.started.elapsed(),
            };
            tuner.observe(batch.requests, bytes, duration, batch.demand);
        }
        if let Some(timing) = timing {
            self.quick_path.observe(timing, batch.allowance);
        }
        if let Some(order) = &mut self.response_order
            && let Some((number, holds)) = batch.held_responses
        {
            order.finish(number, holds);
        }
        if instance.is_removed(&self.configured_ids) {
            self.removed.push(instance);
        } else {
            self.idle.push(instance);
        }
    }

    /// Tells each idle instance that there is no batch for it.
    pub fn release_reservations(&mut self) {
        for idle in &mut self.idle {
            idle.instance.release_reservation();
        }
    }

    /// Makes `ids` the configured instances, of which `added` are new. A removed instance that is
    /// running a batch is set aside when that batch finishes.
    pub fn set_instances(&mut self, ids: &[InstanceId], added: IdentifiedInstances) {
        self.configured_ids = ids.to_vec();
        self.configured_ids.sort_unstable();
        self.removed.extend(self.idle.extract_if(.., |idle| idle.is_removed(&self.configured_ids)));
        self.idle.extend(added.into_iter().map(PooledInstance::configured));
    }

    /// Returns the means to load the single-threaded instances, the first time that the tuner wants
    /// them.
    pub fn take_single_threaded_to_load(&mut self) -> Option<(SingleThreadInstances, ModelLease)> {
        if self.wants_single_threaded() { self.unloaded_single_threaded.take() } else { None }
    }

    pub fn add_single_threaded(&mut self, instances: Instances) {
        self.idle.extend(instances.into_iter().map(PooledInstance::single_threaded));
        self.has_single_threaded = true;
    }

    /// Returns the number of instances that are idle or running.
    pub fn instances_in_service(&self) -> usize {
        self.idle.len() + self.running_configured + self.running_single_threaded
    }

    /// Takes out the idle instances and the means to load more, so that the caller can free them
    /// after it has released the lock.
    pub fn take_all_instances(
        &mut self,
    ) -> (Vec<PooledInstance>, Option<(SingleThreadInstances, ModelLease)>) {
        (mem::take(&mut self.idle), self.unloaded_single_threaded.take())
    }

    /// Returns the number of queued requests plus the number of running batches.
    fn demand(&self) -> usize {
        self.queue.len() + self.running_configured + self.running_single_threaded
    }

    fn wants_single_threaded(&self) -> bool {
        self.tuner.as_ref().is_some_and(|tuner| tuner.wants_single_threaded(self.demand()))
    }

    /// Returns the count of running batches for this kind of instance.
    fn running_count(&mut self, instance: &PooledInstance) -> &mut usize {
        if instance.is_single_threaded() {
            &mut self.running_single_threaded
        } else {
            &mut self.running_configured
        }
    }
}

impl PooledInstance {
    fn configured((id, instance): (InstanceId, Box<dyn Instance>)) -> Self {
        Self { instance, jobs: Vec::new(), id: Some(id) }
    }

    fn single_threaded(instance: Box<dyn Instance>) -> Self {
        Self { instance, jobs: Vec::new(), id: None }
    }

    fn is_single_threaded(&self) -> bool {
        self.id.is_none()
    }

    /// Returns whether a reload has removed this instance. `configured_ids` is in rising order.
    fn is_removed(&self, configured_ids: &[InstanceId]) -> bool {
        self.id.is_some_and(|id| configured_ids.binary_search(&id).is_err())
    }

    /// Runs the jobs that have not been cancelled. Returns the timing of a lone request, if that
    /// predicts the duration of later requests.
    pub fn execute(&mut self, started: Instant) -> Option<RequestTiming> {
        for job in self.jobs.extract_if(.., |job| job.reply.is_cancelled()) {
            job.reply.abandon();
        }
        for job in &mut self.jobs {
            job.reply.start(started);
        }
        let dims = match &self.jobs[..] {
            [] => return None,
            [job] => Some(quick_path::input_dims(&job.request)),
            _ => None,
        };
        let cost = catch_unwind(AssertUnwindSafe(|| self.instance.execute(&mut self.jobs)));
        // A panic may leave jobs in the list. Dropping them answers them with an error.
        self.jobs.clear();
        match cost {
            Ok(ExecutionCost::FollowsShapes(duration)) => {
                dims.map(|dims| RequestTiming { dims, duration })
            }
            _ => None,
        }
    }
}
