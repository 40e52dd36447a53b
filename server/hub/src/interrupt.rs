//! Ends the waits and downloads of a load that has been given up.

use std::{
    thread,
    time::{Duration, Instant},
};

use crate::failure::{Cause, Failure, Result};

const LOOK_INTERVAL: Duration = Duration::from_millis(50);

#[derive(Default)]
pub struct Interrupt(Option<Box<dyn Fn() -> bool + Send + Sync>>);

impl Interrupt {
    pub fn new(is_cancelled: impl Fn() -> bool + Send + Sync + 'static) -> Self {
        Self(Some(Box::new(is_cancelled)))
    }

    /// Fails once the load has been given up.
    pub fn check(&self) -> Result<()> {
        match self.0.as_ref().is_some_and(|is_cancelled| is_cancelled()) {
            true => Err(Failure::new(Cause::Other, "the load was given up")),
            false => Ok(()),
        }
    }

    pub fn sleep(&self, duration: Duration) -> Result<()> {
        let began = Instant::now();
        while let Some(left) = duration.checked_sub(began.elapsed()) {
            self.check()?;
            thread::sleep(left.min(LOOK_INTERVAL));
        }
        Ok(())
    }
}
