//! Faster forms of the commonest instructions, for processors with AVX2, FMA and F16C. Each gives
//! the same bits as its definition in [`super::decode::define`], which other processors run.

#![allow(unsafe_code)]

#[cfg(target_arch = "x86_64")]
mod avx2;

use super::{
    Outcome,
    block::Block,
    decode::Action,
    mma::Multiply,
    registers::{Mask, Register, Row},
    warp::Warp,
};

/// Makes an action that is compiled for AVX2 too. Its closure must be marked `#[inline(always)]`.
pub fn action(
    work: impl Fn(&mut Warp, &mut Block, Mask) -> Outcome + Send + Sync + 'static,
) -> Option<Action> {
    #[cfg(target_arch = "x86_64")]
    if avx2::is_available() {
        // SAFETY: the processor has the features.
        return Some(unsafe { avx2::recompile(work) });
    }
    Some(Box::new(work))
}

#[cfg_attr(not(target_arch = "x86_64"), allow(unused_variables))]
pub fn decode(opcode: &str, result: Register, sources: &[Register]) -> Option<Action> {
    #[cfg(target_arch = "x86_64")]
    if avx2::is_available() {
        // SAFETY: the processor has the features.
        return unsafe { avx2::decode(opcode, result, sources) };
    }
    None
}

pub fn multiply() -> Option<Multiply> {
    #[cfg(target_arch = "x86_64")]
    if avx2::is_available() {
        // SAFETY: the processor has the features.
        return Some(|fragments| unsafe { avx2::multiply(fragments) });
    }
    None
}

/// Gathers the top bit of each lane.
#[inline(always)]
pub fn sign_bits(row: &Row) -> Mask {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has SSE2, and any bits are valid for vectors of the row's size.
    unsafe {
        use std::arch::x86_64::{__m128i, _mm_movemask_epi8, _mm_packs_epi16, _mm_packs_epi32};
        let [low, high] = std::mem::transmute::<Row, [[__m128i; 4]; 2]>(*row);
        let gather = |[a, b, c, d]: [__m128i; 4]| {
            _mm_movemask_epi8(_mm_packs_epi16(_mm_packs_epi32(a, b), _mm_packs_epi32(c, d))) as Mask
        };
        gather(high) << 16 | gather(low)
    }
    #[cfg(not(target_arch = "x86_64"))]
    row.iter().rev().fold(0, |mask, word| mask << 1 | word >> 31)
}

/// Returns the bits that a GPU gives for a result. It has only one NaN.
#[inline(always)]
pub fn float_bits(value: f32) -> u32 {
    if value.is_nan() { 0x7FFF_FFFF } else { value.to_bits() }
}
