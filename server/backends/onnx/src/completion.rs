//! Completes a config from the graph, and finds where the two disagree.

use std::collections::{HashMap, HashSet};

use despina_core::{
    config::{self, Draft, Implicit},
    spelling,
};
use despina_proto::{
    ModelConfig, ModelInput, ModelOutput, ModelTensorReshape, model_config::SchedulingChoice,
};

use crate::graph::{Graph, Port};

/// The fields that an input and an output have in common.
struct Declared<'a> {
    name: &'a str,
    data_type: &'a mut i32,
    dims: &'a mut Vec<i64>,
    reshape: &'a mut Option<ModelTensorReshape>,
    is_ragged: bool,
}

/// A graph's inputs or its outputs.
struct Ports<'a> {
    all: &'a [Port],
    by_name: HashMap<&'a str, &'a Port>,
}

impl<'a> Ports<'a> {
    fn new(all: &'a [Port]) -> Self {
        Self { all, by_name: all.iter().rev().map(|port| (port.name.as_str(), port)).collect() }
    }

    fn find(&self, name: &str) -> Option<&'a Port> {
        self.by_name.get(name).copied()
    }

    fn names(&self) -> impl Iterator<Item = &'a str> + Clone {
        self.all.iter().map(|port| port.name.as_str())
    }
}

pub fn reconcile(draft: &mut Draft, graph: &Graph, default_max_batch_size: i32) {
    if draft.may_complete {
        let is_partial = draft.config.input.is_empty() || draft.config.output.is_empty();
        if is_partial {
            choose_max_batch_size(draft, graph, default_max_batch_size);
        }
        list_missing(draft, graph);
        let config = &mut draft.config;
        let is_open = is_partial && config.max_batch_size > 1 && config.scheduling_choice.is_none();
        if is_open && has_independent_rows(config, graph) {
            config.scheduling_choice = Some(SchedulingChoice::DynamicBatching(Default::default()));
        }
    }
    let input_ports = Ports::new(&graph.inputs);
    let output_ports = Ports::new(&graph.outputs);
    let implicit = config::implicit_inputs(&draft.config);
    check_implicit(draft, "input", &implicit, &input_ports);
    check_implicit(draft, "output", &config::implicit_outputs(&draft.config), &output_ports);
    let ragged = config::ragged_names(&draft.config).into_iter().map(str::to_owned);
    let ragged = HashSet::<_>::from_iter(ragged);
    let (mut inputs, mut outputs) =
        (std::mem::take(&mut draft.config.input), std::mem::take(&mut draft.config.output));
    for (at, ModelInput { name, data_type, dims, reshape, .. }) in inputs.iter_mut().enumerate() {
        reconcile_one(
            draft,
            "input",
            at,
            Declared { is_ragged: ragged.contains(name), name, data_type, dims, reshape },
            &input_ports,
        );
    }
    for (at, ModelOutput { name, data_type, dims, reshape, .. }) in outputs.iter_mut().enumerate() {
        reconcile_one(
            draft,
            "output",
            at,
            Declared { is_ragged: ragged.contains(name), name, data_type, dims, reshape },
            &output_ports,
        );
    }
    let given = HashSet::<_>::from_iter(
        inputs.iter().map(|it| &it.name).chain(implicit.iter().map(|it| &it.name)),
    );
    for port in graph.required_inputs().filter(|port| !given.contains(&port.name)) {
        draft.error(
            "input",
            format_args!(
                "the graph needs input '{}' ({port}), which the config does not list",
                port.name
            ),
        );
    }
    if outputs.is_empty() {
        draft.error("output", "the model has no output that is a tensor; list one in the config, or export it with one");
    }
    (draft.config.input, draft.config.output) = (inputs, outputs);
}

fn check_implicit(draft: &mut Draft, side: &str, implicit: &[Implicit], ports: &Ports<'_>) {
    for Implicit { name, data_type, path } in implicit {
        let problem = match ports.find(name) {
            Some(port) if port.data_type().ok() == config::data_type(*data_type) => continue,
            Some(port) => {
                format!("is {} in the config, but {port} in the graph", data_type.as_str_name())
            }
            None => format!("is not in the graph; {}", spelling::advice(name, ports.names())),
        };
        draft.error(path, format_args!("{side} '{name}' {problem}"));
    }
}

/// As Triton does: if the first dimension of everything can vary, it is the batch.
fn choose_max_batch_size(draft: &mut Draft, graph: &Graph, default_max_batch_size: i32) {
    let is_chosen = draft.config.max_batch_size > 0 || draft.is_written("max_batch_size");
    let config = &mut draft.config;
    let listed = HashSet::<_>::from_iter(config.output.iter().map(|output| &output.name));
    let served = |port: &&Port| {
        listed.contains(&port.name) || (listed.is_empty() && port.data_type().is_ok())
    };
    let mut ports = graph.required_inputs().chain(graph.outputs.iter().filter(served));
    let can_batch = graph.required_inputs().next().is_some()
        && ports.all(|port| port.dims.as_ref().is_some_and(|dims| dims.first() == Some(&-1)));

    // Dims that were written with every dimension of the graph leave none for a batch.
    let input_ports = Ports::new(&graph.inputs);
    let output_ports = Ports::new(&graph.outputs);
    let inputs =
        config.input.iter().map(|input| (&input_ports, &input.name, &input.dims, &input.reshape));
    let outputs = config
        .output
        .iter()
        .map(|output| (&output_ports, &output.name, &output.dims, &output.reshape));
    let spelt_out = inputs.chain(outputs).any(|(ports, name, dims, reshape)| {
        let rank = reshape.as_ref().map_or(dims, |reshape| &reshape.shape).len();
        ports.find(name).and_then(|port| port.dims.as_ref()).is_some_and(|dims| dims.len() == rank)
    });
    if can_batch && !spelt_out && !is_chosen {
        config.max_batch_size = default_max_batch_size;
    }
}

