//! The kernels for matrix products. Each has its own packing, its own form of input, and an id for
//! its numerics.

mod block_header;
mod floats;
mod input_block;
mod integers;
mod prefetch;

use bytemuck::cast_slice_mut;
use despina_models::{
    Quantization,
    files::{BLOCK, WeightFormat},
};

use self::input_block::InputBlock;
use crate::{
    packing::{STRIP, Strip},
    simd::{Isa, Simd, dispatch},
};

/// Runs a tile in a function of its own. The compiler takes far longer over one function that holds
/// the tiles of every height.
macro_rules! apart {
    ($s:ident, $tile:expr) => {
        $s.enable(
            #[inline(always)]
            || $tile,
        )
    };
}
use apart;

/// One row's outputs from one strip.
pub type StripOutputs = [f32; STRIP];

/// The kernel that computes a matrix's products. It is chosen at load, and never by the batch.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum MatmulKernel {
    /// Takes float weights and F32 inputs.
    Floats,
    /// Takes quantised weights, and inputs that are quantised to 8 bits in blocks.
    Integers,
}

impl MatmulKernel {
    /// Returns the kernel for weights that are stored as floats.
    pub fn for_floats(quantization: Option<Quantization>) -> Self {
        if quantization.is_some() { Self::Integers } else { Self::Floats }
    }

    /// Names the kernel's arithmetic, for a model's fingerprint. A kernel that rounds or sums in
    /// another way needs another id.
    pub fn numerics_id(self) -> &'static str {
        match self {
            Self::Floats => "f32-serial-sum",
            Self::Integers => "int8-blocks-of-32",
        }
    }

    /// Returns the format into which weights that are `stored` in some format are packed.
    pub fn packed_format(
        self,
        stored: WeightFormat,
        quantization: Option<Quantization>,
    ) -> WeightFormat {
        match (self, quantization) {
            (Self::Floats, _) if stored.is_float() => stored,
            (Self::Floats, _) => WeightFormat::F32,
            (Self::Integers, _) if !stored.is_float() => stored,
            (Self::Integers, Some(Quantization::Q4_0)) => WeightFormat::Q4_0,
            (Self::Integers, _) => WeightFormat::Q8_0,
        }
    }

    /// Returns the number of elements that one block of input takes. The input of either kernel is
    /// kept in a buffer of `f32`.
    pub fn block_length(self) -> usize {
        match self {
            Self::Floats => BLOCK,
            Self::Integers => size_of::<InputBlock>() / size_of::<f32>(),
        }
    }

    /// Writes whole blocks of `values` to `input`, in the form that the kernel takes.
    pub fn write_input(self, isa: Isa, values: &[f32], input: &mut [f32]) {
        match self {
            Self::Floats => input.copy_from_slice(values),
            Self::Integers => dispatch!(isa, |s| {
                for (values, block) in values.as_chunks().0.iter().zip(cast_slice_mut(input)) {
                    input_block::quantize(s, values, block);
                }
            }),
        }
    }

    /// Does what [`Self::write_input`] does for one block, inside another kernel.
    #[inline(always)]
    pub(super) fn write_block<S: Simd>(self, s: S, values: &[f32; BLOCK], input: &mut [f32]) {
        match self {
            Self::Floats => input.copy_from_slice(values),
            Self::Integers => input_block::quantize(s, values, &mut cast_slice_mut(input)[0]),
        }
    }
}

/// Multiplies `outputs.len()` rows of `input` with a strip, and meanwhile prefetches `next_strip`.
/// The input must be in the form of the kernel that the strip was packed for.
pub fn multiply(
    isa: Isa,
    strip: Strip<'_>,
    input: &[f32],
    outputs: &mut [StripOutputs],
    next_strip: Option<Strip<'_>>,
) {
    if strip.format.is_float() {
        floats::multiply(isa, strip, input, outputs, next_strip);
    } else {
        integers::multiply(isa, strip, input, outputs, next_strip);
    }
}
