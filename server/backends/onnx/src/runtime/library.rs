//! Deals with ONNX Runtime as a native library: tests a candidate file, and trims the C heap.
//!
//! The `ort` crate can load a library only once, and panics if that library is unusable. So each
//! candidate is tested here before `ort` is given its path.

use std::{ffi::CStr, path::Path};

use libloading::Library;
use ort::sys::OrtApiBase;

/// Returns the library's version, or the reason why it is unusable. A usable library stays loaded.
pub fn probe(path: &Path) -> Result<String, String> {
    let describe = |error: libloading::Error| {
        std::error::Error::source(&error).map_or(error.to_string(), ToString::to_string)
    };
    // SAFETY: loading runs the library's initialisers. It comes from where the user installed
    // ONNX Runtime, which is trusted as this program is.
    let library = unsafe { Library::new(path) }.map_err(describe)?;
    // SAFETY: the signature is that of ONNX Runtime's C API, where both results are static and
    // never null.
    let version = unsafe {
        let get_api_base = library
            .get::<unsafe extern "system" fn() -> *const OrtApiBase>(b"OrtGetApiBase")
            .map_err(describe)?;
        CStr::from_ptr(((*get_api_base()).GetVersionString)()).to_string_lossy().into_owned()
    };
    if minor_version(&version) < ort::MINOR_VERSION {
        return Err(format!(
            "it is version {version}, and 1.{} or later is needed",
            ort::MINOR_VERSION
        ));
    }
    std::mem::forget(library);
    Ok(version)
}

/// Returns the 32 of "1.32.0", or 0 if the version has no such number.
pub fn minor_version(version: &str) -> u32 {
    version.split('.').nth(1).and_then(|minor| minor.parse().ok()).unwrap_or(0)
}

/// Returns the memory that ONNX Runtime has freed to the system. glibc would otherwise keep it.
pub fn trim_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: the function takes no pointer, and may be called from any thread.
    unsafe {
        libc::malloc_trim(0)
    };
}
