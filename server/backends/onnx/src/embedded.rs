//! rten, the engine that is built in, for a machine without ONNX Runtime.

use std::{
    fmt::Display,
    path::Path,
    sync::{Arc, OnceLock},
};

use despina_core::{
    Named, RequestedOutput,
    scheduler::{Function, call_contained},
};
use despina_proto::ModelConfig;
use despina_tensor::{DataType, Error, Result, Shape, Tensor};
use rten::{Model, ModelOptions, RunOptions, ThreadPool, Value};
use rten_tensor::Layout;

use crate::graph::Graph;

const HINT: &str = "; if ONNX Runtime runs this model, ";
const FIX: &str = "run `despina install onnxruntime`";

/// How rten says that an operator lacks a type, a rank or an attribute's default, which it finds
/// out only as it runs.
const GAPS: [&str; 7] = [
    "unsupported",
    "conversion error",
    "must have",
    "strides len",
    "stride values",
    "pad values",
    "dilation values",
];

pub struct Embedded {
    threads: usize,
    /// One for all models, started with the first.
    pool: OnceLock<Arc<ThreadPool>>,
}

#[derive(Clone)]
pub struct Runner {
    model: Arc<Model>,
    pool: Arc<ThreadPool>,
    /// rten does not tell INT64 and BOOL from INT32.
    output_types: Vec<(String, DataType)>,
}

impl Embedded {
    pub const NAME: &str = "rten (built in)";

    pub fn new(threads: usize) -> Self {
        Self { threads, pool: OnceLock::new() }
    }

    pub fn open(&self, file: &Path, graph: &Graph, config: &ModelConfig) -> Result<Runner> {
        let refuse = |why: &dyn Display| {
            Error::unsupported(format!(
                "ONNX Runtime was not found, and the built-in rten cannot run this model exactly: {why}; {FIX}"
            ))
        };
        if let Some(reason) = &graph.inexact_on_rten {
            return Err(refuse(&format_args!("it {reason}")));
        }
        if let Some(input) = config
            .input
            .iter()
            .find(|input| !graph.required_inputs().any(|port| port.name == input.name))
        {
            return Err(refuse(&format_args!("input '{}' overrides an initializer", input.name)));
        }
        let pool = Arc::clone(self.pool.get_or_init(|| {
            tracing::warn!("ONNX Runtime was not found, so ONNX models run on the built-in rten; for more speed and more models, {FIX}");
            Arc::new(ThreadPool::with_num_threads(self.threads))
        }));
        let tuning = config.parameters.keys().map(String::as_str);
        for key in tuning.chain(
            config.optimization.iter().filter_map(|all| all.graph.map(|_| "optimization.graph")),
        ) {
            tracing::warn!("model '{}': '{key}' has no effect on rten", config.name);
        }
        let load = || {
            let mut options = ModelOptions::with_all_ops();
            // By path, rten finds weights that are in other files, but insists on the extension.
            match file.extension().is_some_and(|extension| extension == "onnx") {
                true => {
                    options.prepack_weights(true).load_file(file).map_err(|error| refuse(&error))
                }
                false => options
                    .load(std::fs::read(file).map_err(|error| refuse(&error))?)
                    .map_err(|error| refuse(&error)),
            }
        };
        let output_types = graph
            .outputs
            .iter()
            .filter_map(|port| Some((port.name.clone(), port.data_type().ok()?)));
        let mut runner =
            Runner { model: Arc::new(pool.run(load)?), pool, output_types: output_types.collect() };
        // Any other failure of the trial may be the fault of its made-up inputs.
        match runner.trial(graph, config) {
            Err(error) if GAPS.iter().any(|gap| error.message().contains(gap)) => {
                Err(refuse(&error.message().split(HINT).next().unwrap_or_default()))
            }
            _ => Ok(runner),
        }
    }
}

impl Runner {
    /// Runs the model on zeros, with every variable dimension at 1.
    fn trial(&mut self, graph: &Graph, config: &ModelConfig) -> Result<Vec<Named>> {
        const MAX_ELEMENTS: usize = 1 << 24;
        let inputs = graph.required_inputs().map(|port| {
            let data_type = port.data_type().map_err(Error::internal)?;
            let shape =
                Shape::new(port.dims.iter().flatten().map(|dim| dim.unsigned_abs() as usize))?;
            let zeros = vec![
                0;
                shape.element_count().min(MAX_ELEMENTS)
                    * data_type.byte_size().unwrap_or(0)
            ];
            Ok(Named {
                name: port.name.as_str().into(),
                tensor: Tensor::new(data_type, shape, zeros)?,
            })
        });
        let outputs = config.output.iter().map(|output| RequestedOutput {
            name: output.name.as_str().into(),
            ..Default::default()
        });
        let (mut inputs, outputs): (Vec<_>, Vec<_>) =
            (inputs.collect::<Result<_>>()?, outputs.collect());
        call_contained(self, &mut inputs, &outputs)
    }
}

