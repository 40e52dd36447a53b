//! A graph on the CPU, for another backend to call.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use despina_core::scheduler::Function;
use despina_proto::{ModelConfig, ModelOutput};
use despina_tensor::{DataType, Result};

use crate::{Embedded, Engines, Graph, OnnxBackend, Runner, Runtime, SessionOptions};

pub struct Export {
    engines: Arc<Engines>,
    file: PathBuf,
    graph: Graph,
}

impl Export {
    pub fn read(backend: &OnnxBackend, file: &Path) -> Result<Self> {
        Ok(Self {
            engines: Arc::clone(&backend.0),
            file: file.to_owned(),
            graph: Graph::read(file)?,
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
        crate::stored_bytes(&self.file)
    }

    /// Gives the engine's name, and one instance with all the threads.
    pub fn start(&self, output: &str) -> Result<(String, Box<dyn Function>)> {
        let Engines { options, embedded } = &*self.engines;
        let output = vec![ModelOutput { name: output.to_owned(), ..Default::default() }];
        let config = ModelConfig { output, ..Default::default() };
        Ok(match Runtime::find(options)? {
            Some(runtime) => {
                let session = SessionOptions::read(&config, options, 1);
                let mut runners =
                    Runner::open(runtime, &self.file, &self.graph, &session, &[None])?;
                (runtime.name().to_owned(), Box::new(runners.remove(0)))
            }
            None => (
                Embedded::NAME.to_owned(),
                Box::new(embedded.open(&self.file, &self.graph, &config)?),
            ),
        })
    }
}
