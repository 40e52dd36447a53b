//! The lists that describe one step, which go to the GPU in one copy.

use bytemuck::{NoUninit, cast_slice};
use despina_tensor::{Device, DeviceMemory, Result};

use crate::{
    driver::Stream,
    memory::{self, Address},
};

/// A step's lists, one after another.
pub struct StepData {
    words: Vec<u32>,
    /// It grows with the longest step so far, nearly all of which is page tables.
    memory: DeviceMemory,
}

/// Where one list lies among the others.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Section {
    first_word: usize,
    pub count: usize,
}

impl StepData {
    /// The size that it starts with. That is enough for the page tables of several million tokens.
    pub const INITIAL_BYTES: usize = 2 << 20;

    pub fn new(device: Device) -> Result<Self> {
        Ok(Self { words: Vec::new(), memory: memory::allocate(device, Self::INITIAL_BYTES)? })
    }

    pub fn clear(&mut self) {
        self.words.clear();
    }

    /// Adds a list, at a multiple of 16 bytes.
    pub fn push<T: NoUninit>(&mut self, values: &[T]) -> Section {
        let first_word = self.words.len().next_multiple_of(4);
        self.words.resize(first_word, 0);
        self.words.extend_from_slice(cast_slice(values));
        Section { first_word, count: values.len() }
    }

    /// Makes room for the lists on the GPU. Returns whether that has changed their addresses.
    pub fn reserve(&mut self) -> Result<bool> {
        let byte_size = size_of_val(&self.words[..]);
        let must_grow = byte_size > self.memory.byte_size();
        if must_grow {
            self.memory = memory::allocate(self.memory.device(), byte_size.next_power_of_two())?;
        }
        Ok(must_grow)
    }

    /// Queues the copy of the lists, for which there must be room.
    pub fn upload(&self, stream: &mut Stream) -> Result<()> {
        stream.upload(&self.memory, &self.words)
    }

    pub fn address(&self, section: Section) -> Address {
        Address::of(&self.memory).at::<u32>(section.first_word)
    }
}
