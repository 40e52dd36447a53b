//! What an answer must look like, under vLLM's names. It serialises to what it reads.

use crate::mismatch;
use despina_tensor::{Error, ErrorCode, Quoted, Result};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{Fields, json::Budget, screening};

pub const MAX_CONSTRAINT_BYTES: usize = 1 << 20;

const KINDS: [&str; 5] = ["json", "json_object", "regex", "choice", "grammar"];
/// Older names of vLLM's and llama-server's, each with its kind.
const FLAT: [(&str, &str); 6] = [
    ("guided_json", "json"),
    ("guided_regex", "regex"),
    ("guided_choice", "choice"),
    ("guided_grammar", "grammar"),
    ("json_schema", "json"),
    ("grammar", "grammar"),
];

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Constraint {
    /// A JSON schema.
    Json(Value),
    Regex(String),
    Choice(Vec<String>),
    /// In llguidance's form of Lark.
    Grammar(String),
}

impl Constraint {
    pub fn any_object() -> Self {
        Self::Json(json!({"type": "object"}))
    }

    /// Takes the one that a request has, with the name of its field.
    pub fn read(fields: &mut Fields) -> Result<Option<(String, Self)>> {
        let mut given = Vec::new();
        for name in ["structured_outputs", "guided_decoding"] {
            let members = fields.object(name)?.into_iter().flatten();
            given.extend(members.map(|(kind, value)| (format!("{name}.{kind}"), kind, value)));
        }
        for (name, kind) in FLAT {
            given.extend(fields.take(name).map(|value| (name.to_owned(), kind.to_owned(), value)));
        }
        given.retain(|(.., value)| !(value.is_null() || *value == false));
        if let Some((field, ..)) = given.iter().find(|given| !KINDS.contains(&&*given.1)) {
            let problem = format_args!("is not supported; the kinds are {}", KINDS.join(", "));
            return Err(
                Error::invalid_field(field, problem).with_code(ErrorCode::UnsupportedParameter)
            );
        }
        if let [(first, ..), (second, ..), ..] = &given[..] {
            return Err(Error::invalid_field(
                second,
                format_args!("cannot go with {}; send one", Quoted(first)),
            ));
        }
        let Some((field, kind, value)) = given.pop() else { return Ok(None) };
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

    /// From a schema, or the text of one.
    pub fn schema(value: Value) -> Option<Self> {
        match value {
            Value::String(text) => {
                Budget::default().parse("it", &text).ok()?.filter(Value::is_object)
            }
            Value::Bool(true) => Some(json!({})),
            other => Some(other).filter(Value::is_object),
        }
        .map(Self::Json)
    }

    /// Finds, without compiling it, what could not be followed.
    pub fn screen(&self) -> despina_tensor::Result<()> {
        match self {
            Self::Json(schema) => screening::schema(schema),
            Self::Grammar(grammar) => screening::lark(grammar),
            Self::Regex(_) | Self::Choice(_) => Ok(()),
        }
    }

    /// Lets a schema's keywords go unenforced where they are not supported.
    pub fn lenient(mut self) -> Self {
        if let Self::Json(Value::Object(schema)) = &mut self {
            let mut options = spacing();
            (options["lenient"], options["coerce_one_of"]) = (true.into(), true.into());
            schema.entry("x-guidance").or_insert(options);
        }
        self
    }

    /// As the right side of a rule in Lark, unless it is a whole grammar itself.
    pub fn expression(&self) -> Option<String> {
        Some(match self {
            Self::Json(schema) => {
                let mut schema = schema.clone();
                schema.as_object_mut()?.entry("x-guidance").or_insert(spacing());
                format!("%json {schema}")
            }
            Self::Regex(pattern) => {
                format!("/{}/", llguidance::regex_to_lark(unanchored(pattern), "dw"))
            }
            // One pattern, since the parser would hold each alternative of a rule as an item.
            Self::Choice(choices) => {
                format!("/({})/", Vec::from_iter(choices.iter().map(|one| pattern(one))).join("|"))
            }
            Self::Grammar(_) => return None,
        })
    }

    /// The same as a grammar, which takes a small part of the memory of a parsed schema.
    pub fn to_grammar(&self) -> despina_tensor::Result<Self> {
        self.to_lark().map(Self::Grammar)
    }

    /// Refuses what is over a limit. A grammar's own terminals are screened as it is compiled.
    pub(crate) fn to_lark(&self) -> despina_tensor::Result<String> {
        if let Self::Json(schema) = self {
            screening::schema(schema)?;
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

/// A model that may write any whitespace can go on writing it.
fn spacing() -> Value {
    json!({"whitespace_flexible": false, "item_separator": ", ?", "key_separator": ": ?"})
}

/// A text, as Lark writes it.
pub fn literal(text: &str) -> String {
    Value::from(text).to_string().replace('\u{7f}', r"\u007f")
}

/// A pattern that matches only this text, as it stands between Lark's slashes.
fn pattern(text: &str) -> String {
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

/// A pattern must match the whole answer anyway.
fn unanchored(pattern: &str) -> &str {
    let pattern = pattern.strip_prefix('^').unwrap_or(pattern);
    let is_plain = |rest: &&str| (rest.len() - rest.trim_end_matches('\\').len()).is_multiple_of(2);
    match pattern.strip_suffix('$').filter(is_plain).unwrap_or(pattern) {
        "" => "()",
        pattern => pattern,
    }
}
