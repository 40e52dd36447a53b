//! Converts the stored weights of one output to their format on a GPU.
//!
//! Each output gets a scale that is a power of two, which puts its largest weight near the top of
//! F16's range. So neither a weight nor a block's scale overflows, and small ones keep their bits.

use despina_models::{
    Quantization,
    files::{BLOCK, BlockScheme, QuantBlock, WeightFormat, dequantize_row, quantize},
};
use half::{f16, slice::HalfFloatSliceExt};

use super::format::{PackedFormat, Scaling, UNIT_INPUTS, write_floats};

/// One thread's memory for packing rows of one length. Each buffer is padded to whole units.
pub struct RowPacker {
    inputs: usize,
    values: Vec<f32>,
    halves: Vec<f16>,
    codes: Vec<u8>,
    blocks: Vec<Scaling>,
}

/// What is done to the rows of one stored tensor.
#[derive(Clone, Copy)]
pub struct Conversion {
    pub stored: WeightFormat,
    /// The format that floats are first rounded to.
    pub quantization: Option<Quantization>,
    pub packed: PackedFormat,
}

impl Conversion {
    pub fn new(stored: WeightFormat, quantization: Option<Quantization>) -> Self {
        let quantization = quantization.filter(|_| stored.is_float());
        let unpacked = Self { stored, quantization, packed: PackedFormat::F16 };
        Self { packed: PackedFormat::of(unpacked.source()), ..unpacked }
    }

    /// Returns the format whose values the packed weights have.
    pub fn source(self) -> WeightFormat {
        match self.quantization {
            Some(Quantization::Q8_0) => WeightFormat::Q8_0,
            Some(Quantization::Q4_0) => WeightFormat::Q4_0,
            None => self.stored,
        }
    }
}

impl RowPacker {
    pub fn new(inputs: usize) -> Self {
        let padded = inputs.next_multiple_of(UNIT_INPUTS);
        Self {
            inputs,
            values: vec![0.0; padded],
            halves: vec![f16::ZERO; padded],
            codes: vec![0; padded],
            blocks: Vec::new(),
        }
    }

    /// Returns the length of a stored row as a vector.
    pub fn norm(&mut self, stored: WeightFormat, row: &[u8]) -> f32 {
        self.decode(stored, row);
        let mut sums = [0.0; 16];
        for values in self.values.as_chunks::<16>().0 {
            for (sum, value) in sums.iter_mut().zip(values) {
                *sum += value * value;
            }
        }
        sums.iter().sum::<f32>().sqrt()
    }

    /// Writes a stored row as output number `output` of a strip that began as zeros. Returns the
    /// output's scale.
    pub fn pack(
        &mut self,
        conversion: Conversion,
        row: &[u8],
        strip: &mut [u32],
        output: usize,
    ) -> f32 {
        let format = conversion.packed;
        let units = strip.chunks_exact_mut(format.unit_bytes() / size_of::<u32>());
        if format == PackedFormat::F16 {
            self.decode(conversion.stored, row);
            let scale = scale_for(self.values.iter().copied());
            let inverse = scale.recip();
            self.values[..self.inputs].iter_mut().for_each(|value| *value *= inverse);
            self.halves.convert_from_f32_slice(&self.values);
            for (unit, weights) in units.zip(self.halves.as_chunks().0) {
                write_floats(unit, output, weights);
            }
            return scale;
        }

        self.read_codes(conversion, row);
        let scale = scale_for(self.blocks.iter().map(|block| format.bound(block)));
        for block in &mut self.blocks {
            block.scale /= scale;
            block.offset /= scale;
        }
        let blocks = self.blocks.chunks(UNIT_INPUTS / BLOCK);
        for (unit, (codes, blocks)) in units.zip(self.codes.chunks(UNIT_INPUTS).zip(blocks)) {
            format.write_codes(unit, output, codes, blocks);
        }
        scale
    }

    fn decode(&mut self, stored: WeightFormat, row: &[u8]) {
        dequantize_row(stored, row, &mut self.values[..self.inputs]);
    }

