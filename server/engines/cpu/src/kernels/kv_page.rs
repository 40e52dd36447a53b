//! The layout of one KV head's part of a page, and how a token's key and value get into it.
//!
//! A page holds 16 tokens. The keys come first, with a token in each lane, and then the values,
//! with a dimension in each lane. So neither of attention's products needs a sum across lanes. In 8
//! bits, a line of the keys' scales and a line of the values' scales come before both, with a token
//! in each lane.
//!
//! A page of latents has only the keys, in F16. A token's value is the beginning of its key.

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use despina_engine::{KvFormat, PAGE_TOKENS};
use half::f16;

use crate::simd::{CacheLine, Isa, LANES, Simd, dispatch};

/// Names this layout in a model's fingerprint. Change it when a page's bytes change their order or
/// their meaning.
pub const LAYOUT_ID: &str = "cpu-kv-layout-3";

/// Returns the number of cache lines in one head's part of a page.
pub fn lines(format: KvFormat, head_dim: usize) -> usize {
    let key_vectors = head_dim;
    let value_vectors = PAGE_TOKENS * head_dim.div_ceil(LANES);
    let (scale_lines, element_bytes) = match format {
        KvFormat::F16 => (f16::SCALE_LINES, size_of::<f16>()),
        KvFormat::Int8 => (i8::SCALE_LINES, size_of::<i8>()),
    };
    let byte_size = (key_vectors + value_vectors) * LANES * element_bytes;
    scale_lines + byte_size.div_ceil(size_of::<CacheLine>())
}

/// Returns the number of cache lines in a page of latents whose keys have `key_dim` dimensions.
pub fn latent_lines(key_dim: usize) -> usize {
    (key_dim * size_of::<[f16; LANES]>()).div_ceil(size_of::<CacheLine>())
}

/// Returns the number of cache lines that [`expand_latents`] writes.
pub fn expanded_lines(key_dim: usize, value_dim: usize) -> usize {
    latent_lines(key_dim + PAGE_TOKENS * value_dim.div_ceil(LANES))
}

/// Writes the key of token number `token` of a page of latents.
pub fn store_latent(isa: Isa, page: &mut [CacheLine], token: usize, key: &[f32]) {
    let vectors = &mut cast_slice_mut::<_, [f16; LANES]>(page)[..key.len()];
    dispatch!(isa, |s| {
        for (index, vectors) in vectors.chunks_mut(LANES).enumerate() {
            let mut part = [f16::ZERO; LANES];
            f16::store(s, &mut part, s.load(&padded(key, index)));
            for (vector, element) in vectors.iter_mut().zip(part) {
                vector[token] = element;
            }
        }
    });
}

/// Copies a page of latents to the layout that has keys and values.
pub fn expand_latents(
    page: &[CacheLine],
    key_dim: usize,
    value_dim: usize,
    expanded: &mut [CacheLine],
) {
    let stored = &vectors::<f16>(page)[..key_dim];
    let (keys, values) = cast_slice_mut::<_, [f16; LANES]>(expanded).split_at_mut(key_dim);
    keys.copy_from_slice(stored);
    let width = value_dim.div_ceil(LANES);
    for (index, dims) in stored[..value_dim].chunks(LANES).enumerate() {
        let mut square = [[f16::ZERO; LANES]; LANES];
        square[..dims.len()].copy_from_slice(dims);
        for token in 0..PAGE_TOKENS {
            values[token * width + index] = std::array::from_fn(|dim| square[dim][token]);
        }
    }
}

/// The type in which one element of a key or a value is stored.
pub(super) trait KvElement: Pod {
    /// The number of cache lines of scales at the start of a page.
    const SCALE_LINES: usize;
    fn load<S: Simd>(s: S, from: &[Self; LANES]) -> S::F;
    fn store<S: Simd>(s: S, to: &mut [Self; LANES], values: S::F);
}

impl KvElement for f16 {
    const SCALE_LINES: usize = 0;

    #[inline(always)]
    fn load<S: Simd>(s: S, from: &[Self; LANES]) -> S::F {
        s.load_f16(from)
    }

    /// The store saturates, since an infinite value would spoil even the rows that give it no
    /// weight.
    #[inline(always)]
    fn store<S: Simd>(s: S, to: &mut [Self; LANES], values: S::F) {
        let values = s.max(s.splat(f16::MIN.to_f32()), values);
        s.store_f16(to, s.min(s.splat(f16::MAX.to_f32()), values));
    }
}

impl KvElement for i8 {
    const SCALE_LINES: usize = 2;

    #[inline(always)]
    fn load<S: Simd>(s: S, from: &[Self; LANES]) -> S::F {
        s.to_float(s.load_i8(from))
    }

    #[inline(always)]
    fn store<S: Simd>(s: S, to: &mut [Self; LANES], values: S::F) {
        s.store_i8(to, s.round(s.min(s.splat(127.0), s.max(s.splat(-127.0), values))));
    }
}

