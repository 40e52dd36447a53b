//! `POST /v2/models/NAME/generate` and `/generate_stream`: a flat JSON object each way, for any model.

use std::sync::Arc;

use bytes::Bytes;
use despina_core::{
    Event, Model, Name, Named, Parameter, Request, Response, Responses, TensorSpec,
};
use despina_tensor::{Error, Quoted, Result, Shape, Tensor};
use despina_web::{Body, EVENT_STREAM, JSON, Received, respond};
use futures_util::{StreamExt, stream};
use http::StatusCode;

use super::{
    call::{Call, Formatting},
    elements,
    json::{Reader, write_string},
    response::write_member,
};
use crate::{
    Server,
    parameters::{self, about},
};

/// What each response repeats of its request.
#[derive(Clone)]
struct Head {
    server: Arc<Server>,
    model_name: Name,
    model_version: u64,
    id: Name,
}

pub async fn generate(
    call: Call<'_>,
    streamed: bool,
    body: Received,
) -> Result<http::Response<Body>> {
    let Received { bytes: body, charge } = body;
    let (server, model) = (call.server, call.model().await?);
    let shared = Arc::clone(&model);
    let request = server.offload.run(body.len(), move || decode(&shared, &body)).await?;
    let (model_name, model_version) = (model.name().clone(), model.version());
    let head =
        Head { server: Arc::clone(server), model_name, model_version, id: request.id.clone() };
    let formatting = Formatting::of(&request, charge);
    let mut responses = call.submit(model, request);
    // As in Triton, the first response settles the status.
    let first = match responses.next().await {
        Event::End(Err(error)) => return Err(error),
        first => first,
    };
    if !streamed {
        let only = only(first, responses).await?;
        let _charge = formatting.charge(only.byte_size())?;
        return Ok(respond(StatusCode::OK, JSON, head.encode(only).await?));
    }
    let first = head.event(first).await;
    let rest =
        stream::unfold((head, responses, first.1), |(head, mut responses, goes_on)| async move {
            let (event, goes_on) =
                if goes_on { head.event(responses.next().await).await } else { return None };
            Some((event, (head, responses, goes_on)))
        });
    Ok(respond(StatusCode::OK, EVENT_STREAM, Body::stream(stream::iter([first.0]).chain(rest))))
}

async fn only(first: Event, mut responses: Responses) -> Result<Response> {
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

fn decode(model: &Model, json: &[u8]) -> Result<Request> {
    let (mut request, mut reader) = (Request::default(), Reader::new(json)?);
    reader.object(|reader, key| match key {
        "parameters" if spec(model, key).is_none() => {
            reader.object(|reader, key| {
                let start = reader.clone();
                member(model, &mut request, reader, key).or_else(|error| {
                    // What does not fit an input of that name may be meant as it is written.
                    *reader = start;
                    let is_optional = spec(model, key).is_some_and(|spec| spec.optional);
                    let value = reader.parameter().ok().filter(|_| is_optional).ok_or(error)?;
                    parameters::apply(&mut request, key, value)
                })
            })
        }
        "id" if spec(model, key).is_none() => reader.string().map(|id| request.id = id.into()),
        _ => member(model, &mut request, reader, key),
    })?;
    reader.finish().map(|()| request)
}

fn spec<'a>(model: &'a Model, name: &str) -> Option<&'a TensorSpec> {
    model.signature().find_input(name)
}

/// A key is an input if the model has one of that name, and otherwise a parameter.
fn member(model: &Model, request: &mut Request, reader: &mut Reader<'_>, key: &str) -> Result<()> {
    let Some(spec) = spec(model, key) else {
        let value = match reader.peek() {
            Some(b'[' | b'{') => Parameter::Text(format!("JSON:{}", reader.verbatim()?)),
            _ => reader.parameter().map_err(|error| error.context(Quoted(key)))?,
        };
        return parameters::apply(request, key, value);
    };
    parameters::check_count("inputs", request.inputs.len() + 1)?;
    let mut read = || {
        let shape = shape(&spec.dims, &elements::nesting(&mut reader.clone())?)?;
        let bytes = match reader.peek() {
            Some(b'[') => elements::read(reader, spec.data_type, &shape)?,
            _ => elements::read_one(reader, spec.data_type)?,
        };
        Tensor::new(spec.data_type, shape, bytes)
    };
    let tensor = read().map_err(about("input", key))?;
    request.inputs.push(Named { name: spec.name.clone(), tensor });
    Ok(())
}

