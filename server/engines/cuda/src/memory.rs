//! Addresses in a GPU's memory, and how one allocation is shared out among many buffers.

use std::ops::Range;

use bytemuck::{NoUninit, Pod, Zeroable, cast_slice};
use despina_tensor::{Device, DeviceMemory, Result};

/// Every buffer begins at a multiple of this.
const ALIGNMENT: usize = 256;

/// The memory that a model takes on its GPU, apart from its KV pages.
#[derive(Clone, Copy, Debug)]
pub struct Footprint {
    pub weight_bytes: usize,
    /// The buffers of a step, with an allowance for what the driver keeps for graphs.
    pub buffer_bytes: usize,
}

/// An address on a GPU, as a kernel takes a pointer. The default is null.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(transparent)]
pub struct Address(u64);

impl Address {
    pub const NULL: Self = Self(0);

    pub fn of(memory: &DeviceMemory) -> Self {
        Self(memory.address_of(&(0..0)))
    }

    /// Returns the address of element number `index` of an array of `T` that begins here.
    pub fn at<T>(self, index: usize) -> Self {
        Self(self.0 + (index * size_of::<T>()) as u64)
    }

    /// Returns the bytes of `memory` that hold `count` values of `T` from here on.
    pub fn range_in<T>(self, memory: &DeviceMemory, count: usize) -> Range<usize> {
        let start = (self.0 - Self::of(memory).0) as usize;
        start..start + count * size_of::<T>()
    }
}

/// Gives out consecutive parts of one allocation.
pub struct Partition {
    start: Address,
    used_bytes: usize,
}

impl Partition {
    /// Returns the bytes that `lay_out` takes. The addresses that it is given lead nowhere.
    pub fn measure<T>(lay_out: impl FnOnce(&mut Self) -> T) -> (usize, T) {
        let mut partition = Self { start: Address::NULL, used_bytes: 0 };
        let parts = lay_out(&mut partition);
        (DeviceMemory::footprint(partition.used_bytes), parts)
    }

    /// Allocates as much as `lay_out` takes, and then has it take its parts.
    pub fn allocate<T>(
        device: Device,
        lay_out: impl Fn(&mut Self) -> T,
    ) -> Result<(DeviceMemory, T)> {
        let (byte_size, _) = Self::measure(&lay_out);
        let memory = allocate(device, byte_size)?;
        let parts = lay_out(&mut Self::of(&memory));
        Ok((memory, parts))
    }

    pub fn of(memory: &DeviceMemory) -> Self {
        Self { start: Address::of(memory), used_bytes: 0 }
    }

    /// Takes room for `count` values of `T`.
    pub fn take<T>(&mut self, count: usize) -> Address {
        let address = self.start.at::<u8>(self.used_bytes);
        self.used_bytes += (count * size_of::<T>()).next_multiple_of(ALIGNMENT);
        address
    }
}

/// Allocates memory. An error says how much was wanted.
pub fn allocate(device: Device, byte_size: usize) -> Result<DeviceMemory> {
    DeviceMemory::allocate(device, byte_size).map_err(|error| {
        error.context(format_args!(
            "cannot allocate {} MiB on {device}",
            byte_size.div_ceil(1 << 20)
        ))
    })
}

/// Copies values to their place in `memory`, and waits for that.
pub fn write<T: NoUninit>(memory: &DeviceMemory, target: Address, values: &[T]) -> Result<()> {
    memory.write(target.range_in::<T>(memory, 0).start, cast_slice(values))
}
