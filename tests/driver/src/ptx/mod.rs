//! An interpreter of PTX, after NVIDIA's "Parallel Thread Execution ISA".
//!
//! A module is [parsed](parse), and each instruction is [decoded](decode) once into a closure that
//! acts on all 32 lanes of a [warp]. The [blocks](block) of a launch run one after another. What
//! would be undefined on a GPU is a [`Fault`] here, or gives [`POISON`].

mod address;
mod async_copy;
mod block;
mod collective;
mod decode;
mod float;
mod integer;
mod layout;
mod memory;
mod mma;
mod opcode;
mod parse;
mod races;
mod registers;
#[cfg(test)]
mod tests;
mod vectorised;
mod warp;

use std::sync::Arc;

pub use address::Region;
pub use block::{Launch, Processor};
pub use decode::Kernel;
pub use mma::WrongArithmetic;
pub use races::RaceChecks;

use crate::status::Status;

/// The value of each byte that nothing has written. In any floating-point type it is a NaN.
pub const POISON: u8 = 0xFF;

pub struct Module {
    /// The PTX version times ten, such as 80.
    pub version: u32,
    /// The oldest compute capability that may run the module, times ten.
    pub target: u32,
    pub kernels: Vec<Arc<Kernel>>,
}

impl Module {
    /// Fails with the line and the name of the first thing that the interpreter does not know.
    pub fn load(text: &str) -> Result<Self, String> {
        let source = parse::module(text)?;
        let kernels = source.entries.iter().map(|entry| decode::kernel(entry, &source.variables));
        Ok(Self {
            version: source.version,
            target: source.target,
            kernels: kernels.map(|kernel| kernel.map(Arc::new)).collect::<Result<_, _>>()?,
        })
    }
}

/// Why a kernel was stopped.
#[derive(Debug)]
pub struct Fault {
    pub status: Status,
    pub cause: String,
}

/// The fault is boxed so that an instruction's result fits in a register.
type Outcome<T = ()> = Result<T, Box<Fault>>;

#[cold]
fn fault<T>(status: Status, cause: String) -> Outcome<T> {
    Err(Box::new(Fault { status, cause }))
}
