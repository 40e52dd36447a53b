//! Where one load reads a model's config and files.

use std::{path::PathBuf, sync::Arc};

use crate::{files::TreeOrigin, scratch::Scratch};

/// A model's folder, and the config that replaces the one in it, if any.
#[derive(Clone)]
pub(super) struct ModelSource {
    /// The model's folder. The path is empty for a model that is only a config, and such a model has
    /// one version, whose path is empty too.
    pub folder: PathBuf,
    /// A config in JSON to use in place of the folder's.
    pub config: Option<String>,
    /// The temporary folder that holds the files, if a client sent them or they were downloaded.
    pub temporary: Option<Arc<Scratch>>,
    /// Whether a load call carried the config.
    pub has_sent_config: bool,
    /// Whether a load call carried the files too.
    pub has_sent_files: bool,
}

impl ModelSource {
    /// Returns the source of a model that is read from its folder as it is.
    pub fn from_folder(folder: PathBuf) -> Self {
        Self {
            folder,
            config: None,
            temporary: None,
            has_sent_config: false,
            has_sent_files: false,
        }
    }

    pub fn has_folder(&self) -> bool {
        !self.folder.as_os_str().is_empty()
    }

    /// Returns whether the files are the user's own, or a copy that only this server writes.
    pub fn origin(&self) -> TreeOrigin {
        if self.temporary.is_some() { TreeOrigin::PrivateCopy } else { TreeOrigin::Original }
    }
}
