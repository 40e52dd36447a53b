//! An ensemble's steps and tensors, as far as its own config tells.

use std::collections::{BTreeMap, BTreeSet};

use despina_proto::model_config::SchedulingChoice;

use crate::{Name, config::Draft, spelling};

/// For one request, at a step that follows a decoupled one.
const USUAL_IN_FLIGHT: usize = 64;

pub struct Graph {
    /// Each comes after those that it reads from.
    pub steps: Vec<Step>,
    pub wires: Vec<Wire>,
    pub by_name: BTreeMap<Name, usize>,
    pub max_in_flight: usize,
}

/// One of the ensemble's own tensors.
pub struct Wire {
    pub name: Name,
    /// `None` for an input of the ensemble.
    pub writer: Option<usize>,
    /// The decoupled step for each of whose responses it has a value. Without one it has one value.
    pub stream: Option<usize>,
}

pub struct Step {
    /// Its place in the config.
    at: usize,
    pub model: Name,
    pub version: i64,
    /// The model's name for each, and its wire.
    pub inputs: Vec<(Name, usize)>,
    /// The same, in the order of their wires.
    pub outputs: Vec<(Name, usize)>,
}

impl Step {
    pub fn path(&self, field: &str) -> String {
        path(self.at, field)
    }
}

fn path(at: usize, field: &str) -> String {
    format!("ensemble_scheduling.step[{at}].{field}")
}

impl Graph {
    /// Notes each fault on the draft.
    pub fn read(draft: &mut Draft) -> Option<Self> {
        let config = draft.config.clone();
        let ensembling = match config.scheduling_choice {
            Some(SchedulingChoice::EnsembleScheduling(it)) if !it.step.is_empty() => it,
            _ => {
                draft.error("platform", "an ensemble needs 'ensemble_scheduling' with a step");
                return None;
            }
        };
        let max_in_flight = match ensembling.max_inflight_requests {
            0 => USUAL_IN_FLIGHT,
            count => count as usize,
        };
        let (steps, wires, by_name) = Default::default();
        let mut graph = Self { steps, wires, by_name, max_in_flight };
        config.input.iter().for_each(|input| _ = graph.add_wire(&input.name));
        let mut steps = Vec::new();
        for (at, written) in ensembling.step.iter().enumerate() {
            if written.model_name.is_empty() || written.output_map.is_empty() {
                draft.error(&path(at, ""), "a step needs a model_name and an output_map");
            }
            if !written.model_namespace.is_empty() {
                let message = "'model_namespace' is not supported, and has no effect";
                draft.warn(&path(at, "model_namespace"), message);
            }
            let mut outputs = Vec::new();
            for (own, wire) in &written.output_map {
                if graph.by_name.contains_key(wire.as_str()) {
                    draft.error(
                        &path(at, &format!("output_map[{own}]")),
                        format_args!("tensor '{wire}' is an input or another step's output already; rename one"),
                    );
                }
                outputs.push((own.into(), graph.add_wire(wire)));
            }
            let (model, version) = (written.model_name.as_str().into(), written.model_version);
            steps.push(Step { at, model, version, inputs: Vec::new(), outputs });
        }
        for (step, written) in steps.iter_mut().zip(&ensembling.step) {
            for (own, wire) in &written.input_map {
                let wire = graph.find(draft, &step.path(&format!("input_map[{own}]")), wire);
                step.inputs.extend(wire.map(|wire| (own.into(), wire)));
            }
        }
        if config.output.is_empty() {
            draft.error("output", "an ensemble needs an output");
        }
        let outputs = config.output.iter().enumerate();
        let outputs = outputs.map(|(at, it)| graph.find(draft, &format!("output[{at}]"), &it.name));
        let outputs = Vec::from_iter(outputs.flatten());
        if draft.has_errors() {
            return None;
        }
        graph.sort(draft, steps, config.input.len())?;
        let needed = graph.needed(outputs);
        for step in graph.steps.iter().filter(|it| !it.outputs.iter().any(|it| needed[it.1])) {
            let message = format_args!("no output needs step '{}', so it never runs", step.model);
            draft.warn(&step.path("model_name"), message);
        }
        Some(graph)
    }

    /// For each wire, whether one of `outputs` depends on it.
    pub fn needed(&self, outputs: impl IntoIterator<Item = usize>) -> Vec<bool> {
        let mut needed = vec![false; self.wires.len()];
        outputs.into_iter().for_each(|wire| needed[wire] = true);
        for step in self.steps.iter().rev() {
            if step.outputs.iter().any(|output| needed[output.1]) {
                step.inputs.iter().for_each(|input| needed[input.1] = true);
            }
        }
        needed
    }

    fn add_wire(&mut self, name: &str) -> usize {
        self.by_name.insert(name.into(), self.wires.len());
        self.wires.push(Wire { name: name.into(), writer: None, stream: None });
        self.wires.len() - 1
    }

    fn find(&self, draft: &mut Draft, path: &str, name: &str) -> Option<usize> {
        let wire = self.by_name.get(name).copied();
        if wire.is_none() {
            let advice = draft.advice(name, self.by_name.keys().map(Name::as_str));
            let message = format_args!("no input and no step gives tensor '{name}'; {advice}");
            draft.error(path, message);
        }
        wire
    }

    /// The first `inputs` wires are the ensemble's inputs. Of the steps that could come next, the
    /// first in the config does.
    fn sort(&mut self, draft: &mut Draft, steps: Vec<Step>, inputs: usize) -> Option<()> {
        let mut readers = vec![Vec::new(); self.wires.len()];
        let mut unmet = vec![0; steps.len()];
        for step in &steps {
            for &(_, wire) in step.inputs.iter().filter(|input| input.1 >= inputs) {
                readers[wire].push(step.at);
                unmet[step.at] += 1;
            }
        }
        let mut ready = BTreeSet::from_iter((0..steps.len()).filter(|&at| unmet[at] == 0));
        let mut waiting = BTreeMap::from_iter(steps.into_iter().enumerate());
        while let Some(step) = ready.pop_first().and_then(|at| waiting.remove(&at)) {
            for &(_, wire) in &step.outputs {
                self.wires[wire].writer = Some(self.steps.len());
                for &reader in &readers[wire] {
                    unmet[reader] -= 1;
                    ready.extend((unmet[reader] == 0).then_some(reader));
                }
            }
            self.steps.push(step);
        }
        let Some(first) = waiting.values().next() else { return Some(()) };
        let names = BTreeSet::from_iter(waiting.values().map(|step| step.model.as_str()));
        draft.error(
            &first.path("model_name"),
            format_args!(
                "the steps {} wait for each other in a cycle; remove one of its links",
                spelling::list(names)
            ),
        );
        None
    }
}
