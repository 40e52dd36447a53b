//! Puts an output's weights into a strip, and takes them out again.

use half::f16;

use super::{
    blocks::{Block, read_floats},
    format::{BLOCK, Format, Integers, STRIP, SUPER_BLOCK},
};
use crate::simd::{LANES, Line};

/// Writes a stored row as one column of a strip that began as zeros. `packed` is the stored
/// format, Q8_0 or F32. `floats` is room for a row of whole blocks, and its padding is zero.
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
    for (index, weights) in blocks.iter().enumerate() {
        let block = if stored == packed {
            Block::read(stored, row, index)
        } else {
            Block::quantize(weights)
        };
        Place::new(integers, blocks.len(), index, column).write(strip, &block);
    }
}

/// The weights of one column. `weights` holds whole blocks.
pub fn unpack(format: Format, strip: &[Line], column: usize, weights: &mut [f32]) {
    let blocks = weights.as_chunks_mut::<BLOCK>().0;
    let count = blocks.len();
    for (index, block) in blocks.iter_mut().enumerate() {
        match format.integers() {
            Some(integers) => {
                *block = Place::new(integers, count, index, column).read(strip).weights(integers);
            }
            None => {
                let size = format.stored_unit().1;
                for (at, weight) in block.chunks_mut(1).enumerate() {
                    let start = ((index * BLOCK + at) * STRIP + column) * size;
                    read_floats(format, &strip.as_flattened()[start..][..size], weight);
                }
            }
        }
    }
}

fn scatter<const SIZE: usize>(row: &[u8], strip: &mut [Line], column: usize) {
    let cells = strip.as_flattened_mut().as_chunks_mut::<SIZE>().0;
    for (cells, weight) in cells.chunks_exact_mut(STRIP).zip(row.as_chunks().0) {
        cells[column] = *weight;
    }
}

/// The lines that hold one block of one column.
struct Place {
    integers: Integers,
    column: usize,
    scales: usize,
    record: usize,
    values: usize,
}

impl Place {
    fn new(integers: Integers, blocks: usize, index: usize, column: usize) -> Self {
        let record = integers.head_lines(blocks) + index * integers.record_lines();
        let scales =
            if integers.two_levels { index / SUPER_BLOCK * integers.scale_lines() } else { record };
        let values = record + integers.values_line(column / LANES);
        Self { integers, column, scales, record, values }
    }

    fn write(&self, strip: &mut [Line], block: &Block) {
        let &Self { integers, column, .. } = self;
        for (line, value) in
            [block.scale, block.minimum][..integers.scale_lines()].iter().enumerate()
        {
            strip[self.scales + line].as_chunks_mut().0[column] = value.to_le_bytes();
        }
        if integers.two_levels {
            strip[self.record][column] = block.factors[0] as u8;
            strip[self.record][STRIP + column] = block.factors[1] as u8;
        }
        let mut set = |line: usize, bits: u32| {
            let lane = &mut strip[self.values + line].as_chunks_mut().0[column % LANES];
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
        let half =
            |line: usize| f16::from_le_bytes(strip[self.scales + line].as_chunks().0[column]);
        let value = |at: usize| {
            let (quad, byte) = (at / 4, column % LANES * 4 + at % 4);
            let bits = |line: usize, shift: usize, count: usize| {
                strip[self.values + line][byte] >> shift & (u8::MAX >> (8 - count))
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
