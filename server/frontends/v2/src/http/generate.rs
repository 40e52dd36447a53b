//! `POST /v2/models/NAME/generate` and `/generate_stream`, which work with any model. The request
//! and each response are flat JSON objects, whose keys are the names of tensors and parameters.

use std::sync::Arc;

use bytes::Bytes;
use despina_core::{
    Event, Model, Name, NamedTensor, Parameter, Request, Response, Responses, TensorSpec,
};
use despina_tensor::{Error, Quoted, Result, Shape, Tensor};
use despina_web::{Body, EVENT_STREAM, JSON, ReceivedBody, respond};
use futures_util::{StreamExt, stream};
use http::StatusCode;

use super::{
    elements,
    json::{JsonReader, write_string},
    pending::PendingRequest,
    response::write_member,
    response_charge::ResponseCharge,
};
use crate::{
    Server,
    parameters::{self, about_tensor},
};

/// Formats the responses to one request, each of which repeats the model and the request's id.
#[derive(Clone)]
struct GenerateEncoder {
    server: Arc<Server>,
    model_name: Name,
    model_version: u64,
    id: Name,
}

/// One server-sent event of `/generate_stream`.
struct SseEvent {
    /// The event's text. It is empty for an end that has no response.
    bytes: Bytes,
    is_last: bool,
}

/// Answers `/generate` with one JSON object or, if `is_streamed`, `/generate_stream` with
/// server-sent events.
pub async fn generate(
    pending: PendingRequest<'_>,
    is_streamed: bool,
    body: ReceivedBody,
) -> Result<http::Response<Body>> {
    let ReceivedBody { bytes: body, charge } = body;
    let server = pending.server;
    let model = pending.model().await?;
    let shared_model = Arc::clone(&model);
    let request = server.offload.run(body.len(), move || decode(&shared_model, &body)).await?;
    let encoder = GenerateEncoder {
        server: Arc::clone(server),
        model_name: model.name().clone(),
        model_version: model.version(),
        id: request.id.clone(),
    };
    let response_charge = ResponseCharge::new(&request, charge);
    let mut responses = pending.submit(model, request);
    // As in Triton, the first response settles the status.
    let first = match responses.next().await {
        Event::End(Err(error)) => return Err(error),
        first => first,
    };
    if !is_streamed {
        let response = only_response(first, responses).await?;
        let _charge = response_charge.count(response.byte_size())?;
        return Ok(respond(StatusCode::OK, JSON, encoder.encode(response).await?));
    }
    let first = encoder.event(first).await;
    let state = (encoder, responses, first.is_last);
    let rest = stream::unfold(state, |(encoder, mut responses, is_over)| async move {
        if is_over {
            return None;
        }
        let event = encoder.event(responses.next().await).await;
        Some((event.bytes, (encoder, responses, event.is_last)))
    });
    let events = stream::iter([first.bytes]).chain(rest);
    Ok(respond(StatusCode::OK, EVENT_STREAM, Body::stream(events)))
}

/// Returns the request's response, or an error unless the model sends exactly one.
async fn only_response(first: Event, mut responses: Responses) -> Result<Response> {
    let not_one = |count| {
        Error::invalid(format!(
            "the model gave {count} response; turn 'stream' off, or use /generate_stream"
        ))
    };
    match first {
        Event::End(end) => end?.ok_or_else(|| not_one("no")),
        Event::Response(response) => match responses.next().await {
            Event::End(Ok(None)) => Ok(response),
            Event::End(Err(error)) => Err(error),
            _ => Err(not_one("more than one")),
        },
    }
}

/// Parses a request. The keys `parameters` and `id` are special unless the model has such an input.
fn decode(model: &Model, json: &[u8]) -> Result<Request> {
    let mut request = Request::default();
    let mut reader = JsonReader::new(json)?;
    reader.object(|reader, key| match key {
        "parameters" if input_spec(model, key).is_none() => {
            reader.object(|reader, key| read_nested_member(model, &mut request, reader, key))
        }
        "id" if input_spec(model, key).is_none() => {
            request.id = reader.string()?.into();
            Ok(())
        }
        _ => read_member(model, &mut request, reader, key),
    })?;
    reader.finish()?;
    Ok(request)
}

/// Reads a member of the object `parameters`. It is read as a top-level member would be, except
/// that a value that does not fit the optional input of its name is passed on as a parameter.
fn read_nested_member(
    model: &Model,
    request: &mut Request,
    reader: &mut JsonReader<'_>,
    key: &str,
) -> Result<()> {
    let start = reader.clone();
    let Err(error) = read_member(model, request, reader, key) else { return Ok(()) };
    *reader = start;
    let is_optional = input_spec(model, key).is_some_and(|spec| spec.optional);
    match reader.parameter() {
        Ok(value) if is_optional => parameters::apply(request, key, value),
        _ => Err(error),
    }
}

fn input_spec<'a>(model: &'a Model, name: &str) -> Option<&'a TensorSpec> {
    model.signature().find_input(name)
}

