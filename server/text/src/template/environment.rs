//! Sets up minijinja with what templates expect of Python, Jinja and `transformers`.

use minijinja::{
    Environment, Error, State, Value,
    syntax::SyntaxConfig,
    value::{Rest, ValueKind},
};
use minijinja_contrib::pycompat;

use super::{
    arguments::bind,
    errors::{MAX_INSTRUCTIONS, invalid, raised},
    filters, objects, printing, strings,
};

const MAX_RECURSION: usize = 200;

pub fn new() -> Environment<'static> {
    let mut environment = Environment::new();
    // `transformers` turns on both of these options.
    let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build();
    environment.set_syntax(syntax.expect("the delimiters are the usual ones"));
    environment.set_fuel(Some(MAX_INSTRUCTIONS));
    environment.set_recursion_limit(MAX_RECURSION);
    environment.set_unknown_method_callback(call_method);
    // `{{ value }}` prints what Python's `str` does.
    environment.set_formatter(|output, _, value| {
        let written = match value.as_str() {
            Some(text) => output.write_str(text),
            None => output.write_str(&printing::python_str(value)),
        };
        written.map_err(Error::from)
    });
    filters::install(&mut environment);
    objects::install(&mut environment);
    install_functions(&mut environment);
    install_tests(&mut environment);
    environment
}

/// Adds Jinja's `cycler`, and the two functions that `transformers` gives every template.
fn install_functions(environment: &mut Environment<'_>) {
    environment
        .add_function("cycler", |items: Rest<Value>| minijinja_contrib::globals::cycler(items.0));
    environment.add_function("raise_exception", |message: String| Err::<Value, _>(raised(message)));
    environment.add_function("strftime_now", |format: &str| {
        let text = jiff::fmt::strtime::format(format, &jiff::Zoned::now());
        text.map_err(|error| invalid(error.to_string()))
    });
}

/// Replaces the tests (`value is iterable`) that give other answers in Python. There, an undefined
/// value is an empty sequence, and a bool is a number.
fn install_tests(environment: &mut Environment<'_>) {
    use ValueKind::{Bool, Iterable, Map, Number, Seq, String as Text, Undefined};
    environment.add_test("iterable", |value: Value| {
        matches!(value.kind(), Undefined | Text | Seq | Map | Iterable)
    });
    environment.add_test("sequence", |value: Value| {
        matches!(value.kind(), Undefined | Text | Seq | Map) || value.len().is_some()
    });
    environment.add_test("number", |value: Value| matches!(value.kind(), Number | Bool));
}

/// Calls a method of one of Python's built-in types.
fn call_method(
    state: &mut State,
    value: &Value,
    name: &str,
    args: &[Value],
) -> Result<Value, Error> {
    if let Some(text) = value.as_str()
        && let Some(result) = strings::call_method(text, name, args)?
    {
        return Ok(result);
    }
    match (value.kind(), name) {
        // Python has no such method. `rewrite.rs` writes the calls to it.
        (_, "getattr") if args.len() == 1 => {
            objects::getattr(value, &printing::python_str(&args[0]))
        }
        (ValueKind::Map, "keys" | "values" | "items") => {
            let members = pycompat::unknown_method_callback(state, value, name, args)?;
            objects::dict_view(name, &members)
        }
        // A template cannot change a list or a dict, so the original serves as its copy.
        (ValueKind::Seq | ValueKind::Map, "copy") => Ok(value.clone()),
        (ValueKind::Seq, "index") => list_index(value, args),
        _ => pycompat::unknown_method_callback(state, value, name, args),
    }
}

/// Implements Python's `list.index`.
fn list_index(list: &Value, args: &[Value]) -> Result<Value, Error> {
    let [wanted, start, stop] = bind(args, ["value", "start", "stop"])?;
    let range = strings::slice_range(list.len().unwrap_or(0), &start, &stop)?.unwrap_or_default();
    let mut items = list.try_iter()?.enumerate().take(range.end).skip(range.start);
    match items.find(|(_, item)| Some(item) == wanted.0.as_ref()) {
        Some((index, _)) => Ok(index.into()),
        None => Err(invalid("it is not in the list")),
    }
}
