//! One grammar for all of a chat's answer: its reasoning, and then its calls or its content.

use despina_tensor::{Error, Quoted, Result};
use despina_text::{Constraint, Tokenizer, constraint::literal};

use super::{Format, Outline, Reasoning, Tools};
use crate::parser::THINK;

const TEXT: &str = "TEXT: /(?s:.*)/";

type Named = Option<(String, Constraint)>;

/// Gives the constraint that the model is to follow, with the field to blame if it cannot.
pub fn constrain(
    content: Named,
    tools: &Tools,
    outline: &mut Outline,
    tokenizer: &Tokenizer,
) -> Result<Named> {
    let mut grammar = Grammar { tokenizer, rules: vec![TEXT.to_owned()] };
    let is_strict = tools.functions.iter().any(|function| function.is_strict);
    let reasoning = outline.reasoning;
    // They are past finding once they are parts of a grammar.
    let held = tools.functions.iter().filter(|function| tools.is_forced || function.is_strict);
    let held = held.map(|it| ("tools", format!("tool {}", Quoted(&it.name)), it.schema()));
    let own = content.iter().map(|(field, it)| (&**field, Quoted(field).to_string(), it.clone()));
    for (field, name, constraint) in own.chain(held) {
        constraint.screen().map_err(|error| {
            error.context(format_args!("{name} cannot be used")).with_field(field)
        })?;
    }
    let (field, answer) = match (&content, outline.format) {
        (
            Some((field, Constraint::Regex(_) | Constraint::Choice(_) | Constraint::Grammar(_))),
            _,
        ) if tools.is_forced => {
            return Err(Error::invalid_field(
                field,
                "cannot go with a 'tool_choice' that forces a call",
            ));
        }
        (_, Some(format)) if tools.is_forced => {
            let opener = grammar.calls(format, tools);
            ("tools", format!("{opener} calls"))
        }
        (Some((field, json @ Constraint::Json(_))), format) => {
            outline.is_either = true;
            grammar.rule("content", &json.expression().unwrap_or_default());
            let calls = format.map(|format| format!(" | {} calls", grammar.calls(format, tools)));
            (field.as_str(), format!("content{}", calls.unwrap_or_default()))
        }
        // These are the whole answer, unless the template has opened a block that they do not close.
        (Some((field, other)), _) => match other.expression() {
            Some(expression) if reasoning == Reasoning::Begun && !expression.contains("think>") => {
                (field.as_str(), expression)
            }
            _ => {
                if !matches!(other, Constraint::Regex(text) | Constraint::Grammar(text) if text.contains("think>") || text.contains("<["))
                {
                    outline.reasoning = Reasoning::None;
                }
                return Ok(content);
            }
        },
        (None, Some(format)) if is_strict || tools.is_narrowed => {
            ("tools", grammar.prose_or_calls(format, tools, reasoning))
        }
        (None, _) => return Ok(None),
    };
    grammar.rule("answer", &answer);
    let start = grammar.reasoning(reasoning);
    grammar.rule("start", &format!("{start} answer"));
    Ok(Some((field.to_owned(), Constraint::Grammar(grammar.rules.join("\n")))))
}

struct Grammar<'a> {
    tokenizer: &'a Tokenizer,
    rules: Vec<String>,
}

