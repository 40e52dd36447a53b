//! Writes one output's weights into a strip, and reads them back. An output is a *column* of its
//! strip.

use despina_models::files::{
    BLOCK, BlockScheme, QuantBlock, SUPER_BLOCK, WeightFormat, dequantize_row,
};
use half::f16;

use super::{
    layout::{BlockLayout, FLOAT_PLANES, STRIP, Strides, Strip},
    quantize,
};
use crate::simd::{CacheLine, LANES};

/// Writes a stored row as one column of a standalone strip, which must begin as zeros.
///
/// `packed` is either the `stored` format, or one of Q8_0, Q4_0 and F32. `scratch` has room for the
/// row in whole blocks, and its padding must be zero.
pub fn pack(
    stored: WeightFormat,
    row: &[u8],
    packed: WeightFormat,
    strip: &mut [CacheLine],
    column: usize,
    scratch: &mut [f32],
) {
    let is_converted = stored != packed;
    if is_converted {
        dequantize_row(stored, row, scratch);
    }
    let Some(scheme) = packed.block_scheme() else {
        let row = if is_converted { bytemuck::cast_slice(scratch) } else { row };
        return match packed {
            WeightFormat::F32 => scatter_floats::<4>(row, strip, column),
            _ => scatter_floats::<2>(row, strip, column),
        };
    };
    let blocks = scratch.as_chunks().0;
    let strides = Strides::standalone(packed, blocks.len());
    for (index, weights) in blocks.iter().enumerate() {
        let block = match packed {
            _ if !is_converted => QuantBlock::read(stored, row, index),
            WeightFormat::Q4_0 => quantize::to_q4_0(weights),
            _ => quantize::to_q8_0(weights),
        };
        BlockLocation::new(scheme, strides, index, column).write(strip, &block);
    }
}

/// Decodes one column of a strip into `weights`, which holds whole blocks.
pub fn unpack(strip: Strip<'_>, column: usize, weights: &mut [f32]) {
    let Strip { format, lines, strides } = strip;
    let Some(scheme) = format.block_scheme() else {
        let size = format.storage_unit().byte_size;
        for (input, weight) in weights.chunks_mut(1).enumerate() {
            let offset = float_offset(strides.plane, size, input, column);
            dequantize_row(format, &lines.as_flattened()[offset..][..size], weight);
        }
        return;
    };
    for (index, block) in weights.as_chunks_mut::<BLOCK>().0.iter_mut().enumerate() {
        *block = BlockLocation::new(scheme, strides, index, column).read(lines).dequantize(scheme);
    }
}

/// Copies a row of floats, each `SIZE` bytes long, into a column of a standalone strip.
fn scatter_floats<const SIZE: usize>(row: &[u8], strip: &mut [CacheLine], column: usize) {
    let plane_stride = strip.len() / FLOAT_PLANES;
    let bytes = strip.as_flattened_mut();
    for (input, weight) in row.as_chunks::<SIZE>().0.iter().enumerate() {
        bytes[float_offset(plane_stride, SIZE, input, column)..][..SIZE].copy_from_slice(weight);
    }
}

/// Returns the offset in bytes of one float weight in its strip. A weight is `size` bytes long.
fn float_offset(plane_stride: usize, size: usize, input: usize, column: usize) -> usize {
    let plane = input % FLOAT_PLANES;
    let record = input / FLOAT_PLANES;
    plane * plane_stride * size_of::<CacheLine>() + (record * STRIP + column) * size
}

/// The cache lines of a strip that hold one block of one column.
struct BlockLocation {
    scheme: BlockScheme,
    column: usize,
    /// The lines of the block's scale and of its minimum.
    scale_lines: [usize; 2],
    /// The first line of the block's record, which in a super-block holds the factors.
    record_line: usize,
    /// The first line of the values of the column's panel.
    values_line: usize,
    plane_stride: usize,
}

impl BlockLocation {
    fn new(scheme: BlockScheme, strides: Strides, block: usize, column: usize) -> Self {
        let scale_lines = [0, 1].map(|which| {
            if scheme.has_super_blocks {
                strides.super_scales + block / SUPER_BLOCK * scheme.scale_lines() + which
            } else {
                block + which * strides.plane
            }
        });
        Self {
            scheme,
            column,
            scale_lines,
            record_line: block,
            values_line: block + scheme.values_line(column / LANES) * strides.plane,
            plane_stride: strides.plane,
        }
    }

    fn write(&self, strip: &mut [CacheLine], block: &QuantBlock) {
        const LOW_NIBBLES: u32 = 0x0f0f_0f0f;
        let &Self { scheme, column, .. } = self;
        let scales = &[block.scale, block.minimum][..scheme.scale_lines()];
        for (&line, scale) in self.scale_lines.iter().zip(scales) {
            strip[line].as_chunks_mut().0[column] = scale.to_le_bytes();
        }
        if scheme.has_super_blocks {
            strip[self.record_line][column] = block.factors[0] as u8;
            strip[self.record_line][STRIP + column] = block.factors[1] as u8;
        }
        let mut set_bits = |line: usize, bits: u32| {
            let lanes = strip[self.values_line + line * self.plane_stride].as_chunks_mut().0;
            let lane = &mut lanes[column % LANES];
            *lane = (u32::from_le_bytes(*lane) | bits).to_le_bytes();
        };
        for (quad, &values) in block.values.as_chunks().0.iter().enumerate() {
            let values = u32::from_le_bytes(values);
            if scheme.bits == 8 {
                set_bits(quad, values);
                continue;
            }
            set_bits(quad / 2, (values & LOW_NIBBLES) << (quad % 2 * 4));
            if scheme.bits > 4 {
                let (line, shift) = scheme.high_bits(quad);
                set_bits(line, (values >> 4 & LOW_NIBBLES) << shift);
            }
        }
    }

    fn read(&self, strip: &[CacheLine]) -> QuantBlock {
        let &Self { scheme, column, .. } = self;
        let read_scale = |line: usize| f16::from_le_bytes(strip[line].as_chunks().0[column]);
        let read_value = |input: usize| {
            let quad = input / 4;
            let byte = column % LANES * 4 + input % 4;
            let read_bits = |line: usize, shift: usize, count: usize| {
                let mask = u8::MAX >> (8 - count);
                strip[self.values_line + line * self.plane_stride][byte] >> shift & mask
            };
            if scheme.bits == 8 {
                return read_bits(quad, 0, 8);
            }
            let low = read_bits(quad / 2, quad % 2 * 4, 4);
            if scheme.bits == 4 {
                return low;
            }
            let (line, shift) = scheme.high_bits(quad);
            low | read_bits(line, shift, scheme.bits - 4) << 4
        };
        QuantBlock {
            values: std::array::from_fn(read_value),
            scale: read_scale(self.scale_lines[0]),
            minimum: if scheme.has_minimum { read_scale(self.scale_lines[1]) } else { f16::ZERO },
            factors: [column, STRIP + column].map(|byte| strip[self.record_line][byte] as i8),
        }
    }
}
