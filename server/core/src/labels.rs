//! The names of an output's classes, which a label file lists one to a line.

use std::{path::Path, sync::Arc};

use despina_base::text_file;
use despina_tensor::{Error, Result};

/// As in Triton, a label is whatever bytes its line holds.
pub type Labels = Arc<[Vec<u8>]>;

/// Reads a label file. A line may end in LF, CRLF or CR.
pub(crate) fn read(path: &Path) -> Result<Labels> {
    let text = text_file::read(path)?;
    if text.contains(&0) {
        return Err(Error::invalid(format!(
            "{} holds zero bytes, as UTF-16 with no byte-order mark does; save it as UTF-8",
            path.display()
        )));
    }
    if str::from_utf8(&text).is_err() {
        tracing::warn!(
            "{} is not UTF-8, so its labels are sent as the bytes that they are, which JSON cannot carry; save it as UTF-8",
            path.display()
        );
    }
    let lines = text.split_inclusive(|&byte| byte == b'\n').flat_map(|line| {
        let line = line.strip_suffix(b"\n").unwrap_or(line);
        // Any number of CRs before an LF are a part of that line's end.
        let end = line.iter().rposition(|&byte| byte != b'\r').map_or(0, |last| last + 1);
        line[..end].split(|&byte| byte == b'\r')
    });
    Ok(lines.map(<[u8]>::to_vec).collect())
}
