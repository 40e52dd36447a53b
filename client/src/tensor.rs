//! The client's tensor type, and its conversions to and from `ndarray` arrays, strings and bytes.

use bytemuck::{CheckedBitPattern, NoUninit, checked};
use bytes::Bytes;
use despina_tensor::{Buffer, Shape, strings};
use half::{bf16, f16};
use ndarray::{Array, ArrayView, CowArray, Dimension, IxDyn};

use crate::{DataType, Error, Result};

/// An n-dimensional array with a data type, a shape and row-major elements.
///
/// Make one from an `ndarray` array with `From`, or with [`from_strings`](Self::from_strings) or
/// [`from_bytes`](Self::from_bytes). Read it with [`view`](Self::view), [`strings`](Self::strings)
/// or [`to_bytes`](Self::to_bytes).
///
/// The elements may be in this process's memory, in a [`Region`](crate::Region), or in memory that
/// a server or a library has lent. Clones are cheap and share the elements.
///
/// ```
/// use despina_client::{Tensor, half::f16, ndarray::Array2};
///
/// let array = Array2::from_elem((2, 3), f16::ONE);
/// let address = array.as_ptr();
/// let tensor = Tensor::from(array);
/// assert_eq!(tensor.shape(), [2, 3]);
/// assert_eq!(tensor.view::<f16>()?.as_ptr(), address);
/// assert!(tensor.view::<f32>().is_err());
/// # Ok::<_, despina_client::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Tensor(pub(crate) despina_tensor::Tensor);

/// A Rust type that a tensor's elements can have: `bool`, the integers of 8 to 64 bits,
/// [`f16`](struct@f16), [`bf16`], `f32` or `f64`. Other crates cannot implement this trait.
pub trait Element: NoUninit + CheckedBitPattern + Send + sealed::Sealed {
    /// The protocol's data type for this Rust type.
    const DATA_TYPE: DataType;
}

mod sealed {
    pub trait Sealed {}
}

macro_rules! elements {
    ($($type:ty: $name:ident),*) => {$(
        impl sealed::Sealed for $type {}

        impl Element for $type {
            const DATA_TYPE: DataType = DataType::$name;
        }
    )*};
}
elements!(bool: Bool, u8: Uint8, u16: Uint16, u32: Uint32, u64: Uint64, i8: Int8, i16: Int16, i32: Int32);
elements!(i64: Int64, f16: Fp16, bf16: Bf16, f32: Fp32, f64: Fp64);

impl Tensor {
    /// Makes a tensor from bytes in the protocol's raw layout, without a copy. Elements are
    /// row-major and little-endian, and each BYTES element follows its length in 4 bytes.
    ///
    /// # Errors
    /// Fails unless the bytes hold exactly the elements that the shape calls for.
    pub fn from_bytes(
        data_type: DataType,
        shape: &[usize],
        bytes: impl Into<Bytes>,
    ) -> Result<Self> {
        Self::from_buffer(data_type, shape, Buffer::Host(bytes.into()))
    }

    /// Makes a one-dimensional BYTES tensor from strings or byte strings. Use
    /// [`reshape`](Self::reshape) to add a batch dimension.
    pub fn from_strings(elements: impl IntoIterator<Item: AsRef<[u8]>>) -> Result<Self> {
        despina_tensor::Tensor::of_strings(elements).map(Self).map_err(Error::from_internal)
    }

    pub(crate) fn from_buffer(
        data_type: DataType,
        shape: &[usize],
        buffer: Buffer,
    ) -> Result<Self> {
        let shape = Shape::new(shape.iter().copied()).map_err(Error::from_internal)?;
        despina_tensor::Tensor::new(data_type, shape, buffer)
            .map(Self)
            .map_err(Error::from_internal)
    }

    /// Returns the type of the elements.
    pub fn data_type(&self) -> DataType {
        self.0.data_type()
    }

    /// Returns the dimensions. A scalar has none.
    pub fn shape(&self) -> &[usize] {
        self.0.shape()
    }

    /// Returns the size of the data in bytes, which for a BYTES tensor includes the lengths.
    pub fn byte_size(&self) -> usize {
        self.0.buffer().len()
    }

    /// Returns the number of the CUDA device that holds the elements, or `None` if they are in host
    /// memory.
    pub fn device(&self) -> Option<u32> {
        self.0.buffer().device().map(|device| device.ordinal())
    }

    /// Returns the same elements in another shape, without a copy.
    ///
    /// # Errors
    /// Fails if the new shape has a different number of elements.
    pub fn reshape(mut self, shape: &[usize]) -> Result<Self> {
        let shape = Shape::new(shape.iter().copied()).map_err(Error::from_internal)?;
        self.0.reshape(shape).map_err(Error::from_internal)?;
        Ok(self)
    }

