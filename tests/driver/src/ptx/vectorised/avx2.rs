//! A closure inherits the processor features of the function that it is written in, so the compiler
//! turns the loops over lanes below into AVX2.

use std::{arch::x86_64::*, mem::transmute};

use super::float_bits;
use crate::ptx::{
    Outcome,
    block::Block,
    decode::{Action, action},
    integer::{look_up, permute},
    mma::Fragments,
    registers::{LANES, Mask, Register, Row, each_lane},
    warp::Warp,
};

pub fn is_available() -> bool {
    is_x86_feature_detected!("avx2")
        && is_x86_feature_detected!("fma")
        && is_x86_feature_detected!("f16c")
}

#[target_feature(enable = "avx2,fma,f16c")]
pub fn recompile(
    work: impl Fn(&mut Warp, &mut Block, Mask) -> Outcome + Send + Sync + 'static,
) -> Action {
    Box::new(move |warp, block, mask| work(warp, block, mask))
}

/// The low and the high word of a lane. Some operations on 64 bits are faster in this form.
type Words = [u32; 2];

/// A type as which an instruction reads or writes a register.
trait Lane {
    const IS_WIDE: bool;
    fn from_words(words: Words) -> Self;
    fn into_words(self) -> Words;
}

macro_rules! lane_types {
    ($($name:ty: |$low:pat_param, $high:pat_param| $from_words:expr, |$value:ident| $into_words:expr;)*) => {$(
        impl Lane for $name {
            const IS_WIDE: bool = size_of::<Self>() == 8;

            #[inline(always)]
            fn from_words([$low, $high]: Words) -> Self {
                $from_words
            }

            #[inline(always)]
            fn into_words(self) -> Words {
                let $value = self;
                $into_words
            }
        }
    )*};
}

lane_types! {
    u32: |low, _| low, |value| [value, 0];
    i32: |low, _| low as i32, |value| [value as u32, 0];
    f32: |low, _| f32::from_bits(low), |value| [float_bits(value), 0];
    u64: |low, high| u64::from(high) << 32 | u64::from(low), |value| [value as u32, (value >> 32) as u32];
    i64: |low, high| u64::from_words([low, high]) as i64, |value| (value as u64).into_words();
    Words: |low, high| [low, high], |value| value;
}

/// Computes a value in each lane, and returns the rows of its low and its high words.
#[inline(always)]
fn compute<T: Lane>(value: impl Fn(usize) -> T) -> (Row, Option<Row>) {
    let mut low = [0; LANES];
    let mut high = [0; LANES];
    for lane in 0..LANES {
        [low[lane], high[lane]] = value(lane).into_words();
    }
    (low, T::IS_WIDE.then_some(high))
}

#[inline(always)]
fn truth(is_true: bool) -> u32 {
    if is_true { u32::MAX } else { 0 }
}

