//! Parses an inference request's body: JSON, and after it the *tail*, which holds the tensors that
//! travel as bytes.

use bytes::Bytes;
use despina_core::{Name, NamedTensor, Request, Signature};
use despina_tensor::{Buffer, BufferMut, DataType, Error, Quoted, Result, Shape, Tensor, strings};
use smallvec::SmallVec;

use super::{elements, json::JsonReader};
use crate::{
    parameters::{self, TensorParameters, about_tensor},
    regions::ReachableRegions,
};

/// Says which outputs the client wants as bytes after the JSON.
#[derive(Default)]
pub struct BinaryOutputs {
    /// The request's `binary_data_output`.
    by_default: bool,
    /// The outputs that have a `binary_data` of their own. They are sorted by name once the request
    /// has been read.
    chosen: SmallVec<[(Name, bool); 2]>,
}

impl BinaryOutputs {
    pub fn includes(&self, output: &str) -> bool {
        let first = self.chosen.partition_point(|(name, _)| name.as_str() < output);
        let chosen = self.chosen.get(first).filter(|(name, _)| name == output);
        chosen.map_or(self.by_default, |(_, binary)| *binary)
    }
}

/// Parses a request. Its binary inputs are slices of `tail`, which they must use up.
pub fn decode(
    regions: ReachableRegions<'_>,
    json: &[u8],
    mut tail: Bytes,
) -> Result<(Request, BinaryOutputs)> {
    let mut request = Request::default();
    let mut binary = BinaryOutputs::default();
    let mut has_inputs = false;
    let tail_bytes = tail.len();
    let mut reader = JsonReader::new(json)?;
    reader.object(|reader, key| match key {
        "id" => {
            request.id = reader.string().map_err(in_field(key))?.into();
            Ok(())
        }
        "inputs" => {
            has_inputs = true;
            each_object(reader, key, |reader| {
                request.inputs.push(read_input(regions, reader, &mut tail)?);
                Ok(())
            })
        }
        "outputs" => each_object(reader, key, |reader| {
            read_output(regions, reader, &mut request, &mut binary)
        }),
        "parameters" => each_parameter(reader, |key, value| match key {
            "binary_data_output" => {
                binary.by_default = value.to_bool(key)?;
                Ok(())
            }
            _ => parameters::apply(&mut request, key, value),
        }),
        _ => reader.skip(),
    })?;
    reader.finish()?;
    if !has_inputs {
        return Err(Error::invalid(
            "the request needs 'inputs', an array of objects with name, datatype, shape and data",
        ));
    }
    if !tail.is_empty() {
        let claimed = tail_bytes - tail.len();
        return Err(Error::invalid(format!(
            "{tail_bytes} bytes follow the JSON, but the inputs' binary_data_size add up to {claimed}"
        )));
    }
    binary.chosen.sort_by(|(one, _), (other, _)| one.cmp(other));
    Ok((request, binary))
}

/// Returns a function that adds the name of a field to an error.
fn in_field(key: &str) -> impl FnOnce(Error) -> Error {
    move |error| error.context(Quoted(key))
}

/// Reads the array of objects in the field `key`. Calls `item` to read each object.
fn each_object<'a>(
    reader: &mut JsonReader<'a>,
    key: &str,
    mut item: impl FnMut(&mut JsonReader<'a>) -> Result<()>,
) -> Result<()> {
    if reader.peek() != Some(b'[') {
        return Err(in_field(key)(reader.expected("an array")));
    }
    let mut count = 0;
    reader.array(|reader| {
        count += 1;
        parameters::check_count(key, count)?;
        if reader.peek() == Some(b'{') {
            item(reader)
        } else {
            Err(in_field(key)(reader.expected("an object")))
        }
    })
}

