//! A tensor: a data type, a shape and a buffer that agree with one another.

use crate::{Buffer, BufferMut, DataType, Error, Lease, Result, Shape, strings};

/// A tensor whose elements are row-major and little-endian. Clones are cheap and share the buffer.
#[derive(Clone, Debug)]
pub struct Tensor {
    data_type: DataType,
    shape: Shape,
    buffer: Buffer,
}

impl Tensor {
    /// Makes a tensor, and checks that the buffer holds exactly what the shape calls for.
    pub fn new(data_type: DataType, shape: Shape, buffer: impl Into<Buffer>) -> Result<Self> {
        let mut buffer = buffer.into();
        match data_type.byte_size().map(|size| size * shape.element_count()) {
            Some(expected) if expected == buffer.len() => {}
            Some(expected) => {
                return Err(Error::invalid(format!(
                    "{data_type} of shape {shape} takes {expected} bytes, but {} were given",
                    buffer.len()
                )));
            }
            None => {
                // A shared BYTES buffer is copied, since a client could rewrite the lengths in its
                // shared memory after we have checked them.
                let bytes = buffer.to_bytes();
                buffer.verify()?;
                strings::validate(&bytes, shape.element_count())?;
                buffer = bytes.into();
            }
        }
        Ok(Self { data_type, shape, buffer })
    }

    /// Makes a one-dimensional BYTES tensor.
    pub fn of_strings(elements: impl IntoIterator<Item: AsRef<[u8]>>) -> Result<Self> {
        let mut buffer = BufferMut::with_capacity(64);
        let mut count = 0;
        for element in elements {
            strings::push(&mut buffer, element.as_ref())?;
            count += 1;
        }
        Ok(Self {
            data_type: DataType::Bytes,
            shape: Shape::new([count])?,
            buffer: buffer.freeze().into(),
        })
    }

    /// Makes a one-dimensional tensor from each element's little-endian bytes.
    pub fn of_elements<const N: usize>(
        data_type: DataType,
        elements: impl IntoIterator<Item = [u8; N]>,
    ) -> Result<Self> {
        let bytes = elements.into_iter().collect::<Vec<_>>().into_flattened();
        Self::new(data_type, Shape::new([bytes.len() / N])?, bytes)
    }

    pub fn data_type(&self) -> DataType {
        self.data_type
    }

    pub fn shape(&self) -> &Shape {
        &self.shape
    }

    pub fn buffer(&self) -> &Buffer {
        &self.buffer
    }

    /// Replaces the shape with one that has the same number of elements.
    pub fn reshape(&mut self, shape: Shape) -> Result<()> {
        if shape.element_count() != self.shape.element_count() {
            return Err(Error::invalid(format!("shape {} cannot become {shape}", self.shape)));
        }
        self.shape = shape;
        Ok(())
    }

    /// Points the tensor at a copy of its bytes that has been written to shared memory.
    pub fn move_to(&mut self, copy: Lease) {
        assert_eq!(copy.byte_size(), self.buffer.len());
        self.buffer = Buffer::Shared(copy);
    }

    /// Copies the elements if they do not start at a multiple of their size, as happens inside a
    /// protobuf message or behind a JSON header.
    pub fn align(&mut self) {
        if !self.is_aligned() {
            self.buffer = self.buffer.aligned_copy().into();
        }
    }

    /// Copies the elements if they are in a client's memory or on a GPU, so that they cannot
    /// change.
    pub fn make_private(&mut self) {
        self.buffer = self.buffer.to_bytes().into();
    }

    /// Returns whether the elements start at a multiple of their size.
    pub fn is_aligned(&self) -> bool {
        self.buffer.address().addr().is_multiple_of(self.data_type.byte_size().unwrap_or(1))
    }

