//! Jinja's filters that minijinja lacks, or has in another form.

use minijinja::{
    Environment, Error, State, Value,
    value::{Rest, Tuple, ValueKind, ValueOrKwargs},
};

use super::{
    MAX_PROMPT_BYTES,
    arguments::bind,
    printing::{self, to_text},
    python::invalid,
    strings,
};

type Filter = fn(&Value, &[Value]) -> Result<Value, Error>;

const FILTERS: [(&str, Filter); 13] = [
    ("center", center),
    ("count", length),
    ("d", default),
    ("default", default),
    ("format", format),
    ("indent", indent),
    ("items", items),
    ("length", length),
    ("string", string),
    ("trim", trim),
    ("truncate", truncate),
    ("urlencode", urlencode),
    ("wordcount", wordcount),
];

pub fn install(environment: &mut Environment<'_>) {
    minijinja_contrib::add_to_environment(environment);
    for (name, filter) in FILTERS {
        environment.add_filter(name, move |value: Value, given: Rest<ValueOrKwargs>| {
            filter(&value, &given.into_values())
        });
    }
    environment.add_filter("percent", percent);
    environment.add_filter("join", join);
    environment.add_filter("tojson", super::json::tojson);
    environment.add_filter("upper", |value: Value| to_text(&value).to_uppercase());
    environment.add_filter("lower", |value: Value| to_text(&value).to_lowercase());
    environment.add_filter("forceescape", |state: &mut State, value: Value| escape(state, &value));
}

fn escape(state: &mut State, value: &Value) -> Result<Value, Error> {
    minijinja::filters::escape(state, &to_text(value).into())
}

/// The `%` operator.
fn percent(left: Value, right: Value) -> Result<Value, Error> {
    if let Some(pattern) = left.as_str() {
        return printing::percent(pattern, &right).map(Value::from);
    }
    let by_zero = || invalid("the right side of % is zero".to_owned());
    let is_float = |value: &Value| value.is_number() && !value.is_integer();
    // The remainder has the sign of the divisor.
    if is_float(&left) || is_float(&right) {
        let divisor = Some(f64::try_from(right)?).filter(|it| *it != 0.0).ok_or_else(by_zero)?;
        let rest = f64::try_from(left)? % divisor;
        let rest = if rest * divisor < 0.0 { rest + divisor } else { rest };
        return Ok(rest.copysign(divisor).into());
    }
    let divisor = i128::try_from(right)?;
    let rest = i128::try_from(left)?.checked_rem(divisor).ok_or_else(by_zero)?;
    Ok(if rest.signum() * divisor.signum() < 0 { rest + divisor } else { rest }.into())
}

fn join(state: &mut State, value: Value, given: Rest<ValueOrKwargs>) -> Result<String, Error> {
    let [separator, attribute] = bind(&given.into_values(), ["d", "attribute"])?;
    let separator = separator.0.as_ref().map(to_text).unwrap_or_default();
    let mut text = String::new();
    for (at, mut item) in value.try_iter()?.enumerate() {
        for key in attribute.0.as_ref().map(to_text).iter().flat_map(|path| path.split('.')) {
            item = item.get_item(&key.parse::<i64>().map_or(key.into(), Value::from))?;
        }
        state.consume_fuel(1)?;
        text.extend([if at == 0 { "" } else { &separator }, &to_text(&item)]);
        check_size(&text)?;
    }
    Ok(text)
}

fn check_size(text: &str) -> Result<(), Error> {
    match text.len() {
        ..=MAX_PROMPT_BYTES => Ok(()),
        _ => Err(invalid(format!("a text went over its limit of {MAX_PROMPT_BYTES} bytes"))),
    }
}

fn center(value: &Value, given: &[Value]) -> Result<Value, Error> {
    let [width] = bind(given, ["width"])?;
    strings::pad(&to_text(value), "center", width.width(80)?, " ").map(Value::from)
}

fn default(value: &Value, given: &[Value]) -> Result<Value, Error> {
    let [other, for_false] = bind(given, ["default_value", "boolean"])?;
    let is_replaced = value.is_undefined() || (for_false.is_true() && !value.is_true());
    Ok(if is_replaced { other.0.unwrap_or("".into()) } else { value.clone() })
}

