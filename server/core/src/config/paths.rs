//! Keeps the files that a config names inside the model's folder. A config can come from a client, and
//! must not make the server read, and send back, any file that it likes.

use std::path::{Component, Path};

use super::ConfigDraft;

/// Reports an error at the field `field_path` if `file` leads out of the model's folder.
pub(super) fn check_inside_folder(draft: &mut ConfigDraft, field_path: &str, file: &str) {
    if !stays_inside(file) {
        draft.error(field_path, format_args!("'{file}' leaves the model's folder; use a relative path with no '..', or a symbolic link"));
    }
}

/// Returns whether a path is relative and has no `..`.
pub fn stays_inside(file: &str) -> bool {
    Path::new(file)
        .components()
        .all(|part| matches!(part, Component::Normal(_) | Component::CurDir))
}
