//! Ragged batches: inputs of different sizes go end to end, with `batch_input`s that tell them apart.

use std::collections::{HashMap, HashSet};

use despina_proto::{BatchInput, ModelConfig, batch_input::Kind};
use despina_tensor::{DataType, Error, Result, Shape, Tensor};

use crate::{Name, Named, backend::Job, config};

#[derive(Clone, Default)]
pub(super) struct Ragged {
    inputs: HashSet<Name>,
    batch_inputs: Vec<BatchInput>,
    /// Each `batch_output`, with the input whose sizes it has.
    scattered: HashMap<Name, Name>,
}

impl Ragged {
    pub fn new(config: &ModelConfig) -> Self {
        let ragged = config::ragged_names(config);
        let inputs = config.input.iter().filter(|input| ragged.contains(input.name.as_str()));
        let scattered = config.batch_output.iter().flat_map(|it| {
            it.target_name.iter().map(|target| (target.into(), (&it.source_input[0]).into()))
        });
        Self {
            inputs: inputs.map(|input| input.name.as_str().into()).collect(),
            batch_inputs: config.batch_input.clone(),
            scattered: scattered.collect(),
        }
    }

    pub fn is_used(&self) -> bool {
        !(self.inputs.is_empty() && self.batch_inputs.is_empty() && self.scattered.is_empty())
    }

    pub fn scatters(&self, output: &str) -> bool {
        self.scattered.contains_key(output)
    }

    pub fn join(&self, jobs: &[Job]) -> Result<Vec<Named>> {
        let mut joined = Vec::new();
        for (at, Named { name, .. }) in jobs[0].request.inputs.iter().enumerate() {
            let mut parts =
                Vec::from_iter(jobs.iter().map(|it| it.request.inputs[at].tensor.clone()));
            if self.inputs.contains(name) {
                parts.iter_mut().try_for_each(flatten)?;
            }
            let tensor =
                if parts.len() == 1 { parts.remove(0) } else { Tensor::join(parts.iter())? };
            joined.push(Named { name: name.clone(), tensor });
        }
        for input in &self.batch_inputs {
            let shapes = jobs.iter().map(|job| shape_of(job, &input.source_input[0]));
            let tensor = describe(input, &shapes.collect::<Result<Vec<_>>>()?)?;
            let named = |name: &String| Named { name: name.into(), tensor: tensor.clone() };
            joined.extend(input.target_name.iter().map(named));
        }
        Ok(joined)
    }

    /// Cuts a batch's output into a part for each job.
    pub fn split(&self, Named { name, mut tensor }: Named, jobs: &[Job]) -> Result<Vec<Tensor>> {
        let Some(source) = self.scattered.get(&name) else {
            return jobs.iter().map(|job| tensor.split_rows(job.rows)).collect();
        };
        // Where its dims are free, a part has the sizes of the job's input.
        let dims = jobs[0].reply.signature().output(&name)?.own_dims();
        let shape = |job| {
            let source = shape_of(job, source)?;
            let size = |(at, &dim): (usize, &i64)| {
                usize::try_from(dim).ok().or(source.get(at).copied()).unwrap_or(1)
            };
            Shape::new(dims.iter().enumerate().map(size))
        };
        let shapes = jobs.iter().map(shape).collect::<Result<Vec<_>>>()?;
        let expected: usize = shapes.iter().map(Shape::element_count).sum();
        if expected != tensor.shape().element_count() {
            return Err(Error::internal(format!(
                "batch_output '{name}' has shape {}, but input '{source}' calls for {expected} elements",
                tensor.shape()
            )));
        }
        flatten(&mut tensor)?;
        let part = |shape: Shape| {
            let mut part = tensor.split_rows(shape.element_count())?;
            part.reshape(shape).map(|()| part)
        };
        shapes.into_iter().map(part).collect()
    }
}

fn flatten(tensor: &mut Tensor) -> Result<()> {
    tensor.reshape(Shape::new([tensor.shape().element_count()])?)
}

fn shape_of<'a>(job: &'a Job, name: &str) -> Result<&'a Shape> {
    let input = job.request.inputs.iter().find(|input| input.name == name);
    input.map(|input| input.tensor.shape()).ok_or_else(|| {
        Error::invalid(format!("the request lacks '{name}', which describes its part of the batch"))
    })
}

fn describe(input: &BatchInput, shapes: &[&Shape]) -> Result<Tensor> {
    let counts = shapes.iter().map(|shape| shape.element_count());
    let totals = counts.clone().scan(0, |total, count| {
        *total += count;
        Some(*total)
    });
    let items =
        shapes.iter().flat_map(|it| it[1..].iter().copied().cycle().take(it[0] * (it.len() - 1)));
    let values: Vec<usize> = match input.kind() {
        Kind::BatchElementCount => counts.collect(),
        Kind::BatchAccumulatedElementCount => totals.collect(),
        Kind::BatchAccumulatedElementCountWithZero => [0].into_iter().chain(totals).collect(),
        Kind::BatchMaxElementCountAsShape => vec![0; counts.max().unwrap_or(0)],
        Kind::BatchItemShape | Kind::BatchItemShapeFlatten => items.collect(),
    };
    let values = values.into_iter();
    let mut tensor = match config::data_type(input.data_type()) {
        Some(kind @ DataType::Fp32) => {
            Tensor::of_elements(kind, values.map(|it| (it as f32).to_le_bytes()))
        }
        Some(kind @ DataType::Int64) => {
            Tensor::of_elements(kind, values.map(|it| (it as i64).to_le_bytes()))
        }
        _ => Tensor::of_elements(DataType::Int32, values.map(|it| (it as i32).to_le_bytes())),
    }?;
    if input.kind() == Kind::BatchItemShape {
        tensor.reshape(Shape::new([shapes.iter().map(|it| it[0]).sum(), shapes[0].len() - 1])?)?;
    }
    Ok(tensor)
}