#[target_feature(enable = "avx2,fma,f16c")]
pub fn decode(opcode: &str, result: Register, sources: &[Register]) -> Option<Action> {
    /// Makes the action from an expression for one lane.
    macro_rules! lanes {
        (|$($source:ident: $type:ty),*| $value:expr) => {{
            let &[$($source),*] = sources else { return None };
            action(move |warp, _, mask| {
                $(let $source = warp.registers.words($source);)*
                let (low, high) = compute(#[inline(always)] |lane| {
                    $(let $source = <$type>::from_words([$source[0][lane], $source[1][lane]]);)*
                    $value
                });
                warp.registers.set_row(result, mask, &low);
                if let Some(high) = &high {
                    warp.registers.set_row(result.high(), mask, high);
                }
                Ok(())
            })
        }};
    }
    /// Makes the action from an expression for one half of an `f16x2`.
    macro_rules! halves {
        (|$($source:ident),*| $value:expr) => {{
            let &[$($source),*] = sources else { return None };
            action(move |warp, _, mask| {
                $(let $source = widen(warp.registers.row($source));)*
                let mut values = [0.0; 2 * LANES];
                for (index, value) in values.iter_mut().enumerate() {
                    $(let $source = $source[index];)*
                    *value = $value;
                }
                warp.registers.set_row(result, mask, &narrow(&values));
                Ok(())
            })
        }};
    }
    match opcode {
        "mov.b32" if sources.len() == 2 => lanes!(|a: u32, b: u32| a & 0xFFFF | b << 16),
        "mov.b32" | "mov.u32" | "mov.s32" | "mov.f32" | "mov.pred" | "mov.b16" | "mov.u16" => {
            lanes!(|a: u32| a)
        }
        "mov.b64" | "mov.u64" | "cvta.to.global.u64" | "cvta.global.u64" => lanes!(|a: u64| a),
        "selp.b32" | "selp.u32" | "selp.s32" | "selp.f32" | "selp.b16" | "selp.u16" => {
            lanes!(|a: u32, b: u32, p: u32| if p != 0 { a } else { b })
        }
        "selp.b64" | "selp.u64" => lanes!(|a: u64, b: u64, p: u32| if p != 0 { a } else { b }),

        "add.s32" | "add.u32" | "add.s16" => lanes!(|a: u32, b: u32| a.wrapping_add(b)),
        "sub.s32" | "sub.u32" | "sub.s16" => lanes!(|a: u32, b: u32| a.wrapping_sub(b)),
        "neg.s32" => lanes!(|a: u32| a.wrapping_neg()),
        "mul.lo.s32" | "mul.lo.u32" | "mul.lo.s16" => lanes!(|a: u32, b: u32| a.wrapping_mul(b)),
        "mad.lo.s32" => lanes!(|a: u32, b: u32, c: u32| a.wrapping_mul(b).wrapping_add(c)),
        "mul.hi.s32" => lanes!(|a: i32, b: i32| ((i64::from(a) * i64::from(b)) >> 32) as i32),
        "mul.hi.u32" => lanes!(|a: u32, b: u32| ((u64::from(a) * u64::from(b)) >> 32) as u32),
        "mul.wide.s32" => lanes!(|a: i32, b: i32| i64::from(a) * i64::from(b)),
        "mul.wide.u32" => lanes!(|a: u32, b: u32| u64::from(a) * u64::from(b)),
        "mul.wide.u16" => lanes!(|a: u32, b: u32| (a & 0xFFFF) * (b & 0xFFFF)),
        "div.u32" => lanes!(|a: u32, b: u32| a.checked_div(b).unwrap_or(u32::MAX)),
        "rem.u32" => lanes!(|a: u32, b: u32| a.checked_rem(b).unwrap_or(u32::MAX)),
        "div.s32" => lanes!(|a: i32, b: i32| if b == 0 { -1 } else { a.wrapping_div(b) }),
        "rem.s32" => lanes!(|a: i32, b: i32| if b == 0 { -1 } else { a.wrapping_rem(b) }),
        "min.s32" => lanes!(|a: i32, b: i32| a.min(b)),
        "max.s32" => lanes!(|a: i32, b: i32| a.max(b)),
        "min.u32" => lanes!(|a: u32, b: u32| a.min(b)),
        "max.u32" => lanes!(|a: u32, b: u32| a.max(b)),
        "add.s64" | "add.u64" => lanes!(|a: Words, b: Words| {
            let low = a[0].wrapping_add(b[0]);
            [low, a[1].wrapping_add(b[1]).wrapping_add(u32::from(low < a[0]))]
        }),
        "sub.s64" => lanes!(|a: u64, b: u64| a.wrapping_sub(b)),
        "mul.lo.s64" => lanes!(|a: u64, b: u64| a.wrapping_mul(b)),

        "and.b32" | "and.b16" | "and.pred" => lanes!(|a: u32, b: u32| a & b),
        "or.b32" | "or.b16" | "or.pred" => lanes!(|a: u32, b: u32| a | b),
        "xor.b32" | "xor.b16" | "xor.pred" => lanes!(|a: u32, b: u32| a ^ b),
        "not.b32" | "not.pred" => lanes!(|a: u32| !a),
        "and.b64" => lanes!(|a: u64, b: u64| a & b),
        "or.b64" => lanes!(|a: u64, b: u64| a | b),
        "lop3.b32" => lanes!(|a: u32, b: u32, c: u32, table: u32| look_up(a, b, c, table)),
        "prmt.b32" => lanes!(|a: u32, b: u32, selector: u32| permute(a, b, selector)),
        "shl.b32" | "shl.b16" => lanes!(|a: u32, count: u32| a.unbounded_shl(count)),
        "shr.u32" => lanes!(|a: u32, count: u32| a.unbounded_shr(count)),
        "shr.u16" => lanes!(|a: u32, count: u32| (a & 0xFFFF).unbounded_shr(count)),
        "shr.s32" => lanes!(|a: i32, count: u32| a >> count.min(31)),
        "shl.b64" => lanes!(|a: Words, count: u32| {
            let count = count.min(64);
            let carried = a[0].unbounded_shr(32u32.wrapping_sub(count))
                | a[0].unbounded_shl(count.wrapping_sub(32));
            [a[0].unbounded_shl(count), a[1].unbounded_shl(count) | carried]
        }),
        "shr.u64" => lanes!(|a: u64, count: u32| a.unbounded_shr(count)),
        "bfe.u32" => lanes!(|a: u32, start: u32, length: u32| {
            a.unbounded_shr(start & 0xFF) & !u32::MAX.unbounded_shl(length & 0xFF)
        }),
        "bfi.b32" => lanes!(|field: u32, base: u32, start: u32, length: u32| {
            let mask = (!u32::MAX.unbounded_shl(length & 0xFF)).unbounded_shl(start & 0xFF);
            base & !mask | field.unbounded_shl(start & 0xFF) & mask
        }),

        "setp.eq.s32" | "setp.eq.u32" | "setp.eq.b32" => lanes!(|a: u32, b: u32| truth(a == b)),
        "setp.ne.s32" | "setp.ne.u32" | "setp.ne.b32" => lanes!(|a: u32, b: u32| truth(a != b)),
        "setp.lt.s32" => lanes!(|a: i32, b: i32| truth(a < b)),
        "setp.le.s32" => lanes!(|a: i32, b: i32| truth(a <= b)),
        "setp.gt.s32" => lanes!(|a: i32, b: i32| truth(a > b)),
        "setp.ge.s32" => lanes!(|a: i32, b: i32| truth(a >= b)),
        "setp.lt.u32" => lanes!(|a: u32, b: u32| truth(a < b)),
        "setp.le.u32" => lanes!(|a: u32, b: u32| truth(a <= b)),
        "setp.gt.u32" => lanes!(|a: u32, b: u32| truth(a > b)),
        "setp.ge.u32" => lanes!(|a: u32, b: u32| truth(a >= b)),
        "setp.eq.s64" => lanes!(|a: u64, b: u64| truth(a == b)),
        "setp.ne.s64" => lanes!(|a: u64, b: u64| truth(a != b)),
        "setp.eq.f32" => lanes!(|a: f32, b: f32| truth(a == b)),
        "setp.neu.f32" => lanes!(|a: f32, b: f32| truth(a != b)),
        "setp.lt.f32" => lanes!(|a: f32, b: f32| truth(a < b)),
        "setp.gt.f32" => lanes!(|a: f32, b: f32| truth(a > b)),
        "setp.ge.f32" => lanes!(|a: f32, b: f32| truth(a >= b)),

        "add.f32" | "add.rn.f32" => lanes!(|a: f32, b: f32| a + b),
        "sub.f32" | "sub.rn.f32" => lanes!(|a: f32, b: f32| a - b),
        "mul.f32" | "mul.rn.f32" => lanes!(|a: f32, b: f32| a * b),
        "div.rn.f32" => lanes!(|a: f32, b: f32| a / b),
        "rcp.rn.f32" => lanes!(|a: f32| 1.0 / a),
        "rcp.approx.ftz.f32" => lanes!(|a: f32| flushed(1.0 / flushed(a))),
        "ex2.approx.ftz.f32" => lanes!(|a: f32| flushed(f64::from(a).exp2() as f32)),
        "fma.rn.f32" => lanes!(|a: f32, b: f32, c: f32| a.mul_add(b, c)),
        "neg.f32" => lanes!(|a: f32| -a),
        "abs.f32" => lanes!(|a: f32| a.abs()),
        "max.f32" => {
            lanes!(|a: f32, b: f32| if b.is_nan() | (a > b) | ((a == b) & a.is_sign_positive()) {
                a
            } else {
                b
            })
        }
        "add.f16x2" | "add.rn.f16x2" => halves!(|a, b| a + b),
        "sub.f16x2" | "sub.rn.f16x2" => halves!(|a, b| a - b),
        "mul.f16x2" | "mul.rn.f16x2" => halves!(|a, b| a * b),
        "fma.rn.f16x2" => halves!(|a, b, c| sum_rounded_to_odd(a * b, c)),

        "cvt.s64.s32" => lanes!(|a: i32| [a as u32, (a >> 31) as u32]),
        "cvt.u64.u32" => lanes!(|a: u32| u64::from(a)),
        // `cvt` may have a register that is wider than its type, which the definition extends.
        _ if result.is_wide => None,
        "cvt.u32.u64" => lanes!(|a: u32| a),
        "cvt.u16.u32" | "cvt.u32.u16" => lanes!(|a: u32| a & 0xFFFF),
        "cvt.rn.f32.s32" => lanes!(|a: i32| a as f32),
        "cvt.rn.f32.u32" => lanes!(|a: u32| a as f32),
        "cvt.rn.f32.s16" => lanes!(|a: i32| f32::from(a as i16)),
        "cvt.s16.s8" => lanes!(|a: i32| i32::from(a as i8)),
        "cvt.f32.f16" => {
            let &[source] = sources else { return None };
            action(move |warp, _, mask| {
                let halves = widen(warp.registers.row(source));
                warp.registers.set_row(
                    result,
                    mask,
                    &each_lane(|lane| float_bits(halves[2 * lane])),
                );
                Ok(())
            })
        }
        "cvt.rn.f16.f32" | "cvt.rn.f16x2.f32" => {
            let pair = [*sources.last()?, *sources.first()?];
            action(move |warp, _, mask| {
                let [low, high] = pair.map(|source| warp.registers.row(source));
                let pairs =
                    each_lane(|lane| [f32::from_bits(low[lane]), f32::from_bits(high[lane])]);
                warp.registers.set_row(result, mask, &narrow(pairs.as_flattened()));
                Ok(())
            })
        }
        _ => None,
    }
}

