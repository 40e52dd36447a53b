//! Vectors of 16 lanes on each instruction set, so that a kernel is written once, in safe code.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod grid;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;

use half::{bf16, f16};

#[cfg(target_arch = "aarch64")]
pub(crate) use self::neon::Neon;
#[cfg(target_arch = "x86_64")]
pub(crate) use self::{avx2::Avx2, avx512::Avx512};
pub(crate) use self::{grid::Grid, portable::Portable};

pub(crate) const LANES: usize = 16;

/// A cache line. As a vector, each lane holds four of its bytes.
pub(crate) type Line = [u8; 64];

/// A value of a type that implements this is proof that the CPU has its instructions.
pub(crate) trait Simd: Copy {
    type F: Copy;
    type I: Copy;
    /// Whether 32 vectors fit in registers. Otherwise about 8 do.
    const ROOMY: bool;
    /// Whether [`Self::dot_bytes`] takes 128 off each weight itself.
    const CENTRES_BYTES: bool;

    /// Runs `work`, which must be inlined, with the instructions enabled.
    fn enable<T>(self, work: impl FnOnce() -> T) -> T;
    /// `at` may lie past the end.
    fn prefetch(self, lines: &[Line], at: usize);

    /// Costs no instruction, and has a sum computed by here. The compiler would otherwise load all of
    /// an unrolled loop's operands first, and run out of registers.
    #[inline(always)]
    fn settle(self, a: Self::F) -> Self::F {
        a
    }
    #[inline(always)]
    fn settle_int(self, a: Self::I) -> Self::I {
        a
    }

    fn splat(self, value: f32) -> Self::F;
    fn load(self, from: &[f32; LANES]) -> Self::F;
    fn load_f16(self, from: &[f16; LANES]) -> Self::F;
    fn load_bf16(self, from: &[bf16; LANES]) -> Self::F;
    fn store(self, to: &mut [f32; LANES], a: Self::F);
    fn store_f16(self, to: &mut [f16; LANES], a: Self::F);
    fn add(self, a: Self::F, b: Self::F) -> Self::F;
    fn sub(self, a: Self::F, b: Self::F) -> Self::F;
    fn mul(self, a: Self::F, b: Self::F) -> Self::F;
    fn div(self, a: Self::F, b: Self::F) -> Self::F;
    /// `a * b + c`
    fn fma(self, a: Self::F, b: Self::F, c: Self::F) -> Self::F;
    /// Gives `b` if either is NaN, as does [`Self::min`].
    fn max(self, a: Self::F, b: Self::F) -> Self::F;
    fn min(self, a: Self::F, b: Self::F) -> Self::F;
    /// Adds the upper half to the lower, four times over.
    fn sum_lanes(self, a: Self::F) -> f32;
    fn max_lanes(self, a: Self::F) -> f32;
    /// Moves the low bits of each lane into its exponent.
    fn shift_to_exponent(self, a: Self::F) -> Self::F;

    fn splat_int(self, value: i32) -> Self::I;
    fn load_line(self, from: &Line) -> Self::I;
    fn load_i8(self, from: &[i8; LANES]) -> Self::I;
    /// Each lane must fit.
    fn store_i8(self, to: &mut [i8; LANES], a: Self::I);
    /// To the nearest, and ties to even.
    fn round(self, a: Self::F) -> Self::I;
    fn float(self, a: Self::I) -> Self::F;
    fn shift_right(self, a: Self::I, bits: usize) -> Self::I;
    fn shift_left(self, a: Self::I, bits: usize) -> Self::I;
    fn and(self, a: Self::I, b: Self::I) -> Self::I;
    fn or(self, a: Self::I, b: Self::I) -> Self::I;
    /// Adds to each lane the products of its four unsigned `weights`, each under 128, with the
    /// four signed `inputs`, none of which is -128.
    fn dot_small(self, sum: Self::I, weights: Self::I, inputs: Self::I) -> Self::I;
    /// The same for weights up to 255.
    fn dot_bytes(self, sum: Self::I, weights: Self::I, inputs: Self::I) -> Self::I;
}

/// Defines methods of [`Simd`] whose bodies are intrinsics.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! intrinsics {
    ($(fn $name:ident($($arg:ident: $type:ty),*) $(-> $result:ty)? $body:block)*) => {$(
        #[inline(always)]
        fn $name(self, $($arg: $type),*) $(-> $result)? {
            // SAFETY: `self` proves that the CPU has the instructions. Each pointer comes from a
            // reference to an array of the size that is read or written, at any alignment. A
            // prefetch may have any address.
            unsafe { $body }
        }
    )*};
}
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use intrinsics;

/// An instruction set that this CPU has.
#[derive(Clone, Copy)]
pub struct Isa(pub(crate) Choice);

#[derive(Clone, Copy)]
pub(crate) enum Choice {
    Portable(Portable),
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2),
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512),
    #[cfg(target_arch = "aarch64")]
    Neon(Neon),
}

impl Isa {
    /// From the fastest to the slowest.
    pub fn available() -> impl Iterator<Item = Self> {
        let choices = [
            #[cfg(target_arch = "x86_64")]
            Avx512::detect().map(Choice::Avx512),
            #[cfg(target_arch = "x86_64")]
            Avx2::detect().map(Choice::Avx2),
            #[cfg(target_arch = "aarch64")]
            Neon::detect().map(Choice::Neon),
            Some(Choice::Portable(Portable)),
        ];
        choices.into_iter().flatten().map(Self)
    }

    pub fn best() -> Self {
        Self::available().next().expect("the portable form is always there")
    }

    pub fn name(self) -> &'static str {
        match self.0 {
            Choice::Portable(_) => "portable",
            #[cfg(target_arch = "x86_64")]
            Choice::Avx2(_) => "avx2",
            #[cfg(target_arch = "x86_64")]
            Choice::Avx512(_) => "avx512",
            #[cfg(target_arch = "aarch64")]
            Choice::Neon(_) => "neon",
        }
    }
}

/// Compiles an expression once for each instruction set, and runs the one for `isa`. Whatever it
/// calls with `s` must be `#[inline(always)]`, and must not use `s` inside a closure.
macro_rules! dispatch {
    ($isa:expr, |$s:ident| $body:expr) => {{
        use $crate::simd::{Choice, Simd};
        match $isa.0 {
            Choice::Portable($s) => $s.enable(
                #[inline(always)]
                || $body,
            ),
            #[cfg(target_arch = "x86_64")]
            Choice::Avx2($s) => $s.enable(
                #[inline(always)]
                || $body,
            ),
            #[cfg(target_arch = "x86_64")]
            Choice::Avx512($s) => $s.enable(
                #[inline(always)]
                || $body,
            ),
            #[cfg(target_arch = "aarch64")]
            Choice::Neon($s) => $s.enable(
                #[inline(always)]
                || $body,
            ),
        }
    }};
}
pub(crate) use dispatch;
