//! Binds a call's arguments to parameters, by position or by name, as Python does.

use minijinja::{Error, Value, value::Kwargs};

use super::errors::{MAX_PROMPT_BYTES, invalid};

/// The value of one parameter, or `None` if the call gave none.
pub struct Argument(pub Option<Value>);

/// Returns the argument for each of the parameters in `names`.
pub fn bind<const N: usize>(args: &[Value], names: [&str; N]) -> Result<[Argument; N], Error> {
    // minijinja passes all the keyword arguments as one last value.
    let (positional, keywords) = match args.split_last() {
        Some((last, others)) if last.is_kwargs() => (others, Some(Kwargs::try_from(last.clone())?)),
        _ => (args, None),
    };
    if positional.len() > N {
        return Err(invalid(format!("it takes at most {N} arguments")));
    }
    let mut bound = std::array::from_fn(|index| Argument(positional.get(index).cloned()));
    if let Some(keywords) = &keywords {
        for keyword in keywords.args() {
            let Some(index) = names.iter().position(|name| *name == keyword) else {
                return Err(invalid(format!("it has no argument '{keyword}'")));
            };
            bound[index] = Argument(Some(keywords.peek::<Value>(keyword)?));
        }
    }
    Ok(bound)
}

impl Argument {
    /// Returns the value unless it is Python's `None`, which mostly stands for the default.
    pub fn given(&self) -> Option<&Value> {
        self.0.as_ref().filter(|value| !value.is_none())
    }

    pub fn is_true(&self) -> bool {
        self.given().is_some_and(Value::is_true)
    }

    pub fn text(&self) -> Result<Option<&str>, Error> {
        let Some(value) = self.given() else { return Ok(None) };
        match value.as_str() {
            Some(text) => Ok(Some(text)),
            None => Err(invalid(format!("it takes a string, not {}", value.kind()))),
        }
    }

    pub fn required_text(&self) -> Result<&str, Error> {
        self.text()?.ok_or_else(|| invalid("it lacks a string argument"))
    }

    pub fn integer(&self) -> Result<Option<i64>, Error> {
        self.given().map(|value| i64::try_from(value.clone())).transpose()
    }

    /// Reads a number of characters. A negative number counts as 0.
    pub fn width(&self, default: usize) -> Result<usize, Error> {
        let width = self.integer()?.map_or(default, |width| width.max(0) as usize);
        if width > MAX_PROMPT_BYTES {
            return Err(invalid(format!(
                "a width of {width} is over the limit of {MAX_PROMPT_BYTES}"
            )));
        }
        Ok(width)
    }

    /// Reads the most times to do something, such as `maxsplit`. A negative number means no limit.
    pub fn limit(&self) -> Result<usize, Error> {
        Ok(self.integer()?.and_then(|count| count.try_into().ok()).unwrap_or(usize::MAX))
    }
}
