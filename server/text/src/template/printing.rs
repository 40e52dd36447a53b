//! Values as Python prints them: `str`, `repr` and the `%` operator.

use minijinja::{
    Error, Value,
    formatting::{FormatStyle, format},
    value::ValueKind,
};

use super::{MAX_PROMPT_BYTES, python::invalid, strings};

/// Deeper values are left to minijinja, which differs only in its floats.
const MAX_DEPTH: usize = 200;

/// Python's `str`.
pub fn to_text(value: &Value) -> String {
    match value.kind() {
        ValueKind::Number | ValueKind::Seq | ValueKind::Map => repr(value, 0),
        _ => value.to_string(),
    }
}

fn repr(value: &Value, depth: usize) -> String {
    let members = |show: &dyn Fn(Value) -> String| {
        Vec::from_iter(value.try_iter().into_iter().flatten().map(show)).join(", ")
    };
    let item = |item: Value| repr(&item, depth + 1);
    match value.kind() {
        _ if depth > MAX_DEPTH => value.to_string(),
        ValueKind::Undefined => "Undefined".to_owned(),
        ValueKind::Number if !value.is_integer() => {
            f64::try_from(value.clone()).map(float).unwrap_or_default().to_lowercase()
        }
        ValueKind::Seq if value.is_tuple() && value.len() == Some(1) => {
            format!("({},)", members(&item))
        }
        ValueKind::Seq if value.is_tuple() => format!("({})", members(&item)),
        ValueKind::Seq => format!("[{}]", members(&item)),
        ValueKind::Map => {
            let pair = |key: Value| {
                let member = item(value.get_item(&key).unwrap_or_default());
                format!("{}: {member}", item(key))
            };
            format!("{{{}}}", members(&pair))
        }
        ValueKind::String => quote(value.as_str().unwrap_or_default()),
        _ => format!("{value:?}"),
    }
}

fn quote(text: &str) -> String {
    let mark = if text.contains('\'') && !text.contains('"') { '"' } else { '\'' };
    // Rust and Python agree on what is printable, but Rust also escapes an accent that comes first.
    let is_printable =
        |letter: char| String::from_iter(['a', letter]).escape_debug().nth(1) == Some(letter);
    let mut quoted = String::from(mark);
    for letter in text.chars() {
        match (letter, u32::from(letter)) {
            _ if letter == mark || letter == '\\' => quoted.extend(['\\', letter]),
            ('\n' | '\r' | '\t', _) => quoted.extend(letter.escape_default()),
            (' '..='~', _) => quoted.push(letter),
            _ if is_printable(letter) => quoted.push(letter),
            (_, code @ ..=0xff) => quoted += &format!("\\x{code:02x}"),
            (_, code @ ..=0xffff) => quoted += &format!("\\u{code:04x}"),
            (_, code) => quoted += &format!("\\U{code:08x}"),
        }
    }
    quoted.push(mark);
    quoted
}

/// `%s`, whose width and precision count characters.
fn fit(text: &str, flags: &str) -> Result<String, Error> {
    let (width, precision) = flags.split_once('.').unwrap_or((flags, ""));
    let text = String::from_iter(text.chars().take(precision.parse().unwrap_or(usize::MAX)));
    let method = if width.contains('-') { "ljust" } else { "rjust" };
    let width = width.trim_start_matches(['-', '+', ' ', '#']).parse().unwrap_or(0);
    strings::pad(&text, method, width.min(MAX_PROMPT_BYTES), " ")
}

/// Python changes to an exponent where Rust's `Debug` does, but gives it a sign and two digits.
pub fn float(value: f64) -> String {
    let text = format!("{value:?}");
    let parts = text.split_once('e');
    match parts.and_then(|(digits, power)| Some((digits, power.parse::<i32>().ok()?))) {
        Some((digits, power)) => format!("{digits}e{power:+03}"),
        None => text,
    }
}

/// `pattern % operand`, for a string on the left.
pub fn percent(pattern: &str, operand: &Value) -> Result<String, Error> {
    let mut operands = match operand.is_tuple() {
        true => Vec::from_iter(operand.try_iter()?).into_iter(),
        false => vec![operand.clone()].into_iter(),
    };
    let mut text = String::new();
    let mut rest = pattern;
    while let Some((before, after)) = rest.split_once('%') {
        text += before;
        let (key, after) = match after.strip_prefix('(').and_then(|it| it.split_once(')')) {
            Some((key, after)) => (Some(key), after),
            None => (None, after),
        };
        let end = after.find(|letter: char| letter.is_ascii_alphabetic() || letter == '%');
        let end = end.ok_or_else(|| invalid("the format is incomplete".to_owned()))?;
        let (flags, conversion) = (&after[..end], &after[end..=end]);
        rest = &after[end + 1..];
        if conversion == "%" {
            text.push('%');
            continue;
        }
        let value = match key {
            Some(key) => operand.get_attr(key).ok().filter(|value| !value.is_undefined()),
            None => operands.next(),
        };
        let value = value.ok_or_else(|| invalid("the format lacks an argument".to_owned()))?;
        let number =
            |value| format(FormatStyle::Printf, &format!("%{flags}{conversion}"), &[value]);
        text += &match conversion {
            "s" => fit(&to_text(&value), flags),
            "r" => fit(&repr(&value, 0), flags),
            "d" | "i" if value.is_number() && !value.is_integer() => {
                number(Value::from(f64::try_from(value)? as i128))
            }
            _ => number(value),
        }?;
    }
    if operands.next().is_some() && !matches!(operand.kind(), ValueKind::Map) {
        return Err(invalid("the format has too many arguments".to_owned()));
    }
    Ok(text + rest)
}
