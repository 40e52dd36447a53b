//! The inner loops, each written once for every [`Simd`](crate::simd::Simd).
//!
//! Loops over registers are indexed and have constant bounds, so that they unroll.
#![allow(clippy::needless_range_loop)]

pub mod attention;
mod elements;
mod floats;
mod integers;
#[cfg(test)]
mod tests;

use std::slice::Chunks;

pub use self::elements::{
    Activation, Input, activate, add, exponentiate, gate, maximum, normalize, prepare, rotate,
    standardize, to_halves,
};
use crate::{
    simd::{Isa, Line, Simd},
    weights::{Format, STRIP},
};

/// One row's outputs from one strip.
pub type Outputs = [f32; STRIP];

/// Multiplies `outputs.len()` rows of `input` with a strip, and meanwhile draws `ahead` into the
/// cache. The rows are quantised if the strip is.
pub fn multiply(
    isa: Isa,
    format: Format,
    strip: &[Line],
    input: &[f32],
    outputs: &mut [Outputs],
    ahead: &[Line],
) {
    match format.integers() {
        Some(_) => integers::multiply(isa, format, strip, input, outputs, ahead),
        None => floats::multiply(isa, format, strip, input, outputs, ahead),
    }
}

/// Cuts rows into tiles of nearly equal height, since a low tile wastes most of what it loads.
#[inline(always)]
fn tiles(rows: usize, max_height: usize) -> impl ExactSizeIterator<Item = (usize, usize)> {
    let count = rows.div_ceil(max_height);
    let (height, taller) = (rows / count.max(1), rows % count.max(1));
    (0..count).map(move |at| (at * height + at.min(taller), height + usize::from(at < taller)))
}

/// Runs an expression with a height of 1 to 6 as a constant.
macro_rules! with_height {
    ($height:expr, |$r:ident| $body:expr) => {
        $crate::kernels::with_height!($height, $r, $body, 1 2 3 4 5 6)
    };
    ($height:expr, $r:ident, $body:expr, $($value:literal)*) => {
        match $height {
            $($value => {
                const $r: usize = $value;
                $body
            })*
            _ => unreachable!("a tile has 1 to 6 rows"),
        }
    };
}
use with_height;

/// Spreads prefetches evenly over a computation, so that memory is never idle.
struct Ahead<'a>(Chunks<'a, Line>);

impl<'a> Ahead<'a> {
    #[inline(always)]
    fn new(lines: &'a [Line], steps: usize) -> Self {
        Self(lines.chunks(lines.len().div_ceil(steps.max(1)).max(1)))
    }

    #[inline(always)]
    fn step<S: Simd>(&mut self, s: S) {
        for line in self.0.next().unwrap_or_default() {
            s.prefetch(line);
        }
    }
}
