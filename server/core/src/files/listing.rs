//! Lists everything under one path, with enough about each file to tell when it has changed.

use std::{
    collections::HashMap,
    fs::{self, Metadata},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

/// The most entries that are listed. Symbolic links are followed, and one of them may lead to a whole disk.
const MAX_ENTRIES: usize = if cfg!(test) { 100 } else { 1_000_000 };

/// The files and folders under a root, at any depth.
pub struct FileListing {
    /// The root is first, and each folder is followed by its contents, in the order of their names.
    pub entries: Vec<Entry>,
    /// Whether every entry is listed, which is not so if there were too many.
    pub is_whole: bool,
}

/// One file or folder of a listing.
pub struct Entry {
    /// The path relative to the root, whose own path is empty.
    pub path: PathBuf,
    pub kind: Kind,
}

/// What an entry is, after any symbolic link has been followed.
#[derive(Hash)]
pub enum Kind {
    File(FileStamp),
    Folder,
    /// A link to the folder that is listed under this path.
    SameFolder(PathBuf),
    /// A link to nothing, a socket, a pipe or a device.
    Other,
}

/// The part of a file's metadata that differs after any write to the file, and after its replacement. The
/// inode and the change time reveal a copy that has kept the old size and modification time.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct FileStamp {
    pub byte_size: u64,
    inode: u64,
    /// The modification time, in seconds and nanoseconds.
    modified: (i64, i64),
    /// The time of the last change to the inode, in seconds and nanoseconds.
    changed: (i64, i64),
}

impl FileListing {
    /// Lists `root`, and leaves out each entry for whose relative path `skips` is true, with its contents.
    /// Bytecode caches are always left out, because running a model must not look like a change to it.
    pub fn of(root: &Path, skips: impl Fn(&Path) -> bool) -> Self {
        let mut entries = Vec::new();
        // The first path at which each folder was met, so that a link cannot lead in a circle.
        let mut first_paths = HashMap::new();
        let mut unvisited = vec![PathBuf::new()];
        while entries.len() < MAX_ENTRIES
            && let Some(path) = unvisited.pop()
        {
            let location = Entry::join(root, &path);
            let kind = match fs::metadata(&location) {
                Ok(metadata) if metadata.is_file() => Kind::File(FileStamp::from(&metadata)),
                Ok(metadata) if metadata.is_dir() => {
                    let identity = (metadata.dev(), metadata.ino());
                    let first = first_paths.entry(identity).or_insert(path.clone());
                    if *first == path { Kind::Folder } else { Kind::SameFolder(first.clone()) }
                }
                _ => Kind::Other,
            };
            if matches!(kind, Kind::Folder) {
                let children = fs::read_dir(&location).into_iter().flatten().flatten();
                let mut names: Vec<_> = children.map(|child| child.file_name()).collect();
                names.retain(|name| name != "__pycache__");
                names.sort_unstable();
                // The stack is popped from its end, so the first name is pushed last.
                let paths = names.iter().rev().map(|name| path.join(name));
                unvisited.extend(paths.filter(|path| !skips(path)));
            }
            entries.push(Entry { path, kind });
        }
        Self { entries, is_whole: unvisited.is_empty() }
    }

    /// Returns the regular files, each with its stamp.
    pub fn files(&self) -> impl Iterator<Item = (&Entry, FileStamp)> {
        self.entries.iter().filter_map(|entry| match entry.kind {
            Kind::File(stamp) => Some((entry, stamp)),
            _ => None,
        })
    }
}

impl Entry {
    /// Returns the entry's whole path, given the `root` that was listed.
    pub fn under(&self, root: &Path) -> PathBuf {
        Self::join(root, &self.path)
    }

    /// Joining an empty path would add a slash, which a root that is a file cannot have.
    fn join(root: &Path, path: &Path) -> PathBuf {
        if path.as_os_str().is_empty() { root.to_owned() } else { root.join(path) }
    }
}

impl FileStamp {
    /// Returns a file's stamp, or `None` if the file cannot be found.
    pub fn of(file: &Path) -> Option<Self> {
        fs::metadata(file).ok().as_ref().map(Self::from)
    }

    /// Returns the stamp to use for a file that only we write, and whose change time moves when we make a hard link to it.
    pub(super) fn without_change_time(self) -> Self {
        Self { changed: (0, 0), ..self }
    }

    /// Returns for how much longer another write could give the file the same times, since the clock of a file
    /// system moves in steps.
    pub(super) fn ambiguous_for(self, now: SystemTime) -> Duration {
        let (seconds, nanoseconds) = self.changed;
        // A time without a fraction suggests a file system such as FAT, whose step is two seconds.
        let step = Duration::from_millis(if nanoseconds == 0 { 2000 } else { 10 });
        let changed = Duration::new(seconds.max(0) as u64, nanoseconds as u32);
        let now = now.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        step.saturating_sub(now.abs_diff(changed))
    }
}

impl From<&Metadata> for FileStamp {
    fn from(file: &Metadata) -> Self {
        Self {
            byte_size: file.len(),
            inode: file.ino(),
            modified: (file.mtime(), file.mtime_nsec()),
            changed: (file.ctime(), file.ctime_nsec()),
        }
    }
}
