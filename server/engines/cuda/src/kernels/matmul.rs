//! The matrix products, and the choice of a tile for each. Every tile gives the same bits.

use despina_tensor::Result;

use super::{Activation, Kernel, Recorder, Row, Rows};
use crate::{
    driver::{Gpu, Ptx},
    memory::Address,
    weights::{Matrix, PackedFormat, STRIP_OUTPUTS, Segment, UNIT_INPUTS},
};

/// A grid has at most so many blocks in its second dimension, and the smallest tile has one strip.
pub const MAX_OUTPUTS: usize = u16::MAX as usize * STRIP_OUTPUTS;
/// The shared memory that a tile takes beside its stages is less than this.
const STATIC_SHARED_BYTES: usize = 2048;

/// The part of a product that one block computes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Tile {
    pub outputs: usize,
    pub rows: usize,
    threads: usize,
    shared_kib: usize,
}

/// The tiles that every format has, from the smallest up, and then those that only F16 has.
const TILES: [Tile; 6] = [
    Tile { outputs: 16, rows: 8, threads: 160, shared_kib: 60 },
    Tile { outputs: 32, rows: 32, threads: 256, shared_kib: 64 },
    Tile { outputs: 128, rows: 64, threads: 128, shared_kib: 96 },
    Tile { outputs: 32, rows: 64, threads: 256, shared_kib: 96 },
    Tile { outputs: 128, rows: 128, threads: 128, shared_kib: 96 },
    Tile { outputs: 256, rows: 128, threads: 256, shared_kib: 144 },
];
const COMMON_TILES: usize = 3;
/// The shared memory that the smallest tile has instead if its weights are quantised.
const QUANTIZED_SMALL_KIB: usize = 32;

kernel_structs! {
    /// The greatest length of some outputs' weights, and the greatest magnitude of their biases.
    struct OutputBound {
        norm: f32,
        bias: f32,
    }

    struct MatmulArgs {
        weights: Address,
        affine: Address,
        input: Address,
        input_scales: Address,
        output: Address,
        output_scales: Address,
        tiles: Address,
        sorted_choices: Address,
        choices_per_input: u32,
        rows: u32,
        inputs: u32,
        strips: u32,
        input_stride: u32,
        output_stride: u32,
        epilogue: u32,
        scale: f32,
        cap: f32,
        activation: Activation,
        bounds: [OutputBound; 2],
    }

    struct LookUpArgs {
        weights: Address,
        affine: Address,
        ids: Address,
        output: Rows,
        id_stride: u32,
        inputs: u32,
        scale: f32,
        adds: u32,
    }
}

/// The kernels of one weight format.
pub struct MatmulKernels {
    /// Those tiles that the GPU has the shared memory for.
    tiles: Vec<(Tile, Kernel<MatmulArgs>)>,
    look_up: Kernel<LookUpArgs>,
}

/// The input of a product: rows of F16, each of which is multiplied by its F32 scale.
#[derive(Clone, Copy)]
pub struct Input {
    pub values: Address,
    /// If this is null, every scale is 1.
    pub scales: Address,
}

/// What is done with a product's outputs. The rows of a target must be padded to whole strips.
#[derive(Clone, Copy)]
pub enum Epilogue {
    /// Stores them times `scale`. With a `cap`, each `x` of those becomes `cap * tanh(x / cap)`.
    Store {
        target: Rows,
        scale: f32,
        cap: Option<f32>,
    },
    Add {
        target: Rows,
        scale: f32,
    },
    /// Makes the input of another product from pairs of a gate and an up. The product's own input
    /// must come from `prepare`.
    Gate {
        target: Input,
        activation: Activation,
    },
    /// Does the same from single outputs.
    Activate {
        target: Input,
        activation: Activation,
    },
}

/// Which rows meet which matrix of a stack.
#[derive(Clone, Copy)]
pub enum ProductRows {
    /// Each matrix has this many rows, and the matrices take turns.
    Dense(usize),
    Experts(ExpertRows),
}

