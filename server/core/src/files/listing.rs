//! Everything under one path, with enough about each file to tell when it has changed.

use std::{
    collections::HashMap,
    fs::{self, Metadata},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

/// Symbolic links are followed, and one of them may lead to a whole disk.
const MAX_ENTRIES: usize = if cfg!(test) { 100 } else { 1_000_000 };

pub struct Listing {
    /// The root is first, and each folder is followed by its contents, in the order of their names.
    pub entries: Vec<Entry>,
    /// False if there were too many entries to list.
    pub is_whole: bool,
}

pub struct Entry {
    /// Relative to the root, whose own path is empty.
    pub path: PathBuf,
    pub kind: Kind,
}

#[derive(Hash)]
pub enum Kind {
    File(Stamp),
    Folder,
    /// A link to the folder that is listed under this path.
    SameFolder(PathBuf),
    /// A link to nothing, a socket, a pipe or a device.
    Other,
}

/// Differs after any write to a file, and after its replacement. The inode and the change time give
/// away a copy that has kept the old size and modification time.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Stamp {
    pub byte_size: u64,
    inode: u64,
    modified: (i64, i64),
    changed: (i64, i64),
}

impl Listing {
    /// Leaves out each entry whose relative path `skips` takes, with its contents. Python's bytecode is
    /// always left out, because running a model must not look like a change to it.
    pub fn of(root: &Path, skips: impl Fn(&Path) -> bool) -> Self {
        let mut entries = Vec::new();
        let mut folders = HashMap::new();
        let mut waiting = vec![PathBuf::new()];
        while entries.len() < MAX_ENTRIES
            && let Some(path) = waiting.pop()
        {
            let location = Entry::join(root, &path);
            let kind = match fs::metadata(&location) {
                Ok(found) if found.is_file() => Kind::File(Stamp::from(&found)),
                Ok(found) if found.is_dir() => {
                    let first = folders.entry((found.dev(), found.ino())).or_insert(path.clone());
                    if *first == path { Kind::Folder } else { Kind::SameFolder(first.clone()) }
                }
                _ => Kind::Other,
            };
            if matches!(kind, Kind::Folder) {
                let inside = fs::read_dir(&location).into_iter().flatten().flatten();
                let mut names = Vec::from_iter(inside.map(|entry| entry.file_name()));
                names.retain(|name| name != "__pycache__");
                names.sort_unstable();
                let paths = names.iter().rev().map(|name| path.join(name));
                waiting.extend(paths.filter(|path| !skips(path)));
            }
            entries.push(Entry { path, kind });
        }
        Self { entries, is_whole: waiting.is_empty() }
    }

    pub fn files(&self) -> impl Iterator<Item = (&Entry, Stamp)> {
        self.entries.iter().filter_map(|entry| match entry.kind {
            Kind::File(stamp) => Some((entry, stamp)),
            _ => None,
        })
    }
}

impl Entry {
    /// Where it is, if `root` is what was listed.
    pub fn under(&self, root: &Path) -> PathBuf {
        Self::join(root, &self.path)
    }

    /// Joining an empty path would add a slash, which a root that is a file cannot have.
    fn join(root: &Path, path: &Path) -> PathBuf {
        if path.as_os_str().is_empty() { root.to_owned() } else { root.join(path) }
    }
}

impl Stamp {
    pub fn of(file: &Path) -> Option<Self> {
        fs::metadata(file).ok().as_ref().map(Self::from)
    }

    /// For a file that only we write, and whose change time moves when we make a hard link to it.
    pub(super) fn without_change_time(self) -> Self {
        Self { changed: (0, 0), ..self }
    }

    /// For how much longer another write could give the file the same times, since the clock of a file
    /// system moves in steps.
    pub(super) fn ambiguous_for(self, now: SystemTime) -> Duration {
        let (seconds, nanoseconds) = self.changed;
        let step = Duration::from_millis(if nanoseconds == 0 { 2000 } else { 10 });
        let changed = Duration::new(seconds.max(0) as u64, nanoseconds as u32);
        let now = now.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        step.saturating_sub(now.abs_diff(changed))
    }
}

impl From<&Metadata> for Stamp {
    fn from(file: &Metadata) -> Self {
        Self {
            byte_size: file.len(),
            inode: file.ino(),
            modified: (file.mtime(), file.mtime_nsec()),
            changed: (file.ctime(), file.ctime_nsec()),
        }
    }
}

/// Whether a relative path is of the kind that other programs keep writing beside a model: a log, or
/// something hidden, such as `.git` or an editor's swap file.
pub fn is_incidental(path: &Path) -> bool {
    is_log(path) || path.iter().any(|name| name.as_encoded_bytes().starts_with(b"."))
}

pub fn is_log(path: &Path) -> bool {
    path.extension().is_some_and(|ending| ending == "log" || ending == "lock")
        || path.ends_with("nohup.out")
}
