//! A private copy of a model's files as they were loaded, so that a restart runs the same model.
//!
//! Worker processes see the model's real folder, as in Triton, but import their modules from the
//! copy. If a file has changed since the load, or another program has added a file, a restarted
//! worker gets the copy as its folder too.

use std::{
    cell::RefCell,
    collections::HashSet,
    fs, io,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

use despina_core::{
    files::{FileListing, FileStamp, Kind, is_incidental, is_log},
    repository::version_number,
    scratch::Scratch,
};
use despina_tensor::{Error, Result};

/// The limits of the copy of each folder. The remaining files, such as large weights, are linked
/// to, and must then not change.
const MAX_COPIED_BYTES: u64 = 256 << 20;
const MAX_COPIED_FILES: usize = 10_000;

/// The state of all the files that one model was loaded from.
#[derive(Default)]
pub struct Snapshot {
    folders: Vec<CodeFolder>,
    /// The files that have no copy, and so must be unchanged for a restart.
    uncopied_files: Vec<(PathBuf, FileStamp)>,
    /// The folders that have no copy, and so must have no new file for a restart.
    uncopied_folders: Vec<FolderContents>,
}

/// The files that a folder held at the load.
#[derive(Clone)]
struct FolderContents {
    root: PathBuf,
    /// The files' paths, relative to `root`.
    paths: HashSet<PathBuf>,
    /// The model's version folder. The folders of its other versions are excluded.
    version_folder: PathBuf,
    /// The model's environment, which is excluded too.
    environment: Option<PathBuf>,
}

/// A folder that the model imports code from.
struct CodeFolder {
    original: PathBuf,
    /// The folder's copy, or `None` if workers read the original as it is.
    copy: Option<FolderCopy>,
}

struct FolderCopy {
    /// The copy's folder, which is inside `scratch` and has the original's name.
    path: PathBuf,
    scratch: Scratch,
    /// The original files that the copy has. If one of them changes, a restart uses the copy.
    files: Vec<(PathBuf, FileStamp)>,
    contents: FolderContents,
    /// The links that the copy needs in order to be complete. They are made when it is first used
    /// as a worker's folder.
    links: Vec<PendingLink>,
}

struct PendingLink {
    path: PathBuf,
    target: PathBuf,
}

/// The result of walking a folder once.
struct FolderScan {
    contents: FolderContents,
    listing: FileListing,
    /// The relative paths that [`FolderContents::excludes`] kept out of the listing.
    excluded: Vec<PathBuf>,
}

/// Where a worker finds its model's files.
#[derive(Clone, Copy, PartialEq)]
pub enum FileView {
    Original,
    Snapshot,
}

impl Snapshot {
    /// Adds a folder of code that nothing changes, and that therefore needs no copy.
    pub fn add_fixed_folder(&mut self, folder: &Path) {
        self.folders.push(CodeFolder { original: folder.to_owned(), copy: None });
    }

    /// Copies a model's or a backend's folder. Of a model's versions only `version_folder` is copied,
    /// and its `environment` is not copied.
    pub fn add_folder(&mut self, folder: &Path, version_folder: &Path, environment: Option<&Path>) {
        let scan = FolderScan::new(folder, version_folder, environment);
        let copy = match self.copy_folder(&scan) {
            Ok(copy) => Some(copy),
            Err(error) => {
                tracing::warn!(
                    "cannot keep a copy of {}: {error}; set TMPDIR, or its workers cannot be restarted once it changes",
                    folder.display()
                );
                self.require_all_unchanged(folder, &scan.listing);
                self.uncopied_folders.push(scan.contents);
                None
            }
        };
        self.folders.push(CodeFolder { original: folder.to_owned(), copy });
    }

    /// Adds a file or folder that is too large to copy, such as an environment. A restart fails if
    /// any of its files has changed.
    pub fn require_unchanged(&mut self, path: &Path) {
        self.require_all_unchanged(path, &FileListing::of(path, is_incidental));
    }

    /// Adds a file or folder of weights. A restart fails if any of its files has changed, and also
    /// if it has gained a file.
    pub fn add_weights(&mut self, path: &Path) {
        self.require_unchanged(path);
        self.uncopied_folders.push(FolderScan::new(path, Path::new(""), None).contents);
    }

    fn require_all_unchanged(&mut self, root: &Path, listing: &FileListing) {
        self.uncopied_files
            .extend(listing.files().map(|(entry, stamp)| (entry.under(root), stamp)));
    }

    fn copy_folder(&mut self, scan: &FolderScan) -> io::Result<FolderCopy> {
        let FolderScan { contents, listing, excluded } = scan;
        let folder = &contents.root;
        let scratch = Scratch::new()?;
        let root = scratch.path().join(folder.file_name().unwrap_or("model".as_ref()));
        let mut links: Vec<_> = excluded
            .iter()
            .map(|path| PendingLink { path: root.join(path), target: folder.join(path) })
            .collect();
        for entry in &listing.entries {
            let path = entry.under(&root);
            match &entry.kind {
                Kind::Folder => fs::create_dir(path)?,
                Kind::SameFolder(first) => symlink(root.join(first), path)?,
                Kind::Other => links.push(PendingLink { path, target: entry.under(folder) }),
                Kind::File(_) => {}
            }
        }

        // The limits are spent on Python source first, then on small files, and on caches last.
        let mut by_priority: Vec<_> = listing.files().collect();
        by_priority.sort_by_key(|(entry, stamp)| {
            let is_source = entry.path.extension().is_some_and(|extension| extension == "py");
            (is_incidental(&entry.path), !is_source, stamp.byte_size)
        });
        let mut files = Vec::new();
        let mut bytes_left = MAX_COPIED_BYTES;
        for (count, (entry, stamp)) in by_priority.into_iter().enumerate() {
            let original = entry.under(folder);
            let fits = count < MAX_COPIED_FILES && stamp.byte_size <= bytes_left;
            if fits && copy_unchanged(&original, &entry.under(&root), stamp) {
                bytes_left -= stamp.byte_size;
                files.push((original, stamp));
                continue;
            }
            // If the file is itself a link, its present target may outlast the link.
            let target = original.canonicalize().unwrap_or_else(|_| original.clone());
            links.push(PendingLink { path: entry.under(&root), target: target.clone() });
            if !is_incidental(&entry.path) {
                self.uncopied_files.push((target, stamp));
                files.push((original, stamp));
            }
        }
        Ok(FolderCopy { path: root, scratch, files, contents: contents.clone(), links })
    }

    /// Returns where a restarted worker finds the files as they were loaded, or an error if some of
    /// them are lost. `created` lists the paths that the model itself has added, which do not count.
    pub fn view_for_restart(&self, created: &HashSet<PathBuf>) -> Result<FileView> {
        if let Some(file) = first_changed(&self.uncopied_files) {
            return Err(Error::unavailable(format!(
                "{} has changed since the model was loaded, and no copy was kept; load the model again",
                file.display()
            )));
        }
        let find_added =
            |contents: &FolderContents| contents.find_added_file(created, is_incidental);
        if let Some(file) = self.uncopied_folders.iter().find_map(find_added) {
            return Err(Error::unavailable(format!(
                "{} was added after the model was loaded, and no copy was kept; remove it, or load the model again",
                file.display()
            )));
        }
        let original_differs = |copy: &FolderCopy| {
            first_changed(&copy.files).is_some()
                || copy.contents.find_added_file(created, |_| false).is_some()
        };
        if !self.folders.iter().filter_map(|folder| folder.copy.as_ref()).any(original_differs) {
            return Ok(FileView::Original);
        }
        for folder in &self.folders {
            if let Some(copy) = &folder.copy {
                copy.make_links(&folder.original);
            }
        }
        Ok(FileView::Snapshot)
    }

    /// Returns the path that one of the model's files or folders has in `view`.
    pub fn locate(&self, path: &Path, view: FileView) -> PathBuf {
        if view == FileView::Snapshot {
            for CodeFolder { original, copy } in &self.folders {
                if let (Ok(relative), Some(copy)) = (path.strip_prefix(original), copy) {
                    // Unlike `join`, this adds no trailing slash when `relative` is empty.
                    return copy.path.components().chain(relative.components()).collect();
                }
            }
        }
        path.to_owned()
    }

    /// Returns, for each folder, the path that a worker sees and the path that it imports from.
    pub fn import_folders(&self, view: FileView) -> Vec<(String, String)> {
        let path_in =
            |folder: &CodeFolder, view| self.locate(&folder.original, view).display().to_string();
        let both_paths = |folder| (path_in(folder, view), path_in(folder, FileView::Snapshot));
        self.folders.iter().map(both_paths).collect()
    }
}

impl FolderScan {
    fn new(root: &Path, version_folder: &Path, environment: Option<&Path>) -> Self {
        let mut contents = FolderContents {
            root: root.to_owned(),
            paths: HashSet::new(),
            version_folder: version_folder.to_owned(),
            environment: environment.map(Path::to_owned),
        };
        let excluded = RefCell::new(Vec::new());
        let listing = FileListing::of(root, |path| {
            let is_excluded = contents.excludes(path);
            if is_excluded {
                excluded.borrow_mut().push(path.to_owned());
            }
            is_excluded
        });
        contents.paths.extend(listing.files().map(|(entry, _)| entry.path.clone()));
        Self { contents, listing, excluded: excluded.into_inner() }
    }
}

impl FolderContents {
    /// Returns whether a relative path is another version's folder, a log, or the environment.
    fn excludes(&self, path: &Path) -> bool {
        let location = self.root.join(path);
        let is_other_version = self.version_folder.parent() == Some(&self.root)
            && location != self.version_folder
            && version_number(&path.to_string_lossy(), &location).is_some();
        is_other_version || is_log(path) || self.environment.as_ref() == Some(&location)
    }

    /// Finds a new file that the model has not `created` itself. An empty file does not count,
    /// since it holds nothing to serve, and is how other programs signal to a running model.
    fn find_added_file(
        &self,
        created: &HashSet<PathBuf>,
        skips: fn(&Path) -> bool,
    ) -> Option<PathBuf> {
        let listing = FileListing::of(&self.root, |path| skips(path) || self.excludes(path));
        listing
            .files()
            .filter(|(entry, stamp)| stamp.byte_size > 0 && !self.paths.contains(&entry.path))
            .map(|(entry, _)| entry.under(&self.root))
            .find(|file| !file.ancestors().any(|path| created.contains(path)))
    }
}

impl FolderCopy {
    /// Completes the copy with its links. The original's neighbours get links too, for a model that
    /// reaches them by a relative path.
    fn make_links(&self, original: &Path) {
        // Errors are ignored. A link exists already after an earlier restart, and if a link is
        // really missing, the model reports the file that it lacks.
        for link in &self.links {
            let _ = symlink(&link.target, &link.path);
        }
        let Some(parent) = original.parent() else { return };
        for neighbour in fs::read_dir(parent).into_iter().flatten().flatten() {
            let _ = symlink(neighbour.path(), self.scratch.path().join(neighbour.file_name()));
        }
    }
}

/// Returns the first of the files that no longer has its stamp.
fn first_changed(files: &[(PathBuf, FileStamp)]) -> Option<&Path> {
    let (file, _) = files.iter().find(|(file, stamp)| FileStamp::of(file) != Some(*stamp))?;
    Some(file)
}

/// Copies a file. Returns whether `copy` now holds the file as it was when it had `stamp`.
fn copy_unchanged(original: &Path, copy: &Path, stamp: FileStamp) -> bool {
    let is_copied = fs::copy(original, copy).is_ok() && FileStamp::of(original) == Some(stamp);
    if !is_copied {
        let _ = fs::remove_file(copy);
    }
    is_copied
}
