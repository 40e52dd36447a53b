//! The kernels for queries, keys and values between their projection and attention.

use despina_tensor::Result;

use super::{Kernel, KvLayer, Norm, Recorder, Rows};
use crate::{driver::Gpu, memory::Address};

pub const MAX_HEAD_DIM: usize = 1024;
const THREADS: usize = 128;

kernel_structs! {
    struct RopeAnglesArgs {
        rows: Address,
        frequencies: Address,
        angles: Rows,
        pairs: u32,
        attention_factor: f32,
    }

    struct Heads {
        projected: Rows,
        norm: Norm,
    }

    struct PrepareHeadsArgs {
        layer: KvLayer,
        rows: Address,
        heads: [Heads; 3],
        angles: Rows,
        queries: Address,
        query_heads: u32,
        kv_heads: u32,
        head_dim: u32,
        pairs: u32,
        query_scale: f32,
        position_beta: f32,
        position_interval: u32,
        hadamard_order: u32,
    }

    struct JoinLatentArgs {
        layer: KvLayer,
        rows: Address,
        latents: Rows,
        norm: Norm,
        unrotated: Rows,
        angles: Rows,
        queries: Address,
        latent_size: u32,
        rope_size: u32,
        pairs: u32,
        scale: f32,
    }
}

pub struct HeadKernels {
    rope_angles: Kernel<RopeAnglesArgs>,
    prepare_heads: Kernel<PrepareHeadsArgs>,
    join_latent: Kernel<JoinLatentArgs>,
}

impl HeadKernels {
    pub fn load(gpu: &Gpu) -> Result<Self> {
        let ptx = ptx!("heads");
        Ok(Self {
            rope_angles: Kernel::load(gpu, ptx, "rope_angles")?,
            prepare_heads: Kernel::load(gpu, ptx, "prepare_heads")?,
            join_latent: Kernel::load(gpu, ptx, "join_latent")?,
        })
    }
}

impl Recorder<'_> {
    pub fn rope_angles(&mut self, rows: usize, args: RopeAnglesArgs) {
        self.launch(&self.kernels.heads.rope_angles, [rows, 1, 1], THREADS, args);
    }

    pub fn prepare_heads(&mut self, rows: usize, args: PrepareHeadsArgs) {
        let warps = (args.query_heads + 2 * args.kv_heads) as usize;
        let grid = [rows, warps.div_ceil(THREADS / 32), 1];
        self.launch(&self.kernels.heads.prepare_heads, grid, THREADS, args);
    }

    pub fn join_latent(&mut self, rows: usize, heads: usize, args: JoinLatentArgs) {
        self.launch(&self.kernels.heads.join_latent, [rows, heads, 1], THREADS, args);
    }
}
