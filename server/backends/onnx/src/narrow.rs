//! A second session for a crowded model, on which each instance has about one thread.
//!
//! ONNX Runtime fixes a session's threads when it opens it, and two sessions cannot share weights. So
//! the second is opened only when it is first wanted, and only for a model of modest size.

use despina_core::{backend::Context, scheduler::Narrow};
use despina_tensor::Error;

use crate::{
    OnnxPlan, Runner, Runtime, SessionOptions,
    files::{ModelFile, Snapshot},
    guards::Guards,
    instances,
};

const MAX_MODEL_BYTES: u64 = 1 << 30;
/// Each has working memory of its own. Any further threads are in their common pool.
const MAX_INSTANCES: usize = 16;

impl OnnxPlan {
    /// `None` if the config or the flags have settled the matter. `loaded` is what the model's other
    /// instances were opened from.
    pub(crate) fn narrow(
        self,
        runtime: &'static Runtime,
        loaded: &Snapshot,
        context: &Context<'_>,
    ) -> Option<Narrow> {
        let Self { engines, file: ModelFile { path, .. }, graph, is_count_open, .. } = self;
        let count = engines.options.threads.min(MAX_INSTANCES);
        let config = context.config.clone();
        let session = SessionOptions::read(&config, &engines.options, count);
        // Narrow instances would be neither limited nor warmed up.
        let is_particular = !config.model_warmup.is_empty()
            || config.instance_group.iter().any(|group| group.rate_limiter.is_some());
        let is_settled = !is_count_open || session.has_own_threads || is_particular;
        if is_settled || count < 2 || loaded.byte_size() > MAX_MODEL_BYTES {
            return None;
        }
        // Keeping the bytes would double the memory of every model, though few are ever crowded.
        let digest = loaded.digest().ok()?;
        let alive = context.alive.clone();
        let load = move || {
            let changed = || Error::unavailable("its files have changed since it was loaded");
            let file = ModelFile::read(&path).map_err(|_| changed())?;
            let snapshot = file.snapshot(Some(&Guards::new(&file.model, &file.graph)))?;
            drop(file);
            if snapshot.digest().ok() != Some(digest) {
                return Err(changed());
            }
            let runners = Runner::open(runtime, &snapshot, &graph, &session, &vec![None; count])?;
            alive.count(snapshot.byte_size() as usize);
            Ok(instances(&config, runners))
        };
        Some(Narrow { count, load: Box::new(load) })
    }
}
