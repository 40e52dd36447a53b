//! Loads the driver, and makes errors of everything that `cudarc` would panic on.

use std::{collections::BTreeMap, ffi::CStr, fmt, ptr, sync::OnceLock};

use cudarc::driver::sys;
use parking_lot::Mutex;

use crate::{Error, ErrorKind, Result};

/// Calls a function of the driver, if it has one of that name. [`start`] must have succeeded.
macro_rules! call {
    ($function:ident($($argument:expr),*)) => {{
        static IS_THERE: std::sync::OnceLock<bool> = std::sync::OnceLock::new();
        match IS_THERE.get_or_init(|| $crate::cuda::driver::has(stringify!($function))) {
            true => $crate::cuda::driver::check(stringify!($function), sys::$function($($argument),*)),
            false => Err($crate::cuda::driver::too_old(stringify!($function))),
        }
    }};
}
pub(super) use call;

/// A GPU, with the primary context that the CUDA runtime and ONNX Runtime use too.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Device {
    ordinal: u32,
    handle: sys::CUdevice,
    /// Its address. It is never released, since starting one again takes most of a second.
    context: usize,
}

impl Device {
    pub fn count() -> Result<u32> {
        let mut count = 0;
        // SAFETY: it only writes the count.
        start().and_then(|()| unsafe { call!(cuDeviceGetCount(&mut count)) })?;
        Ok(count.unsigned_abs())
    }

    /// The first call for a GPU is slow.
    pub fn open(ordinal: i64) -> Result<Self> {
        static OPEN: Mutex<BTreeMap<i64, Device>> = Mutex::new(BTreeMap::new());
        let mut open = OPEN.lock();
        if let Some(&device) = open.get(&ordinal) {
            return Ok(device);
        }
        let (mut handle, mut context) = (0, ptr::null_mut());
        let number = i32::try_from(ordinal).unwrap_or(-1);
        start()?;
        // SAFETY: each only writes its first argument.
        unsafe {
            call!(cuDeviceGet(&mut handle, number)).map_err(|error| {
                let count =
                    Self::count().map(|count| format!(" of the {count}")).unwrap_or_default();
                Error::invalid(format!(
                    "{error}; it is not one{count} GPUs that this process sees, counted from 0"
                ))
            })?;
            call!(cuDevicePrimaryCtxRetain(&mut context, handle))?;
        }
        let device =
            Self { ordinal: number.unsigned_abs(), handle, context: context.expose_provenance() };
        Ok(*open.entry(ordinal).or_insert(device))
    }

    /// The GPU that another process, which may count them differently, knows by this id.
    pub fn find(uuid: u128) -> Result<Self> {
        let is_it = |&ordinal: &u32| {
            let mut handle = 0;
            // SAFETY: it only writes the handle.
            let found = unsafe { call!(cuDeviceGet(&mut handle, ordinal as i32)) };
            found.and_then(|()| uuid_of(handle)) == Ok(uuid)
        };
        let ordinal = (0..Self::count()?).find(is_it);
        Self::open(ordinal.ok_or_else(|| Error::not_found("that GPU is not one of ours"))?.into())
    }

    pub fn ordinal(self) -> u32 {
        self.ordinal
    }

    pub fn uuid(self) -> Result<u128> {
        uuid_of(self.handle)
    }

    /// Runs `work` with the context current. A thread that had another gets that back.
    pub(super) fn enter<T>(self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let (ours, mut earlier) = (ptr::with_exposed_provenance_mut(self.context), ptr::null_mut());
        // SAFETY: both contexts are the driver's own, and ours is retained for good.
        unsafe {
            let _ = call!(cuCtxGetCurrent(&mut earlier));
            call!(cuCtxSetCurrent(ours))?;
            let outcome = work();
            if !earlier.is_null() && earlier != ours {
                call!(cuCtxSetCurrent(earlier))?;
            }
            outcome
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
    // SAFETY: it only writes the id.
    unsafe { call!(cuDeviceGetUuid(&mut uuid, handle))? };
    Ok(u128::from_be_bytes(uuid.bytes.map(|byte| byte.to_ne_bytes()[0])))
}

fn start() -> Result<()> {
    static OUTCOME: OnceLock<Result<()>> = OnceLock::new();
    // SAFETY: loading runs the driver's initialisers, which are trusted as the system is.
    let start = || match unsafe { sys::is_culib_present() } {
        // SAFETY: it takes no pointer.
        true => unsafe { call!(cuInit(0)) }.map_err(|error| {
            Error::unsupported(format!(
                "the CUDA driver cannot start: {error}; check nvidia-smi and CUDA_VISIBLE_DEVICES"
            ))
        }),
        false => Err(Error::unsupported(
            "there is no CUDA driver (libcuda.so.1); install NVIDIA's, and run a container with --gpus",
        )),
    };
    OUTCOME.get_or_init(start).clone()
}

pub(super) fn has(function: &str) -> bool {
    // SAFETY: `start` found the library, and the symbol is not used here.
    unsafe { sys::culib().get::<*const ()>(function.as_bytes()).is_ok() }
}

pub(super) fn too_old(function: &str) -> Error {
    Error::unsupported(format!(
        "the CUDA driver is too old to have {function}; install one for CUDA 11.4 or later"
    ))
}

pub(super) fn check(function: &str, result: sys::CUresult) -> Result<()> {
    let (code, mut name) = (result as u32, ptr::null());
    if code == 0 {
        return Ok(());
    }
    // SAFETY: the driver gives a static string, or null. It also knows codes that are newer than
    // the bindings, which is why they are not asked for the name.
    let name = unsafe {
        if has("cuGetErrorName") {
            sys::cuGetErrorName(result, &mut name);
        }
        if name.is_null() { c"an error" } else { CStr::from_ptr(name) }
    };
    let is_memory = code == sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY as u32;
    let kind = if is_memory { ErrorKind::Unavailable } else { ErrorKind::Internal };
    Err(Error::new(kind, format!("{function} gave {} ({code})", name.to_string_lossy())))
}
