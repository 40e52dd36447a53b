//! Every route but inference.

use std::{collections::BTreeMap, sync::Arc};

use base64::Engine;
use bytes::Bytes;
use despina_base::text_file;
use despina_core::{Parameters, config, trace::TraceValues};
use despina_tensor::{Error, Quoted, Result};
use http::{Response, StatusCode};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Map, Value, json};

use super::{
    Body, Http, HttpCall, JSON, failure,
    json::{Reader, write_list},
    respond,
    response::write_member,
};
use crate::{Principal, Server, describe, load::LoadParameter, parameters};

/// For every body here but a load's, which may hold a model.
const MAX_BODY_BYTES: usize = 64 << 10;

/// The endpoints that run no model.
#[derive(Clone, Copy)]
pub enum AdminEndpoint {
    ServerLive,
    ServerReady,
    ServerMetadata,
    ModelReady,
    ModelMetadata,
    ModelConfig,
    ModelStatistics,
    RepositoryIndex,
    LoadModel,
    UnloadModel,
    SystemRegionStatus,
    RegisterSystemRegion,
    UnregisterSystemRegion,
    CudaRegionStatus,
    RegisterCudaRegion,
    UnregisterCudaRegion,
    LogSettings,
    TraceSettings,
}

#[derive(Deserialize)]
struct IndexBody {
    ready: Option<bool>,
}

#[derive(Deserialize)]
struct ControlBody {
    parameters: Option<Map<String, Value>>,
}

#[derive(Deserialize)]
struct CudaBody {
    raw_handle: RawHandle,
    device_id: i64,
    byte_size: u64,
}

#[derive(Deserialize)]
struct RawHandle {
    b64: String,
}

impl AdminEndpoint {
    pub(super) async fn answer(
        self,
        server: &Arc<Server>,
        call: &HttpCall<'_>,
        body: Bytes,
    ) -> Result<Response<Body>> {
        let &HttpCall { name, version, peer, principal, context, .. } = call;
        if body.len() > MAX_BODY_BYTES && !matches!(self, Self::LoadModel) {
            return Err(Error::invalid(format!(
                "this route takes at most {MAX_BODY_BYTES} bytes, not {}",
                body.len()
            )));
        }
        match self {
            Self::ServerLive => done(),
            Self::ServerReady if server.is_ready() => done(),
            // Triton's status for "no", on both routes.
            Self::ServerReady => Ok(failure(
                StatusCode::BAD_REQUEST,
                "the server is stopping, or a model failed at start-up or is down; see /v2/repository/index",
            )),
            Self::ModelReady => server.check_ready(name, version).map_or_else(
                |error| Ok(failure(StatusCode::BAD_REQUEST, error.message())),
                |_| done(),
            ),
            Self::ServerMetadata => ok(&describe::server(server)),
            Self::ModelMetadata => ok(&describe::model(server, name, version, context).await?),
            Self::ModelConfig => {
                let model = server.get(name, version, 0, context).await?;
                ok(&config::as_served(model.config()))
            }
            Self::ModelStatistics => ok(&describe::statistics(server, name, version)?),
            Self::RepositoryIndex => index(server, parse(&body)?).await,
            Self::LoadModel => {
                let parameters =
                    server.offload.run(body.len(), move || load_parameters(&body)).await?;
                let admitted = server.load(principal, name.to_owned(), parameters).await?;
                admitted.map_or_else(|refusal| Ok(Http::refusal(&refusal)), |()| done())
            }
            Self::UnloadModel => {
                let parameters = parse::<ControlBody>(&body)?.parameters.unwrap_or_default();
                let parameters = parameters.into_iter().map(|(key, value)| (key, value.as_bool()));
                server.unload(name.to_owned(), parameters.collect()).await.and_then(|()| done())
            }
            Self::SystemRegionStatus => ok(&describe::regions(server, principal, name)?),
            Self::CudaRegionStatus => ok(&describe::cuda_regions(server, principal, name)?),
            Self::RegisterSystemRegion => {
                register(server, principal, name, &members(&body)?).and_then(|()| done())
            }
            Self::RegisterCudaRegion => {
                let about = |error: Error| {
                    error.context(format_args!("cannot register region {}", Quoted(name)))
                };
                let CudaBody { raw_handle, device_id, byte_size } = parse(&body).map_err(about)?;
                let handle = from_base64("raw_handle.b64", raw_handle.b64).map_err(about)?;
                server
                    .register_cuda(peer, principal, name.to_owned(), handle, (device_id, byte_size))
                    .await
                    .and_then(|()| done())
            }
            Self::UnregisterSystemRegion | Self::UnregisterCudaRegion => {
                let is_cuda = matches!(self, Self::UnregisterCudaRegion);
                server.unregister(principal, name, is_cuda).await.and_then(|()| done())
            }
            Self::LogSettings => log(server, &members(&body)?),
            Self::TraceSettings => trace(server, name, parse(&body)?),
        }
    }
}

