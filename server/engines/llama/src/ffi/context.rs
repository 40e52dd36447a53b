//! A model with its KV memory.

use std::ptr::{self, NonNull};

use despina_tensor::{Error, Result};
use llama_cpp_sys_2 as sys;

use super::{Model, library::with_cause};
use crate::engine::{Edit, Memory, Rewind, Row};

/// llama.cpp's limit on sequence ids.
pub const MAX_SLOTS: usize = 256;
/// llama.cpp's working memory grows with this, and its speed hardly does.
const MAX_BATCH: usize = 512;
/// ggml's limit.
const MAX_THREADS: usize = 512;

pub struct Sizes {
    pub cells: usize,
    pub slots: usize,
    pub step_tokens: usize,
    pub threads: usize,
}

pub struct Context {
    raw: NonNull<sys::llama_context>,
    /// The context's own.
    memory: sys::llama_memory_t,
    batch: usize,
    slots: usize,
    rewind: Rewind,
    model: Model,
}

// SAFETY: A context belongs to no thread, and we own it.
unsafe impl Send for Context {}

impl Context {
    pub(crate) fn new(model: Model, sizes: Sizes) -> Result<Self> {
        // llama.cpp asserts that a batch holds a token of each slot, and that the cells hold a batch.
        let batch = sizes.step_tokens.clamp(sizes.slots, MAX_BATCH);
        // SAFETY: It returns a plain value.
        let mut parameters = unsafe { sys::llama_context_default_params() };
        parameters.n_ctx = sizes.cells.clamp(batch, i32::MAX as usize) as u32;
        (parameters.n_batch, parameters.n_ubatch) = (batch as u32, batch as u32);
        parameters.n_seq_max = sizes.slots as u32;
        parameters.n_threads = sizes.threads.min(MAX_THREADS) as i32;
        parameters.n_threads_batch = parameters.n_threads;
        (parameters.offload_kqv, parameters.op_offload) = (model.is_on_gpu(), model.is_on_gpu());
        // One pool in which copies share cells, and as many cells for sliding layers as for others.
        (parameters.kv_unified, parameters.swa_full) = (true, true);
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
        let (slots, rewind) = (sizes.slots, Rewind::Never);
        let mut context = Self { raw, memory, batch, slots, rewind, model };
        if memory.is_null() {
            return Err(context.model.is_no_generator());
        }
        context.rewind = context.probe()?;
        Ok(context)
    }

    /// Some models that are not called recurrent also keep only their last position.
    fn probe(&mut self) -> Result<Rewind> {
        let row = |position| Row { slot: 0, position, token: 0, wants_logits: position == 1 };
        self.decode(&[row(0), row(1)], &mut |_, _| {})?;
        let forgets = self.model.is_recurrent || self.first_position(0) > 0;
        self.edit(Edit::Clear(0));
        Ok(match self.model.window {
            _ if forgets => Rewind::Never,
            0 => Rewind::Always,
            window => Rewind::Window(window),
        })
    }

    fn id(&self, slot: usize) -> sys::llama_seq_id {
        assert!(slot < self.slots);
        slot as i32
    }

    fn decode_batch(&mut self, rows: &[Row]) -> Result<()> {
        let column = |of: &dyn Fn(&Row) -> i32| Vec::from_iter(rows.iter().map(of));
        let (mut tokens, mut positions) =
            (column(&|row| row.token as i32), column(&|row| row.position as i32));
        let (mut ids, mut counts) = (column(&|row| self.id(row.slot)), column(&|_| 1));
        let mut lists = Vec::from_iter(ids.iter_mut().map(ptr::from_mut));
        let mut wanted = Vec::from_iter(rows.iter().map(|row| i8::from(row.wants_logits)));
        let batch = sys::llama_batch {
            n_tokens: rows.len() as i32,
            token: tokens.as_mut_ptr(),
            embd: ptr::null_mut(),
            pos: positions.as_mut_ptr(),
            n_seq_id: counts.as_mut_ptr(),
            seq_id: lists.as_mut_ptr(),
            logits: wanted.as_mut_ptr(),
        };
        // SAFETY: Each array has an element for each row and outlives the call. llama.cpp checks
        // the tokens and the positions.
        match with_cause(|| unsafe { sys::llama_decode(self.raw.as_ptr(), batch) }) {
            (0, _) => Ok(()),
            (1, _) => Err(Error::internal("llama.cpp found no room in KV memory for a step")),
            (_, cause) => Err(Error::internal(format!("llama.cpp failed in a step: {cause}"))),
        }
    }

    fn logits(&mut self, row: usize) -> Result<&mut [f32]> {
        // SAFETY: The context is live, and llama.cpp checks the row.
        let first = unsafe { sys::llama_get_logits_ith(self.raw.as_ptr(), row as i32) };
        if first.is_null() {
            return Err(self.model.is_no_generator());
        }
        // SAFETY: A row has a logit for each token, in host memory that only the next call on the
        // context touches, and the slice borrows the context.
        Ok(unsafe { std::slice::from_raw_parts_mut(first, self.model.vocabulary) })
    }
}

impl Memory for Context {
    fn rewind(&self) -> Rewind {
        self.rewind
    }

    fn first_position(&self, slot: usize) -> usize {
        // SAFETY: The memory is live, and the id is in range.
        let first = unsafe { sys::llama_memory_seq_pos_min(self.memory, self.id(slot)) };
        first.try_into().unwrap_or(usize::MAX)
    }

    fn edit(&mut self, edit: Edit) {
        match edit {
            // SAFETY: The memory is live, and the id is in range. Removing all of it cannot fail.
            Edit::Clear(slot) => unsafe {
                sys::llama_memory_seq_rm(self.memory, self.id(slot), -1, -1);
            },
            Edit::Copy { from, to, length } => {
                let end = length.map_or(-1, |length| length as i32);
                // SAFETY: The memory is live, and the ids are in range.
                unsafe {
                    sys::llama_memory_seq_cp(self.memory, self.id(from), self.id(to), -1, end)
                }
            }
        }
    }

    fn decode(&mut self, rows: &[Row], on_logits: &mut dyn FnMut(usize, &mut [f32])) -> Result<()> {
        for (number, rows) in rows.chunks(self.batch).enumerate() {
            self.decode_batch(rows)?;
            for at in (0..rows.len()).filter(|&at| rows[at].wants_logits) {
                on_logits(number * self.batch + at, self.logits(at)?);
            }
        }
        Ok(())
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: We own it, and its model is dropped after this.
        unsafe { sys::llama_free(self.raw.as_ptr()) }
    }
}
