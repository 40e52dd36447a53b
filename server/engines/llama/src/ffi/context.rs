//! A llama.cpp context, which is a model with its KV memory.

use std::ptr::{self, NonNull};

use despina_tensor::{Error, Result};
use llama_cpp_sys_2 as sys;

use super::{LlamaModel, library::with_cause};
use crate::slot_memory::{Rewind, SlotEdit, SlotMemory, SlotRow};

/// llama.cpp's limit on sequence ids.
pub const MAX_SLOTS: usize = 256;
/// The most tokens in one call of `llama_decode`. llama.cpp's working memory grows with this, and
/// its speed hardly does.
const MAX_BATCH: usize = 512;
/// ggml's limit on threads.
const MAX_THREADS: usize = 512;

/// The sizes with which a context is created.
pub struct ContextSizes {
    pub cells: usize,
    pub slots: usize,
    pub token_budget: usize,
    pub threads: usize,
}

/// Owns a `llama_context` and its model.
pub struct LlamaContext {
    raw: NonNull<sys::llama_context>,
    /// The context's KV memory, which lives as long as `raw`.
    memory: sys::llama_memory_t,
    max_batch: usize,
    slots: usize,
    rewind: Rewind,
    model: LlamaModel,
}

// SAFETY: A context is not tied to a thread, and this value owns it.
unsafe impl Send for LlamaContext {}

impl LlamaContext {
    pub(crate) fn new(model: LlamaModel, sizes: ContextSizes) -> Result<Self> {
        // llama.cpp asserts that a batch holds a token of each slot, and that the cells hold a batch.
        let batch = sizes.token_budget.clamp(sizes.slots, MAX_BATCH);
        // SAFETY: The function only returns a plain value.
        let mut parameters = unsafe { sys::llama_context_default_params() };
        parameters.n_ctx = sizes.cells.clamp(batch, i32::MAX as usize) as u32;
        parameters.n_batch = batch as u32;
        parameters.n_ubatch = batch as u32;
        parameters.n_seq_max = sizes.slots as u32;
        parameters.n_threads = sizes.threads.min(MAX_THREADS) as i32;
        parameters.n_threads_batch = parameters.n_threads;
        parameters.offload_kqv = model.is_on_gpu();
        parameters.op_offload = model.is_on_gpu();
        // All slots use one pool, in which a copy shares the cells of its source.
        parameters.kv_unified = true;
        // Sliding-window layers get as many cells as the others.
        parameters.swa_full = true;
        // SAFETY: The model is live, and `Self` keeps it for as long as the context.
        let create = || unsafe { sys::llama_init_from_model(model.as_ptr(), parameters) };
        let (raw, cause) = with_cause(create);
        let raw = NonNull::new(raw).ok_or_else(|| {
            Error::unavailable(format!(
                "llama.cpp cannot start the model: {cause}; if memory is short, lower \
                 --kv-cache-memory-bytes or --max-num-seqs"
            ))
        })?;
        // SAFETY: The context is live.
        let memory = unsafe { sys::llama_get_memory(raw.as_ptr()) };
        // The context is owned from here on, so that an error frees it.
        let mut context = Self {
            raw,
            memory,
            max_batch: batch,
            slots: sizes.slots,
            rewind: Rewind::Never,
            model,
        };
        if memory.is_null() {
            return Err(context.model.not_a_generator_error());
        }
        context.rewind = context.probe_rewind()?;
        Ok(context)
    }

    /// Computes two tokens to find out whether the model can rewind. Some models that llama.cpp does
    /// not call recurrent also keep only their last position.
    fn probe_rewind(&mut self) -> Result<Rewind> {
        let row = |position| SlotRow { slot: 0, position, token: 0, wants_logits: position == 1 };
        self.decode(&[row(0), row(1)], &mut |_, _| {})?;
        let forgets = self.model.is_recurrent || self.first_position(0) > 0;
        self.edit(SlotEdit::Clear(0));
        Ok(match self.model.window {
            _ if forgets => Rewind::Never,
            0 => Rewind::Always,
            window => Rewind::Window(window),
        })
    }

