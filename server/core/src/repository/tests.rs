//! Tests of loads and downloads that cannot be cancelled, and of the limits that take a thousand models to reach.

use std::{
    fmt, fs,
    path::Path,
    pin::pin,
    task::{self, Poll, Waker},
    time::Duration,
};

use despina_tensor::{Error, ErrorKind};
use parking_lot::RwLock;

use super::*;
use crate::{
    backend::{
        Backend, BackendInfo, BackendRegistry, Job, LoadPlan, Scheduler, StartContext, StartedModel,
    },
    config::ConfigDraft,
    files::layout::CONFIG_FILE,
    scheduler::QueueLimits,
    scratch::Scratch,
    testing,
};

const MODEL_BYTES: usize = 8 << 20;

/// A backend whose loads wait for as long as the test holds the lock, and ignore cancellation. It is also
/// its own plan and scheduler.
#[derive(Clone, Default)]
struct BlockingBackend(Arc<RwLock<()>>);

impl Backend for BlockingBackend {
    fn info(&self) -> BackendInfo {
        BackendInfo {
            name: "held",
            platform: "",
            default_file: "",
            default_instances: 1,
            takes_batch_of_one: false,
        }
    }

    fn check(&self, _: &mut ConfigDraft) {}

    fn plan(
        &self,
        draft: &mut ConfigDraft,
        _: &Path,
        _: bool,
    ) -> Result<Option<Box<dyn LoadPlan>>> {
        drop(self.0.read());
        let tensors = testing::config("");
        draft.config.input = tensors.input;
        draft.config.output = tensors.output;
        Ok(Some(Box::new(self.clone())))
    }
}

impl LoadPlan for BlockingBackend {
    fn estimated_bytes(&self, _: &despina_proto::ModelConfig) -> usize {
        MODEL_BYTES
    }

    fn start(self: Box<Self>, context: &StartContext<'_>) -> Result<StartedModel> {
        context.lease.add_bytes(MODEL_BYTES);
        Ok(StartedModel { engine: String::new(), scheduler: self, text: None })
    }
}

impl Scheduler for BlockingBackend {
    fn submit(&self, _: Job) {}

    fn stop_delaying(&self) {}
}

/// A bucket with the models "hung" and "other". The first one's download waits while the test holds the lock.
struct BlockingBucket {
    blocker: BlockingBackend,
    copy: Arc<Scratch>,
}

impl BlockingBucket {
    fn open(blocker: &BlockingBackend, mode: ControlMode) -> Arc<Repository> {
        let copy = Arc::new(Scratch::new().unwrap());
        for name in ["hung", "other"] {
            let folder = copy.path().join(name);
            fs::create_dir_all(folder.join("1")).unwrap();
            fs::write(folder.join(CONFIG_FILE), "backend: 'held'").unwrap();
        }
        let roots = vec![RepositoryRoot::Bucket(Arc::new(Self { blocker: blocker.clone(), copy }))];
        let loader = loader(&BlockingBackend::default());
        Repository::open(roots, BTreeMap::new(), mode, loader, Arc::default()).unwrap()
    }
}

impl Bucket for BlockingBucket {
    fn names(&self) -> Result<Vec<String>> {
        Ok(vec!["hung".to_owned(), "other".to_owned()])
    }

    fn copy(&self, name: &str) -> Result<Arc<Scratch>> {
        if name == "hung" {
            drop(self.blocker.0.read());
        }
        Ok(Arc::clone(&self.copy))
    }
}

impl fmt::Display for BlockingBucket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("held://")
    }
}

fn loader(backend: &BlockingBackend) -> Loader {
    Loader {
        backends: BackendRegistry::with_only(Arc::new(backend.clone())),
        limits: QueueLimits::DEFAULT,
        force_cpu: true,
        auto_complete: true,
        config_name: None,
        retries: 0,
        cache: None,
        limiter: None,
        hashes_files: false,
    }
}

