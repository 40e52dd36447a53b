//! The formats in which files store weights.

use super::BlockScheme;

/// The number of weights in a quantised block, which share a scale.
pub const BLOCK: usize = 32;
/// The number of blocks that share an outer scale in the K formats.
pub const SUPER_BLOCK: usize = 8;

/// Defines [`WeightFormat`] from a table. A line has a format's number in GGUF, and then the number
/// of weights and of bytes in its [`StorageUnit`].
macro_rules! weight_formats {
    ($($(#[$doc:meta])* $name:ident: $gguf_type:expr, $weights:literal, $byte_size:literal;)*) => {
        /// A format of weights, under GGUF's name for it.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[allow(non_camel_case_types)]
        pub enum WeightFormat {
            $($(#[$doc])* $name,)*
        }

        impl WeightFormat {
            pub const ALL: [Self; [$(Self::$name),*].len()] = [$(Self::$name),*];

            /// Returns the number that stands for the format in a GGUF file, if one does.
            pub const fn gguf_type(self) -> Option<u32> {
                match self {
                    $(Self::$name => $gguf_type,)*
                }
            }

            #[inline]
            pub const fn storage_unit(self) -> StorageUnit {
                match self {
                    $(Self::$name => StorageUnit { weights: $weights, byte_size: $byte_size },)*
                }
            }
        }
    };
}

weight_formats! {
    F32: Some(0), 1, 4;
    F16: Some(1), 1, 2;
    BF16: Some(30), 1, 2;
    Q8_0: Some(8), 32, 34;
    Q4_0: Some(2), 32, 18;
    Q4_1: Some(3), 32, 20;
    Q5_0: Some(6), 32, 22;
    Q5_1: Some(7), 32, 24;
    Q2_K: Some(10), 256, 84;
    Q3_K: Some(11), 256, 110;
    Q4_K: Some(12), 256, 144;
    Q5_K: Some(13), 256, 176;
    Q6_K: Some(14), 256, 210;
    IQ1_S: Some(19), 256, 50;
    IQ1_M: Some(29), 256, 56;
    IQ2_XXS: Some(16), 256, 66;
    IQ2_XS: Some(17), 256, 74;
    IQ2_S: Some(22), 256, 82;
    IQ3_XXS: Some(18), 256, 98;
    IQ3_S: Some(21), 256, 110;
    IQ4_NL: Some(20), 32, 18;
    IQ4_XS: Some(23), 256, 136;
    MXFP4: Some(39), 32, 17;
    /// Eight-bit floats from a safetensors file. A unit has 128 of them and then their F32 scale,
    /// and a row's last unit is padded with zeros. GGUF's type of this name has no scales, and is
    /// another format.
    F8_E4M3: None, 128, 132;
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
    /// Returns how the format encodes a block, or `None` for a float format.
    #[inline]
    pub const fn block_scheme(self) -> Option<BlockScheme> {
        BlockScheme::of(self)
    }

    #[inline]
    pub const fn is_float(self) -> bool {
        self.block_scheme().is_none()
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
