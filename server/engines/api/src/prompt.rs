//! What decides the contents of a sequence's KV pages, and the keys by which pages are found again.

use sha2::{Digest, Sha256};

pub type Token = u32;

/// The number of tokens whose keys and values one block of KV memory holds. vLLM calls this the block size.
pub const PAGE_TOKENS: usize = 16;

/// Everything about a sequence that its keys and values depend on, and the salt that says who may
/// share them. Nothing else is hashed into a [`PrefixKey`], on a worker or at a gateway.
#[derive(Clone, Copy)]
pub struct Prompt<'a> {
    /// The sequence's tokens so far, including those that were generated.
    pub tokens: &'a [Token],
    /// Only sequences with the same salt share pages.
    pub salt: &'a [u8],
    /// Whether the whole sequence is long enough for LongRoPE's other frequencies, which change
    /// every one of its keys. This must not change while the sequence holds KV memory.
    pub uses_long_rope: bool,
}

/// Identifies a page by a prompt's salt and all of its tokens up to the end of that page.
///
/// It is a cryptographic hash, so that no prompt can be crafted to find another's pages.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(transparent)]
pub struct PrefixKey([u8; 16]);

impl<'a> Prompt<'a> {
    pub fn new(tokens: &'a [Token], salt: &'a [u8]) -> Self {
        Self { tokens, salt, uses_long_rope: false }
    }

    /// Sets [`Self::uses_long_rope`] for a model that switches after `length` tokens, if it does.
    pub fn with_long_rope_after(self, length: Option<usize>) -> Self {
        Self { uses_long_rope: length.is_some_and(|length| self.tokens.len() > length), ..self }
    }

    /// Returns the prompt's first `length` tokens as a prompt.
    pub fn prefix(self, length: usize) -> Self {
        Self { tokens: &self.tokens[..length], ..self }
    }

    /// Returns the number of pages that the prompt fills completely.
    pub fn full_pages(self) -> usize {
        self.tokens.len() / PAGE_TOKENS
    }

    /// Returns the key of each page that the prompt fills completely.
    pub fn prefix_keys(self) -> Vec<PrefixKey> {
        let mut key = self.root_key();
        let next_key = |page| {
            key = self.page_key(page, key);
            key
        };
        (0..self.full_pages()).map(next_key).collect()
    }

    /// Returns the key that comes before that of the first page.
    pub(crate) fn root_key(self) -> PrefixKey {
        // This label is longer than what is hashed for a page, so no salt can pass for a page.
        let label = [PAGE_TOKENS as u8 + u8::from(self.uses_long_rope); 96];
        PrefixKey::hash(&label, self.salt)
    }

    /// Returns the key of page number `page`, given the key of the page before it.
    pub(crate) fn page_key(self, page: usize, previous: PrefixKey) -> PrefixKey {
        let tokens = &self.tokens[page * PAGE_TOKENS..][..PAGE_TOKENS];
        PrefixKey::hash(&previous.0, bytemuck::cast_slice(tokens))
    }
}

impl PrefixKey {
    /// Returns 63 bits of the key, which are enough to route by. The lowest bit is 0, and so is
    /// free for a flag.
    pub fn short(self) -> u64 {
        u128::from_le_bytes(self.0) as u64 & !1
    }

    /// Returns the hash of these tokens' block in a group. That of the first group is the key itself.
    pub(crate) fn in_group(self, group: usize) -> Self {
        Self((u128::from_le_bytes(self.0) ^ (group as u128) << 64).to_le_bytes())
    }

    fn hash(head: &[u8], tail: &[u8]) -> Self {
        let digest = Sha256::new().chain_update(head).chain_update(tail).finalize();
        Self(std::array::from_fn(|index| digest[index]))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Gateways and workers of different releases must agree on keys. These values were computed
    /// with Python's hashlib.
    #[test]
    fn keys_keep_their_bytes() {
        let tokens: Vec<Token> = (0..40).collect();
        let keys = Prompt::new(&tokens, b"salt").prefix_keys();
        let keys: Vec<_> = keys.iter().map(|key| u128::from_be_bytes(key.0)).collect();
        assert_eq!(keys, [0xcc7c70ea5c1d2ed1c971a106f7f28dca, 0x08a025340d3674bfe6e1a0f08315e701]);
    }
}
