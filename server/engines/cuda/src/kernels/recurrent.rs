//! The kernels that advance a sequence's recurrent state.

use despina_tensor::Result;

use super::{Kernel, Norm, Recorder, Rows};
use crate::{driver::Gpu, memory::Address};

/// The most channels in one piece of a convolution's state.
pub const CONV_PIECE_CHANNELS: usize = 512;
/// The largest key of a delta rule, whose state a block keeps in registers.
pub const MAX_KEY_DIM: usize = 128;

kernel_structs! {
    struct Chunk {
        first_row: u32,
        rows: u32,
        confirmed_rows: u32,
        first_slot: u32,
        live_pages: u32,
        resumed_pages: u32,
        checkpoints: u32,
        checkpoint_count: u32,
    }

    struct Place {
        page: u32,
        offset: u32,
    }

    struct StatePiece {
        live: Place,
        checkpoint: Place,
    }

    struct States {
        memory: Address,
        page_bytes: u64,
        tables: Address,
        chunks: Address,
        pieces: Address,
    }

    struct ConvolveArgs {
        states: States,
        input: Rows,
        input_gates: Rows,
        output_gates: Rows,
        output: Rows,
        weights: Address,
        channels: u32,
        taps: u32,
    }

    struct DeltaRuleArgs {
        states: States,
        queries: Rows,
        keys: Rows,
        values: Rows,
        a: Rows,
        b: Rows,
        output: Rows,
        decay_rates: Address,
        dt_biases: Address,
        key_heads: u32,
        value_heads: u32,
        key_dim: u32,
        value_dim: u32,
        is_tiled: u32,
        padding: u32,
    }

    struct GateHeadsArgs {
        heads: Rows,
        gates: Rows,
        norm: Norm,
    }
}

pub struct RecurrentKernels {
    convolve: Kernel<ConvolveArgs>,
    delta_rule: Kernel<DeltaRuleArgs>,
    gate_heads: Kernel<GateHeadsArgs>,
}

impl RecurrentKernels {
    pub fn load(gpu: &Gpu) -> Result<Self> {
        let ptx = ptx!("recurrent");
        Ok(Self {
            convolve: Kernel::load(gpu, ptx, "convolve")?,
            delta_rule: Kernel::load(gpu, ptx, "delta_rule")?,
            gate_heads: Kernel::load(gpu, ptx, "gate_heads")?,
        })
    }
}

impl Recorder<'_> {
    pub fn convolve(&mut self, chunks: usize, args: ConvolveArgs) {
        let grid = [args.channels.div_ceil(32) as usize, chunks, 1];
        self.launch(&self.kernels.recurrent.convolve, grid, 256, args);
    }

    pub fn delta_rule(&mut self, chunks: usize, args: DeltaRuleArgs) {
        let grid = [args.value_dim.div_ceil(16) as usize, args.value_heads as usize, chunks];
        self.launch(&self.kernels.recurrent.delta_rule, grid, 128, args);
    }

    pub fn gate_heads(&mut self, rows: usize, heads: usize, args: GateHeadsArgs) {
        self.launch(&self.kernels.recurrent.gate_heads, [rows, heads, 1], 32, args);
    }
}
