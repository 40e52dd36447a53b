//! Loops that do nothing but read or multiply. A benchmark times them to find the machine's limits.

use std::hint::black_box;

use bytemuck::cast_slice;

use crate::simd::{CacheLine, Isa, LANES, Simd, StridedRows, dispatch};

/// The type that [`multiply_add`] works on.
#[derive(Clone, Copy)]
pub enum Operands {
    F32,
    Int8,
}

/// Reads whole cache lines from `STREAMS` places at once, and prefetches `lead` lines ahead in
/// each.
pub fn read<const STREAMS: usize>(isa: Isa, memory: &[u8], lead: usize) {
    let lines: &[CacheLine] = cast_slice(memory);
    let longest = lines.len() / STREAMS;
    // Streams that are a power of two apart would compete for the same sets of a cache.
    let length = (longest.saturating_sub(122) / 1024 * 1024 + 122).min(longest);
    dispatch!(isa, |s| {
        let streams = StridedRows::new(lines, STREAMS, length, length);
        let mut seen = s.splat_int(0);
        for line in 0..length {
            for stream in 0..STREAMS {
                if lead > 0 {
                    s.prefetch(lines, stream * length + line + lead);
                }
                seen = s.or(seen, s.load_line(streams.get(stream, line)));
            }
        }
        black_box(s.sum_lanes(s.to_float(seen)));
    });
}

/// Multiplies and adds in registers for `rounds` rounds. Returns how many multiply-adds it did.
pub fn multiply_add(isa: Isa, operands: Operands, rounds: usize) -> usize {
    dispatch!(isa, |s| run_chains(s, operands, rounds))
}

#[inline(always)]
fn run_chains<S: Simd>(s: S, operands: Operands, rounds: usize) -> usize {
    // There are enough independent sums to hide an instruction's latency, and few enough to stay in
    // registers.
    let chains = if S::HAS_32_REGISTERS { 16 } else { 5 };
    let mut floats = [s.splat(0.0); 16];
    let mut integers = [s.splat_int(0); 16];
    for chain in 0..chains {
        floats[chain] = s.splat(black_box(0.0));
        integers[chain] = s.splat_int(black_box(0));
    }
    let half = s.splat(black_box(0.5));
    let ones = s.splat_int(black_box(0x0101_0101));
    let products_per_lane = match operands {
        Operands::Int8 => {
            for _ in 0..rounds {
                for chain in 0..chains {
                    // Each sum is an operand too, or the compiler would hoist the products.
                    integers[chain] = s.dot_small(integers[chain], ones, integers[chain]);
                }
            }
            4
        }
        Operands::F32 => {
            for _ in 0..rounds {
                for chain in 0..chains {
                    floats[chain] = s.fma(floats[chain], half, half);
                }
            }
            1
        }
    };
    for chain in 0..chains {
        black_box(s.sum_lanes(s.add(floats[chain], s.to_float(integers[chain]))));
    }
    rounds * chains * LANES * products_per_lane
}
