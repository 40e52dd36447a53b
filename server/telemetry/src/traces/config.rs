//! The settings of Triton's `--trace-config`.

use std::time::Duration;

use despina_core::trace::TraceValues;
use despina_tensor::{Error, Result};
use opentelemetry::KeyValue;

/// The settings that have been given, each of which is checked as it is [set](Self::set).
#[derive(Default)]
pub struct TraceConfig {
    /// The settings that clients can read, under their names in Triton's trace extension.
    pub(super) values: TraceValues,
    /// The address of an OTLP collector.
    pub(super) url: Option<String>,
    pub(super) resource: Vec<KeyValue>,
    pub(super) queue_size: Option<usize>,
    pub(super) batch_size: Option<usize>,
    pub(super) export_delay: Option<Duration>,
}

impl TraceConfig {
    /// Applies one setting. `key` is what comes before the `=` in `[MODE,]KEY=VALUE`.
    pub fn set(&mut self, key: &str, value: &str) -> Result<()> {
        let invalid = |expected| Error::invalid(format!("{key} must be {expected}, not '{value}'"));
        let count = || match value.parse::<usize>() {
            Ok(count @ 1..=16_777_216) => Ok(count),
            _ => Err(invalid("from 1 to 16777216")),
        };
        match key {
            "level" => self.add_level(value),
            "rate" => self.set_value("trace_rate", value),
            "count" => self.set_value("trace_count", value),
            "mode" => match value.to_lowercase().as_str() {
                mode @ ("triton" | "opentelemetry") => self.set_value("trace_mode", mode),
                _ => return Err(invalid("triton or opentelemetry")),
            },
            "triton,file" | "opentelemetry,file" => self.set_value("trace_file", value),
            "triton,log-frequency" => self.set_value("log_frequency", value),
            "opentelemetry,url" => self.url = Some(value.to_owned()),
            "opentelemetry,resource" => {
                let (key, value) = value.split_once('=').ok_or_else(|| invalid("KEY=VALUE"))?;
                self.resource.push(KeyValue::new(key.to_owned(), value.to_owned()));
            }
            "opentelemetry,bsp_max_queue_size" => self.queue_size = Some(count()?),
            "opentelemetry,bsp_max_export_batch_size" => self.batch_size = Some(count()?),
            "opentelemetry,bsp_schedule_delay" => {
                self.export_delay = Some(Duration::from_millis(count()? as u64));
            }
            _ => tracing::warn!(
                "--trace-config {key} is not supported, and has no effect; see despina serve --help"
            ),
        }
        Ok(())
    }

    /// Returns a setting's first value, unless that is missing or empty.
    pub(super) fn value(&self, key: &str) -> Option<&str> {
        self.values.get(key)?.first().map(String::as_str).filter(|value| !value.is_empty())
    }

    /// Passes every call to OpenTelemetry's own sampler, except where a setting says otherwise.
    pub(super) fn leave_sampling_to_environment(&mut self) {
        let defaults =
            [("trace_level", "TIMESTAMPS"), ("trace_rate", "1"), ("trace_mode", "opentelemetry")];
        for (key, value) in defaults {
            self.values.entry(key.to_owned()).or_insert_with(|| vec![value.to_owned()]);
        }
    }

    fn set_value(&mut self, key: &str, value: &str) {
        self.values.insert(key.to_owned(), vec![value.to_owned()]);
    }

    /// Levels add up, but `OFF` clears the earlier ones, and any later one clears `OFF`.
    fn add_level(&mut self, given: &str) {
        let level = match given.to_uppercase().as_str() {
            "MIN" | "MAX" => "TIMESTAMPS".to_owned(),
            "FALSE" => "OFF".to_owned(),
            other => other.to_owned(),
        };
        let levels = self.values.entry("trace_level".to_owned()).or_default();
        if level == "OFF" {
            levels.clear();
        }
        levels.retain(|earlier| *earlier != level && earlier != "OFF");
        levels.push(level);
    }
}
