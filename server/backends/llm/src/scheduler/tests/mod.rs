//! Tests the scheduler, the sampler and the real engine together, on small models with seeded weights.

mod invariance;
mod models;

use std::{collections::BTreeMap, sync::Arc};

use despina_cpu::{CpuExecutor, CpuOptions, Isa};
use despina_cuda::{CudaExecutor, CudaOptions, Gpu};
use despina_engine::{KvFormat, PAGE_TOKENS, PagedEngine, PrefixCache, Program};
use despina_generation::GenerateRequest;
use despina_models::{Checkpoint, Quantization};
use despina_text::{SamplingParams, Token};
use fastrand::Rng;
use tempfile::TempDir;

use self::models::VOCABULARY;
use super::*;
use crate::{forward_pass, sampling::PositionOutput, sequence_state::SequenceState};

/// The most draft tokens that a test gives one sequence in a step.
const MAX_DRAFTS: usize = 19;

/// How a test's engine and scheduler are made.
#[derive(Clone, Copy)]
struct Setup {
    /// Whether the first GPU computes in place of the CPU.
    is_on_gpu: bool,
    isa: Isa,
    threads: usize,
    kv: KvFormat,
    quantization: Option<Quantization>,
    sequences: usize,
    token_budget: usize,
    /// KV memory has the pages to run one sequence of this length, and `spare_pages` more.
    context: usize,
    spare_pages: usize,
}

impl Default for Setup {
    fn default() -> Self {
        Self {
            is_on_gpu: false,
            isa: Isa::best(),
            threads: 1,
            kv: KvFormat::F16,
            quantization: None,
            sequences: 8,
            token_budget: 64,
            context: 0,
            spare_pages: 0,
        }
    }
}

/// A request's id, and the index of one of its choices.
type ChoiceKey = (u64, usize);

fn key_of(state: &SequenceState) -> ChoiceKey {
    (state.request_id, state.choice)
}

/// Drives a scheduler and an engine as the engine core does, and records every output.
struct TestEngine {
    isa: Isa,
    engine: Box<dyn Engine>,
    scheduler: Scheduler<SequenceState>,
    outputs: BTreeMap<ChoiceKey, Vec<PositionOutput>>,
    cache_hits: BTreeMap<ChoiceKey, usize>,
    /// The outputs of another run. If there are any, this run drafts from them with some mistakes,
    /// and delays some tokens as a slow grammar would.
    oracle: BTreeMap<ChoiceKey, Vec<PositionOutput>>,
    rng: Rng,
    accepted_drafts: usize,
    rejected_drafts: usize,
    /// The last step's outputs for the sequences that were made to sit this step out.
    delayed: Vec<(ChoiceKey, PositionOutput)>,
}

impl TestEngine {
    fn new(model: &TempDir, setup: Setup) -> Self {
        let Setup { isa, threads, quantization, sequences, token_budget, .. } = setup;
        let model = Checkpoint::open(model.path()).unwrap().resolve().unwrap();
        let program = Program::lower(&model.spec, setup.kv);
        let geometry = if setup.is_on_gpu {
            CudaExecutor::kv_geometry_for(&program.kv_layout)
        } else {
            CpuExecutor::kv_geometry_for(&program.kv_layout)
        };
        let pages = geometry.pages_to_run(setup.context, token_budget) + setup.spare_pages;
        let engine: Box<dyn Engine> = if setup.is_on_gpu {
            let max_rows = token_budget + sequences * (1 + MAX_DRAFTS);
            let options = CudaOptions { threads, quantization, pages, max_rows };
            let gpu = Gpu::open(0).unwrap();
            let executor = CudaExecutor::load(&gpu, program, &model.tensors, &options).unwrap();
            Box::new(PagedEngine::new(executor, token_budget))
        } else {
            let options = CpuOptions { isa, threads, quantization, pages };
            let executor = CpuExecutor::load(program, &model.tensors, &options).unwrap();
            Box::new(PagedEngine::new(executor, token_budget))
        };
        let limits = SchedulerLimits { sequences, token_budget, kv_slots: pages * PAGE_TOKENS };
        Self {
            isa,
            engine,
            scheduler: Scheduler::new(limits),
            outputs: BTreeMap::new(),
            cache_hits: BTreeMap::new(),
            oracle: BTreeMap::new(),
            rng: Rng::with_seed(1),
            accepted_drafts: 0,
            rejected_drafts: 0,
            delayed: Vec::new(),
        }
    }

    fn plain(pages: usize, token_budget: usize) -> Self {
        let setup = Setup { token_budget, spare_pages: pages, ..Setup::default() };
        Self::new(&models::write(models::plain()), setup)
    }