/// Opens a repository whose models are named by the numbers from 0 to 1,024.
fn open(
    backend: &BlockingBackend,
    mode: ControlMode,
    time_limit: Option<Duration>,
) -> Arc<Repository> {
    let model = |number: usize| (number.to_string().into(), r#"{"backend": "held"}"#.to_owned());
    let folderless = (0..=1024).map(model).collect();
    let loader = SupervisedLoader::new(loader(backend), time_limit);
    Repository::open(Vec::new(), folderless, mode, loader, Arc::default()).unwrap()
}

fn poll_once<F: Future>(future: std::pin::Pin<&mut F>) -> Poll<F::Output> {
    future.poll(&mut task::Context::from_waker(Waker::noop()))
}

fn block_on<F: Future>(future: F) -> F::Output {
    let mut future = pin!(future);
    loop {
        match poll_once(future.as_mut()) {
            Poll::Ready(output) => return output,
            Poll::Pending => std::thread::sleep(Duration::from_millis(1)),
        }
    }
}

#[track_caller]
fn assert_unavailable(error: Option<Error>, words: &str) {
    let error = error.expect("it must be refused");
    assert_eq!(error.kind(), ErrorKind::Unavailable);
    assert!(error.message().contains(words), "{error}");
}

#[test]
fn a_hung_download_holds_up_no_poll_and_can_be_unloaded() {
    let blocker = BlockingBackend::default();
    let _hold = blocker.0.write();
    let polling = BlockingBucket::open(&blocker, ControlMode::Poll);
    polling.poll_threads.store(2, Relaxed);
    polling.poll();
    while !polling.models.is_served("other") {
        std::thread::sleep(Duration::from_millis(1));
    }
    polling.poll();
    assert_eq!(polling.index(false).unwrap().len(), 2);
    polling.models.close();

    let explicit = BlockingBucket::open(&blocker, ControlMode::Explicit);
    let load = explicit.begin_load("hung", Overrides::default()).unwrap();
    explicit.load("other", Overrides::default()).unwrap();
    explicit.unload("hung", false).unwrap();
    assert_unavailable(block_on(load).err(), "was unloaded");
}

// Exceeds the limit "Loads of one model that were given up and still run".
#[test]
fn loads_that_cannot_be_cancelled_do_not_pile_up() {
    let backend = BlockingBackend::default();
    let repository = open(&backend, ControlMode::Explicit, Some(Duration::from_millis(100)));
    let _hold = backend.0.write();
    let mut errors = std::iter::repeat_with(|| repository.load("0", Overrides::default()).err());
    let timed_out =
        |error: &Option<Error>| error.as_ref().unwrap().message().contains("did not end in");
    assert_unavailable(errors.find(|error| !timed_out(error)).unwrap(), "8 earlier loads");
    assert_unavailable(repository.load("1", Overrides::default()).err(), "did not end in");
}

// Exceeds the limit "Load calls that wait for one model".
#[test]
fn waiting_calls_are_bounded_and_leave_room_for_an_unload() {
    let backend = BlockingBackend::default();
    let repository = open(&backend, ControlMode::Explicit, None);
    let hold = backend.0.write();
    let load = |name: &str| repository.begin_load(name, Overrides::default());
    let calls: Vec<_> = (0..1024).map(|_| load("0").unwrap()).collect();
    assert_unavailable(load("0").err(), "1024 such calls");
    let unload = || repository.begin_unload("0", false);
    let unloads: Vec<_> = (0..1024).map_while(|_| unload().ok()).collect();
    assert_eq!(unloads.len(), 1024);
    for call in unloads {
        block_on(call).unwrap();
    }
    for call in calls {
        assert_unavailable(block_on(call).err(), "was unloaded");
    }

    let calls: Vec<_> = (0..1024).map(|number| load(&number.to_string()).unwrap()).collect();
    assert_unavailable(load("1024").err(), "1024 models");
    drop(hold);
    for call in calls {
        block_on(call).unwrap();
    }
}

// Exceeds the limit "Models that requests wait for".
#[test]
fn the_models_that_requests_wait_for_are_bounded() {
    let backend = BlockingBackend::default();
    let mode = ControlMode::OnDemand { budget_bytes: usize::MAX / 2, threads: 1 };
    let repository = open(&backend, mode, None);
    let _hold = backend.0.write();
    let names: Vec<_> = (0..1024).map(|number| number.to_string()).collect();
    let context = Default::default();
    let ensure_loaded =
        |name| Box::pin(Arc::clone(&repository).ensure_loaded(name, 0, None, &context));
    let mut requests: Vec<_> = names.iter().map(|name| ensure_loaded(name.as_str())).collect();
    assert!(requests.iter_mut().all(|request| poll_once(request.as_mut()).is_pending()));
    assert_unavailable(block_on(ensure_loaded("1024")).err(), "1024 models");
}

// Exceeds the limit "Memory of on-demand models".
#[test]
fn a_load_waits_only_so_long_for_a_busy_model_to_make_room() {
    let mode = ControlMode::OnDemand { budget_bytes: MODEL_BYTES * 3 / 2, threads: 1 };
    let repository = open(&BlockingBackend::default(), mode, None);
    let context = Default::default();
    let ensure_loaded =
        |name| block_on(Arc::clone(&repository).ensure_loaded(name, 0, None, &context));
    let busy = ensure_loaded("0").unwrap();
    assert_unavailable(ensure_loaded("1").err(), "busy models have left no room");
    drop(busy);
    assert!(ensure_loaded("1").is_ok());
}
