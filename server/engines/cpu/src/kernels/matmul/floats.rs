//! Products with F32, F16 and BF16 weights, computed in F32.
//!
//! A plane has both panels' weights for every eighth input. Weights are widened as they are loaded,
//! and each input is broadcast to all lanes, so a lane sums one output from first input to last.

use bytemuck::{Pod, cast_slice};
use despina_models::files::WeightFormat;
use half::{bf16, f16};

use super::{StripOutputs, prefetch::Prefetcher};
use crate::{
    kernels::tiling::{tiles, with_height},
    packing::{FLOAT_PLANES, Strip},
    simd::{Isa, LANES, Simd, StridedRows, dispatch},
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
        _ => dispatch!(isa, |s| by_tiles::<_, f32>(s, strip, input, outputs, next)),
    }
}

/// A type of weight that can be widened to F32 as it is loaded.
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
float_weights!(f32: load, f16: load_f16, bf16: load_bf16);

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
    let tiles = tiles(outputs.len(), if S::HAS_32_REGISTERS { 10 } else { 6 });
    let tile_count = tiles.len();
    for (index, (first_row, height)) in tiles.enumerate() {
        let input = &input[first_row * records..];
        let outputs = &mut outputs[first_row..];
        // The test of `R` in the second branch only keeps unreachable heights from being compiled.
        with_height!(height, [1, 2, 3, 4, 5, 6, 7, 8, 9, 10], |R| {
            if S::HAS_32_REGISTERS || R <= 2 {
                let prefetcher = Prefetcher::new(strip, next, index, tile_count);
                tile::<S, W, R, 2>(s, strip, records, 0, input, outputs, prefetcher);
            } else if R <= 6 {
                for panel in 0..2 {
                    let prefetcher =
                        Prefetcher::new(strip, next, 2 * index + panel, 2 * tile_count);
                    tile::<S, W, R, 1>(s, strip, records, panel, input, outputs, prefetcher);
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
    // In each plane, a record's 32 weights take one cache line, or two in F32.
    let record_lines = size_of::<W>() / 2;
    let weights: &[[[W; LANES]; 2]] =
        cast_slice(&lines[..(FLOAT_PLANES - 1) * strides.plane + records * record_lines]);
    let planes = StridedRows::new(weights, FLOAT_PLANES, records, strides.plane / record_lines);
    let outputs = &mut outputs[..R];
    let mut totals = [[s.splat(0.0); P]; R];
    for record in 0..records {
        for line in 0..record_lines {
            prefetcher.fetch(s, record * record_lines + line);
        }
        for plane in 0..FLOAT_PLANES {
            let mut weights = [s.splat(0.0); P];
            for p in 0..P {
                weights[p] = W::load(s, &planes.get(plane, record)[first_panel + p]);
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
