//! Runs BERT and its relatives, on the decoder's kernels. Every token of a text sees every other, and
//! nothing is kept between steps. A text's states do not depend on the other texts, bit for bit.

mod pass;
mod weights;

use bytemuck::cast_slice;
use despina_engine::{EncoderOutput, EncoderTokens, KvFormat, KvShape, PAGE_TOKENS};
use despina_models::{
    Quantization,
    encoder::{EncoderCheckpoint, EncoderSpec},
    files::WeightFormat,
    spec::AttentionHeads,
};
use despina_tensor::{DeviceMemory, Error, Result};

use self::{
    pass::{Buffers, TextLists},
    weights::EncoderPlaces,
};
use crate::{
    driver::{Gpu, PinnedBuffer, Stream},
    kernels::{self, Kernels, heads::MAX_HEAD_DIM, within_limit},
    memory::{Footprint, Partition},
    step::{AttentionLayer, StepData},
    weights::{LoadedWeights, WeightPlan, start_threads},
};

/// An encoder that is loaded on a GPU.
pub struct CudaEncoder {
    /// It is dropped first, which waits for any work that still uses the other fields' memory.
    stream: Stream,
    model: Model,
    data: StepData,
    /// The most tokens in one pass, with each text's rounded up to whole pages.
    slots: usize,
    pinned: PinnedBuffer,
    /// The wanted states of the last batch.
    states: Vec<f32>,
    failure: Option<Error>,
}

/// All that stays the same from pass to pass.
struct Model {
    spec: EncoderSpec,
    kernels: Kernels,
    weights: LoadedWeights,
    places: EncoderPlaces,
    layer: AttentionLayer,
    buffer_memory: DeviceMemory,
    buffers: Buffers,
}

impl CudaEncoder {
    /// Returns the memory that an encoder would take, or refuses one that this engine cannot run. It
    /// needs no GPU, and reads no matrix.
    pub fn footprint(
        checkpoint: &EncoderCheckpoint,
        quantization: Option<Quantization>,
        max_rows: usize,
    ) -> Result<Footprint> {
        let spec = &checkpoint.spec;
        let layer = attention_layer(spec)?;
        let (weight_bytes, _) = WeightPlan::measure(&checkpoint.tensors, |plan, partition| {
            EncoderPlaces::add(checkpoint, quantization, plan, partition)
        })?;
        let (buffer_bytes, _) = Partition::measure(|partition| {
            Buffers::new(spec, &layer, slots_for(spec, max_rows), partition)
        });
        Ok(Footprint { weight_bytes, buffer_bytes: buffer_bytes + StepData::INITIAL_BYTES })
    }

    /// Loads the weights with so many threads. `quantization` applies to the layers' matrices. A
    /// batch of more than `max_rows` tokens will be run in parts.
    pub fn load(
        gpu: &Gpu,
        checkpoint: &EncoderCheckpoint,
        threads: usize,
        quantization: Option<Quantization>,
        max_rows: usize,
    ) -> Result<Self> {
        let device = gpu.device();
        let spec = checkpoint.spec.clone();
        let layer = attention_layer(&spec)?;
        let slots = slots_for(&spec, max_rows);
        let kernels = Kernels::load(gpu)?;
        let (weights, places) = WeightPlan::load(
            gpu,
            &checkpoint.tensors,
            &start_threads(threads)?,
            |plan, partition| EncoderPlaces::add(checkpoint, quantization, plan, partition),
        )?;
        let (buffer_memory, buffers) =
            Partition::allocate(device, |partition| Buffers::new(&spec, &layer, slots, partition))?;
        Ok(Self {
            stream: Stream::new(device)?,
            data: StepData::new(device)?,
            slots,
            pinned: PinnedBuffer::new(device, slots * spec.hidden_size)?,
            model: Model { spec, kernels, weights, places, layer, buffer_memory, buffers },
            states: Vec::new(),
            failure: None,
        })
    }

