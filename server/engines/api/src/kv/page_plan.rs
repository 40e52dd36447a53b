//! Decides the size of a KV page, and where each layer lies in the pages of its block.
//!
//! A block is made of *pieces*, none of which is split between pages: an attention layer with all
//! of its heads, a head of a delta rule, or some channels of a convolution. An executor says how
//! long each piece is. All lengths in this file count *lines* of [`LINE_BYTES`].

use std::{cmp::Reverse, ops::Range};

use super::{KvGeometry, KvGroup, KvLayout, PageId, StatePages};

/// The unit in which pieces are measured, which is a CPU's cache line.
pub const LINE_BYTES: usize = 64;
/// A larger page is preferred if it takes no more than this many times the memory of the best.
const TOLERATED_WASTE: f64 = 1.02;

/// Where every piece lies in KV memory.
pub struct PagePlan {
    pub geometry: KvGeometry,
    /// The group and the place of each of the layout's layers.
    pub layers: Vec<(usize, Place)>,
    /// The pieces of each of the layout's states.
    pub states: Vec<Vec<StatePiece>>,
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
    pub page: usize,
    pub first_line: usize,
    lines: usize,
}

impl PagePlan {
    /// `layer_lines` has the length of each layer. `state_lines` has two lengths for each piece of
    /// each state: as a sequence holds it, and in a checkpoint.
    pub fn new(layout: &KvLayout, layer_lines: &[usize], state_lines: &[Vec<[usize; 2]>]) -> Self {
        let windows = layout.group_windows();
        let group_of = |window| windows.iter().position(|known| *known == window);
        let layer_groups: Vec<_> = (layout.layers.iter())
            .map(|layer| group_of(layer.window).expect("each window has a group"))
            .collect();

        // These are the lengths of the pieces in each kind of block.
        let mut blocks = vec![Vec::new(); windows.len()];
        for (&group, &lines) in layer_groups.iter().zip(layer_lines) {
            blocks[group].push(lines);
        }
        if !state_lines.is_empty() {
            blocks.extend(
                [0, 1].map(|kind| state_lines.iter().flatten().map(|lines| lines[kind]).collect()),
            );
        }
        let page_lines = choose_page_lines(&blocks);
        let packed: Vec<_> = blocks.iter().map(|pieces| pack(pieces, page_lines)).collect();
        let pages: Vec<_> = packed.iter().map(|places| count_pages(places)).collect();

        let mut places: Vec<_> = packed.into_iter().map(Vec::into_iter).collect();
        let mut next_place = |kind: usize| places[kind].next().expect("each piece has a place");
        let layers = layer_groups.iter().map(|&group| (group, next_place(group))).collect();
        let live = windows.len();
        let mut next_piece =
            |_| StatePiece { live: next_place(live), checkpoint: next_place(live + 1) };
        let states =
            state_lines.iter().map(|pieces| pieces.iter().map(&mut next_piece).collect()).collect();
        let groups = windows.iter().zip(&pages);
        let geometry = KvGeometry {
            page_bytes: page_lines * LINE_BYTES,
            groups: groups.map(|(&window, &block_pages)| KvGroup { window, block_pages }).collect(),
            state: pages
                .get(live)
                .map(|&own| StatePages { live: own, checkpoint: pages[live + 1] }),
        };
        Self { geometry, layers, states }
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
