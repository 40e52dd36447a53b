//! Writes a grammar in llguidance's Lark, in which a marker may be a special token or plain text.
//!
//! llguidance's lexer takes the longest match and never goes back. So a terminal that may hold any
//! text must be told where to end, and two alternatives must cut the text that they share alike.

use std::{collections::HashMap, fmt::Write};

use despina_text::{Token, Tokenizer, constraint::literal};

use crate::tools::Piece;

/// The terminal that matches any text.
pub const TEXT: &str = "TEXT";
/// The terminal that matches any bytes, for use after `~`. llguidance sees at once that nothing is
/// left without it. With [`TEXT`] it would search, once for each character that a length allows.
pub const ANY: &str = "ANY";
/// The whitespace that a model may write before the first marker of its answer.
const LEADING_LINES: &str = r"/\n{0,2}/";

/// The rules and terminals of a grammar. Its methods return expressions for the bodies of others.
pub struct Lark {
    /// The markers that are single tokens.
    marker_tokens: HashMap<&'static str, Token>,
    tokenizer: Tokenizer,
    source: String,
    rules_by_body: HashMap<String, String>,
    terminals_by_body: HashMap<String, String>,
    name_count: usize,
}

impl Lark {
    pub fn new(marker_tokens: HashMap<&'static str, Token>, tokenizer: &Tokenizer) -> Self {
        Self {
            marker_tokens,
            tokenizer: tokenizer.clone(),
            source: format!("{TEXT}: /(?s:.*)/\n{ANY}: ~/[^\\s\\S]/\n"),
            rules_by_body: HashMap::new(),
            terminals_by_body: HashMap::new(),
            name_count: 0,
        }
    }

    pub fn finish(mut self, start: &str) -> String {
        self.define("start", start);
        self.source
    }

    pub fn byte_size(&self) -> usize {
        self.source.len()
    }

    /// Returns a name for a rule that is defined later.
    pub fn new_rule_name(&mut self) -> String {
        self.name_count += 1;
        format!("r{}", self.name_count)
    }

    pub fn define(&mut self, name: &str, body: &str) {
        let body = if body.trim().is_empty() { r#""""# } else { body };
        let _ = writeln!(self.source, "{name}: {body}");
    }

    /// Returns the name of a rule with this body.
    pub fn rule(&mut self, body: &str) -> String {
        self.rule_with_options("", body)
    }

    fn rule_with_options(&mut self, options: &str, body: &str) -> String {
        let key = format!("{options}{body}");
        if let Some(name) = self.rules_by_body.get(&key) {
            return name.clone();
        }
        let name = self.new_rule_name();
        self.define(&format!("{name}{options}"), body);
        self.rules_by_body.insert(key, name.clone());
        name
    }

    /// Returns the name of a terminal with this body, which the lexer matches in one piece.
    pub fn terminal(&mut self, body: &str) -> String {
        if let Some(name) = self.terminals_by_body.get(body) {
            return name.clone();
        }
        let name = self.new_rule_name().replace('r', "T");
        self.define(&name, body);
        self.terminals_by_body.insert(body.to_owned(), name.clone());
        name
    }

    /// Matches `marker` by its id, if it is a special token. No text in a grammar matches such a token.
    pub fn special_token(&self, marker: &str) -> Option<String> {
        let token = self.marker_tokens.get(marker)?;
        self.tokenizer.is_special(*token).then(|| self.marker(marker))
    }

    /// Matches `marker`, by its id if it is a token. As text, the start that two markers share would
    /// be forced in ordinary tokens, which the model has never seen a marker in.
    pub fn marker(&self, marker: &str) -> String {
        let token = self.marker_tokens.get(marker);
        token.map_or_else(|| literal(marker), |token| format!("<[{token}]>"))
    }

    /// Matches the terminal expression `text` and then `marker`. The lexer does not stop between them.
    pub fn text_then_marker(&mut self, text: &str, marker: &str) -> String {
        match self.special_token(marker) {
            Some(token) => format!("{} {token}", self.terminal(text)),
            // The lexer cannot always tell that nothing may follow the marker, and llguidance fails if a
            // token is forced before it can. A lazy rule ends at its first match.
            None => self.rule_with_options("[lazy]", &format!("({text}) {}", literal(marker))),
        }
    }

    /// Matches a marker that an answer may begin with.
    pub fn first_marker(&mut self, marker: &str) -> String {
        self.text_then_marker(LEADING_LINES, marker)
    }

    /// Returns a terminal for the texts of `text` that spell none of `markers`. The parser reads a
    /// marker that is spelt in ordinary tokens as that marker.
    pub fn without(&mut self, text: &str, markers: &[&str]) -> String {
        let markers = any_of(markers.iter().copied().map(literal));
        self.terminal(&format!("({text}) & ~({ANY} {markers} {ANY})"))
    }

    /// Matches the terminal expression `text`, up to and including the first `marker`.
    pub fn until(&mut self, text: &str, marker: &str) -> String {
        let text = self.without(text, &[marker]);
        self.text_then_marker(&text, marker)
    }

    /// Matches a sequence of a format, with `name` as the function's name.
    pub fn pieces(&self, pieces: &[Piece], name: &str) -> String {
        let expression = |piece: &Piece| match *piece {
            Piece::Marker(marker) => self.marker(marker),
            Piece::Text(text) => literal(text),
            Piece::Gap("\n") => r"/\n{1,2}/?".to_owned(),
            Piece::Gap(text) => literal(text) + "?",
            Piece::Name => literal(name),
            Piece::Word { pattern, .. } => format!("/{pattern}/"),
            Piece::Either(choices) => {
                any_of(choices.iter().map(|choice| self.pieces(choice, name)))
            }
            Piece::Skippable(pieces) => self.pieces(pieces, name),
        };
        pieces.iter().map(expression).collect::<Vec<_>>().join(" ")
    }
}

/// Matches any one of the expressions.
pub fn any_of(expressions: impl IntoIterator<Item = String>) -> String {
    let or_nothing =
        |expression: String| if expression.is_empty() { literal("") } else { expression };
    format!("({})", expressions.into_iter().map(or_nothing).collect::<Vec<_>>().join(" | "))
}
