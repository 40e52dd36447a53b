//! The bytes of the KV pages.
//!
//! Memory is ordered by page, so it is touched a page at a time, and the system provides only the
//! pages that have been used. [`KvPlan`] says what lies where in a page.

use bytemuck::{cast_slice, cast_slice_mut};
use despina_engine::PageId;
use despina_tensor::{Error, Result};
use memmap2::MmapMut;

use super::kv_plan::KvPlan;
use crate::{memory::map_zeroed, simd::CacheLine};

pub struct KvMemory {
    memory: MmapMut,
    page_bytes: usize,
}

impl KvMemory {
    pub fn new(plan: &KvPlan, pages: usize) -> Result<Self> {
        let page_bytes = plan.geometry.page_bytes;
        let byte_size = pages.saturating_mul(page_bytes);
        let memory = map_zeroed(byte_size).map_err(|error| {
            Error::unavailable(format!(
                "cannot allocate {byte_size} bytes of KV memory: {error}; lower --kv-cache-memory-bytes"
            ))
        })?;
        Ok(Self { memory, page_bytes })
    }

    pub fn page_count(&self) -> usize {
        self.memory.len() / self.page_bytes
    }

    pub fn page(&self, page: PageId) -> &[u8] {
        &self.memory[page as usize * self.page_bytes..][..self.page_bytes]
    }

    pub fn page_mut(&mut self, page: PageId) -> &mut [u8] {
        &mut self.memory[page as usize * self.page_bytes..][..self.page_bytes]
    }

    pub fn lines(&self) -> &[CacheLine] {
        cast_slice(&self.memory)
    }

    pub fn lines_mut(&mut self) -> &mut [CacheLine] {
        cast_slice_mut(&mut self.memory)
    }
}
