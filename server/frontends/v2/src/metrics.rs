//! Prometheus metrics under Triton's names, written from the models' statistics at each scrape.
//!
//! A client library would add `_total` to each counter's name, and count everything a second time.

use std::{
    fmt::{Display, Write},
    fs,
    sync::Arc,
};

use despina_core::{
    Model,
    metrics::{
        Histogram, Metric, Reading,
        custom::{Family, Kind, Value},
    },
    statistics::{Failure, Totals},
};
use despina_web::{Body, respond};
use http::{HeaderValue, Method, Request, Response, StatusCode};
use parking_lot::Mutex;

use crate::Server;

type Counter = (&'static str, &'static str, fn(&Totals) -> u64);

const COUNTERS: [Counter; 8] = [
    ("request_success", "Requests that succeeded", |totals| totals.success.count),
    ("count", "Rows in the requests that succeeded", |totals| totals.inference_count),
    ("exec_count", "Runs of the model", |totals| totals.execution_count),
    ("request_duration_us", "Microseconds from arrival to response", |totals| {
        totals.success.nanos / 1000
    }),
    ("queue_duration_us", "Microseconds in the queue", |totals| totals.queue.nanos / 1000),
    ("compute_input_duration_us", "Microseconds joining inputs", |totals| {
        totals.compute.input.nanos / 1000
    }),
    ("compute_infer_duration_us", "Microseconds in the model", |totals| {
        totals.compute.infer.nanos / 1000
    }),
    ("compute_output_duration_us", "Microseconds delivering outputs", |totals| {
        totals.compute.output.nanos / 1000
    }),
];

const CACHE_COUNTERS: [Counter; 4] = [
    ("num_hits", "Requests that the cache answered", |totals| totals.cache_hit.count),
    ("num_misses", "Requests that it did not", |totals| totals.cache_miss.count),
    ("hit_duration", "Microseconds looking up hits", |totals| totals.cache_hit.nanos / 1000),
    ("miss_duration", "Microseconds looking up misses", |totals| totals.cache_miss.nanos / 1000),
];

const REASONS: [(Failure, &str); 4] = [
    (Failure::Rejected, "REJECTED"),
    (Failure::Cancelled, "CANCELED"),
    (Failure::Backend, "BACKEND"),
    (Failure::Other, "OTHER"),
];

pub struct Metrics {
    server: Arc<Server>,
    /// The machine's CPU time at the last scrape, unless CPU metrics are off.
    cpu: Option<Mutex<CpuTicks>>,
}

#[derive(Clone, Copy, Default)]
struct CpuTicks {
    busy: u64,
    all: u64,
}

impl Metrics {
    pub fn new(server: Arc<Server>, with_cpu: bool) -> Self {
        Self { server, cpu: with_cpu.then(|| Mutex::new(cpu_ticks().unwrap_or_default())) }
    }

    pub fn handle<B>(&self, request: &Request<B>) -> Response<Body> {
        let (status, text) = match (request.uri().path(), request.method()) {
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
        let models: Vec<_> = models
            .iter()
            .map(|model| (labels(model), model.statistics().totals(), model))
            .collect();
        let mut page = Page(String::new());
        for (name, help, value) in COUNTERS {
            page.family(
                &format!("nv_inference_{name}"),
                "counter",
                help,
                models.iter().map(|(labels, totals, _)| (labels, value(totals))),
            );
        }
        let cached = Vec::from_iter(models.iter().filter(|it| it.2.is_cached()));
        for (name, help, value) in CACHE_COUNTERS.into_iter().filter(|_| !cached.is_empty()) {
            let samples = cached.iter().map(|(labels, totals, _)| (labels, value(totals)));
            page.family(&format!("nv_cache_{name}_per_model"), "counter", help, samples);
        }
        let failures = models.iter().flat_map(|(labels, totals, _)| {
            // Labels in alphabetical order, as Triton writes them, for scripts that match on text.
            let (before, version) = labels.rsplit_once(',').unwrap_or_default();
            REASONS.map(|(failure, reason)| {
                (
                    format!("{before},reason=\"{reason}\",{version}"),
                    totals.failures[failure as usize],
                )
            })
        });
        page.family("nv_inference_request_failure", "counter", "Requests that failed", failures);
        let pending =
            models.iter().map(|(labels, _, model)| (labels, model.statistics().pending()));
        page.family(
            "nv_inference_pending_request_count",
            "gauge",
            "Requests that have not started",
            pending,
        );
        let loads =
            models.iter().map(|(labels, _, model)| (labels, model.load_duration().as_secs_f64()));
        page.family(
            "nv_model_load_duration_secs",
            "gauge",
            "Seconds that the model took to load",
            loads,
        );
        let own = models.iter().flat_map(|(labels, _, model)| {
            model.metrics().into_iter().map(move |metric| (labels.as_str(), metric))
        });
        page.backend_metrics(own.collect());
        self.server
            .models
            .custom_metrics()
            .families()
            .iter()
            .for_each(|it| page.custom_metrics(it));
        let (tensors, bytes) = self.server.references.owner.usage();
        page.family(
            "despina_reference_tensors",
            "gauge",
            "Tensors on offer by reference, or mapped by their receiver",
            [("", tensors)],
        );
        page.family(
            "despina_reference_bytes",
            "gauge",
            "Memory that is held for references",
            [("", bytes)],
        );
        self.render_memory(&mut page);
        self.render_machine(&mut page);
        page.0
    }

    fn render_memory(&self, page: &mut Page) {
        let (repository, (served, leaving)) =
            (&self.server.repository, self.server.models.byte_sizes());
        let help = "Memory that the loaded models have reported";
        page.family("despina_model_memory_bytes", "gauge", help, [("", served + leaving)]);
        if let Some(budget) = repository.budget_bytes() {
            page.family("despina_model_memory_budget_bytes", "gauge", "Its limit", [("", budget)]);
            let (help, count) = ("Models unloaded to make room", repository.evictions());
            page.family("despina_model_evictions_total", "counter", help, [("", count)]);
        }
    }

    fn render_machine(&self, page: &mut Page) -> Option<()> {
        let (earlier, now) = (self.cpu.as_ref()?, cpu_ticks()?);
        let earlier = std::mem::replace(&mut *earlier.lock(), now);
        let utilization = now.busy.saturating_sub(earlier.busy) as f64
            / now.all.saturating_sub(earlier.all).max(1) as f64;
        page.family(
            "nv_cpu_utilization",
            "gauge",
            "The machine's busy share since the last scrape",
            [("", utilization)],
        );

        let memory = fs::read_to_string("/proc/meminfo").ok()?;
        let bytes = |key| {
            Some(
                memory
                    .lines()
                    .find_map(|line| line.strip_prefix(key))?
                    .split_whitespace()
                    .next()?
                    .parse::<u64>()
                    .ok()?
                    * 1024,
            )
        };
        let (total, available) = (bytes("MemTotal:")?, bytes("MemAvailable:")?);
        page.family("nv_cpu_memory_total_bytes", "gauge", "The machine's memory", [("", total)]);
        page.family(
            "nv_cpu_memory_used_bytes",
            "gauge",
            "The machine's memory in use",
            [("", total.saturating_sub(available))],
        );
        Some(())
    }
}

struct Page(String);

impl Page {
    fn family(
        &mut self,
        name: &str,
        kind: &str,
        help: &str,
        samples: impl IntoIterator<Item = (impl AsRef<str>, impl Display)>,
    ) {
        self.heading(name, kind, help);
        for (labels, value) in samples {
            self.sample(name, labels.as_ref(), value);
        }
    }

