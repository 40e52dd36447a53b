//! The frames that the server and a worker process exchange. `despina_worker/wire.py` is the other
//! half of this file.
//!
//! A frame is two little-endian `u32` sizes, a header in JSON, and a blob that holds the frame's
//! small tensors. Large tensors are in the [`Arena`]. The server's header is
//! `[operation, argument, released]` and the worker's is `[body, released]`, where `released` lists
//! the receiver's arena blocks that the sender no longer uses.
//!
//! To keep headers short, each `Wire*` struct travels as a JSON array of its fields, so the order
//! of the fields is part of the format. serde's derived `Deserialize` reads a struct from an array,
//! but `Serialize` has to be written by hand.

use std::{
    collections::BTreeMap,
    io::{self, Read},
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use despina_base::Tenant;
use despina_core::{
    Name, NamedTensor, Parameter, Parameters, Request, RequestedOutput, Response, Sequence,
    SequenceId, config,
    trace::{self, Trace},
};
use despina_tensor::{Buffer, Error, ErrorKind, Result, Shape, Tensor};
use serde::{Deserialize, Serialize, Serializer, de::DeserializeOwned};
use serde_json::{Map, Value};

use crate::arena::Arena;

/// The length of the two sizes with which a frame begins.
const PREFIX_BYTES: usize = 8;
/// A tensor of at least this size goes into the arena, and a smaller tensor into the blob.
const MIN_ARENA_TENSOR_BYTES: usize = 16 << 10;
/// Once the blob is this large, small tensors go into the arena too.
const MAX_BLOB_BYTES: usize = 1 << 20;
const MAX_HEADER_BYTES: usize = 256 << 20;
/// Each tensor in the blob begins at a multiple of this many bytes.
const BLOB_ALIGNMENT: usize = 16;

/// Triton's request flags for the first and the last request of a sequence.
const SEQUENCE_START: u64 = 1;
const SEQUENCE_END: u64 = 2;

/// The kind of error that each of `TritonError`'s codes means. The code is the index.
const ERROR_KINDS: [ErrorKind; 8] = {
    use ErrorKind::*;
    [Internal, Internal, NotFound, Invalid, Unavailable, Unsupported, AlreadyExists, Cancelled]
};
/// The value of `TritonError.INTERNAL`.
const INTERNAL_ERROR_CODE: usize = 1;

/// A tensor's description, and where its bytes are.
#[derive(Deserialize)]
pub struct WireTensor {
    name: String,
    /// The number of a model config's `DataType`.
    data_type: i32,
    shape: Vec<usize>,
    /// Whether `offset` counts from the start of the arena, rather than of the frame's blob.
    is_in_arena: bool,
    offset: usize,
    byte_size: usize,
}

impl Serialize for WireTensor {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Self { name, data_type, shape, is_in_arena, offset, byte_size } = self;
        (name, data_type, shape, is_in_arena, offset, byte_size).serialize(serializer)
    }
}

/// A request to a Python model, or a BLS request that the model makes to another model.
#[derive(Deserialize)]
pub struct WireRequest {
    id: String,
    inputs: Vec<WireTensor>,
    output_names: Vec<String>,
    parameters_json: String,
    /// The sequence's id, which is a number or a string, or 0 outside a sequence.
    correlation_id: Value,
    /// A combination of [`SEQUENCE_START`] and [`SEQUENCE_END`].
    flags: u64,
    /// The timeout in microseconds, or 0 for none.
    timeout_micros: u64,
    trace: Option<WireTrace>,
    /// The tenant in hex. A BLS request has none if the worker cannot tell whom it is for.
    #[serde(default)]
    tenant: Option<String>,
    /// The salt for a backend's own caches, in hex. It is empty for the default tenant.
    #[serde(default)]
    cache_salt: String,
}

impl Serialize for WireRequest {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let fields = (
            &self.id,
            &self.inputs,
            &self.output_names,
            &self.parameters_json,
            &self.correlation_id,
            self.flags,
            self.timeout_micros,
            &self.trace,
            &self.tenant,
            &self.cache_salt,
        );
        fields.serialize(serializer)
    }
}

/// A request's trace, which a model may pass on to its BLS requests.
#[derive(Deserialize)]
struct WireTrace {
    headers: BTreeMap<String, String>,
    is_recorded: bool,
}

