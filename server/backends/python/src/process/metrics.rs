//! The metrics that a model's workers have made. Those of a worker that dies stay for the next.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use despina_core::metrics::custom::{Family, Kind, Labels, Registry, Series, Value};
use despina_tensor::{Error, Result};

const MAX_METRICS: usize = 10_000;
/// For a family's name and description, and for a metric's labels.
const MAX_TEXT_BYTES: usize = 4096;

#[derive(Default)]
pub struct Metrics {
    families: BTreeMap<String, Arc<Family>>,
    /// By address, each with the number of Python objects that stand for it.
    series: HashMap<usize, (Arc<Series>, usize)>,
}

impl Metrics {
    pub fn family(
        &mut self,
        registry: &Registry,
        name: String,
        help: String,
        kind: u8,
    ) -> Result<()> {
        check_text("name and description", name.len() + help.len())?;
        let kind = [Kind::Counter, Kind::Gauge, Kind::Histogram][usize::from(kind.min(2))];
        let family = registry.family(name, help, kind)?;
        self.check_room(self.families.contains_key(&family.name))?;
        self.families.insert(family.name.clone(), family);
        Ok(())
    }

    /// Gives the number that the worker is to call it by.
    pub fn series(
        &mut self,
        family: &str,
        labels: Labels,
        buckets: Option<Vec<f64>>,
    ) -> Result<usize> {
        check_text("labels", labels.iter().map(|(name, value)| name.len() + value.len()).sum())?;
        let family =
            self.families.get(family).ok_or_else(|| Error::invalid("the family is unknown"))?;
        let series = family.series(labels, buckets)?;
        let number = Arc::as_ptr(&series).addr();
        self.check_room(self.series.contains_key(&number))?;
        self.series.entry(number).or_insert((series, 0)).1 += 1;
        Ok(number)
    }

    pub fn release(&mut self, number: usize) {
        match self.series.get_mut(&number) {
            Some((_, holders @ 2..)) => *holders -= 1,
            _ => _ = self.series.remove(&number),
        }
    }

    pub fn record(&self, number: usize, replaces: bool, value: &str) -> Option<()> {
        let value: f64 = value.parse().ok()?;
        match &mut *self.series.get(&number)?.0.0.lock() {
            Value::Histogram(histogram) => histogram.record(value),
            Value::Number(total) => *total = if replaces { value } else { *total + value },
        }
        Some(())
    }

    /// As text, since JSON has no infinity.
    pub fn read(&self, number: usize) -> Result<String> {
        match self.series.get(&number).map(|(series, _)| series.0.lock().clone()) {
            Some(Value::Number(value)) => Ok(value.to_string()),
            _ => Err(Error::invalid("a histogram has no value()")),
        }
    }

    fn check_room(&self, is_known: bool) -> Result<()> {
        match is_known || self.families.len() + self.series.len() < MAX_METRICS {
            true => Ok(()),
            false => Err(Error::invalid(format!(
                "a model may have {MAX_METRICS} metrics; use fewer labels"
            ))),
        }
    }
}

fn check_text(what: &str, byte_size: usize) -> Result<()> {
    if byte_size > MAX_TEXT_BYTES {
        return Err(Error::invalid(format!(
            "a metric's {what} may have {MAX_TEXT_BYTES} bytes, not {byte_size}; shorten them"
        )));
    }
    Ok(())
}
