//! Prints values as Python does, with `str`, `repr` and the `%` operator.

use minijinja::{
    Error, Value,
    formatting::{FormatStyle, format},
    value::ValueKind,
};

use super::{
    errors::{MAX_PROMPT_BYTES, invalid},
    strings::{self, Alignment},
};

/// Values that nest more deeply are left to minijinja, which differs only in its floats.
const MAX_DEPTH: usize = 200;

/// Returns what Python's `str` does.
pub fn python_str(value: &Value) -> String {
    match value.kind() {
        ValueKind::Number | ValueKind::Seq | ValueKind::Map => repr(value, 0),
        _ => value.to_string(),
    }
}

/// Returns what Python's `repr` does, for a value that is inside `depth` others.
fn repr(value: &Value, depth: usize) -> String {
    if depth > MAX_DEPTH {
        return value.to_string();
    }
    let item_repr = |item: Value| repr(&item, depth + 1);
    match value.kind() {
        ValueKind::Undefined => "Undefined".to_owned(),
        // Lower case turns Rust's `NaN` into Python's `nan`.
        ValueKind::Number if !value.is_integer() => {
            f64::try_from(value.clone()).map(float_repr).unwrap_or_default().to_lowercase()
        }
        ValueKind::Seq if value.is_tuple() && value.len() == Some(1) => {
            format!("({},)", join_members(value, item_repr))
        }
        ValueKind::Seq if value.is_tuple() => format!("({})", join_members(value, item_repr)),
        ValueKind::Seq => format!("[{}]", join_members(value, item_repr)),
        ValueKind::Map => {
            let entry_repr = |key: Value| {
                let member = item_repr(value.get_item(&key).unwrap_or_default());
                format!("{}: {member}", item_repr(key))
            };
            format!("{{{}}}", join_members(value, entry_repr))
        }
        ValueKind::String => string_repr(value.as_str().unwrap_or_default()),
        _ => format!("{value:?}"),
    }
}

/// Prints a sequence's items or a map's keys with `print`, and puts commas between them.
fn join_members(container: &Value, print: impl Fn(Value) -> String) -> String {
    let printed: Vec<String> = container.try_iter().into_iter().flatten().map(print).collect();
    printed.join(", ")
}

fn string_repr(text: &str) -> String {
    let quote = if text.contains('\'') && !text.contains('"') { '"' } else { '\'' };
    let mut quoted = String::from(quote);
    for letter in text.chars() {
        match letter {
            _ if letter == quote || letter == '\\' => quoted.extend(['\\', letter]),
            '\n' | '\r' | '\t' => quoted.extend(letter.escape_default()),
            ' '..='~' => quoted.push(letter),
            _ if is_printable(letter) => quoted.push(letter),
            _ => match u32::from(letter) {
                code @ ..=0xff => quoted += &format!("\\x{code:02x}"),
                code @ ..=0xffff => quoted += &format!("\\u{code:04x}"),
                code => quoted += &format!("\\U{code:08x}"),
            },
        }
    }
    quoted.push(quote);
    quoted
}

/// Returns whether Python prints a character as it is. Rust's `escape_debug` agrees, except that it
/// also escapes an accent at the start of a string, so the character is put after a letter.
fn is_printable(letter: char) -> bool {
    format!("a{letter}").escape_debug().nth(1) == Some(letter)
}

/// Prints a float as Python does. Python changes to an exponent where Rust's `Debug` does, but gives
/// the exponent a sign and two digits.
pub fn float_repr(value: f64) -> String {
    let text = format!("{value:?}");
    if let Some((digits, exponent)) = text.split_once('e')
        && let Ok(exponent) = exponent.parse::<i32>()
    {
        return format!("{digits}e{exponent:+03}");
    }
    text
}

/// Returns what Python's `pattern % operand` does. Each directive is `%(key)` or `%`, then any flags,
/// width and precision, and then one letter for the conversion.
pub fn percent_format(pattern: &str, operand: &Value) -> Result<String, Error> {
    let positional: Vec<Value> =
        if operand.is_tuple() { operand.try_iter()?.collect() } else { vec![operand.clone()] };
    let mut positional = positional.into_iter();
    let mut text = String::new();
    let mut rest = pattern;
    while let Some((literal, mut directive)) = rest.split_once('%') {
        text += literal;
        let mut key = None;
        if let Some(after_bracket) = directive.strip_prefix('(')
            && let Some((name, after_key)) = after_bracket.split_once(')')
        {
            key = Some(name);
            directive = after_key;
        }
        let is_conversion = |letter: char| letter.is_ascii_alphabetic() || letter == '%';
        let end =
            directive.find(is_conversion).ok_or_else(|| invalid("the format is incomplete"))?;
        let flags = &directive[..end];
        let conversion = &directive[end..=end];
        rest = &directive[end + 1..];
        if conversion == "%" {
            text.push('%');
            continue;
        }
        let value = match key {
            Some(key) => operand.get_attr(key).ok().filter(|value| !value.is_undefined()),
            None => positional.next(),
        };
        let value = value.ok_or_else(|| invalid("the format lacks an argument"))?;
        text += &convert(value, flags, conversion)?;
    }
    if positional.next().is_some() && operand.kind() != ValueKind::Map {
        return Err(invalid("the format has too many arguments"));
    }
    Ok(text + rest)
}

/// Formats the value of one `%` directive.
fn convert(value: Value, flags: &str, conversion: &str) -> Result<String, Error> {
    let printf = |value| format(FormatStyle::Printf, &format!("%{flags}{conversion}"), &[value]);
    match conversion {
        "s" => cut_and_pad(&python_str(&value), flags),
        "r" => cut_and_pad(&repr(&value, 0), flags),
        // Python drops the fraction of a float here.
        "d" | "i" if value.is_number() && !value.is_integer() => {
            printf(Value::from(f64::try_from(value)? as i128))
        }
        _ => printf(value),
    }
}

/// Applies the precision and the width of `%s`, both of which count characters.
fn cut_and_pad(text: &str, flags: &str) -> Result<String, Error> {
    let (width, precision) = flags.split_once('.').unwrap_or((flags, ""));
    let text: String = text.chars().take(precision.parse().unwrap_or(usize::MAX)).collect();
    let alignment = if width.contains('-') { Alignment::Left } else { Alignment::Right };
    let width = width.trim_start_matches(['-', '+', ' ', '#']).parse().unwrap_or(0);
    strings::pad(&text, alignment, width.min(MAX_PROMPT_BYTES), " ")
}
