//! A tiny executor, for futures that only pass one model's responses on to another, as an
//! ensemble's do. It exists so that this crate needs no async runtime.
//!
//! A model may wake its caller while it holds its own locks, so a woken future cannot run at once
//! on the waking thread. It goes to the executor's thread instead.

use std::{cell::RefCell, sync::mpsc};

use async_task::Runnable;
pub use async_task::Task;
use despina_base::threads::spawn;
use despina_tensor::Result;

thread_local! {
    /// Collects the futures that this thread wakes while it is inside [`then_run_woken`].
    static WOKEN_HERE: RefCell<Option<Vec<Runnable>>> = const { RefCell::new(None) };
}

/// Runs `work`, and then on this thread the futures that it has woken, which saves a hand-off to the
/// executor's thread. The caller must hold no lock.
pub fn then_run_woken(work: impl FnOnce()) {
    struct RunWokenOnDrop(Option<Vec<Runnable>>);
    impl Drop for RunWokenOnDrop {
        fn drop(&mut self) {
            let woken = WOKEN_HERE.replace(self.0.take());
            for runnable in woken.unwrap_or_default() {
                run(runnable);
            }
        }
    }
    let _scope = RunWokenOnDrop(WOKEN_HERE.replace(Some(Vec::new())));
    work();
}

/// Polls a future once. A future that panics is dropped, which answers its request.
fn run(runnable: Runnable) {
    let _ = std::panic::catch_unwind(|| runnable.run());
}

/// An executor with one thread, which ends once this value and every future on it have gone.
pub struct Tasks(mpsc::Sender<Runnable>);

impl Tasks {
    pub fn start(name: &str) -> Result<Self> {
        let (sender, woken) = mpsc::channel::<Runnable>();
        spawn(name, move || woken.into_iter().for_each(run))?;
        Ok(Self(sender))
    }

    /// Runs `future` here until it first waits. Dropping the result drops the future.
    pub fn run(&self, future: impl Future<Output = ()> + Send + 'static) -> Task<()> {
        let (runnable, task) = self.prepare(future);
        runnable.run();
        task
    }

    /// Is [`Self::run`] without the first poll, for a caller that holds a lock which the future takes.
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
                // The executor's thread lives for as long as this sender does.
                None => drop(sender.send(runnable)),
            })
        })
    }
}
