//! Products with quantised weights. Each block's sum is exact in integers, and is scaled once.
//!
//! A lane holds a *quad*, which is four weights of one output, as a dot product instruction takes
//! them. A row's four inputs are broadcast to all lanes. With fewer than 8 bits, a cache line holds
//! several such vectors, in different bits of its bytes. They are unpacked once for all rows of a
//! tile.

use bytemuck::cast_slice;
use despina_models::files::{BlockScheme, SUPER_BLOCK, Scaling, WeightFormat};

use super::{
    StripOutputs, apart,
    block_header::{BlockHeader, ConstFormat, has_half_minimums},
    input_block::InputBlock,
    prefetch::Prefetcher,
};
use crate::{
    kernels::tiling::{tiles, unrolled, with_height},
    packing::{BlockLayout, ExpandedSuperBlock, FormatLayout, Strip},
    simd::{CacheLine, Isa, Simd, StridedRows, dispatch},
};

pub fn multiply(
    isa: Isa,
    strip: Strip<'_>,
    input: &[f32],
    outputs: &mut [StripOutputs],
    next: Option<Strip<'_>>,
) {
    let blocks = cast_slice(input);
    let row_length = blocks.len() / outputs.len();
    let input = Input { blocks, length: row_length, stride: row_length };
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
                _ => multiply_with_codebook(isa, strip, input, outputs),
            }
        };
    }
    for_formats!(Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS MXFP4);
}

/// Expands one super-block at a time, and adds its products to `outputs`.
fn multiply_with_codebook(
    isa: Isa,
    strip: Strip<'_>,
    input: Input<'_>,
    outputs: &mut [StripOutputs],
) {
    struct Expanded;
    impl ConstFormat for Expanded {
        const SCHEME: BlockScheme = BlockScheme::CODEBOOK;
    }
    let stored_lines = strip.format.super_block().lines;
    let mut buffer = ExpandedSuperBlock::new();
    outputs.fill([0.0; _]);
    for index in 0..input.length / SUPER_BLOCK {
        let expanded = buffer.expand(strip, index);
        let blocks = &input.blocks[index * SUPER_BLOCK..];
        let input = Input { blocks, length: SUPER_BLOCK, ..input };
        dispatch!(isa, |s| {
            for line in (index + 1) * stored_lines..(index + 2) * stored_lines {
                s.prefetch(strip.lines, strip.strides.super_scales + line);
            }
            by_tiles::<_, Expanded>(s, expanded, input, outputs, None)
        });
    }
    for output in outputs.as_flattened_mut() {
        *output *= BlockScheme::CODEBOOK_STEP;
    }
}

/// Rows of input that have `length` blocks, and whose starts are `stride` blocks apart.
#[derive(Clone, Copy)]
struct Input<'a> {
    blocks: &'a [InputBlock],
    length: usize,
    stride: usize,
}

const fn max_height<S: Simd>() -> usize {
    match (S::HAS_32_REGISTERS, S::IS_PORTABLE) {
        (true, _) => 6,
        (_, false) => 4,
        (_, true) => 1,
    }
}

/// Cuts the rows into tiles whose sums fit in registers. With few registers, a tile of several rows
/// takes the two panels one after the other.
#[inline(always)]
fn by_tiles<S: Simd, F: ConstFormat>(
    s: S,
    strip: Strip<'_>,
    input: Input<'_>,
    outputs: &mut [StripOutputs],
    next: Option<Strip<'_>>,
) {
    let tiles = tiles(outputs.len(), max_height::<S>());
    let tile_count = tiles.len();
    for (index, (first_row, height)) in tiles.enumerate() {
        let input = Input { blocks: &input.blocks[first_row * input.stride..], ..input };
        let outputs = &mut outputs[first_row..];
        with_height!(height, |R| {
            if const { R > max_height::<S>() } {
                // This branch keeps such heights from being compiled.
                unreachable!("no tile is that high");
            } else if const { S::HAS_32_REGISTERS || R == 1 && !S::IS_PORTABLE } {
                let prefetcher = Prefetcher::new(s, strip, next, index, tile_count);
                apart!(s, tile::<S, F, R, 2>(s, strip, 0, input, outputs, prefetcher));
            } else {
                for panel in 0..2 {
                    let prefetcher =
                        Prefetcher::new(s, strip, next, 2 * index + panel, 2 * tile_count);
                    apart!(s, tile::<S, F, R, 1>(s, strip, panel, input, outputs, prefetcher));
                }
            }
        });
    }
}

