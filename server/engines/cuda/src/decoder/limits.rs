//! Refuses the models that are beyond what the kernels can do.

use despina_engine::{
    KvShape, Program, StateShape,
    program::{MatrixSpec, Op},
};
use despina_tensor::Result;

use crate::kernels::{
    draw::{MAX_SLICES, SLICE_TOKENS},
    experts::MAX_EXPERTS,
    heads::MAX_HEAD_DIM,
    recurrent::MAX_KEY_DIM,
    within_limit,
};

pub fn check(program: &Program) -> Result<()> {
    within_limit("the vocabulary", program.vocab_size, MAX_SLICES * SLICE_TOKENS)?;
    for layer in &program.kv_layout.layers {
        if let KvShape::Heads(heads) = layer.shape {
            within_limit("an attention head", heads.head_dim, MAX_HEAD_DIM)?;
        }
    }
    for state in &program.kv_layout.states {
        if let StateShape::Delta(heads) = state {
            within_limit("a key of linear attention", heads.key_dim, MAX_KEY_DIM)?;
        }
    }
    for op in &program.ops {
        if let Op::RunExperts { down, .. } = op
            && let MatrixSpec::Stack(experts) = &program.matrices[down.0]
        {
            within_limit("a layer's set of experts", experts.len(), MAX_EXPERTS)?;
        }
    }
    Ok(())
}
