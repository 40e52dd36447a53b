//! The kernels of attention over KV pages.

use despina_tensor::Result;

use super::{Kernel, KvLayer, Recorder, Rows};
use crate::{driver::Gpu, memory::Address};

pub const SPAN_KEYS: usize = 64;
pub const SECTION_SPANS: u32 = 16;
/// The most queries in one task.
pub const TASK_QUERIES: usize = 64;
const THREADS: usize = 128;
/// The number of panels that shared memory holds, with that of the queries.
const PANELS: usize = 4;

kernel_structs! {
    struct AttentionTask {
        first_query: u32,
        queries: u32,
        slot_offset: u32,
        pages: u32,
        first_span: u32,
        end_span: u32,
        partials: u32,
        unit_spans: u32,
        text_length: u32,
    }

    struct SplitQuery {
        query: u32,
        first_partial: u32,
        stride: u32,
        count: u32,
        first_span: u32,
    }

    struct AttentionArgs {
        layer: KvLayer,
        tasks: Address,
        split_queries: Address,
        queries: Address,
        partials: Address,
        output: Address,
        sinks: Address,
        gates: Rows,
        distance_biases: Address,
        max_distance: u32,
        kv_heads: u32,
        group_size: u32,
        value_dim: u32,
        window: u32,
        cap: f32,
        output_stride: u32,
        output_head_stride: u32,
        output_padding: u32,
        first_padded_head: u32,
    }
}

pub struct AttentionKernels {
    attend_64: Kernel<AttentionArgs>,
    attend_128: Kernel<AttentionArgs>,
    merge_partials: Kernel<AttentionArgs>,
}

impl AttentionKernels {
    pub fn load(gpu: &Gpu) -> Result<Self> {
        let ptx = ptx!("attention");
        let attend = |columns: usize| {
            let totals_bytes = TASK_QUERIES * (columns + 8) * size_of::<f32>();
            let shared_bytes = PANELS * SPAN_KEYS * columns * size_of::<half::f16>() + totals_bytes;
            Kernel::with_shared_memory(gpu, ptx, &format!("attend_{columns}"), shared_bytes)
        };
        Ok(Self {
            attend_64: attend(64)?,
            attend_128: attend(128)?,
            merge_partials: Kernel::load(gpu, ptx, "merge_partials")?,
        })
    }
}

/// Returns the number of columns in a panel, for values of this size.
fn panel_columns(value_dim: usize) -> usize {
    if value_dim <= 64 { 64 } else { 128 }
}

/// Returns the number of blocks that work on each task.
pub fn blocks_per_task(kv_heads: usize, value_dim: usize) -> usize {
    kv_heads * value_dim.div_ceil(panel_columns(value_dim))
}

/// Returns the number of F32 values in one partial.
pub fn partial_length(kv_heads: usize, value_dim: usize) -> usize {
    kv_heads * (2 + value_dim.next_multiple_of(2))
}

impl Recorder<'_> {
    pub fn attend(&mut self, tasks: usize, split_queries: usize, args: AttentionArgs) {
        let kernels = &self.kernels.attention;
        let kv_heads = args.kv_heads as usize;
        let value_dim = args.value_dim as usize;
        let kernel =
            if panel_columns(value_dim) == 64 { &kernels.attend_64 } else { &kernels.attend_128 };
        self.launch(kernel, [tasks * blocks_per_task(kv_heads, value_dim), 1, 1], THREADS, args);
        if split_queries > 0 {
            let grid = [split_queries, kv_heads, value_dim.div_ceil(THREADS)];
            self.launch(&kernels.merge_partials, grid, THREADS, args);
        }
    }
}
