//! Loads, stores and atomics, and the check of every address that a kernel uses.

#![allow(unsafe_code)]

use super::{
    Outcome,
    block::Block,
    decode::{Action, Decoder, action},
    fault,
    layout::SHARED_START,
    opcode::{Kind, LaneFunction, Opcode, Type, lane_function},
    parse::{Operand, Space},
    races::{Access, Accessor},
    registers::{ALL_LANES, LANES, Mask, Register, contains, each_lane, lanes, lanes_where},
    warp::Warp,
};
use crate::status::Status;

/// Where shared, local and parameter memory lie among generic addresses. Each window has 2³² bytes.
const WINDOWS: [(Space, u64); 3] =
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

/// The checked places that the lanes of a mask access. Only [`Address::locate`] makes one.
#[derive(Clone, Copy)]
pub struct Places {
    /// The entries of other lanes mean nothing.
    storage: [usize; LANES],
    mask: Mask,
    byte_size: usize,
    inverted: Mask,
    shared: Mask,
}

impl Address {
    pub fn decode(decoder: &mut Decoder, space: Space, operand: &Operand) -> Option<Self> {
        let Operand::Address(base, offset) = operand else { return None };
        Some(Self { space, base: decoder.register(base)?, offset: *offset })
    }

    /// Checks that each lane's address is a multiple of `alignment`, and that `byte_size` bytes from
    /// there lie within one allocation.
    #[inline(always)]
    pub fn locate(
        &self,
        warp: &Warp,
        block: &mut Block,
        mask: Mask,
        extent: Extent,
    ) -> Outcome<Places> {
        let addresses = self.values(warp);
        let Extent { byte_size, alignment, .. } = extent;
        let mut places = Places { storage: [0; LANES], mask, byte_size, inverted: 0, shared: 0 };
        let mut remaining = mask;
        // Nearly always, the first lane's region serves all lanes.
        while let Some(first) = lanes(remaining).next() {
            let (space, region) =
                self.region(addresses[first], warp.thread(first), block, extent)?;
            let last_offset = region.byte_size - byte_size as u64;
            let offsets = each_lane(|lane| addresses[lane].wrapping_sub(region.address));
            // The top bit of either term is set if the offset is outside the region.
            let strays = each_lane(|lane| {
                (offsets[lane] | last_offset.wrapping_sub(offsets[lane])) >> 63
                    | addresses[lane] & (alignment as u64 - 1)
            });
            let served = match strays.iter().fold(0, |any, stray| any | stray) {
                0 => remaining,
                _ => remaining & lanes_where(|lane| strays[lane] == 0),
            };
            let stride = if space == Space::Local { block.local_bytes } else { 0 };
            let storage = |lane: usize| region.storage.wrapping_add(offsets[lane] as usize);
            if served == mask && stride == 0 {
                places.storage = each_lane(storage);
            } else {
                lanes(served).for_each(|lane| {
                    places.storage[lane] = storage(lane) + (lane - first) * stride
                });
            }
            places.inverted |= if region.is_inverted { served } else { 0 };
            places.shared |= if space == Space::Shared { served } else { 0 };
            remaining &= !served;
        }
        Ok(places)
    }

    #[inline(always)]
    fn values(&self, warp: &Warp) -> [u64; LANES] {
        if matches!(self.space, Space::Global | Space::Generic) {
            let bases = warp.registers.wide(self.base);
            each_lane(|lane| bases[lane].wrapping_add_signed(self.offset))
        } else {
            let bases = warp.registers.row(self.base);
            each_lane(|lane| bases[lane].wrapping_add(self.offset as u32).into())
        }
    }