    /// Returns a hash of all that decides the states of an encoder that is loaded with these
    /// arguments. It reads every weight.
    pub fn fingerprint(
        gpu: &Gpu,
        checkpoint: &EncoderCheckpoint,
        quantization: Option<Quantization>,
    ) -> Result<[u8; 32]> {
        checkpoint.tensors.digest(&(&checkpoint.spec, kernels::numerics_id(gpu, quantization)))
    }

    pub fn weight_bytes(&self) -> usize {
        self.model.weights.memory.byte_size()
    }

    /// Returns the format that most of the loaded weights came from.
    pub fn weight_format(&self) -> WeightFormat {
        self.model.weights.main_format
    }

    /// Returns why every further run will fail, once the GPU has failed for good.
    pub fn failure(&self) -> Option<&Error> {
        self.failure.as_ref()
    }

    /// Returns the wanted last states of each text in turn, one for each token.
    pub fn run(
        &mut self,
        mut texts: &[EncoderTokens<'_>],
        output: EncoderOutput,
    ) -> Result<impl Iterator<Item = &[f32]>> {
        if let Some(failure) = &self.failure {
            return Err(failure.clone());
        }
        // A kernel that left its buffer would spoil the GPU for the whole process.
        if !texts.iter().all(|text| self.can_take(text)) {
            return Err(Error::internal(
                "a text is empty or too long, or has a token that the model lacks",
            ));
        }
        self.states.clear();
        while !texts.is_empty() {
            let mut used_slots = 0;
            let fits = |text: &&EncoderTokens<'_>| {
                used_slots += text.tokens.len().next_multiple_of(PAGE_TOKENS);
                used_slots <= self.slots
            };
            let (part, rest) = texts.split_at(texts.iter().take_while(fits).count());
            texts = rest;
            let lists = TextLists::describe(&self.model, part, output, &mut self.data);
            self.data.reserve()?;
            self.compute(&lists).map_err(|error| {
                self.failure.insert(self.model.kernels.gpu.failed(error)).clone()
            })?;
        }
        Ok(self.states.chunks(self.model.spec.hidden_size))
    }

    fn can_take(&self, text: &EncoderTokens<'_>) -> bool {
        let spec = &self.model.spec;
        let token_types = spec.type_vocab_size.max(1);
        (1..=spec.max_context).contains(&text.tokens.len())
            && text
                .embedding_ids(spec)
                .all(|ids| ids.word < spec.vocab_size && ids.token_type < token_types)
    }

    /// Runs the pass that `self.data` describes, and keeps its states. Every error comes from the driver.
    fn compute(&mut self, lists: &TextLists) -> Result<()> {
        let Model { spec, buffers, buffer_memory, .. } = &self.model;
        self.data.upload(&mut self.stream)?;
        self.stream.launch(&lists.record(&self.model, &self.data))?;
        let range =
            buffers.results().range_in::<f32>(buffer_memory, lists.wanted.count * spec.hidden_size);
        let words = self.stream.download(buffer_memory, &[range], &mut self.pinned)?;
        self.states.extend_from_slice(cast_slice(words));
        Ok(())
    }
}

fn attention_layer(spec: &EncoderSpec) -> Result<AttentionLayer> {
    within_limit("an attention head", spec.head_dim(), MAX_HEAD_DIM)?;
    within_limit("a layer's set of heads", spec.num_attention_heads, u16::MAX.into())?;
    let count = spec.num_attention_heads;
    let heads = AttentionHeads { query_heads: count, kv_heads: count, head_dim: spec.head_dim() };
    Ok(AttentionLayer::new(KvShape::Heads(heads), KvFormat::F16, None))
}

/// Returns the number of slots in the buffers, which hold at least the longest text.
fn slots_for(spec: &EncoderSpec, max_rows: usize) -> usize {
    max_rows.max(spec.max_context).next_multiple_of(PAGE_TOKENS)
}
