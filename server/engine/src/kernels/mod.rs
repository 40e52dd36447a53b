//! The inner loops, each written once for every [`Simd`](crate::simd::Simd).
//!
//! Loops over registers are indexed and have constant bounds, so that they unroll.
#![allow(clippy::needless_range_loop)]

pub mod attention;
mod elements;
mod floats;
mod integers;
pub mod page;
pub mod peaks;
#[cfg(test)]
mod tests;

pub use self::elements::{
    Activation, Input, activate, add, exponentiate, gate, maximum, normalize, prepare, rotate,
    standardize,
};
use crate::{
    simd::{Isa, Line, Simd},
    weights::{STRIP, Strip},
};

/// One row's outputs from one strip.
pub type Outputs = [f32; STRIP];

/// Multiplies `outputs.len()` rows of `input` with a strip, and meanwhile draws `ahead` into the
/// cache. The rows are quantised if the strip is.
pub fn multiply(
    isa: Isa,
    strip: Strip<'_>,
    input: &[f32],
    outputs: &mut [Outputs],
    ahead: Option<Strip<'_>>,
) {
    match strip.format.integers() {
        Some(_) => integers::multiply(isa, strip, input, outputs, ahead),
        None => floats::multiply(isa, strip, input, outputs, ahead),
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
            _ => unreachable!("no tile is that high"),
        }
    };
}
use with_height;

/// Runs a block for each of some constants. The compiler would leave so long a loop rolled, and then
/// work out each turn's shifts and places as it runs.
macro_rules! unrolled {
    ($name:ident in [$($value:literal),*] $body:block) => {$({
        let $name: usize = $value;
        $body
    })*};
}
use unrolled;

/// What a pass over a strip prefetches as it goes, so that memory is never idle.
#[derive(Clone, Copy, Default)]
struct Ahead<'a> {
    lines: &'a [Line],
    /// The lines that go with the first record, from `first` up to `end` and so far `apart`.
    first: usize,
    end: usize,
    apart: usize,
}

impl<'a> Ahead<'a> {
    /// A lone pass stays a little ahead of itself. Several share the planes of the `next` strip.
    #[inline(always)]
    fn new(own: Strip<'a>, next: Option<Strip<'a>>, pass: usize, passes: usize) -> Self {
        const LEAD: usize = 6;
        let (Strip { format, lines, spacing }, lead) = match next {
            _ if passes == 1 => (own, LEAD),
            Some(next) => (next, 0),
            None => return Self::default(),
        };
        let plane = spacing.plane;
        Self {
            lines,
            first: lead + pass * plane,
            end: lead + format.planes() * plane,
            apart: passes * plane,
        }
    }

    #[inline(always)]
    fn fetch<S: Simd>(&self, s: S, line: usize) {
        let mut at = self.first;
        while at < self.end {
            s.prefetch(self.lines, at + line);
            at += self.apart;
        }
    }
}