/// The shape of an input whose arrays are nested as `nesting` says. Its rows are never joined or split.
fn shape(dims: &[i64], nesting: &[usize]) -> Result<Shape> {
    let flat = flat_shape(dims, nesting.iter().product());
    if nesting.len() < 2 {
        return flat;
    }
    let padding = std::iter::repeat_n(1, dims.len().saturating_sub(nesting.len()));
    let padded = Vec::from_iter(padding.chain(nesting.iter().copied()));
    let fits = |(&size, &dim): (&usize, &i64)| dim == -1 || dim == size as i64;
    if padded.len() == dims.len() && padded.iter().zip(dims).all(fits) {
        return Shape::new(padded);
    }
    let squeezed = |sizes: &[usize]| Vec::from_iter(sizes.iter().copied().filter(|&it| it != 1));
    flat.ok().filter(|flat| squeezed(flat) == squeezed(nesting)).ok_or_else(|| {
        Error::invalid(format!("its arrays have shape {nesting:?}, which does not fit {dims:?}"))
    })
}

/// The last free dimension takes what the fixed ones leave, and any others are 1.
fn flat_shape(dims: &[i64], count: usize) -> Result<Shape> {
    let fixed =
        dims.iter().fold(1usize, |all, &dim| all.saturating_mul(dim.unsigned_abs() as usize));
    let free = dims.iter().rposition(|&dim| dim == -1);
    if !count.is_multiple_of(fixed) || (free.is_none() && count != fixed) {
        return Err(Error::invalid(format!("{count} elements do not fit shape {dims:?}")));
    }
    let size = |(at, dim): (usize, &i64)| match free == Some(at) {
        true => count.checked_div(fixed).unwrap_or(0),
        false => dim.unsigned_abs() as usize,
    };
    Shape::new(dims.iter().enumerate().map(size))
}

impl Head {
    /// Gives the bytes to send, and whether the stream goes on.
    async fn event(&self, event: Event) -> (Bytes, bool) {
        let (json, goes_on) = match event {
            Event::Response(response) => (self.encode(response).await, true),
            Event::End(Ok(Some(response))) => (self.encode(response).await, false),
            Event::End(Ok(None)) => return (Bytes::new(), false),
            Event::End(Err(error)) => (Err(error), false),
        };
        let goes_on = goes_on && json.is_ok();
        let json = json.unwrap_or_else(|error| super::error_json(error.message()));
        ([b"data: ", &*json, b"\n\n"].concat().into(), goes_on)
    }

    async fn encode(&self, mut response: Response) -> Result<Vec<u8>> {
        let model_version = response.take_version().unwrap_or(self.model_version);
        let head = Self { model_version, ..self.clone() };
        self.server.offload.run(response.byte_size(), move || head.write(&response)).await
    }

    fn write(&self, response: &Response) -> Result<Vec<u8>> {
        let mut json = vec![b'{'];
        let version = self.model_version.to_string();
        let id = Some(("id", &*self.id)).filter(|_| !self.id.is_empty());
        for (key, text) in
            id.into_iter().chain([("model_name", &*self.model_name), ("model_version", &version)])
        {
            write_string(&mut json, key);
            json.push(b':');
            write_string(&mut json, text);
            json.push(b',');
        }
        for (key, value) in &response.parameters {
            write_member(&mut json, key, value);
            json.push(b',');
        }
        for Named { name, tensor } in &response.outputs {
            write_string(&mut json, name);
            json.push(b':');
            let start = json.len();
            elements::write(&mut json, tensor).map_err(about("output", name))?;
            if tensor.shape().element_count() == 1 {
                json.pop();
                json.remove(start);
            }
            json.push(b',');
        }
        json.pop();
        json.push(b'}');
        Ok(json)
    }
}
