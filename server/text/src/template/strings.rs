//! The methods of Python's `str` that minijinja lacks, or has in another form.

use std::ops::Range;

use minijinja::{Error, Value, value::Tuple};

use super::{
    arguments::{Argument, bind},
    errors::{MAX_PROMPT_BYTES, invalid},
};

/// Where a text goes within the width that it is padded to.
#[derive(Clone, Copy)]
pub enum Alignment {
    Left,
    Right,
    Center,
}

/// The end of a text from which a method works.
#[derive(Clone, Copy, PartialEq)]
enum Side {
    Start,
    End,
}

/// Calls a method of a string, or returns `None` if the method is left to minijinja.
pub fn call_method(text: &str, name: &str, args: &[Value]) -> Result<Option<Value>, Error> {
    let is_all = |test: fn(char) -> bool| !text.is_empty() && text.chars().all(test);
    let result = match name {
        "strip" => strip(text, args, &[Side::Start, Side::End])?.into(),
        "lstrip" => strip(text, args, &[Side::Start])?.into(),
        "rstrip" => strip(text, args, &[Side::End])?.into(),
        "removeprefix" => {
            let [prefix] = bind(args, ["affix"])?;
            text.strip_prefix(prefix.required_text()?).unwrap_or(text).into()
        }
        "removesuffix" => {
            let [suffix] = bind(args, ["affix"])?;
            text.strip_suffix(suffix.required_text()?).unwrap_or(text).into()
        }
        "startswith" => has_affix(text, args, Side::Start)?.into(),
        "endswith" => has_affix(text, args, Side::End)?.into(),
        "count" => count(text, args)?.into(),
        "find" => find(text, args, Side::Start)?.map_or(Value::from(-1), Value::from),
        "rfind" => find(text, args, Side::End)?.map_or(Value::from(-1), Value::from),
        "index" => index(text, args, Side::Start)?.into(),
        "rindex" => index(text, args, Side::End)?.into(),
        "partition" => partition(text, args, Side::Start)?,
        "rpartition" => partition(text, args, Side::End)?,
        "split" => split(text, args, Side::Start)?,
        "rsplit" => split(text, args, Side::End)?,
        "splitlines" => {
            let [keeps_ends] = bind(args, ["keepends"])?;
            split_lines(text, keeps_ends.is_true()).into_iter().map(Value::from).collect()
        }
        "ljust" => justify(text, args, Alignment::Left)?.into(),
        "rjust" => justify(text, args, Alignment::Right)?.into(),
        "center" => justify(text, args, Alignment::Center)?.into(),
        "zfill" => zero_fill(text, args)?.into(),
        "expandtabs" => expand_tabs(text, args)?.into(),
        "title" => title(text).into(),
        "swapcase" => swap_case(text).into(),
        // Going through upper case turns `ß` into `ss`, as folding does.
        "casefold" => {
            text.to_uppercase().chars().flat_map(char::to_lowercase).collect::<String>().into()
        }
        "istitle" => (text.contains(char::is_uppercase) && title(text) == text).into(),
        "isspace" => is_all(is_space).into(),
        "isdecimal" | "isdigit" if text.is_ascii() => {
            is_all(|letter| letter.is_ascii_digit()).into()
        }
        "isidentifier" => (is_all(is_word_char) && !text.starts_with(char::is_numeric)).into(),
        _ => return Ok(None),
    };
    Ok(Some(result))
}

/// Returns whether Python counts a character as white space. Unlike Rust, Python counts ASCII's four
/// separator characters.
fn is_space(letter: char) -> bool {
    letter.is_whitespace() || ('\x1c'..='\x1f').contains(&letter)
}

/// Returns whether a character can be part of a word or an identifier.
pub fn is_word_char(letter: char) -> bool {
    letter.is_alphanumeric() || letter == '_'
}

fn strip<'a>(mut text: &'a str, args: &[Value], sides: &[Side]) -> Result<&'a str, Error> {
    let [chars] = bind(args, ["chars"])?;
    let chars = chars.text()?;
    let is_stripped = |letter: char| match chars {
        Some(chars) => chars.contains(letter),
        None => is_space(letter),
    };
    for side in sides {
        text = match side {
            Side::Start => text.trim_start_matches(is_stripped),
            Side::End => text.trim_end_matches(is_stripped),
        };
    }
    Ok(text)
}

