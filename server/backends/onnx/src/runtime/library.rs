//! Tries a file as ONNX Runtime before `ort` is given it, since `ort` gets one chance and panics.

use std::{ffi::CStr, path::Path};

use libloading::Library;
use ort::sys::OrtApiBase;

/// Gives the library's version, or why it will not do. One that will do stays loaded.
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
        let entry = library
            .get::<unsafe extern "system" fn() -> *const OrtApiBase>(b"OrtGetApiBase")
            .map_err(describe)?;
        CStr::from_ptr(((*entry()).GetVersionString)()).to_string_lossy().into_owned()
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

pub fn minor_version(version: &str) -> u32 {
    version.split('.').nth(1).and_then(|minor| minor.parse().ok()).unwrap_or(0)
}

/// Hands back to the system what ONNX Runtime has freed, which glibc would otherwise keep.
pub fn return_free_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes no pointer, and may be called from any thread.
    unsafe {
        libc::malloc_trim(0)
    };
}
