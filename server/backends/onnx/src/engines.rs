//! The backend's shared state: its options, and the two engines that can run a model.

use despina_tensor::Result;

use crate::{embedded::RtenEngine, options::OnnxOptions, runtime::OrtRuntime};

/// What every ONNX model in the server shares.
pub struct Engines {
    pub options: OnnxOptions,
    /// The engine for when ONNX Runtime is not installed.
    pub rten: RtenEngine,
}

impl Engines {
    pub fn new(options: OnnxOptions) -> Self {
        Self { rten: RtenEngine::new(&options), options }
    }

    /// Returns ONNX Runtime, which it loads if need be, or `None` if that is not installed.
    pub fn onnx_runtime(&self) -> Result<Option<&'static OrtRuntime>> {
        OrtRuntime::find(&self.options)
    }
}
