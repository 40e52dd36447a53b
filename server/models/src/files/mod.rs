//! The two kinds of weight file, safetensors and GGUF, and the formats of the weights in them.
//!
//! Files are read and not mapped, so one that shrinks gives an error and not a signal.

mod blocks;
mod format;
mod gguf;
mod gguf_parts;
mod metadata;
pub(crate) mod safetensors;
mod scaled;
pub(crate) mod stored_quantization;
mod stored_tensor;
mod tensors;
mod weight_file;

pub(crate) use self::gguf::GgufHeader;
pub use self::{
    blocks::{BlockScheme, QuantBlock, Scaling, dequantize_row, quantize},
    format::{BLOCK, Quantization, SUPER_BLOCK, StorageUnit, WeightFormat},
    gguf_parts::gguf_part_names,
    metadata::{Metadata, is_falsy},
    safetensors::shard_names,
    stored_quantization::StoredQuantization,
    stored_tensor::StoredTensor,
    tensors::Tensors,
};
