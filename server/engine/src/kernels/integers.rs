//! Products with quantised weights. Each block's sum is exact, and is scaled once.
//!
//! A lane holds four weights of one output, which is what a dot product instruction takes, and a row's
//! four inputs are spread over all lanes. Under 8 bits, a line holds two such vectors, in its low and
//! its high nibbles. They are unpacked once for all rows of a tile.

use bytemuck::{cast_slice, must_cast_ref};
use half::f16;

use super::{Ahead, Outputs, elements::Quantized, tiles, unrolled, with_height};
use crate::{
    simd::{Grid, Isa, LANES, Line, Simd, dispatch},
    weights::{Format, Integers, SUPER_BLOCK, Strip},
};

pub fn multiply(
    isa: Isa,
    strip: Strip<'_>,
    input: &[f32],
    outputs: &mut [Outputs],
    ahead: Option<Strip<'_>>,
) {
    let input = cast_slice(input);
    macro_rules! for_formats {
        ($($name:ident)*) => {
            match strip.format {
                $(Format::$name => {
                    struct This;
                    impl Layout for This {
                        const IS: Integers = Format::$name.integers().unwrap();
                    }
                    dispatch!(isa, |s| by_tiles::<_, This>(s, strip, input, outputs, ahead))
                })*
                Format::F32 | Format::F16 | Format::BF16 => unreachable!("these are floats"),
            }
        };
    }
    for_formats!(Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q4_K Q5_K Q6_K);
}

trait Layout {
    const IS: Integers;
}

#[inline(always)]
fn by_tiles<S: Simd, L: Layout>(
    s: S,
    strip: Strip<'_>,
    input: &[Quantized],
    outputs: &mut [Outputs],
    ahead: Option<Strip<'_>>,
) {
    let blocks = input.len() / outputs.len();
    let tiles = tiles(outputs.len(), if S::ROOMY { 6 } else { 4 });
    let count = tiles.len();
    for (at, (first, height)) in tiles.enumerate() {
        let (input, outputs) = (&input[first * blocks..], &mut outputs[first..]);
        with_height!(height, |R| if S::ROOMY || R == 1 {
            tile::<S, L, R, 2>(
                s,
                strip,
                blocks,
                0,
                input,
                outputs,
                Ahead::new(strip, ahead, at, count),
            );
        } else if R <= 4 {
            for panel in 0..2 {
                let ahead = Ahead::new(strip, ahead, 2 * at + panel, 2 * count);
                tile::<S, L, R, 1>(s, strip, blocks, panel, input, outputs, ahead);
            }
        });
    }
}

/// `R` rows by `P` panels, from `first` on.
#[inline(always)]
fn tile<S: Simd, L: Layout, const R: usize, const P: usize>(
    s: S,
    Strip { lines, spacing, .. }: Strip<'_>,
    blocks: usize,
    first: usize,
    input: &[Quantized],
    outputs: &mut [Outputs],
    ahead: Ahead<'_>,
) {
    let (layout, rows) = (L::IS, Grid::new(input, R, blocks, blocks));
    let planes = Grid::new(lines, layout.record_lines(), blocks, spacing.plane);
    let parts = if layout.two_levels && !layout.has_minimum { 2 } else { 1 };
    let outputs = &mut outputs[..R];
    let mut totals = [[s.splat(0.0); P]; R];
    for block in 0..blocks {
        ahead.fetch(s, block);
        let scales = match layout.two_levels {
            true => {
                let first = spacing.outer + block / SUPER_BLOCK * layout.scale_lines();
                [&lines[first], &lines[first + layout.scale_lines() - 1]]
            }
            false => [planes.get(0, block), planes.get(1, block)],
        };
        unrolled!(part in [0, 1] { if part < parts {
            // Starting below zero takes the weights' zero point out of the sum.
            let mut sums = [[s.splat_int(0); P]; R];
            if layout.zero() != 0 && !(layout.bits == 8 && S::CENTRES_BYTES) {
                for r in 0..R {
                    let offset = rows.get(r, block).offsets[if parts == 2 { 1 + part } else { 0 }];
                    sums[r] = [s.splat_int(offset >> (8 - layout.bits)); P];
                }
            }
            unrolled!(quad in [0, 1, 2, 3, 4, 5, 6, 7] { if quad * parts / 8 == part {
                let mut weights = [s.splat_int(0); P];
                for p in 0..P {
                    weights[p] = values::<S, L>(s, planes, block, first + p, quad);
                }
                for r in 0..R {
                    let inputs = s.splat_int(rows.get(r, block).quads[quad]);
                    for p in 0..P {
                        sums[r][p] = s.settle_int(match layout.bits {
                            8 => s.dot_bytes(sums[r][p], weights[p], inputs),
                            _ => s.dot_small(sums[r][p], weights[p], inputs),
                        });
                    }
                }
            }});
            for p in 0..P {
                let scale = factor::<S, L>(s, scales[0], planes.get(0, block), part, first + p);
                for r in 0..R {
                    let scale = s.mul(scale, s.splat(rows.get(r, block).scale));
                    totals[r][p] = s.settle(s.fma(s.float(sums[r][p]), scale, totals[r][p]));
                }
            }
        }});
        if layout.has_minimum {
            for p in 0..P {
                let minimum = factor::<S, L>(s, scales[1], planes.get(0, block), 1, first + p);
                for r in 0..R {
                    totals[r][p] =
                        s.fma(minimum, s.splat(rows.get(r, block).minus_sum), totals[r][p]);
                }
            }
        }
    }
    for r in 0..R {
        for p in 0..P {
            s.store(&mut outputs[r].as_chunks_mut().0[first + p], totals[r][p]);
        }
    }
}

/// Four weights in each lane, each in a byte.
#[inline(always)]
fn values<S: Simd, L: Layout>(
    s: S,
    planes: Grid<'_, Line>,
    block: usize,
    panel: usize,
    quad: usize,
) -> S::I {
    const EACH_BYTE: i32 = 0x0101_0101;
    let (bits, first) = (L::IS.bits, L::IS.values_line(panel));
    if bits == 8 {
        return s.load_line(planes.get(first + quad, block));
    }
    let low = s.shift_right(s.load_line(planes.get(first + quad / 2, block)), quad % 2 * 4);
    let low = s.and(low, s.splat_int(15 * EACH_BYTE));
    if bits == 4 {
        return low;
    }
    let (line, shift) = L::IS.high_bits(quad);
    let high = s.load_line(planes.get(first + line, block));
    let high =
        if shift < 4 { s.shift_left(high, 4 - shift) } else { s.shift_right(high, shift - 4) };
    s.or(low, s.and(high, s.splat_int(((1 << bits) - 16) * EACH_BYTE)))
}

/// A panel's scales or minimums, times the block's first or second factors if it has them.
#[inline(always)]
fn factor<S: Simd, L: Layout>(
    s: S,
    halves: &Line,
    bytes: &Line,
    which: usize,
    panel: usize,
) -> S::F {
    let halves: &[[f16; LANES]] = cast_slice(halves);
    let outer = s.load_f16(&halves[panel]);
    if !L::IS.two_levels {
        return outer;
    }
    let bytes: &[[i8; LANES]; 4] = must_cast_ref(bytes);
    s.mul(outer, s.float(s.load_i8(&bytes[2 * which + panel])))
}