#[inline(always)]
fn flushed(value: f32) -> f32 {
    if value.abs() < f32::MIN_POSITIVE { 0f32.copysign(value) } else { value }
}

/// Adds two numbers so that rounding the sum to a half rounds only once.
#[inline(always)]
fn sum_rounded_to_odd(a: f32, b: f32) -> f32 {
    let sum = a + b;
    let b_part = sum - a;
    let error = (a - (sum - b_part)) + (b - b_part);
    let is_inexact = error.abs() > 0.0;
    let was_rounded_away = is_inexact & ((error < 0.0) != (sum < 0.0));
    f32::from_bits((sum.to_bits() - u32::from(was_rounded_away)) | u32::from(is_inexact))
}

/// Converts both halves of each lane, the low one first.
#[target_feature(enable = "avx2,fma,f16c")]
#[inline]
fn widen(row: &Row) -> [f32; 2 * LANES] {
    // SAFETY: the types have the same size, and any bits are valid for both.
    unsafe { transmute(widen_tile(row)) }
}

#[target_feature(enable = "avx2,fma,f16c")]
#[inline]
fn widen_tile(row: &Row) -> [__m256; 8] {
    // SAFETY: the types have the same size, and any bits are valid for both.
    let halves: [__m128i; 8] = unsafe { transmute(*row) };
    let mut values = [_mm256_setzero_ps(); 8];
    for (values, halves) in values.iter_mut().zip(halves) {
        *values = _mm256_cvtph_ps(halves);
    }
    values
}

