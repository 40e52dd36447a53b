//! Turns an inference message into a request and submits it, and turns a response into a message.

use std::{collections::BTreeMap, sync::Arc};

use bytes::Bytes;
use despina_core::{CallContext, Model, Name, NamedTensor, Request, Response, Responses};
use despina_plane::{REFERENCE_PARAMETER, REFERENCE_THRESHOLD_PARAMETER};
use despina_proto::{
    InferParameter, ModelInferRequest, ModelInferResponse, model_infer_request::InferInputTensor,
    model_infer_response::InferOutputTensor,
};
use despina_tensor::{Buffer, Error, Result, Shape, Tensor};

use super::{
    connection::GrpcConnection, contents, prefetch::Prefetched, received::ReceivedRequest,
    wire_parameter,
};
use crate::{
    Principal,
    parameters::{self, TensorParameters, about_tensor},
    regions::ReachableRegions,
    server::names_version,
};

/// The fields that each response repeats from its request.
#[derive(Clone, Default)]
pub struct RequestIdentity {
    pub model_name: String,
    pub model_version: String,
    pub id: String,
}

impl RequestIdentity {
    /// Moves the fields out of `message`, which leaves them empty there.
    pub fn take(message: &mut ModelInferRequest) -> Self {
        Self {
            model_name: std::mem::take(&mut message.model_name),
            model_version: std::mem::take(&mut message.model_version),
            id: std::mem::take(&mut message.id),
        }
    }
}

/// A request that a model has accepted. Drop `model` soon, since it cannot be unloaded until then.
pub struct SubmittedRequest {
    pub responses: Responses,
    pub model: Arc<Model>,
}

/// The gRPC methods that carry inference requests. Only a stream can serve a decoupled model.
#[derive(Clone, Copy, PartialEq)]
pub enum InferMethod {
    Unary,
    Stream,
}

/// Submits a request to its model. The identity is returned even if that fails, since a stream
/// sends it with the error.
pub fn submit(
    connection: &GrpcConnection,
    context: &CallContext,
    received: ReceivedRequest,
    prefetched: Result<Prefetched>,
    method: InferMethod,
) -> (RequestIdentity, Result<SubmittedRequest>) {
    // The charge is held until the model's queue counts the request.
    let ReceivedRequest { mut message, principal, mut step, contents_error, charge: _charge } =
        received;
    let mut identity = RequestIdentity::take(&mut message);
    let submitted = prefetched.and_then(|prefetched| {
        let model = connection.server.model(&identity.model_name, &identity.model_version)?;
        if model.is_decoupled() && method == InferMethod::Unary {
            return Err(Error::unsupported(format!(
                "model '{}' is decoupled; call it with ModelStreamInfer",
                model.name()
            )));
        }
        if let Some(error) = contents_error {
            return Err(error);
        }
        let names_version = names_version(&identity.model_version);
        identity.model_version = itoa::Buffer::new().format(model.version()).to_owned();
        let mut request =
            to_request(connection, principal, message, prefetched, identity.id.as_str().into())?;
        request.names_version = names_version;
        if let Some(step) = &mut step {
            step.submitted();
        }
        Ok(SubmittedRequest { responses: model.submit_in(context, request), model })
    });
    (identity, submitted)
}

