//! Loads the CUDA driver and opens GPUs. Wherever `cudarc` would panic, as on a missing library or
//! function, this returns an error.

use std::{collections::BTreeMap, ffi::CStr, fmt, ptr, sync::OnceLock};

pub use cudarc::driver::sys;
use parking_lot::Mutex;

use crate::{Error, ErrorKind, Result};

/// Calls a function of the driver and converts its result, or fails if the driver is too old to
/// have the function. A [`Device`] must have been counted or opened, which loads the driver.
#[macro_export]
macro_rules! cuda_call {
    ($function:ident($($argument:expr),* $(,)?)) => {{
        use $crate::cuda_driver::{check, driver_too_old, has_function, sys};
        static IS_PRESENT: std::sync::OnceLock<bool> = std::sync::OnceLock::new();
        let name = stringify!($function);
        if *IS_PRESENT.get_or_init(|| has_function(name)) {
            check(name, sys::$function($($argument),*))
        } else {
            Err(driver_too_old(name))
        }
    }};
}

/// A GPU, with its primary context, which the CUDA runtime and ONNX Runtime use too.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Device {
    ordinal: u32,
    handle: sys::CUdevice,
    /// The primary context's address. The context is never released, since creating it again would
    /// take most of a second.
    context: usize,
}

impl Device {
    /// Returns the number of GPUs that this process sees.
    pub fn count() -> Result<u32> {
        let mut count = 0;
        start()?;
        // SAFETY: the driver only writes `count`.
        unsafe { cuda_call!(cuDeviceGetCount(&mut count)) }?;
        Ok(count.unsigned_abs())
    }

    /// Opens the GPU with this number. The first call for each GPU is slow, since it creates the
    /// context.
    pub fn open(ordinal: i64) -> Result<Self> {
        static OPEN: Mutex<BTreeMap<i64, Device>> = Mutex::new(BTreeMap::new());
        let mut open = OPEN.lock();
        if let Some(&device) = open.get(&ordinal) {
            return Ok(device);
        }
        let handle = Self::handle_of(ordinal)?;
        let mut context = ptr::null_mut();
        // SAFETY: the driver only writes `context`.
        unsafe { cuda_call!(cuDevicePrimaryCtxRetain(&mut context, handle)) }?;
        let device = Self { ordinal: ordinal as u32, handle, context: context.expose_provenance() };
        Ok(*open.entry(ordinal).or_insert(device))
    }

    /// Returns the driver's own name for the GPU with this number, without opening it.
    pub fn handle_of(ordinal: i64) -> Result<sys::CUdevice> {
        let mut handle = 0;
        let number = i32::try_from(ordinal).unwrap_or(-1);
        start()?;
        // SAFETY: the driver only writes `handle`.
        unsafe { cuda_call!(cuDeviceGet(&mut handle, number)) }.map_err(|error| {
            let count = Self::count().map(|count| format!(" of the {count}")).unwrap_or_default();
            Error::invalid(format!(
                "{error}; it is not one{count} GPUs that this process sees, counted from 0"
            ))
        })?;
        Ok(handle)
    }

    /// Opens the GPU with this UUID. Processes name a GPU to each other in this way, since they may
    /// number their GPUs differently.
    pub fn find(uuid: u128) -> Result<Self> {
        let has_uuid = |&ordinal: &u32| {
            let mut handle = 0;
            // SAFETY: the driver only writes `handle`.
            let found = unsafe { cuda_call!(cuDeviceGet(&mut handle, ordinal as i32)) };
            found.and_then(|()| uuid_of(handle)) == Ok(uuid)
        };
        let ordinal = (0..Self::count()?).find(has_uuid);
        let ordinal = ordinal.ok_or_else(|| Error::not_found("that GPU is not one of ours"))?;
        Self::open(ordinal.into())
    }

    /// Returns the GPU's number in this process, counted from 0.
    pub fn ordinal(self) -> u32 {
        self.ordinal
    }

