//! Writes one output's weights into a strip, and reads them back. An output is a *column* of its
//! strip.

use despina_models::files::{BLOCK, QuantBlock, WeightFormat, dequantize_row, quantize};

use super::{
    block_location::BlockLocation,
    layout::{FLOAT_PLANES, FormatLayout, STRIP, Strides, Strip, float_size},
};
use crate::simd::CacheLine;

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
    let blocks = scratch.as_chunks().0;
    let strides = Strides::standalone(packed, blocks.len());
    let Some(scheme) = packed.block_scheme() else {
        let row = if is_converted { bytemuck::cast_slice(scratch) } else { row };
        return match packed {
            WeightFormat::F32 => scatter_floats::<4>(row, strip, column),
            WeightFormat::F8_E4M3 => scatter_fp8(row, scratch.len(), strip, strides, column),
            _ => scatter_floats::<2>(row, strip, column),
        };
    };
    if scheme.has_codebook {
        let byte_size = packed.storage_unit().byte_size;
        for (index, unit) in row.chunks(byte_size).enumerate() {
            let offset = super_block_offset(packed, strides, index, column);
            strip.as_flattened_mut()[offset..][..byte_size].copy_from_slice(unit);
        }
        return;
    }
    let count = blocks.len();
    // Each format gets a loop of its own, with no branch inside it.
    macro_rules! write_blocks {
        ($format:ident, |$index:ident| $block:expr) => {
            for $index in 0..count {
                let scheme = const { WeightFormat::$format.block_scheme().unwrap() };
                BlockLocation::new(scheme, strides, $index, column).write(strip, &$block);
            }
        };
    }
    macro_rules! for_formats {
        ($($name:ident)*) => {
            match packed {
                WeightFormat::Q4_0 if is_converted => {
                    write_blocks!(Q4_0, |index| quantize::to_q4_0(&blocks[index]))
                }
                _ if is_converted => write_blocks!(Q8_0, |index| quantize::to_q8_0(&blocks[index])),
                $(WeightFormat::$name => {
                    write_blocks!($name, |index| QuantBlock::read(WeightFormat::$name, row, index))
                })*
                _ => unreachable!("floats and codebooks are packed above"),
            }
        };
    }
    for_formats!(Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS MXFP4);
}

/// Decodes one column of a strip into `weights`, which holds whole blocks.
pub fn unpack(strip: Strip<'_>, column: usize, weights: &mut [f32]) {
    let Strip { format, lines, strides } = strip;
    let unit = format.storage_unit();
    let bytes = lines.as_flattened();
    if format == WeightFormat::F8_E4M3 {
        return unpack_fp8(strip, column, weights);
    }
    let Some(scheme) = format.block_scheme() else {
        for (input, weight) in weights.chunks_mut(1).enumerate() {
            let offset = float_offset(strides.plane, unit.byte_size, input, column);
            dequantize_row(format, &bytes[offset..][..unit.byte_size], weight);
        }
        return;
    };
    if scheme.has_codebook {
        for (index, weights) in weights.chunks_mut(unit.weights).enumerate() {
            let offset = super_block_offset(format, strides, index, column);
            dequantize_row(format, &bytes[offset..][..unit.byte_size], weights);
        }
        return;
    }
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

/// Copies the first `inputs` weights of an FP8 row, and its scales, into a column of a strip.
fn scatter_fp8(
    row: &[u8],
    inputs: usize,
    strip: &mut [CacheLine],
    strides: Strides,
    column: usize,
) {
    const FORMAT: WeightFormat = WeightFormat::F8_E4M3;
    let unit = FORMAT.storage_unit();
    let bytes = strip.as_flattened_mut();
    for (index, stored) in row.chunks(unit.byte_size).enumerate() {
        let (weights, scale) = stored.split_at(unit.weights);
        for (input, &weight) in (index * unit.weights..inputs).zip(weights) {
            bytes[float_offset(strides.plane, float_size(FORMAT), input, column)] = weight;
        }
        // The kernel would take a NaN weight for 480, so the scale is made NaN in its place.
        let has_nan = weights.iter().fold(false, |any, weight| any | (weight & 0x7f == 0x7f));
        let scale = if has_nan { &f32::NAN.to_le_bytes() } else { scale };
        let offset = super_block_offset(FORMAT, strides, index, column);
        bytes[offset..][..scale.len()].copy_from_slice(scale);
    }
}

fn unpack_fp8(strip: Strip<'_>, column: usize, weights: &mut [f32]) {
    const FORMAT: WeightFormat = WeightFormat::F8_E4M3;
    let unit = FORMAT.storage_unit();
    let bytes = strip.lines.as_flattened();
    for (index, weights) in weights.chunks_mut(unit.weights).enumerate() {
        let mut stored = [0; FORMAT.storage_unit().byte_size];
        for (input, byte) in (index * unit.weights..).zip(&mut stored[..weights.len()]) {
            *byte = bytes[float_offset(strip.strides.plane, float_size(FORMAT), input, column)];
        }
        let offset = super_block_offset(FORMAT, strip.strides, index, column);
        stored[unit.weights..].copy_from_slice(&bytes[offset..][..size_of::<f32>()]);
        dequantize_row(FORMAT, &stored, weights);
    }
}

/// Returns the offset in bytes of a column's share of super-block number `index`, in a format whose
/// columns lie one after another there.
fn super_block_offset(
    format: WeightFormat,
    strides: Strides,
    index: usize,
    column: usize,
) -> usize {
    let bytes_per_column = format.super_block().lines * size_of::<CacheLine>() / STRIP;
    strides.super_scales * size_of::<CacheLine>() + (index * STRIP + column) * bytes_per_column
}

/// Returns the offset in bytes of one float weight in its strip. A weight is `size` bytes long.
fn float_offset(plane_stride: usize, size: usize, input: usize, column: usize) -> usize {
    let plane = input % FLOAT_PLANES;
    let record = input / FLOAT_PLANES;
    plane * plane_stride * size_of::<CacheLine>() + (record * STRIP + column) * size
}
