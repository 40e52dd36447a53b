//! llama.cpp's global state: its initialisation, its log and its devices.

use std::{
    cell::RefCell,
    ffi::{CStr, c_char, c_void},
    sync::OnceLock,
};

use despina_tensor::{Error, Result};
use llama_cpp_sys_2 as sys;

thread_local! {
    /// The first error that llama.cpp has logged on this thread. It reports the cause of a failure
    /// only in its log, and any later errors follow from the first.
    static FIRST_ERROR: RefCell<Option<String>> = const { RefCell::new(None) };
}

/// A GPU that llama.cpp can use, with the memory that was free when it was listed.
#[derive(Clone)]
pub struct Gpu {
    pub name: String,
    pub free_bytes: usize,
    /// The GPU's index among all of ggml's devices.
    index: usize,
}

impl Gpu {
    /// Returns ggml's device number `index`, or `None` if that device is of another kind.
    fn from_device(index: usize, kind: sys::ggml_backend_dev_type) -> Option<Self> {
        let mut free_bytes = 0;
        let mut total_bytes = 0;
        // SAFETY: The index is below ggml's count of devices. They and their names last for ever.
        let [name, description] = unsafe {
            let device = sys::ggml_backend_dev_get(index);
            if sys::ggml_backend_dev_type(device) != kind {
                return None;
            }
            sys::ggml_backend_dev_memory(device, &mut free_bytes, &mut total_bytes);
            [sys::ggml_backend_dev_name(device), sys::ggml_backend_dev_description(device)]
                .map(|text| CStr::from_ptr(text).to_string_lossy())
        };
        Some(Self { name: format!("{name} ({description})"), free_bytes, index })
    }

    pub(super) fn handle(&self) -> sys::ggml_backend_dev_t {
        // SAFETY: The index is from ggml's list of devices, which never shrinks.
        unsafe { sys::ggml_backend_dev_get(self.index) }
    }
}

/// Returns the discrete GPUs, or the integrated ones if there is no discrete GPU.
pub fn gpus() -> Vec<Gpu> {
    if start().is_err() {
        return Vec::new();
    }
    // SAFETY: The function takes no arguments.
    let count = unsafe { sys::ggml_backend_dev_count() };
    let of_kind =
        |kind| -> Vec<_> { (0..count).filter_map(|index| Gpu::from_device(index, kind)).collect() };
    let discrete = of_kind(sys::GGML_BACKEND_DEVICE_TYPE_GPU);
    if discrete.is_empty() { of_kind(sys::GGML_BACKEND_DEVICE_TYPE_IGPU) } else { discrete }
}

/// Initialises llama.cpp, if that has not been done yet.
pub fn start() -> Result<()> {
    static STARTED: OnceLock<Result<()>> = OnceLock::new();
    let started = STARTED.get_or_init(|| {
        check_cpu()?;
        // SAFETY: `log` has the callback's type and uses no data. No other thread is in llama.cpp.
        unsafe {
            sys::llama_log_set(Some(log), std::ptr::null_mut());
            sys::llama_backend_init();
        }
        Ok(())
    });
    started.clone()
}

/// Returns the result of `call`, and the cause to quote if that result means a failure.
pub fn with_cause<T>(call: impl FnOnce() -> T) -> (T, String) {
    FIRST_ERROR.take();
    (call(), FIRST_ERROR.take().unwrap_or_default())
}

/// Refuses a CPU that cannot run llama.cpp's kernels, which are chosen when it is built.
fn check_cpu() -> Result<()> {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: The function only returns a constant.
    if unsafe { sys::ggml_cpu_has_avx2() } != 0 && !is_x86_feature_detected!("avx2") {
        return Err(Error::unsupported(
            "llama.cpp was built for AVX2, which this CPU lacks; build on this machine with \
             RUSTFLAGS='-C target-cpu=native'",
        ));
    }
    Ok(())
}

unsafe extern "C" fn log(level: sys::ggml_log_level, text: *const c_char, _: *mut c_void) {
    // SAFETY: llama.cpp passes a C string that lasts for the call.
    let text = unsafe { CStr::from_ptr(text) }.to_string_lossy();
    // llama.cpp logs its progress as single dots.
    let line = text.trim().trim_start_matches('.');
    if line.is_empty() {
        return;
    }
    tracing::debug!("llama.cpp: {line}");
    if level == sys::GGML_LOG_LEVEL_ERROR {
        // Each line begins with the name of a function.
        let cause = line.split_once(": ").map_or(line, |(_, cause)| cause);
        FIRST_ERROR.with_borrow_mut(|first| {
            first.get_or_insert_with(|| cause.to_owned());
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_device_is_found_by_its_kind() {
        start().unwrap();
        // SAFETY: The function takes no arguments.
        let mut all = 0..unsafe { sys::ggml_backend_dev_count() };
        let cpu = all
            .find_map(|index| Gpu::from_device(index, sys::GGML_BACKEND_DEVICE_TYPE_CPU))
            .unwrap();
        assert!(cpu.name.starts_with("CPU (") && cpu.free_bytes > 0);
        assert!(gpus().iter().all(|gpu| gpu.index != cpu.index));
    }
}
