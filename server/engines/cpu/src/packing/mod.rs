//! The order in which the matrix kernels read weights, and the conversion of stored rows into it.

mod block_location;
mod expand;
mod layout;
mod pack;

pub use self::{
    expand::ExpandedSuperBlock,
    layout::{BlockLayout, FLOAT_PLANES, FormatLayout, STRIP, Strides, Strip},
    pack::{pack, unpack},
};
