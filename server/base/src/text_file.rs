//! Reads text as editors save it. This is the only place that knows of byte-order marks.

use std::{borrow::Cow, fs, io, path::Path};

use despina_tensor::{Error, Result};
use encoding_rs::{Encoding, UTF_8};

const MAX_FILE_BYTES: u64 = 64 << 20;

/// Returns a text file's content without its byte-order mark, converted to UTF-8 if it is UTF-16.
///
/// The result is not checked to be valid UTF-8. Labels may hold any bytes, and each parser reports
/// an invalid byte better than this could, with its position.
pub fn read(path: &Path) -> Result<Vec<u8>> {
    let metadata = fs::metadata(path).map_err(|error| unreadable(path, &error))?;
    if metadata.len() > MAX_FILE_BYTES || !metadata.is_file() {
        return Err(Error::invalid(format!(
            "{} must be a text file of at most {MAX_FILE_BYTES} bytes",
            path.display()
        )));
    }
    let bytes = fs::read(path).map_err(|error| unreadable(path, &error))?;
    Ok(to_utf8(&bytes))
}

/// Returns bytes as text, or `None` unless they are valid UTF-8, or valid UTF-16 with a mark.
pub fn decode(bytes: &[u8]) -> Option<Cow<'_, str>> {
    let (text, _, has_errors) = UTF_8.decode(bytes);
    (!has_errors).then_some(text)
}

fn to_utf8(bytes: &[u8]) -> Vec<u8> {
    match Encoding::for_bom(bytes) {
        Some((utf16, _)) if utf16 != UTF_8 => utf16.decode(bytes).0.into_owned().into_bytes(),
        _ => without_bom(bytes).to_vec(),
    }
}

/// Skips the byte-order mark of text that must be UTF-8, such as a request's JSON.
pub fn without_bom(bytes: &[u8]) -> &[u8] {
    match Encoding::for_bom(bytes) {
        Some((encoding, length)) if encoding == UTF_8 => &bytes[length..],
        _ => bytes,
    }
}

/// Does for a string what [`without_bom`] does for bytes.
pub fn str_without_bom(text: &str) -> &str {
    &text[text.len() - without_bom(text.as_bytes()).len()..]
}

/// Returns the error for a file or a folder that cannot be read.
pub fn unreadable(path: &Path, error: &io::Error) -> Error {
    Error::invalid(format!("cannot read {}: {error}", path.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_way_of_saving_a_text_gives_the_same_bytes() {
        let text = "größe 🦀\r\n";
        let marked = format!("\u{feff}{text}");
        let little_endian: Vec<u8> = marked.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let big_endian: Vec<u8> = marked.encode_utf16().flat_map(u16::to_be_bytes).collect();
        for saved in [text.as_bytes(), marked.as_bytes(), &little_endian, &big_endian] {
            assert_eq!(to_utf8(saved), text.as_bytes());
            assert_eq!(decode(saved).as_deref(), Some(text));
        }
        assert_eq!(str_without_bom(&marked), text);
    }

    #[test]
    fn half_of_a_surrogate_pair_is_no_text() {
        assert_eq!(decode(b"\xff\xfea\0\x3e\xd8"), None);
    }

    #[test]
    fn bytes_that_are_not_utf8_are_left_for_the_parser() {
        assert_eq!(to_utf8(b"\xef\xbb\xbfcaf\xe9"), b"caf\xe9");
    }
}
