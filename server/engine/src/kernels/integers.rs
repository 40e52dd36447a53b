//! Products with quantised weights. Each block's sum is exact, and is scaled once.

use bytemuck::{cast_slice, must_cast_ref};
use half::f16;

use super::{Ahead, Outputs, elements::Quantized, tiles, with_height};
use crate::{
    simd::{Isa, LANES, Line, Simd, dispatch},
    weights::{Format, Integers, SUPER_BLOCK},
};

pub fn multiply(
    isa: Isa,
    format: Format,
    strip: &[Line],
    input: &[f32],
    outputs: &mut [Outputs],
    ahead: &[Line],
) {
    let input = cast_slice(input);
    macro_rules! for_formats {
        ($($name:ident)*) => {
            match format {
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
    strip: &[Line],
    input: &[Quantized],
    outputs: &mut [Outputs],
    ahead: &[Line],
) {
    let blocks = input.len() / outputs.len();
    let tiles = tiles(outputs.len(), if S::ROOMY { 6 } else { 4 });
    let passes = if S::ROOMY || outputs.len() == 1 { 1 } else { 2 };
    let ahead = &mut Ahead::new(ahead, tiles.len() * blocks * passes);
    for (first, height) in tiles {
        let (input, outputs) = (&input[first * blocks..], &mut outputs[first..]);
        with_height!(height, |R| if S::ROOMY || R == 1 {
            tile::<S, L, R, 2>(s, strip, 0, input, blocks, outputs, ahead);
        } else if R <= 4 {
            for panel in 0..2 {
                tile::<S, L, R, 1>(s, strip, panel, input, blocks, outputs, ahead);
            }
        });
    }
}

/// `R` rows by `P` panels, from `first` on.
#[inline(always)]
fn tile<S: Simd, L: Layout, const R: usize, const P: usize>(
    s: S,
    strip: &[Line],
    first: usize,
    input: &[Quantized],
    blocks: usize,
    outputs: &mut [Outputs],
    ahead: &mut Ahead<'_>,
) {
    let layout = L::IS;
    let rows: [&[Quantized]; R] = std::array::from_fn(|r| &input[r * blocks..][..blocks]);
    let (head, records) = strip.split_at(layout.head_lines(blocks));
    let parts = if layout.two_levels && !layout.has_minimum { 2 } else { 1 };
    let mut totals = [[s.splat(0.0); P]; R];
    for (block, record) in (0..blocks).zip(records.chunks_exact(layout.record_lines())) {
        ahead.step(s);
        let scales = match layout.two_levels {
            true => &head[block / SUPER_BLOCK * layout.scale_lines()..][..layout.scale_lines()],
            false => record,
        };
        for part in 0..parts {
            // Starting below zero takes the weights' zero point out of the sum.
            let mut sums = [[s.splat_int(0); P]; R];
            if layout.zero() != 0 && !(layout.bits == 8 && S::CENTRES_BYTES) {
                for r in 0..R {
                    let offset = rows[r][block].offsets[if parts == 2 { 1 + part } else { 0 }];
                    sums[r] = [s.splat_int(offset >> (8 - layout.bits)); P];
                }
            }
            for quad in part * 8 / parts..(part + 1) * 8 / parts {
                let mut weights = [s.splat_int(0); P];
                for p in 0..P {
                    weights[p] = values::<S, L>(s, &record[layout.values_line(first + p)..], quad);
                }
                for r in 0..R {
                    let inputs = s.splat_int(rows[r][block].quads[quad]);
                    for p in 0..P {
                        sums[r][p] = match layout.bits {
                            8 => s.dot_bytes(sums[r][p], weights[p], inputs),
                            _ => s.dot_small(sums[r][p], weights[p], inputs),
                        };
                    }
                }
            }
            for p in 0..P {
                let scale = factor::<S, L>(s, &scales[0], &record[0], part, first + p);
                for r in 0..R {
                    let scale = s.mul(scale, s.splat(rows[r][block].scale));
                    totals[r][p] = s.fma(s.float(sums[r][p]), scale, totals[r][p]);
                }
            }
        }
        if layout.has_minimum {
            for p in 0..P {
                let minimum = factor::<S, L>(s, &scales[1], &record[0], 1, first + p);
                for r in 0..R {
                    totals[r][p] = s.fma(minimum, s.splat(rows[r][block].minus_sum), totals[r][p]);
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
fn values<S: Simd, L: Layout>(s: S, lines: &[Line], quad: usize) -> S::I {
    const EACH_BYTE: i32 = 0x0101_0101;
    let bits = L::IS.bits;
    if bits == 8 {
        return s.load_line(&lines[quad]);
    }
    let low = s.shift_right(s.load_line(&lines[quad / 2]), quad % 2 * 4);
    let low = s.and(low, s.splat_int(15 * EACH_BYTE));
    if bits == 4 {
        return low;
    }
    let (line, shift) = L::IS.high_bits(quad);
    let high = s.load_line(&lines[line]);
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
