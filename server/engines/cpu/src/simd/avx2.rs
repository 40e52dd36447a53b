//! The vector operations on AVX2 with FMA and F16C. A vector is two registers.

use std::arch::{asm, x86_64::*};

use half::{bf16, f16};

use super::{CacheLine, LANES, Simd, intrinsics};

#[derive(Clone, Copy)]
pub(crate) struct Avx2(());

impl Avx2 {
    pub fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c");
        present.then_some(Self(()))
    }
}

type F = [__m256; 2];
type I = [__m256i; 2];

/// Evaluates an expression for the lower register of a vector, and then for the upper.
macro_rules! halves {
    (|$h:ident| $body:expr) => {
        [
            {
                let $h = 0;
                $body
            },
            {
                let $h = 1;
                $body
            },
        ]
    };
}

impl Simd for Avx2 {
    type F = F;
    type I = I;
    const HAS_32_REGISTERS: bool = false;
    const DOT_BYTES_SUBTRACTS_128: bool = true;

    #[inline(always)]
    fn enable<T>(self, work: impl FnOnce() -> T) -> T {
        #[target_feature(enable = "avx2,fma,f16c")]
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

        fn barrier(a: F) -> F { halves!(|h| barrier(a[h])) }
        fn barrier_int(a: I) -> I {
            halves!(|h| _mm256_castps_si256(barrier(_mm256_castsi256_ps(a[h]))))
        }

        fn splat(value: f32) -> F { [_mm256_set1_ps(value); 2] }
        fn load(from: &[f32; LANES]) -> F { halves!(|h| _mm256_loadu_ps(from[8 * h..].as_ptr())) }
        fn load_f16(from: &[f16; LANES]) -> F {
            halves!(|h| _mm256_cvtph_ps(_mm_loadu_si128(from[8 * h..].as_ptr().cast())))
        }
        fn load_bf16(from: &[bf16; LANES]) -> F {
            halves!(|h| {
                let words = _mm256_cvtepu16_epi32(_mm_loadu_si128(from[8 * h..].as_ptr().cast()));
                _mm256_castsi256_ps(_mm256_slli_epi32::<16>(words))
            })
        }
        fn load_e4m3(from: &[u8; LANES]) -> F {
            // Widening copies the sign into the top bit of the F16's exponent too, so it is cleared.
            let words = _mm256_cvtepi8_epi16(_mm_loadu_si128(from.as_ptr().cast()));
            let halves = _mm256_and_si256(_mm256_slli_epi16::<7>(words), _mm256_set1_epi16(!0x4000));
            [
                _mm256_cvtph_ps(_mm256_castsi256_si128(halves)),
                _mm256_cvtph_ps(_mm256_extracti128_si256::<1>(halves)),
            ]
        }
        fn store(to: &mut [f32; LANES], a: F) {
            halves!(|h| _mm256_storeu_ps(to[8 * h..].as_mut_ptr(), a[h]));
        }
        fn store_f16(to: &mut [f16; LANES], a: F) {
            halves!(|h| {
                let rounded = _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(a[h]);
                _mm_storeu_si128(to[8 * h..].as_mut_ptr().cast(), rounded)
            });
        }
        fn add(a: F, b: F) -> F { halves!(|h| _mm256_add_ps(a[h], b[h])) }
        fn sub(a: F, b: F) -> F { halves!(|h| _mm256_sub_ps(a[h], b[h])) }
        fn mul(a: F, b: F) -> F { halves!(|h| _mm256_mul_ps(a[h], b[h])) }
        fn div(a: F, b: F) -> F { halves!(|h| _mm256_div_ps(a[h], b[h])) }
        fn fma(a: F, b: F, c: F) -> F { halves!(|h| _mm256_fmadd_ps(a[h], b[h], c[h])) }
        fn max(a: F, b: F) -> F { halves!(|h| _mm256_max_ps(a[h], b[h])) }
        fn min(a: F, b: F) -> F { halves!(|h| _mm256_min_ps(a[h], b[h])) }
        fn sum_lanes(a: F) -> f32 { sum_of_8(_mm256_add_ps(a[0], a[1])) }
        fn max_lanes(a: F) -> f32 { max_of_8(_mm256_max_ps(a[0], a[1])) }
        fn shift_to_exponent(a: F) -> F {
            halves!(|h| _mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_castps_si256(a[h]))))
        }

        fn splat_int(value: i32) -> I { [_mm256_set1_epi32(value); 2] }
        fn load_line(from: &CacheLine) -> I {
            halves!(|h| _mm256_loadu_si256(from[32 * h..].as_ptr().cast()))
        }
        fn load_i8(from: &[i8; LANES]) -> I {
            halves!(|h| _mm256_cvtepi8_epi32(_mm_loadl_epi64(from[8 * h..].as_ptr().cast())))
        }
        fn store_i8(to: &mut [i8; LANES], a: I) {
            let [low, high] = halves!(|h| {
                _mm_packs_epi32(_mm256_castsi256_si128(a[h]), _mm256_extracti128_si256::<1>(a[h]))
            });
            _mm_storeu_si128(to.as_mut_ptr().cast(), _mm_packs_epi16(low, high))
        }
        fn round(a: F) -> I { halves!(|h| _mm256_cvtps_epi32(a[h])) }
        fn to_float(a: I) -> F { halves!(|h| _mm256_cvtepi32_ps(a[h])) }
        fn as_float(a: I) -> F { halves!(|h| _mm256_castsi256_ps(a[h])) }
        fn shift_right(a: I, bits: usize) -> I {
            halves!(|h| _mm256_srl_epi32(a[h], _mm_cvtsi32_si128(bits as i32)))
        }
        fn shift_left(a: I, bits: usize) -> I {
            halves!(|h| _mm256_sll_epi32(a[h], _mm_cvtsi32_si128(bits as i32)))
        }
        fn and(a: I, b: I) -> I { halves!(|h| _mm256_and_si256(a[h], b[h])) }
        fn or(a: I, b: I) -> I { halves!(|h| _mm256_or_si256(a[h], b[h])) }
        fn look_up(table: &[u8; 16], indices: I) -> I {
            let table = _mm256_broadcastsi128_si256(_mm_loadu_si128(table.as_ptr().cast()));
            halves!(|h| _mm256_shuffle_epi8(table, indices[h]))
        }
        fn dot_small(sum: I, weights: I, inputs: I) -> I {
            halves!(|h| add_products(sum[h], weights[h], inputs[h]))
        }
        fn dot_bytes(sum: I, weights: I, inputs: I) -> I {
            // Two products of whole bytes would overflow 16 bits, so the sign goes to the input.
            halves!(|h| {
                let signed = _mm256_xor_si256(weights[h], _mm256_set1_epi8(-128));
                add_products(sum[h], _mm256_abs_epi8(signed), _mm256_sign_epi8(inputs[h], signed))
            })
        }
    }
}

