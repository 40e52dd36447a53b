//! Concatenates the inputs of a batch and splits its outputs, including those of a ragged batch.
//!
//! An ordinary input is concatenated along its batch dimension. An input with `allow_ragged_batch`
//! may have another shape in each request, so it is flattened first. The config's `batch_input`s
//! then tell the model where each request's part lies, and its `batch_output`s say how to split an
//! output.

use std::collections::{HashMap, HashSet};

use despina_proto::{BatchInput, ModelConfig, batch_input::Kind};
use despina_tensor::{DataType, Error, Result, Shape, Tensor};

use crate::{Name, NamedTensor, backend::Job, config};

/// How the requests of a batch are laid out in a model's tensors.
#[derive(Clone, Default)]
pub(super) struct BatchLayout {
    ragged_inputs: HashSet<Name>,
    batch_inputs: Vec<BatchInput>,
    /// The name of each `batch_output`, and of the input whose shapes say how to split it.
    batch_outputs: HashMap<Name, Name>,
}

impl BatchLayout {
    pub fn new(config: &ModelConfig) -> Self {
        let ragged_names = config::ragged_names(config);
        let input_names = config.input.iter().map(|input| input.name.as_str());
        let ragged_inputs =
            input_names.filter(|name| ragged_names.contains(name)).map(Name::from).collect();
        let mut batch_outputs = HashMap::new();
        for output in &config.batch_output {
            for target in &output.target_name {
                batch_outputs.insert(Name::from(target), Name::from(&output.source_input[0]));
            }
        }
        Self { ragged_inputs, batch_inputs: config.batch_input.clone(), batch_outputs }
    }

    /// Returns whether the config uses any feature of ragged batches. If it does, even a lone
    /// request must go through [`Self::join`] and [`Self::split`].
    pub fn is_ragged(&self) -> bool {
        !self.ragged_inputs.is_empty()
            || !self.batch_inputs.is_empty()
            || !self.batch_outputs.is_empty()
    }

    pub fn is_batch_output(&self, output: &str) -> bool {
        self.batch_outputs.contains_key(output)
    }

    /// Returns the model's inputs for a batch: the jobs' inputs concatenated, then the
    /// `batch_input`s.
    pub fn join(&self, jobs: &[Job]) -> Result<Vec<NamedTensor>> {
        let mut inputs = Vec::new();
        for (index, NamedTensor { name, .. }) in jobs[0].request.inputs.iter().enumerate() {
            let mut parts: Vec<Tensor> =
                jobs.iter().map(|job| job.request.inputs[index].tensor.clone()).collect();
            if self.ragged_inputs.contains(name) {
                for part in &mut parts {
                    flatten(part)?;
                }
            }
            let tensor =
                if parts.len() == 1 { parts.remove(0) } else { Tensor::join(parts.iter())? };
            inputs.push(NamedTensor { name: name.clone(), tensor });
        }
        for batch_input in &self.batch_inputs {
            let shapes = jobs.iter().map(|job| input_shape(job, &batch_input.source_input[0]));
            let tensor = make_batch_input(batch_input, &shapes.collect::<Result<Vec<_>>>()?)?;
            for name in &batch_input.target_name {
                inputs.push(NamedTensor { name: name.into(), tensor: tensor.clone() });
            }
        }
        Ok(inputs)
    }

    /// Splits one of a batch's outputs into a part for each job.
    pub fn split(&self, output: NamedTensor, jobs: &[Job]) -> Result<Vec<Tensor>> {
        let NamedTensor { name, mut tensor } = output;
        let Some(source) = self.batch_outputs.get(&name) else {
            return jobs.iter().map(|job| tensor.split_rows(job.rows)).collect();
        };
        let dims = jobs[0].reply.signature().output(&name)?.own_dims();
        let shapes = jobs
            .iter()
            .map(|job| fill_variable_dims(dims, input_shape(job, source)?))
            .collect::<Result<Vec<_>>>()?;
        let expected: usize = shapes.iter().map(Shape::element_count).sum();
        if expected != tensor.shape().element_count() {
            return Err(Error::internal(format!(
                "batch_output '{name}' has shape {}, but input '{source}' calls for {expected} elements",
                tensor.shape()
            )));
        }
        flatten(&mut tensor)?;
        let take_part = |shape: Shape| {
            let mut part = tensor.split_rows(shape.element_count())?;
            part.reshape(shape)?;
            Ok(part)
        };
        shapes.into_iter().map(take_part).collect()
    }
}

fn flatten(tensor: &mut Tensor) -> Result<()> {
    tensor.reshape(Shape::new([tensor.shape().element_count()])?)
}

/// Replaces each -1 in `dims` with the size that `source` has there, or with 1 if it has none.
fn fill_variable_dims(dims: &[i64], source: &Shape) -> Result<Shape> {
    Shape::new(dims.iter().enumerate().map(|(axis, &dim)| match usize::try_from(dim) {
        Ok(size) => size,
        Err(_) => source.get(axis).copied().unwrap_or(1),
    }))
}

fn input_shape<'a>(job: &'a Job, name: &str) -> Result<&'a Shape> {
    let input = job.request.inputs.iter().find(|input| input.name == name);
    input.map(|input| input.tensor.shape()).ok_or_else(|| {
        Error::invalid(format!("the request lacks '{name}', which describes its part of the batch"))
    })
}

/// Computes a `batch_input` from the shape that its source input has in each request.
fn make_batch_input(input: &BatchInput, shapes: &[&Shape]) -> Result<Tensor> {
    let counts = shapes.iter().map(|shape| shape.element_count());
    let running_totals = counts.clone().scan(0, |total, count| {
        *total += count;
        Some(*total)
    });
    // An item is one row of a request, so each request repeats its rows' shape once for each row.
    let item_shapes = shapes.iter().flat_map(|shape| {
        let item_shape = &shape[1..];
        item_shape.iter().copied().cycle().take(shape[0] * item_shape.len())
    });
    let values: Vec<usize> = match input.kind() {
        Kind::BatchElementCount => counts.collect(),
        Kind::BatchAccumulatedElementCount => running_totals.collect(),
        Kind::BatchAccumulatedElementCountWithZero => {
            [0].into_iter().chain(running_totals).collect()
        }
        Kind::BatchMaxElementCountAsShape => vec![0; counts.max().unwrap_or(0)],
        Kind::BatchItemShape | Kind::BatchItemShapeFlatten => item_shapes.collect(),
    };
    let values = values.into_iter();
    let mut tensor = match config::tensor_data_type(input.data_type()) {
        Some(DataType::Fp32) => {
            Tensor::of_elements(DataType::Fp32, values.map(|value| (value as f32).to_le_bytes()))
        }
        Some(DataType::Int64) => {
            Tensor::of_elements(DataType::Int64, values.map(|value| (value as i64).to_le_bytes()))
        }
        _ => Tensor::of_elements(DataType::Int32, values.map(|value| (value as i32).to_le_bytes())),
    }?;
    if input.kind() == Kind::BatchItemShape {
        let items = shapes.iter().map(|shape| shape[0]).sum();
        let item_rank = shapes[0].len() - 1;
        tensor.reshape(Shape::new([items, item_rank])?)?;
    }
    Ok(tensor)
}
