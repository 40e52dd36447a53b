//! The texts that a schema allows a string to be, for syntaxes whose strings are not JSON's.

use despina_tensor::{Error, Quoted, Result};
use despina_text::{Constraint, constraint::literal};
use serde_json::Value;

use super::lark::TEXT;
use crate::tools::Case;

/// The keywords that constrain a string.
pub const STRING_KEYWORDS: [&str; 4] = ["minLength", "maxLength", "pattern", "format"];

const DATE: &str = concat!(
    "[0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)",
    "|([0-9]{2}(0[48]|[2468][048]|[13579][26])|2000)-02-29",
);
const TIME: &str =
    r"([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]{1,9})?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])";
const HOST_LABEL: &str = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,48}[a-zA-Z0-9])?";
const OCTET: &str = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])";
const HEX: &str = "[0-9a-fA-F]";

/// Returns a terminal expression for the texts that a case allows, or `None` if it allows any text.
/// Unless `is_strict`, what cannot be enforced is ignored.
pub fn allowed_texts(case: &Case<'_>, is_strict: bool) -> Result<Option<String>> {
    let mut patterns = Vec::new();
    match case.bounds("minLength", "maxLength") {
        (0, None) => {}
        (min, None) => patterns.push(format!("(?s:.{{{min},}})")),
        (min, Some(max)) => patterns.push(format!("(?s:.{{{min},{max}}})")),
    }
    for name in case.keyword("format").filter_map(Value::as_str) {
        match format_pattern(name) {
            Some(pattern) => patterns.push(pattern),
            None if is_strict => {
                return Err(Error::invalid(format!(
                    "the format {} is not supported",
                    Quoted(name)
                )));
            }
            None => {}
        }
    }
    let looks_around =
        |pattern: &str| ["(?=", "(?!", "(?<=", "(?<!"].iter().any(|sign| pattern.contains(sign));
    let given = case.keyword("pattern").filter_map(Value::as_str);
    patterns.extend(given.filter(|pattern| is_strict || !looks_around(pattern)).map(as_full_match));
    let expressions =
        patterns.into_iter().filter_map(|pattern| Constraint::Regex(pattern).expression());
    Ok(expressions.reduce(|all, next| format!("{all} & {next}")))
}

/// Does the same as [`allowed_texts`], and returns an expression for any text too.
pub fn texts(case: &Case<'_>, is_strict: bool) -> Result<String> {
    Ok(allowed_texts(case, is_strict)?.unwrap_or(TEXT.to_owned()))
}

/// Returns a terminal expression for a case's strings between two of `quote`, with Python's escapes.
/// `texts` is what [`allowed_texts`] has returned.
pub fn python_literals(case: &Case<'_>, texts: Option<&str>, quote: char) -> String {
    let has_pattern = case.keyword("pattern").chain(case.keyword("format")).next().is_some();
    let text = match texts {
        None => format!(r"/([^{quote}\\]|\\.)*/"),
        // A pattern describes a text and not its spelling, so the two must be the same.
        Some(texts) if has_pattern => format!(r"({texts} & /[^{quote}\\]*/)"),
        Some(_) => {
            let (min, max) = case.bounds("minLength", "maxLength");
            let max = max.map(|max| max.to_string()).unwrap_or_default();
            format!(r#"/([^{quote}\\\n]|\\[\\'"nr]){{{min},{max}}}/"#)
        }
    };
    format!("{0} {text} {0}", literal(&quote.to_string()))
}

/// Returns a pattern for a whole text, from a schema's pattern, which may match anywhere in the text.
fn as_full_match(pattern: &str) -> String {
    const ANYTHING: &str = "(?s:.*)";
    let (before, pattern) =
        pattern.strip_prefix('^').map_or((ANYTHING, pattern), |rest| ("", rest));
    // A `$` after an odd number of backslashes is a literal dollar sign.
    let is_anchor =
        |rest: &&str| (rest.len() - rest.trim_end_matches('\\').len()).is_multiple_of(2);
    let (pattern, after) =
        pattern.strip_suffix('$').filter(is_anchor).map_or((pattern, ANYTHING), |rest| (rest, ""));
    format!("{before}({}){after}", pattern.replace("$|^", "|"))
}

/// Returns a pattern for the usual spellings of a `format`. Each text that it matches is valid.
fn format_pattern(name: &str) -> Option<String> {
    let host = format!(r"{HOST_LABEL}(\.{HOST_LABEL}){{0,4}}");
    let word = "[a-zA-Z0-9_+-]+";
    let in_uri = format!("([a-zA-Z0-9._~!$&()*+,;=:@/?-]|%{HEX}{{2}})*");
    let groups = |counts: &str| format!("{HEX}{{1,4}}(:{HEX}{{1,4}}){{{counts}}}");
    let time_span = "T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)";
    let date_span = "([0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D)";
    Some(match name {
        "date" => DATE.to_owned(),
        "time" => TIME.to_owned(),
        "date-time" => format!("({DATE})T{TIME}"),
        "duration" => format!("P({date_span}({time_span})?|{time_span}|[0-9]+W)"),
        "email" => format!(r"{word}(\.{word})*@{HOST_LABEL}\.{host}"),
        "hostname" => host,
        "ipv4" => format!(r"{OCTET}(\.{OCTET}){{3}}"),
        "ipv6" => format!("{}|({})?::({})?", groups("7"), groups("0,3"), groups("0,2")),
        "uri" => format!(
            "[a-z][a-z0-9+.-]*:(//({host})?(:[0-9]{{1,5}})?([/?]{in_uri})?|[a-zA-Z0-9]{in_uri})(#{in_uri})?"
        ),
        "uuid" => format!("{HEX}{{8}}(-{HEX}{{4}}){{3}}-{HEX}{{12}}"),
        _ => return None,
    })
}
