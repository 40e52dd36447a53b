//! Says how large each piece of KV memory is on a CPU, and finds it in its page.

use std::ops::Range;

use despina_engine::{
    KvFormat, KvGeometry, KvLayout, KvShape, PageId, PagePlan, PageTable, Place, StatePiece,
    StateShape,
};
use despina_models::spec::AttentionHeads;

use crate::{
    kernels::{delta_rule, kv_page},
    packing::STRIP,
    simd::LANES,
};

/// The most channels in one piece of a convolution's state.
pub const CONV_PIECE_CHANNELS: usize = 512;

/// Where everything lies in KV memory. All lengths in this file count cache lines.
pub struct KvPlan {
    pub geometry: KvGeometry,
    /// The layout's layers, under the same indices.
    pub layers: Vec<LayerPlace>,
    /// The pieces of each of the layout's states, under the same indices.
    pub states: Vec<Vec<StatePiece>>,
}

/// The shape of one attention layer, and where its keys and values are.
#[derive(Clone, Copy)]
pub struct LayerPlace {
    /// The heads, whose size is that of a query and of a key.
    pub heads: AttentionHeads,
    pub value_dim: usize,
    /// Whether the layer stores only latents, which are both its keys and its values.
    pub is_latent: bool,
    pub format: KvFormat,
    /// How many tokens a row attends to, itself included.
    pub window: usize,
    /// The length of one KV head's part of a page.
    pub head_lines: usize,
    pub place: Place,
    group: usize,
}

impl KvPlan {
    pub fn new(layout: &KvLayout) -> Self {
        let mut layers: Vec<_> = (layout.layers.iter())
            .map(|layer| LayerPlace::new(layer.shape, layout.format, layer.window))
            .collect();
        let layer_lines: Vec<_> =
            layers.iter().map(|layer| layer.heads.kv_heads * layer.head_lines).collect();
        let state_lines: Vec<_> = layout.states.iter().map(state_piece_lines).collect();
        let plan = PagePlan::new(layout, &layer_lines, &state_lines);
        for (layer, place) in layers.iter_mut().zip(plan.layers) {
            (layer.group, layer.place) = place;
        }
        Self { geometry: plan.geometry, layers, states: plan.states }
    }
}

impl LayerPlace {
    fn new(shape: KvShape, format: KvFormat, window: Option<usize>) -> Self {
        let (heads, value_dim, format, head_lines) = match shape {
            KvShape::Heads(heads) => {
                (heads, heads.head_dim, format, kv_page::lines(format, heads.head_dim))
            }
            KvShape::Latent { query_heads, latent_size, rope_size } => {
                let head_dim = latent_size + rope_size;
                let heads = AttentionHeads { query_heads, kv_heads: 1, head_dim };
                (heads, latent_size, KvFormat::F16, kv_page::latent_lines(head_dim))
            }
        };
        let is_latent = matches!(shape, KvShape::Latent { .. });
        let window = window.unwrap_or(usize::MAX);
        Self {
            heads,
            value_dim,
            is_latent,
            format,
            window,
            head_lines,
            place: Place::default(),
            group: 0,
        }
    }

    /// Returns the page that holds this layer's part of a sequence's block number `block`.
    #[inline]
    pub fn page(&self, sequence: &PageTable, block: usize) -> PageId {
        sequence.groups[self.group].page(block, self.place.page)
    }

    /// Returns the lines of all KV memory that hold one KV head's part of one page.
    #[inline]
    pub fn head_in_page(&self, page: PageId, kv_head: usize) -> Range<usize> {
        let start = self.place.in_page(page).start + kv_head * self.head_lines;
        start..start + self.head_lines
    }
}

/// Returns the number of values in a row of a convolution, whose parts are padded to whole strips.
pub fn conv_width(channels: &[usize]) -> usize {
    channels.iter().map(|count| count.next_multiple_of(STRIP)).sum()
}

/// Returns the length of each piece of a state: as a sequence holds it, and in a checkpoint.
fn state_piece_lines(shape: &StateShape) -> Vec<[usize; 2]> {
    match shape {
        StateShape::Conv { channels, taps } => {
            let width = conv_width(channels);
            let lines = |first: usize| CONV_PIECE_CHANNELS.min(width - first) / LANES * (taps - 1);
            // Even a piece with nothing to keep has a place of its own.
            (0..width).step_by(CONV_PIECE_CHANNELS).map(|first| [lines(first).max(1); 2]).collect()
        }
        StateShape::Delta(heads) => {
            let columns = heads.value_dim.div_ceil(LANES);
            let checkpoint_lines = delta_rule::checkpoint_lines(heads.key_dim, columns);
            vec![[heads.key_dim * columns, checkpoint_lines]; heads.value_heads]
        }
    }
}