    fn cache(&mut self) -> &mut dyn PrefixCache {
        self.engine.prefix_cache().unwrap()
    }

    fn add(&mut self, request_id: u64, request: &Arc<GenerateRequest>, choice: usize, salt: &[u8]) {
        let state = SequenceState::new(request_id, choice, Arc::clone(request));
        self.scheduler.add(state.into_sequence(salt.into()));
    }

    fn add_drafts_from_oracle(&mut self, scheduled: &[usize]) {
        for (chunk, &index) in scheduled.iter().enumerate() {
            let sequence = &mut self.scheduler.running[index];
            let key = key_of(&sequence.state);
            let Some(all) = self.oracle.get(&key) else { continue };
            let Some(done) = self.outputs.get(&key) else { continue };
            let mut draft_tokens = Vec::new();
            for output in all[done.len()..all.len() - 1].iter().take(self.rng.usize(..=MAX_DRAFTS))
            {
                let PositionOutput::Token(sampled) = output else { break };
                let is_mistake = self.rng.u8(..6) == 0;
                draft_tokens.push(if is_mistake { 0 } else { sampled.token });
            }
            if sequence.is_fully_scheduled() {
                sequence.add_drafts(&mut *self.engine, chunk, &draft_tokens);
            }
        }
    }

    /// Runs a step, and then pauses each sequence for which `pauses` returns true. Returns whether
    /// any sequence is left.
    fn step(&mut self, mut pauses: impl FnMut() -> bool) -> bool {
        let scheduled = self.scheduler.schedule(&mut *self.engine);
        self.add_drafts_from_oracle(&scheduled);
        let sequences: Vec<_> =
            scheduled.iter().map(|&index| &self.scheduler.running[index]).collect();
        let is_delayed: Vec<_> =
            scheduled.iter().map(|_| !self.oracle.is_empty() && self.rng.u8(..4) == 0).collect();
        let outputs = forward_pass::run(&mut *self.engine, self.isa, &sequences).unwrap();
        let mut due = std::mem::take(&mut self.delayed);
        for (chunk, output) in outputs {
            let sequence = &mut self.scheduler.running[scheduled[chunk]];
            sequence.is_sampling = is_delayed[chunk] && matches!(output, PositionOutput::Token(_));
            let list = if sequence.is_sampling { &mut self.delayed } else { &mut due };
            list.push((key_of(&sequence.state), output));
        }
        for (key, output) in due {
            let index = self.scheduler.position(|state| key_of(state) == key).unwrap();
            let sequence = self.scheduler.sequence_mut(index);
            sequence.is_sampling &= self.delayed.iter().any(|(delayed, _)| *delayed == key);
            if let PositionOutput::Token(sampled) = &output {
                let had_drafts = sequence.draft_count > 0;
                let was_drafted = sequence.append_token(&mut *self.engine, sampled.token);
                self.accepted_drafts += usize::from(was_drafted);
                self.rejected_drafts += usize::from(had_drafts && !was_drafted);
            }
            self.outputs.entry(key).or_default().push(output);
            self.cache_hits.insert(key, sequence.reused_tokens);
        }
        self.scheduler.retain_sequences(&mut *self.engine, |sequence| {
            sequence.is_paused = pauses();
            let request = &sequence.state.request;
            sequence.known_tokens().len() < request.prompt.len() + request.max_tokens
        });
        !(self.scheduler.running.is_empty() && self.scheduler.waiting.is_empty())
    }

    fn run_steps(&mut self, count: usize) {
        for _ in 0..count {
            self.step(|| false);
        }
    }

    fn finish(&mut self) {
        assert!((0..100_000).any(|_| !self.step(|| false)), "the scheduler is stuck");
        assert_eq!(self.engine.kv_usage(), 0.0);
    }
}

fn request(prompt: impl IntoIterator<Item = Token>, max_tokens: usize) -> Arc<GenerateRequest> {
    let prompt = prompt.into_iter().map(|token| token % VOCABULARY as Token).collect();
    Arc::new(GenerateRequest::of(
        prompt,
        SamplingParams { max_tokens: Some(max_tokens), ..SamplingParams::default() },
    ))
}

#[test]
fn prompts_that_arrive_together_compute_their_common_beginning_once() {
    let mut test = TestEngine::plain(200, 64);
    for index in 0..4 {
        test.add(index.into(), &request((0..320).chain([index]), 1), 0, b"");
    }
    test.finish();
    let computed = 4 * 321 - test.cache_hits.values().sum::<usize>();
    assert!(computed < 321 + 120, "{computed}");
}

