//! The kernels that draw tokens from logits.

use despina_tensor::Result;

use super::{Kernel, NONE, Recorder, Rows};
use crate::{driver::Gpu, memory::Address};

pub const SLICE_TOKENS: usize = 2048;
pub const MAX_SLICES: usize = 512;
const THREADS: usize = 256;

kernel_structs! {
    struct Draw {
        fraction: f64,
        inverse_temperature: f32,
        excluded_count: u32,
        excluded: [u32; despina_engine::Draw::MAX_EXCLUDED],
    }

    struct Slice {
        highest: f32,
        sum: f32,
        best: u32,
    }

    struct DrawArgs {
        logits: Rows,
        draws: Address,
        slices: Address,
        tokens: Address,
        vocab_size: u32,
        slice_count: u32,
    }
}

pub struct DrawKernels {
    sum_slices: Kernel<DrawArgs>,
    draw_tokens: Kernel<DrawArgs>,
}

impl DrawKernels {
    pub fn load(gpu: &Gpu) -> Result<Self> {
        let ptx = ptx!("draw");
        Ok(Self {
            sum_slices: Kernel::load(gpu, ptx, "sum_slices")?,
            draw_tokens: Kernel::load(gpu, ptx, "draw_tokens")?,
        })
    }
}

impl Draw {
    /// Describes a row's draw to the kernels, or that it has none.
    pub fn new(draw: Option<&despina_engine::Draw>) -> Self {
        let Some(draw) = draw else { return Self { excluded_count: NONE, ..Self::default() } };
        let mut excluded = [NONE; _];
        excluded[..draw.excluded.len()].copy_from_slice(&draw.excluded);
        Self {
            fraction: draw.fraction,
            inverse_temperature: if draw.temperature == 0.0 {
                0.0
            } else {
                // Even the highest temperature must not come to mean a greedy draw.
                draw.temperature.recip().max(f32::MIN_POSITIVE)
            },
            excluded_count: draw.excluded.len() as u32,
            excluded,
        }
    }
}

impl Recorder<'_> {
    pub fn draw_tokens(&mut self, rows: usize, args: DrawArgs) {
        let kernels = &self.kernels.draw;
        self.launch(&kernels.sum_slices, [rows, args.slice_count as usize, 1], THREADS, args);
        self.launch(&kernels.draw_tokens, [rows, 1, 1], THREADS, args);
    }
}
