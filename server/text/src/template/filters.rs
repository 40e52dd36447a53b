//! Jinja's filters that minijinja lacks, or has in another form.
//!
//! Each function behaves as the Jinja filter of its name does, and has that filter's parameters and
//! defaults.

use minijinja::{
    Environment, Error, State, Value, context, filters as builtin,
    value::{Kwargs, Rest, Tuple, ValueKind, ValueOrKwargs},
};

use super::{
    arguments::bind,
    errors::{MAX_PROMPT_BYTES, invalid},
    printing::{percent_format, python_str},
    strings::{self, Alignment},
    tojson::tojson,
};

/// A filter that needs only its value and its arguments.
type SimpleFilter = fn(&Value, &[Value]) -> Result<Value, Error>;
/// One of minijinja's filters that compare the items of a sequence.
type ComparingFilter = fn(&State, Value, Kwargs) -> Result<Value, Error>;

const SIMPLE_FILTERS: [(&str, SimpleFilter); 18] = [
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
    for (name, filter) in SIMPLE_FILTERS {
        environment.add_filter(name, move |value: Value, args: Rest<ValueOrKwargs>| {
            filter(&value, &args.into_values())
        });
    }
    environment.add_filter("join", join);
    environment.add_filter("tojson", tojson);
    environment.add_filter("upper", |value: Value| python_str(&value).to_uppercase());
    environment.add_filter("lower", |value: Value| python_str(&value).to_lowercase());
    // `rewrite.rs` turns the operators `%` and `+` into these two filters.
    environment.add_filter("percent", percent);
    environment.add_filter("plus", plus);
    // minijinja's `pprint` lays a value out differently from Python's, so it is refused.
    environment.remove_filter("pprint");
    allow_positional_arguments(environment);
}

/// Wraps the filters whose arguments minijinja takes only by name.
fn allow_positional_arguments(environment: &mut Environment<'_>) {
    environment.add_filter("sort", |state: &State, value: Value, args: Rest<ValueOrKwargs>| {
        builtin::sort(state, value, to_keywords(args, ["reverse", "case_sensitive", "attribute"])?)
    });
    environment.add_filter("dictsort", |value: Value, args: Rest<ValueOrKwargs>| {
        builtin::dictsort(&value, to_keywords(args, ["case_sensitive", "by", "reverse"])?)
    });
    let comparing: [(&str, ComparingFilter); 3] =
        [("unique", builtin::unique), ("min", builtin::min), ("max", builtin::max)];
    for (name, filter) in comparing {
        let wrapper = move |state: &State, value: Value, args: Rest<ValueOrKwargs>| {
            filter(state, value, to_keywords(args, ["case_sensitive", "attribute"])?)
        };
        environment.add_filter(name, wrapper);
    }
}

fn to_keywords<const N: usize>(
    args: Rest<ValueOrKwargs>,
    names: [&str; N],
) -> Result<Kwargs, Error> {
    let bound = names.into_iter().zip(bind(&args.into_values(), names)?);
    Ok(bound.filter_map(|(name, argument)| Some((name, argument.0?))).collect())
}

/// Implements the `+` operator. A string that is added to a safe string is escaped, even though
/// autoescaping is off.
fn plus(state: &State, left: Value, right: Value) -> Result<Value, Error> {
    match (left.as_str(), right.as_str()) {
        (Some(_), Some(_)) if left.is_safe() || right.is_safe() => {
            Ok(Value::from_safe_string(format!("{}{}", escape(&left, &[])?, escape(&right, &[])?)))
        }
        (Some(left), Some(right)) => Ok([left, right].concat().into()),
        // minijinja exports its own addition only as an expression.
        _ => state.env().compile_expression("left + right")?.eval(context! { left, right }),
    }
}

/// Implements the `%` operator, which formats a string or takes a remainder. In Python, a remainder
/// has the sign of the divisor.
fn percent(left: Value, right: Value) -> Result<Value, Error> {
    if let Some(pattern) = left.as_str() {
        return percent_format(pattern, &right).map(Value::from);
    }
    let division_by_zero = || invalid("the right side of % is zero");
    let is_float = |value: &Value| value.is_number() && !value.is_integer();
    if is_float(&left) || is_float(&right) {
        let divisor = f64::try_from(right)?;
        if divisor == 0.0 {
            return Err(division_by_zero());
        }
        let mut remainder = f64::try_from(left)? % divisor;
        if remainder * divisor < 0.0 {
            remainder += divisor;
        }
        return Ok(remainder.copysign(divisor).into());
    }
    let divisor = i128::try_from(right)?;
    let mut remainder = i128::try_from(left)?.checked_rem(divisor).ok_or_else(division_by_zero)?;
    if remainder.signum() * divisor.signum() < 0 {
        remainder += divisor;
    }
    Ok(remainder.into())
}

