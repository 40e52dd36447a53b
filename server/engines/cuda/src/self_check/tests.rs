//! Tests the self-check itself, with the CPU in the place of a GPU: it passes a sound executor, and
//! fails one with a planted fault.

use despina_cpu::{CpuEncoder, CpuExecutor, Isa};
use despina_engine::{
    AllocateStaging, Batch, EncoderOutput, EncoderTokens, Executor, KvFormat, KvGeometry, OnLogits,
    PageId, Program, Row,
    program::{Epilogue, MatrixSpec, Op},
};
use despina_models::{
    ModelSpec,
    spec::{Activation, RouterScoring},
};
use despina_tensor::{Buffer, Result};

use super::{
    decoder::{self, load_on_cpu},
    draws,
    encoder::{self, MiniatureEncoder, States},
    miniature::{HEAD_DIMS, Miniature},
};
use crate::Gpu;

const PLAIN: Miniature = attention(64, KvFormat::F16, false);

const fn attention(head_dim: usize, kv_format: KvFormat, has_options: bool) -> Miniature {
    Miniature::Attention { head_dim, kv_format, has_options }
}

/// The CPU's executor, made to draw tokens as a device does, and to have a fault.
struct Device {
    inner: CpuExecutor,
    fault: Fault,
}

#[derive(Clone, Copy, PartialEq)]
enum Fault {
    None,
    LastBitDependsOnBatch,
    DrawsExcludedTokens,
    KeepsLogits,
    SkipsDrafts,
    ForgetsCheckpoints,
}

impl Executor for Device {
    fn run(&mut self, batch: Batch<'_>, on_logits: OnLogits<'_>) -> Result<()> {
        let fault = self.fault;
        let Batch { mut rows, draws } = batch;
        rows.retain(|row| !(fault == Fault::SkipsDrafts && row.is_draft()));
        if fault == Fault::ForgetsCheckpoints {
            let zeros = Buffer::from(vec![0u8; self.kv_geometry().page_bytes]);
            let pages = |row: &Row<'_>| row.sequence.resumed_checkpoint.clone().unwrap_or_default();
            for page in rows.iter().flat_map(pages) {
                self.inner.write_pages(&zeros, &[Some(page)])?;
            }
        }
        let is_single = rows.len() == 1;
        self.inner.run(Batch { rows, draws: None }, &|chunk, slot, logits| {
            if fault == Fault::LastBitDependsOnBatch && is_single {
                logits[7] = f32::from_bits(logits[7].to_bits() ^ 1);
            }
            let planned = draws.and_then(|draws| Some((draws, draws.plan(chunk, slot)?)));
            let Some((draws, mut draw)) = planned else { return on_logits(chunk, slot, logits) };
            if fault == Fault::DrawsExcludedTokens {
                draw.excluded.pop();
            }
            let token = draws::draw_on_host(&draw, draw.fraction, logits);
            let gives_logits = draw.needs_logits && fault != Fault::KeepsLogits;
            draws.on_token(chunk, slot, Some(token), gives_logits.then_some(logits));
        })
    }

    fn program(&self) -> &Program {
        self.inner.program()
    }

    fn numerics_id(&self) -> String {
        self.inner.numerics_id()
    }

    fn page_count(&self) -> usize {
        self.inner.page_count()
    }

    fn kv_geometry(&self) -> &KvGeometry {
        self.inner.kv_geometry()
    }

    fn read_pages(&self, pages: &[PageId], staging: AllocateStaging<'_>) -> Result<Buffer> {
        self.inner.read_pages(pages, staging)
    }

    fn write_pages(&mut self, source: &Buffer, targets: &[Option<PageId>]) -> Result<()> {
        self.inner.write_pages(source, targets)
    }
}

fn check_with(miniature: Miniature, fault: Fault) -> Result<f32> {
    decoder::check(miniature, |program, tensors| {
        Ok(Device { inner: load_on_cpu(program, tensors)?, fault })
    })
}

#[test]
fn a_sound_device_passes() {
    for miniature in Miniature::all().chain([PLAIN]) {
        assert_eq!(check_with(miniature, Fault::None).unwrap(), 0.0);
    }
}

/// A real GPU sums in another order than the stand-in does, so the check must have room to spare.
#[test]
#[ignore = "it needs a GPU; tests/test_gpu_rust.py runs it on the stand-in driver"]
fn on_gpu_rounding_takes_a_small_part_of_each_tolerance() {
    let gpu = Gpu::open(0).unwrap();
    let plain = HEAD_DIMS.into_iter().flat_map(|head_dim| {
        [KvFormat::F16, KvFormat::Int8].map(|kv_format| attention(head_dim, kv_format, false))
    });
    let middle = Miniature::LatentAttention { latent_size: HEAD_DIMS[1] };
    let decoders = (Miniature::all().chain(plain).chain([middle]))
        .map(|miniature| (miniature.to_string(), super::check_decoder(&gpu, miniature)));
    let encoders = MiniatureEncoder::all()
        .map(|miniature| (miniature.to_string(), super::check_encoder(&gpu, miniature)));
    let mut has_room = true;
    for (name, share) in decoders.chain(encoders) {
        println!("{name}: {share:?}");
        has_room &= share.is_ok_and(|share| share < 0.3);
    }
    assert!(has_room);
}

