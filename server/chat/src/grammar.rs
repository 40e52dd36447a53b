//! Builds one Lark grammar for a whole answer: its reasoning, and then its tool calls or its content.
//!
//! A model takes only one constraint for a request, so the reasoning block, the format of calls, the
//! tools' schemas and the caller's response format are all folded into that grammar.

use despina_tensor::{Error, Quoted, Result};
use despina_text::{Constraint, Tokenizer, constraint::literal};

use crate::{
    ResponseFormat, ToolSet,
    parser::ParserConfig,
    reasoning::{ReasoningMode, THINK_CLOSE, THINK_OPEN},
    tools::ToolCallFormat,
};

/// The terminal that matches any text.
const TEXT_RULE: &str = "TEXT: /(?s:.*)/";

/// Returns the constraint that the whole answer must follow, or `None` if the model is free.
/// `content` is the caller's response format. `parser` is adjusted to what the grammar allows.
pub fn constrain_answer(
    content: Option<ResponseFormat>,
    tools: &ToolSet,
    parser: &mut ParserConfig,
    tokenizer: &Tokenizer,
) -> Result<Option<ResponseFormat>> {
    screen_parts(content.as_ref(), tools)?;
    let mut grammar = GrammarBuilder { tokenizer, rules: vec![TEXT_RULE.to_owned()] };
    let has_strict_tool = tools.functions.iter().any(|function| function.is_strict);
    let reasoning = parser.reasoning;
    let (field, answer) = match (&content, parser.call_format) {
        (Some(content), _) if tools.is_forced && !is_json(&content.constraint) => {
            let problem = "cannot go with a 'tool_choice' that forces a call";
            return Err(Error::invalid_field(&content.field, problem));
        }
        (_, Some(format)) if tools.is_forced => {
            let opener = grammar.add_calls(format, tools);
            ("tools", format!("{opener} calls"))
        }
        (Some(content), format) if is_json(&content.constraint) => {
            parser.is_json_or_calls = true;
            grammar.add_rule("content", &content.constraint.expression().unwrap_or_default());
            let mut answer = "content".to_owned();
            if let Some(format) = format {
                answer += &format!(" | {} calls", grammar.add_calls(format, tools));
            }
            (content.field.as_str(), answer)
        }
        // Any other constraint describes the whole answer, unless the template has opened a
        // reasoning block that the constraint does not close.
        (Some(ResponseFormat { constraint, field }), _) => match constraint.expression() {
            Some(expression)
                if reasoning == ReasoningMode::Open && !expression.contains("think>") =>
            {
                (field.as_str(), expression)
            }
            _ => {
                if !may_spell_reasoning_markers(constraint) {
                    parser.reasoning = ReasoningMode::Off;
                }
                return Ok(content);
            }
        },
        (None, Some(format)) if has_strict_tool || tools.is_restricted => {
            ("tools", grammar.add_prose_or_calls(format, tools, reasoning))
        }
        (None, _) => return Ok(None),
    };
    grammar.add_rule("answer", &answer);
    let before_answer = grammar.add_reasoning(reasoning);
    grammar.add_rule("start", &format!("{before_answer} answer"));
    let constraint = Constraint::Grammar(grammar.rules.join("\n"));
    Ok(Some(ResponseFormat { constraint, field: field.to_owned() }))
}

