//! Turns a list of launches into a graph, which the driver replays with one call.
//!
//! The graph is put together node by node. Capturing a stream would give the same graph, but fails
//! if any other thread of the process, such as one of ONNX Runtime's, synchronises the GPU meanwhile.

use std::ptr;

use despina_tensor::{Device, Result, cuda_call, cuda_driver::sys};

use super::Launch;

/// Launches that run one after another.
pub struct Graph {
    device: Device,
    /// The address of the driver's executable graph.
    handle: usize,
}

impl Graph {
    pub fn new(device: Device, launches: &[Launch]) -> Result<Self> {
        let mut graph = ptr::null_mut();
        let mut executable = ptr::null_mut();
        // SAFETY: the graph is used only between its creation and its destruction, and the executable
        // graph does not depend on it.
        device.enter(|| unsafe {
            cuda_call!(cuGraphCreate(&mut graph, 0))?;
            let result = add_chain(graph, launches)
                .and_then(|()| cuda_call!(cuGraphInstantiateWithFlags(&mut executable, graph, 0)));
            let _ = cuda_call!(cuGraphDestroy(graph));
            result
        })?;
        Ok(Self { device, handle: executable.expose_provenance() })
    }

    pub(super) fn handle(&self) -> sys::CUgraphExec {
        ptr::with_exposed_provenance_mut(self.handle)
    }
}

/// Adds a node for each launch, which depends on the one before it.
///
/// # Safety
/// `graph` must be a graph of the driver's.
unsafe fn add_chain(graph: sys::CUgraph, launches: &[Launch]) -> Result<()> {
    let mut previous: Option<sys::CUgraphNode> = None;
    for launch in launches {
        let mut arguments = launch.arguments();
        let parameters = sys::CUDA_KERNEL_NODE_PARAMS {
            func: launch.handle(),
            gridDimX: launch.grid[0],
            gridDimY: launch.grid[1],
            gridDimZ: launch.grid[2],
            blockDimX: launch.threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: launch.shared_bytes(),
            kernelParams: arguments.as_mut_ptr(),
            extra: ptr::null_mut(),
        };
        let dependency = previous.as_ref().map_or(ptr::null(), ptr::from_ref);
        let count = usize::from(previous.is_some());
        let mut node = ptr::null_mut();
        // SAFETY: the driver copies the argument, whose size `Launch::new` has checked, and only
        // writes `node`.
        unsafe {
            cuda_call!(cuGraphAddKernelNode(&mut node, graph, dependency, count, &parameters))
        }?;
        previous = Some(node);
    }
    Ok(())
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: the handle is ours, and the driver keeps a graph that is running until it ends.
        let _ = self.device.enter(|| unsafe { cuda_call!(cuGraphExecDestroy(self.handle())) });
    }
}
