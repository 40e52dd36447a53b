//! The kernels around the products of a mixture of experts.

use despina_tensor::Result;

use super::{Kernel, Norm, Recorder, Rows, threads_for_row};
use crate::{driver::Gpu, memory::Address};

pub const MAX_EXPERTS: usize = 1024;

kernel_structs! {
    struct Choice {
        expert: u32,
        weight: f32,
    }

    struct ExpertTile {
        expert: u32,
        first: u32,
        count: u32,
    }

    struct RouteArgs {
        logits: Rows,
        selection_bias: Address,
        expert_scales: Address,
        choices: Address,
        experts: u32,
        top_k: u32,
        uses_softmax: u32,
        groups: u32,
        kept_groups: u32,
        normalizes: u32,
        scale: f32,
        padding: u32,
    }

    struct SortChoicesArgs {
        choices: Address,
        sorted_choices: Address,
        tiles: Address,
        choice_count: u32,
        experts: u32,
        tile_rows: u32,
        tile_count: u32,
    }

    struct CombineExpertsArgs {
        branch: Rows,
        outputs: Rows,
        choices: Address,
        norm: Norm,
        shared_norm: Norm,
        shared_gates: Rows,
        has_shared: u32,
        top_k: u32,
        size: u32,
        padding: u32,
    }
}

pub struct ExpertKernels {
    route: Kernel<RouteArgs>,
    sort_choices: Kernel<SortChoicesArgs>,
    combine_experts: Kernel<CombineExpertsArgs>,
}

impl ExpertKernels {
    pub fn load(gpu: &Gpu) -> Result<Self> {
        let ptx = ptx!("experts");
        Ok(Self {
            route: Kernel::load(gpu, ptx, "route")?,
            sort_choices: Kernel::load(gpu, ptx, "sort_choices")?,
            combine_experts: Kernel::load(gpu, ptx, "combine_experts")?,
        })
    }
}

impl Recorder<'_> {
    pub fn route(&mut self, rows: usize, args: RouteArgs) {
        let threads = (args.experts as usize).next_multiple_of(32).min(256);
        self.launch(&self.kernels.experts.route, [rows, 1, 1], threads, args);
    }

    pub fn sort_choices(&mut self, args: SortChoicesArgs) {
        self.launch(&self.kernels.experts.sort_choices, [1, 1, 1], 256, args);
    }

    pub fn combine_experts(&mut self, rows: usize, args: CombineExpertsArgs) {
        let threads = threads_for_row(args.size as usize);
        self.launch(&self.kernels.experts.combine_experts, [rows, 1, 1], threads, args);
    }
}
