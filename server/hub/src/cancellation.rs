//! Ends the waits and downloads of a load that has been cancelled.

use std::{
    thread,
    time::{Duration, Instant},
};

use crate::error::{HubError, HubErrorKind, Result};

/// How often a sleep checks whether the load has been cancelled.
const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// Asks the crate's caller whether its load has been cancelled. The default never is.
#[derive(Default)]
pub struct CancellationCheck(Option<Box<dyn Fn() -> bool + Send + Sync>>);

impl CancellationCheck {
    pub fn new(is_cancelled: impl Fn() -> bool + Send + Sync + 'static) -> Self {
        Self(Some(Box::new(is_cancelled)))
    }

    /// Fails if the load has been cancelled.
    pub fn check(&self) -> Result<()> {
        if self.0.as_ref().is_some_and(|is_cancelled| is_cancelled()) {
            return Err(HubError::new(HubErrorKind::Other, "the load was given up"));
        }
        Ok(())
    }

    /// Sleeps for `duration`, but fails as soon as the load is cancelled.
    pub fn sleep(&self, duration: Duration) -> Result<()> {
        let began = Instant::now();
        while let Some(left) = duration.checked_sub(began.elapsed()) {
            self.check()?;
            thread::sleep(left.min(POLL_INTERVAL));
        }
        Ok(())
    }
}
