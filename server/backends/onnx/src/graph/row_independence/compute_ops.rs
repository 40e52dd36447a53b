//! The rules for operators that compute new values, from `Add` to `Conv` and `LSTM`.
//!
//! Such an operator keeps rows apart if none of the axes that it sums, normalises or sorts over
//! holds the batch, and its weights are the same for every batch.

use std::{collections::HashMap, slice};

use super::{node_context::NodeContext, sym_int::SymInt, sym_tensor::SymTensor};

const ELEMENTWISE: &str = "Abs Acos Acosh Add And Asin Asinh Atan Atanh BitShift BitwiseAnd \
    BitwiseNot BitwiseOr BitwiseXor Cast Ceil Celu Clip Cos Cosh Div Elu Equal Erf Exp Floor Gelu \
    Greater GreaterOrEqual HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Less LessOrEqual Log \
    Max Mean Min Mish Mod Mul Neg Not Or PRelu Pow Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin \
    Sinh Softplus Softsign Sqrt Sub Sum Swish Tan Tanh ThresholdedRelu Where Xor";

const REDUCTIONS: &str = "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean \
    ReduceMin ReduceProd ReduceSum ReduceSumSquare";

impl NodeContext<'_> {
    /// Returns the node's outputs, or `None` if it is not a computing operator that keeps rows apart.
    pub(super) fn infer_compute_op(&mut self) -> Option<Vec<SymTensor>> {
        let node = self.node;
        let dims = match node.op_type.as_str() {
            _ if node.is_one_of(ELEMENTWISE) => self.broadcast_inputs()?,
            _ if node.is_one_of(REDUCTIONS) => self.reduce(self.int_list("axes", 1)?)?,
            "ArgMax" | "ArgMin" => self.reduce(vec![node.int_attribute("axis", 0)])?,
            "CastLike" => self.input(0)?.dims.clone(),
            // A third input could switch on training mode, which drops elements at random.
            "Dropout" if self.input(2).is_none() => self.data_input()?.dims.clone(),
            "Hardmax" | "LogSoftmax" | "Softmax" if self.opset? < 13 => {
                self.over_trailing_axes(1)?
            }
            "Hardmax" | "LogSoftmax" | "Softmax" | "LpNormalization" => self.over_one_axis(-1)?,
            "LayerNormalization" | "RMSNormalization" => {
                let normalized = self.over_trailing_axes(-1);
                let scaled = self.broadcast_inputs();
                normalized.and(scaled)?
            }
            "CumSum" => {
                let data = self.data_input()?;
                let axis = *self.input(1)?.known_integers()?.first()?;
                data.non_batch_axis(axis)?;
                data.dims.clone()
            }
            "DequantizeLinear" | "QuantizeLinear" => self.quantize()?,
            "Trilu" => {
                let data = self.data_input()?;
                data.non_batch_axes(&[-2, -1])?;
                data.dims.clone()
            }
            "TopK" => return self.top_k(),
            "MatMul" => self.matmul()?,
            "Gemm" => self.gemm()?,
            "Einsum" => self.einsum()?,
            "GRU" | "LSTM" | "RNN" => return self.recurrent(),
            "Resize" => self.resize()?,
            _ => self.image_op()?,
        };
        // Any further output, such as MaxPool's indices into the whole batch, stays unproven.
        Some(vec![SymTensor::new(dims)])
    }

    /// The rule for an operator that keeps its input's shape and works along its `axis`.
    fn over_one_axis(&self, default_axis: i64) -> Option<Vec<SymInt>> {
        let data = self.data_input()?;
        data.non_batch_axis(self.node.int_attribute("axis", default_axis))?;
        Some(data.dims.clone())
    }

    /// The rule for an operator that keeps its input's shape, and works over its `axis` and all
    /// later axes together.
    fn over_trailing_axes(&self, default_axis: i64) -> Option<Vec<SymInt>> {
        let data = self.data_input()?;
        let axis = data.normalize_axis(self.node.int_attribute("axis", default_axis))?;
        let spans_batch = data.dims[axis..].iter().any(SymInt::has_batch);
        (!spans_batch).then(|| data.dims.clone())
    }

    fn reduce(&self, mut axes: Vec<i64>) -> Option<Vec<SymInt>> {
        let data = self.data_input()?;
        if axes.is_empty() && self.node.int_attribute("noop_with_empty_axes", 0) == 0 {
            axes.extend(0..data.rank() as i64);
        }
        let axes = data.non_batch_axes(&axes)?;
        if self.node.int_attribute("keepdims", 1) == 0 {
            return Some(data.dims_without(&axes));
        }
        let mut dims = data.dims.clone();
        for axis in axes {
            dims[axis] = SymInt::ONE;
        }
        Some(dims)
    }

    /// Scales that differ along the batch axis would make a row's answer depend on its position.
    fn quantize(&self) -> Option<Vec<SymInt>> {
        let data = self.data_input()?;
        let is_per_tensor =
            self.present_inputs().skip(1).all(|input| input.short_length() == Some(1));
        match self.node.int_attribute("block_size", 0) {
            _ if data.batch_axis().is_none() => Some(data.dims.clone()),
            0 if is_per_tensor => Some(data.dims.clone()),
            0 => self.over_one_axis(1),
            _ => None,
        }
    }

    /// Returns the values and their indices, which have the same shape.
    fn top_k(&mut self) -> Option<Vec<SymTensor>> {
        let data = self.data_input()?;
        let k = self.symbols.fresh();
        let axis = data.non_batch_axis(self.node.int_attribute("axis", -1))?;
        let mut dims = data.dims.clone();
        dims[axis] = k;
        Some(vec![SymTensor::new(dims); 2])
    }

    /// Each operand is a vector, or a stack of matrices whose leading dimensions are broadcast.
    fn matmul(&mut self) -> Option<Vec<SymInt>> {
        let (left_stack, rows, left_inner) = match &self.input(0)?.dims[..] {
            [] => return None,
            [inner] => (&[][..], None, inner),
            [stack @ .., rows, inner] => (stack, Some(rows), inner),
        };
        let (right_stack, right_inner, columns) = match &self.input(1)?.dims[..] {
            [] => return None,
            [inner] => (&[][..], inner, None),
            [stack @ .., inner, columns] => (stack, inner, Some(columns)),
        };
        if left_inner.has_batch() || right_inner.has_batch() {
            return None;
        }
        let mut dims = self.broadcast(left_stack, right_stack)?;
        dims.extend(rows.cloned());
        dims.extend(columns.cloned());
        Some(dims)
    }

    fn gemm(&mut self) -> Option<Vec<SymInt>> {
        // This returns the size of the axis that is not summed over.
        let outer_dim = |input: usize, inner_axis: i64| {
            let matrix = self.input(input).filter(|matrix| matrix.rank() == 2)?;
            let outer_axis = 1 - matrix.non_batch_axis(inner_axis)?;
            Some(matrix.dims[outer_axis].clone())
        };
        let is_set = |flag: &str| self.node.int_attribute(flag, 0) != 0;
        let rows = outer_dim(0, if is_set("transA") { 0 } else { 1 })?;
        let columns = outer_dim(1, if is_set("transB") { 1 } else { 0 })?;
        self.broadcast(&[rows, columns], self.input(2).map_or(&[], |bias| &bias.dims))
    }

    /// The rule applies only to an equation that has an explicit result and no ellipsis.
    fn einsum(&mut self) -> Option<Vec<SymInt>> {
        let equation =
            String::from_utf8_lossy(&self.node.attribute("equation")?.s).replace(' ', "");
        let (operands, result) = equation.split_once("->")?;
        let mut size_by_letter = HashMap::new();
        for (index, letters) in operands.split(',').enumerate() {
            let dims = &self.input(index)?.dims;
            let are_letters = letters.bytes().all(|letter| letter.is_ascii_alphabetic());
            if letters.len() != dims.len() || !are_letters {
                return None;
            }
            for (letter, dim) in letters.bytes().zip(dims) {
                let so_far = size_by_letter.remove(&letter).unwrap_or(SymInt::ONE);
                let size = self.broadcast(&[so_far], slice::from_ref(dim))?.pop()?;
                size_by_letter.insert(letter, size);
            }
        }
        let dims =
            result.bytes().map(|letter| size_by_letter.remove(&letter)).collect::<Option<_>>()?;
        // The letters that are left are summed over.
        let sums_over_batch = size_by_letter.values().any(SymInt::has_batch);
        (!sums_over_batch).then_some(dims)
    }

    /// The batch must be the second dimension of the sequence (input 0) and of the initial states
    /// (inputs 5 and 6), and the first dimension of the sequence lengths (input 4).
    fn recurrent(&mut self) -> Option<Vec<SymTensor>> {
        let [steps, batch, _] = &self.input(0)?.dims[..] else { return None };
        let has_batch_in_place = |(index, input): (usize, &Option<&SymTensor>)| match (index, input)
        {
            (_, None) => true,
            (4, Some(lengths)) => lengths.dims.first() == Some(batch),
            (0 | 5 | 6, Some(sequence_or_state)) => sequence_or_state.dims.get(1) == Some(batch),
            (_, Some(weights)) => weights.is_batch_invariant(),
        };
        let keeps_rows_apart = self.node.int_attribute("layout", 0) == 0
            && batch.has_batch()
            && self.inputs.iter().enumerate().all(has_batch_in_place);
        if !keeps_rows_apart {
            return None;
        }
        let [directions, _, hidden] = &self.input(2)?.dims[..] else { return None };
        let state = vec![directions.clone(), batch.clone(), hidden.clone()];
        let state_at_each_step = [slice::from_ref(steps), &state].concat();
        // The outputs are the hidden state at each step, the last hidden state and the last cell state.
        Some([state_at_each_step, state.clone(), state].map(SymTensor::new).into())
    }

    /// Returns the shape of the data input, provided that it is `[batch, channels, ...]`.
    fn batch_first_dims(&self) -> Option<Vec<SymInt>> {
        let data = self.data_input()?;
        (data.rank() >= 2 && data.batch_axis() == Some(0)).then(|| data.dims.clone())
    }

    /// The rule for convolution, pooling and the other operators that take a batch of images.
    fn image_op(&mut self) -> Option<Vec<SymInt>> {
        let mut dims = self.batch_first_dims()?;
        let node = self.node;
        match node.op_type.as_str() {
            // In training mode, this operator takes its statistics from the batch, and returns them
            // as further outputs.
            "BatchNormalization"
                if node.output.len() == 1 && node.int_attribute("training_mode", 0) == 0 => {}
            "GroupNormalization" | "InstanceNormalization" | "LRN" => {}
            "GlobalAveragePool" | "GlobalLpPool" | "GlobalMaxPool" => dims[2..].fill(SymInt::ONE),
            "AveragePool" | "LpPool" | "MaxPool" | "Conv" => {
                if let Some(filters) = self.input(1) {
                    dims[1] = filters.dims.first()?.clone();
                }
                for axis in 2..dims.len() {
                    dims[axis] = match self.window_count(&dims, axis) {
                        Some(count) => SymInt::known(count),
                        None => self.symbols.fresh(),
                    };
                }
            }
            "ConvTranspose" | "DepthToSpace" | "SpaceToDepth" => {
                dims[1..].fill_with(|| self.symbols.fresh())
            }
            _ => return None,
        }
        Some(dims)
    }

    /// Returns the output size of a convolution or a pooling along one spatial axis, if it is known.
    /// The size lets the proof follow a later `Reshape` to -1.
    fn window_count(&self, dims: &[SymInt], axis: usize) -> Option<i64> {
        let list_item = |name: &str, index: usize, default: i64| match self.node.attribute(name) {
            Some(list) => list.ints.get(index).copied(),
            None => Some(default),
        };
        let spatial_axis = axis - 2;
        let spatial_rank = dims.len() - 2;
        let kernel = match self.input(1) {
            Some(filters) => filters.dims.get(axis)?.value()?,
            None => list_item("kernel_shape", spatial_axis, 1)?,
        };
        let dilation = list_item("dilations", spatial_axis, 1)?;
        let kernel_reach = kernel.checked_sub(1)?.checked_mul(dilation)?;
        let pad_before = list_item("pads", spatial_axis, 0)?;
        let pad_after = list_item("pads", spatial_rank + spatial_axis, 0)?;
        let padded = dims[axis].value()?.checked_add(pad_before.checked_add(pad_after)?)?;
        let positions = padded.checked_sub(kernel_reach)?;
        let stride = list_item("strides", spatial_axis, 1)?;

        let has_auto_pad = self.node.attribute("auto_pad").is_some_and(|mode| mode.s != "NOTSET");
        let rounds_up = self.node.int_attribute("ceil_mode", 0) != 0;
        if has_auto_pad || rounds_up || positions <= 0 || stride <= 0 {
            return None;
        }
        Some((positions - 1) / stride + 1)
    }

    /// A scale other than 1 gives its axis a new symbol. If that is the batch axis, the output has
    /// lost the batch, and so is unproven.
    fn resize(&mut self) -> Option<Vec<SymInt>> {
        let data = self.input(0).filter(|data| data.rank() >= 4 && data.batch_axis() == Some(0))?;
        let coordinates = self.node.attribute("coordinate_transformation_mode");
        let aspect_policy = self.node.attribute("keep_aspect_ratio_policy");
        let has_unusual_mode = coordinates.is_some_and(|mode| mode.s.starts_with(b"tf_"))
            || self.node.attribute("axes").is_some()
            || aspect_policy.is_some_and(|policy| policy.s != "stretch");
        let has_batched_parameter =
            self.present_inputs().skip(1).any(|input| input.batch_axis().is_some());
        if has_unusual_mode || has_batched_parameter {
            return None;
        }
        if let Some(sizes) = self.input(3) {
            return self.dims_from_list(sizes).filter(|dims| dims.first() == data.dims.first());
        }
        let scales = self.present_inputs().last()?.floats.as_ref()?;
        if scales.len() != data.rank() {
            return None;
        }
        let scale_dim = |(dim, &scale): (&SymInt, &f32)| {
            if scale == 1.0 { dim.clone() } else { self.symbols.fresh() }
        };
        Some(data.dims.iter().zip(scales).map(scale_dim).collect())
    }

    /// The rules for the operators of `ai.onnx.ml`, which take a row of features for each sample.
    pub(super) fn infer_classical_ml_op(&mut self) -> Option<Vec<SymTensor>> {
        if self.node.op_type == "ArrayFeatureExtractor" {
            // This operator looks each index up in a list, such as that of a classifier's labels.
            self.input(0).filter(|list| list.rank() == 1 && list.is_batch_invariant())?;
            let indices = self.input(1).filter(|indices| indices.batch_axis() == Some(0))?;
            return Some(vec![SymTensor::new(vec![SymInt::ONE, SymInt::product(&indices.dims)?])]);
        }
        let [batch, features] = self.batch_first_dims()?.try_into().ok()?;
        let scores = SymTensor::new(vec![batch.clone(), self.symbols.fresh()]);
        Some(match self.node.op_type.as_str() {
            "Binarizer" | "Imputer" | "Normalizer" | "Scaler" => {
                vec![SymTensor::new(vec![batch, features])]
            }
            "LinearRegressor" | "SVMRegressor" | "TreeEnsembleRegressor" => vec![scores],
            "LinearClassifier" | "SVMClassifier" | "TreeEnsembleClassifier" => {
                let labels = SymTensor::new(vec![batch]);
                vec![labels, scores]
            }
            _ => return None,
        })
    }
}
