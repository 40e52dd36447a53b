//! Faster forms of the commonest instructions, for processors with AVX2, FMA and F16C. Each gives
//! the same bits as its definition in [`super::decode::define`], which other processors run.

#![allow(unsafe_code)]

#[cfg(target_arch = "x86_64")]
mod avx2;

use super::{decode::Action, mma::Multiply, registers::Register};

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

/// Returns the bits that a GPU gives for a result. It has only one NaN.
#[inline(always)]
pub fn float_bits(value: f32) -> u32 {
    if value.is_nan() { 0x7FFF_FFFF } else { value.to_bits() }
}
