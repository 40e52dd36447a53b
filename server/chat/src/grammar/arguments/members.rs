//! The objects in a call's arguments: their keys, and the tags or signs around each value.

use std::collections::HashSet;

use despina_tensor::{Error, Quoted, Result};
use despina_text::constraint::literal;
use serde_json::Value;

use super::{ArgumentsGrammar, COMMA, Depth};
use crate::{
    grammar::{
        lark::{ANY, any_of},
        objects::Members,
        strings,
    },
    tools::{
        ArgumentSyntax, Case, JsonType, Literal, Schema, Strings, Tags, ValueTypes, python_string,
    },
};

/// A key that the schema does not list, among the arguments themselves.
const ARGUMENT_KEY: &str = "/[a-zA-Z_][a-zA-Z0-9_.-]{0,63}/";
/// A key that the schema does not list, in an object inside the arguments.
const INNER_KEY: &str = r#"/[^\x00-\x20:,<(){}\[\]'"\\]([^\x00-\x1f:,<(){}\[\]'"\\]{0,62}[^\x00-\x20:,<(){}\[\]'"\\])?/"#;

impl<'a> ArgumentsGrammar<'_, 'a> {
    pub(super) fn constant_object(
        &mut self,
        object: &serde_json::Map<String, Value>,
        depth: Depth,
    ) -> String {
        let mut members = Members::default();
        for (key, value) in object {
            let value = match (self.tags(depth), value) {
                (Some(tags), Value::String(text)) => self.tagged_text(tags, &literal(text)),
                (Some(tags), other) => {
                    let value = self.constant(other);
                    self.with_closing_tag(tags, &value)
                }
                (None, _) => self.constant(value),
            };
            members.required.push(self.member(&self.listed_key(key, depth), &value, depth));
        }
        self.enclose(members, depth)
    }

    pub(super) fn object(&mut self, case: &Case<'a>, depth: Depth) -> Result<String> {
        let required: HashSet<_> = case.required_keys().collect();
        let mut seen = HashSet::new();
        let keys: Vec<_> =
            case.keys().chain(case.required_keys()).filter(|key| seen.insert(*key)).collect();
        let (min, max) = case.bounds("minProperties", "maxProperties");
        let mut members = Members { needs_one: min > 0, ..Members::default() };
        for &key in &keys {
            let value = self.member_value(&case.property(key), depth)?;
            let member =
                value.map(|value| self.member(&self.listed_key(key, depth), &value, depth));
            match member {
                Some(member) if required.contains(key) => members.required.push(member),
                None if required.contains(key) => {
                    return Err(Error::invalid(format!(
                        "no value fits the property {}",
                        Quoted(key)
                    )));
                }
                member => members.optional.extend(member),
            }
        }
        let has_patterns = case.keyword("patternProperties").next().is_some();
        let is_open = case.keyword("properties").next().is_none()
            || case.keyword("additionalProperties").next().is_some()
            || has_patterns;
        if is_open && let Some(value) = self.member_value(&case.other_properties(), depth)? {
            let key = self.other_key(&keys, depth);
            members.other = Some(self.member(&key, &value, depth));
        }
        let may_exceed = |max| members.other.is_some() || keys.len() as u64 > max;
        if self.is_strict && (has_patterns || max.is_some_and(may_exceed)) {
            let cause =
                "patternProperties and maxProperties are not supported in this model's calls";
            return Err(Error::invalid(cause).with_advice("leave them out, or 'strict'"));
        }
        Ok(self.enclose(members, depth))
    }

    /// Returns the tags around an object's keys and values, if it has any.
    fn tags(&self, depth: Depth) -> Option<&'static Tags> {
        match self.syntax {
            ArgumentSyntax::Tagged(tags) if depth == Depth::Arguments => Some(tags),
            _ => None,
        }
    }

    fn enclose(&mut self, members: Members, depth: Depth) -> String {
        let (open, separator, close) = match (self.syntax, depth) {
            (ArgumentSyntax::Tagged(_), Depth::Arguments) => (String::new(), "", String::new()),
            (ArgumentSyntax::Literal(Literal { open, close, .. }), Depth::Arguments) => {
                (format!(r#""{open}""#), COMMA, format!(r#""{close}""#))
            }
            _ => (literal("{"), COMMA, literal("}")),
        };
        let members = members.in_any_order(self.lark, separator);
        self.lark.rule(&format!("{open} {members} {close}"))
    }

    /// Returns the quotes that a key may stand between.
    fn key_quotes(&self, depth: Depth) -> &'static [char] {
        match (depth, self.strings()) {
            (Depth::Arguments, _) | (_, Some(Strings::Delimited(_))) => &[],
            (Depth::Inner, Some(_)) => &['\'', '"'],
            (Depth::Inner, None) => &['"'],
        }
    }

    fn listed_key(&self, key: &str, depth: Depth) -> String {
        match self.key_quotes(depth) {
            [] => literal(key),
            [_] => literal(&literal(key)),
            quotes => any_of(quotes.iter().map(|&quote| literal(&python_string(key, quote)))),
        }
    }

    /// Matches a key that is none of `listed_keys`.
    fn other_key(&mut self, listed_keys: &[&str], depth: Depth) -> String {
        let any_key = if depth == Depth::Arguments { ARGUMENT_KEY } else { INNER_KEY };
        let listed = any_of(listed_keys.iter().copied().chain([""]).map(literal));
        let key = self.lark.terminal(&format!("{any_key} & ~{listed}"));
        let quoted = |quote: &char| format!("{0} {key} {0}", literal(&quote.to_string()));
        match self.key_quotes(depth) {
            [] => key,
            quotes => self.lark.terminal(&any_of(quotes.iter().map(quoted))),
        }
    }

    fn member(&self, key: &str, value: &str, depth: Depth) -> String {
        const LINE: &str = r#""\n"?"#;
        match (self.syntax, depth) {
            (ArgumentSyntax::Tagged(tags), Depth::Arguments) => {
                let [key_open, key_close] =
                    [tags.key_open, tags.key_close].map(|tag| self.lark.marker(tag));
                let value_open =
                    tags.value_open.map(|tag| format!("{LINE} {}", self.lark.marker(tag)));
                let value_open = value_open.unwrap_or_default();
                let padding = literal(tags.padding());
                format!("{key_open} {key} {key_close} {value_open} {padding} {value} {LINE}")
            }
            (ArgumentSyntax::Literal(Literal { assign, .. }), Depth::Arguments) => {
                format!(r#"{key} "{assign}" {value}"#)
            }
            _ => format!("{key} /: ?/ {value}"),
        }
    }

    fn member_value(&mut self, schema: &Schema<'a>, depth: Depth) -> Result<Option<String>> {
        match self.tags(depth) {
            Some(tags) => self.tagged_value(tags, schema),
            None => self.value(schema),
        }
    }

    /// Returns the rule for a value between tags, with its closing tag.
    fn tagged_value(&mut self, tags: &Tags, schema: &Schema<'a>) -> Result<Option<String>> {
        let cases = self.cases(schema)?;
        let other_types: Vec<_> =
            JsonType::ALL.into_iter().filter(|&json_type| json_type != JsonType::String).collect();
        let exclusions = texts_of_other_types(tags, &ValueTypes::of(&cases));
        let mut values = Vec::new();
        for case in &cases {
            for value in self.values(case, &other_types)? {
                values.push(self.with_closing_tag(tags, &value));
            }
            if case.types().contains(&JsonType::String) {
                let texts = match case.constants() {
                    Some(constants) => {
                        any_of(constants.into_iter().filter_map(Value::as_str).map(literal))
                    }
                    None => strings::texts(case, self.is_strict)? + &exclusions,
                };
                values.push(self.tagged_text(tags, &texts));
            }
        }
        Ok((!values.is_empty()).then(|| self.lark.rule(&any_of(values))))
    }

    /// Matches one of `texts` as a string between tags, with its closing tag.
    fn tagged_text(&mut self, tags: &Tags, texts: &str) -> String {
        let texts = self.lark.without(texts, &[tags.value_close]);
        let padded = format!("{texts} {}", literal(tags.padding()));
        self.lark.text_then_marker(&padded, tags.value_close)
    }

    fn with_closing_tag(&self, tags: &Tags, value: &str) -> String {
        format!("{value} {} {}", literal(tags.padding()), self.lark.marker(tags.value_close))
    }
}

/// Returns conditions that keep a string between tags from looking like a value of another of `types`.
/// The parser would take it for that value, and the lexer could not tell where either ends.
fn texts_of_other_types(tags: &Tags, types: &ValueTypes) -> String {
    let after_value = literal(&(tags.padding().to_owned() + tags.value_close)[..1]);
    let word = |pattern: &str| format!("/{pattern}/ ({after_value} {ANY})?");
    let texts = [
        (JsonType::Null, word("null|None")),
        (JsonType::Boolean, word("true|True|false|False")),
        (JsonType::Integer, word("-?(0|[1-9][0-9]*)")),
        (JsonType::Fraction, word(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")),
        (JsonType::Array, format!(r#""[" {ANY}"#)),
        (JsonType::Object, format!(r#""{{" {ANY}"#)),
    ];
    let allowed = texts.into_iter().filter(|(json_type, _)| types.allows(*json_type));
    allowed.map(|(_, text)| format!(" & ~({text})")).collect()
}
