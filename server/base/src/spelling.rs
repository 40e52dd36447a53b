//! Help for a name that was not found.

/// Names that are less alike than this, on a scale from 0 to 1, are not suggested.
const MIN_LIKENESS: f64 = 0.55;

/// Returns the candidate that `given` is most likely a misspelling of, if any is close.
pub fn nearest<'a>(given: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    // Case and the kind of separator do not count, and only the start of a long name does.
    let fold =
        |name: &str| name.chars().take(100).collect::<String>().to_lowercase().replace('-', "_");
    let given = fold(given);
    let scored = candidates.into_iter().map(|candidate| {
        let folded = fold(candidate);
        // People leave off a prefix or a unit: FP32 for TYPE_FP32, max_queue_delay for ..._microseconds.
        let is_part = given.len() >= 3 && (folded.starts_with(&given) || folded.ends_with(&given));
        let likeness = strsim::normalized_damerau_levenshtein(&given, &folded);
        (if is_part { 0.7 + 0.3 * likeness } else { likeness }, candidate)
    });
    scored
        .filter(|(score, _)| *score >= MIN_LIKENESS)
        .max_by(|(one, _), (other, _)| one.total_cmp(other))
        .map(|(_, name)| name)
}

/// Returns "did you mean ...?" if a candidate is close, or else a list of them all.
pub fn advice<'a>(given: &str, candidates: impl IntoIterator<Item = &'a str> + Clone) -> String {
    match nearest(given, candidates.clone()) {
        Some(name) => format!("did you mean '{name}'?"),
        None => format!("the choices are {}", list(candidates)),
    }
}

/// Lists names in quotes, cut short where there are many.
pub fn list<'a>(names: impl IntoIterator<Item = &'a str>) -> String {
    let mut names = names.into_iter();
    let shown: Vec<_> = names.by_ref().take(30).map(|name| format!("'{name}'")).collect();
    match (shown.is_empty(), names.count()) {
        (true, _) => "none".to_owned(),
        (false, 0) => shown.join(", "),
        (false, more) => format!("{} and {more} more", shown.join(", ")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slips_and_short_forms_find_their_name() {
        let names = ["max_batch_size", "TYPE_FP32", "TYPE_INT32", "max_queue_delay_microseconds"];
        for (given, expected) in [
            ("max_bacth_size", Some("max_batch_size")),
            ("maxBatchSize", Some("max_batch_size")),
            ("fp32", Some("TYPE_FP32")),
            ("max_queue_delay", Some("max_queue_delay_microseconds")),
            ("colour", None),
        ] {
            assert_eq!(nearest(given, names), expected, "{given}");
        }
    }
}
