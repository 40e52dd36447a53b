//! A file or folder as it was at one moment.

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
    listing::{Entry, Kind, Listing, is_incidental},
    writers::{self, Gaps},
};
use crate::repository::{CONFIG_FILE, version_number};

pub(crate) struct Tree {
    root: PathBuf,
    scope: Scope,
    /// It is part of a copy that the server has made, and that nothing else writes.
    is_copy: bool,
    /// A hash of every entry's path and stamp, or `None` if there were too many. In [`Scope::Common`]
    /// it leaves out the configs, which are compared by what they mean.
    all: Option<u64>,
    /// A hash of the entries that are not incidental.
    essential: u64,
    digest: OnceLock<Option<blake3::Hash>>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Scope {
    Whole,
    /// A model's folder, without its version folders and its documentation.
    Common,
    /// The files at the top of a model's folder that are meant for people.
    Documentation,
    /// A model's folder, without what is hidden at its top.
    Visible,
    /// Installed software. Only its changes matter, since equal installations differ in their bytes.
    Environment,
}

impl Tree {
    /// Any write that comes after this has returned will show as a change.
    pub fn before_reading(root: &Path, scope: Scope, is_copy: bool) -> Self {
        let (tree, listing) = Self::list(root, scope, is_copy);
        let now = SystemTime::now();
        let pause = listing.files().map(|(_, stamp)| stamp.ambiguous_for(now)).max();
        thread::sleep(pause.filter(|_| !is_copy).unwrap_or_default());
        tree
    }

    pub fn new(root: &Path, scope: Scope, is_copy: bool) -> Self {
        Self::list(root, scope, is_copy).0
    }

    /// The same place as it is now.
    pub fn again(&self) -> Self {
        Self::new(&self.root, self.scope, self.is_copy)
    }

