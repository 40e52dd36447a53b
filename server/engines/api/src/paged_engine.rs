//! The one KV manager. With any executor, it makes an engine.

use despina_tensor::{Buffer, Device, Error, Result};

use crate::{
    AllocateStaging, Batch, DeviceDraws, Engine, Executor, Import, KvEvent, KvManager, OnLogits,
    PAGE_TOKENS, PageTable, PrefixCache, PrefixKey, Prompt, Row, RowInput, RowOutput,
    SequenceHandle, Token,
};

/// Gives KV pages to sequences, and turns each step's chunks into a [`Batch`] for its executor.
pub struct PagedEngine<E> {
    executor: E,
    manager: KvManager,
    sequences: Sequences,
    /// The chunks of the next step.
    chunks: Vec<Chunk>,
}

/// The page table of each sequence, indexed by its handle. A freed handle is used again.
#[derive(Default)]
struct Sequences(Vec<Option<PageTable>>);

/// Consecutive tokens of one sequence that the next step computes.
struct Chunk {
    /// The chunk's number in its step, which is the order in which it was added.
    number: usize,
    sequence: SequenceHandle,
    /// The tokens to compute, followed by any draft tokens.
    tokens: Vec<Token>,
    /// The slot of the first of `tokens`.
    first_slot: usize,
    /// The slot of the first draft token, or the end of the chunk if it has none.
    first_draft_slot: usize,
    logits_from: usize,
}

impl<E: Executor> PagedEngine<E> {
    /// `chunk_tokens` is the most tokens of one sequence that a step is sure to have room for.
    pub fn new(executor: E, chunk_tokens: usize) -> Self {
        let geometry = executor.kv_geometry().clone();
        let manager = KvManager::new(geometry, executor.page_count(), chunk_tokens);
        Self { executor, manager, sequences: Sequences::default(), chunks: Vec::new() }
    }

    /// See [`KvManager::evict_early`].
    pub fn evict_early(&mut self) {
        self.manager.evict_early();
    }

    fn check_device(&self) -> Result<()> {
        self.executor.failure().cloned().map_or(Ok(()), Err)
    }

    fn run_chunks(
        &mut self,
        draws: Option<&dyn DeviceDraws>,
        on_logits: OnLogits<'_>,
    ) -> Result<()> {
        let sequences = &self.sequences;
        // Sequences with a common prefix become neighbours, so that they read it together.
        self.chunks.sort_by_key(|chunk| &sequences.get(chunk.sequence).groups);
        let mut rows = Vec::with_capacity(self.chunks.iter().map(|chunk| chunk.tokens.len()).sum());
        for chunk in &self.chunks {
            rows.extend(chunk.rows(sequences.get(chunk.sequence)));
        }
        let result = if rows.is_empty() {
            Ok(())
        } else {
            self.executor.run(Batch { rows, draws }, on_logits)
        };
        if result.is_err() {
            self.chunks.clear();
            self.manager.clear_cache();
        }
        for chunk in self.chunks.drain(..) {
            self.manager.finish_step(self.sequences.get_mut(chunk.sequence));
        }
        result
    }
}

impl<E: Executor> Engine for PagedEngine<E> {
    fn admit(&mut self, prompt: Prompt<'_>, reusable: usize) -> Option<SequenceHandle> {
        let table = self.manager.admit(prompt, reusable)?;
        Some(self.sequences.insert(table))
    }

    fn reuse_prefix(&mut self, sequence: SequenceHandle, prompt: Prompt<'_>) -> usize {
        let table = self.sequences.get_mut(sequence);
        self.manager.reuse_prefix(table, prompt);
        table.computed_tokens
    }

    fn grow(&mut self, sequence: SequenceHandle, length: usize) -> bool {
        self.manager.grow(self.sequences.get_mut(sequence), length)
    }

    fn max_chunk_tokens(&self, sequence: SequenceHandle) -> usize {
        let table = self.sequences.get(sequence);
        let computes_prefix = |chunk: &Chunk| {
            let other = self.sequences.get(chunk.sequence);
            self.manager.is_about_to_share(table, other, chunk.first_slot)
        };
        if table.could_reuse_more() && self.chunks.iter().any(computes_prefix) {
            return 0;
        }
        table.end_slot() - table.computed_tokens
    }

    fn add_chunk(&mut self, sequence: SequenceHandle, prompt: Prompt<'_>, logits_from: usize) {
        let table = self.sequences.get_mut(sequence);
        let first_slot = table.computed_tokens;
        self.manager.mark_computed(table, prompt);
        self.manager.add_checkpoints(table, first_slot);
        self.chunks.push(Chunk {
            number: self.chunks.len(),
            sequence,
            tokens: prompt.tokens[first_slot..].to_vec(),
            first_slot,
            first_draft_slot: prompt.tokens.len(),
            logits_from,
        });
    }

    fn supports_drafts(&self) -> bool {
        true
    }

