//! The types of a tensor's elements, with their names in the KServe v2 protocol.

use std::{fmt, str::FromStr};

use crate::{Error, Quoted, Result};

/// The type of a tensor's elements. `Display` and `FromStr` use the protocol's names, such as
/// `FP32`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DataType {
    /// A boolean in one byte, which is 0 or 1.
    Bool,
    /// An unsigned integer of 8 bits.
    Uint8,
    /// An unsigned integer of 16 bits.
    Uint16,
    /// An unsigned integer of 32 bits.
    Uint32,
    /// An unsigned integer of 64 bits.
    Uint64,
    /// A signed integer of 8 bits.
    Int8,
    /// A signed integer of 16 bits.
    Int16,
    /// A signed integer of 32 bits.
    Int32,
    /// A signed integer of 64 bits.
    Int64,
    /// An IEEE 754 half-precision float.
    Fp16,
    /// A bfloat16, which is the upper half of a single-precision float.
    Bf16,
    /// An IEEE 754 single-precision float.
    Fp32,
    /// An IEEE 754 double-precision float.
    Fp64,
    /// A byte string of any length. In raw data, each element follows its length, which is a
    /// little-endian `u32`.
    Bytes,
}

impl DataType {
    /// Every data type. The most common come first, since parsing a name searches this list.
    pub const ALL: [Self; 14] = {
        use DataType::*;
        [
            Fp32, Int64, Int32, Bytes, Bool, Uint8, Uint16, Uint32, Uint64, Int8, Int16, Fp16,
            Bf16, Fp64,
        ]
    };

    /// Returns the type's name in the protocol.
    pub fn name(self) -> &'static str {
        match self {
            Self::Bool => "BOOL",
            Self::Uint8 => "UINT8",
            Self::Uint16 => "UINT16",
            Self::Uint32 => "UINT32",
            Self::Uint64 => "UINT64",
            Self::Int8 => "INT8",
            Self::Int16 => "INT16",
            Self::Int32 => "INT32",
            Self::Int64 => "INT64",
            Self::Fp16 => "FP16",
            Self::Bf16 => "BF16",
            Self::Fp32 => "FP32",
            Self::Fp64 => "FP64",
            Self::Bytes => "BYTES",
        }
    }

    /// Returns the size of one element in bytes, which is also its alignment. Returns `None` for
    /// BYTES, whose elements vary in size.
    pub fn byte_size(self) -> Option<usize> {
        match self {
            Self::Bool | Self::Uint8 | Self::Int8 => Some(1),
            Self::Uint16 | Self::Int16 | Self::Fp16 | Self::Bf16 => Some(2),
            Self::Uint32 | Self::Int32 | Self::Fp32 => Some(4),
            Self::Uint64 | Self::Int64 | Self::Fp64 => Some(8),
            Self::Bytes => None,
        }
    }
}

impl FromStr for DataType {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Self::ALL.into_iter().find(|known| known.name() == name).ok_or_else(|| {
            let names = Self::ALL.map(Self::name).join(", ");
            Error::invalid(format!("unknown datatype {}; use one of {names}", Quoted(name)))
        })
    }
}

impl fmt::Display for DataType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
