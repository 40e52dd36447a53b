//! Checks an ensemble against the configs of its steps, where those are known.

use std::collections::{HashMap, HashSet};

use despina_proto::{DataType, ModelConfig, ModelTensorReshape, ModelTransactionPolicy};

use super::graph::Graph;
use crate::config::Draft;

/// One end of a wire.
struct Port<'a> {
    label: String,
    data_type: DataType,
    dims: &'a [i64],
    is_batched: bool,
}

impl<'a> Port<'a> {
    fn new(config: &ModelConfig, name: &str, data_type: DataType, dims: &'a [i64]) -> Self {
        let label = format!("'{name}' of '{}'", config.name);
        Self { label, data_type, dims, is_batched: config.max_batch_size > 0 }
    }

    fn whole(&self) -> Vec<i64> {
        self.is_batched.then_some(-1).into_iter().chain(self.dims.iter().copied()).collect()
    }

    /// As in Triton, the shapes must agree either with or without their batch dimensions.
    fn feeds(&self, reader: &Self, draft: &mut Draft, path: &str) {
        let agree = |a: &[i64], b: &[i64]| {
            a.len() == b.len() && a.iter().zip(b).all(|(&a, &b)| a == b || a == -1 || b == -1)
        };
        let (ours, theirs) = if self.data_type != reader.data_type {
            (self.data_type.as_str_name().to_owned(), reader.data_type.as_str_name().to_owned())
        } else if !agree(self.dims, reader.dims) && !agree(&self.whole(), &reader.whole()) {
            (format!("{:?}", self.whole()), format!("{:?}", reader.whole()))
        } else {
            return;
        };
        let (from, to) = (&self.label, &reader.label);
        let message =
            format_args!("{from} is {ours}, but feeds {to}, which is {theirs}; make them agree");
        draft.error(path, message);
    }
}

fn inner<'a>(dims: &'a [i64], reshape: &'a Option<ModelTensorReshape>) -> &'a [i64] {
    reshape.as_ref().map_or(dims, |reshape| &reshape.shape)
}

pub fn check(draft: &mut Draft, graph: &Graph, configs: &[Option<&ModelConfig>]) {
    let own = draft.config.clone();
    let mut sources = Vec::from_iter(own.input.iter().map(|input| {
        Some(Port::new(&own, &input.name, input.data_type(), inner(&input.dims, &input.reshape)))
    }));
    sources.resize_with(graph.wires.len(), || None);
    for (step, config) in graph.steps.iter().zip(configs) {
        let (Some(config), model) = (config, &step.model) else { continue };
        if (1..own.max_batch_size).contains(&config.max_batch_size) {
            let (ours, theirs) = (own.max_batch_size, config.max_batch_size);
            draft.error(
                "max_batch_size",
                format_args!("max_batch_size is {ours}, but step '{model}' takes {theirs}; lower it, or raise that"),
            );
        }
        let inputs = HashMap::<&str, _>::from_iter(config.input.iter().map(|it| (&*it.name, it)));
        let outputs = HashMap::<&str, _>::from_iter(config.output.iter().map(|it| (&*it.name, it)));
        let mapped = HashSet::<&str>::from_iter(step.inputs.iter().map(|(name, _)| name.as_str()));
        for (name, wire) in &step.inputs {
            let path = step.path(&format!("input_map[{name}]"));
            match (inputs.get(name.as_str()), &sources[*wire]) {
                (Some(input), Some(source)) => {
                    let reader = Port::new(config, name, input.data_type(), &input.dims);
                    source.feeds(&reader, draft, &path);
                }
                (Some(_), None) => {}
                (None, _) => {
                    let advice = draft.advice(name, config.input.iter().map(|it| &*it.name));
                    draft.error(&path, format_args!("'{model}' has no input '{name}'; {advice}"));
                }
            }
        }
        for input in config.input.iter().filter(|input| !input.optional) {
            if !mapped.contains(input.name.as_str()) {
                draft.error(
                    &step.path("model_name"),
                    format_args!("'{model}' needs input '{}'; add it to the input_map", input.name),
                );
            }
        }
        for (name, wire) in &step.outputs {
            let output = outputs.get(name.as_str());
            sources[*wire] = output.map(|it| Port::new(config, name, it.data_type(), &it.dims));
            if output.is_none() {
                let advice = draft.advice(name, config.output.iter().map(|it| &*it.name));
                draft.error(
                    &step.path(&format!("output_map[{name}]")),
                    format_args!("'{model}' has no output '{name}'; {advice}"),
                );
            }
        }
    }
    for (at, output) in own.output.iter().enumerate() {
        if let Some(source) = &sources[graph.by_name[output.name.as_str()]] {
            let dims = inner(&output.dims, &output.reshape);
            let reader = Port::new(&own, &output.name, output.data_type(), dims);
            source.feeds(&reader, draft, &format!("output[{at}]"));
        }
    }
}

/// Marks the wires that follow a decoupled step. With such a step, the ensemble is decoupled too.
pub fn trace_streams(draft: &mut Draft, graph: &mut Graph, configs: &[Option<&ModelConfig>]) {
    let Graph { steps, wires, .. } = graph;
    for (at, (step, config)) in steps.iter().zip(configs).enumerate() {
        let mut streams = step.inputs.iter().filter_map(|input| wires[input.1].stream);
        let stream = streams.next();
        if let Some((one, other)) = stream.zip(streams.find(|other| Some(*other) != stream)) {
            let (model, one, other) = (&step.model, &steps[one].model, &steps[other].model);
            draft.error(
                &step.path("model_name"),
                format_args!("'{model}' reads from the decoupled steps '{one}' and '{other}', whose responses cannot be paired; join them in a Python model"),
            );
        }
        let policy = config.and_then(|config| config.model_transaction_policy);
        let stream = if policy.is_some_and(|it| it.decoupled) { Some(at) } else { stream };
        step.outputs.iter().for_each(|output| wires[output.1].stream = stream);
    }
    let decoupled = wires.iter().any(|wire| wire.stream.is_some());
    draft.config.model_transaction_policy = Some(ModelTransactionPolicy { decoupled });
}