    /// A draft token lies in a page that has no key yet, so no other sequence can find it. A draft
    /// that turns out wrong is simply overwritten.
    fn add_drafts(&mut self, chunk: usize, drafts: &[Token]) -> bool {
        let Chunk { sequence, first_draft_slot, .. } = self.chunks[chunk];
        // A grammar can force an end token of its own, which the model does not have.
        let vocab_size = self.executor.program().vocab_size;
        let all_exist = drafts.iter().all(|&token| (token as usize) < vocab_size);
        let end = first_draft_slot + drafts.len();
        let can_add =
            all_exist && self.grow(sequence, end) && end <= self.sequences.get(sequence).end_slot();
        if can_add {
            self.chunks[chunk].tokens.extend_from_slice(drafts);
        }
        can_add
    }

    fn keeps_drafts(&self) -> bool {
        self.executor.kv_geometry().state.is_none()
    }

    fn accept_draft(&mut self, sequence: SequenceHandle, prompt: Prompt<'_>) {
        self.manager.mark_computed(self.sequences.get_mut(sequence), prompt);
    }

    fn step(&mut self, on_logits: OnLogits<'_>) -> Result<()> {
        self.run_chunks(None, on_logits)
    }

    fn step_with_draws(&mut self, draws: &dyn DeviceDraws, on_logits: OnLogits<'_>) -> Result<()> {
        self.run_chunks(Some(draws), on_logits)
    }

    fn failure(&self) -> Option<&Error> {
        self.executor.failure()
    }

    fn free(&mut self, sequence: SequenceHandle) {
        self.manager.free(self.sequences.remove(sequence));
    }

    fn kv_usage(&self) -> f64 {
        self.manager.usage()
    }

    fn slots_to_run(&self, length: usize) -> usize {
        self.manager.pages_to_run(length) * PAGE_TOKENS
    }

    fn resize_kv(&mut self, pages: usize) -> Result<()> {
        assert!(self.sequences.0.iter().all(Option::is_none), "a sequence still holds pages");
        let result = self.executor.resize_kv(pages);
        self.manager.resize(self.executor.page_count());
        result
    }

    fn prefix_cache(&mut self) -> Option<&mut dyn PrefixCache> {
        Some(self)
    }
}

impl<E: Executor> PrefixCache for PagedEngine<E> {
    fn take_events(&mut self) -> Vec<KvEvent> {
        self.manager.take_events()
    }

    fn missing_blocks(&self, chain: &[PrefixKey], max_bytes: usize) -> Vec<PrefixKey> {
        self.manager.missing(chain, max_bytes)
    }

    fn gpu(&self) -> Option<Device> {
        self.executor.gpu()
    }

    fn export_blocks(
        &self,
        hashes: &[PrefixKey],
        max_bytes: usize,
        staging: AllocateStaging<'_>,
    ) -> Result<Buffer> {
        self.check_device()?;
        self.executor.read_pages(&self.manager.pages_to_export(hashes, max_bytes), staging)
    }

    fn import_blocks(
        &mut self,
        chain: &[PrefixKey],
        hashes: &[PrefixKey],
        pages: &Buffer,
    ) -> Result<Import> {
        self.check_device()?;
        let page_count = pages.len() / self.executor.kv_geometry().page_bytes;
        self.manager.import(chain, hashes, page_count, |targets| {
            self.executor.write_pages(pages, targets)?;
            pages.verify()
        })
    }
}

impl Chunk {
    fn rows<'a>(&self, sequence: &'a PageTable) -> impl Iterator<Item = Row<'a>> {
        self.tokens.iter().enumerate().map(move |(index, &token)| {
            let slot = self.first_slot + index;
            let output = if slot < self.logits_from {
                RowOutput::Nothing
            } else if slot < self.first_draft_slot {
                RowOutput::Logits
            } else {
                RowOutput::DraftLogits
            };
            let input = RowInput::Token(token);
            Row { sequence, chunk: self.number, input, slot, position: slot, output }
        })
    }
}

impl Sequences {
    const IS_LIVE: &str = "a sequence is used only until it is freed";

    fn insert(&mut self, table: PageTable) -> SequenceHandle {
        let index = self.0.iter().position(Option::is_none).unwrap_or(self.0.len());
        if index == self.0.len() {
            self.0.push(None);
        }
        self.0[index] = Some(table);
        SequenceHandle(index)
    }

    fn get(&self, sequence: SequenceHandle) -> &PageTable {
        self.0[sequence.0].as_ref().expect(Self::IS_LIVE)
    }

    fn get_mut(&mut self, sequence: SequenceHandle) -> &mut PageTable {
        self.0[sequence.0].as_mut().expect(Self::IS_LIVE)
    }

    fn remove(&mut self, sequence: SequenceHandle) -> PageTable {
        self.0[sequence.0].take().expect(Self::IS_LIVE)
    }
}
