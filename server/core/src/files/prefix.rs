//! Reads the data files that a config names for warm-up and for implicit state.

use std::{
    fs,
    io::{self, Read},
    path::Path,
};

use despina_base::text_file;
use despina_tensor::Result;

/// Reads at most the first `max_bytes` bytes of a file. A pipe or a device, which may never end, is
/// refused.
pub(crate) fn read_prefix(path: &Path, max_bytes: usize) -> Result<Vec<u8>> {
    let read = || {
        if !fs::metadata(path)?.is_file() {
            return Err(io::Error::other("it is not a regular file"));
        }
        let mut bytes = Vec::new();
        fs::File::open(path)?.take(max_bytes as u64).read_to_end(&mut bytes)?;
        Ok(bytes)
    };
    read().map_err(|error| text_file::unreadable(path, &error))
}
