//! The layout of a repository on disk: `ROOT/MODEL/VERSION/FILE`.

use std::{
    collections::BTreeMap,
    fs,
    hash::{DefaultHasher, Hash, Hasher},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use despina_proto::model_version_policy::PolicyChoice;
use despina_tensor::{Error, Result};

use crate::{
    Name,
    config::{self, Draft},
    spelling,
};

pub(super) const CONFIG_FILE: &str = "config.pbtxt";

/// The folders in a repository, other than hidden ones and a volume's `lost+found`.
pub fn model_folders(root: &Path) -> Result<Vec<(Name, PathBuf)>> {
    let entries = entries(root)
        .map_err(|error| config::unreadable(root, &error).context("model repository"))?;
    let is_model = |(name, path): &(String, PathBuf)| {
        !name.starts_with('.') && name != "lost+found" && path.is_dir()
    };
    Ok(entries.into_iter().filter(is_model).map(|(name, path)| (name.into(), path)).collect())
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
fn version_number(name: &str, path: &Path) -> Option<u64> {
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
            versions.retain(|&number, _| specific.versions.contains(&(number as i64)));
        }
        Some(PolicyChoice::All(_)) | None => {}
    }
    if versions.is_empty() {
        draft.error("version_policy", "version_policy selects none of the version folders");
    }
    versions
}

/// Changes whenever a model's files do.
#[derive(Clone, PartialEq, Eq)]
pub(super) struct Fingerprint {
    /// The config, labels and anything else outside the version folders.
    common: u64,
    versions: BTreeMap<u64, u64>,
}

impl Fingerprint {
    /// Symbolic links are followed, so a loop of them must end somewhere.
    const MAX_FILES: usize = 100_000;
    const MAX_DEPTH: usize = 16;

    /// In a copy that is ours, an unchanged file is another link to the one in the copy before.
    pub fn of(folder: &Path, is_copy: bool) -> Self {
        let (mut common, mut versions, mut budget) =
            (DefaultHasher::new(), BTreeMap::new(), Self::MAX_FILES);
        (!is_copy).then_some(folder).hash(&mut common);
        for (name, path) in entries(folder).unwrap_or_default() {
            if let Some(number) = version_number(&name, &path) {
                let mut hasher = DefaultHasher::new();
                hash_tree(&path, is_copy, Self::MAX_DEPTH, &mut budget, &mut hasher);
                versions.insert(number, hasher.finish());
            } else if !name.starts_with('.') {
                hash_tree(&path, is_copy, Self::MAX_DEPTH, &mut budget, &mut common);
            }
        }
        Self { common: common.finish(), versions }
    }

    /// Whether nothing that one version is loaded from differs.
    pub fn agrees_on(&self, other: &Self, version: u64) -> bool {
        self.common == other.common && self.versions.get(&version) == other.versions.get(&version)
    }
}

fn hash_tree(
    path: &Path,
    is_copy: bool,
    depth: usize,
    budget: &mut usize,
    hasher: &mut DefaultHasher,
) {
    // Running a Python model must not look like a change to it.
    if path.ends_with("__pycache__") {
        return;
    }
    *budget = budget.saturating_sub(1);
    path.file_name().hash(hasher);
    match fs::metadata(path) {
        Ok(file) if !file.is_dir() => {
            // The change time and inode give away a copy that keeps the old modification time.
            (
                file.len(),
                file.ino(),
                file.mtime(),
                file.mtime_nsec(),
                (!is_copy).then(|| (file.ctime(), file.ctime_nsec())),
            )
                .hash(hasher);
        }
        Ok(_) if depth > 0 && *budget > 0 => {
            for (_, path) in entries(path).unwrap_or_default() {
                hash_tree(&path, is_copy, depth - 1, budget, hasher);
            }
        }
        _ => {}
    }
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
