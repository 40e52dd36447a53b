//! One reading of the server. The page makes rates of the totals in two of them.

use despina_core::{IndexEntry, Model, metrics::Reading, repository::Repository};
use despina_tensor::Result;
use serde_json::{Map, Value, json};

pub fn read(name: &str, repository: &Repository, members: Option<Result<Value>>) -> Value {
    let models = repository.models();
    let row = |entry: IndexEntry| {
        let served = entry.version.and_then(|it| models.resolve(&entry.name, Some(it)).ok());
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
    let members = members.and_then(|it| it.map_err(|error| problems.push(error.to_string())).ok());
    json!({
        "name": name,
        "version": env!("CARGO_PKG_VERSION"),
        "models": Vec::from_iter(index.into_iter().map(row)),
        "memory": models.byte_sizes().0,
        "budget": repository.budget_bytes(),
        "members": members,
        "problems": problems,
    })
}

fn served_model(model: &Model) -> Value {
    let totals = model.statistics().totals();
    let metrics = model.metrics().into_iter().filter_map(|metric| match metric.reading {
        Reading::Counter(value) => Some((metric.name.to_owned(), value.into())),
        Reading::Gauge(value) => Some((metric.name.to_owned(), value.into())),
        Reading::Histogram(_) => None,
    });
    json!({
        "engine": model.engine(),
        "succeeded": totals.success.count,
        "failed": totals.fail.count,
        "nanos": totals.success.nanos,
        "queueNanos": totals.queue.nanos,
        "waiting": model.statistics().pending(),
        "metrics": Map::from_iter(metrics),
    })
}
