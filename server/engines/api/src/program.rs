//! A model's forward pass as a flat list of fused ops.
//!
//! Each op is about one kernel launch, or one phase of a CPU's threads. The list is fixed at load,
//! so an executor knows which matrix comes next and can prefetch it.
//!
//! Ops pass values through these buffers, each of which has a row for each row of the batch:
//!
//! | Buffer | Written by | Read by |
//! |---|---|---|
//! | residual | `Embed`, `Epilogue::AddToResidual` | `RmsNorm` |
//! | angles, one for each RoPE | `RopeAngles` | `PrepareQk` |
//! | [`MatmulInput::Prepared`] | `RmsNorm`, `Attend` | `Matmul` |
//! | [`MatmulInput::Gated`] | `Epilogue::SwiGlu` | `Matmul` |
//! | QKV | `Epilogue::StoreQkv`, `PrepareQk` | `StoreKv`, `Attend` |
//! | logits | `Epilogue::StoreLogits` | `EmitLogits` |
//!
//! An op that writes the input of a matrix names the matrix that it `feeds`. That lets an executor
//! write the input directly in the form that this matrix's kernel takes, such as quantised blocks.

use despina_models::spec::{Projection, RmsNorm, Rope};

use crate::KvLayout;

/// The ops of a model, and the weights and tables that they refer to by index.
pub struct Program {
    pub ops: Vec<Op>,
    pub matrices: Vec<MatrixSpec>,
    pub norms: Vec<RmsNorm>,
    /// The model's distinct RoPEs. Most models have one for all layers.
    pub ropes: Vec<Rope>,
    pub kv_layout: KvLayout,
    pub hidden_size: usize,
    pub vocab_size: usize,
}

/// One fused step of the forward pass, over all rows of a batch.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Op {
    /// Sets the residual to each row's embedding times `scale`.
    Embed { table: MatrixId, scale: f32 },
    /// Computes the cosines and sines of each row's position, for all layers that use this RoPE.
    RopeAngles(RopeId),
    /// Normalises the residual, to make the input of a matrix.
    RmsNorm { norm: NormId, feeds: MatrixId },
    /// Multiplies an input with a matrix and adds any bias. The epilogue says where the result
    /// goes.
    Matmul { input: MatmulInput, matrix: MatrixId, then: Epilogue },
    /// Makes the queries and keys in the QKV buffer ready for attention.
    PrepareQk(PrepareQk),
    /// Copies each row's key and value from the QKV buffer to its slot in a KV page.
    StoreKv(KvLayerId),
    /// Drops the rows that ask for no output from the batch, the residual and the QKV buffer. If
    /// no row is left, the step ends.
    KeepWantedRows,
    /// Computes attention over each row's pages, to make the input of a matrix.
    Attend { layer: KvLayerId, sliding_window: Option<usize>, feeds: MatrixId },
    /// Reports each row's logits.
    EmitLogits,
}

/// The buffer that a matrix product reads.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum MatmulInput {
    /// What a norm or attention has written.
    Prepared,
    /// What [`Epilogue::SwiGlu`] has written. It is a buffer of its own, because the product that
    /// writes it is still reading the other.
    Gated,
}

/// What is done with the outputs of a matrix product while they are still in a cache or in
/// registers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Epilogue {
    /// Stores them in the QKV buffer.
    StoreQkv,
    /// Adds them, times `scale`, to the residual.
    AddToResidual { scale: f32 },
    /// Computes `silu(gate) * up` from a [`MatrixSpec::GateUp`], to make the input of a matrix.
    SwiGlu { feeds: MatrixId },
    /// Stores them, times `scale`, in the logits buffer.
    StoreLogits { scale: f32 },
}

/// What happens to each query head and each key head between their projection and attention, in the
/// order of the fields.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PrepareQk {
    /// The attention layer, which has the count and the size of the heads.
    pub layer: KvLayerId,
    pub q_norm: Option<NormId>,
    pub k_norm: Option<NormId>,
    pub rope: Option<RopeId>,
    /// The factor on the queries, which so becomes the factor on the attention scores.
    pub query_scale: f32,
}

/// The stored weights that one matrix product uses. Projections that read the same input are fused
/// into one product.
pub enum MatrixSpec {
    Single(Projection),
    /// The query, key and value projections, in that order.
    Qkv([Projection; 3]),
    /// The gate and up projections of a gated feed-forward network.
    GateUp([Projection; 2]),
    /// The embeddings or the output head, with a row for each token. If they are tied, one matrix
    /// serves as both.
    Vocabulary(Projection),
}

/// An index into [`Program::matrices`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct MatrixId(pub usize);

/// An index into [`Program::norms`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct NormId(pub usize);

/// An index into [`Program::ropes`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RopeId(pub usize);

/// An index into [`KvLayout::layers`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct KvLayerId(pub usize);
