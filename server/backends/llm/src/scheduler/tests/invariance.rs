//! The property test of batch invariance. A request's tokens and scores must not depend on the
//! batch, the chunks, the cache, drafts, delays, pre-emption, or the engine that computed its prompt.

use despina_engine::Prompt;
use despina_models::Quantization;
use serde_json::Value;

use super::*;

/// How often each hard case came up.
#[derive(Debug, Default)]
struct Coverage {
    preemptions: u64,
    cached_tokens: usize,
    accepted_drafts: usize,
    rejected_drafts: usize,
    split_prompts: usize,
}

/// Where a test runs, and how much work each seed draws.
#[derive(Clone, Copy)]
struct Scale {
    is_on_gpu: bool,
    stem_tokens: usize,
    max_requests: usize,
    max_answer_tokens: usize,
    token_budgets: [usize; 5],
}

const ON_CPU: Scale = Scale {
    is_on_gpu: false,
    stem_tokens: 330,
    max_requests: 7,
    max_answer_tokens: 49,
    token_budgets: [1, 7, 16, 45, 256],
};
/// The stand-in driver interprets each kernel, so a GPU gets less work.
const ON_GPU: Scale = Scale {
    is_on_gpu: true,
    stem_tokens: 140,
    max_requests: 4,
    max_answer_tokens: 14,
    token_budgets: [7, 16, 45, 80, 256],
};