    fn list(root: &Path, scope: Scope, is_copy: bool) -> (Self, Listing) {
        let root = path::absolute(root).unwrap_or_default();
        let listing = Listing::of(&root, |path| scope.skips(&root, path));
        let mut all = DefaultHasher::new();
        let mut essential = DefaultHasher::new();
        for Entry { path, kind } in &listing.entries {
            // In a copy, an unchanged file is another link to the one in the copy before.
            let kind = match kind {
                Kind::File(stamp) if is_copy => &Kind::File(stamp.without_change_time()),
                kind => kind,
            };
            if scope != Scope::Common || !(is_config(path) || is_draft_of_config(path)) {
                (path, kind).hash(&mut all);
            }
            if !is_incidental(path) {
                (path, kind).hash(&mut essential);
            }
        }
        let all = Some(all.finish()).filter(|_| listing.is_whole);
        let essential = essential.finish();
        (Self { root, scope, is_copy, all, essential, digest: OnceLock::new() }, listing)
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    pub fn is_environment(&self) -> bool {
        self.scope == Scope::Environment
    }

    /// Changes with every entry that is not [incidental](is_incidental).
    pub fn essential_hash(&self) -> u64 {
        self.essential
    }

    /// Changes with every entry that could be listed.
    pub fn full_hash(&self) -> u64 {
        self.all.unwrap_or(self.essential)
    }

    /// Whether the two are known to hold the very same files.
    pub fn matches(&self, other: &Self) -> bool {
        let is_same_place = self.root == other.root || (self.is_copy && other.is_copy);
        is_same_place && self.all.is_some() && self.all == other.all
    }

    /// Whether all that is essential to `other` is also essential to this.
    pub fn covers(&self, other: &Self) -> bool {
        other.root.strip_prefix(&self.root).is_ok_and(|path| {
            !self.root.as_os_str().is_empty()
                && (self.scope == Scope::Whole || !path.as_os_str().is_empty())
                && path.components().all(|part| matches!(part, Component::Normal(_)))
                && !path.ancestors().any(|path| self.scope.skips(&self.root, path))
                && !is_incidental(path)
        })
    }

    /// Fails if one of its files, as they are now, is still being written.
    pub fn check_finished(&self, gaps: Gaps) -> Result<()> {
        if self.is_copy || self.is_environment() {
            return Ok(());
        }
        let skips = |path: &Path| is_incidental(path) || self.scope.skips(&self.root, path);
        let listing = Listing::of(&self.root, skips);
        writers::check_finished(listing.files().map(|(entry, _)| entry.under(&self.root)), gaps)
    }

    /// A hash of its essential files' relative paths and contents, other than the model's config. The
    /// first call reads them, and gives `None` if they are no longer what they were.
    pub fn digest(&self) -> Option<blake3::Hash> {
        *self.digest.get_or_init(|| self.hash_contents())
    }

    fn hash_contents(&self) -> Option<blake3::Hash> {
        let mut hasher = blake3::Hasher::new();
        if self.is_environment() {
            return Some(hasher.finalize());
        }
        let (_, listing) = Self::list(&self.root, self.scope, self.is_copy);
        for (entry, _) in listing.files() {
            if (self.scope == Scope::Common && is_config(&entry.path)) || is_incidental(&entry.path)
            {
                continue;
            }
            let file = File::open(entry.under(&self.root)).ok()?;
            let content = blake3::Hasher::new().update_reader(file).ok()?.finalize();
            hasher.update(entry.path.as_os_str().as_encoded_bytes());
            hasher.update(&[0]).update(content.as_bytes());
        }
        (listing.is_whole && self.again().essential == self.essential).then(|| hasher.finalize())
    }
}

/// Whether a path in a model's folder is one of its configs. Other files under `configs` may be the
/// model's own.
pub(crate) fn is_config(path: &Path) -> bool {
    let is_named = path.parent() == Some(Path::new("configs"))
        && path.extension().is_some_and(|ending| ending == "pbtxt");
    is_named || path == Path::new(CONFIG_FILE)
}

/// Whether it is what an editor leaves beside the config, such as `.config.pbtxt.swp` or `config.pbtxt~`.
fn is_draft_of_config(path: &Path) -> bool {
    path.iter().count() == 1 && path.to_string_lossy().contains(CONFIG_FILE)
}

/// Whether a file's name is like `README.md`, `LICENSE` or `NOTICE.txt`.
pub(crate) fn is_documentation(path: &Path) -> bool {
    let Some(name) = path.file_name() else { return false };
    let name = name.to_string_lossy().to_ascii_lowercase();
    let stem = name.strip_suffix(".txt").unwrap_or(&name);
    [".md", ".rst"].iter().any(|ending| name.ends_with(ending))
        || ["readme", "license", "licence", "notice", "changelog", "copying"].contains(&stem)
}

impl Scope {
    fn skips(self, root: &Path, path: &Path) -> bool {
        let is_at_top = || path.iter().count() == 1;
        match self {
            Self::Whole | Self::Environment => false,
            Self::Common => {
                is_at_top()
                    && (version_number(&path.to_string_lossy(), &root.join(path)).is_some()
                        || !Self::Documentation.skips(root, path))
            }
            Self::Documentation => !(is_documentation(path) && root.join(path).is_file()),
            Self::Visible => is_at_top() && path.as_os_str().as_encoded_bytes().starts_with(b"."),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::{fs, os::unix::fs::symlink};

    use super::*;

    fn model(weights: &str, config: &str) -> tempfile::TempDir {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("weights"), weights).unwrap();
        fs::write(folder.path().join(CONFIG_FILE), config).unwrap();
        symlink(".", folder.path().join("loop")).unwrap();
        folder
    }

    #[test]
    fn a_digest_follows_contents_and_not_places_or_configs() {
        let digest = |weights, config| {
            Tree::new(model(weights, config).path(), Scope::Common, false).digest().unwrap()
        };
        assert_eq!(digest("1", "a"), digest("1", "b"));
        assert_ne!(digest("1", "a"), digest("2", "a"));
    }

    // Exceeds the limit "Entries under a model's folder that are compared".
    #[test]
    fn a_folder_with_too_many_entries_matches_nothing_and_has_no_digest() {
        let folder = model("1", "");
        let look = || Tree::new(folder.path(), Scope::Whole, false);
        assert!(look().matches(&look()));
        (0..100).for_each(|at| fs::write(folder.path().join(at.to_string()), "").unwrap());
        assert!(!look().matches(&look()));
        assert_eq!(look().digest(), None);
    }

    #[test]
    fn a_digest_is_never_of_files_that_came_later() {
        let folder = model("1", "");
        let [early, late] =
            [(); 2].map(|()| Tree::before_reading(folder.path(), Scope::Common, false));
        let loaded = early.digest().unwrap();
        fs::write(folder.path().join("weights"), "2").unwrap();
        assert_eq!((early.digest(), late.digest()), (Some(loaded), None));
    }
}
