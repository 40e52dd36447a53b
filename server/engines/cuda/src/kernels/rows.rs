//! The kernels that work on one row at a time between the matrix products.

use despina_tensor::Result;

use super::{Activation, Kernel, Norm, Recorder, Rows, matmul::Input, threads_for_row};
use crate::{driver::Gpu, memory::Address};

kernel_structs! {
    struct PrepareArgs {
        source: Rows,
        norm: Norm,
        output: Address,
        output_scales: Address,
        ups: Rows,
        rows: Address,
        activation: Activation,
        size: u32,
        output_stride: u32,
        run: u32,
        gap: u32,
        padding: u32,
    }

    struct AddBranchArgs {
        residual: Rows,
        branch: Rows,
        norm: Norm,
        size: u32,
        scale: f32,
    }

    struct CopyRowsArgs {
        target: Rows,
        source: Rows,
        rows: Address,
        size: u32,
        scale: f32,
    }

    struct MixPerLayerArgs {
        inputs: Rows,
        projections: Rows,
        norm: Norm,
        projection_scale: f32,
        padding: u32,
    }

    struct LayerNormArgs {
        states: Rows,
        norm: Norm,
        bias: Address,
    }
}

pub struct RowKernels {
    prepare: Kernel<PrepareArgs>,
    add_branch: Kernel<AddBranchArgs>,
    copy_rows: Kernel<CopyRowsArgs>,
    mix_per_layer: Kernel<MixPerLayerArgs>,
    layer_norm: Kernel<LayerNormArgs>,
}

impl RowKernels {
    pub fn load(gpu: &Gpu) -> Result<Self> {
        let ptx = ptx!("rows");
        Ok(Self {
            prepare: Kernel::load(gpu, ptx, "prepare")?,
            add_branch: Kernel::load(gpu, ptx, "add_branch")?,
            copy_rows: Kernel::load(gpu, ptx, "copy_rows")?,
            mix_per_layer: Kernel::load(gpu, ptx, "mix_per_layer")?,
            layer_norm: Kernel::load(gpu, ptx, "layer_norm")?,
        })
    }
}

impl PrepareArgs {
    /// Describes a plain copy of `size` values of each row to the input of a product.
    pub fn new(source: Rows, size: usize, target: Input) -> Self {
        Self {
            source,
            output: target.values,
            output_scales: target.scales,
            size: size as u32,
            output_stride: Input::stride_for(size) as u32,
            ..Self::default()
        }
    }
}

impl Recorder<'_> {
    pub fn prepare(&mut self, rows: usize, args: PrepareArgs) {
        self.prepare_in_parts(rows, 1, args);
    }

    /// Makes `parts` rows of the input from each row of the source.
    pub fn prepare_in_parts(&mut self, rows: usize, parts: usize, args: PrepareArgs) {
        let threads = threads_for_row(args.size as usize);
        self.launch(&self.kernels.rows.prepare, [rows, parts, 1], threads, args);
    }

    pub fn add_branch(&mut self, rows: usize, args: AddBranchArgs) {
        let threads = threads_for_row(args.size as usize);
        self.launch(&self.kernels.rows.add_branch, [rows, 1, 1], threads, args);
    }

    pub fn copy_rows(&mut self, rows: usize, args: CopyRowsArgs) {
        let threads = threads_for_row(args.size as usize);
        self.launch(&self.kernels.rows.copy_rows, [rows, 1, 1], threads, args);
    }

    pub fn mix_per_layer(&mut self, rows: usize, layers: usize, args: MixPerLayerArgs) {
        let threads = threads_for_row(args.norm.size as usize);
        self.launch(&self.kernels.rows.mix_per_layer, [rows, layers, 1], threads, args);
    }

    pub fn layer_norm(&mut self, rows: usize, args: LayerNormArgs) {
        let threads = threads_for_row(args.norm.size as usize);
        self.launch(&self.kernels.rows.layer_norm, [rows, 1, 1], threads, args);
    }
}
