//! The custom metrics that a model has made with `pb_utils.MetricFamily`.
//!
//! Their values are in the server, so instances share them and they outlast a worker's restart.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use despina_core::metrics::custom::{Family, Kind, Labels, Registry, Series, Value};
use despina_tensor::{Error, Result};

/// The most families and series that one model may have, counted together.
const MAX_METRICS: usize = 10_000;
/// The limit for a family's name and description together, and for all labels of a series.
const MAX_TEXT_BYTES: usize = 4096;

/// The number by which a worker names a series. It is the address of the series.
pub type SeriesId = usize;

/// One model's metric families, and their series. Triton calls a series a `Metric`.
#[derive(Default)]
pub struct CustomMetrics {
    families: BTreeMap<String, Arc<Family>>,
    series: HashMap<SeriesId, SeriesHandle>,
}

struct SeriesHandle {
    series: Arc<Series>,
    /// The number of Python `Metric` objects that refer to the series.
    references: usize,
}

impl CustomMetrics {
    /// Registers a family. `kind` is the value of Python's `MetricKind`.
    pub fn add_family(
        &mut self,
        registry: &Registry,
        name: String,
        description: String,
        kind: u8,
    ) -> Result<()> {
        check_text_size("name and description", name.len() + description.len())?;
        let kind = match kind {
            0 => Kind::Counter,
            1 => Kind::Gauge,
            _ => Kind::Histogram,
        };
        let family = registry.family(name, description, kind)?;
        self.check_room(self.families.contains_key(&family.name))?;
        self.families.insert(family.name.clone(), family);
        Ok(())
    }

    /// Finds or creates the series with these labels, adds a reference to it, and returns its id.
    pub fn add_series(
        &mut self,
        family: &str,
        labels: Labels,
        buckets: Option<Vec<f64>>,
    ) -> Result<SeriesId> {
        let label_bytes = labels.iter().map(|(name, value)| name.len() + value.len()).sum();
        check_text_size("labels", label_bytes)?;
        let family =
            self.families.get(family).ok_or_else(|| Error::invalid("the family is unknown"))?;
        let series = family.series(labels, buckets)?;
        let id = Arc::as_ptr(&series).addr();
        self.check_room(self.series.contains_key(&id))?;
        self.series.entry(id).or_insert(SeriesHandle { series, references: 0 }).references += 1;
        Ok(id)
    }

    /// Removes a reference to a series, and with the last reference the series itself.
    pub fn release(&mut self, id: SeriesId) {
        match self.series.get_mut(&id) {
            Some(handle) if handle.references > 1 => handle.references -= 1,
            _ => {
                self.series.remove(&id);
            }
        }
    }

    /// Adds an observation to a histogram. For another series it adds `value` or, with `replaces`,
    /// sets it. Values travel as text, since JSON has no infinity.
    pub fn record(&self, id: SeriesId, replaces: bool, value: &str) {
        let Ok(value) = value.parse::<f64>() else { return };
        let Some(handle) = self.series.get(&id) else { return };
        match &mut *handle.series.0.lock() {
            Value::Histogram(histogram) => histogram.record(value),
            Value::Number(total) if replaces => *total = value,
            Value::Number(total) => *total += value,
        }
    }

    /// Returns the value of a counter or a gauge, as text.
    pub fn read(&self, id: SeriesId) -> Result<String> {
        match self.series.get(&id).map(|handle| handle.series.0.lock().clone()) {
            Some(Value::Number(value)) => Ok(value.to_string()),
            _ => Err(Error::invalid("a histogram has no value()")),
        }
    }

    /// Fails if a metric is new and the model may have no more.
    fn check_room(&self, exists_already: bool) -> Result<()> {
        if !exists_already && self.families.len() + self.series.len() >= MAX_METRICS {
            return Err(Error::invalid(format!(
                "a model may have {MAX_METRICS} metrics; use fewer labels"
            )));
        }
        Ok(())
    }
}

fn check_text_size(what: &str, byte_size: usize) -> Result<()> {
    if byte_size > MAX_TEXT_BYTES {
        return Err(Error::invalid(format!(
            "a metric's {what} may have {MAX_TEXT_BYTES} bytes, not {byte_size}; shorten them"
        )));
    }
    Ok(())
}
