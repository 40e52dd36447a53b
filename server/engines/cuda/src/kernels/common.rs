//! The structs of `arithmetic.cuh` and `step.cuh`, which several kernels take.

use despina_models::{encoder::EncoderActivation, spec};

use crate::memory::Address;

/// Stands for a missing index.
pub const NONE: u32 = u32::MAX;

kernel_structs! {
    /// A buffer of F32 with a row for each row of the batch.
    struct Rows {
        values: Address,
        stride: u64,
    }

    /// RMS normalisation. The default leaves values as they are.
    struct Norm {
        weight: Address,
        epsilon: f32,
        size: u32,
    }

    struct Activation {
        kind: u32,
        linear: f32,
        cubic: f32,
        limit: f32,
        up_offset: f32,
    }

    /// One token of a batch.
    struct Row {
        token: u32,
        position: u32,
        token_type: u32,
        slot: u32,
        origin: u32,
        groups: u32,
        uses_long_rope: u32,
    }

    /// One attention layer's part of KV memory.
    struct KvLayer {
        memory: Address,
        tables: Address,
        page_bytes: u64,
        group: u32,
        block_pages: u32,
        page: u32,
        head_bytes: u32,
        pitch: u32,
        first_value: u32,
        is_int8: u32,
        padding: u32,
    }
}

impl Rows {
    pub fn new(values: Address, stride: usize) -> Self {
        Self { values, stride: stride as u64 }
    }

    /// Returns the same rows, from `column` on.
    pub fn starting_at(self, column: usize) -> Self {
        Self { values: self.values.at::<f32>(column), ..self }
    }
}

impl Activation {
    const SILU: Self =
        Self { kind: 0, linear: 1.0, cubic: 0.0, limit: f32::INFINITY, up_offset: 0.0 };
    const TANH_GELU: Self = Self { linear: 1.595_769, cubic: 0.071_354_82, ..Self::SILU };
    const GELU: Self = Self { kind: 1, ..Self::SILU };
    const RELU: Self = Self { kind: 2, ..Self::SILU };
}

impl From<spec::Activation> for Activation {
    fn from(activation: spec::Activation) -> Self {
        match activation {
            spec::Activation::Silu => Self::SILU,
            spec::Activation::Gelu => Self::GELU,
            spec::Activation::TanhGelu => Self::TANH_GELU,
            spec::Activation::ClampedSwiGlu { alpha, limit } => {
                Self { linear: alpha, limit, up_offset: 1.0, ..Self::SILU }
            }
        }
    }
}

impl From<EncoderActivation> for Activation {
    fn from(activation: EncoderActivation) -> Self {
        match activation {
            EncoderActivation::Gelu => Self::GELU,
            EncoderActivation::TanhGelu => Self::TANH_GELU,
            EncoderActivation::Relu => Self::RELU,
        }
    }
}
