//! The interface that each kind of device implements.

use std::panic::{AssertUnwindSafe, catch_unwind};

use despina_models::ResolvedModel;
use despina_tensor::{Buffer, Device, Error, Lease, Result};

use crate::{Batch, KvGeometry, OnLogits, PAGE_TOKENS, PageId, Program};

/// Runs a [`Program`] on one device, and holds the model's weights and the bytes of its KV pages.
/// It knows no model family, and never decides which page holds what.
///
/// # Batch invariance
///
/// A row's logits must depend on the tokens of its own sequence and on nothing else, bit for bit:
/// not on the other rows, on how the sequence was cut into chunks, or on the number of threads. The
/// prefix cache, draft tokens and pre-emption all rely on that.
pub trait Executor: Send {
    fn program(&self) -> &Program;

    /// Names all that the executor adds to the program's arithmetic: its kernels' numerics, the
    /// quantisation of its weights, and the layout of its pages. Two executors with the same id may
    /// exchange pages.
    fn numerics_id(&self) -> String;

    /// Runs the program's ops on a batch that has at least one row. Each op finishes for every row
    /// before the next op begins, so a row may attend to a page that another row of the batch
    /// fills.
    ///
    /// A draft row must leave its sequence's recurrent state as it was.
    ///
    /// After an error, the contents of the pages are unknown.
    fn run(&mut self, batch: Batch<'_>, on_logits: OnLogits<'_>) -> Result<()>;

    /// Returns why every further run will fail, once the device has failed for good.
    fn failure(&self) -> Option<&Error> {
        None
    }

    /// Returns the number of KV pages.
    fn page_count(&self) -> usize;

    fn kv_geometry(&self) -> &KvGeometry;

    /// Replaces KV memory with so many pages, whose contents are unknown. After an error,
    /// [`page_count`](Self::page_count) says how many there are.
    fn resize_kv(&mut self, _pages: usize) -> Result<()> {
        Err(Error::unsupported("this device's KV memory has a fixed size"))
    }

    /// Returns the GPU that holds the pages, or `None` if they are in host memory.
    fn gpu(&self) -> Option<Device> {
        None
    }

    /// Returns a copy of `pages`, one after another. Pages on a GPU are copied to the memory that
    /// `staging` gives, or else to the host.
    fn read_pages(&self, pages: &[PageId], staging: AllocateStaging<'_>) -> Result<Buffer>;

    /// Copies each page of `source` to the page that `targets` has in the same place, if it has
    /// one. The caller verifies `source` afterwards.
    ///
    /// After an error, the contents of the targets are unknown. No other page is harmed.
    fn write_pages(&mut self, source: &Buffer, targets: &[Option<PageId>]) -> Result<()>;
}

/// Returns just so many bytes of a GPU's memory that another process can open, or `None` if the
/// pages are to go through host memory.
pub type AllocateStaging<'a> = &'a dyn Fn(usize, Device) -> Option<Lease>;

/// Returns a hash of all that decides a model's logits and the bytes of its KV pages. Workers with
/// the same fingerprint can stand in for each other. It reads every weight.
pub fn fingerprint(model: &ResolvedModel, executor: &impl Executor) -> Result<[u8; 32]> {
    let kv_format = executor.program().kv_layout.format.name();
    let windows = executor.program().kv_layout.group_windows();
    model.tensors.digest(&(&model.spec, PAGE_TOKENS, kv_format, windows, executor.numerics_id()))
}

/// Runs a forward pass, and turns a panic in it into an error, so that only its requests fail.
pub fn catch_panic<T>(pass: impl FnOnce() -> T) -> Result<T> {
    catch_unwind(AssertUnwindSafe(pass))
        .map_err(|_| Error::internal("the engine panicked; the log has the details"))
}
