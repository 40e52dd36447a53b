//! Triton's flags for traces.

use clap::Args;
use despina_telemetry::traces::{TraceConfig, TraceExporters};
use despina_tensor::{Error, Result};

#[derive(Args)]
#[command(next_help_heading = "Traces")]
pub struct TraceFlags {
    /// level=TIMESTAMPS, rate=N, count=N, mode=opentelemetry, opentelemetry,url=URL or triton,file=FILE; may be repeated
    #[arg(long, value_name = "[MODE,]KEY=VALUE")]
    trace_config: Vec<String>,

    // These are Triton's older spellings of the same settings.
    #[arg(long, hide = true)]
    trace_file: Option<String>,
    #[arg(long, hide = true)]
    trace_level: Vec<String>,
    #[arg(long, hide = true)]
    trace_rate: Option<String>,
    #[arg(long, hide = true, allow_negative_numbers = true)]
    trace_count: Option<String>,
    #[arg(long, hide = true)]
    trace_log_frequency: Option<String>,
}

impl TraceFlags {
    /// Starts the exporters. This must be called within a tokio runtime, which they go on using.
    pub fn start_exporters(&self, server_name: &str) -> Result<TraceExporters> {
        self.config()
            .and_then(|config| TraceExporters::start(config, server_name))
            .map_err(|error| error.context("--trace-config"))
    }

    /// Collects the settings. The older flags are applied first, so that `--trace-config` wins.
    fn config(&self) -> Result<TraceConfig> {
        let mut config = TraceConfig::default();
        let older_flags = [
            ("triton,file", self.trace_file.as_slice()),
            ("level", &self.trace_level),
            ("rate", self.trace_rate.as_slice()),
            ("count", self.trace_count.as_slice()),
            ("triton,log-frequency", self.trace_log_frequency.as_slice()),
        ];
        for (key, values) in older_flags {
            for value in values {
                config.set(key, value)?;
            }
        }
        for setting in &self.trace_config {
            let malformed = || Error::invalid("expected [MODE,]KEY=VALUE");
            let (key, value) = setting.split_once('=').ok_or_else(malformed)?;
            config.set(key, value)?;
        }
        Ok(config)
    }
}
