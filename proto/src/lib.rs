//! The generated types of the KServe v2 service, the model config, the data plane and the cluster's
//! internal protocol. This crate must never know what the messages mean.

#![allow(clippy::large_enum_variant, reason = "prost chooses the layout")]

pub mod codec;

include!(concat!(env!("OUT_DIR"), "/inference.rs"));

/// The `despina.DataPlane` service, through which tensors are taken by reference.
pub mod plane {
    include!(concat!(env!("OUT_DIR"), "/despina.rs"));
}

/// The messages that a cluster's members exchange, and those that carry a call over NATS.
pub mod cluster {
    include!(concat!(env!("OUT_DIR"), "/despina.cluster.rs"));
}

/// The public `.proto` files as an encoded `FileDescriptorSet`, for gRPC reflection and for parsing
/// configs.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));
