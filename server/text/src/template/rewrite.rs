//! Rewrites a template's source where minijinja has no hook for what Jinja does.
//!
//! | Source | Becomes | Because |
//! |---|---|---|
//! | `a % b` | `(a)\|percent(b)` | `%` also formats strings. |
//! | `a ~ b` | `(a)\|string ~ (b)\|string` | Each side must print as it does in Python. |
//! | `a + b` | `(a)\|plus(b)` | A string that is added to a safe string is escaped. |
//! | `a.items` | `a.getattr('items')` | A dict's method wins over its key, even if it is not called. |
//! | `{% generation %}` | `{% if true %}` | The tag only marks text for training. |
//!
//! The rewriter reads minijinja's tokens and builds no syntax tree. It only tracks where the current
//! operands begin, which is enough to put brackets around them. No line moves, so errors still name
//! the right line.

use std::{mem, ops::Range};

use minijinja::{
    machinery::{Token, tokenize},
    syntax::SyntaxConfig,
};

use super::{objects::DICT_METHODS, strings::is_word_char};

/// The words that end an operand.
const KEYWORDS: [&str; 7] = ["and", "or", "not", "in", "if", "else", "recursive"];
/// The filters that return a safe string.
const SAFE_FILTERS: [&str; 4] = ["safe", "e", "escape", "forceescape"];

pub fn rewrite(source: &str, syntax: SyntaxConfig) -> String {
    // Jinja reads any line end as `\n`.
    let source = source.replace("\r\n", "\n").replace('\r', "\n");
    let mut rewriter =
        Rewriter { rewrites_plus: makes_safe_strings(&source), ..Default::default() };
    let mut previous = Token::BlockEnd;
    let is_expression = false;
    // The rewriter stops at a syntax error, which minijinja's parser then reports.
    for (token, span) in tokenize(&source, is_expression, syntax).map_while(Result::ok) {
        let range = span.start_offset as usize..span.end_offset as usize;
        rewriter.rewrite_dict_method(&token, range.clone(), &previous);
        rewriter.rewrite_operator(&token, range.clone(), &previous);
        rewriter.previous_end = range.end;
        previous = token;
    }
    apply_edits(&source, rewriter.edits)
}

/// Returns whether a template may use one of [`SAFE_FILTERS`]. In any other, `+` needs no rewriting.
fn makes_safe_strings(source: &str) -> bool {
    source.split('|').skip(1).any(|after_pipe| {
        let name = after_pipe.trim_start().split(|letter| !is_word_char(letter)).next();
        SAFE_FILTERS.contains(&name.unwrap_or_default())
    })
}

/// Replaces a byte range of the source, which is empty for an insertion.
struct SourceEdit {
    range: Range<usize>,
    text: &'static str,
}

fn apply_edits(source: &str, mut edits: Vec<SourceEdit>) -> String {
    // The sort is stable, so insertions at one offset keep the order in which they were made.
    edits.sort_by_key(|edit| (edit.range.start, edit.range.end));
    let mut rewritten = String::new();
    let mut copied_to = 0;
    for SourceEdit { range, text } in edits {
        rewritten += &source[copied_to..range.start];
        rewritten += text;
        copied_to = range.end;
    }
    rewritten + &source[copied_to..]
}

/// The current run of operands that are joined by nothing weaker than `*`.
#[derive(Default)]
struct Term {
    /// The offset of the first operand, once there is one.
    start: Option<usize>,
    /// Whether the term is an operand of `~`, and so is printed.
    is_beside_tilde: bool,
    /// Whether the right side of a `%` has begun, so that `percent(` still needs its `)`.
    is_in_percent: bool,
}

/// The current run of terms that are joined by nothing weaker than `+`.
#[derive(Default)]
struct Sum {
    /// The offset of the first operand, once there is one.
    start: Option<usize>,
    /// Whether the right side of a `+` has begun, so that `plus(` still needs its `)`.
    is_in_plus: bool,
}

#[derive(Default)]
struct Rewriter {
    rewrites_plus: bool,
    edits: Vec<SourceEdit>,
    /// The offset at which the previous token ends, where a closing bracket goes.
    previous_end: usize,
    sum: Sum,
    term: Term,
    /// The sum and the term that each open bracket is a part of.
    enclosing: Vec<(Sum, Term)>,
    /// Whether this is the left side of a `{% set %}`, where `a.items` is assigned to.
    is_in_set_target: bool,
    /// Where the previous token is, if it names a dict's method after a dot.
    method_name: Option<Range<usize>>,
}

