//! The grammar of an answer's tool calls, which is derived from their format.

use despina_tensor::{Error, Quoted, Result};
use despina_text::{Constraint, constraint::literal};
use serde_json::{Value, json};

use super::{
    arguments::ArgumentsGrammar,
    lark::{ANY, Lark, any_of},
};
use crate::{
    ToolFunction, ToolSet,
    tools::{ArgumentSyntax, CallFormat, CallIds, Piece, Placement},
};

/// What else the answer may be, at the place where its calls may begin.
#[derive(Clone, Copy, PartialEq)]
pub enum Alternative {
    None,
    Json,
    Prose,
}

/// Returns the rule for all the calls of an answer, without the format's opener.
pub fn calls_after_opener(
    lark: &mut Lark,
    format: &'static CallFormat,
    tools: &ToolSet,
    alternative: Alternative,
) -> Result<String> {
    let arguments = arguments_of_each(lark, format, tools)?;
    let mut calls = Vec::new();
    for (function, arguments) in tools.functions.iter().zip(arguments) {
        let head = lark.pieces(format.head, &function.name);
        calls.push(match format.arguments {
            ArgumentSyntax::JsonWithName { key } => {
                let is_bare = format.placement == Placement::WholeAnswer;
                let alternative = if is_bare { alternative } else { Alternative::None };
                let start = json_call_start(lark, &function.name, key, alternative);
                // Mistral's models go on with an id of their own, which the parser skips.
                let id = if format.ids == CallIds::Short {
                    r#"/, "id": "[a-zA-Z0-9]{9}"/?"#
                } else {
                    ""
                };
                format!(r#"{head} {start} {arguments} {id} "}}""#)
            }
            _ => format!("{head} {arguments}"),
        });
    }
    let call = lark.rule(&format!("{} {}", any_of(calls), lark.pieces(format.tail, "")));
    let more = match format.separator.filter(|_| tools.allows_parallel_calls) {
        Some(separator) => format!("({} {call})*", lark.pieces(separator, "")),
        None => String::new(),
    };
    let start = lark.pieces(&format.start[usize::from(format.opener().is_some())..], "");
    let start =
        if format.placement == Placement::WholeAnswer { bare_start(lark, format) } else { start };
    Ok(lark.rule(&format!("{start} {call} {more} {}", lark.pieces(format.end, ""))))
}

/// Matches the marker that may come before a call that is the whole answer. A model that has no such
/// token has not learnt to write it.
fn bare_start(lark: &Lark, format: &CallFormat) -> String {
    let tokens =
        Piece::markers(format.start).into_iter().filter_map(|marker| lark.special_token(marker));
    tokens.map(|token| token + "?").collect()
}

/// Returns the expression for each function's arguments.
fn arguments_of_each(
    lark: &mut Lark,
    format: &'static CallFormat,
    tools: &ToolSet,
) -> Result<Vec<String>> {
    let schema_of = |function: &ToolFunction| {
        let is_enforced = tools.enforces_schema_of(function);
        if is_enforced { function.arguments_schema() } else { json!({"type": "object"}) }
    };
    let schemas: Vec<Value> = tools.functions.iter().map(schema_of).collect();
    let functions = tools.functions.iter().zip(&schemas);
    if matches!(format.arguments, ArgumentSyntax::Json | ArgumentSyntax::JsonWithName { .. }) {
        return Ok(functions
            .map(|(function, schema)| json_rule(lark, schema, function.is_strict))
            .collect());
    }
    let mut grammar = ArgumentsGrammar::new(lark, &format.arguments);
    let expression = |(function, schema): (&ToolFunction, _)| {
        grammar
            .arguments(schema, function.is_strict)
            .map_err(|error| unusable_tool(error, function))
    };
    functions.map(expression).collect()
}

/// Returns a rule for JSON that satisfies a schema. Unless `is_strict`, the keywords that llguidance
/// does not support go unenforced.
pub fn json_rule(lark: &mut Lark, schema: &Value, is_strict: bool) -> String {
    let constraint = Constraint::Json(schema.clone());
    let constraint = if is_strict { constraint } else { constraint.lenient() };
    lark.rule(&constraint.expression().unwrap_or_default())
}

pub fn unusable_tool(error: Error, function: &ToolFunction) -> Error {
    let name = Quoted(&function.name);
    error.context(format_args!("tool {name} cannot be used")).with_field("tools")
}

/// Matches a call's object up to the value of its arguments. The lexer must be able to follow the call
/// and its `alternative` side by side.
fn json_call_start(lark: &mut Lark, name: &str, key: &str, alternative: Alternative) -> String {
    let name = literal(name);
    match alternative {
        Alternative::None => literal(&format!(r#"{{"name": {name}, "{key}": "#)),
        // These are the terminals that JSON is cut into.
        Alternative::Json => {
            format!(r#""{{" "\"name\"" /: ?/ {} /, ?/ "\"{key}\"" /: ?/"#, literal(&name))
        }
        // The model has begun the call in its own way before the grammar can tell it from prose. The
        // start is one terminal, since the lexer would go on with prose past the end of a shorter one.
        Alternative::Prose => {
            let before = r#"/\{\s{0,8}("type": ?"function", ?)?"name": ?/"#;
            let after = r#"/, ?"(parameters|arguments)": ?/"#;
            lark.terminal(&format!("{before} {} {after}", literal(&name)))
        }
    }
}

/// Returns terminal expressions for the texts that the parser takes for a call that is the whole answer.
pub fn bare_call_texts(tools: &ToolSet) -> [String; 2] {
    let brace = r#"/\s*(<\|python_tag\|>\s*)?\{\s*("(type|id)"\s*:[^,]*,\s*)*/"#;
    let names = any_of(tools.functions.iter().map(|function| literal(&literal(&function.name))));
    [
        format!(r#"{brace} /"name"\s*:\s*/ {names} {ANY}"#),
        format!(r#"{brace} /"(parameters|arguments)"/ {ANY}"#),
    ]
}
