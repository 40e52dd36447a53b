//! All that an encoder computes between one attention and the next. There, no row depends on
//! another.

use despina_engine::EmbeddingIds;
use despina_models::encoder::{EncoderSpec, LayerNormWeights};
use despina_tensor::Result;

use super::{
    attention::AttentionScratch,
    weights::{PackedEncoder, PackedLayer},
};
use crate::{
    compute_pool::{ComputePool, Product},
    kernels,
    memory::grow_to,
    packing::STRIP,
    simd::Isa,
    weights::PackedMatrix,
};

/// One stage. It finishes a layer or looks up the embeddings, and then computes the queries, keys
/// and values of the next layer.
pub struct Stage<'a> {
    pub spec: &'a EncoderSpec,
    pub weights: &'a PackedEncoder,
    /// The length of a row of states.
    pub width: usize,
    pub ids: &'a [EmbeddingIds],
    /// The results of the last attention, by head and then by row.
    pub attended: &'a [f32],
    /// The layer to finish, or `None` for the embeddings.
    pub layer: Option<usize>,
}

/// Consecutive rows of a step, which go through a stage together.
pub struct RowBlock<'a> {
    pub first_row: usize,
    pub states: &'a mut [f32],
    pub qkv: &'a mut [f32],
}

/// A pool of threads, and the scratch memory that it needs for one block of rows. It is aligned so
/// that no two workspaces share a cache line.
#[repr(align(128))]
pub struct Workspace {
    pub pool: ComputePool,
    pub attention: AttentionScratch,
    /// The input of the next product.
    input: Vec<f32>,
    /// The feed-forward network's activations, which are the input of its second product.
    activations: Vec<f32>,
}

impl Workspace {
    pub fn start(isa: Isa, threads: usize) -> Result<Self> {
        Ok(Self {
            pool: ComputePool::start(isa, threads)?,
            attention: AttentionScratch::default(),
            input: Vec::new(),
            activations: Vec::new(),
        })
    }
}

impl Stage<'_> {
    pub fn run(&self, workspace: &mut Workspace, block: &mut RowBlock<'_>) {
        let layers = &self.weights.layers;
        let next_layer = layers.get(self.layer.map_or(0, |index| index + 1));
        if let Some(index) = self.layer {
            let layer = &layers[index];
            // After the last layer, this thread's next block begins with the same layer again.
            let next_matrix = next_layer.map_or(&layer.attention_output, |next| &next.qkv);
            self.project_attention(workspace, block, layer);
            self.feed_forward(workspace, block.states, layer, next_matrix);
        } else {
            self.embed(workspace, block);
        }
        if let Some(layer) = next_layer {
            self.states_to_input(workspace, &layer.qkv, block.states);
            let product = self.product(&layer.qkv, &workspace.input, &layer.attention_output);
            workspace.pool.multiply(product, block.qkv, STRIP, |outputs, qkv| {
                qkv.copy_from_slice(outputs);
            });
        }
    }

    fn embed(&self, workspace: &mut Workspace, block: &mut RowBlock<'_>) {
        let weights = self.weights;
        let hidden_size = self.spec.hidden_size;
        workspace.pool.for_each_row(block.states, self.width, |scratch, index, state| {
            let ids = self.ids[block.first_row + index];
            let state = &mut state[..hidden_size];
            let embedding = grow_to(&mut scratch.row, hidden_size);
            weights.word_embeddings.copy_row(ids.word, state);
            if let Some(token_types) = &weights.token_type_embeddings {
                token_types.copy_row(ids.token_type, embedding);
                kernels::add(state, embedding);
            }
            weights.position_embeddings.copy_row(ids.position, embedding);
            kernels::add(state, embedding);
        });
        self.layer_norm(workspace, &weights.embedding_norm, block.states);
    }

    /// Gathers each row's heads from the results of attention, and adds their projection to its
    /// state.
    fn project_attention(
        &self,
        workspace: &mut Workspace,
        block: &mut RowBlock<'_>,
        layer: &PackedLayer,
    ) {
        let rows = block.states.len() / self.width;
        let head_dim = self.spec.head_dim();
        let head_length = self.attended.len() / self.spec.num_attention_heads;
        let matrix = &layer.attention_output;
        workspace.pool.prepare_input(matrix, rows, &mut workspace.input, |scratch, index| {
            let heads = self.attended.chunks_exact(head_length);
            for (head, values) in heads.zip(scratch.row.chunks_exact_mut(head_dim)) {
                values.copy_from_slice(&head[(block.first_row + index) * head_dim..][..head_dim]);
            }
        });
        let product = self.product(matrix, &workspace.input, &layer.intermediate);
        workspace.pool.multiply(product, block.states, STRIP, add_to_state);
        self.layer_norm(workspace, &layer.attention_norm, block.states);
    }

    fn feed_forward(
        &self,
        workspace: &mut Workspace,
        states: &mut [f32],
        layer: &PackedLayer,
        next_matrix: &PackedMatrix,
    ) {
        let PackedLayer { intermediate, output, .. } = layer;
        let isa = workspace.pool.isa;
        let rows = states.len() / self.width;
        self.states_to_input(workspace, intermediate, states);
        let activations = grow_to(&mut workspace.activations, rows * output.input_row_length());
        let product = self.product(intermediate, &workspace.input, output);
        // A task's outputs are exactly one block of the next product's input.
        workspace.pool.multiply(
            product,
            activations,
            output.kernel.block_length(),
            |outputs, block| {
                kernels::activate(isa, self.spec.activation, output.kernel, outputs, block);
            },
        );
        let product = self.product(output, activations, next_matrix);
        workspace.pool.multiply(product, states, STRIP, add_to_state);
        self.layer_norm(workspace, &layer.output_norm, states);
    }

    fn layer_norm(&self, workspace: &mut Workspace, norm: &LayerNormWeights, states: &mut [f32]) {
        let isa = workspace.pool.isa;
        let epsilon = self.spec.layer_norm_eps;
        workspace.pool.for_each_row(states, self.width, |_, _, state| {
            kernels::layer_norm(isa, state, &norm.weight, &norm.bias, epsilon);
        });
    }

    /// Writes the states to the workspace as the input of `matrix`.
    fn states_to_input(&self, workspace: &mut Workspace, matrix: &PackedMatrix, states: &[f32]) {
        let width = self.width;
        let rows = states.len() / width;
        workspace.pool.prepare_input(matrix, rows, &mut workspace.input, |scratch, index| {
            scratch.row.copy_from_slice(&states[index * width..][..width]);
        });
    }

    fn product<'a>(
        &'a self,
        matrix: &'a PackedMatrix,
        input: &'a [f32],
        next_matrix: &'a PackedMatrix,
    ) -> Product<'a> {
        Product { arena: &self.weights.arena, matrix, input, next_matrix }
    }
}

fn add_to_state(outputs: &[f32], state: &mut [f32]) {
    kernels::add(state, outputs);
}
