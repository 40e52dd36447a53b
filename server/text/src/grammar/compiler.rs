//! From Lark to a [`Grammar`], for one vocabulary.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use despina_tensor::{Error, Result};
use llguidance::{
    Logger, ParserFactory,
    api::{GrammarInit, TopLevelGrammar},
    earley::SlicedBiasComputer,
    toktrie::{TokEnv, TokRxInfo, TokTrie, TokenizerEnv},
};
use parking_lot::Mutex;

use super::guide::{Guide, MAX_GUIDE_BYTES, contain};
use crate::{Language, Token, Tokenizer, screening::MAX_OPTIONAL_PROPERTIES};

/// Of all the grammars that requests and caches hold.
const MAX_HELD_BYTES: usize = 1 << 30;
/// A grammar up to this size is never refused for the sake of the others.
const SMALL_GRAMMAR_BYTES: usize = 256 << 10;
/// About what a symbol and its rules take.
const SYMBOL_BYTES: usize = 256;
/// Forced text is tokenised again for each token, so a longer one is cut in a cheaper way.
const MAX_TOKENISED_BYTES: usize = 16 << 10;

static HELD_BYTES: AtomicUsize = AtomicUsize::new(0);

pub(super) struct Compiler(ParserFactory);

/// A compiled constraint.
pub struct Grammar {
    start: Mutex<Guide>,
    /// It counts towards [`MAX_HELD_BYTES`] until the grammar is dropped.
    byte_size: usize,
}

impl Compiler {
    pub fn new(language: &Language) -> Result<Self> {
        let slices = SlicedBiasComputer::general_slices();
        Self::of_words(words(language).collect(), Some(language.tokenizer.clone()), &slices)
    }

    /// `slices` make masks quicker, and take a while to prepare.
    pub fn of_words(
        mut words: Vec<Vec<u8>>,
        tokenizer: Option<Tokenizer>,
        slices: &[String],
    ) -> Result<Self> {
        // Each request has its own end tokens, so the grammar's is one that the model lacks.
        let end = words.len() as Token;
        words.push(b"\xff<end>".to_vec());
        let trie = TokTrie::from(&TokRxInfo::new(end + 1, end), &words);
        let vocabulary: TokEnv = Arc::new(Vocabulary { trie, tokenizer });
        let mut factory =
            ParserFactory::new(&vocabulary, Default::default(), slices).map_err(|error| {
                Error::unsupported(format!("this tokenizer cannot follow a grammar: {error}"))
            })?;
        let limits = factory.limits_mut();
        limits.verbose_errors = false;
        limits.max_items_in_row = 8 * MAX_OPTIONAL_PROPERTIES;
        Ok(Self(factory))
    }

    /// It may take any time and memory, and recurses on what the grammar nests.
    pub fn compile(&self, lark: &str) -> Result<Grammar> {
        let Self(factory) = self;
        let source = GrammarInit::Serialized(TopLevelGrammar::from_lark(lark.to_owned()));
        let vocabulary = Some(factory.tok_env().clone());
        let (rules, lexer) = contain(|| source.to_internal(vocabulary, factory.limits().clone()))?;
        let rule_bytes = rules.num_symbols() * SYMBOL_BYTES;
        // Each state of the lexer has a bit for each terminal, and one token can add any number.
        let mut limits = factory.limits().clone();
        let affordable_states = MAX_GUIDE_BYTES / 2 / lexer.lexemes.len().div_ceil(8).max(1);
        limits.max_lexer_states = limits.max_lexer_states.min(affordable_states);
        let source = GrammarInit::Internal(rules, lexer);
        let quiet = Logger::new(0, 0);
        let parser = contain(|| {
            factory.create_parser_from_init_ext(source, quiet, Default::default(), limits)
        })?;
        let start = Guide::new(parser)?;
        // The rules keep a copy of the lexer's expressions, and the cache keeps the text.
        let byte_size = rule_bytes + 2 * (lark.len() + start.shared_bytes()) + start.own_bytes();
        count_as_held(byte_size, &HELD_BYTES)?;
        Ok(Grammar { start: Mutex::new(start), byte_size })
    }
}

