//! Binds a call's arguments to parameters, by position or by name, as Python does.

use minijinja::{Error, Value, value::Kwargs};

use super::{MAX_PROMPT_BYTES, python::invalid};

/// `None` if it was not given.
pub struct Argument(pub Option<Value>);

pub fn bind<const N: usize>(given: &[Value], names: [&str; N]) -> Result<[Argument; N], Error> {
    let (positional, named) = match given.split_last() {
        Some((last, others)) if last.is_kwargs() => (others, Some(Kwargs::try_from(last.clone())?)),
        _ => (given, None),
    };
    if positional.len() > N {
        return Err(invalid(format!("it takes at most {N} arguments")));
    }
    let mut bound = std::array::from_fn(|at| Argument(positional.get(at).cloned()));
    if let Some(named) = &named {
        for name in named.args() {
            let at = names.iter().position(|own| *own == name);
            let at = at.ok_or_else(|| invalid(format!("it has no argument '{name}'")))?;
            bound[at] = Argument(Some(named.peek::<Value>(name)?));
        }
    }
    Ok(bound)
}

impl Argument {
    /// Python's `None` mostly stands for an argument's default.
    fn given(&self) -> Option<&Value> {
        self.0.as_ref().filter(|value| !value.is_none())
    }

    pub fn is_true(&self) -> bool {
        self.given().is_some_and(Value::is_true)
    }

    pub fn text(&self) -> Result<Option<&str>, Error> {
        let misfit = |value: &Value| invalid(format!("it takes a string, not {}", value.kind()));
        self.given().map(|value| value.as_str().ok_or_else(|| misfit(value))).transpose()
    }

    pub fn required_text(&self) -> Result<&str, Error> {
        self.text()?.ok_or_else(|| invalid("it lacks a string argument".to_owned()))
    }

    pub fn integer(&self) -> Result<Option<i64>, Error> {
        self.given().map(|value| i64::try_from(value.clone())).transpose()
    }

    /// A number of characters, which is 0 if it is negative.
    pub fn width(&self, default: usize) -> Result<usize, Error> {
        match self.integer()?.map_or(default, |width| width.max(0) as usize) {
            width @ ..=MAX_PROMPT_BYTES => Ok(width),
            width => {
                Err(invalid(format!("a width of {width} is over the limit of {MAX_PROMPT_BYTES}")))
            }
        }
    }

    /// The most times to do something. A negative number is no limit.
    pub fn limit(&self) -> Result<usize, Error> {
        Ok(self.integer()?.and_then(|count| count.try_into().ok()).unwrap_or(usize::MAX))
    }
}