    pub fn uuid(self) -> Result<u128> {
        uuid_of(self.handle)
    }

    /// Returns how much of the GPU's memory no process has allocated.
    pub fn free_bytes(self) -> Result<usize> {
        let mut free_bytes = 0;
        let mut total_bytes = 0;
        // SAFETY: the driver only writes the two sizes.
        self.enter(|| unsafe { cuda_call!(cuMemGetInfo_v2(&mut free_bytes, &mut total_bytes)) })?;
        Ok(free_bytes)
    }

    /// Runs `work` with this GPU's context current. If the thread had another context, that is
    /// restored afterwards.
    pub fn enter<T>(self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let ours = ptr::with_exposed_provenance_mut(self.context);
        let mut previous = ptr::null_mut();
        // SAFETY: both contexts come from the driver, and ours is never released.
        unsafe {
            let _ = cuda_call!(cuCtxGetCurrent(&mut previous));
            cuda_call!(cuCtxSetCurrent(ours))?;
            let result = work();
            if !previous.is_null() && previous != ours {
                cuda_call!(cuCtxSetCurrent(previous))?;
            }
            result
        }
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "CUDA device {}", self.ordinal)
    }
}

fn uuid_of(handle: sys::CUdevice) -> Result<u128> {
    let mut uuid = sys::CUuuid { bytes: [0; 16] };
    // SAFETY: the driver only writes `uuid`.
    unsafe { cuda_call!(cuDeviceGetUuid(&mut uuid, handle))? };
    Ok(u128::from_be_bytes(uuid.bytes.map(|byte| byte.to_ne_bytes()[0])))
}

/// Loads and initialises the driver on the first call. Later calls return the same result.
fn start() -> Result<()> {
    static RESULT: OnceLock<Result<()>> = OnceLock::new();
    RESULT.get_or_init(load_and_initialise).clone()
}

fn load_and_initialise() -> Result<()> {
    // SAFETY: loading runs the driver's initialisers, which we trust as we do the operating system.
    let is_present = unsafe { sys::is_culib_present() };
    if !is_present {
        return Err(Error::unsupported(
            "there is no CUDA driver (libcuda.so.1); install NVIDIA's, and run a container with --gpus",
        ));
    }
    // SAFETY: `cuInit` takes no pointer.
    unsafe { cuda_call!(cuInit(0)) }.map_err(|error| {
        Error::unsupported(format!(
            "the CUDA driver cannot start: {error}; check nvidia-smi and CUDA_VISIBLE_DEVICES"
        ))
    })
}

/// Returns whether the driver's library exports a function.
pub fn has_function(function: &str) -> bool {
    // SAFETY: `start` found the library, and the symbol is not used here.
    unsafe { sys::culib().get::<*const ()>(function.as_bytes()).is_ok() }
}

pub fn driver_too_old(function: &str) -> Error {
    Error::unsupported(format!(
        "the CUDA driver is too old to have {function}; install one for CUDA 11.4 or later"
    ))
}

/// Converts a driver function's result. Running out of memory is `Unavailable`, since it may pass,
/// and any other failure is `Internal`.
pub fn check(function: &str, result: sys::CUresult) -> Result<()> {
    let code = result as u32;
    if code == 0 {
        return Ok(());
    }
    let mut name = ptr::null();
    // The driver is asked for the code's name, since it may know codes that the bindings do not.
    // SAFETY: the driver sets `name` to a static string, or leaves it null.
    let name = unsafe {
        if has_function("cuGetErrorName") {
            sys::cuGetErrorName(result, &mut name);
        }
        if name.is_null() { c"an error" } else { CStr::from_ptr(name) }
    };
    let is_out_of_memory = code == sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY as u32;
    let kind = if is_out_of_memory { ErrorKind::Unavailable } else { ErrorKind::Internal };
    Err(Error::new(kind, format!("{function} gave {} ({code})", name.to_string_lossy())))
}
