//! The layout of a repository on disk: `ROOT/MODEL/VERSION/FILE`.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::{Path, PathBuf},
};

use despina_proto::model_version_policy::PolicyChoice;
use despina_tensor::{Error, Result};

use crate::{
    Name,
    config::{self, Draft},
    spelling,
};

pub(crate) const CONFIG_FILE: &str = "config.pbtxt";

/// The folders in a repository, other than hidden ones and a volume's `lost+found`.
pub fn model_folders(root: &Path) -> Result<Vec<(Name, PathBuf)>> {
    let entries = entries(root)
        .map_err(|error| config::unreadable(root, &error).context("model repository"))?;
    let models = entries.into_iter().filter(|(name, path)| is_model(name, path));
    Ok(models.map(|(name, path)| (name.into(), path)).collect())
}

/// Whether [`model_folders`] would list this name.
pub(super) fn has_model(root: &Path, name: &str) -> Result<bool> {
    fs::read_dir(root)
        .map_err(|error| config::unreadable(root, &error).context("model repository"))?;
    Ok(!name.is_empty() && !name.contains('/') && is_model(name, &root.join(name)))
}

fn is_model(name: &str, path: &Path) -> bool {
    !name.starts_with('.') && name != "lost+found" && path.is_dir()
}

/// Tells one model's folder from a repository.
pub fn is_model_folder(folder: &Path) -> bool {
    // In a repository, a folder with a number for a name is a model.
    let is_version = |path: &PathBuf| !path.join(CONFIG_FILE).exists() && !has_versions(path);
    folder.join(CONFIG_FILE).is_file() || versions(folder).values().any(is_version)
}

pub fn has_versions(folder: &Path) -> bool {
    !versions(folder).is_empty()
}

/// For a name from a client, which may become a folder, a thread's name and a line of the log.
pub(super) fn check_name(name: &str) -> Result<()> {
    if name.is_empty()
        || name.len() > 255
        || name.starts_with('.')
        || name.contains(|c: char| c == '/' || c.is_control())
    {
        return Err(Error::invalid(
            "a model's name is a folder's name: 1 to 255 bytes, with no '/' and no leading '.'",
        ));
    }
    Ok(())
}

/// The version folders, by number.
pub(super) fn versions(folder: &Path) -> BTreeMap<u64, PathBuf> {
    let entries = entries(folder).unwrap_or_default().into_iter();
    entries.filter_map(|(name, path)| Some((version_number(&name, &path)?, path))).collect()
}

/// As in Triton, `01` is not a version.
pub fn version_number(name: &str, path: &Path) -> Option<u64> {
    let number = u64::try_from(name.parse::<i64>().ok()?).ok()?;
    (number.to_string() == name && path.is_dir()).then_some(number)
}

/// The versions that the config's policy serves.
pub(super) fn select(draft: &mut Draft, folder: &Path) -> BTreeMap<u64, PathBuf> {
    let mut versions = versions(folder);
    if versions.is_empty() {
        let others = entries(folder).unwrap_or_default();
        let others = spelling::list(
            others.iter().filter(|(_, path)| path.is_dir()).map(|(name, _)| name.as_str()),
        );
        draft.error("", format_args!("the model has no version folder (its folders are {others}); put its file in one named 1, or another plain number"));
        return versions;
    }
    match draft.config.version_policy.clone().and_then(|policy| policy.policy_choice) {
        Some(PolicyChoice::Latest(latest)) => {
            while versions.len() > latest.num_versions as usize {
                versions.pop_first();
            }
        }
        Some(PolicyChoice::Specific(specific)) => {
            for missing in
                specific.versions.iter().filter(|&&number| !versions.contains_key(&(number as u64)))
            {
                draft.warn(
                    "version_policy.specific.versions",
                    format_args!("version {missing} has no folder, so it is not served"),
                );
            }
            let wanted = BTreeSet::from_iter(specific.versions);
            versions.retain(|&number, _| wanted.contains(&(number as i64)));
        }
        Some(PolicyChoice::All(_)) | None => {}
    }
    if versions.is_empty() {
        draft.error("version_policy", "version_policy selects none of the version folders");
    }
    versions
}

/// Sorted by name.
fn entries(folder: &Path) -> std::io::Result<Vec<(String, PathBuf)>> {
    let entries = fs::read_dir(folder)?.map(|entry| {
        entry.map(|entry| (entry.file_name().to_string_lossy().into_owned(), entry.path()))
    });
    let mut entries = entries.collect::<std::io::Result<Vec<_>>>()?;
    entries.sort_unstable();
    Ok(entries)
}
