//! Reads and writes a tensor's elements as a JSON array.

use std::str::FromStr;

use bytes::Bytes;
use despina_tensor::{BufferMut, DataType, Error, Result, Shape, Tensor, strings};
use half::{bf16, f16};

use super::json::{JsonReader, write_float, write_integer, write_list, write_string};

/// Reads an array that is flat, or nested to any depth, into row-major bytes.
pub fn read(reader: &mut JsonReader<'_>, data_type: DataType, shape: &Shape) -> Result<Bytes> {
    if reader.peek() != Some(b'[') {
        return Err(reader.expected("an array"));
    }
    read_any(reader, data_type, shape)
}

/// Parses a whole JSON text as a tensor's `data`, and returns the tensor's bytes.
pub fn tensor_from_json(json: &[u8], data_type: DataType, shape: &Shape) -> Result<Bytes> {
    let mut reader = JsonReader::new(json)?;
    let bytes = read_any(&mut reader, data_type, shape)?;
    reader.finish()?;
    Ok(bytes)
}

/// Returns a tensor's elements as a flat JSON array.
pub fn tensor_to_json(tensor: &Tensor) -> Result<Vec<u8>> {
    let mut json = Vec::new();
    write(&mut json, tensor)?;
    Ok(json)
}

/// Reads one element that is not in an array.
pub fn read_one(reader: &mut JsonReader<'_>, data_type: DataType) -> Result<Bytes> {
    read_any(reader, data_type, &Shape::new([1])?)
}

/// Reads the next value, and returns the length of its arrays at each depth. The result is empty
/// for a value that is not an array.
pub fn nesting(reader: &mut JsonReader<'_>) -> Result<Vec<usize>> {
    if reader.peek() != Some(b'[') {
        return reader.skip().map(|()| Vec::new());
    }
    let mut length = 0;
    let mut first_row = None;
    reader.array(|reader| {
        let row = nesting(reader)?;
        length += 1;
        if *first_row.get_or_insert_with(|| row.clone()) != row {
            return Err(Error::invalid("its rows differ in length; pad them, or send each alone"));
        }
        Ok(())
    })?;
    Ok([length].into_iter().chain(first_row.unwrap_or_default()).collect())
}

/// Reads an array or a lone element, which must have as many elements as `shape`.
fn read_any(reader: &mut JsonReader<'_>, data_type: DataType, shape: &Shape) -> Result<Bytes> {
    let expected = shape.element_count();
    // Each element takes at least two characters, so a huge shape alone gets no memory.
    let capacity = expected.min(reader.remaining() / 2)
        * data_type.byte_size().unwrap_or(strings::PREFIX_BYTES);
    let mut sink =
        ElementSink { buffer: BufferMut::with_capacity(capacity), data_type, expected, count: 0 };
    match data_type {
        DataType::Bool => {
            sink.read_words(reader, |word| word.parse().ok().map(|value: bool| [value.into()]))
        }
        DataType::Uint8 => sink.read_words(reader, |word| word.parse().ok().map(u8::to_le_bytes)),
        DataType::Uint16 => sink.read_words(reader, |word| word.parse().ok().map(u16::to_le_bytes)),
        DataType::Uint32 => sink.read_words(reader, |word| word.parse().ok().map(u32::to_le_bytes)),
        DataType::Uint64 => sink.read_words(reader, |word| word.parse().ok().map(u64::to_le_bytes)),
        DataType::Int8 => sink.read_words(reader, |word| word.parse().ok().map(i8::to_le_bytes)),
        DataType::Int16 => sink.read_words(reader, |word| word.parse().ok().map(i16::to_le_bytes)),
        DataType::Int32 => sink.read_words(reader, |word| word.parse().ok().map(i32::to_le_bytes)),
        DataType::Int64 => sink.read_words(reader, |word| word.parse().ok().map(i64::to_le_bytes)),
        DataType::Fp16 => sink.read_words(reader, |word| {
            parse_float(word, f16::from_f64, f16::is_infinite).map(f16::to_le_bytes)
        }),
        DataType::Bf16 => sink.read_words(reader, |word| {
            parse_float(word, bf16::from_f64, bf16::is_infinite).map(bf16::to_le_bytes)
        }),
        DataType::Fp32 => sink.read_words(reader, |word| {
            parse_float(word, |value: f32| value, f32::is_infinite).map(f32::to_le_bytes)
        }),
        DataType::Fp64 => sink.read_words(reader, |word| {
            parse_float(word, |value: f64| value, f64::is_infinite).map(f64::to_le_bytes)
        }),
        DataType::Bytes => sink.read_nested(reader, &|reader, buffer| {
            strings::push(buffer, reader.string()?.as_bytes())
        }),
    }?;
    if sink.count != expected {
        return Err(Error::invalid(format!(
            "shape {shape} calls for {expected} elements, but {} were given",
            sink.count
        )));
    }
    Ok(sink.buffer.freeze())
}

