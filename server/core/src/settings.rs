//! The log and trace settings that clients can read and change while the server runs.

use std::collections::BTreeMap;

use despina_tensor::{Error, Quoted, Result};
use parking_lot::RwLock;

use crate::{Parameter, Parameters, spelling};

#[derive(Clone, Debug)]
pub struct LogOptions {
    pub file: String,
    pub info: bool,
    pub warning: bool,
    pub error: bool,
    pub verbose_level: u32,
    pub iso8601: bool,
}

pub struct LogSettings(RwLock<LogOptions>);

impl LogSettings {
    pub fn new(options: LogOptions) -> Self {
        Self(RwLock::new(options))
    }

    pub fn read<T>(&self, look: impl FnOnce(&LogOptions) -> T) -> T {
        look(&self.0.read())
    }

    /// Under their names in the protocol.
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

/// Values by key. Only `trace_level` may have more than one.
pub type TraceValues = BTreeMap<String, Vec<String>>;

const TRACE_DEFAULTS: [(&str, &str); 6] = [
    ("trace_level", "OFF"),
    ("trace_rate", "1000"),
    ("trace_count", "-1"),
    ("log_frequency", "0"),
    ("trace_file", ""),
    ("trace_mode", "triton"),
];

/// What has been set for each model, and under the empty name for the server.
#[derive(Default)]
pub struct TraceSettings(RwLock<BTreeMap<String, TraceValues>>);

impl TraceSettings {
    pub fn get(&self, model: &str) -> TraceValues {
        let mut values: TraceValues =
            TRACE_DEFAULTS.map(|(key, value)| (key.into(), vec![value.into()])).into();
        let scopes = self.0.read();
        for scope in ["", model] {
            values.extend(scopes.get(scope).cloned().unwrap_or_default());
        }
        values
    }

    /// Makes all of the changes or none. A key with no values returns to what it inherits.
    pub fn update(&self, model: &str, changes: TraceValues) -> Result<()> {
        for (key, values) in &changes {
            check_trace_setting(key, values)?;
        }
        if changes
            .get("trace_level")
            .is_some_and(|levels| levels.iter().any(|level| level != "OFF"))
        {
            tracing::warn!("trace_level is stored and reported, but this version writes no traces");
        }
        let mut scopes = self.0.write();
        let scope = scopes.entry(model.to_owned()).or_default();
        scope.extend(changes);
        scope.retain(|_, values| !values.is_empty());
        Ok(())
    }
}

fn check_trace_setting(key: &str, values: &[String]) -> Result<()> {
    let (expected, accepts): (_, fn(&str) -> bool) = match key {
        "trace_level" => ("OFF, TIMESTAMPS or TENSORS", |level| {
            ["OFF", "TIMESTAMPS", "TENSORS"].contains(&level)
        }),
        "trace_rate" | "log_frequency" => {
            ("an integer, 0 or more", |value| value.parse::<u32>().is_ok())
        }
        "trace_count" => {
            ("an integer, -1 or more", |value| value.parse::<i32>().is_ok_and(|count| count >= -1))
        }
        "trace_mode" => ("'triton'", |mode| mode == "triton"),
        "trace_file" if values.iter().all(String::is_empty) => return Ok(()),
        "trace_file" => {
            return Err(Error::unsupported(
                "a client may not choose trace_file, and this version writes no traces",
            ));
        }
        _ => return Err(unknown("trace", key, TRACE_DEFAULTS.map(|(key, _)| key))),
    };
    if let Some(value) = values.iter().find(|value| value.len() > 16 || !accepts(value)) {
        return Err(bad_value(key, expected, value));
    }
    match values.len() {
        0 | 1 => Ok(()),
        2 if key == "trace_level" && values.iter().all(|level| level != "OFF") => Ok(()),
        _ => Err(Error::invalid(format!(
            "'{key}' cannot have these {} values at once",
            values.len()
        ))),
    }
}

fn bad_value(key: &str, expected: &str, given: &str) -> Error {
    Error::invalid(format!("'{key}' must be {expected}, not {}", Quoted(given)))
}

fn fixed_at_start(key: &str, flag: &str) -> Error {
    Error::unsupported(format!("a client may not change '{key}'; start the server with {flag}"))
}

fn unknown(kind: &str, key: &str, keys: [&str; 6]) -> Error {
    Error::invalid(format!(
        "unknown {kind} setting {}; {}",
        Quoted(key),
        spelling::advice(key, keys)
    ))
}