impl Serialize for WireTrace {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        (&self.headers, self.is_recorded).serialize(serializer)
    }
}

impl WireTrace {
    fn new(trace: &Trace) -> Self {
        let headers = trace.headers().map(|(name, value)| (name.into(), value)).collect();
        Self { headers, is_recorded: trace.is_recorded }
    }

    fn to_trace(&self) -> Trace {
        let header = |name| self.headers.get(name).map_or("", String::as_str);
        Trace::new(
            header(trace::REQUEST_ID).into(),
            header(trace::TRACEPARENT),
            header(trace::TRACESTATE),
            self.is_recorded,
        )
    }
}

/// A Python model's response, which has either an error or outputs.
#[derive(Deserialize)]
pub struct WireResponse {
    error: Option<WireError>,
    outputs: Vec<WireTensor>,
    parameters_json: String,
}

/// A `TritonError`.
#[derive(Deserialize)]
pub struct WireError {
    /// An index into [`ERROR_KINDS`].
    code: usize,
    message: String,
}

impl Serialize for WireError {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        (self.code, &self.message).serialize(serializer)
    }
}

impl From<WireError> for Error {
    fn from(WireError { code, message }: WireError) -> Self {
        let kind = ERROR_KINDS.get(code).copied().unwrap_or(ErrorKind::Internal);
        // A model may pass on the error of a stateful model that it has called.
        Sequence::recognise_refusal(Self::new(kind, message))
    }
}

impl From<Error> for WireError {
    fn from(error: Error) -> Self {
        // The search runs backwards, so that an internal error gets `INTERNAL` and not `UNKNOWN`.
        let code = ERROR_KINDS.iter().rposition(|&kind| kind == error.kind());
        Self { code: code.unwrap_or(INTERNAL_ERROR_CODE), message: error.to_string() }
    }
}

/// Collects the tensors of a frame for the worker. If it is dropped before [`Self::finish`], the
/// arena blocks that it has taken are freed.
pub struct FrameBuilder<'a> {
    arena: &'a Arena,
    blob: Vec<u8>,
    /// The offsets of the arena blocks that hold this frame's large tensors.
    lent_blocks: Vec<usize>,
}

impl<'a> FrameBuilder<'a> {
    pub fn new(arena: &'a Arena) -> Self {
        Self { arena, blob: Vec::new(), lent_blocks: Vec::new() }
    }

    /// Copies tensors into the frame. If one of them fails, none of them keeps an arena block.
    pub fn add_tensors(&mut self, tensors: &[NamedTensor]) -> Result<Vec<WireTensor>> {
        let blocks_before = self.lent_blocks.len();
        let added: Result<_> = tensors.iter().map(|tensor| self.add_tensor(tensor)).collect();
        if added.is_err() {
            self.arena.reclaim(&self.lent_blocks.split_off(blocks_before));
        }
        added
    }

    fn add_tensor(&mut self, NamedTensor { name, tensor }: &NamedTensor) -> Result<WireTensor> {
        let buffer = tensor.buffer();
        let is_in_arena = !buffer.is_empty()
            && (buffer.len() >= MIN_ARENA_TENSOR_BYTES || self.blob.len() >= MAX_BLOB_BYTES);
        let offset;
        if is_in_arena {
            offset = self.arena.lend(buffer)?;
            self.lent_blocks.push(offset);
        } else {
            offset = self.blob.len();
            self.blob.extend_from_slice(&buffer.to_bytes());
            self.blob.resize(self.blob.len().next_multiple_of(BLOB_ALIGNMENT), 0);
            buffer.verify()?;
        }
        Ok(WireTensor {
            name: name.to_string(),
            data_type: config::config_data_type(tensor.data_type()).into(),
            shape: tensor.shape().to_vec(),
            is_in_arena,
            offset,
            byte_size: buffer.len(),
        })
    }