#[target_feature(enable = "avx2,fma,f16c")]
#[inline]
fn narrow(values: &[f32]) -> Row {
    let mut halves = [_mm_setzero_si128(); 8];
    for (halves, values) in halves.iter_mut().zip(values.as_chunks::<8>().0) {
        // SAFETY: the types have the same size, and any bits are valid for both.
        let values = unsafe { transmute::<[f32; 8], __m256>(*values) };
        *halves = _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(with_one_nan(values));
    }
    // SAFETY: the types have the same size, and any bits are valid for both.
    unsafe { transmute(halves) }
}

#[target_feature(enable = "avx2,fma,f16c")]
#[inline]
fn with_one_nan(values: __m256) -> __m256 {
    let nan = _mm256_castsi256_ps(_mm256_set1_epi32(i32::MAX));
    _mm256_blendv_ps(values, nan, _mm256_cmp_ps::<_CMP_UNORD_Q>(values, values))
}

/// Holds each row of the result in one vector, with the even columns in its lower half. That half
/// is then four lanes of one register, and the upper half is the same lanes of the next.
#[target_feature(enable = "avx2,fma,f16c")]
pub fn multiply(fragments: &Fragments) -> [Row; 4] {
    let b = [rows_of_b(fragments.b[0]), rows_of_b(fragments.b[1])];
    let mut result = [[_mm_setzero_ps(); 8]; 4];
    for half in 0..2 {
        // SAFETY: the types have the same size, and any bits are valid for both.
        let [even, odd]: [[__m128; 8]; 2] =
            unsafe { transmute([*fragments.c[2 * half], *fragments.c[2 * half + 1]]) };
        let mut sums = [_mm256_setzero_ps(); 8];
        for (row, sum) in sums.iter_mut().enumerate() {
            *sum = _mm256_set_m128(odd[row], even[row]);
        }
        for (side, b) in b.iter().enumerate() {
            let a = widen(fragments.a[2 * side + half]);
            for (k, &b) in b.iter().enumerate() {
                // An optimisation barrier. Without it the compiler loads operands so early that the
                // sums no longer fit in registers.
                let a = std::hint::black_box(&a);
                for (row, sum) in sums.iter_mut().enumerate() {
                    *sum = _mm256_fmadd_ps(_mm256_set1_ps(a[8 * row + k]), b, *sum);
                }
            }
        }
        for (row, &sum) in sums.iter().enumerate() {
            let sum = with_one_nan(sum);
            result[2 * half][row] = _mm256_castps256_ps128(sum);
            result[2 * half + 1][row] = _mm256_extractf128_ps::<1>(sum);
        }
    }
    // SAFETY: the types have the same size, and any bits are valid for both.
    unsafe { transmute(result) }
}

