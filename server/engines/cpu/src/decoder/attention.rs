//! The ops of attention that has a key and a value for each KV head.

use despina_engine::{
    KvFormat, PAGE_TOKENS, Row,
    program::{Attend, KvLayerId, NormedHeads, Part, PrepareQk},
};

use super::{buffers::Buffers, pass::Pass, spans::LayerAttention};
use crate::{
    kernels::{self, kv_page},
    simd::CacheLine,
};

impl Pass<'_> {
    pub(super) fn prepare_qk(&mut self, op: PrepareQk) {
        let isa = self.pool.isa;
        let layer = &self.kv_plan.layers[op.layer.0];
        let head_dim = layer.heads.head_dim;
        let Buffers { projected, angles, .. } = &mut *self.buffers;
        let columns = |heads: NormedHeads| (projected.parts[heads.part.0].clone(), heads.norm);
        let queries = columns(op.queries);
        let keys_and_values = op.keys_and_values.map(|both| both.map(columns));
        let normalize = |heads: &mut [f32], norm: Option<_>| {
            for head in heads.chunks_exact_mut(head_dim) {
                self.weights.normalize(isa, norm, head);
            }
        };
        let width = projected.width();
        self.pool.for_each_row(projected.rows_mut(self.rows.len()), width, |_, index, row| {
            // A layer without RoPE has no angles, so its heads are only scaled.
            let angles = op.rope.map_or(&[][..], |rope| angles[rope.0].row(index));
            let prepare = |heads: &mut [f32], norm, scale| {
                normalize(heads, norm);
                kernels::rope(isa, heads, head_dim, angles, scale);
                if layer.format == KvFormat::Int8 {
                    kv_page::hadamard(isa, heads, head_dim);
                }
            };
            let by_position =
                op.position_scale.map_or(1.0, |rule| rule.at(self.rows[index].position));
            prepare(&mut row[queries.0.clone()], queries.1, op.query_scale * by_position);
            if let Some([(keys, k_norm), (values, v_norm)]) = keys_and_values.clone() {
                prepare(&mut row[keys], k_norm, 1.0);
                normalize(&mut row[values], v_norm);
            }
        });
    }

    /// Each KV head is one task.
    pub(super) fn store_kv(&mut self, layer: KvLayerId, keys_and_values: [Part; 2]) {
        let isa = self.pool.isa;
        let layer = &self.kv_plan.layers[layer.0];
        let head_dim = layer.heads.head_dim;
        let projected = &self.buffers.projected;
        let memory = self.kv_memory.lines_mut();
        let page_of = |row: &Row<'_>| layer.page(row.sequence, row.slot / PAGE_TOKENS);
        let store_head = |kv_head: usize, index: usize, page: &mut [CacheLine]| {
            let key_and_value = keys_and_values
                .map(|part| &projected.part(index, part)[kv_head * head_dim..][..head_dim]);
            kv_page::store(
                isa,
                layer.format,
                page,
                self.rows[index].slot % PAGE_TOKENS,
                key_and_value,
            );
        };
        if let [row] = &self.rows[..] {
            // One row is too little work to be worth a phase.
            for kv_head in 0..layer.heads.kv_heads {
                store_head(kv_head, 0, &mut memory[layer.head_in_page(page_of(row), kv_head)]);
            }
            return;
        }
        self.pool.threads.for_each_column_block(
            &mut self.pool.scratch,
            memory,
            layer.place.page_lines,
            layer.place.in_page(0),
            layer.head_lines,
            |_, kv_head, mut pages| {
                for (index, row) in self.rows.iter().enumerate() {
                    store_head(kv_head, index, pages.row(page_of(row) as usize));
                }
            },
        );
    }

    /// Attention takes two phases. The first computes partial results, and the second merges each
    /// row's while it writes the input of the output projection.
    pub(super) fn attend(&mut self, op: Attend) {
        let isa = self.pool.isa;
        let Buffers { prepared, projected, attention_partials: partials, .. } = &mut *self.buffers;
        let layer = &self.kv_plan.layers[op.layer.0];
        let attention = LayerAttention {
            isa,
            layer,
            memory: self.kv_memory.lines(),
            rows: &self.rows,
            queries: projected,
            first_query: projected.parts[op.queries.0].start,
            score_cap: op.score_cap,
            sinks: op.sinks.map(|sinks| self.weights.parameter(sinks)),
        };
        let split = attention.compute_partials(self.pool, partials);
        let matrix = self.weights.matrix(op.feeds);
        self.pool.prepare_input(matrix, self.rows.len(), prepared, |scratch, index| {
            let outputs =
                scratch.row.chunks_exact_mut(layer.value_dim).take(layer.heads.query_heads);
            for (head, output) in outputs.enumerate() {
                attention.finish_head(split, partials, index, head, &mut scratch.partials, output);
            }
            if let Some(gate) = op.gate {
                kernels::scale_by_sigmoid(
                    isa,
                    &mut scratch.row,
                    projected.padded_part(index, gate),
                );
            }
        });
    }
}
