//! A private copy of a model's files as they were loaded.
//!
//! Workers see the model's real folder, as in Triton, and import their modules from the copy. A worker
//! that is restarted after a file has changed, or another program has added one, gets the copy as its
//! folder.

use std::{
    collections::HashSet,
    fs, io,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

use despina_core::{
    files::{Entry, Kind, Listing, Stamp, is_incidental, is_log},
    repository::version_number,
    scratch::Scratch,
};
use despina_tensor::{Error, Result};

/// For each folder. The rest, such as large weights, is linked to, and must then not change.
const MAX_COPIED_BYTES: u64 = 256 << 20;
const MAX_COPIED_FILES: usize = 10_000;

#[derive(Default)]
pub struct Snapshot {
    folders: Vec<Folder>,
    /// A restart needs these as they were, and has no copy of them.
    needed: Vec<(PathBuf, Stamp)>,
    /// A restart needs these without any new file.
    uncopied: Vec<Contents>,
}

/// Which paths a folder had.
#[derive(Clone)]
struct Contents {
    root: PathBuf,
    paths: HashSet<PathBuf>,
    version_folder: PathBuf,
    environment: Option<PathBuf>,
}

struct Folder {
    original: PathBuf,
    /// `None` if the original is read as it is.
    copy: Option<Copy>,
}

struct Copy {
    /// It has the original's name, inside `scratch`.
    path: PathBuf,
    scratch: Scratch,
    /// Each original file that the copy can stand in for.
    files: Vec<(PathBuf, Stamp)>,
    contents: Contents,
    /// Each place in the copy that is to be a link, with its target. They are made when first needed.
    links: Vec<(PathBuf, PathBuf)>,
}

/// Where a worker finds its model's files.
#[derive(Clone, Copy, PartialEq)]
pub enum View {
    Original,
    Copy,
}

impl Snapshot {
    /// Adds a folder of code that nothing changes.
    pub fn add_fixed(&mut self, folder: &Path) {
        self.folders.push(Folder { original: folder.to_owned(), copy: None });
    }

    /// Adds a model's or a backend's folder. Of its versions only `version_folder` is copied, and
    /// `environment` is left to the interpreter.
    pub fn add(&mut self, folder: &Path, version_folder: &Path, environment: Option<&Path>) {
        let (contents, listing, left_out) = Contents::of(folder, version_folder, environment);
        let copy = self.copy(&contents, &listing, &left_out);
        let copy = copy.inspect_err(|error| {
            tracing::warn!(
                "cannot keep a copy of {}: {error}; set TMPDIR, or its workers cannot be restarted once it changes",
                folder.display()
            );
            self.need_all(folder, &listing);
            self.uncopied.push(contents);
        });
        self.folders.push(Folder { original: folder.to_owned(), copy: copy.ok() });
    }

    /// Adds a file or folder that is too large to copy, such as an environment.
    pub fn add_needed(&mut self, path: &Path) {
        self.need_all(path, &Listing::of(path, is_incidental));
    }

    /// Adds a file or folder of weights, which may also gain no file.
    pub fn add_weights(&mut self, path: &Path) {
        self.add_needed(path);
        self.uncopied.push(Contents::of(path, Path::new(""), None).0);
    }

    fn need_all(&mut self, root: &Path, listing: &Listing) {
        self.needed.extend(listing.files().map(|(entry, stamp)| (entry.under(root), stamp)));
    }

    fn copy(
        &mut self,
        contents: &Contents,
        listing: &Listing,
        left_out: &[PathBuf],
    ) -> io::Result<Copy> {
        let folder = &contents.root;
        let scratch = Scratch::new()?;
        let root = scratch.path().join(folder.file_name().unwrap_or("model".as_ref()));
        let mut links = Vec::from_iter(left_out.iter().map(|it| (root.join(it), folder.join(it))));
        for entry in &listing.entries {
            match &entry.kind {
                Kind::Folder => fs::create_dir(entry.under(&root))?,
                Kind::SameFolder(first) => symlink(root.join(first), entry.under(&root))?,
                Kind::Other => links.push((entry.under(&root), entry.under(folder))),
                Kind::File(_) => {}
            }
        }
        let mut by_priority = Vec::from_iter(listing.files());
        by_priority.sort_by_key(|(Entry { path, .. }, stamp)| {
            let is_source = path.extension().is_some_and(|ending| ending == "py");
            (is_incidental(path), !is_source, stamp.byte_size)
        });
        let mut files = Vec::new();
        let mut room = MAX_COPIED_BYTES;
        for (count, (entry, stamp)) in by_priority.into_iter().enumerate() {
            let original = entry.under(folder);
            let fits = count < MAX_COPIED_FILES && stamp.byte_size <= room;
            if fits && copy_unchanged(&original, &entry.under(&root), stamp) {
                room -= stamp.byte_size;
                files.push((original, stamp));
                continue;
            }
            // If the file is itself a link, what it leads to now may outlast it.
            let target = original.canonicalize().unwrap_or_else(|_| original.clone());
            links.push((entry.under(&root), target.clone()));
            if !is_incidental(&entry.path) {
                self.needed.push((target, stamp));
                files.push((original, stamp));
            }
        }
        Ok(Copy { path: root, scratch, files, contents: contents.clone(), links })
    }

    /// Where a restarted worker finds the files as they were loaded. Fails if some are lost.
    /// `created` is what the model itself has added.
    pub fn view(&self, created: &HashSet<PathBuf>) -> Result<View> {
        let has_changed = |(file, stamp): &&(PathBuf, Stamp)| Stamp::of(file) != Some(*stamp);
        if let Some((file, _)) = self.needed.iter().find(has_changed) {
            return Err(Error::unavailable(format!(
                "{} has changed since the model was loaded, and no copy was kept; load the model again",
                file.display()
            )));
        }
        if let Some(file) = self.uncopied.iter().find_map(|it| it.added(created, is_incidental)) {
            return Err(Error::unavailable(format!(
                "{} was added after the model was loaded, and no copy was kept; remove it, or load the model again",
                file.display()
            )));
        }
        let copies =
            || self.folders.iter().filter_map(|it| Some((&it.original, it.copy.as_ref()?)));
        let differs = |copy: &Copy| {
            copy.files.iter().any(|file| has_changed(&file))
                || copy.contents.added(created, |_| false).is_some()
        };
        if !copies().any(|(_, copy)| differs(copy)) {
            return Ok(View::Original);
        }
        copies().for_each(|(original, copy)| copy.make_links(original));
        Ok(View::Copy)
    }

    /// Where a file or folder of the model's is in that view.
    pub fn locate(&self, path: &Path, view: View) -> PathBuf {
        let in_copy = |Folder { original, copy }: &Folder| {
            let inside = path.strip_prefix(original).ok()?;
            Some(copy.as_ref()?.path.components().chain(inside.components()).collect())
        };
        let found = self.folders.iter().filter(|_| view == View::Copy).find_map(in_copy);
        found.unwrap_or_else(|| path.to_owned())
    }

    /// Each folder as a worker sees it, with the one that it imports from.
    pub fn imports(&self, view: View) -> Vec<[String; 2]> {
        let pair = |folder: &Folder| {
            [view, View::Copy].map(|view| self.locate(&folder.original, view).display().to_string())
        };
        self.folders.iter().map(pair).collect()
    }
}

impl Contents {
    /// Also gives the listing, and the paths that it leaves out.
    fn of(
        root: &Path,
        version_folder: &Path,
        environment: Option<&Path>,
    ) -> (Self, Listing, Vec<PathBuf>) {
        let mut contents = Self {
            root: root.to_owned(),
            paths: HashSet::new(),
            version_folder: version_folder.to_owned(),
            environment: environment.map(Path::to_owned),
        };
        let left_out = std::cell::RefCell::new(Vec::new());
        let listing = Listing::of(root, |path| {
            contents.leaves_out(path).then(|| left_out.borrow_mut().push(path.to_owned())).is_some()
        });
        contents.paths.extend(listing.files().map(|(entry, _)| entry.path.clone()));
        (contents, listing, left_out.into_inner())
    }

    fn leaves_out(&self, path: &Path) -> bool {
        let location = self.root.join(path);
        let is_other_version = self.version_folder.parent() == Some(&self.root)
            && location != self.version_folder
            && version_number(&path.to_string_lossy(), &location).is_some();
        is_other_version || is_log(path) || self.environment.as_ref() == Some(&location)
    }

    /// A new file that the model has not `created`. An empty one does not count: it holds nothing to
    /// serve, and is how other programs signal to a running model.
    fn added(&self, created: &HashSet<PathBuf>, skips: fn(&Path) -> bool) -> Option<PathBuf> {
        let listing = Listing::of(&self.root, |path| skips(path) || self.leaves_out(path));
        listing
            .files()
            .filter(|(entry, stamp)| stamp.byte_size > 0 && !self.paths.contains(&entry.path))
            .map(|(entry, _)| entry.under(&self.root))
            .find(|file| !file.ancestors().any(|path| created.contains(path)))
    }
}

impl Copy {
    /// The original's neighbours get links too, for a model that reaches them by a relative path.
    fn make_links(&self, original: &Path) {
        let neighbours = original.parent().and_then(|parent| fs::read_dir(parent).ok());
        let neighbours = neighbours.into_iter().flatten().flatten();
        let neighbours = neighbours.map(|it| (self.scratch.path().join(it.file_name()), it.path()));
        for (place, target) in self.links.iter().cloned().chain(neighbours) {
            // It is there already after an earlier restart. Otherwise the model says what it lacks.
            let _ = symlink(target, place);
        }
    }
}

/// Gives whether `copy` now holds the file as it was when it had `stamp`.
fn copy_unchanged(original: &Path, copy: &Path, stamp: Stamp) -> bool {
    let is_copied = fs::copy(original, copy).is_ok() && Stamp::of(original) == Some(stamp);
    if !is_copied {
        let _ = fs::remove_file(copy);
    }
    is_copied
}