/// Returns a page's vectors after its scales: those of the keys, and then those of the values.
#[inline(always)]
pub(super) fn vectors<E: KvElement>(page: &[CacheLine]) -> &[[E; LANES]] {
    cast_slice(&page[E::SCALE_LINES..])
}

/// Writes the key and the value of the page's token number `token`.
pub fn store(
    isa: Isa,
    format: KvFormat,
    page: &mut [CacheLine],
    token: usize,
    key_and_value: [&[f32]; 2],
) {
    match format {
        KvFormat::F16 => dispatch!(isa, |s| store_as::<_, f16>(s, page, token, key_and_value)),
        KvFormat::Int8 => dispatch!(isa, |s| store_as::<_, i8>(s, page, token, key_and_value)),
    }
}

#[inline(always)]
fn store_as<S: Simd, E: KvElement>(
    s: S,
    page: &mut [CacheLine],
    token: usize,
    key_and_value: [&[f32]; 2],
) {
    let (scale_lines, vectors) = page.split_at_mut(E::SCALE_LINES);
    let mut inverse_scales = [1.0; 2];
    for side in 0..E::SCALE_LINES {
        // Magnitudes are compared by their bits, so that a NaN is the largest and spoils the scale.
        let largest =
            key_and_value[side].iter().fold(0, |max, value| max.max(value.abs().to_bits()));
        let scale = f32::from_bits(largest).clamp(1e-30, 1e30) / 127.0;
        scale_lines[side].as_chunks_mut().0[token] = scale.to_ne_bytes();
        inverse_scales[side] = 1.0 / scale;
    }
    let [key, value] = key_and_value;
    let head_dim = key.len();
    let (key_vectors, value_vectors) =
        cast_slice_mut::<_, [E; LANES]>(vectors).split_at_mut(head_dim);
    let value_vectors = &mut value_vectors[token * head_dim.div_ceil(LANES)..];
    // Each turn takes 16 dimensions. Those of the value are one vector, and those of the key go to
    // one lane of 16 vectors.
    for (index, (key_vectors, value_vector)) in
        key_vectors.chunks_mut(LANES).zip(value_vectors).enumerate()
    {
        let mut key_part = [E::zeroed(); LANES];
        E::store(s, &mut key_part, s.mul(s.load(&padded(key, index)), s.splat(inverse_scales[0])));
        E::store(s, value_vector, s.mul(s.load(&padded(value, index)), s.splat(inverse_scales[1])));
        for (vector, element) in key_vectors.iter_mut().zip(key_part) {
            vector[token] = element;
        }
    }
}

/// Returns vector number `index` of `values`, with zeros past their end.
#[inline(always)]
pub(super) fn padded(values: &[f32], index: usize) -> [f32; LANES] {
    let rest = &values[index * LANES..];
    let pad = || std::array::from_fn(|lane| rest.get(lane).copied().unwrap_or(0.0));
    rest.first_chunk().copied().unwrap_or_else(pad)
}

/// Multiplies each head by an orthogonal Hadamard matrix, if `head_dim` is whole vectors.
///
/// A few dimensions of a key are often far larger than the rest, and would take all 8 bits. This
/// spreads them over the others. A query that is transformed alike gets the same scores.
pub fn hadamard(isa: Isa, heads: &mut [f32], head_dim: usize) {
    /// The Hadamard matrix of order 16.
    const SIGNS: [[f32; LANES]; LANES] = {
        let mut signs = [[0.0; LANES]; LANES];
        let mut index = 0;
        while index < LANES * LANES {
            let row = index / LANES;
            let column = index % LANES;
            signs[row][column] =
                if (row & column).count_ones().is_multiple_of(2) { 1.0 } else { -1.0 };
            index += 1;
        }
        signs
    };
    // The order of the matrix is the largest power of two that divides the head.
    let order = 1usize << head_dim.trailing_zeros();
    if order < LANES {
        return;
    }
    dispatch!(isa, |s| {
        for block in heads.as_chunks_mut().0.chunks_exact_mut(order / LANES) {
            // Within a vector the transform is a product, and across vectors it is butterflies.
            for vector in block.iter_mut() {
                let mut sum = s.splat(0.0);
                for lane in 0..LANES {
                    sum = s.fma(s.splat(vector[lane]), s.load(&SIGNS[lane]), sum);
                }
                s.store(vector, s.mul(sum, s.splat((order as f32).sqrt().recip())));
            }
            for stride in (0..block.len().ilog2()).map(|level| 1 << level) {
                for index in (0..block.len()).filter(|index| index & stride == 0) {
                    let a = s.load(&block[index]);
                    let b = s.load(&block[index + stride]);
                    s.store(&mut block[index], s.add(a, b));
                    s.store(&mut block[index + stride], s.sub(a, b));
                }
            }
        }
    });
}