/// Reads the value of `key`, as an input if the model has an input of that name, and otherwise as a
/// parameter.
fn read_member(
    model: &Model,
    request: &mut Request,
    reader: &mut JsonReader<'_>,
    key: &str,
) -> Result<()> {
    let Some(spec) = input_spec(model, key) else {
        let value = match reader.peek() {
            Some(b'[' | b'{') => Parameter::Text(format!("JSON:{}", reader.verbatim()?)),
            _ => reader.parameter().map_err(|error| error.context(Quoted(key)))?,
        };
        return parameters::apply(request, key, value);
    };
    parameters::check_count("inputs", request.inputs.len() + 1)?;
    let mut read = || {
        let shape = input_shape(&spec.dims, &elements::nesting(&mut reader.clone())?)?;
        let bytes = match reader.peek() {
            Some(b'[') => elements::read(reader, spec.data_type, &shape)?,
            _ => elements::read_one(reader, spec.data_type)?,
        };
        Tensor::new(spec.data_type, shape, bytes)
    };
    let tensor = read().map_err(about_tensor("input", key))?;
    request.inputs.push(NamedTensor { name: spec.name.clone(), tensor });
    Ok(())
}

/// Returns the shape of an input with the config's `dims`, whose arrays have the lengths in
/// `nesting`. Dimensions of size 1 may be added or dropped, but rows are never joined or split.
fn input_shape(dims: &[i64], nesting: &[usize]) -> Result<Shape> {
    let flat = flat_shape(dims, nesting.iter().product());
    if nesting.len() < 2 {
        return flat;
    }
    let padding = std::iter::repeat_n(1, dims.len().saturating_sub(nesting.len()));
    let padded: Vec<_> = padding.chain(nesting.iter().copied()).collect();
    let fits = |(&size, &dim): (&usize, &i64)| dim == -1 || dim == size as i64;
    if padded.len() == dims.len() && padded.iter().zip(dims).all(fits) {
        return Shape::new(padded);
    }
    let squeezed =
        |sizes: &[usize]| sizes.iter().copied().filter(|&size| size != 1).collect::<Vec<_>>();
    flat.ok().filter(|flat| squeezed(flat) == squeezed(nesting)).ok_or_else(|| {
        Error::invalid(format!("its arrays have shape {nesting:?}, which does not fit {dims:?}"))
    })
}

/// Returns the shape of `count` elements that came as a flat array. The last variable dimension
/// takes what the fixed dimensions leave, and any other variable dimension is 1.
fn flat_shape(dims: &[i64], count: usize) -> Result<Shape> {
    let fixed = dims
        .iter()
        .fold(1usize, |product, &dim| product.saturating_mul(dim.unsigned_abs() as usize));
    let free = dims.iter().rposition(|&dim| dim == -1);
    if !count.is_multiple_of(fixed) || (free.is_none() && count != fixed) {
        return Err(Error::invalid(format!("{count} elements do not fit shape {dims:?}")));
    }
    let size = |(at, dim): (usize, &i64)| {
        if free == Some(at) {
            count.checked_div(fixed).unwrap_or(0)
        } else {
            dim.unsigned_abs() as usize
        }
    };
    Shape::new(dims.iter().enumerate().map(size))
}

impl GenerateEncoder {
    /// Formats a response or the request's end. A response that cannot be formatted ends the
    /// stream.
    async fn event(&self, event: Event) -> SseEvent {
        let is_end = matches!(event, Event::End(_));
        let json = match event {
            Event::Response(response) | Event::End(Ok(Some(response))) => {
                self.encode(response).await
            }
            Event::End(Ok(None)) => return SseEvent { bytes: Bytes::new(), is_last: true },
            Event::End(Err(error)) => Err(error),
        };
        let is_last = is_end || json.is_err();
        let json = json.unwrap_or_else(|error| super::error_json(error.message()));
        SseEvent { bytes: [b"data: ", &*json, b"\n\n"].concat().into(), is_last }
    }

    /// Returns a response as JSON, which is written off the connection's thread if it is large.
    async fn encode(&self, mut response: Response) -> Result<Vec<u8>> {
        let model_version = response.take_version().unwrap_or(self.model_version);
        let encoder = Self { model_version, ..self.clone() };
        self.server.offload.run(response.byte_size(), move || encoder.write(&response)).await
    }

    fn write(&self, response: &Response) -> Result<Vec<u8>> {
        let mut json = vec![b'{'];
        let mut write_text = |key: &str, text: &str| {
            write_string(&mut json, key);
            json.push(b':');
            write_string(&mut json, text);
            json.push(b',');
        };
        if !self.id.is_empty() {
            write_text("id", &self.id);
        }
        write_text("model_name", &self.model_name);
        write_text("model_version", &self.model_version.to_string());
        for (key, value) in &response.parameters {
            write_member(&mut json, key, value);
            json.push(b',');
        }
        for NamedTensor { name, tensor } in &response.outputs {
            write_string(&mut json, name);
            json.push(b':');
            let start = json.len();
            elements::write(&mut json, tensor).map_err(about_tensor("output", name))?;
            // A single element is written without its brackets.
            if tensor.shape().element_count() == 1 {
                json.pop();
                json.remove(start);
            }
            json.push(b',');
        }
        // The last member's comma makes way for the closing brace.
        json.pop();
        json.push(b'}');
        Ok(json)
    }
}
