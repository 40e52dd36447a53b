//! A backend's own metrics, as they stand at a scrape.

pub mod custom;

use std::borrow::Cow;

/// One metric of one model. The frontend adds the labels that name the model.
pub struct Metric {
    /// The whole name, as Prometheus is to have it.
    pub name: &'static str,
    pub help: &'static str,
    pub reading: MetricValue,
}

pub enum MetricValue {
    Counter(u64),
    Gauge(f64),
    Histogram(Histogram),
}

/// A Prometheus histogram.
#[derive(Clone)]
pub struct Histogram {
    /// The upper bound of each bucket, in rising order.
    bounds: Cow<'static, [f64]>,
    /// The number of values in each bucket, and last the number beyond the highest bound.
    counts: Vec<u64>,
    sum: f64,
}

impl Histogram {
    pub fn new(bounds: impl Into<Cow<'static, [f64]>>) -> Self {
        let bounds = bounds.into();
        Self { counts: vec![0; bounds.len() + 1], bounds, sum: 0.0 }
    }

    pub fn record(&mut self, value: f64) {
        self.counts[self.bounds.partition_point(|&bound| bound < value)] += 1;
        self.sum += value;
    }

    /// Adds the values of a histogram that has the same bounds.
    pub fn merge(&mut self, other: &Self) {
        for (count, added) in self.counts.iter_mut().zip(&other.counts) {
            *count += added;
        }
        self.sum += other.sum;
    }

    /// Returns each bound, ending with infinity, and how many values are no greater.
    pub fn buckets(&self) -> impl Iterator<Item = (f64, u64)> {
        let totals = self.counts.iter().scan(0, |total, count| {
            *total += count;
            Some(*total)
        });
        self.bounds.iter().copied().chain([f64::INFINITY]).zip(totals)
    }

    pub fn count(&self) -> u64 {
        self.counts.iter().sum()
    }

    pub fn sum(&self) -> f64 {
        self.sum
    }
}