/// Reads a `parameters` object, and calls `set` with each key and value.
fn each_parameter(
    reader: &mut JsonReader<'_>,
    mut set: impl FnMut(&str, despina_core::Parameter) -> Result<()>,
) -> Result<()> {
    let outcome = reader.object(|reader, key| set(key, reader.parameter().map_err(in_field(key))?));
    outcome.map_err(in_field("parameters"))
}

/// Reads one object of `outputs`, and adds it to `request` and `binary`.
fn read_output(
    regions: ReachableRegions<'_>,
    reader: &mut JsonReader<'_>,
    request: &mut Request,
    binary: &mut BinaryOutputs,
) -> Result<()> {
    let mut name = None;
    let mut parameters = TensorParameters::default();
    let read = reader.object(|reader, key| match key {
        "name" => {
            name = Some(Name::from(reader.string().map_err(in_field(key))?));
            Ok(())
        }
        "parameters" => each_parameter(reader, |key, value| parameters.set(key, &value)),
        _ => reader.skip(),
    });
    let name = require_name("output", name, read)?;
    if let Some(is_binary) = parameters.binary_data {
        binary.chosen.push((name.clone(), is_binary));
    }
    request
        .outputs
        .push(parameters.output(name.clone(), regions).map_err(about_tensor("output", &name))?);
    Ok(())
}

/// Returns the name of a tensor whose object has been `read`. If reading failed, returns that
/// error, with the name if it is known. `side` is "input" or "output".
fn require_name(side: &str, name: Option<Name>, read: Result<()>) -> Result<Name> {
    match (name, read) {
        (Some(name), Ok(())) => Ok(name),
        (Some(name), Err(error)) => Err(about_tensor(side, &name)(error)),
        (None, Ok(())) => Err(Error::invalid(format!("an {side} has no 'name'"))),
        (None, Err(error)) => Err(error.context(format_args!("an {side}"))),
    }
}

/// The fields of an input's object that have been read so far. They may come in any order.
#[derive(Default)]
struct InputFields<'a> {
    name: Option<Name>,
    data_type: Option<DataType>,
    shape: Option<Shape>,
    data: Option<InputData<'a>>,
    parameters: TensorParameters,
}

/// An input's `data` array.
enum InputData<'a> {
    Read(Bytes),
    /// The array came before the datatype or the shape, and will be read from this position.
    Skipped(JsonReader<'a>),
}

/// Reads one object of `inputs`. A binary input's bytes are taken from the front of `tail`.
fn read_input(
    regions: ReachableRegions<'_>,
    reader: &mut JsonReader<'_>,
    tail: &mut Bytes,
) -> Result<NamedTensor> {
    let mut input = InputFields::default();
    let read = reader.object(|reader, key| match key {
        "parameters" => each_parameter(reader, |key, value| input.parameters.set(key, &value)),
        _ => input.read_field(reader, key).map_err(in_field(key)),
    });
    let name = require_name("input", input.name.take(), read)?;
    let tensor = input.into_tensor(regions, tail).map_err(about_tensor("input", &name))?;
    Ok(NamedTensor { name, tensor })
}

impl<'a> InputFields<'a> {
    fn read_field(&mut self, reader: &mut JsonReader<'a>, key: &str) -> Result<()> {
        match (key, self.data_type, &self.shape) {
            ("datatype", Some(_), _) | ("shape", _, Some(_)) => {
                return Err(Error::invalid("it is given twice"));
            }
            ("name", ..) => self.name = Some(reader.string()?.into()),
            ("datatype", ..) => self.data_type = Some(reader.string()?.parse()?),
            ("shape", ..) => self.shape = Some(read_shape(reader)?),
            ("data", Some(data_type), Some(shape))
                if self.parameters.binary_data_size.is_none() =>
            {
                self.data = Some(InputData::Read(elements::read(reader, data_type, shape)?));
            }
            ("data", ..) => {
                self.data = Some(InputData::Skipped(reader.clone()));
                reader.skip()?;
            }
            _ => reader.skip()?,
        }
        Ok(())
    }

