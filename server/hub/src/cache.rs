//! The layout of one repository in the hub's cache: `blobs/ETAG` holds content,
//! `snapshots/COMMIT/PATH` links to it, and `refs/REVISION` names a commit.

use std::{
    fs::{self, File},
    io::{ErrorKind, Result, Write},
    os::unix::fs::{PermissionsExt, symlink},
    path::{Path, PathBuf},
};

use crate::HubFile;

pub struct RepoCache<'a> {
    root: &'a Path,
    name: String,
    file: &'a HubFile,
}

impl<'a> RepoCache<'a> {
    pub fn new(root: &'a Path, file: &'a HubFile) -> Self {
        Self { root, name: format!("models--{}", file.repo.replace('/', "--")), file }
    }

    pub fn find(&self) -> Option<PathBuf> {
        Some(self.snapshot(&self.commit())).filter(|path| path.is_file())
    }

    /// Of the revision's files, in its top folder and those directly below.
    pub fn paths(&self) -> Vec<String> {
        let root = self.folder("snapshots").join(self.commit());
        let list = |folder: &Path| {
            Vec::from_iter(
                fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()),
            )
        };
        let paths = list(&root)
            .into_iter()
            .flat_map(|path| if path.is_dir() { list(&path) } else { vec![path] });
        paths.filter_map(|path| Some(path.strip_prefix(&root).ok()?.to_str()?.to_owned())).collect()
    }

    pub fn is_known_absent(&self) -> bool {
        self.absence().exists()
    }

    pub fn note_absent(&self) -> Result<()> {
        self.absence().parent().map_or(Ok(()), fs::create_dir_all)?;
        fs::write(self.absence(), "")
    }

    fn absence(&self) -> PathBuf {
        self.folder(".no_exist").join(self.commit()).join(&self.file.path)
    }

    pub fn reference(&self) -> PathBuf {
        self.folder("refs").join(&self.file.revision)
    }

    fn commit(&self) -> String {
        let commit = fs::read_to_string(self.reference());
        commit.as_deref().map_or(&*self.file.revision, str::trim).to_owned()
    }

    pub fn blob(&self, etag: &str) -> PathBuf {
        self.folder("blobs").join(etag)
    }

    /// Waits for any other process that is downloading the blob, and keeps the rest out.
    pub fn lock(&self, etag: &str) -> Result<File> {
        let locks = self.root.join(".locks").join(&self.name);
        fs::create_dir_all(&locks)?;
        fs::create_dir_all(self.folder("blobs"))?;
        let lock = File::create(locks.join(format!("{etag}.lock")))?;
        lock.lock()?;
        Ok(lock)
    }

    /// Makes a finished blob appear under the file's path.
    pub fn publish(&self, etag: &str, commit: &str) -> Result<PathBuf> {
        let path = self.snapshot(commit);
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        let up = "../".repeat(self.file.path.split('/').count() + 1);
        match symlink(format!("{up}blobs/{etag}"), &path) {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error),
            _ => {}
        }
        if commit != self.file.revision && commit != self.commit() {
            let refs = self.folder("refs");
            fs::create_dir_all(&refs)?;
            let mut new = tempfile::Builder::new()
                .permissions(PermissionsExt::from_mode(0o666))
                .tempfile_in(&refs)?;
            new.write_all(commit.as_bytes())?;
            new.persist(self.reference())?;
        }
        Ok(path)
    }

    fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder("snapshots").join(commit).join(&self.file.path)
    }

    fn folder(&self, part: &str) -> PathBuf {
        self.root.join(&self.name).join(part)
    }
}