/// Returns the indices that the arguments `start` and `end` select of `length` items, where a negative
/// index counts from the end. Returns `None` if the range would begin after its end.
pub fn slice_range(
    length: usize,
    start: &Argument,
    end: &Argument,
) -> Result<Option<Range<usize>>, Error> {
    let resolve = |index: i64| {
        usize::try_from(index).unwrap_or(length.saturating_sub(index.unsigned_abs() as usize))
    };
    let start = start.integer()?.map_or(0, resolve);
    let end = end.integer()?.map_or(length, resolve).min(length);
    Ok((start <= end).then_some(start..end))
}

/// The part of a text that a call such as `find(sub, start, end)` searches.
struct Haystack<'a> {
    text: &'a str,
    /// The number of characters before this part.
    offset: usize,
}

/// Binds the arguments `(sub, start, end)`. Returns `sub`, and the part of the text to search unless
/// the range selects none. Python's indices count characters, where Rust's count bytes.
fn bind_search<'a>(
    text: &'a str,
    args: &[Value],
) -> Result<(Argument, Option<Haystack<'a>>), Error> {
    let [needle, start, end] = bind(args, ["sub", "start", "end"])?;
    if args.len() == 1 {
        return Ok((needle, Some(Haystack { text, offset: 0 })));
    }
    let byte_offset = |index| text.char_indices().nth(index).map_or(text.len(), |(byte, _)| byte);
    let haystack = slice_range(text.chars().count(), &start, &end)?.map(|range| Haystack {
        text: &text[byte_offset(range.start)..byte_offset(range.end)],
        offset: range.start,
    });
    Ok((needle, haystack))
}

/// Implements `startswith` and `endswith`, which take one string or a tuple of them.
fn has_affix(text: &str, args: &[Value], side: Side) -> Result<bool, Error> {
    let (needle, haystack) = bind_search(text, args)?;
    let affixes: Vec<Argument> = match &needle.0 {
        Some(several) if several.as_str().is_none() => {
            several.try_iter()?.map(|affix| Argument(Some(affix))).collect()
        }
        _ => vec![needle],
    };
    let affixes: Vec<&str> =
        affixes.iter().map(Argument::required_text).collect::<Result<_, _>>()?;
    let Some(haystack) = haystack else { return Ok(false) };
    Ok(affixes.iter().any(|affix| match side {
        Side::Start => haystack.text.starts_with(affix),
        Side::End => haystack.text.ends_with(affix),
    }))
}

fn count(text: &str, args: &[Value]) -> Result<usize, Error> {
    let (needle, haystack) = bind_search(text, args)?;
    let needle = needle.required_text()?;
    Ok(haystack.map_or(0, |haystack| haystack.text.matches(needle).count()))
}

/// Returns the index, in characters, of the match that is nearest to `side`.
fn find(text: &str, args: &[Value], side: Side) -> Result<Option<usize>, Error> {
    let (needle, haystack) = bind_search(text, args)?;
    let needle = needle.required_text()?;
    let Some(Haystack { text, offset }) = haystack else { return Ok(None) };
    let found = match side {
        Side::Start => text.find(needle),
        Side::End => text.rfind(needle),
    };
    Ok(found.map(|byte| offset + text[..byte].chars().count()))
}

fn index(text: &str, args: &[Value], side: Side) -> Result<usize, Error> {
    find(text, args, side)?.ok_or_else(|| invalid("substring not found"))
}

fn partition(text: &str, args: &[Value], side: Side) -> Result<Value, Error> {
    let [separator] = bind(args, ["sep"])?;
    let separator = separator.required_text()?;
    let around_separator = |(before, after)| [before, separator, after];
    let parts = match side {
        Side::Start => text.split_once(separator).map_or([text, "", ""], around_separator),
        Side::End => text.rsplit_once(separator).map_or(["", "", text], around_separator),
    };
    Ok(Tuple::new(parts.map(Value::from).into()).into())
}

fn split(text: &str, args: &[Value], side: Side) -> Result<Value, Error> {
    let [separator, max_splits] = bind(args, ["sep", "maxsplit"])?;
    let separator = separator.text()?;
    let max_splits = max_splits.limit()?;
    let max_parts = max_splits.saturating_add(1);
    let mut parts: Vec<&str> = match separator {
        Some("") => return Err(invalid("the separator is empty")),
        Some(separator) if side == Side::End => text.rsplitn(max_parts, separator).collect(),
        Some(separator) => text.splitn(max_parts, separator).collect(),
        None => split_at_spaces(text, max_splits, side),
    };
    if side == Side::End {
        parts.reverse();
    }
    Ok(parts.into_iter().map(Value::from).collect())
}

