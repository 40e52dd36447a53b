//! Hashes that tell whether anything in a file or a folder has changed, without reading any contents.

use std::{
    fs::File,
    hash::{DefaultHasher, Hash, Hasher},
    path::{self, Component, Path, PathBuf},
    sync::OnceLock,
    thread,
    time::SystemTime,
};

use despina_tensor::Result;

use super::{
    layout::{is_config, is_config_backup, is_documentation, is_incidental, version_number},
    listing::{Entry, FileListing, Kind},
    writers::{self, UnwrittenParts},
};

/// The paths and [stamps](super::FileStamp) of everything under one root, hashed at one moment.
///
/// An entry is called *essential* unless it is [incidental](is_incidental).
pub(crate) struct TreeFingerprint {
    root: PathBuf,
    scope: TreeScope,
    origin: TreeOrigin,
    /// A hash of every entry, or `None` if there were too many to list. In [`TreeScope::Common`] it
    /// leaves out the configs, which are compared by what they mean.
    all_entries: Option<u64>,
    /// A hash of the essential entries.
    essential_entries: u64,
    /// The result of [`Self::digest`], once that has been called.
    digest: OnceLock<Option<blake3::Hash>>,
}

/// Which of the entries under a root a fingerprint covers.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum TreeScope {
    Whole,
    /// A model's folder, without its version folders and its documentation.
    Common,
    /// The files at the top of a model's folder that are meant for people.
    Documentation,
    /// A model's folder, without what is hidden at its top.
    Visible,
    /// The whole of some installed software. Only its changes matter, and not its contents, because
    /// equal installations differ in their bytes.
    Environment,
}

/// Who may write the files under a root.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum TreeOrigin {
    /// The files are the user's, and any process may be changing them.
    Original,
    /// The files are a copy that the server has made, and that nothing else writes.
    PrivateCopy,
}

impl TreeFingerprint {
    pub fn new(root: &Path, scope: TreeScope, origin: TreeOrigin) -> Self {
        let (tree, _) = Self::scan(root, scope, origin);
        tree
    }

    /// Takes a fingerprint, and waits until the file system's clock has moved past the newest change.
    /// Any write that comes after this has returned therefore shows as a change.
    pub fn before_reading(root: &Path, scope: TreeScope, origin: TreeOrigin) -> Self {
        let (tree, listing) = Self::scan(root, scope, origin);
        if origin == TreeOrigin::Original {
            let now = SystemTime::now();
            let wait = listing.files().map(|(_, stamp)| stamp.ambiguous_for(now)).max();
            thread::sleep(wait.unwrap_or_default());
        }
        tree
    }

    /// Returns the fingerprint that the same root has now.
    pub fn rescan(&self) -> Self {
        Self::new(&self.root, self.scope, self.origin)
    }

