//! The layout of a packed matrix.
//!
//! A matrix is cut into *strips* of 32 outputs. A strip is two *panels* of 16, so one panel fills
//! the lanes of a vector. Along its inputs, a strip is a row of *records*:
//!
//! - A float record has the 32 weights for each of 8 inputs.
//! - A quantised record is one block of 32 inputs. It has the scales, and then each panel's values,
//!   with four inputs of one output in each lane.
//!
//! The parts of a record do not lie together. Each lies in a *plane* of its own, and a plane runs
//! through all of a model's strips of that format. So a kernel reads 8 to 17 long streams at once.
//! A core keeps more reads in flight that way, and gets a third more bandwidth than from one
//! stream. In the K formats, the scales of the super-blocks lie after the last plane.

use despina_models::files::{BLOCK, BlockScheme, SUPER_BLOCK, WeightFormat};

use crate::simd::CacheLine;

/// The number of outputs in a strip.
pub const STRIP: usize = 32;
/// The number of inputs in a float record, each of which has a plane.
pub const FLOAT_PLANES: usize = 8;

/// A packed strip, as a kernel reads it.
#[derive(Clone, Copy)]
pub struct Strip<'a> {
    pub format: WeightFormat,
    /// The memory from the strip's first record on. It may run past the strip's end.
    pub lines: &'a [CacheLine],
    pub strides: Strides,
}

/// The distances, in cache lines, from a strip's first record to its other parts.
#[derive(Clone, Copy, Default)]
pub struct Strides {
    /// The distance from one plane to the next.
    pub plane: usize,
    /// The distance to the scales of the strip's super-blocks.
    pub super_scales: usize,
}

impl Strides {
    /// Returns the strides of a strip of `blocks` blocks that shares its planes with no other.
    pub fn standalone(format: WeightFormat, blocks: usize) -> Self {
        let plane = format.plane_lines(blocks);
        Self { plane, super_scales: format.planes() * plane }
    }
}

/// The space that a format takes once it is packed.
pub trait FormatLayout: Copy {
    fn planes(self) -> usize;

    /// Returns the cache lines that `blocks` blocks of a strip take in each plane.
    fn plane_lines(self, blocks: usize) -> usize;

    /// Returns the cache lines that the scales of their super-blocks take.
    fn super_scale_lines(self, blocks: usize) -> usize;

    /// Returns all the cache lines that a strip of `blocks` blocks takes.
    fn strip_lines(self, blocks: usize) -> usize {
        self.planes() * self.plane_lines(blocks) + self.super_scale_lines(blocks)
    }
}

impl FormatLayout for WeightFormat {
    #[inline(always)]
    fn planes(self) -> usize {
        match self.block_scheme() {
            Some(scheme) => scheme.record_lines(),
            None => FLOAT_PLANES,
        }
    }

    #[inline]
    fn plane_lines(self, blocks: usize) -> usize {
        if self.is_float() {
            let records = blocks * BLOCK / FLOAT_PLANES;
            records * STRIP * self.storage_unit().byte_size / size_of::<CacheLine>()
        } else {
            blocks
        }
    }

    #[inline]
    fn super_scale_lines(self, blocks: usize) -> usize {
        match self.block_scheme() {
            Some(scheme) if scheme.has_super_blocks => blocks / SUPER_BLOCK * scheme.scale_lines(),
            _ => 0,
        }
    }
}

/// Where the parts of a quantised record are. Each cache line of a record is in a plane of its own.
pub trait BlockLayout: Copy {
    /// Returns the lines of F16 scales: one, and a second for the minimums if there are any.
    fn scale_lines(self) -> usize;

    /// Returns the line of a record at which a panel's values begin.
    fn values_line(self, panel: usize) -> usize;

    /// Returns the number of lines in a record.
    #[inline(always)]
    fn record_lines(self) -> usize {
        self.values_line(2)
    }

    /// Returns the line within a panel, and the shift, of the high bits of one *quad*, which is
    /// four consecutive inputs. With fewer than 8 bits, the low four of each value lie two to a
    /// byte in a panel's first four lines, and the high bits lie in the lines after those.
    fn high_bits(self, quad: usize) -> (usize, usize);
}

impl BlockLayout for BlockScheme {
    #[inline(always)]
    fn scale_lines(self) -> usize {
        1 + usize::from(self.has_minimum)
    }

    #[inline(always)]
    fn values_line(self, panel: usize) -> usize {
        // In a super-block, a record begins with one line of byte factors and has no F16 scales.
        let header_lines = if self.has_super_blocks { 1 } else { self.scale_lines() };
        header_lines + panel * self.bits
    }

    #[inline(always)]
    fn high_bits(self, quad: usize) -> (usize, usize) {
        let bit = quad * (self.bits - 4);
        (4 + bit / 8, bit % 8)
    }
}
