//! Adds ONNX Runtime's execution providers for GPUs, CUDA and TensorRT, to a session.

use std::{
    ffi::{CStr, CString},
    ptr, slice,
};

use despina_tensor::{Error, Result};
use ort::{AsPointer, session::builder::SessionBuilder};

use super::{api::ort_call, value::OrtHandle};
use crate::accelerators::{Accelerator, ExecutionProvider};

/// Whether the loaded library was built with the execution provider of this name.
pub fn is_available(name: &str) -> bool {
    let mut list = ptr::null_mut();
    let mut count = 0;
    // SAFETY: on success the list has `count` strings, and it is released once, after their last use.
    unsafe {
        if ort_call!(GetAvailableProviders(&mut list, &mut count)).is_err() {
            return false;
        }
        let providers = slice::from_raw_parts(list, count as usize);
        let is_listed = providers
            .iter()
            .any(|&provider| CStr::from_ptr(provider).to_bytes() == name.as_bytes());
        let released = ort_call!(ReleaseAvailableProviders(list, count));
        released.is_ok() && is_listed
    }
}

/// Adds a provider on the GPU `ordinal`. ONNX Runtime prefers providers in the order of adding.
pub fn append(builder: &mut SessionBuilder, accelerator: &Accelerator, ordinal: u32) -> Result<()> {
    let api = ort::api();
    let mut options = accelerator.options.clone();
    options.insert("device_id".to_owned(), ordinal.to_string());
    let c_string = |text: String| {
        CString::new(text).map_err(|_| Error::invalid("an accelerator's parameter holds a NUL"))
    };
    let mut c_options = Vec::new();
    for (key, value) in options {
        c_options.push((c_string(key)?, c_string(value)?));
    }
    let keys: Vec<_> = c_options.iter().map(|(key, _)| key.as_ptr()).collect();
    let values: Vec<_> = c_options.iter().map(|(_, value)| value.as_ptr()).collect();

    // Both providers take the same steps, but each has its own four functions for them.
    macro_rules! append_with {
        ($release:ident, $create:ident, $update:ident, $append:ident) => {{
            let mut options = OrtHandle::null(api.$release);
            ort_call!($create(&mut options.pointer))
                .and_then(|()| {
                    ort_call!($update(options.pointer, keys.as_ptr(), values.as_ptr(), keys.len()))
                })
                .and_then(|()| ort_call!($append(builder.ptr_mut(), options.pointer)))
        }};
    }
    // SAFETY: the strings and the builder are live, and the two lists have the same length.
    let appended = unsafe {
        match accelerator.provider {
            ExecutionProvider::TensorRt => append_with!(
                ReleaseTensorRTProviderOptions,
                CreateTensorRTProviderOptions,
                UpdateTensorRTProviderOptions,
                SessionOptionsAppendExecutionProvider_TensorRT_V2
            ),
            ExecutionProvider::Cuda => append_with!(
                ReleaseCUDAProviderOptions,
                CreateCUDAProviderOptions,
                UpdateCUDAProviderOptions,
                SessionOptionsAppendExecutionProvider_CUDA_V2
            ),
        }
    };
    let needs = match accelerator.provider {
        ExecutionProvider::TensorRt => "TensorRT's",
        ExecutionProvider::Cuda => "CUDA's and cuDNN's",
    };
    appended.map_err(|error| {
        Error::invalid(format!("{error}. Check the accelerator's parameters, and that {needs} libraries are on LD_LIBRARY_PATH (the current wheel needs CUDA 13); or pass --force-cpu"))
    })
}