    /// Returns the region in which one thread's access lies, or the fault of that access.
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
        let Extent { byte_size, alignment, writes } = extent;
        let offset = address.wrapping_sub(region.address);
        let describe = |problem: String| {
            let verb = if writes { "writes" } else { "reads" };
            format!(
                "thread {thread} {verb} {byte_size} bytes of {space:?} memory at {address:#x}, {problem}"
            )
        };
        if offset.saturating_add(byte_size as u64) > region.byte_size {
            let problem = format!(
                "out of bounds: the nearest range has {} bytes at {:#x}",
                region.byte_size, region.address
            );
            return fault(Status::IllegalAddress, describe(problem));
        }
        if address & (alignment as u64 - 1) != 0 {
            return fault(
                Status::MisalignedAddress,
                describe(format!("which is not a multiple of {alignment}")),
            );
        }
        if writes && !region.is_writable {
            return fault(Status::IllegalAddress, describe("which is read-only".into()));
        }
        Ok((space, region))
    }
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
    /// Returns the first `N` bytes of a lane's place.
    #[inline(always)]
    pub fn read<const N: usize>(&self, lane: usize) -> [u8; N] {
        assert!(contains(self.mask, lane) && N <= self.byte_size);
        // SAFETY: `locate` found that many bytes of a region there.
        let bytes =
            unsafe { std::ptr::with_exposed_provenance::<[u8; N]>(self.storage[lane]).read() };
        self.flipped(lane, bytes)
    }

    /// The places must have been located for writing.
    #[inline(always)]
    pub fn write<const N: usize>(&self, lane: usize, bytes: [u8; N]) {
        assert!(contains(self.mask, lane) && N <= self.byte_size);
        let place = std::ptr::with_exposed_provenance_mut::<[u8; N]>(self.storage[lane]);
        // SAFETY: `locate` found that many bytes of a writable region there.
        unsafe { place.write(self.flipped(lane, bytes)) };
    }

    #[inline(always)]
    fn flipped<const N: usize>(&self, lane: usize, mut bytes: [u8; N]) -> [u8; N] {
        if contains(self.inverted, lane) {
            bytes.iter_mut().for_each(|byte| *byte = !*byte);
        }
        bytes
    }

    /// Returns all the bytes of a lane's place, followed by zeros.
    pub fn read_padded<const N: usize>(&self, lane: usize) -> [u8; N] {
        std::array::from_fn(|index| {
            let storage = self.storage.map(|start| start.wrapping_add(index));
            if index < self.byte_size { Self { storage, ..*self }.read::<1>(lane)[0] } else { 0 }
        })
    }

    /// Tells the race detector of the accesses by the lanes of a mask.
    #[inline(always)]
    pub fn record(&self, warp: &Warp, block: &mut Block, mask: Mask, access: Access) -> Outcome {
        if block.races.is_on {
            self.record_as(
                block,
                mask,
                access,
                &|lane| Accessor::Thread(warp.thread(lane) as u16),
            )?;
        }
        Ok(())
    }

    pub fn record_as(
        &self,
        block: &mut Block,
        mask: Mask,
        access: Access,
        accessor: &dyn Fn(usize) -> Accessor,
    ) -> Outcome {
        for lane in lanes(mask & self.shared) {
            let start = self.storage[lane] - block.shared.as_ptr().addr();
            block.races.record(access, accessor(lane), start..start + self.byte_size)?;
        }
        Ok(())
    }
}

pub fn take_space(opcode: &mut Opcode) -> Space {
    match opcode.take_one_of(&["param", "shared", "shared::cta", "local", "global", "const"]) {
        Some("param") => Space::Param,
        Some("shared" | "shared::cta") => Space::Shared,
        Some("local") => Space::Local,
        Some(_) => Space::Global,
        None => Space::Generic,
    }
}

/// Takes the modifiers that only advise the caches.
pub fn take_cache_hints(opcode: &mut Opcode) {
    opcode.take_one_of(&["ca", "cg", "cs", "lu", "cv", "wb", "wt"]);
    opcode.take_one_of(&["L1::no_allocate", "L1::evict_first", "L1::evict_last"]);
    opcode.take_one_of(&["L2::64B", "L2::128B", "L2::256B"]);
}

/// Decodes `cvta`.
pub fn convert_address(opcode: &mut Opcode) -> Option<LaneFunction> {
    let space = take_space(opcode);
    let window = WINDOWS.into_iter().find(|&(of, _)| of == space).map_or(0, |(_, start)| start);
    let shift = if opcode.take("to") { window.wrapping_neg() } else { window };
    lane_function(move |[address, ..]| address.wrapping_add(shift))
}

pub fn decode(decoder: &mut Decoder, opcode: &mut Opcode, operands: &[Operand]) -> Option<Action> {
    let space = take_space(opcode);
    let &[of] = opcode.types.as_slice() else { return None };
    let (address, values) = match (opcode.name, operands) {
        ("ld", [values, address]) | ("st", [address, values]) => (address, values),
        ("atom" | "red", _) => return atomic(decoder, opcode, space, of, operands),
        _ => return None,
    };
    take_cache_hints(opcode);
    opcode.take_one_of(&["nc", "volatile"]);
    opcode.take_one_of(&["v2", "v4"]);
    let address = Address::decode(decoder, space, address)?;
    let values = decoder.registers(values.items())?;
    macro_rules! by_shape {
        ($(($element:literal, $count:literal)),*) => {
            match (of.bytes(), values.len(), opcode.name) {
                $(($element, $count, "ld") => load::<$element, $count, { $element * $count }>(address, of, values.try_into().ok()?),
                ($element, $count, _) => store::<$element, $count, { $element * $count }>(address, values.try_into().ok()?),)*
                _ => None,
            }
        };
    }
    by_shape!(
        (1, 1),
        (1, 2),
        (1, 4),
        (2, 1),
        (2, 2),
        (2, 4),
        (4, 1),
        (4, 2),
        (4, 4),
        (8, 1),
        (8, 2)
    )
}

