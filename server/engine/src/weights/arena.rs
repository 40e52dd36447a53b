//! The memory of all of a model's matrices, and where a strip lies in it.

use bytemuck::{cast_slice, cast_slice_mut};
use despina_tensor::{Error, Result};
use memmap2::MmapMut;

use super::Format;
use crate::{Reservation, simd::Line};

/// A strip's place among those of its format.
#[derive(Clone, Copy)]
pub struct Slot {
    pub format: Format,
    /// The blocks of the strips before it.
    pub first: usize,
    pub blocks: usize,
}

/// A strip as a kernel reads it.
#[derive(Clone, Copy)]
pub struct Strip<'a> {
    pub format: Format,
    /// From its first record on.
    pub lines: &'a [Line],
    pub spacing: Spacing,
}

/// In lines, from a strip's first record.
#[derive(Clone, Copy, Default)]
pub struct Spacing {
    /// To its second plane.
    pub plane: usize,
    /// To its super-blocks' scales.
    pub outer: usize,
}

impl Spacing {
    /// For a strip that lies by itself. Gives its length too.
    pub fn alone(format: Format, blocks: usize) -> (Self, usize) {
        let plane = format.plane_lines(blocks);
        let outer = format.planes() * plane;
        (Self { plane, outer }, outer + format.outer_lines(blocks))
    }
}

pub struct Arena {
    memory: MmapMut,
    /// Where each format's planes begin, and their length.
    regions: [(usize, usize); Format::ALL.len()],
    _reservation: Reservation,
}

impl Arena {
    /// `slots` are all that it will hold. The model keeps `other_bytes` of weights outside it.
    pub fn new(slots: &[Slot], other_bytes: usize) -> Result<Self> {
        let (mut regions, mut end) = ([(0, 0); Format::ALL.len()], 0);
        for (_, format) in Format::ALL {
            let blocks = slots.iter().filter(|it| it.format == format).map(|it| it.blocks).sum();
            // Planes that are a power of two apart would compete for the same sets of a cache.
            let plane = match format.plane_lines(blocks) {
                short @ ..8192 => short,
                long => long.next_multiple_of(1024) + 122,
            };
            regions[format as usize] = (end, plane);
            end += format.planes() * plane + format.outer_lines(blocks);
        }
        let byte_size = end * size_of::<Line>();
        let reservation = Reservation::new(byte_size + other_bytes)?;
        let memory = super::reserve(byte_size).map_err(|error| {
            Error::unavailable(format!("cannot allocate memory for the weights: {error}"))
        })?;
        Ok(Self { memory, regions, _reservation: reservation })
    }

    pub fn byte_size(&self) -> usize {
        self.memory.len()
    }

    pub fn strip(&self, slot: Slot) -> Strip<'_> {
        let (start, spacing) = self.locate(slot);
        Strip { format: slot.format, lines: &cast_slice(&self.memory)[start..], spacing }
    }

    /// For each slot, its lines in each plane and then those of its super-blocks' scales.
    pub fn divide(&mut self, slots: &[Slot]) -> Vec<Vec<&mut [Line]>> {
        let mut pieces = Vec::new();
        for (at, &slot @ Slot { format, blocks, .. }) in slots.iter().enumerate() {
            let (start, Spacing { plane, outer }) = self.locate(slot);
            let starts = (0..format.planes()).map(|number| start + number * plane);
            pieces.extend(starts.map(|start| (start, format.plane_lines(blocks), at)));
            pieces.push((start + outer, format.outer_lines(blocks), at));
        }
        pieces.retain(|piece| piece.1 > 0);
        pieces.sort_unstable();
        let mut parts = Vec::from_iter(slots.iter().map(|_| Vec::new()));
        let mut rest: &mut [Line] = cast_slice_mut(&mut self.memory);
        for (start, length, at) in pieces.into_iter().rev() {
            let tail = rest.split_off_mut(start..).expect("it holds every slot");
            parts[at].insert(0, &mut tail[..length]);
        }
        parts
    }

    fn locate(&self, Slot { format, first, .. }: Slot) -> (usize, Spacing) {
        let ((start, plane), before) = (self.regions[format as usize], format.plane_lines(first));
        let outer = format.planes() * plane + format.outer_lines(first) - before;
        (start + before, Spacing { plane, outer })
    }
}