impl Grammar {
    /// A guide at its start. It shares nothing with others, so no request uses up another's limits.
    pub fn guide(&self) -> Guide {
        self.start.lock().deep_clone()
    }

    pub(super) fn byte_size(&self) -> usize {
        self.byte_size
    }

    /// Computes the first mask, which each guide then has.
    pub(super) fn prepare(&self) -> Result<()> {
        self.start.lock().prepare()
    }
}

fn count_as_held(byte_size: usize, held: &AtomicUsize) -> Result<()> {
    if byte_size > MAX_GUIDE_BYTES {
        return Err(Error::invalid(format!(
            "compiled, it takes over {} MiB, which is the limit; simplify it",
            MAX_GUIDE_BYTES >> 20
        )));
    }
    let take = |held: usize| {
        let fits = byte_size <= SMALL_GRAMMAR_BYTES || held + byte_size <= MAX_HELD_BYTES;
        fits.then_some(held + byte_size)
    };
    held.fetch_update(Relaxed, Relaxed, take).map(drop).map_err(|held| {
        Error::unavailable(format!(
            "other requests' constraints take {} MiB, of a limit of {}; try again later",
            held >> 20,
            MAX_HELD_BYTES >> 20
        ))
    })
}

impl Drop for Grammar {
    fn drop(&mut self) {
        HELD_BYTES.fetch_sub(self.byte_size, Relaxed);
    }
}

/// Each token's bytes, as llguidance wants them.
pub(super) fn words(language: &Language) -> impl Iterator<Item = Vec<u8>> {
    let Language { tokenizer, end_tokens, vocabulary, .. } = language;
    (0..*vocabulary as Token).map(|token| {
        let is_special = tokenizer.is_special(token) || end_tokens.contains(&token);
        let marker = is_special.then_some(TokTrie::SPECIAL_TOKEN_MARKER);
        marker.into_iter().chain(tokenizer.piece(token).iter().copied()).collect()
    })
}

struct Vocabulary {
    trie: TokTrie,
    tokenizer: Option<Tokenizer>,
}

impl TokenizerEnv for Vocabulary {
    fn tok_trie(&self) -> &TokTrie {
        &self.trie
    }

    /// Text that a grammar forces is cut as the model has seen it in training, if that spells it.
    fn tokenize_bytes(&self, bytes: &[u8]) -> Vec<Token> {
        let spells =
            |tokens: &Vec<Token>| tokens.iter().flat_map(|&token| self.trie.token(token)).eq(bytes);
        let text = str::from_utf8(bytes).ok().filter(|text| text.len() <= MAX_TOKENISED_BYTES);
        let usual = text.and_then(|text| self.tokenizer.as_ref()?.encode(text, false).ok());
        usual.filter(spells).unwrap_or_else(|| self.trie.greedy_tokenize(bytes))
    }
}

#[cfg(test)]
mod tests {
    use despina_tensor::ErrorKind;

    use super::*;

    // Exceeds the limit "Memory of one request's constraint".
    #[test]
    fn large_grammars_are_refused_alone_or_together_and_small_ones_never() {
        let held = AtomicUsize::new(0);
        let refusal = |byte_size| count_as_held(byte_size, &held).err().map(|error| error.kind());
        assert_eq!(refusal(MAX_GUIDE_BYTES + 1), Some(ErrorKind::Invalid));
        assert_eq!([MAX_GUIDE_BYTES; 4].map(refusal), [None; 4]);
        assert_eq!(refusal(1 << 20), Some(ErrorKind::Unavailable));
        assert_eq!(refusal(SMALL_GRAMMAR_BYTES), None);
    }
}
