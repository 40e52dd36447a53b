//! The forward pass of an encoder, and how it is shared among threads.
//!
//! The pass alternates between attention and a [`Stage`], in which each row is on its own. With
//! enough rows, each thread takes a block of them through all four products of a stage, and the
//! block stays in its cache. With few rows, the threads share each product, so that the weights are
//! read only once.

use despina_engine::{EmbeddingIds, EncoderOutput, EncoderTokens, catch_panic};
use despina_models::{
    Quantization,
    encoder::{EncoderCheckpoint, EncoderSpec},
    files::{BLOCK, WeightFormat},
};
use despina_tensor::Result;

use super::{
    attention::HeadAttention,
    stage::{RowBlock, Stage, Workspace},
    weights::PackedEncoder,
};
use crate::{kernels::matmul::MatmulKernel, memory::grow_to, simd::Isa};

/// A block with fewer rows than this does too little with each weight that it reads.
const MIN_BLOCK_ROWS: usize = 24;
/// A block with more rows than this does not stay in the cache.
const MAX_BLOCK_ROWS: usize = 96;

/// An encoder that is loaded on the CPU.
pub struct CpuEncoder {
    spec: EncoderSpec,
    weights: PackedEncoder,
    /// The workspace whose pool has all of the threads.
    shared: Workspace,
    /// A workspace for each thread, whose pool is that thread alone.
    per_thread: Vec<Workspace>,
    /// Each row's state. A row is `width` long, and its padding stays zero.
    states: Vec<f32>,
    width: usize,
    /// Each row's queries, keys and values, each `width` long.
    qkv: Vec<f32>,
    /// The results of attention, by head and then by row.
    attended: Vec<f32>,
}

impl CpuEncoder {
    /// Starts the threads and loads the weights. `quantization` applies to the layers' matrices.
    pub fn load(
        checkpoint: EncoderCheckpoint,
        isa: Isa,
        threads: usize,
        quantization: Option<Quantization>,
    ) -> Result<Self> {
        let mut shared = Workspace::start(isa, threads)?;
        let weights = PackedEncoder::load(&checkpoint, quantization, &mut shared.pool.threads)?;
        let per_thread = (0..shared.pool.threads.count()).map(|_| Workspace::start(isa, 1));
        Ok(Self {
            width: checkpoint.spec.hidden_size.next_multiple_of(BLOCK),
            spec: checkpoint.spec,
            weights,
            per_thread: per_thread.collect::<Result<_>>()?,
            shared,
            states: Vec::new(),
            qkv: Vec::new(),
            attended: Vec::new(),
        })
    }

    /// Returns a hash of all that decides the states of an encoder that is loaded with these
    /// arguments. It reads every weight.
    pub fn fingerprint(
        checkpoint: &EncoderCheckpoint,
        quantization: Option<Quantization>,
    ) -> Result<[u8; 32]> {
        let numerics_id = MatmulKernel::for_floats(quantization).numerics_id();
        let settings = (&checkpoint.spec, numerics_id, quantization.map(Quantization::name));
        checkpoint.tensors.digest(&settings)
    }

    pub fn weight_bytes(&self) -> usize {
        self.weights.arena.byte_size() + self.weights.word_embeddings.byte_size()
    }

    /// Returns the format that most of the loaded matrices have.
    pub fn weight_format(&self) -> WeightFormat {
        self.weights.arena.main_format
    }

