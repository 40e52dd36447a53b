//! Python's generators, and a dict's views and attributes, where a list or an item would differ.

use std::{borrow::Cow, fmt, sync::Arc};

use minijinja::{
    Environment, Error, State, Value, filters as builtin,
    value::{Enumerator, Object, ObjectRepr, Rest, ValueKind, ValueOrKwargs},
};

use super::printing::to_text;

/// After a dot, each of these is the method, even if the dict has such a key.
pub const DICT_METHODS: [&str; 5] = ["items", "keys", "values", "get", "copy"];

type Given = Rest<ValueOrKwargs>;

pub fn install(environment: &mut Environment<'_>) {
    for (name, keeps) in [("select", true), ("reject", false)] {
        environment.add_filter(
            name,
            move |state: &mut State, value: Value, test: Option<String>, given: Given| {
                let filter = if keeps { builtin::select } else { builtin::reject };
                filter(state, value, test.map(Cow::Owned), given).map(generator)
            },
        );
    }
    for (name, keeps) in [("selectattr", true), ("rejectattr", false)] {
        environment.add_filter(
            name,
            move |state: &mut State,
                  value: Value,
                  key: String,
                  test: Option<String>,
                  given: Given| {
                let filter = if keeps { builtin::selectattr } else { builtin::rejectattr };
                filter(state, value, Cow::Owned(key), test.map(Cow::Owned), given).map(generator)
            },
        );
    }
    environment.add_filter("map", |state: &mut State, value: Value, given: Given| {
        builtin::map(state, value, given).map(generator)
    });
    environment.add_filter("attr", |value: Value, name: String| attribute(&value, &name));
}

/// Python's `getattr`, which finds a dict's methods and none of its items.
pub fn attribute(value: &Value, name: &str) -> Result<Value, Error> {
    // minijinja's namespaces and loops are maps too, of types that it does not export.
    let has_attributes = value.as_object().is_some_and(|object| {
        ["::Namespace", "::Loop"].iter().any(|kind| object.type_name().ends_with(*kind))
    });
    if value.kind() != ValueKind::Map || has_attributes {
        return value.get_attr(name);
    }
    Ok(match DICT_METHODS.into_iter().find(|method| *method == name) {
        Some(name) => Value::from_object(Method { dict: value.clone(), name }),
        None => Value::UNDEFINED,
    })
}

/// What `keys`, `values` or `items` gives.
pub fn view(name: &str, members: &Value) -> Result<Value, Error> {
    Ok(Value::from_object(View { name: name.to_owned(), members: members.try_iter()?.collect() }))
}

fn generator(items: Vec<Value>) -> Value {
    Value::from_object(Generator(items))
}

/// It is true even if it is empty.
#[derive(Debug)]
struct Generator(Vec<Value>);

impl Object for Generator {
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

#[derive(Debug)]
struct View {
    name: String,
    members: Vec<Value>,
}

impl Object for View {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Iterable
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        Enumerator::Values(self.members.clone())
    }

    fn render(self: &Arc<Self>, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "dict_{}({})", self.name, to_text(&Value::from(self.members.clone())))
    }
}

#[derive(Debug)]
struct Method {
    dict: Value,
    name: &'static str,
}

impl Object for Method {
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
