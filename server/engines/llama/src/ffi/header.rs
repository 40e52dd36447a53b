//! Reads a model without its weights, for its sizes and its tokenizer.

use std::{path::Path, thread};

use despina_engine::Token;
use despina_tensor::{Error, Result};
use llama_cpp_sys_2 as sys;

use super::{LlamaModel, LoadMode};

/// Some vocabularies split words with C++'s regular expressions, which recurse for each character
/// of a word. So a text gets a stack in proportion to its length, and its length has a limit.
const STACK_BYTES_PER_TEXT_BYTE: usize = 1024;
const MAX_TEXT_BYTES: usize = 2 << 20;

/// What llama.cpp knows of a model before any weight is read.
pub struct ModelHeader(LlamaModel);

impl ModelHeader {
    /// Reads a GGUF file. A child process tries it first, so that no fault in it can end this process.
    pub fn read(path: &Path) -> Result<Self> {
        super::library::start()?;
        crate::dry_run::run_in_child(path)?;
        LlamaModel::load(path, LoadMode::HeaderOnly).map(Self)
    }

    /// Returns the architecture, the size and the type of most weights.
    pub fn description(&self) -> &str {
        &self.0.description
    }

    pub fn vocab_size(&self) -> usize {
        self.0.vocab_size
    }

    /// Returns the longest context that the model was made for.
    pub fn max_context(&self) -> usize {
        self.0.max_context
    }

    pub fn weight_bytes(&self) -> usize {
        self.0.weight_bytes
    }

    /// Returns the tokens that end an answer.
    pub fn end_tokens(&self) -> Vec<Token> {
        // SAFETY: The vocabulary lives as long as the model, and the token is in it.
        let ends = |&token: &Token| unsafe { sys::llama_vocab_is_eog(self.vocab(), token as i32) };
        (0..self.vocab_size() as Token).filter(ends).collect()
    }

    /// Returns the BOS and the EOS token, each only if the tokenizer adds it to every text.
    pub fn bos_and_eos(&self) -> [Option<Token>; 2] {
        let vocab = self.vocab();
        // SAFETY: The vocabulary lives as long as the model, and each call only reads it.
        let ends = unsafe {
            [
                (sys::llama_vocab_get_add_bos(vocab), sys::llama_vocab_bos(vocab)),
                (sys::llama_vocab_get_add_eos(vocab), sys::llama_vocab_eos(vocab)),
            ]
        };
        ends.map(|(is_added, token)| Token::try_from(token).ok().filter(|_| is_added))
    }

    /// Returns each token's bytes, and whether the token is special.
    pub fn pieces(&self) -> impl Iterator<Item = (Vec<u8>, bool)> {
        (0..self.vocab_size() as i32).map(|token| {
            // SAFETY: The token is in the vocabulary, and `fill_buffer` passes a buffer with its length.
            let piece = fill_buffer(32, |buffer: *mut u8, length| unsafe {
                sys::llama_token_to_piece(self.vocab(), token, buffer.cast(), length, 0, true)
            });
            // SAFETY: The token is in the vocabulary.
            let kind = unsafe { sys::llama_vocab_get_attr(self.vocab(), token) };
            (piece, kind & (sys::LLAMA_TOKEN_ATTR_CONTROL | sys::LLAMA_TOKEN_ATTR_UNKNOWN) != 0)
        })
    }

    /// Tokenises a text. Special tokens in the text are recognised, and none is added.
    pub fn encode(&self, text: &str) -> Result<Vec<Token>> {
        let bytes = text.len();
        if bytes > MAX_TEXT_BYTES {
            return Err(Error::invalid(format!(
                "the text has {bytes} bytes, and this model's tokenizer takes {MAX_TEXT_BYTES}"
            )));
        }
        let encode = || {
            // SAFETY: The text and the buffer have the lengths given, and a token has the size of
            // llama.cpp's. Its tokenizers may be called from several threads.
            fill_buffer(bytes + 4, |buffer: *mut Token, length| unsafe {
                let text = text.as_ptr().cast();
                let buffer = buffer.cast();
                sys::llama_tokenize(self.vocab(), text, bytes as i32, buffer, length, false, true)
            })
        };
        thread::scope(|scope| {
            let builder =
                thread::Builder::new().stack_size((1 << 20) + bytes * STACK_BYTES_PER_TEXT_BYTE);
            let thread = builder.spawn_scoped(scope, encode).map_err(|error| {
                Error::unavailable(format!("cannot start a thread for the tokenizer: {error}"))
            })?;
            thread.join().map_err(|_| Error::internal("the tokenizer panicked"))
        })
    }

    fn vocab(&self) -> *const sys::llama_vocab {
        // SAFETY: The model is live.
        unsafe { sys::llama_model_get_vocab(self.0.as_ptr()) }
    }
}

/// Calls `write` with a buffer and its length until the buffer is long enough. `write` returns how
/// many elements it wrote, or minus the number that it needs room for.
fn fill_buffer<T: Copy + Default>(
    initial_length: usize,
    write: impl Fn(*mut T, i32) -> i32,
) -> Vec<T> {
    let mut buffer = vec![T::default(); initial_length];
    loop {
        let count = write(buffer.as_mut_ptr(), buffer.len() as i32);
        buffer.resize(count.unsigned_abs() as usize, T::default());
        if count >= 0 {
            return buffer;
        }
    }
}
