//! A model's forward pass as a flat list of fused ops.
//!
//! Each op is about one kernel launch, or one phase of a CPU's threads. The list is fixed at load,
//! so an executor knows which matrix comes next and can prefetch it.
//!
//! Ops pass values through these buffers, each of which has a row for each row of the batch:
//!
//! | Buffer | Written by | Read by |
//! |---|---|---|
//! | residual | `Embed`, `Epilogue::AddToResidual`, `AddBranch`, `ScaleResidual` | `Prepare` |
//! | angles, one for each RoPE | `RopeAngles` | `PrepareQk`, `StoreLatent`, `AttendLatent` |
//! | per-layer inputs | `EmbedPerLayer` | `Prepare` |
//! | [`MatmulInput::Prepared`] | `Prepare`, `Attend`, `AttendLatent` | `Matmul`, `RunExperts` |
//! | [`MatmulInput::Gated`] | `Epilogue::Gate` | `Matmul` |
//! | projected | `Epilogue::StoreProjected`, `PrepareQk` | each op that names a [`Part`] |
//! | convolved | `Convolve` | `DeltaRule`, `Prepare` |
//! | mixed | `DeltaRule` | `Prepare` |
//! | the chosen experts, and their outputs | `Route`, `RunExperts` | `RunExperts`, `CombineExperts` |
//! | branch | `Epilogue::StoreBranch`, `CombineExperts` | `CombineExperts`, `AddBranch` |
//! | logits | `Epilogue::StoreLogits` | `EmitLogits` |
//!
//! An op that writes the input of a matrix names the matrix that it `feeds`. That lets an executor
//! write the input directly in the form that this matrix's kernel takes, such as quantised blocks.

use despina_models::spec::{
    Activation, ExpertGroups, Parameter, PositionScale, Projection, RmsNorm, Rope, RouterScoring,
};

use crate::KvLayout;

/// The ops of a model, and the weights and tables that they refer to by index.
pub struct Program {
    pub ops: Vec<Op>,
    pub matrices: Vec<MatrixSpec>,
    pub norms: Vec<RmsNorm>,
    pub parameters: Vec<Parameter>,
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
    Embed {
        table: MatrixId,
        scale: f32,
    },
    EmbedPerLayer(EmbedPerLayer),
    /// Computes the cosines and sines of each row's position, for all layers that use this RoPE.
    RopeAngles(RopeId),
    /// Gives each sequence that resumes at a checkpoint the recurrent state that is stored there.
    RestoreStates,
    /// Makes the input of a matrix, from a buffer that it may normalise.
    Prepare {
        from: Source,
        norm: Option<NormId>,
        feeds: MatrixId,
    },
    /// Multiplies an input with a matrix and adds any bias. The epilogue says where the result
    /// goes.
    Matmul {
        input: MatmulInput,
        matrix: MatrixId,
        then: Epilogue,
    },
    /// Adds the branch to the residual, after any norm and times `scale`.
    AddBranch {
        norm: Option<NormId>,
        scale: f32,
    },
    /// Multiplies the residual by a parameter that is one value.
    ScaleResidual(ParameterId),
    PrepareQk(PrepareQk),
    /// Copies each row's key and value to its slot in a KV page.
    StoreKv {
        layer: KvLayerId,
        keys: Part,
        values: Part,
    },
    Attend(Attend),
    StoreLatent(StoreLatent),
    AttendLatent(AttendLatent),
    Convolve(Convolve),
    DeltaRule(DeltaRule),
    Route(Route),
    /// Runs each row's prepared input through its chosen experts. Both matrices are stacks.
    RunExperts {
        gate_up: MatrixId,
        down: MatrixId,
    },
    CombineExperts(CombineExperts),
    /// Drops the rows that ask for no output from the batch and from its buffers. If no row is
    /// left, the step ends.
    KeepWantedRows,
    /// Reports each row's logits.
    EmitLogits,
}

/// What [`Op::Prepare`] reads.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Source {
    Residual,
    Projected(Part),
    Convolved,
    Mixed,
    /// The activation of `gate`, times the per-layer input of layer number `layer`.
    PerLayerInput {
        layer: usize,
        gate: Part,
        activation: Activation,
    },
}

/// The buffer that a matrix product reads.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum MatmulInput {
    /// What [`Op::Prepare`] or attention has written.
    Prepared,
    /// What [`Epilogue::Gate`] has written. It is a buffer of its own, because the product that
    /// writes it is still reading the other.
    Gated,
}

/// What is done with the outputs of a matrix product while they are still in a cache or in
/// registers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Epilogue {
    /// Stores them in the projected buffer, which then has a [`Part`] for each projection.
    StoreProjected,
    StoreBranch,
    /// Adds them, times `scale`, to the residual.
    AddToResidual {
        scale: f32,
    },
    /// Applies the activation of a [`MatrixSpec::GateUp`], to make the input of a matrix.
    Gate {
        feeds: MatrixId,
    },
    /// Stores them, times `scale`, in the logits buffer. With a `cap`, each `x` of those becomes
    /// `cap * tanh(x / cap)`.
    StoreLogits {
        scale: f32,
        cap: Option<f32>,
    },
}

