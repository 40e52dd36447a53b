//! The memory of all of a model's matrices, and where each strip lies in it.

use bytemuck::{cast_slice, cast_slice_mut};
use despina_engine::MemoryReservation;
use despina_models::files::WeightFormat;
use despina_tensor::{Error, Result};
use memmap2::MmapMut;

use crate::{
    memory::map_zeroed,
    packing::{FormatLayout, Strides, Strip},
    simd::CacheLine,
};

/// One allocation with a region for each weight format. A region has that format's planes, each of
/// which runs through all of its strips.
pub struct WeightArena {
    memory: MmapMut,
    /// The regions, indexed by their format.
    regions: [FormatRegion; WeightFormat::ALL.len()],
    /// The format that most strips have.
    pub main_format: WeightFormat,
    _reservation: MemoryReservation,
}

/// A strip's place among the strips of its format.
#[derive(Clone, Copy)]
pub struct StripLocation {
    pub format: WeightFormat,
    /// The number of blocks in the strips before this one.
    pub first_block: usize,
    pub blocks: usize,
}

/// Where one format's planes are, in cache lines.
#[derive(Clone, Copy, Default)]
struct FormatRegion {
    start: usize,
    plane_stride: usize,
    /// The number of blocks for which a super-block's lines are set aside. It is that of a whole
    /// super-block, unless some strip ends inside one.
    blocks_per_super_block: usize,
}

impl FormatRegion {
    /// Returns the line at which the super-blocks of a strip begin, given the blocks before it.
    fn super_block_line(self, format: WeightFormat, first_block: usize) -> usize {
        let super_blocks = first_block / self.blocks_per_super_block;
        self.start + format.planes() * self.plane_stride + super_blocks * format.super_block().lines
    }
}

/// What the strips of one format add up to.
#[derive(Clone, Copy, Default)]
struct FormatTotals {
    strips: usize,
    blocks: usize,
    /// The bits that are set in any strip's number of blocks.
    length_bits: usize,
}

impl WeightArena {
    /// Allocates room for `strips`. The model keeps `other_bytes` of weights outside the arena, and
    /// those are reserved with it.
    pub fn new(strips: &[StripLocation], other_bytes: usize) -> Result<Self> {
        let mut totals = [FormatTotals::default(); WeightFormat::ALL.len()];
        for strip in strips {
            let total = &mut totals[strip.format as usize];
            total.strips += 1;
            total.blocks += strip.blocks;
            total.length_bits |= strip.blocks;
        }
        let mut end = 0;
        let regions = WeightFormat::ALL.map(|format| {
            let FormatTotals { blocks, length_bits, .. } = totals[format as usize];
            // Planes that are a power of two apart would compete for the same sets of a cache.
            let plane_stride = match format.plane_lines(blocks) {
                short @ ..8192 => short,
                long => long.next_multiple_of(1024) + 122,
            };
            // This is the largest power of two that divides every strip and a super-block.
            let blocks_per_super_block =
                1 << (length_bits | format.super_block().blocks).trailing_zeros();
            let region = FormatRegion { start: end, plane_stride, blocks_per_super_block };
            end = region.super_block_line(format, blocks);
            region
        });
        let byte_size = end * size_of::<CacheLine>();
        let reservation = MemoryReservation::new(byte_size + other_bytes)?;
        let memory = map_zeroed(byte_size).map_err(|error| {
            Error::unavailable(format!("cannot allocate memory for the weights: {error}"))
        })?;
        let formats = WeightFormat::ALL.into_iter();
        let main_format = formats.max_by_key(|&format| totals[format as usize].strips);
        let main_format = main_format.expect("there are formats");
        Ok(Self { memory, regions, main_format, _reservation: reservation })
    }

    pub fn byte_size(&self) -> usize {
        self.memory.len()
    }

