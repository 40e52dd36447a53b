//! The ops of latent attention, which is attention with one KV head in the latent's space.

use despina_engine::{
    PAGE_TOKENS,
    program::{AttendLatent, StoreLatent},
};

use super::{
    buffers::Buffers,
    pass::{Pass, store},
    spans::LayerAttention,
};
use crate::{
    compute_pool::{Bands, Product},
    kernels::{self, kv_page},
    packing::STRIP,
};

impl Pass<'_> {
    pub(super) fn store_latent(&mut self, op: StoreLatent) {
        let isa = self.pool.isa;
        let layer = &self.kv_plan.layers[op.layer.0];
        let Buffers { projected, angles, latents, .. } = &mut *self.buffers;
        let width = layer.heads.head_dim;
        self.pool.for_each_row(latents.reshape(self.rows.len(), width), width, |_, index, key| {
            let (latent, rotated) = key.split_at_mut(layer.value_dim);
            latent.copy_from_slice(projected.part(index, op.latent));
            self.weights.normalize(isa, op.norm, latent);
            rotated.copy_from_slice(projected.part(index, op.key));
            kernels::rope(isa, rotated, rotated.len(), angles[op.rope.0].row(index), 1.0);
        });
        let memory = self.kv_memory.lines_mut();
        for (index, row) in self.rows.iter().enumerate() {
            let page = layer.place.in_page(layer.page(row.sequence, row.slot / PAGE_TOKENS));
            kv_page::store_latent(
                isa,
                &mut memory[page],
                row.slot % PAGE_TOKENS,
                latents.row(index),
            );
        }
    }

    /// In the products with a matrix for each head, the rows are those of one head after another.
    pub(super) fn attend_latent(&mut self, op: AttendLatent) {
        let isa = self.pool.isa;
        let layer = &self.kv_plan.layers[op.layer.0];
        let Buffers {
            prepared, projected, angles, latents, stack_outputs, attention_partials, ..
        } = &mut *self.buffers;
        let arena = &self.weights.arena;
        let [k_up, v_up, o_proj] = [op.k_up, op.v_up, op.feeds].map(|id| self.weights.matrix(id));
        let rows = self.rows.len();
        let heads = layer.heads.query_heads;
        let head_rows: Vec<_> = (0..heads).map(|head| head * rows..(head + 1) * rows).collect();
        let bands = Bands { rows: &head_rows, matrices: &Vec::from_iter(0..heads) };

        self.pool.prepare_input(k_up, heads * rows, prepared, |scratch, index| {
            let query =
                head_of(projected.part(index % rows, op.unrotated_queries), index / rows, heads);
            scratch.row[..query.len()].copy_from_slice(query);
        });
        let product = Product { arena, matrix: k_up, input: prepared, next_matrix: v_up };
        let outputs = stack_outputs.reshape(heads * rows, k_up.output_row_length());
        self.pool.multiply_stack(product, bands, outputs, STRIP, store);

        let width = layer.heads.query_size();
        self.pool.for_each_row(latents.reshape(rows, width), width, |_, index, queries| {
            for (head, query) in queries.chunks_exact_mut(layer.heads.head_dim).enumerate() {
                let (latent, rotated) = query.split_at_mut(layer.value_dim);
                kernels::copy_scaled(
                    latent,
                    stack_outputs.row(head * rows + index),
                    op.query_scale,
                );
                rotated.copy_from_slice(head_of(
                    projected.part(index, op.rotated_queries),
                    head,
                    heads,
                ));
                kernels::rope(
                    isa,
                    rotated,
                    rotated.len(),
                    angles[op.rope.0].row(index),
                    op.query_scale,
                );
            }
        });
        let attention = LayerAttention {
            isa,
            layer,
            memory: self.kv_memory.lines(),
            rows: &self.rows,
            queries: latents,
            first_query: 0,
            score_cap: None,
            sinks: None,
        };
        let split = attention.compute_partials(self.pool, attention_partials);

        self.pool.prepare_input(v_up, heads * rows, prepared, |scratch, index| {
            let output = &mut scratch.row[..layer.value_dim];
            let total = &mut scratch.partials;
            attention.finish_head(
                split,
                attention_partials,
                index % rows,
                index / rows,
                total,
                output,
            );
        });
        let product = Product { arena, matrix: v_up, input: prepared, next_matrix: o_proj };
        let outputs = stack_outputs.reshape(heads * rows, v_up.output_row_length());
        self.pool.multiply_stack(product, bands, outputs, STRIP, store);

        let size = v_up.parts[0].len();
        self.pool.prepare_input(o_proj, rows, prepared, |scratch, index| {
            for (head, value) in scratch.row.chunks_exact_mut(size).take(heads).enumerate() {
                value.copy_from_slice(&stack_outputs.row(head * rows + index)[..size]);
            }
        });
    }
}

/// Returns head number `head` of `values`, which holds `heads` of them.
fn head_of(values: &[f32], head: usize, heads: usize) -> &[f32] {
    let size = values.len() / heads;
    &values[head * size..][..size]
}
