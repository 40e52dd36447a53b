//! A model without its weights: its sizes and its vocabulary.

use std::{path::Path, thread};

use despina_engine::Token;
use despina_tensor::{Error, Result};
use llama_cpp_sys_2 as sys;

use super::{Loading, Model};

/// Some vocabularies split words with C++'s regular expressions, which recurse for each character
/// of a word. So a text gets a stack in proportion to its length, and its length has a limit.
const STACK_PER_BYTE: usize = 1024;
const MAX_TEXT_BYTES: usize = 2 << 20;

pub struct Outline(Model);

impl Outline {
    /// Has another process try the file first, so that no fault in it can end this one.
    pub fn read(path: &Path) -> Result<Self> {
        super::library::start()?;
        crate::rehearsal::arrange(path)?;
        Model::load(path, Loading::Outline).map(Self)
    }

    /// The architecture, the size and the type of most weights.
    pub fn description(&self) -> &str {
        &self.0.description
    }

    pub fn vocabulary(&self) -> usize {
        self.0.vocabulary
    }

    /// The most tokens that the model was made for.
    pub fn context(&self) -> usize {
        self.0.context
    }

    pub fn weight_bytes(&self) -> usize {
        self.0.weight_bytes
    }

    pub fn end_tokens(&self) -> Vec<Token> {
        // SAFETY: The vocabulary lives as long as the model, and the token is in it.
        let ends = |&token: &Token| unsafe { sys::llama_vocab_is_eog(self.raw(), token as i32) };
        (0..self.vocabulary() as Token).filter(ends).collect()
    }

    /// The tokens that go before and after a text.
    pub fn frame(&self) -> [Option<Token>; 2] {
        let raw = self.raw();
        // SAFETY: The vocabulary lives as long as the model, and each call only reads it.
        let ends = unsafe {
            [
                (sys::llama_vocab_get_add_bos(raw), sys::llama_vocab_bos(raw)),
                (sys::llama_vocab_get_add_eos(raw), sys::llama_vocab_eos(raw)),
            ]
        };
        ends.map(|(is_added, token)| Token::try_from(token).ok().filter(|_| is_added))
    }

    /// Each token's bytes, and whether it is special.
    pub fn pieces(&self) -> impl Iterator<Item = (Vec<u8>, bool)> {
        (0..self.vocabulary() as i32).map(|token| {
            // SAFETY: The token is in the vocabulary, and `fill` gives a buffer with its length.
            let piece = fill(32, |buffer: *mut u8, length| unsafe {
                sys::llama_token_to_piece(self.raw(), token, buffer.cast(), length, 0, true)
            });
            // SAFETY: The token is in the vocabulary.
            let kind = unsafe { sys::llama_vocab_get_attr(self.raw(), token) };
            (piece, kind & (sys::LLAMA_TOKEN_ATTR_CONTROL | sys::LLAMA_TOKEN_ATTR_UNKNOWN) != 0)
        })
    }

    /// Special tokens in the text are recognised, and none is added.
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
            fill(bytes + 4, |buffer: *mut Token, length| unsafe {
                let (text, buffer) = (text.as_ptr().cast(), buffer.cast());
                sys::llama_tokenize(self.raw(), text, bytes as i32, buffer, length, false, true)
            })
        };
        thread::scope(|scope| {
            let builder = thread::Builder::new().stack_size((1 << 20) + bytes * STACK_PER_BYTE);
            let thread = builder.spawn_scoped(scope, encode).map_err(|error| {
                Error::unavailable(format!("cannot start a thread for the tokenizer: {error}"))
            })?;
            thread.join().map_err(|_| Error::internal("the tokenizer panicked"))
        })
    }

    fn raw(&self) -> *const sys::llama_vocab {
        // SAFETY: The model is live.
        unsafe { sys::llama_model_get_vocab(self.0.as_ptr()) }
    }
}

/// `write` gives how many elements it wrote, or minus how many it needs room for.
fn fill<T: Copy + Default>(guess: usize, write: impl Fn(*mut T, i32) -> i32) -> Vec<T> {
    let mut buffer = vec![T::default(); guess];
    loop {
        let count = write(buffer.as_mut_ptr(), buffer.len() as i32);
        buffer.resize(count.unsigned_abs() as usize, T::default());
        if count >= 0 {
            return buffer;
        }
    }
}
