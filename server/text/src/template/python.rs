//! What templates expect of Python, Jinja and `transformers`, where minijinja differs.

use std::fmt;

use minijinja::{
    Environment, Error, ErrorKind, State, Value,
    value::{Rest, ValueKind},
};

use super::{arguments::bind, filters, printing, strings, views};

pub fn install(environment: &mut Environment<'_>) {
    environment.set_unknown_method_callback(method);
    environment.set_formatter(|output, _, value| {
        let outcome = match value.as_str() {
            Some(text) => output.write_str(text),
            None => output.write_str(&printing::to_text(value)),
        };
        outcome.map_err(Error::from)
    });
    filters::install(environment);
    views::install(environment);
    environment
        .add_function("cycler", |items: Rest<Value>| minijinja_contrib::globals::cycler(items.0));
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
    if let Some(text) = value.as_str()
        && let Some(outcome) = strings::method(text, name, args)?
    {
        return Ok(outcome);
    }
    match (value.kind(), name) {
        (_, "getattr") if args.len() == 1 => views::attribute(value, &printing::to_text(&args[0])),
        (ValueKind::Map, "keys" | "values" | "items") => {
            let members =
                minijinja_contrib::pycompat::unknown_method_callback(state, value, name, args)?;
            views::view(name, &members)
        }
        // A template cannot change either, so a copy is the same.
        (ValueKind::Seq | ValueKind::Map, "copy") => Ok(value.clone()),
        (ValueKind::Seq, "index") => {
            let [wanted, start, end] = bind(args, ["value", "start", "stop"])?;
            let window = strings::window(value.len().unwrap_or(0), &start, &end)?;
            let (start, end) = window.unwrap_or_default();
            let mut items = value.try_iter()?.enumerate().take(end).skip(start);
            let found = items.find(|(_, item)| Some(item) == wanted.0.as_ref());
            found
                .map(|(at, _)| at.into())
                .ok_or_else(|| invalid("it is not in the list".to_owned()))
        }
        _ => minijinja_contrib::pycompat::unknown_method_callback(state, value, name, args),
    }
}