fn format(value: &Value, given: &[Value]) -> Result<Value, Error> {
    let operand = match given {
        [named] if named.is_kwargs() => named.clone(),
        positional => Tuple::new(positional.to_vec()).into(),
    };
    printing::percent(&to_text(value), &operand).map(Value::from)
}

fn indent(value: &Value, given: &[Value]) -> Result<Value, Error> {
    let [width, first, blank] = bind(given, ["width", "first", "blank"])?;
    let indentation = match width.text() {
        Ok(Some(text)) => text.to_owned(),
        _ => " ".repeat(width.width(4)?),
    };
    let mut text = String::new();
    // The added line end keeps the text's own last one.
    for (at, line) in strings::lines(&(to_text(value) + "\n"), false).into_iter().enumerate() {
        let is_indented =
            if at == 0 { first.is_true() } else { blank.is_true() || !line.is_empty() };
        text.extend([
            if at == 0 { "" } else { "\n" },
            if is_indented { &indentation } else { "" },
            line,
        ]);
        check_size(&text)?;
    }
    Ok(text.into())
}

fn items(value: &Value, _: &[Value]) -> Result<Value, Error> {
    match value.is_undefined() {
        true => Ok(Value::from(Vec::<Value>::new())),
        false => minijinja::filters::items(value),
    }
}

fn length(value: &Value, _: &[Value]) -> Result<Value, Error> {
    Ok(Value::from(match value.len() {
        Some(length) => length,
        None if value.is_undefined() => 0,
        None if value.kind() == ValueKind::Iterable => value.try_iter()?.count(),
        None => return Err(invalid(format!("{} has no length", value.kind()))),
    }))
}

fn string(value: &Value, _: &[Value]) -> Result<Value, Error> {
    Ok(if value.as_str().is_some() { value.clone() } else { to_text(value).into() })
}

fn trim(value: &Value, given: &[Value]) -> Result<Value, Error> {
    strings::method(&to_text(value), "strip", given).map(Option::unwrap_or_default)
}

fn truncate(value: &Value, given: &[Value]) -> Result<Value, Error> {
    let [length, cuts_words, end, leeway] = bind(given, ["length", "killwords", "end", "leeway"])?;
    let text = to_text(value);
    let length = length.width(255)?;
    let end = end.text()?.unwrap_or("...");
    let room = length.checked_sub(end.chars().count());
    let room = room.ok_or_else(|| invalid("the length is less than that of the end".to_owned()))?;
    if text.chars().count() <= length + leeway.width(5)? {
        return Ok(text.into());
    }
    let kept = String::from_iter(text.chars().take(room));
    let words = kept.rsplit_once(' ').filter(|_| !cuts_words.is_true()).map(|(words, _)| words);
    Ok((words.unwrap_or(&kept).to_owned() + end).into())
}

fn urlencode(value: &Value, _: &[Value]) -> Result<Value, Error> {
    let quote = |value: &Value, is_query: bool| {
        String::from_iter(to_text(value).bytes().map(|byte| match byte {
            b' ' if is_query => "+".to_owned(),
            b'/' if !is_query => "/".to_owned(),
            _ if byte.is_ascii_alphanumeric() || b"_.-~".contains(&byte) => char::from(byte).into(),
            _ => format!("%{byte:02X}"),
        }))
    };
    let pairs = match value.kind() {
        ValueKind::Map => minijinja::filters::items(value)?,
        ValueKind::Seq | ValueKind::Iterable => value.clone(),
        _ => return Ok(quote(value, false).into()),
    };
    let mut members = Vec::new();
    for pair in pairs.try_iter()? {
        let key = quote(&pair.get_item_by_index(0)?, true);
        members.push(format!("{key}={}", quote(&pair.get_item_by_index(1)?, true)));
    }
    Ok(members.join("&").into())
}

fn wordcount(value: &Value, _: &[Value]) -> Result<Value, Error> {
    let text = to_text(value);
    Ok(text.split(|it| !strings::is_word(it)).filter(|word| !word.is_empty()).count().into())
}
