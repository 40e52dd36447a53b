//! The KV memory of an instance on a GPU, which grows and shrinks as other models come and go.

use despina_core::Name;
use despina_engine::{Engine, PAGE_TOKENS};
use despina_placement::GpuLease;
use despina_tensor::Result;

/// Turns the share of a GPU that an instance is given into pages of its engine.
pub struct GpuKvMemory {
    pub model: Name,
    pub lease: GpuLease,
    page_bytes: usize,
    /// The number of pages that the model's context takes.
    min_pages: usize,
    pages: usize,
}

impl GpuKvMemory {
    /// Describes an engine that has been loaded with the fewest pages that it may have.
    pub fn new(model: Name, lease: GpuLease, page_bytes: usize, pages: usize) -> Self {
        Self { model, lease, page_bytes, min_pages: pages, pages }
    }

    /// Returns the size in the unit of [`Engine::slots_to_run`].
    pub fn slots(&self) -> usize {
        self.pages * PAGE_TOKENS
    }

    pub fn byte_size(&self) -> usize {
        self.pages * self.page_bytes
    }

    /// Gives the engine its current share. If that is another number of pages, `free_sequences` is
    /// called first, and the prefix cache is lost. After an error the engine has no KV memory.
    pub fn resize(
        &mut self,
        engine: &mut dyn Engine,
        free_sequences: impl FnOnce(&mut dyn Engine),
    ) -> Result<()> {
        self.lease.resize_kv(|byte_size| {
            let mut pages = (byte_size / self.page_bytes).max(self.min_pages);
            if pages != self.pages {
                free_sequences(engine);
                // Another process may have taken memory since it was measured.
                while let Err(error) = engine.resize_kv(pages) {
                    if pages == self.min_pages || engine.failure().is_some() {
                        return Err(error);
                    }
                    pages = self.min_pages.midpoint(pages);
                }
                self.pages = pages;
            }
            Ok(self.pages * self.page_bytes)
        })
    }
}