    /// Builds the tensor from the one source that holds its bytes: `data`, the tail, or shared
    /// memory.
    fn into_tensor(self, regions: ReachableRegions<'_>, tail: &mut Bytes) -> Result<Tensor> {
        let data_type = self
            .data_type
            .ok_or_else(|| Error::invalid("it needs a 'datatype', such as \"FP32\""))?;
        let shape =
            self.shape.ok_or_else(|| Error::invalid("it needs a 'shape', such as [1, 3]"))?;
        let lease = self.parameters.lease(regions)?;
        let buffer: Buffer = match (self.data, self.parameters.binary_data_size, lease) {
            (Some(InputData::Read(bytes)), None, None) => bytes.into(),
            (Some(InputData::Skipped(mut reader)), None, None) => {
                elements::read(&mut reader, data_type, &shape).map_err(in_field("data"))?.into()
            }
            (None, Some(byte_size), None) if byte_size <= tail.len() as u64 => {
                tail.split_to(byte_size as usize).into()
            }
            (None, Some(byte_size), None) => {
                return Err(Error::invalid(format!(
                    "binary_data_size is {byte_size}, but {} bytes are left after the JSON; check Inference-Header-Content-Length",
                    tail.len()
                )));
            }
            (None, None, Some(lease)) => Buffer::Shared(lease),
            _ => {
                return Err(Error::invalid(
                    "it needs exactly one of 'data', binary_data_size and shared_memory_region",
                ));
            }
        };
        Tensor::new(data_type, shape, buffer)
    }
}

fn read_shape(reader: &mut JsonReader<'_>) -> Result<Shape> {
    let mut dims = SmallVec::<[i64; 8]>::new();
    reader.array(|reader| {
        let dim =
            reader.parse(|word| word.parse().ok()).ok_or_else(|| reader.expected("an integer"))?;
        // One dimension more than the limit is enough for the shape to be refused.
        if dims.len() <= Shape::MAX_RANK {
            dims.push(dim);
        }
        Ok(())
    })?;
    Shape::from_signed(&dims)
}

/// Makes a request of a body that has no JSON. The body is one row of the model's only input, and
/// its size settles the shape. All outputs are returned as bytes.
pub fn decode_raw(signature: &Signature, body: Bytes) -> Result<(Request, BinaryOutputs)> {
    let refuse = |why: String| {
        Err(Error::invalid(format!(
            "a body with no JSON {why}; send JSON, with its length in Inference-Header-Content-Length"
        )))
    };
    let [spec] = signature.inputs() else {
        return refuse(format!("suits a model with one input, not {}", signature.inputs().len()));
    };
    let mut dims = spec.dims.clone();
    if signature.is_batched() {
        dims[0] = 1;
    }
    let (count, bytes) = match spec.data_type.byte_size() {
        Some(size) => (body.len() / size, body),
        None => {
            let mut framed = BufferMut::with_capacity(strings::PREFIX_BYTES + body.len());
            strings::push(&mut framed, &body)?;
            (1, framed.freeze())
        }
    };
    let fixed = dims
        .iter()
        .filter(|&&dim| dim > 0)
        .fold(1, |product: i64, &dim| product.saturating_mul(dim));
    let mut variable = dims.iter_mut().filter(|dim| **dim < 0);
    match (variable.next(), variable.next()) {
        (Some(_), Some(_)) => {
            return refuse(format!("cannot settle shape {:?} of input '{}'", spec.dims, spec.name));
        }
        (Some(dim), None) => *dim = count as i64 / fixed,
        (None, _) => {}
    }
    let tensor = Tensor::new(spec.data_type, Shape::from_signed(&dims)?, bytes)
        .map_err(about_tensor("input", &spec.name))?;
    let request = Request {
        inputs: vec![NamedTensor { name: spec.name.clone(), tensor }],
        ..Default::default()
    };
    Ok((request, BinaryOutputs { by_default: true, ..Default::default() }))
}
