//! Converts between core's requests, responses and errors and those of the client crate.

use despina_base::Tenant;
use despina_core::{NamedTensor, Request, RequestedOutput, Response, Sequence};
use despina_tensor::{Error, ErrorKind, Result, Shape, Tensor};

/// This header lets another Despina keep our tenants apart, though they all come with our one key.
const TENANT_HEADER: &str = "despina-tenant";

/// Returns the request for the other server's `model`. `outputs` are those that the caller gets.
pub fn to_client_request(
    request: Request,
    model: &str,
    version: Option<u64>,
    outputs: &[RequestedOutput],
) -> Result<despina_client::Request> {
    let Request { id, tenant, inputs, parameters, priority, timeout, trace, .. } = request;
    let mut outgoing = despina_client::Request::new(model).id(id.as_str());
    if let Some(version) = version {
        outgoing = outgoing.version(version);
    }
    if let Some(trace) = &trace {
        for (name, value) in trace.headers() {
            outgoing = outgoing.header(name, value);
        }
    }
    if tenant != Tenant::default() {
        let hex: String = tenant.to_bytes().iter().map(|byte| format!("{byte:02x}")).collect();
        outgoing = outgoing.header(TENANT_HEADER, hex);
    }
    for NamedTensor { name, tensor } in inputs {
        let bytes = tensor.buffer().to_bytes();
        tensor.buffer().verify()?;
        let input = despina_client::Tensor::from_bytes(tensor.data_type(), tensor.shape(), bytes);
        outgoing = outgoing.input(name.as_str(), input.map_err(from_client_error)?);
    }
    if request.names_outputs {
        for output in outputs {
            outgoing = outgoing.output(output.name.as_str());
        }
    }
    if priority > 0 {
        outgoing = outgoing.parameter("priority", priority);
    }
    let timeout_micros = timeout.map_or(0, |timeout| timeout.as_micros() as u64);
    if timeout_micros > 0 {
        outgoing = outgoing.parameter("timeout", timeout_micros);
    }
    for (key, value) in parameters {
        outgoing = outgoing.parameter(key.as_str(), value);
    }
    Ok(outgoing)
}

/// Converts a response. It may wait, since an output that came by reference has to be fetched.
pub async fn from_client_response(mut response: despina_client::Response) -> Result<Response> {
    let names: Vec<_> = response.names().map(str::to_owned).collect();
    let mut outputs = Vec::new();
    for name in names {
        let output = response.take(&name).await.map_err(from_client_error)?;
        let shape = Shape::new(output.shape().iter().copied())?;
        let bytes = output.to_bytes().map_err(from_client_error)?;
        let tensor = Tensor::new(output.data_type(), shape, bytes)?;
        outputs.push(NamedTensor { name: name.into(), tensor });
    }
    let parameters = response.parameters.into_iter().map(|(key, value)| (key.into(), value.into()));
    Ok(Response::new(outputs, parameters.collect()))
}

pub fn from_client_error(error: despina_client::Error) -> Error {
    use despina_client::ErrorKind::*;
    let kind = match error.kind() {
        Invalid => ErrorKind::Invalid,
        Unsupported => ErrorKind::Unsupported,
        // Even if the other server has no such model, our caller's model exists, and is only down.
        Unavailable | TimedOut | NotFound | Cancelled => ErrorKind::Unavailable,
        _ => ErrorKind::Internal,
    };
    Sequence::recognise_refusal(Error::new(kind, error.to_string()))
}
