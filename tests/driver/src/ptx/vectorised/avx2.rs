//! A closure inherits the processor features of the function that it is written in, so the compiler
//! turns the loops over lanes below into AVX2.

use std::{arch::x86_64::*, mem::transmute};

use super::float_bits;
use crate::ptx::{
    decode::{Action, action},
    integer::{look_up, permute},
    mma::Fragments,
    registers::{LANES, Mask, Register, Registers, Row, each_lane},
};

pub fn is_available() -> bool {
    is_x86_feature_detected!("avx2")
        && is_x86_feature_detected!("fma")
        && is_x86_feature_detected!("f16c")
}

/// A type as which an instruction reads or writes a register.
trait Lane: Copy + Default {
    fn read(registers: &Registers, register: Register) -> [Self; LANES];
    fn write(registers: &mut Registers, register: Register, mask: Mask, values: &[Self; LANES]);
}

macro_rules! lane_types {
    ($($name:ty: $get:ident, $set:ident, $from_bits:expr, $to_bits:expr;)*) => {$(
        impl Lane for $name {
            #[inline(always)]
            fn read(registers: &Registers, register: Register) -> [Self; LANES] {
                let bits = registers.$get(register);
                each_lane(|lane| $from_bits(bits[lane]))
            }

            #[inline(always)]
            fn write(registers: &mut Registers, register: Register, mask: Mask, values: &[Self; LANES]) {
                registers.$set(register, mask, &each_lane(|lane| $to_bits(values[lane])));
            }
        }
    )*};
}

lane_types! {
    u32: row, set_row, u32::from, u32::from;
    i32: row, set_row, u32::cast_signed, i32::cast_unsigned;
    f32: row, set_row, f32::from_bits, float_bits;
    u64: wide, set_wide, u64::from, u64::from;
    i64: wide, set_wide, u64::cast_signed, i64::cast_unsigned;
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
                $(let $source = <$type>::read(&warp.registers, $source);)*
                let mut values = [Default::default(); LANES];
                for (lane, value) in values.iter_mut().enumerate() {
                    $(let $source = $source[lane];)*
                    *value = $value;
                }
                Lane::write(&mut warp.registers, result, mask, &values);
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
        "div.u32" => lanes!(|a: u32, b: u32| a.checked_div(b).unwrap_or(u32::MAX)),
        "rem.u32" => lanes!(|a: u32, b: u32| a.checked_rem(b).unwrap_or(u32::MAX)),
        "div.s32" => lanes!(|a: i32, b: i32| if b == 0 { -1 } else { a.wrapping_div(b) }),
        "rem.s32" => lanes!(|a: i32, b: i32| if b == 0 { -1 } else { a.wrapping_rem(b) }),
        "min.s32" => lanes!(|a: i32, b: i32| a.min(b)),
        "max.s32" => lanes!(|a: i32, b: i32| a.max(b)),
        "min.u32" => lanes!(|a: u32, b: u32| a.min(b)),
        "max.u32" => lanes!(|a: u32, b: u32| a.max(b)),
        "add.s64" | "add.u64" => lanes!(|a: u64, b: u64| a.wrapping_add(b)),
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
        "shl.b64" => lanes!(|a: u64, count: u32| a.unbounded_shl(count)),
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

        // `cvt` may have a register that is wider than its type, which the definition extends.
        "cvt.s64.s32" => lanes!(|a: i32| i64::from(a)),
        "cvt.u64.u32" => lanes!(|a: u32| u64::from(a)),
        _ if result.is_wide => None,
        "cvt.u32.u64" => lanes!(|a: u32| a),
        "cvt.u16.u32" | "cvt.u32.u16" => lanes!(|a: u32| a & 0xFFFF),
        "cvt.rn.f32.s32" => lanes!(|a: i32| a as f32),
        "cvt.rn.f32.u32" => lanes!(|a: u32| a as f32),
        "cvt.f32.f16" => {
            let &[source] = sources else { return None };
            action(move |warp, _, mask| {
                let halves = widen(warp.registers.row(source));
                f32::write(&mut warp.registers, result, mask, &each_lane(|lane| halves[2 * lane]));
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
            // Broadcasts from memory are cheaper than the shuffles that the compiler would choose.
            let a = std::hint::black_box(&a);
            for (k, &b) in b.iter().enumerate() {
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
