//! A model's own settings: its JSON file, and over that its config's `parameters`.

use std::path::Path;

use despina_base::{spelling, text_file};
use despina_tensor::{Quoted, Result};
use despina_text::Fields;
use serde_json::Map;

use super::Draft;

/// `file` need not exist. Warns of each key that `read` does not take.
pub fn read_settings<T>(
    draft: &mut Draft,
    version_folder: &Path,
    file: &str,
    read: impl FnOnce(&mut Fields) -> Result<T>,
) -> Result<T> {
    let (path, mut map) = (version_folder.join(file), Map::new());
    if !file.is_empty() && !version_folder.as_os_str().is_empty() && path.symlink_metadata().is_ok()
    {
        map = Fields::parse_object(&path.display().to_string(), &text_file::read(&path)?)?;
    }
    let parameters = draft.config.parameters.iter();
    map.extend(parameters.map(|(key, value)| (key.clone(), value.string_value.as_str().into())));
    let mut fields = Fields::new(map, true);
    let settings = read(&mut fields).map_err(|error| error.context("its settings"))?;
    for key in fields.unknown() {
        let advice = spelling::nearest(key, fields.known());
        let advice = advice.map(|name| format!("; did you mean '{name}'?")).unwrap_or_default();
        let problem =
            format!("setting {} is not supported, and has no effect{advice}", Quoted(key));
        draft.warn(&format!("parameters[{key}]"), problem);
    }
    Ok(settings)
}
