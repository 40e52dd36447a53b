//! Frames to and from a worker.
//!
//! A frame is two `u32` sizes, a head of JSON, and a blob that holds its small tensors. Large ones are in
//! the [`Arena`]. Our head is `[operation, argument, blocks]` and the worker's `[body, blocks]`, where
//! `blocks` are those of the receiver's that the sender is done with.

use std::{
    collections::BTreeMap,
    io::{self, Read},
    sync::Arc,
};

use bytes::Bytes;
use despina_core::{
    Name, Named, Parameter, Parameters, Request, RequestedOutput, Response, Sequence, SequenceId,
    Tenant, config,
    trace::{self, Trace},
};
use despina_tensor::{Buffer, Error, ErrorKind, Result, Shape, Tensor};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Map, Value};

use crate::arena::Arena;

/// A smaller tensor goes in the blob, until that is this large.
const SHARED_FROM: usize = 16 << 10;
const MAX_BLOB_BYTES: usize = 1 << 20;
const MAX_HEAD_BYTES: usize = 256 << 20;
const ALIGNMENT: usize = 16;

/// At their numbers in `TritonError`.
const KINDS: [ErrorKind; 8] = {
    use ErrorKind::*;
    [Internal, Internal, NotFound, Invalid, Unavailable, Unsupported, AlreadyExists, Cancelled]
};

/// A name, a config's data type, a shape, whether it is in the arena, an offset and a size.
#[derive(Serialize, Deserialize)]
pub struct Packed(String, i32, Vec<usize>, bool, usize, usize);

#[derive(Serialize, Deserialize)]
pub struct Failure(usize, String);

/// Its id, inputs, outputs, parameters in JSON, sequence, flags, timeout in µs, its trace's headers,
/// its tenant if the worker knows it, and its salt for a backend's own caches. Those two are in hex, and
/// empty for the default tenant.
#[derive(Serialize, Deserialize)]
pub struct PackedRequest(
    String,
    Vec<Packed>,
    Vec<String>,
    String,
    Value,
    u64,
    u64,
    Headers,
    #[serde(default)] Option<String>,
    #[serde(default)] String,
);

/// With whether the trace is recorded.
type Headers = Option<(BTreeMap<String, String>, bool)>;

/// An error, or outputs and parameters in JSON.
#[derive(Deserialize)]
pub struct PackedResponse(Option<Failure>, Vec<Packed>, String);

impl From<Failure> for Error {
    fn from(Failure(code, message): Failure) -> Self {
        let kind = KINDS.get(code).copied().unwrap_or(ErrorKind::Internal);
        // A model may pass on the error of a stateful model that it has called.
        despina_core::Sequence::recognise_refusal(Self::new(kind, message))
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self(KINDS.iter().rposition(|&kind| kind == error.kind()).unwrap_or(1), error.to_string())
    }
}

/// The tensors of a frame that we send. If it is dropped unsent, its blocks are freed.
pub struct Parcel<'a> {
    arena: &'a Arena,
    blob: Vec<u8>,
    lent: Vec<usize>,
}

impl<'a> Parcel<'a> {
    pub fn new(arena: &'a Arena) -> Self {
        Self { arena, blob: Vec::new(), lent: Vec::new() }
    }

    /// All of them or none.
    pub fn tensors(&mut self, tensors: &[Named]) -> Result<Vec<Packed>> {
        let before = self.lent.len();
        let packed = tensors.iter().map(|tensor| self.tensor(tensor)).collect::<Result<_>>();
        packed.inspect_err(|_| self.arena.take_back(&self.lent.split_off(before)))
    }

    fn tensor(&mut self, Named { name, tensor }: &Named) -> Result<Packed> {
        let (buffer, mut offset) = (tensor.buffer(), self.blob.len());
        let is_shared =
            !buffer.is_empty() && (buffer.len() >= SHARED_FROM || offset >= MAX_BLOB_BYTES);
        if is_shared {
            offset = self.arena.lend(buffer)?;
            self.lent.push(offset);
        } else {
            self.blob.extend_from_slice(&buffer.to_bytes());
            self.blob.resize(self.blob.len().next_multiple_of(ALIGNMENT), 0);
            buffer.verify()?;
        }
        let data_type = config::written_data_type(tensor.data_type()).into();
        Ok(Packed(
            name.to_string(),
            data_type,
            tensor.shape().to_vec(),
            is_shared,
            offset,
            buffer.len(),
        ))
    }