    fn scan(root: &Path, scope: TreeScope, origin: TreeOrigin) -> (Self, FileListing) {
        let root = path::absolute(root).unwrap_or_default();
        let listing = FileListing::of(&root, |path| scope.skips(&root, path));
        let mut all_entries = DefaultHasher::new();
        let mut essential_entries = DefaultHasher::new();
        for Entry { path, kind } in &listing.entries {
            // In a copy, an unchanged file is another hard link to the one in the copy before.
            let kind = match kind {
                Kind::File(stamp) if origin == TreeOrigin::PrivateCopy => {
                    &Kind::File(stamp.without_change_time())
                }
                kind => kind,
            };
            let is_compared_by_meaning =
                scope == TreeScope::Common && (is_config(path) || is_config_backup(path));
            if !is_compared_by_meaning {
                (path, kind).hash(&mut all_entries);
            }
            if !is_incidental(path) {
                (path, kind).hash(&mut essential_entries);
            }
        }
        let tree = Self {
            root,
            scope,
            origin,
            all_entries: listing.is_whole.then_some(all_entries.finish()),
            essential_entries: essential_entries.finish(),
            digest: OnceLock::new(),
        };
        (tree, listing)
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    pub fn is_environment(&self) -> bool {
        self.scope == TreeScope::Environment
    }

    fn is_private_copy(&self) -> bool {
        self.origin == TreeOrigin::PrivateCopy
    }

    /// Returns a hash that changes with every essential entry.
    pub fn essential_hash(&self) -> u64 {
        self.essential_entries
    }

    /// Returns a hash that changes with every entry, or only with the essential ones that were listed if
    /// there were too many.
    pub fn full_hash(&self) -> u64 {
        self.all_entries.unwrap_or(self.essential_entries)
    }

    /// Returns whether the two are known to be of the very same files.
    pub fn matches(&self, other: &Self) -> bool {
        // Each copy of a model has a folder of its own.
        let is_same_root =
            self.root == other.root || (self.is_private_copy() && other.is_private_copy());
        is_same_root && self.all_entries.is_some() && self.all_entries == other.all_entries
    }

    /// Returns whether every essential entry of `other` is also an essential entry of this tree.
    pub fn covers(&self, other: &Self) -> bool {
        let Ok(path) = other.root.strip_prefix(&self.root) else { return false };
        let has_root = !self.root.as_os_str().is_empty();
        let is_same_root = path.as_os_str().is_empty();
        has_root
            && (self.scope == TreeScope::Whole || !is_same_root)
            && path.components().all(|part| matches!(part, Component::Normal(_)))
            && !path.ancestors().any(|ancestor| self.scope.skips(&self.root, ancestor))
            && !is_incidental(path)
    }

    /// Fails if one of the essential files that are there now is still being written.
    pub fn check_finished(&self, unwritten_parts: UnwrittenParts) -> Result<()> {
        if self.is_private_copy() || self.is_environment() {
            return Ok(());
        }
        let skips = |path: &Path| is_incidental(path) || self.scope.skips(&self.root, path);
        let listing = FileListing::of(&self.root, skips);
        let files = listing.files().map(|(entry, _)| entry.under(&self.root));
        writers::check_finished(files, unwritten_parts)
    }

    /// Returns a hash of the relative paths and the contents of the essential files, other than the
    /// model's configs. The first call reads them, and returns `None` if they have changed since the
    /// fingerprint was taken.
    pub fn digest(&self) -> Option<blake3::Hash> {
        *self.digest.get_or_init(|| self.hash_contents())
    }

    fn hash_contents(&self) -> Option<blake3::Hash> {
        let mut hasher = blake3::Hasher::new();
        if self.is_environment() {
            return Some(hasher.finalize());
        }
        let (_, listing) = Self::scan(&self.root, self.scope, self.origin);
        for (entry, _) in listing.files() {
            let is_model_config = self.scope == TreeScope::Common && is_config(&entry.path);
            if is_model_config || is_incidental(&entry.path) {
                continue;
            }
            let file = File::open(entry.under(&self.root)).ok()?;
            let content = blake3::Hasher::new().update_reader(file).ok()?.finalize();
            hasher.update(entry.path.as_os_str().as_encoded_bytes());
            hasher.update(&[0]).update(content.as_bytes());
        }
        let is_valid =
            listing.is_whole && self.rescan().essential_entries == self.essential_entries;
        is_valid.then(|| hasher.finalize())
    }
}

impl TreeScope {
    /// Returns whether `path`, which is relative to `root`, is outside the scope.
    fn skips(self, root: &Path, path: &Path) -> bool {
        let is_at_top = || path.iter().count() == 1;
        let is_version = || version_number(&path.to_string_lossy(), &root.join(path)).is_some();
        let is_documentation_file = || is_documentation(path) && root.join(path).is_file();
        match self {
            Self::Whole | Self::Environment => false,
            Self::Common => is_at_top() && (is_version() || is_documentation_file()),
            Self::Documentation => !is_documentation_file(),
            Self::Visible => is_at_top() && path.as_os_str().as_encoded_bytes().starts_with(b"."),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::{fs, os::unix::fs::symlink};

    use super::*;
    use crate::files::layout::CONFIG_FILE;

    /// Makes a model's folder, which also holds a link to itself.
    fn model_folder(weights: &str, config: &str) -> tempfile::TempDir {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("weights"), weights).unwrap();
        fs::write(folder.path().join(CONFIG_FILE), config).unwrap();
        symlink(".", folder.path().join("loop")).unwrap();
        folder
    }

    #[test]
    fn a_digest_follows_contents_and_not_places_or_configs() {
        let digest = |weights, config| {
            let folder = model_folder(weights, config);
            let tree = TreeFingerprint::new(folder.path(), TreeScope::Common, TreeOrigin::Original);
            tree.digest().unwrap()
        };
        assert_eq!(digest("1", "a"), digest("1", "b"));
        assert_ne!(digest("1", "a"), digest("2", "a"));
    }

    // Exceeds the limit "Entries under a model's folder that are compared".
    #[test]
    fn a_folder_with_too_many_entries_matches_nothing_and_has_no_digest() {
        let folder = model_folder("1", "");
        let scan = || TreeFingerprint::new(folder.path(), TreeScope::Whole, TreeOrigin::Original);
        assert!(scan().matches(&scan()));
        for number in 0..100 {
            fs::write(folder.path().join(number.to_string()), "").unwrap();
        }
        assert!(!scan().matches(&scan()));
        assert_eq!(scan().digest(), None);
    }

    #[test]
    fn a_digest_is_never_of_files_that_came_later() {
        let folder = model_folder("1", "");
        let scan = || {
            TreeFingerprint::before_reading(folder.path(), TreeScope::Common, TreeOrigin::Original)
        };
        let hashed_before = scan();
        let hashed_after = scan();
        let original_digest = hashed_before.digest().unwrap();
        fs::write(folder.path().join("weights"), "2").unwrap();
        assert_eq!(hashed_before.digest(), Some(original_digest));
        assert_eq!(hashed_after.digest(), None);
    }
}
