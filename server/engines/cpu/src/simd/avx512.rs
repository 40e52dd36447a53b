//! The vector operations on AVX-512 with VNNI. A vector is one register.

use std::arch::{asm, x86_64::*};

use half::{bf16, f16};

use super::{
    CacheLine, LANES, Simd,
    avx2::{max_of_8, sum_of_8},
    intrinsics,
};

#[derive(Clone, Copy)]
pub(crate) struct Avx512(());

impl Avx512 {
    pub fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
            && is_x86_feature_detected!("avx512vnni");
        present.then_some(Self(()))
    }
}

type F = __m512;
type I = __m512i;

impl Simd for Avx512 {
    type F = F;
    type I = I;
    const HAS_32_REGISTERS: bool = true;
    const DOT_BYTES_SUBTRACTS_128: bool = false;

    /// Only AMD's CPUs have SSE4a. On Zen 5, such prefetches make a step of one row up to 40% slower.
    #[inline(always)]
    fn follows_streams(self) -> bool {
        is_x86_feature_detected!("sse4a")
    }

    #[inline(always)]
    fn enable<T>(self, work: impl FnOnce() -> T) -> T {
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")]
        #[inline(never)]
        fn enabled<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        // SAFETY: `self` exists only if `detect` found these features.
        unsafe { enabled(work) }
    }

    intrinsics! {
        fn prefetch(lines: &[CacheLine], index: usize) {
            _mm_prefetch::<_MM_HINT_T1>(lines.as_ptr().wrapping_add(index).cast())
        }

        fn barrier(a: F) -> F { barrier(a) }
        fn barrier_int(a: I) -> I { _mm512_castps_si512(barrier(_mm512_castsi512_ps(a))) }

        fn splat(value: f32) -> F { _mm512_set1_ps(value) }
        fn load(from: &[f32; LANES]) -> F { _mm512_loadu_ps(from.as_ptr()) }
        fn load_f16(from: &[f16; LANES]) -> F {
            _mm512_cvtph_ps(_mm256_loadu_si256(from.as_ptr().cast()))
        }
        fn load_bf16(from: &[bf16; LANES]) -> F {
            let words = _mm512_cvtepu16_epi32(_mm256_loadu_si256(from.as_ptr().cast()));
            _mm512_castsi512_ps(_mm512_slli_epi32::<16>(words))
        }
        fn load_e4m3(from: &[u8; LANES]) -> F {
            // Widening copies the sign into the top bit of the F16's exponent too, so it is cleared.
            let words = _mm256_cvtepi8_epi16(_mm_loadu_si128(from.as_ptr().cast()));
            let halves = _mm256_and_si256(_mm256_slli_epi16::<7>(words), _mm256_set1_epi16(!0x4000));
            _mm512_cvtph_ps(halves)
        }
        fn store(to: &mut [f32; LANES], a: F) { _mm512_storeu_ps(to.as_mut_ptr(), a) }
        fn store_f16(to: &mut [f16; LANES], a: F) {
            let halves = _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(a);
            _mm256_storeu_si256(to.as_mut_ptr().cast(), halves)
        }
        fn add(a: F, b: F) -> F { _mm512_add_ps(a, b) }
        fn sub(a: F, b: F) -> F { _mm512_sub_ps(a, b) }
        fn mul(a: F, b: F) -> F { _mm512_mul_ps(a, b) }
        fn div(a: F, b: F) -> F { _mm512_div_ps(a, b) }
        fn fma(a: F, b: F, c: F) -> F { _mm512_fmadd_ps(a, b, c) }
        fn max(a: F, b: F) -> F { _mm512_max_ps(a, b) }
        fn min(a: F, b: F) -> F { _mm512_min_ps(a, b) }
        fn sum_lanes(a: F) -> f32 {
            sum_of_8(_mm256_add_ps(_mm512_castps512_ps256(a), _mm512_extractf32x8_ps::<1>(a)))
        }
        fn max_lanes(a: F) -> f32 {
            max_of_8(_mm256_max_ps(_mm512_castps512_ps256(a), _mm512_extractf32x8_ps::<1>(a)))
        }
        fn shift_to_exponent(a: F) -> F {
            _mm512_castsi512_ps(_mm512_slli_epi32::<23>(_mm512_castps_si512(a)))
        }

        fn splat_int(value: i32) -> I { _mm512_set1_epi32(value) }
        fn load_line(from: &CacheLine) -> I { _mm512_loadu_si512(from.as_ptr().cast()) }
        fn load_i8(from: &[i8; LANES]) -> I {
            _mm512_cvtepi8_epi32(_mm_loadu_si128(from.as_ptr().cast()))
        }
        fn store_i8(to: &mut [i8; LANES], a: I) {
            _mm_storeu_si128(to.as_mut_ptr().cast(), _mm512_cvtsepi32_epi8(a))
        }
        fn round(a: F) -> I { _mm512_cvtps_epi32(a) }
        fn to_float(a: I) -> F { _mm512_cvtepi32_ps(a) }
        fn as_float(a: I) -> F { _mm512_castsi512_ps(a) }
        fn shift_right(a: I, bits: usize) -> I {
            _mm512_srl_epi32(a, _mm_cvtsi32_si128(bits as i32))
        }
        fn shift_left(a: I, bits: usize) -> I {
            _mm512_sll_epi32(a, _mm_cvtsi32_si128(bits as i32))
        }
        fn and(a: I, b: I) -> I { _mm512_and_si512(a, b) }
        fn or(a: I, b: I) -> I { _mm512_or_si512(a, b) }
        fn look_up(table: &[u8; 16], indices: I) -> I {
            let table = _mm512_broadcast_i32x4(_mm_loadu_si128(table.as_ptr().cast()));
            _mm512_shuffle_epi8(table, indices)
        }
        fn dot_small(sum: I, weights: I, inputs: I) -> I {
            _mm512_dpbusd_epi32(sum, weights, inputs)
        }
        fn dot_bytes(sum: I, weights: I, inputs: I) -> I {
            _mm512_dpbusd_epi32(sum, weights, inputs)
        }
    }
}

#[inline]
#[target_feature(enable = "avx512f")]
fn barrier(mut a: F) -> F {
    // SAFETY: the assembly is only a comment, and leaves the register as it is.
    unsafe { asm!("/* {} */", inout(zmm_reg) a, options(nostack, preserves_flags)) };
    a
}
