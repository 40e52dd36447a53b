//! Records the launches of an encoder's forward pass.

use std::mem::offset_of;

use despina_engine::{EncoderOutput, EncoderTokens, LINE_BYTES, PAGE_TOKENS};
use despina_models::encoder::EncoderSpec;
use half::f16;

use super::{
    Model,
    weights::{LayerNorm, LayerPlaces},
};
use crate::{
    driver::Launch,
    kernels::{
        Recorder, Row, Rows,
        attention::AttentionArgs,
        heads::{Heads, PrepareHeadsArgs},
        matmul::{Epilogue, Input, ProductRows},
        rows::{CopyRowsArgs, LayerNormArgs, PrepareArgs},
    },
    memory::{Address, Partition},
    step::{AttentionLayer, AttentionWork, Run, Section, StepData, partials_length},
    weights::STRIP_OUTPUTS,
};

/// The buffers of a pass.
pub struct Buffers {
    states: Rows,
    projected: Rows,
    prepared: Input,
    activated: Input,
    queries: Address,
    /// The keys and values of the current layer, in pages as a decoder's attention takes them.
    pages: Address,
    partials: Address,
}

/// The lists that describe some texts to the kernels.
pub struct TextLists {
    rows: Section,
    /// The rows whose last states are wanted.
    pub wanted: Section,
    attention: AttentionWork,
    tables: Section,
}

struct Pass<'a> {
    model: &'a Model,
    lists: &'a TextLists,
    data: &'a StepData,
    recorder: Recorder<'a>,
}

impl Buffers {
    /// `slots` is a whole number of pages, and each text takes whole pages.
    pub fn new(
        spec: &EncoderSpec,
        layer: &AttentionLayer,
        slots: usize,
        partition: &mut Partition,
    ) -> Self {
        let hidden = spec.hidden_size.next_multiple_of(STRIP_OUTPUTS);
        let mut input = |size: usize| Input {
            values: partition.take::<f16>(slots * Input::stride_for(size)),
            scales: partition.take::<f32>(slots),
        };
        Self {
            prepared: input(spec.hidden_size),
            activated: input(spec.intermediate_size),
            states: Rows::new(partition.take::<f32>(slots * hidden), hidden),
            projected: Rows::new(partition.take::<f32>(slots * 3 * hidden), 3 * hidden),
            queries: partition.take::<f16>(slots * layer.heads.query_heads * layer.pitch()),
            pages: partition.take::<u8>(slots / PAGE_TOKENS * layer.lines() * LINE_BYTES),
            partials: partition.take::<f32>(partials_length(&[layer.class()])),
        }
    }

    /// Returns where a pass leaves the wanted states, one after another.
    pub fn results(&self) -> Address {
        self.projected.values
    }
}

impl TextLists {
    /// Replaces `data` with the lists for these texts.
    pub fn describe(
        model: &Model,
        texts: &[EncoderTokens<'_>],
        output: EncoderOutput,
        data: &mut StepData,
    ) -> Self {
        let mut rows = Vec::new();
        let mut runs = Vec::new();
        let mut tables = Vec::new();
        let mut used_pages = 0;
        for text in texts {
            let length = text.tokens.len();
            let groups = tables.len();
            let pages = length.div_ceil(PAGE_TOKENS) as u32;
            tables.push(groups as u32 + 1);
            tables.extend(used_pages..used_pages + pages);
            used_pages += pages;
            let first_row = rows.len();
            runs.push(Run {
                first_row,
                rows: length,
                first_slot: 0,
                groups,
                is_bidirectional: true,
            });
            rows.extend(text.embedding_ids(&model.spec).enumerate().map(|(slot, ids)| Row {
                token: ids.word as u32,
                position: ids.position as u32,
                token_type: ids.token_type as u32,
                slot: slot as u32,
                origin: (first_row + slot) as u32,
                groups: groups as u32,
                uses_long_rope: 0,
            }));
        }
        data.clear();
        let all = data.push(&rows);
        rows.retain(|row| row.slot == 0);
        Self {
            rows: all,
            wanted: if output == EncoderOutput::FirstToken { data.push(&rows) } else { all },
            attention: model.layer.class().plan(
                &runs,
                &tables,
                model.kernels.gpu.multiprocessors,
                data,
            ),
            tables: data.push(&tables),
        }
    }

    pub fn record(&self, model: &Model, data: &StepData) -> Vec<Launch> {
        let mut pass = Pass { model, lists: self, data, recorder: model.kernels.recorder() };
        pass.embed();
        for layer in &model.places.layers {
            pass.attend(layer);
            pass.feed_forward(layer);
        }
        let size = model.spec.hidden_size;
        let args = CopyRowsArgs {
            target: Rows::new(model.buffers.results(), size),
            source: model.buffers.states,
            rows: data.address(self.wanted),
            size: size as u32,
            scale: 1.0,
        };
        pass.recorder.copy_rows(self.wanted.count, args);
        pass.recorder.launches
    }
}

impl Pass<'_> {
    fn embed(&mut self) {
        let Model { places, weights, buffers, .. } = self.model;
        let tables = [
            (Some(places.word_embeddings), offset_of!(Row, token)),
            (places.token_type_embeddings, offset_of!(Row, token_type)),
            (Some(places.position_embeddings), offset_of!(Row, position)),
        ];
        for (number, (table, field)) in tables.into_iter().enumerate() {
            if let Some(table) = table {
                let ids = self.data.address(self.lists.rows).at::<u8>(field);
                let rows = self.lists.rows.count;
                self.recorder.look_up(
                    &weights.matrices[table],
                    ids,
                    rows,
                    buffers.states,
                    1.0,
                    number > 0,
                );
            }
        }
        self.normalize(places.embedding_norm);
    }

