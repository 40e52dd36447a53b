//! The methods of Python's strings that minijinja lacks, or has in another form.

use minijinja::{Error, Value, value::Tuple};

use super::{
    MAX_PROMPT_BYTES,
    arguments::{Argument, bind},
    python::invalid,
};

/// `None` for a method that is left to minijinja.
pub fn method(text: &str, name: &str, given: &[Value]) -> Result<Option<Value>, Error> {
    let is_all = |test: fn(char) -> bool| !text.is_empty() && text.chars().all(test);
    Ok(Some(match name {
        "strip" | "lstrip" | "rstrip" => {
            let [letters] = bind(given, ["chars"])?;
            let letters = letters.text()?;
            let is_stripped = |it: char| letters.map_or(is_space(it), |all| all.contains(it));
            let text = if name == "rstrip" { text } else { text.trim_start_matches(is_stripped) };
            if name == "lstrip" { text } else { text.trim_end_matches(is_stripped) }.into()
        }
        "removeprefix" | "removesuffix" => {
            let [part] = bind(given, ["affix"])?;
            let part = part.required_text()?;
            let rest = if name == "removeprefix" {
                text.strip_prefix(part)
            } else {
                text.strip_suffix(part)
            };
            rest.unwrap_or(text).into()
        }
        "find" | "rfind" | "index" | "rindex" | "count" | "startswith" | "endswith" => {
            search(text, name, given)?
        }
        "partition" | "rpartition" => {
            let [separator] = bind(given, ["sep"])?;
            let separator = separator.required_text()?;
            let parts = match name {
                "partition" => {
                    text.split_once(separator).map_or([text, "", ""], |(a, b)| [a, separator, b])
                }
                _ => text.rsplit_once(separator).map_or(["", "", text], |(a, b)| [a, separator, b]),
            };
            Tuple::new(parts.map(Value::from).into()).into()
        }
        "split" | "rsplit" => {
            let [separator, limit] = bind(given, ["sep", "maxsplit"])?;
            let parts = split(text, separator.text()?, limit.limit()?, name == "rsplit")?;
            parts.into_iter().map(Value::from).collect()
        }
        "splitlines" => {
            let [keeps_ends] = bind(given, ["keepends"])?;
            lines(text, keeps_ends.is_true()).into_iter().map(Value::from).collect()
        }
        "ljust" | "rjust" | "center" => {
            let [width, fill] = bind(given, ["width", "fillchar"])?;
            pad(text, name, width.width(0)?, fill.text()?.unwrap_or(" "))?.into()
        }
        "zfill" => {
            let [width] = bind(given, ["width"])?;
            let (sign, digits) = text.split_at(text.starts_with(['+', '-']).into());
            let width = width.width(0)?.saturating_sub(sign.len());
            (sign.to_owned() + &pad(digits, "rjust", width, "0")?).into()
        }
        "expandtabs" => expand_tabs(text, bind(given, ["tabsize"])?[0].width(8)?)?.into(),
        "title" => title(text).into(),
        "swapcase" => {
            let swap = |it: char| match it.is_uppercase() {
                true => it.to_lowercase().to_string(),
                false if it.is_lowercase() => it.to_uppercase().to_string(),
                false => it.to_string(),
            };
            String::from_iter(text.chars().map(swap)).into()
        }
        "casefold" => {
            String::from_iter(text.to_uppercase().chars().flat_map(char::to_lowercase)).into()
        }
        "istitle" => (text.contains(char::is_uppercase) && title(text) == text).into(),
        "isspace" => is_all(is_space).into(),
        "isdecimal" | "isdigit" if text.is_ascii() => is_all(|it| it.is_ascii_digit()).into(),
        "isidentifier" => (is_all(is_word) && !text.starts_with(char::is_numeric)).into(),
        _ => return Ok(None),
    }))
}

/// Python also counts the four separators of ASCII.
pub fn is_space(letter: char) -> bool {
    letter.is_whitespace() || ('\x1c'..='\x1f').contains(&letter)
}

pub fn is_word(letter: char) -> bool {
    letter.is_alphanumeric() || letter == '_'
}

pub fn lines(text: &str, keeps_ends: bool) -> Vec<&str> {
    let is_end =
        |it: char| matches!(it, '\n'..='\r' | '\x1c'..='\x1e' | '\u{85}' | '\u{2028}' | '\u{2029}');
    let mut lines = Vec::new();
    let mut rest = text;
    while !rest.is_empty() {
        let end = rest.find(is_end).unwrap_or(rest.len());
        let next = if rest[end..].starts_with("\r\n") {
            end + 2
        } else {
            rest.ceil_char_boundary(end + 1)
        };
        lines.push(&rest[..if keeps_ends { next } else { end }]);
        rest = &rest[next..];
    }
    lines
}

