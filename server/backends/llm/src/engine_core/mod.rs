//! One step for all of an instance's requests: admit, schedule, compute, sample and respond.
//!
//! This file holds the step itself. `outputs` applies what a step has produced to the requests, and
//! `constrained` exchanges logits and tokens with the threads of constrained requests. `device` looks
//! after the instance's GPU.

mod active_request;
mod constrained;
mod device;
mod outputs;
mod waiting;

use std::{
    collections::BTreeMap,
    sync::{Arc, mpsc},
    time::Instant,
};

use despina_core::{kv_events::KvEventLog, statistics::Phases};
use despina_cpu::Isa;
use despina_engine::{Engine, MemoryReservation, PrefixCache};
use despina_tensor::Result;
use despina_text::Language;
use parking_lot::Mutex;

pub use self::waiting::WaitingRequest;
use self::{active_request::ActiveRequest, waiting::WaitingQueue};
use crate::{
    engines::{GpuKvMemory, LoadedInstance},
    forward_pass,
    metrics::Metrics,
    sampling::{
        PositionOutput,
        guided::{GuidedContext, GuidedOutput},
    },
    scheduler::{Scheduler, SchedulerLimits},
    sequence_state::SequenceState,
    speculation::StepCostModel,
    threads::ModelThreads,
};

/// Requests that have ended and still need their last response, each with how it ended.
type EndedRequests = Vec<(ActiveRequest, Result<()>)>;

/// What all the instances of a model are started with.
pub struct InstanceSetup {
    pub language: Arc<Language>,
    /// The instruction set for sampling on the CPU.
    pub isa: Isa,
    /// See [`SchedulerLimits`].
    pub sequences: usize,
    pub token_budget: usize,
    /// The most draft tokens that one sequence gets in one step, if the engine supports them.
    pub max_draft_tokens: usize,
    /// The log of KV events, or `None` if the server is not in a cluster.
    pub kv_events: Option<Arc<KvEventLog>>,
    pub threads: ModelThreads,
}

/// An instance's engine, its scheduler and its requests. Only the engine loop's thread touches it.
pub struct EngineCore {
    /// The instance's number among those of its model.
    number: usize,
    language: Arc<Language>,
    pub metrics: Arc<Mutex<Metrics>>,
    kv_events: Option<Arc<KvEventLog>>,
    /// The most draft tokens that one sequence gets in one step. Speculation is off if this is 0.
    max_draft_tokens: usize,
    cost_model: StepCostModel,
    /// The engine is dropped before the two claims on its memory that follow it.
    engine: Box<dyn Engine>,
    gpu_memory: Option<GpuKvMemory>,
    _reservation: Option<MemoryReservation>,
    isa: Isa,
    scheduler: Scheduler<SequenceState>,
    waiting: WaitingQueue,
    /// The requests that have left the waiting queue, by id. An older request has a lower id.
    active: BTreeMap<u64, ActiveRequest>,
    last_request_id: u64,
    /// The number of the current step.
    step_number: u64,
    guided_context: GuidedContext,
    guided_outputs: mpsc::Receiver<GuidedOutput>,
}

impl EngineCore {
    pub fn new(number: usize, instance: LoadedInstance, setup: &InstanceSetup) -> Self {
        let LoadedInstance { engine, kv_slots, gpu_memory, reservation } = instance;
        let &InstanceSetup { isa, sequences, token_budget, .. } = setup;
        let limits = SchedulerLimits { sequences, token_budget, kv_slots };
        let threads = setup.threads.clone();
        let (outputs, guided_outputs) = mpsc::channel();
        let mut core = Self {
            number,
            language: Arc::clone(&setup.language),
            metrics: Arc::default(),
            kv_events: setup.kv_events.clone(),
            max_draft_tokens: if engine.supports_drafts() { setup.max_draft_tokens } else { 0 },
            cost_model: match gpu_memory {
                Some(_) => StepCostModel::for_gpu(),
                None => StepCostModel::default(),
            },
            engine,
            gpu_memory,
            _reservation: reservation,
            isa,
            scheduler: Scheduler::new(limits),
            waiting: WaitingQueue::default(),
            active: BTreeMap::new(),
            last_request_id: 0,
            step_number: 0,
            guided_context: GuidedContext { isa, threads, outputs },
            guided_outputs,
        };
        // The engine records KV events only from the first time that it is asked for them.
        core.publish_kv_events();
        core
    }