/// Loads `COUNT` elements of `ELEMENT` bytes, which are `BYTES` bytes in all.
fn load<const ELEMENT: usize, const COUNT: usize, const BYTES: usize>(
    address: Address,
    of: Type,
    results: [Register; COUNT],
) -> Option<Action> {
    let is_signed = of.kind == Kind::Signed;
    action(move |warp, block, mask| {
        let places = address.locate(warp, block, mask, Extent::aligned(BYTES, false))?;
        places.record(warp, block, mask, Access::Read)?;
        let mut loaded = [[0; BYTES]; LANES];
        if mask == ALL_LANES {
            loaded.iter_mut().enumerate().for_each(|(lane, bytes)| *bytes = places.read(lane));
        } else {
            lanes(mask).for_each(|lane| loaded[lane] = places.read(lane));
        }
        for (index, &result) in results.iter().enumerate() {
            let element = |lane: usize| little_endian(&loaded[lane][index * ELEMENT..][..ELEMENT]);
            if result.is_wide || (is_signed && ELEMENT < 4) {
                warp.registers.set_wide(
                    result,
                    mask,
                    &each_lane(|lane| of.integer(element(lane)) as u64),
                );
            } else {
                warp.registers.set_row(result, mask, &each_lane(|lane| element(lane) as u32));
            }
        }
        Ok(())
    })
}

fn store<const ELEMENT: usize, const COUNT: usize, const BYTES: usize>(
    address: Address,
    sources: [Register; COUNT],
) -> Option<Action> {
    action(move |warp, block, mask| {
        let places = address.locate(warp, block, mask, Extent::aligned(BYTES, true))?;
        let values = sources.map(|source| warp.registers.wide(source));
        for lane in lanes(mask) {
            let mut bytes = [0; BYTES];
            for (element, values) in bytes.chunks_exact_mut(ELEMENT).zip(&values) {
                element.copy_from_slice(&values[lane].to_le_bytes()[..ELEMENT]);
            }
            if block.races.is_on {
                let access =
                    if places.read(lane) == bytes { Access::Rewrite } else { Access::Write };
                places.record(warp, block, 1 << lane, access)?;
            }
            places.write(lane, bytes);
        }
        Ok(())
    })
}

/// Decodes the atomics on integers. Those on floats are left out, since their result depends on the
/// order of the threads.
fn atomic(
    decoder: &mut Decoder,
    opcode: &mut Opcode,
    space: Space,
    of: Type,
    operands: &[Operand],
) -> Option<Action> {
    let (result, address, value) = match operands {
        [result, address, value] => (result, address, value),
        [address, value] => (&Operand::Symbol("_"), address, value),
        _ => return None,
    };
    let combine: fn(i128, i128) -> i128 =
        match opcode.take_one_of(&["add", "min", "max", "and", "or", "xor", "exch"])? {
            _ if of.is_float() || of.bits < 32 => return None,
            "add" => |old, new| old + new,
            "min" => i128::min,
            "max" => i128::max,
            "and" => |old, new| old & new,
            "or" => |old, new| old | new,
            "xor" => |old, new| old ^ new,
            _ => |_, new| new,
        };
    let result = decoder.register(result)?;
    let address = Address::decode(decoder, space, address)?;
    let value = decoder.register(value)?;
    action(move |warp, block, mask| {
        let places = address.locate(warp, block, mask, Extent::aligned(of.bytes(), true))?;
        places.record(warp, block, mask, Access::Atomic)?;
        let mut values = warp.registers.wide(value);
        // A GPU promises no order among the lanes, so the least expected one is taken.
        for lane in (0..LANES).rev().filter(|&lane| contains(mask, lane)) {
            let old = match of.bits {
                32 => little_endian(&places.read::<4>(lane)),
                _ => little_endian(&places.read::<8>(lane)),
            };
            let new = combine(of.integer(old), of.integer(values[lane]));
            match of.bits {
                32 => places.write(lane, (new as u32).to_le_bytes()),
                _ => places.write(lane, (new as u64).to_le_bytes()),
            }
            values[lane] = old;
        }
        warp.registers.set_wide(result, mask, &values);
        Ok(())
    })
}

#[inline(always)]
pub fn little_endian(bytes: &[u8]) -> u64 {
    let mut padded = [0; 8];
    padded[..bytes.len()].copy_from_slice(bytes);
    u64::from_le_bytes(padded)
}
