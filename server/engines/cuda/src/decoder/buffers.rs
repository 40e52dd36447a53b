//! The buffers that [`despina_engine::program`] describes. Each has room for the largest step.

use despina_engine::{
    Program, StateShape,
    program::{Epilogue, MatrixId, Op},
};
use half::f16;

use super::kv_plan::{KvPlan, conv_width};
use crate::{
    kernels::{
        Rows,
        draw::{SLICE_TOKENS, Slice},
        experts::{Choice, ExpertTile},
        matmul::Input,
    },
    memory::{Address, Partition},
    step::partials_length,
    weights::{Matrix, STRIP_OUTPUTS},
};

/// The most rows whose logits are computed at once. More are computed in *bands* of so many.
pub const BAND_ROWS: usize = 256;

pub struct Buffers {
    pub residual: Rows,
    pub branch: Rows,
    /// For each of the program's RoPEs, each row's cosines and then its sines.
    pub angles: Vec<Rows>,
    pub per_layer_inputs: Rows,
    pub prepared: Input,
    pub gated: Input,
    pub projected: Rows,
    pub convolved: Rows,
    pub mixed: Rows,
    pub queries: Address,
    pub partials: Address,
    pub choices: Address,
    pub sorted_choices: Address,
    pub expert_tiles: Address,
    /// The outputs of a stack of matrices, with a row for each choice or for each head.
    pub stack_outputs: Address,
    pub logits: Rows,
    pub slices: Address,
    pub tokens: Address,
}

/// The most values that each buffer holds for one row of the batch.
#[derive(Default)]
struct Widths {
    per_layer_inputs: usize,
    prepared: usize,
    gated: usize,
    projected: usize,
    stack_outputs: usize,
    logits: usize,
    /// The most rows that one row of the batch becomes: its choices, or its heads in latent attention.
    fan_out: usize,
}

impl Buffers {
    pub fn new(
        program: &Program,
        matrices: &[Matrix],
        kv_plan: &KvPlan,
        rows: usize,
        partition: &mut Partition,
    ) -> Self {
        let widths = Widths::of(program, matrices);
        let state_widths = |shape: &StateShape| match shape {
            StateShape::Conv { channels, .. } => [conv_width(channels), 0],
            StateShape::Delta(heads) => [0, heads.value_heads * heads.value_dim],
        };
        let [convolved, mixed] = [0, 1].map(|kind| {
            program
                .kv_layout
                .states
                .iter()
                .map(|shape| state_widths(shape)[kind])
                .max()
                .unwrap_or(0)
        });
        let queries =
            kv_plan.layers.iter().map(|layer| layer.heads.query_heads * layer.pitch()).max();
        let hidden = program.hidden_size.next_multiple_of(STRIP_OUTPUTS);
        let band_rows = rows.min(BAND_ROWS);
        let all_rows = rows * widths.fan_out;
        let floats = |partition: &mut Partition, width: usize| {
            Rows::new(partition.take::<f32>(rows * width), width)
        };
        let input = |partition: &mut Partition, width: usize| Input {
            values: partition.take::<f16>(rows * width),
            scales: partition.take::<f32>(all_rows),
        };
        Self {
            residual: floats(partition, hidden),
            branch: floats(partition, hidden),
            angles: program
                .ropes
                .iter()
                .map(|rope| floats(partition, 2 * rope.frequencies.len()))
                .collect(),
            per_layer_inputs: floats(partition, widths.per_layer_inputs),
            prepared: input(partition, widths.prepared),
            gated: input(partition, widths.gated),
            projected: floats(partition, widths.projected),
            convolved: floats(partition, convolved),
            mixed: floats(partition, mixed),
            queries: partition.take::<f16>(rows * queries.unwrap_or(0)),
            partials: partition.take::<f32>(partials_length(&kv_plan.classes)),
            choices: partition.take::<Choice>(all_rows),
            sorted_choices: partition.take::<u32>(all_rows),
            expert_tiles: partition.take::<ExpertTile>(all_rows),
            stack_outputs: partition.take::<f32>(rows * widths.stack_outputs),
            logits: Rows::new(partition.take::<f32>(band_rows * widths.logits), widths.logits),
            slices: partition.take::<Slice>(band_rows * program.vocab_size.div_ceil(SLICE_TOKENS)),
            tokens: partition.take::<u32>(band_rows),
        }
    }
}

impl Widths {
    fn of(program: &Program, matrices: &[Matrix]) -> Self {
        let inputs = |MatrixId(id)| Input::stride_for(matrices[id].inputs);
        let outputs = |MatrixId(id): MatrixId| matrices[id].width();
        let raise = |width: &mut usize, needed: usize| *width = needed.max(*width);
        let mut widths = Self { fan_out: 1, ..Self::default() };
        let mut top_k = 0;
        for op in &program.ops {
            match *op {
                Op::EmbedPerLayer(op) => widths.per_layer_inputs = inputs(op.table),
                Op::Prepare { feeds, .. } => raise(&mut widths.prepared, inputs(feeds)),
                Op::Attend(op) => raise(&mut widths.prepared, inputs(op.feeds)),
                Op::Matmul { matrix, then, .. } => match then {
                    Epilogue::StoreProjected => raise(&mut widths.projected, outputs(matrix)),
                    Epilogue::Gate { feeds } => raise(&mut widths.gated, inputs(feeds)),
                    Epilogue::StoreLogits { .. } => widths.logits = outputs(matrix),
                    Epilogue::StoreBranch | Epilogue::AddToResidual { .. } => {}
                },
                Op::AttendLatent(op) => {
                    let heads = matrices[op.k_up.0].stacked;
                    raise(&mut widths.fan_out, heads);
                    raise(&mut widths.prepared, inputs(op.feeds));
                    for stack in [op.k_up, op.v_up] {
                        raise(&mut widths.prepared, heads * inputs(stack));
                        raise(&mut widths.stack_outputs, heads * outputs(stack));
                    }
                }
                Op::Route(op) => top_k = op.top_k,
                Op::RunExperts { down, .. } => {
                    raise(&mut widths.fan_out, top_k);
                    raise(&mut widths.gated, top_k * inputs(down));
                    raise(&mut widths.stack_outputs, top_k * outputs(down));
                }
                _ => {}
            }
        }
        widths
    }
}
