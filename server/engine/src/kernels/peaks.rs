//! Loops that do nothing but read or multiply, by which a benchmark finds the machine's limits.

use std::hint::black_box;

use bytemuck::cast_slice;

use crate::simd::{Grid, Isa, LANES, Line, Simd, dispatch};

/// Reads whole cache lines, from `STREAMS` places at once, and prefetches `ahead` lines before each.
pub fn read<const STREAMS: usize>(isa: Isa, memory: &[u8], ahead: usize) {
    let lines: &[Line] = cast_slice(memory);
    // Streams that are a power of two apart would compete for the same sets of a cache.
    let length = ((lines.len() / STREAMS).saturating_sub(122) / 1024 * 1024 + 122)
        .min(lines.len() / STREAMS);
    dispatch!(isa, |s| {
        let (streams, mut seen) = (Grid::new(lines, STREAMS, length, length), s.splat_int(0));
        for at in 0..length {
            for stream in 0..STREAMS {
                if ahead > 0 {
                    s.prefetch(lines, stream * length + at + ahead);
                }
                seen = s.or(seen, s.load_line(streams.get(stream, at)));
            }
        }
        black_box(s.sum_lanes(s.float(seen)));
    });
}

/// Works in registers, on F32 or on bytes. Gives how many multiply-adds it did.
pub fn multiply_add(isa: Isa, on_bytes: bool, rounds: usize) -> usize {
    dispatch!(isa, |s| chains(s, on_bytes, rounds))
}

#[inline(always)]
fn chains<S: Simd>(s: S, on_bytes: bool, rounds: usize) -> usize {
    // Enough to hide the instruction's latency, and few enough to stay in registers.
    let count = if S::ROOMY { 16 } else { 5 };
    let (mut floats, mut integers) = ([s.splat(0.0); 16], [s.splat_int(0); 16]);
    for at in 0..count {
        (floats[at], integers[at]) = (s.splat(black_box(0.0)), s.splat_int(black_box(0)));
    }
    let (half, ones) = (s.splat(black_box(0.5)), s.splat_int(black_box(0x0101_0101)));
    for _ in 0..if on_bytes { rounds } else { 0 } {
        for at in 0..count {
            // Each sum is its own input too, or the compiler would take the products out of the loop.
            integers[at] = s.dot_small(integers[at], ones, integers[at]);
        }
    }
    for _ in 0..if on_bytes { 0 } else { rounds } {
        for at in 0..count {
            floats[at] = s.fma(floats[at], half, half);
        }
    }
    for at in 0..count {
        black_box(s.sum_lanes(s.add(floats[at], s.float(integers[at]))));
    }
    rounds * count * LANES * if on_bytes { 4 } else { 1 }
}
