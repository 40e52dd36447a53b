//! Jinja's filters that minijinja lacks, or has in another form.

use minijinja::{
    Environment, Error, State, Value, context, filters as builtin,
    value::{Kwargs, Rest, Tuple, ValueKind, ValueOrKwargs},
};

use super::{
    MAX_PROMPT_BYTES,
    arguments::bind,
    printing::{self, to_text},
    python::invalid,
    strings,
};

type Filter = fn(&Value, &[Value]) -> Result<Value, Error>;

const FILTERS: [(&str, Filter); 18] = [
    ("center", center),
    ("count", length),
    ("d", default),
    ("default", default),
    ("e", escape),
    ("escape", escape),
    ("float", float),
    ("forceescape", force_escape),
    ("format", format),
    ("indent", indent),
    ("int", int),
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
    environment.add_filter("plus", plus);
    // Its layout is not Python's, so it is refused.
    environment.remove_filter("pprint");
    // minijinja takes the arguments of these only by name.
    environment.add_filter("sort", |state: &State, value: Value, given: Rest<ValueOrKwargs>| {
        builtin::sort(state, value, named(given, ["reverse", "case_sensitive", "attribute"])?)
    });
    environment.add_filter("dictsort", |value: Value, given: Rest<ValueOrKwargs>| {
        builtin::dictsort(&value, named(given, ["case_sensitive", "by", "reverse"])?)
    });
    type Comparing = fn(&State, Value, Kwargs) -> Result<Value, Error>;
    let comparing: [(&str, Comparing); 3] =
        [("unique", builtin::unique), ("min", builtin::min), ("max", builtin::max)];
    for (name, filter) in comparing {
        environment.add_filter(
            name,
            move |state: &State, value: Value, given: Rest<ValueOrKwargs>| {
                filter(state, value, named(given, ["case_sensitive", "attribute"])?)
            },
        );
    }
}

fn named<const N: usize>(given: Rest<ValueOrKwargs>, names: [&str; N]) -> Result<Kwargs, Error> {
    let bound = names.into_iter().zip(bind(&given.into_values(), names)?);
    Ok(bound.filter_map(|(name, argument)| Some((name, argument.0?))).collect())
}

fn escape(value: &Value, given: &[Value]) -> Result<Value, Error> {
    if value.is_safe() { Ok(value.clone()) } else { force_escape(value, given) }
}

fn force_escape(value: &Value, _: &[Value]) -> Result<Value, Error> {
    let entities = [('&', "&amp;"), ('<', "&lt;"), ('>', "&gt;"), ('"', "&#34;"), ('\'', "&#39;")];
    let replace = |text: String, (letter, entity): (char, &str)| text.replace(letter, entity);
    Ok(Value::from_safe_string(entities.into_iter().fold(to_text(value), replace)))
}

/// The `+` operator. A string that is added to a safe one is escaped, though autoescaping is off.
fn plus(state: &State, left: Value, right: Value) -> Result<Value, Error> {
    match (left.as_str(), right.as_str()) {
        (Some(_), Some(_)) if left.is_safe() || right.is_safe() => {
            Ok(Value::from_safe_string(format!("{}{}", escape(&left, &[])?, escape(&right, &[])?)))
        }
        (Some(left), Some(right)) => Ok([left, right].concat().into()),
        _ => state.env().compile_expression("left + right")?.eval(context! { left, right }),
    }
}

/// A string that is no number gives the default.
fn float(value: &Value, given: &[Value]) -> Result<Value, Error> {
    let [default] = bind(given, ["default"])?;
    Ok(to_number(value).map_or(default.0.unwrap_or(0.0.into()), Value::from))
}

fn int(value: &Value, given: &[Value]) -> Result<Value, Error> {
    let [default, base] = bind(given, ["default", "base"])?;
    let base = base.integer()?.filter(|base| (2..=36).contains(base)).unwrap_or(10) as u32;
    let exact = match value.as_str() {
        Some(text) => {
            let digits = text.trim().replace('_', "").to_lowercase();
            let prefix = [(2, "0b"), (8, "0o"), (16, "0x")].into_iter().find(|it| it.0 == base);
            let bare = prefix.and_then(|(_, prefix)| digits.strip_prefix(prefix));
            i128::from_str_radix(bare.unwrap_or(&digits), base).ok()
        }
        None => i128::try_from(value.clone()).ok(),
    };
    let cut = || to_number(value).filter(|number| number.is_finite()).map(|number| number as i128);
    Ok(exact.or_else(cut).map_or(default.0.unwrap_or(0.into()), Value::from))
}

fn to_number(value: &Value) -> Option<f64> {
    match value.kind() {
        ValueKind::String => value.as_str()?.trim().replace('_', "").parse().ok(),
        ValueKind::Bool => Some(u8::from(value.is_true()).into()),
        _ => f64::try_from(value.clone()).ok(),
    }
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
        false => builtin::items(value),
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
        ValueKind::Map => builtin::items(value)?,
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
