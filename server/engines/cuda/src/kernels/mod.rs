//! The kernels as the host sees them. Each file here matches the source file of its name, which
//! explains the fields of the arguments.

/// Defines structs that kernels read, with the layout that C gives them. None may need padding.
macro_rules! kernel_structs {
    ($($(#[$doc:meta])* struct $name:ident { $($field:ident: $type:ty,)* })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Default, bytemuck::Pod, bytemuck::Zeroable)]
        #[repr(C)]
        pub struct $name {
            $(pub $field: $type,)*
        }
    )*};
}

/// Embeds one of the PTX files.
macro_rules! ptx {
    ($name:literal) => {
        $crate::driver::Ptx {
            name: $name,
            text: include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/ptx/", $name, ".ptx")),
        }
    };
}

pub mod attention;
mod common;
pub mod draw;
pub mod experts;
pub mod heads;
pub mod matmul;
pub mod recurrent;
pub mod rows;

use std::marker::PhantomData;

use bytemuck::{Pod, bytes_of};
use despina_models::Quantization;
use despina_tensor::{Error, Result};

pub use self::common::{Activation, KvLayer, NONE, Norm, Row, Rows};
use crate::driver::{Function, Gpu, Launch, Ptx};

/// Names the kernels' arithmetic and the layout of KV pages in a model's fingerprint. Change it with
/// any bit of a result or of a page.
const NUMERICS_ID: &str = "cuda-1";

/// A kernel whose argument is an `A`.
pub struct Kernel<A> {
    function: Function,
    argument: PhantomData<A>,
}

/// The kernels that do not depend on a weight format, loaded on one GPU.
pub struct Kernels {
    pub gpu: Gpu,
    attention: attention::AttentionKernels,
    draw: draw::DrawKernels,
    experts: experts::ExpertKernels,
    heads: heads::HeadKernels,
    recurrent: recurrent::RecurrentKernels,
    rows: rows::RowKernels,
}

/// Collects the launches of a forward pass. Each of the other files adds the methods for its kernels.
pub struct Recorder<'a> {
    kernels: &'a Kernels,
    pub launches: Vec<Launch>,
}

impl<A: Pod> Kernel<A> {
    fn load(gpu: &Gpu, ptx: Ptx, name: &str) -> Result<Self> {
        Self::with_shared_memory(gpu, ptx, name, 0)
    }

    fn with_shared_memory(gpu: &Gpu, ptx: Ptx, name: &str, shared_bytes: usize) -> Result<Self> {
        let function = Function::load(gpu, ptx, name, size_of::<A>(), shared_bytes)?;
        Ok(Self { function, argument: PhantomData })
    }
}

impl Kernels {
    pub fn load(gpu: &Gpu) -> Result<Self> {
        Ok(Self {
            gpu: gpu.clone(),
            attention: attention::AttentionKernels::load(gpu)?,
            draw: draw::DrawKernels::load(gpu)?,
            experts: experts::ExpertKernels::load(gpu)?,
            heads: heads::HeadKernels::load(gpu)?,
            recurrent: recurrent::RecurrentKernels::load(gpu)?,
            rows: rows::RowKernels::load(gpu)?,
        })
    }

    pub fn recorder(&self) -> Recorder<'_> {
        Recorder { kernels: self, launches: Vec::new() }
    }
}

impl Recorder<'_> {
    fn launch<A: Pod>(&mut self, kernel: &Kernel<A>, grid: [usize; 3], threads: usize, args: A) {
        self.launches.push(Launch::new(kernel.function, grid, threads, bytes_of(&args)));
    }
}

/// Names all that this engine adds to a model's arithmetic on a GPU.
pub fn numerics_id(gpu: &Gpu, quantization: Option<Quantization>) -> String {
    let quantization = quantization.map_or("none", Quantization::name);
    format!("{NUMERICS_ID} {} {quantization}", gpu.architecture())
}

/// Refuses a model in which `what` is larger than a kernel can take.
pub fn within_limit(what: &str, size: usize, limit: usize) -> Result<()> {
    if size <= limit {
        return Ok(());
    }
    Err(Error::unsupported(format!(
        "{what} has a size of {size}, and the CUDA engine takes at most {limit}"
    )))
}

/// Returns the size of a block that works on one row of `size` values. It decides the order of the
/// row's sums, so it must depend on nothing else.
fn threads_for_row(size: usize) -> usize {
    size.div_ceil(4).next_multiple_of(32).min(1024)
}
