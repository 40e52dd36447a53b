//! The dimensions of an actual tensor. Shapes with wildcards belong to a model's signature instead.

use std::{fmt, ops::Deref};

use smallvec::SmallVec;

use crate::{Error, Result};

/// A tensor's dimensions, checked so that their product times the size of any element cannot
/// overflow. It dereferences to a slice.
#[derive(PartialEq, Eq)]
pub struct Shape(SmallVec<[usize; 4]>);

impl Shape {
    pub const MAX_RANK: usize = 64;
    const MAX_ELEMENTS: usize = isize::MAX as usize / 8;

    /// Fails if there are too many dimensions, or if their product is too large.
    pub fn new(dims: impl IntoIterator<Item = usize>) -> Result<Self> {
        let mut shape = Self(SmallVec::new());
        for dim in dims.into_iter().take(Self::MAX_RANK + 1) {
            shape.0.push(dim);
        }
        if shape.len() > Self::MAX_RANK {
            return Err(Error::invalid(format!(
                "a shape may have at most {} dimensions",
                Self::MAX_RANK
            )));
        }
        // A zero counts as a one here, since engines multiply any subset of the dimensions to get
        // strides.
        match shape.iter().try_fold(1usize, |product, &dim| product.checked_mul(dim.max(1))) {
            Some(product) if product <= Self::MAX_ELEMENTS => Ok(shape),
            _ => {
                Err(Error::invalid(format!("shape {shape} has more elements than memory can hold")))
            }
        }
    }

    /// Converts dimensions as protocols and engines write them, and refuses negative ones.
    pub fn from_signed(dims: &[i64]) -> Result<Self> {
        if let Some(dim) = dims.iter().find(|&&dim| dim < 0) {
            return Err(Error::invalid(format!(
                "the shape holds {dim}; give the actual size of each dimension, 0 or more"
            )));
        }
        Self::new(dims.iter().map(|&dim| usize::try_from(dim).unwrap_or(usize::MAX)))
    }

    /// Returns the dimensions as protocols and engines write them.
    pub fn signed(&self) -> impl ExactSizeIterator<Item = i64> + '_ {
        self.iter().map(|&dim| dim as i64)
    }

    pub fn element_count(&self) -> usize {
        self.iter().product()
    }

    /// Returns the same shape with another first dimension.
    pub fn with_rows(&self, rows: usize) -> Result<Self> {
        Self::new([rows].into_iter().chain(self.iter().skip(1).copied()))
    }
}

impl Clone for Shape {
    /// Copies the dimensions at once. `SmallVec`'s own `clone` goes element by element, and every
    /// request clones several shapes.
    fn clone(&self) -> Self {
        Self(SmallVec::from_slice(self))
    }
}

impl Deref for Shape {
    type Target = [usize];

    fn deref(&self) -> &[usize] {
        &self.0
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.iter()).finish()
    }
}

impl fmt::Debug for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn impossible_shapes_are_refused() {
        for dims in [&[-1][..], &[1 << 32, 1 << 32], &[0, 1 << 62, 1 << 62], &[1 << 61], &[1; 65]] {
            assert!(Shape::from_signed(dims).is_err(), "{dims:?}");
        }
    }

    #[test]
    fn a_scalar_has_one_element_and_an_empty_tensor_none() {
        assert_eq!(Shape::from_signed(&[]).unwrap().element_count(), 1);
        assert_eq!(Shape::from_signed(&[3, 0]).unwrap().element_count(), 0);
    }
}