/// The choices of experts, once `sort_choices` has cut them into tiles.
#[derive(Clone, Copy)]
pub struct ExpertRows {
    pub tile: Tile,
    pub tile_count: usize,
    pub tiles: Address,
    pub sorted_choices: Address,
    /// How many consecutive choices read the same row of the input.
    pub choices_per_input: usize,
}

impl MatmulKernels {
    pub fn load(gpu: &Gpu, format: PackedFormat) -> Result<Self> {
        let ptx = ptx_of(format);
        let count = if format == PackedFormat::F16 { TILES.len() } else { COMMON_TILES };
        let fits = |tile: &&Tile| (tile.shared_kib << 10) + STATIC_SHARED_BYTES <= gpu.shared_bytes;
        let load = |&tile: &Tile| {
            let name = format!("matmul_{}x{}", tile.outputs, tile.rows);
            let is_smaller = tile == TILES[0] && format != PackedFormat::F16;
            let shared_kib = if is_smaller { QUANTIZED_SMALL_KIB } else { tile.shared_kib };
            Ok((tile, Kernel::with_shared_memory(gpu, ptx, &name, shared_kib << 10)?))
        };
        // Every GPU since Ampere has room for the common tiles. If one had not, its driver would say so.
        let usable =
            TILES[..COMMON_TILES].iter().chain(TILES[COMMON_TILES..count].iter().filter(fits));
        Ok(Self {
            tiles: usable.map(load).collect::<Result<_>>()?,
            look_up: Kernel::load(gpu, ptx, "look_up")?,
        })
    }

    pub fn tiles(&self) -> impl Iterator<Item = Tile> {
        self.tiles.iter().map(|(tile, _)| *tile)
    }
}

fn ptx_of(format: PackedFormat) -> Ptx {
    match format {
        PackedFormat::F16 => ptx!("matmul_f16"),
        PackedFormat::Int8 => ptx!("matmul_int8"),
        PackedFormat::Int6 => ptx!("matmul_int6"),
        PackedFormat::Uint5 => ptx!("matmul_uint5"),
        PackedFormat::Int4 => ptx!("matmul_int4"),
        PackedFormat::Uint4 => ptx!("matmul_uint4"),
        PackedFormat::Int3 => ptx!("matmul_int3"),
        PackedFormat::Uint2 => ptx!("matmul_uint2"),
        PackedFormat::Fp8 => ptx!("matmul_fp8"),
        PackedFormat::Fp4 => ptx!("matmul_fp4"),
    }
}

impl Input {
    /// Returns the distance between rows of `size` values. An epilogue may write whole strips.
    pub fn stride_for(size: usize) -> usize {
        size.next_multiple_of(STRIP_OUTPUTS)
    }

    /// Returns the same input from row `row` on, given that its rows have `size` values.
    pub fn starting_at(self, row: usize, size: usize) -> Self {
        let values = self.values.at::<half::f16>(row * Self::stride_for(size));
        Self { values, scales: self.scales.at::<f32>(row) }
    }
}

impl OutputBound {
    pub fn raise_to(&mut self, other: Self) {
        *self = Self { norm: self.norm.max(other.norm), bias: self.bias.max(other.bias) };
    }
}

impl Epilogue {
    pub fn store(target: Rows) -> Self {
        Self::Store { target, scale: 1.0, cap: None }
    }
}

impl Tile {
    /// Returns the tile for experts that get `choices` rows in all.
    pub fn for_experts(choices: usize, experts: usize) -> Self {
        // A tile has room for about twice an expert's mean share, since the shares are uneven.
        let fitting = TILES[..COMMON_TILES].iter().find(|tile| tile.rows * experts >= 2 * choices);
        *fitting.unwrap_or(&TILES[COMMON_TILES - 1])
    }

