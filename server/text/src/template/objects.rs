//! The Python objects that a template can tell from plain lists: generators, and a dict's views and
//! bound methods.

use std::{borrow::Cow, fmt, sync::Arc};

use minijinja::{
    Environment, Error, State, Value, filters as builtin,
    value::{Enumerator, Object, ObjectRepr, Rest, ValueKind, ValueOrKwargs},
};

use super::printing::python_str;

/// In Jinja, each of these names means the dict's method after a dot, even if the dict has such a
/// key. A JSON schema's `items` is the usual case.
pub const DICT_METHODS: [&str; 5] = ["items", "keys", "values", "get", "copy"];

type RestArguments = Rest<ValueOrKwargs>;

/// Makes the filters that return generators in Jinja do so here, and adds the `attr` filter.
pub fn install(environment: &mut Environment<'_>) {
    for (name, keeps_matches) in [("select", true), ("reject", false)] {
        environment.add_filter(
            name,
            move |state: &mut State, value: Value, test: Option<String>, args: RestArguments| {
                let filter = if keeps_matches { builtin::select } else { builtin::reject };
                filter(state, value, test.map(Cow::Owned), args).map(generator)
            },
        );
    }
    for (name, keeps_matches) in [("selectattr", true), ("rejectattr", false)] {
        environment.add_filter(
            name,
            move |state: &mut State,
                  value: Value,
                  key: String,
                  test: Option<String>,
                  args: RestArguments| {
                let filter = if keeps_matches { builtin::selectattr } else { builtin::rejectattr };
                filter(state, value, Cow::Owned(key), test.map(Cow::Owned), args).map(generator)
            },
        );
    }
    environment.add_filter("map", |state: &mut State, value: Value, args: RestArguments| {
        builtin::map(state, value, args).map(generator)
    });
    environment.add_filter("attr", |value: Value, name: String| getattr(&value, &name));
}

/// Implements Python's `getattr`, which finds a dict's methods and none of its items.
pub fn getattr(value: &Value, name: &str) -> Result<Value, Error> {
    // minijinja's namespaces and loops are maps too, of types that it does not export.
    let has_attributes = value.as_object().is_some_and(|object| {
        ["::Namespace", "::Loop"].iter().any(|kind| object.type_name().ends_with(*kind))
    });
    if value.kind() != ValueKind::Map || has_attributes {
        return value.get_attr(name);
    }
    Ok(match DICT_METHODS.into_iter().find(|method| *method == name) {
        Some(name) => Value::from_object(BoundMethod { dict: value.clone(), name }),
        None => Value::UNDEFINED,
    })
}

/// Returns the view that a dict's method `name` returns, which is `keys`, `values` or `items`.
pub fn dict_view(name: &str, members: &Value) -> Result<Value, Error> {
    Ok(Value::from_object(DictView {
        name: name.to_owned(),
        members: members.try_iter()?.collect(),
    }))
}

fn generator(items: Vec<Value>) -> Value {
    Value::from_object(PythonGenerator(items))
}

/// The result of a filter such as `select`. Unlike a list, a generator is true even if it is empty.
#[derive(Debug)]
struct PythonGenerator(Vec<Value>);

impl Object for PythonGenerator {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Seq
    }

    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        self.0.get(key.as_usize()?).cloned()
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        Enumerator::Seq(self.0.len())
    }

    fn is_true(self: &Arc<Self>) -> bool {
        true
    }
}

/// A view of a dict, which prints as `dict_keys(['a'])` does.
#[derive(Debug)]
struct DictView {
    name: String,
    members: Vec<Value>,
}

impl Object for DictView {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Iterable
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        Enumerator::Values(self.members.clone())
    }

    fn render(self: &Arc<Self>, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "dict_{}({})", self.name, python_str(&Value::from(self.members.clone())))
    }
}

/// A method of a dict that has been named but not yet called.
#[derive(Debug)]
struct BoundMethod {
    dict: Value,
    name: &'static str,
}

impl Object for BoundMethod {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Plain
    }

    fn call(self: &Arc<Self>, state: &mut State<'_, '_>, args: &[Value]) -> Result<Value, Error> {
        self.dict.call_method(state, self.name, args)
    }

    fn render(self: &Arc<Self>, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "<built-in method {} of dict object>", self.name)
    }
}
