//! Writes metrics in Prometheus's text exposition format.

use std::fmt::{Display, Write};

use despina_core::metrics::{
    Histogram, Metric, MetricValue,
    custom::{Family, Kind, Value},
};

/// The text of one scrape. Labels are passed as they appear between the braces of a sample.
#[derive(Default)]
pub struct MetricsPage {
    text: String,
}

impl MetricsPage {
    pub fn into_text(self) -> String {
        self.text
    }

    /// Writes a family of counters or gauges. Each sample is its labels and its value.
    pub fn family(
        &mut self,
        name: &str,
        kind: Kind,
        help: &str,
        samples: impl IntoIterator<Item = (impl AsRef<str>, impl Display)>,
    ) {
        self.heading(name, &kind, help);
        for (labels, value) in samples {
            self.sample(name, labels.as_ref(), value);
        }
    }

    /// Writes a gauge that has no labels.
    pub fn gauge(&mut self, name: &str, help: &str, value: impl Display) {
        self.family(name, Kind::Gauge, help, [("", value)]);
    }

    /// Writes the metrics that backends report, each with the labels of its model. The format wants
    /// the samples of a family together, under one heading.
    pub fn backend_metrics(&mut self, mut metrics: Vec<(&str, Metric)>) {
        metrics.sort_by_key(|(_, metric)| metric.name);
        let mut current_family = "";
        for (labels, Metric { name, help, reading }) in metrics {
            if name != current_family {
                current_family = name;
                let kind = match reading {
                    MetricValue::Counter(_) => Kind::Counter,
                    MetricValue::Gauge(_) => Kind::Gauge,
                    MetricValue::Histogram(_) => Kind::Histogram,
                };
                self.heading(name, &kind, help);
            }
            match reading {
                MetricValue::Counter(value) => self.sample(name, labels, value),
                MetricValue::Gauge(value) => self.sample(name, labels, value),
                MetricValue::Histogram(histogram) => self.histogram(name, labels, &histogram),
            }
        }
    }

    /// Writes a family that a model has defined for itself.
    pub fn custom_family(&mut self, family: &Family) {
        let Family { name, help, kind, .. } = family;
        self.heading(name, kind, &help.replace('\\', r"\\").replace('\n', r"\n"));
        for (labels, value) in family.values() {
            let labels: Vec<_> = labels.iter().map(|(key, value)| label(key, value)).collect();
            let labels = labels.join(",");
            match value {
                Value::Number(value) => self.sample(name, &labels, format_float(value)),
                Value::Histogram(histogram) => self.histogram(name, &labels, &histogram),
            }
        }
    }

    fn histogram(&mut self, name: &str, labels: &str, histogram: &Histogram) {
        let comma = if labels.is_empty() { "" } else { "," };
        for (bound, count) in histogram.buckets() {
            let labels = format!("{labels}{comma}le=\"{}\"", format_float(bound));
            self.sample(&format!("{name}_bucket"), &labels, count);
        }
        self.sample(&format!("{name}_sum"), labels, format_float(histogram.sum()));
        self.sample(&format!("{name}_count"), labels, histogram.count());
    }

    fn heading(&mut self, name: &str, kind: &Kind, help: &str) {
        let kind = match kind {
            Kind::Counter => "counter",
            Kind::Gauge => "gauge",
            Kind::Histogram => "histogram",
        };
        let _ = writeln!(self.text, "# HELP {name} {help}\n# TYPE {name} {kind}");
    }

    fn sample(&mut self, name: &str, labels: &str, value: impl Display) {
        let _ = match labels {
            "" => writeln!(self.text, "{name} {value}"),
            labels => writeln!(self.text, "{name}{{{labels}}} {value}"),
        };
    }
}

/// Returns `key="value"`, with the value escaped.
pub fn label(key: &str, value: &str) -> String {
    let value = value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
    format!("{key}=\"{value}\"")
}

/// Formats a number as Rust does, except for Prometheus's spelling of the infinities.
fn format_float(value: f64) -> String {
    match value {
        f64::INFINITY => "+Inf".to_owned(),
        f64::NEG_INFINITY => "-Inf".to_owned(),
        _ => value.to_string(),
    }
}
