//! The bytes of the KV pages, and where each layer and each head is in a page.
//!
//! Memory is ordered by page, then by layer, and then by KV head. So it is touched a page at a
//! time, and the system provides only the pages that have been used. [`kv_page`] has the layout of
//! one head's part of a page.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use despina_engine::{KvFormat, KvLayout, PageId, program::KvLayerId};
use despina_models::spec::AttentionHeads;
use despina_tensor::{Error, Result};
use memmap2::MmapMut;

use crate::{kernels::kv_page, memory::map_zeroed, simd::CacheLine};

pub struct KvMemory {
    memory: MmapMut,
    page_bytes: usize,
    layers: Vec<KvLayer>,
}

/// Where one layer's keys and values are in every page. All lengths count cache lines.
#[derive(Clone, Copy)]
pub struct KvLayer {
    pub heads: AttentionHeads,
    pub format: KvFormat,
    /// The length of a whole page, with all layers.
    pub page_lines: usize,
    /// The length of one KV head's part of a page.
    pub head_lines: usize,
    /// The start of the layer's first head in a page.
    first_line: usize,
}

/// Returns the size of a page that holds all of a layout's layers.
pub fn page_bytes(layout: &KvLayout) -> usize {
    let layer_lines =
        |heads: &AttentionHeads| heads.kv_heads * kv_page::lines(layout.format, heads.head_dim);
    layout.layers.iter().map(layer_lines).sum::<usize>() * size_of::<CacheLine>()
}

impl KvMemory {
    pub fn new(layout: &KvLayout, pages: usize) -> Result<Self> {
        let page_bytes = page_bytes(layout);
        let byte_size = pages.saturating_mul(page_bytes);
        let memory = map_zeroed(byte_size).map_err(|error| {
            Error::unavailable(format!(
                "cannot allocate {byte_size} bytes of KV memory: {error}; lower --kv-cache-memory-bytes"
            ))
        })?;
        let mut layers = Vec::new();
        let mut first_line = 0;
        for &heads in &layout.layers {
            let layer = KvLayer {
                heads,
                format: layout.format,
                page_lines: page_bytes / size_of::<CacheLine>(),
                head_lines: kv_page::lines(layout.format, heads.head_dim),
                first_line,
            };
            first_line = layer.lines_in_page().end;
            layers.push(layer);
        }
        Ok(Self { memory, page_bytes, layers })
    }

    pub fn page_bytes(&self) -> usize {
        self.page_bytes
    }

    pub fn page_count(&self) -> usize {
        self.memory.len() / self.page_bytes
    }

    pub fn layer(&self, layer: KvLayerId) -> KvLayer {
        self.layers[layer.0]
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

impl KvLayer {
    /// Returns the lines of a page that hold this layer's heads.
    pub fn lines_in_page(&self) -> Range<usize> {
        self.first_line..self.first_line + self.heads.kv_heads * self.head_lines
    }

    /// Returns the lines of all KV memory that hold one KV head's part of one page.
    pub fn head_in_page(&self, page: PageId, kv_head: usize) -> Range<usize> {
        let start = page as usize * self.page_lines + self.first_line + kv_head * self.head_lines;
        start..start + self.head_lines
    }
}
