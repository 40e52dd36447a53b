//! What a pass over a strip prefetches as it goes, so that the memory bus is never idle.

use crate::{
    packing::{FormatLayout, Strip},
    simd::{CacheLine, Simd},
};

/// How many cache lines a lone pass stays ahead of its own reads.
const LEAD_LINES: usize = 6;

/// The planes that one pass prefetches. A strip takes one pass for each tile of rows.
#[derive(Clone, Copy, Default)]
pub struct Prefetcher<'a> {
    lines: &'a [CacheLine],
    /// While the pass reads its first line, it prefetches `(first..end).step_by(step)`.
    first: usize,
    end: usize,
    step: usize,
}

impl<'a> Prefetcher<'a> {
    /// A lone pass stays a little ahead of itself in `strip`, unless the CPU does that better. With
    /// several, the strip is in the cache after the first, so they share out the planes of `next_strip`.
    #[inline(always)]
    pub fn new<S: Simd>(
        s: S,
        strip: Strip<'a>,
        next_strip: Option<Strip<'a>>,
        pass: usize,
        passes: usize,
    ) -> Self {
        let (Strip { format, lines, strides }, lead) = match next_strip {
            _ if passes == 1 && s.follows_streams() => return Self::default(),
            _ if passes == 1 => (strip, LEAD_LINES),
            Some(next_strip) => (next_strip, 0),
            None => return Self::default(),
        };
        Self {
            lines,
            first: lead + pass * strides.plane,
            end: lead + format.planes() * strides.plane,
            step: passes * strides.plane,
        }
    }

    /// Prefetches what goes with line number `line` of each plane.
    #[inline(always)]
    pub fn fetch<S: Simd>(&self, s: S, line: usize) {
        let mut plane_start = self.first;
        while plane_start < self.end {
            s.prefetch(self.lines, plane_start + line);
            plane_start += self.step;
        }
    }
}