/// `method` is `ljust`, `rjust` or `center`.
pub fn pad(text: &str, method: &str, width: usize, fill: &str) -> Result<String, Error> {
    if fill.chars().count() != 1 {
        return Err(invalid("the fill must be exactly one character".to_owned()));
    }
    let room = width.saturating_sub(text.chars().count());
    let left = match method {
        "ljust" => 0,
        "rjust" => room,
        // The odd character goes to the left if the width is odd.
        _ => room / 2 + (room & width & 1),
    };
    Ok(fill.repeat(left) + text + &fill.repeat(room - left))
}

/// The part of a sequence of `length` items that the arguments `start` and `end` select. `None` if
/// it would begin after its end.
pub fn window(
    length: usize,
    start: &Argument,
    end: &Argument,
) -> Result<Option<(usize, usize)>, Error> {
    let place =
        |at: i64| usize::try_from(at).unwrap_or(length.saturating_sub(at.unsigned_abs() as usize));
    let start = start.integer()?.map_or(0, place);
    let end = end.integer()?.map_or(length, place).min(length);
    Ok((start <= end).then_some((start, end)))
}

/// Python counts characters, and Rust bytes.
fn search(text: &str, method: &str, given: &[Value]) -> Result<Value, Error> {
    let [part, start, end] = bind(given, ["sub", "start", "end"])?;
    let byte = |at: usize| text.char_indices().nth(at).map_or(text.len(), |(byte, _)| byte);
    let window = match given.len() {
        1 => Some((0, text)),
        _ => window(text.chars().count(), &start, &end)?
            .map(|(start, end)| (start, &text[byte(start)..byte(end)])),
    };
    if method.ends_with("with") {
        let parts = match part.0.as_ref().filter(|part| part.as_str().is_none()) {
            Some(parts) => Vec::from_iter(parts.try_iter()?.map(|part| Argument(Some(part)))),
            None => vec![part],
        };
        let parts = parts.iter().map(Argument::required_text).collect::<Result<Vec<_>, _>>()?;
        let has = |text: &str, part: &str| match method {
            "startswith" => text.starts_with(part),
            _ => text.ends_with(part),
        };
        return Ok(window.is_some_and(|(_, text)| parts.iter().any(|part| has(text, part))).into());
    }
    let part = part.required_text()?;
    if method == "count" {
        return Ok(window.map_or(0, |(_, text)| text.matches(part).count()).into());
    }
    let found = window.and_then(|(start, text)| {
        let at = if method.starts_with('r') { text.rfind(part) } else { text.find(part) }?;
        Some(start + text[..at].chars().count())
    });
    match found {
        Some(at) => Ok(at.into()),
        None if method.ends_with("index") => Err(invalid("substring not found".to_owned())),
        None => Ok(Value::from(-1)),
    }
}

fn split<'a>(
    text: &'a str,
    separator: Option<&str>,
    limit: usize,
    from_end: bool,
) -> Result<Vec<&'a str>, Error> {
    let mut parts = Vec::new();
    match separator {
        Some("") => return Err(invalid("the separator is empty".to_owned())),
        Some(separator) if from_end => {
            parts.extend(text.rsplitn(limit.saturating_add(1), separator))
        }
        Some(separator) => parts.extend(text.splitn(limit.saturating_add(1), separator)),
        None => {
            let mut rest = text;
            loop {
                rest = if from_end {
                    rest.trim_end_matches(is_space)
                } else {
                    rest.trim_start_matches(is_space)
                };
                let cut = match from_end {
                    true => rest.rsplit_once(is_space).map(|(others, word)| (word, others)),
                    false => rest.split_once(is_space),
                };
                let Some((word, others)) = cut.filter(|_| parts.len() < limit) else { break };
                parts.push(word);
                rest = others;
            }
            parts.extend(Some(rest).filter(|rest| !rest.is_empty()));
        }
    }
    if from_end {
        parts.reverse();
    }
    Ok(parts)
}

/// A word begins after anything that has no case, so also after an apostrophe or a digit.
fn title(text: &str) -> String {
    let mut titled = String::new();
    let mut is_in_word = false;
    for letter in text.chars() {
        if is_in_word {
            titled.extend(letter.to_lowercase());
        } else {
            let mut capitals = letter.to_uppercase();
            titled.extend(capitals.next());
            titled.extend(capitals.flat_map(char::to_lowercase));
        }
        is_in_word = letter.is_lowercase() || letter.is_uppercase();
    }
    titled
}

fn expand_tabs(text: &str, size: usize) -> Result<String, Error> {
    if size.saturating_mul(text.matches('\t').count()) > MAX_PROMPT_BYTES {
        return Err(invalid(format!(
            "the text would be over the limit of {MAX_PROMPT_BYTES} bytes"
        )));
    }
    let mut expanded = String::new();
    let mut column = 0;
    for letter in text.chars() {
        if letter == '\t' {
            let spaces = size - usize::checked_rem(column, size).unwrap_or(0);
            expanded += &" ".repeat(spaces);
            column += spaces;
        } else {
            expanded.push(letter);
            column = if matches!(letter, '\n' | '\r') { 0 } else { column + 1 };
        }
    }
    Ok(expanded)
}
