//! The scheduler, the sampler and the real engine together, on a small model with seeded weights.

use std::{collections::BTreeMap, fs};

use despina_cpu::{CpuExecutor, CpuOptions, Isa};
use despina_engine::{KvFormat, PagedEngine, Program};
use despina_generation::GenerateRequest;
use despina_models::{Checkpoint, Quantization};
use despina_text::Sampling;
use fastrand::Rng;
use serde_json::json;
use tempfile::TempDir;

use super::*;
use crate::owner::{Outcome, Owner, compute};

const VOCABULARY: usize = 97;

/// No size is a whole number of vectors, and the second layer has a sliding window.
fn write_model() -> TempDir {
    let (folder, mut rng) = (tempfile::tempdir().unwrap(), Rng::with_seed(1));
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
    let layers =
        (0..3).flat_map(|at| each_layer.map(|(name, dims)| (format!("layers.{at}.{name}"), dims)));
    let others = [
        ("embed_tokens.weight".to_owned(), &[VOCABULARY, 40][..]),
        ("norm.weight".to_owned(), &[40]),
    ];
    let (mut header, mut data) = (json!({}), Vec::new());
    for (name, dims) in layers.chain(others) {
        let (start, middle) = (data.len(), if dims.len() == 1 { 1.0 } else { 0.0 });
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

struct Rig {
    isa: Isa,
    engine: PagedEngine<CpuExecutor>,
    scheduler: Scheduler<Owner>,
    /// By stream and choice.
    outcomes: BTreeMap<(u64, usize), Vec<Outcome>>,
    reused: BTreeMap<(u64, usize), usize>,
    /// What another rig gave, from which this one guesses, with some mistakes.
    oracle: BTreeMap<(u64, usize), Vec<Outcome>>,
    rng: Rng,
    right_guesses: usize,
    /// What the last step gave for the sequences that were made to sit this one out.
    late: Vec<((u64, usize), Outcome)>,
}

impl Rig {
    fn new(model: &TempDir, options: &CpuOptions, kv: KvFormat, limits: Limits) -> Self {
        let checkpoint = Checkpoint::open(model.path()).unwrap();
        let model = checkpoint.resolve(limits.kv_tokens).unwrap();
        let executor = CpuExecutor::load(Program::lower(&model.spec, kv), &model.tensors, options);
        let engine = PagedEngine::new(executor.unwrap());
        let rng = Rng::with_seed(1);
        let (outcomes, reused, oracle, right_guesses) = Default::default();
        Self {
            isa: options.isa,
            engine,
            scheduler: Scheduler::new(limits),
            outcomes,
            reused,
            oracle,
            rng,
            right_guesses,
            late: Vec::new(),
        }
    }

    fn plain(pages: usize, step_tokens: usize) -> Self {
        let options = CpuOptions { isa: Isa::best(), threads: 1, quantization: None, pages };
        Self::new(
            &write_model(),
            &options,
            KvFormat::F16,
            Limits { sequences: 8, step_tokens, kv_tokens: pages * PAGE_TOKENS },
        )
    }

    fn add(&mut self, stream: u64, order: &Arc<GenerateRequest>, choice: usize, salt: &[u8]) {
        self.scheduler.add(Owner::new(stream, choice, Arc::clone(order)).into_entry(salt.into()));
    }

    /// Gives whether any sequence is left.
    fn step(&mut self, mut pauses: impl FnMut() -> bool) -> bool {
        let chunks = self.scheduler.plan(&mut self.engine);
        for (chunk, &at) in chunks.iter().enumerate() {
            let entry = &mut self.scheduler.running[at];
            let key = (entry.owner.stream, entry.owner.choice);
            let (Some(all), Some(done)) = (self.oracle.get(&key), self.outcomes.get(&key)) else {
                continue;
            };
            let coming = all[done.len()..all.len() - 1].iter().take(self.rng.usize(..20));
            let guesses = Vec::from_iter(coming.map_while(|outcome| match outcome {
                Outcome::Token(token, ..) => Some(if self.rng.u8(..6) == 0 { 0 } else { *token }),
                _ => None,
            }));
            if entry.is_due() {
                entry.guess(&mut self.engine, chunk, &guesses);
            }
        }
        let entries: Vec<_> = chunks.iter().map(|&at| &self.scheduler.running[at]).collect();
        let key = |owner: &Owner| (owner.stream, owner.choice);
        let is_late =
            Vec::from_iter(chunks.iter().map(|_| !self.oracle.is_empty() && self.rng.u8(..4) == 0));
        let outcomes = compute(&mut self.engine, self.isa, &entries).unwrap();
        let mut due = std::mem::take(&mut self.late);
        for (chunk, outcome) in outcomes {
            let entry = &mut self.scheduler.running[chunks[chunk]];
            entry.is_sampling = is_late[chunk] && matches!(outcome, Outcome::Token(..));
            let list = if entry.is_sampling { &mut self.late } else { &mut due };
            list.push((key(&entry.owner), outcome));
        }
        for (sought, outcome) in due {
            let at = self.scheduler.position(|owner| key(owner) == sought).unwrap();
            let entry = self.scheduler.entry_mut(at);
            entry.is_sampling &= self.late.iter().any(|late| late.0 == sought);
            let key = sought;
            if let Outcome::Token(token, ..) = outcome {
                self.right_guesses += usize::from(entry.extend(&mut self.engine, token));
            }
            self.outcomes.entry(key).or_default().push(outcome);
            self.reused.insert(key, entry.reused);
        }
        self.scheduler.review(&mut self.engine, |entry| {
            entry.is_paused = pauses();
            entry.known().len() < entry.owner.order.prompt.len() + entry.owner.order.max_tokens
        });
        !(self.scheduler.running.is_empty() && self.scheduler.waiting.is_empty())
    }

    fn finish(&mut self) {
        assert!((0..100_000).any(|_| !self.step(|| false)), "the scheduler is stuck");
        assert_eq!(self.engine.kv_usage(), 0.0);
    }
}

fn order(prompt: impl IntoIterator<Item = Token>, max_tokens: usize) -> Arc<GenerateRequest> {
    let prompt = prompt.into_iter().map(|token| token % VOCABULARY as Token).collect();
    Arc::new(GenerateRequest::of(
        prompt,
        Sampling { max_tokens: Some(max_tokens), ..Sampling::default() },
    ))
}

/// Its prompt begins as one of `stems` does.
fn random_order(rng: &mut Rng, stems: &[Vec<Token>]) -> Arc<GenerateRequest> {
    let mut prompt = stems[rng.usize(..stems.len())].clone();
    prompt.truncate(rng.usize(..prompt.len()));
    prompt.extend((0..rng.usize(1..40)).map(|_| rng.u32(..VOCABULARY as u32)));
    let sampling = Sampling {
        n: rng.usize(1..3),
        max_tokens: Some(rng.usize(1..50)),
        temperature: [0.0, 1.0, 3.0][rng.usize(..3)],
        top_p: [1.0, 0.9][rng.usize(..2)],
        repetition_penalty: [1.0, 1.3][rng.usize(..2)],
        seed: Some(rng.u64(..)),
        logprobs: Some(3),
        prompt_logprobs: (rng.u8(..4) == 0).then_some(1),
        ..Sampling::default()
    };
    Arc::new(GenerateRequest { group: Some(rng.u64(..3)), ..GenerateRequest::of(prompt, sampling) })
}

#[test]
fn tokens_and_scores_do_not_depend_on_the_batch_the_chunks_the_cache_guesses_delays_or_preemption()
{
    let (model, isas) = (write_model(), Vec::from_iter(Isa::available()));
    let (mut preemptions, mut reused, mut right_guesses) = (0, 0, 0);
    for seed in 0..36 {
        let rng = &mut Rng::with_seed(seed);
        let stems =
            [(); 2].map(|()| Vec::from_iter((0..330).map(|_| rng.u32(..VOCABULARY as u32))));
        let orders = Vec::from_iter((0..rng.usize(2..8)).map(|_| random_order(rng, &stems)));
        let choices = (0..)
            .zip(&orders)
            .flat_map(|(at, order)| (0..order.sampling.n).map(move |choice| (at, order, choice)));
        let (isa, kv) =
            (isas[seed as usize % isas.len()], [KvFormat::F16, KvFormat::Int8][rng.usize(..2)]);
        let quantization =
            [None, Some(Quantization::Q8_0), Some(Quantization::Q4_0)][rng.usize(..3)];

        // Each choice alone, on one thread, in one chunk, with nothing to reuse.
        let options = CpuOptions { isa, threads: 1, quantization, pages: 32 };
        let mut alone = Rig::new(
            &model,
            &options,
            kv,
            Limits { sequences: 1, step_tokens: 1024, kv_tokens: 32 * PAGE_TOKENS },
        );
        for (stream, order, choice) in choices.clone() {
            alone.add(stream, order, choice, &[stream as u8, choice as u8]);
            alone.finish();
        }

        let longest =
            orders.iter().map(|order| order.prompt.len() + order.max_tokens).max().unwrap();
        let pages = longest.div_ceil(16) + [0, 3, 200][rng.usize(..3)];
        let options = CpuOptions { threads: rng.usize(1..5), pages, ..options };
        let limits = Limits {
            sequences: rng.usize(2..12),
            step_tokens: [1, 7, 16, 45, 256][rng.usize(..5)],
            kv_tokens: pages * PAGE_TOKENS,
        };
        let mut mixed = Rig::new(&model, &options, kv, limits);
        if seed % 2 == 0 {
            mixed.oracle.clone_from(&alone.outcomes);
        }
        for (stream, order, choice) in choices {
            mixed.add(stream, order, choice, b"");
            (0..[0, 0, 3, 40][rng.usize(..4)]).for_each(|_| _ = mixed.step(|| rng.u8(..30) == 0));
        }
        mixed.finish();

        // Debug output tells every two floats apart, even the zeros.
        assert_eq!(format!("{:?}", mixed.outcomes), format!("{:?}", alone.outcomes), "seed {seed}");
        assert_eq!(alone.reused.values().sum::<usize>(), 0);
        preemptions += mixed.scheduler.preemptions;
        right_guesses += mixed.right_guesses;
        reused += mixed.reused.values().sum::<usize>();
    }
    assert!(
        preemptions > 10 && reused > 1000 && right_guesses > 500,
        "too easy: {preemptions} pre-emptions, {reused} reused, {right_guesses} guessed"
    );
}

#[test]
fn prompts_that_arrive_together_compute_their_common_beginning_once() {
    let mut rig = Rig::plain(200, 64);
    (0..4).for_each(|at| rig.add(at.into(), &order((0..320).chain([at]), 1), 0, b""));
    rig.finish();
    let computed = 4 * 321 - rig.reused.values().sum::<usize>();
    assert!(computed < 321 + 120, "{computed}");
}

#[test]
fn a_short_prompt_does_not_wait_for_the_whole_of_a_long_one() {
    let mut rig = Rig::plain(200, 64);
    rig.add(0, &order(0..1000, 1), 0, b"");
    rig.add(1, &order(5..15, 1), 0, b"");
    rig.step(|| false);
    assert_eq!(Vec::from_iter(rig.outcomes.keys()), [&(1, 0)]);
}

/// Adds the choices of one request.
fn add_group(rig: &mut Rig, stream: u64, prompt: Vec<Token>, n: usize, max_tokens: usize) {
    let sampling = Sampling { n, max_tokens: Some(max_tokens), ..Sampling::default() };
    let order =
        Arc::new(GenerateRequest { group: Some(stream), ..GenerateRequest::of(prompt, sampling) });
    (0..n).for_each(|choice| rig.add(stream, &order, choice, b""));
}

/// Adds a short request, which must get its token in the next two steps.
#[track_caller]
fn check_prompt_start(rig: &mut Rig) {
    rig.add(99, &order(50..60, 1), 0, b"");
    (0..2).for_each(|_| _ = rig.step(|| false));
    assert!(rig.outcomes.contains_key(&(99, 0)));
    rig.finish();
}

#[test]
fn a_request_with_many_choices_gives_up_a_place_or_memory_to_a_later_one() {
    for pages in [200, 5] {
        let mut rig = Rig::plain(pages, 64);
        add_group(&mut rig, 0, vec![1; 3], 20, 12);
        (0..2).for_each(|_| _ = rig.step(|| false));
        check_prompt_start(&mut rig);
        assert!((0..20).all(|choice| rig.outcomes[&(0, choice)].len() == 12));
    }
}

#[test]
fn a_short_prompt_does_not_wait_for_any_number_of_long_ones() {
    let mut rig = Rig::plain(600, 64);
    (0..7).for_each(|at| rig.add(at.into(), &order(at..at + 1000, 1), 0, b""));
    (0..2).for_each(|_| _ = rig.step(|| false));
    let admitted = rig.scheduler.running.len() as u64;
    rig.scheduler.review(&mut rig.engine, |entry| entry.owner.stream < admitted);
    check_prompt_start(&mut rig);
}

#[test]
fn a_short_prompt_passes_one_that_waits_for_memory_but_cannot_starve_it() {
    let mut rig = Rig::plain(12, 256);
    rig.add(0, &order(0..100, 20), 0, b"");
    rig.add(1, &order(1..190, 1), 0, b"");
    let mut shorts = 2..;
    let steps = (0..100).position(|_| {
        rig.add(shorts.next().unwrap(), &order(50..55, 3), 0, b"");
        rig.step(|| false);
        rig.outcomes.contains_key(&(1, 0))
    });
    assert!(steps.is_some_and(|steps| steps < 30), "{steps:?}");
    assert!(rig.outcomes.contains_key(&(2, 0)));
}

#[test]
fn when_memory_runs_short_the_youngest_waits_and_all_finish() {
    let mut rig = Rig::plain(6, 64);
    (0..3).for_each(|at| rig.add(at.into(), &order(at..at + 20, 70), 0, b""));
    while rig.scheduler.preemptions == 0 {
        rig.step(|| false);
    }
    assert_eq!(rig.scheduler.waiting[0].owner.stream, 2);
    rig.finish();
    assert!(rig.outcomes.values().map(Vec::len).eq([70; 3]));
}
