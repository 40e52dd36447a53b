//! The rules for operators that move, copy or pick elements.

use super::{
    Step,
    size::Size,
    value::{Value, position},
};

impl Step<'_> {
    pub(super) fn layout(&mut self) -> Option<Vec<Value>> {
        let dims = match self.node.op_type.as_str() {
            "Concat" => self.concat()?,
            "Expand" => {
                let target = self.dims_from(self.input(1)?)?;
                self.broadcast(&self.input(0)?.dims, &target)?
            }
            "Flatten" => self.flatten()?,
            "Gather" => self.gather()?,
            "GatherElements" => self.gather_elements()?,
            "Pad" => self.pad()?,
            "Range" if self.given().all(Value::is_shared) => vec![self.fresh()],
            "Reshape" => self.reshape()?,
            "Slice" => self.slice()?,
            "Split" => return self.split(),
            "Squeeze" => self.squeeze()?,
            "Tile" => self.tile()?,
            "Transpose" => self.transpose()?,
            "Unsqueeze" => self.unsqueeze()?,
            _ => return None,
        };
        Some(vec![Value::new(dims)])
    }

    fn concat(&mut self) -> Option<Vec<Size>> {
        let first = self.input(0)?;
        let axis = first.free_axis(self.integer("axis", 0))?;
        if !self.given().all(|input| has_same_batch(first, input)) {
            return None;
        }
        let total =
            self.given().try_fold(0, |sum, input| input.dims[axis].value()?.checked_add(sum));
        let mut dims = first.dims.clone();
        dims[axis] = total.map_or_else(|| self.fresh(), Size::known);
        Some(dims)
    }

    fn flatten(&self) -> Option<Vec<Size>> {
        let data = self.input(0)?;
        let axis = match self.integer("axis", 1) {
            axis if axis == data.rank() as i64 => data.rank(),
            axis => data.axis(axis)?,
        };
        let (outer, inner) = data.dims.split_at(axis);
        reshaped(data, vec![Size::product(outer)?, Size::product(inner)?])
    }

    fn reshape(&mut self) -> Option<Vec<Size>> {
        let data = self.input(0)?;
        let copies_at_zero = self.integer("allowzero", 0) == 0;
        let mut dims = Vec::new();
        let mut inferred = None;
        for (at, size) in self.input(1)?.sizes()?.into_iter().enumerate() {
            dims.push(match size {
                // An unknown size may turn out to be 0, and so copy the batch.
                None if data.batch_axis() == Some(at) => return None,
                None => self.fresh(),
                Some(size) if size.value() == Some(0) && copies_at_zero => {
                    data.dims.get(at)?.clone()
                }
                Some(size) if size.value() == Some(-1) && inferred.is_none() => {
                    inferred = Some(at);
                    Size::ONE
                }
                Some(size) => size,
            });
        }
        if let Some(at) = inferred {
            let total = Size::product(&data.dims)?;
            let rest = Size::product(&dims)?;
            dims[at] = match total.divided_by(&rest) {
                Some(size) => size,
                None if total.has_batch() == rest.has_batch() => self.fresh(),
                None => return None,
            };
        }
        reshaped(data, dims)
    }

    fn gather(&self) -> Option<Vec<Size>> {
        let data = self.input(0)?;
        let axis = data.free_axis(self.integer("axis", 0))?;
        Some([&data.dims[..axis], &self.input(1)?.dims, &data.dims[axis + 1..]].concat())
    }

    fn gather_elements(&self) -> Option<Vec<Size>> {
        let data = self.input(0)?;
        let indices = self.input(1)?;
        data.free_axis(self.integer("axis", 0))?;
        has_same_batch(data, indices).then(|| indices.dims.clone())
    }

    fn pad(&mut self) -> Option<Vec<Size>> {
        let mut dims = self.data()?.dims.clone();
        let pads = self.integers("pads", 1)?;
        let (before, after) = pads.split_at(pads.len() / 2);
        if self.input(3).is_some() || before.len() != dims.len() {
            return None;
        }
        for (dim, pair) in dims.iter_mut().zip(before.iter().zip(after)) {
            if pair != (&0, &0) {
                *dim = (!dim.has_batch()).then(|| self.fresh())?;
            }
        }
        Some(dims)
    }

    fn slice(&mut self) -> Option<Vec<Size>> {
        let data = self.data()?;
        let mut axes = self.integers("axes", 3)?;
        if axes.is_empty() {
            let starts = self.node.attribute("starts").map(|starts| starts.ints.len());
            axes.extend(0..starts.or_else(|| self.input(1)?.short_length())? as i64);
        }
        let mut dims = data.dims.clone();
        for (nth, axis) in axes.into_iter().enumerate() {
            let axis = data.free_axis(axis)?;
            let kept = dims[axis].value().and_then(|length| self.slice_range(nth, length as usize));
            dims[axis] = kept.map_or_else(|| self.fresh(), |kept| Size::known(kept.len() as i64));
        }
        Some(dims)
    }

    fn split(&mut self) -> Option<Vec<Value>> {
        let data = self.data()?;
        let axis = data.free_axis(self.integer("axis", 0))?;
        let count = self.node.output.len();
        let lengths = self.integers("split", 1);
        let is_even = lengths.as_ref().is_some_and(Vec::is_empty);
        let share = data.dims[axis].divided_by(&Size::known(count as i64)).filter(|_| is_even);
        let part = |at: usize| {
            let stated = lengths.as_ref().and_then(|all| all.get(at)).copied().map(Size::known);
            let mut dims = data.dims.clone();
            dims[axis] = stated.or(share.clone()).unwrap_or_else(|| self.fresh());
            Value::new(dims)
        };
        Some((0..count).map(part).collect())
    }

    fn squeeze(&self) -> Option<Vec<Size>> {
        let data = self.data()?;
        let axes = self.integers("axes", 1)?;
        if axes.is_empty() {
            // Every dimension of 1 goes, which a batch of one row would be too.
            let is_known = data.dims.iter().all(|dim| dim.value().is_some());
            let kept = data.dims.iter().filter(|&dim| *dim != Size::ONE).cloned();
            return (is_known && self.input(1).is_none()).then(|| kept.collect());
        }
        let axes: Vec<_> =
            axes.into_iter().map(|axis| data.free_axis(axis)).collect::<Option<_>>()?;
        Some(without(&data.dims, &axes))
    }

    fn unsqueeze(&self) -> Option<Vec<Size>> {
        let data = self.data()?;
        let axes = self.integers("axes", 1)?;
        let rank = data.rank() + axes.len();
        let axes: Vec<_> =
            axes.into_iter().map(|axis| position(axis, rank)).collect::<Option<_>>()?;
        let mut old = data.dims.iter().cloned();
        (0..rank).map(|at| if axes.contains(&at) { Some(Size::ONE) } else { old.next() }).collect()
    }

    fn tile(&mut self) -> Option<Vec<Size>> {
        let data = self.input(0)?;
        let repeats = self.dims_from(self.input(1)?).filter(|all| all.len() == data.rank())?;
        // A repeat is the outer factor of its axis. So the batch may be repeated by nothing, and may
        // repeat only a dimension of 1.
        let dim = |(dim, repeats): (&Size, &Size)| {
            let is_plain = !dim.has_batch() && !repeats.has_batch();
            dim.times(repeats).filter(|_| is_plain || *dim == Size::ONE || *repeats == Size::ONE)
        };
        data.dims.iter().zip(&repeats).map(dim).collect()
    }

    fn transpose(&self) -> Option<Vec<Size>> {
        let data = self.input(0)?;
        let Some(order) = self.node.attribute("perm") else {
            return Some(data.dims.iter().rev().cloned().collect());
        };
        let dim = |&axis: &i64| Some(data.dims[data.axis(axis)?].clone());
        order
            .ints
            .iter()
            .map(dim)
            .collect::<Option<Vec<_>>>()
            .filter(|all| all.len() == data.rank())
    }
}

pub fn without(dims: &[Size], axes: &[usize]) -> Vec<Size> {
    let kept = dims.iter().enumerate().filter(|(at, _)| !axes.contains(at));
    kept.map(|(_, dim)| dim.clone()).collect()
}

fn has_same_batch(left: &Value, right: &Value) -> bool {
    left.rank() == right.rank()
        && left.batch_axis() == right.batch_axis()
        && left.batch_axis().is_none_or(|axis| left.dims[axis] == right.dims[axis])
}

/// Each element stays in its row if the dimensions before the batch hold as much as they did.
fn reshaped(data: &Value, dims: Vec<Size>) -> Option<Vec<Size>> {
    match (data.batch_axis(), dims.iter().position(Size::has_batch)) {
        (None, None) => Some(dims),
        (Some(old), Some(new)) => {
            (Size::product(&data.dims[..old])? == Size::product(&dims[..new])?).then_some(dims)
        }
        _ => None,
    }
}
