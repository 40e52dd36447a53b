//! Reads an ensemble's steps and tensors from its own config, and sorts the steps into an order
//! that runs.

use std::collections::{BTreeMap, BTreeSet};

use despina_base::spelling;
use despina_proto::{ModelConfig, model_config::SchedulingChoice, model_ensembling};

use crate::{Name, config::ConfigDraft};

/// The value of [`EnsembleGraph::max_in_flight`] for a config that has no `max_inflight_requests`.
const DEFAULT_MAX_IN_FLIGHT: usize = 64;

/// The data flow of an ensemble. Steps and tensors refer to each other by their indices here.
pub(super) struct EnsembleGraph {
    /// The steps, each after those whose outputs it reads.
    pub steps: Vec<EnsembleStep>,
    /// The ensemble's inputs, and then the outputs of its steps.
    pub tensors: Vec<EnsembleTensor>,
    pub tensors_by_name: BTreeMap<Name, usize>,
    /// For one request to the ensemble, the most requests that may be in flight at a step that
    /// follows a decoupled step. As many values again may wait before that step.
    pub max_in_flight: usize,
}

/// A tensor that goes from the ensemble's caller or from one step to any number of readers.
pub(super) struct EnsembleTensor {
    pub name: Name,
    /// The step that writes the tensor, or `None` if it is an input of the ensemble.
    pub writer: Option<usize>,
    /// The decoupled step whose *stream* the tensor belongs to: the tensor has a value for each
    /// response of that step. If this is `None`, the tensor has one value in each request.
    pub stream: Option<usize>,
}

/// One model of an ensemble, with its `input_map` and `output_map`.
pub(super) struct EnsembleStep {
    /// The step's index in the config, which may differ from its index in the graph.
    config_index: usize,
    pub model: Name,
    pub version: i64,
    pub inputs: Vec<TensorMapping>,
    /// The outputs, in the order of their tensors' indices.
    pub outputs: Vec<TensorMapping>,
}

/// Connects a model's input or output to one of the ensemble's tensors.
pub(super) struct TensorMapping {
    /// The model's own name for the input or output.
    pub name: Name,
    pub tensor: usize,
}

/// Returns the steps that a config lists. There are none unless it has `ensemble_scheduling`.
pub(crate) fn steps(config: &ModelConfig) -> &[model_ensembling::Step] {
    match &config.scheduling_choice {
        Some(SchedulingChoice::EnsembleScheduling(ensembling)) => &ensembling.step,
        _ => &[],
    }
}

impl EnsembleGraph {
    /// Reads the graph, and notes each fault on the draft. Returns `None` if the draft has any
    /// error.
    pub fn read(draft: &mut ConfigDraft) -> Option<Self> {
        let config = draft.config.clone();
        let ensembling = match config.scheduling_choice {
            Some(SchedulingChoice::EnsembleScheduling(ensembling))
                if !ensembling.step.is_empty() =>
            {
                ensembling
            }
            _ => {
                draft.error("platform", "an ensemble needs 'ensemble_scheduling' with a step");
                return None;
            }
        };
        let max_in_flight = match ensembling.max_inflight_requests {
            0 => DEFAULT_MAX_IN_FLIGHT,
            count => count as usize,
        };
        let mut graph = Self {
            steps: Vec::new(),
            tensors: Vec::new(),
            tensors_by_name: BTreeMap::new(),
            max_in_flight,
        };
        for input in &config.input {
            graph.add_tensor(&input.name);
        }

        // All the outputs are read before any input, since a step may read from one that comes
        // later.
        let mut steps = Vec::new();
        for (index, step_config) in ensembling.step.iter().enumerate() {
            steps.push(graph.read_step_without_inputs(draft, index, step_config));
        }
        for (step, step_config) in steps.iter_mut().zip(&ensembling.step) {
            for (name, tensor_name) in &step_config.input_map {
                let path = step.config_path(&format!("input_map[{name}]"));
                if let Some(tensor) = graph.find_tensor(draft, &path, tensor_name) {
                    step.inputs.push(TensorMapping { name: name.into(), tensor });
                }
            }
        }
        if config.output.is_empty() {
            draft.error("output", "an ensemble needs an output");
        }
        let mut outputs = Vec::new();
        for (index, output) in config.output.iter().enumerate() {
            outputs.extend(graph.find_tensor(draft, &format!("output[{index}]"), &output.name));
        }
        if draft.has_errors() {
            return None;
        }

        graph.add_sorted_steps(draft, steps, config.input.len())?;
        let needed = graph.needed_for(outputs);
        for step in graph.steps.iter().filter(|step| !step.writes_any(&needed)) {
            let message = format_args!("no output needs step '{}', so it never runs", step.model);
            draft.warn(&step.config_path("model_name"), message);
        }
        Some(graph)
    }

