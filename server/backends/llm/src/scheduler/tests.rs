//! Tests the scheduler, the sampler and the real engine together, on a small model with seeded weights.

use std::{collections::BTreeMap, fs, sync::Arc};

use despina_cpu::{CpuExecutor, CpuOptions, Isa};
use despina_engine::{KvFormat, PAGE_TOKENS, PagedEngine, Program};
use despina_generation::GenerateRequest;
use despina_models::{Checkpoint, Quantization};
use despina_text::{SamplingParams, Token};
use fastrand::Rng;
use serde_json::json;
use tempfile::TempDir;

use super::*;
use crate::{forward_pass, sampling::PositionOutput, sequence_state::SequenceState};

const VOCABULARY: usize = 97;

/// Writes a model in which no size is a whole number of vectors, and whose second layer has a sliding window.
fn write_model() -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    let mut rng = Rng::with_seed(1);
    let config = json!({
        "model_type": "qwen2", "vocab_size": VOCABULARY, "hidden_size": 40, "intermediate_size": 72,
        "num_hidden_layers": 3, "num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 20,
        "tie_word_embeddings": true, "use_sliding_window": true, "sliding_window": 150,
        "layer_types": ["full_attention", "sliding_attention", "full_attention"],
    });
    let each_layer: [(&str, &[usize]); 10] = [
        ("input_layernorm.weight", &[40]),
        ("post_attention_layernorm.weight", &[40]),
        ("self_attn.q_proj.weight", &[120, 40]),
        ("self_attn.q_proj.bias", &[120]),
        ("self_attn.k_proj.weight", &[40, 40]),
        ("self_attn.v_proj.weight", &[40, 40]),
        ("self_attn.o_proj.weight", &[40, 120]),
        ("mlp.gate_proj.weight", &[72, 40]),
        ("mlp.up_proj.weight", &[72, 40]),
        ("mlp.down_proj.weight", &[40, 72]),
    ];
    let layers = (0..3)
        .flat_map(|index| each_layer.map(|(name, dims)| (format!("layers.{index}.{name}"), dims)));
    let others = [
        ("embed_tokens.weight".to_owned(), &[VOCABULARY, 40][..]),
        ("norm.weight".to_owned(), &[40]),
    ];
    let mut header = json!({});
    let mut data = Vec::new();
    for (name, dims) in layers.chain(others) {
        let start = data.len();
        let middle = if dims.len() == 1 { 1.0 } else { 0.0 };
        data.extend(
            (0..dims.iter().product())
                .flat_map(|_: usize| (middle + rng.f32() - 0.5).to_le_bytes()),
        );
        header[format!("model.{name}")] =
            json!({"dtype": "F32", "shape": dims, "data_offsets": [start, data.len()]});
    }
    let header = header.to_string().into_bytes();
    let file = [&header.len().to_le_bytes()[..], &header, &data].concat();
    fs::write(folder.path().join("model.safetensors"), file).unwrap();
    fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    folder
}

/// A request's id, and the index of one of its choices.
type ChoiceKey = (u64, usize);

fn key_of(state: &SequenceState) -> ChoiceKey {
    (state.request_id, state.choice)
}

/// Drives a scheduler and an engine as the engine core does, and records every output.
struct TestEngine {
    isa: Isa,
    engine: PagedEngine<CpuExecutor>,
    scheduler: Scheduler<SequenceState>,
    outputs: BTreeMap<ChoiceKey, Vec<PositionOutput>>,
    cache_hits: BTreeMap<ChoiceKey, usize>,
    /// The outputs of another run. If there are any, this run drafts from them with some mistakes,
    /// and delays some tokens as a slow grammar would.
    oracle: BTreeMap<ChoiceKey, Vec<PositionOutput>>,
    rng: Rng,
    accepted_drafts: usize,
    /// The last step's outputs for the sequences that were made to sit this step out.
    delayed: Vec<(ChoiceKey, PositionOutput)>,
}

impl TestEngine {
    fn new(model: &TempDir, options: &CpuOptions, kv: KvFormat, limits: SchedulerLimits) -> Self {
        let checkpoint = Checkpoint::open(model.path()).unwrap();
        let model = checkpoint.resolve().unwrap();
        let executor = CpuExecutor::load(Program::lower(&model.spec, kv), &model.tensors, options);
        Self {
            isa: options.isa,
            engine: PagedEngine::new(executor.unwrap()),
            scheduler: Scheduler::new(limits),
            outputs: BTreeMap::new(),
            cache_hits: BTreeMap::new(),
            oracle: BTreeMap::new(),
            rng: Rng::with_seed(1),
            accepted_drafts: 0,
            delayed: Vec::new(),
        }
    }