/// Transposes a tile of `B`, which a register holds column by column, with the even columns first.
#[target_feature(enable = "avx2,fma,f16c")]
#[inline]
fn rows_of_b(tile: &Row) -> [__m256; 8] {
    let columns = widen_tile(tile);
    // Transposes the 4×4 blocks in both halves of four vectors.
    let transpose = |a, b, c, d| {
        let low = [_mm256_unpacklo_ps(a, b), _mm256_unpacklo_ps(c, d)];
        let high = [_mm256_unpackhi_ps(a, b), _mm256_unpackhi_ps(c, d)];
        [
            _mm256_shuffle_ps::<0x44>(low[0], low[1]),
            _mm256_shuffle_ps::<0xEE>(low[0], low[1]),
            _mm256_shuffle_ps::<0x44>(high[0], high[1]),
            _mm256_shuffle_ps::<0xEE>(high[0], high[1]),
        ]
    };
    let even = transpose(columns[0], columns[2], columns[4], columns[6]);
    let odd = transpose(columns[1], columns[3], columns[5], columns[7]);
    let mut rows = [_mm256_setzero_ps(); 8];
    for k in 0..4 {
        rows[k] = _mm256_permute2f128_ps::<0x20>(even[k], odd[k]);
        rows[k + 4] = _mm256_permute2f128_ps::<0x31>(even[k], odd[k]);
    }
    rows
}
