//! Reads a model's own settings from a JSON file in its version folder, and from its config's
//! `parameters`. Where both have a key, the config wins.

use std::path::Path;

use despina_base::{spelling, text_file};
use despina_tensor::{Quoted, Result};
use despina_text::Fields;
use serde_json::Map;

use super::ConfigDraft;

/// Passes the settings to `read`, and adds a warning to the draft for each key that `read` does not take.
/// `file` need not exist.
pub fn read_settings<T>(
    draft: &mut ConfigDraft,
    version_folder: &Path,
    file: &str,
    read: impl FnOnce(&mut Fields) -> Result<T>,
) -> Result<T> {
    let path = version_folder.join(file);
    let may_have_file = !file.is_empty() && !version_folder.as_os_str().is_empty();
    let mut map = Map::new();
    // A link to nothing is a file that cannot be read, and not an absent one.
    if may_have_file && path.symlink_metadata().is_ok() {
        map = Fields::parse_object(&path.display().to_string(), &text_file::read(&path)?)?;
    }
    let parameters = draft.config.parameters.iter();
    map.extend(parameters.map(|(key, value)| (key.clone(), value.string_value.as_str().into())));
    // A parameter is always a string, so a number or a boolean may be written as one.
    let is_lenient = true;
    let mut fields = Fields::new(map, is_lenient);
    let settings = read(&mut fields).map_err(|error| error.context("its settings"))?;
    for key in fields.unknown() {
        let nearest = spelling::nearest(key, fields.known());
        let advice = nearest.map(|name| format!("; did you mean '{name}'?")).unwrap_or_default();
        let problem =
            format!("setting {} is not supported, and has no effect{advice}", Quoted(key));
        draft.warn(&format!("parameters[{key}]"), problem);
    }
    Ok(settings)
}
