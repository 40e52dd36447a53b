//! Custom metrics, which a model's own code defines.
//!
//! As in Prometheus, a family has a name, and holds one series for each set of labels. Models that
//! use the same name and labels share a series.

use std::{
    collections::BTreeMap,
    sync::{Arc, Weak},
};

use despina_tensor::{Error, Quoted, Result};
use parking_lot::Mutex;

use super::Histogram;

/// The server's own metrics begin with these.
const RESERVED_PREFIXES: [&str; 5] =
    ["despina_", "nv_inference_", "nv_cpu_", "nv_cache_", "nv_model_"];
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

/// All of a server's custom metrics. A family or a series is shown for as long as something holds it.
#[derive(Default)]
pub struct Registry(Mutex<WeakMap<String, Family>>);

/// The metrics that have one name.
pub struct Family {
    pub name: String,
    pub help: String,
    pub kind: Kind,
    series: Mutex<WeakMap<Labels, Series>>,
}

/// The value of a family for one set of labels.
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
    /// Returns the family with this name, and makes it if there is none.
    pub fn family(&self, name: String, help: String, kind: Kind) -> Result<Arc<Family>> {
        check_name("metric", &name, ":")?;
        if let Some(prefix) = RESERVED_PREFIXES.iter().find(|prefix| name.starts_with(*prefix)) {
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
    /// Returns the series with these labels, and makes it if there is none.
    pub fn series(&self, labels: Labels, buckets: Option<Vec<f64>>) -> Result<Arc<Series>> {
        for name in labels.keys() {
            check_name("label", name, "")?;
        }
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
        if let Some(existing) = all.get(&labels) {
            return Ok(existing);
        }
        let series = Arc::new(Series(Mutex::new(value)));
        all.insert(labels, &series);
        Ok(series)
    }

    pub fn values(&self) -> Vec<(Labels, Value)> {
        let value = |(labels, series): (&Labels, &Weak<Series>)| {
            Some((labels.clone(), series.upgrade()?.0.lock().clone()))
        };
        self.series.lock().entries.iter().filter_map(value).collect()
    }
}

/// Checks a name against Prometheus's rules. `also_allowed` lists further characters that it may have.
fn check_name(what: &str, name: &str, also_allowed: &str) -> Result<()> {
    let is_allowed = |character: char| {
        character.is_ascii_alphanumeric() || character == '_' || also_allowed.contains(character)
    };
    if name.chars().all(is_allowed) && name.starts_with(|first: char| !first.is_ascii_digit()) {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "a {what}'s name has letters, digits and '_', and no digit first, unlike {}",
        Quoted(name)
    )))
}