/// Parses a float, and narrows it to the tensor's type. Infinity must be written as a word: a
/// number that is too large for the type is refused, and does not become infinity.
fn parse_float<Read: FromStr, Kept: Copy>(
    word: &str,
    narrow: impl Fn(Read) -> Kept,
    is_infinite: impl Fn(Kept) -> bool,
) -> Option<Kept> {
    word.parse().ok().map(narrow).filter(|&value| !is_infinite(value) || word.contains(['I', 'i']))
}

/// Collects a tensor's elements as they are read.
struct ElementSink {
    buffer: BufferMut,
    data_type: DataType,
    /// The number of elements that the shape calls for.
    expected: usize,
    /// The number of elements so far.
    count: usize,
}

impl ElementSink {
    /// Reads elements that are bare words, each of which `read` turns into its bytes.
    fn read_words<const N: usize>(
        &mut self,
        reader: &mut JsonReader<'_>,
        read: impl Fn(&str) -> Option<[u8; N]>,
    ) -> Result<()> {
        let data_type = self.data_type;
        self.read_nested(reader, &|reader, buffer| {
            let bytes =
                reader.parse(&read).ok_or_else(|| reader.expected(description(data_type)))?;
            buffer.extend_from_slice(&bytes);
            Ok(())
        })
    }

