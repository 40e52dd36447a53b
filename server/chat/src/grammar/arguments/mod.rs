//! The grammar of a call's arguments, for the syntaxes that are not JSON.
//!
//! llguidance turns a schema only into JSON, so this file spells out the schema's objects, arrays and
//! strings in the model's own syntax. Numbers, and strings inside JSON, are left to llguidance.

mod members;

use std::collections::HashMap;

use despina_tensor::{Error, Result};
use despina_text::constraint::{MAX_CONSTRAINT_BYTES, literal};
use serde_json::{Value, json};

use super::{
    calls::json_rule,
    lark::{Lark, any_of},
    strings::{self, STRING_KEYWORDS},
};
use crate::tools::{ArgumentSyntax, Case, JsonType, Schema, Strings, python_string};

/// The steps that taking all the schemas of a request apart may take.
const MAX_STEPS: usize = 2_000_000;
const NUMBER_KEYWORDS: [&str; 5] =
    ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"];
/// The separator between the items of a list or a dict.
const COMMA: &str = "/, ?/";
/// Writes the rules for the arguments of one request's tools.
pub struct ArgumentsGrammar<'g, 'a> {
    lark: &'g mut Lark,
    syntax: &'static ArgumentSyntax,
    /// Whether the current tool is refused if any of its schema cannot be enforced.
    is_strict: bool,
    steps_left: usize,
    /// The rule of each schema that has one. A schema that refers to itself finds its rule here.
    value_rules: HashMap<Vec<*const Value>, String>,
    /// The rules that have a name and no body yet. A list, unlike recursion, has room for any depth.
    undefined_rules: Vec<(String, Vec<Case<'a>>)>,
}

/// Whether an object is a call's arguments, or a value inside those.
#[derive(Clone, Copy, PartialEq)]
enum Depth {
    Arguments,
    Inner,
}

impl<'g, 'a> ArgumentsGrammar<'g, 'a> {
    pub fn new(lark: &'g mut Lark, syntax: &'static ArgumentSyntax) -> Self {
        Self {
            lark,
            syntax,
            is_strict: false,
            steps_left: MAX_STEPS,
            value_rules: HashMap::new(),
            undefined_rules: Vec::new(),
        }
    }

    /// Returns the expression for one function's arguments.
    pub fn arguments(&mut self, schema: &'a Value, is_strict: bool) -> Result<String> {
        self.is_strict = is_strict;
        let mut objects = Vec::new();
        for case in self.cases(&Schema::new(schema))? {
            match case.constants() {
                Some(constants) => {
                    let members = constants.into_iter().filter_map(Value::as_object);
                    objects.extend(
                        members.map(|members| self.constant_object(members, Depth::Arguments)),
                    );
                }
                None if case.allows(JsonType::Object) => {
                    objects.push(self.object(&case, Depth::Arguments)?);
                }
                None => {}
            }
        }
        if objects.is_empty() {
            return Err(Error::invalid("its parameters must allow an object"));
        }
        while let Some((name, cases)) = self.undefined_rules.pop() {
            let mut values = Vec::new();
            for case in &cases {
                values.extend(self.values(case, &JsonType::ALL)?);
            }
            self.lark.define(&name, &any_of(values));
        }
        let check = if is_strict { self.keyword_check(schema) } else { String::new() };
        Ok(format!("{check} {}", any_of(objects)))
    }

    /// Returns a rule that matches nothing, and has llguidance compile the schema all the same. A
    /// keyword that cannot be enforced is so refused in the same words as for JSON.
    fn keyword_check(&mut self, schema: &Value) -> String {
        let json = json_rule(self.lark, schema, self.is_strict);
        let name = self.lark.new_rule_name();
        let body = format!(r#""" %if bit_clear(0) | {json} %if bit_set(0)"#);
        self.lark.define(&format!("{name}::_"), &body);
        format!("{name}::0x0")
    }

    fn cases(&mut self, schema: &Schema<'a>) -> Result<Vec<Case<'a>>> {
        self.check_size()?;
        schema.cases(&mut self.steps_left)
    }

    /// Fails once the grammar has outgrown its limit, so that no more work goes into it.
    fn check_size(&self) -> Result<()> {
        if self.lark.byte_size() <= MAX_CONSTRAINT_BYTES {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "the tools' grammar has over {MAX_CONSTRAINT_BYTES} bytes, which is the limit"
        )))
    }

    /// Returns the rule for a value, or `None` if no value satisfies the schema.
    fn value(&mut self, schema: &Schema<'a>) -> Result<Option<String>> {
        let identity = schema.identity();
        if let Some(name) = self.value_rules.get(&identity) {
            return Ok(Some(name.clone()));
        }
        let cases = self.cases(schema)?;
        if cases.is_empty() {
            return Ok(None);
        }
        let name = self.lark.new_rule_name();
        self.value_rules.insert(identity, name.clone());
        self.undefined_rules.push((name.clone(), cases));
        Ok(Some(name))
    }

