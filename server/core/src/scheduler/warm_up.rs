//! `model_warmup`: requests that each instance runs before it serves.

use std::{collections::HashSet, sync::Arc};

use despina_proto::{
    ModelWarmup,
    model_warmup::{Input, input::InputDataType},
};
use despina_tensor::{BufferMut, DataType, Error, Result, Shape, Tensor, strings};

use super::{Instance, sequences::Controls};
use crate::{
    Event, Named, Reply, Request, Sequence, SequenceId,
    backend::{Context, Job},
    config,
    delivery::Delivery,
};

const MAX_INPUT_BYTES: usize = 2 << 30;

pub(super) fn warm_up(
    context: &Context<'_>,
    controls: Option<&Controls>,
    instance: &mut dyn Instance,
) -> Result<()> {
    context.config.model_warmup.iter().try_for_each(|sample| {
        run(context, controls, sample, instance)
            .map_err(|error| error.context(format_args!("model_warmup '{}'", sample.name)))
    })
}

fn run(
    context: &Context<'_>,
    controls: Option<&Controls>,
    sample: &ModelWarmup,
    instance: &mut dyn Instance,
) -> Result<()> {
    let rows = context.signature.is_batched().then_some(sample.batch_size.max(1) as usize);
    let inputs = sample.inputs.iter().map(|(name, input)| {
        let tensor = make_input(context, input, rows)
            .map_err(|error| error.context(format_args!("input '{name}'")))?;
        Ok(Named { name: name.into(), tensor })
    });
    let (mut inputs, mut implicit): (Vec<_>, Vec<_>) =
        (inputs.collect::<Result<Vec<_>>>()?.into_iter())
            .partition(|input| context.signature.input(&input.name).is_ok());
    context.signature.sort_inputs(&mut inputs);
    if let Some(controls) = controls {
        // What the sample leaves out is as for a sequence of one request.
        let alone = Sequence { id: Some(SequenceId::Number(1)), starts: true, ends: true };
        let given = HashSet::<_>::from_iter(implicit.iter().map(|given| given.name.clone()));
        for Named { name, tensor } in controls.tensors(&alone)?.iter().chain(controls.initial()) {
            if !given.contains(name) {
                let tensor = Tensor::join(std::iter::repeat_n(tensor, rows.unwrap_or(1)))?;
                implicit.push(Named { name: name.clone(), tensor });
            }
        }
    }
    // A batch's own inputs are made from the others.
    implicit.retain(|it| {
        !context
            .config
            .batch_input
            .iter()
            .any(|input| input.target_name.iter().any(|name| *name == it.name))
    });
    for _ in 0..sample.count.max(1) {
        context.cancellation.check()?;
        // With statistics of their own, which no one sees.
        let (reply, mut responses) =
            Reply::new(Delivery::new(Arc::clone(context.signature)), Arc::default());
        let request = Request { inputs: inputs.clone(), ..Default::default() };
        if let Some(mut job) = Job::admit(context.signature, request, reply) {
            job.request.inputs.extend(implicit.iter().cloned());
            // Nothing reads while the model runs, so it must not wait for room.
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

/// The config describes one row, which is repeated to fill the batch.
fn make_input(context: &Context<'_>, input: &Input, rows: Option<usize>) -> Result<Tensor> {
    let data_type = config::data_type(input.data_type())
        .ok_or_else(|| Error::invalid("data_type is missing"))?;
    let row_shape = Shape::from_signed(&input.dims)?;
    let shape = Shape::new(rows.into_iter().chain(row_shape.iter().copied()))?;
    // Zeros make empty strings.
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
            let most = MAX_INPUT_BYTES / rows.unwrap_or(1);
            let byte_size = if data_type == DataType::Bytes { most } else { row.len() };
            row = config::read_start(&path, byte_size)?;
        }
        Some(InputDataType::RandomData(_)) => randomise(data_type, &mut row),
        Some(InputDataType::ZeroData(_)) | None => {}
    }
    let mut buffer = BufferMut::with_capacity(row.len() * rows.unwrap_or(1));
    (0..rows.unwrap_or(1)).for_each(|_| buffer.extend_from_slice(&row));
    Tensor::new(data_type, shape, buffer.freeze())
}

/// Floats from 0 to 1, and integers that are 0 or 1: random bits would make NaNs and indices that
/// are out of range, and fail the load.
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
