//! Writes one quantised block into its column of a strip, and reads it back.

use despina_models::files::{BlockScheme, QuantBlock, Scaling};
use half::f16;

use super::layout::{BitField, BlockLayout, STRIP, Strides};
use crate::simd::{CacheLine, LANES};

/// The place in a strip of one block of one column.
#[derive(Clone, Copy)]
pub struct BlockLocation {
    scheme: BlockScheme,
    strides: Strides,
    block: usize,
    column: usize,
}

impl BlockLocation {
    #[inline(always)]
    pub fn new(scheme: BlockScheme, strides: Strides, block: usize, column: usize) -> Self {
        Self { scheme, strides, block, column }
    }

    /// Writes a block. Unless its values have 8 bits, its place must hold zeros. It is
    /// quick only where the scheme is a constant.
    #[inline(always)]
    pub fn write(self, strip: &mut [CacheLine], block: &QuantBlock) {
        let Self { scheme, column, .. } = self;
        for (which, scale) in
            [block.scale, block.minimum][..scheme.scale_lines()].iter().enumerate()
        {
            strip[self.scale_line(which)].as_chunks_mut().0[column] = scale.to_le_bytes();
        }
        for (which, &factor) in block.factors[..scheme.factor_count()].iter().enumerate() {
            let (line, byte) = self.factor_place(which);
            strip[line][byte] = factor as u8;
        }
        for (quad, &values) in block.values.as_chunks().0.iter().enumerate() {
            let values = u32::from_le_bytes(values);
            let (low, high) = scheme.bit_fields(quad);
            self.write_field(strip, low, values);
            if let Some(high) = high {
                self.write_field(strip, high, values >> low.bits);
            }
        }
    }

    pub fn read(self, strip: &[CacheLine]) -> QuantBlock {
        let Self { scheme, column, .. } = self;
        let mut scales = [f16::ZERO; 2];
        for (which, scale) in scales[..scheme.scale_lines()].iter_mut().enumerate() {
            *scale = f16::from_le_bytes(strip[self.scale_line(which)].as_chunks().0[column]);
        }
        let mut block = QuantBlock { scale: scales[0], minimum: scales[1], ..Default::default() };
        for (which, factor) in block.factors[..scheme.factor_count()].iter_mut().enumerate() {
            let (line, byte) = self.factor_place(which);
            *factor = strip[line][byte] as i8;
        }
        let read_field = |field: BitField| {
            let lane = strip[self.field_line(field)].as_chunks().0[column % LANES];
            u32::from_le_bytes(lane) >> field.shift & field.mask()
        };
        for (quad, values) in block.values.as_chunks_mut().0.iter_mut().enumerate() {
            let (low, high) = scheme.bit_fields(quad);
            *values = (read_field(low) | high.map_or(0, read_field) << low.bits).to_le_bytes();
        }
        block
    }

    #[inline(always)]
    fn write_field(self, strip: &mut [CacheLine], field: BitField, values: u32) {
        let lane = &mut strip[self.field_line(field)].as_chunks_mut().0[self.column % LANES];
        let other_fields = if field.bits == 8 { 0 } else { u32::from_le_bytes(*lane) };
        *lane = (other_fields | (values & field.mask()) << field.shift).to_le_bytes();
    }

    /// Returns the line of the block's scale if `which` is 0, and of its minimum if it is 1.
    #[inline(always)]
    fn scale_line(self, which: usize) -> usize {
        match self.scheme.scaling {
            Scaling::PerBlock => self.block + which * self.strides.plane,
            _ => self.scheme.super_block_line(self.strides, self.block) + which,
        }
    }

    /// Returns the line of one of the block's factors, and its byte in that line.
    #[inline(always)]
    fn factor_place(self, which: usize) -> (usize, usize) {
        let Self { scheme, strides, block, column } = self;
        match scheme.factor_count() {
            1 => (scheme.lone_factor_line(strides, block), block % 2 * STRIP + column),
            _ => (block, which * STRIP + column),
        }
    }

    #[inline(always)]
    fn field_line(self, field: BitField) -> usize {
        let plane = self.scheme.values_line(self.column / LANES) + field.line;
        self.block + plane * self.strides.plane
    }
}
