//! The data plane: data types, shapes, and the memory that a tensor's bytes live in.
//!
//! This is the innermost crate, so it also holds the one [`Error`] that all the others use. It
//! knows no model, protocol or runtime.

mod buffer;
mod data_type;
mod error;
mod shape;
mod shared;
pub mod strings;
mod tensor;

pub use buffer::{Buffer, BufferMut};
pub use data_type::DataType;
pub use error::{Error, ErrorKind, Quoted, Result};
pub use shape::Shape;
pub use shared::{Lease, Region, Regions, Unregistered};
pub use tensor::Tensor;
