//! The requests of a trace in Mooncake's format, which has one line of JSON for each.

use despina_engine::{PAGE_TOKENS, PrefixKey, Prompt, Token};
use serde::Deserialize;

/// The number of tokens in one of the trace's blocks.
pub const BLOCK_TOKENS: usize = 512;
/// To keep the simulation fast, one KV page stands for one block. So one token in a page stands for
/// this many of the trace's.
pub const DOWNSAMPLING: usize = BLOCK_TOKENS / PAGE_TOKENS;

#[derive(Clone, Deserialize)]
pub struct TraceRequest {
    /// The time of arrival, in milliseconds.
    pub timestamp: u64,
    pub input_length: usize,
    pub output_length: usize,
    /// An id for each block of the prompt. Requests with the same ids share a prefix.
    hash_ids: Vec<u32>,
}

impl TraceRequest {
    /// Makes up the prompt's tokens. Each token of a block is that block's id.
    pub fn tokens(&self) -> Vec<Token> {
        let mut tokens =
            Vec::with_capacity(self.hash_ids.len() * BLOCK_TOKENS + self.output_length);
        for &id in &self.hash_ids {
            tokens.resize(tokens.len() + BLOCK_TOKENS, id);
        }
        tokens.truncate(self.input_length);
        tokens
    }
}

/// Keeps as many tokens of each block as a page has.
pub fn downsample(tokens: &[Token]) -> Vec<Token> {
    tokens.chunks_exact(DOWNSAMPLING).map(|run| run[DOWNSAMPLING - 1]).collect()
}

/// Returns the key of the page that stands for each whole block of `tokens`.
pub fn block_keys(tokens: &[Token]) -> Vec<PrefixKey> {
    Prompt::new(&downsample(tokens), b"").prefix_keys()
}

/// Merges `count` copies of a trace, for a larger cluster. Each copy is rotated in time by another
/// amount, and shares no block with the others.
pub fn replicate(trace: &[TraceRequest], count: usize) -> Vec<TraceRequest> {
    let duration = trace.iter().map(|request| request.timestamp + 1).max().unwrap_or(1);
    let id_count = trace.iter().flat_map(|request| &request.hash_ids).max().map_or(0, |id| id + 1);
    let copy = |number: usize| {
        trace.iter().map(move |request| TraceRequest {
            timestamp: (request.timestamp + duration * number as u64 / count as u64) % duration,
            hash_ids: request.hash_ids.iter().map(|id| id + id_count * number as u32).collect(),
            ..*request
        })
    };
    let mut requests: Vec<_> = (0..count).flat_map(copy).collect();
    requests.sort_by_key(|request| request.timestamp);
    requests
}
