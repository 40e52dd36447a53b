//! A thread for futures that only pass responses on.
//!
//! A model may wake its caller while it holds its own locks, so what is woken cannot run there.

use std::{cell::RefCell, sync::mpsc};

use async_task::Runnable;
pub use async_task::Task;
use despina_base::threads::spawn;
use despina_tensor::Result;

thread_local! {
    static WOKEN_HERE: RefCell<Option<Vec<Runnable>>> = const { RefCell::new(None) };
}

/// For a caller that holds no lock. The futures that `work` wakes run on this thread as soon as it
/// returns, which saves a hand-off.
pub fn then_run_woken(work: impl FnOnce()) {
    struct Scope(Option<Vec<Runnable>>);
    impl Drop for Scope {
        fn drop(&mut self) {
            WOKEN_HERE.replace(self.0.take()).into_iter().flatten().for_each(run);
        }
    }
    let _scope = Scope(WOKEN_HERE.replace(Some(Vec::new())));
    work();
}

/// A future that panics is dropped, which answers its request.
fn run(runnable: Runnable) {
    let _ = std::panic::catch_unwind(|| runnable.run());
}

/// The thread ends once this and every future on it have gone.
pub struct Tasks(mpsc::Sender<Runnable>);

impl Tasks {
    pub fn start(name: &str) -> Result<Self> {
        let (sender, woken) = mpsc::channel::<Runnable>();
        spawn(name, move || woken.into_iter().for_each(run)).map(|()| Self(sender))
    }

    /// Runs `future` here until it first waits. Dropping the result drops the future.
    pub fn run(&self, future: impl Future<Output = ()> + Send + 'static) -> Task<()> {
        let (runnable, task) = self.prepare(future);
        runnable.run();
        task
    }

    /// [`Self::run`], for a caller that holds a lock which the future takes.
    pub fn run_later(&self, future: impl Future<Output = ()> + Send + 'static) -> Task<()> {
        let (runnable, task) = self.prepare(future);
        runnable.schedule();
        task
    }

    fn prepare(&self, future: impl Future<Output = ()> + Send + 'static) -> (Runnable, Task<()>) {
        let sender = self.0.clone();
        async_task::spawn(future, move |runnable| {
            WOKEN_HERE.with_borrow_mut(|here| match here {
                Some(woken) => woken.push(runnable),
                None => _ = sender.send(runnable),
            })
        })
    }
}
