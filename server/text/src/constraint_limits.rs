//! Refuses the constraints that llguidance would accept, and then follow wrongly or too slowly.

use std::collections::HashMap;

use despina_tensor::{Error, Result};
use serde_json::Value;

/// The most properties in a whole schema.
const MAX_PROPERTIES: usize = 10_000;
/// The most optional properties of one object. Each is an alternative that the parser must hold.
pub(crate) const MAX_OPTIONAL_PROPERTIES: usize = 1000;
/// The most `patternProperties` of one object. The compiler's time grows with the cube of this.
const MAX_PATTERN_PROPERTIES: usize = 100;
/// How deeply terminals may use other terminals. The time for a mask grows steeply with the depth.
const MAX_TERMINAL_DEPTH: usize = 64;
/// The largest integer in `const` or `enum`. llguidance would round a larger one.
const MAX_INTEGER: u64 = 1 << 53;

/// The keywords whose value is an object of schemas.
const SCHEMA_MAP_KEYWORDS: [&str; 4] = ["properties", "patternProperties", "$defs", "definitions"];
/// The keywords whose value is a schema or an array of schemas.
const SCHEMA_KEYWORDS: [&str; 6] =
    ["items", "prefixItems", "additionalProperties", "allOf", "anyOf", "oneOf"];

/// Checks a JSON schema and all the schemas inside it.
pub(crate) fn check_schema(root: &Value) -> Result<()> {
    let mut pending = vec![root];
    let mut total_properties = 0;
    while let Some(schema) = pending.pop() {
        total_properties += member_count(&schema["properties"]);
        if total_properties > MAX_PROPERTIES {
            return Err(Error::invalid(format!(
                "it has over {MAX_PROPERTIES} properties, which is the limit"
            )));
        }
        check_own_keywords(schema)?;
        for keyword in SCHEMA_MAP_KEYWORDS {
            if let Some(schemas) = schema[keyword].as_object() {
                pending.extend(schemas.values());
            }
        }
        for keyword in SCHEMA_KEYWORDS {
            match schema.get(keyword) {
                Some(Value::Array(schemas)) => pending.extend(schemas),
                Some(inner) => pending.push(inner),
                None => {}
            }
        }
    }
    Ok(())
}

/// Checks one schema, without the schemas inside it.
fn check_own_keywords(schema: &Value) -> Result<()> {
    let required = schema["required"].as_array().map_or(0, Vec::len);
    let optional = member_count(&schema["properties"]).saturating_sub(required);
    let patterns = member_count(&schema["patternProperties"]);
    let min_properties = schema["minProperties"].as_u64().unwrap_or(0);
    let problem = if optional > MAX_OPTIONAL_PROPERTIES {
        format!(
            "an object has {optional} optional properties, over the limit of {MAX_OPTIONAL_PROPERTIES}"
        )
    } else if patterns > MAX_PATTERN_PROPERTIES {
        format!(
            "an object has {patterns} patternProperties, over the limit of {MAX_PATTERN_PROPERTIES}"
        )
    } else if min_properties > required.max(1) as u64 {
        // The grammar would count a key that is written twice as two properties.
        "minProperties is supported up to 1, or the number of required properties".to_owned()
    } else if has_huge_integer(&schema["const"]) || has_huge_integer(&schema["enum"]) {
        format!("const and enum take integers up to {MAX_INTEGER}; use a string")
    } else {
        return Ok(());
    };
    Err(Error::invalid(problem))
}

fn member_count(object: &Value) -> usize {
    object.as_object().map_or(0, |members| members.len())
}

fn has_huge_integer(value: &Value) -> bool {
    match value {
        Value::Array(items) => items.iter().any(has_huge_integer),
        Value::Object(members) => members.values().any(has_huge_integer),
        other => {
            let magnitude = other.as_u64().or(other.as_i64().map(i64::unsigned_abs));
            magnitude.is_some_and(|magnitude| magnitude > MAX_INTEGER)
        }
    }
}

/// Checks how deeply the terminals of a Lark grammar nest. Its syntax is left to the compiler.
pub(crate) fn check_lark(grammar: &str) -> Result<()> {
    let mut terminals = words_by_terminal(grammar);
    // Each round removes the terminals that use none of those that are left.
    for _ in 0..MAX_TERMINAL_DEPTH {
        let is_leaf = |words: &[&str]| words.iter().all(|word| !terminals.contains_key(word));
        let leaves: Vec<&str> =
            terminals.iter().filter(|(_, words)| is_leaf(words)).map(|(name, _)| *name).collect();
        if leaves.is_empty() {
            // Either no terminal is left, or those left form a cycle, which the compiler reports.
            return Ok(());
        }
        for name in leaves {
            terminals.remove(name);
        }
    }
    if terminals.is_empty() {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "its terminals are nested over {MAX_TERMINAL_DEPTH} deep; make the outer ones rules"
    )))
}

/// Returns the words in each terminal's definition, any of which may name another terminal. In Lark,
/// a terminal's name has no lower-case letter, and a definition may go on over several lines.
fn words_by_terminal(grammar: &str) -> HashMap<&str, Vec<&str>> {
    let is_name_char = |letter: char| letter.is_ascii_alphanumeric() || "_-".contains(letter);
    let is_separator = |letter: char| !is_name_char(letter);
    let mut terminals: HashMap<&str, Vec<&str>> = HashMap::new();
    let mut current_terminal = None;
    for line in grammar.lines().map(str::trim_start) {
        let mut body = line;
        if line.starts_with(is_name_char)
            && let Some((head, after_colon)) = line.split_once(':')
        {
            let name = head.split(is_separator).next();
            current_terminal = name.filter(|name| !name.contains(char::is_lowercase));
            body = after_colon;
        }
        if let Some(name) = current_terminal {
            let words = body.split(is_separator).filter(|word| *word != name);
            terminals.entry(name).or_default().extend(words);
        }
    }
    terminals
}
