//! Compiles Lark into a [`Grammar`] for one vocabulary, and limits the memory of compiled grammars.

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

use super::{
    errors::catch_panic,
    matcher::{GrammarMatcher, MAX_MATCHER_BYTES},
};
use crate::{Language, Token, Tokenizer, constraint_limits::MAX_OPTIONAL_PROPERTIES};

/// The most memory for all the grammars that requests and caches hold in this process.
const MAX_HELD_BYTES: usize = 1 << 30;
/// A grammar up to this size is never refused for the sake of the others.
const SMALL_GRAMMAR_BYTES: usize = 256 << 10;
/// An estimate of the memory for one symbol and its rules.
const SYMBOL_BYTES: usize = 256;
/// The longest forced text that the model's tokenizer is given. Forced text is tokenised again for
/// each token, so a longer text is cut greedily, which is cheaper.
const MAX_TOKENISED_BYTES: usize = 16 << 10;

static HELD_BYTES: AtomicUsize = AtomicUsize::new(0);

/// The grammar compiler for one vocabulary.
pub(super) struct Compiler(ParserFactory);

/// A compiled constraint.
pub struct Grammar {
    /// A matcher at the start of the grammar, which each request copies.
    start: Mutex<GrammarMatcher>,
    /// An estimate of its memory, which counts towards [`MAX_HELD_BYTES`] until the grammar is dropped.
    byte_size: usize,
}

impl Compiler {
    pub fn new(language: &Language) -> Result<Self> {
        let slices = SlicedBiasComputer::general_slices();
        Self::from_token_bytes(
            token_bytes(language).collect(),
            Some(language.tokenizer.clone()),
            &slices,
        )
    }

    /// Makes a compiler from each token's bytes. `slices` are regular expressions whose matching
    /// tokens llguidance works out in advance, which takes a while and makes masks quicker.
    pub fn from_token_bytes(
        mut tokens: Vec<Vec<u8>>,
        tokenizer: Option<Tokenizer>,
        slices: &[String],
    ) -> Result<Self> {
        // Each request has its own end tokens, so the grammar's is one that the model lacks.
        let end = tokens.len() as Token;
        tokens.push(b"\xff<end>".to_vec());
        let trie = TokTrie::from(&TokRxInfo::new(end + 1, end), &tokens);
        let vocabulary: TokEnv = Arc::new(GrammarVocabulary { trie, tokenizer });
        let mut factory =
            ParserFactory::new(&vocabulary, Default::default(), slices).map_err(|error| {
                Error::unsupported(format!("this tokenizer cannot follow a grammar: {error}"))
            })?;
        let limits = factory.limits_mut();
        limits.verbose_errors = false;
        limits.max_items_in_row = 8 * MAX_OPTIONAL_PROPERTIES;
        Ok(Self(factory))
    }

    /// Compiles a grammar. This may take any amount of time and memory, cannot be interrupted, and
    /// recurses as deeply as the grammar nests.
    pub fn compile(&self, lark: &str) -> Result<Grammar> {
        let Self(factory) = self;
        let source = GrammarInit::Serialized(TopLevelGrammar::from_lark(lark.to_owned()));
        let vocabulary = Some(factory.tok_env().clone());
        let (rules, lexer) =
            catch_panic(|| source.to_internal(vocabulary, factory.limits().clone()))?;
        let rule_bytes = rules.num_symbols() * SYMBOL_BYTES;
        // Each state of the lexer has a bit for each terminal, and one token can add any number.
        let mut limits = factory.limits().clone();
        let affordable_states = MAX_MATCHER_BYTES / 2 / lexer.lexemes.len().div_ceil(8).max(1);
        limits.max_lexer_states = limits.max_lexer_states.min(affordable_states);
        let source = GrammarInit::Internal(rules, lexer);
        let quiet = Logger::new(0, 0);
        let parser = catch_panic(|| {
            factory.create_parser_from_init_ext(source, quiet, Default::default(), limits)
        })?;
        let start = GrammarMatcher::new(parser)?;
        // The rules keep a copy of the lexer's expressions, and the cache keeps the text.
        let byte_size = rule_bytes + 2 * (lark.len() + start.shared_bytes()) + start.own_bytes();
        reserve_memory(byte_size, &HELD_BYTES)?;
        Ok(Grammar { start: Mutex::new(start), byte_size })
    }
}

