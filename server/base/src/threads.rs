//! Starts threads, and reports a failure to start one as an error instead of a panic.

use std::thread;

use despina_tensor::{Error, Result};

/// Runs `body` on a new thread with this name. Nothing waits for the thread to end.
pub fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> Result<()> {
    match thread::Builder::new().name(name.to_owned()).spawn(body) {
        Ok(_detached) => Ok(()),
        Err(error) => Err(Error::unavailable(format!("cannot start a thread: {error}"))),
    }
}
