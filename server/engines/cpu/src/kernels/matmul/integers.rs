//! Products with quantised weights. Each block's sum is exact in integers, and is scaled once.
//!
//! A lane holds a *quad*, which is four weights of one output, as a dot product instruction takes
//! them. A row's four inputs are broadcast to all lanes. With fewer than 8 bits, a cache line holds
//! two such vectors, in its low and its high nibbles. They are unpacked once for all rows of a
//! tile.

use bytemuck::{cast_slice, must_cast_ref};
use despina_models::files::{BlockScheme, SUPER_BLOCK, WeightFormat};
use half::f16;

use super::{StripOutputs, input_block::InputBlock, prefetch::Prefetcher};
use crate::{
    kernels::tiling::{tiles, unrolled, with_height},
    packing::{BlockLayout, Strip},
    simd::{CacheLine, Isa, LANES, Simd, StridedRows, dispatch},
};

pub fn multiply(
    isa: Isa,
    strip: Strip<'_>,
    input: &[f32],
    outputs: &mut [StripOutputs],
    next: Option<Strip<'_>>,
) {
    let input = cast_slice(input);
    macro_rules! for_formats {
        ($($name:ident)*) => {
            match strip.format {
                $(WeightFormat::$name => {
                    struct This;
                    impl ConstFormat for This {
                        const SCHEME: BlockScheme = WeightFormat::$name.block_scheme().unwrap();
                    }
                    dispatch!(isa, |s| by_tiles::<_, This>(s, strip, input, outputs, next))
                })*
                WeightFormat::F32 | WeightFormat::F16 | WeightFormat::BF16 => {
                    unreachable!("these are floats")
                }
            }
        };
    }
    for_formats!(Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q4_K Q5_K Q6_K);
}

/// Carries a format as a type, so that the kernel is compiled for each with no branch on its
/// scheme.
trait ConstFormat {
    const SCHEME: BlockScheme;
}

/// Cuts the rows into tiles whose sums fit in registers. With few registers, a tile of several rows
/// takes the two panels one after the other.
#[inline(always)]
fn by_tiles<S: Simd, F: ConstFormat>(
    s: S,
    strip: Strip<'_>,
    input: &[InputBlock],
    outputs: &mut [StripOutputs],
    next: Option<Strip<'_>>,
) {
    let blocks = input.len() / outputs.len();
    let tiles = tiles(outputs.len(), if S::HAS_32_REGISTERS { 6 } else { 4 });
    let tile_count = tiles.len();
    for (index, (first_row, height)) in tiles.enumerate() {
        let input = &input[first_row * blocks..];
        let outputs = &mut outputs[first_row..];
        // The test of `R` in the second branch only keeps unreachable heights from being compiled.
        with_height!(height, |R| {
            if S::HAS_32_REGISTERS || R == 1 {
                let prefetcher = Prefetcher::new(strip, next, index, tile_count);
                tile::<S, F, R, 2>(s, strip, blocks, 0, input, outputs, prefetcher);
            } else if R <= 4 {
                for panel in 0..2 {
                    let prefetcher =
                        Prefetcher::new(strip, next, 2 * index + panel, 2 * tile_count);
                    tile::<S, F, R, 1>(s, strip, blocks, panel, input, outputs, prefetcher);
                }
            }
        });
    }
}

