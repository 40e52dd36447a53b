//! Logs warnings that requests cause, without letting callers flood the log.

use std::collections::BTreeSet;

use parking_lot::Mutex;

/// The warnings that have been logged so far.
#[derive(Default)]
pub struct WarningLog(Mutex<BTreeSet<String>>);

impl WarningLog {
    /// After this many different warnings, all later ones go only to the verbose log.
    pub const MAX_WARNINGS: usize = 256;

    /// Logs a warning, unless the same message has been logged before.
    pub fn warn_once(&self, message: String) {
        let mut logged = self.0.lock();
        if logged.len() >= Self::MAX_WARNINGS {
            tracing::debug!("{message}");
        } else if !logged.contains(&message) {
            tracing::warn!("{message}");
            logged.insert(message);
        }
    }
}
