//! The interface that a token scheduler drives.

use despina_tensor::{Buffer, Device, Error, Result};

use crate::{AllocateStaging, DeviceDraws, Import, KvEvent, PAGE_TOKENS, PrefixKey, Prompt, Token};

/// Computes a language model's logits, and owns its KV memory.
///
/// The scheduler owns each sequence's tokens, and the engine counts how many of them are computed.
/// For each step the scheduler adds a chunk for every sequence that is to advance, and then calls
/// [`step`](Self::step).
pub trait Engine: Send {
    /// Starts a sequence with KV memory for all of `prompt`, or returns `None` if there is too
    /// little. Up to `reusable` of its tokens may come from the prefix cache.
    fn admit(&mut self, prompt: Prompt<'_>, reusable: usize) -> Option<SequenceHandle>;

    /// Skips as much of `prompt`, which is a beginning of the sequence, as other sequences have
    /// computed or are about to. Returns how many of the sequence's tokens then count as computed.
    fn reuse_prefix(&mut self, sequence: SequenceHandle, prompt: Prompt<'_>) -> usize;

    /// Reserves KV memory for `length` tokens in all. Returns whether there was enough.
    fn grow(&mut self, sequence: SequenceHandle, length: usize) -> bool;

    /// Returns the most tokens that the sequence's next chunk may have. That is 0 if it should
    /// wait, since a chunk that has been added already is computing its prefix.
    fn max_chunk_tokens(&self, _sequence: SequenceHandle) -> usize {
        usize::MAX
    }

    /// Adds a chunk to the next step, with those tokens of `prompt` that are not yet computed. The
    /// positions from `logits_from` on get logits. No sequence may be freed until that step.
    fn add_chunk(&mut self, sequence: SequenceHandle, prompt: Prompt<'_>, logits_from: usize);

    /// Returns whether the engine can verify draft tokens. Only an engine with batch invariance can
    /// do that and leave its answers as they were.
    fn supports_drafts(&self) -> bool {
        false
    }

    /// Appends draft tokens to the next step's chunk number `chunk`, which must want logits at its
    /// end. Their logits follow those, in order and on the same thread. Returns whether it could.
    fn add_drafts(&mut self, _chunk: usize, _drafts: &[Token]) -> bool {
        false
    }

    /// Returns whether a draft token that was right counts as computed. If not, the sequence's next
    /// chunk computes it again, since the step left the recurrent state as it was before the drafts.
    fn keeps_drafts(&self) -> bool {
        true
    }

    /// Counts all of `prompt` as computed. It ends in a draft token of the last step that was
    /// right, and the engine [keeps drafts](Self::keeps_drafts).
    fn accept_draft(&mut self, _sequence: SequenceHandle, _prompt: Prompt<'_>) {}

    /// Computes the chunks that were added. After an error, every sequence must be freed.
    fn step(&mut self, on_logits: OnLogits<'_>) -> Result<()>;

    /// Does what [`step`](Self::step) does, and lets the device draw tokens if it can.
    fn step_with_draws(&mut self, _draws: &dyn DeviceDraws, on_logits: OnLogits<'_>) -> Result<()> {
        self.step(on_logits)
    }

    /// Returns why the engine can compute nothing more, once its device has failed for good.
    fn failure(&self) -> Option<&Error> {
        None
    }

    /// Ends a sequence. What it has computed may stay in the prefix cache.
    fn free(&mut self, sequence: SequenceHandle);

    /// Returns the share of KV memory that sequences hold, from 0 to 1.
    fn kv_usage(&self) -> f64;

    /// Returns the most KV memory that a sequence of `length` tokens holds, in slots. A page has
    /// [`PAGE_TOKENS`] slots.
    fn slots_to_run(&self, length: usize) -> usize {
        length.next_multiple_of(PAGE_TOKENS)
    }

    /// Gives KV memory so many pages, and empties the prefix cache. There must be no sequence. After
    /// an error there may be no pages at all, until a later call succeeds.
    fn resize_kv(&mut self, _pages: usize) -> Result<()> {
        Err(Error::unsupported("this engine's KV memory has a fixed size"))
    }

    /// Returns the prefix cache, or `None` if the engine does not keep KV memory in keyed pages.
    fn prefix_cache(&mut self) -> Option<&mut dyn PrefixCache> {
        None
    }
}

/// Names a sequence from [`Engine::admit`] until [`Engine::free`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SequenceHandle(pub usize);

/// Receives the number of a chunk in its step, the index of a token in that chunk's sequence, and
/// the logits of the next token. It is called from several threads at once.
pub type OnLogits<'a> = &'a (dyn Fn(usize, usize, &mut [f32]) + Sync);

/// An engine's KV memory as another process sees it: blocks that are found by their hashes. It is
/// used only between steps.
///
/// A `chain` holds the key of each 16 tokens of one prompt. A batch of blocks has at most
/// `max_bytes`, unless one block alone is larger.
pub trait PrefixCache {
    /// Returns what was stored or evicted since the last call. Nothing is recorded until the first
    /// call.
    fn take_events(&mut self) -> Vec<KvEvent>;

    /// Returns the hashes of the next batch of blocks that the cache lacks for a sequence to resume
    /// at the end of the chain.
    fn missing_blocks(&self, chain: &[PrefixKey], max_bytes: usize) -> Vec<PrefixKey>;

    /// Returns the GPU that holds the blocks, or `None` if they are in host memory.
    fn gpu(&self) -> Option<Device>;

    /// Returns a copy of a batch of blocks, up to the first that is not cached.
    fn export_blocks(
        &self,
        hashes: &[PrefixKey],
        max_bytes: usize,
        staging: AllocateStaging<'_>,
    ) -> Result<Buffer>;

    /// Stores the `pages` that were exported for the `hashes` of some of a chain's blocks. It stops
    /// if sequences hold all the memory. After an error it has stored none, and the engine goes on.
    fn import_blocks(
        &mut self,
        chain: &[PrefixKey],
        hashes: &[PrefixKey],
        pages: &Buffer,
    ) -> Result<Import>;
}
