//! The places where models are kept, and which of them has a given model.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    path::PathBuf,
    sync::Arc,
};

use despina_base::spelling;
use despina_tensor::{Error, Quoted, Result};

use super::{folder, source::ModelSource};
use crate::{Name, scratch::Scratch};

/// One model repository, as `--model-repository` names it.
#[derive(Clone)]
pub enum RepositoryRoot {
    Folder(PathBuf),
    Bucket(Arc<dyn Bucket>),
}

/// A repository in object storage. It is displayed as its URL.
pub trait Bucket: fmt::Display + Send + Sync {
    /// Returns the names of the bucket's models.
    fn names(&self) -> Result<Vec<String>>;

    /// Returns a folder in which `name` is a whole copy of the model, and is never changed. The result
    /// is the same folder for as long as the model's objects stay the same.
    fn copy(&self, name: &str) -> Result<Arc<Scratch>>;
}

/// For each model, the repositories that have it. The list is empty for a model that has no folder.
pub(super) type ModelLocations = BTreeMap<Name, Vec<RepositoryRoot>>;

/// All the repositories of a server, and the models that are in none.
pub(super) struct Roots {
    roots: Vec<RepositoryRoot>,
    /// The models that have no folder, with their configs in JSON.
    pub folderless: BTreeMap<Name, String>,
}

impl Roots {
    /// Drops the repositories that are named twice, and checks that each folder can be read.
    pub fn open(
        mut roots: Vec<RepositoryRoot>,
        folderless: BTreeMap<Name, String>,
    ) -> Result<Self> {
        for name in folderless.keys() {
            folder::check_name(name).map_err(|error| error.context(Quoted(name)))?;
        }
        let mut seen = BTreeSet::new();
        roots.retain(|root| match root {
            RepositoryRoot::Folder(path) => {
                seen.insert(path.canonicalize().unwrap_or_else(|_| path.clone()))
            }
            RepositoryRoot::Bucket(bucket) => seen.insert(bucket.to_string().into()),
        });
        // A bucket is first asked when the models load, where a signal can end the wait.
        for root in roots.iter().filter(|root| matches!(root, RepositoryRoot::Folder(_))) {
            root.model_names()?;
        }
        Ok(Self { roots, folderless })
    }

    /// Lists every model.
    pub fn scan(&self) -> Result<ModelLocations> {
        let mut locations: ModelLocations =
            self.folderless.keys().map(|name| (name.clone(), Vec::new())).collect();
        for root in &self.roots {
            for name in root.model_names()? {
                locations.entry(name).or_default().push(root.clone());
            }
        }
        Ok(locations)
    }

    /// Looks for one model, at a cost that does not grow with the number of other models' folders.
    pub fn find(&self, name: &Name) -> Result<ModelLocations> {
        let mut locations = ModelLocations::new();
        if self.folderless.contains_key(name) {
            locations.insert(name.clone(), Vec::new());
        }
        for root in &self.roots {
            if root.has_model(name)? {
                locations.entry(name.clone()).or_default().push(root.clone());
            }
        }
        Ok(locations)
    }

    /// Looks for one model. If it is missing, lists all the others, so that an error can suggest one.
    pub fn find_or_scan(&self, name: &Name) -> Result<ModelLocations> {
        let locations = self.find(name)?;
        if locations.is_empty() { self.scan() } else { Ok(locations) }
    }

    /// Returns whether [locating](Self::locate) the model takes a call to an object store.
    pub fn is_in_bucket(&self, name: &str, locations: &ModelLocations) -> bool {
        matches!(locations.get(name).map(Vec::as_slice), Some([RepositoryRoot::Bucket(_)]))
    }

    /// Returns a model's source. If the model is in a bucket and has changed, this downloads it.
    pub fn locate(&self, name: &str, locations: &ModelLocations) -> Result<ModelSource> {
        let Some(roots) = locations.get(name) else {
            let advice = spelling::advice(name, locations.keys().map(Name::as_str));
            let error = Error::invalid("no repository has a folder of that name");
            return Err(error.with_advice(advice));
        };
        let config = self.folderless.get(name).cloned();
        match &roots[..] {
            [] => Ok(ModelSource { config, ..ModelSource::from_folder(PathBuf::new()) }),
            [.., root] if config.is_some() => Err(Error::invalid(format!(
                "{root}/{name} has that name too; serve this one as NAME=SOURCE"
            ))),
            [RepositoryRoot::Folder(root)] => Ok(ModelSource::from_folder(root.join(name))),
            [RepositoryRoot::Bucket(bucket)] => {
                let copy = bucket.copy(name)?;
                let folder = copy.path().join(name);
                Ok(ModelSource { temporary: Some(copy), ..ModelSource::from_folder(folder) })
            }
            roots => {
                let folders: Vec<_> = roots.iter().map(|root| format!("{root}/{name}")).collect();
                Err(Error::invalid(format!(
                    "it is in more than one repository, at {folders:?}; rename all but one"
                )))
            }
        }
    }
}

impl RepositoryRoot {
    fn has_model(&self, name: &Name) -> Result<bool> {
        match self {
            Self::Folder(root) => folder::has_model(root, name),
            Self::Bucket(_) => Ok(self.model_names()?.contains(name)),
        }
    }

    fn model_names(&self) -> Result<Vec<Name>> {
        match self {
            Self::Folder(root) => {
                Ok(folder::model_folders(root)?.into_iter().map(|(name, _)| name).collect())
            }
            Self::Bucket(bucket) => {
                let names = bucket.names()?.into_iter();
                Ok(names.filter(|name| folder::check_name(name).is_ok()).map(Name::from).collect())
            }
        }
    }
}

impl fmt::Display for RepositoryRoot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            // Going through the components drops a trailing slash.
            Self::Folder(path) => path.components().as_path().display().fmt(f),
            Self::Bucket(bucket) => bucket.fmt(f),
        }
    }
}
