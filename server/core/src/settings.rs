//! The log settings, which clients can read and change while the server runs.

use despina_base::spelling;
use despina_tensor::{Error, Quoted, Result};
use parking_lot::RwLock;

use crate::{Parameter, Parameters};

/// The settings of Triton's logging extension.
#[derive(Clone, Debug)]
pub struct LogOptions {
    pub file: String,
    pub info: bool,
    pub warning: bool,
    pub error: bool,
    pub verbose_level: u32,
    pub iso8601: bool,
    /// Whether each line is a JSON object. Only the command line sets this, and it overrides `iso8601`.
    pub is_json: bool,
}

/// The current [`LogOptions`], which the log and the frontends share.
pub struct LogSettings(RwLock<LogOptions>);

impl LogSettings {
    pub fn new(options: LogOptions) -> Self {
        Self(RwLock::new(options))
    }

    pub fn read<T>(&self, look: impl FnOnce(&LogOptions) -> T) -> T {
        look(&self.0.read())
    }

    /// Returns the settings under their names in the protocol.
    pub fn list(&self) -> [(&'static str, Parameter); 6] {
        let options = self.0.read();
        [
            ("log_file", Parameter::Text(options.file.clone())),
            ("log_info", Parameter::Bool(options.info)),
            ("log_warning", Parameter::Bool(options.warning)),
            ("log_error", Parameter::Bool(options.error)),
            ("log_verbose_level", Parameter::Uint(options.verbose_level.into())),
            (
                "log_format",
                Parameter::Text(if options.iso8601 { "ISO8601" } else { "default" }.into()),
            ),
        ]
    }

    /// Makes all of the changes or none.
    pub fn update(&self, changes: &Parameters) -> Result<()> {
        let keys = self.list().map(|(key, _)| key);
        let mut current = self.0.write();
        let mut options = current.clone();
        for (key, value) in changes {
            match key.as_str() {
                "log_info" => options.info = value.to_bool(key)?,
                "log_warning" => options.warning = value.to_bool(key)?,
                "log_error" => options.error = value.to_bool(key)?,
                "log_verbose_level" => {
                    options.verbose_level = value.to_unsigned(key)?.try_into().unwrap_or(u32::MAX)
                }
                "log_format" => {
                    options.iso8601 = match value.to_text(key)? {
                        "default" => false,
                        "ISO8601" => true,
                        other => return Err(bad_value(key, "'default' or 'ISO8601'", other)),
                    }
                }
                "log_file" if value.to_text(key)? == options.file => {}
                "log_file" => return Err(fixed_at_start(key, "--log-file")),
                _ => return Err(unknown("log", key, keys)),
            }
        }
        *current = options;
        drop(current);
        // Each log statement remembers whether it is on, so that one that is off costs nothing.
        tracing::callsite::rebuild_interest_cache();
        Ok(())
    }
}

pub(crate) fn bad_value(key: &str, expected: &str, given: &str) -> Error {
    Error::invalid(format!("'{key}' must be {expected}, not {}", Quoted(given)))
}

pub(crate) fn fixed_at_start(key: &str, flag: &str) -> Error {
    Error::unsupported(format!("a client may not change '{key}'; start the server with {flag}"))
}

pub(crate) fn unknown(kind: &str, key: &str, keys: [&str; 6]) -> Error {
    Error::invalid(format!(
        "unknown {kind} setting {}; {}",
        Quoted(key),
        spelling::advice(key, keys)
    ))
}