/// Screens each constraint on its own. Once they are parts of one grammar, a fault can no longer be
/// found, or traced to its field.
fn screen_parts(content: Option<&ResponseFormat>, tools: &ToolSet) -> Result<()> {
    if let Some(ResponseFormat { constraint, field }) = content {
        constraint.screen().map_err(|error| unusable_constraint(error, field))?;
    }
    for function in tools.functions.iter().filter(|function| tools.enforces_schema_of(function)) {
        function.arguments_constraint().screen().map_err(|error| {
            let name = Quoted(&function.name);
            error.context(format_args!("tool {name} cannot be used")).with_field("tools")
        })?;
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

/// Returns whether a pattern or a grammar mentions a reasoning marker, or any token by its id.
fn may_spell_reasoning_markers(constraint: &Constraint) -> bool {
    match constraint {
        Constraint::Regex(text) | Constraint::Grammar(text) => {
            text.contains("think>") || text.contains("<[")
        }
        Constraint::Json(_) | Constraint::Choice(_) => false,
    }
}

/// The rules of a Lark grammar that is being written.
struct GrammarBuilder<'a> {
    tokenizer: &'a Tokenizer,
    rules: Vec<String>,
}

impl GrammarBuilder<'_> {
    fn add_rule(&mut self, name: &str, body: &str) {
        self.rules.push(format!("{name}: {body}"));
    }

    /// Returns a reference to `marker` by its id, if it is a special token. No text in a grammar
    /// matches a special token.
    fn special_token(&self, marker: &str) -> Option<String> {
        let token = self.tokenizer.find(marker).filter(|&token| self.tokenizer.is_special(token));
        token.map(|token| format!("<[{token}]>"))
    }

    /// Returns the expression that matches `marker`, as a special token or as text.
    fn marker(&self, marker: &str) -> String {
        self.special_token(marker).unwrap_or_else(|| literal(marker))
    }

    /// Adds a rule that matches the terminal `text`, up to and including the first `marker`.
    fn add_rule_until(&mut self, name: &str, text: &str, marker: &str) {
        match self.special_token(marker) {
            Some(token) => self.add_rule(name, &format!("{text} {token}")),
            None => self.add_rule(&format!("{name}[lazy]"), &format!("{text} {}", literal(marker))),
        }
    }

    /// Adds the rule for the reasoning block, and returns the expression that precedes the answer.
    fn add_reasoning(&mut self, reasoning: ReasoningMode) -> String {
        if reasoning != ReasoningMode::Off {
            self.add_rule_until("thought", "TEXT", THINK_CLOSE);
        }
        match reasoning {
            ReasoningMode::Off => String::new(),
            ReasoningMode::Open => r"thought /\n{1,2}/?".to_owned(),
            ReasoningMode::Optional => {
                format!(r"({} thought /\n{{1,2}}/?)?", self.marker(THINK_OPEN))
            }
        }
    }

    /// Adds the rule `call`, which matches one call of any function, without the markers around it.
    fn add_call(&mut self, format: ToolCallFormat, tools: &ToolSet) {
        for (index, function) in tools.functions.iter().enumerate() {
            let arguments = if tools.enforces_schema_of(function) {
                function.arguments_constraint()
            } else {
                Constraint::any_object()
            };
            self.add_rule(
                &format!("arguments{index}"),
                &arguments.expression().unwrap_or_default(),
            );
            let name = literal(&function.name);
            let head = if format.is_bare() && !tools.is_forced {
                // The model has begun the call in its own way before the grammar can tell it from
                // prose. The head is one terminal, since the lexer would go on with prose past the
                // end of a shorter one.
                let key = r#"/, ?"(parameters|arguments)": ?/"#;
                self.add_rule(&format!("HEAD{index}"), &format!("HEAD {} {key}", literal(&name)));
                format!("HEAD{index}")
            } else {
                literal(&format!(r#"{{"name": {name}, "{}": "#, format.arguments_key()))
            };
            let body = if format == ToolCallFormat::MistralArgs {
                format!("{name} {} arguments{index}", self.marker(ToolCallFormat::MISTRAL_ARGS))
            } else {
                format!(r#"{head} arguments{index} "}}""#)
            };
            self.add_rule(&format!("call{index}"), &body);
        }
        let calls: Vec<_> =
            (0..tools.functions.len()).map(|index| format!("call{index}")).collect();
        self.add_rule("call", &calls.join(" | "));
        self.add_rule("HEAD", r#"/\{\s{0,8}("type": ?"function", ?)?"name": ?/"#);
    }

    /// Adds the rule `calls`, and returns the expression for the opener that precedes that rule.
    fn add_calls(&mut self, format: ToolCallFormat, tools: &ToolSet) -> String {
        self.add_call(format, tools);
        let opener = self.marker(format.opener());
        let repeated = |next_call: &str| {
            if tools.allows_parallel_calls { format!("({next_call})*") } else { String::new() }
        };
        let body = match format {
            ToolCallFormat::Hermes => {
                let closer = self.marker(ToolCallFormat::HERMES_CLOSER);
                let call = format!(r#""\n" call "\n" {closer}"#);
                format!("{call} {}", repeated(&format!(r#""\n" {opener} {call}"#)))
            }
            ToolCallFormat::Mistral => format!(r#"" "? "[" call {} "]""#, repeated(r#"", " call"#)),
            ToolCallFormat::MistralArgs => format!("call {}", repeated(&format!("{opener} call"))),
            // Llama's template refuses an earlier turn that has more than one call.
            ToolCallFormat::Llama | ToolCallFormat::Plain => "call".to_owned(),
        };
        self.add_rule("calls", &body);
        if format.is_bare() {
            self.special_token(format.opener()).map(|token| token + "?").unwrap_or_default()
        } else {
            opener
        }
    }

    /// Adds the rules of an answer in which the model is free until it begins a call. Returns the
    /// expression for that answer.
    fn add_prose_or_calls(
        &mut self,
        format: ToolCallFormat,
        tools: &ToolSet,
        reasoning: ReasoningMode,
    ) -> String {
        let opener = self.add_calls(format, tools);
        // Prose must not begin with anything that the parser would take for reasoning or for a call.
        let mut reserved_starts = Vec::new();
        if reasoning == ReasoningMode::Optional {
            reserved_starts.push(format!(r"/\s*/ {}", literal(THINK_OPEN)));
        }
        if format.is_bare() {
            let brace = r#"/\s*\{\s*("(type|id)"\s*:[^,]*,\s*)*/"#;
            let names: Vec<_> =
                tools.functions.iter().map(|function| literal(&literal(&function.name))).collect();
            reserved_starts.push(format!(r#"{brace} /"name"\s*:\s*/ ({})"#, names.join(" | ")));
            reserved_starts.push(format!(r#"{brace} /"(parameters|arguments)"/"#));
        }
        let exclusions: String =
            reserved_starts.iter().map(|start| format!(" & ~({start} TEXT)")).collect();
        self.add_rule("PROSE", &format!("TEXT{exclusions}"));
        if format.is_bare() {
            return format!("PROSE | {opener} calls");
        }
        self.add_rule_until("preamble", "PROSE", format.opener());
        "PROSE | preamble calls".to_owned()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::{ToolChoice, ToolFunction, ToolMode, testing::language};

    /// Returns the constraint and the parser for a Hermes model that may reason and has one tool.
    fn constrain(
        content: Option<Constraint>,
        mode: ToolMode,
    ) -> Result<(Option<ResponseFormat>, ParserConfig)> {
        let function = ToolFunction { name: "f".into(), parameters: json!({}), is_strict: false };
        let choice = ToolChoice { mode, allowed_names: None, allows_parallel_calls: true };
        let tools = ToolSet::new(vec![function], choice)?;
        let mut parser = ParserConfig {
            call_format: Some(ToolCallFormat::Hermes),
            function_names: vec!["f".into()],
            allows_parallel_calls: true,
            is_json_or_calls: false,
            reasoning: ReasoningMode::Optional,
        };
        let content =
            content.map(|constraint| ResponseFormat { constraint, field: "text.format".into() });
        let whole = constrain_answer(content, &tools, &mut parser, &language().tokenizer)?;
        Ok((whole, parser))
    }

    #[test]
    fn only_a_forced_call_constrains_a_plain_tool() {
        assert!(constrain(None, ToolMode::Auto).unwrap().0.is_none());
        assert_eq!(constrain(None, ToolMode::Required).unwrap().0.unwrap().field, "tools");
    }

    #[test]
    fn a_schema_leaves_room_for_reasoning_and_calls() {
        let (whole, parser) = constrain(Some(Constraint::any_object()), ToolMode::Auto).unwrap();
        let Constraint::Grammar(lark) = whole.unwrap().constraint else { panic!("no grammar") };
        assert!(lark.contains(r#"answer: content | "<tool_call>" calls"#), "{lark}");
        assert!(lark.contains(r#"start: ("<think>" thought"#), "{lark}");
        assert!(parser.is_json_or_calls);
    }

    #[test]
    fn a_pattern_is_the_whole_answer() {
        let pattern = Constraint::Regex("a+".into());
        let (whole, parser) = constrain(Some(pattern.clone()), ToolMode::Auto).unwrap();
        assert_eq!(whole.unwrap().constraint, pattern);
        assert_eq!(parser.reasoning, ReasoningMode::Off);
        let error = constrain(Some(pattern), ToolMode::Required).err().unwrap();
        assert_eq!(error.field(), Some("text.format"));
    }
}