/// Builds the model's request from a message, and from the inputs that were fetched for it.
fn to_request(
    connection: &GrpcConnection,
    principal: Principal,
    message: ModelInferRequest,
    prefetched: Prefetched,
    id: Name,
) -> Result<Request> {
    let regions = connection.server.reachable_regions(principal);
    let mut referenced_inputs = prefetched.inputs.into_iter();
    parameters::check_count("inputs and outputs", message.inputs.len() + message.outputs.len())?;
    let mut request = Request {
        id,
        tenant: principal.tenant,
        inputs: Vec::with_capacity(message.inputs.len()),
        ..Default::default()
    };
    for (key, value) in message.parameters {
        match key.as_str() {
            REFERENCE_THRESHOLD_PARAMETER => {
                request.output_allocator = Some(connection.output_allocator(value)?)
            }
            _ => parameters::apply(&mut request, &key, wire_parameter::decode(&key, value)?)?,
        }
    }
    let raw_count = message.raw_input_contents.len();
    let mut raw = (raw_count > 0).then(|| message.raw_input_contents.into_iter());
    // Some clients leave an empty entry for an input that is in shared memory.
    let has_placeholders = raw_count == message.inputs.len();
    for mut input in message.inputs {
        let name = Name::from(std::mem::take(&mut input.name));
        let has_reference = input.parameters.contains_key(REFERENCE_PARAMETER);
        let referenced = if has_reference { referenced_inputs.next() } else { None };
        let is_out_of_band = contents::is_out_of_band(&input);
        let tensor = input_tensor(regions, input, referenced, raw.as_mut())
            .map_err(about_tensor("input", &name))?;
        if has_placeholders
            && is_out_of_band
            && let Some(raw) = &mut raw
        {
            raw.next();
        }
        request.inputs.push(NamedTensor { name, tensor });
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
        request.outputs.push(wanted.map_err(about_tensor("output", &output.name))?);
    }
    Ok(request)
}

/// Builds an input from the one source that holds its bytes: shared memory, a reference, the next
/// entry of `raw_input_contents`, or its typed `contents`.
fn input_tensor(
    regions: ReachableRegions<'_>,
    input: InferInputTensor,
    referenced: Option<Buffer>,
    raw: Option<&mut impl Iterator<Item = Bytes>>,
) -> Result<Tensor> {
    let data_type = input.datatype.parse()?;
    let shape = Shape::from_signed(&input.shape)?;
    let contents = input.contents.unwrap_or_default();
    let has_contents = !contents::is_empty(&contents);
    let out_of_band = match (tensor_parameters(input.parameters)?.lease(regions)?, referenced) {
        (Some(_), Some(_)) => {
            return Err(Error::invalid("it has both a reference and shared memory; use one"));
        }
        (lease, referenced) => lease.map(Buffer::Shared).or(referenced),
    };
    let buffer: Buffer = match (out_of_band, raw) {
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
        parameters.set(&key, &wire_parameter::decode(&key, value)?)?;
    }
    Ok(parameters)
}

/// Returns the response if one gRPC message can hold it, and otherwise an error.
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

/// Turns a response into a message. The response must have passed [`check_size`].
pub fn encode(
    connection: &GrpcConnection,
    identity: RequestIdentity,
    mut response: Response,
) -> ModelInferResponse {
    let model_version =
        response.take_version().map_or(identity.model_version, |version| version.to_string());
    // Triton's C++ client looks up an entry for every output, even one in shared memory.
    let raw = response.outputs.iter().map(|output| match output.tensor.buffer() {
        Buffer::Host(bytes) => bytes.clone(),
        Buffer::Shared(_) => Bytes::new(),
    });
    let raw_output_contents: Vec<_> = raw.collect();
    let outputs = response.outputs.iter().map(|NamedTensor { name, tensor }| InferOutputTensor {
        name: name.as_str().to_owned(),
        datatype: tensor.data_type().name().to_owned(),
        shape: tensor.shape().signed().collect(),
        parameters: match tensor.buffer() {
            Buffer::Shared(lease) => connection.offer(lease).into_iter().collect(),
            Buffer::Host(_) => BTreeMap::new(),
        },
        ..Default::default()
    });
    ModelInferResponse {
        model_name: identity.model_name,
        model_version,
        id: identity.id,
        outputs: outputs.collect(),
        parameters: response
            .parameters
            .into_iter()
            .map(|(key, value)| (key.into(), wire_parameter::encode(value)))
            .collect(),
        raw_output_contents,
    }
}
