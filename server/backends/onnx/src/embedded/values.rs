//! Tensors in rten's form, which has no INT64 and no BOOL.

use despina_tensor::{DataType, Error, Result, Shape, Tensor};
use rten::Value;
use rten_tensor::Layout;

use super::{FIX, failed};

pub fn to_value(tensor: &Tensor) -> Result<Value> {
    fn read<T, const N: usize>(
        bytes: &[u8],
        element: impl Fn([u8; N]) -> T,
    ) -> impl Iterator<Item = T> {
        bytes.as_chunks().0.iter().copied().map(element)
    }
    let (bytes, shape) = (tensor.buffer().to_bytes(), &**tensor.shape());
    let narrow = |value: i64| {
        i32::try_from(value).map_err(|_| {
            Error::invalid(format!(
                "{value} does not fit the 32 bits that the built-in rten has for INT64; {FIX}"
            ))
        })
    };
    match tensor.data_type() {
        DataType::Fp32 => {
            Value::from_shape(shape, read(&bytes, f32::from_le_bytes).collect()).map_err(failed)
        }
        DataType::Int32 => {
            Value::from_shape(shape, read(&bytes, i32::from_le_bytes).collect()).map_err(failed)
        }
        DataType::Int64 => Value::from_shape(
            shape,
            read(&bytes, i64::from_le_bytes).map(narrow).collect::<Result<_>>()?,
        )
        .map_err(failed),
        DataType::Bool => {
            Value::from_shape(shape, read(&bytes, |[byte]| i32::from(byte != 0)).collect())
                .map_err(failed)
        }
        DataType::Int8 => {
            Value::from_shape(shape, read(&bytes, i8::from_le_bytes).collect()).map_err(failed)
        }
        DataType::Uint8 => Value::from_shape(shape, bytes.to_vec()).map_err(failed),
        other => Err(failed(format_args!("it has no {other}"))),
    }
}

pub fn to_tensor(value: Value, data_type: DataType) -> Result<Tensor> {
    fn write<T: Clone, const N: usize>(
        tensor: rten_tensor::Tensor<T>,
        data_type: DataType,
        element: impl Fn(T) -> [u8; N],
    ) -> Result<Tensor> {
        let shape = Shape::new(tensor.shape().iter().copied())?;
        let bytes: Vec<_> = tensor.into_data().into_iter().map(element).collect();
        Tensor::new(data_type, shape, bytes.into_flattened())
    }
    match (value, data_type) {
        (Value::FloatTensor(tensor), DataType::Fp32) => write(tensor, data_type, f32::to_le_bytes),
        (Value::Int32Tensor(tensor), DataType::Int32) => write(tensor, data_type, i32::to_le_bytes),
        (Value::Int32Tensor(tensor), DataType::Int64) => {
            write(tensor, data_type, |value| i64::from(value).to_le_bytes())
        }
        (Value::Int32Tensor(tensor), DataType::Bool) => {
            write(tensor, data_type, |value| [u8::from(value != 0)])
        }
        (Value::Int8Tensor(tensor), DataType::Int8) => write(tensor, data_type, i8::to_le_bytes),
        (Value::UInt8Tensor(tensor), DataType::Uint8) => write(tensor, data_type, u8::to_le_bytes),
        (value, _) => {
            Err(failed(format_args!("it gave {} for an output of {data_type}", value.dtype())))
        }
    }
}