#[test]
fn a_fault_in_batches_draws_or_checkpoints_is_named() {
    let cases = [
        (PLAIN, Fault::LastBitDependsOnBatch, "of a single token: value 7 is"),
        (PLAIN, Fault::DrawsExcludedTokens, "and the host draws token"),
        (PLAIN, Fault::KeepsLogits, "its logits were not reported"),
        (PLAIN, Fault::SkipsDrafts, "with draft tokens: its logits were not reported"),
        (Miniature::ShortConv, Fault::ForgetsCheckpoints, "resumes from the prefix cache: the"),
        (Miniature::DeltaRule { key_dim: 64 }, Fault::ForgetsCheckpoints, "resumes from"),
    ];
    for (miniature, fault, words) in cases {
        let error = check_with(miniature, fault).unwrap_err();
        assert!(error.message().starts_with(&miniature.to_string()), "{error}");
        assert!(error.message().contains(words), "{error}");
    }
}

/// Checks that the miniature fails on a device that runs its program with this change.
#[track_caller]
fn check_is_seen(miniature: Miniature, change: impl Fn(&mut Program)) {
    let result = decoder::check(miniature, |mut program, tensors| {
        change(&mut program);
        load_on_cpu(program, tensors)
    });
    let error = result.expect_err("the change took only this share of the tolerance");
    assert!(error.message().contains("differ from the CPU's"), "{error}");
}

/// Changes each op that matches a pattern, and checks that the miniature then fails.
macro_rules! check_op_is_seen {
    ($miniature:expr, $pattern:pat => $change:expr) => {
        check_is_seen($miniature, |program| {
            for op in &mut program.ops {
                if let $pattern = op {
                    $change;
                }
            }
        })
    };
}

#[test]
fn each_option_of_attention_changes_the_logits_enough() {
    for kv_format in [KvFormat::F16, KvFormat::Int8] {
        let options = attention(64, kv_format, true);
        check_op_is_seen!(options, Op::Attend(op) => op.sinks = None);
        check_op_is_seen!(options, Op::Attend(op) => op.gate = None);
        check_op_is_seen!(options, Op::Attend(op) => op.score_cap = None);
        check_op_is_seen!(options, Op::PrepareQk(op) => op.position_scale = None);
        check_op_is_seen!(options, Op::PrepareQk(op) => op.queries.norm = None);
        for part in 0..2 {
            check_op_is_seen!(options, Op::PrepareQk(op) => {
                op.keys_and_values.iter_mut().for_each(|heads| heads[part].norm = None)
            });
        }
        check_is_seen(options, |program| program.ropes[0].long_context = None);
        check_is_seen(options, |program| program.ropes[0].attention_factor = 1.0);
        check_is_seen(options, |program| {
            program.kv_layout.layers[1].window.iter_mut().for_each(|window| *window += 1);
        });
    }
    check_op_is_seen!(PLAIN, Op::PrepareQk(op) => op.rope = None);
    let latent = Miniature::LatentAttention { latent_size: 64 };
    check_op_is_seen!(latent, Op::AttendLatent(op) => op.query_scale *= 0.9);
    check_is_seen(latent, |program| program.ropes[0].frequencies.reverse());
}

#[test]
fn each_option_of_a_router_changes_the_logits_enough() {
    let experts = Miniature::Experts;
    check_op_is_seen!(experts, Op::Route(op) => op.groups = None);
    check_op_is_seen!(experts, Op::Route(op) => op.selection_bias = None);
    check_op_is_seen!(experts, Op::Route(op) => op.expert_scales = None);
    check_op_is_seen!(experts, Op::Route(op) => op.scoring = RouterScoring::Softmax);
    check_op_is_seen!(experts, Op::Route(op) => op.normalizes = true);
    check_op_is_seen!(experts, Op::Route(op) => op.normalizes = false);
    check_op_is_seen!(experts, Op::Route(op) => op.scale = 1.0);
    check_op_is_seen!(experts, Op::CombineExperts(op) => op.norm = None);
    check_op_is_seen!(experts, Op::CombineExperts(op) => {
        op.shared.iter_mut().for_each(|shared| shared.gate = None)
    });
}

