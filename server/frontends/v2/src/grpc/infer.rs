//! Inference messages to requests, and responses back to messages.

use std::{collections::BTreeMap, sync::Arc};

use bytes::Bytes;
use despina_core::CallContext;
use despina_core::{Model, Name, Named, Parameter, Request, Response, Responses};
use despina_plane::{REFERENCE, THRESHOLD};
use despina_proto::{
    InferParameter, ModelInferRequest, ModelInferResponse, infer_parameter::ParameterChoice,
    model_infer_request::InferInputTensor, model_infer_response::InferOutputTensor,
};
use despina_tensor::{Buffer, Error, Quoted, Result, Shape, Tensor};

use super::{
    caller::{Arrival, Caller, Taken},
    contents,
};
use crate::{
    Principal,
    parameters::{self, TensorParameters, about},
    regions::Reachable,
    server::names_version,
};

/// What each response to a request repeats.
#[derive(Clone, Default)]
pub struct Head {
    pub model_name: String,
    pub model_version: String,
    pub id: String,
}

impl Head {
    pub fn take(message: &mut ModelInferRequest) -> Self {
        Self {
            model_name: std::mem::take(&mut message.model_name),
            model_version: std::mem::take(&mut message.model_version),
            id: std::mem::take(&mut message.id),
        }
    }
}

/// A request that a model has taken. Drop its model soon, which otherwise cannot be unloaded.
pub struct Submitted {
    pub responses: Responses,
    pub model: Arc<Model>,
}

pub fn submit(
    caller: &Caller,
    context: &CallContext,
    Arrival { mut message, principal, mut step, fault, charge: _charge }: Arrival,
    taken: Result<Taken>,
    streaming: bool,
) -> (Head, Result<Submitted>) {
    let mut head = Head::take(&mut message);
    let submitted = taken.and_then(|taken| {
        let model = caller.server.model(&head.model_name, &head.model_version)?;
        if model.is_decoupled() && !streaming {
            return Err(Error::unsupported(format!(
                "model '{}' is decoupled; call it with ModelStreamInfer",
                model.name()
            )));
        }
        fault.map_or(Ok(()), Err)?;
        let names_version = names_version(&head.model_version);
        head.model_version = itoa::Buffer::new().format(model.version()).to_owned();
        let mut request = decode(caller, principal, message, taken, head.id.as_str().into())?;
        request.names_version = names_version;
        step.iter_mut().for_each(|step| step.submitted());
        Ok(Submitted { responses: model.submit_in(context, request), model })
    });
    (head, submitted)
}

fn decode(
    caller: &Caller,
    principal: Principal,
    message: ModelInferRequest,
    taken: Taken,
    id: Name,
) -> Result<Request> {
    let (regions, mut taken) = (caller.server.reachable(principal), taken.inputs.into_iter());
    parameters::check_count("inputs and outputs", message.inputs.len() + message.outputs.len())?;
    let mut request = Request {
        id,
        tenant: principal.tenant,
        inputs: Vec::with_capacity(message.inputs.len()),
        ..Default::default()
    };
    for (key, value) in message.parameters {
        match key.as_str() {
            THRESHOLD => request.outbox = Some(caller.outbox(value)?),
            _ => parameters::apply(&mut request, &key, parameter(&key, value)?)?,
        }
    }
    let raw_count = message.raw_input_contents.len();
    let mut raw = (raw_count > 0).then(|| message.raw_input_contents.into_iter());
    // Some clients leave an empty entry for an input that is in shared memory.
    let has_placeholders = raw_count == message.inputs.len();
    for mut input in message.inputs {
        let name = Name::from(std::mem::take(&mut input.name));
        let taken = if input.parameters.contains_key(REFERENCE) { taken.next() } else { None };
        let input_is_shared = contents::is_elsewhere(&input);
        let tensor =
            input_tensor(regions, input, taken, raw.as_mut()).map_err(about("input", &name))?;
        if has_placeholders && input_is_shared {
            raw.as_mut().and_then(Iterator::next);
        }
        request.inputs.push(Named { name, tensor });
    }
    if let Some(extra @ 1..) = raw.map(Iterator::count) {
        let expected = raw_count - extra;
        return Err(Error::invalid(format!(
            "raw_input_contents has {raw_count} entries, but {expected} inputs are not in shared memory"
        )));
    }
    for output in message.outputs {
        let wanted = tensor_parameters(output.parameters)
            .and_then(|parameters| parameters.output(output.name.as_str().into(), regions));
        request.outputs.push(wanted.map_err(about("output", &output.name))?);
    }
    Ok(request)
}

