//! Constraints on an answer (structured outputs), under vLLM's names.

use despina_tensor::{Error, ErrorCode, Quoted, Result};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{Fields, constraint_limits, json::JsonBudget, mismatch};

/// The limit on a constraint, once it is written as a Lark grammar.
pub const MAX_CONSTRAINT_BYTES: usize = 1 << 20;

/// The keys that `structured_outputs` may have.
const KINDS: [&str; 5] = ["json", "json_object", "regex", "choice", "grammar"];
/// The top-level fields in which older vLLM and llama-server take a constraint, each with its kind.
const TOP_LEVEL_FIELDS: [(&str, &str); 6] = [
    ("guided_json", "json"),
    ("guided_regex", "regex"),
    ("guided_choice", "choice"),
    ("guided_grammar", "grammar"),
    ("json_schema", "json"),
    ("grammar", "grammar"),
];

/// A form that the whole answer must have. It serialises to the value of `structured_outputs`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Constraint {
    /// A JSON schema.
    Json(Value),
    Regex(String),
    /// A list of texts, of which the answer is one.
    Choice(Vec<String>),
    /// A grammar in llguidance's dialect of Lark.
    Grammar(String),
}

/// A constraint as a request has it, before its value is checked.
struct GivenConstraint {
    field: String,
    kind: String,
    value: Value,
}

impl Constraint {
    /// Returns the constraint that any JSON object satisfies.
    pub fn any_object() -> Self {
        Self::Json(json!({"type": "object"}))
    }

    /// Takes a request's constraint from `fields`, and returns it with the path of its field. A
    /// request may have only one.
    pub fn read(fields: &mut Fields) -> Result<Option<(String, Self)>> {
        let mut given = Vec::new();
        for name in ["structured_outputs", "guided_decoding"] {
            for (kind, value) in fields.object(name)?.into_iter().flatten() {
                given.push(GivenConstraint { field: format!("{name}.{kind}"), kind, value });
            }
        }
        for (name, kind) in TOP_LEVEL_FIELDS {
            if let Some(value) = fields.take(name) {
                given.push(GivenConstraint {
                    field: name.to_owned(),
                    kind: kind.to_owned(),
                    value,
                });
            }
        }
        given.retain(|given| !(given.value.is_null() || given.value == false));
        if let Some(unknown) = given.iter().find(|given| !KINDS.contains(&given.kind.as_str())) {
            let problem = format_args!("is not supported; the kinds are {}", KINDS.join(", "));
            return Err(Error::invalid_field(&unknown.field, problem)
                .with_code(ErrorCode::UnsupportedParameter));
        }
        if let [first, second, ..] = &given[..] {
            return Err(Error::invalid_field(
                &second.field,
                format_args!("cannot go with {}; send one", Quoted(&first.field)),
            ));
        }
        let Some(GivenConstraint { field, kind, value }) = given.pop() else { return Ok(None) };
        let text = || value.as_str().map(str::to_owned);
        let (constraint, expected) = match kind.as_str() {
            "json" => (Self::schema(value.clone()), "a JSON schema"),
            "json_object" => ((value == true).then(Self::any_object), "true"),
            "regex" => (text().map(Self::Regex), "a string"),
            "grammar" => (text().map(Self::Grammar), "a string"),
            _ => {
                let choices =
                    serde_json::from_value(fields.unquote(&value).unwrap_or(value.clone()));
                let choices = choices.ok().filter(|choices: &Vec<_>| !choices.is_empty());
                (choices.map(Self::Choice), "an array of one string or more")
            }
        };
        let constraint = constraint.ok_or_else(|| mismatch(&field, expected, &value))?;
        Ok(Some((field, constraint)))
    }

    /// Makes a constraint from a JSON schema, or from a string that holds one. Returns `None` for any
    /// other value.
    pub fn schema(value: Value) -> Option<Self> {
        let schema = match value {
            Value::String(text) => {
                JsonBudget::default().parse("it", &text).ok()?.filter(Value::is_object)
            }
            Value::Bool(true) => Some(json!({})),
            other => Some(other).filter(Value::is_object),
        };
        schema.map(Self::Json)
    }

