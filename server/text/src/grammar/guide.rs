//! Where one answer stands in its grammar.

use std::{fmt::Display, panic::AssertUnwindSafe};

use despina_tensor::{Error, Result};
use llguidance::{CancellationHandle, TokenParser, toktrie::SimpleVob};

use crate::Token;

/// Of a grammar, and of the guides of one request together.
pub(super) const MAX_GUIDE_BYTES: usize = 256 << 20;
const MAX_MESSAGE_BYTES: usize = 600;

/// Clones share what they learn about the vocabulary. Any call may take long, and may recurse on
/// what the grammar nests, so it belongs on a thread of its own with [`Guide::STACK_BYTES`].
#[derive(Clone)]
pub struct Guide {
    parser: TokenParser,
    /// The tokens that may come next, once they are known, or why they cannot be.
    mask: Option<Result<SimpleVob>>,
    /// About what the parser keeps of the rows that it has passed.
    row_bytes: usize,
}

/// Makes the call that a guide is in fail soon, and every later one.
pub struct Interrupt(CancellationHandle);

impl Interrupt {
    pub fn fire(&self) {
        self.0.cancel();
    }
}

impl Guide {
    /// Only the part of a stack that is touched takes memory.
    pub const STACK_BYTES: usize = 64 << 20;

    pub(super) fn new(mut parser: TokenParser) -> Result<Self> {
        parser.start_without_prompt();
        let mut guide = Self { parser, mask: None, row_bytes: 0 };
        guide.move_on(|_| Ok(())).map(|()| guide)
    }

    pub(super) fn deep_clone(&self) -> Self {
        Self { parser: self.parser.deep_clone(), mask: self.mask.clone(), ..*self }
    }

    pub fn interrupt(&mut self) -> Interrupt {
        Interrupt(self.parser.enable_cancellation())
    }

    /// Finds the tokens that may come next, so that [`Self::restrict`] need not.
    pub fn prepare(&mut self) -> Result<()> {
        let mask = self.mask.get_or_insert_with(|| match self.parser.stopped() {
            true => Ok(self.parser.token_env.tok_trie().eos_token_set()),
            false => contain(|| self.parser.compute_mask()),
        });
        mask.as_ref().map(drop).map_err(Error::clone)
    }

    /// Rules out the tokens that may not come next. An `ends` may come only after a whole answer.
    pub fn restrict(&mut self, logits: &mut [f32], ends: &[Token]) -> Result<()> {
        self.prepare().map_err(stuck)?;
        let mut mask = self.mask.take().expect("it has just been prepared")?;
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
    pub fn forced(&mut self) -> Result<Vec<Token>> {
        contain(|| Ok(self.parser.compute_ff_tokens())).map_err(stuck)
    }

    /// Whether nothing could follow a token that is allowed.
    pub fn is_completed_by(&self, token: Token) -> bool {
        self.clone().advance(token).unwrap_or(false)
    }

    /// Takes a token that was allowed, and is no end. Gives whether nothing can follow it.
    pub fn advance(&mut self, token: Token) -> Result<bool> {
        self.mask = None;
        let consume = |parser: &mut TokenParser| {
            contain(|| parser.consume_token(token))?;
            contain(|| parser.check_stop()).map(drop)
        };
        self.move_on(consume).map_err(stuck)?;
        match self.parser.stopped() {
            true if !self.parser.stop_reason().is_ok() => {
                Err(stuck(self.parser.stop_reason().to_string()))
            }
            is_stopped => Ok(is_stopped),
        }
    }

    /// Fails once the clones that follow one request's choices take too much memory together.
    pub fn check_memory<'a>(clones: impl Iterator<Item = &'a Self>) -> Result<()> {
        let mut clones = clones.peekable();
        let shared = clones.peek().map_or(0, |guide| guide.shared_bytes());
        match shared + clones.map(Self::own_bytes).sum::<usize>() {
            ..=MAX_GUIDE_BYTES => Ok(()),
            _ => Err(stuck(format_args!(
                "it takes over {} MiB, which is the limit",
                MAX_GUIDE_BYTES >> 20
            ))),
        }
    }

    /// About what its lexer takes. Each state has a bit for each terminal, which llguidance leaves out.
    pub(super) fn shared_bytes(&self) -> usize {
        let lexer = self.parser.parser.lexer_stats();
        lexer.num_bytes + lexer.num_states * lexer.num_regexps.div_ceil(8)
    }

    /// About what a clone takes beside that.
    pub(super) fn own_bytes(&self) -> usize {
        const BYTES_A_BYTE: usize = 24;
        self.row_bytes + self.parser.parser.get_bytes().len() * BYTES_A_BYTE
    }

    /// Runs `step`, and takes the text that the grammar then forces. The parser keeps a row for each
    /// terminal of both.
    fn move_on(&mut self, step: impl FnOnce(&mut TokenParser) -> Result<()>) -> Result<()> {
        const ROW_BYTES: usize = 128;
        const ITEM_BYTES: usize = 8;
        let cost = |parser: &TokenParser| {
            parser.parser_stats().rows * ROW_BYTES + parser.parser_stats().all_items * ITEM_BYTES
        };
        let before = cost(&self.parser);
        step(&mut self.parser)?;
        if self.parser.stopped() {
            return Ok(());
        }
        let parser = &mut self.parser.parser;
        let error = contain(|| {
            parser.force_bytes();
            Ok(parser.get_error())
        })?;
        self.row_bytes += cost(&self.parser).saturating_sub(before);
        error.map_or(Ok(()), |error| Err(explain(&error.message())))
    }
}

/// Calls llguidance, which may panic.
pub(super) fn contain<T>(work: impl FnOnce() -> anyhow::Result<T>) -> Result<T> {
    llguidance::panic_utils::catch_unwind(AssertUnwindSafe(work))
        .map_err(|error| explain(&format!("{error:#}")))
}

fn stuck(cause: impl Display) -> Error {
    Error::invalid(format!("the answer cannot be held to its constraint: {cause}; simplify it"))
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