fn center(value: &Value, args: &[Value]) -> Result<Value, Error> {
    let [width] = bind(args, ["width"])?;
    strings::pad(&python_str(value), Alignment::Center, width.width(80)?, " ").map(Value::from)
}

fn default(value: &Value, args: &[Value]) -> Result<Value, Error> {
    let [fallback, replaces_false] = bind(args, ["default_value", "boolean"])?;
    let is_replaced = value.is_undefined() || (replaces_false.is_true() && !value.is_true());
    Ok(if is_replaced { fallback.0.unwrap_or("".into()) } else { value.clone() })
}

fn escape(value: &Value, args: &[Value]) -> Result<Value, Error> {
    if value.is_safe() { Ok(value.clone()) } else { force_escape(value, args) }
}

fn force_escape(value: &Value, _: &[Value]) -> Result<Value, Error> {
    // The ampersand comes first, since the other entities contain one.
    let entities = [('&', "&amp;"), ('<', "&lt;"), ('>', "&gt;"), ('"', "&#34;"), ('\'', "&#39;")];
    let mut text = python_str(value);
    for (letter, entity) in entities {
        text = text.replace(letter, entity);
    }
    Ok(Value::from_safe_string(text))
}

/// Converts a value to a float, or returns the default if it is not a number.
fn float(value: &Value, args: &[Value]) -> Result<Value, Error> {
    let [default] = bind(args, ["default"])?;
    Ok(match to_float(value) {
        Some(number) => number.into(),
        None => default.0.unwrap_or(0.0.into()),
    })
}

/// Converts a value to an integer, or returns the default if it is not a number. A value such as
/// `"2.5"` is read as a float, and loses its fraction.
fn int(value: &Value, args: &[Value]) -> Result<Value, Error> {
    let [default, base] = bind(args, ["default", "base"])?;
    let base = base.integer()?.filter(|base| (2..=36).contains(base)).unwrap_or(10) as u32;
    let exact = match value.as_str() {
        Some(text) => parse_integer(text, base),
        None => i128::try_from(value.clone()).ok(),
    };
    let through_float =
        || to_float(value).filter(|number| number.is_finite()).map(|number| number as i128);
    Ok(match exact.or_else(through_float) {
        Some(number) => number.into(),
        None => default.0.unwrap_or(0.into()),
    })
}

/// Parses an integer as Python does, which allows underscores and the prefix of the base.
fn parse_integer(text: &str, base: u32) -> Option<i128> {
    let digits = text.trim().replace('_', "").to_lowercase();
    let prefix = match base {
        2 => "0b",
        8 => "0o",
        16 => "0x",
        _ => "",
    };
    i128::from_str_radix(digits.strip_prefix(prefix).unwrap_or(&digits), base).ok()
}

fn to_float(value: &Value) -> Option<f64> {
    match value.kind() {
        ValueKind::String => value.as_str()?.trim().replace('_', "").parse().ok(),
        ValueKind::Bool => Some(u8::from(value.is_true()).into()),
        _ => f64::try_from(value.clone()).ok(),
    }
}

fn format(value: &Value, args: &[Value]) -> Result<Value, Error> {
    let operand = match args {
        [keywords] if keywords.is_kwargs() => keywords.clone(),
        positional => Tuple::new(positional.to_vec()).into(),
    };
    percent_format(&python_str(value), &operand).map(Value::from)
}

fn indent(value: &Value, args: &[Value]) -> Result<Value, Error> {
    let [width, indents_first, indents_blank] = bind(args, ["width", "first", "blank"])?;
    let indentation = match width.text() {
        Ok(Some(text)) => text.to_owned(),
        _ => " ".repeat(width.width(4)?),
    };
    // Splitting drops the last line end, so one is added in order to keep the text's own.
    let source = python_str(value) + "\n";
    let keeps_ends = false;
    let mut text = String::new();
    for (index, line) in strings::split_lines(&source, keeps_ends).into_iter().enumerate() {
        let is_indented = if index == 0 {
            indents_first.is_true()
        } else {
            indents_blank.is_true() || !line.is_empty()
        };
        if index > 0 {
            text.push('\n');
        }
        if is_indented {
            text += &indentation;
        }
        text += line;
        check_size(&text)?;
    }
    Ok(text.into())
}