/// Computes `R` rows by `P` panels, from `first_panel` on.
#[inline(always)]
fn tile<S: Simd, F: ConstFormat, const R: usize, const P: usize>(
    s: S,
    strip: Strip<'_>,
    first_panel: usize,
    input: Input<'_>,
    outputs: &mut [StripOutputs],
    prefetcher: Prefetcher<'_>,
) {
    let scheme = F::SCHEME;
    let blocks = input.length;
    let rows = StridedRows::new(input.blocks, R, blocks, input.stride);
    let planes = StridedRows::new(strip.lines, scheme.record_lines(), blocks, strip.strides.plane);
    // If each half of a block has its own scale, it is summed as a part of its own.
    let has_half_scales = const { matches!(F::SCHEME.scaling, Scaling::HalfFactors) };
    let outputs = &mut outputs[..R];
    let mut totals = [[s.splat(0.0); P]; R];
    if const { F::SCHEME.has_codebook } {
        // The strip is one super-block, and the outputs hold the sums of those before it.
        for r in 0..R {
            for p in 0..P {
                totals[r][p] = s.load(&outputs[r].as_chunks().0[first_panel + p]);
            }
        }
    }
    for block in 0..blocks {
        prefetcher.fetch(s, block);
        let header = BlockHeader::find::<S, F>(s, strip, planes, block);
        let mut sums = [[s.splat_int(0); P]; R];
        unrolled!(half in [0, 1] {
            let part = if has_half_scales { half } else { 0 };
            if half == 0 || has_half_scales {
                // Starting below zero takes the weights' zero point out of the sum.
                let which = if has_half_scales { 1 + half } else { 0 };
                for r in 0..R {
                    let offsets = &rows.get(r, block).zero_point_offsets;
                    let offset = match scheme.zero_point {
                        0 => 0,
                        128 if S::DOT_BYTES_SUBTRACTS_128 => 0,
                        point => offsets[which] >> point.leading_zeros(),
                    };
                    sums[r] = [s.splat_int(offset); P];
                }
            }
            unrolled!(quad_in_half in [0, 1, 2, 3] {
                let quad = 4 * half + quad_in_half;
                let mut weights = [s.splat_int(0); P];
                for p in 0..P {
                    weights[p] = load_quads::<S, F>(s, planes, block, first_panel + p, quad);
                }
                for r in 0..R {
                    let inputs = s.splat_int(rows.get(r, block).quads[quad]);
                    for p in 0..P {
                        sums[r][p] = s.barrier_int(if const { F::SCHEME.zero_point == 128 } {
                            s.dot_bytes(sums[r][p], weights[p], inputs)
                        } else {
                            s.dot_small(sums[r][p], weights[p], inputs)
                        });
                    }
                }
            });
            if half == 1 || has_half_scales {
                for p in 0..P {
                    let scale = header.scales::<S, F>(s, part, first_panel + p);
                    let minimum = if const { has_half_minimums(F::SCHEME) } {
                        header.minimums::<S, F>(s, part, first_panel + p)
                    } else {
                        s.splat(0.0)
                    };
                    for r in 0..R {
                        let input = rows.get(r, block);
                        let sum = s.to_float(sums[r][p]);
                        totals[r][p] = s.barrier(if const { has_half_minimums(F::SCHEME) } {
                            // The offset is -128 times the sum of the half's inputs.
                            let offset = s.splat_int(input.zero_point_offsets[1 + part]);
                            let unscaled = s.fma(minimum, s.to_float(offset), s.mul(sum, scale));
                            s.fma(unscaled, s.splat(input.scale), totals[r][p])
                        } else {
                            s.fma(sum, s.mul(scale, s.splat(input.scale)), totals[r][p])
                        });
                    }
                }
            }
        });
        if const { F::SCHEME.has_minimum && !has_half_minimums(F::SCHEME) } {
            for p in 0..P {
                let minimum = header.minimums::<S, F>(s, 0, first_panel + p);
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

/// Loads one quad of each of a panel's outputs, with each weight's level in a byte of its own.
#[inline(always)]
fn load_quads<S: Simd, F: ConstFormat>(
    s: S,
    planes: StridedRows<'_, CacheLine>,
    block: usize,
    panel: usize,
    quad: usize,
) -> S::I {
    let first_line = F::SCHEME.values_line(panel);
    let (low, high) = F::SCHEME.bit_fields(quad);
    let line = s.load_line(planes.get(first_line + low.line, block));
    if const { F::SCHEME.bits == 8 } {
        return line;
    }
    let values = s.and(s.shift_right(line, low.shift), s.splat_int(low.mask() as i32));
    if let Some(levels) = const { F::SCHEME.levels } {
        return s.look_up(levels, values);
    }
    if const { F::SCHEME.bits.is_power_of_two() } {
        return values;
    }
    let Some(high) = high else { return values };
    // The high bits are moved to just above the low ones.
    let line = s.load_line(planes.get(first_line + high.line, block));
    let moved = match high.shift.checked_sub(low.bits) {
        Some(distance) => s.shift_right(line, distance),
        None => s.shift_left(line, low.bits - high.shift),
    };
    s.or(values, s.and(moved, s.splat_int((high.mask() << low.bits) as i32)))
}
