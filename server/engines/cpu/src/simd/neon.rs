//! The vector operations on Arm's NEON with the dot product extension. A vector is four registers.
//!
//! Instructions whose intrinsics need a newer Rust, or its `f16`, are written in assembly.

use std::arch::{aarch64::*, asm, is_aarch64_feature_detected};

use half::{bf16, f16};

use super::{CacheLine, LANES, Simd, intrinsics};

#[derive(Clone, Copy)]
pub(crate) struct Neon(());

impl Neon {
    pub fn detect() -> Option<Self> {
        is_aarch64_feature_detected!("dotprod").then_some(Self(()))
    }
}

type F = [float32x4_t; 4];
type I = [int32x4_t; 4];

/// Evaluates an expression for each of the four registers of a vector.
macro_rules! quarters {
    (|$q:ident| $body:expr) => { quarters!($q, $body, 0 1 2 3) };
    ($q:ident, $body:expr, $($index:literal)*) => { [$({ let $q = $index; $body }),*] };
}

impl Simd for Neon {
    type F = F;
    type I = I;
    const HAS_32_REGISTERS: bool = false;
    const DOT_BYTES_SUBTRACTS_128: bool = true;

    #[inline(always)]
    fn enable<T>(self, work: impl FnOnce() -> T) -> T {
        #[target_feature(enable = "dotprod")]
        #[inline(never)]
        fn enabled<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        // SAFETY: `self` exists only if `detect` found this feature.
        unsafe { enabled(work) }
    }

