//! Holds an answer to a [`Constraint`], with llguidance.

use std::{
    collections::VecDeque,
    sync::{Arc, OnceLock},
    thread,
};

use despina_core::Tenant;
use despina_tensor::{Error, Result};
use llguidance::{
    Matcher, ParserFactory,
    api::TopLevelGrammar,
    toktrie::{TokEnv, TokRxInfo, TokTrie, TokenizerEnv},
};
use parking_lot::Mutex;

use crate::{
    Constraint, Language, Token, Tokenizer, constraint::MAX_CONSTRAINT_BYTES,
    screening::MAX_OPTIONAL_PROPERTIES,
};

const CACHED_GRAMMARS: usize = 32;
/// The compiler recurses on what a request nests. Only the part that it touches takes memory.
const STACK_BYTES: usize = 256 << 20;
const MAX_MESSAGE_BYTES: usize = 600;

/// A model's compiler, which is made when it is first needed, and its latest grammars.
#[derive(Default)]
pub struct Grammars {
    factory: OnceLock<Result<ParserFactory>>,
    latest: Mutex<VecDeque<(CacheKey, Arc<Mutex<Matcher>>)>>,
}

/// The time of an answer shows whether its grammar was cached, so each tenant has its own entries.
#[derive(Clone, PartialEq)]
struct CacheKey {
    scope: [u8; 16],
    lark: String,
}

/// Where one answer stands in its grammar. Clones share what they learn about the vocabulary.
#[derive(Clone)]
pub struct Guide(Matcher);

impl Language {
    /// May take a second, so it belongs on a thread that nothing else waits for.
    pub fn guide(&self, constraint: &Constraint, tenant: Tenant) -> Result<Guide> {
        let lark = constraint.to_lark();
        if lark.len() > MAX_CONSTRAINT_BYTES {
            return Err(Error::invalid(format!(
                "it has {} bytes, over the limit of {MAX_CONSTRAINT_BYTES}",
                lark.len()
            )));
        }
        let key = CacheKey { scope: tenant.cache_scope(), lark };
        let latest = &self.grammars.latest;
        let mut cache = latest.lock();
        let known = cache.iter().position(|entry| entry.0 == key).and_then(|at| cache.remove(at));
        cache.extend(known.clone());
        drop(cache);
        let matcher = match known {
            Some((_, matcher)) => matcher,
            None => {
                constraint.screen()?;
                let matcher = Arc::new(Mutex::new(self.compile(&key.lark)?));
                let mut cache = latest.lock();
                cache.push_back((key, Arc::clone(&matcher)));
                let excess = cache.len().saturating_sub(CACHED_GRAMMARS);
                cache.drain(..excess);
                matcher
            }
        };
        // Apart from the cached one, so that no request can use up another's limits.
        Ok(Guide(matcher.lock().deep_clone()))
    }

    fn compile(&self, lark: &str) -> Result<Matcher> {
        let factory =
            self.grammars.factory.get_or_init(|| self.factory()).as_ref().map_err(Error::clone)?;
        let work = || {
            let parser = factory.create_parser(TopLevelGrammar::from_lark(lark.to_owned()));
            let mut matcher =
                Matcher::new(Ok(parser.map_err(|error| explain(&format!("{error:#}")))?));
            matcher.compute_mask_or_eos().map_err(|error| explain(&error.to_string()))?;
            Ok(matcher)
        };
        thread::scope(|scope| {
            let builder = thread::Builder::new().name("grammar".to_owned()).stack_size(STACK_BYTES);
            let started = builder.spawn_scoped(scope, work);
            let started = started
                .map_err(|error| Error::unavailable(format!("cannot start a thread: {error}")))?;
            started
                .join()
                .unwrap_or_else(|_| Err(Error::invalid("the compiler failed on it; simplify it")))
        })
    }