    /// Copies a request's inputs into the frame, and returns the request's part of the header.
    pub fn add_request(
        &mut self,
        request: &Request,
        outputs: &[RequestedOutput],
    ) -> Result<WireRequest> {
        let Sequence { id, starts, ends } = Sequence::read(&request.parameters)?;
        let correlation_id = match id {
            Some(SequenceId::Text(text)) => text.as_str().into(),
            Some(SequenceId::Number(number)) => number.into(),
            None => 0.into(),
        };
        let start_flag = if starts { SEQUENCE_START } else { 0 };
        let end_flag = if ends { SEQUENCE_END } else { 0 };
        let cache_scope = request.tenant.cache_scope();
        let has_default_scope = cache_scope == Tenant::default().cache_scope();
        Ok(WireRequest {
            id: request.id.to_string(),
            inputs: self.add_tensors(&request.inputs)?,
            output_names: outputs.iter().map(|output| output.name.to_string()).collect(),
            parameters_json: parameters_to_json(&request.parameters),
            correlation_id,
            flags: start_flag | end_flag,
            timeout_micros: request.timeout.map_or(0, |timeout| timeout.as_micros() as u64),
            trace: request.trace.as_deref().map(WireTrace::new),
            tenant: Some(to_hex(&request.tenant.to_bytes())),
            cache_salt: if has_default_scope { String::new() } else { to_hex(&cache_scope) },
        })
    }

    /// Returns the frame's bytes. From now on, it is the worker that releases the frame's blocks.
    pub fn finish(mut self, operation: &str, argument: &impl Serialize) -> Vec<u8> {
        let mut frame = Vec::with_capacity(256 + self.blob.len());
        frame.resize(PREFIX_BYTES, 0);
        let header = (operation, argument, self.arena.take_released());
        serde_json::to_writer(&mut frame, &header).expect("it is plain data");
        let header_bytes = frame.len() - PREFIX_BYTES;
        let sizes = [header_bytes, self.blob.len()].map(|size| (size as u32).to_le_bytes());
        frame[..PREFIX_BYTES].copy_from_slice(sizes.as_flattened());
        frame.extend_from_slice(&self.blob);
        self.lent_blocks.clear();
        frame
    }
}

impl Drop for FrameBuilder<'_> {
    fn drop(&mut self) {
        self.arena.reclaim(&self.lent_blocks);
    }
}

/// Holds the tensors of a frame from the worker, until its header's descriptions are decoded.
pub struct ReceivedFrame<'a> {
    arena: &'a Arena,
    blob: Bytes,
    /// The server's blocks that the worker has released. They are reclaimed only when the frame is
    /// dropped, since an output of this frame may lie in the block of an input.
    released_blocks: Vec<usize>,
}

