//! Triton's trace settings, which say what is sampled, and which clients can change.

use std::{
    collections::BTreeMap,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use despina_tensor::{Error, Result};
use parking_lot::Mutex;

use crate::settings::{bad_value, fixed_at_start, unknown};

/// The values of settings, by key. Only `trace_level` may have more than one.
pub type TraceValues = BTreeMap<String, Vec<String>>;

const DEFAULTS: [(&str, &str); 6] = [
    ("trace_level", "OFF"),
    ("trace_rate", "1000"),
    ("trace_count", "-1"),
    ("log_frequency", "0"),
    ("trace_file", ""),
    ("trace_mode", "triton"),
];

/// Only the command line sets these.
const FIXED: [&str; 2] = ["trace_file", "trace_mode"];

/// The server's trace settings, and those in which single models differ from them.
#[derive(Default)]
pub struct TraceSettings {
    /// Each model's own settings by its name, and the server's under the empty name.
    scopes: Mutex<BTreeMap<String, ScopeSettings>>,
    /// What the command line set. A setting of the server's returns to this when it is cleared.
    initial: TraceValues,
    has_exporter: bool,
    is_on: AtomicBool,
}

/// The settings that were made for one model, or for the server.
#[derive(Default)]
struct ScopeSettings {
    values: TraceValues,
    /// The number of requests that this scope's rate has been applied to.
    seen: u64,
}

impl TraceSettings {
    pub fn new(initial: TraceValues, has_exporter: bool) -> Result<Self> {
        let settings = Self { initial, has_exporter, ..Self::default() };
        settings.update("", settings.initial.clone())?;
        Ok(settings)
    }

    /// Returns whether any request may be traced.
    pub fn is_on(&self) -> bool {
        self.is_on.load(Relaxed)
    }

    /// Returns the settings that hold for a model, or for the server if `model` is empty.
    pub fn get(&self, model: &str) -> TraceValues {
        let mut values: TraceValues =
            DEFAULTS.map(|(key, value)| (key.into(), vec![value.into()])).into();
        let scopes = self.scopes.lock();
        for scope in ["", model].into_iter().filter_map(|name| scopes.get(name)) {
            values.extend(scope.values.clone());
        }
        values
    }

    /// Makes all of the changes or none. A key with no values returns to what it inherits.
    pub fn update(&self, model: &str, mut changes: TraceValues) -> Result<()> {
        let current = self.get("");
        for (key, values) in &mut changes {
            let initial = self.initial.get(key).or(current.get(key).filter(|_| is_fixed(key)));
            // A client may send a fixed setting back as it is.
            let is_unchanged = values.iter().all(String::is_empty) || initial == Some(values);
            if !(is_fixed(key) && is_unchanged) {
                check(key, values)?;
            }
            if is_fixed(key) || (values.is_empty() && model.is_empty()) {
                *values = initial.cloned().unwrap_or_default();
            }
        }
        self.warn(&changes);
        let mut scopes = self.scopes.lock();
        let values = &mut scopes.entry(model.to_owned()).or_default().values;
        values.extend(changes);
        values.retain(|_, values| !values.is_empty());
        let is_on = scopes.values().any(|scope| has_level(&scope.values));
        self.is_on.store(is_on && self.has_exporter, Relaxed);
        Ok(())
    }

    /// Warns of the changes that will not do what they do in Triton.
    fn warn(&self, changes: &TraceValues) {
        let has = |key: &str, test: fn(&String) -> bool| {
            changes.get(key).is_some_and(|values| values.iter().any(test))
        };
        if has_level(changes) && !self.has_exporter {
            tracing::warn!(
                "trace_level is set, but the server writes no traces; start it with --trace-config triton,file=FILE or mode=opentelemetry"
            );
        }
        if has("trace_level", |level| level == "TENSORS") {
            tracing::warn!(
                "trace level TENSORS is not supported, and records what TIMESTAMPS does"
            );
        }
        if has("log_frequency", |count| count != "0") {
            tracing::warn!("a trace's log frequency has no effect; all spans go to one file");
        }
    }

    /// Decides whether to trace a request, and counts it. As in Triton, a request whose caller
    /// `has_trace` of its own is traced whatever the rate and the count.
    pub(super) fn wants(&self, model: &str, has_trace: bool) -> bool {
        if !self.is_on() {
            return false;
        }
        let mut scopes = self.scopes.lock();
        // Returns the name of the scope whose value of a setting holds for this model.
        let scope_of = |key| match scopes.get(model) {
            Some(scope) if scope.values.contains_key(key) => model,
            _ => "",
        };
        let level_scope = scope_of("trace_level");
        let rate_scope = scope_of("trace_rate");
        let count_scope = scope_of("trace_count");
        if !has_level(&scopes[level_scope].values) {
            return false;
        }
        if has_trace {
            return true;
        }
        let number = |scope: &ScopeSettings, key| scope.values.get(key)?[0].parse::<i64>().ok();
        let scope = scopes.get_mut(rate_scope).expect("the server has a scope");
        scope.seen += 1;
        if !scope.seen.is_multiple_of(number(scope, "trace_rate").unwrap_or(1000) as u64) {
            return false;
        }
        let scope = scopes.get_mut(count_scope).expect("the server has a scope");
        let left = number(scope, "trace_count").unwrap_or(-1);
        if left > 0 {
            scope.values.insert("trace_count".to_owned(), vec![(left - 1).to_string()]);
        }
        left != 0
    }
}

fn is_fixed(key: &str) -> bool {
    FIXED.contains(&key)
}

/// Returns whether these settings turn tracing on.
fn has_level(values: &TraceValues) -> bool {
    values.get("trace_level").is_some_and(|levels| levels.iter().any(|level| level != "OFF"))
}

fn check(key: &str, values: &[String]) -> Result<()> {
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
        "trace_mode" | "trace_file" => return Err(fixed_at_start(key, "--trace-config")),
        _ => return Err(unknown("trace", key, DEFAULTS.map(|(key, _)| key))),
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

#[cfg(test)]
mod tests {
    use super::*;

    fn values(pairs: &[(&str, &str)]) -> TraceValues {
        pairs.iter().map(|&(key, value)| (key.into(), vec![value.into()])).collect()
    }

    #[test]
    fn a_rate_picks_requests_until_the_count_runs_out_and_a_model_may_differ() {
        let initial = [("trace_level", "TIMESTAMPS"), ("trace_rate", "2"), ("trace_count", "2")];
        let settings = TraceSettings::new(values(&initial), true).unwrap();
        let picks = |model| [(); 6].map(|()| u8::from(settings.wants(model, false)));
        settings.update("quiet", values(&[("trace_level", "OFF")])).unwrap();
        assert_eq!((picks("quiet"), settings.wants("quiet", true)), ([0; 6], false));
        assert_eq!((picks("m"), settings.wants("m", true)), ([0, 1, 0, 1, 0, 0], true));
        assert_eq!(settings.get("m")["trace_count"], ["0"]);
        settings.update("m", values(&[("trace_rate", "0"), ("trace_count", "-1")])).unwrap();
        assert_eq!(picks("m"), [0; 6]);
    }
}
