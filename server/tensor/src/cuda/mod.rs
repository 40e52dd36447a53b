//! Access to the memory of NVIDIA GPUs, through a driver that is found at run time and may be
//! absent.

#[allow(unsafe_code)]
pub mod driver;
#[allow(unsafe_code)]
mod memory;

pub use self::{
    driver::Device,
    memory::{DeviceMemory, HANDLE_BYTES},
};
