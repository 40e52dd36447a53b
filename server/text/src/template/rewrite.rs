//! Rewrites a template's source where minijinja has no hook for what Jinja does.
//!
//! `a % b` becomes `(a)|percent(b)`, which also formats strings. Each side of `~` goes through
//! `string`, so that it prints as in Python. `{% generation %}` marks text for training, and becomes
//! a condition that always holds. In a template that marks strings as safe, `a + b` becomes
//! `(a)|plus(b)`. `a.items` becomes `a.getattr('items')`, unless it is called or assigned to.
//! No line moves, so errors still name the right one.

use std::ops::Range;

use minijinja::{
    machinery::{Token, tokenize},
    syntax::SyntaxConfig,
};

use super::{strings::is_word, views::DICT_METHODS};

/// The words that end an operand.
const KEYWORDS: [&str; 7] = ["and", "or", "not", "in", "if", "else", "recursive"];

/// A run of operands that are joined by nothing weaker than `*`.
#[derive(Default)]
struct Term {
    start: Option<usize>,
    follows_tilde: bool,
    /// The right side of a `%` has begun, and its bracket is still open.
    is_in_percent: bool,
}

/// A run of terms that are joined by nothing weaker than `+`.
#[derive(Default)]
struct Sum {
    start: Option<usize>,
    /// The right side of a `+` has begun, and its bracket is still open.
    is_in_plus: bool,
}

#[derive(Default)]
struct Rewriter {
    rewrites_plus: bool,
    sum: Sum,
    /// Each replaces a range of the source, which may be empty.
    edits: Vec<(Range<usize>, &'static str)>,
    term: Term,
    /// What the open brackets are part of.
    outer: Vec<(Sum, Term)>,
}

pub fn rewrite(source: &str, syntax: SyntaxConfig) -> String {
    // Jinja reads any line end as `\n`.
    let source = source.replace("\r\n", "\n").replace('\r', "\n");
    let mut filters = source.split('|').skip(1).map(str::trim_start);
    let rewrites_plus = filters.any(|rest| {
        let name = rest.split(|letter| !is_word(letter)).next().unwrap_or_default();
        ["safe", "e", "escape", "forceescape"].contains(&name)
    });
    let mut rewriter = Rewriter { rewrites_plus, ..Rewriter::default() };
    let mut previous = Token::BlockEnd;
    let mut previous_end = 0;
    let mut is_in_target = false;
    let mut method: Option<Range<usize>> = None;
    // The parser reports a fault in the rest.
    for (token, span) in tokenize(&source, false, syntax).map_while(Result::ok) {
        let range = span.start_offset as usize..span.end_offset as usize;
        if let Some(name) = method.take().filter(|_| !matches!(token, Token::ParenOpen)) {
            let (start, end) = (name.start, name.end);
            rewriter.edits.extend([(start..start, "getattr('"), (end..end, "')")]);
        }
        match (&previous, &token) {
            (Token::BlockStart, Token::Ident("set")) => is_in_target = true,
            (_, Token::Assign | Token::BlockEnd) => is_in_target = false,
            (Token::Dot, Token::Ident(name)) if !is_in_target && DICT_METHODS.contains(name) => {
                method = Some(range.clone());
            }
            _ => {}
        }
        rewriter.read(&token, range.clone(), &previous, previous_end);
        previous = token;
        previous_end = range.end;
    }
    let mut edits = rewriter.edits;
    edits.sort_by_key(|(range, _)| (range.start, range.end));
    let mut rewritten = String::new();
    let mut copied = 0;
    for (range, text) in edits {
        rewritten.extend([&source[copied..range.start], text]);
        copied = range.end;
    }
    rewritten + &source[copied..]
}

impl Rewriter {
    fn read(&mut self, token: &Token<'_>, range: Range<usize>, previous: &Token<'_>, end: usize) {
        use Token::*;
        let is_name = matches!(previous, Dot | Pipe | Ident("is"));
        let is_sign =
            self.term.start.is_none() || matches!(previous, Mul | Div | FloorDiv | Mod | Pow);
        match token {
            Ident(statement) if matches!(previous, BlockStart) => match *statement {
                "generation" => self.edits.push((range, "if true")),
                "endgeneration" => self.edits.push((range, "endif")),
                _ => {}
            },
            Ident(word) if !is_name && KEYWORDS.contains(word) => self.end_sum(end),
            Minus if !is_sign => self.end_summand(end),
            Plus => {
                self.end_summand(end);
                if let Some(start) = self.sum.start.filter(|_| self.rewrites_plus) {
                    self.edits.extend([(start..start, "("), (range, ")|plus(")]);
                    self.sum.is_in_plus = true;
                }
            }
            Tilde => self.end_term(end, true),
            Mul | Div | FloorDiv => self.end_percent(end),
            Mod => {
                self.end_percent(end);
                if let Some(start) = self.term.start {
                    self.edits.extend([(start..start, "("), (range, ")|percent(")]);
                    self.term.is_in_percent = true;
                }
            }
            ParenOpen | BracketOpen | BraceOpen => {
                self.continue_operand(range.start);
                self.outer.push((std::mem::take(&mut self.sum), std::mem::take(&mut self.term)));
            }
            ParenClose | BracketClose | BraceClose => {
                self.end_sum(end);
                (self.sum, self.term) = self.outer.pop().unwrap_or_default();
            }
            Ident(_) | Str(_) | String(_) | Int(_) | Int128(_) | Float(_) | Minus | Pow | Dot
            | Pipe => self.continue_operand(range.start),
            _ => self.end_sum(end),
        }
    }

    fn continue_operand(&mut self, at: usize) {
        self.term.start.get_or_insert(at);
        self.sum.start.get_or_insert(at);
    }

    fn end_summand(&mut self, end: usize) {
        self.end_term(end, false);
        if std::mem::take(&mut self.sum.is_in_plus) {
            self.edits.push((end..end, ")"));
        }
    }

    fn end_sum(&mut self, end: usize) {
        self.end_summand(end);
        self.sum = Sum::default();
    }

    fn end_percent(&mut self, end: usize) {
        if std::mem::take(&mut self.term.is_in_percent) {
            self.edits.push((end..end, ")"));
        }
    }

    fn end_term(&mut self, end: usize, at_tilde: bool) {
        self.end_percent(end);
        if let Some(start) = self.term.start.filter(|_| at_tilde || self.term.follows_tilde) {
            self.edits.extend([(start..start, "("), (end..end, ")|string")]);
        }
        self.term = Term { follows_tilde: at_tilde, ..Term::default() };
    }
}