fn input_tensor(
    regions: Reachable<'_>,
    input: InferInputTensor,
    taken: Option<Buffer>,
    raw: Option<&mut impl Iterator<Item = Bytes>>,
) -> Result<Tensor> {
    let (data_type, shape) = (input.datatype.parse()?, Shape::from_signed(&input.shape)?);
    let contents = input.contents.unwrap_or_default();
    let has_contents = !contents::is_empty(&contents);
    let placed = match (tensor_parameters(input.parameters)?.lease(regions)?, taken) {
        (Some(_), Some(_)) => {
            return Err(Error::invalid("it has both a reference and shared memory; use one"));
        }
        (lease, taken) => lease.map(Buffer::Shared).or(taken),
    };
    let buffer: Buffer = match (placed, raw) {
        (Some(_), _) if has_contents => {
            return Err(Error::invalid("it has both contents and shared memory; use one"));
        }
        (Some(buffer), _) => buffer,
        (None, Some(_)) if has_contents => {
            return Err(Error::invalid(
                "it has contents, but the request has raw_input_contents; use one for all inputs",
            ));
        }
        (None, Some(raw)) => raw
            .next()
            .ok_or_else(|| Error::invalid("raw_input_contents has no entry left for it"))?
            .into(),
        (None, None) => contents::to_bytes(data_type, &shape, &contents)?.into(),
    };
    Tensor::new(data_type, shape, buffer)
}

fn tensor_parameters(map: BTreeMap<String, InferParameter>) -> Result<TensorParameters> {
    let mut parameters = TensorParameters::default();
    for (key, value) in map {
        parameters.set(&key, &parameter(&key, value)?)?;
    }
    Ok(parameters)
}

pub fn parameter(key: &str, value: InferParameter) -> Result<Parameter> {
    Ok(match value.parameter_choice {
        Some(ParameterChoice::BoolParam(value)) => Parameter::Bool(value),
        Some(ParameterChoice::Int64Param(value)) => Parameter::Int(value),
        Some(ParameterChoice::Uint64Param(value)) => Parameter::Uint(value),
        Some(ParameterChoice::DoubleParam(value)) => Parameter::Float(value),
        Some(ParameterChoice::StringParam(value)) => Parameter::Text(value),
        None => return Err(Error::invalid(format!("parameter {} has no value", Quoted(key)))),
    })
}

pub fn wire_parameter(value: Parameter) -> InferParameter {
    let choice = match value.encoded() {
        structure @ Parameter::Json(_) => return wire_parameter(structure),
        Parameter::Bool(value) => ParameterChoice::BoolParam(value),
        Parameter::Int(value) => ParameterChoice::Int64Param(value),
        Parameter::Uint(value) => ParameterChoice::Uint64Param(value),
        Parameter::Float(value) => ParameterChoice::DoubleParam(value),
        Parameter::Text(value) => ParameterChoice::StringParam(value),
    };
    InferParameter { parameter_choice: Some(choice) }
}

/// Passes a response that one message can hold.
pub fn check_size(response: Response) -> Result<Response> {
    let sizes = response.outputs.iter().map(|output| match output.tensor.buffer() {
        Buffer::Host(bytes) => bytes.len(),
        Buffer::Shared(_) => 0,
    });
    let byte_size: usize = sizes.sum();
    if byte_size > i32::MAX as usize {
        return Err(Error::invalid(format!(
            "the outputs take {byte_size} bytes, over gRPC's limit of 2 GiB; put them in shared memory, or take them by reference"
        )));
    }
    Ok(response)
}

/// The response must have passed [`check_size`].
pub fn encode(caller: &Caller, head: Head, mut response: Response) -> ModelInferResponse {
    let model_version = response.take_version().map_or(head.model_version, |it| it.to_string());
    // Triton's C++ client looks up an entry for every output, even one in shared memory.
    let raw = response.outputs.iter().map(|output| match output.tensor.buffer() {
        Buffer::Host(bytes) => bytes.clone(),
        Buffer::Shared(_) => Bytes::new(),
    });
    let raw_output_contents: Vec<_> = raw.collect();
    let outputs = response.outputs.iter().map(|Named { name, tensor }| InferOutputTensor {
        name: name.as_str().to_owned(),
        datatype: tensor.data_type().name().to_owned(),
        shape: tensor.shape().signed().collect(),
        parameters: match tensor.buffer() {
            Buffer::Shared(lease) => caller.offer(lease).into_iter().collect(),
            Buffer::Host(_) => BTreeMap::new(),
        },
        ..Default::default()
    });
    ModelInferResponse {
        model_name: head.model_name,
        model_version,
        id: head.id,
        outputs: outputs.collect(),
        parameters: response
            .parameters
            .into_iter()
            .map(|(key, value)| (key.into(), wire_parameter(value)))
            .collect(),
        raw_output_contents,
    }
}
