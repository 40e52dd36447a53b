//! Converts an input's typed `contents`, such as `fp32_contents`, to the bytes of a tensor.

use bytes::Bytes;
use despina_plane::REFERENCE_PARAMETER;
use despina_proto::{
    InferTensorContents, ModelInferRequest, model_infer_request::InferInputTensor,
};
use despina_tensor::{BufferMut, DataType, Error, Result, Shape, strings};

use crate::parameters::about_tensor;

/// Moves a request's typed contents into `raw_input_contents`, so that submitting the request costs
/// no more than submitting a raw request. A request that mixes the two forms is left as it is, to
/// be refused later.
pub fn make_raw(message: &mut ModelInferRequest) -> Result<()> {
    if !message.raw_input_contents.is_empty() {
        return Ok(());
    }
    for input in message.inputs.iter_mut().filter(|input| !is_out_of_band(input)) {
        let contents = input.contents.take().unwrap_or_default();
        let convert =
            || to_bytes(input.datatype.parse()?, &Shape::from_signed(&input.shape)?, &contents);
        message.raw_input_contents.push(convert().map_err(about_tensor("input", &input.name))?);
    }
    Ok(())
}

/// Returns whether an input's bytes are outside the message: in shared memory, or by reference.
pub fn is_out_of_band(input: &InferInputTensor) -> bool {
    [REFERENCE_PARAMETER, "shared_memory_region"]
        .iter()
        .any(|key| input.parameters.contains_key(*key))
}

pub fn is_empty(contents: &InferTensorContents) -> bool {
    element_count(contents) == 0
}

/// Returns the most memory that the elements can take, apart from the text of strings.
pub fn max_held_bytes(contents: &InferTensorContents) -> usize {
    element_count(contents) * size_of::<u64>() + size_of_val(&contents.bytes_contents[..])
}

fn element_count(contents: &InferTensorContents) -> usize {
    element_counts(contents).iter().map(|(_, count)| count).sum()
}

/// Returns the name of each typed field, with the number of its elements.
fn element_counts(contents: &InferTensorContents) -> [(&'static str, usize); 8] {
    [
        ("bool_contents", contents.bool_contents.len()),
        ("int_contents", contents.int_contents.len()),
        ("int64_contents", contents.int64_contents.len()),
        ("uint_contents", contents.uint_contents.len()),
        ("uint64_contents", contents.uint64_contents.len()),
        ("fp32_contents", contents.fp32_contents.len()),
        ("fp64_contents", contents.fp64_contents.len()),
        ("bytes_contents", contents.bytes_contents.len()),
    ]
}

/// Returns the elements as a tensor's bytes. They must all be in the field for `data_type`, and
/// fill `shape`.
pub fn to_bytes(
    data_type: DataType,
    shape: &Shape,
    contents: &InferTensorContents,
) -> Result<Bytes> {
    let field = match data_type {
        DataType::Bool => "bool_contents",
        DataType::Int8 | DataType::Int16 | DataType::Int32 => "int_contents",
        DataType::Int64 => "int64_contents",
        DataType::Uint8 | DataType::Uint16 | DataType::Uint32 => "uint_contents",
        DataType::Uint64 => "uint64_contents",
        DataType::Fp32 => "fp32_contents",
        DataType::Fp64 => "fp64_contents",
        DataType::Bytes => "bytes_contents",
        DataType::Fp16 | DataType::Bf16 => "raw_input_contents",
    };
    let expected = shape.element_count();
    let counts = element_counts(contents);
    if let Some((other, _)) = counts.iter().find(|(name, count)| *name != field && *count > 0) {
        return Err(Error::invalid(format!("{data_type} goes in {field}, not in {other}")));
    }
    let given = element_count(contents);
    if given != expected {
        return Err(Error::invalid(format!(
            "shape {shape} calls for {expected} elements, but {field} has {given}"
        )));
    }

    let text_bytes: usize = contents.bytes_contents.iter().map(Bytes::len).sum();
    let mut buffer = BufferMut::with_capacity(
        text_bytes + expected * data_type.byte_size().unwrap_or(strings::PREFIX_BYTES),
    );
    let mut packer = ElementPacker { buffer: &mut buffer, data_type };
    match data_type {
        DataType::Bool => packer.pack(&contents.bool_contents, u8::to_le_bytes),
        DataType::Int8 => packer.pack(&contents.int_contents, i8::to_le_bytes),
        DataType::Int16 => packer.pack(&contents.int_contents, i16::to_le_bytes),
        DataType::Int32 => packer.pack(&contents.int_contents, i32::to_le_bytes),
        DataType::Int64 => packer.pack(&contents.int64_contents, i64::to_le_bytes),
        DataType::Uint8 => packer.pack(&contents.uint_contents, u8::to_le_bytes),
        DataType::Uint16 => packer.pack(&contents.uint_contents, u16::to_le_bytes),
        DataType::Uint32 => packer.pack(&contents.uint_contents, u32::to_le_bytes),
        DataType::Uint64 => packer.pack(&contents.uint64_contents, u64::to_le_bytes),
        DataType::Fp32 => packer.pack(&contents.fp32_contents, f32::to_le_bytes),
        DataType::Fp64 => packer.pack(&contents.fp64_contents, f64::to_le_bytes),
        DataType::Bytes => contents
            .bytes_contents
            .iter()
            .try_for_each(|element| strings::push(&mut buffer, element)),
        // The protocol has no typed field for these, so only an empty tensor gets here.
        DataType::Fp16 | DataType::Bf16 => Ok(()),
    }?;
    Ok(buffer.freeze())
}

/// Appends the elements of a typed field to a tensor's buffer.
struct ElementPacker<'a> {
    buffer: &'a mut BufferMut,
    data_type: DataType,
}

impl ElementPacker<'_> {
    /// Appends `values`. Narrow types travel in wide fields, so each value is checked against its
    /// type's range.
    fn pack<Wide, Narrow, const N: usize>(
        &mut self,
        values: &[Wide],
        to_le_bytes: impl Fn(Narrow) -> [u8; N],
    ) -> Result<()>
    where
        Wide: Copy + std::fmt::Display + TryInto<Narrow>,
    {
        for &value in values {
            let narrow = value.try_into().map_err(|_| {
                Error::invalid(format!("{value} is out of range for {}", self.data_type))
            })?;
            self.buffer.extend_from_slice(&to_le_bytes(narrow));
        }
        Ok(())
    }
}