    pub fn strip(&self, location: StripLocation) -> Strip<'_> {
        let (start, strides) = self.locate(location);
        Strip { format: location.format, lines: &cast_slice(&self.memory)[start..], strides }
    }

    /// Splits the memory, so that threads can fill different strips at once. For each strip it
    /// returns its lines in each plane, and then those of its super-blocks. The strips of a format
    /// must be in the order of their places.
    pub fn split_mut(&mut self, strips: &[StripLocation]) -> Vec<Vec<&mut [CacheLine]>> {
        // Each format's planes and its super-blocks are cut apart, and each strip then takes its
        // lines from the front of what is left of them.
        let mut memory: &mut [CacheLine] = cast_slice_mut(&mut self.memory);
        let mut remainders = WeightFormat::ALL.map(|_| Vec::new());
        for format in WeightFormat::ALL.into_iter().rev() {
            let FormatRegion { start, plane_stride, .. } = self.regions[format as usize];
            for plane in (0..=format.planes()).rev() {
                let lines = memory.split_off_mut(start + plane * plane_stride..);
                remainders[format as usize].insert(0, lines.expect("the arena holds every plane"));
            }
        }
        let mut next_blocks = [0; WeightFormat::ALL.len()];
        let split_strip = |&StripLocation { format, first_block, blocks }: &StripLocation| {
            assert_eq!(first_block, next_blocks[format as usize], "strips must be in order");
            next_blocks[format as usize] += blocks;
            let region = self.regions[format as usize];
            let room = blocks / region.blocks_per_super_block * format.super_block().lines;
            let mut segments = Vec::with_capacity(format.planes() + 1);
            for (plane, remainder) in remainders[format as usize].iter_mut().enumerate() {
                let (taken, used) = if plane < format.planes() {
                    (format.plane_lines(blocks), format.plane_lines(blocks))
                } else {
                    (room, format.super_scale_lines(blocks))
                };
                let lines = remainder.split_off_mut(..taken).expect("the arena holds every strip");
                segments.push(&mut lines[..used]);
            }
            segments
        };
        strips.iter().map(split_strip).collect()
    }

    /// Returns the cache line of a strip's first record, and the strides from there.
    fn locate(&self, location: StripLocation) -> (usize, Strides) {
        let StripLocation { format, first_block, .. } = location;
        let region = self.regions[format as usize];
        let start = region.start + format.plane_lines(first_block);
        let super_scales = region.super_block_line(format, first_block) - start;
        (start, Strides { plane: region.plane_stride, super_scales })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the places of strips of these lengths, in every format in which they are possible.
    fn locations(lengths: &[usize]) -> Vec<StripLocation> {
        let mut next_blocks = [0; WeightFormat::ALL.len()];
        let mut strips = Vec::new();
        for &blocks in lengths {
            for format in WeightFormat::ALL {
                if format.storage_unit().weights < 256 || blocks % 8 == 0 {
                    let first_block = next_blocks[format as usize];
                    strips.push(StripLocation { format, first_block, blocks });
                    next_blocks[format as usize] += blocks;
                }
            }
        }
        strips
    }

    #[test]
    fn a_strip_is_read_where_it_was_written_even_if_others_end_inside_a_super_block() {
        for lengths in [[8, 16, 8, 24], [90, 2, 8, 6], [3, 8, 1, 5]] {
            let strips = locations(&lengths);
            let mut arena = WeightArena::new(&strips, 0).unwrap();
            let mark = |strip: usize, line: usize| [strip as u32, line as u32].repeat(8);
            for (strip, segments) in arena.split_mut(&strips).into_iter().enumerate() {
                for (index, line) in segments.into_iter().flatten().enumerate() {
                    line.copy_from_slice(cast_slice(&mark(strip, index)));
                }
            }
            for (strip, &location) in strips.iter().enumerate() {
                let Strip { format, lines, strides } = arena.strip(location);
                let planes = (0..format.planes()).flat_map(|plane| {
                    &lines[plane * strides.plane..][..format.plane_lines(location.blocks)]
                });
                let super_blocks =
                    &lines[strides.super_scales..][..format.super_scale_lines(location.blocks)];
                for (index, line) in planes.chain(super_blocks).enumerate() {
                    assert_eq!(line, cast_slice::<_, u8>(&mark(strip, index)), "{format:?}");
                }
            }
        }
    }

    #[test]
    fn every_format_stays_near_its_size_in_a_file() {
        for format in WeightFormat::ALL {
            let strips = [0, 8].map(|first_block| StripLocation { format, first_block, blocks: 8 });
            let unit = format.storage_unit();
            let stored_bytes = 2 * 32 * 256 / unit.weights * unit.byte_size;
            let packed_bytes = WeightArena::new(&strips, 0).unwrap().byte_size();
            assert!(packed_bytes * 100 <= stored_bytes * 104, "{format:?}: {packed_bytes}");
        }
    }
}
