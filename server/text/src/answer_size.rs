//! Limits on the parts of an answer that can grow far beyond its tokens.

use despina_tensor::{Error, Result};

/// The limit on the copies of an echoed prompt and its log-probabilities in one answer. Copies need
/// no forward pass, so nothing else would slow their growth.
const MAX_ECHO_BYTES: usize = 64 << 20;
/// The approximate size of one log-probability in an answer.
pub const LOGPROB_BYTES: usize = 40;
/// The most log-probabilities in one answer. This bounds the memory of an answer that is not streamed.
const MAX_LOGPROBS: usize = 1 << 23;

/// Refuses a request that would repeat too much of its prompts. `byte_size` is the sum of
/// [`echo_bytes`](crate::SamplingParams::echo_bytes) over those prompts.
pub fn check_echo_bytes(byte_size: usize) -> Result<()> {
    if byte_size <= MAX_ECHO_BYTES {
        return Ok(());
    }
    let problem = format!(
        "would repeat {byte_size} bytes of the prompt, over the limit of {MAX_ECHO_BYTES}; lower \
         it, or leave the prompt out of the answer"
    );
    Err(Error::invalid_field("n", problem))
}

/// Refuses a request that could return too many log-probabilities. `count` is the sum of
/// [`logprob_count`](crate::SamplingParams::logprob_count) over its prompts.
pub fn check_logprob_count(count: usize) -> Result<()> {
    if count <= MAX_LOGPROBS {
        return Ok(());
    }
    let problem = format!(
        "could take {count} entries, over the limit of {MAX_LOGPROBS}; lower max_tokens, n or logprobs"
    );
    Err(Error::invalid_field("logprobs", problem))
}
