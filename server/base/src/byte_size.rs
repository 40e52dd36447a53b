//! Sizes as people write them in flags and settings, such as `512M`.

/// Returns the number of bytes, or else a description of what was expected. Units are binary, so
/// `1K`, `1KB` and `1KiB` all mean 1,024 bytes.
pub fn parse(text: &str) -> Result<usize, &'static str> {
    const EXPECTED: &str = "a whole number of bytes, or of KiB, MiB or GiB, such as 512M";
    // The library would round a share such as 0.8, which vLLM's users are used to, to one byte.
    let has_unit = text.contains(|letter: char| "kmgt".contains(letter.to_ascii_lowercase()));
    if text.contains('.') && !has_unit {
        return Err(EXPECTED);
    }
    let byte_size = parse_size::Config::new().with_binary().parse_size(text);
    byte_size.ok().and_then(|byte_size| byte_size.try_into().ok()).ok_or(EXPECTED)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn units_are_binary_in_every_spelling() {
        for text in ["2048", "2048b", "2k", "2K", "2kb", "2Ki", "2KiB", "2 KiB", " 2K"] {
            assert_eq!(parse(text), Ok(2048), "{text}");
        }
        assert_eq!(parse("512M"), Ok(512 << 20));
        assert_eq!(parse("1.5G"), Ok(3 << 29));
    }

    #[test]
    fn what_is_no_size_is_refused() {
        for text in [
            "",
            "M",
            "lots",
            "-1",
            "-1G",
            "0.8",
            "0.8B",
            "1,5G",
            "1X",
            "1G2",
            "99999999999999999999G",
        ] {
            assert!(parse(text).is_err(), "{text} gave {:?}", parse(text));
        }
    }
}