    fn backend_metrics(&mut self, mut metrics: Vec<(&str, Metric)>) {
        metrics.sort_by_key(|(_, metric)| metric.name);
        let mut family = "";
        for (labels, Metric { name, help, reading }) in metrics {
            if std::mem::replace(&mut family, name) != name {
                let kind = match reading {
                    Reading::Counter(_) => "counter",
                    Reading::Gauge(_) => "gauge",
                    Reading::Histogram(_) => "histogram",
                };
                self.heading(name, kind, help);
            }
            match reading {
                Reading::Counter(value) => self.sample(name, labels, value),
                Reading::Gauge(value) => self.sample(name, labels, value),
                Reading::Histogram(histogram) => self.histogram(name, labels, &histogram),
            }
        }
    }

    fn custom_metrics(&mut self, family @ Family { name, help, kind, .. }: &Family) {
        let kind = match kind {
            Kind::Counter => "counter",
            Kind::Gauge => "gauge",
            Kind::Histogram => "histogram",
        };
        self.heading(name, kind, &help.replace('\\', r"\\").replace('\n', r"\n"));
        for (labels, value) in family.values() {
            let labels = Vec::from_iter(
                labels.iter().map(|(key, value)| format!("{key}=\"{}\"", escape(value))),
            );
            match value {
                Value::Number(value) => self.sample(name, &labels.join(","), number(value)),
                Value::Histogram(histogram) => self.histogram(name, &labels.join(","), &histogram),
            }
        }
    }

    fn histogram(&mut self, name: &str, labels: &str, histogram: &Histogram) {
        let comma = if labels.is_empty() { "" } else { "," };
        for (bound, count) in histogram.buckets() {
            self.sample(
                &format!("{name}_bucket"),
                &format!("{labels}{comma}le=\"{}\"", number(bound)),
                count,
            );
        }
        self.sample(&format!("{name}_sum"), labels, number(histogram.sum()));
        self.sample(&format!("{name}_count"), labels, histogram.count());
    }

    fn heading(&mut self, name: &str, kind: &str, help: &str) {
        let _ = writeln!(self.0, "# HELP {name} {help}\n# TYPE {name} {kind}");
    }

    fn sample(&mut self, name: &str, labels: &str, value: impl Display) {
        let _ = match labels {
            "" => writeln!(self.0, "{name} {value}"),
            labels => writeln!(self.0, "{name}{{{labels}}} {value}"),
        };
    }
}

fn number(value: f64) -> String {
    value.to_string().replace("inf", "+Inf").replace("-+", "-")
}

fn escape(text: &str) -> String {
    text.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n")
}

/// A config's `metric_tags` come first, each with an underscore before its name.
fn labels(model: &Model) -> String {
    let tags: String = model
        .config()
        .metric_tags
        .iter()
        .map(|(key, value)| format!("_{key}=\"{}\",", escape(value)))
        .collect();
    format!("{tags}model=\"{}\",version=\"{}\"", escape(model.name()), model.version())
}

fn cpu_ticks() -> Option<CpuTicks> {
    let stat = fs::read_to_string("/proc/stat").ok()?;
    // user, nice, system, idle, iowait, irq, softirq, steal
    let ticks: Vec<u64> =
        stat.split_whitespace().skip(1).take(8).map_while(|word| word.parse().ok()).collect();
    let all = ticks.iter().sum();
    Some(CpuTicks { busy: all - ticks.get(3..5)?.iter().sum::<u64>(), all })
}