/// Whether joining requests is proven to change no answer. Triton assumes so, though the first
/// dimension may be time, or a graph may scale by its whole input.
fn has_independent_rows(config: &ModelConfig, graph: &Graph) -> bool {
    let required = HashSet::<_>::from_iter(graph.required_inputs().map(|port| &port.name));
    let is_plain = |input: &ModelInput| !input.allow_ragged_batch && required.contains(&input.name);
    config.batch_input.is_empty()
        && config.batch_output.is_empty()
        && config.input.iter().all(is_plain)
        && config.output.iter().all(|output| graph.independent_outputs.contains(&output.name))
}

/// Every input that the graph needs is served. Outputs are a choice, unless none is listed.
fn list_missing(draft: &mut Draft, graph: &Graph) {
    let supplied = config::implicit_inputs(&draft.config).into_iter().map(|input| input.name);
    let listed = draft.config.input.iter().map(|input| input.name.clone());
    let mut known = HashSet::<_>::from_iter(supplied.chain(listed));
    for port in graph.required_inputs().filter(|port| known.insert(port.name.clone())) {
        draft.config.input.push(ModelInput { name: port.name.clone(), ..Default::default() });
    }
    if draft.config.output.is_empty() {
        let states = config::implicit_outputs(&draft.config).into_iter().map(|output| output.name);
        let states = HashSet::<_>::from_iter(states);
        for port in graph.outputs.iter().filter(|port| !states.contains(&port.name)) {
            match port.data_type() {
                Ok(_) => draft
                    .config
                    .output
                    .push(ModelOutput { name: port.name.clone(), ..Default::default() }),
                Err(kind) => draft.warn(
                    "",
                    format_args!("output '{}' is not served, because it is {kind}", port.name),
                ),
            }
        }
    }
}

fn reconcile_one(
    draft: &mut Draft,
    side: &str,
    at: usize,
    declared: Declared<'_>,
    ports: &Ports<'_>,
) {
    let Declared { name, data_type, dims, reshape, is_ragged } = declared;
    let path = |field| format!("{side}[{at}].{field}");
    let Some(port) = ports.find(name) else {
        let nearest = spelling::nearest(name, ports.names())
            .map(|name| format!("; did you mean '{name}'?"))
            .unwrap_or_default();
        let message = format!(
            "the config has {side} '{name}', but the graph's {side}s are {}{nearest}",
            spelling::list(ports.names())
        );
        return draft.error(&path("name"), message);
    };
    let actual = match port.data_type() {
        Ok(actual) => config::written_data_type(actual),
        Err(kind) => return draft.error(&path("name"), format_args!("{side} '{name}' is {kind}, which the v2 protocol cannot carry; export the model with a plain tensor there")),
    };
    let written = despina_proto::DataType::try_from(*data_type).unwrap_or_default();
    if config::data_type(written).is_none() {
        *data_type = if draft.may_complete { actual.into() } else { *data_type };
    } else if written != actual {
        let (written, actual) = (written.as_str_name(), actual.as_str_name());
        draft.error(
            &path("data_type"),
            format_args!(
                "{side} '{name}' is {written} in the config, but {actual} ({port}) in the graph"
            ),
        );
    }

    if is_ragged {
        if side == "input" && port.dims.as_ref().is_some_and(|dims| dims != &[-1]) {
            draft.error(&path("name"), format_args!("a ragged batch comes as one dimension of any size, but input '{name}' is {port} in the graph"));
        }
        return;
    }
    let Some(whole) = &port.dims else {
        let unstated = format!("the graph states no shape for {side} '{name}'");
        if dims.is_empty() && side == "output" && draft.may_complete {
            *dims = vec![-1];
            draft.warn(
                &path("dims"),
                format_args!("{unstated}, so its metadata says [-1]; give it dims in the config"),
            );
        } else if dims.is_empty() {
            draft.error(&path("dims"), format_args!("{unstated}; give it dims in the config"));
        }
        return;
    };
    let batched = draft.config.max_batch_size > 0;
    if batched && whole.first() != Some(&-1) {
        let message = format!(
            "max_batch_size is {} in the config, but {side} '{name}' has shape {whole:?} in the graph; set it to 0, or export the model with a variable first dimension",
            draft.config.max_batch_size
        );
        return draft.error("max_batch_size", message);
    }
    let actual = &whole[usize::from(batched)..];
    if dims.is_empty() && draft.may_complete {
        *dims = if actual.is_empty() { vec![1] } else { actual.to_vec() };
    }
    if actual.is_empty() && *dims == [1] {
        // The protocol has no scalars, so one element stands for one.
        reshape.get_or_insert_default();
    }
    let written = reshape.as_ref().map_or(&*dims, |reshape| &reshape.shape);
    // An output may be promised more loosely than the graph gives it. An input may not.
    let agree = |(&written, &actual): (&i64, &i64)| {
        actual == -1 || written == actual || (written == -1 && side == "output")
    };
    if !dims.is_empty() && (written.len() != actual.len() || !written.iter().zip(actual).all(agree))
    {
        let (field, batch) =
            (if reshape.is_some() { "reshape" } else { "dims" }, batched.then_some(&-1));
        let note = if batched { " (max_batch_size adds the first dimension)" } else { "" };
        let shape: Vec<_> = batch.into_iter().chain(written).collect();
        let message = format!(
            "{side} '{name}' has shape {shape:?} in the config{note}, but {whole:?} in the graph; change '{field}' from {written:?} to {actual:?}"
        );
        draft.error(&path(field), message);
    }
}