#[test]
fn prompts_that_arrive_together_share_windows_and_recurrent_state() {
    // With recurrent state, a second prompt computes from the last checkpoint to where they part.
    for settings in [models::gpt_oss(), models::qwen3_5()] {
        let setup = Setup { spare_pages: 3000, ..Setup::default() };
        let mut test = TestEngine::new(&models::write(settings), setup);
        for index in 0..8 {
            test.add(index.into(), &request((0..592).chain([index]), 1), 0, b"");
        }
        test.finish();
        let computed = 8 * 593 - test.cache_hits.values().sum::<usize>();
        assert!(computed < 593 + 256, "{computed}");
    }
}

#[test]
fn a_request_with_many_choices_gives_up_recurrent_state_to_a_later_one() {
    let setup = Setup { context: 32, spare_pages: 40, ..Setup::default() };
    let mut test = TestEngine::new(&models::write(models::qwen3_5()), setup);
    add_group(&mut test, 0, vec![1; 3], 20, 12);
    test.run_steps(2);
    assert!((2..8).contains(&test.scheduler.running.len()), "memory is not what limits the batch");
    check_prompt_start(&mut test);
}

#[test]
fn a_short_prompt_does_not_wait_for_the_whole_of_a_long_one() {
    let mut test = TestEngine::plain(200, 64);
    test.add(0, &request(0..1000, 1), 0, b"");
    test.add(1, &request(5..15, 1), 0, b"");
    test.step(|| false);
    let answered: Vec<_> = test.outputs.keys().collect();
    assert_eq!(answered, [&(1, 0)]);
}

/// Adds the choices of one request.
fn add_group(
    test: &mut TestEngine,
    request_id: u64,
    prompt: Vec<Token>,
    n: usize,
    max_tokens: usize,
) {
    let sampling = SamplingParams { n, max_tokens: Some(max_tokens), ..SamplingParams::default() };
    let request = Arc::new(GenerateRequest {
        group: Some(request_id),
        ..GenerateRequest::of(prompt, sampling)
    });
    for choice in 0..n {
        test.add(request_id, &request, choice, b"");
    }
}

/// Adds a short request, which must get its token in the next two steps.
#[track_caller]
fn check_prompt_start(test: &mut TestEngine) {
    test.add(99, &request(50..60, 1), 0, b"");
    test.run_steps(2);
    assert!(test.outputs.contains_key(&(99, 0)));
    test.finish();
}

#[test]
fn a_request_with_many_choices_gives_up_batch_room_or_memory_to_a_later_one() {
    for pages in [200, 5] {
        let mut test = TestEngine::plain(pages, 64);
        add_group(&mut test, 0, vec![1; 3], 20, 12);
        test.run_steps(2);
        check_prompt_start(&mut test);
        assert!((0..20).all(|choice| test.outputs[&(0, choice)].len() == 12));
    }
}

#[test]
fn a_short_prompt_does_not_wait_for_any_number_of_long_ones() {
    let mut test = TestEngine::plain(600, 64);
    for index in 0..7 {
        test.add(index.into(), &request(index..index + 1000, 1), 0, b"");
    }
    test.run_steps(2);
    let admitted = test.scheduler.running.len() as u64;
    test.scheduler
        .retain_sequences(&mut *test.engine, |sequence| sequence.state.request_id < admitted);
    check_prompt_start(&mut test);
}

#[test]
fn a_short_prompt_passes_one_that_waits_for_memory_but_cannot_starve_it() {
    let mut test = TestEngine::plain(12, 256);
    test.add(0, &request(0..100, 20), 0, b"");
    test.add(1, &request(1..190, 1), 0, b"");
    let mut shorts = 2..;
    let steps = (0..100).position(|_| {
        test.add(shorts.next().unwrap(), &request(50..55, 3), 0, b"");
        test.step(|| false);
        test.outputs.contains_key(&(1, 0))
    });
    assert!(steps.is_some_and(|steps| steps < 30), "{steps:?}");
    assert!(test.outputs.contains_key(&(2, 0)));
}

#[test]
fn when_memory_runs_short_the_youngest_waits_and_all_finish() {
    let mut test = TestEngine::plain(6, 64);
    for index in 0..3 {
        test.add(index.into(), &request(index..index + 20, 70), 0, b"");
    }
    while test.scheduler.preemptions == 0 {
        test.step(|| false);
    }
    assert_eq!(test.scheduler.waiting[0].state.request_id, 2);
    test.finish();
    assert!(test.outputs.values().map(Vec::len).eq([70; 3]));
}
