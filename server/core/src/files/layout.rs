//! What the names in a model's folder mean. Each path here is relative to that folder, unless its
//! function says otherwise.

use std::path::Path;

pub(crate) const CONFIG_FILE: &str = "config.pbtxt";

/// Returns the version that the folder `name`, whose whole path is `path`, holds. As in Triton, `01` is
/// not a version.
pub fn version_number(name: &str, path: &Path) -> Option<u64> {
    let number = u64::try_from(name.parse::<i64>().ok()?).ok()?;
    (number.to_string() == name && path.is_dir()).then_some(number)
}

/// Returns whether a path is one of the model's configs. Other files under `configs` may be the model's
/// own.
pub(crate) fn is_config(path: &Path) -> bool {
    let is_named_config = path.parent() == Some(Path::new("configs"))
        && path.extension().is_some_and(|extension| extension == "pbtxt");
    is_named_config || path == Path::new(CONFIG_FILE)
}

/// Returns whether a path is what an editor leaves beside the config, such as `.config.pbtxt.swp` or
/// `config.pbtxt~`.
pub(super) fn is_config_backup(path: &Path) -> bool {
    path.iter().count() == 1 && path.to_string_lossy().contains(CONFIG_FILE)
}

/// Returns whether a file's name is like `README.md`, `LICENSE` or `NOTICE.txt`.
pub(crate) fn is_documentation(path: &Path) -> bool {
    let Some(name) = path.file_name() else { return false };
    let name = name.to_string_lossy().to_ascii_lowercase();
    let stem = name.strip_suffix(".txt").unwrap_or(&name);
    [".md", ".rst"].iter().any(|extension| name.ends_with(extension))
        || ["readme", "license", "licence", "notice", "changelog", "copying"].contains(&stem)
}

/// Returns whether a path is of the kind that other programs keep writing beside a model: a log, or
/// something hidden, such as `.git` or an editor's swap file.
pub fn is_incidental(path: &Path) -> bool {
    is_log(path) || path.iter().any(|name| name.as_encoded_bytes().starts_with(b"."))
}

/// Returns whether a path is a log or a lock file.
pub fn is_log(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == "log" || extension == "lock")
        || path.ends_with("nohup.out")
}
