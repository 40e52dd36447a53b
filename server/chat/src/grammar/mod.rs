//! Builds one Lark grammar for a whole answer: its reasoning, and then its tool calls or its content.
//!
//! A model takes only one constraint for a request, so the reasoning block, the format of calls, the
//! tools' schemas and the caller's response format are all folded into that grammar.
//!
//! | File | Job |
//! |---|---|
//! | `calls.rs` | The calls, from the description of their format |
//! | `arguments/` | A call's arguments, where those are not JSON |
//! | `objects.rs` | An object's members, in any order |
//! | `strings.rs` | The texts that a schema allows |
//! | `lark.rs` | Rules, terminals and markers |

mod arguments;
mod calls;
mod lark;
mod objects;
mod strings;
#[cfg(test)]
mod tests;

use despina_tensor::{Error, Quoted, Result};
use despina_text::{Constraint, Tokenizer, constraint::literal};

use self::{
    calls::{Alternative, bare_call_texts, calls_after_opener, unusable_tool},
    lark::{ANY, Lark, TEXT},
};
use crate::{
    ResponseFormat, ToolSet, harmony,
    parser::ParserConfig,
    reasoning::{Reasoning, ReasoningBlock, ReasoningFormat, ReasoningMode},
    tools::{CallFormat, Placement},
};

/// What an answer is besides its reasoning, if it does not call a tool.
enum Content {
    /// The answer must call a tool.
    Forbidden,
    Prose,
    /// An expression for JSON that satisfies the caller's schema.
    Json(String),
    /// An expression for the caller's pattern, choices or grammar, beside which there is no call.
    Text(String),
}

/// Returns the constraint that the whole answer must follow, or `None` if the model is free.
/// `content` is the caller's response format. `parser` is adjusted to what the grammar allows.
pub fn constrain_answer(
    content: Option<ResponseFormat>,
    tools: &ToolSet,
    parser: &mut ParserConfig,
    tokenizer: &Tokenizer,
) -> Result<Option<ResponseFormat>> {
    screen_parts(content.as_ref(), tools)?;
    let has_strict_tool = tools.functions.iter().any(|function| function.is_strict);
    let (field, content) = match content {
        Some(content) if tools.is_forced && !is_json(&content.constraint) => {
            let problem = "cannot go with a 'tool_choice' that forces a call";
            return Err(Error::invalid_field(&content.field, problem));
        }
        _ if tools.is_forced => ("tools".to_owned(), Content::Forbidden),
        Some(ResponseFormat { constraint, field }) if is_json(&constraint) => {
            (field, Content::Json(constraint.expression().unwrap_or_default()))
        }
        Some(content) => match text_after_reasoning(&content.constraint, parser) {
            Some(expression) => (content.field, Content::Text(expression)),
            None => return Ok(Some(content)),
        },
        None if parser.call_format.is_some() && (has_strict_tool || tools.is_restricted) => {
            ("tools".to_owned(), Content::Prose)
        }
        None => return Ok(None),
    };
    parser.are_calls_constrained = !matches!(content, Content::Text(_));
    parser.is_content_constrained = matches!(content, Content::Json(_))
        || (matches!(content, Content::Text(_)) && parser.has_channels());
    let format = parser.call_format.filter(|_| parser.are_calls_constrained);
    // The grammar lets no block open again.
    let is_closed_block = |reasoning: &mut Reasoning| {
        reasoning.mode == ReasoningMode::Closed && reasoning.format != ReasoningFormat::Channels
    };
    parser.reasoning.take_if(is_closed_block);

    let mut lark = Lark::new(parser.marker_tokens(tokenizer), tokenizer);
    let start = match parser.reasoning {
        Some(Reasoning { format: ReasoningFormat::Channels, mode }) => {
            messages(&mut lark, mode, content, format, tools)?
        }
        Some(Reasoning { format: ReasoningFormat::Block(block), mode }) => {
            let may_open = (mode == ReasoningMode::Optional).then_some(block);
            let answer = answer(&mut lark, content, format, tools, may_open)?;
            format!("{} {answer}", reasoning_block(&mut lark, block, mode))
        }
        None => answer(&mut lark, content, format, tools, None)?,
    };
    Ok(Some(ResponseFormat { constraint: Constraint::Grammar(lark.finish(&start)), field }))
}

/// Returns the expression for a pattern, choices or a grammar that applies only to the text after the
/// reasoning. Returns `None` if the constraint describes the whole answer.
///
/// It does unless the answer cannot begin with its text: the template has opened a block that the
/// constraint does not close, or the text must have a header.
fn text_after_reasoning(constraint: &Constraint, parser: &mut ParserConfig) -> Option<String> {
    let reasoning = parser.reasoning?;
    let spells_markers = may_spell_markers(constraint, reasoning.format);
    let expression = match (reasoning.format, reasoning.mode, constraint) {
        _ if spells_markers => return None,
        (ReasoningFormat::Channels, _, Constraint::Grammar(grammar)) => {
            Some(format!("%lark {{\n{grammar}\n}}"))
        }
        (ReasoningFormat::Channels, ..) | (_, ReasoningMode::Open, _) => constraint.expression(),
        _ => None,
    };
    if expression.is_none() {
        parser.reasoning = None;
    }
    expression
}

/// Returns whether a constraint mentions a marker of reasoning, or any token by its id.
fn may_spell_markers(constraint: &Constraint, format: ReasoningFormat) -> bool {
    let text = match constraint {
        Constraint::Grammar(text) if text.contains("<[") => return true,
        // A pattern has backslashes before a marker's brackets and bars.
        Constraint::Regex(text) | Constraint::Grammar(text) => text.replace('\\', ""),
        Constraint::Choice(choices) => choices.join("\n"),
        Constraint::Json(_) => return false,
    };
    // A pattern such as `</?think>` has only the end of a marker in one piece.
    let ends =
        format.markers().into_iter().map(|marker| marker.trim_start_matches(['<', '[', '/']));
    ends.into_iter().any(|end| text.contains(end))
}

