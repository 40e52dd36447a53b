//! Products with F32, F16, BF16 and FP8 weights, computed in F32.
//!
//! A plane has both panels' weights for every eighth input. Weights are widened as they are loaded,
//! and each input is broadcast to all lanes, so a lane sums one output from first input to last.
//! An FP8 weight is multiplied by its scale as it is loaded, so it counts as its F32 value would.

use bytemuck::{Pod, cast_slice};
use despina_models::files::{BLOCK, WeightFormat};
use half::{bf16, f16};

use super::{StripOutputs, apart, prefetch::Prefetcher};
use crate::{
    kernels::tiling::{tiles, with_height},
    packing::{FLOAT_PLANES, FormatLayout, Strip},
    simd::{CacheLine, Isa, LANES, Simd, StridedRows, dispatch},
};

pub fn multiply(
    isa: Isa,
    strip: Strip<'_>,
    input: &[f32],
    outputs: &mut [StripOutputs],
    next: Option<Strip<'_>>,
) {
    match strip.format {
        WeightFormat::F16 => dispatch!(isa, |s| by_tiles::<_, f16>(s, strip, input, outputs, next)),
        WeightFormat::BF16 => {
            dispatch!(isa, |s| by_tiles::<_, bf16>(s, strip, input, outputs, next))
        }
        WeightFormat::F8_E4M3 => {
            dispatch!(isa, |s| by_tiles::<_, u8>(s, strip, input, outputs, next))
        }
        _ => dispatch!(isa, |s| by_tiles::<_, f32>(s, strip, input, outputs, next)),
    }
}

/// A type of weight that can be widened to F32 as it is loaded. A `u8` is an FP8 weight.
trait FloatWeight: Pod {
    fn load<S: Simd>(s: S, weights: &[Self; LANES]) -> S::F;
}

macro_rules! float_weights {
    ($($type:ty: $load:ident),*) => {$(
        impl FloatWeight for $type {
            #[inline(always)]
            fn load<S: Simd>(s: S, weights: &[Self; LANES]) -> S::F {
                s.$load(weights)
            }
        }
    )*};
}
float_weights!(f32: load, f16: load_f16, bf16: load_bf16, u8: load_e4m3);

const fn max_height<S: Simd>() -> usize {
    match (S::HAS_32_REGISTERS, S::IS_PORTABLE) {
        (true, _) => 10,
        (_, false) => 6,
        (_, true) => 3,
    }
}

/// Cuts the rows into tiles whose sums fit in registers. With few registers, a tall tile takes the
/// two panels one after the other.
#[inline(always)]
fn by_tiles<S: Simd, W: FloatWeight>(
    s: S,
    strip: Strip<'_>,
    input: &[f32],
    outputs: &mut [StripOutputs],
    next: Option<Strip<'_>>,
) {
    let (input, _) = input.as_chunks();
    let records = input.len() / outputs.len();
    let tiles = tiles(outputs.len(), max_height::<S>());
    let tile_count = tiles.len();
    for (index, (first_row, height)) in tiles.enumerate() {
        let input = &input[first_row * records..];
        let outputs = &mut outputs[first_row..];
        with_height!(height, [1, 2, 3, 4, 5, 6, 7, 8, 9, 10], |R| {
            if const { R > max_height::<S>() } {
                // This branch keeps such heights from being compiled.
                unreachable!("no tile is that high");
            } else if const { S::HAS_32_REGISTERS || R <= 2 && !S::IS_PORTABLE } {
                let prefetcher = Prefetcher::new(s, strip, next, index, tile_count);
                apart!(s, tile::<S, W, R, 2>(s, strip, records, 0, input, outputs, prefetcher));
            } else {
                for panel in 0..2 {
                    let prefetcher =
                        Prefetcher::new(s, strip, next, 2 * index + panel, 2 * tile_count);
                    apart!(
                        s,
                        tile::<S, W, R, 1>(s, strip, records, panel, input, outputs, prefetcher)
                    );
                }
            }
        });
    }
}

/// Computes `R` rows by `P` panels, from `first_panel` on.
#[inline(always)]
fn tile<S: Simd, W: FloatWeight, const R: usize, const P: usize>(
    s: S,
    Strip { lines, strides, .. }: Strip<'_>,
    records: usize,
    first_panel: usize,
    input: &[[f32; FLOAT_PLANES]],
    outputs: &mut [StripOutputs],
    prefetcher: Prefetcher<'_>,
) {
    let rows = StridedRows::new(input, R, records, records);
    let is_fp8 = size_of::<W>() == 1;
    // In each plane, a record's 32 weights take one cache line, two in F32, or half of one in FP8.
    let lines_before = |record: usize| record * size_of::<W>() / 2;
    let weights: &[[[W; LANES]; 2]] =
        cast_slice(&lines[..(FLOAT_PLANES - 1) * strides.plane + lines_before(records)]);
    let stride = strides.plane * 2 / size_of::<W>();
    let planes = StridedRows::new(weights, FLOAT_PLANES, records, stride);
    let outputs = &mut outputs[..R];
    let mut totals = [[s.splat(0.0); P]; R];
    let mut scales = [s.splat(0.0); P];
    for record in 0..records {
        if !is_fp8 {
            for line in 0..size_of::<W>() / 2 {
                prefetcher.fetch(s, lines_before(record) + line);
            }
        } else if record % 2 == 0 {
            prefetcher.fetch(s, record / 2);
            let super_block = WeightFormat::F8_E4M3.super_block();
            let records_per_scale = super_block.blocks * BLOCK / FLOAT_PLANES;
            if record % records_per_scale == 0 {
                let first = strides.super_scales + record / records_per_scale * super_block.lines;
                for p in 0..P {
                    scales[p] = load_fp8_scales(s, &lines[first + first_panel + p]);
                }
            }
        }
        for plane in 0..FLOAT_PLANES {
            let mut weights = [s.splat(0.0); P];
            for p in 0..P {
                weights[p] = W::load(s, &planes.get(plane, record)[first_panel + p]);
                if is_fp8 {
                    weights[p] = s.mul(weights[p], scales[p]);
                }
            }
            for r in 0..R {
                let input = s.splat(rows.get(r, record)[plane]);
                for p in 0..P {
                    totals[r][p] = s.barrier(s.fma(weights[p], input, totals[r][p]));
                }
            }
        }
    }
    for r in 0..R {
        for p in 0..P {
            s.store(&mut outputs[r].as_chunks_mut().0[first_panel + p], totals[r][p]);
        }
    }
}

/// Loads a panel's scales, and makes up for the division in [`Simd::load_e4m3`].
#[inline(always)]
fn load_fp8_scales<S: Simd>(s: S, line: &CacheLine) -> S::F {
    s.mul(s.as_float(s.load_line(line)), s.splat(256.0))
}
