//! Lists the models and the versions of a repository on disk, whose layout is `ROOT/MODEL/VERSION/FILE`.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs, io,
    path::{Path, PathBuf},
};

use despina_base::{spelling, text_file};
use despina_proto::model_version_policy::PolicyChoice;
use despina_tensor::{Error, Result};

use crate::{
    Name,
    config::ConfigDraft,
    files::layout::{CONFIG_FILE, version_number},
};

/// Returns the name and the folder of each model in a repository. Hidden folders and a volume's
/// `lost+found` are not models.
pub fn model_folders(root: &Path) -> Result<Vec<(Name, PathBuf)>> {
    let entries = sorted_entries(root).map_err(|error| unreadable_repository(root, &error))?;
    let models = entries.into_iter().filter(|(name, path)| is_model(name, path));
    Ok(models.map(|(name, path)| (name.into(), path)).collect())
}

/// Returns whether [`model_folders`] would list this name.
pub(super) fn has_model(root: &Path, name: &str) -> Result<bool> {
    // A repository that cannot be read is an error, and not one that lacks the model.
    fs::read_dir(root).map_err(|error| unreadable_repository(root, &error))?;
    Ok(!name.is_empty() && !name.contains('/') && is_model(name, &root.join(name)))
}

fn unreadable_repository(root: &Path, error: &io::Error) -> Error {
    text_file::unreadable(root, error).context("model repository")
}

fn is_model(name: &str, path: &Path) -> bool {
    !name.starts_with('.') && name != "lost+found" && path.is_dir()
}

/// Returns whether a folder is one model's, and not a repository.
pub fn is_model_folder(folder: &Path) -> bool {
    // In a repository, a folder with a number for a name is a model.
    let is_version = |path: &PathBuf| !path.join(CONFIG_FILE).exists() && !has_versions(path);
    folder.join(CONFIG_FILE).is_file() || versions(folder).values().any(is_version)
}

pub fn has_versions(folder: &Path) -> bool {
    !versions(folder).is_empty()
}

/// Checks a model's name from a client, since it may become a folder, a thread's name and a line of
/// the log.
pub(super) fn check_name(name: &str) -> Result<()> {
    if name.is_empty()
        || name.len() > 255
        || name.starts_with('.')
        || name.contains(|character: char| character == '/' || character.is_control())
    {
        return Err(Error::invalid(
            "a model's name is a folder's name: 1 to 255 bytes, with no '/' and no leading '.'",
        ));
    }
    Ok(())
}

/// Returns a model's version folders, by number.
pub(super) fn versions(folder: &Path) -> BTreeMap<u64, PathBuf> {
    let entries = sorted_entries(folder).unwrap_or_default().into_iter();
    entries.filter_map(|(name, path)| Some((version_number(&name, &path)?, path))).collect()
}

/// Returns the version folders that the config's `version_policy` selects. If there are none, the
/// draft gets an error.
pub(super) fn select_versions(draft: &mut ConfigDraft, folder: &Path) -> BTreeMap<u64, PathBuf> {
    let mut versions = versions(folder);
    if versions.is_empty() {
        let entries = sorted_entries(folder).unwrap_or_default();
        let subfolders = entries.iter().filter(|(_, path)| path.is_dir());
        let subfolders = spelling::list(subfolders.map(|(name, _)| name.as_str()));
        draft.error("", format_args!("the model has no version folder (its folders are {subfolders}); put its file in one named 1, or another plain number"));
        return versions;
    }
    match draft.config.version_policy.clone().and_then(|policy| policy.policy_choice) {
        Some(PolicyChoice::Latest(latest)) => {
            while versions.len() > latest.num_versions as usize {
                versions.pop_first();
            }
        }
        Some(PolicyChoice::Specific(specific)) => {
            for &number in &specific.versions {
                if !versions.contains_key(&(number as u64)) {
                    draft.warn(
                        "version_policy.specific.versions",
                        format_args!("version {number} has no folder, so it is not served"),
                    );
                }
            }
            let wanted: BTreeSet<i64> = specific.versions.into_iter().collect();
            versions.retain(|&number, _| wanted.contains(&(number as i64)));
        }
        Some(PolicyChoice::All(_)) | None => {}
    }
    if versions.is_empty() {
        draft.error("version_policy", "version_policy selects none of the version folders");
    }
    versions
}

/// Returns the name and the path of each entry in a folder, sorted by name.
fn sorted_entries(folder: &Path) -> io::Result<Vec<(String, PathBuf)>> {
    let mut entries = Vec::new();
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        entries.push((entry.file_name().to_string_lossy().into_owned(), entry.path()));
    }
    entries.sort_unstable();
    Ok(entries)
}