impl Function for Runner {
    fn call(&mut self, inputs: &mut [Named], outputs: &[RequestedOutput]) -> Result<Vec<Named>> {
        let node = |name: &str| self.model.node_id(name).map_err(failed);
        let feeds = inputs.iter().map(|Named { name, tensor }| {
            let value =
                to_value(tensor).map_err(|error| error.context(format_args!("input '{name}'")))?;
            Ok((node(name)?, value.into()))
        });
        let fetches: Vec<_> =
            outputs.iter().map(|output| node(&output.name)).collect::<Result<_>>()?;
        let options = RunOptions::default().with_thread_pool(Some(Arc::clone(&self.pool)));
        let values = self
            .model
            .run(feeds.collect::<Result<_>>()?, &fetches, Some(options))
            .map_err(failed)?;
        let named = outputs.iter().zip(values).map(|(RequestedOutput { name, .. }, value)| {
            let declared = self.output_types.iter().find(|(known, _)| name == known);
            let (_, data_type) =
                declared.ok_or_else(|| failed(format_args!("no output '{name}'")))?;
            Ok(Named { name: name.clone(), tensor: to_tensor(value, *data_type)? })
        });
        named.collect()
    }

    /// Each call waits for rten's own threads.
    fn cost_follows_shapes(&self) -> bool {
        false
    }
}

fn failed(error: impl Display) -> Error {
    match error.to_string() {
        // As ONNX Runtime does, blame the request for an index that is out of range.
        message if message.contains("out of range") => Error::invalid(format!("rten: {message}")),
        message => Error::internal(format!("rten: {message}{HINT}{FIX}")),
    }
}

fn to_value(tensor: &Tensor) -> Result<Value> {
    fn read<T, const N: usize>(
        bytes: &[u8],
        element: impl Fn([u8; N]) -> T,
    ) -> impl Iterator<Item = T> {
        bytes.as_chunks().0.iter().copied().map(element)
    }
    let (bytes, shape) = (tensor.buffer().to_bytes(), &**tensor.shape());
    let narrow = |value: i64| {
        i32::try_from(value).map_err(|_| {
            Error::invalid(format!(
                "{value} does not fit the 32 bits that the built-in rten has for INT64; {FIX}"
            ))
        })
    };
    match tensor.data_type() {
        DataType::Fp32 => {
            Value::from_shape(shape, read(&bytes, f32::from_le_bytes).collect()).map_err(failed)
        }
        DataType::Int32 => {
            Value::from_shape(shape, read(&bytes, i32::from_le_bytes).collect()).map_err(failed)
        }
        DataType::Int64 => Value::from_shape(
            shape,
            read(&bytes, i64::from_le_bytes).map(narrow).collect::<Result<_>>()?,
        )
        .map_err(failed),
        DataType::Bool => {
            Value::from_shape(shape, read(&bytes, |[byte]| i32::from(byte != 0)).collect())
                .map_err(failed)
        }
        DataType::Int8 => {
            Value::from_shape(shape, read(&bytes, i8::from_le_bytes).collect()).map_err(failed)
        }
        DataType::Uint8 => Value::from_shape(shape, bytes.to_vec()).map_err(failed),
        other => Err(failed(format_args!("it has no {other}"))),
    }
}

fn to_tensor(value: Value, data_type: DataType) -> Result<Tensor> {
    fn write<T: Clone, const N: usize>(
        tensor: rten_tensor::Tensor<T>,
        data_type: DataType,
        element: impl Fn(T) -> [u8; N],
    ) -> Result<Tensor> {
        let shape = Shape::new(tensor.shape().iter().copied())?;
        let bytes: Vec<_> = tensor.into_data().into_iter().map(element).collect();
        Tensor::new(data_type, shape, bytes.into_flattened())
    }
    match (value, data_type) {
        (Value::FloatTensor(tensor), DataType::Fp32) => write(tensor, data_type, f32::to_le_bytes),
        (Value::Int32Tensor(tensor), DataType::Int32) => write(tensor, data_type, i32::to_le_bytes),
        (Value::Int32Tensor(tensor), DataType::Int64) => {
            write(tensor, data_type, |value| i64::from(value).to_le_bytes())
        }
        (Value::Int32Tensor(tensor), DataType::Bool) => {
            write(tensor, data_type, |value| [u8::from(value != 0)])
        }
        (Value::Int8Tensor(tensor), DataType::Int8) => write(tensor, data_type, i8::to_le_bytes),
        (Value::UInt8Tensor(tensor), DataType::Uint8) => write(tensor, data_type, u8::to_le_bytes),
        (value, _) => {
            Err(failed(format_args!("it gave {} for an output of {data_type}", value.dtype())))
        }
    }
}
