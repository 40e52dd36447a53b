//! Lets another backend run an ONNX file on the CPU, as a plain function with no config or scheduler.
//!
//! The encoder backend uses this for a model whose architecture our own engine does not have, if its
//! repository holds an ONNX export.

use std::{path::Path, sync::Arc};

use despina_core::scheduler::TensorFunction;
use despina_proto::{ModelConfig, ModelOutput};
use despina_tensor::{DataType, Error, Result};
use parking_lot::Mutex;

use crate::{
    backend::OnnxBackend,
    embedded::RtenEngine,
    engines::Engines,
    files::{self, ModelFile},
    graph_info::GraphInfo,
    options::SessionOptions,
    runtime::OrtInstance,
};

/// An ONNX file that has been read, and can be inspected and then started once.
pub struct OnnxExport {
    engines: Arc<Engines>,
    /// The file's contents, which [`Self::start`] drops once an engine has its own copy.
    file: Mutex<Option<ModelFile>>,
    byte_size: usize,
    graph: GraphInfo,
}

impl OnnxExport {
    /// Reads and analyses the file, without loading it into an engine.
    pub fn read(backend: &OnnxBackend, path: &Path) -> Result<Self> {
        let file = ModelFile::read(path)?;
        Ok(Self {
            engines: Arc::clone(&backend.engines),
            graph: GraphInfo::new(&file),
            file: Mutex::new(Some(file)),
            byte_size: files::estimate_stored_bytes(path),
        })
    }

    /// Returns the name of each required input, with its type if the v2 protocol has that type.
    pub fn inputs(&self) -> impl Iterator<Item = (&str, Option<DataType>)> {
        self.graph.required_inputs().map(|port| (port.name.as_str(), port.data_type().ok()))
    }

    /// Returns the name and the shape of each FP32 output. The shape is empty if the graph states none.
    pub fn outputs(&self) -> impl Iterator<Item = (&str, &[i64])> {
        let floats =
            self.graph.outputs.iter().filter(|port| port.data_type() == Ok(DataType::Fp32));
        floats.map(|port| (port.name.as_str(), port.dims.as_deref().unwrap_or_default()))
    }

    /// Returns an estimate of the memory that the weights take.
    pub fn byte_size(&self) -> usize {
        self.byte_size
    }

    /// Returns a hash of the graph and its weights. Call it before [`Self::start`].
    pub fn digest(&self) -> Result<[u8; 32]> {
        let file = self.file.lock();
        let digest = file.as_ref().ok_or_else(already_started)?.digest()?;
        Ok(digest.into())
    }

    /// Loads the model as one instance that has all the threads, and returns the engine's name and
    /// that instance. A second call fails.
    pub fn start(&self, output: &str) -> Result<(String, Box<dyn TensorFunction>)> {
        let file = self.file.lock().take().ok_or_else(already_started)?;
        let output = vec![ModelOutput { name: output.to_owned(), ..Default::default() }];
        let config = ModelConfig { output, ..Default::default() };
        let Some(runtime) = self.engines.onnx_runtime()? else {
            let instance = self.engines.rten.open(&file, &self.graph, &config)?;
            return Ok((RtenEngine::NAME.to_owned(), Box::new(instance)));
        };
        let one_on_cpu = [None];
        let options = SessionOptions::read(&config, &self.engines.options, one_on_cpu.len());
        let snapshot = file.snapshot(Some(&self.graph.guards))?;
        let mut instances =
            OrtInstance::open_all(runtime, &snapshot, &self.graph, &options, &one_on_cpu)?;
        Ok((runtime.name().to_owned(), Box::new(instances.remove(0))))
    }
}

fn already_started() -> Error {
    Error::internal("the graph has been started already")
}
