//! The order in which the matrix kernels read weights, and the conversion of stored rows into it.

mod layout;
mod pack;
mod quantize;

pub use self::{
    layout::{BlockLayout, FLOAT_PLANES, FormatLayout, STRIP, Strides, Strip},
    pack::{pack, unpack},
};