/// Computes `R` rows by `P` panels, from `first_panel` on.
#[inline(always)]
fn tile<S: Simd, F: ConstFormat, const R: usize, const P: usize>(
    s: S,
    Strip { lines, strides, .. }: Strip<'_>,
    blocks: usize,
    first_panel: usize,
    input: &[InputBlock],
    outputs: &mut [StripOutputs],
    prefetcher: Prefetcher<'_>,
) {
    let scheme = F::SCHEME;
    let rows = StridedRows::new(input, R, blocks, blocks);
    let planes = StridedRows::new(lines, scheme.record_lines(), blocks, strides.plane);
    // In Q6_K each half of a block has its own scale, and so is summed as a part of its own.
    let parts = if scheme.has_super_blocks && !scheme.has_minimum { 2 } else { 1 };
    let outputs = &mut outputs[..R];
    let mut totals = [[s.splat(0.0); P]; R];
    for block in 0..blocks {
        prefetcher.fetch(s, block);
        let [scales, minimums] = if scheme.has_super_blocks {
            let first = strides.super_scales + block / SUPER_BLOCK * scheme.scale_lines();
            [&lines[first], &lines[first + scheme.scale_lines() - 1]]
        } else {
            [planes.get(0, block), planes.get(1, block)]
        };
        unrolled!(part in [0, 1] { if part < parts {
            // Starting below zero takes the weights' zero point out of the sum.
            let mut sums = [[s.splat_int(0); P]; R];
            if scheme.zero_point() != 0 && !(scheme.bits == 8 && S::DOT_BYTES_SUBTRACTS_128) {
                for r in 0..R {
                    let which = if parts == 2 { 1 + part } else { 0 };
                    let offset = rows.get(r, block).zero_point_offsets[which];
                    sums[r] = [s.splat_int(offset >> (8 - scheme.bits)); P];
                }
            }
            unrolled!(quad in [0, 1, 2, 3, 4, 5, 6, 7] { if quad * parts / 8 == part {
                let mut weights = [s.splat_int(0); P];
                for p in 0..P {
                    weights[p] = load_quads::<S, F>(s, planes, block, first_panel + p, quad);
                }
                for r in 0..R {
                    let inputs = s.splat_int(rows.get(r, block).quads[quad]);
                    for p in 0..P {
                        sums[r][p] = s.barrier_int(match scheme.bits {
                            8 => s.dot_bytes(sums[r][p], weights[p], inputs),
                            _ => s.dot_small(sums[r][p], weights[p], inputs),
                        });
                    }
                }
            }});
            for p in 0..P {
                let factors = planes.get(0, block);
                let scale = load_scales::<S, F>(s, scales, factors, part, first_panel + p);
                for r in 0..R {
                    let scale = s.mul(scale, s.splat(rows.get(r, block).scale));
                    totals[r][p] = s.barrier(s.fma(s.to_float(sums[r][p]), scale, totals[r][p]));
                }
            }
        }});
        if scheme.has_minimum {
            for p in 0..P {
                let factors = planes.get(0, block);
                let minimum = load_scales::<S, F>(s, minimums, factors, 1, first_panel + p);
                for r in 0..R {
                    let negated_sum = s.splat(rows.get(r, block).negated_sum);
                    totals[r][p] = s.fma(minimum, negated_sum, totals[r][p]);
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

/// Loads one quad of each of a panel's outputs, with each weight in a byte of its own.
#[inline(always)]
fn load_quads<S: Simd, F: ConstFormat>(
    s: S,
    planes: StridedRows<'_, CacheLine>,
    block: usize,
    panel: usize,
    quad: usize,
) -> S::I {
    const EACH_BYTE: i32 = 0x0101_0101;
    let bits = F::SCHEME.bits;
    let first_line = F::SCHEME.values_line(panel);
    if bits == 8 {
        return s.load_line(planes.get(first_line + quad, block));
    }
    let low = s.shift_right(s.load_line(planes.get(first_line + quad / 2, block)), quad % 2 * 4);
    let low = s.and(low, s.splat_int(15 * EACH_BYTE));
    if bits == 4 {
        return low;
    }
    // The high bits are moved to just above the low four.
    let (line, shift) = F::SCHEME.high_bits(quad);
    let high = s.load_line(planes.get(first_line + line, block));
    let high =
        if shift < 4 { s.shift_left(high, 4 - shift) } else { s.shift_right(high, shift - 4) };
    s.or(low, s.and(high, s.splat_int(((1 << bits) - 16) * EACH_BYTE)))
}

/// Loads a panel's scales or minimums from `scales`. In a super-block they are multiplied by the
/// block's first or second `factors`, as `which_factor` says.
#[inline(always)]
fn load_scales<S: Simd, F: ConstFormat>(
    s: S,
    scales: &CacheLine,
    factors: &CacheLine,
    which_factor: usize,
    panel: usize,
) -> S::F {
    let scales: &[[f16; LANES]] = cast_slice(scales);
    let scales = s.load_f16(&scales[panel]);
    if !F::SCHEME.has_super_blocks {
        return scales;
    }
    let factors: &[[i8; LANES]; 4] = must_cast_ref(factors);
    s.mul(scales, s.to_float(s.load_i8(&factors[2 * which_factor + panel])))
}
