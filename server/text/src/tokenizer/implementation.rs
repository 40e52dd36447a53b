//! The two libraries that can tokenise a text, and the guards around calls to Hugging Face's.

use std::panic::{AssertUnwindSafe, catch_unwind};

use despina_tensor::{Error, Result};
use parking_lot::{Mutex, MutexGuard};

use super::external::ExternalTokenizer;
use crate::Token;

/// The library that holds a tokenizer's rules.
pub enum TokenizerImpl {
    /// The `tokenizers` crate, which was given a tokenizer.json.
    HuggingFace(Box<tokenizers::Tokenizer>),
    /// llama.cpp, for a GGUF vocabulary that cannot be rebuilt as a tokenizer.json.
    External(Box<dyn ExternalTokenizer>),
}

/// Takes a process-wide lock if a text is long. Tokenising such a text takes hundreds of megabytes,
/// so only one thread may do so at a time.
pub fn lock_if_long(text: &str) -> Option<MutexGuard<'static, ()>> {
    const LONG_TEXT_BYTES: usize = 512 << 10;
    static LONG_TEXT_LOCK: Mutex<()> = Mutex::new(());
    if text.len() > LONG_TEXT_BYTES { Some(LONG_TEXT_LOCK.lock()) } else { None }
}

/// Returns an encoding's ids, without the BOS token that the post-processor added if the text
/// itself began with that token. Many chat templates write the BOS token themselves.
pub fn ids_with_single_bos(encoding: &tokenizers::Encoding) -> Vec<Token> {
    // The mask is 1 only for a token that the post-processor added.
    let is_doubled = matches!(
        (encoding.get_ids(), encoding.get_special_tokens_mask()),
        ([first, second, ..], [1, 0, ..]) if first == second
    );
    encoding.get_ids()[usize::from(is_doubled)..].to_vec()
}

/// Calls the `tokenizers` crate, which panics on some files that it should refuse.
pub fn catch_panic<T>(work: impl FnOnce() -> tokenizers::Result<T>) -> Result<T> {
    match catch_unwind(AssertUnwindSafe(work)) {
        Ok(result) => result.map_err(|error| Error::invalid(format!("tokenizer: {error}"))),
        Err(_) => Err(Error::invalid("the tokenizer panicked; the log has the details")),
    }
}