    /// Returns rules for the values of a case that have one of `types`.
    fn values(&mut self, case: &Case<'a>, types: &[JsonType]) -> Result<Vec<String>> {
        let mut values = Vec::new();
        if let Some(mut constants) = case.constants() {
            constants.retain(|value| types.contains(&JsonType::of(value)));
            let (texts, others): (Vec<_>, Vec<_>) =
                constants.into_iter().partition(|value| value.is_string());
            let texts: Vec<_> = texts.into_iter().filter_map(Value::as_str).collect();
            values.extend((!texts.is_empty()).then(|| self.constant_strings(&texts)));
            values.extend(others.into_iter().map(|value| self.constant(value)));
        } else {
            for &json_type in types.iter().filter(|&&json_type| case.allows(json_type)) {
                values.push(match json_type {
                    JsonType::Null => self.constant(&Value::Null),
                    JsonType::Boolean => {
                        any_of([true, false].map(|flag| self.constant(&flag.into())))
                    }
                    JsonType::Integer if case.allows(JsonType::Fraction) => continue,
                    JsonType::Integer => self.json_leaf(case, "integer", &NUMBER_KEYWORDS),
                    JsonType::Fraction => self.json_leaf(case, "number", &NUMBER_KEYWORDS),
                    JsonType::String => self.string(case)?,
                    JsonType::Array => self.array(case)?,
                    JsonType::Object => self.object(case, Depth::Inner)?,
                });
            }
        }
        self.check_size()?;
        Ok(values.iter().map(|value| self.lark.rule(value)).collect())
    }

    /// Returns llguidance's rule for a number or a string with the case's `keywords`.
    fn json_leaf(&mut self, case: &Case<'a>, type_name: &str, keywords: &[&str]) -> String {
        let mut conditions = vec![json!({"type": type_name})];
        for &keyword in keywords {
            conditions.extend(case.keyword(keyword).map(|value| json!({keyword: value})));
        }
        json_rule(self.lark, &json!({"allOf": conditions}), self.is_strict)
    }

    /// Returns how strings are written, or `None` if they are JSON's.
    fn strings(&self) -> Option<Strings> {
        match self.syntax {
            ArgumentSyntax::Literal(literal) => Some(literal.strings),
            _ => None,
        }
    }

    fn string(&mut self, case: &Case<'a>) -> Result<String> {
        Ok(match self.strings() {
            None => self.json_leaf(case, "string", &STRING_KEYWORDS),
            Some(Strings::Delimited(marker)) => {
                self.delimited(&strings::texts(case, self.is_strict)?, marker)
            }
            Some(Strings::Python | Strings::PythonUnescaped) => {
                let texts = strings::allowed_texts(case, self.is_strict)?;
                let quoted = ['\'', '"']
                    .map(|quote| strings::python_literals(case, texts.as_deref(), quote));
                self.lark.terminal(&any_of(quoted))
            }
        })
    }

    fn delimited(&mut self, texts: &str, marker: &str) -> String {
        format!("{} {}", self.lark.marker(marker), self.lark.until(texts, marker))
    }

    /// Matches any of several strings, with one terminal.
    fn constant_strings(&mut self, texts: &[&str]) -> String {
        let texts = texts.iter().copied();
        match self.strings() {
            None => self.lark.terminal(&any_of(texts.map(|text| literal(&literal(text))))),
            Some(Strings::Delimited(marker)) => self.delimited(&any_of(texts.map(literal)), marker),
            Some(Strings::Python | Strings::PythonUnescaped) => {
                let quoted = |text| ['\'', '"'].map(|quote| literal(&python_string(text, quote)));
                self.lark.terminal(&any_of(texts.flat_map(quoted)))
            }
        }
    }

    fn constant(&mut self, value: &Value) -> String {
        match value {
            // Templates print these as JSON or as Python does, and the parser takes either.
            Value::Null => r#"("null" | "None")"#.to_owned(),
            Value::Bool(true) => r#"("true" | "True")"#.to_owned(),
            Value::Bool(false) => r#"("false" | "False")"#.to_owned(),
            Value::Number(number) => literal(&number.to_string()),
            Value::String(text) => self.constant_strings(&[text]),
            Value::Array(items) => {
                let items: Vec<_> = items.iter().map(|item| self.constant(item)).collect();
                format!(r#""[" {} "]""#, items.join(&format!(" {COMMA} ")))
            }
            Value::Object(members) => self.constant_object(members, Depth::Inner),
        }
    }

    fn array(&mut self, case: &Case<'a>) -> Result<String> {
        let (min, max) = case.bounds("minItems", "maxItems");
        let max = max.unwrap_or(u64::MAX);
        let mut items = Vec::new();
        // The first item has no comma before it, so it counts as a part of the prefix.
        let prefix_length = case.prefix_length().max(1);
        while items.len() <= prefix_length && (items.len() as u64) < max {
            let Some(item) = self.value(&case.item(items.len()))? else { break };
            items.push(if items.is_empty() { item } else { format!("{COMMA} {item}") });
        }
        let repeated = items.split_off(items.len().min(prefix_length)).pop();
        if min > max || (repeated.is_none() && min > items.len() as u64) {
            return Err(Error::invalid("an array has a minItems that it cannot reach"));
        }
        let mut rest = repeated.map_or(String::new(), |item| {
            let [min, max] = [min, max].map(|count| count.saturating_sub(prefix_length as u64));
            let max = if max < i32::MAX as u64 { max.to_string() } else { String::new() };
            format!("({item}){{{min},{max}}}")
        });
        for (index, item) in items.iter().enumerate().rev() {
            rest = self.lark.rule(&format!("{item} {rest}"));
            rest += if (index as u64) < min { "" } else { "?" };
        }
        Ok(format!(r#""[" {rest} "]""#))
    }
}