    /// Returns the wanted last states of each text in turn, one for each token.
    pub fn run(
        &mut self,
        texts: &[EncoderTokens<'_>],
        output: EncoderOutput,
    ) -> Result<impl Iterator<Item = &[f32]>> {
        let rows = catch_panic(|| self.compute(texts, output))?;
        let hidden_size = self.spec.hidden_size;
        Ok(self.states.chunks(self.width).take(rows).map(move |row| &row[..hidden_size]))
    }

    /// Returns the number of rows that it leaves in `states`.
    fn compute(&mut self, texts: &[EncoderTokens<'_>], output: EncoderOutput) -> usize {
        let ids: Vec<_> = texts.iter().flat_map(|text| text.embedding_ids(&self.spec)).collect();
        let mut rows = ids.len();
        self.run_stage(&ids, rows, None);
        for layer in 0..self.spec.num_hidden_layers {
            let is_last = layer + 1 == self.spec.num_hidden_layers;
            let wanted = if is_last { output } else { EncoderOutput::EveryToken };
            self.attend(texts, rows, wanted);
            if wanted == EncoderOutput::FirstToken {
                self.keep_first_tokens(texts);
                rows = texts.len();
            }
            self.run_stage(&ids, rows, Some(layer));
        }
        rows
    }

    fn keep_first_tokens(&mut self, texts: &[EncoderTokens<'_>]) {
        let width = self.width;
        let mut from = 0;
        for (to, text) in texts.iter().enumerate() {
            self.states.copy_within(from * width..(from + 1) * width, to * width);
            from += text.tokens.len();
        }
    }

    /// Computes attention for the `wanted` tokens. Each head of each text is one task.
    fn attend(&mut self, texts: &[EncoderTokens<'_>], rows: usize, wanted: EncoderOutput) {
        const HAS_ROOM: &str = "the buffers have every row";
        let isa = self.shared.pool.isa;
        let width = self.width;
        let head_dim = self.spec.head_dim();
        let mut remaining_results = grow_to(&mut self.attended, rows * self.spec.hidden_size);
        let mut tasks = Vec::new();
        for head in 0..self.spec.num_attention_heads {
            let distance_biases =
                self.weights.distance_biases.as_ref().map(|heads| &heads[head][..]);
            let mut remaining_qkv = &self.qkv[..];
            for text in texts {
                let tokens = text.tokens.len();
                let queries = if wanted == EncoderOutput::FirstToken { 1 } else { tokens };
                let qkv = remaining_qkv.split_off(..tokens * 3 * width).expect(HAS_ROOM);
                let results =
                    remaining_results.split_off_mut(..queries * head_dim).expect(HAS_ROOM);
                let attention = HeadAttention {
                    qkv,
                    width,
                    head_start: head * head_dim,
                    head_dim,
                    distance_biases,
                };
                tasks.push((attention, results));
            }
        }
        let threads = &mut self.shared.pool.threads;
        threads.for_each_chunk(&mut self.per_thread, &mut tasks, 1, |workspace, _, task| {
            let (attention, results) = &mut task[0];
            attention.attend(isa, &mut workspace.attention, results);
        });
    }

    /// Runs one stage on the first `rows` rows, in blocks of nearly equal height.
    fn run_stage(&mut self, ids: &[EmbeddingIds], rows: usize, layer: Option<usize>) {
        let width = self.width;
        let Self { spec, weights, shared, per_thread, states, qkv, attended, .. } = self;
        let attended = grow_to(attended, rows * spec.hidden_size);
        let stage = Stage { spec, weights, width, ids, attended, layer };

        let threads = per_thread.len();
        let has_blocks_for_each_thread = rows >= threads * MIN_BLOCK_ROWS;
        let mut block_count = rows.div_ceil(MAX_BLOCK_ROWS);
        if has_blocks_for_each_thread {
            block_count = block_count.next_multiple_of(threads);
        }
        let height = rows.div_ceil(block_count.max(1)).max(1);
        let states = grow_to(states, rows * width).chunks_mut(height * width);
        let qkv = grow_to(qkv, rows * 3 * width).chunks_mut(height * 3 * width);
        let new_block =
            |(index, (states, qkv))| RowBlock { first_row: index * height, states, qkv };
        let mut blocks: Vec<_> = states.zip(qkv).enumerate().map(new_block).collect();

        if has_blocks_for_each_thread {
            shared.pool.threads.for_each_chunk(
                per_thread,
                &mut blocks,
                1,
                |workspace, _, block| {
                    stage.run(workspace, &mut block[0]);
                },
            );
        } else {
            for block in &mut blocks {
                stage.run(shared, block);
            }
        }
    }
}
