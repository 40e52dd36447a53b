//! Tensors, parameters and ends, to messages and back.

use despina_core::{
    Event, Named, Parameter, Parameters, Response, SequenceId, SequenceKey, Tenant,
};
use despina_proto::cluster::{self as wire, Content, Missed, ModelKey, missed, parameter::Value};
use despina_tensor::{Error, ErrorCode, ErrorKind, Result, Shape, Tensor};

use crate::wire_resume;

/// Protobuf has no larger message.
const MAX_BYTES: usize = i32::MAX as usize - (64 << 20);

/// Copies what is in shared memory or on a GPU.
pub fn pack(tensors: &[Named], parameters: Parameters) -> Result<Content> {
    let byte_size: usize = tensors.iter().map(|it| it.tensor.buffer().len()).sum();
    if byte_size > MAX_BYTES {
        return Err(Error::invalid(format!(
            "the tensors take {byte_size} bytes, over a gateway's limit of {MAX_BYTES}; call a worker itself"
        )));
    }
    let tensor = |Named { name, tensor }: &Named| {
        let (data, shape) = (tensor.buffer().to_bytes(), tensor.shape().signed().collect());
        let (name, data_type) = (name.to_string(), tensor.data_type().name().to_owned());
        tensor.buffer().verify().map(|()| wire::Tensor { name, data_type, shape, data })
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
        wire::Parameter { key: key.into(), value: Some(value) }
    });
    let tensors = tensors.iter().map(tensor).collect::<Result<_>>()?;
    Ok(Content { tensors, parameters: parameters.collect() })
}

pub fn unpack(Content { tensors, parameters }: Content) -> Result<(Vec<Named>, Parameters)> {
    let tensor = |wire::Tensor { name, data_type, shape, data }| {
        let tensor = Tensor::new(data_type.parse()?, Shape::from_signed(&shape)?, data)?;
        Ok(Named { name: name.into(), tensor })
    };
    let parameters = parameters.into_iter().filter_map(|wire::Parameter { key, value }| {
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

pub fn pack_missed(model: &ModelKey, SequenceKey { tenant, id }: &SequenceKey) -> Missed {
    let sequence = match id {
        SequenceId::Number(number) => missed::Sequence::Number(*number),
        SequenceId::Text(text) => missed::Sequence::Text(text.to_string()),
    };
    let (tenant, sequence) = (tenant.to_bytes().into(), Some(sequence));
    Missed { model: model.name.clone(), version: model.version, tenant, sequence }
}

pub fn unpack_missed(missed: &Missed) -> Result<SequenceKey> {
    let id = match &missed.sequence {
        Some(missed::Sequence::Number(number)) => SequenceId::Number(*number),
        Some(missed::Sequence::Text(text)) => SequenceId::Text(text.into()),
        None => return Err(Error::invalid("the gateway named no sequence")),
    };
    Ok(SequenceKey { tenant: unpack_tenant(&missed.tenant)?, id })
}

pub fn unpack_tenant(bytes: &[u8]) -> Result<Tenant> {
    Tenant::from_bytes(bytes).ok_or_else(|| Error::invalid("the gateway's tenant cannot be read"))
}

pub fn pack_event(event: Event) -> wire::Event {
    match event {
        Event::Response(response) => pack_response(response),
        Event::End(Ok(Some(response))) => wire::Event { is_end: true, ..pack_response(response) },
        Event::End(Ok(None)) => wire::Event { is_end: true, ..Default::default() },
        // The outermost subject is the model's name, which the gateway's own reply adds again.
        Event::End(Err(error)) => pack_error(&error.without_outer_context()),
    }
}

fn pack_response(Response { outputs, parameters, progress }: Response) -> wire::Event {
    if let Some(progress) = progress {
        let progress = Some(wire_resume::pack_progress(*progress));
        return wire::Event { progress, ..Default::default() };
    }
    match pack(&outputs, parameters) {
        Ok(content) => wire::Event { response: Some(content), ..Default::default() },
        Err(error) => pack_error(&error),
    }
}

/// Returns the event that ends a call with this error.
pub fn pack_error(error: &Error) -> wire::Event {
    wire::Event {
        is_end: true,
        code: despina_plane::code_of(error.kind()).into(),
        error: error.message().to_owned(),
        error_code: error.code().map(ErrorCode::name).unwrap_or_default().to_owned(),
        ..Default::default()
    }
}

/// Returns the event's response, if it has one.
pub fn unpack_event(event: wire::Event) -> Result<Option<Response>> {
    if event.code != 0 {
        let kind = despina_plane::kind_of(event.code.into()).unwrap_or(ErrorKind::Internal);
        let error = Error::new(kind, event.error);
        return Err(match ErrorCode::from_name(&event.error_code) {
            Some(code) => error.with_code(code),
            None => error,
        });
    }
    if let Some(progress) = event.progress {
        let progress = Some(Box::new(wire_resume::unpack_progress(progress)));
        return Ok(Some(Response { progress, ..Response::default() }));
    }
    let content = event.response.map(unpack).transpose()?;
    Ok(content.map(|(outputs, parameters)| Response::new(outputs, parameters)))
}
