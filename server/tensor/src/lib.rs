//! Tensors: their data types, their shapes, and the memory that a tensor's bytes live in.
//!
//! This is the innermost crate, so it also holds the one [`Error`] that all the others use. It
//! knows no model, protocol or runtime.

mod buffer;
mod cuda;
mod data_type;
#[allow(unsafe_code)]
pub mod dlpack;
mod error;
mod shape;
mod shared;
pub mod strings;
mod tensor;

pub use buffer::{Buffer, BufferMut};
/// What [`cuda_call`] is made of, and the types of its arguments.
pub use cuda::driver as cuda_driver;
pub use cuda::{Device, DeviceMemory, HANDLE_BYTES};
pub use data_type::DataType;
pub use error::{Error, ErrorCode, ErrorKind, Quoted, Result};
pub use shape::Shape;
pub use shared::{
    Lease, Memory, Object, OutputAllocator, Region, RegionRegistry, Regions, Segment, Unregistered,
};
pub use tensor::Tensor;
