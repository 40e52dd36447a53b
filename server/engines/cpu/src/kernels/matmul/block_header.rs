//! Loads the scales and the minimums of one block of a quantised strip.

use bytemuck::must_cast_ref;
use despina_models::files::{BlockScheme, Scaling};
use half::f16;

use crate::{
    packing::{BlockLayout, Strip},
    simd::{CacheLine, LANES, Simd, StridedRows},
};

/// How many cache lines the prefetching of lone factors stays ahead of their use.
const LEAD_LINES: usize = 4;

/// Carries a format as a type, so that the kernel is compiled for each with no branch on its
/// scheme.
pub trait ConstFormat {
    const SCHEME: BlockScheme;
}

/// Returns whether each half of a block has a minimum of its own, as in Q2_K.
pub const fn has_half_minimums(scheme: BlockScheme) -> bool {
    scheme.has_minimum && matches!(scheme.scaling, Scaling::HalfFactors)
}

/// The lines that hold a block's scales. Those that its format lacks are never read.
#[derive(Clone, Copy)]
pub struct BlockHeader<'a> {
    scales: &'a CacheLine,
    minimums: &'a CacheLine,
    factors: &'a CacheLine,
    /// The half of `factors` that holds the block's first factor.
    first_factor: usize,
}

impl<'a> BlockHeader<'a> {
    #[inline(always)]
    pub fn find<S: Simd, F: ConstFormat>(
        s: S,
        Strip { lines, strides, .. }: Strip<'a>,
        planes: StridedRows<'a, CacheLine>,
        block: usize,
    ) -> Self {
        let scheme = F::SCHEME;
        let record = planes.get(0, block);
        let mut header =
            Self { scales: record, minimums: record, factors: record, first_factor: 0 };
        match scheme.scaling {
            Scaling::PerBlock => header.minimums = planes.get(1, block),
            Scaling::PowerOfTwo => {}
            Scaling::BlockFactors | Scaling::HalfFactors => {
                let first = scheme.super_block_line(strides, block);
                header.scales = &lines[first];
                header.minimums = &lines[first + scheme.scale_lines() - 1];
            }
        }
        if scheme.factor_count() == 1 {
            let line = scheme.lone_factor_line(strides, block);
            s.prefetch(lines, line + LEAD_LINES);
            header.factors = &lines[line];
            header.first_factor = block % 2;
        }
        header
    }

    /// Loads a panel's scales for one part of the block.
    #[inline(always)]
    pub fn scales<S: Simd, F: ConstFormat>(self, s: S, part: usize, panel: usize) -> S::F {
        if const { matches!(F::SCHEME.scaling, Scaling::PerBlock) } {
            return load_halves(s, self.scales, panel);
        }
        let mut factors = self.load_factors(s, self.first_factor + part, panel);
        if const { matches!(F::SCHEME.scaling, Scaling::PowerOfTwo) } {
            // An exponent of 0 gives a scale of 0, in place of one that is under 1e-38.
            let exponents = s.shift_left(s.and(factors, s.splat_int(0xff)), 23);
            return s.mul(s.as_float(exponents), s.splat(0.5));
        }
        if const { has_half_minimums(F::SCHEME) } {
            factors = s.and(factors, s.splat_int(0x0f));
        }
        s.mul(load_halves(s, self.scales, panel), s.to_float(factors))
    }

    /// Loads a panel's minimums for one part of the block. Those of a half are divided by 128.
    #[inline(always)]
    pub fn minimums<S: Simd, F: ConstFormat>(self, s: S, part: usize, panel: usize) -> S::F {
        let minimums = load_halves(s, self.minimums, panel);
        if const { has_half_minimums(F::SCHEME) } {
            // The high nibble stays where it is, which makes it 16 times too large.
            let factors = s.and(self.load_factors(s, part, panel), s.splat_int(0xf0));
            s.mul(s.mul(minimums, s.splat(1.0 / (16.0 * 128.0))), s.to_float(factors))
        } else if const { matches!(F::SCHEME.scaling, Scaling::PerBlock) } {
            minimums
        } else {
            s.mul(minimums, s.to_float(self.load_factors(s, 1, panel)))
        }
    }

    #[inline(always)]
    fn load_factors<S: Simd>(self, s: S, half_line: usize, panel: usize) -> S::I {
        let factors: &[[i8; LANES]; 4] = must_cast_ref(self.factors);
        s.load_i8(&factors[2 * half_line + panel])
    }
}

#[inline(always)]
fn load_halves<S: Simd>(s: S, line: &CacheLine, panel: usize) -> S::F {
    let halves: &[[f16; LANES]] = bytemuck::cast_slice(line);
    s.load_f16(&halves[panel])
}