impl<'a> ReceivedFrame<'a> {
    /// Reads the next frame, and returns it with the body of its header.
    pub fn read<T: DeserializeOwned>(
        reader: &mut impl Read,
        arena: &'a Arena,
    ) -> io::Result<(T, Self)> {
        let mut sizes = [[0; 4]; 2];
        reader.read_exact(sizes.as_flattened_mut())?;
        let [header_bytes, blob_bytes] = sizes.map(|size| u32::from_le_bytes(size) as usize);
        // The last tensor in a blob may run past `MAX_BLOB_BYTES`.
        if header_bytes > MAX_HEADER_BYTES || blob_bytes > 2 * MAX_BLOB_BYTES {
            let problem = format!("a message is over the limit of {MAX_HEADER_BYTES} bytes");
            return Err(io::Error::new(io::ErrorKind::InvalidData, problem));
        }
        let mut header = vec![0; header_bytes];
        let mut blob = vec![0; blob_bytes];
        reader.read_exact(&mut header)?;
        reader.read_exact(&mut blob)?;
        let (body, released_blocks) = serde_json::from_slice(&header)
            .map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))?;
        Ok((body, Self { arena, blob: blob.into(), released_blocks }))
    }

    pub fn decode_tensors(&self, tensors: Vec<WireTensor>) -> Result<Vec<NamedTensor>> {
        // Every tensor is decoded even after an error, because that is what releases its block.
        let decoded: Vec<_> =
            tensors.into_iter().map(|tensor| self.decode_tensor(tensor)).collect();
        decoded.into_iter().collect()
    }

    fn decode_tensor(&self, tensor: WireTensor) -> Result<NamedTensor> {
        let WireTensor { name, data_type, shape, is_in_arena, offset, byte_size } = tensor;
        let buffer = if is_in_arena {
            self.arena.receive(offset, byte_size).map(Buffer::Shared)
        } else {
            let bytes = self.blob.get(offset..offset.saturating_add(byte_size));
            bytes.map(|bytes| self.blob.slice_ref(bytes).into())
        };
        let data_type =
            despina_proto::DataType::try_from(data_type).ok().and_then(config::tensor_data_type);
        let (Some(data_type), Some(buffer)) = (data_type, buffer) else {
            return Err(Error::internal("the worker sent a broken tensor"));
        };
        let tensor = Shape::new(shape)
            .and_then(|shape| Tensor::new(data_type, shape, buffer))
            .map_err(|error| Error::internal(format!("tensor '{name}': {error}")))?;
        Ok(NamedTensor { name: name.into(), tensor })
    }

    /// Returns a model's response, or the error that the model has put in it.
    pub fn decode_response(&self, response: WireResponse) -> Result<Response> {
        let outputs = self.decode_tensors(response.outputs)?;
        let parameters = parameters_from_json(&response.parameters_json)?;
        match response.error {
            Some(error) => Err(error.into()),
            None => Ok(Response::new(outputs, parameters)),
        }
    }

    /// Returns a BLS request, and the tenant that it is made for if the worker knows that.
    pub fn decode_request(&self, wire: WireRequest) -> Result<(Request, Option<Tenant>)> {
        let inputs = self.decode_tensors(wire.inputs)?;
        let mut parameters = parameters_from_json(&wire.parameters_json)?;

        // The id is read as a client's parameter would be, so that the same checks apply to it.
        let id_parameter = (Name::new_static(Sequence::PARAMETERS[0]), wire.correlation_id.into());
        let sequence_id = Sequence::read(&vec![id_parameter])?.id;
        if sequence_id.is_some() || wire.flags != 0 {
            let starts = wire.flags & SEQUENCE_START != 0;
            let ends = wire.flags & SEQUENCE_END != 0;
            Sequence { id: sequence_id, starts, ends }.write(&mut parameters);
        }

        let priority = parameters.extract_if(.., |(key, _)| key == "priority").last();
        let outputs = wire.output_names.into_iter().map(|name| RequestedOutput::named(name.into()));
        let request = Request {
            id: wire.id.into(),
            inputs,
            outputs: outputs.collect(),
            parameters,
            priority: priority.map_or(Ok(0), |(key, value)| value.to_unsigned(&key))?,
            timeout: (wire.timeout_micros > 0).then(|| Duration::from_micros(wire.timeout_micros)),
            trace: wire.trace.map(|trace| Arc::new(trace.to_trace())),
            ..Request::default()
        };
        let tenant = wire.tenant.as_deref().map(tenant_from_hex).transpose()?;
        Ok((request, tenant))
    }
}

impl Drop for ReceivedFrame<'_> {
    fn drop(&mut self) {
        self.arena.reclaim(&self.released_blocks);
    }
}

/// Returns what `parameters()` returns in Python. A sequence's parameters are left out, since a
/// model reads those with `correlation_id()` and `flags()`.
pub fn parameters_to_json(parameters: &Parameters) -> String {
    if parameters.is_empty() {
        return "{}".to_owned();
    }
    let object = parameters
        .iter()
        .filter(|(key, _)| !Sequence::PARAMETERS.contains(&key.as_str()))
        .map(|(key, value)| (key.to_string(), value.clone().into()))
        .collect();
    Value::Object(object).to_string()
}

fn parameters_from_json(json: &str) -> Result<Parameters> {
    let object: Map<String, Value> = serde_json::from_str(json).map_err(|error| {
        Error::internal(format!("the model's parameters are not plain JSON: {error}"))
    })?;
    Ok(object.into_iter().map(|(key, value)| (key.into(), Parameter::from(value))).collect())
}

fn tenant_from_hex(hex: &str) -> Result<Tenant> {
    let tenant = from_hex(hex).and_then(|bytes| Tenant::from_bytes(&bytes));
    tenant.ok_or_else(|| Error::internal("the worker sent a broken tenant"))
}

fn to_hex(bytes: &[u8]) -> String {
    let digits = bytes.iter().flat_map(|byte| [byte >> 4, byte & 15]);
    digits.filter_map(|digit| char::from_digit(digit.into(), 16)).collect()
}

fn from_hex(hex: &str) -> Option<Vec<u8>> {
    let byte_at = |start: usize| u8::from_str_radix(hex.get(start..start + 2)?, 16).ok();
    (0..hex.len()).step_by(2).map(byte_at).collect()
}
