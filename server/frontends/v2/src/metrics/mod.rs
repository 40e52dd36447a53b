//! Prometheus metrics under Triton's names, written from the models' statistics at each scrape.
//!
//! A client library would add `_total` to each counter's name, and count everything a second time.

mod machine;
mod text_format;

use std::sync::Arc;

use despina_core::{
    Model,
    metrics::custom::Kind,
    statistics::{Failure, Totals},
};
use despina_web::{Body, respond};
use http::{HeaderValue, Method, Response, StatusCode, request::Parts};

use self::{
    machine::MachineMetrics,
    text_format::{MetricsPage, label},
};
use crate::Server;

/// One of Triton's counters for each model.
struct ModelCounter {
    /// The part of the metric's name that its table does not share.
    name: &'static str,
    help: &'static str,
    read: fn(&Totals) -> u64,
}

const fn counter(name: &'static str, help: &'static str, read: fn(&Totals) -> u64) -> ModelCounter {
    ModelCounter { name, help, read }
}

const COUNTERS: [ModelCounter; 8] = [
    counter("request_success", "Requests that succeeded", |totals| totals.success.count),
    counter("count", "Rows in the requests that succeeded", |totals| totals.inference_count),
    counter("exec_count", "Runs of the model", |totals| totals.execution_count),
    counter("request_duration_us", "Microseconds from arrival to response", |totals| {
        totals.success.nanos / 1000
    }),
    counter("queue_duration_us", "Microseconds in the queue", |totals| totals.queue.nanos / 1000),
    counter("compute_input_duration_us", "Microseconds joining inputs", |totals| {
        totals.compute.input.nanos / 1000
    }),
    counter("compute_infer_duration_us", "Microseconds in the model", |totals| {
        totals.compute.infer.nanos / 1000
    }),
    counter("compute_output_duration_us", "Microseconds delivering outputs", |totals| {
        totals.compute.output.nanos / 1000
    }),
];

const CACHE_COUNTERS: [ModelCounter; 4] = [
    counter("num_hits", "Requests that the cache answered", |totals| totals.cache_hit.count),
    counter("num_misses", "Requests that it did not", |totals| totals.cache_miss.count),
    counter("hit_duration", "Microseconds looking up hits", |totals| totals.cache_hit.nanos / 1000),
    counter("miss_duration", "Microseconds looking up misses", |totals| {
        totals.cache_miss.nanos / 1000
    }),
];

/// Each kind of failure, with the value of its `reason` label.
const REASONS: [(Failure, &str); 4] = [
    (Failure::Rejected, "REJECTED"),
    (Failure::Cancelled, "CANCELED"),
    (Failure::Backend, "BACKEND"),
    (Failure::Other, "OTHER"),
];

/// The frontend that answers on the metrics port.
pub struct MetricsFrontend {
    server: Arc<Server>,
    /// This is `None` if `--allow-cpu-metrics` is false.
    machine: Option<MachineMetrics>,
}

/// One loaded version of a model, as a scrape sees it.
struct ScrapeSnapshot<'a> {
    model: &'a Model,
    /// The model's labels, in the text format.
    labels: String,
    totals: Totals,
}

impl MetricsFrontend {
    pub fn new(server: Arc<Server>, with_cpu: bool) -> Self {
        Self { server, machine: with_cpu.then(MachineMetrics::new) }
    }

    pub fn handle(&self, head: &Parts) -> Response<Body> {
        let (status, text) = match (head.uri.path(), &head.method) {
            ("/metrics" | "/metrics/", &Method::GET | &Method::HEAD) => {
                (StatusCode::OK, self.render())
            }
            ("/metrics" | "/metrics/", _) => {
                (StatusCode::METHOD_NOT_ALLOWED, "use GET\n".to_owned())
            }
            _ => (StatusCode::NOT_FOUND, "this port serves /metrics\n".to_owned()),
        };
        respond(status, HeaderValue::from_static("text/plain; charset=utf-8"), text.into_bytes())
    }

