//! The HTTP endpoints that run no model: health, metadata, statistics, the repository, shared
//! memory and settings.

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
    Body, HttpCall, HttpFrontend, JSON, failure,
    json::{JsonReader, write_list},
    respond,
    response::write_member,
};
use crate::{Principal, Server, describe, load::LoadParameter, parameters, regions::RegionKind};

/// The limit on every body here but a load's, which may hold a model's files.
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

/// The body of a call for the repository's index.
#[derive(Deserialize)]
struct IndexBody {
    ready: Option<bool>,
}

/// The body of an unload call. serde puts the names of these structs into errors that clients see.
#[derive(Deserialize)]
struct ControlBody {
    parameters: Option<Map<String, Value>>,
}

/// The body of a call that registers a CUDA region.
#[derive(Deserialize)]
struct CudaBody {
    raw_handle: RawHandle,
    device_id: i64,
    byte_size: u64,
}

/// A `cudaIpcMemHandle_t`, in base64.
#[derive(Deserialize)]
struct RawHandle {
    b64: String,
}

impl AdminEndpoint {
    /// Answers a call to this endpoint.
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
            Self::ServerLive => empty_response(),
            Self::ServerReady if server.is_ready() => empty_response(),
            // Triton answers "not ready" with 400, for the server and for a model.
            Self::ServerReady => Ok(failure(
                StatusCode::BAD_REQUEST,
                "the server is stopping, or a model failed at start-up or is down; see /v2/repository/index",
            )),
            Self::ModelReady => match server.check_ready(name, version) {
                Ok(()) => empty_response(),
                Err(error) => Ok(failure(StatusCode::BAD_REQUEST, error.message())),
            },
            Self::ServerMetadata => json_response(&describe::server(server)),
            Self::ModelMetadata => {
                json_response(&describe::model(server, name, version, context).await?)
            }
            Self::ModelConfig => {
                let model = server.get(name, version, 0, context).await?;
                json_response(&config::to_served_json(model.config()))
            }
            Self::ModelStatistics => json_response(&describe::statistics(server, name, version)?),
            Self::RepositoryIndex => index(server, parse(&body)?).await,
            Self::LoadModel => {
                let parameters =
                    server.offload.run(body.len(), move || load_parameters(&body)).await?;
                match server.load(principal, name.to_owned(), parameters).await? {
                    Ok(()) => empty_response(),
                    Err(refusal) => Ok(HttpFrontend::refusal(&refusal)),
                }
            }
            Self::UnloadModel => {
                let parameters = parse::<ControlBody>(&body)?.parameters.unwrap_or_default();
                let parameters = parameters.into_iter().map(|(key, value)| (key, value.as_bool()));
                server.unload(name.to_owned(), parameters.collect()).await?;
                empty_response()
            }
            Self::SystemRegionStatus => json_response(&describe::regions(server, principal, name)?),
            Self::CudaRegionStatus => {
                json_response(&describe::cuda_regions(server, principal, name)?)
            }
            Self::RegisterSystemRegion => {
                register_system_region(server, principal, name, &parse_flat_object(&body)?)?;
                empty_response()
            }
            Self::RegisterCudaRegion => {
                let about_region = |error: Error| {
                    error.context(format_args!("cannot register region {}", Quoted(name)))
                };
                let CudaBody { raw_handle, device_id, byte_size } =
                    parse(&body).map_err(about_region)?;
                let handle = from_base64("raw_handle.b64", raw_handle.b64).map_err(about_region)?;
                let name = name.to_owned();
                server.register_cuda(peer, principal, name, handle, device_id, byte_size).await?;
                empty_response()
            }
            Self::UnregisterSystemRegion => {
                server.unregister(principal, name, RegionKind::System).await?;
                empty_response()
            }
            Self::UnregisterCudaRegion => {
                server.unregister(principal, name, RegionKind::Cuda).await?;
                empty_response()
            }
            Self::LogSettings => log_settings(server, &parse_flat_object(&body)?),
            Self::TraceSettings => trace_settings(server, name, parse(&body)?),
        }
    }
}

fn empty_response() -> Result<Response<Body>> {
    Ok(respond(StatusCode::OK, JSON, Vec::new()))
}

fn json_response(value: &impl Serialize) -> Result<Response<Body>> {
    let json = serde_json::to_vec(value).map_err(|error| Error::internal(error.to_string()))?;
    Ok(respond(StatusCode::OK, JSON, json))
}

/// Returns the JSON of a body. An empty body counts as an empty object.
fn json_text(body: &[u8]) -> &[u8] {
    match text_file::without_bom(body).trim_ascii() {
        b"" => b"{}",
        json => json,
    }
}

fn parse<T: DeserializeOwned>(body: &[u8]) -> Result<T> {
    serde_json::from_slice(json_text(body)).map_err(|error| {
        Error::invalid(format!("the body is not the JSON object that this route takes: {error}"))
    })
}

/// Parses a body that is an object of strings, numbers and booleans.
fn parse_flat_object(body: &[u8]) -> Result<Parameters> {
    let mut reader = JsonReader::new(json_text(body))?;
    let mut members = Parameters::new();
    reader.object(|reader, key| {
        let value = reader.parameter().map_err(|error| error.context(Quoted(key)))?;
        members.push((key.into(), value));
        Ok(())
    })?;
    reader.finish()?;
    Ok(members)
}

/// Returns the repository's index. As in Triton, an entry leaves out the fields that it has no
/// value for.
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
    json_response(&entries.collect::<Value>())
}

/// Parses the parameters of a load call. Only the values that are strings are kept, since a large
/// body of small values would take many times its size as a tree.
fn load_parameters(body: &[u8]) -> Result<Vec<(String, LoadParameter)>> {
    let mut all = BTreeMap::new();
    let mut parameter = |reader: &mut JsonReader<'_>, key: &str| {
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
    let mut reader = JsonReader::new(json_text(body))?;
    reader.object(|reader, key| match key {
        "parameters" => reader.object(&mut parameter),
        _ => reader.skip(),
    })?;
    reader.finish()?;
    Ok(all.into_iter().collect())
}

/// Decodes base64. `name` is the field's, for the error.
fn from_base64(name: &str, mut text: String) -> Result<Vec<u8>> {
    // The C++ client breaks its base64 into lines.
    text.retain(|character| !character.is_ascii_whitespace());
    let content = base64::engine::general_purpose::STANDARD.decode(text);
    content.map_err(|error| Error::invalid(format!("{} must be base64: {error}", Quoted(name))))
}

/// Registers a region of system shared memory.
fn register_system_region(
    server: &Server,
    principal: Principal,
    name: &str,
    members: &Parameters,
) -> Result<()> {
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

/// Applies `changes` to the log's settings, and returns all of the settings.
fn log_settings(server: &Server, changes: &Parameters) -> Result<Response<Body>> {
    server.log.update(changes)?;
    let mut json = vec![b'{'];
    write_list(&mut json, server.log.list(), |json, (key, value)| write_member(json, key, &value));
    json.push(b'}');
    Ok(respond(StatusCode::OK, JSON, json))
}

/// Applies `changes` to the trace settings, and returns all of the settings. `trace_level` is an
/// array, every other value is a string, and null clears a setting.
fn trace_settings(
    server: &Server,
    model: &str,
    changes: Map<String, Value>,
) -> Result<Response<Body>> {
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
    json_response(&shown.collect::<Value>())
}