    pub fn request(
        &mut self,
        request: &Request,
        outputs: &[RequestedOutput],
    ) -> Result<PackedRequest> {
        let Sequence { id, starts, ends } = Sequence::read(&request.parameters)?;
        let id = match id {
            Some(SequenceId::Text(text)) => text.as_str().into(),
            Some(SequenceId::Number(number)) => number.into(),
            None => 0.into(),
        };
        Ok(PackedRequest(
            request.id.to_string(),
            self.tensors(&request.inputs)?,
            outputs.iter().map(|output| output.name.to_string()).collect(),
            to_json(&request.parameters),
            id,
            u64::from(starts) | u64::from(ends) << 1,
            request.timeout.map_or(0, |timeout| timeout.as_micros() as u64),
            request.trace.as_ref().map(|it| {
                (it.headers().map(|(key, value)| (key.into(), value)).collect(), it.is_recorded)
            }),
            Some(to_hex(&request.tenant.to_bytes())),
            Some(request.tenant.cache_scope())
                .filter(|scope| *scope != Tenant::default().cache_scope())
                .map_or_else(String::new, |scope| to_hex(&scope)),
        ))
    }

    pub fn frame(mut self, operation: &str, argument: &impl Serialize) -> Vec<u8> {
        let mut frame = Vec::with_capacity(256 + self.blob.len());
        frame.resize(8, 0);
        let head = (operation, argument, self.arena.take_returned());
        serde_json::to_writer(&mut frame, &head).expect("it is plain data");
        let sizes = [frame.len() - 8, self.blob.len()].map(|size| (size as u32).to_le_bytes());
        frame[..8].copy_from_slice(sizes.as_flattened());
        frame.extend_from_slice(&self.blob);
        self.lent.clear();
        frame
    }
}

impl Drop for Parcel<'_> {
    fn drop(&mut self) {
        self.arena.take_back(&self.lent);
    }
}

/// The tensors of a frame that we received.
pub struct Frame<'a> {
    arena: &'a Arena,
    blob: Bytes,
    /// They are freed last, since a tensor may be in one.
    unneeded: Vec<usize>,
}

impl<'a> Frame<'a> {
    pub fn read<T: DeserializeOwned>(
        from: &mut impl Read,
        arena: &'a Arena,
    ) -> io::Result<(T, Self)> {
        let mut sizes = [[0; 4]; 2];
        from.read_exact(sizes.as_flattened_mut())?;
        let [head, blob] = sizes.map(|size| u32::from_le_bytes(size) as usize);
        if head > MAX_HEAD_BYTES || blob > 2 * MAX_BLOB_BYTES {
            let problem = format!("a message is over the limit of {MAX_HEAD_BYTES} bytes");
            return Err(io::Error::new(io::ErrorKind::InvalidData, problem));
        }
        let [mut head, mut blob] = [head, blob].map(|size| vec![0; size]);
        from.read_exact(&mut head).and_then(|()| from.read_exact(&mut blob))?;
        let (body, unneeded) = serde_json::from_slice(&head)
            .map_err(|it| io::Error::new(io::ErrorKind::InvalidData, it))?;
        Ok((body, Self { arena, blob: blob.into(), unneeded }))
    }

    pub fn tensors(&self, packed: Vec<Packed>) -> Result<Vec<Named>> {
        let tensor = |Packed(name, data_type, shape, is_shared, offset, size)| {
            let buffer = match is_shared {
                true => self.arena.receive(offset, size).map(Buffer::Shared),
                false => self
                    .blob
                    .get(offset..offset.saturating_add(size))
                    .map(|it| self.blob.slice_ref(it).into()),
            };
            let data_type =
                despina_proto::DataType::try_from(data_type).ok().and_then(config::data_type);
            let (data_type, buffer) = data_type
                .zip(buffer)
                .ok_or_else(|| Error::internal("the worker sent a broken tensor"))?;
            let tensor = Shape::new(shape).and_then(|shape| Tensor::new(data_type, shape, buffer));
            let tensor =
                tensor.map_err(|error| Error::internal(format!("tensor '{name}': {error}")))?;
            Ok(Named { name: name.into(), tensor })
        };
        // Each is taken even after an error, so that its block is given back.
        Vec::from_iter(packed.into_iter().map(tensor)).into_iter().collect()
    }