impl Grammar<'_> {
    fn rule(&mut self, name: &str, body: &str) {
        self.rules.push(format!("{name}: {body}"));
    }

    /// No text matches a special token, so it goes by its id.
    fn special(&self, marker: &str) -> Option<String> {
        let token = self.tokenizer.find(marker).filter(|&token| self.tokenizer.is_special(token));
        token.map(|token| format!("<[{token}]>"))
    }

    fn marker(&self, marker: &str) -> String {
        self.special(marker).unwrap_or_else(|| literal(marker))
    }

    /// Adds a rule for `text`, up to and with the first `marker`.
    fn until(&mut self, name: &str, text: &str, marker: &str) {
        match self.special(marker) {
            Some(token) => self.rule(name, &format!("{text} {token}")),
            None => self.rule(&format!("{name}[lazy]"), &format!("{text} {}", literal(marker))),
        }
    }

    /// Gives what comes before the answer.
    fn reasoning(&mut self, reasoning: Reasoning) -> String {
        if reasoning != Reasoning::None {
            self.until("thought", "TEXT", THINK[1]);
        }
        match reasoning {
            Reasoning::None => String::new(),
            Reasoning::Begun => r"thought /\n{1,2}/?".to_owned(),
            Reasoning::Possible => format!(r"({} thought /\n{{1,2}}/?)?", self.marker(THINK[0])),
        }
    }

    /// Adds the rule `calls`, and gives the opener that comes before it.
    fn calls(&mut self, format: Format, tools: &Tools) -> String {
        for (at, function) in tools.functions.iter().enumerate() {
            let is_held = tools.is_forced || function.is_strict;
            let schema = if is_held { function.schema() } else { Constraint::any_object() };
            self.rule(&format!("arguments{at}"), &schema.expression().unwrap_or_default());
            let key = if format == Format::Llama { "parameters" } else { "arguments" };
            let name = literal(&function.name);
            let head = match format.is_bare() && !tools.is_forced {
                // It has begun the call in its own way before we know of it. One terminal, since the
                // lexer would go on with prose past the end of a shorter one.
                true => {
                    let key = r#"/, ?"(parameters|arguments)": ?/"#;
                    self.rule(&format!("HEAD{at}"), &format!("HEAD {} {key}", literal(&name)));
                    format!("HEAD{at}")
                }
                false => literal(&format!(r#"{{"name": {name}, "{key}": "#)),
            };
            let body = match format {
                Format::MistralArgs => format!(
                    "{} {} arguments{at}",
                    literal(&function.name),
                    self.marker(Format::ARGS)
                ),
                _ => format!(r#"{head} arguments{at} "}}""#),
            };
            self.rule(&format!("call{at}"), &body);
        }
        self.rule(
            "call",
            &Vec::from_iter((0..tools.functions.len()).map(|at| format!("call{at}"))).join(" | "),
        );
        self.rule("HEAD", r#"/\{\s{0,8}("type": ?"function", ?)?"name": ?/"#);
        let opener = self.marker(format.opener());
        let more =
            |others: String| if tools.is_single { String::new() } else { format!("({others})*") };
        let body = match format {
            Format::Hermes => {
                let one = format!(r#""\n" call "\n" {}"#, self.marker(Format::CLOSER));
                format!("{one} {}", more(format!(r#""\n" {opener} {one}"#)))
            }
            Format::Mistral => format!(r#"" "? "[" call {} "]""#, more(r#"", " call"#.to_owned())),
            Format::MistralArgs => format!("call {}", more(format!("{opener} call"))),
            // Llama's template takes back only one.
            Format::Llama | Format::Plain => "call".to_owned(),
        };
        self.rule("calls", &body);
        match format.is_bare() {
            true => self.special(format.opener()).map(|token| token + "?").unwrap_or_default(),
            false => opener,
        }
    }

    /// The model is free until it begins a call.
    fn prose_or_calls(&mut self, format: Format, tools: &Tools, reasoning: Reasoning) -> String {
        let (opener, mut others) = (self.calls(format, tools), Vec::new());
        if reasoning == Reasoning::Possible {
            others.push(format!(r"/\s*/ {}", literal(THINK[0])));
        }
        if format.is_bare() {
            // Each opening that the parser takes for a call.
            let start = r#"/\s*\{\s*("(type|id)"\s*:[^,]*,\s*)*/"#;
            let names =
                Vec::from_iter(tools.functions.iter().map(|it| literal(&literal(&it.name))));
            others.push(format!(r#"{start} /"name"\s*:\s*/ ({})"#, names.join(" | ")));
            others.push(format!(r#"{start} /"(parameters|arguments)"/"#));
        }
        let others = String::from_iter(others.iter().map(|start| format!(" & ~({start} TEXT)")));
        self.rule("PROSE", &format!("TEXT{others}"));
        if format.is_bare() {
            return format!("PROSE | {opener} calls");
        }
        self.until("preamble", "PROSE", format.opener());
        "PROSE | preamble calls".to_owned()
    }
}
