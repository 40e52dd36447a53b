//! A second session for a crowded model, on which each instance has about one thread.
//!
//! ONNX Runtime fixes a session's threads when it opens it, and two sessions cannot share weights. So
//! the second is opened only when it is first wanted, and only for a model of modest size.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use despina_core::{backend::Context, scheduler::Narrow};
use despina_tensor::Error;

use crate::{OnnxPlan, Runner, Runtime, SessionOptions, instances};

const MAX_MODEL_BYTES: u64 = 1 << 30;
/// Each has working memory of its own. Any further threads are in their common pool.
const MAX_INSTANCES: usize = 16;
const MAX_FILES: usize = 4096;

/// The files in a graph's folder and below it, which may hold its weights: size, inode and last change.
#[derive(PartialEq)]
pub struct Stamp(Vec<(PathBuf, u64, u64, [i64; 2])>);

impl Stamp {
    /// `None` if they cannot be read, or are too much.
    pub fn of(file: &Path) -> Option<Self> {
        let (mut folders, mut files) = (vec![file.parent()?.to_owned()], Vec::new());
        while let Some(folder) = folders.pop() {
            for entry in fs::read_dir(folder).ok()? {
                let path = entry.ok()?.path();
                let found = fs::metadata(&path).ok().filter(|_| files.len() < MAX_FILES)?;
                folders.extend(found.is_dir().then(|| path.clone()));
                files.push((path, found.len(), found.ino(), [found.ctime(), found.ctime_nsec()]));
            }
        }
        files.sort_unstable();
        (files.iter().map(|it| it.1).sum::<u64>() <= MAX_MODEL_BYTES).then_some(Self(files))
    }
}

impl OnnxPlan {
    /// `None` if the config or the flags have settled the matter.
    pub(crate) fn narrow(self, runtime: &'static Runtime, context: &Context<'_>) -> Option<Narrow> {
        let Self { engines, file, graph, stamp, .. } = self;
        let (count, config) = (engines.options.threads.min(MAX_INSTANCES), context.config.clone());
        let session = SessionOptions::read(&config, &engines.options, count);
        // Narrow instances would be neither limited nor warmed up.
        let is_particular = !config.model_warmup.is_empty()
            || config.instance_group.iter().any(|group| group.rate_limiter.is_some());
        let stamp = stamp.filter(|_| count > 1 && !session.has_own_threads && !is_particular)?;
        let alive = context.alive.clone();
        let load = move || {
            let check = || match Stamp::of(&file).as_ref() == Some(&stamp) {
                true => Ok(()),
                false => Err(Error::unavailable("its files have changed since it was loaded")),
            };
            check()?;
            let runners = Runner::open(runtime, &file, &graph, &session, &vec![None; count])?;
            check()?;
            alive.count(crate::stored_bytes(&file));
            Ok(instances(&config, runners))
        };
        Some(Narrow { count, load: Box::new(load) })
    }
}
