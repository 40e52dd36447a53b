//! Loading modules, and launching their kernels.

use std::{
    ffi::{CStr, c_char},
    fs,
    sync::Arc,
};

use super::{
    Context, Driver, Handle, Out, Result, give, settings::Settings, streams::Work, with_context,
};
use crate::{
    ptx::{Kernel, Launch, Module},
    status::Status,
};

pub const MAX_THREADS: u32 = 1024;
/// What a block may use without opting in to more.
pub const DEFAULT_SHARED_BYTES: usize = 48 << 10;
const MAX_GRID: [u32; 3] = [i32::MAX as u32, 65535, 65535];
const MAX_BLOCK: [u32; 3] = [1024, 1024, 64];
const MAX_PARAMETER_BYTES: usize = 4096;

pub struct Function {
    kernel: Arc<Kernel>,
    max_dynamic_shared_bytes: usize,
}

impl Context {
    fn function(&mut self, function: Handle) -> Result<&mut Function> {
        let unknown =
            || Status::InvalidHandle.because("no module in the current context has that function");
        self.functions.get_mut(&function).ok_or_else(unknown)
    }
}

impl Driver {
    pub fn run_kernel(&mut self, device: usize, function: Handle, launch: &Launch) -> Result {
        let kernel = &self.contexts[device].function(function)?.kernel;
        let failing_device = self.settings.switch("fail-launches");
        if failing_device.is_some_and(|text| text.trim().parse().unwrap_or(device) == device) {
            return Err(Status::IllegalAddress
                .because(format!("kernel {} fails, as the test asked", kernel.name)));
        }
        self.settings.count(format_args!("kernel:{}", kernel.name), 1);
        self.settings.count(format_args!("device:{device}"), 1);
        let result = self.processor.run(kernel, launch, self.memory.regions(device));
        result.map_err(|fault| fault.status.because(fault.cause))
    }
}

/// Returns the text of `NAME.replacement` in the test's folder, if `NAME.original` there holds `text`.
fn replacement(settings: &Settings, text: &str) -> Option<String> {
    let mut paths = fs::read_dir(&settings.folder).ok()?.flatten().map(|file| file.path());
    let original = paths.find(|path| {
        path.extension().is_some_and(|extension| extension == "original")
            && fs::read_to_string(path).is_ok_and(|original| original == text)
    })?;
    fs::read_to_string(original.with_extension("replacement")).ok()
}

