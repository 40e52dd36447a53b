//! Checks every address that a kernel uses, and reads and writes the memory behind it.

#![allow(unsafe_code)]

use std::ptr;

use super::{
    Outcome,
    block::Block,
    decode::Decoder,
    fault,
    layout::SHARED_START,
    parse::{Operand, Space},
    races::{Access, Accessor},
    registers::{ALL_LANES, LANES, Mask, Register, Row, contains, each_lane, lanes, lanes_where},
    warp::Warp,
};
use crate::status::Status;

/// Where shared, local and parameter memory lie among generic addresses. Each window has 2³² bytes.
pub const WINDOWS: [(Space, u64); 3] =
    [(Space::Shared, 0xFE00 << 48), (Space::Local, 0xFE01 << 48), (Space::Param, 0xFE02 << 48)];

/// An allocation that kernels may use.
#[derive(Clone, Copy)]
pub struct Region {
    address: u64,
    byte_size: u64,
    /// The address in this process that holds the bytes.
    storage: usize,
    /// Device memory holds the complement of each byte, so that untouched pages read as poison.
    is_inverted: bool,
    is_writable: bool,
}

impl Region {
    /// # Safety
    /// `storage` must be valid for reads and writes of `byte_size` bytes while a kernel that was
    /// given the region runs.
    pub unsafe fn new(address: u64, storage: *mut u8, byte_size: usize, is_inverted: bool) -> Self {
        let storage = storage.expose_provenance();
        Self { address, byte_size: byte_size as u64, storage, is_inverted, is_writable: true }
    }

    /// The bytes must outlive the launch.
    pub(super) fn read_only(address: u64, bytes: &[u8]) -> Self {
        let storage = bytes.as_ptr().expose_provenance();
        Self {
            address,
            byte_size: bytes.len() as u64,
            storage,
            is_inverted: false,
            is_writable: false,
        }
    }

    fn of_buffer(address: u64, bytes: &mut [u8]) -> Self {
        // SAFETY: a block's buffers do not move or change their size during a launch.
        unsafe { Self::new(address, bytes.as_mut_ptr(), bytes.len(), false) }
    }
}

/// An operand such as `[%rd1+16]`, with the space that its opcode names.
#[derive(Clone, Copy)]
pub struct Address {
    space: Space,
    base: Register,
    offset: i64,
}

/// The checked places in one region that some lanes access. Only [`Address::locate`] makes one.
#[derive(Clone, Copy)]
#[repr(C, align(32))]
pub struct Places {
    /// From `start`. The lanes outside the mask repeat the offset of one within it.
    offsets: Row,
    start: usize,
    mask: Mask,
    byte_size: usize,
    is_inverted: bool,
    space: Space,
    /// The offset in shared memory, or else the address, that `start` stands for.
    position: u64,
}

impl Address {
    pub fn decode(decoder: &mut Decoder, space: Space, operand: &Operand) -> Option<Self> {
        let Operand::Address(base, offset) = operand else { return None };
        Some(Self { space, base: decoder.register(base)?, offset: *offset })
    }

    /// Checks the accesses of the first lane in a mask, and of the others that use the same region.
    /// That is nearly always all of them. Those lanes are taken out of the mask.
    #[inline(always)]
    pub fn locate(
        &self,
        warp: &Warp,
        block: &mut Block,
        remaining: &mut Mask,
        extent: Extent,
    ) -> Outcome<Places> {
        let first = remaining.trailing_zeros() as usize % LANES;
        let [low, high] = warp.registers.words(self.base);
        let address = match self.space {
            Space::Global | Space::Generic => (u64::from(high[first]) << 32
                | u64::from(low[first]))
            .wrapping_add_signed(self.offset),
            _ => low[first].wrapping_add(self.offset as u32).into(),
        };
        let (space, region) = self.region(address, warp.thread(first), block, extent)?;

        // The other lanes are compared with the first, which takes only 32 bits for each.
        let offset = address - region.address;
        let room_after = region.byte_size - extent.byte_size as u64 - offset;
        let below = offset.min(low[first].into()) as u32;
        let span = below + room_after.min((!low[first]).into()) as u32;
        let offsets = each_lane(|lane| low[lane].wrapping_sub(low[first] - below));
        let mask = *remaining
            & lanes_where(|lane| {
                let is_aligned = (low[lane] ^ low[first]) & (extent.alignment as u32 - 1) == 0;
                (high[lane] == high[first]) & (offsets[lane] <= span) & is_aligned
            });
        *remaining &= !mask;

        let stride = if space == Space::Local { block.local_bytes as u32 } else { 0 };
        let own_offset = |lane: usize| {
            offsets[lane]
                .wrapping_add((lane as u32).wrapping_sub(first as u32).wrapping_mul(stride))
        };
        Ok(Places {
            mask,
            start: region.storage + (offset - u64::from(below)) as usize,
            offsets: match (mask, stride) {
                (ALL_LANES, 0) => offsets,
                _ => each_lane(|lane| if contains(mask, lane) { own_offset(lane) } else { below }),
            },
            byte_size: extent.byte_size,
            is_inverted: region.is_inverted,
            space,
            position: if space == Space::Shared { offset } else { address } - u64::from(below),
        })
    }

    /// Reads `N` aligned bytes in each lane of a mask, which must not be empty. What the other lanes
    /// get means nothing.
    #[inline(always)]
    pub fn read_all<const N: usize>(
        &self,
        warp: &Warp,
        block: &mut Block,
        mut mask: Mask,
        access: Access,
        values: &mut [[u8; N]; LANES],
    ) -> Outcome {
        let extent = Extent::aligned(N, false);
        let places = self.locate(warp, block, &mut mask, extent)?;
        places.record(warp, block, places.mask, access)?;
        for (lane, value) in values.iter_mut().enumerate() {
            *value = places.read(lane);
        }
        if mask != 0 {
            self.read_each(warp, block, mask, extent, access, values)?;
        }
        Ok(())
    }