    pub fn is_idle(&self) -> bool {
        self.active.is_empty() && self.waiting.is_empty()
    }

    pub fn add_request(&mut self, request: WaitingRequest) {
        self.waiting.add(request);
    }

    /// Runs `task` on the engine's prefix cache, or drops it if the engine has no such cache.
    pub fn with_prefix_cache(&mut self, task: impl FnOnce(&mut dyn PrefixCache)) {
        if let Some(cache) = self.engine.prefix_cache() {
            task(cache);
        }
        self.publish_kv_events();
    }

    /// Moves the engine's new KV events to the log, from which gateways learn what is cached here.
    fn publish_kv_events(&mut self) {
        if let Some(log) = &self.kv_events
            && let Some(cache) = self.engine.prefix_cache()
        {
            let events = cache.take_events();
            log.record(
                self.number,
                events.iter().map(|event| (event.key.short(), event.is_stored)),
            );
        }
    }

    /// Runs one step. Returns whether any request made progress.
    ///
    /// An error means that the device has failed for good. No token of that step has gone out, and
    /// all that is left to do is [`Self::shut_down`].
    pub fn step(&mut self) -> Result<bool> {
        self.check_device()?;
        self.step_number += 1;
        self.waiting.update();
        self.update_sequences();
        self.add_sequences();

        let started = Instant::now();
        let scheduled = self.scheduler.schedule(&mut *self.engine);
        self.mark_started(&scheduled, started);
        let draft_count = self.speculate(&scheduled);
        // This comes before the pass, since a request that is routed here from now on will find
        // the pages that the pass computes.
        self.publish_kv_events();

        let outputs = self.run_forward_pass(&scheduled, draft_count, started);
        self.check_device()?;
        let mut ended = match outputs {
            Ok(outputs) => self.apply_outputs(
                outputs.into_iter().map(|(chunk, output)| (scheduled[chunk], output)),
            ),
            Err(error) => {
                // After a failed step, the engine needs every running sequence to be freed.
                let running = self.scheduler.running.iter();
                let failed =
                    running.filter_map(|sequence| self.active.remove(&sequence.state.request_id));
                failed.map(|active| (active, Err(error.clone()))).collect()
            }
        };
        let has_guided_outputs = self.collect_guided(&scheduled, started.elapsed(), &mut ended);
        let finished = self.active.extract_if(.., |_, active| active.answer.is_finished());
        ended.extend(finished.map(|(_, active)| (active, Ok(()))));

        // This comes before the responses, so that a caller never sees metrics that trail its answer.
        self.update_sequences();
        // A checkpoint is cached only after its step.
        self.publish_kv_events();
        self.send_responses(ended);
        self.resize_kv_memory()?;
        Ok(!scheduled.is_empty() || has_guided_outputs)
    }

    /// Gives the scheduler the choices that it could run next, from the groups that have the fewest.
    fn add_sequences(&mut self) {
        let max_running = self.scheduler.limits().sequences;
        let mut groups = self.scheduler.group_counts();
        while groups.has_room_for(0, max_running) {
            let next_active = self
                .active
                .iter()
                .filter(|(_, active)| active.has_choice_to_schedule())
                .map(|(&id, active)| (groups.count(active.answer.request.group), id))
                .min();
            // A waiting request goes before an active one only if its group is smaller.
            let next_waiting = self.waiting.next(&groups).filter(|next| {
                next_active.is_none_or(|(group_size, _)| next.group_size < group_size)
            });
            let id = match (next_waiting, next_active) {
                (Some(next), _) if groups.has_room_for(next.group_size, max_running) => {
                    self.activate(next.index)
                }
                (None, Some((group_size, id))) if groups.has_room_for(group_size, max_running) => {
                    id
                }
                _ => return,
            };
            if let Some(active) = self.active.get_mut(&id)
                && let Some(mut sequence) = active.next_sequence(id)
            {
                sequence.long_rope_after = self.language.long_rope_after;
                groups.add(sequence.group);
                self.scheduler.add(sequence);
            }
        }
    }

