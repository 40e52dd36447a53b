//! Loads kernels from PTX, and describes one launch of a kernel.

use std::{
    collections::BTreeMap,
    ffi::{CString, c_void},
    ptr,
};

use despina_tensor::{Result, cuda_call, cuda_driver::sys};
use parking_lot::Mutex;

use super::Gpu;

/// One of the embedded PTX files.
#[derive(Clone, Copy)]
pub struct Ptx {
    pub name: &'static str,
    pub text: &'static str,
}

/// A kernel that is loaded on one GPU. It takes one argument.
#[derive(Clone, Copy)]
pub struct Function {
    /// The address of the driver's object, which is never unloaded.
    handle: usize,
    argument_bytes: usize,
    /// The dynamic shared memory of each block.
    shared_bytes: u32,
}

/// One launch of a kernel, with its argument.
pub struct Launch {
    pub(super) function: Function,
    pub(super) grid: [u32; 3],
    pub(super) threads: u32,
    argument: Box<[u8]>,
}

impl Function {
    /// Finds a kernel. The driver compiles its module at the first call for each GPU, which takes up
    /// to a second unless the driver's own cache has the result.
    pub fn load(
        gpu: &Gpu,
        ptx: Ptx,
        name: &str,
        argument_bytes: usize,
        shared_bytes: usize,
    ) -> Result<Self> {
        // The driver reads as many bytes as the PTX declares.
        let declaration = format!(" {name}_param_0[{argument_bytes}]");
        assert!(ptx.text.contains(&declaration), "{name} has another argument in its PTX");
        let c_name = CString::new(name).expect("a kernel's name has no NUL");
        let mut handle = ptr::null_mut();
        let limit = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        gpu.device().enter(|| {
            let module = load_module(gpu, ptx)?;
            // SAFETY: the module is loaded, and the driver only reads the name and writes `handle`.
            unsafe { cuda_call!(cuModuleGetFunction(&mut handle, module, c_name.as_ptr())) }?;
            if shared_bytes > 0 {
                // SAFETY: the handle has just come from the driver.
                unsafe { cuda_call!(cuFuncSetAttribute(handle, limit, shared_bytes as i32)) }?;
            }
            Ok(())
        })?;
        let shared_bytes = shared_bytes as u32;
        Ok(Self { handle: handle.expose_provenance(), argument_bytes, shared_bytes })
    }
}

/// Returns a module, which stays loaded for the rest of the process. The GPU's context is current.
fn load_module(gpu: &Gpu, ptx: Ptx) -> Result<sys::CUmodule> {
    static LOADED: Mutex<BTreeMap<(u32, &str), usize>> = Mutex::new(BTreeMap::new());
    let mut loaded = LOADED.lock();
    if let Some(&module) = loaded.get(&(gpu.ordinal(), ptx.name)) {
        return Ok(ptr::with_exposed_provenance_mut(module));
    }
    let text = CString::new(ptx.text).expect("PTX has no NUL");
    let mut module = ptr::null_mut();
    // SAFETY: the driver reads the text up to its NUL, and only writes `module`.
    unsafe { cuda_call!(cuModuleLoadData(&mut module, text.as_ptr().cast())) }.map_err(
        |error| error.context(format_args!("{gpu} cannot load the kernels '{}'", ptx.name)),
    )?;
    loaded.insert((gpu.ordinal(), ptx.name), module.expose_provenance());
    Ok(module)
}

impl Launch {
    pub fn new(function: Function, grid: [usize; 3], threads: usize, argument: &[u8]) -> Self {
        assert_eq!(argument.len(), function.argument_bytes);
        let grid = grid.map(|blocks| blocks as u32);
        Self { function, grid, threads: threads as u32, argument: argument.into() }
    }

    pub(super) fn handle(&self) -> sys::CUfunction {
        ptr::with_exposed_provenance_mut(self.function.handle)
    }

    pub(super) fn shared_bytes(&self) -> u32 {
        self.function.shared_bytes
    }

    /// Returns the list of arguments that the driver takes. It only reads through the pointer.
    pub(super) fn arguments(&self) -> [*mut c_void; 1] {
        [self.argument.as_ptr().cast_mut().cast()]
    }
}
