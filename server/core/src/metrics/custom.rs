//! Metrics that models' own code defines. Those with one name and the same labels are one series.

use std::{
    collections::BTreeMap,
    sync::{Arc, Weak},
};

use despina_tensor::{Error, Quoted, Result};
use parking_lot::Mutex;

use super::Histogram;

const RESERVED: [&str; 5] = ["despina_", "nv_inference_", "nv_cpu_", "nv_cache_", "nv_model_"];
const MAX_BUCKETS: usize = 1024;

pub type Labels = BTreeMap<String, String>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Counter,
    Gauge,
    Histogram,
}

#[derive(Clone)]
pub enum Value {
    Number(f64),
    Histogram(Histogram),
}

/// A family or a series is shown for as long as something holds it.
#[derive(Default)]
pub struct Registry(Mutex<WeakMap<String, Family>>);

pub struct Family {
    pub name: String,
    pub help: String,
    pub kind: Kind,
    series: Mutex<WeakMap<Labels, Series>>,
}

pub struct Series(pub Mutex<Value>);

/// A map whose entries last for as long as something else holds their values.
struct WeakMap<K, V> {
    entries: BTreeMap<K, Weak<V>>,
    /// Dead entries are swept out once the map has doubled, which costs each insertion little.
    length_after_sweep: usize,
}

impl<K, V> Default for WeakMap<K, V> {
    fn default() -> Self {
        Self { entries: BTreeMap::new(), length_after_sweep: 0 }
    }
}

impl<K: Ord, V> WeakMap<K, V> {
    fn get(&self, key: &K) -> Option<Arc<V>> {
        self.entries.get(key)?.upgrade()
    }

    fn insert(&mut self, key: K, value: &Arc<V>) {
        if self.entries.len() > 2 * self.length_after_sweep {
            self.entries.retain(|_, value| value.strong_count() > 0);
            self.length_after_sweep = self.entries.len();
        }
        self.entries.insert(key, Arc::downgrade(value));
    }
}

impl Registry {
    pub fn family(&self, name: String, help: String, kind: Kind) -> Result<Arc<Family>> {
        check_name("metric", &name, ":")?;
        if let Some(prefix) = RESERVED.iter().find(|prefix| name.starts_with(*prefix)) {
            return Err(Error::invalid(format!(
                "names that begin with '{prefix}' are the server's own; rename '{name}'"
            )));
        }
        let mut families = self.0.lock();
        match families.get(&name) {
            Some(family) if family.kind == kind => Ok(family),
            Some(family) => Err(Error::invalid(format!(
                "metric '{name}' is a {:?} already; give this one another name",
                family.kind
            ))),
            None => {
                let family = Arc::new(Family { name, help, kind, series: Mutex::default() });
                families.insert(family.name.clone(), &family);
                Ok(family)
            }
        }
    }

    pub fn families(&self) -> Vec<Arc<Family>> {
        self.0.lock().entries.values().filter_map(Weak::upgrade).collect()
    }
}

impl Family {
    pub fn series(&self, labels: Labels, buckets: Option<Vec<f64>>) -> Result<Arc<Series>> {
        labels.keys().try_for_each(|name| check_name("label", name, ""))?;
        let value = match (self.kind, buckets) {
            (Kind::Histogram, Some(bounds))
                if bounds.len() <= MAX_BUCKETS
                    && bounds.is_sorted_by(|a, b| a < b)
                    && !labels.contains_key("le") =>
            {
                Value::Histogram(Histogram::new(bounds))
            }
            (Kind::Histogram, _) => {
                return Err(Error::invalid(format!(
                    "a histogram needs up to {MAX_BUCKETS} buckets, in rising order, and no label 'le'"
                )));
            }
            (_, Some(_)) => return Err(Error::invalid("only a histogram has buckets")),
            (_, None) => Value::Number(0.0),
        };
        let mut all = self.series.lock();
        Ok(all.get(&labels).unwrap_or_else(|| {
            let series = Arc::new(Series(Mutex::new(value)));
            all.insert(labels, &series);
            series
        }))
    }

    pub fn values(&self) -> Vec<(Labels, Value)> {
        let value = |(labels, series): (&Labels, &Weak<Series>)| {
            Some((labels.clone(), series.upgrade()?.0.lock().clone()))
        };
        self.series.lock().entries.iter().filter_map(value).collect()
    }
}

fn check_name(what: &str, name: &str, also: &str) -> Result<()> {
    let is_allowed = |it: char| it.is_ascii_alphanumeric() || it == '_' || also.contains(it);
    if name.chars().all(is_allowed) && name.starts_with(|it: char| !it.is_ascii_digit()) {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "a {what}'s name has letters, digits and '_', and no digit first, unlike {}",
        Quoted(name)
    )))
}
