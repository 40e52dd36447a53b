//! Vectors of 16 lanes on each instruction set, so that a kernel is written once, in safe code.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;
mod strided_rows;

use half::{bf16, f16};

#[cfg(target_arch = "aarch64")]
pub(crate) use self::neon::Neon;
#[cfg(target_arch = "x86_64")]
pub(crate) use self::{avx2::Avx2, avx512::Avx512};
pub(crate) use self::{portable::Portable, strided_rows::StridedRows};

/// The number of 32-bit lanes in a vector, on every instruction set.
pub(crate) const LANES: usize = 16;

/// The bytes of one cache line. When it is loaded as a vector, each lane holds four of them.
pub(crate) type CacheLine = [u8; 64];

/// The operations of one instruction set. A value of the implementing type is proof that the CPU
/// has those instructions, so the methods are safe to call.
pub(crate) trait Simd: Copy {
    /// A vector of `f32`.
    type F: Copy;
    /// A vector of `i32`.
    type I: Copy;
    /// Whether 32 vectors fit in registers. If not, about 8 do.
    const HAS_32_REGISTERS: bool;
    /// Whether the operations are plain loops. Tall tiles of those gain little, and take long to
    /// compile.
    const IS_PORTABLE: bool = false;
    /// Whether [`Self::dot_bytes`] itself subtracts the zero point of 128 from each weight.
    const DOT_BYTES_SUBTRACTS_128: bool;

    /// Runs `work`, which must be inlined, with the instructions enabled.
    fn enable<T>(self, work: impl FnOnce() -> T) -> T;
    /// Asks for a line to be brought into the cache. `index` may lie past the end of `lines`.
    fn prefetch(self, lines: &[CacheLine], index: usize);

    /// Returns whether the CPU reads many streams faster by itself than with prefetches just ahead.
    #[inline(always)]
    fn follows_streams(self) -> bool {
        false
    }

    /// An optimisation barrier, which costs no instruction: the compiler must finish this sum
    /// before it starts the next. It would otherwise load all of an unrolled loop's operands first,
    /// and run out of registers.
    #[inline(always)]
    fn barrier(self, a: Self::F) -> Self::F {
        a
    }
    /// Does for integers what [`Self::barrier`] does for floats.
    #[inline(always)]
    fn barrier_int(self, a: Self::I) -> Self::I {
        a
    }

    fn splat(self, value: f32) -> Self::F;
    fn load(self, from: &[f32; LANES]) -> Self::F;
    fn load_f16(self, from: &[f16; LANES]) -> Self::F;
    fn load_bf16(self, from: &[bf16; LANES]) -> Self::F;
    /// Loads 8-bit floats in the format E4M3, and gives each value divided by 256, as an F16 with
    /// the same bits of exponent and fraction has it. None of them may be NaN.
    fn load_e4m3(self, from: &[u8; LANES]) -> Self::F;
    fn store(self, to: &mut [f32; LANES], a: Self::F);
    fn store_f16(self, to: &mut [f16; LANES], a: Self::F);
    fn add(self, a: Self::F, b: Self::F) -> Self::F;
    fn sub(self, a: Self::F, b: Self::F) -> Self::F;
    fn mul(self, a: Self::F, b: Self::F) -> Self::F;
    fn div(self, a: Self::F, b: Self::F) -> Self::F;
    /// Returns `a * b + c`.
    fn fma(self, a: Self::F, b: Self::F, c: Self::F) -> Self::F;
    /// Returns the larger of each pair of lanes, or `b` if either is NaN. So does [`Self::min`].
    fn max(self, a: Self::F, b: Self::F) -> Self::F;
    fn min(self, a: Self::F, b: Self::F) -> Self::F;
    /// Sums the lanes in a fixed order: it adds the upper half to the lower, four times over.
    fn sum_lanes(self, a: Self::F) -> f32;
    fn max_lanes(self, a: Self::F) -> f32;
    /// Moves the low bits of each lane into its exponent.
    fn shift_to_exponent(self, a: Self::F) -> Self::F;

