//! One sequence as the scheduler sees it: its tokens, and how many of them are computed.

use std::sync::Arc;

use despina_engine::{Engine, Prompt, SequenceHandle};
use despina_text::Token;

/// A sequence that is running or waiting. `T` is what the scheduler's user keeps with it.
pub struct ScheduledSequence<T> {
    pub state: T,
    /// The prompt, the generated tokens, and then any draft tokens.
    pub tokens: Vec<Token>,
    /// The group with which the sequence shares its part of the batch, or `None` if it stands alone.
    pub group: Option<u64>,
    /// The number of draft tokens at the end of `tokens`. It is 0 between steps, unless
    /// `is_sampling` is set.
    pub draft_count: usize,
    /// The number of tokens that came from the prefix cache, and so did not have to be computed.
    pub reused_tokens: usize,
    /// Whether the sequence's user has paused it. It then holds no KV memory and is not scheduled.
    pub is_paused: bool,
    /// Whether another thread is still sampling from the sequence's last logits. The sequence then
    /// keeps its KV memory, and is not scheduled.
    pub is_sampling: bool,
    /// The length beyond which the model's RoPE has other frequencies, if there is one.
    pub long_rope_after: Option<usize>,
    /// The sequence's number in the order in which the scheduler got its sequences.
    pub(super) arrival: u64,
    /// The first position whose logits are still wanted. It cannot come from the prefix cache.
    pub(super) logits_from: usize,
    /// The scheduler's count of departures when it last pre-empted others for this sequence in vain.
    pub(super) preempted_in_vain_at: Option<u64>,
    /// The engine's name for the sequence, while it is running.
    pub(super) handle: Option<SequenceHandle>,
    /// The number of tokens that are computed, or that the scheduled step will compute.
    pub(super) computed_tokens: usize,
    /// The number of accepted draft tokens that the engine has not kept, and must compute again.
    pub(super) unkept_drafts: usize,
    /// Whether the sequence has grown past `long_rope_after` while it was running, so that all
    /// that it has computed is of no more use.
    pub(super) has_stale_keys: bool,
    salt: Arc<[u8]>,
}

impl<T> ScheduledSequence<T> {
    /// Makes a sequence that wants logits from the position `logits_from` on, and that shares pages
    /// only with sequences of the same `salt`.
    pub fn new(state: T, tokens: Vec<Token>, logits_from: usize, salt: Arc<[u8]>) -> Self {
        Self {
            state,
            tokens,
            group: None,
            draft_count: 0,
            reused_tokens: 0,
            is_paused: false,
            is_sampling: false,
            long_rope_after: None,
            arrival: 0,
            logits_from,
            preempted_in_vain_at: None,
            handle: None,
            computed_tokens: 0,
            unkept_drafts: 0,
            has_stale_keys: false,
            salt,
        }
    }

    /// Returns whether the scheduled step reaches the sequence's last token, and so yields a new one.
    pub fn is_fully_scheduled(&self) -> bool {
        self.uncomputed_tokens() == 0
    }

    /// Adds draft tokens to the sequence's `chunk` of the scheduled step, if there is memory for them.
    pub fn add_drafts(&mut self, engine: &mut dyn Engine, chunk: usize, draft_tokens: &[Token]) {
        // A draft that made the sequence long would be verified with the wrong frequencies.
        let room = self.long_rope_after.and_then(|length| length.checked_sub(self.tokens.len()));
        let draft_tokens = &draft_tokens[..draft_tokens.len().min(room.unwrap_or(usize::MAX))];
        if !draft_tokens.is_empty() && engine.add_drafts(chunk, draft_tokens) {
            self.tokens.extend_from_slice(draft_tokens);
            self.draft_count = draft_tokens.len();
        }
    }

    /// Appends the next sampled token. Returns whether it equals the next draft token, which is
    /// then accepted. Otherwise all remaining draft tokens are dropped.
    pub fn append_token(&mut self, engine: &mut dyn Engine, token: Token) -> bool {
        let position = self.tokens.len() - self.draft_count;
        if let Some(handle) = self.handle
            && self.tokens.get(position) == Some(&token)
        {
            self.draft_count -= 1;
            self.logits_from = position + 1;
            if engine.keeps_drafts() {
                self.computed_tokens = position + 1;
                engine.accept_draft(handle, self.prompt().prefix(position + 1));
            } else {
                self.unkept_drafts += 1;
            }
            return true;
        }
        self.tokens.truncate(position);
        self.tokens.push(token);
        self.draft_count = 0;
        self.logits_from = position;
        self.has_stale_keys |= self.handle.is_some() && self.long_rope_after == Some(position);
        false
    }

    /// Returns the sequence's tokens without its draft tokens.
    pub fn known_tokens(&self) -> &[Token] {
        &self.tokens[..self.tokens.len() - self.draft_count]
    }

    pub(super) fn prompt(&self) -> Prompt<'_> {
        Prompt::new(&self.tokens, &self.salt).with_long_rope_after(self.long_rope_after)
    }

    /// Returns the number of tokens that a step could compute now.
    pub(super) fn uncomputed_tokens(&self) -> usize {
        if self.is_sampling { 0 } else { self.tokens.len() - self.computed_tokens }
    }

    /// Returns whether the sequence lacks only its newest token, and any drafts just before that.
    pub(super) fn is_decoding(&self) -> bool {
        (1..=1 + self.unkept_drafts).contains(&self.uncomputed_tokens())
    }

    pub(super) fn can_be_admitted(&self) -> bool {
        !self.is_paused && !self.is_sampling
    }

    /// Returns the length of the prefix that two sequences have in common, up to `limit`.
    pub(super) fn common_prefix(&self, other: &Self, limit: usize) -> usize {
        let pairs = self.tokens.iter().zip(&other.tokens).take(limit);
        pairs.take_while(|(ours, theirs)| ours == theirs).count()
    }

    /// Frees the sequence's KV memory. It must then compute its tokens again, or find them cached.
    pub(super) fn free(&mut self, engine: &mut dyn Engine) {
        if let Some(handle) = self.handle.take() {
            engine.free(handle);
        }
        self.computed_tokens = 0;
        self.unkept_drafts = 0;
        self.has_stale_keys = false;
    }
}
