//! A loaded model.

use std::{
    ffi::CString,
    os::unix::ffi::OsStrExt,
    path::Path,
    ptr::{self, NonNull},
};

use despina_tensor::{Error, Result};
use llama_cpp_sys_2 as sys;

use super::{Gpu, library};

pub struct Model {
    raw: NonNull<sys::llama_model>,
    /// The GPUs, and then null.
    devices: Vec<sys::ggml_backend_dev_t>,
    /// The architecture, the size and the type of most weights.
    pub description: String,
    pub vocabulary: usize,
    pub context: usize,
    pub weight_bytes: usize,
    /// How many tokens the sliding layers see, or 0.
    pub window: usize,
    pub is_recurrent: bool,
}

// SAFETY: A model belongs to no thread, and llama.cpp does not change one after loading it.
unsafe impl Send for Model {}
// SAFETY: As above.
unsafe impl Sync for Model {}

#[derive(Clone, Copy)]
pub enum Loading<'a> {
    /// Everything but the weights.
    Outline,
    /// On the CPU, with no copy. If the file shrinks, the process gets a signal.
    Mapped,
    /// Spread over these GPUs, or with none on the CPU.
    On(&'a [Gpu]),
}

impl Model {
    pub fn load(path: &Path, loading: Loading<'_>) -> Result<Self> {
        library::start()?;
        let name = CString::new(path.as_os_str().as_bytes())
            .map_err(|_| Error::invalid(format!("{path:?} is not a valid path")))?;
        // SAFETY: It returns a plain value.
        let mut parameters = unsafe { sys::llama_model_default_params() };
        parameters.no_alloc = matches!(loading, Loading::Outline);
        parameters.use_extra_bufts = matches!(loading, Loading::On(_));
        parameters.lazy_mode = sys::LLAMA_LAZY_MODE_OFF;
        parameters.load_mode = match loading {
            Loading::Mapped => sys::LLAMA_LOAD_MODE_MMAP,
            _ => sys::LLAMA_LOAD_MODE_NONE,
        };
        let gpus = if let Loading::On(gpus) = loading { gpus } else { &[] };
        let mut devices = Vec::from_iter(gpus.iter().map(Gpu::handle).chain([ptr::null_mut()]));
        parameters.devices = devices.as_mut_ptr();
        parameters.n_gpu_layers = if gpus.is_empty() { 0 } else { -1 };
        // SAFETY: `name` is a C string. `devices` ends in null, and is kept as long as the model.
        let load = || unsafe { sys::llama_model_load_from_file(name.as_ptr(), parameters) };
        let (raw, cause) = library::with_cause(load);
        let raw = NonNull::new(raw).ok_or_else(|| {
            let advice = match loading {
                Loading::Outline | Loading::Mapped => "check that it is whole, or convert it again",
                Loading::On([]) => "use a smaller type of weights",
                Loading::On(_) => "use a smaller type of weights, or write KIND_CPU",
            };
            Error::invalid(format!("llama.cpp cannot load it: {cause}; {advice}"))
        })?;
        Self::own(raw, devices)
    }

    fn own(raw: NonNull<sys::llama_model>, devices: Vec<sys::ggml_backend_dev_t>) -> Result<Self> {
        let (model, mut name) = (raw.as_ptr(), [0u8; 128]);
        // SAFETY: The model is live, each call only reads it, and `name` has the length given.
        let (owner, generates) = unsafe {
            sys::llama_model_desc(model, name.as_mut_ptr().cast(), name.len());
            let owner = Self {
                raw,
                devices,
                // A size that llama.cpp has no name for is "?B".
                description: (String::from_utf8_lossy(&name).trim_end_matches('\0'))
                    .replace(" ?B", ""),
                vocabulary: sys::llama_vocab_n_tokens(sys::llama_model_get_vocab(model)) as usize,
                context: sys::llama_model_n_ctx_train(model).max(0) as usize,
                weight_bytes: sys::llama_model_size(model) as usize,
                window: sys::llama_model_n_swa(model).max(0) as usize,
                is_recurrent: sys::llama_model_is_recurrent(model)
                    || sys::llama_model_is_hybrid(model),
            };
            (owner, !sys::llama_model_has_encoder(model) && !sys::llama_model_is_diffusion(model))
        };
        match generates && owner.vocabulary > 0 && owner.context > 1 {
            true => Ok(owner),
            false => Err(owner.is_no_generator()),
        }
    }

    pub(super) fn is_no_generator(&self) -> Error {
        Error::unsupported(format!(
            "'{}' does not generate text a token at a time; use a decoder-only language model",
            self.description
        ))
    }

    pub(super) fn is_on_gpu(&self) -> bool {
        self.devices.len() > 1
    }

    pub(super) fn as_ptr(&self) -> *mut sys::llama_model {
        self.raw.as_ptr()
    }
}

impl Drop for Model {
    fn drop(&mut self) {
        // SAFETY: We own it, and a context on it would own `self`.
        unsafe { sys::llama_model_free(self.raw.as_ptr()) }
    }
}
