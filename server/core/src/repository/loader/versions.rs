//! Loads the versions of one model, or keeps those that are served already.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    path::Path,
    sync::{Arc, Weak},
    time::Instant,
};

use despina_proto::ModelConfig;
use despina_tensor::{Error, Result};

use super::{
    Loaded, Loader, Outline, Source, Watch, plan, report,
    reuse::{self, Reuse, Update},
};
use crate::{
    Model, Models, Signature,
    backend::{Alive, Backend, Cancellation},
    ensemble::{self, Found},
    files::{LoadedFiles, Scope, WrittenConfig, is_documentation},
    repository::budget::Room,
    scheduler::{Handover, InstanceId, Resize},
};

/// What the versions of one load share.
struct Reader<'a> {
    loader: &'a Loader,
    source: &'a Source,
    outline: &'a Outline,
    models: &'a Models,
    room: &'a Room,
    watch: &'a mut Watch,
    loaded: Loaded,
    /// The versions that stay as they are. If another one hangs, these must still be free to unload.
    unchanged: Vec<(Weak<Model>, LoadedFiles)>,
}

impl Loader {
    /// Loads each version that the policy selects, or none. Of a version that is served, it keeps what
    /// has not changed. A failure comes with the versions that were to load, if that is known.
    pub(in crate::repository) fn load(
        &self,
        name: &str,
        source: &Source,
        models: &Models,
        watch: &mut Watch,
        room: &Room,
        cancellation: &Cancellation,
    ) -> Result<Loaded, (Vec<u64>, Error)> {
        let early = |error| (Vec::new(), error);
        let common = watch.begin(source, &source.folder, Scope::Common).map_err(early)?;
        let mut findings = Vec::new();
        let outline = self.outline(name, &source.folder, self.read(source), &mut findings);
        let mut outline = report(outline, findings).map_err(early)?;
        outline.draft.has_fixed_files = source.temporary.is_some();
        outline.draft.cancellation = cancellation.clone();
        let config = Arc::new(WrittenConfig::of(&outline.draft));
        let documentation = may_read_documentation(&outline)
            .then(|| watch.begin(source, &source.folder, Scope::Documentation));
        let documentation = documentation.transpose().map_err(early)?;
        let mut reader = Reader {
            loader: self,
            source,
            outline: &outline,
            models,
            room,
            watch,
            loaded: Loaded::default(),
            unchanged: Vec::new(),
        };
        let outcome = outline.versions.iter().try_for_each(|(&version, folder)| {
            cancellation.check()?;
            let files = LoadedFiles {
                config: Arc::clone(&config),
                common: Arc::clone(&common),
                documentation: documentation.clone(),
                version: reader.watch.begin(source, folder, Scope::Whole)?,
                named: Vec::new(),
                late: Vec::new(),
                is_sent: source.is_sent,
            };
            reader.load_or_keep(version, folder, files)
        });
        outcome
            .and_then(|()| reader.finish())
            .map_err(|error| (outline.versions.keys().copied().collect(), error))
    }

    /// Each part of the files remembers its digest. A text model's backend hashes its own weights.
    fn hash(&self, files: &LoadedFiles, backend: &dyn Backend) {
        if self.hashes_files && !backend.has_text() {
            files.digest();
        }
    }
}

/// A model that has code may read any file in its folder, and another only those that its config names.
fn may_read_documentation(Outline { draft, backend, .. }: &Outline) -> bool {
    let labels = draft.config.output.iter().map(|output| &output.label_filename);
    let parameters = draft.config.parameters.values().map(|parameter| &parameter.string_value);
    backend.traits().runs_model_code
        || labels.chain(parameters).any(|file| is_documentation(Path::new(file)))
}