/// Makes a request whose prompt begins as one of `stems` does.
fn random_request(rng: &mut Rng, stems: &[Vec<Token>], scale: Scale) -> Arc<GenerateRequest> {
    let mut prompt = stems[rng.usize(..stems.len())].clone();
    prompt.truncate(rng.usize(..prompt.len()));
    prompt.extend((0..rng.usize(1..40)).map(|_| rng.u32(..VOCABULARY as u32)));
    let sampling = SamplingParams {
        n: rng.usize(1..3),
        max_tokens: Some(rng.usize(1..=scale.max_answer_tokens)),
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

/// Has `sender` compute a request's prompt, and moves what that needs to `receiver`. Returns whether
/// all of it came.
fn split_prompt(sender: &mut TestEngine, receiver: &mut TestEngine, prompt: &[Token]) -> bool {
    sender.add(0, &request(prompt.iter().copied(), 1), 0, b"");
    sender.finish();
    let chain = Prompt::new(prompt, b"").prefix_keys();
    let max_bytes = 20_000;
    loop {
        let missing = receiver.cache().missing_blocks(&chain, max_bytes);
        if missing.is_empty() {
            return !chain.is_empty();
        }
        let bytes = sender.cache().export_blocks(&missing, max_bytes, &|_, _| None).unwrap();
        assert!(!bytes.is_empty(), "the sender has room for every prompt");
        if !receiver.cache().import_blocks(&chain, &missing, &bytes).unwrap().had_room {
            return false;
        }
    }
}

fn play(model: &TempDir, seed: u64, scale: Scale, coverage: &mut Coverage) {
    let rng = &mut Rng::with_seed(seed);
    let stems: [Vec<Token>; 2] = std::array::from_fn(|_| {
        (0..scale.stem_tokens).map(|_| rng.u32(..VOCABULARY as u32)).collect()
    });
    let requests: Vec<_> = (0..rng.usize(2..=scale.max_requests))
        .map(|_| random_request(rng, &stems, scale))
        .collect();
    let choices = (0..).zip(&requests).flat_map(|(index, request)| {
        (0..request.sampling.n).map(move |choice| (index, request, choice))
    });
    let isas: Vec<_> = Isa::available().collect();
    let roomy = Setup {
        is_on_gpu: scale.is_on_gpu,
        isa: isas[seed as usize % isas.len()],
        kv: [KvFormat::F16, KvFormat::Int8][rng.usize(..2)],
        quantization: [None, Some(Quantization::Q8_0), Some(Quantization::Q4_0)][rng.usize(..3)],
        sequences: 1,
        token_budget: 1024,
        spare_pages: 3000,
        ..Setup::default()
    };

    // The reference runs each choice alone, on one thread, in one chunk, with nothing to reuse.
    let mut alone = TestEngine::new(model, roomy);
    for (request_id, request, choice) in choices.clone() {
        alone.add(request_id, request, choice, &[request_id as u8, choice as u8]);
        alone.finish();
    }

    let lengths = requests.iter().map(|request| request.prompt.len() + request.max_tokens);
    let setup = Setup {
        threads: rng.usize(1..5),
        sequences: rng.usize(2..12),
        token_budget: scale.token_budgets[rng.usize(..5)],
        context: lengths.max().unwrap(),
        spare_pages: [0, 3, 20, 3000][seed as usize / 2 % 4],
        ..roomy
    };
    let mut mixed = TestEngine::new(model, setup);
    let mut prefill = TestEngine::new(model, Setup { token_budget: 100, ..roomy });
    if seed.is_multiple_of(2) {
        mixed.oracle.clone_from(&alone.outputs);
    }
    for (request_id, request, choice) in choices {
        if rng.u8(..4) == 0 {
            coverage.split_prompts +=
                usize::from(split_prompt(&mut prefill, &mut mixed, &request.prompt));
        }
        mixed.add(request_id, request, choice, b"");
        for _ in 0..[0, 0, 3, 40][rng.usize(..4)] {
            mixed.step(|| rng.u8(..30) == 0);
        }
    }
    mixed.finish();

    // Debug output tells every two floats apart, even the zeros.
    assert!(format!("{:?}", mixed.outputs) == format!("{:?}", alone.outputs), "seed {seed}");
    assert_eq!(alone.cache_hits.values().sum::<usize>(), 0);
    coverage.preemptions += mixed.scheduler.preemptions;
    coverage.cached_tokens += mixed.cache_hits.values().sum::<usize>();
    coverage.accepted_drafts += mixed.accepted_drafts;
    coverage.rejected_drafts += mixed.rejected_drafts;
}

fn check(settings: Value) {
    let model = models::write(settings);
    let mut coverage = Coverage::default();
    for seed in 0..24 {
        play(&model, seed, ON_CPU, &mut coverage);
    }
    let Coverage { preemptions, cached_tokens, accepted_drafts, rejected_drafts, split_prompts } =
        coverage;
    assert!(
        preemptions >= 3
            && cached_tokens > 1000
            && accepted_drafts > 200
            && rejected_drafts > 50
            && split_prompts > 5,
        "too easy: {coverage:?}"
    );
}

macro_rules! check_models {
    ($($model:ident),*) => {
        const MODELS: &[fn() -> Value] = &[$(models::$model),*];
        $(
            #[test]
            fn $model() {
                check(models::$model());
            }
        )*
    };
}
check_models!(plain, long_window, only_windows, gemma2, gpt_oss, deepseek, gemma4, lfm2, qwen3_5);

/// Each model gets one seed, or as many as the variable `GPU_SEEDS` says.
#[test]
#[ignore = "it needs a GPU; tests/test_gpu_rust.py runs it on the stand-in driver"]
fn on_gpu_each_model_is_invariant() {
    let seeds: u64 = std::env::var("GPU_SEEDS").map_or(1, |count| count.parse().unwrap());
    let mut coverage = Coverage::default();
    for (number, settings) in (0..).zip(MODELS) {
        println!("{}", settings());
        let model = models::write(settings());
        for seed in number * seeds..(number + 1) * seeds {
            play(&model, seed, ON_GPU, &mut coverage);
        }
    }
    let Coverage { preemptions, cached_tokens, accepted_drafts, rejected_drafts, split_prompts } =
        coverage;
    assert!(
        preemptions > 0
            && cached_tokens > 200
            && accepted_drafts > 20
            && rejected_drafts > 3
            && split_prompts > 1,
        "too easy: {coverage:?}"
    );
}
