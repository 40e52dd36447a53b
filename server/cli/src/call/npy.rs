//! Reads and writes tensors as NumPy's `.npy` files.

use std::iter;

use despina_client::{Bytes, DataType, Tensor};
use despina_tensor::{Error, Result, Shape};
use npyz::{DType, NpyHeader, Order};

use super::client_error;

/// NumPy's code for each numeric type, without the byte order.
const NUMERIC_TYPES: [(&str, DataType); 12] = {
    use DataType::*;
    [
        ("b1", Bool),
        ("u1", Uint8),
        ("u2", Uint16),
        ("u4", Uint32),
        ("u8", Uint64),
        ("i1", Int8),
        ("i2", Int16),
        ("i4", Int32),
        ("i8", Int64),
        ("f2", Fp16),
        ("f4", Fp32),
        ("f8", Fp64),
    ]
};

/// The format's magic string, followed by its version, 1.0.
const MAGIC: &[u8] = b"\x93NUMPY\x01\x00";
/// A file's data begins at a multiple of this.
const DATA_ALIGNMENT: usize = 64;

/// Makes a tensor from a file's content. Numbers are not copied.
pub fn read(file: Vec<u8>) -> Result<Tensor> {
    let file = Bytes::from(file);
    let mut data = &file[..];
    let header = NpyHeader::from_reader(&mut data).map_err(|error| {
        Error::invalid(format!("it is not a .npy file of numbers or fixed-width strings: {error}"))
    })?;
    let shape = Shape::new(header.shape().iter().map(|&size| size as usize))?;
    let DType::Plain(descriptor) = header.dtype() else {
        return Err(Error::invalid("it holds records; save one field"));
    };
    // A descriptor is a byte order, a kind and a size, such as `<f4`.
    let descriptor = descriptor.to_string();
    if descriptor.starts_with('>') || (header.order() == Order::Fortran && shape.len() > 1) {
        return Err(Error::invalid(
            "it is big-endian or in Fortran order; save np.ascontiguousarray(array, array.dtype.newbyteorder('<'))",
        ));
    }
    let tensor = match NUMERIC_TYPES.iter().find(|(code, _)| *code == &descriptor[1..]) {
        Some(&(_, data_type)) => Tensor::from_bytes(data_type, &shape, file.slice_ref(data)),
        None => Tensor::from_strings(read_strings(&descriptor, data)?)
            .and_then(|flat| flat.reshape(&shape)),
    };
    tensor.map_err(client_error)
}

/// Reads strings of one width, which are padded with zeros. The kind `S` holds bytes, and the kind
/// `U` holds UTF-32.
fn read_strings(descriptor: &str, data: &[u8]) -> Result<impl Iterator<Item = Vec<u8>>> {
    let (kind, length) = descriptor[1..].split_at(1);
    let is_utf32 = kind == "U";
    let width = match (kind, length.parse::<usize>()) {
        ("S", Ok(length @ 1..)) => length,
        ("U", Ok(length @ 1..)) => length.saturating_mul(4),
        _ => {
            return Err(Error::invalid(format!(
                "its type, {descriptor}, has no v2 type; convert it with astype"
            )));
        }
    };
    Ok(data.chunks_exact(width).map(move |cell| {
        let mut bytes = if is_utf32 { utf32_to_utf8(cell) } else { cell.to_vec() };
        while bytes.last() == Some(&0) {
            bytes.pop();
        }
        bytes
    }))
}

fn utf32_to_utf8(bytes: &[u8]) -> Vec<u8> {
    let (units, _) = bytes.as_chunks();
    let letters = units.iter().filter_map(|&unit| char::from_u32(u32::from_le_bytes(unit)));
    letters.collect::<String>().into_bytes()
}

/// Returns the content of a file that holds a tensor.
pub fn write(tensor: &Tensor) -> Result<Vec<u8>> {
    let (descriptor, data) = encode(tensor)?;
    let shape: String = tensor.shape().iter().map(|size| format!("{size},")).collect();
    let header = format!("{{'descr': '{descriptor}', 'fortran_order': False, 'shape': ({shape})}}");
    // The header follows its own length. It is padded with spaces, and ends in a line break.
    let header_start = MAGIC.len() + size_of::<u16>();
    let data_start = (header_start + header.len() + 1).next_multiple_of(DATA_ALIGNMENT);
    let header = format!("{header:width$}\n", width = data_start - header_start - 1);
    Ok([MAGIC, &(header.len() as u16).to_le_bytes(), header.as_bytes(), &data].concat())
}

/// Returns NumPy's descriptor of a tensor's type, and the tensor's data in that type.
fn encode(tensor: &Tensor) -> Result<(String, Bytes)> {
    let bytes = tensor.to_bytes().map_err(client_error)?;
    if let Some((code, _)) = NUMERIC_TYPES.iter().find(|(_, known)| *known == tensor.data_type()) {
        return Ok((format!("<{code}"), bytes));
    }
    if tensor.data_type() == DataType::Bf16 {
        // NumPy has no BF16, so each value becomes an F32, which holds it exactly.
        let (values, _) = bytes.as_chunks();
        let widened = values.iter().flat_map(|&[low, high]| [0, 0, low, high]);
        return Ok(("<f4".to_owned(), widened.collect()));
    }
    let strings = tensor.byte_strings().map_err(client_error)?;
    let width = strings.iter().map(Bytes::len).fold(1, usize::max);
    let pad = |string: Bytes| string.into_iter().chain(iter::repeat(0)).take(width);
    Ok((format!("|S{width}"), strings.into_iter().flat_map(pad).collect()))
}