#[test]
fn each_option_of_the_other_ops_changes_the_logits_enough() {
    let delta_rule = Miniature::DeltaRule { key_dim: 128 };
    check_op_is_seen!(delta_rule, Op::Convolve(op) => op.bias = None);
    check_op_is_seen!(delta_rule, Op::DeltaRule(op) => op.a = op.b);
    check_op_is_seen!(Miniature::ShortConv, Op::Convolve(op) => op.bias = None);
    check_op_is_seen!(PLAIN, Op::Embed { scale, .. } => *scale = 1.0);
    check_op_is_seen!(PLAIN, Op::Matmul { then: Epilogue::AddToResidual { scale }, .. } => *scale = 1.0);
    let options = Miniature::LayerOptions;
    check_op_is_seen!(options, Op::AddBranch { norm, .. } => *norm = None);
    check_op_is_seen!(options, Op::EmbedPerLayer(op) => op.table_scale = 1.0);
    check_op_is_seen!(options, Op::Matmul { then: Epilogue::StoreLogits { cap, .. }, .. } => *cap = None);
    check_is_seen(options, |program| program.ops.retain(|op| !matches!(op, Op::ScaleResidual(_))));
    check_is_seen(options, |program| {
        for matrix in &mut program.matrices {
            if let MatrixSpec::GateUp {
                activation: Activation::ClampedSwiGlu { limit, .. }, ..
            } = matrix
            {
                *limit = f32::MAX;
            }
        }
    });
}

#[test]
fn a_model_gets_the_miniatures_that_have_its_ops() {
    use KvFormat::{F16, Int8};
    let check = |settings: &str, kv_format, expected: &[Miniature]| {
        let config = format!(
            r#"{{"vocab_size": 8, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2,
            "num_attention_heads": 2, "num_key_value_heads": 2, {settings}}}"#
        );
        let program =
            Program::lower(&ModelSpec::from_config(config.as_bytes()).unwrap(), kv_format);
        assert_eq!(Miniature::for_program(&program), expected, "{settings}");
    };
    check(r#""model_type": "llama""#, F16, &[PLAIN]);
    check(r#""model_type": "llama", "head_dim": 96"#, Int8, &[attention(128, Int8, false)]);
    check(r#""model_type": "qwen3", "head_dim": 128"#, F16, &[attention(128, F16, true)]);
    check(r#""model_type": "mixtral""#, F16, &[PLAIN, Miniature::Experts]);
    let gemma = [attention(256, F16, true), Miniature::LayerOptions];
    check(r#""model_type": "gemma3_text", "head_dim": 256"#, F16, &gemma);
    let lfm2 = r#""model_type": "lfm2", "block_auto_adjust_ff_dim": false,
        "layer_types": ["conv", "full_attention"]"#;
    check(lfm2, F16, &[Miniature::ShortConv, attention(64, F16, true)]);

    for miniature in Miniature::all() {
        let program = Program::lower(&miniature.build().0, miniature.kv_format());
        assert!(Miniature::for_program(&program).contains(&miniature), "{miniature}");
    }
}

/// Checks `miniature` on a device that computes `computed`, and then applies `change` to its states.
fn check_encoder(
    miniature: MiniatureEncoder,
    computed: MiniatureEncoder,
    change: impl Fn(&[EncoderTokens<'_>], EncoderOutput, &mut States),
) -> Result<f32> {
    let mut device = CpuEncoder::load(computed.build(), Isa::best(), 1, None)?;
    encoder::check(miniature, miniature.build(), |texts, output| {
        let mut states = device.run(texts, output)?.map(<[f32]>::to_vec).collect();
        change(texts, output, &mut states);
        Ok(states)
    })
}

#[test]
fn an_encoder_passes_unless_it_has_a_fault() {
    for miniature in MiniatureEncoder::all() {
        assert_eq!(check_encoder(miniature, miniature, |_, _, _| ()).unwrap(), 0.0);
        assert!(MiniatureEncoder::for_spec(&miniature.build().spec) == miniature);
    }
    let gelu = MiniatureEncoder { head_dim: 64, activation: "gelu", has_relative_bias: false };
    let relu = MiniatureEncoder { activation: "relu", ..gelu };
    let flip_a_bit =
        |states: &mut States| states[0][3] = f32::from_bits(states[0][3].to_bits() ^ 1);
    let errors = [
        (check_encoder(gelu, relu, |_, _, _| ()), "differ from the CPU's"),
        (check_encoder(gelu, gelu, |_, _, states| drop(states.pop())), "rows, not"),
        (
            check_encoder(gelu, gelu, |texts, _, states| {
                if texts.len() == 1 {
                    flip_a_bit(states);
                }
            }),
            "row 0 of a text in a batch: value 3 is",
        ),
        (
            check_encoder(gelu, gelu, |_, output, states| {
                if output == EncoderOutput::FirstToken {
                    flip_a_bit(states);
                }
            }),
            "row 0 of a batch's first tokens: value 3 is",
        ),
    ];
    for (result, words) in errors {
        let error = result.unwrap_err();
        assert!(error.message().contains(words), "{error}");
    }
}
