//! Completes a model's config from its graph, and reports where the two disagree.
//!
//! This is Triton's auto-complete. A config may leave out its inputs and outputs, their types and
//! shapes, `max_batch_size` and `dynamic_batching`, and each is then derived from the graph. Whatever
//! the config does state is checked against the graph, so that a mistake fails the load and not a
//! request.

use std::{
    collections::{HashMap, HashSet},
    fmt, mem,
};

use despina_base::spelling;
use despina_core::config::{self, ConfigDraft, ImplicitTensor};
use despina_proto::{
    ModelConfig, ModelInput, ModelOutput, ModelTensorReshape, model_config::SchedulingChoice,
};

use crate::graph_info::{GraphInfo, GraphPort};

/// Whether a tensor is an input or an output. It displays as the name of the config's field.
#[derive(Clone, Copy, PartialEq)]
enum IoKind {
    Input,
    Output,
}

impl fmt::Display for IoKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Input => "input",
            Self::Output => "output",
        })
    }
}

/// One input or output of the config, through the fields that the two have in common.
struct DeclaredTensor<'a> {
    kind: IoKind,
    /// The position in the config's list of inputs or outputs.
    index: usize,
    name: &'a str,
    data_type: &'a mut i32,
    dims: &'a mut Vec<i64>,
    reshape: &'a mut Option<ModelTensorReshape>,
    is_ragged: bool,
}

/// A graph's inputs or its outputs, indexed by name.
struct PortIndex<'a> {
    ports: &'a [GraphPort],
    by_name: HashMap<&'a str, &'a GraphPort>,
}

impl<'a> PortIndex<'a> {
    fn new(ports: &'a [GraphPort]) -> Self {
        // The order is reversed so that the first of two ports with one name wins.
        let by_name = ports.iter().rev().map(|port| (port.name.as_str(), port)).collect();
        Self { ports, by_name }
    }

    fn find(&self, name: &str) -> Option<&'a GraphPort> {
        self.by_name.get(name).copied()
    }

    fn names(&self) -> impl Iterator<Item = &'a str> + Clone {
        self.ports.iter().map(|port| port.name.as_str())
    }
}