/// Makes the per-layer inputs, as [`PerLayerEmbeddings`](despina_models::spec::PerLayerEmbeddings)
/// describes them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct EmbedPerLayer {
    pub table: MatrixId,
    pub table_scale: f32,
    pub projection: Part,
    pub projection_scale: f32,
    pub norm: NormId,
}

/// What happens to each head between its projection and attention, in the order of the fields.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PrepareQk {
    /// The layer whose keys the queries meet, which has the count and the size of the heads.
    pub layer: KvLayerId,
    pub queries: NormedHeads,
    /// The keys and then the values, unless they are an earlier layer's.
    pub keys_and_values: Option<[NormedHeads; 2]>,
    pub rope: Option<RopeId>,
    /// The factor on the queries, which so becomes the factor on the attention scores.
    pub query_scale: f32,
    pub position_scale: Option<PositionScale>,
}

/// Some heads in the projected buffer, and the norm that each of them gets.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct NormedHeads {
    pub part: Part,
    pub norm: Option<NormId>,
}

/// Computes attention over each row's pages, to make the input of a matrix.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Attend {
    pub layer: KvLayerId,
    pub queries: Part,
    /// With a cap, the score `x` of each key becomes `cap * tanh(x / cap)`. A sink is not capped.
    pub score_cap: Option<f32>,
    /// One more score for each query head, which has no value.
    pub sinks: Option<ParameterId>,
    /// The values whose sigmoid multiplies the result.
    pub gate: Option<Part>,
    pub feeds: MatrixId,
}

/// Normalises each row's latent and rotates its key, and copies both to its slot in a KV page.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct StoreLatent {
    pub layer: KvLayerId,
    pub latent: Part,
    pub norm: NormId,
    pub key: Part,
    pub rope: RopeId,
}

/// Computes attention in the latent's space, to make the input of a matrix.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AttendLatent {
    pub layer: KvLayerId,
    pub unrotated_queries: Part,
    /// A stack with a matrix for each head, which takes its unrotated query to the latent's space.
    pub k_up: MatrixId,
    pub rotated_queries: Part,
    pub rope: RopeId,
    pub query_scale: f32,
    /// A stack with a matrix for each head, which takes its result out of the latent's space.
    pub v_up: MatrixId,
    pub feeds: MatrixId,
}

/// Convolves each channel with its own last values, which the sequence's state keeps.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Convolve {
    pub state: StateId,
    /// The taps of one channel after another.
    pub weight: ParameterId,
    pub bias: Option<ParameterId>,
    pub kind: ConvKind,
}

/// What goes into a convolution, and what is done with its result.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ConvKind {
    /// The channels are the first parts of the projected buffer, and the result goes through SiLU.
    /// The convolved buffer then has the same parts.
    Silu,
    /// The result is `output_gate * conv(input_gate * input)`.
    Gated { input: Part, input_gate: Part, output_gate: Part },
}

/// Advances each sequence's state as [`GatedDeltaRule`](despina_models::spec::GatedDeltaRule)
/// describes it. The parts of the convolved buffer are the queries, the keys and the values.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DeltaRule {
    pub state: StateId,
    pub z: Part,
    pub b: Part,
    pub a: Part,
    pub decay_rate: ParameterId,
    pub dt_bias: ParameterId,
    pub norm: NormId,
}

/// Chooses and weights each row's experts, as [`Router`](despina_models::spec::Router) describes it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Route {
    pub logits: Part,
    pub scoring: RouterScoring,
    pub selection_bias: Option<ParameterId>,
    pub groups: Option<ExpertGroups>,
    pub top_k: usize,
    pub normalizes: bool,
    pub scale: f32,
    pub expert_scales: Option<ParameterId>,
}

/// Sets the branch to the weighted sum of each row's experts, in the order of their numbers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CombineExperts {
    pub norm: Option<NormId>,
    /// How the shared expert's output is added to that, if the branch holds one.
    pub shared: Option<SharedOutput>,
}

/// What is done with the shared expert's output, in the order of the fields.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SharedOutput {
    pub norm: Option<NormId>,
    /// One value, whose sigmoid multiplies the output.
    pub gate: Option<Part>,
}

/// The stored weights that one matrix product uses. Projections that read the same input are fused
/// into one product. A *stack* holds matrices of one shape, each of which gets rows of its own.
pub enum MatrixSpec {
    /// The outputs of one projection after another.
    Concatenated(Vec<Projection>),
    /// Like `Concatenated`, but never quantised at load, since a small error would choose another
    /// expert.
    Router(Vec<Projection>),
    /// The embeddings or the output head, with a row for each token. If they are tied, one matrix
    /// serves as both.
    Vocabulary(Projection),
    Stack(Vec<Projection>),
    /// The gate and up projections of a gated feed-forward network, or a stack of such pairs.
    GateUp {
        pairs: Vec<[Projection; 2]>,
        activation: Activation,
    },
}

/// The outputs of one projection in the projected buffer, by its index in its matrix.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Part(pub usize);

/// An index into [`Program::matrices`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct MatrixId(pub usize);

/// An index into [`Program::norms`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct NormId(pub usize);

/// An index into [`Program::parameters`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ParameterId(pub usize);

/// An index into [`Program::ropes`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RopeId(pub usize);

/// An index into [`KvLayout::layers`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct KvLayerId(pub usize);

/// An index into [`KvLayout::states`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct StateId(pub usize);
