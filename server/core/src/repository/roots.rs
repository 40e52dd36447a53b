//! Where models are kept, and which of those places has a given one.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    path::PathBuf,
    sync::Arc,
};

use despina_tensor::{Error, Quoted, Result};

use super::{folder, loader::Source};
use crate::{Name, scratch::Scratch, spelling};

/// A repository.
#[derive(Clone)]
pub enum Root {
    Folder(PathBuf),
    Bucket(Arc<dyn Bucket>),
}

/// A repository in object storage. It shows as its URL.
pub trait Bucket: fmt::Display + Send + Sync {
    fn names(&self) -> Result<Vec<String>>;

    /// A folder in which `name` is a whole copy of the model, and is never changed. The result is the
    /// same folder for as long as the model's objects are.
    fn copy(&self, name: &str) -> Result<Arc<Scratch>>;
}

/// For each model, the repositories that have it. One that has no folder is in none.
pub(super) type Found = BTreeMap<Name, Vec<Root>>;

pub(super) struct Roots {
    roots: Vec<Root>,
    /// Models that have no folder, with their configs in JSON.
    pub loose: BTreeMap<Name, String>,
}

impl Roots {
    pub fn open(mut roots: Vec<Root>, loose: BTreeMap<Name, String>) -> Result<Self> {
        for name in loose.keys() {
            folder::check_name(name).map_err(|error| error.context(Quoted(name)))?;
        }
        let mut seen = BTreeSet::new();
        roots.retain(|root| match root {
            Root::Folder(path) => seen.insert(path.canonicalize().unwrap_or_else(|_| path.clone())),
            Root::Bucket(bucket) => seen.insert(bucket.to_string().into()),
        });
        // A bucket is first asked when the models load, where a signal can end the wait.
        for root in roots.iter().filter(|root| matches!(root, Root::Folder(_))) {
            root.names()?;
        }
        Ok(Self { roots, loose })
    }

    pub fn scan(&self) -> Result<Found> {
        let mut found = Found::from_iter(self.loose.keys().map(|name| (name.clone(), Vec::new())));
        for root in &self.roots {
            for name in root.names()? {
                found.entry(name).or_default().push(root.clone());
            }
        }
        Ok(found)
    }

    /// [`Self::scan`] for one model, at a cost that does not grow with the folders of the others.
    pub fn find(&self, name: &Name) -> Result<Found> {
        let mut found = Found::new();
        if self.loose.contains_key(name) {
            found.insert(name.clone(), Vec::new());
        }
        for root in &self.roots {
            if root.has(name)? {
                found.entry(name.clone()).or_default().push(root.clone());
            }
        }
        Ok(found)
    }

    /// If the model is missing, gives all the others, among which may be the one that was meant.
    pub fn find_or_scan(&self, name: &Name) -> Result<Found> {
        let found = self.find(name)?;
        if found.is_empty() { self.scan() } else { Ok(found) }
    }

    /// Whether locating the model takes a call to a store.
    pub fn is_remote(&self, name: &str, found: &Found) -> bool {
        matches!(found.get(name).map(Vec::as_slice), Some([Root::Bucket(_)]))
    }

    /// Downloads the model, if it is in a bucket and has changed.
    pub fn locate(&self, name: &str, found: &Found) -> Result<Source> {
        let config = self.loose.get(name).cloned();
        let (folder, temporary) = match found.get(name).map(Vec::as_slice) {
            None => {
                let advice = spelling::advice(name, found.keys().map(Name::as_str));
                let problem = format!("no repository has a folder of that name; {advice}");
                return Err(Error::invalid(problem));
            }
            Some([]) => (PathBuf::new(), None),
            Some([.., root]) if config.is_some() => {
                let problem =
                    format!("{root}/{name} has that name too; serve this one as NAME=SOURCE");
                return Err(Error::invalid(problem));
            }
            Some([Root::Folder(root)]) => (root.join(name), None),
            Some([Root::Bucket(bucket)]) => {
                let copy = bucket.copy(name)?;
                (copy.path().join(name), Some(copy))
            }
            Some(roots) => {
                let folders = Vec::from_iter(roots.iter().map(|root| format!("{root}/{name}")));
                return Err(Error::invalid(format!(
                    "it is in more than one repository, at {folders:?}; rename all but one"
                )));
            }
        };
        Ok(Source { folder, config, temporary, is_sent: false, has_sent_files: false })
    }
}

impl Root {
    fn has(&self, name: &Name) -> Result<bool> {
        match self {
            Self::Folder(root) => folder::has_model(root, name),
            Self::Bucket(_) => Ok(self.names()?.contains(name)),
        }
    }

    fn names(&self) -> Result<Vec<Name>> {
        Ok(match self {
            Self::Folder(root) => folder::model_folders(root)?.into_iter().map(|it| it.0).collect(),
            Self::Bucket(bucket) => {
                let names = bucket.names()?.into_iter();
                names.filter(|name| folder::check_name(name).is_ok()).map(Name::from).collect()
            }
        })
    }
}

impl fmt::Display for Root {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Folder(path) => path.components().as_path().display().fmt(f),
            Self::Bucket(bucket) => bucket.fmt(f),
        }
    }
}