    fn attend(&mut self, places: &LayerPlaces) {
        let Model { spec, layer, buffers, weights, .. } = self.model;
        let TextLists { rows, attention: work, tables, .. } = *self.lists;
        self.multiply_states(places.qkv, Epilogue::store(buffers.projected));

        let in_memory = layer.in_memory(buffers.pages, self.data.address(tables));
        let parts = &weights.matrices[places.qkv].parts;
        let heads = |part: usize| Heads {
            projected: buffers.projected.starting_at(parts[part].start),
            ..Heads::default()
        };
        let args = PrepareHeadsArgs {
            rows: self.data.address(rows),
            heads: [0, 1, 2].map(heads),
            queries: buffers.queries,
            query_scale: layer.heads.default_scale(),
            ..layer.prepare_heads_args(in_memory)
        };
        self.recorder.prepare_heads(rows.count, args);
        let args = AttentionArgs {
            queries: buffers.queries,
            partials: buffers.partials,
            output: buffers.prepared.values,
            distance_biases: self.model.places.distance_biases,
            max_distance: spec.max_context as u32 - 1,
            ..layer.attention_args(in_memory, self.data, work)
        };
        self.recorder.attend(work.tasks.count, work.split_queries.count, args);
        let attended = Input { values: args.output, scales: Address::NULL };
        self.add_to_states(places.attention_output, attended, places.attention_norm);
    }

    fn feed_forward(&mut self, places: &LayerPlaces) {
        let target = self.model.buffers.activated;
        let activation = self.model.spec.activation.into();
        self.multiply_states(places.intermediate, Epilogue::Activate { target, activation });
        self.add_to_states(places.output, target, places.output_norm);
    }

    fn multiply_states(&mut self, matrix: usize, then: Epilogue) {
        let Buffers { states, prepared, .. } = self.model.buffers;
        let args = PrepareArgs::new(states, self.model.spec.hidden_size, prepared);
        self.recorder.prepare(self.lists.rows.count, args);
        self.multiply(matrix, prepared, then);
    }

    fn add_to_states(&mut self, matrix: usize, input: Input, norm: LayerNorm) {
        self.multiply(
            matrix,
            input,
            Epilogue::Add { target: self.model.buffers.states, scale: 1.0 },
        );
        self.normalize(norm);
    }

    fn multiply(&mut self, matrix: usize, input: Input, then: Epilogue) {
        let rows = ProductRows::Dense(self.lists.rows.count);
        self.recorder.matmul(&self.model.weights.matrices[matrix], input, rows, then);
    }

    fn normalize(&mut self, LayerNorm { norm, bias }: LayerNorm) {
        let args = LayerNormArgs { states: self.model.buffers.states, norm, bias };
        self.recorder.layer_norm(self.lists.rows.count, args);
    }
}
