//! Converts requests, responses and errors to the messages of `cluster.proto`, and back. `resume`
//! does the same for generations that move between workers.

mod resume;

use despina_base::Tenant;
use despina_core::{Event, NamedTensor, Parameter, Parameters, Response, SequenceId, SequenceKey};
use despina_proto::cluster::{
    self as message, AbortRequest, CallEvent, Content, ModelKey, abort_request::Sequence,
    parameter::Value,
};
use despina_tensor::{Error, ErrorCode, ErrorKind, Result, Shape, Tensor};

pub use self::resume::{pack_resumption, unpack_resumption};

/// The most bytes of tensors in one message. Protobuf allows 2 GiB, and this leaves room for the
/// rest.
const MAX_BYTES: usize = i32::MAX as usize - (64 << 20);

/// Encodes tensors and parameters. Tensors in shared memory or on a GPU are copied.
pub fn pack_content(tensors: &[NamedTensor], parameters: Parameters) -> Result<Content> {
    let byte_size: usize = tensors.iter().map(|named| named.tensor.buffer().len()).sum();
    if byte_size > MAX_BYTES {
        return Err(Error::invalid(format!(
            "the tensors take {byte_size} bytes, over a gateway's limit of {MAX_BYTES}; call a worker itself"
        )));
    }
    let tensor = |NamedTensor { name, tensor }: &NamedTensor| {
        let data = tensor.buffer().to_bytes();
        let shape = tensor.shape().signed().collect();
        let name = name.to_string();
        let data_type = tensor.data_type().name().to_owned();
        tensor.buffer().verify().map(|()| message::Tensor { name, data_type, shape, data })
    };
    let parameters = parameters.into_iter().map(|(key, value)| {
        let value = match value {
            Parameter::Bool(value) => Value::Flag(value),
            Parameter::Int(value) => Value::Signed(value),
            Parameter::Uint(value) => Value::Unsigned(value),
            Parameter::Float(value) => Value::Float(value),
            Parameter::Text(value) => Value::Text(value),
            Parameter::Json(value) => Value::Json(value.to_string()),
        };
        message::Parameter { key: key.into(), value: Some(value) }
    });
    let tensors = tensors.iter().map(tensor).collect::<Result<_>>()?;
    Ok(Content { tensors, parameters: parameters.collect() })
}

/// Decodes tensors and parameters. A parameter whose value cannot be read is left out.
pub fn unpack_content(
    Content { tensors, parameters }: Content,
) -> Result<(Vec<NamedTensor>, Parameters)> {
    let tensor = |message::Tensor { name, data_type, shape, data }| {
        let tensor = Tensor::new(data_type.parse()?, Shape::from_signed(&shape)?, data)?;
        Ok(NamedTensor { name: name.into(), tensor })
    };
    let parameters = parameters.into_iter().filter_map(|message::Parameter { key, value }| {
        let value = match value? {
            Value::Flag(value) => Parameter::Bool(value),
            Value::Signed(value) => Parameter::Int(value),
            Value::Unsigned(value) => Parameter::Uint(value),
            Value::Float(value) => Parameter::Float(value),
            Value::Text(value) => Parameter::Text(value),
            Value::Json(value) => Parameter::Json(serde_json::from_str(&value).ok()?),
        };
        Some((key.into(), value))
    });
    Ok((tensors.into_iter().map(tensor).collect::<Result<_>>()?, parameters.collect()))
}

/// Returns the message that tells a worker to abort a sequence.
pub fn pack_abort(model: &ModelKey, SequenceKey { tenant, id }: &SequenceKey) -> AbortRequest {
    let sequence = match id {
        SequenceId::Number(number) => Sequence::Number(*number),
        SequenceId::Text(text) => Sequence::Text(text.to_string()),
    };
    AbortRequest {
        model: model.name.clone(),
        version: model.version,
        tenant: tenant.to_bytes().into(),
        sequence: Some(sequence),
    }
}

/// Returns the sequence that a gateway wants aborted.
pub fn unpack_abort(request: &AbortRequest) -> Result<SequenceKey> {
    let id = match &request.sequence {
        Some(Sequence::Number(number)) => SequenceId::Number(*number),
        Some(Sequence::Text(text)) => SequenceId::Text(text.into()),
        None => return Err(Error::invalid("the gateway named no sequence")),
    };
    Ok(SequenceKey { tenant: unpack_tenant(&request.tenant)?, id })
}

pub fn unpack_tenant(bytes: &[u8]) -> Result<Tenant> {
    Tenant::from_bytes(bytes).ok_or_else(|| Error::invalid("the gateway's tenant cannot be read"))
}

pub fn pack_event(event: Event) -> CallEvent {
    match event {
        Event::Response(response) => pack_response(response),
        Event::End(Ok(Some(response))) => CallEvent { is_end: true, ..pack_response(response) },
        Event::End(Ok(None)) => CallEvent { is_end: true, ..Default::default() },
        // The outermost subject is the model's name, which the gateway's own reply adds again.
        Event::End(Err(error)) => pack_error(&error.without_outer_context()),
    }
}

fn pack_response(Response { outputs, parameters, progress }: Response) -> CallEvent {
    if let Some(progress) = progress {
        let progress = Some(resume::pack_progress(*progress));
        return CallEvent { progress, ..Default::default() };
    }
    match pack_content(&outputs, parameters) {
        Ok(content) => CallEvent { response: Some(content), ..Default::default() },
        Err(error) => pack_error(&error),
    }
}

/// Returns the event that ends a call with this error.
pub fn pack_error(error: &Error) -> CallEvent {
    CallEvent {
        is_end: true,
        code: despina_plane::code_of(error.kind()).into(),
        error: error.message().to_owned(),
        error_code: error.code().map(ErrorCode::name).unwrap_or_default().to_owned(),
        ..Default::default()
    }
}

/// Returns the event's response, if it has one.
pub fn unpack_event(event: CallEvent) -> Result<Option<Response>> {
    if event.code != 0 {
        let kind = despina_plane::kind_of(event.code.into()).unwrap_or(ErrorKind::Internal);
        let error = Error::new(kind, event.error);
        return Err(match ErrorCode::from_name(&event.error_code) {
            Some(code) => error.with_code(code),
            None => error,
        });
    }
    if let Some(progress) = event.progress {
        let progress = Some(Box::new(resume::unpack_progress(progress)));
        return Ok(Some(Response { progress, ..Response::default() }));
    }
    let content = event.response.map(unpack_content).transpose()?;
    Ok(content.map(|(outputs, parameters)| Response::new(outputs, parameters)))
}
