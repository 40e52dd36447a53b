//! The weights that a decoder's program names, loaded for the CPU.

use despina_engine::{
    Program, StateShape,
    program::{Convolve, MatrixId, MatrixSpec, NormId, Op, ParameterId},
};
use despina_models::{Quantization, files::Tensors};
use despina_tensor::Result;

use super::kv_plan::conv_width;
use crate::{
    kernels,
    simd::{Isa, LANES},
    threads::ThreadPool,
    weights::{MatrixLoader, PackedMatrix, WeightArena},
};

pub struct DecoderWeights {
    pub arena: WeightArena,
    /// The program's matrices, under the same indices.
    pub matrices: Vec<PackedMatrix>,
    /// The weight and the epsilon of each of the program's norms.
    norms: Vec<(Vec<f32>, f32)>,
    /// The values of the program's parameters. A convolution's weight holds its bias too, as
    /// [`kernels::conv`] lays them out.
    parameters: Vec<Vec<f32>>,
    /// For each of the program's ops, the matrix of the first [`Op::Matmul`] after it. After the
    /// last comes the first of the next step.
    pub next_matrices: Vec<MatrixId>,
}

impl DecoderWeights {
    pub fn load(
        program: &Program,
        tensors: &Tensors,
        quantization: Option<Quantization>,
        threads: &mut ThreadPool,
    ) -> Result<Self> {
        // The logits lose far more from 4 bits than any one layer does, so their matrix gets 8.
        let vocabulary_quantization = quantization.map(|_| Quantization::Q8_0);
        let mut loader = MatrixLoader::new(tensors);
        let mut matrices = Vec::new();
        for matrix in &program.matrices {
            matrices.push(match matrix {
                MatrixSpec::Concatenated(parts) => {
                    loader.add_concatenated(&Vec::from_iter(parts), quantization)
                }
                MatrixSpec::Router(parts) => loader.add_concatenated(&Vec::from_iter(parts), None),
                MatrixSpec::Vocabulary(table) => {
                    loader.add_concatenated(&[table], vocabulary_quantization)
                }
                MatrixSpec::Stack(stack) => {
                    loader.add_stack(stack.iter().map(|matrix| [matrix]), None, quantization)
                }
                MatrixSpec::GateUp { pairs, activation } => loader.add_stack(
                    pairs.iter().map(<[_; 2]>::each_ref),
                    Some(*activation),
                    quantization,
                ),
            }?);
        }
        let norms = program.norms.iter().map(|norm| Ok((norm.read_weight(tensors)?, norm.epsilon)));
        let parameters = program.parameters.iter().map(|parameter| parameter.read(tensors));
        let mut parameters = parameters.collect::<Result<Vec<_>>>()?;
        for op in &program.ops {
            if let Op::Convolve(conv) = op {
                parameters[conv.weight.0] = pack_conv(program, conv, &parameters);
            }
        }
        Ok(Self {
            norms: norms.collect::<Result<_>>()?,
            parameters,
            arena: loader.load(threads, 0)?,
            matrices,
            next_matrices: next_matrices(&program.ops),
        })
    }

    pub fn matrix(&self, id: MatrixId) -> &PackedMatrix {
        &self.matrices[id.0]
    }

    pub fn parameter(&self, id: ParameterId) -> &[f32] {
        &self.parameters[id.0]
    }

    /// Applies a norm, if there is one, to as many of the first `values` as it has weights.
    pub fn normalize(&self, isa: Isa, norm: impl Into<Option<NormId>>, values: &mut [f32]) {
        if let Some(NormId(norm)) = norm.into() {
            let (weight, epsilon) = &self.norms[norm];
            kernels::rms_norm(isa, values, weight, *epsilon);
        }
    }
}

/// Lays out a convolution's taps and bias for its kernel. The padding after each part gets zeros.
fn pack_conv(program: &Program, conv: &Convolve, parameters: &[Vec<f32>]) -> Vec<f32> {
    let StateShape::Conv { channels, taps } = &program.kv_layout.states[conv.state.0] else {
        unreachable!("a convolution names a state of its own kind")
    };
    let columns = (0..channels.len()).flat_map(|part| {
        let start = conv_width(&channels[..part]);
        start..start + channels[part]
    });
    let mut packed = vec![0.0; conv_width(channels) * (taps + 1)];
    for (channel, column) in columns.enumerate() {
        let bias = conv.bias.map_or(0.0, |bias| parameters[bias.0][channel]);
        let weights = parameters[conv.weight.0][channel * taps..][..*taps].iter().chain([&bias]);
        for (tap, &weight) in weights.enumerate() {
            packed[(column / LANES * (taps + 1) + tap) * LANES + column % LANES] = weight;
        }
    }
    packed
}

fn next_matrices(ops: &[Op]) -> Vec<MatrixId> {
    let matrix_of = |op: &Op| match op {
        Op::Matmul { matrix, .. } => Some(*matrix),
        _ => None,
    };
    let next_after = |index: usize| {
        let mut later_ops = ops[index + 1..].iter().chain(ops);
        later_ops.find_map(matrix_of).expect("every program has an output head")
    };
    (0..ops.len()).map(next_after).collect()
}
