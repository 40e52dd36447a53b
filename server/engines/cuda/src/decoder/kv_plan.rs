//! Says how large each piece of KV memory is on a GPU, and where it lies in its page.

use despina_engine::{KvGeometry, KvLayout, LINE_BYTES, PagePlan, Place, StatePiece, StateShape};

use crate::{
    kernels::recurrent::{self, CONV_PIECE_CHANNELS},
    step::{AttentionClass, AttentionLayer},
    weights::STRIP_OUTPUTS,
};

/// Where everything lies in KV memory.
pub struct KvPlan {
    pub geometry: KvGeometry,
    /// The layout's layers, under the same indices.
    pub layers: Vec<AttentionLayer>,
    /// The distinct classes of those layers.
    pub classes: Vec<AttentionClass>,
    /// The pieces of each of the layout's states, under the same indices.
    pub states: Vec<Vec<recurrent::StatePiece>>,
}

impl KvPlan {
    pub fn new(layout: &KvLayout) -> Self {
        let mut layers: Vec<_> = (layout.layers.iter())
            .map(|layer| AttentionLayer::new(layer.shape, layout.format, layer.window))
            .collect();
        let layer_lines: Vec<_> = layers.iter().map(AttentionLayer::lines).collect();
        let state_lines: Vec<_> = layout.states.iter().map(state_piece_lines).collect();
        let plan = PagePlan::new(layout, &layer_lines, &state_lines);
        let mut classes = Vec::new();
        for (layer, (group, place)) in layers.iter_mut().zip(plan.layers) {
            layer.group = group;
            layer.block_pages = plan.geometry.groups[group].block_pages;
            layer.place = place;
            if !classes.contains(&layer.class()) {
                classes.push(layer.class());
            }
        }
        let states =
            plan.states.iter().map(|pieces| pieces.iter().map(for_kernels).collect()).collect();
        Self { geometry: plan.geometry, layers, classes, states }
    }

    /// Returns the index of a layer's class.
    pub fn class_of(&self, layer: &AttentionLayer) -> usize {
        self.classes
            .iter()
            .position(|class| *class == layer.class())
            .expect("each layer has a class")
    }
}

/// Returns the number of values in a row of a convolution, whose parts are padded to whole strips.
pub fn conv_width(channels: &[usize]) -> usize {
    channels.iter().map(|count| count.next_multiple_of(STRIP_OUTPUTS)).sum()
}

/// Returns the length of each piece of a state: as a sequence holds it, and in a checkpoint.
fn state_piece_lines(shape: &StateShape) -> Vec<[usize; 2]> {
    // Even a piece with nothing to keep has a place of its own.
    let lines = |byte_size: usize| byte_size.div_ceil(LINE_BYTES).max(1);
    match shape {
        StateShape::Conv { channels, taps } => {
            let width = conv_width(channels);
            let bytes = |first: usize| {
                CONV_PIECE_CHANNELS.min(width - first) * (taps - 1) * size_of::<f32>()
            };
            (0..width).step_by(CONV_PIECE_CHANNELS).map(|first| [lines(bytes(first)); 2]).collect()
        }
        StateShape::Delta(heads) => {
            let live = heads.key_dim * size_of::<f32>();
            let checkpoint = size_of::<f32>() + heads.key_dim * size_of::<i16>();
            let piece =
                [live, checkpoint].map(|column_bytes| lines(heads.value_dim * column_bytes));
            vec![piece; heads.value_heads]
        }
    }
}

fn for_kernels(piece: &StatePiece) -> recurrent::StatePiece {
    let convert = |place: Place| recurrent::Place {
        page: place.page as u32,
        offset: (place.first_line * LINE_BYTES) as u32,
    };
    recurrent::StatePiece { live: convert(piece.live), checkpoint: convert(piece.checkpoint) }
}