/// Fills in what the draft's config leaves out, if that is allowed, and adds an error to the draft for
/// each way in which the config contradicts the graph.
pub fn reconcile(draft: &mut ConfigDraft, graph: &GraphInfo, default_max_batch_size: i32) {
    if draft.may_complete {
        let lacks_tensors = draft.config.input.is_empty() || draft.config.output.is_empty();
        if lacks_tensors {
            choose_max_batch_size(draft, graph, default_max_batch_size);
        }
        add_missing_tensors(draft, graph);
        let config = &mut draft.config;
        let may_add_batching =
            lacks_tensors && config.max_batch_size > 1 && config.scheduling_choice.is_none();
        if may_add_batching && has_independent_rows(config, graph) {
            config.scheduling_choice = Some(SchedulingChoice::DynamicBatching(Default::default()));
        }
    }
    let input_ports = PortIndex::new(&graph.inputs);
    let output_ports = PortIndex::new(&graph.outputs);
    let implicit_inputs = config::implicit_inputs(&draft.config);
    let implicit_outputs = config::implicit_outputs(&draft.config);
    check_implicit(draft, IoKind::Input, &implicit_inputs, &input_ports);
    check_implicit(draft, IoKind::Output, &implicit_outputs, &output_ports);

    let ragged: HashSet<_> =
        config::ragged_names(&draft.config).into_iter().map(str::to_owned).collect();
    // The lists are taken out of the draft, so that they can be edited while errors are added to it.
    let mut inputs = mem::take(&mut draft.config.input);
    let mut outputs = mem::take(&mut draft.config.output);
    for (index, input) in inputs.iter_mut().enumerate() {
        let ModelInput { name, data_type, dims, reshape, .. } = input;
        let is_ragged = ragged.contains(name);
        let kind = IoKind::Input;
        DeclaredTensor { kind, index, name, data_type, dims, reshape, is_ragged }
            .reconcile(draft, &input_ports);
    }
    for (index, output) in outputs.iter_mut().enumerate() {
        let ModelOutput { name, data_type, dims, reshape, .. } = output;
        let is_ragged = ragged.contains(name);
        let kind = IoKind::Output;
        DeclaredTensor { kind, index, name, data_type, dims, reshape, is_ragged }
            .reconcile(draft, &output_ports);
    }

    let mut supplied: HashSet<_> = inputs.iter().map(|input| &input.name).collect();
    supplied.extend(implicit_inputs.iter().map(|input| &input.name));
    for port in graph.required_inputs().filter(|port| !supplied.contains(&port.name)) {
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
    draft.config.input = inputs;
    draft.config.output = outputs;
}

/// Checks the tensors that the scheduler supplies or takes itself, such as a sequence's controls and
/// its state.
fn check_implicit(
    draft: &mut ConfigDraft,
    kind: IoKind,
    implicit: &[ImplicitTensor],
    ports: &PortIndex<'_>,
) {
    for ImplicitTensor { name, data_type, path } in implicit {
        let problem = match ports.find(name) {
            Some(port) if port.data_type().ok() == config::tensor_data_type(*data_type) => continue,
            Some(port) => {
                format!("is {} in the config, but {port} in the graph", data_type.as_str_name())
            }
            None => format!("is not in the graph; {}", spelling::advice(name, ports.names())),
        };
        draft.error(path, format_args!("{kind} '{name}' {problem}"));
    }
}

/// Gives the model the default `max_batch_size` if the config states none, and the first dimension of
/// every input and output is dynamic. As in Triton, that dimension is then taken to be the batch.
fn choose_max_batch_size(draft: &mut ConfigDraft, graph: &GraphInfo, default_max_batch_size: i32) {
    let is_stated = draft.config.max_batch_size > 0 || draft.is_written("max_batch_size");
    let config = &mut draft.config;
    let listed: HashSet<_> = config.output.iter().map(|output| &output.name).collect();
    let is_served = |port: &&GraphPort| {
        listed.contains(&port.name) || (listed.is_empty() && port.data_type().is_ok())
    };
    let mut ports = graph.required_inputs().chain(graph.outputs.iter().filter(is_served));
    let can_batch = graph.required_inputs().next().is_some()
        && ports.all(|port| port.dims.as_ref().is_some_and(|dims| dims.first() == Some(&-1)));
    if can_batch && !is_stated && !states_a_full_shape(config, graph) {
        config.max_batch_size = default_max_batch_size;
    }
}

/// Whether the config gives some tensor as many dimensions as it has in the graph, which leaves none
/// for a batch.
fn states_a_full_shape(config: &ModelConfig, graph: &GraphInfo) -> bool {
    let has_full_rank =
        |port: Option<&GraphPort>, dims: &Vec<i64>, reshape: &Option<ModelTensorReshape>| {
            let stated_rank = reshape.as_ref().map_or(dims, |reshape| &reshape.shape).len();
            port.and_then(|port| port.dims.as_ref()).is_some_and(|dims| dims.len() == stated_rank)
        };
    let input_ports = PortIndex::new(&graph.inputs);
    let output_ports = PortIndex::new(&graph.outputs);
    let is_full_input = |input: &ModelInput| {
        has_full_rank(input_ports.find(&input.name), &input.dims, &input.reshape)
    };
    let is_full_output = |output: &ModelOutput| {
        has_full_rank(output_ports.find(&output.name), &output.dims, &output.reshape)
    };
    config.input.iter().any(is_full_input) || config.output.iter().any(is_full_output)
}

/// Whether batching requests is proven to change no answer. Triton just assumes that, although the
/// first dimension may be time, or a graph may scale by its whole input.
fn has_independent_rows(config: &ModelConfig, graph: &GraphInfo) -> bool {
    let required: HashSet<_> = graph.required_inputs().map(|port| &port.name).collect();
    // The proof does not cover a ragged input, or one that overrides an initializer.
    let is_covered =
        |input: &ModelInput| !input.allow_ragged_batch && required.contains(&input.name);
    config.batch_input.is_empty()
        && config.batch_output.is_empty()
        && config.input.iter().all(is_covered)
        && config.output.iter().all(|output| graph.independent_outputs.contains(&output.name))
}

/// Adds each required input that the config lacks. A config may serve only some of the outputs, so
/// outputs are added only if it lists none.
fn add_missing_tensors(draft: &mut ConfigDraft, graph: &GraphInfo) {
    let implicit = config::implicit_inputs(&draft.config).into_iter().map(|input| input.name);
    let listed = draft.config.input.iter().map(|input| input.name.clone());
    let mut known: HashSet<_> = implicit.chain(listed).collect();
    for port in graph.required_inputs() {
        if known.insert(port.name.clone()) {
            draft.config.input.push(ModelInput { name: port.name.clone(), ..Default::default() });
        }
    }
    if !draft.config.output.is_empty() {
        return;
    }
    let states: HashSet<_> =
        config::implicit_outputs(&draft.config).into_iter().map(|output| output.name).collect();
    for port in graph.outputs.iter().filter(|port| !states.contains(&port.name)) {
        let name = &port.name;
        match port.data_type() {
            Ok(_) => {
                draft.config.output.push(ModelOutput { name: name.clone(), ..Default::default() });
            }
            Err(description) => draft.warn(
                "",
                format_args!("output '{name}' is not served, because it is {description}"),
            ),
        }
    }
}

impl DeclaredTensor<'_> {
    /// Returns the path of one of the tensor's fields, such as `input[0].dims`, to locate an error.
    fn path(&self, field: &str) -> String {
        format!("{}[{}].{field}", self.kind, self.index)
    }

    /// Completes and checks the tensor against the graph's port of the same name.
    fn reconcile(mut self, draft: &mut ConfigDraft, ports: &PortIndex<'_>) {
        let Self { kind, name, .. } = self;
        let Some(port) = ports.find(name) else {
            let nearest = spelling::nearest(name, ports.names())
                .map(|name| format!("; did you mean '{name}'?"))
                .unwrap_or_default();
            let message = format!(
                "the config has {kind} '{name}', but the graph's {kind}s are {}{nearest}",
                spelling::list(ports.names())
            );
            return draft.error(&self.path("name"), message);
        };
        match port.data_type() {
            Ok(actual) => self.reconcile_data_type(draft, port, config::config_data_type(actual)),
            Err(description) => {
                let message = format!(
                    "{kind} '{name}' is {description}, which the v2 protocol cannot carry; export the model with a plain tensor there"
                );
                return draft.error(&self.path("name"), message);
            }
        }
        match &port.dims {
            _ if self.is_ragged => self.check_ragged_shape(draft, port),
            Some(graph_shape) => self.reconcile_shape(draft, graph_shape),
            None => self.handle_unknown_shape(draft),
        }
    }

    fn reconcile_data_type(
        &mut self,
        draft: &mut ConfigDraft,
        port: &GraphPort,
        actual: despina_proto::DataType,
    ) {
        let stated = despina_proto::DataType::try_from(*self.data_type).unwrap_or_default();
        if config::tensor_data_type(stated).is_none() {
            if draft.may_complete {
                *self.data_type = actual.into();
            }
        } else if stated != actual {
            let message = format!(
                "{} '{}' is {} in the config, but {} ({port}) in the graph",
                self.kind,
                self.name,
                stated.as_str_name(),
                actual.as_str_name()
            );
            draft.error(&self.path("data_type"), message);
        }
    }

    fn check_ragged_shape(&self, draft: &mut ConfigDraft, port: &GraphPort) {
        if self.kind == IoKind::Input && port.dims.as_ref().is_some_and(|dims| dims != &[-1]) {
            let message = format!(
                "a ragged batch comes as one dimension of any size, but input '{}' is {port} in the graph",
                self.name
            );
            draft.error(&self.path("name"), message);
        }
    }

    /// If the graph declares no shape, the config must. Only an output can do with a placeholder.
    fn handle_unknown_shape(&mut self, draft: &mut ConfigDraft) {
        if !self.dims.is_empty() {
            return;
        }
        let unstated = format!("the graph states no shape for {} '{}'", self.kind, self.name);
        if self.kind == IoKind::Output && draft.may_complete {
            *self.dims = vec![-1];
            draft.warn(
                &self.path("dims"),
                format_args!("{unstated}, so its metadata says [-1]; give it dims in the config"),
            );
        } else {
            draft.error(&self.path("dims"), format_args!("{unstated}; give it dims in the config"));
        }
    }

    /// `graph_shape` includes the batch dimension, which a config's `dims` leave out.
    fn reconcile_shape(&mut self, draft: &mut ConfigDraft, graph_shape: &[i64]) {
        let Self { kind, name, .. } = *self;
        let is_batched = draft.config.max_batch_size > 0;
        if is_batched && graph_shape.first() != Some(&-1) {
            let message = format!(
                "max_batch_size is {} in the config, but {kind} '{name}' has shape {graph_shape:?} in the graph; set it to 0, or export the model with a variable first dimension",
                draft.config.max_batch_size
            );
            return draft.error("max_batch_size", message);
        }
        let (batch_dim, actual) = graph_shape.split_at(usize::from(is_batched));
        if self.dims.is_empty() && draft.may_complete {
            *self.dims = if actual.is_empty() { vec![1] } else { actual.to_vec() };
        }
        if self.dims.is_empty() {
            return;
        }
        if actual.is_empty() && *self.dims == [1] {
            // The protocol has no scalars, so a list of one element is reshaped to a scalar.
            self.reshape.get_or_insert_default();
        }

        let (field, stated) = match &*self.reshape {
            Some(reshape) => ("reshape", &reshape.shape),
            None => ("dims", &*self.dims),
        };
        // A config may describe an output more loosely than the graph does, but not an input.
        let sizes_agree = |(&stated, &actual): (&i64, &i64)| {
            actual == -1 || stated == actual || (stated == -1 && kind == IoKind::Output)
        };
        if stated.len() == actual.len() && stated.iter().zip(actual).all(sizes_agree) {
            return;
        }
        let note = if is_batched { " (max_batch_size adds the first dimension)" } else { "" };
        let config_shape = [batch_dim, stated].concat();
        let message = format!(
            "{kind} '{name}' has shape {config_shape:?} in the config{note}, but {graph_shape:?} in the graph; change '{field}' from {stated:?} to {actual:?}"
        );
        draft.error(&self.path(field), message);
    }
}