/// Matches the block of reasoning before an answer.
fn reasoning_block(lark: &mut Lark, block: &ReasoningBlock, mode: ReasoningMode) -> String {
    let rest = format!(r"{} /\n{{1,2}}/?", lark.until(TEXT, block.close));
    if mode == ReasoningMode::Open {
        return rest;
    }
    format!("({} {} {rest})?", lark.first_marker(block.opener()), lark.pieces(&block.open[1..], ""))
}

/// Matches the content or the calls that follow the reasoning. `may_open` is the block that the
/// model may open instead.
fn answer(
    lark: &mut Lark,
    content: Content,
    format: Option<&'static CallFormat>,
    tools: &ToolSet,
    may_open: Option<&ReasoningBlock>,
) -> Result<String> {
    let mut choices = Vec::new();
    let mut prose = None;
    let alternative = match content {
        Content::Forbidden => Alternative::None,
        Content::Json(expression) | Content::Text(expression) => {
            choices.push(lark.rule(&expression));
            Alternative::Json
        }
        Content::Prose => {
            prose = format.map(|format| prose_terminal(lark, format, tools, may_open));
            choices.extend(prose.clone());
            Alternative::Prose
        }
    };
    if let Some(format) = format {
        let opener = match (format.opener(), prose) {
            (Some(opener), Some(prose)) => lark.text_then_marker(&prose, opener),
            (Some(opener), None) => lark.first_marker(opener),
            (None, _) => String::new(),
        };
        choices.push(format!("{opener} {}", calls_after_opener(lark, format, tools, alternative)?));
    }
    Ok(lark.rule(&choices.join(" | ")))
}

/// Returns the terminal for text in which the parser finds neither reasoning nor a call.
fn prose_terminal(
    lark: &mut Lark,
    format: &CallFormat,
    tools: &ToolSet,
    may_open: Option<&ReasoningBlock>,
) -> String {
    let mut excluded = Vec::new();
    excluded.extend(may_open.map(|block| format!(r"/\s*/ {} {ANY}", literal(block.opener()))));
    excluded.extend(format.opener().map(|opener| format!("{ANY} {} {ANY}", literal(opener))));
    if format.placement == Placement::WholeAnswer {
        excluded.extend(bare_call_texts(tools));
    }
    let exclusions: String = excluded.iter().map(|text| format!(" & ~({text})")).collect();
    lark.terminal(&format!("{TEXT}{exclusions}"))
}

/// Matches an answer in Harmony's messages: perhaps one of reasoning, and then the final one or a call.
fn messages(
    lark: &mut Lark,
    mode: ReasoningMode,
    content: Content,
    format: Option<&'static CallFormat>,
    tools: &ToolSet,
) -> Result<String> {
    let [start, channel, constrain, message] =
        [harmony::START, harmony::CHANNEL, harmony::CONSTRAIN, harmony::MESSAGE]
            .map(|marker| lark.marker(marker));
    let text = lark.without(TEXT, &harmony::AFTER_TEXT);
    let to_next_header =
        format!(r#"{} {start} "assistant""#, lark.text_then_marker(&text, harmony::END));
    let calls = format.map(|format| calls_after_opener(lark, format, tools, Alternative::None));
    let calls = calls.transpose()?;
    let (final_text, content_type) = match &content {
        Content::Forbidden => (None, String::new()),
        Content::Prose => (Some(text), String::new()),
        Content::Json(json) => {
            (Some(lark.rule(json)), format!(r#"(" "? {constrain} "json" | " json")?"#))
        }
        Content::Text(expression) => (Some(lark.rule(expression)), String::new()),
    };
    if mode == ReasoningMode::Closed {
        // The prompt ends inside a message's text.
        return Ok(final_text.unwrap_or(format!("{to_next_header} {}", calls.unwrap_or_default())));
    }

    let mut choices: Vec<_> = calls.into_iter().collect();
    choices.extend(
        final_text.map(|text| format!(r#"{channel} "final" {content_type} {message} {text}"#)),
    );
    let reasoning = match mode {
        ReasoningMode::Open => to_next_header.clone(),
        _ => format!(r#"({channel} "analysis" {message} {to_next_header})?"#),
    };
    // A remark before a call is content, so only an answer in prose may have one.
    let remark = match content {
        Content::Prose => format!(r#"({channel} "commentary" {message} {to_next_header})?"#),
        _ => String::new(),
    };
    Ok(format!("{reasoning} {remark} {}", lark.rule(&choices.join(" | "))))
}

/// Screens each constraint on its own. Once they are parts of one grammar, a fault can no longer be
/// found, or traced to its field.
fn screen_parts(content: Option<&ResponseFormat>, tools: &ToolSet) -> Result<()> {
    if let Some(ResponseFormat { constraint, field }) = content {
        constraint.screen().map_err(|error| unusable_constraint(error, field))?;
    }
    for function in tools.functions.iter().filter(|function| tools.enforces_schema_of(function)) {
        let schema = Constraint::Json(function.arguments_schema());
        schema.screen().map_err(|error| unusable_tool(error, function))?;
    }
    Ok(())
}

/// Blames `field` for a constraint that could not be screened or compiled.
pub fn unusable_constraint(error: Error, field: &str) -> Error {
    error.context(format_args!("{} cannot be used", Quoted(field))).with_field(field)
}

fn is_json(constraint: &Constraint) -> bool {
    matches!(constraint, Constraint::Json(_))
}
