//! The rules for operators that move, copy or pick elements without computing on them.
//!
//! Such an operator keeps rows apart if it leaves the batch axis whole. It may move that axis, or
//! merge other axes into it, but may not cut it, pad it, index it or concatenate along it.

use super::{
    node_context::NodeContext,
    sym_int::SymInt,
    sym_tensor::{SymTensor, normalize_index},
};

impl NodeContext<'_> {
    /// Returns the node's outputs, or `None` if it is not a layout operator that keeps rows apart.
    pub(super) fn infer_layout_op(&mut self) -> Option<Vec<SymTensor>> {
        let dims = match self.node.op_type.as_str() {
            "Concat" => self.concat()?,
            "Expand" => {
                let target = self.dims_from_list(self.input(1)?)?;
                self.broadcast(&self.input(0)?.dims, &target)?
            }
            "Flatten" => self.flatten()?,
            "Gather" => self.gather()?,
            "GatherElements" => self.gather_elements()?,
            "Pad" => self.pad()?,
            "Range" if self.present_inputs().all(SymTensor::is_batch_invariant) => {
                vec![self.symbols.fresh()]
            }
            "Reshape" => self.reshape()?,
            "Slice" => self.slice()?,
            "Split" => return self.split(),
            "Squeeze" => self.squeeze()?,
            "Tile" => self.tile()?,
            "Transpose" => self.transpose()?,
            "Unsqueeze" => self.unsqueeze()?,
            _ => return None,
        };
        Some(vec![SymTensor::new(dims)])
    }

    fn concat(&mut self) -> Option<Vec<SymInt>> {
        let first = self.input(0)?;
        let axis = first.non_batch_axis(self.node.int_attribute("axis", 0))?;
        if !self.present_inputs().all(|input| has_same_batch_axis(first, input)) {
            return None;
        }
        let total = self
            .present_inputs()
            .try_fold(0, |sum, input| input.dims[axis].value()?.checked_add(sum));
        let mut dims = first.dims.clone();
        dims[axis] = total.map_or_else(|| self.symbols.fresh(), SymInt::known);
        Some(dims)
    }

    fn flatten(&self) -> Option<Vec<SymInt>> {
        let data = self.input(0)?;
        let axis = match self.node.int_attribute("axis", 1) {
            axis if axis == data.rank() as i64 => data.rank(),
            axis => data.normalize_axis(axis)?,
        };
        let (outer, inner) = data.dims.split_at(axis);
        check_reshape(data, vec![SymInt::product(outer)?, SymInt::product(inner)?])
    }

    /// Follows ONNX's special sizes: 0 copies the input's dimension, and -1 takes what is left.
    fn reshape(&mut self) -> Option<Vec<SymInt>> {
        let data = self.input(0)?;
        let zero_copies_dim = self.node.int_attribute("allowzero", 0) == 0;
        let mut dims = Vec::new();
        let mut inferred_axis = None;
        for (axis, size) in self.input(1)?.elements_or_unknown()?.into_iter().enumerate() {
            dims.push(match size {
                // An unknown size may turn out to be 0, and so copy the batch dimension.
                None if data.batch_axis() == Some(axis) => return None,
                None => self.symbols.fresh(),
                Some(size) if size.value() == Some(0) && zero_copies_dim => {
                    data.dims.get(axis)?.clone()
                }
                Some(size) if size.value() == Some(-1) && inferred_axis.is_none() => {
                    inferred_axis = Some(axis);
                    SymInt::ONE
                }
                Some(size) => size,
            });
        }
        if let Some(axis) = inferred_axis {
            let element_count = SymInt::product(&data.dims)?;
            let other_axes = SymInt::product(&dims)?;
            dims[axis] = match element_count.exact_div(&other_axes) {
                Some(size) => size,
                // The batch size cancels out, so the quotient is unknown but does not depend on it.
                None if element_count.has_batch() == other_axes.has_batch() => self.symbols.fresh(),
                None => return None,
            };
        }
        check_reshape(data, dims)
    }

    fn gather(&self) -> Option<Vec<SymInt>> {
        let data = self.input(0)?;
        let axis = data.non_batch_axis(self.node.int_attribute("axis", 0))?;
        let indices = self.input(1)?;
        Some([&data.dims[..axis], &indices.dims, &data.dims[axis + 1..]].concat())
    }

    fn gather_elements(&self) -> Option<Vec<SymInt>> {
        let data = self.input(0)?;
        let indices = self.input(1)?;
        data.non_batch_axis(self.node.int_attribute("axis", 0))?;
        has_same_batch_axis(data, indices).then(|| indices.dims.clone())
    }

    fn pad(&mut self) -> Option<Vec<SymInt>> {
        let mut dims = self.data_input()?.dims.clone();
        let pads = self.int_list("pads", 1)?;
        let (before, after) = pads.split_at(pads.len() / 2);
        let has_axes_input = self.input(3).is_some();
        if has_axes_input || before.len() != dims.len() {
            return None;
        }
        for (dim, padding) in dims.iter_mut().zip(before.iter().zip(after)) {
            if padding == (&0, &0) {
                continue;
            }
            if dim.has_batch() {
                return None;
            }
            *dim = self.symbols.fresh();
        }
        Some(dims)
    }

    fn slice(&mut self) -> Option<Vec<SymInt>> {
        let data = self.data_input()?;
        let mut axes = self.int_list("axes", 3)?;
        if axes.is_empty() {
            // By default, the starts are for the leading axes.
            let start_count = match self.node.attribute("starts") {
                Some(starts) => starts.ints.len(),
                None => self.input(1)?.short_length()?,
            };
            axes.extend(0..start_count as i64);
        }
        let mut dims = data.dims.clone();
        for (nth, axis) in axes.into_iter().enumerate() {
            let axis = data.non_batch_axis(axis)?;
            let kept = dims[axis].value().and_then(|length| self.slice_range(nth, length as usize));
            dims[axis] = match kept {
                Some(range) => SymInt::known(range.len() as i64),
                None => self.symbols.fresh(),
            };
        }
        Some(dims)
    }

    fn split(&mut self) -> Option<Vec<SymTensor>> {
        let data = self.data_input()?;
        let axis = data.non_batch_axis(self.node.int_attribute("axis", 0))?;
        let part_count = self.node.output.len();
        let lengths = self.int_list("split", 1);
        let is_even = lengths.as_ref().is_some_and(Vec::is_empty);
        let even_length =
            data.dims[axis].exact_div(&SymInt::known(part_count as i64)).filter(|_| is_even);
        let mut parts = Vec::new();
        for part in 0..part_count {
            let stated_length = lengths.as_ref().and_then(|lengths| lengths.get(part));
            let mut dims = data.dims.clone();
            dims[axis] = match stated_length {
                Some(&length) => SymInt::known(length),
                None => even_length.clone().unwrap_or_else(|| self.symbols.fresh()),
            };
            parts.push(SymTensor::new(dims));
        }
        Some(parts)
    }

    fn squeeze(&self) -> Option<Vec<SymInt>> {
        let data = self.data_input()?;
        let axes = self.int_list("axes", 1)?;
        if axes.is_empty() {
            // Without axes, every dimension of 1 is removed, which would include a batch of one row.
            let is_static = data.dims.iter().all(|dim| dim.value().is_some());
            let kept = data.dims.iter().filter(|&dim| *dim != SymInt::ONE).cloned();
            return (is_static && self.input(1).is_none()).then(|| kept.collect());
        }
        Some(data.dims_without(&data.non_batch_axes(&axes)?))
    }

    fn unsqueeze(&self) -> Option<Vec<SymInt>> {
        let data = self.data_input()?;
        let axes = self.int_list("axes", 1)?;
        let rank = data.rank() + axes.len();
        let new_axes: Vec<_> =
            axes.into_iter().map(|axis| normalize_index(axis, rank)).collect::<Option<_>>()?;
        let mut old_dims = data.dims.iter().cloned();
        let dim_at =
            |axis| if new_axes.contains(&axis) { Some(SymInt::ONE) } else { old_dims.next() };
        (0..rank).map(dim_at).collect()
    }

    fn tile(&mut self) -> Option<Vec<SymInt>> {
        let data = self.input(0)?;
        let repeats = self.dims_from_list(self.input(1)?)?;
        if repeats.len() != data.rank() {
            return None;
        }
        // Tiling the rows `a b` gives `a b a b`, in which a row's elements are no longer together.
        // So the batch axis may not be repeated, and only a dimension of 1 may be repeated by the
        // batch size.
        let tile_dim = |(dim, repeats): (&SymInt, &SymInt)| {
            let involves_batch = dim.has_batch() || repeats.has_batch();
            if involves_batch && *dim != SymInt::ONE && *repeats != SymInt::ONE {
                return None;
            }
            dim.checked_mul(repeats)
        };
        data.dims.iter().zip(&repeats).map(tile_dim).collect()
    }

    fn transpose(&self) -> Option<Vec<SymInt>> {
        let data = self.input(0)?;
        let Some(permutation) = self.node.attribute("perm") else {
            return Some(data.dims.iter().rev().cloned().collect());
        };
        let dim_at = |&axis: &i64| Some(data.dims[data.normalize_axis(axis)?].clone());
        let dims: Vec<_> = permutation.ints.iter().map(dim_at).collect::<Option<_>>()?;
        (dims.len() == data.rank()).then_some(dims)
    }
}

/// Whether two tensors of one rank have the batch at the same axis with the same size, or not at all.
fn has_same_batch_axis(left: &SymTensor, right: &SymTensor) -> bool {
    left.rank() == right.rank()
        && left.batch_axis() == right.batch_axis()
        && left.batch_axis().is_none_or(|axis| left.dims[axis] == right.dims[axis])
}

/// Returns `dims`, provided that reshaping `data` to them leaves each element in its own row.
///
/// That holds if the dimensions in front of the batch axis have the same product before and after.
/// `[B, 6]` may become `[2B, 3]`, but not `[2, B, 3]`.
fn check_reshape(data: &SymTensor, dims: Vec<SymInt>) -> Option<Vec<SymInt>> {
    match (data.batch_axis(), dims.iter().position(SymInt::has_batch)) {
        (None, None) => Some(dims),
        (Some(old_axis), Some(new_axis)) => {
            let old_outer = SymInt::product(&data.dims[..old_axis])?;
            let new_outer = SymInt::product(&dims[..new_axis])?;
            (old_outer == new_outer).then_some(dims)
        }
        _ => None,
    }
}
