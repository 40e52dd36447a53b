//! Looks up the codebook for one super-block of a strip, so that the integer kernel can read it.

use despina_models::files::{BlockScheme, QuantBlock, SUPER_BLOCK, WeightFormat};

use super::{
    block_location::BlockLocation,
    layout::{FormatLayout, STRIP, Strides, Strip},
};
use crate::simd::CacheLine;

/// A record has a line of factors, and eight lines of values for each panel.
const PLANES: usize = 17;
const STRIDES: Strides = Strides { plane: SUPER_BLOCK, super_scales: PLANES * SUPER_BLOCK };

/// A strip of one super-block, packed in [`BlockScheme::CODEBOOK`]. It fits in the nearest cache.
#[repr(align(64))]
pub struct ExpandedSuperBlock {
    lines: [CacheLine; STRIDES.super_scales + 1],
}

impl ExpandedSuperBlock {
    pub fn new() -> Self {
        Self { lines: [[0; 64]; _] }
    }

    /// Expands super-block number `index` of a strip whose format has a codebook.
    pub fn expand(&mut self, strip: Strip<'_>, index: usize) -> Strip<'_> {
        let first_line = strip.strides.super_scales + index * strip.format.super_block().lines;
        let stored = strip.lines[first_line..].as_flattened();
        // Each format gets a loop of its own, with no branch inside it.
        macro_rules! for_formats {
            ($($name:ident)*) => {
                match strip.format {
                    $(WeightFormat::$name => self.fill(WeightFormat::$name, stored),)*
                    other => unreachable!("{other:?} has no codebook"),
                }
            };
        }
        for_formats!(IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S);
        Strip { format: strip.format, lines: &self.lines, strides: STRIDES }
    }

    #[inline(always)]
    fn fill(&mut self, format: WeightFormat, stored: &[u8]) {
        let byte_size = format.storage_unit().byte_size;
        let stored = &stored[..STRIP * byte_size];
        for column in 0..STRIP {
            let unit = &stored[column * byte_size..][..byte_size];
            for block in 0..SUPER_BLOCK {
                let location = BlockLocation::new(BlockScheme::CODEBOOK, STRIDES, block, column);
                location.write(&mut self.lines, &QuantBlock::read(format, unit, block));
            }
        }
    }
}
