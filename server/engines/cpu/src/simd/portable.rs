//! The vector operations in plain Rust, for any CPU. They define what the other instruction sets
//! must compute.

use std::array::from_fn;

use half::{bf16, f16, slice::HalfFloatSliceExt};

use super::{CacheLine, LANES, Simd};

#[derive(Clone, Copy)]
pub(crate) struct Portable;

type F = [f32; LANES];
type I = [i32; LANES];

/// Defines methods that treat each lane alike.
macro_rules! lanewise {
    ($i:ident; $(fn $name:ident($($arg:ident: $type:ty),*) -> $result:ty { $lane:expr })*) => {$(
        #[inline]
        fn $name(self, $($arg: $type),*) -> $result {
            from_fn(|$i| $lane)
        }
    )*};
}

impl Simd for Portable {
    type F = F;
    type I = I;
    const HAS_32_REGISTERS: bool = false;
    const IS_PORTABLE: bool = true;
    const DOT_BYTES_SUBTRACTS_128: bool = false;

    #[inline(never)]
    fn enable<T>(self, work: impl FnOnce() -> T) -> T {
        work()
    }

    fn prefetch(self, _: &[CacheLine], _: usize) {}

    lanewise! { i;
        fn load(from: &F) -> F { from[i] }
        fn load_bf16(from: &[bf16; LANES]) -> F {
            f32::from_bits(u32::from(from[i].to_bits()) << 16)
        }
        fn add(a: F, b: F) -> F { a[i] + b[i] }
        fn sub(a: F, b: F) -> F { a[i] - b[i] }
        fn mul(a: F, b: F) -> F { a[i] * b[i] }
        fn div(a: F, b: F) -> F { a[i] / b[i] }
        fn fma(a: F, b: F, c: F) -> F {
            // Without the instruction, `mul_add` is a slow call.
            if cfg!(any(target_arch = "aarch64", target_feature = "fma")) {
                a[i].mul_add(b[i], c[i])
            } else {
                a[i] * b[i] + c[i]
            }
        }
        fn max(a: F, b: F) -> F { larger(a[i], b[i]) }
        fn min(a: F, b: F) -> F { if a[i] < b[i] { a[i] } else { b[i] } }
        fn shift_to_exponent(a: F) -> F { f32::from_bits(a[i].to_bits() << 23) }

        fn load_line(from: &CacheLine) -> I { i32::from_le_bytes(from.as_chunks().0[i]) }
        fn load_i8(from: &[i8; LANES]) -> I { from[i].into() }
        fn round(a: F) -> I { a[i].round_ties_even() as i32 }
        fn to_float(a: I) -> F { a[i] as f32 }
        fn as_float(a: I) -> F { f32::from_bits(a[i] as u32) }
        fn shift_right(a: I, bits: usize) -> I { (a[i] as u32 >> bits) as i32 }
        fn shift_left(a: I, bits: usize) -> I { a[i] << bits }
        fn and(a: I, b: I) -> I { a[i] & b[i] }
        fn or(a: I, b: I) -> I { a[i] | b[i] }
        fn dot_small(sum: I, weights: I, inputs: I) -> I {
            sum[i].wrapping_add(dot(weights[i], inputs[i]))
        }
        fn dot_bytes(sum: I, weights: I, inputs: I) -> I {
            sum[i].wrapping_add(dot(weights[i], inputs[i]))
        }
    }

    fn splat(self, value: f32) -> F {
        [value; LANES]
    }

    fn splat_int(self, value: i32) -> I {
        [value; LANES]
    }

    fn load_f16(self, from: &[f16; LANES]) -> F {
        let mut to = [0.0; LANES];
        from.convert_to_f32_slice(&mut to);
        to
    }

    fn load_e4m3(self, from: &[u8; LANES]) -> F {
        let widen = |byte: u8| u16::from(byte & 0x80) << 8 | u16::from(byte & 0x7f) << 7;
        self.load_f16(&from.map(|byte| f16::from_bits(widen(byte))))
    }

    // Sixty-four lookups gain nothing from being inlined, and would be slow to compile.
    #[inline(never)]
    fn look_up(self, table: &[u8; 16], indices: I) -> I {
        indices.map(|lane| {
            let entry = |shift: i32| i32::from(table[(lane >> shift & 15) as usize]) << shift;
            entry(0) | entry(8) | entry(16) | entry(24)
        })
    }

    fn store(self, to: &mut F, a: F) {
        *to = a;
    }

    fn store_f16(self, to: &mut [f16; LANES], a: F) {
        to.convert_from_f32_slice(&a);
    }

    fn store_i8(self, to: &mut [i8; LANES], a: I) {
        *to = a.map(|lane| lane as i8);
    }

    fn sum_lanes(self, a: F) -> f32 {
        fold_halves(a, |a, b| a + b)
    }

    fn max_lanes(self, a: F) -> f32 {
        fold_halves(a, larger)
    }
}

#[inline]
fn larger(a: f32, b: f32) -> f32 {
    if a > b { a } else { b }
}

/// Returns the sum of the products of four unsigned bytes with four signed bytes.
#[inline]
fn dot(unsigned: i32, signed: i32) -> i32 {
    let product = |byte: i32| (unsigned >> (8 * byte) & 0xff) * (signed << (24 - 8 * byte) >> 24);
    product(0) + product(1) + product(2) + product(3)
}

/// Joins the upper half of the lanes to the lower until one is left, as the other instruction sets
/// do.
#[inline]
fn fold_halves(mut a: F, join: impl Fn(f32, f32) -> f32) -> f32 {
    for half in [8, 4, 2, 1] {
        for i in 0..half {
            a[i] = join(a[i], a[i + half]);
        }
    }
    a[0]
}