    fn factory(&self) -> Result<ParserFactory> {
        let word = |token: Token| {
            let is_special = self.tokenizer.is_special(token) || self.end_tokens.contains(&token);
            let marker = is_special.then_some(TokTrie::SPECIAL_TOKEN_MARKER);
            Vec::from_iter(marker.into_iter().chain(self.tokenizer.piece(token).iter().copied()))
        };
        // Each request has its own end tokens, so the grammar's is one that the model lacks.
        let end = self.vocabulary as Token;
        let words = Vec::from_iter((0..end).map(word).chain([b"\xff<end>".to_vec()]));
        let trie = TokTrie::from(&TokRxInfo::new(end + 1, end), &words);
        let vocabulary: TokEnv = Arc::new(Vocabulary { trie, tokenizer: self.tokenizer.clone() });
        let mut factory = ParserFactory::new_simple(&vocabulary).map_err(|error| {
            Error::unsupported(format!("this tokenizer cannot follow a grammar: {error}"))
        })?;
        let limits = factory.quiet().limits_mut();
        (limits.verbose_errors, limits.max_items_in_row) = (false, 8 * MAX_OPTIONAL_PROPERTIES);
        Ok(factory)
    }
}

impl Guide {
    /// Rules out the tokens that may not come next. An `ends` may come only after a whole answer.
    pub fn restrict(&mut self, logits: &mut [f32], ends: &[Token]) -> Result<()> {
        let mut mask = self.0.compute_mask_or_eos().map_err(stuck)?;
        if mask.is_allowed(logits.len() as Token) {
            ends.iter()
                .filter(|&&end| (end as usize) < logits.len())
                .for_each(|&end| mask.allow_token(end));
        }
        for (logits, &word) in logits.chunks_mut(32).zip(mask.as_slice()) {
            match word {
                0 => logits.fill(f32::NEG_INFINITY),
                u32::MAX => {}
                _ => logits.iter_mut().enumerate().for_each(|(bit, logit)| {
                    *logit = if word >> bit & 1 == 0 { f32::NEG_INFINITY } else { *logit };
                }),
            }
        }
        Ok(())
    }

    /// The tokens that must come next.
    pub fn forced(&mut self) -> Vec<Token> {
        self.0.compute_ff_tokens()
    }

    /// Whether nothing could follow a token that is allowed.
    pub fn is_completed_by(&self, token: Token) -> bool {
        self.clone().advance(token).unwrap_or(false)
    }

    /// Takes a token that was allowed, and is no end. Gives whether nothing can follow it.
    pub fn advance(&mut self, token: Token) -> Result<bool> {
        self.0.consume_token(token).map_err(stuck)?;
        match self.0.is_stopped() {
            true if !self.0.stop_reason().is_ok() => Err(stuck(self.0.stop_reason())),
            is_stopped => Ok(is_stopped),
        }
    }
}

fn stuck(cause: impl ToString) -> Error {
    Error::invalid(format!(
        "the answer cannot be held to its constraint: {}; simplify it",
        explain(&cause.to_string())
    ))
}

/// llguidance names the keyword, and may then quote the whole grammar.
fn explain(message: &str) -> Error {
    let is_quotation = |line: &&str| {
        line.trim_start()
            .trim_start_matches(|c: char| c.is_ascii_digit())
            .trim_start()
            .starts_with('|')
    };
    let lines =
        Vec::from_iter(message.lines().filter(|line| !is_quotation(line)).map(str::trim)).join(" ");
    let lines = lines.replace("Unimplemented keys", "these keywords are not supported");
    let lines = lines.replace(
        "Enable 'coerce_one_of' option to approximate oneOf with anyOf",
        "Use anyOf, or make the cases exclusive",
    );
    Error::invalid(lines[..lines.floor_char_boundary(MAX_MESSAGE_BYTES)].trim().to_owned())
}

struct Vocabulary {
    trie: TokTrie,
    tokenizer: Tokenizer,
}

impl TokenizerEnv for Vocabulary {
    fn tok_trie(&self) -> &TokTrie {
        &self.trie
    }

    /// Text that a grammar forces is cut as the model has seen it in training, if that spells it.
    fn tokenize_bytes(&self, bytes: &[u8]) -> Vec<Token> {
        let spells =
            |tokens: &Vec<Token>| tokens.iter().flat_map(|&token| self.trie.token(token)).eq(bytes);
        let usual =
            str::from_utf8(bytes).ok().and_then(|text| self.tokenizer.encode(text, false).ok());
        usual.filter(spells).unwrap_or_else(|| self.trie.greedy_tokenize(bytes))
    }
}