    intrinsics! {
        fn prefetch(lines: &[CacheLine], index: usize) {
            let line = lines.as_ptr().wrapping_add(index);
            asm!("prfm pldl2keep, [{}]", in(reg) line, options(readonly, nostack, preserves_flags))
        }

        fn splat(value: f32) -> F { [vdupq_n_f32(value); 4] }
        fn load(from: &[f32; LANES]) -> F { quarters!(|q| vld1q_f32(from[4 * q..].as_ptr())) }
        fn load_f16(from: &[f16; LANES]) -> F {
            quarters!(|q| widen(vld1_u16(from[4 * q..].as_ptr().cast())))
        }
        fn load_bf16(from: &[bf16; LANES]) -> F {
            quarters!(|q| {
                vreinterpretq_f32_u32(vshll_n_u16::<16>(vld1_u16(from[4 * q..].as_ptr().cast())))
            })
        }
        fn load_e4m3(from: &[u8; LANES]) -> F {
            // Widening copies the sign into the top bit of the F16's exponent too, so it is cleared.
            let bytes = vld1q_s8(from.as_ptr().cast());
            let mask = vdupq_n_u16(!0x4000);
            let low = vandq_u16(vreinterpretq_u16_s16(vshll_n_s8::<7>(vget_low_s8(bytes))), mask);
            let high = vandq_u16(vreinterpretq_u16_s16(vshll_high_n_s8::<7>(bytes)), mask);
            [
                widen(vget_low_u16(low)),
                widen(vget_high_u16(low)),
                widen(vget_low_u16(high)),
                widen(vget_high_u16(high)),
            ]
        }
        fn store(to: &mut [f32; LANES], a: F) {
            quarters!(|q| vst1q_f32(to[4 * q..].as_mut_ptr(), a[q]));
        }
        fn store_f16(to: &mut [f16; LANES], a: F) {
            quarters!(|q| vst1_u16(to[4 * q..].as_mut_ptr().cast(), narrow(a[q])));
        }
        fn add(a: F, b: F) -> F { quarters!(|q| vaddq_f32(a[q], b[q])) }
        fn sub(a: F, b: F) -> F { quarters!(|q| vsubq_f32(a[q], b[q])) }
        fn mul(a: F, b: F) -> F { quarters!(|q| vmulq_f32(a[q], b[q])) }
        fn div(a: F, b: F) -> F { quarters!(|q| vdivq_f32(a[q], b[q])) }
        fn fma(a: F, b: F, c: F) -> F { quarters!(|q| vfmaq_f32(c[q], a[q], b[q])) }
        fn max(a: F, b: F) -> F { quarters!(|q| vbslq_f32(vcgtq_f32(a[q], b[q]), a[q], b[q])) }
        fn min(a: F, b: F) -> F { quarters!(|q| vbslq_f32(vcltq_f32(a[q], b[q]), a[q], b[q])) }
        fn sum_lanes(a: F) -> f32 {
            let a = vaddq_f32(vaddq_f32(a[0], a[2]), vaddq_f32(a[1], a[3]));
            vaddv_f32(vadd_f32(vget_low_f32(a), vget_high_f32(a)))
        }
        fn max_lanes(a: F) -> f32 {
            vmaxvq_f32(vmaxq_f32(vmaxq_f32(a[0], a[2]), vmaxq_f32(a[1], a[3])))
        }
        fn shift_to_exponent(a: F) -> F {
            quarters!(|q| vreinterpretq_f32_u32(vshlq_n_u32::<23>(vreinterpretq_u32_f32(a[q]))))
        }

        fn splat_int(value: i32) -> I { [vdupq_n_s32(value); 4] }
        fn load_line(from: &CacheLine) -> I {
            quarters!(|q| vreinterpretq_s32_u8(vld1q_u8(from[16 * q..].as_ptr())))
        }
        fn load_i8(from: &[i8; LANES]) -> I {
            let bytes = vld1q_s8(from.as_ptr());
            let low = vmovl_s8(vget_low_s8(bytes));
            let high = vmovl_high_s8(bytes);
            let first = |words| vmovl_s16(vget_low_s16(words));
            [first(low), vmovl_high_s16(low), first(high), vmovl_high_s16(high)]
        }
        fn store_i8(to: &mut [i8; LANES], a: I) {
            let words = [0, 2].map(|q| vmovn_high_s32(vmovn_s32(a[q]), a[q + 1]));
            vst1q_s8(to.as_mut_ptr(), vmovn_high_s16(vmovn_s16(words[0]), words[1]))
        }
        fn round(a: F) -> I { quarters!(|q| vcvtnq_s32_f32(a[q])) }
        fn to_float(a: I) -> F { quarters!(|q| vcvtq_f32_s32(a[q])) }
        fn as_float(a: I) -> F { quarters!(|q| vreinterpretq_f32_s32(a[q])) }
        fn shift_right(a: I, bits: usize) -> I {
            let by = vdupq_n_s32(-(bits as i32));
            quarters!(|q| vreinterpretq_s32_u32(vshlq_u32(vreinterpretq_u32_s32(a[q]), by)))
        }
        fn shift_left(a: I, bits: usize) -> I {
            quarters!(|q| vshlq_s32(a[q], vdupq_n_s32(bits as i32)))
        }
        fn and(a: I, b: I) -> I { quarters!(|q| vandq_s32(a[q], b[q])) }
        fn or(a: I, b: I) -> I { quarters!(|q| vorrq_s32(a[q], b[q])) }
        fn look_up(table: &[u8; 16], indices: I) -> I {
            let table = vld1q_u8(table.as_ptr());
            quarters!(|q| vreinterpretq_s32_u8(vqtbl1q_u8(table, vreinterpretq_u8_s32(indices[q]))))
        }
        fn dot_small(sum: I, weights: I, inputs: I) -> I {
            quarters!(|q| add_products(sum[q], weights[q], inputs[q]))
        }
        fn dot_bytes(sum: I, weights: I, inputs: I) -> I {
            // The instruction takes both sides as signed.
            let tops = vreinterpretq_s32_u8(vdupq_n_u8(128));
            quarters!(|q| add_products(sum[q], veorq_s32(weights[q], tops), inputs[q]))
        }
    }
}

/// Adds to each lane of `sum` the four products of its signed bytes.
#[inline]
#[target_feature(enable = "dotprod")]
fn add_products(mut sum: int32x4_t, a: int32x4_t, b: int32x4_t) -> int32x4_t {
    // SAFETY: the instruction touches only these registers, and the feature is enabled.
    unsafe {
        asm!(
            "sdot {:v}.4s, {:v}.16b, {:v}.16b", inout(vreg) sum, in(vreg) a, in(vreg) b,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sum
}

#[inline(always)]
fn widen(halves: uint16x4_t) -> float32x4_t {
    let floats;
    // SAFETY: the instruction touches only these registers, and every 64-bit Arm has it.
    unsafe {
        asm!(
            "fcvtl {:v}.4s, {:v}.4h", lateout(vreg) floats, in(vreg) halves,
            options(pure, nomem, nostack),
        );
    }
    floats
}

#[inline(always)]
fn narrow(floats: float32x4_t) -> uint16x4_t {
    let halves;
    // SAFETY: the instruction touches only these registers, and every 64-bit Arm has it.
    unsafe {
        asm!(
            "fcvtn {:v}.4h, {:v}.4s", lateout(vreg) halves, in(vreg) floats,
            options(pure, nomem, nostack),
        );
    }
    halves
}
