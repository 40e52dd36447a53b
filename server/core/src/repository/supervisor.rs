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
    load::{CHECK_INTERVAL, Load},
};
use crate::{Name, backend::Cancellation};

/// The most threads of one model that may still run after their loads have been given up.
const MAX_ABANDONED: usize = 8;

/// A [`Loader`] with a limit on the time that a load may take.
pub struct Supervisor {
    loader: Loader,
    pub(super) time_limit: Option<Duration>,
    /// For each thread that was given up, its model, and a token that it holds until it ends.
    abandoned: Mutex<Vec<(Name, Weak<()>)>>,
}

impl Supervisor {
    /// It is long enough to download a large language model.
    pub const DEFAULT_TIME_LIMIT: Duration = Duration::from_secs(7200);

    pub fn new(loader: Loader, time_limit: Option<Duration>) -> Self {
        Self { loader, time_limit, abandoned: Mutex::default() }
    }

    /// Gives the result of `work`, or fails once `load` has been given up. Then `work` is cancelled,
    /// and its result is dropped whenever it comes.
    pub(super) fn run<T: Send + 'static>(
        &self,
        load: &Load<'_>,
        work: impl FnOnce(&Cancellation) -> T + Send + 'static,
    ) -> Result<T> {
        load.check()?;
        self.check_abandoned(load.name)?;
        let cancellation = Cancellation::default();
        let (sender, result) = mpsc::channel();
        let token = Arc::new(());
        let is_running = Arc::downgrade(&token);
        let heard = cancellation.clone();
        threads::spawn("load", move || {
            let _token = token;
            let _ = sender.send(work(&heard));
        })?;
        loop {
            match result.recv_timeout(CHECK_INTERVAL) {
                Ok(value) => return Ok(value),
                Err(RecvTimeoutError::Disconnected) => {
                    return Err(Error::internal("the load panicked; the log has the details"));
                }
                Err(RecvTimeoutError::Timeout) => {}
            }
            if let Err(reason) = load.check() {
                cancellation.cancel(reason.clone());
                self.abandoned.lock().push((load.name.clone(), is_running));
                return Err(reason);
            }
        }
    }

    fn check_abandoned(&self, name: &Name) -> Result<()> {
        let mut abandoned = self.abandoned.lock();
        abandoned.retain(|(_, token)| token.strong_count() > 0);
        if abandoned.iter().filter(|(model, _)| model == name).count() < MAX_ABANDONED {
            return Ok(());
        }
        Err(Error::unavailable(format!(
            "{MAX_ABANDONED} earlier loads of it were given up and still hang; try again once one has ended, or restart the server"
        )))
    }
}

impl From<Loader> for Supervisor {
    fn from(loader: Loader) -> Self {
        Self::new(loader, Some(Self::DEFAULT_TIME_LIMIT))
    }
}

impl Deref for Supervisor {
    type Target = Loader;

    fn deref(&self) -> &Loader {
        &self.loader
    }
}