/// Splits a text at each run of white space, and returns the parts from `side` onwards.
fn split_at_spaces(text: &str, max_splits: usize, side: Side) -> Vec<&str> {
    let mut parts = Vec::new();
    let mut rest = text;
    loop {
        let word_and_remainder = match side {
            Side::Start => {
                rest = rest.trim_start_matches(is_space);
                rest.split_once(is_space)
            }
            Side::End => {
                rest = rest.trim_end_matches(is_space);
                rest.rsplit_once(is_space).map(|(remainder, word)| (word, remainder))
            }
        };
        match word_and_remainder {
            Some((word, remainder)) if parts.len() < max_splits => {
                parts.push(word);
                rest = remainder;
            }
            _ => break,
        }
    }
    if !rest.is_empty() {
        parts.push(rest);
    }
    parts
}

/// Implements `splitlines`, which knows more line ends than Rust's `lines` does.
pub fn split_lines(text: &str, keeps_ends: bool) -> Vec<&str> {
    let is_line_end = |letter: char| matches!(letter, '\n'..='\r' | '\x1c'..='\x1e' | '\u{85}' | '\u{2028}' | '\u{2029}');
    let mut lines = Vec::new();
    let mut rest = text;
    while !rest.is_empty() {
        let end = rest.find(is_line_end).unwrap_or(rest.len());
        let next = if rest[end..].starts_with("\r\n") {
            end + 2
        } else {
            rest.ceil_char_boundary(end + 1)
        };
        lines.push(if keeps_ends { &rest[..next] } else { &rest[..end] });
        rest = &rest[next..];
    }
    lines
}

/// Implements `ljust`, `rjust` and `center`.
fn justify(text: &str, args: &[Value], alignment: Alignment) -> Result<String, Error> {
    let [width, fill] = bind(args, ["width", "fillchar"])?;
    pad(text, alignment, width.width(0)?, fill.text()?.unwrap_or(" "))
}

/// Pads a text with `fill` until it has `width` characters.
pub fn pad(text: &str, alignment: Alignment, width: usize, fill: &str) -> Result<String, Error> {
    if fill.chars().count() != 1 {
        return Err(invalid("the fill must be exactly one character"));
    }
    let padding = width.saturating_sub(text.chars().count());
    let left = match alignment {
        Alignment::Left => 0,
        Alignment::Right => padding,
        // An odd character of padding goes to the left if the width is odd too.
        Alignment::Center => padding / 2 + (padding & width & 1),
    };
    Ok(fill.repeat(left) + text + &fill.repeat(padding - left))
}

/// Implements `zfill`, which puts the zeros after any sign.
fn zero_fill(text: &str, args: &[Value]) -> Result<String, Error> {
    let [width] = bind(args, ["width"])?;
    let sign_length = usize::from(text.starts_with(['+', '-']));
    let (sign, digits) = text.split_at(sign_length);
    let width = width.width(0)?.saturating_sub(sign_length);
    Ok(sign.to_owned() + &pad(digits, Alignment::Right, width, "0")?)
}

fn expand_tabs(text: &str, args: &[Value]) -> Result<String, Error> {
    let [tab_size] = bind(args, ["tabsize"])?;
    let tab_size = tab_size.width(8)?;
    if tab_size.saturating_mul(text.matches('\t').count()) > MAX_PROMPT_BYTES {
        return Err(invalid(format!(
            "the text would be over the limit of {MAX_PROMPT_BYTES} bytes"
        )));
    }
    let mut expanded = String::new();
    let mut column: usize = 0;
    for letter in text.chars() {
        if letter == '\t' {
            let spaces = tab_size - column.checked_rem(tab_size).unwrap_or(0);
            expanded += &" ".repeat(spaces);
            column += spaces;
        } else {
            expanded.push(letter);
            column = if matches!(letter, '\n' | '\r') { 0 } else { column + 1 };
        }
    }
    Ok(expanded)
}

/// Implements `title`. A word begins after any character that has no case, so also after an
/// apostrophe or a digit.
fn title(text: &str) -> String {
    let mut titled = String::new();
    let mut is_in_word = false;
    for letter in text.chars() {
        if is_in_word {
            titled.extend(letter.to_lowercase());
        } else {
            // One letter can have several capitals, and `ß` becomes `Ss`.
            let mut capitals = letter.to_uppercase();
            titled.extend(capitals.next());
            titled.extend(capitals.flat_map(char::to_lowercase));
        }
        is_in_word = letter.is_lowercase() || letter.is_uppercase();
    }
    titled
}

fn swap_case(text: &str) -> String {
    let mut swapped = String::new();
    for letter in text.chars() {
        if letter.is_uppercase() {
            swapped.extend(letter.to_lowercase());
        } else if letter.is_lowercase() {
            swapped.extend(letter.to_uppercase());
        } else {
            swapped.push(letter);
        }
    }
    swapped
}