impl Grammar {
    /// Returns a matcher at the start of the grammar. It shares nothing with other requests'
    /// matchers, so that no request uses up another's limits.
    pub fn guide(&self) -> GrammarMatcher {
        self.start.lock().deep_clone()
    }

    pub(super) fn byte_size(&self) -> usize {
        self.byte_size
    }

    /// Computes the mask for the first token, which each new matcher then starts with.
    pub(super) fn compute_first_mask(&self) -> Result<()> {
        self.start.lock().prepare()
    }
}

/// Adds a new grammar's size to `held`, or refuses the grammar if it does not fit.
fn reserve_memory(byte_size: usize, held: &AtomicUsize) -> Result<()> {
    if byte_size > MAX_MATCHER_BYTES {
        return Err(Error::invalid(format!(
            "compiled, it takes over {} MiB, which is the limit; simplify it",
            MAX_MATCHER_BYTES >> 20
        )));
    }
    let add_if_it_fits = |held: usize| {
        let fits = byte_size <= SMALL_GRAMMAR_BYTES || held + byte_size <= MAX_HELD_BYTES;
        fits.then_some(held + byte_size)
    };
    held.fetch_update(Relaxed, Relaxed, add_if_it_fits).map(drop).map_err(|held| {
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

/// Returns each token's bytes as llguidance wants them, with a marker byte before a special token.
pub(super) fn token_bytes(language: &Language) -> impl Iterator<Item = Vec<u8>> {
    let Language { tokenizer, end_tokens, vocabulary, .. } = language;
    (0..*vocabulary as Token).map(|token| {
        let is_special = tokenizer.is_special(token) || end_tokens.contains(&token);
        let marker = is_special.then_some(TokTrie::SPECIAL_TOKEN_MARKER);
        marker.into_iter().chain(tokenizer.piece(token).iter().copied()).collect()
    })
}

/// A vocabulary as llguidance sees it.
struct GrammarVocabulary {
    trie: TokTrie,
    /// The model's tokenizer, which a dry run does not have.
    tokenizer: Option<Tokenizer>,
}

impl TokenizerEnv for GrammarVocabulary {
    fn tok_trie(&self) -> &TokTrie {
        &self.trie
    }

    /// Tokenises text that a grammar forces. The model's own tokenizer gives the tokens that the model
    /// saw in training, so those are used, unless its normalizer has changed the text.
    fn tokenize_bytes(&self, bytes: &[u8]) -> Vec<Token> {
        let spells_the_text =
            |tokens: &Vec<Token>| tokens.iter().flat_map(|&token| self.trie.token(token)).eq(bytes);
        let text = str::from_utf8(bytes).ok().filter(|text| text.len() <= MAX_TOKENISED_BYTES);
        let canonical = text.and_then(|text| self.tokenizer.as_ref()?.encode(text, false).ok());
        canonical.filter(spells_the_text).unwrap_or_else(|| self.trie.greedy_tokenize(bytes))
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
        let refusal = |byte_size| reserve_memory(byte_size, &held).err().map(|error| error.kind());
        assert_eq!(refusal(MAX_MATCHER_BYTES + 1), Some(ErrorKind::Invalid));
        assert_eq!([MAX_MATCHER_BYTES; 4].map(refusal), [None; 4]);
        assert_eq!(refusal(1 << 20), Some(ErrorKind::Unavailable));
        assert_eq!(refusal(SMALL_GRAMMAR_BYTES), None);
    }
}
