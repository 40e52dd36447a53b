//! An inference request's body: JSON, and after it any tensors that travel as bytes.

use bytes::Bytes;
use despina_core::{Name, Named, Request, Signature};
use despina_tensor::{Buffer, BufferMut, DataType, Error, Quoted, Result, Shape, Tensor, strings};
use smallvec::SmallVec;

use super::{elements, json::Reader};
use crate::{
    parameters::{self, TensorParameters, about},
    regions::Reachable,
};

/// Which outputs go back as bytes.
#[derive(Default)]
pub struct Binary {
    by_default: bool,
    /// In the order of their names, once the request has been read.
    chosen: SmallVec<[(Name, bool); 2]>,
}

impl Binary {
    pub fn includes(&self, output: &str) -> bool {
        let first = self.chosen.partition_point(|(name, _)| name.as_str() < output);
        let chosen = self.chosen.get(first).filter(|(name, _)| name == output);
        chosen.map_or(self.by_default, |(_, binary)| *binary)
    }
}

pub fn decode(regions: Reachable<'_>, json: &[u8], mut tail: Bytes) -> Result<(Request, Binary)> {
    let (mut request, mut binary, mut has_inputs) = (Request::default(), Binary::default(), false);
    let tail_bytes = tail.len();
    let mut reader = Reader::new(json)?;
    reader.object(|reader, key| match key {
        "id" => reader.string().map(|id| request.id = id.into()).map_err(in_field(key)),
        "inputs" => {
            has_inputs = true;
            each(reader, key, |reader| {
                input(regions, reader, &mut tail).map(|input| request.inputs.push(input))
            })
        }
        "outputs" => each(reader, key, |reader| output(regions, reader, &mut request, &mut binary)),
        "parameters" => each_parameter(reader, |key, value| match key {
            "binary_data_output" => value.to_bool(key).map(|all| binary.by_default = all),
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

fn in_field(key: &str) -> impl FnOnce(Error) -> Error {
    move |error| error.context(Quoted(key))
}

fn each<'a>(
    reader: &mut Reader<'a>,
    key: &str,
    mut item: impl FnMut(&mut Reader<'a>) -> Result<()>,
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

fn each_parameter(
    reader: &mut Reader<'_>,
    mut set: impl FnMut(&str, despina_core::Parameter) -> Result<()>,
) -> Result<()> {
    let outcome = reader.object(|reader, key| set(key, reader.parameter().map_err(in_field(key))?));
    outcome.map_err(in_field("parameters"))
}

fn output(
    regions: Reachable<'_>,
    reader: &mut Reader<'_>,
    request: &mut Request,
    binary: &mut Binary,
) -> Result<()> {
    let (mut name, mut parameters) = (None, TensorParameters::default());
    let read = reader.object(|reader, key| match key {
        "name" => reader.string().map(|text| name = Some(Name::from(text))).map_err(in_field(key)),
        "parameters" => each_parameter(reader, |key, value| parameters.set(key, &value)),
        _ => reader.skip(),
    });
    let name = named("output", name, read)?;
    binary.chosen.extend(parameters.binary_data.map(|chosen| (name.clone(), chosen)));
    request.outputs.push(parameters.output(name.clone(), regions).map_err(about("output", &name))?);
    Ok(())
}

/// Gives a tensor's name, or the fault in its object with as much of its name as is known.
fn named(side: &str, name: Option<Name>, read: Result<()>) -> Result<Name> {
    match (name, read) {
        (Some(name), Ok(())) => Ok(name),
        (Some(name), Err(error)) => Err(about(side, &name)(error)),
        (None, Ok(())) => Err(Error::invalid(format!("an {side} has no 'name'"))),
        (None, Err(error)) => Err(error.context(format_args!("an {side}"))),
    }
}

#[derive(Default)]
struct Input<'a> {
    name: Option<Name>,
    data_type: Option<DataType>,
    shape: Option<Shape>,
    data: Option<Data<'a>>,
    parameters: TensorParameters,
}

enum Data<'a> {
    Read(Bytes),
    /// It came before its datatype or its shape, and starts here.
    Skipped(Reader<'a>),
}

fn input(regions: Reachable<'_>, reader: &mut Reader<'_>, tail: &mut Bytes) -> Result<Named> {
    let mut input = Input::default();
    let read = reader.object(|reader, key| match key {
        "parameters" => each_parameter(reader, |key, value| input.parameters.set(key, &value)),
        _ => input.read_field(reader, key).map_err(in_field(key)),
    });
    let name = named("input", input.name.take(), read)?;
    let tensor = input.into_tensor(regions, tail).map_err(about("input", &name))?;
    Ok(Named { name, tensor })
}

impl<'a> Input<'a> {
    fn read_field(&mut self, reader: &mut Reader<'a>, key: &str) -> Result<()> {
        match (key, self.data_type, &self.shape) {
            ("datatype", Some(_), _) | ("shape", _, Some(_)) => {
                return Err(Error::invalid("it is given twice"));
            }
            ("name", ..) => self.name = Some(reader.string()?.into()),
            ("datatype", ..) => self.data_type = Some(reader.string()?.parse()?),
            ("shape", ..) => self.shape = Some(shape(reader)?),
            ("data", Some(data_type), Some(shape))
                if self.parameters.binary_data_size.is_none() =>
            {
                self.data = Some(Data::Read(elements::read(reader, data_type, shape)?));
            }
            ("data", ..) => {
                self.data = Some(Data::Skipped(reader.clone()));
                reader.skip()?;
            }
            _ => reader.skip()?,
        }
        Ok(())
    }

    fn into_tensor(self, regions: Reachable<'_>, tail: &mut Bytes) -> Result<Tensor> {
        let data_type = self
            .data_type
            .ok_or_else(|| Error::invalid("it needs a 'datatype', such as \"FP32\""))?;
        let shape =
            self.shape.ok_or_else(|| Error::invalid("it needs a 'shape', such as [1, 3]"))?;
        let buffer: Buffer = match (
            self.data,
            self.parameters.binary_data_size,
            self.parameters.lease(regions)?,
        ) {
            (Some(Data::Read(bytes)), None, None) => bytes.into(),
            (Some(Data::Skipped(mut reader)), None, None) => {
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

fn shape(reader: &mut Reader<'_>) -> Result<Shape> {
    let mut dims = SmallVec::<[i64; 8]>::new();
    reader.array(|reader| {
        let dim =
            reader.parse(|word| word.parse().ok()).ok_or_else(|| reader.expected("an integer"))?;
        // One more than the limit is enough to be refused.
        if dims.len() <= Shape::MAX_RANK {
            dims.push(dim);
        }
        Ok(())
    })?;
    Shape::from_signed(&dims)
}

/// A body with no JSON is one row of the model's only input, and its size gives its shape.
pub fn decode_raw(signature: &Signature, body: Bytes) -> Result<(Request, Binary)> {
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
        .map_err(about("input", &spec.name))?;
    let request =
        Request { inputs: vec![Named { name: spec.name.clone(), tensor }], ..Default::default() };
    Ok((request, Binary { by_default: true, ..Default::default() }))
}