    /// Returns the elements as an `ndarray` array.
    ///
    /// The array borrows the elements where it can. They are copied if they are misaligned, on a
    /// GPU, or in a region, whose content may change at any moment.
    ///
    /// # Errors
    /// Fails if `T` is not the tensor's element type, or if a BOOL element is neither 0 nor 1.
    pub fn view<T: Element>(&self) -> Result<CowArray<'_, T, IxDyn>> {
        self.require_type(T::DATA_TYPE)?;
        const FITS: &str = "a tensor's size is what its shape calls for";
        match self.0.buffer() {
            Buffer::Host(bytes) if self.0.is_aligned() => {
                Ok(ArrayView::from_shape(self.shape(), cast(bytes)?).expect(FITS).into())
            }
            buffer => {
                let copy = cast(&buffer.aligned_copy())?.to_vec();
                buffer.verify().map_err(Error::from_internal)?;
                Ok(Array::from_shape_vec(self.shape(), copy).expect(FITS).into())
            }
        }
    }

    /// Returns the elements of a BYTES tensor, in row-major order. Any other data type is an error.
    pub fn byte_strings(&self) -> Result<Vec<Bytes>> {
        self.require_type(DataType::Bytes)?;
        let bytes = self.to_bytes()?;
        Ok(strings::elements(&bytes).map(|element| bytes.slice_ref(element)).collect())
    }

    /// Returns the elements of a BYTES tensor as text. This fails if an element is not UTF-8, in
    /// which case [`byte_strings`](Self::byte_strings) still works.
    pub fn strings(&self) -> Result<Vec<String>> {
        let texts = self.byte_strings()?.into_iter().map(|bytes| String::from_utf8(bytes.into()));
        texts
            .collect::<Result<_, _>>()
            .map_err(|_| Error::invalid("an element is not UTF-8; use byte_strings"))
    }

    /// Returns the data in the layout that [`Self::from_bytes`] takes. It is copied only if it is
    /// in a region or on a GPU.
    pub fn to_bytes(&self) -> Result<Bytes> {
        let bytes = self.0.buffer().to_bytes();
        self.0.buffer().verify().map_err(Error::from_internal)?;
        Ok(bytes)
    }

    fn require_type(&self, wanted: DataType) -> Result<()> {
        let actual = self.data_type();
        if actual != wanted {
            return Err(Error::invalid(format!("the tensor is {actual}, not {wanted}")));
        }
        Ok(())
    }
}

/// Reinterprets aligned bytes as elements. Only `bool` has bit patterns that are not valid.
fn cast<T: Element>(bytes: &[u8]) -> Result<&[T]> {
    match bytes {
        // An empty slice's pointer need not be aligned for `T`.
        [] => Ok(&[]),
        _ => checked::try_cast_slice(bytes)
            .map_err(|_| Error::invalid("a BOOL element is neither 0 nor 1; use to_bytes")),
    }
}

/// Lets a `Bytes` own a row-major array, so that its elements need no copy.
struct ArrayBytes<T, D>(Array<T, D>);

impl<T: Element, D: Dimension> AsRef<[u8]> for ArrayBytes<T, D> {
    fn as_ref(&self) -> &[u8] {
        bytemuck::cast_slice(self.0.as_slice().expect("it is in row-major order"))
    }
}

/// Takes over the array's elements. They are copied only if they are not in row-major order.
///
/// # Panics
/// Panics if the array has more than 64 dimensions.
impl<T: Element, D: Dimension + 'static> From<Array<T, D>> for Tensor {
    fn from(array: Array<T, D>) -> Self {
        let array = if array.is_standard_layout() {
            array
        } else {
            array.as_standard_layout().into_owned()
        };
        let shape = array.shape().to_vec();
        Self::from_bytes(T::DATA_TYPE, &shape, Bytes::from_owner(ArrayBytes(array)))
            .expect("it has at most 64 dimensions")
    }
}

/// Copies the view's elements once.
impl<T: Element, D: Dimension + 'static> From<ArrayView<'_, T, D>> for Tensor {
    fn from(view: ArrayView<'_, T, D>) -> Self {
        view.as_standard_layout().into_owned().into()
    }
}

#[cfg(test)]
mod tests {
    use ndarray::{array, s};

    use super::*;

    #[test]
    fn any_layout_becomes_row_major() {
        let array = array![[1i16, 2, 3], [4, 5, 6]];
        for array in [
            array.clone().reversed_axes(),
            array.clone().slice_move(s![1.., ..]),
            array.slice_move(s![.., ..;-2]),
        ] {
            let expected = array.clone().into_dyn();
            assert_eq!(Tensor::from(array.view()).view::<i16>().unwrap(), expected);
            assert_eq!(Tensor::from(array).view::<i16>().unwrap(), expected);
        }
    }

    #[test]
    fn misaligned_elements_are_copied_and_a_bad_bool_is_refused() {
        let bytes = Tensor::from(array![0x0100u16, 0x0302]).to_bytes().unwrap();
        let tensor = Tensor::from_bytes(DataType::Uint16, &[1], bytes.slice(1..3)).unwrap();
        let view = tensor.view::<u16>().unwrap();
        assert_eq!((view.is_owned(), view[0]), (true, 0x0201));
        assert!(Tensor::from_bytes(DataType::Bool, &[4], bytes).unwrap().view::<bool>().is_err());
        let empty = Tensor::from_bytes(DataType::Fp64, &[0, 2], vec![]).unwrap();
        assert!(empty.view::<f64>().unwrap().is_empty());
    }
}
