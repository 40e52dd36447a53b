//! The simulation's clock, which orders arrivals and each worker's steps. Messages take no time.

use std::{cmp::Reverse, collections::BinaryHeap, time::Instant};

use despina_cluster::router::{Load, PromptBlocks, Reservation};
use despina_engine::PrefixKey;
use despina_llm::scheduler::ScheduledSequence;

use crate::{
    rules::{RoutingRule, RuleRouter},
    trace::{TraceRequest, block_keys},
    worker::SimulatedWorker,
};

/// What one simulation measured. Each list has a value for each request.
#[derive(Default)]
pub struct Measurements {
    pub cached_tokens: usize,
    /// The simulated time to the first token.
    pub first_token_ms: Vec<f64>,
    /// The simulated time to the last token.
    pub whole_request_ms: Vec<f64>,
    /// The real time that the router took.
    pub decision_us: Vec<f64>,
}

struct Simulation<'a> {
    requests: &'a [TraceRequest],
    router: RuleRouter,
    workers: Vec<SimulatedWorker>,
    /// For each step that is under way, the microsecond at which it ends, and its worker.
    step_ends: BinaryHeap<Reverse<(u64, usize)>>,
    /// Each request that has arrived, by its number, or `None` once it has ended.
    in_flight: Vec<Option<RoutedRequest>>,
    measured: Measurements,
}

struct RoutedRequest {
    reservation: Reservation,
    block_hashes: Vec<u64>,
}

pub fn simulate(
    requests: &[TraceRequest],
    workers: usize,
    kv_tokens: usize,
    rule: RoutingRule,
) -> Measurements {
    let mut simulation = Simulation {
        requests,
        router: RuleRouter::new(rule, workers),
        workers: (0..workers).map(|_| SimulatedWorker::new(kv_tokens)).collect(),
        step_ends: BinaryHeap::new(),
        in_flight: Vec::new(),
        measured: Measurements::default(),
    };
    for request in requests {
        simulation.run_until(1000 * request.timestamp);
        simulation.route(request);
    }
    simulation.run_until(u64::MAX);
    assert_eq!(simulation.measured.whole_request_ms.len(), requests.len(), "a request never ended");
    simulation.measured
}

impl Simulation<'_> {
    fn run_until(&mut self, until_us: u64) {
        while let Some(&Reverse((now_us, worker))) = self.step_ends.peek()
            && now_us <= until_us
        {
            self.step_ends.pop();
            self.end_step(worker, now_us);
            self.begin_step(worker, now_us);
        }
    }

    fn route(&mut self, request: &TraceRequest) {
        let tokens = request.tokens();
        let block_hashes: Vec<_> = block_keys(&tokens).into_iter().map(PrefixKey::short).collect();
        let began = Instant::now();
        let reservation =
            self.router.reserve(PromptBlocks { tokens: tokens.len(), block_hashes: &block_hashes });
        self.measured.decision_us.push(1e6 * began.elapsed().as_secs_f64());

        let worker = reservation.worker.get();
        let number = self.in_flight.len();
        let logits_from = tokens.len() - 1;
        self.workers[worker].scheduler.add(ScheduledSequence::new(
            number,
            tokens,
            logits_from,
            [].into(),
        ));
        self.in_flight.push(Some(RoutedRequest { reservation, block_hashes }));
        let is_idle = self.workers[worker].chunks.is_empty();
        if is_idle {
            self.begin_step(worker, 1000 * request.timestamp);
        }
    }

    fn begin_step(&mut self, worker: usize, now_us: u64) {
        if let Some(step_ms) = self.workers[worker].plan_step() {
            self.step_ends.push(Reverse((now_us + (1000.0 * step_ms) as u64, worker)));
        }
        let events = self.workers[worker].engine.pool.take_events();
        let changes: Vec<_> =
            events.iter().map(|event| event.key.short() | u64::from(event.is_stored)).collect();
        self.router.inner.update(self.router.worker_indices[worker], Load::default(), &changes);
    }

    fn end_step(&mut self, worker: usize, now_us: u64) {
        let Self { requests, router, workers, in_flight, measured, .. } = self;
        let SimulatedWorker { scheduler, engine, chunks } = &mut workers[worker];
        for (&index, &samples) in chunks.iter().zip(&engine.chunk_samples) {
            if !samples {
                continue;
            }
            let sequence = &mut scheduler.running[index];
            let number = sequence.state;
            let request = &requests[number];
            let elapsed_ms = now_us as f64 / 1000.0 - request.timestamp as f64;
            // No later prompt has this token, since the trace does not say which prompts would.
            sequence.tokens.push(u32::MAX - number as u32);
            let generated = sequence.tokens.len() - request.input_length;
            if generated == 1 {
                if let Some(routed) = &mut in_flight[number] {
                    router.mark_prefill_complete(&mut routed.reservation);
                }
                measured.first_token_ms.push(elapsed_ms);
                measured.cached_tokens += sequence.reused_tokens.min(request.input_length);
            }
            if generated >= request.output_length
                && let Some(routed) = in_flight[number].take()
            {
                router.release(routed.reservation, &routed.block_hashes);
                measured.whole_request_ms.push(elapsed_ms);
            }
        }
        scheduler.retain_sequences(engine, |sequence| in_flight[sequence.state].is_some());
    }
}
