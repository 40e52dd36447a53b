//! A stand-in for NVIDIA's driver, for tests on machines with no GPU. It is never shipped, and it
//! is no evidence about a real GPU.
//!
//! [`driver`] has the driver's functions, and [`ptx`] runs kernels by interpreting their text. Where
//! CUDA leaves a choice, both make the one that exposes a caller's mistake. The crate follows
//! NVIDIA's documentation and must know nothing of Despina's kernels, so that it is a second reading
//! of that documentation.

mod driver;
mod ptx;
mod status;