    /// Fills `codes` and `blocks`. A block that is only padding is left out, so its scale stays zero.
    fn read_codes(&mut self, conversion: Conversion, row: &[u8]) {
        self.blocks.clear();
        let Some(scheme) = conversion.source().block_scheme() else { return self.read_fp8(row) };
        if conversion.quantization.is_some() {
            self.decode(conversion.stored, row);
        }
        for index in 0..self.inputs.div_ceil(BLOCK) {
            let floats = &self.values.as_chunks().0[index];
            let block = match conversion.quantization {
                Some(Quantization::Q8_0) => quantize::to_q8_0(floats),
                Some(Quantization::Q4_0) => quantize::to_q4_0(floats),
                None => QuantBlock::read(conversion.stored, row, index),
            };
            self.add_block(conversion.packed, scheme, &block, index);
        }
    }

    fn add_block(
        &mut self,
        format: PackedFormat,
        scheme: BlockScheme,
        block: &QuantBlock,
        index: usize,
    ) {
        self.codes.as_chunks_mut().0[index] = match scheme.levels {
            Some(levels) if format == PackedFormat::Int8 => {
                block.values.map(|value| levels[usize::from(value & 15)])
            }
            _ => block.values,
        };
        if format.has_factors() {
            // A signed factor gets the zero point of 128.
            let factors = block
                .factors
                .map(|factor| factor as u8 ^ if format.has_offsets() { 0 } else { 0x80 });
            let (scale, offset) = (block.scale.to_f32(), -block.minimum.to_f32());
            return self.blocks.push(Scaling { scale, offset, factors });
        }
        let (scale, minimum) = block.scale_and_minimum(scheme, block.factors[0]);
        let mut scaling = Scaling { scale, ..Scaling::default() };
        if format.has_offsets() {
            scaling.offset = -scale * f32::from(scheme.zero_point) - minimum;
        } else if format == PackedFormat::Fp4 {
            // The scheme's levels are twice the 4-bit floats that the kernel decodes.
            scaling.scale *= 2.0;
        }
        self.blocks.push(scaling);
    }

    fn read_fp8(&mut self, row: &[u8]) {
        let unit = WeightFormat::F8_E4M3.storage_unit();
        for (bytes, codes) in row.chunks(unit.byte_size).zip(self.codes.chunks_mut(unit.weights)) {
            let (bytes, scale) = bytes.split_last_chunk().expect("a unit ends with its scale");
            codes.copy_from_slice(&bytes[..codes.len()]);
            for codes in codes.chunks(BLOCK) {
                // The kernel would take a NaN weight for 480, so the scale is made NaN in its place.
                let has_nan = codes.iter().any(|code| code & 0x7f == 0x7f);
                let scale = if has_nan { f32::NAN } else { f32::from_le_bytes(*scale) };
                self.blocks.push(Scaling { scale, ..Scaling::default() });
            }
        }
    }
}

/// Returns the power of two by which the values are divided, so that the largest is under 2^15. It
/// is NaN if any of them is not finite.
fn scale_for(values: impl Iterator<Item = f32>) -> f32 {
    // Magnitudes are compared by their bits, so that a NaN is the largest.
    match values.fold(0, |largest, value| largest.max(value.abs().to_bits())) >> 23 {
        0xff => f32::NAN,
        exponent => f32::from_bits((exponent.max(32) - 14) << 23),
    }
}

#[cfg(test)]
mod tests {
    use half::bf16;

    use super::*;

    #[test]
    fn bf16_weights_of_any_size_are_exact_over_nine_decades() {
        for largest in [1e-20, 0.02, 7e4, 1e30] {
            let weights: Vec<_> =
                (0..64).map(|index| bf16::from_f32(largest * 0.72f32.powi(index))).collect();
            let mut packer = RowPacker::new(64);
            let conversion = Conversion::new(WeightFormat::BF16, None);
            let scale = packer.pack(conversion, bytemuck::cast_slice(&weights), &mut [0; 512], 3);
            for (packed, weight) in packer.halves.iter().zip(weights) {
                assert_eq!(packed.to_f32() * scale, weight.to_f32());
            }
        }
        assert!(scale_for([1.0, f32::INFINITY].into_iter()).is_nan());
    }
}
