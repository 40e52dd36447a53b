//! Values as Python prints them: `str`, `repr` and the `%` operator.

use minijinja::{
    Error, Value,
    formatting::{FormatStyle, format},
    value::ValueKind,
};

use super::python::invalid;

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
        _ => format!("{value:?}"),
    }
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
        let (conversion, value) = match conversion {
            "s" => ("s", to_text(&value).into()),
            "r" => ("s", repr(&value, 0).into()),
            "d" | "i" if value.is_number() && !value.is_integer() => {
                ("d", Value::from(f64::try_from(value)? as i128))
            }
            other => (other, value),
        };
        text += &format(FormatStyle::Printf, &format!("%{flags}{conversion}"), &[value])?;
    }
    if operands.next().is_some() && !matches!(operand.kind(), ValueKind::Map) {
        return Err(invalid("the format has too many arguments".to_owned()));
    }
    Ok(text + rest)
}
