//! Runs the part of a load that may hang on a thread of its own, so that the load can be given up.

use std::{
    ops::Deref,
    sync::{
        Arc, Weak,
        mpsc::{self, RecvTimeoutError},
    },
    time::Duration,
};

use despina_base::threads;
use despina_tensor::{Error, Result};
use parking_lot::Mutex;

use super::{
    Loader,
    active_load::{ActiveLoad, CHECK_INTERVAL},
};
use crate::{Name, backend::Cancellation};

/// The most threads of one model that may still run after their loads have been given up.
const MAX_ABANDONED: usize = 8;

/// A [`Loader`] with a limit on the time that a load may take.
pub struct SupervisedLoader {
    loader: Loader,
    pub(super) time_limit: Option<Duration>,
    abandoned: Mutex<Vec<AbandonedThread>>,
}

/// A thread whose load has been given up.
struct AbandonedThread {
    model: Name,
    /// The thread holds this token until it ends.
    token: Weak<()>,
}

impl SupervisedLoader {
    /// The default is long enough to download a large language model.
    pub const DEFAULT_TIME_LIMIT: Duration = Duration::from_secs(7200);

    pub fn new(loader: Loader, time_limit: Option<Duration>) -> Self {
        Self { loader, time_limit, abandoned: Mutex::default() }
    }

    /// Runs `work` on a new thread and returns its result, or fails once `load` has been given up.
    /// `work` is then cancelled, and its result is dropped whenever it comes.
    pub(super) fn run<T: Send + 'static>(
        &self,
        load: &ActiveLoad<'_>,
        work: impl FnOnce(&Cancellation) -> T + Send + 'static,
    ) -> Result<T> {
        load.check()?;
        self.check_abandoned(load.name)?;
        let cancellation = Cancellation::default();
        let (sender, receiver) = mpsc::channel();
        let token = Arc::new(());
        let weak_token = Arc::downgrade(&token);
        let thread_cancellation = cancellation.clone();
        threads::spawn("load", move || {
            let _token = token;
            let _ = sender.send(work(&thread_cancellation));
        })?;
        loop {
            match receiver.recv_timeout(CHECK_INTERVAL) {
                Ok(value) => return Ok(value),
                Err(RecvTimeoutError::Disconnected) => {
                    return Err(Error::internal("the load panicked; the log has the details"));
                }
                Err(RecvTimeoutError::Timeout) => {}
            }
            if let Err(reason) = load.check() {
                cancellation.cancel(reason.clone());
                let thread = AbandonedThread { model: load.name.clone(), token: weak_token };
                self.abandoned.lock().push(thread);
                return Err(reason);
            }
        }
    }

    /// Refuses a load of a model that already has too many hung threads.
    fn check_abandoned(&self, name: &Name) -> Result<()> {
        let mut abandoned = self.abandoned.lock();
        abandoned.retain(|thread| thread.token.strong_count() > 0);
        if abandoned.iter().filter(|thread| thread.model == *name).count() < MAX_ABANDONED {
            return Ok(());
        }
        Err(Error::unavailable(format!(
            "{MAX_ABANDONED} earlier loads of it were given up and still hang; try again once one has ended, or restart the server"
        )))
    }
}

impl From<Loader> for SupervisedLoader {
    fn from(loader: Loader) -> Self {
        Self::new(loader, Some(Self::DEFAULT_TIME_LIMIT))
    }
}

impl Deref for SupervisedLoader {
    type Target = Loader;

    fn deref(&self) -> &Loader {
        &self.loader
    }
}