/// Adds to each lane of `sum` the four products of its bytes, as VNNI does in one instruction.
#[inline]
#[target_feature(enable = "avx2")]
fn add_products(sum: __m256i, unsigned: __m256i, signed: __m256i) -> __m256i {
    let pairs = _mm256_maddubs_epi16(unsigned, signed);
    _mm256_add_epi32(sum, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)))
}

#[inline]
#[target_feature(enable = "avx")]
pub(super) fn sum_of_8(a: __m256) -> f32 {
    let a = _mm_add_ps(_mm256_castps256_ps128(a), _mm256_extractf128_ps::<1>(a));
    let a = _mm_add_ps(a, _mm_movehl_ps(a, a));
    _mm_cvtss_f32(_mm_add_ss(a, _mm_movehdup_ps(a)))
}

#[inline]
#[target_feature(enable = "avx")]
pub(super) fn max_of_8(a: __m256) -> f32 {
    let a = _mm_max_ps(_mm256_castps256_ps128(a), _mm256_extractf128_ps::<1>(a));
    let a = _mm_max_ps(a, _mm_movehl_ps(a, a));
    _mm_cvtss_f32(_mm_max_ss(a, _mm_movehdup_ps(a)))
}

#[inline]
#[target_feature(enable = "avx")]
fn barrier(mut a: __m256) -> __m256 {
    // SAFETY: the assembly is only a comment, and leaves the register as it is.
    unsafe { asm!("/* {} */", inout(ymm_reg) a, options(nostack, preserves_flags)) };
    a
}
