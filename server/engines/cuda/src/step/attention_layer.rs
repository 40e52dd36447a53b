//! The shape of one attention layer, and how its keys and values lie in a page.

use despina_engine::{KvFormat, KvShape, LINE_BYTES, PAGE_TOKENS, Place};
use despina_models::spec::AttentionHeads;
use half::f16;

use super::{AttentionClass, AttentionWork, StepData};
use crate::{
    kernels::{
        KvLayer, NONE,
        attention::{self, AttentionArgs},
        heads::PrepareHeadsArgs,
        matmul::Input,
    },
    memory::Address,
};

#[derive(Clone, Copy)]
pub struct AttentionLayer {
    /// The heads, whose size is that of a query and of a key.
    pub heads: AttentionHeads,
    pub value_dim: usize,
    /// Whether the layer stores only latents, which are both its keys and its values.
    is_latent: bool,
    is_int8: bool,
    window: Option<usize>,
    pub group: usize,
    /// The number of pages in a block of the layer's group.
    pub block_pages: usize,
    pub place: Place,
}

impl AttentionLayer {
    /// Describes a layer that has each page to itself, until it is given another place.
    pub fn new(shape: KvShape, format: KvFormat, window: Option<usize>) -> Self {
        let (heads, value_dim) = match shape {
            KvShape::Heads(heads) => (heads, heads.head_dim),
            KvShape::Latent { query_heads, latent_size, rope_size } => {
                let head_dim = latent_size + rope_size;
                (AttentionHeads { query_heads, kv_heads: 1, head_dim }, latent_size)
            }
        };
        let is_latent = matches!(shape, KvShape::Latent { .. });
        let mut layer = Self {
            heads,
            value_dim,
            is_latent,
            is_int8: format == KvFormat::Int8 && !is_latent,
            window,
            group: 0,
            block_pages: 1,
            place: Place::default(),
        };
        layer.place.page_lines = layer.lines();
        layer
    }

    /// Returns the number of elements that a query, a key or a value takes in memory.
    pub fn pitch(&self) -> usize {
        self.heads.head_dim.next_multiple_of(8)
    }

    /// Returns the length of the layer's part of a page.
    pub fn lines(&self) -> usize {
        (self.heads.kv_heads * self.head_bytes()).div_ceil(LINE_BYTES)
    }

    fn head_bytes(&self) -> usize {
        let vectors = if self.is_latent { PAGE_TOKENS } else { 2 * PAGE_TOKENS };
        let vector_bytes = if self.is_int8 {
            self.pitch() + size_of::<f32>()
        } else {
            self.pitch() * size_of::<f16>()
        };
        vectors * vector_bytes
    }

    pub fn class(&self) -> AttentionClass {
        AttentionClass {
            group: self.group,
            group_size: self.heads.group_size(),
            window: self.window.unwrap_or(usize::MAX),
            blocks_per_task: attention::blocks_per_task(self.heads.kv_heads, self.value_dim),
            partial_length: attention::partial_length(self.heads.kv_heads, self.value_dim),
        }
    }

    /// Describes the layer to the kernels, given where KV memory and the step's tables are.
    pub fn in_memory(&self, memory: Address, tables: Address) -> KvLayer {
        KvLayer {
            memory: memory.at::<u8>(self.place.first_line * LINE_BYTES),
            tables,
            page_bytes: (self.place.page_lines * LINE_BYTES) as u64,
            group: self.group as u32,
            block_pages: self.block_pages as u32,
            page: self.place.page as u32,
            head_bytes: self.head_bytes() as u32,
            pitch: self.pitch() as u32,
            first_value: if self.is_latent { 0 } else { PAGE_TOKENS as u32 },
            is_int8: self.is_int8.into(),
            padding: 0,
        }
    }

    /// Returns arguments in which the fields that follow from the layer's shape are set.
    pub fn prepare_heads_args(&self, layer: KvLayer) -> PrepareHeadsArgs {
        let AttentionHeads { query_heads, kv_heads, head_dim } = self.heads;
        // As on a CPU, the order is the largest power of two that divides the head, from 16 up.
        let order =
            Some(1 << head_dim.trailing_zeros()).filter(|&order| self.is_int8 && order >= 16);
        PrepareHeadsArgs {
            layer,
            query_heads: query_heads as u32,
            kv_heads: kv_heads as u32,
            head_dim: head_dim as u32,
            hadamard_order: order.unwrap_or(1),
            ..PrepareHeadsArgs::default()
        }
    }

    /// Returns arguments in which the work and the fields that follow from the layer's shape are set.
    /// The output of latent attention has a row for each head, and other outputs one for all heads.
    pub fn attention_args(
        &self,
        layer: KvLayer,
        data: &StepData,
        work: AttentionWork,
    ) -> AttentionArgs {
        let head_stride =
            if self.is_latent { Input::stride_for(self.value_dim) } else { self.value_dim };
        let heads = self.heads.query_heads;
        let stride = Input::stride_for(heads * head_stride);
        AttentionArgs {
            layer,
            tasks: data.address(work.tasks),
            split_queries: data.address(work.split_queries),
            kv_heads: self.heads.kv_heads as u32,
            group_size: self.heads.group_size() as u32,
            value_dim: self.value_dim as u32,
            window: self.window.map_or(NONE, |window| window as u32),
            output_stride: stride as u32,
            output_head_stride: head_stride as u32,
            output_padding: (stride - (heads - 1) * head_stride - self.value_dim) as u32,
            first_padded_head: if self.is_latent { 0 } else { heads as u32 - 1 },
            ..AttentionArgs::default()
        }
    }
}
