//! Reads and writes the layout of BYTES tensors, in which each element is a little-endian `u32`
//! length followed by that many bytes.

use crate::{BufferMut, Error, Result};

/// The size of the length in front of each element.
pub const PREFIX_BYTES: usize = 4;

/// Appends one element with its length.
pub fn push(buffer: &mut BufferMut, element: &[u8]) -> Result<()> {
    let length = u32::try_from(element.len()).map_err(|_| {
        Error::invalid(format!(
            "a BYTES element of {} bytes is over the limit of 4 GiB",
            element.len()
        ))
    })?;
    buffer.extend_from_slice(&length.to_le_bytes());
    buffer.extend_from_slice(element);
    Ok(())
}

/// Returns the elements in order. It stops before the first one that is cut short.
pub fn elements(mut bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let (length, rest) = bytes.split_first_chunk()?;
        let (element, rest) = rest.split_at_checked(u32::from_le_bytes(*length) as usize)?;
        bytes = rest;
        Some(element)
    })
}

/// Measures the first `count` elements, or all the whole ones if there are fewer. Returns their
/// size in bytes, lengths included, and their number.
pub(crate) fn measure(bytes: &[u8], count: usize) -> (usize, usize) {
    let mut byte_size = 0;
    let mut found = 0;
    for element in elements(bytes).take(count) {
        byte_size += PREFIX_BYTES + element.len();
        found += 1;
    }
    (byte_size, found)
}

/// Checks that `bytes` holds exactly `count` elements and nothing else.
pub(crate) fn validate(bytes: &[u8], count: usize) -> Result<()> {
    let (byte_size, found) = measure(bytes, count);
    let left = bytes.len() - byte_size;
    let problem = match (found == count, left) {
        (true, 0) => return Ok(()),
        (true, _) => format!("{left} more bytes follow them"),
        (false, 0) => format!("the data holds {found}"),
        (false, _) => {
            format!("element {found} runs past the end of the {} bytes given", bytes.len())
        }
    };
    Err(Error::invalid(format!(
        "the shape calls for {count} BYTES elements, but {problem}; \
         each is a 4-byte little-endian length and then its bytes"
    )))
}
