//! Refuses the constraints that llguidance would take, and then follow wrongly or too slowly.

use std::collections::HashMap;

use despina_tensor::{Error, Result};
use serde_json::Value;

const MAX_PROPERTIES: usize = 10_000;
/// Of one object. Each is a way to go on that the parser must hold.
pub(crate) const MAX_OPTIONAL_PROPERTIES: usize = 1000;
/// Of one object. The compiler's time grows with the cube of this.
const MAX_PATTERN_PROPERTIES: usize = 100;
/// A token's mask takes time that grows steeply with this.
const MAX_TERMINAL_DEPTH: usize = 64;
/// A larger integer would be rounded.
const MAX_INTEGER: u64 = 1 << 53;

const MAPS_OF_SCHEMAS: [&str; 4] = ["properties", "patternProperties", "$defs", "definitions"];
const SCHEMAS: [&str; 6] =
    ["items", "prefixItems", "additionalProperties", "allOf", "anyOf", "oneOf"];

pub(crate) fn schema(root: &Value) -> Result<()> {
    let (mut unseen, mut properties) = (vec![root], 0);
    while let Some(schema) = unseen.pop() {
        let own = schema["properties"].as_object().map_or(0, |all| all.len());
        let required = schema["required"].as_array().map_or(0, Vec::len);
        let patterns = schema["patternProperties"].as_object().map_or(0, |all| all.len());
        properties += own;
        let problem = if properties > MAX_PROPERTIES {
            format!("it has over {MAX_PROPERTIES} properties, which is the limit")
        } else if own > required + MAX_OPTIONAL_PROPERTIES {
            format!(
                "an object has {} optional properties, over the limit of {MAX_OPTIONAL_PROPERTIES}",
                own - required
            )
        } else if patterns > MAX_PATTERN_PROPERTIES {
            format!(
                "an object has {patterns} patternProperties, over the limit of {MAX_PATTERN_PROPERTIES}"
            )
        } else if schema["minProperties"].as_u64() > Some(required.max(1) as u64) {
            // A key that is written twice would count twice.
            "minProperties is supported up to 1, or the number of required properties".to_owned()
        } else if is_inexact(&schema["const"]) || is_inexact(&schema["enum"]) {
            format!("const and enum take integers up to {MAX_INTEGER}; use a string")
        } else {
            let maps = MAPS_OF_SCHEMAS.iter().filter_map(|&key| schema[key].as_object());
            unseen.extend(maps.flat_map(|map| map.values()));
            for inner in SCHEMAS.iter().filter_map(|&key| schema.get(key)) {
                unseen.extend(inner.as_array().map_or(std::slice::from_ref(inner), Vec::as_slice));
            }
            continue;
        };
        return Err(Error::invalid(problem));
    }
    Ok(())
}

fn is_inexact(value: &Value) -> bool {
    match value {
        Value::Array(items) => items.iter().any(is_inexact),
        Value::Object(members) => members.values().any(is_inexact),
        other => other.as_u64().or(other.as_i64().map(i64::unsigned_abs)) > Some(MAX_INTEGER),
    }
}

/// Looks only for names, so it leaves syntax to the compiler.
pub(crate) fn lark(grammar: &str) -> Result<()> {
    let is_letter = |letter: char| letter.is_ascii_alphanumeric() || "_-".contains(letter);
    let (mut uses, mut current) = (HashMap::<&str, Vec<&str>>::new(), None);
    for line in grammar.lines().map(str::trim_start) {
        let (head, body) = line.split_once(':').filter(|_| line.starts_with(is_letter)).unzip();
        if let Some(name) = head.and_then(|head| head.split(|letter| !is_letter(letter)).next()) {
            current = Some(name).filter(|name| !name.contains(char::is_lowercase));
        }
        if let Some(name) = current {
            let words = body.unwrap_or(line).split(|letter| !is_letter(letter));
            uses.entry(name).or_default().extend(words.filter(|word| *word != name));
        }
    }
    // Each round takes away those that use no other that is left.
    for _ in 0..MAX_TERMINAL_DEPTH {
        let is_leaf = |used: &[&str]| used.iter().all(|word| !uses.contains_key(word));
        let leaves = Vec::from_iter(uses.iter().filter(|it| is_leaf(it.1)).map(|it| *it.0));
        if leaves.is_empty() {
            return Ok(());
        }
        leaves.iter().for_each(|name| _ = uses.remove(name));
    }
    match uses.is_empty() {
        true => Ok(()),
        false => Err(Error::invalid(format!(
            "its terminals are nested over {MAX_TERMINAL_DEPTH} deep; make the outer ones rules"
        ))),
    }
}
