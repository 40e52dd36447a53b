//! The names of the parts of a split GGUF file, which are `NAME-00001-of-00003.gguf` and so on.

/// The limit on the number of parts. The largest published models have about fifty.
const MAX_PARTS: usize = 1024;

/// Returns the names of all parts in order, given the name of any one. A name may begin with
/// folders. For a file that is not split, it returns the one name.
pub fn gguf_part_names(name: &str) -> Vec<String> {
    match split_name(name) {
        Some((stem, count)) => {
            (1..=count).map(|part| format!("{stem}-{part:05}-of-{count:05}.gguf")).collect()
        }
        None => vec![name.to_owned()],
    }
}

/// Returns what the names of a file's parts begin with, and how many there are.
fn split_name(name: &str) -> Option<(&str, usize)> {
    let five_digits = |text: &str| {
        let is_valid = text.len() == 5 && text.bytes().all(|byte| byte.is_ascii_digit());
        text.parse::<usize>().ok().filter(|_| is_valid)
    };
    let (rest, count) = name.strip_suffix(".gguf")?.rsplit_once("-of-")?;
    let (stem, part) = rest.rsplit_once('-')?;
    let count = five_digits(count).filter(|&count| count <= MAX_PARTS)?;
    (1..=count).contains(&five_digits(part)?).then_some((stem, count))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_part_names_all_parts() {
        let parts = ["Q4/a-of-b-00001-of-00002.gguf", "Q4/a-of-b-00002-of-00002.gguf"];
        for part in parts {
            assert_eq!(gguf_part_names(part), parts);
        }
        for name in ["a.gguf", "a-1-of-2.gguf", "a-00003-of-00002.gguf", "a-00001-of-99999.gguf"] {
            assert_eq!(gguf_part_names(name), [name]);
        }
    }
}