    pub fn response(
        &self,
        PackedResponse(failure, outputs, parameters): PackedResponse,
    ) -> Result<Response> {
        let (outputs, parameters) = (self.tensors(outputs)?, from_json(&parameters)?);
        failure.map_or(Ok(Response::new(outputs, parameters)), |failure| Err(failure.into()))
    }

    /// A model's call to another, and the tenant that it is for, if the worker knows that.
    pub fn request(
        &self,
        PackedRequest(
            id,
            inputs,
            outputs,
            parameters,
            sequence,
            flags,
            timeout,
            headers,
            tenant,
            _,
        ): PackedRequest,
    ) -> Result<(Request, Option<Tenant>)> {
        let (inputs, mut parameters) = (self.tensors(inputs)?, from_json(&parameters)?);
        let sequence =
            Sequence::read(&vec![(Name::new_static(Sequence::PARAMETERS[0]), sequence.into())])?.id;
        if sequence.is_some() || flags != 0 {
            Sequence { id: sequence, starts: flags & 1 != 0, ends: flags & 2 != 0 }
                .write(&mut parameters);
        }
        let priority = parameters.extract_if(.., |(key, _)| key == "priority").last();
        let request = Request {
            id: id.into(),
            inputs,
            outputs: outputs.into_iter().map(|name| RequestedOutput::named(name.into())).collect(),
            parameters,
            priority: priority.map_or(Ok(0), |(key, value)| value.to_unsigned(&key))?,
            timeout: (timeout > 0).then(|| std::time::Duration::from_micros(timeout)),
            trace: headers.map(|(headers, is_recorded)| {
                let get = |key| headers.get(key).map_or("", String::as_str);
                let id = get(trace::REQUEST_ID).into();
                Arc::new(Trace::new(
                    id,
                    get(trace::TRACEPARENT),
                    get(trace::TRACESTATE),
                    is_recorded,
                ))
            }),
            ..Request::default()
        };
        let read_tenant = |hex: String| {
            let tenant = from_hex(&hex).and_then(|bytes| Tenant::from_bytes(&bytes));
            tenant.ok_or_else(|| Error::internal("the worker sent a broken tenant"))
        };
        Ok((request, tenant.map(read_tenant).transpose()?))
    }
}

impl Drop for Frame<'_> {
    fn drop(&mut self) {
        self.arena.take_back(&self.unneeded);
    }
}

/// Without those that have a method of their own.
pub fn to_json(parameters: &Parameters) -> String {
    if parameters.is_empty() {
        return "{}".to_owned();
    }
    let plain = parameters.iter().filter(|(key, _)| !Sequence::PARAMETERS.contains(&key.as_str()));
    Value::Object(plain.map(|(key, value)| (key.to_string(), value.clone().into())).collect())
        .to_string()
}

fn from_json(json: &str) -> Result<Parameters> {
    let map: Map<String, Value> = serde_json::from_str(json).map_err(|error| {
        Error::internal(format!("the model's parameters are not plain JSON: {error}"))
    })?;
    Ok(map.into_iter().map(|(key, value)| (key.into(), Parameter::from(value))).collect())
}

fn to_hex(bytes: &[u8]) -> String {
    let digits = bytes.iter().flat_map(|byte| [byte >> 4, byte & 15]);
    digits.filter_map(|digit| char::from_digit(digit.into(), 16)).collect()
}

fn from_hex(hex: &str) -> Option<Vec<u8>> {
    (0..hex.len()).step_by(2).map(|at| u8::from_str_radix(hex.get(at..at + 2)?, 16).ok()).collect()
}
