//! From Triton's trace flags and the `OTEL_` variables to where spans go.

mod otlp;

use std::{env, fs::File, io::Write, sync::Arc, time::Duration};

use clap::Args;
use despina_core::trace::{TraceSettings, TraceValues};
use despina_tensor::{Error, Result};
use opentelemetry::{Key, KeyValue};
use opentelemetry_proto::{
    tonic::collector::trace::v1::ExportTraceServiceRequest,
    transform::{
        common::tonic::ResourceAttributesWithSchema,
        trace::tonic::group_spans_by_resource_and_scope,
    },
};
use opentelemetry_sdk::{
    Resource,
    error::{OTelSdkError, OTelSdkResult},
    trace::{BatchConfigBuilder, BatchSpanProcessor, SdkTracerProvider, SpanData, SpanExporter},
};

/// How long a stopping server waits for its last spans to be taken.
const FLUSH_TIME: Duration = Duration::from_secs(3);

#[derive(Args)]
#[command(next_help_heading = "Traces")]
pub struct TraceFlags {
    /// level=TIMESTAMPS, rate=N, count=N, mode=opentelemetry, opentelemetry,url=URL or triton,file=FILE; may be repeated
    #[arg(long, value_name = "[MODE,]KEY=VALUE")]
    trace_config: Vec<String>,

    // Triton's older spellings.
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

pub struct Traces {
    pub settings: Arc<TraceSettings>,
    provider: Option<SdkTracerProvider>,
}

#[derive(Default)]
struct Plan {
    values: TraceValues,
    url: Option<String>,
    resource: Vec<KeyValue>,
    queue_size: Option<usize>,
    batch_size: Option<usize>,
    delay_millis: Option<usize>,
}

impl TraceFlags {
    /// Needs a tokio runtime, which it goes on using.
    pub fn start(&self, service: &str) -> Result<Traces> {
        let about = |error: Error| error.context("--trace-config");
        let mut plan = self.plan().map_err(about)?;
        let file = plan.value("trace_file").map(str::to_owned);
        let is_asked = plan.url.is_some()
            || (plan.value("trace_mode") == Some("opentelemetry") && file.is_none());
        let is_implied = is_asked_by_environment();
        if is_implied {
            // The environment's sampler decides, unless a flag does.
            for (key, value) in [
                ("trace_level", "TIMESTAMPS"),
                ("trace_rate", "1"),
                ("trace_mode", "opentelemetry"),
            ] {
                plan.values.entry(key.to_owned()).or_insert_with(|| vec![value.to_owned()]);
            }
        }
        let is_disabled =
            variable("OTEL_SDK_DISABLED").is_some_and(|it| it.eq_ignore_ascii_case("true"));
        let is_on = (is_asked || is_implied || file.is_some()) && !is_disabled;
        let settings = Arc::new(TraceSettings::new(plan.values.clone(), is_on).map_err(about)?);
        if !is_on {
            return Ok(Traces { settings, provider: None });
        }
        let mut builder = SdkTracerProvider::builder().with_resource(plan.resource(service));
        if let Some(path) = file {
            let file = File::options().create(true).append(true).open(&path);
            let file = file.map_err(|error| about(Error::invalid(format!("{path}: {error}"))))?;
            builder = builder.with_span_processor(plan.batches(Lines(file, Default::default())));
        }
        match (is_asked || is_implied).then(|| otlp::exporter(plan.url.as_deref())) {
            Some(Ok(exporter)) => builder = builder.with_span_processor(plan.batches(exporter)),
            Some(Err(error)) if is_asked => return Err(about(error)),
            // The variables may be meant for another program.
            Some(Err(error)) => tracing::warn!("no traces are sent: {error}"),
            None => {}
        }
        let provider = builder.build();
        opentelemetry::global::set_tracer_provider(provider.clone());
        Ok(Traces { settings, provider: Some(provider) })
    }