    /// Refuses a constraint that is known to be unenforceable, without compiling it.
    pub fn screen(&self) -> Result<()> {
        match self {
            Self::Json(schema) => constraint_limits::check_schema(schema),
            Self::Grammar(grammar) => constraint_limits::check_lark(grammar),
            Self::Regex(_) | Self::Choice(_) => Ok(()),
        }
    }

    /// Lets a schema's keywords go unenforced where they are not supported.
    pub fn lenient(mut self) -> Self {
        if let Self::Json(Value::Object(schema)) = &mut self {
            let mut options = whitespace_options();
            options["lenient"] = true.into();
            options["coerce_one_of"] = true.into();
            schema.entry("x-guidance").or_insert(options);
        }
        self
    }

    /// Returns the constraint as the right side of a Lark rule, or `None` if it is a whole grammar.
    pub fn expression(&self) -> Option<String> {
        Some(match self {
            Self::Json(schema) => {
                let mut schema = schema.clone();
                schema.as_object_mut()?.entry("x-guidance").or_insert(whitespace_options());
                format!("%json {schema}")
            }
            Self::Regex(pattern) => {
                format!("/{}/", llguidance::regex_to_lark(unanchored(pattern), "dw"))
            }
            // The choices become one pattern, since llguidance's parser would hold an item for each
            // alternative of a rule.
            Self::Choice(choices) => {
                let patterns: Vec<_> = choices.iter().map(|choice| exact_pattern(choice)).collect();
                format!("/({})/", patterns.join("|"))
            }
            Self::Grammar(_) => return None,
        })
    }

    /// Returns the same constraint as a grammar, which takes far less memory than a parsed schema.
    pub fn to_grammar(&self) -> Result<Self> {
        self.to_lark().map(Self::Grammar)
    }

    /// Writes the constraint as a Lark grammar, and refuses one that is over a limit. The terminals
    /// of a caller's own grammar are screened later, as that grammar is compiled.
    pub(crate) fn to_lark(&self) -> Result<String> {
        if let Self::Json(schema) = self {
            constraint_limits::check_schema(schema)?;
        }
        let lark = match self {
            Self::Grammar(grammar) => grammar.clone(),
            other => format!("start: {}", other.expression().unwrap_or_default()),
        };
        match lark.len() {
            ..=MAX_CONSTRAINT_BYTES => Ok(lark),
            size => Err(Error::invalid(format!(
                "it has {size} bytes, over the limit of {MAX_CONSTRAINT_BYTES}"
            ))),
        }
    }
}

/// Returns llguidance's options that allow only one space after a separator in JSON. A model that
/// may write any whitespace can go on writing it for ever.
fn whitespace_options() -> Value {
    json!({"whitespace_flexible": false, "item_separator": ", ?", "key_separator": ": ?"})
}

/// Returns `text` as a Lark string literal.
pub fn literal(text: &str) -> String {
    Value::from(text).to_string().replace('\u{7f}', r"\u007f")
}

/// Returns a pattern that matches only `text`, escaped to stand between Lark's slashes.
fn exact_pattern(text: &str) -> String {
    let mut pattern = String::with_capacity(text.len());
    for letter in text.chars() {
        match letter {
            _ if letter.is_control() => pattern += &format!(r"\x{{{:x}}}", u32::from(letter)),
            _ if r"\/.+*?()|[]{}^$".contains(letter) => pattern.extend(['\\', letter]),
            _ => pattern.push(letter),
        }
    }
    pattern
}

/// Removes the anchors `^` and `$`, since a pattern must match the whole answer anyway.
fn unanchored(pattern: &str) -> &str {
    let pattern = pattern.strip_prefix('^').unwrap_or(pattern);
    // A `$` after an odd number of backslashes is a literal dollar sign.
    let is_anchor = |before: &&str| {
        let backslashes = before.len() - before.trim_end_matches('\\').len();
        backslashes.is_multiple_of(2)
    };
    match pattern.strip_suffix('$').filter(is_anchor).unwrap_or(pattern) {
        "" => "()",
        pattern => pattern,
    }
}