    /// Returns llama.cpp's id for a slot. The check is what makes the id safe to pass.
    fn sequence_id(&self, slot: usize) -> sys::llama_seq_id {
        assert!(slot < self.slots);
        slot as i32
    }

    fn decode_batch(&mut self, rows: &[SlotRow]) -> Result<()> {
        let mut tokens: Vec<_> = rows.iter().map(|row| row.token as i32).collect();
        let mut positions: Vec<_> = rows.iter().map(|row| row.position as i32).collect();
        // llama.cpp takes a list of sequence ids for each token, and each of our lists has one.
        let mut ids: Vec<_> = rows.iter().map(|row| self.sequence_id(row.slot)).collect();
        let mut id_counts = vec![1i32; rows.len()];
        let mut id_lists: Vec<_> = ids.iter_mut().map(ptr::from_mut).collect();
        let mut wants_logits: Vec<_> = rows.iter().map(|row| i8::from(row.wants_logits)).collect();
        let batch = sys::llama_batch {
            n_tokens: rows.len() as i32,
            token: tokens.as_mut_ptr(),
            embd: ptr::null_mut(),
            pos: positions.as_mut_ptr(),
            n_seq_id: id_counts.as_mut_ptr(),
            seq_id: id_lists.as_mut_ptr(),
            logits: wants_logits.as_mut_ptr(),
        };
        // SAFETY: Each array has an element for each row and outlives the call. llama.cpp checks
        // the tokens and the positions.
        match with_cause(|| unsafe { sys::llama_decode(self.raw.as_ptr(), batch) }) {
            (0, _) => Ok(()),
            (1, _) => Err(Error::internal("llama.cpp found no room in KV memory for a step")),
            (_, cause) => Err(Error::internal(format!("llama.cpp failed in a step: {cause}"))),
        }
    }

    /// Returns the logits of a row of the batch that was decoded last.
    fn logits(&mut self, row: usize) -> Result<&mut [f32]> {
        // SAFETY: The context is live, and llama.cpp checks the row.
        let first = unsafe { sys::llama_get_logits_ith(self.raw.as_ptr(), row as i32) };
        if first.is_null() {
            return Err(self.model.not_a_generator_error());
        }
        // SAFETY: A row has a logit for each token, in host memory that only the next call on the
        // context touches, and the slice borrows the context.
        Ok(unsafe { std::slice::from_raw_parts_mut(first, self.model.vocab_size) })
    }
}

impl SlotMemory for LlamaContext {
    fn rewind(&self) -> Rewind {
        self.rewind
    }

    fn first_position(&self, slot: usize) -> usize {
        // SAFETY: The memory is live, and the id is in range.
        let first = unsafe { sys::llama_memory_seq_pos_min(self.memory, self.sequence_id(slot)) };
        first.try_into().unwrap_or(usize::MAX)
    }

    fn edit(&mut self, edit: SlotEdit) {
        match edit {
            // SAFETY: The memory is live, and the id is in range. Removing all of it cannot fail.
            SlotEdit::Clear(slot) => unsafe {
                sys::llama_memory_seq_rm(self.memory, self.sequence_id(slot), -1, -1);
            },
            SlotEdit::Copy { from, to, length } => {
                let end = length.map_or(-1, |length| length as i32);
                // SAFETY: The memory is live, and the ids are in range.
                unsafe {
                    sys::llama_memory_seq_cp(
                        self.memory,
                        self.sequence_id(from),
                        self.sequence_id(to),
                        -1,
                        end,
                    )
                }
            }
        }
    }

    fn decode(
        &mut self,
        rows: &[SlotRow],
        on_logits: &mut dyn FnMut(usize, &mut [f32]),
    ) -> Result<()> {
        for (number, rows) in rows.chunks(self.max_batch).enumerate() {
            self.decode_batch(rows)?;
            for index in (0..rows.len()).filter(|&index| rows[index].wants_logits) {
                on_logits(number * self.max_batch + index, self.logits(index)?);
            }
        }
        Ok(())
    }
}

impl Drop for LlamaContext {
    fn drop(&mut self) {
        // SAFETY: This value owns the context, and its model is dropped after this.
        unsafe { sys::llama_free(self.raw.as_ptr()) }
    }
}