    fn plan(&self) -> Result<Plan> {
        let mut plan = Plan::default();
        let older = [
            ("triton,file", self.trace_file.as_slice()),
            ("level", &self.trace_level),
            ("rate", self.trace_rate.as_slice()),
            ("count", self.trace_count.as_slice()),
            ("triton,log-frequency", self.trace_log_frequency.as_slice()),
        ];
        for (key, values) in older {
            values.iter().try_for_each(|value| plan.set(key, value))?;
        }
        for setting in &self.trace_config {
            let pair = setting.split_once('=');
            let (key, value) = pair.ok_or_else(|| Error::invalid("expected [MODE,]KEY=VALUE"))?;
            plan.set(key, value)?;
        }
        Ok(plan)
    }
}

impl Traces {
    pub async fn flush(self) {
        let Some(provider) = self.provider else { return };
        let _ =
            tokio::task::spawn_blocking(move || provider.shutdown_with_timeout(FLUSH_TIME)).await;
    }
}

impl Plan {
    fn set(&mut self, key: &str, value: &str) -> Result<()> {
        let wrong = |expected| Error::invalid(format!("{key} must be {expected}, not '{value}'"));
        let count = || {
            value
                .parse()
                .ok()
                .filter(|count| (1..=1 << 24).contains(count))
                .ok_or_else(|| wrong("from 1 to 16777216"))
        };
        let mut put =
            |key: &str, value: &str| _ = self.values.insert(key.into(), vec![value.into()]);
        match key {
            "level" => {
                let level = match value.to_uppercase().as_str() {
                    "MIN" | "MAX" => "TIMESTAMPS".to_owned(),
                    "FALSE" => "OFF".to_owned(),
                    other => other.to_owned(),
                };
                let levels = self.values.entry("trace_level".to_owned()).or_default();
                levels.retain(|it| ![&level, "OFF"].contains(&it.as_str()) && level != "OFF");
                levels.push(level);
            }
            "rate" | "count" => put(&format!("trace_{key}"), value),
            "mode" => match value.to_lowercase().as_str() {
                mode @ ("triton" | "opentelemetry") => put("trace_mode", mode),
                _ => return Err(wrong("triton or opentelemetry")),
            },
            "triton,file" | "opentelemetry,file" => put("trace_file", value),
            "triton,log-frequency" => put("log_frequency", value),
            "opentelemetry,url" => self.url = Some(value.to_owned()),
            "opentelemetry,resource" => {
                let (key, value) = value.split_once('=').ok_or_else(|| wrong("KEY=VALUE"))?;
                self.resource.push(KeyValue::new(key.to_owned(), value.to_owned()));
            }
            "opentelemetry,bsp_max_queue_size" => self.queue_size = Some(count()?),
            "opentelemetry,bsp_max_export_batch_size" => self.batch_size = Some(count()?),
            "opentelemetry,bsp_schedule_delay" => self.delay_millis = Some(count()?),
            _ => tracing::warn!(
                "--trace-config {key} is not supported, and has no effect; see despina serve --help"
            ),
        }
        Ok(())
    }

    fn value(&self, key: &str) -> Option<&str> {
        self.values.get(key)?.first().map(String::as_str).filter(|it| !it.is_empty())
    }

    fn resource(&self, service: &str) -> Resource {
        let name =
            Resource::builder().build().get(&Key::new("service.name")).map(|it| it.to_string());
        let name =
            name.filter(|it| !it.starts_with("unknown_service")).unwrap_or(service.to_owned());
        Resource::builder().with_service_name(name).with_attributes(self.resource.clone()).build()
    }

    /// What no flag sets comes from the `OTEL_BSP_` variables.
    fn batches(&self, exporter: impl SpanExporter + 'static) -> BatchSpanProcessor {
        let config = BatchConfigBuilder::default();
        let config =
            self.queue_size.into_iter().fold(config, BatchConfigBuilder::with_max_queue_size);
        let config = self
            .batch_size
            .into_iter()
            .fold(config, BatchConfigBuilder::with_max_export_batch_size);
        let delay = self.delay_millis.map(|it| Duration::from_millis(it as u64));
        let config = delay.into_iter().fold(config, BatchConfigBuilder::with_scheduled_delay);
        BatchSpanProcessor::builder(exporter).with_batch_config(config.build()).build()
    }
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn is_asked_by_environment() -> bool {
    let Some(exporters) = variable("OTEL_TRACES_EXPORTER") else {
        return otlp::setting("ENDPOINT").is_some();
    };
    for other in exporters.split(',').filter(|it| !["otlp", "none"].contains(&it.trim())) {
        tracing::warn!(
            "OTEL_TRACES_EXPORTER={other} is not supported, and has no effect; use otlp"
        );
    }
    exporters.split(',').any(|it| it.trim() == "otlp")
}

/// OpenTelemetry's format for files: a request of OTLP in JSON on each line.
#[derive(Debug)]
struct Lines(File, ResourceAttributesWithSchema);

impl SpanExporter for Lines {
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        let resource_spans = group_spans_by_resource_and_scope(batch, &self.1);
        let line = serde_json::to_string(&ExportTraceServiceRequest { resource_spans });
        let written =
            line.map_err(Into::into).and_then(|it| (&self.0).write_all((it + "\n").as_bytes()));
        written.map_err(|error| OTelSdkError::InternalFailure(error.to_string()))
    }

    fn set_resource(&mut self, resource: &Resource) {
        self.1 = resource.into();
    }
}