fn done() -> Result<Response<Body>> {
    Ok(respond(StatusCode::OK, JSON, Vec::new()))
}

fn ok(value: &impl Serialize) -> Result<Response<Body>> {
    let json = serde_json::to_vec(value).map_err(|error| Error::internal(error.to_string()))?;
    Ok(respond(StatusCode::OK, JSON, json))
}

/// An empty body is an empty object.
fn object(body: &[u8]) -> &[u8] {
    match text_file::without_bom(body).trim_ascii() {
        b"" => b"{}",
        json => json,
    }
}

fn parse<T: DeserializeOwned>(body: &[u8]) -> Result<T> {
    serde_json::from_slice(object(body)).map_err(|error| {
        Error::invalid(format!("the body is not the JSON object that this route takes: {error}"))
    })
}

/// An object of strings, numbers and booleans.
fn members(body: &[u8]) -> Result<Parameters> {
    let (mut reader, mut members) = (Reader::new(object(body))?, Parameters::new());
    reader.object(|reader, key| {
        reader
            .parameter()
            .map(|value| members.push((key.into(), value)))
            .map_err(|error| error.context(Quoted(key)))
    })?;
    reader.finish().map(|()| members)
}

async fn index(server: &Server, body: IndexBody) -> Result<Response<Body>> {
    let index = server.index(body.ready.unwrap_or(false)).await?;
    let entries = index.into_iter().map(|entry| {
        let fields = [
            ("name", Some(entry.name.into())),
            ("version", entry.version.map(|version| version.to_string())),
            ("state", entry.state.map(|state| state.name().to_owned())),
            ("reason", Some(entry.reason).filter(|reason| !reason.is_empty())),
        ];
        fields.into_iter().filter_map(|(key, value)| Some((key, value?))).collect::<Value>()
    });
    ok(&entries.collect::<Value>())
}

/// Keeps only strings, since a large body of small values would take many times its size as a tree.
fn load_parameters(body: &[u8]) -> Result<Vec<(String, LoadParameter)>> {
    let mut all = BTreeMap::new();
    let mut parameter = |reader: &mut Reader<'_>, key: &str| {
        let value = match reader.peek() {
            Some(b'"') if key.starts_with("file:") => {
                LoadParameter::Bytes(from_base64(key, reader.string()?.into())?.into())
            }
            Some(b'"') => LoadParameter::Text(reader.string()?.into()),
            _ => reader.skip().map(|()| LoadParameter::Other)?,
        };
        all.insert(key.to_owned(), value);
        parameters::check_count("parameters", all.len())
    };
    let mut reader = Reader::new(object(body))?;
    reader.object(|reader, key| match key {
        "parameters" => reader.object(&mut parameter),
        _ => reader.skip(),
    })?;
    reader.finish().map(|()| all.into_iter().collect())
}

fn from_base64(name: &str, mut text: String) -> Result<Vec<u8>> {
    // The C++ client breaks its base64 into lines.
    text.retain(|c| !c.is_ascii_whitespace());
    let content = base64::engine::general_purpose::STANDARD.decode(text);
    content.map_err(|error| Error::invalid(format!("{} must be base64: {error}", Quoted(name))))
}

fn register(server: &Server, principal: Principal, name: &str, members: &Parameters) -> Result<()> {
    let find = |key| members.iter().find(|(name, _)| name == key).map(|(_, value)| value);
    let need = |key| find(key).ok_or_else(|| Error::invalid(format!("the body needs '{key}'")));
    let offset = find("offset").map_or(Ok(0), |offset| offset.to_unsigned("offset"))?;
    server.regions(principal)?.register(
        name,
        need("key")?.to_text("key")?,
        offset,
        need("byte_size")?.to_unsigned("byte_size")?,
    )
}

fn log(server: &Server, changes: &Parameters) -> Result<Response<Body>> {
    server.log.update(changes)?;
    let mut json = vec![b'{'];
    write_list(&mut json, server.log.list(), |json, (key, value)| write_member(json, key, &value));
    json.push(b'}');
    Ok(respond(StatusCode::OK, JSON, json))
}

/// `trace_level` is an array, every other value is a string, and null clears a setting.
fn trace(server: &Server, model: &str, changes: Map<String, Value>) -> Result<Response<Body>> {
    let text =
        |value: Value| if let Value::String(text) = value { text } else { value.to_string() };
    let changes = changes.into_iter().map(|(key, value)| match value {
        Value::Null => (key, Vec::new()),
        Value::Array(values) => (key, values.into_iter().map(text).collect()),
        value => (key, vec![text(value)]),
    });
    let settings = server.trace_settings(model, changes.collect::<TraceValues>())?;
    let shown = settings.into_iter().map(|(key, values)| {
        let value = if key == "trace_level" { json!(values) } else { json!(values.concat()) };
        (key, value)
    });
    ok(&shown.collect::<Value>())
}
