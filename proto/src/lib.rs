//! The generated types of the KServe v2 service, the model config and the data plane. This crate
//! knows nothing of what they mean.

#![allow(clippy::large_enum_variant, reason = "prost chooses the layout")]

pub mod codec;

include!(concat!(env!("OUT_DIR"), "/inference.rs"));

/// The `despina` package.
pub mod plane {
    include!(concat!(env!("OUT_DIR"), "/despina.rs"));
}

pub mod cluster {
    include!(concat!(env!("OUT_DIR"), "/despina.cluster.rs"));
}

/// The public files as an encoded `FileDescriptorSet`, for reflection and for parsing configs.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));
