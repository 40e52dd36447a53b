//! Starts the exporters of spans, from Triton's trace settings and the `OTEL_` variables.

mod config;
mod environment;
mod file;
mod otlp;

use std::{sync::Arc, time::Duration};

use despina_core::trace::TraceSettings;
use despina_tensor::Result;
use opentelemetry::Key;
use opentelemetry_sdk::{
    Resource,
    trace::{BatchConfigBuilder, BatchSpanProcessor, SdkTracerProvider, SpanExporter},
};

pub use self::config::TraceConfig;
use self::file::FileExporter;

/// How long a stopping server waits for its last spans to be exported.
const FLUSH_TIME: Duration = Duration::from_secs(3);

/// The running exporters, and the settings that decide which calls they get.
pub struct TraceExporters {
    pub settings: Arc<TraceSettings>,
    /// This is `None` if spans go nowhere.
    provider: Option<SdkTracerProvider>,
}

impl TraceExporters {
    /// Starts the exporters that `config` or the environment asks for. `server_name` names the
    /// service, unless the environment does.
    ///
    /// This must be called within a tokio runtime, which the gRPC exporter goes on using.
    pub fn start(mut config: TraceConfig, server_name: &str) -> Result<Self> {
        let file = config.value("trace_file").map(str::to_owned);
        let is_otlp_configured = config.url.is_some()
            || (config.value("trace_mode") == Some("opentelemetry") && file.is_none());
        let is_otlp_in_environment = environment::asks_for_otlp();
        if is_otlp_in_environment {
            config.leave_sampling_to_environment();
        }
        let uses_otlp = is_otlp_configured || is_otlp_in_environment;
        let is_on = (uses_otlp || file.is_some()) && !environment::is_sdk_disabled();
        let settings = Arc::new(TraceSettings::new(config.values.clone(), is_on)?);
        if !is_on {
            return Ok(Self { settings, provider: None });
        }

        let mut builder =
            SdkTracerProvider::builder().with_resource(resource(&config, server_name));
        if let Some(path) = file {
            builder = builder.with_span_processor(batched(&config, FileExporter::open(&path)?));
        }
        if uses_otlp {
            match otlp::exporter(config.url.as_deref()) {
                Ok(exporter) => builder = builder.with_span_processor(batched(&config, exporter)),
                Err(error) if is_otlp_configured => return Err(error),
                // The variables may be meant for another program, so they do not stop the server.
                Err(error) => tracing::warn!("no traces are sent: {error}"),
            }
        }
        let provider = builder.build();
        opentelemetry::global::set_tracer_provider(provider.clone());
        Ok(Self { settings, provider: Some(provider) })
    }

    /// Exports the spans that are still queued, and stops.
    pub async fn shut_down(self) {
        let Some(provider) = self.provider else { return };
        let _ =
            tokio::task::spawn_blocking(move || provider.shutdown_with_timeout(FLUSH_TIME)).await;
    }
}

/// Returns the attributes that say which service the spans come from.
fn resource(config: &TraceConfig, server_name: &str) -> Resource {
    let detected = Resource::builder().build().get(&Key::new("service.name"));
    let name = detected
        .map(|name| name.to_string())
        .filter(|name| !name.starts_with("unknown_service"))
        .unwrap_or(server_name.to_owned());
    Resource::builder().with_service_name(name).with_attributes(config.resource.clone()).build()
}

/// Puts a queue in front of an exporter. What `config` does not set comes from the `OTEL_BSP_`
/// variables.
fn batched(config: &TraceConfig, exporter: impl SpanExporter + 'static) -> BatchSpanProcessor {
    let mut batching = BatchConfigBuilder::default();
    if let Some(size) = config.queue_size {
        batching = batching.with_max_queue_size(size);
    }
    if let Some(size) = config.batch_size {
        batching = batching.with_max_export_batch_size(size);
    }
    if let Some(delay) = config.export_delay {
        batching = batching.with_scheduled_delay(delay);
    }
    BatchSpanProcessor::builder(exporter).with_batch_config(batching.build()).build()
}
