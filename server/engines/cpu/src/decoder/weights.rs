//! The weights that a decoder's program names, loaded for the CPU.

use despina_engine::{
    Program,
    program::{MatrixId, MatrixSpec, Op},
};
use despina_models::{Quantization, files::Tensors};
use despina_tensor::Result;

use crate::{
    threads::ThreadPool,
    weights::{MatrixLoader, PackedMatrix, WeightArena},
};

pub struct DecoderWeights {
    pub arena: WeightArena,
    /// The program's matrices, under the same indices.
    pub matrices: Vec<PackedMatrix>,
    /// The weights of the program's norms, under the same indices.
    pub norms: Vec<Vec<f32>>,
    /// For each of the program's ops, the matrix of the first product after it. After the last
    /// product comes the first of the next step.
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
                MatrixSpec::Single(projection) => {
                    loader.add_concatenated(&[projection], quantization)
                }
                MatrixSpec::Qkv(qkv) => loader.add_concatenated(&qkv.each_ref(), quantization),
                MatrixSpec::GateUp(pair) => loader.add_interleaved(&pair.each_ref(), quantization),
                MatrixSpec::Vocabulary(table) => {
                    loader.add_concatenated(&[table], vocabulary_quantization)
                }
            }?);
        }
        let norms = program.norms.iter().map(|norm| norm.find_weight(tensors)?.read_values());
        Ok(Self {
            norms: norms.collect::<Result<_>>()?,
            arena: loader.load(threads, 0)?,
            matrices,
            next_matrices: next_matrices(&program.ops),
        })
    }

    pub fn matrix(&self, id: MatrixId) -> &PackedMatrix {
        &self.matrices[id.0]
    }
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