    /// Reads arrays to any depth, and calls `element` to read and append each element.
    fn read_nested(
        &mut self,
        reader: &mut JsonReader<'_>,
        element: &impl Fn(&mut JsonReader<'_>, &mut BufferMut) -> Result<()>,
    ) -> Result<()> {
        if reader.peek() == Some(b'[') {
            return reader.array(|reader| match reader.peek() {
                Some(b'[') => self.read_nested(reader, element),
                _ => self.read_element(reader, element),
            });
        }
        self.read_element(reader, element)
    }

    #[inline]
    fn read_element(
        &mut self,
        reader: &mut JsonReader<'_>,
        element: &impl Fn(&mut JsonReader<'_>, &mut BufferMut) -> Result<()>,
    ) -> Result<()> {
        self.count += 1;
        // Elements beyond the shape are only counted, for the error's message.
        if self.count <= self.expected { element(reader, &mut self.buffer) } else { reader.skip() }
    }
}

/// Describes the values of a type, for an error's message.
#[cold]
fn description(data_type: DataType) -> String {
    let bits = 8 * data_type.byte_size().unwrap_or(1) as u32;
    match data_type {
        DataType::Bool => "true or false for BOOL".to_owned(),
        DataType::Uint8 | DataType::Uint16 | DataType::Uint32 | DataType::Uint64 => {
            format!("an integer from 0 to {} for {data_type}", u64::MAX >> (64 - bits))
        }
        DataType::Int8 | DataType::Int16 | DataType::Int32 | DataType::Int64 => {
            format!(
                "an integer from {} to {} for {data_type}",
                i64::MIN >> (64 - bits),
                i64::MAX >> (64 - bits)
            )
        }
        _ => format!("a number in the range of {data_type}"),
    }
}

/// Writes a flat array. As in Triton, a float is written with the digits of its exact value as a
/// double, so that a reader with only doubles loses nothing.
pub fn write(json: &mut Vec<u8>, tensor: &Tensor) -> Result<()> {
    fn each<const N: usize>(
        json: &mut Vec<u8>,
        bytes: &[u8],
        write: impl Fn(&mut Vec<u8>, [u8; N]),
    ) {
        write_list(json, bytes.as_chunks().0.iter().copied(), write);
    }
    let bytes = &tensor.buffer().to_bytes();
    json.push(b'[');
    match tensor.data_type() {
        DataType::Bool => each(json, bytes, |json, [byte]| {
            json.extend_from_slice(if byte == 0 { b"false" } else { b"true" })
        }),
        DataType::Uint8 => {
            each(json, bytes, |json, bytes| write_integer(json, u8::from_le_bytes(bytes)))
        }
        DataType::Uint16 => {
            each(json, bytes, |json, bytes| write_integer(json, u16::from_le_bytes(bytes)))
        }
        DataType::Uint32 => {
            each(json, bytes, |json, bytes| write_integer(json, u32::from_le_bytes(bytes)))
        }
        DataType::Uint64 => {
            each(json, bytes, |json, bytes| write_integer(json, u64::from_le_bytes(bytes)))
        }
        DataType::Int8 => {
            each(json, bytes, |json, bytes| write_integer(json, i8::from_le_bytes(bytes)))
        }
        DataType::Int16 => {
            each(json, bytes, |json, bytes| write_integer(json, i16::from_le_bytes(bytes)))
        }
        DataType::Int32 => {
            each(json, bytes, |json, bytes| write_integer(json, i32::from_le_bytes(bytes)))
        }
        DataType::Int64 => {
            each(json, bytes, |json, bytes| write_integer(json, i64::from_le_bytes(bytes)))
        }
        DataType::Fp16 => {
            each(json, bytes, |json, bytes| write_float(json, f16::from_le_bytes(bytes).into()))
        }
        DataType::Bf16 => {
            each(json, bytes, |json, bytes| write_float(json, bf16::from_le_bytes(bytes).into()))
        }
        DataType::Fp32 => {
            each(json, bytes, |json, bytes| write_float(json, f32::from_le_bytes(bytes).into()))
        }
        DataType::Fp64 => {
            each(json, bytes, |json, bytes| write_float(json, f64::from_le_bytes(bytes)))
        }
        DataType::Bytes => {
            let texts: Result<Vec<_>, _> = strings::elements(bytes).map(str::from_utf8).collect();
            let texts = texts.map_err(|_| Error::invalid("it holds bytes that are not UTF-8, which JSON cannot carry; ask for it with binary_data"))?;
            write_list(json, texts, write_string);
        }
    }
    json.push(b']');
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn round_trip(data_type: DataType, count: usize, json: &str) -> Result<String> {
        let shape = Shape::new([count])?;
        let bytes = read(&mut JsonReader::new(json.as_bytes())?, data_type, &shape)?;
        let mut written = Vec::new();
        write(&mut written, &Tensor::new(data_type, shape, bytes)?)?;
        Ok(String::from_utf8(written).unwrap())
    }

    #[test]
    fn values_come_back_flat_and_exact() {
        for (data_type, count, given, expected) in [
            (DataType::Uint64, 2, "[[18446744073709551615], [ 0 ]]", "[18446744073709551615,0]"),
            (
                DataType::Fp32,
                4,
                "[0.1, 3, NaN, -Infinity]",
                "[0.10000000149011612,3.0,NaN,-Infinity]",
            ),
            (DataType::Fp16, 2, "[65504, 0.1]", "[65504.0,0.0999755859375]"),
            (DataType::Bf16, 1, "[3.14]", "[3.140625]"),
            (DataType::Bytes, 2, r#"["\u0000\"", "é"]"#, r#"["\u0000\"","é"]"#),
            (DataType::Bool, 0, "[[], []]", "[]"),
        ] {
            assert_eq!(round_trip(data_type, count, given).unwrap(), expected);
        }
    }

    #[test]
    fn a_value_that_does_not_fit_is_refused_and_never_wrapped() {
        for (data_type, count, given, problem) in [
            (DataType::Uint8, 1, "[300]", "from 0 to 255 for UINT8, but found '300'"),
            (DataType::Int16, 1, "[1.5]", "from -32768 to 32767"),
            (DataType::Fp32, 1, "[1e39]", "range of FP32"),
            (DataType::Fp16, 1, "[70000]", "range of FP16"),
            (DataType::Bool, 1, "[1]", "true or false"),
            (DataType::Bytes, 1, "[1]", "expected a string"),
            (DataType::Fp32, 1, "[null]", "found 'null'"),
            (DataType::Fp32, 1, "[1, 2, 3]", "calls for 1 elements, but 3"),
            (DataType::Fp64, 1 << 50, "[1]", "but 1 were given"),
        ] {
            let error = round_trip(data_type, count, given).unwrap_err();
            assert!(error.message().contains(problem), "{error}");
        }
    }
}
