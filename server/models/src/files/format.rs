//! The formats in which files store weights.

/// The number of weights in a quantised block, which share a scale.
pub const BLOCK: usize = 32;
/// The number of blocks that share an outer scale in the K formats.
pub const SUPER_BLOCK: usize = 8;

/// A format of weights, under GGUF's name for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(non_camel_case_types)]
pub enum WeightFormat {
    F32,
    F16,
    BF16,
    Q8_0,
    Q4_0,
    Q4_1,
    Q5_0,
    Q5_1,
    Q4_K,
    Q5_K,
    Q6_K,
}

/// How a quantised format encodes a block. A weight is `scale * (value - zero_point) - minimum`.
#[derive(Clone, Copy)]
pub struct BlockScheme {
    /// The number of bits in each value.
    pub bits: usize,
    /// Whether a block has a minimum. If it has, its zero point is 0.
    pub has_minimum: bool,
    /// Whether the F16 scale and minimum belong to a super-block, and each block multiplies them by
    /// two small integers of its own. With no minimum, those are the scales of the block's halves.
    pub has_super_blocks: bool,
}

/// The smallest run of weights that a file stores together.
#[derive(Clone, Copy)]
pub struct StorageUnit {
    pub weights: usize,
    pub byte_size: usize,
}

/// A format that float weights can be converted to as they load.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Quantization {
    Q8_0,
    Q4_0,
}

impl WeightFormat {
    pub const ALL: [Self; 11] = [
        Self::F32,
        Self::F16,
        Self::BF16,
        Self::Q8_0,
        Self::Q4_0,
        Self::Q4_1,
        Self::Q5_0,
        Self::Q5_1,
        Self::Q4_K,
        Self::Q5_K,
        Self::Q6_K,
    ];

    /// Returns the number that stands for the format in a GGUF file.
    pub const fn gguf_type(self) -> u32 {
        match self {
            Self::F32 => 0,
            Self::F16 => 1,
            Self::BF16 => 30,
            Self::Q8_0 => 8,
            Self::Q4_0 => 2,
            Self::Q4_1 => 3,
            Self::Q5_0 => 6,
            Self::Q5_1 => 7,
            Self::Q4_K => 12,
            Self::Q5_K => 13,
            Self::Q6_K => 14,
        }
    }

    /// Returns how the format encodes a block, or `None` for a float format.
    #[inline]
    pub const fn block_scheme(self) -> Option<BlockScheme> {
        let bits = match self {
            Self::F32 | Self::F16 | Self::BF16 => return None,
            Self::Q4_0 | Self::Q4_1 | Self::Q4_K => 4,
            Self::Q5_0 | Self::Q5_1 | Self::Q5_K => 5,
            Self::Q6_K => 6,
            Self::Q8_0 => 8,
        };
        Some(BlockScheme {
            bits,
            has_minimum: matches!(self, Self::Q4_1 | Self::Q5_1 | Self::Q4_K | Self::Q5_K),
            has_super_blocks: matches!(self, Self::Q4_K | Self::Q5_K | Self::Q6_K),
        })
    }

    #[inline]
    pub const fn is_float(self) -> bool {
        self.block_scheme().is_none()
    }

    #[inline]
    pub const fn storage_unit(self) -> StorageUnit {
        let (weights, byte_size) = match self {
            Self::F32 => (1, 4),
            Self::F16 | Self::BF16 => (1, 2),
            Self::Q8_0 => (32, 34),
            Self::Q4_0 => (32, 18),
            Self::Q4_1 => (32, 20),
            Self::Q5_0 => (32, 22),
            Self::Q5_1 => (32, 24),
            Self::Q4_K => (256, 144),
            Self::Q5_K => (256, 176),
            Self::Q6_K => (256, 210),
        };
        StorageUnit { weights, byte_size }
    }
}

impl BlockScheme {
    /// Returns the stored value that stands for a weight of zero, before any minimum.
    #[inline]
    pub const fn zero_point(self) -> u8 {
        if self.has_minimum { 0 } else { 1 << (self.bits - 1) }
    }
}

impl Quantization {
    /// Parses the value of the `quantize` setting. An error lists the values that it takes.
    pub fn parse(name: &str) -> Result<Option<Self>, &'static str> {
        match name.to_lowercase().as_str() {
            "none" => Ok(None),
            "q8_0" => Ok(Some(Self::Q8_0)),
            "q4_0" => Ok(Some(Self::Q4_0)),
            _ => Err("q8_0, q4_0 or none"),
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Q8_0 => "q8_0",
            Self::Q4_0 => "q4_0",
        }
    }

    pub fn bits(self) -> usize {
        match self {
            Self::Q8_0 => 8,
            Self::Q4_0 => 4,
        }
    }
}