    fn plain(pages: usize, token_budget: usize) -> Self {
        let options = CpuOptions { isa: Isa::best(), threads: 1, quantization: None, pages };
        Self::new(
            &write_model(),
            &options,
            KvFormat::F16,
            SchedulerLimits { sequences: 8, token_budget, kv_tokens: pages * PAGE_TOKENS },
        )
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
            for output in all[done.len()..all.len() - 1].iter().take(self.rng.usize(..20)) {
                let PositionOutput::Token(sampled) = output else { break };
                let is_mistake = self.rng.u8(..6) == 0;
                draft_tokens.push(if is_mistake { 0 } else { sampled.token });
            }
            if sequence.is_fully_scheduled() {
                sequence.add_drafts(&mut self.engine, chunk, &draft_tokens);
            }
        }
    }

    /// Runs a step, and then pauses each sequence for which `pauses` returns true. Returns whether
    /// any sequence is left.
    fn step(&mut self, mut pauses: impl FnMut() -> bool) -> bool {
        let scheduled = self.scheduler.schedule(&mut self.engine);
        self.add_drafts_from_oracle(&scheduled);
        let sequences: Vec<_> =
            scheduled.iter().map(|&index| &self.scheduler.running[index]).collect();
        let is_delayed: Vec<_> =
            scheduled.iter().map(|_| !self.oracle.is_empty() && self.rng.u8(..4) == 0).collect();
        let outputs = forward_pass::run(&mut self.engine, self.isa, &sequences).unwrap();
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
                let was_drafted = sequence.append_token(&mut self.engine, sampled.token);
                self.accepted_drafts += usize::from(was_drafted);
            }
            self.outputs.entry(key).or_default().push(output);
            self.cache_hits.insert(key, sequence.reused_tokens);
        }
        self.scheduler.retain_sequences(&mut self.engine, |sequence| {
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

/// Makes a request whose prompt begins as one of `stems` does.
fn random_request(rng: &mut Rng, stems: &[Vec<Token>]) -> Arc<GenerateRequest> {
    let mut prompt = stems[rng.usize(..stems.len())].clone();
    prompt.truncate(rng.usize(..prompt.len()));
    prompt.extend((0..rng.usize(1..40)).map(|_| rng.u32(..VOCABULARY as u32)));
    let sampling = SamplingParams {
        n: rng.usize(1..3),
        max_tokens: Some(rng.usize(1..50)),
        temperature: [0.0, 1.0, 3.0][rng.usize(..3)],
        top_p: [1.0, 0.9][rng.usize(..2)],
        repetition_penalty: [1.0, 1.3][rng.usize(..2)],
        seed: Some(rng.u64(..)),
        logprobs: Some(3),
        prompt_logprobs: (rng.u8(..4) == 0).then_some(1),
        ..SamplingParams::default()
    };
    Arc::new(GenerateRequest { group: Some(rng.u64(..3)), ..GenerateRequest::of(prompt, sampling) })
}

#[test]
fn tokens_and_scores_do_not_depend_on_the_batch_the_chunks_the_cache_drafts_delays_or_preemption() {
    let model = write_model();
    let isas: Vec<_> = Isa::available().collect();
    let mut preemptions = 0;
    let mut cache_hits = 0;
    let mut accepted_drafts = 0;
    for seed in 0..36 {
        let rng = &mut Rng::with_seed(seed);
        let stems: [Vec<Token>; 2] =
            std::array::from_fn(|_| (0..330).map(|_| rng.u32(..VOCABULARY as u32)).collect());
        let requests: Vec<_> = (0..rng.usize(2..8)).map(|_| random_request(rng, &stems)).collect();
        let choices = (0..).zip(&requests).flat_map(|(index, request)| {
            (0..request.sampling.n).map(move |choice| (index, request, choice))
        });
        let isa = isas[seed as usize % isas.len()];
        let kv = [KvFormat::F16, KvFormat::Int8][rng.usize(..2)];
        let quantization =
            [None, Some(Quantization::Q8_0), Some(Quantization::Q4_0)][rng.usize(..3)];

        // The reference runs each choice alone, on one thread, in one chunk, with nothing to reuse.
        let options = CpuOptions { isa, threads: 1, quantization, pages: 32 };
        let mut alone = TestEngine::new(
            &model,
            &options,
            kv,
            SchedulerLimits { sequences: 1, token_budget: 1024, kv_tokens: 32 * PAGE_TOKENS },
        );
        for (request_id, request, choice) in choices.clone() {
            alone.add(request_id, request, choice, &[request_id as u8, choice as u8]);
            alone.finish();
        }

        let longest =
            requests.iter().map(|request| request.prompt.len() + request.max_tokens).max().unwrap();
        let pages = longest.div_ceil(16) + [0, 3, 200][rng.usize(..3)];
        let options = CpuOptions { threads: rng.usize(1..5), pages, ..options };
        let limits = SchedulerLimits {
            sequences: rng.usize(2..12),
            token_budget: [1, 7, 16, 45, 256][rng.usize(..5)],
            kv_tokens: pages * PAGE_TOKENS,
        };
        let mut mixed = TestEngine::new(&model, &options, kv, limits);
        if seed % 2 == 0 {
            mixed.oracle.clone_from(&alone.outputs);
        }
        for (request_id, request, choice) in choices {
            mixed.add(request_id, request, choice, b"");
            for _ in 0..[0, 0, 3, 40][rng.usize(..4)] {
                mixed.step(|| rng.u8(..30) == 0);
            }
        }
        mixed.finish();

        // Debug output tells every two floats apart, even the zeros.
        assert_eq!(format!("{:?}", mixed.outputs), format!("{:?}", alone.outputs), "seed {seed}");
        assert_eq!(alone.cache_hits.values().sum::<usize>(), 0);
        preemptions += mixed.scheduler.preemptions;
        accepted_drafts += mixed.accepted_drafts;
        cache_hits += mixed.cache_hits.values().sum::<usize>();
    }
    assert!(
        preemptions > 10 && cache_hits > 1000 && accepted_drafts > 500,
        "too easy: {preemptions} pre-emptions, {cache_hits} cached tokens, {accepted_drafts} accepted drafts"
    );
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
        .retain_sequences(&mut test.engine, |sequence| sequence.state.request_id < admitted);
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
