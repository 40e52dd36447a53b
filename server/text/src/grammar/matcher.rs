//! Follows one answer through its grammar, and masks the tokens that may not come next.

use std::fmt::Display;

use despina_tensor::{Error, Result};
use llguidance::{CancellationHandle, TokenParser, toktrie::SimpleVob};

use super::errors::{catch_panic, from_llguidance};
use crate::Token;

/// The most memory for one grammar, and also for the matchers of one request together.
pub(super) const MAX_MATCHER_BYTES: usize = 256 << 20;

/// The grammar matcher of one answer: it knows where the answer stands in its grammar.
///
/// Clones share their lexer, and so what they learn about the vocabulary. Any call may take long, and
/// may recurse as deeply as the grammar nests, so calls belong on a thread of their own that has
/// [`GrammarMatcher::STACK_BYTES`].
#[derive(Clone)]
pub struct GrammarMatcher {
    parser: TokenParser,
    /// The tokens that may come next, or the error from computing them, once that has been tried.
    mask: Option<Result<SimpleVob>>,
    /// An estimate of the memory in the Earley rows that the parser keeps for the text so far.
    row_bytes: usize,
}

/// Lets another thread stop a matcher.
pub struct MatcherInterrupt(CancellationHandle);

impl MatcherInterrupt {
    /// Makes the matcher's current call fail soon, and every later call too.
    pub fn fire(&self) {
        self.0.cancel();
    }
}

impl GrammarMatcher {
    /// The stack size for a thread that calls a matcher. Only the part that is touched takes memory.
    pub const STACK_BYTES: usize = 64 << 20;

    pub(super) fn new(mut parser: TokenParser) -> Result<Self> {
        parser.start_without_prompt();
        let mut matcher = Self { parser, mask: None, row_bytes: 0 };
        matcher.step_and_force_bytes(|_| Ok(()))?;
        Ok(matcher)
    }

    /// Returns a clone with a lexer of its own.
    pub(super) fn deep_clone(&self) -> Self {
        Self { parser: self.parser.deep_clone(), mask: self.mask.clone(), ..*self }
    }

    /// Returns a handle with which another thread can stop this matcher.
    pub fn interrupt(&mut self) -> MatcherInterrupt {
        MatcherInterrupt(self.parser.enable_cancellation())
    }

    /// Computes the mask of the tokens that may come next, so that [`Self::restrict`] need not.
    pub fn prepare(&mut self) -> Result<()> {
        let mask = self.mask.get_or_insert_with(|| {
            if self.parser.stopped() {
                Ok(self.parser.token_env.tok_trie().eos_token_set())
            } else {
                catch_panic(|| self.parser.compute_mask())
            }
        });
        mask.as_ref().map(drop).map_err(Error::clone)
    }

    /// Sets the logit of each token that may not come next to minus infinity. The request's
    /// `end_tokens` are allowed only once the answer satisfies the grammar.
    pub fn restrict(&mut self, logits: &mut [f32], end_tokens: &[Token]) -> Result<()> {
        self.prepare().map_err(cannot_follow)?;
        let mut mask = self.mask.take().expect("it has just been prepared")?;
        // The compiler gave the grammar an end token of its own, just past the model's vocabulary.
        let grammar_end_token = logits.len() as Token;
        if mask.is_allowed(grammar_end_token) {
            for &token in end_tokens {
                if (token as usize) < logits.len() {
                    mask.allow_token(token);
                }
            }
        }
        for (logits, &bits) in logits.chunks_mut(32).zip(mask.as_slice()) {
            match bits {
                0 => logits.fill(f32::NEG_INFINITY),
                u32::MAX => {}
                _ => {
                    // Every logit is written, so that the loop needs no branch.
                    for (bit, logit) in logits.iter_mut().enumerate() {
                        *logit = if bits >> bit & 1 == 0 { f32::NEG_INFINITY } else { *logit };
                    }
                }
            }
        }
        Ok(())
    }

    /// Returns the tokens that must come next, which llguidance calls fast-forward tokens.
    pub fn forced(&mut self) -> Result<Vec<Token>> {
        catch_panic(|| Ok(self.parser.compute_ff_tokens())).map_err(cannot_follow)
    }

    /// Returns whether the answer would be complete after an allowed token, so that nothing could
    /// follow.
    pub fn is_completed_by(&self, token: Token) -> bool {
        self.clone().advance(token).unwrap_or(false)
    }

    /// Consumes a token that was allowed and is not an end token. Returns whether the answer is now
    /// complete, so that nothing can follow.
    pub fn advance(&mut self, token: Token) -> Result<bool> {
        self.mask = None;
        let consume = |parser: &mut TokenParser| {
            catch_panic(|| parser.consume_token(token))?;
            catch_panic(|| parser.check_stop()).map(drop)
        };
        self.step_and_force_bytes(consume).map_err(cannot_follow)?;
        let is_stopped = self.parser.stopped();
        if is_stopped && !self.parser.stop_reason().is_ok() {
            return Err(cannot_follow(self.parser.stop_reason().to_string()));
        }
        Ok(is_stopped)
    }

    /// Fails once the clones that follow one request's choices take too much memory together.
    pub fn check_memory<'a>(clones: impl Iterator<Item = &'a Self>) -> Result<()> {
        let mut clones = clones.peekable();
        let shared_bytes = clones.peek().map_or(0, |matcher| matcher.shared_bytes());
        let own_bytes: usize = clones.map(Self::own_bytes).sum();
        if shared_bytes + own_bytes <= MAX_MATCHER_BYTES {
            return Ok(());
        }
        let limit = MAX_MATCHER_BYTES >> 20;
        Err(cannot_follow(format_args!("it takes over {limit} MiB, which is the limit")))
    }

    /// Estimates the memory of the lexer, which clones share. Each of its states has a bit for each
    /// terminal, which llguidance leaves out of its own count.
    pub(super) fn shared_bytes(&self) -> usize {
        let lexer = self.parser.parser.lexer_stats();
        lexer.num_bytes + lexer.num_states * lexer.num_regexps.div_ceil(8)
    }

    /// Estimates the memory that this clone shares with no other.
    pub(super) fn own_bytes(&self) -> usize {
        const BYTES_PER_TEXT_BYTE: usize = 24;
        self.row_bytes + self.parser.parser.get_bytes().len() * BYTES_PER_TEXT_BYTE
    }

    /// Runs `step`, and then consumes the bytes that the grammar forces. The parser keeps a row for
    /// each terminal that either passes, and those rows are added to `row_bytes`.
    fn step_and_force_bytes(
        &mut self,
        step: impl FnOnce(&mut TokenParser) -> Result<()>,
    ) -> Result<()> {
        const ROW_BYTES: usize = 128;
        const ITEM_BYTES: usize = 8;
        let bytes_so_far = |parser: &TokenParser| {
            parser.parser_stats().rows * ROW_BYTES + parser.parser_stats().all_items * ITEM_BYTES
        };
        let before = bytes_so_far(&self.parser);
        step(&mut self.parser)?;
        if self.parser.stopped() {
            return Ok(());
        }
        let parser = &mut self.parser.parser;
        let error = catch_panic(|| {
            parser.force_bytes();
            Ok(parser.get_error())
        })?;
        self.row_bytes += bytes_so_far(&self.parser).saturating_sub(before);
        match error {
            Some(error) => Err(from_llguidance(&error.message())),
            None => Ok(()),
        }
    }
}

fn cannot_follow(cause: impl Display) -> Error {
    Error::invalid(format!("the answer cannot be held to its constraint: {cause}; simplify it"))
}
