//! Warns of fields that have no effect. Clients add fields all the time, so only those that
//! are known to change an answer are refused, in `foreign`.

use std::collections::BTreeSet;

use despina_core::spelling;
use despina_tensor::Quoted;
use despina_text::Fields;
use parking_lot::Mutex;

/// Beyond this many different warnings, the rest go only to the verbose log.
const MAX_WARNINGS: usize = 256;

/// These label a request, or ask for what is always so, and no answer could depend on them.
const HARMLESS: [&str; 6] = [
    "user",
    "metadata",
    "safety_identifier",
    "service_tier",
    "prompt_cache_key",
    "include_obfuscation",
];

#[derive(Default)]
pub struct Unknown(Mutex<BTreeSet<String>>);

impl Unknown {
    pub fn report(&self, fields: &Fields) {
        for name in fields.unknown().filter(|name| !HARMLESS.contains(name)).take(MAX_WARNINGS) {
            let advice = spelling::nearest(name, fields.known());
            let advice =
                advice.map(|meant| format!("; did you mean '{meant}'?")).unwrap_or_default();
            self.warn(format!(
                "a request's field {} is not supported, and has no effect{advice}",
                Quoted(name)
            ));
        }
    }

    /// Logs each message once.
    pub fn warn(&self, message: String) {
        let mut given = self.0.lock();
        if given.len() >= MAX_WARNINGS {
            tracing::debug!("{message}");
        } else if !given.contains(&message) {
            tracing::warn!("{message}");
            given.insert(message);
        }
    }
}
