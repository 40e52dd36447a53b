//! A graph on the CPU, for another backend to call.

use std::{path::Path, sync::Arc};

use despina_core::scheduler::Function;
use despina_proto::{ModelConfig, ModelOutput};
use despina_tensor::{DataType, Error, Result};
use parking_lot::Mutex;

use crate::{Embedded, Engines, Graph, ModelFile, OnnxBackend, Runner, Runtime, SessionOptions};

pub struct Export {
    engines: Arc<Engines>,
    /// It is let go once an engine has its own copy.
    file: Mutex<Option<ModelFile>>,
    byte_size: usize,
    graph: Graph,
}

impl Export {
    pub fn read(backend: &OnnxBackend, path: &Path) -> Result<Self> {
        let file = ModelFile::read(path)?;
        Ok(Self {
            engines: Arc::clone(&backend.0),
            graph: Graph::new(&file),
            file: Mutex::new(Some(file)),
            byte_size: crate::stored_bytes(path),
        })
    }

    pub fn inputs(&self) -> impl Iterator<Item = (&str, Option<DataType>)> {
        self.graph.required_inputs().map(|port| (port.name.as_str(), port.data_type().ok()))
    }

    /// Those in FP32, with their dimensions where the graph states them.
    pub fn outputs(&self) -> impl Iterator<Item = (&str, &[i64])> {
        let floats =
            self.graph.outputs.iter().filter(|port| port.data_type() == Ok(DataType::Fp32));
        floats.map(|port| (port.name.as_str(), port.dims.as_deref().unwrap_or_default()))
    }

    pub fn byte_size(&self) -> usize {
        self.byte_size
    }

    /// It is equal for two exports only if their graphs and weights are. Call it before `start`.
    pub fn digest(&self) -> Result<[u8; 32]> {
        Ok(self.file.lock().as_ref().ok_or_else(already_started)?.digest()?.into())
    }

    /// Gives the engine's name, and one instance with all the threads. It can be called once.
    pub fn start(&self, output: &str) -> Result<(String, Box<dyn Function>)> {
        let Engines { options, embedded } = &*self.engines;
        let file = self.file.lock().take().ok_or_else(already_started)?;
        let output = vec![ModelOutput { name: output.to_owned(), ..Default::default() }];
        let config = ModelConfig { output, ..Default::default() };
        Ok(match Runtime::find(options)? {
            Some(runtime) => {
                let session = SessionOptions::read(&config, options, 1);
                let snapshot = file.snapshot(Some(&self.graph.guards))?;
                let mut runners = Runner::open(runtime, &snapshot, &self.graph, &session, &[None])?;
                (runtime.name().to_owned(), Box::new(runners.remove(0)))
            }
            None => {
                (Embedded::NAME.to_owned(), Box::new(embedded.open(&file, &self.graph, &config)?))
            }
        })
    }
}

fn already_started() -> Error {
    Error::internal("the graph has been started already")
}