    /// Returns the most tiles that `choices` can need, however they fall on the experts.
    pub fn count_for_experts(self, choices: usize, experts: usize) -> usize {
        let chosen = experts.min(choices);
        chosen + (choices - chosen) / self.rows
    }

    /// Estimates the cycles that the busiest multiprocessor takes for each unit of the inputs.
    fn cycles(self, product: ProductSize, multiprocessors: usize) -> usize {
        // These are about what one multiprocessor of an H100 can do in a cycle.
        const BYTES_FROM_CACHE: usize = 32;
        const MULTIPLY_ADDS: usize = 2048;
        let ProductSize { outputs, rows, matrices, unit_bytes } = product;
        let blocks = outputs.div_ceil(self.outputs) * rows.div_ceil(self.rows) * matrices;
        let weight_bytes = self.outputs.min(outputs) / STRIP_OUTPUTS * unit_bytes;
        let input_bytes = self.rows.min(rows) * UNIT_INPUTS * size_of::<half::f16>();
        let loading = (weight_bytes + input_bytes) / BYTES_FROM_CACHE;
        let computing = self.outputs * self.rows * UNIT_INPUTS / MULTIPLY_ADDS;
        blocks.div_ceil(multiprocessors) * loading.max(computing)
    }

    /// Returns the one of `tiles` that should be the fastest.
    fn best(
        tiles: impl Iterator<Item = Self>,
        product: ProductSize,
        multiprocessors: usize,
    ) -> Self {
        // A few rows are bound by the weights, which the most blocks read fastest.
        if product.rows <= TILES[0].rows {
            return TILES[0];
        }
        let rank = |tile: &Self| {
            (tile.cycles(product, multiprocessors), std::cmp::Reverse(tile.outputs * tile.rows))
        };
        // A large tile that would be half empty is left out.
        let is_filled = |tile: &Self| tile.rows <= TILES[1].rows || tile.rows < 2 * product.rows;
        tiles.filter(is_filled).min_by_key(rank).expect("every format has the common tiles")
    }
}

/// What decides the tile of a product in which every matrix has the same number of rows.
#[derive(Clone, Copy)]
struct ProductSize {
    outputs: usize,
    rows: usize,
    matrices: usize,
    unit_bytes: usize,
}

impl Recorder<'_> {
    pub fn matmul(&mut self, matrix: &Matrix, input: Input, rows: ProductRows, then: Epilogue) {
        for segment in &matrix.segments {
            let tile = match rows {
                ProductRows::Experts(experts) => experts.tile,
                ProductRows::Dense(rows) => {
                    let product = ProductSize {
                        outputs: segment.strips * STRIP_OUTPUTS,
                        rows,
                        matrices: matrix.stacked,
                        unit_bytes: segment.format.unit_bytes(),
                    };
                    Tile::best(segment.kernels.tiles(), product, self.kernels.gpu.multiprocessors)
                }
            };
            self.matmul_with_tile(tile, matrix, segment, input, rows, then);
        }
    }

    /// Computes one segment of a matrix with one of its kernels' tiles.
    pub fn matmul_with_tile(
        &mut self,
        tile: Tile,
        matrix: &Matrix,
        segment: &Segment,
        input: Input,
        rows: ProductRows,
        then: Epilogue,
    ) {
        let mut args = MatmulArgs {
            weights: segment.weights,
            affine: segment.affine,
            input: input.values,
            input_scales: input.scales,
            inputs: matrix.inputs as u32,
            strips: segment.strips as u32,
            input_stride: Input::stride_for(matrix.inputs) as u32,
            bounds: matrix.bounds,
            ..epilogue_args(matrix, segment, then)
        };
        let output_tiles = (segment.strips * STRIP_OUTPUTS).div_ceil(tile.outputs);
        let grid = match rows {
            ProductRows::Dense(rows) => {
                args.rows = rows as u32;
                [rows.div_ceil(tile.rows), output_tiles, matrix.stacked]
            }
            ProductRows::Experts(experts) => {
                args.tiles = experts.tiles;
                args.sorted_choices = experts.sorted_choices;
                args.choices_per_input = experts.choices_per_input as u32;
                [experts.tile_count, output_tiles, 1]
            }
        };
        let found = segment.kernels.tiles.iter().find(|(known, _)| *known == tile);
        let (_, kernel) = found.expect("the tile is one of the format's");
        self.launch(kernel, grid, tile.threads, args);
    }

    /// Sets each row of `output` to one output's weights times `scale`, or `adds` those to it. `ids`
    /// is the address of the field of the first [`Row`] that names that output.
    pub fn look_up(
        &mut self,
        table: &Matrix,
        ids: Address,
        rows: usize,
        output: Rows,
        scale: f32,
        adds: bool,
    ) {
        let [segment] = &table.segments[..] else { unreachable!("a table is one stored tensor") };
        let args = LookUpArgs {
            weights: segment.weights,
            affine: segment.affine,
            ids,
            output,
            id_stride: (size_of::<Row>() / size_of::<u32>()) as u32,
            inputs: table.inputs as u32,
            scale,
            adds: adds.into(),
        };
        self.launch(&segment.kernels.look_up, [rows, 1, 1], 128, args);
    }
}