    /// Returns, for each tensor, whether it is among `outputs` or one of those depends on it.
    pub fn needed_for(&self, outputs: impl IntoIterator<Item = usize>) -> Vec<bool> {
        let mut needed = vec![false; self.tensors.len()];
        for tensor in outputs {
            needed[tensor] = true;
        }
        for step in self.steps.iter().rev() {
            if step.writes_any(&needed) {
                for input in &step.inputs {
                    needed[input.tensor] = true;
                }
            }
        }
        needed
    }

    /// Reads a step's model and outputs, and adds a tensor for each output.
    fn read_step_without_inputs(
        &mut self,
        draft: &mut ConfigDraft,
        config_index: usize,
        config: &model_ensembling::Step,
    ) -> EnsembleStep {
        let mut step = EnsembleStep {
            config_index,
            model: config.model_name.as_str().into(),
            version: config.model_version,
            inputs: Vec::new(),
            outputs: Vec::new(),
        };
        if config.model_name.is_empty() || config.output_map.is_empty() {
            draft.error(&step.config_path(""), "a step needs a model_name and an output_map");
        }
        if !config.model_namespace.is_empty() {
            let message = "'model_namespace' is not supported, and has no effect";
            draft.warn(&step.config_path("model_namespace"), message);
        }
        for (name, tensor_name) in &config.output_map {
            if self.tensors_by_name.contains_key(tensor_name.as_str()) {
                draft.error(
                    &step.config_path(&format!("output_map[{name}]")),
                    format_args!("tensor '{tensor_name}' is an input or another step's output already; rename one"),
                );
            }
            let tensor = self.add_tensor(tensor_name);
            step.outputs.push(TensorMapping { name: name.into(), tensor });
        }
        step
    }

    /// Adds a tensor, and returns its index.
    fn add_tensor(&mut self, name: &str) -> usize {
        let index = self.tensors.len();
        self.tensors_by_name.insert(name.into(), index);
        self.tensors.push(EnsembleTensor { name: name.into(), writer: None, stream: None });
        index
    }

    /// Returns the index of a tensor. If there is none of this name, it notes an error at `path`.
    fn find_tensor(&self, draft: &mut ConfigDraft, path: &str, name: &str) -> Option<usize> {
        let tensor = self.tensors_by_name.get(name).copied();
        if tensor.is_none() {
            let advice = draft.advice(name, self.tensors_by_name.keys().map(Name::as_str));
            let message = format_args!("no input and no step gives tensor '{name}'; {advice}");
            draft.error(path, message);
        }
        tensor
    }

    /// Adds the steps in topological order, and sets each tensor's writer. Of the steps that could
    /// come next, the first in the config does. If the steps form a cycle, it notes that and
    /// returns `None`.
    ///
    /// The first `input_count` tensors are the ensemble's inputs, which no step waits for.
    fn add_sorted_steps(
        &mut self,
        draft: &mut ConfigDraft,
        steps: Vec<EnsembleStep>,
        input_count: usize,
    ) -> Option<()> {
        // Until they have been sorted, steps go by their indices in the config.
        let mut readers = vec![Vec::new(); self.tensors.len()];
        let mut missing_inputs = vec![0; steps.len()];
        for step in &steps {
            for input in step.inputs.iter().filter(|input| input.tensor >= input_count) {
                readers[input.tensor].push(step.config_index);
                missing_inputs[step.config_index] += 1;
            }
        }
        let mut ready: BTreeSet<usize> =
            (0..steps.len()).filter(|&index| missing_inputs[index] == 0).collect();
        let mut unsorted: BTreeMap<usize, EnsembleStep> = steps.into_iter().enumerate().collect();
        while let Some(index) = ready.pop_first()
            && let Some(step) = unsorted.remove(&index)
        {
            for tensor in step.output_tensors() {
                self.tensors[tensor].writer = Some(self.steps.len());
                for &reader in &readers[tensor] {
                    missing_inputs[reader] -= 1;
                    if missing_inputs[reader] == 0 {
                        ready.insert(reader);
                    }
                }
            }
            self.steps.push(step);
        }

        let Some(first_unsorted) = unsorted.values().next() else { return Some(()) };
        let names: BTreeSet<&str> = unsorted.values().map(|step| step.model.as_str()).collect();
        draft.error(
            &first_unsorted.config_path("model_name"),
            format_args!(
                "the steps {} wait for each other in a cycle; remove one of its links",
                spelling::list(names)
            ),
        );
        None
    }
}

impl EnsembleStep {
    /// Returns the path of one of the step's fields in the config, for an error or a warning.
    pub fn config_path(&self, field: &str) -> String {
        format!("ensemble_scheduling.step[{}].{field}", self.config_index)
    }

    /// Returns the indices of the tensors that the step writes.
    pub fn output_tensors(&self) -> impl Iterator<Item = usize> {
        self.outputs.iter().map(|output| output.tensor)
    }

    /// Returns whether the step writes any tensor that is marked in `tensors`.
    pub fn writes_any(&self, tensors: &[bool]) -> bool {
        self.output_tensors().any(|tensor| tensors[tensor])
    }
}