impl Reader<'_> {
    fn load_or_keep(&mut self, version: u64, folder: &Path, files: LoadedFiles) -> Result<()> {
        let name = &self.outline.draft.config.name;
        let Some(earlier) = self.models.served_version(name, version) else {
            let model = self.load_with_retries(version, folder, &files, &Handover::default())?;
            self.add(model);
            return Ok(());
        };
        // A model with no folder names its source, of which only its backend can tell what is current.
        let reuse = match self.source.folder.as_os_str().is_empty() {
            true => Reuse::Nothing,
            false => Reuse::of(&earlier, self.outline, &files, self.models),
        };
        if !matches!(reuse, Reuse::Nothing) {
            self.watch.named.extend(earlier.files.iter().flat_map(LoadedFiles::elsewhere));
            earlier.cache.iter().for_each(|cache| cache.clear());
        }
        // Counters must not fall back to zero under a scraper.
        let statistics = Arc::clone(&earlier.statistics);
        let handover = match reuse {
            Reuse::Everything => {
                self.unchanged.push((Arc::downgrade(&earlier), files));
                return Ok(());
            }
            Reuse::Scheduler(kept) if !kept.contains(&None) => {
                self.remove_instances(earlier, &files, kept.into_iter().flatten().collect());
                return Ok(());
            }
            Reuse::Scheduler(kept) => {
                Handover { earlier: Some(earlier), kept, ..Default::default() }
            }
            Reuse::Nothing => {
                drop(earlier);
                Handover::default()
            }
        };
        let model = self.load_with_retries(version, folder, &files, &handover)?;
        let model = Model { statistics, ..model };
        match handover.earlier.zip(handover.outcome.into_inner()) {
            Some((earlier, resize)) => self.add_instances(&earlier, model, resize),
            None => self.add(model),
        }
        Ok(())
    }

    fn add(&mut self, model: Model) {
        tracing::info!(
            "loaded model '{}' version {} on {} in {:.0?}",
            model.name(),
            model.version,
            model.engine,
            model.load_duration
        );
        self.loaded.versions.insert(model.version, Arc::new(model));
    }

    fn remove_instances(
        &mut self,
        earlier: Arc<Model>,
        files: &LoadedFiles,
        kept: Vec<InstanceId>,
    ) {
        let running = earlier.instances.as_ref().expect("only a running scheduler is reused");
        let resize = running.keeping(kept);
        let model = reuse::continued(Arc::clone(&earlier), files).sharing_scheduler();
        let model = Model { instances: Some(resize.running.clone()), ..model };
        self.update(&earlier, model, resize, Alive::default());
    }

    /// `model` has only the new instances' memory and files.
    fn add_instances(&mut self, earlier: &Model, mut model: Model, resize: Resize) {
        let added = std::mem::replace(&mut model.alive, earlier.alive.clone());
        if let (Some(files), Some(old)) = (&mut model.files, &earlier.files) {
            files.late.extend(old.late.iter().cloned());
        }
        self.update(earlier, model, resize, added);
    }

    fn update(&mut self, earlier: &Model, model: Model, resize: Resize, added: Alive) {
        let before = earlier.instances.as_ref().map_or(&[][..], |running| running.ids());
        let kept = before.iter().filter(|id| resize.running.ids().contains(id)).count();
        let kept_bytes = earlier.alive.0.counted_bytes() / before.len().max(1) * kept;
        self.loaded.updates.push(Update { version: model.version, resize, kept_bytes, added });
        self.loaded.versions.insert(model.version, Arc::new(model));
    }

    fn finish(mut self) -> Result<Loaded> {
        for (model, files) in self.unchanged {
            let gone = || Error::unavailable("it was unloaded during its load");
            let model = reuse::continued(model.upgrade().ok_or_else(gone)?, &files);
            self.loaded.versions.insert(model.version, model);
        }
        Ok(self.loaded)
    }

    fn load_with_retries(
        &mut self,
        version: u64,
        folder: &Path,
        files: &LoadedFiles,
        handover: &Handover,
    ) -> Result<Model> {
        let mut retries = self.loader.retries;
        loop {
            let attempt = || self.load_version(version, folder, files.clone(), handover);
            let outcome = catch_unwind(AssertUnwindSafe(attempt)).unwrap_or_else(|_| {
                Err(Error::internal("the backend panicked; the log has the details"))
            });
            let is_pointless =
                self.outline.draft.cancellation.is_cancelled() || self.room.has_given_way();
            if outcome.is_ok() || retries == 0 || is_pointless {
                return outcome;
            }
            handover.outcome.lock().take();
            retries -= 1;
        }
    }

    fn load_version(
        &mut self,
        version: u64,
        folder: &Path,
        mut files: LoadedFiles,
        handover: &Handover,
    ) -> Result<Model> {
        let Self { loader, source, outline, models, room, watch, .. } = self;
        let began = Instant::now();
        // Before the model's own code can add to its folder.
        loader.hash(&files, &*outline.backend);
        let mut findings = Vec::new();
        let mut draft = outline.draft.fork();
        let find =
            |name: &str, version| ensemble::resolve(models, name, version).map(Found::Served);
        let sign = |config: &ModelConfig| Signature::new(config, &source.folder);
        let planned =
            plan(&mut draft, &*outline.backend, &sign, folder, (true, &find), &mut findings);
        watch.has_run_code |= draft.runs_own_code;
        let late = draft.late_files;
        let known = late.trees();
        watch.named.extend(known.iter().cloned());
        files.named = watch.add_named(draft.named_files, [&files.common, &files.version])?;
        let planned = report(planned, findings)?;
        loader.hash(&files, &*outline.backend);
        // The model's own code may have completed the config in another way this time.
        let fits = |earlier: &Arc<Model>| {
            reuse::agree_beyond_placement(&earlier.config, &planned.config)
                && planned.config.instance_group == files.config.config.instance_group
        };
        let afresh = Handover::default();
        let handover = if handover.earlier.as_ref().is_none_or(fits) { handover } else { &afresh };
        let mut byte_size = planned.plan.likely_bytes(&planned.config);
        let kept = handover.kept.iter().flatten().count();
        byte_size -= byte_size / handover.kept.len().max(1) * kept;
        room.make(byte_size, !ensemble::steps(&planned.config).is_empty())?;
        draft.cancellation.check()?;
        let alive = Alive::with_files(source.temporary.clone());
        let model =
            loader.start(planned, models, &source.folder, version, (alive, handover), began);
        // One that has changed already may be the model's own work, and would have every poll reload it.
        let later = late.trees().into_iter().skip(known.len());
        watch.named.extend(later.filter(|tree| tree.matches(&tree.again())));
        files.late.push(late);
        Ok(Model { files: Some(files), ..model? })
    }
}