/// Returns arguments in which only the fields of the epilogue are set.
fn epilogue_args(matrix: &Matrix, segment: &Segment, epilogue: Epilogue) -> MatmulArgs {
    const STORE: u32 = 0;
    const STORE_CAPPED: u32 = 1;
    const ADD: u32 = 2;
    const GATE: u32 = 3;
    const ACTIVATE: u32 = 4;
    let to_floats = |epilogue, target: Rows, scale, cap| MatmulArgs {
        epilogue,
        output: target.starting_at(segment.first_output).values,
        output_stride: target.stride as u32,
        scale,
        cap,
        ..MatmulArgs::default()
    };
    let to_input = |epilogue, target: Input, activation| MatmulArgs {
        epilogue,
        output: target.values,
        output_scales: target.scales,
        output_stride: Input::stride_for(matrix.parts[0].len()) as u32,
        activation,
        ..MatmulArgs::default()
    };
    match epilogue {
        Epilogue::Store { target, scale, cap: None } => to_floats(STORE, target, scale, 0.0),
        Epilogue::Store { target, scale, cap: Some(cap) } => {
            to_floats(STORE_CAPPED, target, scale, cap)
        }
        Epilogue::Add { target, scale } => to_floats(ADD, target, scale, 0.0),
        Epilogue::Gate { target, activation } => to_input(GATE, target, activation),
        Epilogue::Activate { target, activation } => to_input(ACTIVATE, target, activation),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tile_is_as_large_as_still_keeps_the_gpu_busy() {
        let best = |outputs, rows| {
            let product = ProductSize { outputs, rows, matrices: 1, unit_bytes: 2048 };
            let tile = Tile::best(TILES.into_iter(), product, 132);
            (tile.outputs, tile.rows)
        };
        assert_eq!(best(28_672, 1), (16, 8));
        assert_eq!(best(4096, 32), (32, 32));
        assert_eq!(best(4096, 64), (32, 64));
        assert_eq!(best(28_672, 64), (128, 64));
        assert_eq!(best(28_672, 2048), (256, 128));
    }

    #[test]
    fn there_are_tiles_enough_however_the_choices_fall() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let experts = rng.usize(1..20);
            let shares: Vec<_> = (0..experts).map(|_| rng.usize(0..3) * rng.usize(0..70)).collect();
            let choices = shares.iter().sum();
            let tile = Tile::for_experts(choices, experts);
            let needed: usize = shares.iter().map(|share| share.div_ceil(tile.rows)).sum();
            assert!(needed <= tile.count_for_experts(choices, experts), "{shares:?}");
        }
    }
}