fn check_module(module: &Module, cuda: u32, capability: u32) -> Result {
    // CUDA 12.n reads PTX up to version 8.n, and likewise for the releases before and after it.
    if module.version + 40 > cuda / 1000 * 10 + cuda % 1000 / 10 {
        return Err(Status::UnsupportedPtxVersion);
    }
    if module.target > capability {
        return Err(Status::InvalidPtx
            .because(format!("sm_{capability} cannot run a module for sm_{}", module.target)));
    }
    for kernel in &module.kernels {
        let parameter_bytes = kernel.storage.parameter_bytes();
        if kernel.storage.static_shared_bytes > DEFAULT_SHARED_BYTES
            || parameter_bytes > MAX_PARAMETER_BYTES
        {
            let cause = format!(
                "kernel {} has too much static shared memory, or too large parameters",
                kernel.name
            );
            return Err(Status::InvalidPtx.because(cause));
        }
    }
    Ok(())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuModuleLoadData(module: Out<Handle>, image: *const c_char) -> u32 {
    with_context(|driver, device| {
        // SAFETY: PTX is passed with a NUL at its end.
        let text = unsafe { CStr::from_ptr(image) }.to_str().map_err(|_| Status::InvalidPtx)?;
        let replacement = replacement(&driver.settings, text);
        let loaded = Module::load(replacement.as_deref().unwrap_or(text));
        let loaded = loaded
            .map_err(|cause| Status::InvalidPtx.because(format!("cannot load PTX: {cause}")))?;
        check_module(
            &loaded,
            driver.settings.driver_version,
            driver.settings.devices[device].capability,
        )?;
        let mut functions = Vec::new();
        for kernel in loaded.kernels {
            let handle = driver.new_handle();
            let max_dynamic_shared_bytes =
                DEFAULT_SHARED_BYTES - kernel.storage.static_shared_bytes;
            driver.contexts[device]
                .functions
                .insert(handle, Function { kernel, max_dynamic_shared_bytes });
            functions.push(handle);
        }
        let handle = driver.new_handle();
        driver.contexts[device].modules.insert(handle, functions);
        driver.settings.count(if replacement.is_some() { "replaced_module" } else { "module" }, 1);
        give(module, handle)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuModuleUnload(module: Handle) -> u32 {
    with_context(|driver, device| {
        driver.finish_all_work(device)?;
        let context = &mut driver.contexts[device];
        for function in context.modules.remove(&module).ok_or(Status::InvalidHandle)? {
            context.functions.remove(&function);
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuModuleGetFunction(
    function: Out<Handle>,
    module: Handle,
    name: *const c_char,
) -> u32 {
    with_context(|driver, device| {
        // SAFETY: the name is a C string.
        let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
        let context = &driver.contexts[device];
        let mut functions = context.modules.get(&module).ok_or(Status::InvalidHandle)?.iter();
        let found = functions.find(|handle| context.functions[handle].kernel.name == name);
        give(
            function,
            *found.ok_or_else(|| {
                Status::NotFound.because(format!("the module has no kernel {name}"))
            })?,
        )
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuFuncSetAttribute(function: Handle, attribute: u32, value: i32) -> u32 {
    const MAX_DYNAMIC_SHARED_SIZE_BYTES: u32 = 8;
    const PREFERRED_SHARED_MEMORY_CARVEOUT: u32 = 9;
    with_context(|driver, device| {
        let function = driver.contexts[device].function(function)?;
        let room = driver.settings.devices[device]
            .shared_bytes
            .saturating_sub(function.kernel.storage.static_shared_bytes);
        match attribute {
            MAX_DYNAMIC_SHARED_SIZE_BYTES if value as usize <= room => {
                function.max_dynamic_shared_bytes = value as usize
            }
            MAX_DYNAMIC_SHARED_SIZE_BYTES => {
                let name = &function.kernel.name;
                let cause = format!(
                    "kernel {name} has room for {room} bytes of dynamic shared memory, not {value}"
                );
                return Err(Status::InvalidValue.because(cause));
            }
            PREFERRED_SHARED_MEMORY_CARVEOUT if (-1..=100).contains(&value) => {}
            _ => return Err(Status::InvalidValue),
        }
        Ok(())
    })
}

impl Function {
    fn check(&self, launch: &Launch) -> Result {
        let Launch { grid, block, dynamic_shared_bytes, .. } = *launch;
        let is_within = |sizes: [u32; 3], limits: [u32; 3]| {
            (0..3).all(|axis| (1..=limits[axis]).contains(&sizes[axis]))
        };
        let max_threads = self.kernel.max_threads.unwrap_or(MAX_THREADS).min(MAX_THREADS);
        let problem = if !is_within(grid, MAX_GRID) {
            format!("a grid of {grid:?}")
        } else if !is_within(block, MAX_BLOCK) || block.iter().product::<u32>() > max_threads {
            format!("blocks of {block:?}, since it takes at most {max_threads} threads")
        } else if dynamic_shared_bytes as usize > self.max_dynamic_shared_bytes {
            let limit = self.max_dynamic_shared_bytes;
            format!(
                "{dynamic_shared_bytes} bytes of dynamic shared memory, since its limit is {limit}"
            )
        } else {
            return Ok(());
        };
        Err(Status::InvalidValue
            .because(format!("kernel {} cannot have {problem}", self.kernel.name)))
    }
}

/// The first version of `CUDA_KERNEL_NODE_PARAMS`.
#[repr(C)]
pub struct LaunchRequest {
    function: Handle,
    grid: [u32; 3],
    block: [u32; 3],
    dynamic_shared_bytes: u32,
    arguments: *const *const u8,
    extra: *const *const u8,
}

impl LaunchRequest {
    /// Checks the launch's shape, and copies its arguments.
    ///
    /// # Safety
    /// There must be an argument for each of the kernel's parameters, of that parameter's size.
    pub unsafe fn prepare(&self, context: &mut Context) -> Result<Work> {
        let &Self { function, grid, block, dynamic_shared_bytes, arguments, extra } = self;
        let found = context.function(function)?;
        let places = &found.kernel.storage.parameters;
        if !extra.is_null() || (arguments.is_null() && !places.is_empty()) {
            return Err(Status::NotSupported.because("arguments must be passed in kernelParams"));
        }
        let mut parameters = Vec::new();
        for (index, place) in places.iter().enumerate() {
            // SAFETY: the caller vouches for the argument.
            let argument =
                unsafe { std::slice::from_raw_parts(*arguments.add(index), place.len()) };
            parameters.resize(place.start, 0);
            parameters.extend(argument);
        }
        let launch = Launch { grid, block, dynamic_shared_bytes, parameters };
        found.check(&launch)?;
        Ok(Work::Kernel { function, launch })
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuLaunchKernel(
    function: Handle,
    grid_x: u32,
    grid_y: u32,
    grid_z: u32,
    block_x: u32,
    block_y: u32,
    block_z: u32,
    dynamic_shared_bytes: u32,
    stream: Handle,
    arguments: *const *const u8,
    extra: *const *const u8,
) -> u32 {
    let grid = [grid_x, grid_y, grid_z];
    let block = [block_x, block_y, block_z];
    let request = LaunchRequest { function, grid, block, dynamic_shared_bytes, arguments, extra };
    with_context(|driver, device| {
        // SAFETY: CUDA asks the same of the caller.
        let work = unsafe { request.prepare(&mut driver.contexts[device]) }?;
        driver.settings.count("launch", 1);
        driver.contexts[device].enqueue(stream, work)
    })
}
