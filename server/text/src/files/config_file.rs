//! What the JSON files of a model's folder have in common.

use std::path::Path;

use despina_base::{spelling, text_file};
use despina_tensor::Result;
use serde_json::{Map, Value};

use crate::Fields;

/// Reads a file that holds a JSON object. A file that does not exist reads as an empty object.
pub fn read_object(folder: &Path, name: &str) -> Result<Map<String, Value>> {
    let file = folder.join(name);
    if !file.exists() {
        return Ok(Map::new());
    }
    Fields::parse_object(&file.display().to_string(), &text_file::read(&file)?)
}

/// Returns the warning for the keys of a file that nothing has read, or `None` if there are none.
pub fn unknown_keys<'a>(file: &str, keys: impl IntoIterator<Item = &'a str>) -> Option<String> {
    let mut keys = keys.into_iter().peekable();
    keys.peek()?;
    Some(format!(
        "{file} has keys that are not known, and have no effect: {}",
        spelling::list(keys)
    ))
}
