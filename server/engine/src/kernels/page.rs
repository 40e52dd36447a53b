//! The layout of one head's page of keys and values, and how a token gets into it.
//!
//! A page holds 16 tokens: the keys with a token in each lane, and then the values with a dimension
//! in each lane. So neither of attention's products needs a sum across lanes. In 8 bits, a line of
//! the keys' scales and one of the values' come first, with a token in each lane.

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use half::f16;

use crate::{
    pages::PAGE_TOKENS,
    simd::{Isa, LANES, Line, Simd, dispatch},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KvFormat {
    F16,
    Int8,
}

impl KvFormat {
    /// The error is what was expected.
    pub fn parse(name: &str) -> Result<Self, &'static str> {
        match name.to_lowercase().as_str() {
            "auto" | "f16" | "float16" => Ok(Self::F16),
            "int8" | "q8_0" => Ok(Self::Int8),
            _ => Err("f16 or int8"),
        }
    }

    /// The cache lines in one head's page.
    pub(crate) fn page_lines(self, head_size: usize) -> usize {
        let cells = LANES * (head_size + PAGE_TOKENS * head_size.div_ceil(LANES));
        let (scale_lines, cell_bytes) = match self {
            Self::F16 => (f16::SCALE_LINES, size_of::<f16>()),
            Self::Int8 => (i8::SCALE_LINES, size_of::<i8>()),
        };
        scale_lines + (cells * cell_bytes).div_ceil(size_of::<Line>())
    }
}

/// One element of a key or a value.
pub(super) trait Cell: Pod {
    const SCALE_LINES: usize;
    fn load<S: Simd>(s: S, from: &[Self; LANES]) -> S::F;
    fn store<S: Simd>(s: S, to: &mut [Self; LANES], a: S::F);
}

impl Cell for f16 {
    const SCALE_LINES: usize = 0;

    #[inline(always)]
    fn load<S: Simd>(s: S, from: &[Self; LANES]) -> S::F {
        s.load_f16(from)
    }

    /// Saturates, since an infinite value would spoil even the rows that give it no weight.
    #[inline(always)]
    fn store<S: Simd>(s: S, to: &mut [Self; LANES], a: S::F) {
        s.store_f16(to, s.min(s.splat(f16::MAX.to_f32()), s.max(s.splat(f16::MIN.to_f32()), a)));
    }
}

impl Cell for i8 {
    const SCALE_LINES: usize = 2;

    #[inline(always)]
    fn load<S: Simd>(s: S, from: &[Self; LANES]) -> S::F {
        s.float(s.load_i8(from))
    }

    #[inline(always)]
    fn store<S: Simd>(s: S, to: &mut [Self; LANES], a: S::F) {
        s.store_i8(to, s.round(s.min(s.splat(127.0), s.max(s.splat(-127.0), a))));
    }
}

/// The keys' vectors, and then the values'.
#[inline(always)]
pub(super) fn cells<C: Cell>(page: &[Line]) -> &[[C; LANES]] {
    cast_slice(&page[C::SCALE_LINES..])
}

/// Writes a token's key and value.
pub fn store(isa: Isa, format: KvFormat, page: &mut [Line], slot: usize, pair: [&[f32]; 2]) {
    match format {
        KvFormat::F16 => dispatch!(isa, |s| store_as::<_, f16>(s, page, slot, pair)),
        KvFormat::Int8 => dispatch!(isa, |s| store_as::<_, i8>(s, page, slot, pair)),
    }
}

#[inline(always)]
fn store_as<S: Simd, C: Cell>(s: S, page: &mut [Line], slot: usize, pair: [&[f32]; 2]) {
    let (scales, cells) = page.split_at_mut(C::SCALE_LINES);
    let (size, mut inverses) = (pair[0].len(), [1.0; 2]);
    for side in 0..C::SCALE_LINES {
        // By their bits, so that a NaN is the largest and spoils the scale.
        let top = pair[side].iter().fold(0, |top, value| top.max(value.abs().to_bits()));
        let scale = f32::from_bits(top).clamp(1e-30, 1e30) / 127.0;
        (scales[side].as_chunks_mut().0[slot], inverses[side]) = (scale.to_ne_bytes(), 1.0 / scale);
    }
    let (keys, values) = cast_slice_mut::<_, [C; LANES]>(cells).split_at_mut(size);
    let values = &mut values[slot * size.div_ceil(LANES)..];
    for (at, (keys, value)) in keys.chunks_mut(LANES).zip(values).enumerate() {
        let mut key = [C::zeroed(); LANES];
        C::store(s, &mut key, s.mul(s.load(&padded(pair[0], at)), s.splat(inverses[0])));
        C::store(s, value, s.mul(s.load(&padded(pair[1], at)), s.splat(inverses[1])));
        keys.iter_mut().zip(key).for_each(|(to, cell)| to[slot] = cell);
    }
}

#[inline(always)]
fn padded(values: &[f32], vector: usize) -> [f32; LANES] {
    let rest = &values[vector * LANES..];
    let pad = || std::array::from_fn(|at| rest.get(at).copied().unwrap_or(0.0));
    rest.first_chunk().copied().unwrap_or_else(pad)
}

/// Turns each head by a Hadamard matrix, if it is whole vectors. A few dimensions of a key are often
/// far larger than the rest, and would take all 8 bits; this spreads them over the others. A query
/// that is turned alike gets the same scores.
pub fn spread(isa: Isa, heads: &mut [f32], head_size: usize) {
    const SIGNS: [[f32; LANES]; LANES] = {
        let (mut signs, mut at) = ([[0.0; LANES]; LANES], 0);
        while at < LANES * LANES {
            let (row, column) = (at / LANES, at % LANES);
            signs[row][column] = if (row & column).count_ones() % 2 == 0 { 1.0 } else { -1.0 };
            at += 1;
        }
        signs
    };
    let order = 1usize << head_size.trailing_zeros();
    if order < LANES {
        return;
    }
    dispatch!(isa, |s| {
        for block in heads.as_chunks_mut().0.chunks_exact_mut(order / LANES) {
            for vector in block.iter_mut() {
                let mut sum = s.splat(0.0);
                for lane in 0..LANES {
                    sum = s.fma(s.splat(vector[lane]), s.load(&SIGNS[lane]), sum);
                }
                s.store(vector, s.mul(sum, s.splat((order as f32).sqrt().recip())));
            }
            for apart in (0..block.len().ilog2()).map(|level| 1 << level) {
                for at in (0..block.len()).filter(|at| at & apart == 0) {
                    let (a, b) = (s.load(&block[at]), s.load(&block[at + apart]));
                    s.store(&mut block[at], s.add(a, b));
                    s.store(&mut block[at + apart], s.sub(a, b));
                }
            }
        }
    });
}
