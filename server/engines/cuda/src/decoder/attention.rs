//! The ops of attention, with a key and a value for each KV head or with one latent for all.

use despina_engine::program::{
    Attend, AttendLatent, KvLayerId, MatrixId, NormedHeads, PrepareQk, RopeId, StoreLatent,
};

use super::pass::Pass;
use crate::{
    kernels::{
        KvLayer, Rows,
        attention::AttentionArgs,
        heads::{Heads, JoinLatentArgs},
        matmul::{Epilogue, Input, ProductRows},
        rows::PrepareArgs,
    },
    memory::Address,
    step::AttentionLayer,
};

impl<'a> Pass<'a> {
    /// This also stores the keys and the values.
    pub(super) fn prepare_heads(&mut self, op: PrepareQk) {
        let (layer, in_memory) = self.layer(op.layer);
        let heads = |NormedHeads { part, norm }| Heads {
            projected: self.part(part),
            norm: self.model.constants.norm(norm),
        };
        let mut args = layer.prepare_heads_args(in_memory);
        args.rows = self.row_list();
        args.queries = self.model.buffers.queries;
        args.query_scale = op.query_scale;
        args.heads[0] = heads(op.queries);
        match op.keys_and_values {
            Some(both) => args.heads[1..].copy_from_slice(&both.map(heads)),
            None => args.kv_heads = 0,
        }
        if let Some(rope) = op.rope {
            (args.angles, args.pairs) = self.angles(rope);
        }
        if let Some(rule) = op.position_scale {
            args.position_beta = rule.beta;
            args.position_interval = rule.interval.try_into().unwrap_or(u32::MAX);
        }
        self.recorder.prepare_heads(self.rows(), args);
    }

    pub(super) fn attend(&mut self, op: Attend) {
        let options = AttentionArgs {
            sinks: self.model.constants.parameter(op.sinks),
            gates: self.part(op.gate),
            cap: op.score_cap.unwrap_or(0.0),
            ..self.attention_args(op.layer)
        };
        self.run_attention(op.layer, options);
    }

    pub(super) fn store_latent(&mut self, op: StoreLatent) {
        let args = JoinLatentArgs {
            latents: self.part(op.latent),
            norm: self.model.constants.norm(op.norm),
            unrotated: self.part(op.key),
            ..self.join_latent_args(op.layer, op.rope)
        };
        self.recorder.join_latent(self.rows(), 1, args);
    }

    /// In the products with a matrix for each head, the heads of a row are neighbours.
    pub(super) fn attend_latent(&mut self, op: AttendLatent) {
        let buffers = &self.model.buffers;
        let rows = self.rows();
        let heads = self.matrix(op.k_up).stacked;

        self.prepared = buffers.prepared;
        let args = PrepareArgs::new(
            self.part(op.unrotated_queries),
            self.matrix(op.k_up).inputs,
            self.prepared,
        );
        self.recorder.prepare_in_parts(rows, heads, args);
        let args = JoinLatentArgs {
            latents: self.multiply_heads(op.k_up),
            unrotated: self.part(op.rotated_queries),
            queries: buffers.queries,
            scale: op.query_scale,
            ..self.join_latent_args(op.layer, op.rope)
        };
        self.recorder.join_latent(rows, heads, args);
        self.run_attention(op.layer, self.attention_args(op.layer));

        let values = self.multiply_heads(op.v_up);
        let size = self.matrix(op.v_up).parts[0].len();
        let stride = values.stride as usize;
        self.prepared = buffers.prepared;
        let args = PrepareArgs {
            run: size as u32,
            gap: (stride - size) as u32,
            ..PrepareArgs::new(
                Rows::new(values.values, heads * stride),
                heads * size,
                self.prepared,
            )
        };
        self.recorder.prepare(rows, args);
    }

    /// Multiplies each head of the prepared input with its own matrix, and returns the outputs.
    fn multiply_heads(&mut self, stack: MatrixId) -> Rows {
        let stack = self.matrix(stack);
        let outputs = Rows::new(self.model.buffers.stack_outputs, stack.width());
        self.recorder.matmul(
            stack,
            self.prepared,
            ProductRows::Dense(self.rows()),
            Epilogue::store(outputs),
        );
        outputs
    }

    fn layer(&self, KvLayerId(id): KvLayerId) -> (&'a AttentionLayer, KvLayer) {
        let layer = &self.model.kv_plan.layers[id];
        (layer, layer.in_memory(self.kv_memory, self.data.address(self.shape.tables)))
    }

    /// Returns a RoPE's angles, and the number of pairs that it rotates.
    fn angles(&self, RopeId(id): RopeId) -> (Rows, u32) {
        (self.model.buffers.angles[id], self.model.program.ropes[id].frequencies.len() as u32)
    }

    fn join_latent_args(&self, id: KvLayerId, rope: RopeId) -> JoinLatentArgs {
        let (layer, in_memory) = self.layer(id);
        let (angles, pairs) = self.angles(rope);
        JoinLatentArgs {
            layer: in_memory,
            rows: self.row_list(),
            angles,
            latent_size: layer.value_dim as u32,
            rope_size: (layer.heads.head_dim - layer.value_dim) as u32,
            pairs,
            scale: 1.0,
            ..JoinLatentArgs::default()
        }
    }

    fn attention_args(&self, id: KvLayerId) -> AttentionArgs {
        let buffers = &self.model.buffers;
        let (layer, in_memory) = self.layer(id);
        let work = self.set.attention[self.model.kv_plan.class_of(layer)];
        AttentionArgs {
            queries: buffers.queries,
            partials: buffers.partials,
            output: buffers.prepared.values,
            ..layer.attention_args(in_memory, self.data, work)
        }
    }

    fn run_attention(&mut self, id: KvLayerId, args: AttentionArgs) {
        let work = self.set.attention[self.model.kv_plan.class_of(self.layer(id).0)];
        self.recorder.attend(work.tasks.count, work.split_queries.count, args);
        self.prepared = Input { values: args.output, scales: Address::NULL };
    }
}