    /// Makes the waiting request at `index` active, and returns its id.
    fn activate(&mut self, index: usize) -> u64 {
        let waiting = self.waiting.remove(index).expect("it has just been found");
        self.last_request_id += 1;
        let active = ActiveRequest::new(waiting, &self.language.tokenizer);
        self.active.insert(self.last_request_id, active);
        self.last_request_id
    }

    /// Ends the queue time of each request that is scheduled for the first time.
    fn mark_started(&mut self, scheduled: &[usize], now: Instant) {
        for &index in scheduled {
            let id = self.scheduler.running[index].state.request_id;
            if let Some(active) = self.active.get_mut(&id)
                && active.permit.take().is_some()
            {
                active.reply.start(now);
            }
        }
    }

    /// Spends what is left of the token budget on draft tokens. Returns how many were added.
    fn speculate(&mut self, scheduled: &[usize]) -> usize {
        let budget = self.cost_model.budget(self.scheduler.scheduled_tokens);
        let mut budget = budget.repeating_drafts(!self.engine.keeps_drafts());
        let spare_tokens = self.scheduler.spare_tokens();
        let mut draft_count = 0;
        for (chunk, &index) in scheduled.iter().enumerate() {
            let max_drafts = self.max_draft_tokens.min(spare_tokens - draft_count);
            let sequence = &mut self.scheduler.running[index];
            sequence.speculate(&mut *self.engine, chunk, max_drafts, &mut budget);
            draft_count += sequence.draft_count;
        }
        self.metrics.lock().draft_tokens += draft_count as u64;
        draft_count
    }

    /// Computes the scheduled chunks, and records what that cost.
    fn run_forward_pass(
        &mut self,
        scheduled: &[usize],
        draft_count: usize,
        started: Instant,
    ) -> Result<Vec<(usize, PositionOutput)>> {
        let sequences: Vec<_> =
            scheduled.iter().map(|&index| &self.scheduler.running[index]).collect();
        if let Some(log) = &self.kv_events {
            log.set_stepping(self.number, true);
        }
        let outputs = forward_pass::run(&mut *self.engine, self.isa, &sequences);
        if let Some(log) = &self.kv_events {
            log.set_stepping(self.number, false);
        }
        let is_decode_only = self.scheduler.scheduled_tokens == scheduled.len();
        if !scheduled.is_empty() && is_decode_only {
            self.cost_model.observe(scheduled.len() + draft_count, started.elapsed().as_secs_f64());
        }
        // The statistics are the model's, so any request's reply leads to them.
        if let Some(first) = sequences.first()
            && let Some(active) = self.active.get(&first.state.request_id)
        {
            let phases = Phases { started, inputs_ready: started, computed: None };
            active.reply.statistics().record_execution(scheduled.len(), phases);
        }
        outputs
    }

    /// Frees the sequences that have finished or lost their caller, and pauses those whose caller
    /// is slow to read.
    fn update_sequences(&mut self) {
        for (_, cancelled) in self.active.extract_if(.., |_, active| active.reply.is_cancelled()) {
            cancelled.reply.abandon();
        }
        self.scheduler.retain_sequences(&mut *self.engine, |sequence| {
            let Some(active) = self.active.get(&sequence.state.request_id) else { return false };
            sequence.is_paused = active.is_paused();
            !active.is_choice_finished(sequence.state.choice)
        });
        self.update_gauges();
    }

    fn update_gauges(&self) {
        let mut running_ids: Vec<_> =
            self.scheduler.running.iter().map(|sequence| sequence.state.request_id).collect();
        running_ids.sort_unstable();
        running_ids.dedup();
        let started = self.active.values().filter(|active| active.permit.is_none()).count();
        let mut metrics = self.metrics.lock();
        metrics.running = running_ids.len();
        metrics.interrupted = started.saturating_sub(running_ids.len());
        metrics.kv_usage = self.engine.kv_usage();
        metrics.preemptions = self.scheduler.preemptions;
    }
}
