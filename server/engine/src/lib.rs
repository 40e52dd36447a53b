//! Computes a language model's logits, and owns its KV memory; or computes an encoder's states. It
//! knows no text, no request and no async runtime.
//!
//! # Batch invariance
//!
//! A token's logits depend on the tokens before it and on nothing else, bit for bit. Every sum
//! has one order. A matrix product runs along its depth with a column in each lane, so rows never
//! meet. Attention takes keys in spans that are fixed by position, and folds the spans from first
//! to last, whichever thread computed them. Keys and values are always read back from their pages.

mod architectures;
mod attention;
mod cache;
mod crew;
mod encoder;
mod files;
mod forward;
mod kernels;
mod memory;
mod native;
mod pages;
mod rope;
mod shape;
#[allow(unsafe_code)]
mod simd;
#[allow(unsafe_code)]
mod threads;
mod weights;

use despina_tensor::Result;

pub use self::{
    cache::{Cache, Prefix},
    encoder::{Dense, Encoder, EncoderCheckpoint, EncoderShape, Text},
    files::{Checkpoint, Metadata, ReadText, is_off, shard_names},
    kernels::{exponentiate, maximum, page::KvFormat, peaks},
    memory::{Reservation, check_weights_fit, machine_bytes},
    native::{Native, Options},
    pages::{PAGE_TOKENS, Pages, Table},
    shape::Shape,
    simd::Isa,
    weights::Quantize,
};

pub type Token = u32;

/// Names a sequence from [`Engine::admit`] until [`Engine::free`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sequence(pub usize);

/// Takes the number of a chunk in its step, a position, and the logits of the token after that
/// position. It is called from several threads at once.
pub type OnLogits<'a> = &'a (dyn Fn(usize, usize, &mut [f32]) + Sync);

/// The arithmetic below a token scheduler. It has a count of computed tokens for each sequence,
/// and the scheduler has the tokens.
pub trait Engine: Send {
    /// Sets memory aside for all of `tokens`, or gives `None` if there is too little. Up to
    /// `reusable` of them may come from earlier sequences with the same `salt`.
    fn admit(&mut self, tokens: &[Token], reusable: usize, salt: &[u8]) -> Option<Sequence>;

    /// Skips what other sequences have computed, or are about to, of this beginning of the
    /// sequence. Gives the count of computed tokens.
    fn reuse(&mut self, sequence: Sequence, tokens: &[Token]) -> usize;

    /// Sets memory aside for a length. Gives whether there was enough.
    fn grow(&mut self, sequence: Sequence, length: usize) -> bool;

    /// Adds a chunk to the next step: those of `tokens` that are not yet computed. Positions from
    /// `logits_from` on get logits. No sequence may be freed between this and the step.
    fn enlist(&mut self, sequence: Sequence, tokens: &[Token], logits_from: usize);

    /// Only an engine with batch invariance can take guesses and leave its answers as they were.
    fn takes_guesses(&self) -> bool {
        false
    }

    /// Lengthens the step's `chunk`, which wants logits at its end, by tokens that may follow it. They
    /// get logits too, in order and on one thread. Gives whether it could.
    fn guess(&mut self, _chunk: usize, _guesses: &[Token]) -> bool {
        false
    }

    /// Counts `tokens` as computed, which end in a guess of the last step that was right.
    fn confirm(&mut self, _sequence: Sequence, _tokens: &[Token]) {}

    /// Computes the chunks. After an error, every sequence must be freed.
    fn step(&mut self, on_logits: OnLogits<'_>) -> Result<()>;

    fn free(&mut self, sequence: Sequence);

    /// The share of KV memory that sequences hold, from 0 to 1.
    fn usage(&self) -> f64;

    /// `None` if its memory is not in pages that can be named.
    fn cache(&mut self) -> Option<&mut dyn Cache> {
        None
    }
}
