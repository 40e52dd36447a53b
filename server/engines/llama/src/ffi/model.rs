//! Loads a GGUF file with llama.cpp, and reads the model's sizes.

use std::{
    ffi::CString,
    os::unix::ffi::OsStrExt,
    path::Path,
    ptr::{self, NonNull},
};

use despina_tensor::{Error, Result};
use llama_cpp_sys_2 as sys;

use super::{Gpu, library};

/// Owns a `llama_model`.
pub struct LlamaModel {
    raw: NonNull<sys::llama_model>,
    /// The model's GPUs, followed by a null pointer.
    devices: Vec<sys::ggml_backend_dev_t>,
    /// The architecture, the size and the type of most weights.
    pub description: String,
    pub vocab_size: usize,
    /// The longest context that the model was made for.
    pub max_context: usize,
    pub weight_bytes: usize,
    /// The number of tokens that the sliding-window layers attend to, or 0 if there are none.
    pub window: usize,
    pub is_recurrent: bool,
}

// SAFETY: A model is not tied to a thread, and llama.cpp does not change one after loading it.
unsafe impl Send for LlamaModel {}
// SAFETY: llama.cpp does not change a model after loading it.
unsafe impl Sync for LlamaModel {}

/// How much of a file is loaded, and where.
#[derive(Clone, Copy)]
pub enum LoadMode<'a> {
    /// Loads everything but the weights.
    HeaderOnly,
    /// Maps the weights for the CPU, with no copy. If the file shrinks, the process gets a signal.
    Mapped,
    /// Spreads the weights over these GPUs, or reads them for the CPU if there are none.
    On(&'a [Gpu]),
}

impl LlamaModel {
    pub fn load(path: &Path, mode: LoadMode<'_>) -> Result<Self> {
        library::start()?;
        let name = CString::new(path.as_os_str().as_bytes())
            .map_err(|_| Error::invalid(format!("{path:?} is not a valid path")))?;
        // SAFETY: The function only returns a plain value.
        let mut parameters = unsafe { sys::llama_model_default_params() };
        parameters.no_alloc = matches!(mode, LoadMode::HeaderOnly);
        parameters.use_extra_bufts = matches!(mode, LoadMode::On(_));
        parameters.lazy_mode = sys::LLAMA_LAZY_MODE_OFF;
        parameters.load_mode = match mode {
            LoadMode::Mapped => sys::LLAMA_LOAD_MODE_MMAP,
            _ => sys::LLAMA_LOAD_MODE_NONE,
        };
        let gpus = if let LoadMode::On(gpus) = mode { gpus } else { &[] };
        let mut devices: Vec<_> = gpus.iter().map(Gpu::handle).chain([ptr::null_mut()]).collect();
        parameters.devices = devices.as_mut_ptr();
        // A count of -1 means all layers.
        parameters.n_gpu_layers = if gpus.is_empty() { 0 } else { -1 };
        // SAFETY: `name` is a C string. `devices` ends in null, and is kept as long as the model.
        let load = || unsafe { sys::llama_model_load_from_file(name.as_ptr(), parameters) };
        let (raw, cause) = library::with_cause(load);
        let raw = NonNull::new(raw).ok_or_else(|| {
            let advice = match mode {
                LoadMode::HeaderOnly | LoadMode::Mapped => {
                    "check that it is whole, or convert it again"
                }
                LoadMode::On([]) => "use a smaller type of weights",
                LoadMode::On(_) => "use a smaller type of weights, or write KIND_CPU",
            };
            Error::invalid(format!("llama.cpp cannot load it: {cause}")).with_advice(advice)
        })?;
        Self::from_raw(raw, devices)
    }

    /// Takes ownership of a model, and refuses it if it is not one that generates text.
    fn from_raw(
        raw: NonNull<sys::llama_model>,
        devices: Vec<sys::ggml_backend_dev_t>,
    ) -> Result<Self> {
        let model = raw.as_ptr();
        let mut name = [0u8; 128];
        // SAFETY: The model is live, each call only reads it, and `name` has the length given.
        let (loaded, generates) = unsafe {
            sys::llama_model_desc(model, name.as_mut_ptr().cast(), name.len());
            let loaded = Self {
                raw,
                devices,
                // A size that llama.cpp has no name for is "?B".
                description: String::from_utf8_lossy(&name)
                    .trim_end_matches('\0')
                    .replace(" ?B", ""),
                vocab_size: sys::llama_vocab_n_tokens(sys::llama_model_get_vocab(model)) as usize,
                max_context: sys::llama_model_n_ctx_train(model).max(0) as usize,
                weight_bytes: sys::llama_model_size(model) as usize,
                window: sys::llama_model_n_swa(model).max(0) as usize,
                is_recurrent: sys::llama_model_is_recurrent(model)
                    || sys::llama_model_is_hybrid(model),
            };
            (loaded, !sys::llama_model_has_encoder(model) && !sys::llama_model_is_diffusion(model))
        };
        if !generates || loaded.vocab_size == 0 || loaded.max_context <= 1 {
            return Err(loaded.not_a_generator_error());
        }
        Ok(loaded)
    }

    pub(super) fn not_a_generator_error(&self) -> Error {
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

impl Drop for LlamaModel {
    fn drop(&mut self) {
        // SAFETY: This value owns the model, and a context on it would own `self`.
        unsafe { sys::llama_model_free(self.raw.as_ptr()) }
    }
}
