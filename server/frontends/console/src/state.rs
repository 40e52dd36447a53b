//! The JSON at `/ui/state`, which is a snapshot of the server. Its counters are totals, and the page
//! computes rates from the difference between two snapshots.

use despina_core::{IndexEntry, Model, metrics::MetricValue, repository::Repository};
use despina_tensor::Result;
use serde_json::{Map, Value, json};

/// Takes a snapshot. `members` is `None` for a server that is not in a cluster.
pub fn read(server_name: &str, repository: &Repository, members: Option<Result<Value>>) -> Value {
    let models = repository.models();
    let row = |entry: IndexEntry| {
        let served =
            entry.version.and_then(|version| models.resolve(&entry.name, Some(version)).ok());
        json!({
            "name": entry.name.as_str(),
            "version": entry.version,
            "state": entry.state.map(|state| state.name()),
            "reason": entry.reason,
            "served": served.as_deref().map(served_model),
        })
    };
    // A repository that cannot be listed must not hide the models that are served.
    let (index, mut problems) = match repository.index(false) {
        Ok(index) => (index, Vec::new()),
        Err(error) => (repository.index(true).unwrap_or_default(), vec![error.to_string()]),
    };
    let members = members.transpose().unwrap_or_else(|error| {
        problems.push(error.to_string());
        None
    });
    let rows: Vec<Value> = index.into_iter().map(row).collect();
    json!({
        "name": server_name,
        "version": env!("CARGO_PKG_VERSION"),
        "models": rows,
        "memory": models.byte_sizes().0,
        "budget": repository.budget_bytes(),
        "members": members,
        "problems": problems,
    })
}

/// Returns the engine, the statistics and the backend's own metrics of a model that is loaded.
fn served_model(model: &Model) -> Value {
    let totals = model.statistics().totals();
    let metrics = model.metrics().into_iter().filter_map(|metric| match metric.reading {
        MetricValue::Counter(value) => Some((metric.name.to_owned(), value.into())),
        MetricValue::Gauge(value) => Some((metric.name.to_owned(), value.into())),
        MetricValue::Histogram(_) => None,
    });
    json!({
        "engine": model.engine(),
        "succeeded": totals.success.count,
        "failed": totals.fail.count,
        "nanos": totals.success.nanos,
        "queueNanos": totals.queue.nanos,
        "waiting": model.statistics().pending(),
        "metrics": metrics.collect::<Map<_, _>>(),
    })
}
