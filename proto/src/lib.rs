//! The generated types of the `inference` package: the KServe v2 service and the model config.
//! It knows nothing of what they mean.

#![allow(clippy::large_enum_variant, reason = "prost chooses the layout")]

mod codec;

include!(concat!(env!("OUT_DIR"), "/inference.rs"));

/// Both files as an encoded `FileDescriptorSet`, for reflection and for parsing configs.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));
