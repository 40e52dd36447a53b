//! Puts an output's weights into a strip, and takes them out again.

use half::f16;

use super::{
    Spacing, Strip,
    blocks::{Block, read_floats},
    format::{BLOCK, FLOAT_PLANES, Format, Integers, STRIP, SUPER_BLOCK},
    quantize,
};
use crate::simd::{LANES, Line};

/// Writes a stored row as one column of a lone strip that began as zeros. `packed` is the stored
/// format, Q8_0, Q4_0 or F32. `floats` is room for a row of whole blocks, and its padding is zero.
pub fn pack(
    stored: Format,
    row: &[u8],
    packed: Format,
    strip: &mut [Line],
    column: usize,
    floats: &mut [f32],
) {
    if stored != packed {
        read_floats(stored, row, floats);
    }
    let Some(integers) = packed.integers() else {
        let row = if stored == packed { row } else { bytemuck::cast_slice(floats) };
        return match packed {
            Format::F32 => scatter::<4>(row, strip, column),
            _ => scatter::<2>(row, strip, column),
        };
    };
    let blocks = floats.as_chunks().0;
    let spacing = Spacing::alone(packed, blocks.len()).0;
    for (index, weights) in blocks.iter().enumerate() {
        let block = match packed {
            _ if stored == packed => Block::read(stored, row, index),
            Format::Q4_0 => quantize::to_4_bits(weights),
            _ => quantize::to_8_bits(weights),
        };
        Place::new(integers, spacing, index, column).write(strip, &block);
    }
}

/// The weights of one column. `weights` holds whole blocks.
pub fn unpack(Strip { format, lines, spacing }: Strip<'_>, column: usize, weights: &mut [f32]) {
    let Some(integers) = format.integers() else {
        let size = format.stored_unit().1;
        for (input, weight) in weights.chunks_mut(1).enumerate() {
            let start = float_start(spacing.plane, size, input, column);
            read_floats(format, &lines.as_flattened()[start..][..size], weight);
        }
        return;
    };
    for (index, block) in weights.as_chunks_mut::<BLOCK>().0.iter_mut().enumerate() {
        *block = Place::new(integers, spacing, index, column).read(lines).weights(integers);
    }
}

fn scatter<const SIZE: usize>(row: &[u8], strip: &mut [Line], column: usize) {
    let (plane, bytes) = (strip.len() / FLOAT_PLANES, strip.as_flattened_mut());
    for (input, weight) in row.as_chunks::<SIZE>().0.iter().enumerate() {
        bytes[float_start(plane, SIZE, input, column)..][..SIZE].copy_from_slice(weight);
    }
}

/// In bytes, for weights of `size`.
fn float_start(plane: usize, size: usize, input: usize, column: usize) -> usize {
    input % FLOAT_PLANES * plane * size_of::<Line>()
        + (input / FLOAT_PLANES * STRIP + column) * size
}

/// The lines that hold one block of one column.
struct Place {
    integers: Integers,
    column: usize,
    /// The lines of its scale and its minimum.
    scales: [usize; 2],
    record: usize,
    values: usize,
    plane: usize,
}

impl Place {
    fn new(
        integers: Integers,
        Spacing { plane, outer }: Spacing,
        record: usize,
        column: usize,
    ) -> Self {
        let scales = [0, 1].map(|which| match integers.two_levels {
            true => outer + record / SUPER_BLOCK * integers.scale_lines() + which,
            false => record + which * plane,
        });
        let values = record + integers.values_line(column / LANES) * plane;
        Self { integers, column, scales, record, values, plane }
    }

    fn write(&self, strip: &mut [Line], block: &Block) {
        let &Self { integers, column, .. } = self;
        for (line, value) in
            [block.scale, block.minimum][..integers.scale_lines()].iter().enumerate()
        {
            strip[self.scales[line]].as_chunks_mut().0[column] = value.to_le_bytes();
        }
        if integers.two_levels {
            strip[self.record][column] = block.factors[0] as u8;
            strip[self.record][STRIP + column] = block.factors[1] as u8;
        }
        let mut set = |line: usize, bits: u32| {
            let lane =
                &mut strip[self.values + line * self.plane].as_chunks_mut().0[column % LANES];
            *lane = (u32::from_le_bytes(*lane) | bits).to_le_bytes();
        };
        for (quad, &values) in block.values.as_chunks().0.iter().enumerate() {
            let values = u32::from_le_bytes(values);
            if integers.bits == 8 {
                set(quad, values);
                continue;
            }
            set(quad / 2, (values & 0x0f0f_0f0f) << (quad % 2 * 4));
            if integers.bits > 4 {
                let (line, shift) = integers.high_bits(quad);
                set(line, (values >> 4 & 0x0f0f_0f0f) << shift);
            }
        }
    }

    fn read(&self, strip: &[Line]) -> Block {
        let &Self { integers, column, .. } = self;
        let half = |line: usize| f16::from_le_bytes(strip[self.scales[line]].as_chunks().0[column]);
        let value = |at: usize| {
            let (quad, byte) = (at / 4, column % LANES * 4 + at % 4);
            let bits = |line: usize, shift: usize, count: usize| {
                strip[self.values + line * self.plane][byte] >> shift & (u8::MAX >> (8 - count))
            };
            let (line, shift) = integers.high_bits(quad);
            match integers.bits {
                8 => bits(quad, 0, 8),
                4 => bits(quad / 2, quad % 2 * 4, 4),
                all => bits(quad / 2, quad % 2 * 4, 4) | bits(line, shift, all - 4) << 4,
            }
        };
        Block {
            values: std::array::from_fn(value),
            scale: half(0),
            minimum: if integers.has_minimum { half(1) } else { f16::ZERO },
            factors: [column, STRIP + column].map(|at| strip[self.record][at] as i8),
        }
    }
}
