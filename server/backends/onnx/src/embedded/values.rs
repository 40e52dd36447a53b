//! Copies tensors to and from rten's values. rten holds both INT64 and BOOL as `i32`.

use despina_tensor::{DataType, Error, Result, Shape, Tensor};
use rten::Value;
use rten_tensor::Layout;

use super::errors::{INSTALL_ADVICE, from_rten_error};

/// Converts an input. An INT64 element that does not fit in 32 bits is an error.
pub fn to_value(tensor: &Tensor) -> Result<Value> {
    let bytes = tensor.buffer().to_bytes();
    let shape = &**tensor.shape();
    match tensor.data_type() {
        DataType::Fp32 => new_value(shape, decode(&bytes, f32::from_le_bytes).collect()),
        DataType::Int32 => new_value(shape, decode(&bytes, i32::from_le_bytes).collect()),
        DataType::Int64 => {
            let elements = decode(&bytes, i64::from_le_bytes).map(narrow_to_i32);
            new_value(shape, elements.collect::<Result<_>>()?)
        }
        DataType::Bool => new_value(shape, decode(&bytes, |[byte]| i32::from(byte != 0)).collect()),
        DataType::Int8 => new_value(shape, decode(&bytes, i8::from_le_bytes).collect()),
        DataType::Uint8 => new_value(shape, bytes.to_vec()),
        other => Err(from_rten_error(format_args!("it has no {other}"))),
    }
}

/// Converts an output to the type that the graph declares for it.
pub fn to_tensor(value: Value, data_type: DataType) -> Result<Tensor> {
    match (value, data_type) {
        (Value::FloatTensor(tensor), DataType::Fp32) => encode(tensor, data_type, f32::to_le_bytes),
        (Value::Int32Tensor(tensor), DataType::Int32) => {
            encode(tensor, data_type, i32::to_le_bytes)
        }
        (Value::Int32Tensor(tensor), DataType::Int64) => {
            encode(tensor, data_type, |element| i64::from(element).to_le_bytes())
        }
        (Value::Int32Tensor(tensor), DataType::Bool) => {
            encode(tensor, data_type, |element| [u8::from(element != 0)])
        }
        (Value::Int8Tensor(tensor), DataType::Int8) => encode(tensor, data_type, i8::to_le_bytes),
        (Value::UInt8Tensor(tensor), DataType::Uint8) => encode(tensor, data_type, u8::to_le_bytes),
        (value, _) => Err(from_rten_error(format_args!(
            "it gave {} for an output of {data_type}",
            value.dtype()
        ))),
    }
}

fn new_value<T>(shape: &[usize], elements: Vec<T>) -> Result<Value>
where
    Value: From<rten_tensor::Tensor<T>>,
{
    Value::from_shape(shape, elements).map_err(from_rten_error)
}

fn narrow_to_i32(value: i64) -> Result<i32> {
    i32::try_from(value).map_err(|_| {
        Error::invalid(format!(
            "{value} does not fit the 32 bits that the built-in rten has for INT64; {INSTALL_ADVICE}"
        ))
    })
}

/// Reads elements of `N` bytes each.
fn decode<T, const N: usize>(
    bytes: &[u8],
    from_bytes: impl Fn([u8; N]) -> T,
) -> impl Iterator<Item = T> {
    let (elements, _) = bytes.as_chunks();
    elements.iter().copied().map(from_bytes)
}

/// Writes elements of `N` bytes each.
fn encode<T: Clone, const N: usize>(
    tensor: rten_tensor::Tensor<T>,
    data_type: DataType,
    to_bytes: impl Fn(T) -> [u8; N],
) -> Result<Tensor> {
    let shape = Shape::new(tensor.shape().iter().copied())?;
    let bytes: Vec<_> = tensor.into_data().into_iter().map(to_bytes).collect();
    Tensor::new(data_type, shape, bytes.into_flattened())
}
