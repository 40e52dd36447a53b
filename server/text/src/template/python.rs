//! What templates expect of Python, Jinja and `transformers`, where minijinja differs.

use std::fmt;

use minijinja::{
    Environment, Error, ErrorKind, State, Value,
    value::{ValueKind, from_args},
};

pub fn install(environment: &mut Environment<'_>) {
    environment.set_unknown_method_callback(method);
    environment.add_filter("tojson", super::json::tojson);
    environment.add_function("raise_exception", |message: String| {
        Err::<Value, _>(invalid(message).with_source(Raised))
    });
    environment.add_function("strftime_now", |format: &str| {
        let text = jiff::fmt::strtime::format(format, &jiff::Zoned::now());
        text.map_err(|error| invalid(error.to_string()))
    });
    use ValueKind::{Bool, Iterable, Map, Number, Seq, String as Text, Undefined};
    environment.add_test("iterable", |value: Value| {
        matches!(value.kind(), Undefined | Text | Seq | Map | Iterable)
    });
    environment.add_test("sequence", |value: Value| {
        matches!(value.kind(), Undefined | Text | Seq | Map) || value.len().is_some()
    });
    environment.add_test("number", |value: Value| matches!(value.kind(), Number | Bool));
    for name in ["length", "count"] {
        environment.add_filter(name, |value: Value| match value.len() {
            None if value.is_undefined() => Ok(0),
            None if value.kind() == Iterable => Ok(value.try_iter()?.count()),
            length => length.ok_or_else(|| invalid(format!("{} has no length", value.kind()))),
        });
    }
    environment.add_filter("items", |value: Value| match value.is_undefined() {
        true => Ok(Value::from(Vec::<Value>::new())),
        false => minijinja::filters::items(&value),
    });
}

pub fn is_raised(error: &Error) -> bool {
    std::error::Error::source(error).is_some_and(|source| source.is::<Raised>())
}

pub fn invalid(message: String) -> Error {
    Error::new(ErrorKind::InvalidOperation, message)
}

#[derive(Debug)]
struct Raised;

impl fmt::Display for Raised {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("raised by the template")
    }
}

impl std::error::Error for Raised {}

fn method(state: &mut State, value: &Value, name: &str, args: &[Value]) -> Result<Value, Error> {
    let text_argument = || from_args::<(&str,)>(args).map(|(text,)| text);
    // Python counts characters, and the library bytes.
    let position = |text: &str, at: Option<usize>| at.map(|at| text[..at].chars().count() as i64);
    Ok(match (value.as_str(), name) {
        (Some(text), "removeprefix") => text.strip_prefix(text_argument()?).unwrap_or(text).into(),
        (Some(text), "removesuffix") => text.strip_suffix(text_argument()?).unwrap_or(text).into(),
        (Some(text), "find" | "rfind" | "index" | "rindex") if args.len() == 1 => {
            let part = text_argument()?;
            match position(
                text,
                if name.starts_with('r') { text.rfind(part) } else { text.find(part) },
            ) {
                None if name.ends_with("index") => {
                    return Err(invalid("substring not found".into()));
                }
                found => found.unwrap_or(-1).into(),
            }
        }
        (Some(text), "partition") => {
            let part = text_argument()?;
            let parts = text.split_once(part).map_or([text, "", ""], |(a, b)| [a, part, b]);
            parts.into_iter().map(Value::from).collect()
        }
        (Some(text), "rpartition") => {
            let part = text_argument()?;
            let parts = text.rsplit_once(part).map_or(["", "", text], |(a, b)| [a, part, b]);
            parts.into_iter().map(Value::from).collect()
        }
        (Some(text), "rsplit") => {
            let (separator, limit): (&str, Option<i64>) = from_args(args)?;
            let count = limit.and_then(|limit| usize::try_from(limit).ok()).unwrap_or(text.len());
            let parts: Vec<_> = text.rsplitn(count + 1, separator).collect();
            parts.into_iter().rev().map(Value::from).collect()
        }
        _ => return minijinja_contrib::pycompat::unknown_method_callback(state, value, name, args),
    })
}