    /// Reads the bytes of an extent, which may be fewer than `N`, in each lane of a mask.
    #[cold]
    pub fn read_each<const N: usize>(
        &self,
        warp: &Warp,
        block: &mut Block,
        mut mask: Mask,
        extent: Extent,
        access: Access,
        values: &mut [[u8; N]; LANES],
    ) -> Outcome {
        while mask != 0 {
            let places = self.locate(warp, block, &mut mask, extent)?;
            places.record(warp, block, places.mask, access)?;
            for lane in lanes(places.mask) {
                for (index, byte) in values[lane][..extent.byte_size].iter_mut().enumerate() {
                    [*byte] = Places { start: places.start + index, ..places }.read(lane);
                }
            }
        }
        Ok(())
    }

    /// Returns the region in which one thread's access lies, or the fault of that access.
    #[inline(always)]
    fn region(
        &self,
        address: u64,
        thread: usize,
        block: &mut Block,
        extent: Extent,
    ) -> Outcome<(Space, Region)> {
        let (space, window) = match self.space {
            Space::Generic => {
                let window = WINDOWS.into_iter().find(|(_, start)| start >> 32 == address >> 32);
                window.unwrap_or((Space::Global, 0))
            }
            space => (space, 0),
        };
        let region = match space {
            Space::Shared => Region::of_buffer(window + u64::from(SHARED_START), &mut block.shared),
            Space::Param => Region::read_only(window, &block.parameters),
            Space::Local => {
                let of_warp =
                    Region::of_buffer(window, &mut block.local[thread * block.local_bytes..]);
                Region { byte_size: block.local_bytes as u64, ..of_warp }
            }
            Space::Global | Space::Generic => {
                let following = block.regions.partition_point(|region| region.address <= address);
                block.regions[following.saturating_sub(1)]
            }
        };
        let end = address.wrapping_sub(region.address).saturating_add(extent.byte_size as u64);
        let is_aligned = address & (extent.alignment as u64 - 1) == 0;
        if end > region.byte_size || !is_aligned || (extent.writes && !region.is_writable) {
            return refuse(address, thread, space, region, extent);
        }
        Ok((space, region))
    }
}

#[cold]
fn refuse<T>(
    address: u64,
    thread: usize,
    space: Space,
    region: Region,
    extent: Extent,
) -> Outcome<T> {
    let Extent { byte_size, alignment, writes } = extent;
    let end = address.wrapping_sub(region.address).saturating_add(byte_size as u64);
    let (status, problem) = if end > region.byte_size {
        let nearest = format!("{} bytes at {:#x}", region.byte_size, region.address);
        (Status::IllegalAddress, format!("out of bounds: the nearest range has {nearest}"))
    } else if address.is_multiple_of(alignment as u64) {
        (Status::IllegalAddress, "read-only".into())
    } else {
        (Status::MisalignedAddress, format!("not a multiple of {alignment}"))
    };
    let verb = if writes { "writes" } else { "reads" };
    let access = format!("{verb} {byte_size} bytes of {space:?} memory at {address:#x}");
    fault(status, format!("thread {thread} {access}, which is {problem}"))
}

/// The shape of one lane's access.
#[derive(Clone, Copy)]
pub struct Extent {
    pub byte_size: usize,
    pub alignment: usize,
    pub writes: bool,
}

impl Extent {
    pub fn aligned(byte_size: usize, writes: bool) -> Self {
        Self { byte_size, alignment: byte_size, writes }
    }
}

impl Places {
    pub fn mask(&self) -> Mask {
        self.mask
    }

    /// Returns the first `N` bytes of a lane's place.
    #[inline(always)]
    pub fn read<const N: usize>(&self, lane: usize) -> [u8; N] {
        // SAFETY: `locate` found that many bytes of a region there.
        self.flipped(unsafe { self.pointer(lane).read() })
    }

    /// The places must have been located for writing.
    #[inline(always)]
    pub fn write<const N: usize>(&self, lane: usize, bytes: [u8; N]) {
        // SAFETY: `locate` found that many bytes of a writable region there.
        unsafe { self.pointer::<N>(lane).write(self.flipped(bytes)) };
    }

    #[inline(always)]
    fn pointer<const N: usize>(&self, lane: usize) -> *mut [u8; N] {
        assert!(N <= self.byte_size);
        ptr::with_exposed_provenance_mut(self.start + self.offsets[lane] as usize)
    }

    #[inline(always)]
    fn flipped<const N: usize>(&self, mut bytes: [u8; N]) -> [u8; N] {
        if self.is_inverted {
            bytes.iter_mut().for_each(|byte| *byte = !*byte);
        }
        bytes
    }

    /// Tells the race detector of the accesses by the lanes of a mask.
    #[inline(always)]
    pub fn record(&self, warp: &Warp, block: &mut Block, mask: Mask, access: Access) -> Outcome {
        if block.races.is_on
            && (self.space == Space::Shared || block.races.checks.covers_global_memory)
        {
            self.record_each(warp, block, mask, access)
        } else {
            Ok(())
        }
    }

    #[inline(never)]
    fn record_each(&self, warp: &Warp, block: &mut Block, mask: Mask, access: Access) -> Outcome {
        for lane in lanes(mask) {
            let accessor = match access {
                Access::ReadForWarp => Accessor::Warp(warp.index as u16),
                _ => Accessor::Thread(warp.thread(lane) as u16),
            };
            let start = self.position + u64::from(self.offsets[lane]);
            block.races.record(access, accessor, self.space, start, self.byte_size)?;
        }
        Ok(())
    }
}
