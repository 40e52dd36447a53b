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
//! stream.
//!
//! What several blocks share, or what is too small to fill a line of each record, lies after the
//! last plane, and is grouped by *super-block*. A format with a codebook has no planes at all: each
//! of its super-blocks lies there as the file stores it, one column after another.

use despina_models::files::{BLOCK, BlockScheme, SUPER_BLOCK, Scaling, WeightFormat};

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

/// The blocks of a strip whose scales lie together after the planes.
#[derive(Clone, Copy)]
pub struct SuperBlock {
    pub blocks: usize,
    /// The cache lines that they take there.
    pub lines: usize,
}

/// The space that a format takes once it is packed.
pub trait FormatLayout: Copy {
    fn planes(self) -> usize;

    /// Returns the cache lines that `blocks` blocks of a strip take in each plane.
    fn plane_lines(self, blocks: usize) -> usize;

    fn super_block(self) -> SuperBlock;

    /// Returns the cache lines that `blocks` blocks of a strip take after the planes.
    #[inline]
    fn super_scale_lines(self, blocks: usize) -> usize {
        let super_block = self.super_block();
        blocks.div_ceil(super_block.blocks) * super_block.lines
    }

    /// Returns all the cache lines that a strip of `blocks` blocks takes.
    fn strip_lines(self, blocks: usize) -> usize {
        self.planes() * self.plane_lines(blocks) + self.super_scale_lines(blocks)
    }
}

impl FormatLayout for WeightFormat {
    #[inline(always)]
    fn planes(self) -> usize {
        match self.block_scheme() {
            Some(scheme) if scheme.has_codebook => 0,
            Some(scheme) => scheme.record_lines(),
            None => FLOAT_PLANES,
        }
    }

    #[inline]
    fn plane_lines(self, blocks: usize) -> usize {
        match self.block_scheme() {
            Some(scheme) if scheme.has_codebook => 0,
            Some(_) => blocks,
            None => {
                let records = blocks * BLOCK / FLOAT_PLANES;
                records * STRIP * float_size(self) / size_of::<CacheLine>()
            }
        }
    }

    #[inline(always)]
    fn super_block(self) -> SuperBlock {
        let unit = self.storage_unit();
        let bytes_per_column = match self.block_scheme() {
            Some(scheme) if scheme.has_codebook => unit.byte_size,
            Some(scheme) => return scheme.super_block(),
            None if self == Self::F8_E4M3 => size_of::<f32>(),
            None => 0,
        };
        let lines = STRIP * bytes_per_column / size_of::<CacheLine>();
        SuperBlock { blocks: unit.weights.div_ceil(BLOCK), lines }
    }
}

/// Returns the bytes of one weight in a float format.
#[inline]
pub fn float_size(format: WeightFormat) -> usize {
    if format == WeightFormat::F8_E4M3 { 1 } else { format.storage_unit().byte_size }
}

/// Some of the bits of each value of a *quad*, which is four consecutive inputs. They are at the
/// same place in each of a lane's four bytes.
#[derive(Clone, Copy)]
pub struct BitField {
    /// The line, counted from the first of the panel's values.
    pub line: usize,
    pub shift: usize,
    pub bits: usize,
}

impl BitField {
    /// Returns a quad's field, where all quads' fields fill the lines from `first_line` on.
    #[inline(always)]
    fn in_order(quad: usize, first_line: usize, bits: usize) -> Self {
        let per_line = 8 / bits;
        Self { line: first_line + quad / per_line, shift: quad % per_line * bits, bits }
    }

    /// Returns the bits that the field takes in a lane once it has been shifted down.
    #[inline(always)]
    pub fn mask(self) -> u32 {
        ((1 << self.bits) - 1) * 0x0101_0101
    }
}

/// Where the parts of a quantised record are. Each cache line of a record is in a plane of its own.
pub trait BlockLayout: Copy {
    /// Returns the lines of F16 scales: one, and a second for the minimums if there are any.
    fn scale_lines(self) -> usize;

    /// Returns how many byte factors a block has. Two fill the first line of its record. One is
    /// only half a line, and so lies with its super-block, after the F16 scales.
    fn factor_count(self) -> usize;

    fn super_block(self) -> SuperBlock;

    /// Returns the line of a record at which a panel's values begin.
    fn values_line(self, panel: usize) -> usize;

    /// Returns where the low bits of a quad's values are, and where the rest are, if there are any.
    fn bit_fields(self, quad: usize) -> (BitField, Option<BitField>);

    /// Returns the number of lines in a record.
    #[inline(always)]
    fn record_lines(self) -> usize {
        self.values_line(2)
    }

    /// Returns the first line of the super-block that `block` is in.
    #[inline(always)]
    fn super_block_line(self, strides: Strides, block: usize) -> usize {
        let SuperBlock { blocks, lines } = self.super_block();
        strides.super_scales + block / blocks * lines
    }

    /// Returns the line of a block's lone factor. An even block has the first half of it.
    #[inline(always)]
    fn lone_factor_line(self, strides: Strides, block: usize) -> usize {
        let in_super_block = block % self.super_block().blocks;
        self.super_block_line(strides, block) + self.scale_lines() + in_super_block / 2
    }
}

impl BlockLayout for BlockScheme {
    #[inline(always)]
    fn scale_lines(self) -> usize {
        usize::from(self.scaling != Scaling::PowerOfTwo) + usize::from(self.has_minimum)
    }

    #[inline(always)]
    fn factor_count(self) -> usize {
        match self.scaling {
            Scaling::PerBlock => 0,
            Scaling::PowerOfTwo => 1,
            Scaling::BlockFactors => 1 + usize::from(self.has_minimum),
            Scaling::HalfFactors => 2,
        }
    }

    #[inline(always)]
    fn super_block(self) -> SuperBlock {
        let blocks = match self.scaling {
            Scaling::PerBlock => return SuperBlock { blocks: 1, lines: 0 },
            Scaling::PowerOfTwo => 2,
            Scaling::BlockFactors | Scaling::HalfFactors => SUPER_BLOCK,
        };
        let factor_lines = if self.factor_count() == 1 { blocks / 2 } else { 0 };
        SuperBlock { blocks, lines: self.scale_lines() + factor_lines }
    }

    #[inline(always)]
    fn values_line(self, panel: usize) -> usize {
        let header_lines = match self.scaling {
            Scaling::PerBlock => self.scale_lines(),
            _ => self.factor_count() / 2,
        };
        header_lines + panel * self.bits
    }

    #[inline(always)]
    fn bit_fields(self, quad: usize) -> (BitField, Option<BitField>) {
        match self.bits {
            // Six quads lie whole, two to a line, and so are quick to unpack. The last two take the
            // top bits that those leave.
            3 if quad >= 6 => {
                let low = BitField { line: quad - 6, shift: 6, bits: 2 };
                (low, Some(BitField { line: 2, shift: quad, bits: 1 }))
            }
            5 | 6 => {
                (BitField::in_order(quad, 0, 4), Some(BitField::in_order(quad, 4, self.bits - 4)))
            }
            bits => (BitField::in_order(quad, 0, bits), None),
        }
    }
}
