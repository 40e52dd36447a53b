//! NumPy's `.npy` files.

use despina_client::{Bytes, DataType, Tensor};
use despina_tensor::{Error, Result, Shape};
use npyz::{DType, NpyHeader, Order};

use super::failed;

/// Without the byte order.
const TYPES: [(&str, DataType); 12] = {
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

pub fn read(file: Vec<u8>) -> Result<Tensor> {
    let (file, invalid) = (Bytes::from(file), |error| {
        Error::invalid(format!("it is not a .npy file of numbers or fixed-width strings: {error}"))
    });
    let mut rest = &file[..];
    let header = NpyHeader::from_reader(&mut rest).map_err(invalid)?;
    let shape = Shape::new(header.shape().iter().map(|&dim| dim as usize))?;
    let name = match header.dtype() {
        DType::Plain(name) => name.to_string(),
        _ => return Err(Error::invalid("it holds records; save one field")),
    };
    if name.starts_with('>') || (header.order() == Order::Fortran && shape.len() > 1) {
        return Err(Error::invalid(
            "it is big-endian or in Fortran order; save np.ascontiguousarray(array, array.dtype.newbyteorder('<'))",
        ));
    }
    if let Some(&(_, data_type)) = TYPES.iter().find(|known| known.0 == &name[1..]) {
        return Tensor::from_bytes(data_type, &shape, file.slice_ref(rest)).map_err(failed);
    }
    // Strings have one width, and end in zeros.
    let (is_unicode, letters) =
        (name[1..].starts_with('U'), name[2..].parse::<usize>().ok().filter(|&count| count > 0));
    let width = letters
        .filter(|_| is_unicode || name[1..].starts_with('S'))
        .map(|count| count.saturating_mul(if is_unicode { 4 } else { 1 }));
    let width = width.ok_or_else(|| {
        Error::invalid(format!("its type, {name}, has no v2 type; convert it with astype"))
    })?;
    let element = |cell: &[u8]| {
        let letters = || {
            cell.as_chunks().0.iter().filter_map(|&unit| char::from_u32(u32::from_le_bytes(unit)))
        };
        let mut bytes =
            if is_unicode { letters().collect::<String>().into_bytes() } else { cell.to_vec() };
        while bytes.pop_if(|byte| *byte == 0).is_some() {}
        bytes
    };
    Tensor::from_strings(rest.chunks_exact(width).map(element))
        .and_then(|tensor| tensor.reshape(&shape))
        .map_err(failed)
}

/// NumPy has no BF16, so that becomes F32, which holds it exactly.
pub fn write(tensor: &Tensor) -> Result<Vec<u8>> {
    let bytes = tensor.to_bytes().map_err(failed)?;
    let (name, data): (String, Bytes) =
        match TYPES.iter().find(|known| known.1 == tensor.data_type()) {
            Some((name, _)) => (format!("<{name}"), bytes),
            None if tensor.data_type() == DataType::Bf16 => (
                "<f4".to_owned(),
                bytes.as_chunks().0.iter().flat_map(|&[low, high]| [0, 0, low, high]).collect(),
            ),
            None => {
                let elements = tensor.byte_strings().map_err(failed)?;
                let width = elements.iter().map(Bytes::len).fold(1, usize::max);
                let cells = elements.into_iter().flat_map(|element| {
                    element.into_iter().chain(std::iter::repeat(0)).take(width)
                });
                (format!("|S{width}"), cells.collect())
            }
        };
    let shape: String = tensor.shape().iter().map(|dim| format!("{dim},")).collect();
    let header = format!("{{'descr': '{name}', 'fortran_order': False, 'shape': ({shape})}}");
    // With the ten bytes before it and its line end, it fills a multiple of 64.
    let length = (header.len() + 11).next_multiple_of(64) - 10;
    let header = format!("{header:width$}\n", width = length - 1);
    Ok([b"\x93NUMPY\x01\x00", &(length as u16).to_le_bytes()[..], header.as_bytes(), &data]
        .concat())
}