    fn render(&self) -> String {
        let models = self.server.models.all();
        let snapshots: Vec<_> = models.iter().map(|model| ScrapeSnapshot::take(model)).collect();
        let mut page = MetricsPage::default();
        write_counters(&mut page, &snapshots);
        write_gauges(&mut page, &snapshots);
        let backend_metrics = snapshots.iter().flat_map(|snapshot| {
            snapshot.model.metrics().into_iter().map(|metric| (snapshot.labels.as_str(), metric))
        });
        page.backend_metrics(backend_metrics.collect());
        for family in self.server.models.custom_metrics().families().iter() {
            page.custom_family(family);
        }
        self.write_references(&mut page);
        self.write_model_memory(&mut page);
        if let Some(machine) = &self.machine {
            machine.write(&mut page);
        }
        page.into_text()
    }

    fn write_references(&self, page: &mut MetricsPage) {
        let (tensors, bytes) = self.server.references.owner.usage();
        let help = "Tensors on offer by reference, or mapped by their receiver";
        page.gauge("despina_reference_tensors", help, tensors);
        page.gauge("despina_reference_bytes", "Memory that is held for references", bytes);
    }

    fn write_model_memory(&self, page: &mut MetricsPage) {
        let repository = &self.server.repository;
        let (served_bytes, unloading_bytes) = self.server.models.byte_sizes();
        let help = "Memory that the loaded models have reported";
        page.gauge("despina_model_memory_bytes", help, served_bytes + unloading_bytes);
        if let Some(budget) = repository.budget_bytes() {
            page.gauge("despina_model_memory_budget_bytes", "Its limit", budget);
            let help = "Models unloaded to make room";
            let samples = [("", repository.evictions())];
            page.family("despina_model_evictions_total", Kind::Counter, help, samples);
        }
    }
}

impl<'a> ScrapeSnapshot<'a> {
    fn take(model: &'a Model) -> Self {
        // A config's `metric_tags` come first, each with an underscore before its name.
        let tags = model.config().metric_tags.iter();
        let tags: String = tags.map(|(key, value)| format!("_{},", label(key, value))).collect();
        let name = label("model", model.name());
        let labels = format!("{tags}{name},version=\"{}\"", model.version());
        Self { model, labels, totals: model.statistics().totals() }
    }
}

/// Writes Triton's counters of requests, cache look-ups and failures.
fn write_counters(page: &mut MetricsPage, snapshots: &[ScrapeSnapshot<'_>]) {
    for ModelCounter { name, help, read } in COUNTERS {
        let samples = snapshots.iter().map(|snapshot| (&snapshot.labels, read(&snapshot.totals)));
        page.family(&format!("nv_inference_{name}"), Kind::Counter, help, samples);
    }

    let cached: Vec<_> = snapshots.iter().filter(|snapshot| snapshot.model.is_cached()).collect();
    if !cached.is_empty() {
        for ModelCounter { name, help, read } in CACHE_COUNTERS {
            let samples = cached.iter().map(|snapshot| (&snapshot.labels, read(&snapshot.totals)));
            page.family(&format!("nv_cache_{name}_per_model"), Kind::Counter, help, samples);
        }
    }

    let failures = snapshots.iter().flat_map(|snapshot| {
        // Labels are in alphabetical order, as Triton writes them, for scripts that match on text.
        let (before, version) = snapshot.labels.rsplit_once(',').unwrap_or_default();
        REASONS.map(|(failure, reason)| {
            let labels = format!("{before},reason=\"{reason}\",{version}");
            (labels, snapshot.totals.failures[failure as usize])
        })
    });
    page.family("nv_inference_request_failure", Kind::Counter, "Requests that failed", failures);
}

/// Writes Triton's gauges of each model.
fn write_gauges(page: &mut MetricsPage, snapshots: &[ScrapeSnapshot<'_>]) {
    let pending =
        snapshots.iter().map(|snapshot| (&snapshot.labels, snapshot.model.statistics().pending()));
    let help = "Requests that have not started";
    page.family("nv_inference_pending_request_count", Kind::Gauge, help, pending);

    let load_times = snapshots
        .iter()
        .map(|snapshot| (&snapshot.labels, snapshot.model.load_duration().as_secs_f64()));
    let help = "Seconds that the model took to load";
    page.family("nv_model_load_duration_secs", Kind::Gauge, help, load_times);
}
