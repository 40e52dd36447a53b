//! KV memory as another process sees it: pages that are named by what they hold.

use sha2::{Digest, Sha256};

use crate::{PAGE_TOKENS, Token};

/// Stands for a salt and every token up to the end of a page. It is a cryptographic hash, so that
/// no prompt can be made to find another's pages.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(transparent)]
pub struct Prefix([u8; 16]);

impl Prefix {
    /// Before the first page.
    pub(crate) fn root(salt: &[u8]) -> Self {
        // The label is longer than a page's input, so that no salt can pass for a prefix.
        Self::of([&[PAGE_TOKENS as u8; 96], salt])
    }

    pub(crate) fn extend(self, tokens: &[Token]) -> Self {
        Self::of([&self.0, bytemuck::cast_slice(tokens)])
    }

    /// One for each page that `tokens` fill.
    pub fn chain(salt: &[u8], tokens: &[Token]) -> Vec<Self> {
        let mut prefix = Self::root(salt);
        let next = |page| {
            prefix = prefix.extend(page);
            prefix
        };
        tokens.chunks_exact(PAGE_TOKENS).map(next).collect()
    }

    /// Enough to route by. Its lowest bit is 0, and so is free for a flag.
    pub fn short(self) -> u64 {
        u128::from_le_bytes(self.0) as u64 & !1
    }

    fn of(parts: [&[u8]; 2]) -> Self {
        let digest = Sha256::new().chain_update(parts[0]).chain_update(parts[1]).finalize();
        Self(std::array::from_fn(|at| digest[at]))
    }
}

/// It is used only between steps.
pub trait Cache {
    /// Each prefix that has been stored (true) or evicted since the last call. The first call
    /// starts the record.
    fn changes(&mut self) -> Vec<(Prefix, bool)>;

    /// How many of these pages it has, from the first on.
    fn count(&self, chain: &[Prefix]) -> usize;

    /// The bytes of that many.
    fn export(&self, chain: &[Prefix]) -> Vec<u8>;

    /// Stores the pages of a whole chain from `first` on, as far as it has those before them and
    /// memory that no sequence holds. Gives how many of the chain's it then has.
    fn import(&mut self, chain: &[Prefix], first: usize, pages: &[u8]) -> usize;
}
