//! The rules for operators that compute.

use std::collections::HashMap;

use super::{Step, layout::without, size::Size, value::Value};
use crate::graph::flow::is_among;

const ELEMENTWISE: &str = "Abs Acos Acosh Add And Asin Asinh Atan Atanh BitShift BitwiseAnd \
    BitwiseNot BitwiseOr BitwiseXor Cast Ceil Celu Clip Cos Cosh Div Elu Equal Erf Exp Floor Gelu \
    Greater GreaterOrEqual HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Less LessOrEqual Log \
    Max Mean Min Mish Mod Mul Neg Not Or PRelu Pow Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin \
    Sinh Softplus Softsign Sqrt Sub Sum Swish Tan Tanh ThresholdedRelu Where Xor";

const REDUCTIONS: &str = "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean \
    ReduceMin ReduceProd ReduceSum ReduceSumSquare";

impl Step<'_> {
    pub(super) fn layer(&mut self) -> Option<Vec<Value>> {
        let dims = match self.node.op_type.as_str() {
            _ if is_among(self.node, ELEMENTWISE) => self.elementwise()?.dims,
            _ if is_among(self.node, REDUCTIONS) => self.reduce(self.integers("axes", 1)?)?,
            "ArgMax" | "ArgMin" => self.reduce(vec![self.integer("axis", 0)])?,
            "CastLike" => self.input(0)?.dims.clone(),
            // A third input could switch on the random dropping of training.
            "Dropout" if self.input(2).is_none() => self.data()?.dims.clone(),
            "Hardmax" | "LogSoftmax" | "Softmax" if self.opset? < 13 => self.spanning_from(1)?,
            "Hardmax" | "LogSoftmax" | "Softmax" | "LpNormalization" => self.along(-1)?,
            "LayerNormalization" | "RMSNormalization" => {
                self.spanning_from(-1).and(self.elementwise())?.dims
            }
            "CumSum" => {
                self.data()?.free_axis(*self.input(1)?.integers()?.first()?)?;
                self.data()?.dims.clone()
            }
            "DequantizeLinear" | "QuantizeLinear" => self.quantize()?,
            "Trilu" => {
                self.data()?.free_axis(-1).and(self.data()?.free_axis(-2))?;
                self.data()?.dims.clone()
            }
            "TopK" => {
                let mut dims = self.data()?.dims.clone();
                dims[self.data()?.free_axis(self.integer("axis", -1))?] = self.fresh();
                return Some(vec![Value::new(dims); 2]);
            }
            "MatMul" => self.matmul()?,
            "Gemm" => self.gemm()?,
            "Einsum" => self.einsum()?,
            "GRU" | "LSTM" | "RNN" => return self.recurrent(),
            "Resize" => self.resize()?,
            _ => self.on_images()?,
        };
        // Any further output, such as MaxPool's indices into the whole batch, stays unproven.
        Some(vec![Value::new(dims)])
    }

    pub(super) fn elementwise(&mut self) -> Option<Value> {
        let inputs = Vec::from_iter(self.given());
        let dims =
            inputs.iter().try_fold(Vec::new(), |all, input| self.broadcast(&all, &input.dims));
        dims.map(Value::new)
    }

    /// For an operator that works along its `axis`.
    fn along(&self, default_axis: i64) -> Option<Vec<Size>> {
        let data = self.data()?;
        data.free_axis(self.integer("axis", default_axis)).map(|_| data.dims.clone())
    }

    /// For an operator that works over its `axis` and all that follow.
    fn spanning_from(&self, default_axis: i64) -> Option<Vec<Size>> {
        let data = self.data()?;
        let axis = data.axis(self.integer("axis", default_axis))?;
        (!data.dims[axis..].iter().any(Size::has_batch)).then(|| data.dims.clone())
    }

    fn reduce(&self, mut axes: Vec<i64>) -> Option<Vec<Size>> {
        let data = self.data()?;
        if axes.is_empty() && self.integer("noop_with_empty_axes", 0) == 0 {
            axes.extend(0..data.rank() as i64);
        }
        let axes: Vec<_> =
            axes.into_iter().map(|axis| data.free_axis(axis)).collect::<Option<_>>()?;
        if self.integer("keepdims", 1) == 0 {
            return Some(without(&data.dims, &axes));
        }
        let mut dims = data.dims.clone();
        axes.into_iter().for_each(|axis| dims[axis] = Size::ONE);
        Some(dims)
    }

    fn quantize(&self) -> Option<Vec<Size>> {
        let data = self.data()?;
        let has_one_scale = self.given().skip(1).all(|input| input.short_length() == Some(1));
        match self.integer("block_size", 0) {
            _ if data.batch_axis().is_none() => Some(data.dims.clone()),
            0 if has_one_scale => Some(data.dims.clone()),
            0 => self.along(1),
            _ => None,
        }
    }

    fn matmul(&mut self) -> Option<Vec<Size>> {
        let (left_inner, left) = self.input(0)?.dims.split_last()?;
        let (stack, right_inner, columns) = match &self.input(1)?.dims[..] {
            [] => return None,
            [inner] => (&[][..], inner, None),
            [stack @ .., inner, columns] => (stack, inner, Some(columns)),
        };
        if left_inner.has_batch() || right_inner.has_batch() {
            return None;
        }
        let mut dims = self.broadcast(&left[..left.len().saturating_sub(1)], stack)?;
        dims.extend(left.last().into_iter().chain(columns).cloned());
        Some(dims)
    }

    fn gemm(&mut self) -> Option<Vec<Size>> {
        let outer = |at: usize, inner_axis: bool| {
            let matrix = self.input(at).filter(|matrix| matrix.rank() == 2)?;
            Some(matrix.dims[1 - matrix.free_axis(inner_axis.into())?].clone())
        };
        let rows = outer(0, self.integer("transA", 0) == 0)?;
        let columns = outer(1, self.integer("transB", 0) != 0)?;
        self.broadcast(&[rows, columns], self.input(2).map_or(&[], |bias| &bias.dims))
    }

    /// Only for an equation that spells out every axis, and its result.
    fn einsum(&mut self) -> Option<Vec<Size>> {
        let equation =
            String::from_utf8_lossy(&self.node.attribute("equation")?.s).replace(' ', "");
        let (operands, result) = equation.split_once("->")?;
        let mut sizes = HashMap::new();
        for (at, letters) in operands.split(',').enumerate() {
            let dims = &self.input(at)?.dims;
            if letters.len() != dims.len() || !letters.bytes().all(|it| it.is_ascii_alphabetic()) {
                return None;
            }
            for (letter, dim) in letters.bytes().zip(dims) {
                let so_far = sizes.remove(&letter).unwrap_or(Size::ONE);
                sizes.insert(letter, self.broadcast(&[so_far], std::slice::from_ref(dim))?.pop()?);
            }
        }
        let dims = result.bytes().map(|letter| sizes.remove(&letter)).collect::<Option<_>>()?;
        // The letters that are left are summed over.
        (!sizes.values().any(Size::has_batch)).then_some(dims)
    }

    /// The batch is the second dimension of a sequence and of a state, and the first of the lengths.
    fn recurrent(&mut self) -> Option<Vec<Value>> {
        let [steps, batch, _] = &self.input(0)?.dims[..] else { return None };
        let is_in_place = |(at, input): (usize, &Option<&Value>)| match (at, input) {
            (_, None) => true,
            (4, Some(lengths)) => lengths.dims.first() == Some(batch),
            (0 | 5 | 6, Some(state)) => state.dims.get(1) == Some(batch),
            (_, Some(weights)) => weights.is_shared(),
        };
        let applies = self.integer("layout", 0) == 0
            && batch.has_batch()
            && self.inputs.iter().enumerate().all(is_in_place);
        let [directions, _, hidden] = &self.input(2)?.dims[..] else { return None };
        let state = vec![directions.clone(), batch.clone(), hidden.clone()];
        let all = [std::slice::from_ref(steps), &state].concat();
        applies.then(|| [all, state.clone(), state].map(Value::new).into())
    }

    /// The first input, if its first dimension is the batch and is followed by channels.
    fn images(&self) -> Option<Vec<Size>> {
        let data = self.data().filter(|data| data.rank() >= 2 && data.batch_axis() == Some(0))?;
        Some(data.dims.clone())
    }

    fn on_images(&mut self) -> Option<Vec<Size>> {
        let mut dims = self.images()?;
        match self.node.op_type.as_str() {
            // In training, it takes its statistics from the batch, and gives them as further outputs.
            "BatchNormalization"
                if self.node.output.len() == 1 && self.integer("training_mode", 0) == 0 => {}
            "GroupNormalization" | "InstanceNormalization" | "LRN" => {}
            "GlobalAveragePool" | "GlobalLpPool" | "GlobalMaxPool" => dims[2..].fill(Size::ONE),
            "AveragePool" | "LpPool" | "MaxPool" | "Conv" => {
                if let Some(filters) = self.input(1) {
                    dims[1] = filters.dims.first()?.clone();
                }
                for at in 2..dims.len() {
                    dims[at] = self.windows(&dims, at).map_or_else(|| self.fresh(), Size::known);
                }
            }
            "ConvTranspose" | "DepthToSpace" | "SpaceToDepth" => {
                dims[1..].fill_with(|| self.fresh())
            }
            _ => return None,
        }
        Some(dims)
    }

    /// How many places a kernel takes along an axis, so that a later `Reshape` to -1 can be followed.
    fn windows(&self, dims: &[Size], axis: usize) -> Option<i64> {
        let nth = |name: &str, at: usize, default: i64| {
            self.node.attribute(name).map_or(Some(default), |list| list.ints.get(at).copied())
        };
        let pads_itself = self.node.attribute("auto_pad").is_some_and(|mode| mode.s != "NOTSET");
        let kernel = match self.input(1) {
            Some(filters) => filters.dims.get(axis)?.value()?,
            None => nth("kernel_shape", axis - 2, 1)?,
        };
        let reach = kernel.checked_sub(1)?.checked_mul(nth("dilations", axis - 2, 1)?)?;
        let padding =
            nth("pads", axis - 2, 0)?.checked_add(nth("pads", axis + dims.len() - 4, 0)?)?;
        let room = dims[axis].value()?.checked_add(padding)?.checked_sub(reach)?;
        let stride = nth("strides", axis - 2, 1)?;
        let is_plain = !pads_itself && self.integer("ceil_mode", 0) == 0 && room > 0 && stride > 0;
        is_plain.then(|| (room - 1) / stride + 1)
    }

    fn resize(&mut self) -> Option<Vec<Size>> {
        let data = self.input(0).filter(|data| data.rank() >= 4 && data.batch_axis() == Some(0))?;
        let coordinates = self.node.attribute("coordinate_transformation_mode");
        let is_special = coordinates.is_some_and(|mode| mode.s.starts_with(b"tf_"))
            || self.node.attribute("axes").is_some()
            || self.node.attribute("keep_aspect_ratio_policy").is_some_and(|it| it.s != "stretch");
        if is_special || self.given().skip(1).any(|input| input.batch_axis().is_some()) {
            return None;
        }
        if let Some(sizes) = self.input(3) {
            return self.dims_from(sizes).filter(|dims| dims.first() == data.dims.first());
        }
        let scales = self.given().last()?.floats.as_ref().filter(|all| all.len() == data.rank())?;
        let dim = |(dim, &scale): (&Size, &f32)| match scale {
            1.0 => dim.clone(),
            _ => self.fresh(),
        };
        Some(data.dims.iter().zip(scales).map(dim).collect())
    }

    /// The operators of `ai.onnx.ml` take a row of features for each sample.
    pub(super) fn classical(&mut self) -> Option<Vec<Value>> {
        if self.node.op_type == "ArrayFeatureExtractor" {
            // It looks each index up in a list, such as that of a classifier's labels.
            self.input(0).filter(|list| list.rank() == 1 && list.is_shared())?;
            let indices = self.input(1).filter(|indices| indices.batch_axis() == Some(0))?;
            return Some(vec![Value::new(vec![Size::ONE, Size::product(&indices.dims)?])]);
        }
        let [batch, features] = self.images()?.try_into().ok()?;
        let scores = Value::new(vec![batch.clone(), self.fresh()]);
        Some(match self.node.op_type.as_str() {
            "Binarizer" | "Imputer" | "Normalizer" | "Scaler" => {
                vec![Value::new(vec![batch, features])]
            }
            "LinearRegressor" | "SVMRegressor" | "TreeEnsembleRegressor" => vec![scores],
            "LinearClassifier" | "SVMClassifier" | "TreeEnsembleClassifier" => {
                vec![Value::new(vec![batch]), scores]
            }
            _ => return None,
        })
    }
}