    /// Concatenates tensors along their first dimension, into a new host buffer.
    pub fn join<'a>(parts: impl Iterator<Item = &'a Self> + Clone) -> Result<Self> {
        let first = parts.clone().next().ok_or_else(|| Error::internal("no tensors to join"))?;
        if !parts.clone().all(|part| part.can_join(first)) {
            return Err(Error::internal("tensors of different shapes cannot be joined"));
        }
        let shape = first.shape.with_rows(parts.clone().map(|part| part.shape[0]).sum())?;
        let mut joined =
            BufferMut::with_capacity(parts.clone().map(|part| part.buffer.len()).sum());
        for part in parts {
            joined.append(&part.buffer);
        }
        Ok(Self { data_type: first.data_type, shape, buffer: joined.freeze().into() })
    }

    /// Returns whether the two tensors have the same type, and shapes that differ at most in their
    /// first dimension.
    pub fn can_join(&self, other: &Self) -> bool {
        self.data_type == other.data_type
            && !self.shape.is_empty()
            && self.shape.get(1..) == other.shape.get(1..)
    }

    /// Removes the first `rows` rows from this tensor and returns them, without a copy.
    pub fn split_rows(&mut self, rows: usize) -> Result<Self> {
        let Some(left) = self.shape.first().and_then(|total| total.checked_sub(rows)) else {
            return Err(Error::internal(format!("shape {} has no {rows} rows", self.shape)));
        };
        let shape = self.shape.with_rows(rows)?;
        let byte_size = match self.data_type.byte_size() {
            Some(size) => size * shape.element_count(),
            None => {
                let (byte_size, _) =
                    strings::measure(&self.buffer.to_bytes(), shape.element_count());
                byte_size
            }
        };
        let buffer = self.buffer.slice(0..byte_size);
        self.buffer = self.buffer.slice(byte_size..self.buffer.len());
        self.shape = self.shape.with_rows(left)?;
        Ok(Self { data_type: self.data_type, shape, buffer })
    }
}

#[cfg(test)]
mod tests {
    use bytes::Bytes;

    use super::*;

    fn tensor(data_type: DataType, dims: &[i64], bytes: &[u8]) -> Result<Tensor> {
        Tensor::new(data_type, Shape::from_signed(dims)?, bytes.to_vec())
    }

    #[test]
    fn a_wrong_byte_count_states_both_sizes() {
        let error = tensor(DataType::Fp32, &[2, 3], &[0; 20]).unwrap_err();
        assert_eq!(error.message(), "FP32 of shape [2, 3] takes 24 bytes, but 20 were given");
    }

    #[test]
    fn bytes_lengths_must_add_up() {
        for (count, bytes, problem) in [
            (1, &b"\x09\0\0\0abc"[..], "element 0 runs past"),
            (2, b"\x01\0\0\0a", "the data holds 1"),
            (1, b"\x01\0\0\0abc", "2 more bytes"),
            (1 << 40, b"", "the data holds 0"),
        ] {
            let error = tensor(DataType::Bytes, &[count], bytes).unwrap_err();
            assert!(error.message().contains(problem), "{error}");
        }
    }

    #[test]
    fn splitting_undoes_joining() {
        for (data_type, one, two) in [
            (DataType::Int16, &b"ab"[..], &b"cdef"[..]),
            (DataType::Bytes, b"\x03\0\0\0abc", b"\0\0\0\0\x01\0\0\0d"),
        ] {
            let parts = [
                tensor(data_type, &[1, 1], one).unwrap(),
                tensor(data_type, &[2, 1], two).unwrap(),
            ];
            let mut joined = Tensor::join(parts.iter()).unwrap();
            assert_eq!(**joined.shape(), [3, 1]);
            assert_eq!(joined.split_rows(1).unwrap().buffer().to_bytes(), one);
            assert_eq!(joined.split_rows(2).unwrap().buffer().to_bytes(), two);
            assert!(joined.split_rows(1).is_err());
        }
    }

    #[test]
    fn only_misaligned_elements_are_copied() {
        let bytes = Buffer::from((0..32).collect::<Vec<u8>>()).aligned_copy();
        let aligned = |bytes: Bytes| {
            let mut tensor = Tensor::new(DataType::Int64, Shape::new([1]).unwrap(), bytes).unwrap();
            tensor.align();
            tensor.buffer().to_bytes()
        };
        assert_eq!(aligned(bytes.slice(8..16)).as_ptr(), bytes[8..].as_ptr());
        let moved = aligned(bytes.slice(3..11));
        assert_eq!((moved.as_ptr().addr() % 8, &moved[..]), (0, &bytes[3..11]));
    }
}
