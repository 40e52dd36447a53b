//! Runs the sample requests of a config's `model_warmup` on an instance before it serves.

use std::{collections::HashSet, iter, sync::Arc};

use despina_proto::{
    ModelConfig, ModelWarmup,
    model_warmup::{Input, input::InputDataType},
};
use despina_tensor::{BufferMut, DataType, Error, Result, Shape, Tensor, strings};

use super::{instance::Instance, sequence_batcher::ImplicitInputs};
use crate::{
    Event, NamedTensor, Reply, Request, Sequence, SequenceId,
    backend::{Job, StartContext},
    config,
    delivery::Delivery,
};

const MAX_INPUT_BYTES: usize = 2 << 30;

/// Runs each of the config's samples on the instance, and stops at the first that fails.
/// `implicit_inputs` is `Some` for a model that has a sequence batcher.
pub(super) fn warm_up(
    context: &StartContext<'_>,
    implicit_inputs: Option<&ImplicitInputs>,
    instance: &mut dyn Instance,
) -> Result<()> {
    for sample in &context.config.model_warmup {
        run_sample(context, implicit_inputs, sample, instance)
            .map_err(|error| error.context(format_args!("model_warmup '{}'", sample.name)))?;
    }
    Ok(())
}

fn run_sample(
    context: &StartContext<'_>,
    implicit_inputs: Option<&ImplicitInputs>,
    sample: &ModelWarmup,
    instance: &mut dyn Instance,
) -> Result<()> {
    let rows = context.signature.is_batched().then_some(sample.batch_size.max(1) as usize);
    // A sample may also give inputs that the server supplies, such as controls. The signature would
    // refuse those, so they are added after it has checked the others.
    let mut inputs = Vec::new();
    let mut server_inputs = Vec::new();
    for (name, input) in &sample.inputs {
        let tensor = make_input(context, input, rows)
            .map_err(|error| error.context(format_args!("input '{name}'")))?;
        let input = NamedTensor { name: name.into(), tensor };
        if context.signature.input(name).is_ok() {
            inputs.push(input);
        } else {
            server_inputs.push(input);
        }
    }
    context.signature.sort_inputs(&mut inputs);
    if let Some(implicit_inputs) = implicit_inputs {
        add_missing_sequence_inputs(&mut server_inputs, implicit_inputs, rows.unwrap_or(1))?;
    }
    // The instance computes each `batch_input` from the other inputs.
    server_inputs.retain(|input| !is_batch_input(context.config, &input.name));

    for _ in 0..sample.count.max(1) {
        context.cancellation.check()?;
        // The request gets statistics of its own, so that the model's do not count it.
        let (reply, mut responses) =
            Reply::new(Delivery::new(Arc::clone(context.signature)), Arc::default());
        let request = Request { inputs: inputs.clone(), ..Default::default() };
        if let Some(mut job) = Job::admit(context.signature, request, reply) {
            job.request.inputs.extend(server_inputs.iter().cloned());
            // Nothing reads the responses while the model runs. The hold keeps the model from
            // waiting for a reader.
            let _hold = job.reply.hold();
            instance.execute(&mut vec![job]);
        }
        loop {
            if let Event::End(end) = responses.wait() {
                end?;
                break;
            }
        }
    }
    Ok(())
}

/// Adds the controls and states that a sample leaves out, as for a sequence of one request.
fn add_missing_sequence_inputs(
    inputs: &mut Vec<NamedTensor>,
    implicit_inputs: &ImplicitInputs,
    rows: usize,
) -> Result<()> {
    let given: HashSet<_> = inputs.iter().map(|input| input.name.clone()).collect();
    let only_step = Sequence { id: Some(SequenceId::Number(1)), starts: true, ends: true };
    let controls = implicit_inputs.controls.tensors(&only_step)?;
    for NamedTensor { name, tensor } in controls.iter().chain(implicit_inputs.states.initial()) {
        if !given.contains(name) {
            let tensor = Tensor::join(iter::repeat_n(tensor, rows))?;
            inputs.push(NamedTensor { name: name.clone(), tensor });
        }
    }
    Ok(())
}

fn is_batch_input(config: &ModelConfig, name: &str) -> bool {
    config.batch_input.iter().flat_map(|input| &input.target_name).any(|target| target == name)
}

/// Makes one of a sample's inputs. The config describes one row, which is repeated `rows` times.
/// `rows` is `None` for a model that has no batch dimension.
fn make_input(context: &StartContext<'_>, input: &Input, rows: Option<usize>) -> Result<Tensor> {
    let data_type = config::tensor_data_type(input.data_type())
        .ok_or_else(|| Error::invalid("data_type is missing"))?;
    let row_shape = Shape::from_signed(&input.dims)?;
    let shape = Shape::new(rows.into_iter().chain(row_shape.iter().copied()))?;
    let row_count = rows.unwrap_or(1);
    // A string is a length and then its bytes, so a zeroed length is an empty string.
    let element_bytes = data_type.byte_size().unwrap_or(strings::PREFIX_BYTES);
    if shape.element_count() * element_bytes > MAX_INPUT_BYTES {
        return Err(Error::invalid(format!(
            "shape {shape} is over the limit of {MAX_INPUT_BYTES} bytes"
        )));
    }
    let mut row = vec![0; row_shape.element_count() * element_bytes];
    match &input.input_data_type {
        Some(InputDataType::InputDataFile(file)) => {
            let path = context.folder.join("warmup").join(file);
            // As in Triton, a file of numbers may be longer than needed.
            let max_bytes =
                if data_type == DataType::Bytes { MAX_INPUT_BYTES / row_count } else { row.len() };
            row = crate::files::read_prefix(&path, max_bytes)?;
        }
        Some(InputDataType::RandomData(_)) => randomise(data_type, &mut row),
        Some(InputDataType::ZeroData(_)) | None => {}
    }
    let mut buffer = BufferMut::with_capacity(row.len() * row_count);
    for _ in 0..row_count {
        buffer.extend_from_slice(&row);
    }
    Tensor::new(data_type, shape, buffer.freeze())
}

/// Fills zeroed elements with floats from 0 to 1, or with integers that are 0 or 1. Strings stay
/// empty. Random bits would make NaNs and indices that are out of range, and so fail the load.
fn randomise(data_type: DataType, bytes: &mut [u8]) {
    let mut random = fastrand::Rng::with_seed(0);
    for element in bytes.chunks_exact_mut(data_type.byte_size().unwrap_or(1)) {
        match data_type {
            DataType::Bytes => return,
            DataType::Fp16 => {
                element.copy_from_slice(&half::f16::from_f32(random.f32()).to_le_bytes())
            }
            DataType::Bf16 => {
                element.copy_from_slice(&half::bf16::from_f32(random.f32()).to_le_bytes())
            }
            DataType::Fp32 => element.copy_from_slice(&random.f32().to_le_bytes()),
            DataType::Fp64 => element.copy_from_slice(&random.f64().to_le_bytes()),
            _ => element[0] = random.bool().into(),
        }
    }
}
