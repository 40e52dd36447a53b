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
}

impl WeightArena {
    /// Allocates room for `strips`. The model keeps `other_bytes` of weights outside the arena, and
    /// those are reserved with it.
    pub fn new(strips: &[StripLocation], other_bytes: usize) -> Result<Self> {
        let strips_of = |format| strips.iter().filter(move |strip| strip.format == format);
        let mut regions = [FormatRegion::default(); WeightFormat::ALL.len()];
        let mut end = 0;
        for format in WeightFormat::ALL {
            let blocks = strips_of(format).map(|strip| strip.blocks).sum();
            // Planes that are a power of two apart would compete for the same sets of a cache.
            let plane_stride = match format.plane_lines(blocks) {
                short @ ..8192 => short,
                long => long.next_multiple_of(1024) + 122,
            };
            regions[format as usize] = FormatRegion { start: end, plane_stride };
            end += format.planes() * plane_stride + format.super_scale_lines(blocks);
        }
        let byte_size = end * size_of::<CacheLine>();
        let reservation = MemoryReservation::new(byte_size + other_bytes)?;
        let memory = map_zeroed(byte_size).map_err(|error| {
            Error::unavailable(format!("cannot allocate memory for the weights: {error}"))
        })?;
        let formats = WeightFormat::ALL.into_iter();
        let main_format = formats.max_by_key(|&format| strips_of(format).count());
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
    /// returns its lines in each plane, and then those of its super-blocks' scales.
    pub fn split_mut(&mut self, strips: &[StripLocation]) -> Vec<Vec<&mut [CacheLine]>> {
        struct Segment {
            start: usize,
            length: usize,
            strip: usize,
        }
        let mut segments = Vec::new();
        for (strip, &location) in strips.iter().enumerate() {
            let StripLocation { format, blocks, .. } = location;
            let (start, strides) = self.locate(location);
            for plane in 0..format.planes() {
                let start = start + plane * strides.plane;
                segments.push(Segment { start, length: format.plane_lines(blocks), strip });
            }
            let length = format.super_scale_lines(blocks);
            segments.push(Segment { start: start + strides.super_scales, length, strip });
        }
        segments.retain(|segment| segment.length > 0);
        segments.sort_unstable_by_key(|segment| segment.start);

        let mut parts: Vec<_> = strips.iter().map(|_| Vec::new()).collect();
        let mut rest: &mut [CacheLine] = cast_slice_mut(&mut self.memory);
        for Segment { start, length, strip } in segments.into_iter().rev() {
            let tail = rest.split_off_mut(start..).expect("the arena holds every strip");
            parts[strip].insert(0, &mut tail[..length]);
        }
        parts
    }

    /// Returns the cache line of a strip's first record, and the strides from there.
    fn locate(&self, location: StripLocation) -> (usize, Strides) {
        let StripLocation { format, first_block, .. } = location;
        let FormatRegion { start, plane_stride } = self.regions[format as usize];
        let offset = format.plane_lines(first_block);
        let super_scales = format.planes() * plane_stride + format.super_scale_lines(first_block);
        (start + offset, Strides { plane: plane_stride, super_scales: super_scales - offset })
    }
}