fn items(value: &Value, _: &[Value]) -> Result<Value, Error> {
    if value.is_undefined() { Ok(Value::from(Vec::<Value>::new())) } else { builtin::items(value) }
}

fn join(state: &mut State, value: Value, args: Rest<ValueOrKwargs>) -> Result<String, Error> {
    let [separator, attribute] = bind(&args.into_values(), ["d", "attribute"])?;
    let separator = separator.0.as_ref().map(python_str).unwrap_or_default();
    let attribute = attribute.0.as_ref().map(python_str);
    let mut text = String::new();
    for (index, mut item) in value.try_iter()?.enumerate() {
        // The attribute is a path such as `function.name`, in which a number is an index.
        if let Some(path) = &attribute {
            for key in path.split('.') {
                item = item.get_item(&key.parse::<i64>().map_or(key.into(), Value::from))?;
            }
        }
        // Each item counts as an instruction, since a lazy sequence can be very long.
        state.consume_fuel(1)?;
        if index > 0 {
            text += &separator;
        }
        text += &python_str(&item);
        check_size(&text)?;
    }
    Ok(text)
}

fn check_size(text: &str) -> Result<(), Error> {
    if text.len() > MAX_PROMPT_BYTES {
        return Err(invalid(format!("a text went over its limit of {MAX_PROMPT_BYTES} bytes")));
    }
    Ok(())
}

fn length(value: &Value, _: &[Value]) -> Result<Value, Error> {
    Ok(Value::from(match value.len() {
        Some(length) => length,
        None if value.is_undefined() => 0,
        None if value.kind() == ValueKind::Iterable => value.try_iter()?.count(),
        None => return Err(invalid(format!("{} has no length", value.kind()))),
    }))
}

/// Prints a value. A string is returned as it is, so that a safe string stays safe.
fn string(value: &Value, _: &[Value]) -> Result<Value, Error> {
    Ok(if value.as_str().is_some() { value.clone() } else { python_str(value).into() })
}

fn trim(value: &Value, args: &[Value]) -> Result<Value, Error> {
    strings::call_method(&python_str(value), "strip", args).map(Option::unwrap_or_default)
}

fn truncate(value: &Value, args: &[Value]) -> Result<Value, Error> {
    let [length, cuts_words, ending, leeway] =
        bind(args, ["length", "killwords", "end", "leeway"])?;
    let text = python_str(value);
    let length = length.width(255)?;
    let ending = ending.text()?.unwrap_or("...");
    let Some(room) = length.checked_sub(ending.chars().count()) else {
        return Err(invalid("the length is less than that of the end"));
    };
    if text.chars().count() <= length + leeway.width(5)? {
        return Ok(text.into());
    }
    let mut kept: String = text.chars().take(room).collect();
    if !cuts_words.is_true()
        && let Some(last_space) = kept.rfind(' ')
    {
        kept.truncate(last_space);
    }
    Ok((kept + ending).into())
}

/// Encodes a dict or a list of pairs as a URL's query, and any other value as its path.
fn urlencode(value: &Value, _: &[Value]) -> Result<Value, Error> {
    let pairs = match value.kind() {
        ValueKind::Map => builtin::items(value)?,
        ValueKind::Seq | ValueKind::Iterable => value.clone(),
        _ => return Ok(percent_encode(value, UrlPart::Path).into()),
    };
    let mut parameters = Vec::new();
    for pair in pairs.try_iter()? {
        let key = percent_encode(&pair.get_item_by_index(0)?, UrlPart::Query);
        let value = percent_encode(&pair.get_item_by_index(1)?, UrlPart::Query);
        parameters.push(format!("{key}={value}"));
    }
    Ok(parameters.join("&").into())
}

#[derive(PartialEq)]
enum UrlPart {
    Path,
    Query,
}

fn percent_encode(value: &Value, part: UrlPart) -> String {
    let mut encoded = String::new();
    for byte in python_str(value).bytes() {
        match byte {
            b' ' if part == UrlPart::Query => encoded.push('+'),
            b'/' if part == UrlPart::Path => encoded.push('/'),
            _ if byte.is_ascii_alphanumeric() || b"_.-~".contains(&byte) => {
                encoded.push(char::from(byte));
            }
            _ => encoded += &format!("%{byte:02X}"),
        }
    }
    encoded
}

fn wordcount(value: &Value, _: &[Value]) -> Result<Value, Error> {
    let text = python_str(value);
    let words = text.split(|letter| !strings::is_word_char(letter));
    Ok(words.filter(|word| !word.is_empty()).count().into())
}