impl Rewriter {
    /// Turns `a.items` into `a.getattr('items')`, unless it is called or assigned to.
    fn rewrite_dict_method(&mut self, token: &Token, range: Range<usize>, previous: &Token) {
        if let Some(name) = self.method_name.take()
            && !matches!(token, Token::ParenOpen)
        {
            self.insert(name.start, "getattr('");
            self.insert(name.end, "')");
        }
        match (previous, token) {
            (Token::BlockStart, Token::Ident("set")) => self.is_in_set_target = true,
            (_, Token::Assign | Token::BlockEnd) => self.is_in_set_target = false,
            (Token::Dot, Token::Ident(name))
                if !self.is_in_set_target && DICT_METHODS.contains(name) =>
            {
                self.method_name = Some(range);
            }
            _ => {}
        }
    }

    /// Follows the current expression by one token, and rewrites its operators and `generation` tags.
    fn rewrite_operator(&mut self, token: &Token, range: Range<usize>, previous: &Token) {
        use Token::*;
        // After one of these, even a keyword is the name of an attribute, a filter or a test.
        let expects_name = matches!(previous, Dot | Pipe | Ident("is"));
        // Where an operand is due, a minus is a sign and not a subtraction.
        let expects_operand =
            self.term.start.is_none() || matches!(previous, Mul | Div | FloorDiv | Mod | Pow);
        match token {
            Ident(statement) if matches!(previous, BlockStart) => match *statement {
                "generation" => self.replace(range, "if true"),
                "endgeneration" => self.replace(range, "endif"),
                _ => {}
            },
            Ident(word) if !expects_name && KEYWORDS.contains(word) => self.end_sum(),
            Minus if !expects_operand => self.end_summand(),
            Plus => {
                self.end_summand();
                if self.rewrites_plus
                    && let Some(start) = self.sum.start
                {
                    self.insert(start, "(");
                    self.replace(range, ")|plus(");
                    self.sum.is_in_plus = true;
                }
            }
            Tilde => {
                // The term on each side of a `~` is printed.
                self.term.is_beside_tilde = true;
                self.end_term();
                self.term.is_beside_tilde = true;
            }
            Mul | Div | FloorDiv => self.end_percent(),
            Mod => {
                self.end_percent();
                if let Some(start) = self.term.start {
                    self.insert(start, "(");
                    self.replace(range, ")|percent(");
                    self.term.is_in_percent = true;
                }
            }
            ParenOpen | BracketOpen | BraceOpen => {
                self.continue_operand(range.start);
                self.enclosing.push((mem::take(&mut self.sum), mem::take(&mut self.term)));
            }
            ParenClose | BracketClose | BraceClose => {
                self.end_sum();
                (self.sum, self.term) = self.enclosing.pop().unwrap_or_default();
            }
            Ident(_) | Str(_) | String(_) | Int(_) | Int128(_) | Float(_) | Minus | Pow | Dot
            | Pipe => self.continue_operand(range.start),
            _ => self.end_sum(),
        }
    }

    /// Notes a token that is a part of an operand. The first such token begins the term and the sum.
    fn continue_operand(&mut self, offset: usize) {
        self.term.start.get_or_insert(offset);
        self.sum.start.get_or_insert(offset);
    }

    fn end_sum(&mut self) {
        self.end_summand();
        self.sum = Sum::default();
    }

    /// Ends one operand of `+` or `-`.
    fn end_summand(&mut self) {
        self.end_term();
        if mem::take(&mut self.sum.is_in_plus) {
            self.insert(self.previous_end, ")");
        }
    }

    fn end_term(&mut self) {
        self.end_percent();
        if self.term.is_beside_tilde
            && let Some(start) = self.term.start
        {
            self.insert(start, "(");
            self.insert(self.previous_end, ")|string");
        }
        self.term = Term::default();
    }

    /// Ends the right side of a `%`, if one has begun.
    fn end_percent(&mut self) {
        if mem::take(&mut self.term.is_in_percent) {
            self.insert(self.previous_end, ")");
        }
    }

    fn insert(&mut self, offset: usize, text: &'static str) {
        self.replace(offset..offset, text);
    }

    fn replace(&mut self, range: Range<usize>, text: &'static str) {
        self.edits.push(SourceEdit { range, text });
    }
}