    fn splat_int(self, value: i32) -> Self::I;
    fn load_line(self, from: &CacheLine) -> Self::I;
    fn load_i8(self, from: &[i8; LANES]) -> Self::I;
    /// Narrows each lane to a byte, in which it must fit.
    fn store_i8(self, to: &mut [i8; LANES], a: Self::I);
    /// Rounds each lane to the nearest integer, with ties to even.
    fn round(self, a: Self::F) -> Self::I;
    fn to_float(self, a: Self::I) -> Self::F;
    /// Takes the bits of each lane for those of a float.
    fn as_float(self, a: Self::I) -> Self::F;
    fn shift_right(self, a: Self::I, bits: usize) -> Self::I;
    fn shift_left(self, a: Self::I, bits: usize) -> Self::I;
    fn and(self, a: Self::I, b: Self::I) -> Self::I;
    fn or(self, a: Self::I, b: Self::I) -> Self::I;
    /// Replaces each byte of `indices`, which must be under 16, with that entry of `table`.
    fn look_up(self, table: &[u8; 16], indices: Self::I) -> Self::I;
    /// Adds to each lane the products of its four unsigned `weights`, each under 128, with the
    /// four signed `inputs`, none of which is -128.
    fn dot_small(self, sum: Self::I, weights: Self::I, inputs: Self::I) -> Self::I;
    /// Does what [`Self::dot_small`] does, for weights up to 255.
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
pub struct Isa(pub(crate) IsaKind);

/// Holds the proof that the CPU has an instruction set, for [`dispatch`] to match on.
#[derive(Clone, Copy)]
pub(crate) enum IsaKind {
    Portable(Portable),
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2),
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512),
    #[cfg(target_arch = "aarch64")]
    Neon(Neon),
}

impl Isa {
    /// Returns the instruction sets that this CPU has, from the fastest to the slowest.
    pub fn available() -> impl Iterator<Item = Self> {
        let detected = [
            #[cfg(target_arch = "x86_64")]
            Avx512::detect().map(IsaKind::Avx512),
            #[cfg(target_arch = "x86_64")]
            Avx2::detect().map(IsaKind::Avx2),
            #[cfg(target_arch = "aarch64")]
            Neon::detect().map(IsaKind::Neon),
            Some(IsaKind::Portable(Portable)),
        ];
        detected.into_iter().flatten().map(Self)
    }

    pub fn best() -> Self {
        Self::available().next().expect("every CPU has the portable kernels")
    }

    /// Returns the name by which `--kernels` chooses this instruction set.
    pub fn name(self) -> &'static str {
        match self.0 {
            IsaKind::Portable(_) => "portable",
            #[cfg(target_arch = "x86_64")]
            IsaKind::Avx2(_) => "avx2",
            #[cfg(target_arch = "x86_64")]
            IsaKind::Avx512(_) => "avx512",
            #[cfg(target_arch = "aarch64")]
            IsaKind::Neon(_) => "neon",
        }
    }
}

/// Compiles an expression once for each instruction set, and runs the one for `isa`.
///
/// Whatever the expression calls with `s` must be `#[inline(always)]`, and must not use `s` inside
/// a closure. Code that is not inlined is compiled without the instruction set, and is far slower.
macro_rules! dispatch {
    ($isa:expr, |$s:ident| $body:expr) => {{
        use $crate::simd::{IsaKind, Simd};
        match $isa.0 {
            IsaKind::Portable($s) => $s.enable(
                #[inline(always)]
                || $body,
            ),
            #[cfg(target_arch = "x86_64")]
            IsaKind::Avx2($s) => $s.enable(
                #[inline(always)]
                || $body,
            ),
            #[cfg(target_arch = "x86_64")]
            IsaKind::Avx512($s) => $s.enable(
                #[inline(always)]
                || $body,
            ),
            #[cfg(target_arch = "aarch64")]
            IsaKind::Neon($s) => $s.enable(
                #[inline(always)]
                || $body,
            ),
        }
    }};
}
pub(crate) use dispatch;
