//! Decides the size of a KV page, and where each layer lies in the pages of its block.
//!
//! A block is made of *pieces*, none of which is split between pages: an attention layer with all
//! of its heads, a head of a delta rule, or some channels of a convolution.

use std::{cmp::Reverse, ops::Range};

use despina_engine::{
    KvFormat, KvGeometry, KvGroup, KvLayout, KvShape, PageId, PageTable, StatePages, StateShape,
};
use despina_models::spec::AttentionHeads;

use crate::{
    kernels::{delta_rule, kv_page},
    packing::STRIP,
    simd::{CacheLine, LANES},
};

/// The most channels in one piece of a convolution's state.
pub const CONV_PIECE_CHANNELS: usize = 512;
/// A larger page is preferred if it takes no more than this many times the memory of the best.
const TOLERATED_WASTE: f64 = 1.02;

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

/// Where one piece of a recurrent state lies, in a sequence's own pages and in a checkpoint's.
#[derive(Clone, Copy)]
pub struct StatePiece {
    pub live: Place,
    pub checkpoint: Place,
}

/// Where a piece lies in the pages of any block.
#[derive(Clone, Copy, Default)]
pub struct Place {
    /// The length of a whole page.
    pub page_lines: usize,
    /// The index of the piece's page among those of its block.
    page: usize,
    first_line: usize,
    lines: usize,
}

impl KvPlan {
    pub fn new(layout: &KvLayout) -> Self {
        let windows = layout.group_windows();
        let group_of = |window| windows.iter().position(|known| *known == window);
        let mut layers: Vec<_> = (layout.layers.iter())
            .map(|layer| {
                let group = group_of(layer.window).expect("each window has a group");
                LayerPlace::new(layer.shape, layout.format, layer.window, group)
            })
            .collect();
        let state_sizes: Vec<_> = layout.states.iter().map(state_piece_lines).collect();

        // These are the lengths of the pieces in each kind of block.
        let mut blocks = vec![Vec::new(); windows.len()];
        for layer in &layers {
            blocks[layer.group].push(layer.heads.kv_heads * layer.head_lines);
        }
        if !state_sizes.is_empty() {
            blocks.extend(
                [0, 1].map(|kind| state_sizes.iter().flatten().map(|lines| lines[kind]).collect()),
            );
        }
        let page_lines = choose_page_lines(&blocks);
        let packed: Vec<_> = blocks.iter().map(|pieces| pack(pieces, page_lines)).collect();
        let pages: Vec<_> = packed.iter().map(|places| count_pages(places)).collect();

        let mut places: Vec<_> = packed.into_iter().map(Vec::into_iter).collect();
        let mut next_place = |kind: usize| places[kind].next().expect("each piece has a place");
        for layer in &mut layers {
            layer.place = next_place(layer.group);
        }
        let live = windows.len();
        let mut next_piece =
            |_| StatePiece { live: next_place(live), checkpoint: next_place(live + 1) };
        let states =
            state_sizes.iter().map(|pieces| pieces.iter().map(&mut next_piece).collect()).collect();
        let groups = windows.iter().zip(&pages);
        let geometry = KvGeometry {
            page_bytes: page_lines * size_of::<CacheLine>(),
            groups: groups.map(|(&window, &block_pages)| KvGroup { window, block_pages }).collect(),
            state: pages
                .get(live)
                .map(|&own| StatePages { live: own, checkpoint: pages[live + 1] }),
        };
        Self { geometry, layers, states }
    }
}

impl LayerPlace {
    fn new(shape: KvShape, format: KvFormat, window: Option<usize>, group: usize) -> Self {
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
            group,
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

impl Place {
    /// Returns the lines of all KV memory that hold the piece, in a block that has these `pages`.
    pub fn in_block(&self, pages: &[PageId]) -> Range<usize> {
        self.in_page(pages[self.page])
    }

    /// Returns the lines of all KV memory that hold the piece, if `page` is its page.
    #[inline]
    pub fn in_page(&self, page: PageId) -> Range<usize> {
        let start = page as usize * self.page_lines + self.first_line;
        start..start + self.lines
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

/// Returns the largest size of page that leaves about as little of any block unused as can be. It
/// tries each size that the first pieces of a block fill exactly, up to the size of the first block.
fn choose_page_lines(blocks: &[Vec<usize>]) -> usize {
    let largest_piece =
        blocks.iter().flatten().copied().max().expect("every layer keeps something");
    let first_block: usize = blocks[0].iter().sum();
    let mut sizes = vec![largest_piece];
    for pieces in blocks {
        let sums = pieces.iter().scan(0, |sum, lines| {
            *sum += lines;
            Some(*sum)
        });
        sizes.extend(sums.filter(|sum| (largest_piece..=first_block).contains(sum)));
    }
    let waste = |&size: &usize| {
        let of_block = |pieces: &Vec<usize>| {
            (count_pages(&pack(pieces, size)) * size) as f64 / pieces.iter().sum::<usize>() as f64
        };
        blocks.iter().map(of_block).fold(1.0, f64::max)
    };
    let wastes: Vec<_> = sizes.iter().map(waste).collect();
    let least = wastes.iter().copied().fold(f64::INFINITY, f64::min);
    let good = sizes.into_iter().zip(wastes).filter(|&(_, waste)| waste <= least * TOLERATED_WASTE);
    good.map(|(size, _)| size).max().expect("one size is the best")
}

/// Gives each piece a place. The longest go first, and a page is begun when the last has no room.
fn pack(pieces: &[usize], page_lines: usize) -> Vec<Place> {
    let mut order: Vec<_> = (0..pieces.len()).collect();
    order.sort_by_key(|&index| Reverse(pieces[index]));
    let mut places = vec![Place::default(); pieces.len()];
    let (mut page, mut first_line) = (0, 0);
    for index in order {
        let lines = pieces[index];
        if first_line + lines > page_lines {
            (page, first_line) = (page + 1, 0);
        }
        places[index] = Place { page_lines, page, first_line, lines };
        first_line += lines;
    }
    places
}

fn count_pages(places: &[Place]) -> usize {
    places.iter().map(|place| place.page + 1).max().unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_page_is_a_whole_block_unless_that_wastes_memory_in_another_group() {
        assert_eq!(choose_page_lines(&[vec![7; 30]]), 210);
        assert_eq!(choose_page_lines(&[vec![7; 3], vec![7; 15]]), 21);
        assert_eq!(choose_page_lines(&[vec![7; 10], vec![7; 52]]), 14);
        assert_eq!(choose_page_lines(&[vec![2; 3], vec![50; 4]]), 50);
    }
}
