//! The seams between a token scheduler, a model and the hardware that computes it.
//!
//! ```text
//! scheduler --Engine--> PagedEngine --Executor--> a CPU's or a GPU's kernels
//!                       (KV pages)                (runs a Program on each Batch)
//! ```
//!
//! A model's spec is lowered once, at load, to a [`Program`] of fused ops. An [`Executor`] runs
//! those ops on one kind of device, and knows no model family. [`PagedEngine`] manages KV pages and
//! the prefix cache for any executor, and so implements [`Engine`], which is all that a scheduler
//! sees.
//!
//! This crate must never know a device, a kernel, text, a request or an async runtime.

mod batch;
mod draw;
mod encoder;
mod engine;
mod executor;
mod kv;
mod lowering;
mod memory;
mod paged_engine;
pub mod program;
mod prompt;

pub use self::{
    batch::{Batch, Row, RowInput, RowOutput},
    draw::{DeviceDraws, Draw},
    encoder::{EmbeddingIds, EncoderOutput, EncoderTokens},
    engine::{Engine, OnLogits, PrefixCache, SequenceHandle},
    executor::{AllocateStaging, Executor, catch_panic, fingerprint},
    kv::{
        CHECKPOINT_TOKENS, Checkpoint, GroupPages, Import, KvEvent, KvFormat, KvGeometry, KvGroup,
        KvLayer, KvLayout, KvManager, KvShape, LINE_BYTES, PageId, PagePlan, PageTable, Place,
        StatePages, StatePiece, StateShape,
    },
    memory::{MemoryReservation, check_weights_fit},
    paged_engine::PagedEngine,
    program::Program,
    prompt::{PAGE_TOKENS, PrefixKey, Prompt, Token},
};
